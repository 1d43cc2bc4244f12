#pragma once

#include <string_view>
#include <vector>

#include "runtime/deploy/workload.hpp"
#include "runtime/model/export.hpp"
#include "runtime/support/target.hpp"

namespace warpfit::core {

/// A workload's line for each variant that the model calls on `target`, at any of the lengths in
/// `ranges`, such as "batch=1-8 tokens=1-2048". Throws WF_ERROR_ARGUMENT.
std::vector<Entry> variants_of(const Export& exported, std::string_view ranges,
                               const Target& target);

}  // namespace warpfit::core
