// The selector: the one place that decides what makes a convolution, on any device and route.
//
// A device lists the candidates that support a problem, and stock is one of them. The lowest
// estimate wins, or under `tune()` the fastest that agrees with stock. The answer is remembered.
#pragma once

#include <memory>
#include <string>

#include "plan/conv.h"
#include "select/settings.h"

namespace tpe::select {

// One pass of one layer, with its arguments checked.
struct Problem {
  Target target;
  Number number;
  const ConvLayouts& layouts;
  const ConvArguments& arguments;
  // Whatever else changes the candidates or their speed: the device, its threads, the fused parts.
  Indices context;
  // What a candidate is bound to, but is no faster for, such as the address of a packed weight.
  Indices details;
};

// One way to make a problem. A device derives from it to add what its `run` needs. Threads share
// it, and it holds no tensor.
struct Candidate {
  virtual ~Candidate() = default;
  bool is_stock() const { return name == kStock; }

  std::string_view name;
  double estimate = 0;        // Seconds. Stock's is lowered by the margin that ours must win by.
  Index workspace = 0;        // Bytes.
  bool needs_timing = false;  // Whether only `tune()` may prefer it to another.
  bool is_trusted = true;     // Whether the others may be checked against it.
};
using Candidates = std::vector<std::shared_ptr<const Candidate>>;

// What the selector needs from a device, for the call in hand.
class Device {
 public:
  // Those that support the problem. There is at least one.
  virtual Candidates candidates(const Wishes& wishes) = 0;

  // The rest serves `tune()`. Deterministic mode gets the estimates' choice, whatever was timed.
  virtual bool is_deterministic() = 0;
  // False while a graph is captured, or if the operands are such that a result would prove nothing.
  virtual bool can_time() = 0;
  // Makes the call, holds on to the result, and returns the seconds that it took.
  virtual double time(const Candidate& candidate) = 0;
  virtual void keep_as_reference() = 0;  // The last result.
  virtual bool agrees_with_reference() = 0;
  virtual void warn(const std::string& message) = 0;

 protected:
  ~Device() = default;
};

// In the order of `BASES` in _ops/select.py. A rule leaves nothing to compare.
enum class Basis { kRule, kEstimate, kTiming, kForced };

struct Selection {
  std::shared_ptr<const Candidate> candidate;
  Basis basis;
  double saved;  // Seconds gained over stock. It is infinite where stock may not make the call.
};

// Without `may_time` it runs nothing, and still gives the result of an earlier timing.
Selection select(const Problem& problem, Device& device, bool may_time = true);

// The choice by estimate, with nothing remembered.
Selection cheapest(const Candidates& candidates, const Wishes& wishes);

// For tests that change what a problem's candidates are: drops all that is remembered.
void forget();

}  // namespace tpe::select
