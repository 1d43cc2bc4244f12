#pragma once

#include <optional>
#include <span>
#include <string>

#include "runtime/tune/bench.hpp"

namespace warpfit::core {

/// Where a candidate's results stray from the default's, or nothing if they agree.
///
/// Integers must be equal. A real may be off by the tolerance times the sum of its own size and
/// its tensor's typical one, since another order of summing moves results near zero the most.
std::optional<std::string> find_difference(const Declaration& declaration, const Sample& sample,
                                           const Results& expected, const Results& actual);

/// Whether nearly all of a template's results are near a library's. That is all that can be asked:
/// a library may round its operands to TF32 or its sums to 16 bits, and an epilogue may hold a
/// threshold or a pole.
bool mostly_agree(std::span<const double> library, std::span<const double> ours);

}  // namespace warpfit::core
