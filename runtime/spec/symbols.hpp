#pragma once

#include <array>
#include <bit>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace warpfit::core {

inline constexpr size_t kMaxSymbols = 96;

using SymbolId = uint8_t;

/// The power of four that stands for a run-time size. Buckets change at 3, 12, 48 and so on, so
/// that sizes around a power of two, where most lie, share one.
constexpr int64_t bucket_of(int64_t size) {
  const auto bits = std::bit_width(static_cast<uint64_t>(size / 3));
  return int64_t{1} << ((bits + 1) / 2 * 2);
}

/// What a value can change with, besides the constants of a call.
struct Varies {
  bool with_call = false;           ///< Run-time dimensions and scalars.
  bool with_configuration = false;  ///< Tunables.
  bool with_device = false;         ///< More of the device than its architecture.

  Varies& operator|=(const Varies& other) {
    with_call |= other.with_call;
    with_configuration |= other.with_configuration;
    with_device |= other.with_device;
    return *this;
  }
};

/// A name in a declaration. Each has one integer for a value.
struct Symbol {
  enum class Kind : uint8_t {
    kTarget,
    kDimension,
    kType,      ///< The value is a Dtype.
    kTensor,    ///< The value is how many elements can be read at once.
    kPresence,  ///< HAS_NAME.
    kInteger,   ///< A scalar.
    kReal,      ///< A scalar. The value is its bits.
    kOption,
    kTunable,
    kLet,
    kWorkspace,  ///< The value is its address.
    kTensorMap,  ///< It has no value.
  };

  std::string name;
  Kind kind;
  Varies varies;
  bool in_key = false;       ///< Calls that differ in it, or in its bucket, are different variants.
  bool is_bucketed = false;  ///< The key has only its bucket.
  bool follows_key = false;  ///< It is a run-time `let` from which a tunable is made.

  /// Whether it is an integer that is compiled in.
  [[nodiscard]] bool is_constant() const {
    return name[0] >= 'A' && name[0] <= 'Z' && !varies.with_call && kind != Kind::kType &&
           kind != Kind::kTensor && kind != Kind::kWorkspace && kind != Kind::kTensorMap;
  }
};

class Symbols {
 public:
  static constexpr SymbolId kSm = 0;
  static constexpr SymbolId kProcessors = 1;
  static constexpr SymbolId kSharedLimit = 2;

  [[nodiscard]] std::optional<SymbolId> find(std::string_view name) const {
    for (size_t id = 0; id < all_.size(); ++id) {
      if (all_[id].name == name) return static_cast<SymbolId>(id);
    }
    return std::nullopt;
  }

  SymbolId add(Symbol symbol) {
    all_.push_back(std::move(symbol));
    return static_cast<SymbolId>(all_.size() - 1);
  }

  [[nodiscard]] size_t size() const { return all_.size(); }
  Symbol& operator[](size_t id) { return all_[id]; }
  const Symbol& operator[](size_t id) const { return all_[id]; }

  /// The dimension that has a size for each member of a list. Its own value is their sum.
  std::optional<SymbolId> ragged;

 private:
  std::vector<Symbol> all_{
      {"SM", Symbol::Kind::kTarget, {}},
      {"processors", Symbol::Kind::kTarget, {.with_device = true}},
      {"shared_limit", Symbol::Kind::kTarget, {.with_device = true}},
  };
};

/// The values of a template's symbols.
struct Scope {
  std::array<int64_t, kMaxSymbols> values;
  std::span<const int64_t> member_sizes;

  int64_t& operator[](size_t id) { return values[id]; }
  int64_t operator[](size_t id) const { return values[id]; }
};

}  // namespace warpfit::core
