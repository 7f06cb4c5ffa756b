// Asks every algorithm of the table for a schedule, and runs the one that the selector took.
#include <atomic>

#include "cpu/conv/bias.h"
#include "cpu/conv/conv.h"
#include "cpu/conv/direct.h"
#include "cpu/conv/finite.h"
#include "cpu/conv/fusion.h"
#include "cpu/conv/machine.h"
#include "cpu/conv/trim.h"
#include "cpu/runtime/instruction_set.h"
#include "cpu/runtime/threads.h"

namespace tpe::cpu {

struct Prepared {
  Prepared(const ConvPlan& given, const select::Wishes& wishes)
      : wishes(wishes), whole(given), trimmed(whole), plan(trimmed.plan), phases(plan) {}
  Prepared(const Prepared&) = delete;

  const select::Wishes wishes;
  const ConvPlan whole;
  const Trimmed trimmed;
  const ConvPlan& plan;
  const PhaseSplits phases;
};

namespace {

struct Algorithm {
  std::string_view name;
  std::optional<Schedule> (*schedule)(const Request&);
};

#define TPE_ENTRY(name) {#name, schedule_##name},
constexpr Algorithm kAlgorithms[] = {TPE_CONV_ALGORITHMS(TPE_ENTRY)};
constexpr Index kCount = std::size(kAlgorithms);
static_assert(kAlgorithms[0].name == "direct", "The first algorithm must apply to every call.");

// What a packed weight starts with.
struct alignas(kCacheLine) Header {
  Index algorithm, form, instruction_set, has_frames;
  std::array<Index, 2> kept_taps;
};

std::atomic<Index> forced_scheme{-1}, ran{0};

Header header_of(const Packed& packed) {
  check(packed.bytes > Index{sizeof(Header)} &&
            reinterpret_cast<Index>(packed.data) % sizeof(double) == 0,
        "packed must hold more than ", sizeof(Header), " aligned bytes, got ", packed.bytes);
  Header header;
  std::memcpy(&header, packed.data, sizeof header);
  check(header.algorithm >= 0 && header.algorithm < kCount && header.form >= 0,
        "packed must come from `pack`, got algorithm ", header.algorithm, " and form ",
        header.form);
  return header;
}

// An algorithm's schedule, with the packed weight if there is one and it is no slower.
std::optional<Schedule> ask(const Algorithm& algorithm, const Prepared& prepared,
                            const PackedWeight* packed) {
  const bool allow_spreading = prepared.wishes.allows_winograd;
  std::optional<Schedule> offer;
  if (packed) {
    offer = algorithm.schedule({prepared.plan, prepared.phases, packed, allow_spreading});
    if (offer && offer->pack && packed->data) {
      check(offer->packed_bytes == packed->bytes, "packed must hold ",
            offer->packed_bytes + sizeof(Header), " bytes, got ", packed->bytes + sizeof(Header));
    } else if (offer && offer->packed_bytes > packed->bytes) {
      offer.reset();
    }
  }
  auto plain = algorithm.schedule({prepared.plan, prepared.phases, nullptr, allow_spreading});
  if (plain && (!offer || plain->cycles < machine::kUnpackedShare * offer->cycles)) return plain;
  return offer;
}

// `packed` is for the algorithm `packer`, or with -1 for any.
select::Candidates ask_all(const std::shared_ptr<const Prepared>& prepared,
                           const PackedWeight* packed, Index packer) {
  const auto is_forced = [&](const Algorithm& algorithm) {
    return select::code_of(algorithm.name) == prepared->wishes.forced;
  };
  std::vector<std::shared_ptr<Candidate>> found;
  std::shared_ptr<const Candidate> substitute;
  for (Index index = 0; index < kCount; ++index) {
    std::optional<Schedule> offer =
        ask(kAlgorithms[index], *prepared, packer < 0 || packer == index ? packed : nullptr);
    if (!offer) continue;
    Candidate& added = *found.emplace_back(std::make_shared<Candidate>());
    added.name = kAlgorithms[index].name, added.estimate = offer->cycles * kCycleSeconds;
    added.workspace = static_cast<Index>(std::min<double>(
        threads_for(offer->cycles) * offer->thread_bytes + offer->shared_bytes, kMaxExtent));
    added.prepared = prepared, added.algorithm = index, added.schedule = std::move(*offer);
    if (!added.schedule.spreads && (!substitute || added.estimate < substitute->estimate))
      substitute = found.back();
    if (index == 0 && is_forced(kAlgorithms[0])) break;
  }
  for (const auto& candidate : found) {
    if (candidate->schedule.spreads) candidate->substitute = substitute;
  }
  return {found.begin(), found.end()};
}

std::shared_ptr<const Candidate> best_of(const select::Candidates& ours,
                                         const select::Wishes& wishes) {
  return std::static_pointer_cast<const Candidate>(select::cheapest(ours, wishes).candidate);
}

// The algorithms see to the infinities and NaNs of x and y themselves. What is left are the calls
// that Winograd declines, and a weight that is not finite, which the zeros around a tile turn into
// NaN.
void run_trimmed(const Candidate& candidate, const ConvData& data) {
  const ConvPlan& plan = candidate.prepared->plan;
  const Index bit = Index{1} << candidate.algorithm;
  if (!(ran.load(std::memory_order_relaxed) & bit)) ran |= bit;
  if (candidate.schedule.run(data)) return;
  if (candidate.substitute) return run_trimmed(*candidate.substitute, data);
  if (plan.target == Target::kW || is_weight_finite(plan, data)) return;
  // An epilogue hides which sums were finite, so it waits until they are mended.
  const ConvData bare{data.x, data.w, data.y, data.bias};
  if (data.epilogue) candidate.schedule.run(bare);
  convolve_directly(plan, bare, Results::kSpoiledByPadding);
  finish_target(plan, data);
}

}  // namespace

Indices Packed::form() const {
  if (bytes == 0) return {};
  const Header header = header_of(*this);
  return {header.algorithm,
          header.form,
          header.instruction_set,
          header.has_frames,
          header.kept_taps[0],
          header.kept_taps[1],
          bytes};
}

select::Candidates candidates(const ConvPlan& plan, Packed packed, const select::Wishes& wishes) {
  const auto prepared = std::make_shared<const Prepared>(plan, wishes);
  if (packed.bytes == 0) return ask_all(prepared, nullptr, -1);
  const Header header = header_of(packed);
  const PackedWeight weight{header.form, static_cast<const char*>(packed.data) + sizeof header,
                            packed.bytes - Index{sizeof header}};
  const bool usable = header.instruction_set == static_cast<Index>(instruction_set()) &&
                      header.has_frames == prepared->trimmed.has_frames &&
                      header.kept_taps == prepared->trimmed.kept_taps;
  return ask_all(prepared, usable ? &weight : nullptr, header.algorithm);
}

const ConvPlan& Candidate::plan() const { return prepared->whole; }

void Candidate::run(const ConvData& data) const {
  const auto& [wishes, whole, trimmed, plan, phases] = *prepared;
  if (const Index frames = zero_frames(whole, data.y); frames && is_weight_finite(whole, data)) {
    const auto [shorter, later] = without_frames(whole, data, frames);
    return best_of(candidates(shorter, {}, wishes), wishes)->run(later);
  }
  ConvData own = data;
  own.w = static_cast<char*>(data.w) + trimmed.first_weight * size_of(plan.number);
  // The algorithms fold only a sum over y's own channels into their pass.
  if (plan.target == Target::kW && data.bias && (!plan.transposed || trimmed.has_frames)) {
    sum_bias(whole, data);
    own.bias = nullptr;
  }
  const bool finishes_apart = trimmed.has_frames && plan.target == Target::kY;
  if (finishes_apart) own.epilogue = nullptr;
  run_trimmed(*this, own);
  if (finishes_apart) finish_target(whole, data);
}

Packer::Packer(const ConvPlan& plan) {
  const double plain = static_cast<double>(sum_size(plan.number)) * plan.groups * plan.x_channels *
                       plan.y_channels * plan.total(&ConvAxis::kernel);
  const double most = std::min<double>(
      std::max(machine::kPackedGrowth * plain, machine::kSmallPackedBytes), kMaxExtent);
  const PackedWeight any{PackedWeight::kAnyForm, nullptr, static_cast<Index>(most)};
  const select::Wishes wishes;
  packer_ = best_of(ask_all(std::make_shared<const Prepared>(plan, wishes), &any, -1), wishes);
}

std::array<Index, 2> Packer::kept_taps() const { return packer_->prepared->trimmed.kept_taps; }

Index Packer::packed_bytes() const {
  return packer_->schedule.pack ? sizeof(Header) + packer_->schedule.packed_bytes : 0;
}

void Packer::pack(const void* weight, void* packed) const {
  const Trimmed& trimmed = packer_->prepared->trimmed;
  const Index fields[] = {
      packer_->algorithm, packer_->schedule.form, static_cast<Index>(instruction_set()),
      trimmed.has_frames, trimmed.kept_taps[0],   trimmed.kept_taps[1]};
  std::memset(packed, 0, sizeof(Header));
  std::memcpy(packed, fields, sizeof fields);
  const Index skipped = trimmed.first_weight * size_of(trimmed.plan.number);
  packer_->schedule.pack(static_cast<const char*>(weight) + skipped,
                         static_cast<char*>(packed) + sizeof(Header));
}

std::vector<std::string_view> algorithm_names() {
  std::vector<std::string_view> names;
  for (const Algorithm& algorithm : kAlgorithms) names.push_back(algorithm.name);
  return names;
}

Index force_scheme(Index form) {
  forced_scheme = form;
  return 2 * kSchemeCount;
}

Index forced_form() { return forced_scheme; }

Index algorithms_run() { return ran.exchange(0); }

}  // namespace tpe::cpu
