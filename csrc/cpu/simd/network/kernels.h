// The innermost loops of the steps between a network's convolutions. between.h defines them.
#pragma once

#include "plan/number.h"

namespace tpe::cpu {

// Makes one scale and one shift of (x - mean) / sqrt(variance + eps) * scale * factor + shift. The
// rows are of the sums' type, and any that is read may be null.
struct NormFolding {
  const void *scale, *shift, *mean, *variance;
  double eps, factor;
  Index channels;
  void *folded_scale, *folded_shift;
};

// Each channel's mean over some positions and, unless `squares` is null, the sum of the squared
// distances from it. Either the channels lie side by side, or there is only one.
struct Moments {
  const void* source;
  Index positions, channels;
  void *means, *squares;  // Of the sums' type.
};

// A line of a max pool whose channels lie side by side. Position i takes, from each of `lines` in
// the source, the positions from i * stride - before on that exist.
struct PoolLine {
  void* result;
  const void* source;
  const Index *lines, *lines_end;
  Index count, channels, size, kernel, stride, before;
};

struct NetworkKernels {
  void (*fold_norm)(const NormFolding&);
  void (*moments)(const Moments&);
  // Gives the channels of each position a mean of 0 and a variance of 1.
  void (*normalize)(void* result, const void* source, Index positions, Index channels, double eps);
  void (*max_pool)(const PoolLine&);
};

const NetworkKernels& network_kernels(Number number);

// By Number.
namespace baseline {
extern const NetworkKernels kNetwork[4];
}
namespace avx2 {
extern const NetworkKernels kNetwork[4];
}
namespace avx512 {
extern const NetworkKernels kNetwork[4];
}

}  // namespace tpe::cpu
