// Hands a layer's forward pass, or one of its gradients, to stock where the chooser expects that to
// be faster.
#pragma once

#include <atomic>

#include "bindings/device/cpu.h"
#include "bindings/stock/stock.h"

namespace tpe {

// Who makes a call that both could. Only the tests leave kFaster.
enum class Maker { kFaster, kOurs, kStock };
inline std::atomic<Maker> forced_maker{Maker::kFaster};
// Whether our own operators hand nothing over, unless that is forced. Only the tests set it.
inline std::atomic<bool> keeps_calls{false};

inline bool prefers_stock(const cpu::Choice& choice) {
  const Maker maker = forced_maker.load(std::memory_order_relaxed);
  return maker == Maker::kFaster ? choice.loses_to_stock() : maker == Maker::kStock;
}

// Some of stock's kernels hold sizes and steps in 32 bits.
constexpr Index kMaxStockExtent = Index{1} << 30;

// A layer as our pad, if `widths` is not empty, and then one call of stock's.
struct StockLayer {
  Indices widths, modes;
  stock::Geometry geometry;
};

// Empty unless stock can make the call, and should.
std::optional<StockLayer> hand_off(const ConvLayouts& layouts, const ConvArguments& arguments,
                                   const cpu::Choice& choice);

// The result has the call's own layout. It is empty if stock failed.
std::optional<Tensor> run_in_stock(const ConvCall& call, const StockLayer& layer,
                                   double input_slope);
// Returns false if stock failed.
bool run_in_stock(const WeightCall& call, const StockLayer& layer);

}  // namespace tpe
