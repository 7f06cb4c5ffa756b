// The doubled signal is kept as two phases, phase[p][j] = s[2 j + p - pad]. Each is a plain filter
// of the input, and the output is a plain filter of both, so nothing is ever interleaved. A task is
// a stretch of one channel's output:
//
//   1. Copy the input that it needs, with its ends repeated.
//   2. Filter that into each phase, and apply the snake.
//   3. Overwrite what lies beyond the ends of the doubled signal with its first or last value.
//   4. Filter the phases into the output.
#include "cpu/antialias/antialias.h"

#include "cpu/runtime/instruction_set.h"
#include "cpu/runtime/scratch.h"
#include "cpu/runtime/threads.h"

namespace tpe::cpu {
namespace {

// In outputs. The input and both phases then take 12 KiB, well within L1.
constexpr Index kStretch = 1024;
constexpr Index kWidestVector = kCacheLine / sizeof(float);
// What the snake costs, counted in taps of a filter.
constexpr double kSnakeTaps = 12;

class Worker {
 public:
  Worker(const AntialiasedSnake& call, float* output)
      : call_(call),
        output_(output),
        reach_((call.up.size - 1) / 2),
        phase_step_(phase_size(lesser(kStretch, call.output_size))),
        window_(phase_step_ + reach_ + 1),
        phases_(2 * phase_step_),
        up_{std::vector<float>(reach_ + 1), std::vector<float>(call.up.size / 2)},
        down_(call.down.size) {
    for (Index m = 0; m <= reach_; ++m) up_offsets_.push_back(reach_ - m);
    for (Index k = 0; k < call.down.size; ++k) down_offsets_.push_back(k % 2 * phase_step_ + k / 2);
  }

  void operator()(Index begin, Index end) {
    const Index stretches = ceil_div(call_.output_size, kStretch);
    for (Index task = begin; task < end; ++task) {
      const Index row = task / stretches, first = task % stretches * kStretch;
      if (task == begin || first == 0) select(row);
      const Index count = lesser(kStretch, call_.output_size - first);
      make_phases(2 * first - call_.pad, phase_size(count));
      kernels_.filter({output_ + row * call_.output_size + first, phases_.get(), down_.data(),
                       down_offsets_.data(), call_.down.size, count});
    }
  }

 private:
  // The values of each phase that `count` outputs read, in whole vectors. The second filter's last
  // vector may read on into the scratch's spare line, for lanes that it does not store.
  Index phase_size(Index count) const {
    return round_up(count + (call_.down.size - 1) / 2, kWidestVector);
  }

  void select(Index row) {
    channel_ = row % call_.channels;
    input_ = call_.input.data + row / call_.channels * call_.batch_step +
             channel_ * call_.input.channel_step;
    for (Index k = 0; k < call_.up.size; ++k) {
      up_[k % 2][k / 2] = call_.gain * call_.up.at(channel_, k);
    }
    for (Index k = 0; k < call_.down.size; ++k) down_[k] = call_.down.at(channel_, k);
  }

  // The last input that s[t] reads.
  Index newest(Index t) const { return floor_div(t + call_.crop, 2); }

  // Copies what `count` values of both phases read, from s[t] on.
  void stage(Index t, Index count) {
    const Index first = newest(t) - reach_, total = count + reach_ + 1;
    const Index size = call_.input.size, step = call_.input.step;
    const Index begin = std::clamp<Index>(-first, 0, total);
    const Index end = std::clamp<Index>(size - first, 0, total);
    float* window = window_.get();
    std::fill(window, window + begin, input_[0]);
    if (step == 1 && begin < end) {
      std::copy(input_ + (first + begin), input_ + (first + end), window + begin);
    } else {
      for (Index i = begin; i < end; ++i) window[i] = input_[(first + i) * step];
    }
    std::fill(window + end, window + total, input_[(size - 1) * step]);
  }

  // Makes s[t], s[t + 2] and so on, from a window that was staged at `staged`.
  void activate(float* to, Index t, Index count, Index staged) {
    const std::vector<float>& taps = up_[floor_mod(t + call_.crop, 2)];
    kernels_.filter_and_snake({to, window_.get() + (newest(t) - newest(staged)), taps.data(),
                               up_offsets_.data(), static_cast<Index>(taps.size()), count},
                              call_.alpha.at(channel_), call_.inv_beta.at(channel_));
  }

  // s[t], given phases of `count` values from s[start] on. A wide pad may leave it outside them.
  float value_at(Index t, Index start, Index count) {
    const Index i = t - start;
    if (i >= 0 && i < 2 * count) return phases_.get()[i % 2 * phase_step_ + i / 2];
    float value;
    stage(t, kWidestVector);
    activate(&value, t, 1, t);
    return value;
  }

  void make_phases(Index start, Index count) {
    stage(start, count);
    for (Index p = 0; p < 2; ++p)
      activate(phases_.get() + p * phase_step_, start + p, count, start);
    if (start < 0) repeat(value_at(0, start, count), 0, lesser(-start, 2 * count));
    if (const Index inside = call_.doubled_size - start; inside < 2 * count) {
      repeat(value_at(call_.doubled_size - 1, start, count), greater(inside, 0), 2 * count);
    }
  }

  // `begin` and `end` count both phases' values, in the signal's order.
  void repeat(float value, Index begin, Index end) {
    for (Index p = 0; p < 2; ++p) {
      float* phase = phases_.get() + p * phase_step_;
      std::fill(phase + (begin + 1 - p) / 2, phase + (end + 1 - p) / 2, value);
    }
  }

  const AntialiasedSnake& call_;
  float* const output_;
  const Kernels& kernels_ = kernels();
  const Index reach_, phase_step_;  // A value of `s` reads up to `reach_` + 1 inputs.
  Scratch<float> window_, phases_;
  std::vector<float> up_[2], down_;  // The even and the odd taps of `up`, times the gain.
  Indices up_offsets_, down_offsets_;
  Index channel_ = 0;
  const float* input_ = nullptr;
};

}  // namespace

void antialiased_snake(const AntialiasedSnake& call, float* output) {
  const Index rows = call.batch * call.channels;
  const double taps = 2 * kSnakeTaps + call.up.size + call.down.size;
  const double cycles = taps * rows * call.output_size / lanes_of(Number::kFloat32);
  parallel_workers(rows * ceil_div(call.output_size, kStretch), threads_for(cycles), 1,
                   [&] { return Worker(call, output); });
}

}  // namespace tpe::cpu
