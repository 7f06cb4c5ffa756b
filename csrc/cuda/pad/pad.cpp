#include "cuda/pad/pad.h"

#include "cuda/runtime/algorithms.h"

namespace tpe::cuda {
namespace {

// The first that can take the call, unless a test forces a later one.
Algorithm choose(bool can_rows, bool can_rows64) {
  const bool is_general = is_forced(Algorithm::kGeneral) || !can_rows64;
  return noted(is_general                                   ? Algorithm::kGeneral
               : can_rows && !is_forced(Algorithm::kRows64) ? Algorithm::kRows
                                                            : Algorithm::kRows64);
}

}  // namespace

void pad(Context& context, const PadCall& call) {
  const Algorithm algorithm = choose(can_pad_rows(call.plan, call.element_size, false),
                                     can_pad_rows(call.plan, call.element_size, true));
  if (algorithm == Algorithm::kGeneral) return pad_general(context, call);
  pad_rows(context, call, algorithm == Algorithm::kRows64);
}

void pad_adjoint(Context& context, const AdjointCall& call) {
  const Algorithm algorithm =
      choose(can_adjoint_rows(call.plan, false), can_adjoint_rows(call.plan, true));
  if (algorithm == Algorithm::kGeneral) return adjoint_general(context, call);
  adjoint_rows(context, call, algorithm == Algorithm::kRows64);
}

}  // namespace tpe::cuda
