#pragma once

#include <span>
#include <vector>

#include "runtime/model/program.hpp"
#include "runtime/support/target.hpp"

namespace warpfit::core {

/// What cudaMalloc gives, and what prewarming takes a tensor to have.
inline constexpr int64_t kStorageAlignment = 256;

constexpr int64_t aligned_bytes(int64_t bytes) {
  return (bytes + kStorageAlignment - 1) / kStorageAlignment * kStorageAlignment;
}

/// A scope with the target's symbols, and every length at 0.
Scope scope_for(const Target& target);

/// These throw WF_ERROR_ARGUMENT for a size that is negative or that no memory could hold.
std::vector<int64_t> evaluate_all(std::span<const Expression> expressions, const Scope& scope);
int64_t bytes_of(const Storage& storage, const Scope& scope);

/// A program at given lengths: the steps that run, and where their scratch buffers lie.
struct Schedule {
  /// Throws WF_ERROR_ARGUMENT if the lengths are refused, or a view would leave its buffer.
  Schedule(const Program& program, const Scope& lengths);

  Scope scope;
  std::vector<size_t> steps;
  /// For each scratch buffer. Two share memory only if no step lies in the lives of both.
  std::vector<int64_t> offsets;
  int64_t scratch_bytes = 0;
};

}  // namespace warpfit::core
