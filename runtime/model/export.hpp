#pragma once

#include <deque>
#include <filesystem>
#include <span>
#include <vector>

#include "runtime/model/program.hpp"
#include "runtime/plan/blueprint.hpp"

namespace warpfit::core {

inline constexpr std::string_view kPlanFile = "plan.json";

/// An exported folder's program and templates, checked against each other. It needs no device.
struct Export {
  /// Throws WF_ERROR_ARGUMENT or WF_ERROR_TEMPLATE. `cuda` are the folders of CUDA's headers.
  Export(const std::filesystem::path& folder, const Blueprint::Folders& cuda);

  Program program;
  std::vector<Blueprint> blueprints;
};

/// One step's arguments, in the order of its template's declaration.
class StepArguments {
 public:
  /// `addresses` has one for each of the program's buffers.
  StepArguments(const Export& exported, const Step& step, const Scope& scope,
                std::span<std::byte* const> addresses, wf_device device);
  StepArguments(const StepArguments&) = delete;
  StepArguments& operator=(const StepArguments&) = delete;

  [[nodiscard]] std::span<const wf_arg> get() const { return args_; }

 private:
  struct Held {
    std::vector<int64_t> shape;
    std::vector<int64_t> strides;
    wf_tensor tensor;
  };

  std::deque<Held> tensors_;
  std::vector<wf_arg> args_;
};

}  // namespace warpfit::core
