#include "runtime/dispatch/variant.hpp"

#include <algorithm>

#include "cache/lock.hpp"
#include "runtime/deploy/entry.hpp"
#include "runtime/support/error.hpp"
#include "runtime/support/stopwatch.hpp"
#include "runtime/tune/search.hpp"

namespace warpfit::core {
namespace {

bool has_empty_dimension(const Declaration& declaration, const Scope& scope) {
  return std::ranges::any_of(declaration.key, [&](SymbolId id) {
    return declaration.symbols[id].varies.with_call && scope[id] == 0;
  });
}

}  // namespace

Variant::Variant(Runtime& runtime, const Blueprint& blueprint, const Call& call)
    : runtime_(runtime),
      blueprint_(blueprint),
      device_(runtime.device(call.device)),
      scope_(call.scope),
      description_(describe_variant(blueprint.declaration, call.scope)),
      winner_key_(blueprint.fingerprint.with(backend().compiler().identity())
                      .with(backend().target().device)
                      .with(description_)) {
  scope_.member_sizes = {};
}

std::vector<Configuration> Variant::space() const {
  return search_space(blueprint_.declaration, scope_, backend().target());
}

std::string Variant::subject() const {
  return fmt::format("{} ({})", blueprint_.text.name, description_);
}

const Plan& Variant::named(std::string_view configuration) {
  const std::scoped_lock lock(mutex_);
  if (const auto found = plans_.find(configuration); found != plans_.end()) return found->second;
  const std::vector<Configuration> all = space();
  const auto found = std::ranges::find(all, configuration, &Configuration::text);
  if (found == all.end()) {
    fail(WF_ERROR_ARGUMENT, "'{}' is not one of this call's configurations, such as '{}'",
         configuration, all.front().text);
  }
  return plan_for(*found);
}

const Plan& Variant::choose_unsettled(const Call& call, std::span<const wf_arg> args, Stream stream,
                                      Tuning tuning) {
  const std::scoped_lock lock(mutex_);
  if (current_ == nullptr) start(call);
  if (settled_ == nullptr && tuning != Tuning::kNever) {
    const bool is_new = current()->was_compiled() || runtime_.services().counters.disk_hits == 0;
    const bool is_due =
        tuning != Tuning::kWithinBudget || runtime_.budget().admits(account_, call.bytes(), is_new);
    if (is_due && !has_empty_dimension(blueprint_.declaration, call.scope) &&
        !backend().is_capturing(stream)) {
      tune(call, args, stream, tuning == Tuning::kInFull || runtime_.budget().is_unlimited());
    }
  }
  return *current_;
}

void Variant::start(const Call& call) {
  Services& services = runtime_.services();
  const std::vector<Configuration> all = space();
  if (!blueprint_.is_exported) runtime_.recorder().note(blueprint_.declaration, call);
  try {
    if (services.mode != WF_MODE_DEFAULT && adopt(services.store.find_winner(winner_key_), all))
      return;
    current_ = &plan_for(all.front());
  } catch (const Error& error) {
    if (error.status() != WF_ERROR_FROZEN || blueprint_.is_exported) throw;
    fail(
        WF_ERROR_FROZEN,
        "{} on {} ({}). Prewarm for that device, with this release of warpfit and this line in the "
        "workload:\n{}",
        error.what(), backend().target().device, backend().target().arch,
        entry_of(blueprint_.declaration, call).line());
  }
  if (services.mode != WF_MODE_TUNE || all.size() == 1) settled_ = current();
}

void Variant::tune(const Call& call, std::span<const wf_arg> args, Stream stream, bool in_full) {
  Services& services = runtime_.services();
  Budget& budget = runtime_.budget();
  const std::vector<Configuration> all = space();
  const auto turn = budget.take_turn();
  const Stopwatch clock;
  try {
    const auto lock = services.store.lock(winner_key_, kLockPatience);
    if (!adopt(services.store.find_winner(winner_key_), all)) {
      const SearchResult best =
          search({blueprint_, all, args, call, stream, subject(), in_full}, device_, services);
      ++services.counters.tunes;
      services.log(WF_LOG_DEBUG, "{}: {} wins with {:.2f} us, to the default's {:.2f}", subject(),
                   best.plan.text(), best.seconds * 1e6, best.default_seconds * 1e6);
      const cache::Winner winner{blueprint_.text.name, backend().target().device, description_,
                                 best.plan.text(),     best.plan.kernel(),        best.seconds,
                                 best.default_seconds};
      if (!adopt(services.store.publish(winner_key_, winner), all)) adopt(winner, all);
    }
  } catch (const Interrupted&) {
    services.log(WF_LOG_DEBUG, "{}: the search was interrupted", subject());
  } catch (const Error& error) {
    if (error.status() == WF_ERROR_DEVICE) throw;
    services.log(error.status() == WF_ERROR_OUT_OF_MEMORY ? WF_LOG_INFO : WF_LOG_WARNING,
                 "{} runs untuned: {}", subject(), error.what());
    settled_ = current();
  } catch (const std::exception& error) {  // The host has no memory to spare.
    services.log(WF_LOG_WARNING, "{} runs untuned: {}", subject(), error.what());
    settled_ = current();
  }
  budget.spend(clock.seconds());
  services.counters.tune_seconds += clock.seconds();
}

bool Variant::adopt(const std::optional<cache::Winner>& winner,
                    std::span<const Configuration> space) {
  if (!winner) return false;
  const auto found = std::ranges::find(space, winner->configuration, &Configuration::text);
  if (found == space.end()) return false;
  settled_ = current_ = &plan_for(*found);
  return true;
}

const Plan& Variant::plan_for(const Configuration& configuration) {
  if (const auto found = plans_.find(configuration.text); found != plans_.end())
    return found->second;
  const Stopwatch clock;
  Plan plan = device_.plan(blueprint_, configuration, Device::Use::kCalls);
  if (plan.was_compiled()) {
    runtime_.services().counters.compile_seconds += clock.seconds();
    runtime_.budget().spend_on_default(clock.seconds());
  }
  const std::scoped_lock whole(cache::fork_safe_mutex());
  return plans_.emplace(configuration.text, std::move(plan)).first->second;
}

}  // namespace warpfit::core
