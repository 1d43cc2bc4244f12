#include <variant>

#include "cache/maintenance.hpp"
#include "runtime/api/template.hpp"
#include "runtime/deploy/entry.hpp"
#include "runtime/deploy/prewarm.hpp"
#include "runtime/model/variants.hpp"

using namespace warpfit::core;  // NOLINT(google-build-using-namespace)
namespace cache = warpfit::cache;

namespace {

std::vector<std::string> split_archs(std::string_view list) {
  std::vector<std::string> archs(1);
  for (const char c : list) {
    if (c == ',') archs.emplace_back();
    if (c != ',' && c != ' ') archs.back() += c;
  }
  return archs;
}

PrewarmRequest request_of(const wf_prewarm_options& options) {
  PrewarmRequest request{required(options.workload, "workload"),
                         required(options.bundle, "bundle"),
                         {},
                         {},
                         options.device,
                         {}};
  for (const wf_template* given :
       array_of(options.templates, options.template_count, "templates")) {
    request.templates.push_back(&required(given, "a template")->inner.blueprint());
  }
  if (options.archs != nullptr) {
    if (options.device.type != 0) fail(WF_ERROR_ARGUMENT, "give a device or archs, but not both");
    request.archs = split_archs(options.archs);
  } else if (options.device.type == 0) {
    request.device = Runtime::default_device();
  }
  request.progress = [options](const char* stage, size_t done, size_t total) {
    if (options.progress == nullptr) return;
    const wf_status status = options.progress(options.progress_context, stage, done, total);
    if (status != WF_OK) fail(status, "the progress callback stopped the prewarming");
  };
  return request;
}

void describe(wf_cache_record& row, const cache::Kernel& kernel) {
  row.name = kernel.name.c_str();
  row.target = kernel.arch.c_str();
}

void describe(wf_cache_record& row, const cache::Winner& winner) {
  row.name = winner.name.c_str();
  row.target = winner.device.c_str();
  row.call = winner.call.c_str();
  row.configuration = winner.configuration.c_str();
  row.seconds = winner.seconds;
  row.default_seconds = winner.default_seconds;
}

void describe(wf_cache_record& row, const cache::Artifact& artifact) {
  row.kind = artifact.kind.c_str();
  row.name = artifact.name.c_str();
  row.data = artifact.data.data();
  row.data_bytes = artifact.data.size();
}

}  // namespace

wf_status wf_template_workload_line(const wf_template* kernel, const wf_arg* args, size_t count,
                                    const char** text) {
  return with_args(kernel, args, count, [&](const Template& inner, Template::Args given) {
    const Declaration& declaration = inner.blueprint().declaration;
    const Call call(declaration, given, Call::Purpose::kDescribe);
    *required(text, "text") = lend(entry_of(declaration, call).line());
  });
}

wf_status wf_prewarm(wf_runtime* runtime, const wf_prewarm_options* options) {
  return guarded([&] {
    Runtime& owner = *required(runtime, "runtime")->shared;
    const wf_prewarm_options given = read_options(required(options, "options"));
    PrewarmRequest request = request_of(given);
    std::optional<Export> exported;
    if (std::error_code error; std::filesystem::exists(request.workload / kPlanFile, error)) {
      const Export& model = exported.emplace(request.workload, owner.nvrtc().header_folders());
      for (const Blueprint& blueprint : model.blueprints) request.templates.push_back(&blueprint);
      request.lines = [&](const Target& target) {
        return variants_of(model, given.lengths != nullptr ? given.lengths : "", target);
      };
    } else if (given.lengths != nullptr) {
      fail(WF_ERROR_ARGUMENT, "lengths are for an exported model, which {} is not", given.workload);
    }
    prewarm(owner, request);
  });
}

wf_status wf_program_save(wf_runtime* runtime, const char* topic, const void* data, size_t bytes) {
  return guarded([&] {
    const std::span given = array_of(static_cast<const char*>(data), bytes, "data");
    required(runtime, "runtime")
        ->shared->artifacts()
        .add_program(required(topic, "topic"), {given.begin(), given.end()});
  });
}

wf_status wf_program_load(wf_runtime* runtime, const char* topic, wf_program_visitor visit,
                          void* context) {
  return guarded([&] {
    required(visit, "visit");
    Artifacts artifacts = required(runtime, "runtime")->shared->artifacts();
    for (const cache::Artifact& program : artifacts.programs(required(topic, "topic")))
      visit(context, program.data.data(), program.data.size());
  });
}

wf_status wf_cache_inspect(const char* path, wf_cache_visitor visit, void* context) {
  return guarded([&] {
    required(visit, "visit");
    cache::inspect(required(path, "path"), [&](const cache::Finding& finding) {
      const std::string key = finding.id.key.hex();
      wf_cache_record row{};
      row.size = sizeof(row);
      row.key = key.c_str();
      row.is_winner = finding.id.kind == cache::Kind::kWinner ? 1 : 0;
      row.kind = cache::name_of(finding.id.kind);
      row.bytes = finding.bytes;
      if (!finding.problem.empty()) row.problem = finding.problem.c_str();
      if (finding.record)
        std::visit([&](const auto& each) { describe(row, each); }, *finding.record);
      visit(context, &row);
    });
  });
}

wf_status wf_cache_merge(const char* const* sources, size_t count, const char* bundle) {
  return guarded([&] {
    std::vector<std::filesystem::path> paths;
    for (const char* source : array_of(sources, count, "sources")) {
      paths.emplace_back(required(source, "a source"));
    }
    cache::merge(paths, required(bundle, "bundle"));
  });
}

wf_status wf_cache_prune(const char* folder, uint64_t max_bytes) {
  return guarded([&] { cache::prune(required(folder, "folder"), max_bytes); });
}
