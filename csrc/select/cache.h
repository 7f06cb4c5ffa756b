// The selector's memory. When it is full, the answer that was used longest ago goes.
#pragma once

#include <list>
#include <mutex>
#include <optional>
#include <unordered_map>

#include "select/select.h"

namespace tpe::select {

class Cache {
 public:
  static constexpr size_t kCapacity = 2048;

  std::optional<Selection> find(const Indices& key) {
    const std::lock_guard lock(mutex);
    const auto found = entries_.find(key);
    if (found == entries_.end()) return std::nullopt;
    recent_.splice(recent_.begin(), recent_, found->second.place);
    return found->second.selection;
  }

  // Returns what is kept under the key. Of two threads' answers that is the first.
  Selection keep(const Indices& key, const Selection& selection) {
    const std::lock_guard lock(mutex);
    const auto [entry, is_new] = entries_.try_emplace(key, Entry{selection, {}});
    if (is_new) entry->second.place = recent_.insert(recent_.begin(), &entry->first);
    if (entries_.size() > kCapacity) {
      entries_.erase(entries_.find(*recent_.back()));
      recent_.pop_back();
    }
    return entry->second.selection;
  }

  void clear() {
    const std::lock_guard lock(mutex);
    entries_.clear(), recent_.clear();
  }

  std::mutex mutex;

 private:
  struct Entry {
    Selection selection;
    std::list<const Indices*>::iterator place;
  };
  struct Hash {
    size_t operator()(const Indices& key) const {
      return std::hash<std::string_view>{}(
          {reinterpret_cast<const char*>(key.data()), key.size() * sizeof(Index)});
    }
  };

  std::unordered_map<Indices, Entry, Hash> entries_;
  std::list<const Indices*> recent_;
};

}  // namespace tpe::select
