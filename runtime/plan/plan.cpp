#include "runtime/plan/plan.hpp"

#include <algorithm>

#include "runtime/plan/launch.hpp"
#include "runtime/spec/generate.hpp"
#include "runtime/support/error.hpp"

namespace warpfit::core {
namespace {

constexpr int64_t kWorkspaceAlignment = 256;
constexpr int64_t kMaxWorkspaceBytes = int64_t{1} << 48;

int64_t bytes_of(const Workspace& workspace, const Scope& scope) {
  int64_t bytes = info(workspace.type(scope)).bytes;
  for (const Expression& size : workspace.sizes) {
    const int64_t factor = size(scope);
    if (factor < 0 || __builtin_mul_overflow(bytes, factor, &bytes) || bytes > kMaxWorkspaceBytes) {
      fail(WF_ERROR_ARGUMENT, "workspace '{}' cannot have {} = {}", workspace.name, size.text(),
           factor);
    }
  }
  return bytes;
}

}  // namespace

Plan::Plan(const Declaration& declaration, const Configuration& configuration, Module& module,
           cache::Key kernel, bool compiled)
    : declaration_(&declaration),
      configuration_(configuration),
      kernel_(kernel),
      compiled_(compiled) {
  const auto value = [&](const Expression& fixed) {
    return static_cast<uint32_t>(fixed(configuration.scope));
  };
  for (size_t index = 0; index < declaration.stages.size(); ++index) {
    const Stage& stage = declaration.stages[index];
    Launch& launch = launches_.emplace_back();
    launch.function = module.function(entry_symbol(declaration, index), value(stage.shared));
    std::ranges::transform(stage.block, launch.block.begin(), value);
    launch.cluster = value(stage.cluster);
    launch.shared_bytes = value(stage.shared);
    launch.dependent = stage.dependent;
    launch.tensor_maps = stage.tensor_maps;
  }
}

void Plan::run(Call& call, Queue& queue) const {
  const std::vector<Stage>& stages = declaration_->stages;
  configure(*declaration_, configuration_, call.scope);
  // A call must not fail half done, so later grids are checked before the first is launched.
  for (size_t i = 1; i < stages.size(); ++i) {
    if (stages[i].members == 0) grid_of(stages[i], call.scope, launches_[i].cluster);
  }
  std::array<int64_t, kMaxSymbols> workspace_sizes;
  if (!declaration_->workspaces.empty()) place_workspaces(call.scope, queue, workspace_sizes);
  for (size_t i = 0; i < stages.size(); ++i) {
    submit_stage({*declaration_, stages[i], call, workspace_sizes}, launches_[i], queue);
  }
}

void Plan::place_workspaces(Scope& scope, Queue& queue, std::span<int64_t> sizes) const {
  const std::vector<Workspace>& workspaces = declaration_->workspaces;
  int64_t total = 0;
  for (size_t i = 0; i < workspaces.size(); ++i) {
    sizes[i] = bytes_of(workspaces[i], scope);
    scope[workspaces[i].symbol] = total;
    total += (sizes[i] + kWorkspaceAlignment - 1) / kWorkspaceAlignment * kWorkspaceAlignment;
  }
  const auto base = reinterpret_cast<intptr_t>(total == 0 ? nullptr : queue.workspace(total));
  for (const Workspace& workspace : workspaces) scope[workspace.symbol] += base;
}

int Plan::spilled_bytes() const {
  int most = 0;
  for (const Launch& launch : launches_) most = std::max(most, launch.function.spilled_bytes);
  return most;
}

}  // namespace warpfit::core
