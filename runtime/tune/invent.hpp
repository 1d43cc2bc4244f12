#pragma once

#include <cstddef>
#include <cstdint>

#include "runtime/backend/backend.hpp"
#include "runtime/spec/declaration.hpp"

namespace warpfit::core {

/// NaN in every floating-point type.
inline constexpr uint8_t kPoison = 0xFF;

/// The memory of a tensor whose contents nobody needs.
struct Scratch {
  std::byte* data;
  int64_t bytes;
  Dtype dtype;
  int64_t seed;  ///< Tensors with different seeds get different numbers.
};

/// Fills it with numbers from the parameter's values(), or else between -`amplitude` and
/// `amplitude`. Throws WF_ERROR_TEMPLATE for integers that have no values().
void invent(const Parameter& parameter, const Scope& scope, const Scratch& tensor, double amplitude,
            Backend& backend, Stream stream);

}  // namespace warpfit::core
