// A chain saves writing a wide tensor to the outer caches and reading it back. It pays with the
// rows that neighbouring bands both compute, and with reading the weights again for each band.
#include "cpu/network/chains.h"

#include <map>
#include <numeric>

#include "cpu/runtime/instruction_set.h"
#include "cpu/runtime/threads.h"

namespace tpe::cpu {
namespace {

constexpr Index kLongestChain = 4;
// What a step reads and writes of one band, and the weights that stay in the cache beside that.
constexpr double kBandBytes = 512 << 10, kHeldWeightBytes = 384 << 10;
// In cycles: for a byte that two stages pass between them, if their tensors are nearer or further
// than kNearBytes for each thread, and for a byte of weights that is read again.
constexpr double kNearBytes = 512 << 10, kNearByte = 0.02, kFarByte = 0.08, kWeightByte = 0.04;
constexpr double kStageCycles = 4000, kPieceCycles = 3000, kVectorCycles = 4;
// A step that is no convolution and runs alone shares out bands of this size.
constexpr Index kLoneBandBytes = 32 << 10, kMostLoneBands = 256;

class Cutter {
 public:
  Cutter(const Program& program, const std::vector<Choice>& choices, const Selector& select)
      : program_(program), choices_(choices), select_(select), reads_(program.values.size()) {
    for (const Step& step : program.steps) {
      for (Index value : {step.input, step.other, step.residual, step.scale}) {
        if (value != Step::kNone) ++reads_[value];
      }
    }
  }

  // Finds the cuts that save most, from the end backwards.
  std::vector<Stage> stages() const {
    const Index count = program_.steps.size();
    std::vector<double> saved(count + 1);
    std::vector<Stage> first(count);
    for (Index begin = count - 1; begin >= 0; --begin) {
      saved[begin] = saved[begin + 1], first[begin] = lone(begin);
      const Index limit =
          forced_ != 0 && can_band(begin) ? lesser(begin + kLongestChain, count) : 0;
      for (Index end = begin + 2; end <= limit && continues(end - 1); ++end) {
        Stage stage = banded(begin, end, bands_for(begin, end));
        const double total = saved[end] + (forced_ > 0 ? end - begin - 1 : saving(stage));
        if (total > saved[begin]) saved[begin] = total, first[begin] = std::move(stage);
      }
    }
    std::vector<Stage> found;
    for (Index begin = 0; begin < count; begin = found.back().end) {
      found.push_back(choose_for_bands(first[begin]) ? std::move(first[begin]) : lone(begin));
    }
    return found;
  }

 private:
  const Value& result(Index step) const { return program_.values[program_.result_of(step)]; }
  const Value& input(Index step) const { return program_.values[program_.steps[step].input]; }
  static Index rows(const Value& value) { return value.layout.sizes[2]; }
  static Index samples(const Value& value) { return value.layout.sizes[0]; }
  static Index row_bytes(const Value& value) {
    return value.bytes() / samples(value) / rows(value);
  }

  double cycles(Index step) const {
    if (choices_[step]) return choices_[step]->schedule.cycles;
    return kVectorCycles * greater(input(step).bytes(), result(step).bytes()) /
           kernels().vector_bytes;
  }

  // Winograd's tiles would move with the bands, and its layers wait for no memory anyway.
  bool can_band(Index index) const {
    const Step& step = program_.steps[index];
    if (!step.is_channels_last || !step.has_epilogue()) return false;
    if (step.kind != Step::kConv) return true;
    const Index reach = (step.kernel[0] - 1) * step.dilation[0] + 1;
    return choices_[index] && !choices_[index]->schedule.spreads && !step.transposed &&
           step.modes[0] == 0 && lesser(step.before[0], step.after[0]) >= 0 &&
           greater(step.before[0], step.after[0]) < reach;
  }

  bool continues(Index index) const {
    const Step& step = program_.steps[index];
    return can_band(index) && step.kind != Step::kGroupNorm &&
           step.input == program_.result_of(index - 1) && reads_[step.input] == 1 &&
           !program_.steps[index - 1].is_output;
  }

  Stage lone(Index step) const {
    if (program_.steps[step].kind == Step::kConv || !can_band(step)) return {step, step + 1};
    const Index bytes = greater(input(step).bytes(), result(step).bytes()) / samples(result(step));
    return banded(step, step + 1, lesser(ceil_div(bytes, kLoneBandBytes), kMostLoneBands));
  }

  Index bands_for(Index begin, Index end) const {
    if (forced_ > 0) return ceil_div(rows(result(end - 1)), forced_);
    double most = 0;
    for (Index step = begin; step < end; ++step)
      most = std::max<double>(most, input(step).bytes() + result(step).bytes());
    const Index batch = samples(result(begin)), needed = most / batch / kBandBytes + 1;
    return round_up(needed, threads_ / std::gcd(batch, threads_));
  }

  Stage banded(Index begin, Index end, Index count) const {
    Stage stage{begin, end};
    const Index total = rows(result(end - 1));
    count = lesser(count, total);
    for (Index band = 0; band < count; ++band) {
      std::vector<Piece>& pieces = stage.bands.emplace_back(end - begin);
      Index first = total / count * band + lesser(band, total % count);
      Index last = first + total / count - (band >= total % count);
      for (Index index = end - 1; index >= begin; --index) {
        Piece& piece = pieces[index - begin] = {first, last - first + 1};
        if (index < end - 1)
          stage.band_bytes = greater(stage.band_bytes, piece.count * row_bytes(result(index)));
        const Step& step = program_.steps[index];
        if (step.kind == Step::kConv || step.kind == Step::kMaxPool) {
          first = greater(first * step.stride[0] - step.before[0], 0);
          last = last * step.stride[0] - step.before[0] + (step.kernel[0] - 1) * step.dilation[0];
          last = lesser(last, rows(input(index)) - 1);
        }
        piece.source_first = first, piece.source_count = last - first + 1;
      }
    }
    double work = 0;
    for (Index step = begin; step < end; ++step) work += cycles(step);
    stage.band_bytes = round_up(stage.band_bytes, kCacheLine);
    stage.threads = lesser(threads_for(work), count * samples(result(begin)));
    return stage;
  }

  // In cycles, over all threads.
  double saving(const Stage& stage) const {
    const Index tasks = stage.bands.size() * samples(result(stage.begin));
    double whole = 0, chained = 0, weights = 0;
    for (Index index = stage.begin; index < stage.end; ++index) {
      double computed = 0;
      for (const auto& band : stage.bands) computed += band[index - stage.begin].count;
      whole += cycles(index);
      chained += cycles(index) * computed / rows(result(index));
      if (choices_[index]) {
        chained += tasks * kPieceCycles;
        weights += program_.values[program_.steps[index].weight].bytes();
      }
      if (index == stage.begin) continue;
      const double bytes = input(index).bytes();
      whole +=
          threads_ * kStageCycles + bytes * (bytes > threads_ * kNearBytes ? kFarByte : kNearByte);
    }
    chained += kWeightByte * weights * ((weights > kHeldWeightBytes ? tasks : stage.threads) - 1);
    // Threads that have no band left wait for the others.
    const Index threads = threads_for(whole);
    return whole - chained * round_up(tasks, threads) / tasks;
  }

  // Fails if a band would not get its layer's algorithm, and so its packed weight and its rounding.
  bool choose_for_bands(Stage& stage) const {
    const WorkingAlone alone;
    for (Index index = stage.begin; index < stage.end && !stage.bands.empty(); ++index) {
      if (!choices_[index]) continue;
      const Step& step = program_.steps[index];
      ConvLayouts layouts = program_.conv_layouts(index);
      ConvArguments arguments = program_.conv_arguments(index);
      std::map<std::array<Index, 3>, Choice> known;
      for (std::vector<Piece>& band : stage.bands) {
        Piece& piece = band[index - stage.begin];
        layouts.x.sizes[0] = layouts.y.sizes[0] = 1;
        layouts.x.sizes[2] = piece.count, layouts.y.sizes[2] = piece.source_count;
        arguments.offset[0] = step.before[0] + piece.source_first - piece.first * step.stride[0];
        Choice& choice = known[{piece.count, piece.source_count, arguments.offset[0]}];
        if (!choice) choice = select_(index, layouts, arguments, true);
        if (!choice || (choice->name != choices_[index]->name && forced_ < 0)) return false;
        piece.choice = choice;
      }
    }
    return true;
  }

  const Program& program_;
  const std::vector<Choice>& choices_;
  const Selector& select_;
  Indices reads_;
  const Index threads_ = thread_count(), forced_ = forced_band_rows;
};

}  // namespace

std::vector<Stage> cut_into_stages(const Program& program, const std::vector<Choice>& choices,
                                   const Selector& select) {
  return Cutter(program, choices, select).stages();
}

}  // namespace tpe::cpu
