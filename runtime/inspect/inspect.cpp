#include "runtime/inspect/inspect.hpp"

#include <fmt/ranges.h>

#include <algorithm>

#include "runtime/backend/cuda/cuda.hpp"
#include "runtime/deploy/entry.hpp"
#include "runtime/dispatch/variant.hpp"
#include "runtime/spec/generate.hpp"
#include "runtime/support/error.hpp"
#include "runtime/support/threads.hpp"

namespace warpfit::core {
namespace {

class Inspector {
 public:
  Inspector(Runtime& runtime, const Blueprint& blueprint, const StandIn& stand_in, Target target)
      : runtime_(runtime),
        blueprint_(blueprint),
        declaration_(blueprint.declaration),
        stand_in_(stand_in),
        target_(std::move(target)),
        space_(search_space(declaration_, stand_in.call().scope, target_)),
        sample_(sample_of(declaration_, stand_in.call(), INT64_MAX)) {
    found_.key = describe_variant(declaration_, stand_in.call().scope);
    found_.device = target_.device;
    Scope scope = stand_in.call().scope;
    configure(declaration_, space_.front(), scope);  // Refuses sizes that no call could have.
    for (const Configuration& configuration : space_)
      found_.candidates.push_back(
          {configuration.text, source_of(configuration).main.text, {}, {}, {}});
  }

  void search_on(Device& device) {
    Services& services = runtime_.services();
    const Variant variant(runtime_, blueprint_, stand_in_.call());
    if (const auto stored = services.store.find_winner(variant.winner_key()))
      found_.stored_winner = stored->configuration;
    const auto turn = runtime_.budget().take_turn();
    SearchResult result = search(
        {blueprint_, space_, stand_in_.args(), stand_in_.call(), nullptr, variant.subject(), true},
        device, services);
    found_.winner = result.plan.text();
    sample_ = std::move(result.sample);
    for (InspectedCandidate& each : found_.candidates)
      each.outcome = result.outcomes[each.configuration];
  }

  void list(int driver_major) {
    const cuda::NvrtcCompiler compiler(runtime_.nvrtc(), target_, driver_major);
    const auto work = [&](size_t i) {
      InspectedCandidate& candidate = found_.candidates[i];
      const Source source = source_of(space_[i]);
      try {
        run_on_stack(stack_bytes_for(source), [&] { candidate.listing = compiler.list(source); });
      } catch (const Error& error) {
        if (error.status() != WF_ERROR_TEMPLATE || i == 0) throw;
        candidate.outcome.loss = error.what();
        return;
      }
      measure(candidate, space_[i].scope);
    };
    for_each_in_parallel(space_.size(), work, [&] {
      if (runtime_.services().is_interrupted()) throw Interrupted();
    });
  }

  void rate_against(const cuda::Peaks& peaks) {
    const auto is_narrow = [](const SampleTensor& tensor) {
      return is_floating(tensor.dtype) && info(tensor.dtype).bytes <= 2;
    };
    found_.peak_bytes = peaks.bytes_per_second;
    found_.peak_flops =
        std::ranges::any_of(sample_.tensors, is_narrow) ? peaks.tensor_flops : peaks.f32_flops;
  }

  Inspection finish() && {
    Scope scope = sample_.scope;
    std::vector<std::string> sizes;
    for (const SymbolId id : declaration_.key) {
      const Symbol& symbol = declaration_.symbols[id];
      if (symbol.kind == Symbol::Kind::kDimension && scope[id] != 0)
        sizes.push_back(fmt::format("{}={}", symbol.name, scope[id]));
    }
    found_.sizes = fmt::format("{}", fmt::join(sizes, " "));
    configure(declaration_, space_.front(), scope);
    const Work& work = declaration_.work;
    found_.flops = work.flops ? static_cast<double>((*work.flops)(scope)) : 0;
    found_.bytes = static_cast<double>(work.bytes ? (*work.bytes)(scope) : bytes_of_tensors());
    return std::move(found_);
  }

 private:
  [[nodiscard]] Source source_of(const Configuration& configuration) const {
    return generate_source(declaration_, blueprint_.text, configuration);
  }

  void measure(InspectedCandidate& candidate, const Scope& scope) const {
    cuda::Usage& most = candidate.usage;
    candidate.occupancy = 1;
    for (size_t index = 0; index < declaration_.stages.size(); ++index) {
      const Stage& stage = declaration_.stages[index];
      cuda::Usage usage =
          cuda::usage_in(candidate.listing.report, entry_symbol(declaration_, index));
      usage.shared_bytes += stage.shared(scope);
      most = {std::max(most.registers, usage.registers),
              std::max(most.spilled_bytes, usage.spilled_bytes),
              std::max(most.shared_bytes, usage.shared_bytes)};
      const auto threads = static_cast<int>(stage.threads(scope));
      candidate.occupancy = std::min(candidate.occupancy, cuda::occupancy(target_, usage, threads));
    }
  }

  [[nodiscard]] int64_t bytes_of_tensors() const {
    int64_t bytes = 0;
    for (const SampleTensor& tensor : sample_.tensors)
      bytes +=
          tensor.bytes * (declaration_.parameters[tensor.parameter].role == WF_ROLE_INOUT ? 2 : 1);
    return bytes;
  }

  Runtime& runtime_;
  const Blueprint& blueprint_;
  const Declaration& declaration_;
  const StandIn& stand_in_;
  const Target target_;
  const std::vector<Configuration> space_;
  Sample sample_;
  Inspection found_;
};

}  // namespace

Inspection inspect(Runtime& runtime, const Blueprint& blueprint, std::string_view key,
                   wf_device device, const std::optional<std::string>& arch) {
  if (runtime.services().mode == WF_MODE_FROZEN)
    fail(WF_ERROR_ARGUMENT,
         "inspecting compiles, so the mode cannot be frozen: unset WARPFIT_MODE");
  const auto calls = calls_of(blueprint.declaration, entry_of(blueprint.declaration, key), device);
  const Target target =
      arch ? cuda::offline_target(*arch) : runtime.device(device).backend().target();
  Inspector inspector(runtime, blueprint, *calls.front(), target);
  if (arch) {
    inspector.list(cuda::Nvrtc::kNewestMajor);
    return std::move(inspector).finish();
  }
  inspector.search_on(runtime.device(device));
  if (device.type == WF_CUDA) {
    inspector.list(cuda::driver_version() / 1000);
    inspector.rate_against(cuda::peaks_of(device.index, target));
  }
  return std::move(inspector).finish();
}

}  // namespace warpfit::core
