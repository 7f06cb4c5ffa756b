#include "bindings/stock/stock.h"

#include <torch/csrc/inductor/aoti_torch/generated/c_shim_cpu.h>

#include <utility>

namespace tpe::stock {
namespace {

template <class T>
T* find(const char* name) {
  return reinterpret_cast<T*>(platform::find_in_python(name));
}

// Looked up rather than linked, so that a C++ program can load this library too.
const auto Py_IsInitialized = find<int()>("Py_IsInitialized");
const auto PyGILState_Ensure = find<int()>("PyGILState_Ensure");
const auto PyGILState_Release = find<void(int)>("PyGILState_Release");
const auto PyErr_Occurred = find<void*()>("PyErr_Occurred");
const auto PyErr_SetString = find<void(void*, const char*)>("PyErr_SetString");
void* const* const kErrorTypes[] = {
    find<void*>("PyExc_RuntimeError"), find<void*>("PyExc_NotImplementedError"),
    find<void*>("PyExc_IndexError"), find<void*>("PyExc_ValueError"),
    find<void*>("PyExc_TypeError")};

bool has_python() { return Py_IsInitialized && Py_IsInitialized(); }
void* runtime_error_type() { return *kErrorTypes[0]; }

// Torch turns every exception that the stable ABI can throw into a RuntimeError, and destroys it
// just before it returns to Python. That is the one moment at which the type can be put right.
class Error : public std::runtime_error {
 public:
  Error(void* type, const std::string& message) : std::runtime_error(message), type_(type) {}
  ~Error() override {
    if (!has_python() || type_ == runtime_error_type()) return;
    const PythonLock lock;
    if (PyErr_Occurred() == runtime_error_type()) PyErr_SetString(type_, what());
  }

 private:
  void* type_;
};

thread_local void* noted_type = nullptr;
thread_local std::string noted_message;

}  // namespace

PythonLock::PythonLock() {
  if (has_python()) state_ = PyGILState_Ensure();
}

PythonLock::~PythonLock() {
  if (has_python()) PyGILState_Release(state_);
}

#define TPE_LIST(list) (list).data(), static_cast<int64_t>((list).size())
#define TPE_GEOMETRY(g)                                                        \
  TPE_LIST(g.stride), TPE_LIST(g.padding), TPE_LIST(g.dilation), g.transposed, \
      TPE_LIST(g.output_padding), g.groups

std::optional<Tensor> convolution(const Tensor& input, const Tensor& weight,
                                  const std::optional<Tensor>& bias, const Geometry& geometry) {
  AtenTensorHandle added = bias ? bias->get() : nullptr, output;
  const auto status = aoti_torch_cpu_convolution(input.get(), weight.get(), bias ? &added : nullptr,
                                                 TPE_GEOMETRY(geometry), &output);
  if (status != TORCH_SUCCESS) return std::nullopt;
  return Tensor(output);
}

std::optional<Gradients> convolution_backward(const Tensor& grad, const Tensor& input,
                                              const Tensor& weight,
                                              const std::optional<Indices>& bias_sizes,
                                              const Geometry& geometry, const Mask& mask) {
  const int64_t* sizes = bias_sizes ? bias_sizes->data() : nullptr;
  AtenTensorHandle results[3];
  const auto status = aoti_torch_cpu_convolution_backward(
      grad.get(), input.get(), weight.get(), sizes ? &sizes : nullptr,
      sizes ? bias_sizes->size() : 0, TPE_GEOMETRY(geometry), TPE_LIST(mask), &results[0],
      &results[1], &results[2]);
  if (status != TORCH_SUCCESS) return std::nullopt;
  return Gradients{Tensor(results[0]), Tensor(results[1]), Tensor(results[2])};
}

void call_python(const std::string& name, StableIValue* stack, size_t results) {
  noted_type = nullptr;
  const std::string qualified = "_torch_pad_ext::" + name;
  TORCH_ERROR_CODE_CHECK(torch_call_dispatcher(qualified.c_str(), "", stack, TORCH_ABI_VERSION));
  if (!noted_type) return;
  for (size_t r = 0; r < results; ++r) torch::stable::detail::to<Tensor>(stack[r]);  // Frees them.
  throw Error(std::exchange(noted_type, nullptr), noted_message);
}

void note_error(int64_t type, const Indices& message) {
  check(has_python(), "there is no Python to raise an error in");
  check(type >= 0 && type < std::ssize(kErrorTypes), "there is no error type ", type);
  noted_type = *kErrorTypes[type];
  noted_message.assign(message.begin(), message.end());
}

}  // namespace tpe::stock
