#pragma once

#include <memory>
#include <vector>

#include "runtime/deploy/stand_in.hpp"
#include "runtime/deploy/workload.hpp"

// From a call to its line in a workload, and back.
namespace warpfit::core {

inline constexpr size_t kMaxVariantsPerEntry = 4096;
inline constexpr int64_t kMaxListLength = 64;

/// The line that asks for this call's variant. Calls of one variant get the same label.
Entry entry_of(const Declaration& declaration, const Call& call);

/// The line for a variant in the words of describe_variant. Throws WF_ERROR_ARGUMENT.
Entry entry_of(const Declaration& declaration, std::string_view key);

/// One call for each variant that the line's ranges reach. Throws WF_ERROR_ARGUMENT.
std::vector<std::unique_ptr<StandIn>> calls_of(const Declaration& declaration, const Entry& entry,
                                               wf_device device);

}  // namespace warpfit::core
