// Makes an epilogue's rows from the tensors of a norm or a snake. That is done at each call, since
// torch does not count a norm's writes to its statistics.
#pragma once

#include "cpu/simd/activation.h"
#include "plan/number.h"

namespace tpe::cpu {

// A value for each channel, in any dtype.
struct Row {
  const void* data = nullptr;
  Number number = Number::kFloat32;
  Index stride = 1;
};

// (x - mean) / sqrt(variance + eps) * scale * factor + shift, of which any row may be missing.
struct Rows {
  Row scale, shift, mean, variance;
  double eps = 0, factor = 1;
  Row alpha, inv_beta;

  bool has_norm() const {
    return scale.data || shift.data || mean.data || variance.data || factor != 1;
  }
  // The memory that `epilogue` needs, for results of this type.
  static Index bytes(Number number, Index channels);
  Epilogue epilogue(Number number, Index channels, void* memory) const;
};

}  // namespace tpe::cpu
