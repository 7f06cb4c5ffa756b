#include "select/tuning.h"

#include <algorithm>
#include <cmath>

namespace tpe::select {
namespace {

// The short list has stock, and this many of ours whose estimates are within reach of the lowest.
constexpr size_t kMostOfOurs = 3;
constexpr double kReach = 3;
// The runs after the first stop at this many calls' time in all, or after this many rounds.
constexpr double kBudgetCalls = 16;
constexpr int kRounds = 4;
// A candidate that is this much behind runs no more. Its first run may also have paid for page
// faults, or for a kernel that stock compiles, and so may stock's second, as its heap settles.
constexpr double kHopeless = 1.5, kSetupSeconds = 1e-3, kStockSetupSeconds = 50e-3;

// On the CPU, stock's calls in a half type keep getting faster for longer than tuning may take. So
// where the estimates favour stock, ours must be this many times as fast.
constexpr double kUnsettled = 1.75;

struct Runner {
  std::shared_ptr<const Candidate> candidate;
  double seconds = HUGE_VAL;  // The least so far, since noise only ever adds.
};

// The reference comes first.
std::vector<Runner> short_list(Candidates candidates) {
  std::stable_sort(candidates.begin(), candidates.end(),
                   [](auto& a, auto& b) { return a->estimate < b->estimate; });
  std::vector<Runner> list;
  double reach = HUGE_VAL;
  size_t ours = 0;
  for (const auto& candidate : candidates) {
    if (candidate->is_stock()) continue;
    if (ours++ < kMostOfOurs && candidate->estimate <= reach) list.push_back({candidate});
    reach = std::min(reach, kReach * candidate->estimate);
  }
  for (const auto& candidate : candidates) {
    // Stock may crash where it is not trusted, so there it runs only if it would without tuning.
    if (candidate->is_stock() && (candidate->is_trusted || candidate == candidates[0]))
      list.insert(candidate->is_trusted ? list.begin() : list.end(), {candidate});
  }
  const auto reference =
      std::find_if(list.begin(), list.end(), [](auto& r) { return !r.candidate->needs_timing; });
  if (reference != list.end()) std::rotate(list.begin(), reference, reference + 1);
  return list;
}

std::string disagreement(const Problem& problem, const Candidate& dropped,
                         const Candidate& reference) {
  const ConvArguments& layer = problem.arguments;
  const char* pass = problem.target == Target::kW      ? "weight gradient"
                     : problem.target == layer.input() ? "input gradient"
                                                       : "output";
  std::ostringstream text;
  text << "torch_pad_ext's tune() dropped " << dropped.name << ", which disagrees with "
       << reference.name << " on the " << pass << " of a" << (layer.transposed ? " transposed" : "")
       << " convolution with input " << problem.layouts[layer.input()].sizes << ", weight "
       << problem.layouts.w.sizes << ", stride " << layer.stride << ", padding " << layer.offset
       << ", dilation " << layer.dilation << " and groups " << layer.groups;
  return text.str();
}

}  // namespace

Selection tune(const Problem& problem, Candidates candidates, Device& device) {
  const std::vector<Runner> listed = short_list(candidates);
  if (listed.size() == 1) return cheapest(candidates, {true, 0});

  std::vector<Runner> runners;
  double spent = 0, best = HUGE_VAL;
  const auto run = [&](Runner& runner) {
    const double seconds = device.time(*runner.candidate);
    // Stock's first call pays for its setup without tuning too, so that is not counted.
    const bool is_first_of_stock = runner.candidate->is_stock() && runner.seconds == HUGE_VAL;
    spent += is_first_of_stock ? 0 : seconds, runner.seconds = std::min(runner.seconds, seconds);
  };
  for (Runner runner : listed) {
    // Those that are left promise less than the ones that have used up half of the time.
    if (!runner.candidate->is_stock() && spent > kBudgetCalls / 2 * best) continue;
    run(runner);
    if (runners.empty()) {
      device.keep_as_reference();
    } else if (!device.agrees_with_reference()) {
      if (runner.candidate->is_trusted)
        device.warn(disagreement(problem, *runner.candidate, *runners[0].candidate));
      continue;
    }
    best = std::min(best, runner.seconds);
    runners.push_back(runner);
  }

  for (int round = 0; round < kRounds; ++round) {
    std::vector<Runner*> close;
    double cost = 0;
    for (Runner& runner : runners) {
      const bool is_stock = runner.candidate->is_stock();
      const double setup = is_stock ? kStockSetupSeconds : kSetupSeconds;
      const int allowed = is_stock ? 2 : 1;
      if (runner.seconds > kHopeless * best + (round < allowed ? setup : 0)) continue;
      close.push_back(&runner), cost += runner.seconds;
    }
    if (close.size() < 2 || (round > 1 && spent + cost > kBudgetCalls * best)) break;
    for (Runner* runner : close) run(*runner), best = std::min(best, runner->seconds);
  }

  const auto by_estimate = cheapest(candidates, {true, 0}).candidate;
  for (const Runner& runner : runners) {
    const bool is_favoured = runner.candidate->is_stock() && runner.candidate == by_estimate &&
                             size_of(problem.number) == 2 &&
                             !runners.back().candidate->needs_timing;
    if (is_favoured && runner.seconds < kUnsettled * best) return {by_estimate, Basis::kTiming, 0};
  }

  Selection selection{nullptr, Basis::kTiming, HUGE_VAL};
  for (const Runner& runner : runners) {
    if (runner.seconds == best && !selection.candidate) selection.candidate = runner.candidate;
    if (runner.candidate->is_stock()) selection.saved = runner.seconds - best;
  }
  return selection;
}

}  // namespace tpe::select
