// Registers the operators for one device. A `Device` supplies
//
//   explicit Device(const Tensor& input);   // lives for the length of one call
//   Tensor allocate(const Layout&, int32_t dtype);
//   void pad(const PadPlan&, Index element_size, const Fill&, const void* plain, void* padded);
//   void pad_adjoint(const PadPlan&, Number, const void* padded, void* plain);
//   Results convolve(const Pass&);          // for a pass that has sums
//
// A call towards a layer's input reaches the device in constant mode only.
#pragma once

#include "bindings/ops/convolutions.h"
#include "bindings/ops/pads.h"

namespace tpe {

template <class Device, class Library>
void register_operators(Library& library) {
  library.impl("pad", TORCH_BOX(&pad<Device>));
  library.impl("pad_adjoint", TORCH_BOX(&pad_adjoint<Device>));
  library.impl("conv_transpose", TORCH_BOX((&layer_output<Device, true>)));
  library.impl("conv", TORCH_BOX((&input_gradient<Device, true>)));
  library.impl("conv_weight", TORCH_BOX((&weight_gradient<Device, true>)));
  library.impl("padded_conv", TORCH_BOX((&layer_output<Device, false>)));
  library.impl("padded_conv_input", TORCH_BOX((&input_gradient<Device, false>)));
  library.impl("padded_conv_weight", TORCH_BOX((&weight_gradient<Device, false>)));
}

}  // namespace tpe
