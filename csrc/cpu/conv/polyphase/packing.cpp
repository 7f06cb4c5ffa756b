#include "cpu/conv/polyphase/packing.h"

namespace tpe::cpu {

PhaseWeights::PhaseWeights(const ConvPlan& plan, const PhaseBlocks& blocks, bool moves)
    : plan_(plan), blocks_(blocks), transposed_(blocks.transposed) {
  place_matrices();
  if (moves) list_taps();
}

void PhaseWeights::place_matrices() {
  const Phases& phases = *blocks_.phases;
  matrices_.reserve(phases.shifts.size());
  for (const Phases::Shift& shift : phases.shifts) {
    const Index width = blocks_.width(shift.family);
    const Index rows = blocks_.across_groups() ? 1 : transposed_ ? width : blocks_.in_block;
    const Index columns = transposed_ && !blocks_.across_groups() ? blocks_.in_block : width;
    const Index row = round_up(columns, blocks_.planar() ? 1 : kRowUnit);
    has_gaps_ |= row != columns;
    matrices_.push_back({size_, row});
    size_ += rows * row;
  }
}

void PhaseWeights::list_taps() {
  const bool by_output = transposed_ && !blocks_.across_groups();
  const Index rows = by_output ? lesser(blocks_.out_block, plan_.y_channels)
                               : lesser(blocks_.in_block, plan_.x_channels);
  const auto place = [&](Index row, Index t) {
    const Phases::Member& tap = blocks_.phases->taps[t];
    const Matrix& matrix = matrices_[tap.of];
    const Index member = tap.index * blocks_.out_block;
    return matrix.offset + (by_output ? member * matrix.row : member) + row * matrix.row;
  };
  taps_ = TapMap(
      plan_.number, tap_offsets(plan_), rows, by_output ? plan_.w_y_stride : plan_.w_x_stride,
      transposed_ || blocks_.across_groups() ? plan_.w_x_stride : plan_.w_y_stride, place);
}

PhaseWeights::Part PhaseWeights::part(Index block) const {
  const Index each = blocks_.in_blocks * blocks_.out_blocks;
  const Index group = each == 1 ? block : block / each, within = block - group * each;
  const Index in_block = each == 1 ? 0 : within / blocks_.out_blocks;
  const Index out_block = within - in_block * blocks_.out_blocks;
  const ChannelRange in = x_channels(plan_, blocks_, group, in_block);
  const ChannelRange out = y_channels(plan_, blocks_, group, out_block);

  const bool by_input = transposed_ || blocks_.across_groups();
  const Index rows = blocks_.across_groups() ? 1 : transposed_ ? out.count : in.count;
  const Index offset =
      in.first * plan_.w_x_stride + out_block * blocks_.out_block * plan_.w_y_stride;
  return {offset, rows, by_input ? in.count : out.count,
          in.count == blocks_.in_block && out.count == blocks_.out_block};
}

template <class T>
void PhaseWeights::pack(const void* weight, Index block, T* packed) const {
  const Part found = part(block);
  if (has_gaps_ || !found.whole) std::fill_n(packed, size_, T{});
  taps_.read(weight, found.first, found.rows, found.channels, packed);
}

template <class T>
void PhaseWeights::pack_all(const void* weight, T* packed) const {
  const Index count = blocks_.count();
  parallel(count, threads_for(count * (size_ / 2.0 + 100)), [&](Index begin, Index end) {
    for (Index block = begin; block < end; ++block) pack(weight, block, packed + block * size_);
  });
}

bool PhaseWeights::unpack(void* weight, Index block, const void* packed) const {
  const Part found = part(block);
  return taps_.write(weight, found.first, found.rows, found.channels, packed);
}

template void PhaseWeights::pack(const void*, Index, float*) const;
template void PhaseWeights::pack(const void*, Index, double*) const;
template void PhaseWeights::pack_all(const void*, float*) const;
template void PhaseWeights::pack_all(const void*, double*) const;

}  // namespace tpe::cpu
