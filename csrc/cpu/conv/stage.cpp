#include "cpu/conv/stage.h"

#include "cpu/conv/machine.h"

namespace tpe::cpu {

TensorView x_view(const ConvPlan& plan) {
  TensorView view{plan.rank,
                  {},
                  plan.x_channel_stride,
                  plan.number,
                  plan.target == Target::kY ? plan.input_slope : 1};
  for (int a = 0; a < plan.rank; ++a) {
    const ConvAxis& axis = plan.axes[a];
    view.axes[a] = {axis.x_size, axis.x_stride, 1, 0, axis.begin, axis.end, axis.mode};
  }
  return view;
}

TensorView y_view(const ConvPlan& plan) {
  TensorView view{plan.rank,
                  {},
                  plan.y_channel_stride,
                  plan.number,
                  plan.target == Target::kX ? plan.input_slope : 1};
  for (int a = 0; a < plan.rank; ++a) {
    const ConvAxis& axis = plan.axes[a];
    view.axes[a] = {axis.y_size,   axis.y_stride,  1,
                    axis.y_before, -axis.y_before, axis.y_extent - axis.y_before,
                    axis.y_mode};
  }
  return view;
}

TensorView y_view(const ConvPlan& plan, const Extents& anchor) {
  TensorView view = y_view(plan);
  for (int a = 0; a < plan.rank; ++a) {
    view.axes[a].phases = plan.axes[a].stride;
    view.axes[a].anchor += anchor[a];
  }
  return view;
}

TileLayout tile_layout(bool planar, int rank, const Extents& size, Index slots,
                       Indices phase_slots) {
  const Index positions = static_cast<Index>(volume(rank, size));
  if (!planar) {
    const Index row = padded_row(slots);
    return {false, 1, pitches(rank, size, row), std::move(phase_slots), positions * row};
  }
  const Index plane = padded_row(positions);
  for (Index& slot : phase_slots) slot *= plane;
  return {true, plane, pitches(rank, size, 1), std::move(phase_slots), slots * plane};
}

namespace {

double copying_cycles(const TensorView& view, bool planar, const Extents& size, Index channels) {
  using namespace machine::staging;
  const Index width = lanes_of(view.number);
  const TensorView::Axis& last = view.axes[view.rank - 1];
  const Index steps = size[view.rank - 1], length = steps * last.phases;
  double lines = 1;
  for (int a = 0; a < view.rank - 1; ++a)
    lines *= static_cast<double>(size[a]) * view.axes[a].phases;
  // A transposed block costs the same however full it is; a thin one moves single elements.
  const auto transposing = [&](Index runs, Index elements) {
    const double blocks = static_cast<double>(ceil_div(runs, width)) * ceil_div(elements, width);
    return std::min(blocks * width * (width / 4 + kShuffleCycles), kScalarCycles * runs * elements);
  };
  const bool side_by_side = view.channel_stride == 1 && channels > 1;
  if (!side_by_side && last.stride != 1) return lines * length * channels * kStridedCycles;
  // A single channel's elements are each given a place, which costs as much as moving them.
  if (!planar && channels == 1 && last.phases > 1)
    return lines * (kPixelLineCycles + 2 * kScalarCycles * length);
  if (!planar) {
    return lines * (side_by_side
                        ? length * (kPixelCycles + kVectorCycles * ceil_div(channels, width))
                        : kPixelLineCycles + transposing(channels, length));
  }
  if (side_by_side) {
    return lines * (last.stride == channels
                        ? kPlanarLineCycles + transposing(steps, last.phases * channels)
                        : last.phases * (kPlanarLineCycles + transposing(steps, channels)));
  }
  const double mixing = kVectorCycles * last.phases * last.phases * ceil_div(steps, width);
  return lines * channels *
         (last.phases <= 4 ? kPhaseCycles * last.phases + mixing
                           : kPlanarLineCycles + transposing(steps, last.phases));
}

}  // namespace

double staging_cycles(const TensorView& view, bool planar, const Extents& size, Index channels) {
  using namespace machine::staging;
  const TensorView::Axis& last = view.axes[view.rank - 1];
  const double cycles = copying_cycles(view, planar, size, channels);
  if (last.mode == Mode::kConstant || last.mode == Mode::kCircular || last.end <= last.begin ||
      (!planar && view.channel_stride == 1)) {
    return cycles;
  }
  const double inside = greater(lesser(last.end, last.size) - greater(last.begin, 0), 0);
  double edges = (1 - inside / (last.end - last.begin)) * volume(view.rank, size) * channels;
  for (int a = 0; a < view.rank; ++a) edges *= view.axes[a].phases;
  return cycles + edges * (planar ? kPlanarEdgeCycles : kPixelEdgeCycles);
}

void TileMap::move_to(const Box& box) {
  const Box before = filled_;
  bool extended = false;
  has_holes_ = false;
  origin_ = 0;
  for (int a = 0; a < view_->rank; ++a) {
    const TensorView::Axis& axis = view_->axes[a];
    const Index corner = box.begin[a] * axis.phases - axis.anchor, size = box.size[a] * axis.phases;
    filled_.begin[a] = std::clamp<Index>(axis.begin - corner, 0, size);
    filled_.size[a] = greater(std::clamp<Index>(axis.end - corner, 0, size) - filled_.begin[a], 0);
    has_holes_ |= filled_.size[a] < size;
    const Index first = corner + filled_.begin[a];
    extended |= first < 0 || first + filled_.size[a] > axis.size;
    if (!extended) origin_ += first * axis.stride;
  }
  if (extended) origin_ = 0;
  // Most boxes differ from the last one only in their origin.
  const bool same = !std::exchange(extended_, extended) && !extended && box.size == size_ &&
                    filled_.begin == before.begin && filled_.size == before.size;
  if (same) return;
  size_ = box.size;
  runs_.clear();
  places_.clear();
  lines_.clear();
  add_axis(box, 0, -origin_, 0, 0);
}

void TileMap::add_axis(const Box& box, int a, Index tensor, Index tile, Index table) {
  const TensorView::Axis& axis = view_->axes[a];
  const Index corner = box.begin[a] * axis.phases - axis.anchor, pitch = layout_->pitch[a];
  const Index end = filled_.begin[a] + filled_.size[a];
  Index j = filled_.begin[a], q = j == 0 ? 0 : j / axis.phases, r = j - q * axis.phases;
  while (j < end) {
    const Progression run = run_at(axis.mode, axis.size, corner + j);
    const Index count = a == view_->rank - 1 && run.step == 1 ? lesser(run.count, end - j) : 1;
    if (a == view_->rank - 1) {
      add_line(tensor + run.first * axis.stride, count, tile + q * pitch, r, table * axis.phases);
    } else {
      add_axis(box, a + 1, tensor + run.first * axis.stride, tile + q * pitch,
               table * axis.phases + r);
    }
    j += count, r += count;
    if (r >= axis.phases) q += floor_div(r, axis.phases), r = floor_mod(r, axis.phases);
  }
}

void TileMap::add_line(Index tensor, Index count, Index tile, Index phase, Index table) {
  const TensorView::Axis& axis = view_->axes[view_->rank - 1];
  extend_runs(runs_, tensor, count, axis.stride);
  if (!layout_->planar) {
    const Index pitch = layout_->pitch[view_->rank - 1], *phases = &layout_->phases[table];
    places_.resize(places_.size() + count);
    for (Index *end = places_.data() + places_.size(), *place = end - count; place != end;) {
      *place++ = tile + phases[phase];
      if (++phase == axis.phases) phase = 0, tile += pitch;
    }
    return;
  }
  if (axis.phases == 1 && !lines_.empty()) {
    Line& last = lines_.back();
    if (last.table == table && last.tile + last.steps == tile &&
        last.tensor + last.steps * axis.stride == tensor) {
      last.steps += count;
      return;
    }
  }
  const Index head = phase == 0 ? 0 : lesser(axis.phases - phase, count);
  lines_.push_back({tensor, tile, table, phase, head, (count - head) / axis.phases,
                    (count - head) % axis.phases});
}

Index TileMap::channel_offset(Index channel) const {
  return (origin_ + channel * view_->channel_stride) * size_of(view_->number);
}

PixelCopy TileMap::pixel_copy(Index channels) const {
  return {runs_.data(),          static_cast<Index>(runs_.size()),
          places_.data(),        view_->axes[view_->rank - 1].stride,
          view_->channel_stride, channels,
          view_->slope};
}

PlanarCopy TileMap::lines(Index channels) const {
  const TensorView::Axis& axis = view_->axes[view_->rank - 1];
  return {lines_.data(),
          static_cast<Index>(lines_.size()),
          layout_->phases.data(),
          axis.phases,
          layout_->plane,
          axis.stride,
          view_->channel_stride,
          channels,
          view_->slope};
}

void TileMap::read(const void* tensor, Index first_channel, Index channels, void* tile) const {
  const void* start = static_cast<const char*>(tensor) + channel_offset(first_channel);
  const DtypeKernels& kernels = dtype_kernels(view_->number);
  layout_->planar ? kernels.read_planar(lines(channels), start, tile)
                  : kernels.read_pixels(pixel_copy(channels), start, tile);
}

bool TileMap::write(void* tensor, Index first_channel, Index channels, const void* tile,
                    const Epilogue* epilogue) const {
  void* start = static_cast<char*>(tensor) + channel_offset(first_channel);
  const DtypeKernels& kernels = dtype_kernels(view_->number);
  const bool finite = layout_->planar ? kernels.write_planar(lines(channels), start, tile)
                                      : kernels.write_pixels(pixel_copy(channels), start, tile);
  finish(tensor, first_channel, channels, epilogue);
  return finite;
}

void TileMap::finish(void* tensor, Index first_channel, Index channels,
                     const Epilogue* epilogue) const {
  if (!epilogue) return;
  const Index offset = channel_offset(first_channel), row = first_channel * sum_size(view_->number);
  dtype_kernels(view_->number)
      .finish({static_cast<char*>(tensor) + offset, epilogue->moved(offset, row), runs_.data(),
               static_cast<Index>(runs_.size()), view_->axes[view_->rank - 1].stride,
               view_->channel_stride, channels});
}

}  // namespace tpe::cpu
