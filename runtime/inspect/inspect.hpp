#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "runtime/backend/cuda/resources.hpp"
#include "runtime/dispatch/runtime.hpp"
#include "runtime/tune/search.hpp"

namespace warpfit::core {

struct InspectedCandidate {
  std::string configuration;
  std::string source;
  Outcome outcome;
  cuda::Listing listing;  ///< Empty on the CPU, and if it does not compile.
  cuda::Usage usage;      ///< The most of any of its kernels.
  double occupancy = 0;   ///< The least of any.
};

/// All that wf_inspection reports.
struct Inspection {
  std::string key;
  std::string device;
  std::string sizes;  ///< The dimensions at which it was timed, and its work counted.
  double bytes = 0;
  double flops = 0;
  double peak_bytes = 0;
  double peak_flops = 0;
  std::optional<std::string> winner;
  std::optional<std::string> stored_winner;
  std::vector<InspectedCandidate> candidates;  ///< The default first.
};

/// Repeats a key's search on `device`, with every configuration, and stores no winner. With an
/// `arch` it only compiles them. Throws Interrupted if the host asks for that.
Inspection inspect(Runtime& runtime, const Blueprint& blueprint, std::string_view key,
                   wf_device device, const std::optional<std::string>& arch);

}  // namespace warpfit::core
