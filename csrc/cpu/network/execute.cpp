#include "cpu/network/execute.h"

#include "cpu/network/moments.h"
#include "cpu/network/relayout.h"
#include "cpu/network/rows.h"
#include "cpu/runtime/instruction_set.h"
#include "cpu/runtime/threads.h"
#include "cpu/simd/network/kernels.h"

namespace tpe::cpu {
namespace {

// A layer norm's results are finished while this many bytes of them are in the innermost cache.
constexpr Index kBlockBytes = 16 << 10;
constexpr double kByteCycles = 1.0 / 16;

// In bytes, from the start of a value.
Index offset_of(const Value& value, Index sample, Index row) {
  return (sample * value.layout.strides[0] + row * value.layout.strides[2]) * size_of(value.number);
}

void map_pixels(const Value& value, char* result, const char* source, Index positions,
                const Epilogue& epilogue) {
  if (result == source && epilogue.is_idle()) return;
  const Index channels = value.channels();
  const Run run{0, positions};
  dtype_kernels(value.number).finish({result, epilogue, &run, 1, channels, 1, channels, source});
}

}  // namespace

Execution::Execution(const NetworkPlan& plan, char* buffer)
    : plan_(plan), program_(plan.program), buffer_(buffer) {
  for (Index place : plan.places)
    addresses.push_back(place == NetworkPlan::kApart ? nullptr : buffer + place);
}

std::vector<Epilogue> Execution::epilogues(Index index, char* memory) const {
  const Step& step = program_.steps[index];
  const Value& result = program_.values[program_.result_of(index)];
  const Index channels = result.channels();
  GroupMoments moments;
  if (step.kind == Step::kGroupNorm)
    moments = group_moments(program_.values[step.input], addresses[step.input], step.groups, true);
  std::vector<Epilogue> found(plan_.row_sets(index));
  for (Index sample = 0; sample < std::ssize(found); ++sample) {
    const auto row = [&](Index value) -> Row {
      if (value == Step::kNone) return {};
      const RowStrides strides = program_.row_strides(index, value);
      const Number number = program_.values[value].number;
      return {addresses[value] + sample * strides.sample * size_of(number), number,
              strides.channel};
    };
    Rows rows{row(step.scale), row(step.shift), row(step.mean),  row(step.variance),
              step.eps,        step.factor,     row(step.alpha), row(step.inv_beta)};
    if (step.kind == Step::kGroupNorm) {
      rows.mean = {&moments.means[sample * channels], Number::kFloat64};
      rows.variance = {&moments.variances[sample * channels], Number::kFloat64};
    }
    Epilogue& epilogue = found[sample];
    epilogue = rows.epilogue(result.number, channels, memory + sample * plan_.rows_bytes(index));
    epilogue.residual = address(step.residual), epilogue.activation = step.activation;
  }
  return found;
}

void Execution::run(const Stage& stage) {
  if (!stage.bands.empty()) return run_bands(stage);
  const Index index = stage.begin;
  const Step& step = program_.steps[index];
  if (step.kind == Step::kMean) return average(index);
  if (step.kind == Step::kJoin) return join(index);
  if (step.kind == Step::kRelayout) {
    const Index result = program_.result_of(index);
    return relayout(program_.values[result], step.is_channels_last, addresses[result],
                    addresses[step.input]);
  }
  const std::vector<Epilogue> found = epilogues(index, buffer_ + stage.rows_at);
  if (step.kind != Step::kConv) return map_planes(index, found);
  convolve(step, *plan_.choices[index], addresses[program_.result_of(index)], addresses[step.input],
           found[0]);
}

void Execution::convolve(const Step& step, const Candidate& candidate, char* result, char* source,
                         const Epilogue& epilogue) const {
  candidate.run({step.transposed ? source : result, addresses[step.weight],
                 step.transposed ? result : source, address(step.bias),
                 epilogue.is_idle() ? nullptr : &epilogue});
}

void Execution::run_bands(const Stage& stage) const {
  std::vector<std::vector<Epilogue>> all;
  char* memory = buffer_ + stage.rows_at;
  for (Index index = stage.begin; index < stage.end; ++index) {
    all.push_back(epilogues(index, memory));
    memory += all.back().size() * plan_.rows_bytes(index);
  }
  const Index input = program_.steps[stage.begin].input, bands = stage.bands.size();
  const auto run_band = [&](Index sample, const std::vector<Piece>& pieces, char* own) {
    char* source =
        addresses[input] + offset_of(program_.values[input], sample, pieces[0].source_first);
    for (Index place = 0; place < std::ssize(pieces); ++place) {
      const Index index = stage.begin + place, value = program_.result_of(index);
      const Index at = offset_of(program_.values[value], sample, pieces[place].first);
      char* const result =
          index + 1 == stage.end ? addresses[value] + at : own + place % 2 * stage.band_bytes;
      const Epilogue& epilogue = all[place][all[place].size() > 1 ? sample : 0];
      run_piece(index, pieces[place], result, source, epilogue.moved(at, 0));
      source = result;
    }
  };
  std::atomic<Index> workers{0};
  parallel_workers(program_.values[input].layout.sizes[0] * bands, stage.threads, 1, [&] {
    char* const own = buffer_ + stage.bands_at + 2 * workers++ * stage.band_bytes;
    return [&, own](Index begin, Index end) {
      const WorkingAlone alone;
      for (Index task = begin; task < end; ++task)
        run_band(task / bands, stage.bands[task % bands], own);
    };
  });
}

void Execution::run_piece(Index index, const Piece& piece, char* result, char* source,
                          const Epilogue& epilogue) const {
  const Step& step = program_.steps[index];
  if (step.kind == Step::kConv) return convolve(step, *piece.choice, result, source, epilogue);
  const Value& value = program_.values[program_.result_of(index)];
  const Index positions = value.positions() / value.layout.sizes[2] * piece.count;
  if (step.kind == Step::kMaxPool) pool(index, piece, result, source), source = result;
  if (step.kind != Step::kLayerNorm) return map_pixels(value, result, source, positions, epilogue);
  const Index bytes = value.channels() * size_of(value.number),
              block = ceil_div(kBlockBytes, bytes);
  for (Index first = 0; first < positions; first += block) {
    const Index at = first * bytes, count = lesser(block, positions - first);
    network_kernels(value.number)
        .normalize(result + at, source + at, count, value.channels(), step.eps);
    map_pixels(value, result + at, result + at, count, epilogue.moved(at, 0));
  }
}

void Execution::pool(Index index, const Piece& piece, char* result, const char* source) const {
  const Step& step = program_.steps[index];
  const Value& value = program_.values[program_.result_of(index)];
  // The band as a pool of its own.
  Indices sizes = value.layout.sizes, source_sizes = program_.values[step.input].layout.sizes;
  Indices before = step.before, lines, grown;
  sizes[2] = piece.count, source_sizes[2] = piece.source_count;
  before[0] += piece.source_first - piece.first * step.stride[0];
  const Indices pitch = dense_layout(source_sizes, true).strides;
  const Index last = step.kernel.size() - 1, channels = value.channels();
  Index count = 1;
  for (Index a = 0; a < last; ++a) count *= sizes[a + 2];
  for (Index line = 0; line < count; ++line) {
    lines.assign(1, 0);
    for (Index a = last - 1, rest = line; a >= 0; rest /= sizes[a-- + 2]) {
      const Index start = rest % sizes[a + 2] * step.stride[a] - before[a];
      grown.clear();
      for (Index at = greater(start, 0); at < lesser(start + step.kernel[a], source_sizes[a + 2]);
           ++at) {
        for (Index known : lines) grown.push_back(known + at * pitch[a + 2]);
      }
      lines.swap(grown);
    }
    network_kernels(value.number)
        .max_pool({result + line * sizes.back() * channels * size_of(value.number), source,
                   lines.data(), lines.data() + lines.size(), sizes.back(), channels,
                   source_sizes.back(), step.kernel[last], step.stride[last], before[last]});
  }
}

void Execution::map_planes(Index index, const std::vector<Epilogue>& epilogues) const {
  const Value& value = program_.values[program_.result_of(index)];
  char* const result = addresses[program_.result_of(index)];
  const char* const source = addresses[program_.steps[index].input];
  const Index channels = value.channels(), planes = value.layout.sizes[0] * channels;
  const Run run{0, value.positions()};
  parallel(planes, threads_for(2 * kByteCycles * value.bytes()), [&](Index begin, Index end) {
    for (Index plane = begin, count; plane < end; plane += count) {
      const Index at = plane * run.count * size_of(value.number), channel = plane % channels;
      const Epilogue& epilogue = epilogues[epilogues.size() > 1 ? plane / channels : 0];
      count = lesser(end - plane, channels - channel);
      dtype_kernels(value.number)
          .finish({result + at, epilogue.moved(at, channel * sum_size(value.number)), &run, 1, 1,
                   run.count, count, source + at});
    }
  });
}

void Execution::average(Index index) const {
  const Index input = program_.steps[index].input;
  const Value& value = program_.values[input];
  const GroupMoments moments = group_moments(value, addresses[input], value.channels(), false);
  with_number(value.number, [&]<class S>(S) {
    S* result = reinterpret_cast<S*>(addresses[program_.result_of(index)]);
    for (double mean : moments.means) *result++ = narrow<S>(static_cast<Sum<S>>(mean));
  });
}

void Execution::join(Index index) const {
  const Step& step = program_.steps[index];
  const Value& value = program_.values[program_.result_of(index)];
  // Channels-last tensors alternate at every position, and contiguous ones at every sample.
  const Index turns = value.layout.sizes[0] * (step.is_channels_last ? value.positions() : 1);
  const Index both = value.bytes() / turns, first = program_.values[step.input].bytes() / turns;
  parallel(turns, threads_for(kByteCycles * value.bytes()), [&](Index begin, Index end) {
    for (Index turn = begin; turn < end; ++turn) {
      char* const result = addresses[program_.result_of(index)] + turn * both;
      std::memcpy(result, addresses[step.input] + turn * first, first);
      std::memcpy(result + first, addresses[step.other] + turn * (both - first), both - first);
    }
  });
}

}  // namespace tpe::cpu
