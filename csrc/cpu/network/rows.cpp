#include "cpu/network/rows.h"

#include "cpu/runtime/instruction_set.h"
#include "cpu/simd/network/kernels.h"

namespace tpe::cpu {
namespace {

constexpr Index kRows = 6;

Index row_bytes(Number number, Index channels) {
  return round_up(channels * sum_size(number), kCacheLine);
}

// The row's own memory if the kernels can read that, and otherwise a copy in `spare`.
template <class T>
const T* dense(const Row& row, Index channels, T* spare) {
  if (!row.data) return nullptr;
  return with_number(row.number, [&]<class S>(S) -> const T* {
    const S* const values = static_cast<const S*>(row.data);
    if constexpr (std::is_same_v<S, T>) {
      if (row.stride == 1) return values;
    }
    for (Index c = 0; c < channels; ++c) spare[c] = widen(values[c * row.stride]);
    return spare;
  });
}

template <class T>
Epilogue epilogue_of(const Rows& rows, Number number, Index channels, T* memory) {
  const Index step = row_bytes(number, channels) / sizeof(T);
  const auto read = [&](const Row& row, Index place) {
    return dense(row, channels, memory + place * step);
  };
  Epilogue epilogue{read(rows.scale, 0), read(rows.shift, 1), read(rows.alpha, 2),
                    read(rows.inv_beta, 3)};
  if (!rows.mean.data && !rows.variance.data && rows.factor == 1 &&
      (epilogue.scale || !epilogue.shift)) {
    return epilogue;
  }
  network_kernels(number).fold_norm({epilogue.scale, epilogue.shift, read(rows.mean, 4),
                                     read(rows.variance, 5), rows.eps, rows.factor, channels,
                                     memory, memory + step});
  epilogue.scale = memory;
  if (epilogue.shift || rows.mean.data) epilogue.shift = memory + step;
  return epilogue;
}

}  // namespace

Index Rows::bytes(Number number, Index channels) { return kRows * row_bytes(number, channels); }

Epilogue Rows::epilogue(Number number, Index channels, void* memory) const {
  return number == Number::kFloat64
             ? epilogue_of(*this, number, channels, static_cast<double*>(memory))
             : epilogue_of(*this, number, channels, static_cast<float*>(memory));
}

}  // namespace tpe::cpu
