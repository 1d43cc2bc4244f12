#pragma once

#include <algorithm>
#include <string>
#include <vector>

#include "runtime/spec/declaration.hpp"
#include "runtime/support/target.hpp"

// From a call's values to its variant, and from a variant to its configurations.
namespace warpfit::core {

/// The value that a symbol of the key has for the whole of a call's variant.
inline int64_t key_value(const Declaration& declaration, const Scope& scope, SymbolId id) {
  const Symbol& symbol = declaration.symbols[id];
  if (!symbol.varies.with_call) return scope[id];
  // An empty call shares the variant of the smallest one, as it shares its bucket.
  return symbol.is_bucketed ? bucket_of(scope[id]) : std::max<int64_t>(scope[id], 1);
}

/// A variant in words: "rows~4096 COLS=2560 Elem=bf16". No two variants have the same.
std::string describe_variant(const Declaration& declaration, const Scope& scope);

struct Configuration {
  std::string text;  ///< "THREADS=128 VEC=8"
  Scope scope;       ///< Has every value that does not vary with the call.
};

/// Every configuration of the call's variant that the target can run, the default first. Throws
/// WF_ERROR_ARGUMENT, naming the requirement, if there is none.
std::vector<Configuration> search_space(const Declaration& declaration, const Scope& call,
                                        const Target& target);

/// Completes a call's scope from a configuration, and checks what is required of its sizes.
void configure(const Declaration& declaration, const Configuration& configuration, Scope& call);

}  // namespace warpfit::core
