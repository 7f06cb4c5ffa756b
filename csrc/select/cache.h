// The selector's memory. When it is full, the answer that was used longest ago goes.
#pragma once

#include <array>
#include <list>
#include <mutex>
#include <optional>
#include <unordered_map>

#include "select/select.h"

namespace tpe::select {

class Cache {
 public:
  std::optional<Selection> find(const Indices& key) {
    const std::lock_guard lock(mutex);
    const auto found = entries_.find(key);
    if (found == entries_.end()) return key == newest_key_ ? newest_ : std::nullopt;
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

  // For an answer that can be worked out again. It is kept only once its key has recurred: on audio
  // of ever new lengths, entries would settle between freed tensors and keep the heap from
  // joining those.
  Selection offer(const Indices& key, const Selection& selection) {
    std::unique_lock lock(mutex);
    if (++offers_ % (sightings_.size() / 4) == 0) sightings_.fill(0);
    uint8_t& seen = sightings_[Hash{}(key) % sightings_.size()];
    if (seen++ < kPassingSightings) return newest_key_ = key, *(newest_ = selection);
    seen = 0, lock.unlock();
    return keep(key, selection);
  }

  void clear() {
    const std::lock_guard lock(mutex);
    entries_.clear(), recent_.clear(), newest_.reset();
  }

  std::mutex mutex;

 private:
  static constexpr size_t kCapacity = 2048, kPassingSightings = 2;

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
  Indices newest_key_;
  std::optional<Selection> newest_;
  std::array<uint8_t, 1 << 16> sightings_{};  // By the hash of a key.
  size_t offers_ = 0;
};

}  // namespace tpe::select
