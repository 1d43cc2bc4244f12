#include "runtime/model/export.hpp"

#include <algorithm>

#include "cache/file.hpp"
#include "runtime/model/schedule.hpp"
#include "runtime/support/error.hpp"

namespace warpfit::core {
namespace {

Program read_program(const std::filesystem::path& folder) {
  const auto file = cache::File::find(folder / kPlanFile);
  if (!file) {
    fail(WF_ERROR_ARGUMENT, "{} has no {}. `warpfit export` makes such a folder", folder.string(),
         kPlanFile);
  }
  const size_t bytes = std::min<uint64_t>(file->size(), kMaxProgramBytes + 1);
  return parse_program(file->read(0, bytes), file->path().string());
}

size_t place_of(const std::string& name, const Declaration& declaration) {
  const auto found = std::ranges::find(declaration.parameters, name, &Parameter::name);
  if (found == declaration.parameters.end())
    fail(WF_ERROR_ARGUMENT, "the plan is damaged: {} has no argument '{:.40}'", declaration.name,
         name);
  return found - declaration.parameters.begin();
}

/// Weights are shared by every session, and an input may be read-only memory.
void check_writes(const Program& program, const Step& step, const Declaration& declaration) {
  for (const auto& [name, operand] : step.operands) {
    const bool is_written = declaration.parameters[place_of(name, declaration)].is_written();
    const View* view = std::get_if<View>(&operand);
    if (view == nullptr || !is_written) continue;
    const Storage& storage = program.storages[view->storage];
    if (storage.role == Storage::Role::kInput || storage.role == Storage::Role::kWeight)
      fail(WF_ERROR_ARGUMENT, "the plan is damaged: a step writes to '{:.200}'", storage.name);
  }
}

}  // namespace

Export::Export(const std::filesystem::path& folder, const Blueprint::Folders& cuda)
    : program(read_program(folder)) {
  blueprints.reserve(program.templates.size());
  for (const std::string& name : program.templates)
    blueprints.emplace_back(Blueprint::open(folder / "templates" / (name + ".cu"), cuda))
        .is_exported = true;
  for (const Step& step : program.steps)
    check_writes(program, step, blueprints[step.kernel].declaration);
}

StepArguments::StepArguments(const Export& exported, const Step& step, const Scope& scope,
                             std::span<std::byte* const> addresses, wf_device device) {
  const Declaration& declaration = exported.blueprints[step.kernel].declaration;
  args_.resize(declaration.parameters.size());
  for (const auto& [name, operand] : step.operands) {
    wf_arg& arg = args_[place_of(name, declaration)];
    if (const auto* real = std::get_if<double>(&operand)) {
      arg = {WF_ARG_FLOAT, 0, {.real = *real}};
    } else if (const auto* whole = std::get_if<Expression>(&operand)) {
      arg = {WF_ARG_INT, 0, {.integer = (*whole)(scope)}};
    } else {
      const View& view = std::get<View>(operand);
      const Dtype dtype = exported.program.storages[view.storage].dtype;
      Held& held = tensors_.emplace_back();
      held.shape = evaluate_all(view.shape, scope);
      held.strides = evaluate_all(view.strides, scope);
      held.tensor = {addresses[view.storage],
                     device,
                     static_cast<int32_t>(held.shape.size()),
                     to_abi(dtype),
                     held.shape.data(),
                     held.strides.data(),
                     static_cast<uint64_t>(view.offset(scope)) * info(dtype).bytes};
      arg = {WF_ARG_TENSOR, 0, {.tensor = &held.tensor}};
    }
  }
}

}  // namespace warpfit::core
