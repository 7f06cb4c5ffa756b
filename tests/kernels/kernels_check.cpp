// Checks the CPU kernels without torch, for processors that only an emulator provides. All values
// are small whole numbers, so a sum is exact in any order and results must equal the naive ones.
// Winograd's transforms round, so its results only have to be near them.
#include <algorithm>
#include <array>
#include <cmath>
#include <iostream>
#include <map>
#include <random>
#include <thread>

#include "cpu/conv/conv.h"
#include "cpu/pad/pad.h"
#include "cpu/runtime/instruction_set.h"
#include "cpu/runtime/scratch.h"
#include "cpu/runtime/threads.h"

namespace tpe {

Index cpu::thread_count() { return 3; }

void cpu::run_on_pool(Index count, void (*work)(Index, Index, void*), void* context) {
  std::vector<std::thread> threads;
  for (Index i = 0; i < count; ++i) threads.emplace_back(work, i, i + 1, context);
  for (std::thread& thread : threads) thread.join();
}

namespace {

using Values = std::vector<double>;  // A tensor's elements, with the last axis innermost.
using Bytes = std::vector<unsigned char>;

constexpr int kPadCases = 200, kConvCases = 96;
constexpr Number kNumbers[] = {Number::kFloat32, Number::kFloat64, Number::kBFloat16,
                               Number::kFloat16};
constexpr unsigned char kUnwritten = 0xff;  // A NaN in every type.

Index draw(Index least, Index most) {
  static std::mt19937 generator(0);
  return least + generator() % (most - least + 1);
}

Index count_of(const Indices& sizes) {
  Index count = 1;
  for (Index size : sizes) count *= size;
  return count;
}

Values draw_values(const Indices& sizes) {
  Values values(count_of(sizes));
  for (double& value : values) value = draw(-2, 2);
  return values;
}

// Where each of `Values` lies in memory.
Indices offsets_of(const Layout& layout) {
  Indices offsets{0};
  for (Index a = 0; a < layout.rank(); ++a) {
    Indices next;
    for (Index outer : offsets) {
      for (Index i = 0; i < layout.sizes[a]; ++i) next.push_back(outer + i * layout.strides[a]);
    }
    offsets = std::move(next);
  }
  return offsets;
}

Bytes store(const Values& values, const Layout& layout, Number number) {
  Bytes bytes(values.size() * size_of(number));
  const Indices offsets = offsets_of(layout);
  with_number(number, [&](auto zero) {
    for (size_t i = 0; i < values.size(); ++i) {
      const auto element = narrow<decltype(zero)>(values[i]);
      std::memcpy(&bytes[offsets[i] * sizeof zero], &element, sizeof zero);
    }
  });
  return bytes;
}

// The wanted bytes come from `store`, which rounds once. Zeros and NaNs may differ in their bits.
bool equal(const Bytes& got, const Bytes& wanted, Number number, bool near = false) {
  return with_number(number, [&](auto a) {
    auto b = a;
    for (size_t i = 0; i < wanted.size(); i += sizeof a) {
      std::memcpy(&a, &got[i], sizeof a);
      std::memcpy(&b, &wanted[i], sizeof b);
      const double slack = 1e-2 + (sizeof a == 2 ? std::abs(widen(b)) / 128 : 0);
      if (near && std::isfinite(widen(b)) && std::abs(widen(a) - widen(b)) <= slack) continue;
      if (widen(a) != widen(b) && !(std::isnan(widen(a)) && std::isnan(widen(b)))) return false;
    }
    return true;
  });
}

// The element at position t of a continued axis, or -1 for the constant.
Index source(Mode mode, Index size, Index t) {
  while (t < 0 || t >= size) {
    if (mode == Mode::kConstant) return -1;
    if (mode == Mode::kReplicate || size == 1) return t < 0 ? 0 : size - 1;
    if (mode == Mode::kCircular) t += t < 0 ? size : -size;
    if (mode == Mode::kReflect) t = t < 0 ? -t : 2 * size - 2 - t;
    if (mode == Mode::kSymmetric) t = t < 0 ? -1 - t : 2 * size - 1 - t;
  }
  return t;
}

struct PadCase {
  Indices plain, padded, widths, modes;
  Indices sources{0};  // For each padded element, the plain one that it copies, or -1.
};

PadCase draw_pad() {
  PadCase c;
  const Index rank = draw(2, 5), last_size = rank < 5 && draw(0, 1) ? 150 : 12;
  for (Index a = 0; a < rank; ++a) {
    const Index size = draw(1, a == rank - 1 ? last_size : 7), mode = draw(0, 4);
    const bool padded = a >= 2 || a == rank - 1 || draw(0, 3) == 0;
    const Index least = size > 2 ? -1 : 0, most = draw(0, 3) ? 2 : 9;
    const Index before = padded ? draw(least, most) : 0, after = padded ? draw(least, most) : 0;
    c.plain.push_back(size);
    c.padded.push_back(before + size + after);
    c.widths.insert(c.widths.begin(), {before, after});
    c.modes.insert(c.modes.begin(), mode);

    const bool crops_first = static_cast<Mode>(mode) == Mode::kCircular;
    const Index first = crops_first && before < 0, kept = size - first - (crops_first && after < 0);
    Indices next;
    for (Index outer : c.sources) {
      for (Index o = 0; o < c.padded.back(); ++o) {
        const Index i = source(static_cast<Mode>(mode), kept, o - before - first);
        next.push_back(outer < 0 || i < 0 ? -1 : outer * size + first + i);
      }
    }
    c.sources = std::move(next);
  }
  return c;
}

void check_pad(const PadCase& c, bool channels_last) {
  const Layout layout = dense_layout(c.plain, channels_last);
  const PadProblem problem = plan_pad(PadDirection::kForward, layout, c.widths, c.modes);
  const Indices from = offsets_of(layout), to = offsets_of(problem.output);
  for (Index size : {1, 2, 4, 8, 16}) {
    Fill fill;
    for (Index i = 0; i < 16; ++i) fill.bytes[i] = 1 + i % size;
    Bytes plain(from.size() * size), got(to.size() * size, kUnwritten), wanted = got;
    for (unsigned char& byte : plain) byte = draw(0, kUnwritten - 1);
    for (size_t o = 0; o < to.size(); ++o) {
      const Index i = c.sources[o];
      std::memcpy(&wanted[to[o] * size], i < 0 ? fill.bytes : &plain[from[i] * size], size);
    }
    cpu::pad(problem.plan, size, fill, plain.data(), got.data());
    check(got == wanted, "pad is wrong for sizes ", c.plain, ", strides ", layout.strides,
          ", widths ", c.widths, ", modes ", c.modes, " and elements of ", size, " bytes");
  }
}

void check_pad_adjoint(const PadCase& c, bool channels_last) {
  const Layout layout = dense_layout(c.padded, channels_last);
  const PadProblem problem = plan_pad(PadDirection::kAdjoint, layout, c.widths, c.modes);
  const Values padded = draw_values(c.padded);
  Values sums(count_of(c.plain));
  for (size_t o = 0; o < padded.size(); ++o) {
    if (c.sources[o] >= 0) sums[c.sources[o]] += padded[o];
  }
  for (Number number : kNumbers) {
    const Bytes wanted = store(sums, problem.output, number);
    Bytes got(wanted.size(), kUnwritten);
    cpu::pad_adjoint(problem.plan, number, store(padded, layout, number).data(), got.data());
    check(equal(got, wanted, number), "pad_adjoint is wrong for sizes ", c.padded, ", strides ",
          layout.strides, ", widths ", c.widths, ", modes ", c.modes, " and number ",
          static_cast<int>(number));
  }
}

struct ConvValues {
  Values x, w, y, bias;
};

struct ConvCase {
  Indices x, w, y;  // Sizes.
  ConvArguments arguments;
  ConvValues given, wanted;
};

// The three partial derivatives of the sum in plan/conv.h, term by term.
ConvValues naive_sums(const ConvCase& c) {
  std::vector<std::array<Index, 3>> terms{{0, 0, 0}};  // Positions in x, w and y.
  for (size_t a = 2; a < c.x.size(); ++a) {
    const Index stride = c.arguments.stride[a - 2], dilation = c.arguments.dilation[a - 2];
    const Mode mode = static_cast<Mode>(c.arguments.modes[a - 2]);
    decltype(terms) next;
    for (Index o = 0; o < c.y[a]; ++o) {
      for (Index k = 0; k < c.w[a]; ++k) {
        const Index t = o + c.arguments.offset[a - 2] - k * dilation;
        const Index i = t % stride == 0 ? source(mode, c.x[a], t / stride) : -1;
        if (i < 0) continue;
        for (const auto& [x, w, y] : terms) {
          next.push_back({x * c.x[a] + i, w * c.w[a] + k, y * c.y[a] + o});
        }
      }
    }
    terms = std::move(next);
  }

  const auto plane = [](const Indices& sizes) { return count_of(sizes) / sizes[0] / sizes[1]; };
  const ConvValues& in = c.given;
  ConvValues out{Values(in.x.size()), Values(in.w.size()), Values(in.y.size()), Values(c.y[1])};
  for (Index i = 0; i < count_of(c.y); ++i) {
    const Index channel = i / plane(c.y) % c.y[1];
    out.y[i] = in.bias[channel];
    out.bias[channel] += in.y[i];
  }
  for (Index n = 0; n < c.x[0]; ++n) {
    for (Index ci = 0; ci < c.w[0]; ++ci) {
      for (Index co = 0; co < c.w[1]; ++co) {
        const Index group = ci / (c.w[0] / c.arguments.groups);
        const Index x0 = (n * c.x[1] + ci) * plane(c.x), w0 = (ci * c.w[1] + co) * plane(c.w);
        const Index y0 = (n * c.y[1] + group * c.w[1] + co) * plane(c.y);
        for (const auto& [x, w, y] : terms) {
          out.y[y0 + y] += in.x[x0 + x] * in.w[w0 + w];
          out.x[x0 + x] += in.y[y0 + y] * in.w[w0 + w];
          out.w[w0 + w] += in.x[x0 + x] * in.y[y0 + y];
        }
      }
    }
  }
  return out;
}

// Goes round the ranks and four families: dense, depthwise, few outputs and small groups.
ConvCase draw_conv(Index index) {
  const Index rank = index % 3 + 1;
  const std::array<Index, 3> families[] = {{1, draw(16, 37), draw(9, 21)},
                                           {draw(2, 21), 1, 1},
                                           {1, draw(3, 20), draw(1, 3)},
                                           {draw(2, 3), draw(1, 5), draw(1, 5)}};
  const auto [groups, in, out] = families[index % 4];
  const Index batch = draw(1, 2), longest = rank == 1 ? 120 : rank == 2 ? 11 : 4;
  const bool pointwise = index % 10 == 0, usual = draw(0, 1), extends = draw(0, 3) == 0;
  ConvCase c;
  c.x = {batch, groups * in}, c.w = {groups * in, out}, c.y = {batch, groups * out};
  c.arguments.groups = groups;
  for (Index a = 0; a < rank; ++a) {
    if (pointwise) {
      c.x.push_back(draw(2, longest)), c.y.push_back(c.x.back()), c.w.push_back(1);
      for (Indices* ones : {&c.arguments.stride, &c.arguments.dilation}) ones->push_back(1);
      for (Indices* zeros : {&c.arguments.offset, &c.arguments.modes}) zeros->push_back(0);
      continue;
    }
    const Index size = draw(1, longest), stride = usual ? 2 : draw(1, rank == 3 ? 2 : 4);
    const Index kernel = usual ? 4 : draw(1, 8 - rank * 2), dilation = usual ? 1 : draw(1, 2);
    const Index offset = draw(-1, 2), full = (size - 1) * stride + (kernel - 1) * dilation + 1;
    c.x.push_back(size);
    c.w.push_back(kernel);
    c.y.push_back(std::max<Index>(full - offset - draw(-1, 2), 1));
    c.arguments.stride.push_back(stride);
    c.arguments.offset.push_back(offset);
    c.arguments.dilation.push_back(dilation);
    c.arguments.modes.push_back(extends ? draw(0, 4) : 0);
  }
  c.given = {draw_values(c.x), draw_values(c.w), draw_values(c.y), draw_values({c.y[1]})};
  if (index % 7 == 0) c.given.x[draw(0, count_of(c.x) - 1)] = INFINITY;
  c.wanted = naive_sums(c);
  return c;
}

// Forces an algorithm, unless `code` is past the last one.
bool force(Index code) try {
  cpu::force_algorithm(code);
  return true;
} catch (const std::runtime_error&) {
  return false;
}

// How often each algorithm ran, for each target.
using Runs = std::map<Index, Indices>;

void check_conv(const ConvCase& c, Target target, Number number, bool channels_last, Runs& runs) {
  ConvLayouts layouts{dense_layout(c.x, channels_last), dense_layout(c.w, channels_last),
                      dense_layout(c.y, channels_last)};
  const Indices& sizes = layouts[target].sizes;
  complete_layouts(target, layouts, Indices(sizes.begin() + 2, sizes.end()), c.arguments);
  const ConvPlan plan = plan_conv(target, number, layouts, c.arguments, 1);
  const Layout row{{c.y[1]}, {1}};
  Bytes x = store(c.given.x, layouts.x, number), w = store(c.given.w, layouts.w, number);
  Bytes y = store(c.given.y, layouts.y, number), bias = store(c.given.bias, row, number);
  const auto of_target = [=](auto& x, auto& w, auto& y) -> auto& {
    return target == Target::kX ? x : target == Target::kW ? w : y;
  };
  Bytes& got = of_target(x, w, y);
  const Bytes wanted =
      store(of_target(c.wanted.x, c.wanted.w, c.wanted.y), layouts[target], number);

  const auto run = [&](Index code, cpu::Packed packed) {
    const cpu::Choice choice(plan, packed);
    const Index chosen = choice.algorithm();
    if (code >= 0 && chosen != code) return;
    std::fill(got.begin(), got.end(), kUnwritten);
    if (target == Target::kW) std::fill(bias.begin(), bias.end(), kUnwritten);
    choice.run({x.data(), w.data(), y.data(), target == Target::kX ? nullptr : bias.data()});
    check(equal(got, wanted, number, cpu::algorithm_names()[chosen] == "winograd") &&
              (target != Target::kW || equal(bias, store(c.wanted.bias, row, number), number)),
          "algorithm ", chosen, " is wrong for target ", static_cast<int>(target), ", number ",
          static_cast<int>(number), ", x ", c.x, " with strides ", layouts.x.strides, ", w ", c.w,
          ", y ", c.y, ", stride ", c.arguments.stride, ", offset ", c.arguments.offset,
          ", dilation ", c.arguments.dilation, ", modes ", c.arguments.modes, " and ", packed.bytes,
          " packed bytes");
    ++runs.try_emplace(chosen, 3).first->second[static_cast<int>(target)];
  };
  for (Index code = -1; force(code); ++code) {
    run(code, {});
    const cpu::Choice packer(plan, cpu::Choice::ToPack{});
    const Index bytes = target == Target::kW ? 0 : packer.packed_bytes();
    const cpu::Scratch<char> packed(bytes);
    if (bytes > 0) packer.pack(w.data(), packed.get());
    if (bytes > 0) run(code, {packed.get(), bytes});
  }
}

void check_pads() {
  for (int i = 0; i < kPadCases; ++i) {
    const PadCase c = draw_pad();
    for (bool channels_last : {false, true}) {
      check_pad(c, channels_last);
      check_pad_adjoint(c, channels_last);
    }
  }
  std::cout << kPadCases << " pads and their adjoints are exact" << std::endl;
}

void check_convolutions() {
  std::vector<ConvCase> cases;
  for (int i = 0; i < kConvCases; ++i) cases.push_back(draw_conv(i));
  for (Number number : kNumbers) {
    for (bool channels_last : {false, true}) {
      Runs runs;
      for (const ConvCase& c : cases) {
        check_conv(c, Target::kY, number, channels_last, runs);
        check_conv(c, Target::kW, number, channels_last, runs);
        // The bindings make the other modes' input gradient from this one and `pad_adjoint`.
        if (c.arguments.modes == Indices(c.arguments.modes.size(), 0)) {
          check_conv(c, Target::kX, number, channels_last, runs);
        }
      }
      std::cout << "number " << static_cast<int>(number)
                << (channels_last ? ", channels-last" : ", contiguous")
                << ": runs of each algorithm for [y, x, w]:";
      for (Index code = 0; force(code); ++code) {
        const std::string_view name = cpu::algorithm_names()[code];
        const bool applies = name == "pointwise" ? !channels_last && size_of(number) > 2
                                                 : channels_last || name != "depthwise_pixels";
        check(runs.count(code) > 0 || !applies, "no case reaches algorithm ", code);
        std::cout << ' ' << runs[code];
      }
      std::cout << std::endl;
    }
  }
}

}  // namespace
}  // namespace tpe

int main() try {
  tpe::check_pads();
  tpe::check_convolutions();
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
