#pragma once

#include <deque>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "runtime/dispatch/template.hpp"
#include "runtime/model/export.hpp"
#include "runtime/plan/queue.hpp"

namespace warpfit::core {

/// An exported model with its weights on a device. Any number of sessions may share it.
class Model {
 public:
  Model(std::shared_ptr<Runtime> runtime, const std::filesystem::path& folder, wf_device device);

  [[nodiscard]] const Export& exported() const { return exported_; }
  [[nodiscard]] const Program& program() const { return exported_.program; }
  [[nodiscard]] const std::shared_ptr<Runtime>& runtime() const { return runtime_; }
  [[nodiscard]] wf_device device() const { return device_; }
  [[nodiscard]] Backend& backend() const { return backend_; }
  [[nodiscard]] Template& kernel(size_t index) { return kernels_[index]; }
  /// For each of the program's buffers. It is null but for the weights.
  [[nodiscard]] const std::vector<std::byte*>& addresses() const { return addresses_; }

  /// Reads the lengths from the shapes of the tensors. Throws WF_ERROR_ARGUMENT.
  [[nodiscard]] Scope lengths_of(std::span<const wf_binding> bindings) const;
  /// As in "batch=2 tokens=8".
  [[nodiscard]] std::string describe(const Scope& lengths) const;

 private:
  void load_weights(const std::filesystem::path& path);

  std::shared_ptr<Runtime> runtime_;
  wf_device device_;
  Backend& backend_;
  Export exported_;
  std::deque<Template> kernels_;
  std::optional<Buffer> weights_;
  std::vector<std::byte*> addresses_;
};

}  // namespace warpfit::core
