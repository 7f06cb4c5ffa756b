// The positions are cut into parts by the shape alone. Each part has a mean and squared distances
// of its own, so a large mean costs no digits, and the parts are combined in float64.
#include "cpu/network/moments.h"

#include <numeric>

#include "cpu/runtime/instruction_set.h"
#include "cpu/runtime/scratch.h"
#include "cpu/runtime/threads.h"
#include "cpu/simd/network/kernels.h"

namespace tpe::cpu {
namespace {

constexpr Index kPartElements = 16384, kLeastPositions = 32, kMostTerms = 1024;

template <class T>
GroupMoments moments_of(const Value& value, const char* data, Index groups, bool with_variances) {
  const Index samples = value.layout.sizes[0], channels = value.channels();
  const Index positions = value.positions();
  // A plane is all the positions of `width` channels.
  const Index width = value.layout.strides[1] == 1 ? channels : 1;
  const Index planes = samples * channels / width;
  const Index most =
      width == 1 ? kPartElements : std::clamp(kPartElements / width, kLeastPositions, kMostTerms);
  const Index length = ceil_div(positions, ceil_div(positions, most));
  const Index parts = ceil_div(positions, length);
  const auto count = [&](Index part) { return lesser(length, positions - part * length); };
  const Scratch<T> means(planes * parts * width),
      squares(with_variances ? planes * parts * width : 0);
  const auto moments = network_kernels(value.number).moments;
  parallel(planes * parts, threads_for(value.bytes() / 16.0), [&](Index begin, Index end) {
    for (Index task = begin; task < end; ++task) {
      const Index at = (task / parts * positions + task % parts * length) * width;
      moments({data + at * size_of(value.number), count(task % parts), width,
               means.get() + task * width,
               with_variances ? squares.get() + task * width : nullptr});
    }
  });

  // Each channel's average of a term over the parts, and then that of its group.
  const auto averaged = [&](const auto& term) {
    std::vector<double> found(samples * channels);
    for (Index plane = 0; plane < planes; ++plane) {
      for (Index part = 0; part < parts; ++part) {
        const Index at = (plane * parts + part) * width, first = plane * width;
        const double terms = count(part), share = 1.0 / positions;
        for (Index c = 0; c < width; ++c)
          found[first + c] += term(at + c, first + c, terms) * share;
      }
    }
    const Index members = channels / groups;
    for (auto group = found.begin(); members > 1 && group != found.end(); group += members)
      std::fill_n(group, members, std::accumulate(group, group + members, 0.0) / members);
    return found;
  };
  GroupMoments found{
      averaged([&](Index at, Index, double terms) { return terms * means.get()[at]; })};
  if (!with_variances) return found;
  found.variances = averaged([&](Index at, Index channel, double terms) {
    const double away = means.get()[at] - found.means[channel];
    return squares.get()[at] + terms * away * away;
  });
  return found;
}

}  // namespace

GroupMoments group_moments(const Value& value, const void* data, Index groups,
                           bool with_variances) {
  const auto moments = value.number == Number::kFloat64 ? moments_of<double> : moments_of<float>;
  return moments(value, static_cast<const char*>(data), groups, with_variances);
}

}  // namespace tpe::cpu
