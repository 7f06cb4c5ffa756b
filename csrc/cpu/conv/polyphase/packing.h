// The polyphase algorithms' form of the weights: for each block, a matrix for each shift. Its rows
// are the summed index, and its columns the results. The rows are input channels and the columns
// (member, output channel), or the other way round in blocks that are `transposed`.
#pragma once

#include "cpu/conv/polyphase/blocking.h"
#include "cpu/conv/weights.h"

namespace tpe::cpu {

class PhaseWeights {
 public:
  struct Matrix {
    Index offset, row;
  };

  // Without `moves` it only describes the form, and cannot pack or unpack.
  PhaseWeights(const ConvPlan& plan, const PhaseBlocks& blocks, bool moves = true);

  Index block_size() const { return size_; }
  const Matrix& matrix(Index shift) const { return matrices_[shift]; }
  Index block_index(Index group, Index in_block, Index out_block) const {
    return (group * blocks_.in_blocks + in_block) * blocks_.out_blocks + out_block;
  }

  template <class T>
  void pack(const void* weight, Index block, T* packed) const;
  template <class T>
  void pack_all(const void* weight, T* packed) const;
  // Returns whether every value was finite.
  bool unpack(void* weight, Index block, const void* packed) const;

 private:
  // What a block holds of the weight, in the terms of a TapMap.
  struct Part {
    Index first, rows, channels;
    bool whole;
  };

  void place_matrices();
  void list_taps();
  Part part(Index block) const;

  const ConvPlan& plan_;
  const PhaseBlocks& blocks_;
  const bool transposed_;
  std::vector<Matrix> matrices_;
  Index size_ = 0;
  bool has_gaps_ = false;
  TapMap taps_;
};

}  // namespace tpe::cpu
