// Three algorithms that split a strided convolution into stride-1 ones, as phases.h describes. With
// r a phase of y and j the shifts of that phase's taps, the transposed convolution is
//
//   y[q * stride + r, co] = sum over j and ci of  x[q - j, ci] * w[ci, co, tap(r, j)]
//
// and the other two operators read the same sum towards x and towards w. The steps are:
//
//   1. blocking.cpp   cuts the channels into blocks and the positions into tiles, to fit the cache.
//   2. packing.cpp    rewrites each block of the weight as one matrix for each shift.
//   3. forward.cpp    stages a tile, multiplies it (product.h), and stores the result, towards x
//                     or y. weight_gradient.cpp stages both tiles and sums their products.
//
// They differ in what a vector holds: result channels (`phase_gemm`), neighbouring positions
// (`phase_rows`), or neighbouring groups of one channel each (`depthwise_channels`).
#include "cpu/conv/conv.h"
#include "cpu/conv/polyphase/packing.h"

namespace tpe::cpu {
namespace {

std::optional<Schedule> schedule(const Request& request, Phases::Numbering numbering, Lanes lanes) {
  const ConvPlan& plan = request.plan;
  const Phases* phases = request.phases.get(numbering);
  if (!phases) return {};
  std::optional<PhaseBlocks> blocks = phase_blocks(plan, *phases, lanes);
  if (!blocks) return {};
  std::optional<PhaseBlocking> blocking = phase_blocking(plan, std::move(*blocks), request.packed);
  if (!blocking) return {};

  Schedule result{blocking->cycles, blocking->bytes};
  result.form = static_cast<Index>(numbering);
  if (request.packed) {
    const PhaseWeights form(plan, blocking->blocks, false);
    result.packed_bytes = form.block_size() * blocking->blocks.count() * sum_size(plan.number);
    result.pack = [&plan, blocks = blocking->blocks](const void* weight, void* packed) {
      const PhaseWeights weights(plan, blocks);
      plan.number == Number::kFloat64 ? weights.pack_all(weight, static_cast<double*>(packed))
                                      : weights.pack_all(weight, static_cast<float*>(packed));
    };
  } else if (blocking->tiling.count() > 1) {
    result.shared_bytes = blocking->weight_bytes;
  }
  result.run = [&plan, blocking = std::move(*blocking),
                packed = request.packed ? request.packed->data : nullptr](const ConvData& data) {
    return plan.target == Target::kW ? sum_phases(plan, blocking, data)
                                     : apply_phases(plan, blocking, data, packed);
  };
  return result;
}

// The tight numbering is never packed ahead. It depends on the offset, which a streaming layer
// changes.
std::optional<Schedule> schedule(const Request& request, Lanes lanes) {
  using Numbering = Phases::Numbering;
  const PackedWeight* packed = request.packed;
  std::optional<Schedule> best;
  for (Numbering numbering : {Numbering::kShared, Numbering::kTight, Numbering::kApart}) {
    const Index form = static_cast<Index>(numbering);
    if (packed && (numbering == Numbering::kTight ||
                   (packed->form != PackedWeight::kAnyForm && packed->form != form)))
      continue;
    std::optional<Schedule> offer = schedule(request, numbering, lanes);
    if (offer && form == forced_form()) return offer;
    keep_cheaper(best, std::move(offer));
  }
  return best;
}

}  // namespace

std::optional<Schedule> schedule_phase_gemm(const Request& request) {
  return schedule(request, Lanes::kChannels);
}

std::optional<Schedule> schedule_phase_rows(const Request& request) {
  return schedule(request, Lanes::kPositions);
}

std::optional<Schedule> schedule_depthwise_channels(const Request& request) {
  return schedule(request, Lanes::kGroups);
}

}  // namespace tpe::cpu
