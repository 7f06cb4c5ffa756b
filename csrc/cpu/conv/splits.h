// A weight gradient sums over every position. For many threads to share that and still give the
// same bits, the positions are cut into splits that depend on the shapes alone.
#pragma once

#include "cpu/conv/machine.h"
#include "cpu/conv/tiling.h"
#include "cpu/runtime/scratch.h"
#include "cpu/runtime/threads.h"

namespace tpe::cpu {

// Up to `most` splits, towards enough tasks for a large machine, as far as the partial sums of
// `weight_bytes` each stay cheap. It evens out the tiling for them.
inline Index count_splits(double blocks, double most, double weight_bytes, Tiling& tiling) {
  using namespace machine::splits;
  most = std::min({kTasks / blocks, most, std::max(kPartialBytes / weight_bytes, 2.0)});
  Index splits = 1;
  while (2 * splits <= most) splits *= 2;
  tiling.balance(1, lesser(splits, 4));
  while (splits > tiling.count()) splits /= 2;
  return splits;
}

// Each thread makes a worker, whose `sum(split, block, sums)` adds to `size` zeros. The splits are
// added in order and go to `write(block, sums)`. Returns whether every write returned true.
template <class T, class MakeWorker, class Write>
bool sum_splits(Index blocks, Index splits, Index size, Index threads,
                const MakeWorker& make_worker, const Write& write) {
  std::atomic<bool> finite{true};
  const Scratch<T> parts(splits > 1 ? splits * blocks * size : 0);
  parallel_workers(splits * blocks, threads, 1, [&] {
    return [&, worker = make_worker(), own = Scratch<T>(splits > 1 ? 0 : size)](Index begin,
                                                                                Index end) mutable {
      for (Index task = begin; task < end; ++task) {
        T* sums = splits > 1 ? parts.get() + task * size : own.get();
        std::fill_n(sums, size, T{});
        worker.sum(task / blocks, task % blocks, sums);
        if (splits == 1 && !write(task, sums)) finite = false;
      }
    };
  });
  if (splits == 1) return finite;
  parallel(blocks, threads_for(splits * blocks * size / 2.0), [&](Index begin, Index end) {
    for (Index block = begin; block < end; ++block) {
      T* total = parts.get() + block * size;
      for (Index split = 1; split < splits; ++split) {
        for (Index i = 0; i < size; ++i) total[i] += total[split * blocks * size + i];
      }
      if (!write(block, total)) finite = false;
    }
  });
  return finite;
}

}  // namespace tpe::cpu
