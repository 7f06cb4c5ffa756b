// The packed forms of the weights that are watched for writes.
//
// A watched weight shares its memory with a copy-on-write witness, which is held here. Whoever asks
// for a pointer to write through first moves the weight to other memory. So what lies at a
// witness's address never changes, and a weight that is found there has the forms that are kept
// under that address. torch_pad_ext/_ops/watching.py decides which weights may be watched.
#pragma once

#include <memory>

#include "bindings/ops/pass.h"
#include "cpu/conv/conv.h"

namespace tpe {

struct Watched;

// A call holds this while it runs, which keeps the witness's memory and the forms alive.
class Packing {
 public:
  explicit Packing(const Tensor& weight);

  // No two watches have the same number. It is 0 if the weight is not watched.
  Index serial() const;
  // Whether the weight is watched and has only finite values. It is read once for that.
  bool is_finite(const Pass& pass) const;
  // The form that suits a layer's forward pass best, if it gains from one. The first call that
  // needs a form packs it.
  cpu::Packed form_for(const Pass& pass, double input_slope = 1) const;

 private:
  std::shared_ptr<Watched> watched_;
};

}  // namespace tpe
