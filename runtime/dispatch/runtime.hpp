#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <string>

#include "runtime/backend/cuda/nvrtc.hpp"
#include "runtime/deploy/artifacts.hpp"
#include "runtime/deploy/recorder.hpp"
#include "runtime/dispatch/settings.hpp"
#include "runtime/plan/device.hpp"
#include "runtime/plan/services.hpp"
#include "runtime/support/fork.hpp"
#include "runtime/tune/budget.hpp"

namespace warpfit::core {

/// What templates and regions share. Making one touches no driver and starts no thread.
class Runtime {
 public:
  explicit Runtime(Settings settings);

  /// Opens the device at first use. Throws WF_ERROR_UNAVAILABLE.
  [[nodiscard]] Device& device(wf_device which);
  /// Opens the device, and also throws if the NVRTC that is installed cannot compile for it.
  void prepare(wf_device which);
  [[nodiscard]] static wf_device default_device();
  /// The text of wf_runtime_diagnose.
  [[nodiscard]] std::string diagnose();

  [[nodiscard]] Services& services() { return services_; }
  [[nodiscard]] Budget& budget() { return budget_; }
  [[nodiscard]] cuda::Nvrtc& nvrtc() { return nvrtc_; }
  [[nodiscard]] Recorder& recorder() { return recorder_; }
  [[nodiscard]] Artifacts artifacts() { return {services_, recorder_}; }

 private:
  const Settings settings_;
  Services services_;
  Budget budget_;
  cuda::Nvrtc nvrtc_;
  Recorder recorder_;
  ForkFreedMutex mutex_;
  std::map<std::pair<int, int>, std::unique_ptr<Device>> devices_;
};

}  // namespace warpfit::core
