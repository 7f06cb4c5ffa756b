// Each convolution operator as one matrix product, c[m, n] = sum over k of a[m, k] * b[n, k], whose
// matrices are never stored: an entry is an element of a tensor, or is absent.
//
//        m                   n                    k
//   kY   batch, position     out channel, phase   in channel, tap of the phase
//   kX   batch, position     in channel           out channel, tap
//   kW   in channel          out channel, tap     batch, position
//
// With the phases among the columns, even a single output channel makes a useful matrix.
#pragma once

#include "cuda/volume.h"

namespace tpe::cuda {

// One of m, n and k. It has a digit for each spatial axis, and a lead digit for the batch or the
// channel, which varies slowest or fastest.
struct Range {
  Index lead, sizes[kVolumeAxes];
  bool lead_inner;

  double count() const { return 1.0 * lead * sizes[0] * sizes[1] * sizes[2]; }
};

// How the digits of a range move through a tensor: the lead by a stride, the others by positions.
struct Steps {
  Index lead_stride, positions[kVolumeAxes];
};

// An entry is absent if its position leaves the window.
struct MatrixAxis {
  Index origin;
  Window window;
};

struct Matrix {
  const void* data;
  Index group_stride;
  Steps rows, columns;
  MatrixAxis axes[kVolumeAxes];
};

struct Contraction {
  Number number;
  Index groups;
  Range m, n, k;  // n is no longer than m.
  Matrix a, b, c;
  Index output_count;
  // Added to the element of c at `offset` if not null, for channel offset / channel_stride.
  const void* bias;
  Index bias_stride, channels = 1, channel_stride = 1;
};

// Null if `can_gather` fails for kY, if m or k would not fit an int, or if c is mostly absent.
std::optional<Contraction> as_contraction(const Volume& plan, const ConvData& data);

}  // namespace tpe::cuda
