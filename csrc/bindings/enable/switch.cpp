// Switches `enable`'s kernels on and off.
//
// Torch's dispatcher reads its table without a lock, and frees a removed kernel's wrapper even
// while a thread is inside it. So the switch is a flag, and the kernels leave the table only when
// no other thread that has used them is alive. Until then they pass every call to stock.
#include "bindings/enable/enable.h"

#include <atomic>
#include <chrono>
#include <thread>
#include <utility>

#include "bindings/stock/stock.h"

namespace tpe::enable {
namespace {

std::atomic<bool> enabled{false};
// Never destroyed at exit, when the dispatcher may be gone. Python's lock guards it.
Library* registered = nullptr;

std::atomic<Index> living_users{0};
struct User {
  bool counted = false;
  ~User() { living_users -= counted; }
};
thread_local User user;

void set_enabled(bool on, bool has_threads) {
  enabled = on;
  const stock::PythonLock lock;
  const auto must_change = [&] {
    return on ? !registered : registered && living_users == user.counted;
  };
  if (!must_change()) return;
  // No other thread can start an operator now. This lets those that just did get past the table.
  if (has_threads) std::this_thread::sleep_for(std::chrono::milliseconds(2));
  if (!must_change()) return;
  if (!on) return forget_plans(), delete std::exchange(registered, nullptr);
  registered = new Library(Library::Kind::IMPL, "aten", "CPU", __FILE__, __LINE__);
  register_convolutions(*registered);
  register_pads(*registered);
}

}  // namespace

bool enter() {
  if (!user.counted) user.counted = true, ++living_users;
  return enabled.load(std::memory_order_relaxed);
}

STABLE_TORCH_LIBRARY_IMPL(_torch_pad_ext, CompositeExplicitAutograd, library) {
  library.impl("set_enabled", TORCH_BOX(&set_enabled));
  library.impl("note_stock_error", TORCH_BOX(&stock::note_error));
}

}  // namespace tpe::enable
