// Memory for the length of one call.
#pragma once

#include <memory>

#include "cpu/simd/kernels.h"

namespace tpe::cpu {

// Faulting in fresh 4 KiB pages costs more than filling them. Does nothing for small ranges.
void prefer_huge_pages(void* data, Index bytes);

// Uninitialised, aligned to a cache line, and with a line to spare for whole-vector accesses.
template <class T>
class Scratch {
 public:
  explicit Scratch(Index count) : storage_(new char[count * sizeof(T) + 2 * kCacheLine]) {
    data_ = reinterpret_cast<T*>(round_up(reinterpret_cast<Index>(storage_.get()), kCacheLine));
    std::memset(data_ + count, 0, kCacheLine);
    prefer_huge_pages(data_, count * sizeof(T));
  }
  T* get() const { return data_; }

 private:
  std::unique_ptr<char[]> storage_;
  T* data_;
};

}  // namespace tpe::cpu
