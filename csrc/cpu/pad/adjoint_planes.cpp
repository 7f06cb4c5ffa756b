// Rows shorter than a vector leave little to do with one. So a vector here runs rows, and sums
// permuted windows of the padded plane. The permutations are worked out once for all planes.
#include "cpu/pad/adjoint_planes.h"

#include "cpu/runtime/instruction_set.h"
#include "cpu/runtime/threads.h"

namespace tpe::cpu {
namespace {

constexpr Index kMaxRowLength = 32, kMaxPlaneSize = 1600;
constexpr Index kLeastPlanes = 256;  // Fewer do not pay for the permutations.

// For each element of a padded plane, the plain one that it is added to.
Indices list_sources(const PadPlan& plan) {
  Indices sources{0};
  for (int a = 1; a < plan.rank; ++a) {
    const PadAxis& axis = plan.axes[a];
    Indices along(axis.padded_size);
    for (Index o = 0; o < axis.padded_size; ++o) along[o] = axis.run(o).first * axis.plain_stride;
    for (Index outer : std::exchange(sources, {})) {
      for (Index inner : along) sources.push_back(outer + inner);
    }
  }
  return sources;
}

struct Windows {
  Windows(const PadPlan& plan, Number number) {
    const Indices sources = list_sources(plan);
    const Index lanes = lanes_of(number), words = sum_size(number) / 4, size = sources.size();
    std::vector<std::vector<Window>> lists(ceil_div(plan.axes[0].plain_stride, lanes));
    // An image joins the first window of its vector that holds it and has its lane free.
    for (Index image = 0; image < size; ++image) {
      const Index vector = floor_div(sources[image], lanes);
      const Index word = (sources[image] - vector * lanes) * words;
      std::vector<Window>& list = lists[vector];
      auto window = std::find_if(list.begin(), list.end(), [&](const Window& each) {
        return image < each.offset + lanes && each.words[word] < 0;
      });
      if (window == list.end()) {
        window = list.insert(window, {{}, lesser(image, size - lanes)});
        std::fill(std::begin(window->words), std::end(window->words), -1);
      }
      for (Index i = 0; i < words; ++i)
        window->words[word + i] = (image - window->offset) * words + i;
    }
    for (const std::vector<Window>& list : lists) {
      all.insert(all.end(), list.begin(), list.end());
      starts.push_back(all.size());
    }
    all.emplace_back();  // A vector with no window still looks at the next one's offset.
  }

  std::vector<Window> all;
  Indices starts{0};
};

}  // namespace

bool has_small_planes(const PadPlan& plan, Number number) {
  const PadAxis &planes = plan.axes[0], &last = plan.axes[plan.rank - 1];
  if (!planes.unpadded() || planes.plain_size < kLeastPlanes ||
      planes.plain_stride > kMaxPlaneSize || last.unpadded() || last.plain_size > kMaxRowLength) {
    return false;
  }
  // The padded planes must be dense, and every element of them an image.
  Index size = 1;
  for (int a = plan.rank - 1; a > 0; size *= plan.axes[a--].padded_size) {
    const PadAxis& axis = plan.axes[a];
    if ((axis.padded_size > 1 && axis.padded_stride != size) || axis.padded_size == 0 ||
        axis.padded_size > kMaxPlaneSize / size ||
        (axis.mode == Mode::kConstant && !axis.unpadded())) {
      return false;
    }
  }
  return size >= lanes_of(number);
}

void pad_adjoint_of_small_planes(const PadPlan& plan, Number number, const void* padded,
                                 void* plain) {
  const Windows windows(plan, number);
  const PadAxis& planes = plan.axes[0];
  const Index size = size_of(number);
  const Index threads = threads_for(4.0 * planes.plain_size * windows.all.size());
  parallel(planes.plain_size, threads, [&](Index begin, Index end) {
    dtype_kernels(number).sum_planes(
        {static_cast<char*>(plain) + begin * planes.plain_stride * size,
         static_cast<const char*>(padded) + begin * planes.padded_stride * size,
         {end - begin, planes.plain_stride, planes.padded_stride},
         windows.all.data(),
         windows.starts.data()});
  });
}

}  // namespace tpe::cpu
