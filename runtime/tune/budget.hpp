#pragma once

#include <atomic>
#include <cstdint>
#include <mutex>
#include <optional>

#include "runtime/support/fork.hpp"
#include "runtime/support/stopwatch.hpp"

namespace warpfit::core {

/// Decides when a process may stop its work to tune, and for which variant.
///
/// The first variants are tuned at once, from an allowance. After that the process earns a small
/// share of its running time, and each search that it can afford goes to the waiting variant that
/// has moved the most bytes since the last one.
class Budget {
 public:
  /// What a waiting variant has cost. Zero at first.
  struct Account {
    std::atomic<int64_t> bytes;
    std::atomic<uint64_t> round;
  };

  /// `allowance` is in seconds. It may be infinite.
  explicit Budget(std::optional<double> allowance);

  [[nodiscard]] bool is_unlimited() const;

  /// Books one call of a waiting variant, and says whether it should be tuned now. `is_new` is
  /// whether no earlier process can have met it. Cheap enough for every call.
  [[nodiscard]] bool admits(Account& account, int64_t bytes, bool is_new);

  /// Keeps searches apart, since each would upset the other's timing.
  [[nodiscard]] std::unique_lock<ForkFreedMutex> take_turn() { return std::unique_lock(turn_); }
  void spend(double seconds);
  /// Compiling a default holds a first step up as much as a search does.
  void spend_on_default(double seconds) { spent_ += seconds; }

 private:
  const std::optional<double> allowance_;
  const Stopwatch age_;
  ForkFreedMutex turn_;
  std::atomic<double> spent_;
  std::atomic<double> last_search_;  ///< The age at which it ended.
  std::atomic<uint64_t> round_;
  std::atomic<int64_t> leading_bytes_;
};

}  // namespace warpfit::core
