#include "cpu/network/plan.h"

#include <map>

#include "cpu/network/chains.h"
#include "cpu/network/rows.h"
#include "cpu/simd/kernels.h"

namespace tpe::cpu {
namespace {

// Hands out the lowest gap that fits, which keeps to the memory that is most likely in the cache.
class Buffer {
 public:
  Index take(Index bytes, Index last_step) {
    bytes = round_up(greater(bytes, 1), kCacheLine);
    Index at = 0;
    for (const auto& [start, part] : parts_) {
      if (start - at >= bytes) break;
      at = start + part.bytes;
    }
    parts_[at] = {bytes, last_step};
    size = greater(size, at + bytes);
    check(size < kMaxExtent, "a program's tensors are too large, at ", size, " bytes");
    return at;
  }

  void keep_until(Index at, Index last_step) { parts_[at].last_step = last_step; }

  void free_before(Index step) {
    std::erase_if(parts_, [&](const auto& entry) { return entry.second.last_step < step; });
  }

  Index size = 0;

 private:
  struct Part {
    Index bytes, last_step;
  };
  std::map<Index, Part> parts_;
};

}  // namespace

NetworkPlan::NetworkPlan(Program given, const Selector& select)
    : program(std::move(given)),
      choices(program.steps.size()),
      places(program.values.size(), kApart),
      last_reads(program.values.size()) {
  for (Index index = 0; index < std::ssize(program.steps); ++index) {
    const Step& step = program.steps[index];
    if (step.kind == Step::kConv)
      choices[index] =
          select(index, program.conv_layouts(index), program.conv_arguments(index), false);
    for (Index value :
         {step.input, step.other, step.residual, step.scale, program.result_of(index)}) {
      if (value != Step::kNone) last_reads[value] = index;
    }
  }
  stages = cut_into_stages(program, choices, select);

  Buffer buffer;
  for (Stage& stage : stages) {
    buffer.free_before(stage.begin);
    const Index last = stage.end - 1, result = program.result_of(last);
    const Step& step = program.steps[last];
    const bool is_apart = step.is_output || (step.kind == Step::kConv && !choices[last]);
    const bool keeps_places =
        step.kind == Step::kMap || step.kind == Step::kGroupNorm || step.kind == Step::kLayerNorm;
    // Writing where it has just read costs a step no further cache misses. But it may read its
    // other operands after it has written, as a layer norm does its residual.
    const bool reads_once =
        step.input != step.other && step.input != step.residual && step.input != step.scale;
    if (!is_apart && keeps_places && stage.begin == last && places[step.input] != kApart &&
        last_reads[step.input] == last && reads_once) {
      buffer.keep_until(places[result] = places[step.input], last_reads[result]);
    } else if (!is_apart) {
      places[result] = buffer.take(program.values[result].bytes(), last_reads[result]);
    }
    Index rows = 0;
    for (Index each = stage.begin; each < stage.end; ++each)
      rows += row_sets(each) * rows_bytes(each);
    stage.bands_at = buffer.take(2 * stage.threads * stage.band_bytes, last);
    stage.rows_at = buffer.take(rows, last);
  }
  buffer_bytes = buffer.size;
}

Index NetworkPlan::rows_bytes(Index step) const {
  const Value& result = program.values[program.result_of(step)];
  return Rows::bytes(result.number, result.channels());
}

Index NetworkPlan::row_sets(Index index) const {
  const Step& step = program.steps[index];
  const bool varies = step.kind == Step::kGroupNorm ||
                      (step.scale != Step::kNone && program.row_strides(index, step.scale).sample);
  return varies ? program.values[step.input].layout.sizes[0] : 1;
}

}  // namespace tpe::cpu
