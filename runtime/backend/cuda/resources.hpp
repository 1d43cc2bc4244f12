#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "runtime/support/target.hpp"

// What a kernel takes of a GPU, and what the GPU has to give.
namespace warpfit::core::cuda {

struct Usage {
  int registers = 0;
  int spilled_bytes = 0;     ///< Of registers, for each thread.
  int64_t shared_bytes = 0;  ///< Of a block.
};

/// Reads one kernel's usage from what `ptxas -v` printed. Its shared memory is the static part.
Usage usage_in(std::string_view report, const std::string& symbol);

/// The share of a multiprocessor's warps that such blocks can keep resident.
double occupancy(const Target& target, const Usage& usage, int threads);

/// A GPU's nominal rates, at its highest clocks.
struct Peaks {
  double bytes_per_second;
  double f32_flops;     ///< A second, without tensor cores.
  double tensor_flops;  ///< A second, for dense products of 16-bit numbers.
};

Peaks peaks_of(int index, const Target& target);

}  // namespace warpfit::core::cuda
