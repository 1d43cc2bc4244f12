// warpfit._native: the C ABI as Python objects. _native.pyi gives their signatures.

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <chrono>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "python/binding/arguments.hpp"
#include "python/binding/boundary.hpp"
#include "python/binding/deploy.hpp"
#include "python/binding/inspect.hpp"
#include "python/binding/model.hpp"

namespace warpfit::python {
namespace {

using namespace py::literals;

using Clock = std::chrono::steady_clock;

/// How many `untuned()` contexts this thread has open.
thread_local int untuned_depth = 0;
/// When `tuned_at_once()` runs out, or the epoch outside it.
std::atomic<Clock::time_point> urgency_end;

void hasten_tuning(double seconds) {
  const std::chrono::duration<double> span(seconds);
  const auto end = Clock::now() + std::chrono::duration_cast<Clock::duration>(span);
  urgency_end = seconds > 0 ? end : Clock::time_point();
}

wf_tuning current_tuning() {
  if (untuned_depth > 0) return WF_TUNING_NEVER;
  const Clock::time_point end = urgency_end;
  return end != Clock::time_point() && Clock::now() < end ? WF_TUNING_NOW : WF_TUNING_WITHIN_BUDGET;
}

/// Whether Ctrl-C is waiting for the interpreter. Its handler runs only once the call has returned,
/// since it could call warpfit while the search holds its locks.
int is_interrupted(void* /*context*/) {
  if (gettid() != getpid()) return 0;  // Only the main thread handles signals.
  const py::gil_scoped_acquire gil;
  if (PyOS_InterruptOccurred() == 0) return 0;
  PyErr_SetInterrupt();  // Asking has cleared it.
  return 1;
}

std::optional<std::string> name_of(wf_verdict verdict) {
  if (verdict == WF_VERDICT_NONE) return std::nullopt;
  return std::array{"template", "library", "mismatch"}.at(verdict - WF_VERDICT_TEMPLATE);
}

/// The callbacks of a contest.
struct Sides : Callbacks {
  py::function run_template;
  py::function run_library;
  py::function check_library;

  template <py::function Sides::* kFunction>
  static wf_status call(void* context) noexcept {
    Sides& sides = *static_cast<Sides*>(context);
    return sides.run([&] { (sides.*kFunction)(); });
  }
};

class Kernel {
 public:
  explicit Kernel(auto create) {
    wf_template* created = nullptr;
    check(create(&created));
    handle_.reset(created);
    while (const wf_parameter* next = wf_template_parameter(created, parameters_.size()))
      parameters_.push_back(*next);
  }

  [[nodiscard]] wf_template* get() const { return handle_.get(); }

  void run(const py::tuple& values, const char* configuration) const {
    const wf_status status = try_call(values, configuration);
    check(status == WF_ERROR_LAYOUT ? try_call(with_dense_inputs(values), configuration) : status);
  }

  [[nodiscard]] py::list parameters() const {
    py::list rows;
    for (const wf_parameter& parameter : parameters_) {
      rows.append(py::make_tuple(parameter.name, static_cast<int>(parameter.role),
                                 parameter.optional != 0, parameter.list != 0));
    }
    return rows;
  }

  [[nodiscard]] py::list declaration() const {
    py::list rows;
    for (const wf_parameter& each : parameters_) {
      const bool has_default = each.optional != 0 && each.role >= WF_ROLE_SCALAR;
      rows.append(py::dict(
          "name"_a = each.name, "role"_a = static_cast<int>(each.role),
          "optional"_a = each.optional != 0, "is_list"_a = each.list != 0, "dtypes"_a = each.dtypes,
          "default"_a = has_default ? std::optional(each.default_value) : std::nullopt,
          "axes"_a = std::vector<std::string>(each.axes, each.axes + each.ndim),
          "values"_a =
              each.low != nullptr ? std::vector{each.low, each.high} : std::vector<const char*>(),
          "folds"_a = each.folds != 0, "strided"_a = each.strided != 0,
          "sorted"_a = each.sorted != 0));
    }
    return rows;
  }

  [[nodiscard]] py::list headers() const {
    py::list paths;
    while (const char* path = wf_template_header(get(), paths.size()))
      paths.append(py::bytes(path));
    return paths;
  }

  [[nodiscard]] int64_t evaluate(const std::string& expression,
                                 const std::map<std::string, int64_t>& known) const {
    std::vector<const char*> names;
    std::vector<int64_t> values;
    for (const auto& [name, value] : known) {
      names.push_back(name.c_str());
      values.push_back(value);
    }
    int64_t result = 0;
    check(wf_template_evaluate(get(), expression.c_str(), names.data(), values.data(), names.size(),
                               &result));
    return result;
  }

  [[nodiscard]] std::optional<std::string> contest(const py::tuple& values, const std::string& name,
                                                   const py::function& run_template,
                                                   const py::function& run_library,
                                                   const py::function& check_library,
                                                   bool counts_host_time, int sustained_ms) const {
    Sides sides{{}, run_template, run_library, check_library};
    Arguments args(parameters_, values);
    const wf_contest contest{.size = sizeof(contest),
                             .name = name.c_str(),
                             .stream = args.options().stream,
                             .run_library = Sides::call<&Sides::run_library>,
                             .check_library = Sides::call<&Sides::check_library>,
                             .run_template = Sides::call<&Sides::run_template>,
                             .context = &sides,
                             .counts_host_time = counts_host_time ? 1 : 0,
                             .sustained_ms = sustained_ms};
    wf_verdict verdict = WF_VERDICT_NONE;
    sides.check(without_gil(
        [&] { return wf_template_contest(get(), args.data(), args.size(), &contest, &verdict); }));
    return name_of(verdict);
  }

  [[nodiscard]] py::tuple output(const py::tuple& values, size_t index) const {
    wf_output output{};
    describe(values, wf_template_output, index, &output);
    return py::make_tuple(output.dtype.code, output.dtype.bits,
                          std::vector(output.shape, output.shape + output.ndim));
  }

  [[nodiscard]] std::string text_from(const py::tuple& values, auto function) const {
    const char* text = nullptr;
    describe(values, function, &text);
    return text;
  }

  /// Calls one of the functions that read only the arguments' layouts.
  void describe(const py::tuple& values, auto function, auto... rest) const {
    const auto attempt = [&](const py::tuple& given) {
      const Arguments args(parameters_, given);
      return without_gil(
          [&] { return function(handle_.get(), args.data(), args.size(), rest...); });
    };
    const wf_status status = attempt(values);
    check(status == WF_ERROR_LAYOUT ? attempt(with_dense_inputs(values)) : status);
  }

 private:
  [[nodiscard]] wf_status try_call(const py::tuple& values, const char* configuration) const {
    Arguments args(parameters_, values);
    wf_call_options options = args.options();
    options.configuration = configuration;
    options.tuning = current_tuning();
    return without_gil([&] { return wf_call(handle_.get(), args.data(), args.size(), &options); });
  }

  [[nodiscard]] py::tuple with_dense_inputs(const py::tuple& values) const {
    const py::object dense = py::module_::import("warpfit._core.arrays").attr("dense");
    py::tuple result(values.size());
    for (size_t i = 0; i < values.size(); ++i) {
      result[i] = parameters_[i].role == WF_ROLE_IN ? dense(values[i]) : py::object(values[i]);
    }
    return result;
  }

  std::unique_ptr<wf_template, decltype(&wf_template_destroy)> handle_{nullptr,
                                                                       wf_template_destroy};
  std::vector<wf_parameter> parameters_;
};

class Runtime {
 public:
  Runtime(const std::optional<std::string>& cache_dir, const std::optional<std::string>& bundles,
          const std::optional<std::string>& nvrtc_dirs, int mode, bool emulate,
          double tune_seconds) {
    wf_runtime_options options{};
    options.size = sizeof(options);
    options.cache_dir = or_null(cache_dir);
    options.bundles = or_null(bundles);
    options.nvrtc_dirs = or_null(nvrtc_dirs);
    options.mode = static_cast<wf_mode>(mode);
    options.emulate = emulate ? 1 : 0;
    options.tune_seconds = tune_seconds;
    options.is_interrupted = is_interrupted;
    wf_runtime* created = nullptr;
    check(wf_runtime_create(&options, &created));
    handle_.reset(created);
  }

  [[nodiscard]] wf_runtime* get() const { return handle_.get(); }

  [[nodiscard]] py::dict stats() const {
    wf_stats stats{};
    stats.size = sizeof(stats);
    check(wf_runtime_stats(get(), &stats));
    return py::dict(
        "launches"_a = stats.launches, "compiles"_a = stats.compiles, "tunes"_a = stats.tunes,
        "disk_hits"_a = stats.disk_hits, "graph_replays"_a = stats.graph_replays,
        "compile_seconds"_a = stats.compile_seconds, "tune_seconds"_a = stats.tune_seconds);
  }

  [[nodiscard]] std::optional<std::string> obstacle(bool on_gpu, int index) const {
    const wf_device device{on_gpu ? WF_CUDA : WF_CPU, index};
    if (without_gil([&] { return wf_runtime_open_device(get(), device); }) == WF_OK) return {};
    return wf_last_error();
  }

  [[nodiscard]] py::bytes diagnose() const {
    const char* text = nullptr;
    check(without_gil([&] { return wf_runtime_diagnose(get(), &text); }));
    return text;
  }

  [[nodiscard]] std::optional<std::string> verdict(const std::string& name) const {
    wf_verdict found = WF_VERDICT_NONE;
    check(without_gil([&] { return wf_verdict_find(get(), name.c_str(), &found); }));
    return name_of(found);
  }

  [[nodiscard]] Kernel generated(
      const std::vector<std::pair<std::string, std::string>>& texts) const {
    std::vector<wf_file> files;
    files.reserve(texts.size());
    for (const auto& [name, text] : texts) files.push_back({name.c_str(), text.c_str()});
    return Kernel([&](wf_template** result) {
      return without_gil(
          [&] { return wf_template_generated(get(), files.data(), files.size(), result); });
    });
  }

 private:
  std::unique_ptr<wf_runtime, decltype(&wf_runtime_destroy)> handle_{nullptr, wf_runtime_destroy};
};

/// Fills the type's call slot directly: pybind11's own dispatch would add a tenth to a launch.
PyObject* call_kernel(PyObject* self, PyObject* values, PyObject* keywords) noexcept {
  try {
    if (keywords != nullptr && PyDict_Size(keywords) != 0)
      throw py::type_error("a kernel takes its arguments by position");
    py::cast<const Kernel&>(self).run(py::reinterpret_borrow<py::tuple>(values), nullptr);
    Py_RETURN_NONE;
  } catch (py::error_already_set& error) {
    error.restore();
  } catch (const py::builtin_exception& error) {
    error.set_error();
  } catch (const std::exception& error) {
    PyErr_SetString(PyExc_RuntimeError, error.what());
  }
  return nullptr;
}

void define_kernel(py::module_& module) {
  const py::custom_type_setup callable(
      [](PyHeapTypeObject* type) { type->ht_type.tp_call = call_kernel; });
  py::class_<Kernel>(module, "Kernel", callable)
      .def("run", &Kernel::run, "values"_a, "configuration"_a)
      .def("parameters", &Kernel::parameters)
      .def("declaration", &Kernel::declaration)
      .def("headers", &Kernel::headers)
      .def("evaluate", &Kernel::evaluate)
      .def("contest", &Kernel::contest, "values"_a, "name"_a, py::kw_only(), "run_template"_a,
           "run_library"_a, "check_library"_a, "counts_host_time"_a, "sustained_ms"_a = 0)
      .def("output", &Kernel::output)
      .def("configurations",
           [](const Kernel& kernel, const py::tuple& values) {
             return kernel.text_from(values, wf_template_configurations);
           })
      .def("selected",
           [](const Kernel& kernel, const py::tuple& values) {
             return kernel.text_from(values, wf_template_selected);
           })
      .def("workload_line",
           [](const Kernel& kernel, const py::tuple& values) {
             return kernel.text_from(values, wf_template_workload_line);
           })
      .def("inspect",
           [](const Kernel& kernel, const std::string& key, std::pair<int, int> device,
              const std::optional<std::string>& arch) {
             return inspect(kernel.get(), key, {device.first, device.second}, or_null(arch));
           })
      .def("compile", [](const Kernel& kernel, const py::tuple& values, const std::string& arch) {
        kernel.describe(values, wf_template_compile, arch.c_str());
      });
}

void define_runtime(py::module_& module) {
  using Text = std::optional<std::string>;
  py::class_<Runtime>(module, "Runtime")
      .def(py::init<Text, Text, Text, int, bool, double>(), py::kw_only(),
           "cache_dir"_a = py::none(), "bundles"_a = py::none(), "nvrtc_dirs"_a = py::none(),
           "mode"_a = 0, "emulate"_a = false, "tune_seconds"_a = 0)
      .def("stats", &Runtime::stats)
      .def("obstacle", &Runtime::obstacle)
      .def("diagnose", &Runtime::diagnose)
      .def("verdict", &Runtime::verdict)
      .def("generated", &Runtime::generated)
      .def("save_program",
           [](const Runtime& runtime, const std::string& topic, const std::string& data) {
             save_program(runtime.get(), topic, data);
           })
      .def("load_programs",
           [](const Runtime& runtime, const std::string& topic) {
             return load_programs(runtime.get(), topic);
           })
      .def("prewarm",
           [](const Runtime& runtime, const std::string& workload, const std::string& bundle,
              const std::vector<const Kernel*>& kernels, std::pair<int, int> device,
              const std::optional<std::string>& archs, const std::optional<std::string>& lengths,
              const py::function& progress) {
             std::vector<wf_template*> templates;
             templates.reserve(kernels.size());
             for (const Kernel* kernel : kernels) templates.push_back(kernel->get());
             prewarm(runtime.get(), workload, bundle, templates, {device.first, device.second},
                     or_null(archs), or_null(lengths), progress);
           })
      .def("builtin",
           [](const Runtime& runtime, const std::string& name) {
             return Kernel([&](wf_template** result) {
               return wf_template_builtin(runtime.get(), name.c_str(), result);
             });
           })
      .def("model",
           [](const Runtime& runtime, const std::string& folder, std::pair<int, int> device) {
             return Model(runtime.get(), folder, {device.first, device.second});
           })
      .def("cached",
           [](const Runtime& runtime, const std::string& name) {
             return Kernel([&](wf_template** result) {
               return wf_template_cached(runtime.get(), name.c_str(), result);
             });
           })
      .def("open", [](const Runtime& runtime, const std::string& path) {
        return Kernel([&](wf_template** result) {
          return wf_template_open(runtime.get(), path.c_str(), result);
        });
      });
}

void check_nvrtc(const std::string& folders) {
  check(without_gil([&] { return wf_nvrtc_check(folders.c_str()); }));
}

std::vector<std::string> builtin_names() {
  std::vector<std::string> names;
  while (const char* name = wf_builtin_name(names.size())) names.emplace_back(name);
  return names;
}

}  // namespace
}  // namespace warpfit::python

PYBIND11_MODULE(_native, module) {
  namespace python = warpfit::python;
  python::define_kernel(module);
  python::Model::define(module);
  python::define_runtime(module);
  python::define_cache(module);
  module.def("version", &wf_version);
  module.def("check_nvrtc", &python::check_nvrtc);
  module.def("builtin_names", &python::builtin_names);
  module.def("suspend_tuning", [](int change) { python::untuned_depth += change; });
  module.def("hasten_tuning", &python::hasten_tuning);
}
