#include "python/binding/deploy.hpp"

#include <pybind11/stl.h>

#include <vector>

namespace warpfit::python {
namespace {

using namespace py::literals;

py::dict as_dict(const wf_cache_record& record) {
  py::dict row("kind"_a = text_or_none(record.kind), "key"_a = record.key, "bytes"_a = record.bytes,
               "problem"_a = text_or_none(record.problem), "template"_a = text_or_none(record.name),
               "target"_a = text_or_none(record.target));
  if (record.configuration != nullptr) {
    row["call"] = text_or_none(record.call);
    row["configuration"] = text_or_none(record.configuration);
    row["seconds"] = record.seconds;
    row["default_seconds"] = record.default_seconds;
  }
  if (record.data != nullptr)
    row["data"] = py::bytes(static_cast<const char*>(record.data), record.data_bytes);
  return row;
}

py::list inspect(const std::string& path) {
  py::list rows;
  const auto visit = [](void* list, const wf_cache_record* record) {
    static_cast<py::list*>(list)->append(as_dict(*record));
  };
  check(wf_cache_inspect(path.c_str(), visit, &rows));
  return rows;
}

void merge(const std::vector<std::string>& sources, const std::string& bundle) {
  std::vector<const char*> paths;
  paths.reserve(sources.size());
  for (const std::string& source : sources) paths.push_back(source.c_str());
  check(without_gil([&] { return wf_cache_merge(paths.data(), paths.size(), bundle.c_str()); }));
}

void prune(const std::string& folder, uint64_t max_bytes) {
  check(without_gil([&] { return wf_cache_prune(folder.c_str(), max_bytes); }));
}

}  // namespace

void prewarm(wf_runtime* runtime, const std::string& workload, const std::string& bundle,
             std::span<wf_template* const> templates, wf_device device, const char* archs,
             const char* lengths, const py::function& progress) {
  struct Context : Callbacks {
    py::function progress;
  } context{{}, progress};
  const auto report = [](void* pointer, const char* stage, size_t done, size_t total) noexcept {
    Context& called = *static_cast<Context*>(pointer);
    return called.run([&] { called.progress(stage, done, total); });
  };
  const wf_prewarm_options options{.size = sizeof(options),
                                   .workload = workload.c_str(),
                                   .bundle = bundle.c_str(),
                                   .device = device,
                                   .archs = archs,
                                   .templates = templates.data(),
                                   .template_count = templates.size(),
                                   .progress = report,
                                   .progress_context = &context,
                                   .lengths = lengths};
  context.check(without_gil([&] { return wf_prewarm(runtime, &options); }));
}

void save_program(wf_runtime* runtime, const std::string& topic, const std::string& data) {
  check(without_gil(
      [&] { return wf_program_save(runtime, topic.c_str(), data.data(), data.size()); }));
}

py::list load_programs(wf_runtime* runtime, const std::string& topic) {
  std::vector<std::string> found;
  const auto visit = [](void* list, const void* data, size_t bytes) {
    static_cast<std::vector<std::string>*>(list)->emplace_back(static_cast<const char*>(data),
                                                               bytes);
  };
  check(without_gil([&] { return wf_program_load(runtime, topic.c_str(), visit, &found); }));
  py::list programs;
  for (const std::string& data : found) programs.append(py::bytes(data));
  return programs;
}

void define_cache(py::module_& module) {
  module.def("inspect_cache", &inspect);
  module.def("merge_caches", &merge);
  module.def("prune_cache", &prune);
}

}  // namespace warpfit::python
