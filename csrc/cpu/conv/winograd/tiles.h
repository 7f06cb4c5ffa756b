// Stages a box of one tensor and transforms its tiles to the points.
#pragma once

#include "cpu/conv/machine.h"
#include "cpu/conv/winograd/shape.h"

namespace tpe::cpu::winograd {

// An odd number of cache lines, so that rows this far apart spread over all the cache's sets.
inline Index odd_lines(Index length) { return round_up(length, kRowUnit) | kRowUnit; }

// A channels-last tile of `channels` channels for each phase.
inline TileLayout staged_layout(int rank, const Extents& size, Index phases, Index channels) {
  Indices slots(phases);
  for (Index phase = 0; phase < phases; ++phase) slots[phase] = phase * channels;
  return tile_layout(false, rank, size, phases * channels, std::move(slots));
}

// The transformed tiles lie as [point][tile][phase][channel], the tiles in row-major order. They
// are the source's, with the groups' halo, or for a weight gradient also the result's.
template <class T>
class TransformedTiles {
 public:
  TransformedTiles(const Shape& shape, bool of_source, const Extents& most_tiles, Index channels)
      : shape_(shape),
        of_source_(of_source),
        phases_(of_source ? shape.source_phases : 1),
        phase_step_(round_up(channels, kRowUnit)),
        row_(odd_lines(phases_ * phase_step_)),
        point_step_(odd_lines(static_cast<Index>(volume(shape.rank, grid(most_tiles))) * row_)),
        step_(lesser(phase_step_, staged_channels(of_source ? shape.source : shape.result))),
        layout_(staged_layout(shape.rank, box_of({{}, most_tiles}).size, phases_, step_)),
        map_(of_source ? shape.source : shape.result, layout_),
        staged_(layout_),
        points_(shape.points * point_step_) {}

  // How many channels are staged at a time.
  static Index staged_channels(const TensorView& view) {
    using namespace machine::winograd;
    return view.channel_stride == 1 ? kStagedPixelChannels : kStagedChannels;
  }

  void move_to(const Box& tiles) {
    map_.move_to(box_of(tiles));
    if (std::exchange(tiles_, tiles.size) == tiles.size) return;
    shape_.list_corners(grid(tiles_), layout_.pitch, corners_);
    pitch_ = pitches(shape_.rank, grid(tiles_), row_);
  }

  // Before a staged tile is transformed, `inspect(tile, first, count)` sees it. It holds `count` of
  // the channels, from `first` on.
  template <class Inspect>
  void read(const void* tensor, Index first_channel, Index channels, const Inspect& inspect) {
    WinogradTiles<T> job{shape_.nested, static_cast<Index>(corners_.size())};
    job.corners = corners_.data(), job.tile_step = row_, job.point_step = point_step_;
    job.outer_step = shape_.outer_step(layout_.pitch);
    job.inner_step = shape_.inner_step(layout_.pitch);
    for (Index c = 0; c < channels; c += step_) {
      job.width = lesser(step_, channels - c);
      staged_.read(map_, tensor, first_channel + c, job.width);
      inspect(staged_.get(), c, job.width);
      for (Index phase = 0; phase < phases_; ++phase) {
        job.spatial = staged_.get() + layout_.phases[phase];
        job.points = points_.get() + phase * phase_step_ + c;
        math_kernels<T>().winograd(shape_.scheme, of_source_ ? Transform::kBt : Transform::kA, job);
      }
    }
  }

  // Where each phase of each position of the current box lies in the staged tile.
  void list_staged(Indices& rows) const {
    Extents size = box_of({{}, tiles_}).size;
    rows.clear();
    for_each_index(shape_.rank, size.data(), layout_.pitch.data(), layout_.pitch.data(), 0, 0,
                   [&](Index at, Index) {
                     for (Index phase : layout_.phases) rows.push_back(at + phase);
                   });
  }

  const T* at_point(Index point) const { return points_.get() + point * point_step_; }
  const TileLayout& staged() const { return layout_; }
  Index row() const { return row_; }                // From one tile to the next.
  Index phase_step() const { return phase_step_; }  // Within a tile's row.
  const Extents& pitch() const { return pitch_; }   // Of the current box's grid of tiles.

 private:
  Extents grid(const Extents& tiles) const { return of_source_ ? shape_.with_halo(tiles) : tiles; }
  Box box_of(const Box& tiles) const {
    return of_source_ ? shape_.source_box(tiles) : shape_.result_box(tiles);
  }

  const Shape& shape_;
  const bool of_source_;
  const Index phases_, phase_step_, row_, point_step_, step_;
  const TileLayout layout_;
  TileMap map_;
  SourceTile<T> staged_;
  Scratch<T> points_;
  Extents tiles_{}, pitch_{};
  Indices corners_;
};

}  // namespace tpe::cpu::winograd
