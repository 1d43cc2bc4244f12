#include <atomic>

#include "runtime/api/boundary.hpp"
#include "runtime/model/generator.hpp"

using namespace warpfit::core;  // NOLINT(google-build-using-namespace)

struct wf_model {
  explicit wf_model(std::shared_ptr<Model> opened) : inner(std::move(opened)) {
    constexpr std::array kRoles{WF_ROLE_IN, WF_ROLE_OUT, WF_ROLE_INOUT};
    for (const Storage& storage : inner->program().storages) {
      if (!storage.is_port()) continue;
      std::vector<const char*>& texts = axes.emplace_back();
      for (const Expression& size : storage.shape) texts.push_back(size.text().c_str());
      ports.push_back({.size = sizeof(wf_port),
                       .name = storage.name.c_str(),
                       .role = kRoles.at(static_cast<size_t>(storage.role)),
                       .dtype = to_abi(storage.dtype),
                       .axes = texts.data(),
                       .ndim = texts.size()});
    }
  }

  std::shared_ptr<Model> inner;
  std::deque<std::vector<const char*>> axes;
  std::vector<wf_port> ports;
};

struct wf_session {
  wf_session(std::shared_ptr<Model> model, const wf_session_options& options)
      : inner(std::move(model), options) {}

  Session inner;
  std::optional<Generator> generator;
  std::atomic_flag is_busy;
};

namespace {

/// Two calls at once would share one scratch memory, and give wrong results.
wf_status with_session(wf_session* session, auto work) {
  if (session != nullptr && session->is_busy.test_and_set()) {
    return guarded(
        [] { fail(WF_ERROR_ARGUMENT, "the session is in use. Give each thread its own"); });
  }
  const wf_status status = guarded([&] { work(*required(session, "session")); });
  if (session != nullptr) session->is_busy.clear();
  return status;
}

}  // namespace

wf_status wf_model_open(wf_runtime* runtime, const char* folder, wf_device device,
                        wf_model** model) {
  return guarded([&] {
    *required(model, "model") = nullptr;
    *model = new wf_model(
        std::make_shared<Model>(required(runtime, "runtime")->shared, required(folder, "folder"),
                                device.type == 0 ? Runtime::default_device() : device));
  });
}

void wf_model_destroy(wf_model* model) { delete model; }

const wf_port* wf_model_port(const wf_model* model, size_t index) {
  return model != nullptr && index < model->ports.size() ? &model->ports[index] : nullptr;
}

wf_status wf_model_output(const wf_model* model, const wf_binding* inputs, size_t count,
                          const char* name, wf_output* output) {
  return guarded([&] {
    const Model& inner = *required(model, "model")->inner;
    const Storage& port = inner.program().storages[inner.program().port(required(name, "name"))];
    const auto shape =
        evaluate_all(port.shape, inner.lengths_of(array_of(inputs, count, "inputs")));
    *required(output, "output") = {to_abi(port.dtype), static_cast<int32_t>(shape.size()), {}};
    std::ranges::copy(shape, output->shape);
  });
}

wf_status wf_session_create(wf_model* model, const wf_session_options* options,
                            wf_session** session) {
  return guarded([&] {
    *required(session, "session") = nullptr;
    *session = new wf_session(required(model, "model")->inner, read_options(options));
  });
}

void wf_session_destroy(wf_session* session) { delete session; }

wf_status wf_session_run(wf_session* session, const wf_binding* tensors, size_t count) {
  return with_session(session,
                      [&](wf_session& own) { own.inner.run(array_of(tensors, count, "tensors")); });
}

wf_status wf_session_generate(wf_session* session, const wf_generate_options* options) {
  return with_session(session, [&](wf_session& own) {
    const wf_generate_options settings = read_options(required(options, "options"));
    if (!own.generator) own.generator.emplace(own.inner);
    own.generator->generate(settings);
  });
}
