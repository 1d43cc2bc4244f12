#include "runtime/api/template.hpp"

#include "runtime/spec/describe.hpp"

using namespace warpfit::core;  // NOLINT(google-build-using-namespace)

namespace {

wf_status create(wf_runtime* runtime, wf_template** result, auto read) {
  return guarded([&] {
    *required(result, "result") = nullptr;
    const std::shared_ptr<Runtime>& owner = required(runtime, "runtime")->shared;
    *result = new wf_template(owner, read());
  });
}

wf_call_options checked(const wf_call_options& options) {
  if (options.tuning < 0 || options.tuning > WF_TUNING_NOW)
    fail(WF_ERROR_ARGUMENT, "{} is not a wf_tuning", options.tuning);
  if (options.reserved != 0) refuse_unknown_option();
  return options;
}

}  // namespace

wf_template::wf_template(std::shared_ptr<Runtime> runtime, Blueprint blueprint)
    : inner(std::move(runtime), std::move(blueprint)) {
  const Declaration& declaration = inner.blueprint().declaration;
  descriptions_.reserve(declaration.parameters.size());  // They must not move.
  for (const Parameter& parameter : declaration.parameters) {
    Description& held = descriptions_.emplace_back();
    held.dtypes = allowed_dtypes(declaration, parameter.type);
    for (const Axis& axis : parameter.axes) held.axes.push_back(axis.size.text().c_str());
    const std::optional<ValueRange>& values = parameter.values;
    parameters.push_back({.size = sizeof(wf_parameter),
                          .name = parameter.name.c_str(),
                          .role = parameter.role,
                          .optional = parameter.is_optional(),
                          .list = parameter.list,
                          .reserved = 0,
                          .dtypes = held.dtypes.c_str(),
                          .default_value = parameter.fallback.value_or(0),
                          .axes = held.axes.data(),
                          .low = values ? values->low.text().c_str() : nullptr,
                          .high = values ? values->high.text().c_str() : nullptr,
                          .ndim = static_cast<int32_t>(held.axes.size()),
                          .folds = parameter.folds,
                          .strided = parameter.strided,
                          .sorted = values && values->sorted});
  }
}

const char* wf_builtin_name(size_t index) {
  const char* name = nullptr;
  guarded([&] {
    if (index < Blueprint::builtin_names().size()) name = Blueprint::builtin_names()[index].c_str();
  });
  return name;
}

wf_status wf_template_builtin(wf_runtime* runtime, const char* name, wf_template** result) {
  return create(runtime, result, [&] { return Blueprint::builtin(required(name, "name")); });
}

wf_status wf_template_open(wf_runtime* runtime, const char* path, wf_template** result) {
  return create(runtime, result, [&] {
    return Blueprint::open(required(path, "path"), runtime->shared->nvrtc().header_folders());
  });
}

wf_status wf_template_parse(wf_runtime* runtime, const char* name, const char* source,
                            wf_template** result) {
  return create(runtime, result, [&] {
    return Blueprint::parse(required(name, "name"), required(source, "source"),
                            runtime->shared->nvrtc().header_folders());
  });
}

wf_status wf_template_generated(wf_runtime* runtime, const wf_file* files, size_t count,
                                wf_template** result) {
  return create(runtime, result, [&] {
    std::vector<SourceFile> sources;
    for (const wf_file& file : array_of(files, count, "files"))
      sources.push_back({required(file.name, "a name"), required(file.text, "a text")});
    Runtime& owner = *runtime->shared;
    return owner.artifacts().add_template(sources, owner.nvrtc().header_folders());
  });
}

wf_status wf_template_cached(wf_runtime* runtime, const char* name, wf_template** result) {
  return create(runtime, result, [&] {
    Runtime& owner = *runtime->shared;
    std::vector<warpfit::cache::Artifact> sources;
    auto found = owner.artifacts().find_template(required(name, "name"),
                                                 owner.nvrtc().header_folders(), sources);
    if (!found) fail(WF_ERROR_TEMPLATE, "the cache has no generated template '{}'", name);
    return std::move(*found);
  });
}

void wf_template_destroy(wf_template* kernel) { delete kernel; }

const char* wf_template_header(const wf_template* kernel, size_t index) {
  if (kernel == nullptr) return nullptr;
  const std::vector<std::string>& paths = kernel->inner.blueprint().text.paths;
  return index < paths.size() ? paths[index].c_str() : nullptr;
}

const wf_parameter* wf_template_parameter(const wf_template* kernel, size_t index) {
  const bool exists = kernel != nullptr && index < kernel->parameters.size();
  return exists ? &kernel->parameters[index] : nullptr;
}

wf_status wf_template_evaluate(const wf_template* kernel, const char* expression,
                               const char* const* names, const int64_t* values, size_t count,
                               int64_t* result) {
  return with_args(kernel, nullptr, 0, [&](const Template& inner, Template::Args /*none*/) {
    std::map<std::string, int64_t> given;
    for (size_t i = 0; i < count; ++i)
      given[required(required(names, "names")[i], "a name")] = required(values, "values")[i];
    *required(result, "result") =
        evaluate(inner.blueprint().declaration, required(expression, "expression"), given);
  });
}

wf_status wf_call(wf_template* kernel, const wf_arg* args, size_t count,
                  const wf_call_options* options) {
  return with_args(kernel, args, count, [&](Template& inner, Template::Args given) {
    inner.call(given, checked(read_options(options)));
  });
}

wf_status wf_template_output(const wf_template* kernel, const wf_arg* args, size_t count,
                             size_t index, wf_output* output) {
  return with_args(kernel, args, count, [&](const Template& inner, Template::Args given) {
    *required(output, "output") = inner.output(given, index);
  });
}

wf_status wf_template_configurations(wf_template* kernel, const wf_arg* args, size_t count,
                                     const char** text) {
  return with_args(kernel, args, count, [&](Template& inner, Template::Args given) {
    *required(text, "text") = lend(inner.configurations(given));
  });
}

wf_status wf_template_selected(wf_template* kernel, const wf_arg* args, size_t count,
                               const char** text) {
  return with_args(kernel, args, count, [&](Template& inner, Template::Args given) {
    *required(text, "text") = lend(inner.selected(given));
  });
}

wf_status wf_template_compile(wf_template* kernel, const wf_arg* args, size_t count,
                              const char* arch) {
  return with_args(kernel, args, count, [&](Template& inner, Template::Args given) {
    inner.compile(given, required(arch, "arch"));
  });
}

wf_status wf_verdict_find(wf_runtime* runtime, const char* name, wf_verdict* verdict) {
  return guarded([&] {
    *required(verdict, "verdict") =
        required(runtime, "runtime")->shared->artifacts().verdict(required(name, "name"));
  });
}

wf_status wf_template_contest(wf_template* kernel, const wf_arg* args, size_t count,
                              const wf_contest* contest, wf_verdict* verdict) {
  return with_args(kernel, args, count, [&](Template& inner, Template::Args given) {
    *required(verdict, "verdict") = WF_VERDICT_NONE;
    const wf_contest options = read_options(required(contest, "contest"));
    required(options.name, "name");
    required(options.run_library, "run_library");
    if (options.sustained_ms < 0) refuse_unknown_option();
    *verdict = inner.contest(given, options);
  });
}
