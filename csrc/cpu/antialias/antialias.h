// BigVGAN's anti-aliased activation, in one pass over each channel:
//
//   y[t]      = gain * sum over i of input[i] * up[t + crop - 2 i],   for 0 <= t < doubled_size
//   s[t]      = y[t] + inv_beta * sin(alpha * y[t])^2
//   output[o] = sum over k of down[k] * s[2 o + k - pad]
//
// Beyond their ends, `input` and `s` repeat their first and last values.
#pragma once

#include "plan/common.h"

namespace tpe::cpu {

// An operand with `size` values for each channel. A step of 0 shares them.
struct ChannelRows {
  const float* data;
  Index size, channel_step, step;

  float at(Index channel, Index i = 0) const { return data[channel * channel_step + i * step]; }
};

struct AntialiasedSnake {
  ChannelRows input, up, down, alpha, inv_beta;
  Index batch, batch_step, channels;
  float gain;
  Index crop, doubled_size, pad, output_size;
};

// Every size must be positive. `output` is dense.
void antialiased_snake(const AntialiasedSnake& call, float* output);

}  // namespace tpe::cpu
