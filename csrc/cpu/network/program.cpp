#include "cpu/network/program.h"

#include <algorithm>
#include <utility>

namespace tpe::cpu {
namespace {

// Sums and products of a few such sizes and bytes cannot overflow.
constexpr Index kMostNumber = Index{1} << 31, kMostElements = Index{1} << 44;

// The code is a string of bytes, eight to a word. A number takes seven bits of each of its bytes,
// lowest first, and its sign is its lowest bit.
class Reader {
 public:
  Reader(const Indices& code, const std::vector<double>& numbers)
      : code_(code), numbers_(numbers) {}

  Index next(Index least, Index end) {
    Index bits = 0;
    for (int shift = 0;; shift += 7) {
      check(at_ / 8 < code_.size() && shift < 35, "code must come from the backend, got one that ",
            "breaks off at byte ", at_);
      const Index byte = code_[at_ / 8] >> at_ % 8 * 8 & 255;
      ++at_, bits |= (byte & 127) << shift;
      if (byte < 128) break;
    }
    const Index value = bits & 1 ? ~(bits >> 1) : bits >> 1;
    check(value >= least && value < end, "code must hold a number from ", least, " to ", end - 1,
          " before byte ", at_, ", got ", value);
    return value;
  }

  Step step(Index given, Index known) {
    Step step;
    step.kind = static_cast<Step::Kind>(next(0, Step::kKinds));
    step.is_channels_last = next(0, 2), step.is_output = next(0, 2);
    step.input = next(0, known);
    for (Index* value : {&step.other, &step.residual, &step.scale})
      *value = next(Step::kNone, known);
    for (Index* tensor : {&step.shift, &step.mean, &step.variance, &step.alpha, &step.inv_beta,
                          &step.weight, &step.bias}) {
      *tensor = next(Step::kNone, given);
    }
    for (double* number : {&step.eps, &step.factor, &step.input_slope, &step.activation.first,
                           &step.activation.second}) {
      *number = numbers_[next(0, numbers_.size())];
    }
    step.activation.kind = static_cast<Activation::Kind>(next(0, Activation::kKinds));
    step.transposed = next(0, 2), step.groups = next(1, kMostNumber);
    const Index rank = next(0, kMaxSpatialAxes + 1);
    for (Indices* list : {&step.kernel, &step.stride, &step.dilation}) {
      for (Index a = 0; a < rank; ++a) list->push_back(next(1, kMostNumber));
    }
    for (Indices* list : {&step.before, &step.after, &step.modes}) {
      for (Index a = 0; a < rank; ++a) list->push_back(next(-kMostNumber, kMostNumber));
    }
    return step;
  }

 private:
  const Indices& code_;
  const std::vector<double>& numbers_;
  size_t at_ = 0;
};

void check_extent(const Indices& sizes) {
  double elements = 1;
  for (Index size : sizes) elements *= greater(size, 0);
  check(elements > 0 && elements < kMostElements,
        "a program's tensors must be neither empty nor huge, got shape ", sizes);
}

Indices window_sizes(const Step& step, Indices sizes) {
  check(step.kernel.size() + 2 == sizes.size(), "a step with a kernel of size ", step.kernel,
        " cannot take shape ", sizes);
  for (size_t a = 0; a < step.kernel.size(); ++a) {
    const __int128 size = sizes[a + 2], reach = (step.kernel[a] - 1) * step.dilation[a] + 1;
    const Index edges = step.before[a] + step.after[a];
    const __int128 found = step.transposed
                               ? (size - 1) * step.stride[a] + reach - edges
                               : (size + edges - reach + step.stride[a]) / step.stride[a];
    sizes[a + 2] = std::clamp<__int128>(found, 0, kMostElements);
  }
  return sizes;
}

Indices result_sizes(const Step& step, const std::vector<Value>& values) {
  Indices sizes = values[step.input].layout.sizes;
  check(sizes.size() > 2 && sizes.size() <= kMaxSpatialAxes + 2,
        "a step's input must have a batch, channels and positions, got shape ", sizes);
  switch (step.kind) {
    case Step::kConv: {
      check(step.weight != Step::kNone && values[step.weight].layout.rank() >= 2,
            "a convolution must have a weight of two axes or more, got value ", step.weight);
      const Indices& weight = values[step.weight].layout.sizes;
      check(step.groups <= weight[0], "groups must divide the first axis of weight of shape ",
            weight, ", got ", step.groups);
      sizes[1] = step.transposed ? weight[1] * step.groups : weight[0];
      return window_sizes(step, std::move(sizes));
    }
    case Step::kMaxPool:
      for (size_t a = 0; a < step.kernel.size(); ++a) {
        check(step.dilation[a] == 1 && !step.transposed && step.before[a] >= 0 &&
                  greater(step.before[a], step.after[a]) < step.kernel[a],
              "a pool must pad by less than its kernel of size ", step.kernel, ", got ",
              step.before);
      }
      return window_sizes(step, std::move(sizes));
    case Step::kMean:
      std::fill(sizes.begin() + 2, sizes.end(), 1);
      return sizes;
    case Step::kJoin:
      check(step.other != Step::kNone && values[step.other].layout.rank() > 2,
            "a join must have a second tensor with positions, got value ", step.other);
      sizes[1] += values[step.other].channels();
      return sizes;
    case Step::kGroupNorm:
      check(sizes[1] % step.groups == 0, "groups must divide the channels of shape ", sizes,
            ", got ", step.groups);
      return sizes;
    default:
      return sizes;
  }
}

void check_conv(const Program& program, Index index) {
  const Step& step = program.steps[index];
  ConvLayouts layouts = program.conv_layouts(index);
  const ConvArguments arguments = program.conv_arguments(index);
  const Indices sizes = layouts[arguments.output()].sizes;
  complete_layouts(arguments.output(), layouts, {sizes.begin() + 2, sizes.end()}, arguments);
  check(std::equal(step.kernel.begin(), step.kernel.end(), layouts.w.sizes.begin() + 2),
        "weight must have a kernel of size ", step.kernel, ", got shape ", layouts.w.sizes);
  if (step.bias == Step::kNone) return;
  const Indices& bias = program.values[step.bias].layout.sizes;
  check(bias == Indices{sizes[1]}, "bias must have shape [", sizes[1], "], got shape ", bias);
}

// Has a step read a copy of a given tensor, if that lies otherwise than its result.
void conform(Program& program, Index& operand, const Indices& sizes, bool is_channels_last) {
  const Value value = program.values[operand];
  check(value.layout.sizes == sizes, "an operand must have shape ", sizes, ", got shape ",
        value.layout.sizes);
  Layout wanted = dense_layout(sizes, is_channels_last);
  if (has_strides_of(value.layout, wanted)) return;
  check(operand < program.given, "a step must have its operand's layout, got strides ",
        value.layout.strides, " for shape ", sizes);
  program.copied.push_back(std::exchange(operand, program.values.size()));
  program.values.push_back({std::move(wanted), value.number});
}

}  // namespace

Index Value::elements() const {
  Index count = 1;
  for (Index size : layout.sizes) count *= size;
  return count;
}

Program::Program(const Indices& code, const std::vector<double>& numbers,
                 std::vector<Value> tensors)
    : given(tensors.size()), values(std::move(tensors)) {
  for (const Value& tensor : values) check_extent(tensor.layout.sizes);
  Reader reader(code, numbers);
  for (Index left = reader.next(1, kMostNumber); left > 0; --left) {
    const Step& step = steps.emplace_back(reader.step(given, values.size()));
    const Indices sizes = result_sizes(step, values);
    check_extent(sizes);
    values.push_back({dense_layout(sizes, step.is_channels_last), values[step.input].number});
  }
  for (Index index = 0; index < std::ssize(steps); ++index) {
    Step& step = steps[index];
    const Value input = values[step.input], result = values[result_of(index)];
    for (Index operand : {step.other, step.residual, step.weight, step.bias}) {
      check(operand == Step::kNone || values[operand].number == input.number, "value ", operand,
            " must have the dtype of value ", step.input);
    }
    for (Index row : step.rows()) {
      if (row != Step::kNone) row_strides(index, row);
    }
    check(step.activation.kind != Activation::kSnake || lesser(step.alpha, step.inv_beta) >= 0,
          "a snake must have both its tensors, got values ", step.alpha, " and ", step.inv_beta);
    check(step.is_channels_last || (step.kind != Step::kLayerNorm && step.kind != Step::kMaxPool),
          "a layer norm or a pool must be channels-last, got step ", index);
    if (step.kind == Step::kConv) {
      check_conv(*this, index);
    } else {
      const bool turns = step.kind == Step::kRelayout;
      conform(*this, step.input, input.layout.sizes, step.is_channels_last != turns);
    }
    if (step.residual != Step::kNone)
      conform(*this, step.residual, result.layout.sizes, step.is_channels_last);
    if (step.kind == Step::kJoin) {
      Indices sizes = result.layout.sizes;
      sizes[1] -= input.channels();
      conform(*this, step.other, sizes, step.is_channels_last);
    }
  }
}

ConvLayouts Program::conv_layouts(Index index) const {
  const Step& step = steps[index];
  const Layout &input = values[step.input].layout, &result = values[result_of(index)].layout;
  Layout weight = values[step.weight].layout;
  if (weight.rank() == 2)
    weight.sizes.resize(input.rank(), 1), weight.strides.resize(input.rank(), 1);
  return step.transposed ? ConvLayouts{input, weight, result} : ConvLayouts{result, weight, input};
}

ConvArguments Program::conv_arguments(Index index) const {
  const Step& step = steps[index];
  return {step.stride, step.before, step.dilation, step.groups, step.modes, step.transposed};
}

RowStrides Program::row_strides(Index index, Index row) const {
  const auto& [sizes, strides] = values[row].layout;
  const Index count = values[row].elements();
  const Indices& result = values[result_of(index)].layout.sizes;
  if (count == 1) return {0, 0};
  const bool may_vary = steps[index].kind == Step::kMap;
  if (may_vary && sizes.size() == result.size() && sizes[0] == result[0] && sizes[1] == result[1] &&
      count == sizes[0] * sizes[1]) {
    return {strides[1], sizes[0] > 1 ? strides[0] : 0};
  }
  const auto axis = std::find(sizes.begin(), sizes.end(), count);
  check(count == result[1] && axis != sizes.end(), "a row must have one value for each channel of ",
        "shape ", result, ", got shape ", sizes);
  return {strides[axis - sizes.begin()], 0};
}

}  // namespace tpe::cpu
