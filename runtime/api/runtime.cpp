#include "runtime/api/boundary.hpp"
#include "runtime/support/environment.hpp"

using namespace warpfit::core;  // NOLINT(google-build-using-namespace)

namespace {

Runtime& runtime_of(const wf_runtime* runtime) { return *required(runtime, "runtime")->shared; }

Backend& backend_of(const wf_runtime* runtime, wf_device device) {
  return runtime_of(runtime).device(device).backend();
}

}  // namespace

wf_status wf_runtime_create(const wf_runtime_options* options, wf_runtime** runtime) {
  return guarded([&] {
    *required(runtime, "runtime") = nullptr;
    *runtime = new wf_runtime{std::make_shared<Runtime>(Settings(read_options(options)))};
  });
}

void wf_runtime_destroy(wf_runtime* runtime) { delete runtime; }

wf_status wf_runtime_stats(const wf_runtime* runtime, wf_stats* stats) {
  return guarded([&] {
    const Counters& counters = runtime_of(runtime).services().counters;
    const wf_stats all{.size = required(stats, "stats")->size,
                       .launches = counters.launches,
                       .compiles = counters.compiles,
                       .tunes = counters.tunes,
                       .disk_hits = counters.disk_hits,
                       .graph_replays = counters.graph_replays,
                       .compile_seconds = counters.compile_seconds,
                       .tune_seconds = counters.tune_seconds,
                       .graph_captures = counters.graph_captures};
    std::memcpy(stats, &all, known_size(all));
  });
}

wf_status wf_runtime_default_device(wf_runtime* runtime, wf_device* device) {
  return guarded([&] {
    required(runtime, "runtime");
    *required(device, "device") = Runtime::default_device();
  });
}

wf_status wf_runtime_open_device(wf_runtime* runtime, wf_device device) {
  return guarded([&] { runtime_of(runtime).prepare(device); });
}

wf_status wf_nvrtc_check(const char* nvrtc_dirs) {
  return guarded(
      [&] { cuda::Nvrtc(split_paths(nvrtc_dirs != nullptr ? nvrtc_dirs : "")).check({}); });
}

wf_status wf_runtime_diagnose(wf_runtime* runtime, const char** text) {
  return guarded([&] { *required(text, "text") = lend(runtime_of(runtime).diagnose()); });
}

wf_status wf_allocate(wf_runtime* runtime, wf_device device, size_t bytes, void** data) {
  return guarded([&] {
    *required(data, "data") = nullptr;
    *data = backend_of(runtime, device).allocate(bytes);
  });
}

wf_status wf_free(wf_runtime* runtime, wf_device device, void* data) {
  return guarded([&] {
    if (data != nullptr) backend_of(runtime, device).free(data);
  });
}

wf_status wf_copy(wf_runtime* runtime, wf_device device, void* to, const void* from, size_t bytes,
                  void* stream) {
  return guarded([&] {
    if (bytes != 0)
      backend_of(runtime, device).copy(required(to, "to"), required(from, "from"), bytes, stream);
  });
}

wf_status wf_synchronize(wf_runtime* runtime, wf_device device, void* stream) {
  return guarded([&] { backend_of(runtime, device).synchronize(stream); });
}
