// The stable ABI drops the errors of the operators that it calls, and cannot call a kernel that
// `enable` has replaced. So stock's C++ functions are called directly. They are looked up by name,
// which holds their signature: a torch that changes one still loads this library.
#include "bindings/stock/stock.h"

namespace tpe::stock {
namespace {

// Torch's types, as far as a call needs them. An `at::Tensor` is one pointer, and a handle is its
// address.
using Handle = AtenTensorHandle;
void*& body_of(const Tensor& tensor) { return *reinterpret_cast<void**>(tensor.get()); }

struct List {  // A `c10::SymInt` that is not negative is a plain integer too.
  List(const Indices& values) : data(values.data()), size(values.size()) {}
  List() = default;
  const Index* data = nullptr;
  size_t size = 0;
};

template <class T>
struct Optional {
  T value{};
  bool is_set = false;
};

template <size_t kCount>
struct Returned {
  ~Returned() {}  // A type with a destructor is returned through memory, as torch's are.

  Tensor take(size_t place) {
#ifndef __APPLE__  // The other standard libraries store a tuple backwards.
    place = kCount - 1 - place;
#endif
    Tensor tensor;  // It starts out undefined, and so owns nothing.
    body_of(tensor) = bodies[place];
    return tensor;
  }

  void* bodies[kCount];
};

bool is_complete = true;

template <class Function>
Function* find([[maybe_unused]] const std::string& on_linux,
               [[maybe_unused]] const std::string& on_macos,
               [[maybe_unused]] const std::string& on_windows) {
#if defined(_WIN32)
  void* found = platform::find_in_torch(on_windows.c_str());
#elif defined(__APPLE__)
  void* found = platform::find_in_torch(on_macos.c_str());
#else
  void* found = platform::find_in_torch(on_linux.c_str());
#endif
  is_complete &= found != nullptr;
  return reinterpret_cast<Function*>(found);
}

// clang-format off
const auto native_convolution =
    find<Returned<1>(Handle, Handle, const Optional<void*>&, List, List, List, bool, List, Index)>(
    "_ZN2at6native11convolutionERKNS_6TensorES3_RKSt8optionalIS1_EN3c108ArrayRefIlEESA_SA_bSA_l",
    "_ZN2at6native11convolutionERKNS_6TensorES3_RKNSt3__18optionalIS1_EEN3c108ArrayRefIxEESB_SB_b"
    "SB_x",
    "?convolution@native@at@@YA?AVTensor@2@AEBV32@0AEBV?$optional@VTensor@at@@@std@@V?$ArrayRef@_J"
    "@c10@@22_N2_J@Z");
const auto native_convolution_backward =
    find<Returned<3>(Handle, Handle, Handle, Optional<List>, List, List, List, bool, List, Index,
                     Mask)>(
    "_ZN2at6native20convolution_backwardERKNS_6TensorES3_S3_N3c1016OptionalArrayRefIlEENS4_8Array"
    "RefIlEES8_S8_bS8_lSt5arrayIbLm3EE",
    "_ZN2at6native20convolution_backwardERKNS_6TensorES3_S3_N3c1016OptionalArrayRefIxEENS4_8Array"
    "RefIxEES8_S8_bS8_xNSt3__15arrayIbLm3EEE",
    "?convolution_backward@native@at@@YA?AV?$tuple@VTensor@at@@V12@V12@@std@@AEBVTensor@2@00V?$Opt"
    "ionalArrayRef@_J@c10@@V?$ArrayRef@_J@7@22_N2_JV?$array@_N$02@4@@Z");
// Its `groups` is a `c10::SymInt`, which is passed by address.
const auto select_conv_backend =
    find<int(Handle, Handle, const Optional<void*>&, List, List, List, bool, List, Index*,
             Optional<List>)>(
    "_ZN2at6native19select_conv_backendERKNS_6TensorES3_RKSt8optionalIS1_EN3c108ArrayRefINS8_6Sym"
    "IntEEESB_SB_bSB_SA_NS8_16OptionalArrayRefISA_EE",
    "_ZN2at6native19select_conv_backendERKNS_6TensorES3_RKNSt3__18optionalIS1_EEN3c108ArrayRefINS"
    "9_6SymIntEEESC_SC_bSC_SB_NS9_16OptionalArrayRefISB_EE",
    "?select_conv_backend@native@at@@YA?AW4ConvBackend@12@AEBVTensor@2@0AEBV?$optional@VTensor@at@"
    "@@std@@V?$ArrayRef@VSymInt@c10@@@c10@@22_N2VSymInt@8@V?$OptionalArrayRef@VSymInt@c10@@@8@@Z");
const auto global_context = find<void*()>(
    "_ZN2at13globalContextEv", "_ZN2at13globalContextEv", "?globalContext@at@@YAAEAVContext@1@XZ");
const auto deterministic_algorithms = find<bool(void*)>(
    "_ZNK2at7Context23deterministicAlgorithmsEv", "_ZNK2at7Context23deterministicAlgorithmsEv",
    "?deterministicAlgorithms@Context@at@@QEBA_NXZ");
// clang-format on

// Each of our libraries reaches the pads of its own device.
#ifdef USE_CUDA
constexpr char kPadSpace[] = "_ZN2at4cuda";
#else
constexpr char kPadSpace[] = "_ZN2at3cpu";
#endif

// `at::cpu::NAME` or `at::cuda::NAME`.
template <class... Tensors>
auto find_pad(Mode mode, Index rank) {
  constexpr bool kBackward = sizeof...(Tensors) == 2;
  const std::string name = pad_name(mode, rank, kBackward);
  const std::string start = kPadSpace + std::to_string(name.size()) + name + "ERKNS_6TensorE" +
                            (kBackward ? "S3_" : "") + "N3c108ArrayRefI";
  return find<Returned<1>(Tensors..., List)>(start + "lEE", start + "xEE",
                                             "?" + name + "@cpu@at@@YA?AVTensor@2@AEBV32@" +
                                                 (kBackward ? "0" : "") + "V?$ArrayRef@_J@c10@@@Z");
}

struct Pad {
  Pad(Mode mode, Index rank)
      : forward(find_pad<Handle>(mode, rank)), backward(find_pad<Handle, Handle>(mode, rank)) {}
  Returned<1> (*forward)(Handle, List);
  Returned<1> (*backward)(Handle, Handle, List);
};
const Pad kReflections[] = {{Mode::kReflect, 1}, {Mode::kReflect, 2}, {Mode::kReflect, 3}};
const Pad kReplications[] = {{Mode::kReplicate, 1}, {Mode::kReplicate, 2}, {Mode::kReplicate, 3}};

}  // namespace

#define TPE_STEPS(g) g.stride, g.padding, g.dilation, g.transposed, g.output_padding

bool is_reachable() { return is_complete; }

Tensor convolution(const Tensor& input, const Tensor& weight, const std::optional<Tensor>& bias,
                   const Geometry& geometry) {
  const Optional<void*> added{bias ? body_of(*bias) : nullptr, bias.has_value()};
  return native_convolution(input.get(), weight.get(), added, TPE_STEPS(geometry), geometry.groups)
      .take(0);
}

Gradients convolution_backward(const Tensor& grad, const Tensor& input, const Tensor& weight,
                               const std::optional<Indices>& bias_sizes, const Geometry& geometry,
                               Mask mask) {
  const Optional<List> sizes{bias_sizes ? List(*bias_sizes) : List(), bias_sizes.has_value()};
  Returned<3> found = native_convolution_backward(grad.get(), input.get(), weight.get(), sizes,
                                                  TPE_STEPS(geometry), geometry.groups, mask);
  return {found.take(0), found.take(1), found.take(2)};
}

Tensor pad(Mode mode, Index rank, const Tensor* grad, const Tensor& input, const Indices& padding) {
  const Pad& found = (mode == Mode::kReflect ? kReflections : kReplications)[rank - 1];
  if (grad) return found.backward(grad->get(), input.get(), padding).take(0);
  return found.forward(input.get(), padding).take(0);
}

bool uses_onednn(const Tensor& input, const Tensor& weight, const Geometry& geometry) {
  constexpr int kMkldnn = 8, kMkldnnTranspose = 9;  // Of `at::native::ConvBackend`.
  Index groups = geometry.groups;
  const int backend =
      select_conv_backend(input.get(), weight.get(), {}, TPE_STEPS(geometry), &groups, {});
  return backend == kMkldnn || backend == kMkldnnTranspose;
}

bool is_deterministic() { return deterministic_algorithms(global_context()); }

std::string pad_name(Mode mode, Index rank, bool backward) {
  return (mode == Mode::kReflect ? "reflection_pad" : "replication_pad") + std::to_string(rank) +
         (backward ? "d_backward" : "d");
}

}  // namespace tpe::stock
