#include "bindings/frozen/packing.h"

#include <mutex>
#include <unordered_map>

#include "bindings/device/cpu.h"
#include "cpu/conv/finite.h"

namespace tpe {

struct Watched {
  struct Form {
    Indices layer;  // What decides how the weight is read.
    std::array<Index, 2> kept_taps;
    Index algorithm, form;
    Tensor bytes;

    cpu::Packed packed() const { return {bytes.const_data_ptr(), bytes.numel()}; }
  };

  Tensor witness;
  Index serial = 0, uses = 0;
  std::vector<Form> forms;
  std::vector<std::pair<Indices, cpu::Packed>> calls;  // Recent ones, with their forms.
  Indices finite;  // A dtype and a layout in which it is known to be finite.
};

namespace {

// Sizes that differ widely may prefer different algorithms. There may be as many again for inputs
// that reach only some of the taps.
constexpr size_t kMostForms = 2;
constexpr size_t kMostCalls = 32;

// No tensor may die under the mutex, since that can wait for Python's lock.
struct Table {
  std::mutex mutex;
  std::unordered_map<const void*, std::shared_ptr<Watched>> weights;
  Index serials = 0;
};

// It is never destroyed, since its tensors must not outlive torch.
Table& table = *new Table;
const bool kWatchesForks =
    platform::around_fork([] { table.mutex.lock(); }, [] { table.mutex.unlock(); });

// Makes or finds the form for a call that is not remembered.
cpu::Packed choose_form(const Pass& pass, double input_slope, Watched& watched,
                        const Indices& layer) {
  ConvPlan plan = pass.plan();
  plan.input_slope = input_slope;
  const cpu::Packer packer(plan);
  const Index size = packer.packed_bytes();
  if (size == 0) return {};
  // With no room for another, the layer's first form will do.
  const auto existing = [&]() -> std::optional<cpu::Packed> {
    cpu::Packed first;
    size_t alike = 0;
    for (const Watched::Form& form : watched.forms) {
      alike += (form.kept_taps[0] == 0) == (packer.kept_taps()[0] == 0);
      if (form.layer != layer || form.kept_taps != packer.kept_taps()) continue;
      if (form.algorithm == packer.algorithm() && form.form == packer.form() &&
          form.bytes.numel() == size) {
        return form.packed();
      }
      if (!first.data) first = form.packed();
    }
    return alike < kMostForms ? std::nullopt : std::optional(first);
  };
  if (const std::lock_guard lock(table.mutex); auto found = existing()) return *found;
  const Tensor bytes = Cpu(*pass.second).allocate({{size}, {1}}, aoti_torch_dtype_uint8());
  packer.pack(pass.second->const_data_ptr(), bytes.mutable_data_ptr());
  const std::lock_guard lock(table.mutex);
  if (auto found = existing()) return *found;  // Another thread was faster.
  return watched.forms
      .emplace_back(
          Watched::Form{layer, packer.kept_taps(), packer.algorithm(), packer.form(), bytes})
      .packed();
}

// Returns the key for `forget`.
int64_t watch(const Tensor& witness) {
  checked_layout("witness", witness);
  const auto watched = std::make_shared<Watched>(Watched{witness});
  const std::lock_guard lock(table.mutex);
  watched->serial = ++table.serials;
  const bool is_new = table.weights.emplace(witness.const_data_ptr(), watched).second;
  return is_new ? reinterpret_cast<int64_t>(witness.const_data_ptr()) : 0;
}

// Returns how many calls have found the weight.
int64_t forget(int64_t key) {
  decltype(Table::weights)::node_type node;
  const std::lock_guard lock(table.mutex);
  node = table.weights.extract(reinterpret_cast<const void*>(key));
  return node ? node.mapped()->uses : 0;
}

int64_t packed_size(const Tensor& weight) {
  const std::lock_guard lock(table.mutex);
  const auto found = table.weights.find(weight.const_data_ptr());
  if (found == table.weights.end()) return -1;
  Index size = 0;
  for (const Watched::Form& form : found->second->forms) size += form.bytes.numel();
  return size;
}

}  // namespace

Packing::Packing(const Tensor& weight) {
  const void* const address = weight.const_data_ptr();
  const std::lock_guard lock(table.mutex);
  const auto found = table.weights.find(address);
  if (found == table.weights.end()) return;
  watched_ = found->second;
  ++watched_->uses;
}

Index Packing::serial() const { return watched_ ? watched_->serial : 0; }

bool Packing::is_finite(const Pass& pass) const {
  if (!watched_) return false;
  const auto& [sizes, strides] = pass.layouts.w;
  Indices view{static_cast<Index>(pass.number)};
  view.insert(view.end(), sizes.begin(), sizes.end());
  view.insert(view.end(), strides.begin(), strides.end());
  if (const std::lock_guard lock(table.mutex); watched_->finite == view) return true;
  if (!cpu::is_weight_finite(pass.plan(), {nullptr, readable(*pass.second)})) return false;
  const std::lock_guard lock(table.mutex);
  watched_->finite = std::move(view);
  return true;
}

cpu::Packed Packing::form_for(const Pass& pass, double input_slope) const {
  if (!watched_) return {};
  const auto& [stride, offset, dilation, groups, modes, transposed] = pass.arguments;
  const auto& [x, w, y] = pass.layouts;
  Indices key;
  key.reserve(64);
  key.assign({static_cast<Index>(pass.number), transposed, groups});
  const auto add = [&](const Indices& list) { key.insert(key.end(), list.begin(), list.end()); };
  add(w.sizes), add(w.strides), add(stride), add(dilation);
  const size_t layer_size = key.size();
  add(x.sizes), add(x.strides), add(y.sizes), add(y.strides), add(offset), add(modes);
  key.insert(key.end(), {input_slope != 1, select::settings().changes.load()});
  {
    const std::lock_guard lock(table.mutex);
    for (const auto& [known, form] : watched_->calls) {
      if (known == key) return form;
    }
  }
  const cpu::Packed form =
      choose_form(pass, input_slope, *watched_, {key.begin(), key.begin() + layer_size});
  const std::lock_guard lock(table.mutex);
  if (watched_->calls.size() == kMostCalls) watched_->calls.clear();
  watched_->calls.emplace_back(std::move(key), form);
  return form;
}

STABLE_TORCH_LIBRARY_FRAGMENT(_torch_pad_ext, library) {
  library.def("watch(Tensor witness) -> int");
  library.def("forget(int key) -> int");
  // The bytes of all its forms, or -1 if it is not watched.
  library.def("packed_size(Tensor weight) -> int");
}

STABLE_TORCH_LIBRARY_IMPL(_torch_pad_ext, CPU, library) {
  library.impl("watch", TORCH_BOX(&watch));
  library.impl("packed_size", TORCH_BOX(&packed_size));
}

STABLE_TORCH_LIBRARY_IMPL(_torch_pad_ext, CompositeExplicitAutograd, library) {
  library.impl("forget", TORCH_BOX(&forget));
}

}  // namespace tpe
