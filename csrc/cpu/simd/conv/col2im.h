// Overlap-add of rows of products into a tile of outputs, and its adjoint.
#pragma once

#include "cpu/simd/vector.h"

namespace tpe::cpu::TPE_ISA {

// Rows are added in order, so an output's sum does not depend on where its tile begins.
template <class T, bool kFold>
void col2im(const Col2Im<T>& job) {
  for (Index row = 0; row < job.rows; ++row) {
    T* const columns = job.columns + row * job.column_step;
    T* const tile = job.tile + job.origins[row];
    for (const ColumnRun *run = job.runs, *end = run + job.count; run != end; ++run) {
      T* const to = kFold ? tile + run->tile : columns + run->column;
      const T* const from = kFold ? columns + run->column : tile + run->tile;
      const Index length = run->length;
      Index i = 0;
      for (; i + kLanes<T> <= length; i += kLanes<T>) {
        store(to + i, kFold ? load(to + i) + load(from + i) : load(from + i));
      }
      if (const Index rest = length - i; rest > 0) {
        store(to + i, kFold ? load(to + i, rest) + load(from + i, rest) : load(from + i, rest),
              rest);
      }
    }
  }
}

}  // namespace tpe::cpu::TPE_ISA
