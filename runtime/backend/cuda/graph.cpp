#include "runtime/backend/cuda/graph.hpp"

#include <utility>

#include "runtime/backend/cuda/params.hpp"
#include "runtime/support/error.hpp"

namespace warpfit::core::cuda {
namespace {

thread_local CudaGraph* capturing = nullptr;

}  // namespace

CudaGraph::CudaGraph(CUcontext context, const std::function<void(Stream)>& body)
    : context_(context) {
  capture(body);
  const SetupScope scope(context_);
  size_t nodes = 0;
  check(driver().GraphGetNodes(graph_.get(), nullptr, &nodes), "read a graph");
  has_foreign_work_ = nodes != nodes_.size();
  check(driver().GraphInstantiateWithFlags(executable_.out(), graph_.get(), 0),
        "instantiate a graph");
}

void CudaGraph::capture(const std::function<void(Stream)>& body) {
  const ContextScope scope(context_);
  check(driver().StreamCreate(stream_.out(), CU_STREAM_NON_BLOCKING), "create a stream");
  check(driver().StreamBeginCapture(stream_.get(), CU_STREAM_CAPTURE_MODE_THREAD_LOCAL),
        "begin a capture");
  CudaGraph* outer = std::exchange(capturing, this);
  const auto end = [&] {
    capturing = outer;
    return driver().StreamEndCapture(stream_.get(), graph_.out());
  };
  try {
    body(stream_.get());
  } catch (...) {
    end();
    throw;
  }
  check(end(), "capture a region");
}

void CudaGraph::note(CUstream stream) {
  if (capturing == nullptr || capturing->stream_.get() != stream) return;
  CUstreamCaptureStatus status{};
  const CUgraphNode* last = nullptr;
  size_t count = 0;
  check(driver().StreamGetCaptureInfo(stream, &status, nullptr, nullptr, &last, &count),
        "follow a capture");
  if (count != 1) fail(WF_ERROR_INTERNAL, "a captured launch left {} nodes", count);
  capturing->nodes_.push_back(*last);
}

// A cluster's size is an attribute of the node, and an early start is a kind of edge. Both stay.
void CudaGraph::rebind(size_t index, const Launch& launch) {
  const ContextScope scope(context_);
  EncodedParams encoded(launch.params, launch.tensor_maps);
  CUDA_KERNEL_NODE_PARAMS params{};
  params.func = static_cast<CUfunction>(launch.function.handle);
  std::tie(params.gridDimX, params.gridDimY, params.gridDimZ) = std::tuple_cat(launch.grid);
  std::tie(params.blockDimX, params.blockDimY, params.blockDimZ) = std::tuple_cat(launch.block);
  params.sharedMemBytes = launch.shared_bytes;
  params.kernelParams = encoded.arguments();
  check(driver().GraphExecKernelNodeSetParams(executable_.get(), nodes_.at(index), &params),
        "rebind a graph");
}

void CudaGraph::replay(Stream stream) {
  const ContextScope scope(context_);
  check(driver().GraphLaunch(executable_.get(), static_cast<CUstream>(stream)), "replay a graph");
}

}  // namespace warpfit::core::cuda
