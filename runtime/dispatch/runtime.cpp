#include "runtime/dispatch/runtime.hpp"

#include <algorithm>

#include "cache/error.hpp"
#include "runtime/backend/cuda/cuda.hpp"
#include "runtime/backend/host/host.hpp"
#include "runtime/spec/layout.hpp"
#include "runtime/support/error.hpp"

namespace warpfit::core {
namespace {

cache::Store open_store(const Settings& settings) {
  try {
    return cache::Store(
        {settings.bundles, settings.uses_only_bundles() ? "" : settings.cache_folder,
         [log = settings.log](const std::string& message) { log(WF_LOG_WARNING, "{}", message); },
         settings.cache_bytes});
  } catch (const cache::Error& error) {
    fail(WF_ERROR_ARGUMENT, "one of the bundles (WARPFIT_BUNDLES) cannot be used: {}",
         error.what());
  }
}

int count_gpus() {
  try {
    return cuda::device_count();
  } catch (const Error&) {
    return 0;
  }
}

}  // namespace

Runtime::Runtime(Settings settings)
    : settings_(std::move(settings)),
      services_{settings_.mode,           settings_.keeps_lines, settings_.log,
                settings_.is_interrupted, open_store(settings_), {}},
      budget_(settings_.tune_seconds),
      nvrtc_(settings_.nvrtc_folders),
      recorder_(settings_.record, settings_.log) {}

Device& Runtime::device(wf_device which) {
  if ((which.type != WF_CPU && which.type != WF_CUDA) || which.index < 0) {
    fail(WF_ERROR_UNAVAILABLE, "there is no back end for {}", device_name(which));
  }
  const std::scoped_lock lock(mutex_);
  std::unique_ptr<Device>& device = devices_[{which.type, which.type == WF_CUDA ? which.index : 0}];
  if (!device) {
    const host::Mode mode = settings_.emulate ? host::Mode::kEmulation : host::Mode::kFast;
    device = std::make_unique<Device>(services_, which.type == WF_CUDA
                                                     ? cuda::open_backend(which.index, nvrtc_)
                                                     : host::open_backend(mode));
  }
  return *device;
}

void Runtime::prepare(wf_device which) {
  const bool needs_nvrtc = which.type == WF_CUDA && settings_.mode != WF_MODE_FROZEN;
  // What is known without the driver comes first, so that a refusal costs no context.
  if (needs_nvrtc) nvrtc_.check({});
  const Target& target = device(which).backend().target();
  if (needs_nvrtc) nvrtc_.check({cuda::driver_version() / 1000, target.sm});
}

wf_device Runtime::default_device() { return {count_gpus() > 0 ? WF_CUDA : WF_CPU, 0}; }

std::string Runtime::diagnose() {
  std::string text;
  const auto row = [&](std::string_view subject, auto probe) {
    std::string_view verdict = "ok";
    std::string detail;
    try {
      detail = probe();
    } catch (const Error& error) {
      verdict = "missing";
      detail = error.what();
    }
    std::ranges::replace_if(detail, [](char c) { return c == '\n' || c == '\t'; }, ' ');
    text += fmt::format("{}\t{}\t{}\n", subject, verdict, detail);
  };

  row("cache", [&]() -> std::string {
    if (settings_.uses_only_bundles()) return "only the bundles, since the mode is frozen";
    if (const auto problem = services_.store.folder_problem())
      throw Error(WF_ERROR_UNAVAILABLE, *problem);
    return settings_.cache_folder.string();
  });
  int driver_major = cuda::Nvrtc::kNewestMajor;
  row("driver", [&] {
    driver_major = cuda::driver_version() / 1000;
    return fmt::format("CUDA {}.{}", driver_major, cuda::driver_version() % 1000 / 10);
  });
  row("nvrtc", [&] { return nvrtc_.describe({driver_major}); });
  for (int index = 0; index < count_gpus(); ++index) {
    row(device_name({WF_CUDA, index}), [&] {
      const Target& gpu = device({WF_CUDA, index}).backend().target();
      return fmt::format("{}, {}, {} multiprocessors", gpu.device, gpu.arch, gpu.processors);
    });
  }
  row("cpu", [&] {
    const Target& cpu = device({WF_CPU, 0}).backend().target();
    return fmt::format("{}, {} threads", cpu.arch, cpu.processors);
  });
  return text;
}

}  // namespace warpfit::core
