#include "runtime/tune/search.hpp"

#include <algorithm>

#include "runtime/support/error.hpp"
#include "runtime/support/profiler.hpp"
#include "runtime/support/stopwatch.hpp"
#include "runtime/support/threads.hpp"
#include "runtime/tune/bench.hpp"
#include "runtime/tune/compare.hpp"

namespace warpfit::core {
namespace {

/// No compile starts after this, except those of the default's nearest neighbours.
constexpr double kCompileSeconds = 0.6;
constexpr size_t kAlwaysCompiled = 4;
constexpr auto kPatience = std::chrono::seconds(1);

constexpr size_t kFinalists = 3;
constexpr int kFinalRounds = 5;
/// What a rival must gain, on top of the noise.
constexpr double kMargin = 0.01;

struct Candidate {
  Plan plan;
  std::unique_ptr<Graph> graph;
  std::vector<double> seconds;  ///< Sorted.

  [[nodiscard]] double best() const { return seconds.front(); }
  [[nodiscard]] double median() const { return seconds[seconds.size() / 2]; }
};

class Search {
 public:
  Search(const SearchRequest& request, Device& device, const Services& services)
      : request_(request),
        declaration_(request.blueprint.declaration),
        device_(device),
        log_(services.log),
        is_interrupted_(services.is_interrupted),
        bench_(declaration_, request.args, request.call, device.backend(), request.stream),
        default_{trial_of(request.space.front()), nullptr, {}} {}

  SearchResult run() && {
    compile_rivals();
    default_.graph = bench_.record(default_.plan);
    keep_those_that([&](Candidate& rival) { rival.graph = bench_.record(rival.plan); });

    // Successive halving: the slower half gets no more time. The beaten stay in line behind the
    // rest, in case every finalist turns out to be wrong.
    time_round(rivals_.size());
    for (size_t left = rivals_.size() / 2; left > kFinalists; left /= 2) time_round(left);
    for (const Candidate& rival : rivals_) {
      log_(WF_LOG_DEBUG, "{}: {} takes {:.2f} us", request_.subject, rival.plan.text(),
           rival.best() * 1e6);
    }
    while (!rivals_.empty() && rivals_.front().best() < default_.median()) {
      if (const Candidate* winner = hold_final()) return conclude(*winner);
    }
    return conclude(default_);
  }

 private:
  SearchResult conclude(const Candidate& winner) {
    for (auto& [configuration, outcome] : outcomes_) {
      if (configuration == winner.plan.text() || !outcome.loss.empty()) continue;
      outcome.loss = outcome.seconds < winner.median() ? "its lead is within the noise" : "slower";
    }
    return {winner.plan, winner.median(), default_.median(), std::move(outcomes_), bench_.sample()};
  }

  [[nodiscard]] Plan trial_of(const Configuration& configuration) const {
    return device_.plan(request_.blueprint, configuration, Device::Use::kTrials);
  }

  /// The rivals, those that differ from the default in the fewest tunables first.
  [[nodiscard]] std::vector<const Configuration*> nearest_first() const {
    std::vector<const Configuration*> order;
    for (const Configuration& rival : request_.space.subspan(1)) order.push_back(&rival);
    std::ranges::stable_sort(order, {}, [&](const Configuration* rival) {
      return std::ranges::count_if(declaration_.definitions, [&](const Definition& definition) {
        const SymbolId id = definition.symbol;
        return declaration_.symbols[id].kind == Symbol::Kind::kTunable &&
               rival->scope[id] != request_.space.front().scope[id];
      });
    });
    return order;
  }

  void compile_rivals() {
    const std::vector<const Configuration*> order = nearest_first();
    std::vector<std::optional<Plan>> plans(order.size());
    std::vector<std::string> failures(order.size());
    const auto compile = [&](size_t i) {
      if (!request_.exhaustive && i >= kAlwaysCompiled && clock_.seconds() > kCompileSeconds)
        return;
      try {
        plans[i] = trial_of(*order[i]);
      } catch (const Error& error) {
        failures[i] = error.what();
      }
    };
    for_each_in_parallel(order.size(), compile, [&] { heed_host(); });

    for (size_t i = 0; i < order.size(); ++i) {
      if (!failures[i].empty()) drop(order[i]->text, failures[i]);
      std::optional<Plan>& plan = plans[i];
      if (!plan) continue;
      if (plan->spilled_bytes() > default_.plan.spilled_bytes()) {
        outcomes_[plan->text()].loss = "it takes more local memory than the default";
      } else {
        rivals_.push_back({std::move(*plan), nullptr, {}});
      }
    }
  }

  void time(Candidate& candidate) {
    const double seconds = bench_.time(*candidate.graph);
    candidate.seconds.insert(std::ranges::upper_bound(candidate.seconds, seconds), seconds);
    outcomes_[candidate.plan.text()].seconds = candidate.median();
    heed_host();
  }

  /// Times the default and the first `count` rivals once more, and ranks those.
  void time_round(size_t count) {
    time(default_);
    count = keep_those_that([&](Candidate& rival) { time(rival); }, count);
    std::ranges::sort(std::span(rivals_).first(count), {}, &Candidate::best);
  }

  /// The fastest of the leading rivals that is right and clearly ahead. If none is, they all go.
  const Candidate* hold_final() {
    for (int round = 0; round < kFinalRounds; ++round) time_round(kFinalists);
    const auto finalists = std::span(rivals_).first(std::min(kFinalists, rivals_.size()));
    std::ranges::sort(finalists, {}, &Candidate::median);
    for (const Candidate& rival : finalists) {
      const double noise =
          std::max(default_.median() - default_.best(), rival.median() - rival.best());
      if (rival.median() + noise > default_.median() * (1 - kMargin)) {
        rivals_.clear();
        return nullptr;
      }
      if (is_right(rival.plan)) return &rival;
    }
    rivals_.erase(rivals_.begin(), rivals_.begin() + std::ssize(finalists));
    return nullptr;
  }

  bool is_right(const Plan& plan) {
    if (expected_.empty()) expected_ = bench_.results_of(default_.plan);
    const auto difference =
        find_difference(declaration_, bench_.sample(), expected_, bench_.results_of(plan));
    if (!difference) return true;
    log_(WF_LOG_WARNING, "{}: {} is wrong: {}", request_.subject, plan.text(), *difference);
    outcomes_[plan.text()].loss = "wrong: " + *difference;
    return false;
  }

  /// Drops those of the first `count` rivals for which `step` fails. Returns how many remain.
  size_t keep_those_that(auto step, size_t count = SIZE_MAX) {
    size_t kept = 0;
    for (; count > 0 && kept < rivals_.size(); --count) {
      try {
        step(rivals_[kept]);
        ++kept;
      } catch (const Error& error) {
        drop(rivals_[kept].plan.text(), error.what());
        rivals_.erase(rivals_.begin() + static_cast<ptrdiff_t>(kept));
      }
    }
    return kept;
  }

  void drop(const std::string& configuration, const std::string& reason) {
    outcomes_[configuration].loss = reason;
    log_(WF_LOG_DEBUG, "{}: {} cannot run: {}", request_.subject, configuration, reason);
  }

  /// Ends the search if the host wants that, and tells it once of a search that is slow.
  void heed_host() {
    if (is_interrupted_()) throw Interrupted();
    if (explained_ || std::chrono::duration<double>(clock_.seconds()) < kPatience) return;
    explained_ = true;
    log_(WF_LOG_INFO, "tuning {} among {} configurations", request_.subject, request_.space.size());
  }

  const Stopwatch clock_;
  const SearchRequest& request_;
  const Declaration& declaration_;
  Device& device_;
  const Log& log_;
  const std::function<bool()>& is_interrupted_;
  Bench bench_;
  Candidate default_;
  std::vector<Candidate> rivals_;
  std::map<std::string, Outcome> outcomes_;
  Results expected_;
  bool explained_ = false;
};

}  // namespace

SearchResult search(const SearchRequest& request, Device& device, const Services& services) {
  const ProfilerRange range("tune {}", request.subject);
  return Search(request, device, services).run();
}

}  // namespace warpfit::core
