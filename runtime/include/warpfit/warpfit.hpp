// warpfit for C++17 and later: ownership and exceptions over warpfit.h, which documents each call.
#ifndef WARPFIT_WARPFIT_HPP_
#define WARPFIT_WARPFIT_HPP_

#include <array>
#include <exception>
#include <functional>
#include <initializer_list>
#include <memory>
#include <optional>
#include <stdexcept>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

#include "warpfit/warpfit.h"

namespace warpfit {

inline constexpr wf_dtype kF64{WF_FLOAT, 64, 1};
inline constexpr wf_dtype kF32{WF_FLOAT, 32, 1};
inline constexpr wf_dtype kF16{WF_FLOAT, 16, 1};
inline constexpr wf_dtype kBf16{WF_BFLOAT, 16, 1};
inline constexpr wf_dtype kF8E4M3{WF_FLOAT8_E4M3, 8, 1};
inline constexpr wf_dtype kF8E5M2{WF_FLOAT8_E5M2, 8, 1};
inline constexpr wf_dtype kI64{WF_INT, 64, 1};
inline constexpr wf_dtype kI32{WF_INT, 32, 1};
inline constexpr wf_dtype kI16{WF_INT, 16, 1};
inline constexpr wf_dtype kI8{WF_INT, 8, 1};
inline constexpr wf_dtype kU8{WF_UINT, 8, 1};
inline constexpr wf_dtype kBool{WF_BOOL, 8, 1};

/// What every failure throws.
class Error : public std::runtime_error {
 public:
  Error(wf_status status, const char* message) : std::runtime_error(message), status_(status) {}

  [[nodiscard]] wf_status status() const { return status_; }

 private:
  wf_status status_;
};

/// For the calls that have no wrapper, which take the `get()` of these classes.
inline void check(wf_status status) {
  if (status != WF_OK) throw Error(status, wf_last_error());
}

/// A view of memory. It keeps its own shape and strides, which a wf_tensor only points to.
class Tensor {
 public:
  /// Strides count elements. With none, the tensor is dense.
  Tensor(void* data, wf_device device, wf_dtype dtype, std::vector<int64_t> shape,
         std::vector<int64_t> strides = {})
      : axes_(std::make_shared<Axes>(Axes{std::move(shape), std::move(strides)})),
        view_{data,
              device,
              static_cast<int32_t>(axes_->shape.size()),
              dtype,
              axes_->shape.data(),
              axes_->strides.empty() ? nullptr : axes_->strides.data(),
              0} {
    if (view_.strides != nullptr && axes_->strides.size() != axes_->shape.size()) {
      throw Error(WF_ERROR_ARGUMENT, "a tensor needs a stride for each axis, or none");
    }
  }

  operator const wf_tensor&() const { return view_; }

 private:
  struct Axes {
    std::vector<int64_t> shape;
    std::vector<int64_t> strides;
  };

  std::shared_ptr<const Axes> axes_;
  wf_tensor view_;
};

namespace detail {

template <auto Destroy>
struct Deleter {
  template <typename Handle>
  void operator()(Handle* handle) const {
    Destroy(handle);
  }
};

template <typename T>
wf_arg to_arg(const T& value) {
  wf_arg arg{};
  if constexpr (std::is_integral_v<T>) {
    arg.kind = WF_ARG_INT;
    arg.value.integer = static_cast<int64_t>(value);
  } else if constexpr (std::is_floating_point_v<T>) {
    arg.kind = WF_ARG_FLOAT;
    arg.value.real = value;
  } else if constexpr (std::is_same_v<T, std::vector<wf_tensor>>) {
    arg.kind = WF_ARG_LIST;
    arg.count = static_cast<uint32_t>(value.size());
    arg.value.tensor = value.data();
  } else if constexpr (!std::is_same_v<T, std::nullopt_t>) {
    arg.kind = WF_ARG_TENSOR;
    arg.value.tensor = &static_cast<const wf_tensor&>(value);
  }
  return arg;
}

template <typename T>
wf_arg to_arg(const std::optional<T>& value) {
  return value ? to_arg(*value) : wf_arg{};
}

template <typename... Args>
std::array<wf_arg, sizeof...(Args)> to_args(const Args&... args) {
  return {to_arg(args)...};
}

}  // namespace detail

/// A kernel that tunes itself. An argument is a Tensor or wf_tensor, a std::vector<wf_tensor> for
/// a list, a number, or std::nullopt for one that is left out, or a std::optional of those.
class Template {
 public:
  /// Takes ownership.
  explicit Template(wf_template* handle) : handle_(handle) {}

  [[nodiscard]] wf_template* get() const { return handle_.get(); }

  /// Runs on the default stream.
  template <typename... Args>
  void operator()(const Args&... args) const {
    check(wf_call(get(), detail::to_args(args...).data(), sizeof...(Args), nullptr));
  }

  template <typename... Args>
  void call(void* stream, const Args&... args) const {
    wf_call_options options{};
    options.stream = stream;
    call(options, args...);
  }

  template <typename... Args>
  void call(wf_call_options options, const Args&... args) const {
    options.size = sizeof(options);
    check(wf_call(get(), detail::to_args(args...).data(), sizeof...(Args), &options));
  }

  template <typename... Args>
  [[nodiscard]] wf_output output(size_t index, const Args&... args) const {
    wf_output result{};
    check(wf_template_output(get(), detail::to_args(args...).data(), sizeof...(Args), index,
                             &result));
    return result;
  }

  template <typename... Args>
  [[nodiscard]] std::string configurations(const Args&... args) const {
    return describe(wf_template_configurations, args...);
  }

  template <typename... Args>
  [[nodiscard]] std::string selected(const Args&... args) const {
    return describe(wf_template_selected, args...);
  }

 private:
  template <typename Query, typename... Args>
  std::string describe(Query query, const Args&... args) const {
    const char* text = nullptr;
    check(query(get(), detail::to_args(args...).data(), sizeof...(Args), &text));
    return text;
  }

  std::unique_ptr<wf_template, detail::Deleter<wf_template_destroy>> handle_;
};

/// Calls that are captured as a graph once they repeat, and replayed from then on.
class Region {
 public:
  /// Takes ownership.
  explicit Region(wf_region* handle) : handle_(handle) {}

  [[nodiscard]] wf_region* get() const { return handle_.get(); }

  /// Does the work of `body(stream)` once. What it throws is thrown from here.
  template <typename Body>
  void run(std::initializer_list<wf_tensor> tensors, const Body& body, void* stream = nullptr) {
    run_on(tensors.begin(), tensors.size(), body, stream);
  }

  template <typename Body>
  void run(const std::vector<wf_tensor>& tensors, const Body& body, void* stream = nullptr) {
    run_on(tensors.data(), tensors.size(), body, stream);
  }

  void reset() { check(wf_region_reset(get())); }

 private:
  template <typename Body>
  void run_on(const wf_tensor* tensors, size_t count, const Body& body, void* stream) {
    struct Context {
      const Body& body;
      std::exception_ptr failure;
    } context{body, nullptr};
    const auto trampoline = [](void* pointer, void* body_stream) noexcept {
      Context& called = *static_cast<Context*>(pointer);
      try {
        called.body(body_stream);
        return WF_OK;
      } catch (...) {
        called.failure = std::current_exception();
        return WF_ERROR_INTERNAL;
      }
    };
    const wf_status status = wf_region_run(get(), tensors, count, trampoline, &context, stream);
    if (status != WF_OK && context.failure) std::rethrow_exception(context.failure);
    check(status);
  }

  std::unique_ptr<wf_region, detail::Deleter<wf_region_destroy>> handle_;
};

/// A model's tensors, by name.
using Named = std::vector<std::pair<std::string, Tensor>>;

namespace detail {

inline std::vector<wf_binding> to_bindings(const Named& tensors) {
  std::vector<wf_binding> bindings;
  bindings.reserve(tensors.size());
  for (const auto& [name, tensor] : tensors)
    bindings.push_back({name.c_str(), &static_cast<const wf_tensor&>(tensor)});
  return bindings;
}

}  // namespace detail

/// One thread's use of a model.
class Session {
 public:
  /// Gets a new token of a row, and returns whether that row is to go on.
  using OnToken = std::function<bool(size_t row, int64_t token)>;

  /// Takes ownership.
  explicit Session(wf_session* handle) : handle_(handle) {}

  [[nodiscard]] wf_session* get() const { return handle_.get(); }

  void run(const Named& tensors) {
    check(wf_session_run(get(), detail::to_bindings(tensors).data(), tensors.size()));
  }

  /// Returns each prompt's new tokens. Of `options` it reads the limits and the rules for sampling.
  /// What a callback throws ends the work, and is thrown from here.
  std::vector<std::vector<int64_t>> generate(const std::vector<std::vector<int64_t>>& prompts,
                                             wf_generate_options options,
                                             const OnToken& on_token = {},
                                             const std::function<bool()>& is_cancelled = {}) {
    std::vector<wf_prompt> given;
    given.reserve(prompts.size());
    for (const auto& prompt : prompts) given.push_back({prompt.data(), prompt.size()});
    Listener listener{on_token, is_cancelled, std::vector<std::vector<int64_t>>(prompts.size()),
                      nullptr};
    options.size = sizeof(options);
    options.prompts = given.data();
    options.count = given.size();
    options.context = &listener;
    options.on_token = [](void* context, size_t row, int64_t token) {
      Listener& own = *static_cast<Listener*>(context);
      return own.ends([&] {
        own.rows[row].push_back(token);
        return own.on_token && !own.on_token(row, token);
      });
    };
    options.is_cancelled = [](void* context) {
      Listener& own = *static_cast<Listener*>(context);
      return own.ends([&] { return own.is_cancelled && own.is_cancelled(); });
    };
    const wf_status status = wf_session_generate(get(), &options);
    if (listener.failure) std::rethrow_exception(listener.failure);
    check(status);
    return std::move(listener.rows);
  }

 private:
  struct Listener {
    const OnToken& on_token;
    const std::function<bool()>& is_cancelled;
    std::vector<std::vector<int64_t>> rows;
    std::exception_ptr failure;

    template <typename Question>
    int ends(Question question) noexcept {
      try {
        return failure || question() ? 1 : 0;
      } catch (...) {
        failure = std::current_exception();
        return 1;
      }
    }
  };

  std::unique_ptr<wf_session, detail::Deleter<wf_session_destroy>> handle_;
};

/// An exported model, with its weights on a device.
class Model {
 public:
  /// Takes ownership.
  explicit Model(wf_model* handle) : handle_(handle) {}

  [[nodiscard]] wf_model* get() const { return handle_.get(); }

  /// The tensors that a run takes. They live as long as the model.
  [[nodiscard]] std::vector<const wf_port*> ports() const {
    std::vector<const wf_port*> all;
    while (const wf_port* next = wf_model_port(get(), all.size())) all.push_back(next);
    return all;
  }

  [[nodiscard]] wf_output output(const Named& inputs, const std::string& name) const {
    wf_output found{};
    check(wf_model_output(get(), detail::to_bindings(inputs).data(), inputs.size(), name.c_str(),
                          &found));
    return found;
  }

  [[nodiscard]] Session session(wf_session_options options = {}) const {
    options.size = sizeof(options);
    wf_session* made = nullptr;
    check(wf_session_create(get(), &options, &made));
    return Session(made);
  }

 private:
  std::unique_ptr<wf_model, detail::Deleter<wf_model_destroy>> handle_;
};

/// Copies share one runtime, and all that it makes keeps it alive.
class Runtime {
 public:
  explicit Runtime(wf_runtime_options options = {}) {
    options.size = sizeof(options);
    handle_.reset(result_of<wf_runtime*>(wf_runtime_create, &options), wf_runtime_destroy);
  }

  [[nodiscard]] wf_runtime* get() const { return handle_.get(); }

  [[nodiscard]] wf_device default_device() const {
    return result_of<wf_device>(wf_runtime_default_device, get());
  }

  [[nodiscard]] wf_stats stats() const {
    wf_stats stats{};
    stats.size = sizeof(stats);
    check(wf_runtime_stats(get(), &stats));
    return stats;
  }

  [[nodiscard]] Template builtin(const std::string& name) const {
    return Template(result_of<wf_template*>(wf_template_builtin, get(), name.c_str()));
  }

  [[nodiscard]] Template open(const std::string& path) const {
    return Template(result_of<wf_template*>(wf_template_open, get(), path.c_str()));
  }

  [[nodiscard]] Template parse(const std::string& name, const std::string& source) const {
    return Template(
        result_of<wf_template*>(wf_template_parse, get(), name.c_str(), source.c_str()));
  }

  [[nodiscard]] Model model(const std::string& folder, wf_device device = {}) const {
    return Model(result_of<wf_model*>(wf_model_open, get(), folder.c_str(), device));
  }

  void prewarm(wf_prewarm_options options) const {
    options.size = sizeof(options);
    check(wf_prewarm(get(), &options));
  }

  [[nodiscard]] Region region(wf_device device) const {
    return Region(result_of<wf_region*>(wf_region_create, get(), device));
  }

  [[nodiscard]] std::shared_ptr<void> allocate(wf_device device, size_t bytes) const {
    return {result_of<void*>(wf_allocate, get(), device, bytes),
            [runtime = handle_, device](void* data) { wf_free(runtime.get(), device, data); }};
  }

  void copy(wf_device device, void* to, const void* from, size_t bytes,
            void* stream = nullptr) const {
    check(wf_copy(get(), device, to, from, bytes, stream));
  }

  void synchronize(wf_device device, void* stream = nullptr) const {
    check(wf_synchronize(get(), device, stream));
  }

 private:
  template <typename Result, typename Function, typename... Args>
  static Result result_of(Function function, Args... args) {
    Result result{};
    check(function(args..., &result));
    return result;
  }

  std::shared_ptr<wf_runtime> handle_;
};

}  // namespace warpfit

#endif  // WARPFIT_WARPFIT_HPP_
