// The selector's settings, and how Python changes them.
#include "select/settings.h"

#include <utility>

#include "bindings/enable/enable.h"

namespace tpe {
namespace {

constinit select::Settings shared;

template <std::atomic<bool> select::Settings::* kFlag>
void set(bool value) {
  if ((shared.*kFlag).exchange(value) != value) ++shared.changes;
}

bool enable_thread(bool value) { return std::exchange(enable::is_on_in_thread, value); }

// The name comes as characters, since the stable ABI leaks strings.
void force(const Indices& name) {
  shared.forced = select::code_of(std::string(name.begin(), name.end()));
  ++shared.changes;
}

// For the library of another device.
int64_t settings_address() { return reinterpret_cast<int64_t>(&shared); }

}  // namespace

select::Settings& select::settings() { return shared; }

STABLE_TORCH_LIBRARY_FRAGMENT(_torch_pad_ext, library) {
  library.def("set_enabled(bool value) -> ()");
  library.def("enable_thread(bool value) -> bool");
  library.def("set_tunes(bool value) -> ()");
  library.def("set_allows_winograd(bool value) -> ()");
  library.def("force(int[] name) -> ()");
  library.def("settings_address() -> int");
}

STABLE_TORCH_LIBRARY_IMPL(_torch_pad_ext, CompositeExplicitAutograd, library) {
  library.impl("set_enabled", TORCH_BOX(&set<&select::Settings::enabled>));
  library.impl("enable_thread", TORCH_BOX(&enable_thread));
  library.impl("set_tunes", TORCH_BOX(&set<&select::Settings::tunes>));
  library.impl("set_allows_winograd", TORCH_BOX(&set<&select::Settings::allows_winograd>));
  library.impl("force", TORCH_BOX(&force));
  library.impl("settings_address", TORCH_BOX(&settings_address));
}

}  // namespace tpe
