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

template <auto kKernel>
struct AsItIs {
  template <class Library>
  static void add(Library& library, const char* name) {
    library.impl(name, TORCH_BOX(kKernel));
  }
};

// A device may wrap each kernel in a `Kernel` of its own.
template <class Device, template <auto> class Kernel = AsItIs, class Library>
void register_operators(Library& library) {
  Kernel<&pad<Device>>::add(library, "pad");
  Kernel<&pad_adjoint<Device>>::add(library, "pad_adjoint");
  Kernel<&layer_output<Device, true>>::add(library, "conv_transpose");
  Kernel<&input_gradient<Device, true>>::add(library, "conv");
  Kernel<&weight_gradient<Device, true>>::add(library, "conv_weight");
  Kernel<&layer_output<Device, false>>::add(library, "padded_conv");
  Kernel<&input_gradient<Device, false>>::add(library, "padded_conv_input");
  Kernel<&weight_gradient<Device, false>>::add(library, "padded_conv_weight");
}

}  // namespace tpe
