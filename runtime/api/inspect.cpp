#include "runtime/inspect/inspect.hpp"

#include "runtime/api/template.hpp"

using namespace warpfit::core;  // NOLINT(google-build-using-namespace)

namespace {

const char* unless_empty(const std::string& text) { return text.empty() ? nullptr : text.c_str(); }
const char* if_any(const std::optional<std::string>& text) {
  return text ? text->c_str() : nullptr;
}

wf_candidate describe(const InspectedCandidate& candidate) {
  return {.size = sizeof(wf_candidate),
          .configuration = candidate.configuration.c_str(),
          .loss = unless_empty(candidate.outcome.loss),
          .seconds = candidate.outcome.seconds,
          .registers = candidate.usage.registers,
          .spilled_bytes = candidate.usage.spilled_bytes,
          .shared_bytes = candidate.usage.shared_bytes,
          .occupancy = candidate.occupancy,
          .source = candidate.source.c_str(),
          .ptx = unless_empty(candidate.listing.ptx),
          .cubin = unless_empty(candidate.listing.cubin),
          .cubin_bytes = candidate.listing.cubin.size()};
}

Inspection inspect_as_asked(Template& inner, const wf_inspect_options& options) {
  std::optional<std::string> arch;
  wf_device device = options.device;
  if (options.arch != nullptr) {
    if (device.type != 0) fail(WF_ERROR_ARGUMENT, "give a device or an arch, but not both");
    arch = options.arch;
  } else if (device.type == 0) {
    device = Runtime::default_device();
  }
  try {
    return inspect(inner.runtime(), inner.blueprint(), required(options.key, "key"), device, arch);
  } catch (const Interrupted&) {
    fail(WF_ERROR_INTERNAL, "the search was interrupted");
  }
}

}  // namespace

wf_status wf_template_inspect(wf_template* kernel, const wf_inspect_options* options,
                              wf_inspection_visitor visit, void* context) {
  return with_args(kernel, nullptr, 0, [&](Template& inner, Template::Args /*none*/) {
    required(visit, "visit");
    const Inspection found = inspect_as_asked(inner, read_options(required(options, "options")));
    std::vector<wf_candidate> candidates(found.candidates.size());
    std::ranges::transform(found.candidates, candidates.begin(), describe);
    std::vector<const wf_candidate*> pointers(candidates.size());
    std::ranges::transform(candidates, pointers.begin(), [](const auto& each) { return &each; });
    const wf_inspection inspection{.size = sizeof(wf_inspection),
                                   .key = found.key.c_str(),
                                   .device = found.device.c_str(),
                                   .sizes = found.sizes.c_str(),
                                   .bytes = found.bytes,
                                   .flops = found.flops,
                                   .peak_bytes = found.peak_bytes,
                                   .peak_flops = found.peak_flops,
                                   .winner = if_any(found.winner),
                                   .stored_winner = if_any(found.stored_winner),
                                   .candidates = pointers.data(),
                                   .count = pointers.size()};
    visit(context, &inspection);
  });
}
