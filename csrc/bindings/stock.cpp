#include "bindings/stock.h"

#include <torch/csrc/inductor/aoti_torch/generated/c_shim_cpu.h>

#include <utility>

// From Python's stable ABI. They are weak, so that a C++ program can load this library too.
extern "C" {
#define TPE_WEAK __attribute__((weak, visibility("default")))
TPE_WEAK int Py_IsInitialized();
TPE_WEAK int PyGILState_Ensure();
TPE_WEAK void PyGILState_Release(int state);
TPE_WEAK void* PyErr_Occurred();
TPE_WEAK void PyErr_SetString(void* type, const char* message);
TPE_WEAK extern void* PyExc_RuntimeError;
TPE_WEAK extern void* PyExc_NotImplementedError;
TPE_WEAK extern void* PyExc_IndexError;
TPE_WEAK extern void* PyExc_ValueError;
TPE_WEAK extern void* PyExc_TypeError;
}

namespace tpe::stock {
namespace {

bool has_python() { return Py_IsInitialized && Py_IsInitialized(); }

// Torch turns every exception that the stable ABI can throw into a RuntimeError, and destroys it
// just before it returns to Python. That is the one moment at which the type can be put right.
class Error : public std::runtime_error {
 public:
  Error(void* type, const std::string& message) : std::runtime_error(message), type_(type) {}
  ~Error() override {
    if (!has_python() || type_ == PyExc_RuntimeError) return;
    const PythonLock lock;
    if (PyErr_Occurred() == PyExc_RuntimeError) PyErr_SetString(type_, what());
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
  void* const types[] = {PyExc_RuntimeError, PyExc_NotImplementedError, PyExc_IndexError,
                         PyExc_ValueError, PyExc_TypeError};
  check(type >= 0 && type < std::ssize(types), "there is no error type ", type);
  noted_type = types[type];
  noted_message.assign(message.begin(), message.end());
}

}  // namespace tpe::stock
