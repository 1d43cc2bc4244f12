#include "runtime/api/template.hpp"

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

void wf_template_destroy(wf_template* kernel) { delete kernel; }

const wf_parameter* wf_template_parameter(const wf_template* kernel, size_t index) {
  const bool exists = kernel != nullptr && index < kernel->parameters.size();
  return exists ? &kernel->parameters[index] : nullptr;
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
