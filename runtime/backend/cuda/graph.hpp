#pragma once

#include <functional>
#include <vector>

#include "runtime/backend/backend.hpp"
#include "runtime/backend/cuda/driver.hpp"

namespace warpfit::core::cuda {

class CudaGraph final : public Graph {
 public:
  /// Captures `body` on a stream of its own, since the caller's may be the legacy one.
  CudaGraph(CUcontext context, const std::function<void(Stream)>& body);

  /// Tells the graph that this thread is capturing, if any, which node a launch has just made.
  static void note(CUstream stream);

  void rebind(size_t index, const Launch& launch) override;
  void replay(Stream stream) override;
  [[nodiscard]] bool has_foreign_work() const override { return has_foreign_work_; }

 private:
  void capture(const std::function<void(Stream)>& body);

  CUcontext context_;
  Owned<CUstream, &Driver::StreamDestroy> stream_{context_};
  Owned<CUgraph, &Driver::GraphDestroy> graph_{context_};  ///< Rebinding names its nodes.
  Owned<CUgraphExec, &Driver::GraphExecDestroy> executable_{context_};
  std::vector<CUgraphNode> nodes_;
  bool has_foreign_work_ = false;
};

}  // namespace warpfit::core::cuda
