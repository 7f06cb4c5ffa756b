// A run of a network's layers, which one call makes.
//
//   1. program.h reads the steps that the compile backend wrote, and works out every shape.
//   2. plan.h asks the selector about each convolution, joins steps into chains that run by bands
//      of rows, and gives each tensor between them a place in one buffer. The bindings keep it.
//   3. execute.h runs its stages.
//
// A value is one of the tensors that the call is given or, counting on from those, a step's result.
// Most steps end in the epilogue of cpu/simd/activation.h.
#pragma once

#include <array>

#include "cpu/simd/activation.h"
#include "plan/conv.h"

namespace tpe::cpu {

struct Step {
  // In the order of `Op` in torch_pad_ext/_ops/programs.py.
  enum Kind {
    kConv,       // A weight of two axes is a linear layer's.
    kMap,        // Only the epilogue. Its scale may differ from sample to sample.
    kGroupNorm,  // The epilogue's mean and variance are those of each sample's groups.
    kLayerNorm,  // Over the channels of each position.
    kMaxPool,
    kMean,      // Over all positions. This and the later kinds have no epilogue.
    kJoin,      // Puts the channels of `other` after the input's.
    kRelayout,  // Its input has the other layout.
    kKinds
  };
  static constexpr Index kNone = -1;

  bool has_epilogue() const { return kind < kMean; }
  // The tensors of the result's rank that it reads, and the rows of one value for each channel.
  std::array<Index, 3> maps() const { return {input, other, residual}; }
  std::array<Index, 6> rows() const { return {scale, shift, mean, variance, alpha, inv_beta}; }

  Kind kind;
  bool is_channels_last, is_output;
  Index input, other, residual, weight, bias, scale, shift, mean, variance, alpha, inv_beta;
  double eps, factor, input_slope;
  Activation activation;
  bool transposed;
  Index groups;
  Indices kernel, stride, before, after, dilation, modes;
};

struct Value {
  Layout layout;
  Number number;

  Index channels() const { return layout.sizes[1]; }
  Index elements() const;
  Index bytes() const { return elements() * size_of(number); }
  Index positions() const { return elements() / channels() / layout.sizes[0]; }  // Of one sample.
};

// A row's strides, between channels and between samples.
struct RowStrides {
  Index channel, sample;
};

// All of it has been checked, and no value is empty.
struct Program {
  Program(const Indices& code, const std::vector<double>& numbers, std::vector<Value> tensors);

  Index result_of(Index step) const { return given + step; }
  ConvLayouts conv_layouts(Index step) const;
  ConvArguments conv_arguments(Index step) const;
  RowStrides row_strides(Index step, Index row) const;

  Index given;
  std::vector<Step> steps;
  // After the results come copies of the given tensors that a step needs in another layout.
  std::vector<Value> values;
  Indices copied;
};

}  // namespace tpe::cpu
