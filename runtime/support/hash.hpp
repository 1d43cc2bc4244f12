#pragma once

#include <bit>
#include <cstdint>
#include <span>

namespace warpfit::core {

/// An index into a table of 2^`bits` places. Quick, and no more than that.
inline uint64_t hash_of(std::span<const int64_t> words, int bits) {
  constexpr uint64_t kGoldenRatio = 0x9E3779B97F4A7C15;
  uint64_t mixed = 0;
  // The products do not wait for each other.
  for (const int64_t word : words)
    mixed = std::rotl(mixed, 5) ^ static_cast<uint64_t>(word) * kGoldenRatio;
  return mixed * kGoldenRatio >> (64 - bits);
}

}  // namespace warpfit::core
