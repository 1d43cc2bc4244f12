#pragma once

#include <algorithm>
#include <array>
#include <atomic>
#include <forward_list>
#include <mutex>
#include <span>
#include <vector>

#include "runtime/dispatch/variant.hpp"
#include "runtime/support/fork.hpp"
#include "runtime/support/hash.hpp"

namespace warpfit::core {

/// A template's variants. It only grows, so a look-up needs no lock.
class VariantTable {
 public:
  VariantTable(Runtime& runtime, const Blueprint& blueprint)
      : runtime_(runtime), blueprint_(blueprint) {}

  [[nodiscard]] Variant& operator[](const Call& call) {
    const Declaration& declaration = blueprint_.declaration;
    std::array<int64_t, kMaxSymbols + 1> values;
    size_t count = 0;
    values[count++] = (int64_t{call.device.type} << 32) + call.device.index;
    for (const SymbolId id : declaration.key)
      values[count++] = key_value(declaration, call.scope, id);

    const Key key(values.data(), count);
    std::atomic<Entry*>& chain = chains_[hash_of(key, kChainBits)];
    Entry* entry = find(chain, key);
    return (entry != nullptr ? *entry : insert(chain, key, call)).variant;
  }

 private:
  using Key = std::span<const int64_t>;

  struct Entry {
    Entry(Key values, Entry* following, Runtime& runtime, const Blueprint& blueprint,
          const Call& call)
        : key(values.begin(), values.end()), next(following), variant(runtime, blueprint, call) {}

    std::vector<int64_t> key;
    Entry* next;
    Variant variant;
  };

  static constexpr int kChainBits = 8;

  static Entry* find(const std::atomic<Entry*>& chain, Key key) {
    Entry* entry = chain.load(std::memory_order_acquire);
    while (entry != nullptr && !std::ranges::equal(entry->key, key)) entry = entry->next;
    return entry;
  }

  [[gnu::noinline]] Entry& insert(std::atomic<Entry*>& chain, Key key, const Call& call) {
    const std::scoped_lock lock(mutex_);
    if (Entry* entry = find(chain, key)) return *entry;
    Entry& entry = entries_.emplace_front(key, chain.load(), runtime_, blueprint_, call);
    chain.store(&entry, std::memory_order_release);
    return entry;
  }

  Runtime& runtime_;
  const Blueprint& blueprint_;
  std::array<std::atomic<Entry*>, size_t{1} << kChainBits> chains_;
  ForkFreedMutex mutex_;
  std::forward_list<Entry> entries_;
};

}  // namespace warpfit::core
