#pragma once

#include <atomic>
#include <chrono>
#include <map>
#include <mutex>
#include <span>
#include <string>
#include <string_view>

#include "runtime/dispatch/runtime.hpp"
#include "runtime/support/fork.hpp"

namespace warpfit::core {

/// How long to wait for another process's search before doing the same work here.
inline constexpr auto kLockPatience = std::chrono::seconds(30);

/// How a call stands towards tuning.
enum class Tuning : uint8_t {
  kNever,
  kWithinBudget,
  kNow,     ///< A graph is about to fix its plan for good.
  kInFull,  ///< Now, and with every configuration, however long that takes.
};

/// The calls of a template that one winner serves: the same device, constants and buckets.
///
/// It starts on the cached winner if there is one. Otherwise it runs its default until a search
/// settles it.
class Variant {
 public:
  Variant(Runtime& runtime, const Blueprint& blueprint, const Call& call);

  [[nodiscard]] Backend& backend() const { return device_.backend(); }

  /// The plan for this call, which may first be compiled or tuned.
  [[nodiscard]] const Plan& choose(const Call& call, std::span<const wf_arg> args, Stream stream,
                                   Tuning tuning) {
    const Plan* plan = settled_.load(std::memory_order_acquire);
    return plan != nullptr ? *plan : choose_unsettled(call, args, stream, tuning);
  }

  /// The plan for a configuration that the caller names.
  [[nodiscard]] const Plan& named(std::string_view configuration);
  [[nodiscard]] bool is_settled_on(const Plan& plan) const { return settled_ == &plan; }
  /// What a call would run now; null before the first.
  [[nodiscard]] const Plan* current() const { return current_; }
  [[nodiscard]] std::vector<Configuration> space() const;
  [[nodiscard]] cache::Key winner_key() const { return winner_key_; }
  /// What messages call it.
  [[nodiscard]] std::string subject() const;

 private:
  const Plan& choose_unsettled(const Call& call, std::span<const wf_arg> args, Stream stream,
                               Tuning tuning);
  void start(const Call& call);
  void tune(const Call& call, std::span<const wf_arg> args, Stream stream, bool in_full);
  bool adopt(const std::optional<cache::Winner>& winner, std::span<const Configuration> space);
  const Plan& plan_for(const Configuration& configuration);

  Runtime& runtime_;
  const Blueprint& blueprint_;
  Device& device_;
  Scope scope_;  ///< Of the first call. Only its key's values are used.
  std::string description_;
  cache::Key winner_key_;

  std::atomic<const Plan*> settled_;
  std::atomic<const Plan*> current_;
  Budget::Account account_;
  ForkFreedMutex mutex_;
  std::map<std::string, Plan, std::less<>> plans_;
};

}  // namespace warpfit::core
