#include "runtime/deploy/prewarm.hpp"

#include <fmt/ranges.h>

#include <algorithm>
#include <atomic>
#include <map>
#include <set>

#include "cache/bundle.hpp"
#include "runtime/backend/cuda/cuda.hpp"
#include "runtime/deploy/entry.hpp"
#include "runtime/dispatch/variant.hpp"
#include "runtime/support/error.hpp"
#include "runtime/support/threads.hpp"

namespace warpfit::core {
namespace {

/// What kernels are built for: a device, or only an architecture.
struct Destination {
  Target target;
  std::shared_ptr<const Compiler> compiler;
};

/// One variant for one destination.
struct Item {
  const Entry& entry;
  const Blueprint& blueprint;
  std::shared_ptr<const StandIn> stand_in;
  const Destination& destination;

  [[nodiscard]] std::vector<Configuration> space() const {
    return search_space(blueprint.declaration, stand_in->call().scope, destination.target);
  }
};

struct Compilation {
  const Item* item;
  Configuration configuration;
};

/// Runs `work`, and puts the line's place before the message of its failure.
auto at_line(const Entry& entry, auto work) {
  try {
    return work();
  } catch (const Error& error) {
    fail(error.status(), "{}: {}: {}", entry.place, entry.name, error.what());
  }
}

/// Whether the template's `require` lines that name only SM hold for the target.
bool is_written_for(const Declaration& declaration, const Target& target) {
  Scope scope{};
  scope[Symbols::kSm] = target.sm;
  return std::ranges::all_of(declaration.requirements, [&](const Requirement& requirement) {
    const auto& symbols = requirement.condition.symbols();
    const auto is_sm = [](SymbolId id) { return id == Symbols::kSm; };
    return symbols.empty() || !std::ranges::all_of(symbols, is_sm) ||
           requirement.condition(scope) != 0;
  });
}

std::string counted(int64_t count, std::string_view noun) {
  return fmt::format("{} {}{}", count, noun, count == 1 ? "" : "s");
}

class Prewarmer {
 public:
  Prewarmer(Runtime& runtime, const PrewarmRequest& request)
      : runtime_(runtime),
        services_(runtime.services()),
        request_(request),
        tunes_(request.archs.empty() && services_.mode == WF_MODE_TUNE) {}

  void run() && {
    if (!request_.lines) entries_ = read_workload(request_.workload);
    cache::Bundle::check_writable(request_.bundle);
    find_destinations();
    for (size_t i = 0; request_.lines && i < destinations_.size(); ++i)
      std::ranges::move(request_.lines(destinations_[i].target), std::back_inserter(entries_));
    if (entries_.empty()) fail(WF_ERROR_ARGUMENT, "{} has no lines", request_.workload.string());
    for (const Entry& entry : entries_) at_line(entry, [&] { add(entry); });
    report_foreign_lines();
    if (!lacking_.empty()) {
      services_.log(
          WF_LOG_WARNING,
          "{}: the cache lacks the programs or the verdict of {}, so a replica will trace "
          "or choose without them. Prewarm with the cache that the recorded job used",
          lacking_.front()->place, counted(std::ssize(lacking_), "line"));
    }
    compile(compilations());
    for (size_t i = 0; i < items_.size(); ++i) {
      request_.progress(tunes_ ? "tuning" : "collecting", i, items_.size());
      at_line(items_[i].entry, [&] { collect(items_[i]); });
    }
    request_.progress(tunes_ ? "tuning" : "collecting", items_.size(), items_.size());
    write_bundle();
  }

 private:
  void find_destinations() {
    for (const std::string& arch : std::set(request_.archs.begin(), request_.archs.end())) {
      const Target target = cuda::offline_target(arch);
      destinations_.push_back(
          {target, std::make_shared<cuda::NvrtcCompiler>(runtime_.nvrtc(), target)});
    }
    if (!destinations_.empty()) return;
    const Backend& backend = runtime_.device(request_.device).backend();
    destinations_.push_back({backend.target(), {&backend.compiler(), [](const Compiler*) {}}});
  }

  /// One workload serves every architecture, so these are a mistake only if no others are left.
  void report_foreign_lines() const {
    if (foreign_.empty()) return;
    const Entry& first = *foreign_.front();
    if (items_.empty()) {
      fail(WF_ERROR_ARGUMENT, "{}: {}: it requires another architecture than {}", first.place,
           first.name, destinations_.front().target.arch);
    }
    services_.log(WF_LOG_INFO, "{}: left out {} for other architectures, starting with {}",
                  first.place, counted(std::ssize(foreign_), "line"), first.name);
  }

  void add(const Entry& entry) {
    const auto artifacts = runtime_.artifacts().asked_by(entry);
    if (!artifacts) return add_items(entry);
    if (artifacts->empty()) lacking_.push_back(&entry);
    keep(*artifacts);
  }

  void keep(const std::vector<cache::Artifact>& artifacts) {
    for (const cache::Artifact& artifact : artifacts)
      records_.try_emplace({artifact.key(), cache::Kind::kArtifact}, artifact);
  }

  /// The name is only ever compared: a workload cannot make this open a file.
  const Blueprint& blueprint_named(const std::string& name) {
    const Blueprint* found = nullptr;
    for (const Blueprint* given : request_.templates) {
      if (given->text.name != name) continue;
      if (found != nullptr && found->fingerprint != given->fingerprint) {
        fail(WF_ERROR_ARGUMENT, "both {} and {} have this name", found->text.origin,
             given->text.origin);
      }
      found = given;
    }
    if (found != nullptr) return *found;
    if (!opened_.contains(name)) opened_.emplace(name, builtin_or_generated(name));
    return opened_.at(name);
  }

  Blueprint builtin_or_generated(const std::string& name) {
    if (std::ranges::count(Blueprint::builtin_names(), name) != 0) return Blueprint::builtin(name);
    std::vector<cache::Artifact> sources;
    auto generated =
        runtime_.artifacts().find_template(name, runtime_.nvrtc().header_folders(), sources);
    if (!generated) {
      fail(WF_ERROR_ARGUMENT,
           "no built-in template has this name, and no generated one in the cache. Pass yours with "
           "--template");
    }
    keep(sources);  // So that the bundle can be prewarmed again, for another device.
    return std::move(*generated);
  }

  /// A range may hold sizes that the template refuses, which no call can have either.
  void add_items(const Entry& entry) {
    const Blueprint& blueprint = blueprint_named(entry.name);
    const Declaration& declaration = blueprint.declaration;
    auto calls = calls_of(declaration, entry, request_.device);
    const auto suits = [&](const Destination& each) {
      return is_written_for(declaration, each.target);
    };
    if (std::ranges::none_of(destinations_, suits)) return foreign_.push_back(&entry);
    std::vector<std::string> refusals;
    for (auto& call : calls) {
      const std::shared_ptr<const StandIn> stand_in = std::move(call);
      Scope scope = stand_in->call().scope;
      const std::string variant = describe_variant(declaration, scope);
      try {
        for (const Destination& destination : destinations_) {
          if (!suits(destination)) continue;
          const Item item{entry, blueprint, stand_in, destination};
          configure(declaration, item.space().front(), scope);
          if (seen_.emplace(&blueprint, &destination, variant).second) items_.push_back(item);
        }
      } catch (const Error& error) {
        refusals.emplace_back(error.what());
      }
    }
    if (refusals.size() == calls.size()) throw Error(WF_ERROR_ARGUMENT, refusals.front());
    if (!refusals.empty()) {
      services_.log(WF_LOG_WARNING, "{}: {} of {} variants are left out: {}", entry.place,
                    refusals.size(), calls.size(), refusals.front());
    }
    if (items_.size() > kMaxWorkloadVariants) {
      fail(WF_ERROR_ARGUMENT, "a workload may have at most {} variants", kMaxWorkloadVariants);
    }
  }

  /// Each kernel once, since buckets share most of their candidates.
  std::vector<Compilation> compilations() {
    std::vector<Compilation> all;
    std::set<cache::Key> keys;
    for (const Item& item : items_) {
      std::vector<Configuration> space = item.space();
      if (!tunes_ || services_.store.find_winner(variant_of(item).winner_key())) space.resize(1);
      for (Configuration& configuration : space) {
        if (keys.insert(image_key(item.blueprint, configuration, *item.destination.compiler))
                .second)
          all.push_back({&item, std::move(configuration)});
      }
    }
    return all;
  }

  void compile(const std::vector<Compilation>& all) {
    std::atomic<size_t> done = 0;
    const auto work = [&](size_t i) {
      try {
        image_of(*all[i].item, all[i].configuration);
      } catch (const Error&) {  // NOLINT(bugprone-empty-catch)
        // The search drops a rival that fails, and `collect` reports a default that does.
      }
      ++done;
    };
    for_each_in_parallel(all.size(), work,
                         [&] { request_.progress("compiling", done, all.size()); });
    request_.progress("compiling", all.size(), all.size());
  }

  /// The default goes in beside the winner, for other GPUs of the same architecture.
  void collect(const Item& item) {
    const std::vector<Configuration> space = item.space();
    keep_kernel(item, space.front());
    if (!tunes_) return;
    Variant variant = variant_of(item);
    const StandIn& stand_in = *item.stand_in;
    const Plan& plan = variant.choose(stand_in.call(), stand_in.args(), nullptr, Tuning::kInFull);
    if (services_.is_interrupted()) fail(WF_ERROR_INTERNAL, "the search was interrupted");
    if (const auto winner = services_.store.find_winner(variant.winner_key())) {
      keep_kernel(item, *std::ranges::find(space, plan.text(), &Configuration::text));
      records_.try_emplace({variant.winner_key(), cache::Kind::kWinner}, *winner);
    }
  }

  void keep_kernel(const Item& item, const Configuration& configuration) {
    Image image = image_of(item, configuration);
    records_.try_emplace({image.key, cache::Kind::kKernel},
                         cache::Kernel{item.blueprint.text.name, item.destination.target.arch,
                                       std::move(image.bytes)});
  }

  void write_bundle() const {
    std::set<cache::RecordId> ids;
    for (const auto& [id, record] : records_) ids.insert(id);
    cache::Bundle::write(request_.bundle, ids,
                         [&](cache::RecordId id) { return encode(id.key, records_.at(id)); });
    std::vector<std::string> devices;
    devices.reserve(destinations_.size());
    for (const Destination& each : destinations_) devices.push_back(each.target.device);
    const auto count = [&](cache::Kind kind) {
      return std::ranges::count(ids, kind, &cache::RecordId::kind);
    };
    const auto programs = std::ranges::count_if(records_, [](const auto& entry) {
      const auto* artifact = std::get_if<cache::Artifact>(&entry.second);
      return artifact != nullptr && artifact->kind == cache::kProgram;
    });
    services_.log(WF_LOG_INFO, "{} serves {} on {}, with {}{} and {}", request_.bundle.string(),
                  counted(std::ssize(items_), "variant"), fmt::join(devices, ", "),
                  programs == 0 ? "" : counted(programs, "program") + ", ",
                  counted(count(cache::Kind::kKernel), "kernel"),
                  counted(count(cache::Kind::kWinner), "winner"));
  }

  Variant variant_of(const Item& item) { return {runtime_, item.blueprint, item.stand_in->call()}; }

  Image image_of(const Item& item, const Configuration& configuration) {
    return obtain_image(services_, item.blueprint, configuration, *item.destination.compiler,
                        item.destination.target);
  }

  Runtime& runtime_;
  Services& services_;
  const PrewarmRequest& request_;
  const bool tunes_;
  std::vector<Entry> entries_;
  std::vector<Destination> destinations_;
  std::map<std::string, Blueprint> opened_;
  std::vector<const Entry*> lacking_;
  std::vector<const Entry*> foreign_;  ///< Whose templates are for none of the destinations.
  std::vector<Item> items_;
  std::set<std::tuple<const Blueprint*, const Destination*, std::string>> seen_;
  /// Held here, because the cache may evict them before the last is made.
  std::map<cache::RecordId, cache::Record> records_;
};

}  // namespace

void prewarm(Runtime& runtime, const PrewarmRequest& request) {
  if (runtime.services().mode == WF_MODE_FROZEN) {
    fail(WF_ERROR_ARGUMENT,
         "prewarming compiles, so the mode cannot be frozen: unset WARPFIT_MODE");
  }
  Prewarmer(runtime, request).run();
}

}  // namespace warpfit::core
