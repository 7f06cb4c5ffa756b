#include "bindings/cuda/pads.h"

#include <bit>
#include <cmath>

#include "bindings/stock/stock.h"
#include "cuda/runtime/index.h"

namespace tpe {
namespace {

// Stock's mirroring pads spread the batch and the channels over a grid's second and third axes.
constexpr Index kMostPlanes = 65535;

}  // namespace

// Our operator makes every pad itself, but under `tune()` one of stock's only where it has won.
template <>
Tensor pad<Cuda>(const Tensor& input, const Indices& widths, const Indices& modes, double real,
                 double imag, std::optional<int64_t> exact) {
  if (select::settings().tunes && !modes.empty() && widths.size() == 2 * modes.size() &&
      modes == Indices(modes.size(), modes[0])) {
    CudaPad contest(input, widths, checked_mode(modes[0]), false);
    if (contest.is_stocks()) return contest.run(*contest.select().candidate).written;
  }
  return pad<CudaKernels>(input, widths, modes, real, imag, exact);
}

Indices CudaPad::result_sizes() const {
  Indices sizes = layout_of(source_).sizes;
  for (size_t i = 0; i < widths_.size(); ++i)
    sizes.rbegin()[i / 2] += is_gradient_ ? -widths_[i] : widths_[i];
  return sizes;
}

bool CudaPad::is_stocks() const {
  const bool mirrors = mode_ == Mode::kReflect || mode_ == Mode::kReplicate;
  if (!mirrors && (mode_ != Mode::kCircular || is_gradient_)) return false;
  const Layout layout = checked_layout(is_gradient_ ? "grad" : "input", source_);
  const Index rank = std::ssize(widths_) / 2, outer = layout.rank() - rank;
  if (rank < 1 || rank > 3 || outer < 1 || outer > 2 || layout.empty() ||
      is_channels_last(layout) || !number_of(dtype_of(source_))) {
    return false;
  }
  for (Index width : widths_) {
    if (width < 0 || width > stock::kMaxExtent) return false;
  }
  const Indices result = result_sizes(), &plain = is_gradient_ ? result : layout.sizes;
  double count = 1;
  for (Index a = 0; a < layout.rank(); ++a) {
    if (plain[a] < 1 || (a < outer && plain[a] > kMostPlanes)) return false;
    count *= greater(layout.sizes[a], result[a]);
  }
  for (size_t i = 0; i < widths_.size() && mode_ != Mode::kReplicate; ++i) {
    if (widths_[i] > plain.rbegin()[i / 2] - (mode_ == Mode::kReflect)) return false;
  }
  return count < cuda::kMaxCount32;
}

// To the selector it is a layer with no weight. It takes the second axis for a weight's channels.
select::Selection CudaPad::select(bool may_time) {
  const Layout source = layout_of(source_);
  const ConvLayouts layouts{source, {}, dense_layout(result_sizes(), false)};
  const ConvArguments arguments{{}, {}, {}, 1, {static_cast<Index>(mode_)}};
  Indices context = widths_;
  context.insert(context.end(), {source_.get_device_index(),
                                 Index{std::bit_width(static_cast<uint32_t>(source.sizes[1]))}});
  return select::select({is_gradient_ ? Target::kX : Target::kY,
                         checked_number(source_),
                         layouts,
                         arguments,
                         std::move(context),
                         {}},
                        *this, may_time);
}

select::Candidates CudaPad::candidates(const select::Wishes&) {
  const auto theirs = std::make_shared<select::Candidate>();
  const auto ours = std::make_shared<select::Candidate>();
  theirs->name = select::kStock;
  ours->name = "copy", ours->needs_timing = true;
  if (!device_.abilities().obstacle.empty()) return {theirs};
  return {ours, theirs};
}

Results CudaPad::run(const select::Candidate& candidate) {
  const Index rank = std::ssize(widths_) / 2;
  if (!candidate.is_stock()) {
    const Indices modes(rank, static_cast<Index>(mode_));
    return {is_gradient_ ? pad_adjoint<CudaKernels>(source_, widths_, modes)
                         : pad<CudaKernels>(source_, widths_, modes, 0, 0, std::nullopt)};
  }
  if (mode_ == Mode::kCircular) return {call("aten::_pad_circular", source_, widths_)};
  if (!is_gradient_) return {stock::pad(mode_, rank, nullptr, source_, widths_)};
  // Of the input, stock's backward operator reads only the shape.
  const Tensor input = device_.allocate(dense_layout(result_sizes(), false), dtype_code(source_));
  return {stock::pad(mode_, rank, &source_, input, widths_)};
}

// A pad only copies, and so must agree exactly.
std::optional<Contest::Tolerance> CudaPad::tolerance() const {
  const double most = largest(source_);
  if (!(most > 0 && std::isfinite(most))) return std::nullopt;
  return Tolerance{is_gradient_ ? share_of(checked_number(source_), false) : 0, most};
}

std::string CudaPad::described(const std::string&) const {
  std::ostringstream text;
  text << "torch_pad_ext's tune() dropped its kernel, which disagrees with aten on "
       << (is_gradient_ ? "the gradient of a pad, with grad " : "a pad with input ")
       << layout_of(source_).sizes << " and widths " << widths_;
  return text.str();
}

}  // namespace tpe
