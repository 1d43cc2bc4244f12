#include "runtime/deploy/entry.hpp"

#include <fmt/ranges.h>

#include <algorithm>
#include <bit>
#include <charconv>
#include <map>
#include <set>
#include <sstream>
#include <utility>

#include "cache/key.hpp"
#include "runtime/spec/space.hpp"
#include "runtime/support/error.hpp"

namespace warpfit::core {
namespace {

using Kind = Symbol::Kind;

// No name in a template has a hyphen.
constexpr std::string_view kListLength = "list-length";
constexpr std::string_view kAlignmentSuffix = "-alignment";

constexpr int64_t kMaxSize = int64_t{1} << 52;
/// Rows whose length is a multiple of this are fully aligned, whatever their dtype.
constexpr int64_t kWidestVector = 16;

/// Whether a tensor that is present gives this dimension or type its value.
bool is_bound(const Declaration& declaration, const Scope& scope, SymbolId id) {
  return std::ranges::any_of(declaration.parameters, [&](const Parameter& parameter) {
    return parameter.is_tensor() && parameter.is_present(scope) &&
           (parameter.type.variable == id ||
            std::ranges::count(parameter.axes, std::optional(id), &Axis::binds) != 0);
  });
}

bool affects_alignment(const Declaration& declaration, SymbolId id) {
  return std::ranges::any_of(declaration.parameters, [&](const Parameter& parameter) {
    return parameter.axes.size() > 1 && declaration.symbols[parameter.symbol].in_key &&
           std::ranges::count(parameter.axes.back().size.symbols(), id) != 0;
  });
}

/// The bucket's own power of four if it is there, or else the size most likely to meet a `require`.
int64_t roundest(Range sizes) {
  if (const int64_t middle = bucket_of(sizes.low); middle >= sizes.low && middle <= sizes.high) {
    return middle;
  }
  int64_t size = sizes.high;
  while (size != 0 && (size & (size - 1)) >= sizes.low) size &= size - 1;
  return size;
}

/// A size from each bucket of the range. With `every_alignment`, also the sizes around it.
std::vector<int64_t> samples_of(Range range, bool every_alignment) {
  std::vector<int64_t> samples;
  for (int64_t low = range.low; low <= range.high; low = 3 * bucket_of(low)) {
    const Range part{low, std::min(range.high, 3 * bucket_of(low) - 1)};
    const int64_t middle = roundest(part);
    samples.push_back(middle);
    if (!every_alignment) continue;
    const auto alignment = [](int64_t size) {
      return std::countr_zero(static_cast<uint64_t>(size | kWidestVector));
    };
    std::set seen{alignment(middle)};
    const int64_t last = std::min(part.high, middle + kWidestVector);
    for (int64_t size = std::max(part.low, middle - kWidestVector); size <= last; ++size) {
      if (seen.insert(alignment(size)).second) samples.push_back(size);
    }
  }
  return samples;
}

std::vector<int64_t> every_size(const Symbol& dimension, Range range) {
  if (std::cmp_greater_equal(range.high - range.low, kMaxVariantsPerEntry)) {
    fail(WF_ERROR_ARGUMENT,
         "each size of '{0}' is a variant, since a 'tune' line uses it, and a line may have {1}. "
         "Narrow the range, or tune on bucket({0})",
         dimension.name, kMaxVariantsPerEntry);
  }
  std::vector<int64_t> sizes;
  for (int64_t size = range.low; size <= range.high; ++size) sizes.push_back(size);
  return sizes;
}

/// Takes a line's values one by one, so that those left over can be refused.
class Binder {
 public:
  Binder(const Declaration& declaration, const Entry& entry)
      : declaration_(declaration), left_(entry.values.begin(), entry.values.end()) {
    for (const Parameter& parameter : declaration.parameters) {
      parameter.is_tensor() ? bind_tensor(parameter) : bind_number(parameter);
    }
    for (const TypeVariable& type : declaration.types) bind_type(type);
    for (const SymbolId id : declaration.key) {
      if (declaration.symbols[id].kind == Kind::kDimension) bind_dimension(id);
    }
    if (std::ranges::any_of(declaration.parameters, &Parameter::list)) {
      list_length = integer(std::string(kListLength), {1, kMaxListLength}, 1);
    }
    if (!left_.empty()) {
      fail(WF_ERROR_ARGUMENT, "'{}' means nothing here. With these tensors, the names are: {}",
           left_.begin()->first, fmt::join(known_, ", "));
    }
  }

  Scope scope{};
  size_t list_length = 1;
  std::vector<std::pair<SymbolId, std::vector<int64_t>>> samples;  ///< Of run-time dimensions.

 private:
  Entry::Value take(const std::string& name, std::optional<Entry::Value> fallback = {}) {
    known_.push_back(name);
    if (auto node = left_.extract(name)) return std::move(node.mapped());
    if (!fallback) fail(WF_ERROR_ARGUMENT, "it needs a value for '{}'", name);
    return *fallback;
  }

  int64_t integer(const std::string& name, Range allowed, std::optional<int64_t> fallback = {}) {
    const Entry::Value value = take(name, fallback);
    const auto* whole = std::get_if<int64_t>(&value);
    if (whole == nullptr) fail(WF_ERROR_ARGUMENT, "'{}' must be one whole number", name);
    if (*whole < allowed.low || *whole > allowed.high) {
      fail(WF_ERROR_ARGUMENT, "'{}' is {}, but must be from {} to {}", name, *whole, allowed.low,
           allowed.high);
    }
    return *whole;
  }

  void bind_tensor(const Parameter& tensor) {
    if (const auto presence = tensor.presence) {
      scope[*presence] = integer(declaration_.symbols[*presence].name, {0, 1}, 0);
    }
    int64_t& alignment = scope[tensor.symbol] = StandIn::kAligned;
    if (!tensor.is_present(scope) || !declaration_.symbols[tensor.symbol].in_key) return;
    const std::string name = tensor.name + std::string(kAlignmentSuffix);
    alignment = integer(name, {1, StandIn::kAligned}, StandIn::kAligned);
    if (!std::has_single_bit(static_cast<uint64_t>(alignment))) {
      fail(WF_ERROR_ARGUMENT, "'{}' is {}, but must be a power of two", name, alignment);
    }
  }

  void bind_number(const Parameter& number) {
    if (!is_floating(number.type.fixed)) {
      std::optional<int64_t> fallback;
      if (number.fallback) fallback = static_cast<int64_t>(*number.fallback);
      scope[number.symbol] = integer(number.name, {INT64_MIN, INT64_MAX}, fallback);
      return;
    }
    Entry::Value value = take(number.name, number.fallback);
    if (const auto* whole = std::get_if<int64_t>(&value)) value = static_cast<double>(*whole);
    const auto* real = std::get_if<double>(&value);
    if (real == nullptr) fail(WF_ERROR_ARGUMENT, "'{}' must be one number", number.name);
    scope[number.symbol] = bits_of(number, *real);
  }

  void bind_type(const TypeVariable& type) {
    const Dtype first = type.allowed.empty() ? Dtype::kF32 : type.allowed.front()(scope);
    scope[type.symbol] = static_cast<int64_t>(first);
    if (!is_bound(declaration_, scope, type.symbol)) return;
    const std::string& name = declaration_.symbols[type.symbol].name;
    std::optional<Entry::Value> fallback;
    if (!type.allowed.empty() && type.allowed.front().variable) {
      fallback = std::string(info(first).name);
    }
    const Entry::Value value = take(name, fallback);
    const auto* text = std::get_if<std::string>(&value);
    const auto dtype = text != nullptr ? dtype_named(*text) : std::nullopt;
    if (!dtype) fail(WF_ERROR_ARGUMENT, R"('{}' must be a dtype such as "bf16" or "f32")", name);
    scope[type.symbol] = static_cast<int64_t>(*dtype);
  }

  void bind_dimension(SymbolId id) {
    if (!is_bound(declaration_, scope, id)) return;
    const Symbol& dimension = declaration_.symbols[id];
    const auto given = left_.find(dimension.name);
    if (given == left_.end() || !std::holds_alternative<Range>(given->second)) {
      scope[id] = integer(dimension.name, {0, kMaxSize});
      return;
    }
    if (!dimension.varies.with_call) {
      fail(WF_ERROR_ARGUMENT, "'{}' is compiled in, so it takes one size for each line",
           dimension.name);
    }
    const auto range = std::get<Range>(take(dimension.name));
    if (range.low < 0 || range.high > kMaxSize) {
      fail(WF_ERROR_ARGUMENT, "'{}' must lie within [0, {}]", dimension.name, kMaxSize);
    }
    samples.emplace_back(id, dimension.is_bucketed
                                 ? samples_of(range, affects_alignment(declaration_, id))
                                 : every_size(dimension, range));
  }

  const Declaration& declaration_;
  std::map<std::string, Entry::Value> left_;
  std::vector<std::string> known_;
};

void add_key(Entry& entry, const Declaration& declaration, const Scope& scope) {
  for (const SymbolId id : declaration.key) {
    const Symbol& symbol = declaration.symbols[id];
    if (symbol.kind == Kind::kType && is_bound(declaration, scope, id)) {
      entry.values.emplace_back(symbol.name, std::string(info(static_cast<Dtype>(scope[id])).name));
    } else if (symbol.kind == Kind::kPresence ? scope[id] != 0 : is_bound(declaration, scope, id)) {
      entry.values.emplace_back(symbol.name, scope[id]);
    }
  }
}

/// Integers can steer a kernel's loops, so a search should see them. Reals rarely do.
void add_numbers(Entry& entry, const Declaration& declaration, const Scope& scope) {
  for (const Parameter& number : declaration.parameters) {
    if (number.is_tensor()) continue;
    if (is_floating(number.type.fixed)) {
      if (!number.fallback) entry.values.emplace_back(number.name, real_of(number, scope));
    } else if (number.fallback != static_cast<double>(scope[number.symbol])) {
      entry.values.emplace_back(number.name, scope[number.symbol]);
    }
  }
}

/// Only what the shape does not explain, so that a size can be edited without a trace of the old.
void add_alignments(Entry& entry, const Declaration& declaration, const Scope& scope) {
  const auto dense = calls_of(declaration, entry, {});
  for (const Parameter& tensor : declaration.parameters) {
    const SymbolId id = tensor.symbol;
    if (tensor.is_tensor() && declaration.symbols[id].in_key &&
        scope[id] < dense.front()->call().scope[id]) {
      entry.values.emplace_back(tensor.name + std::string(kAlignmentSuffix), scope[id]);
    }
  }
}

Entry::Value value_of(const std::string& text) {
  const auto is_read_as = [&](auto& number) {
    const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
    return error == std::errc() && end == text.data() + text.size();
  };
  if (int64_t whole = 0; is_read_as(whole)) return whole;
  if (double real = 0; is_read_as(real)) return real;
  return text;
}

std::map<std::string, Entry::Value> words_of(std::string_view key) {
  constexpr std::string_view kAligned = "aligned(";
  std::map<std::string, Entry::Value> values;
  std::istringstream words{std::string(key)};
  for (std::string word; words >> word;) {
    const size_t sign = word.find_first_of("=~");
    if (sign == std::string::npos)
      fail(WF_ERROR_ARGUMENT, "'{}' is not like rows~4096 or Elem=bf16", word);
    std::string name = word.substr(0, sign);
    if (name.starts_with(kAligned) && name.ends_with(')'))
      name =
          name.substr(kAligned.size(), sign - kAligned.size() - 1) + std::string(kAlignmentSuffix);
    values[name] = value_of(word.substr(sign + 1));
  }
  return values;
}

}  // namespace

Entry entry_of(const Declaration& declaration, std::string_view key) {
  std::map<std::string, Entry::Value> values = words_of(key);
  Scope scope{};
  bool is_whole = true;
  for (const Parameter& parameter : declaration.parameters) {
    if (parameter.role == WF_ROLE_SCALAR && !parameter.fallback)
      values.try_emplace(parameter.name, int64_t{1});
    if (!parameter.presence) continue;
    const auto given = values.find(declaration.symbols[*parameter.presence].name);
    is_whole &= given != values.end();
    scope[*parameter.presence] = is_whole && given->second != Entry::Value(int64_t{0}) ? 1 : 0;
  }
  // A whole key also has the sizes and types of absent tensors, which a line must not.
  for (const SymbolId id : declaration.key) {
    const Symbol& symbol = declaration.symbols[id];
    const bool is_of_tensors = symbol.kind == Kind::kDimension || symbol.kind == Kind::kType;
    if (is_whole && is_of_tensors && !is_bound(declaration, scope, id)) values.erase(symbol.name);
  }
  return {declaration.name, "", {values.begin(), values.end()}, ""};
}

Entry entry_of(const Declaration& declaration, const Call& call) {
  const std::string variant = describe_variant(declaration, call.scope);
  Entry entry{declaration.name, cache::Key().with(variant).hex().substr(0, 8), {}, {}};
  add_key(entry, declaration, call.scope);
  add_numbers(entry, declaration, call.scope);
  if (const int64_t members = std::ssize(call.scope.member_sizes); members > 1) {
    entry.values.emplace_back(kListLength, std::min(members, kMaxListLength));
  }
  add_alignments(entry, declaration, call.scope);
  return entry;
}

std::vector<std::unique_ptr<StandIn>> calls_of(const Declaration& declaration, const Entry& entry,
                                               wf_device device) {
  Binder line(declaration, entry);
  size_t combinations = 1;
  for (const auto& [id, sizes] : line.samples) {
    combinations *= sizes.size();
    if (combinations > kMaxVariantsPerEntry) {
      fail(WF_ERROR_ARGUMENT, "its ranges make more than {} variants", kMaxVariantsPerEntry);
    }
  }
  std::vector<std::unique_ptr<StandIn>> calls;
  std::set<std::string> variants;
  for (size_t combination = 0; combination < combinations; ++combination) {
    size_t digits = combination;
    for (const auto& [id, sizes] : line.samples) {
      line.scope[id] = sizes[digits % sizes.size()];
      digits /= sizes.size();
    }
    auto made = std::make_unique<StandIn>(declaration, line.scope, line.list_length, device);
    if (variants.insert(describe_variant(declaration, made->call().scope)).second) {
      calls.push_back(std::move(made));
    }
  }
  return calls;
}

}  // namespace warpfit::core
