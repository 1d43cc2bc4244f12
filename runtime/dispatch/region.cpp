#include "runtime/dispatch/region.hpp"

#include <algorithm>
#include <bit>
#include <utility>

#include "runtime/spec/layout.hpp"
#include "runtime/support/error.hpp"

namespace warpfit::core {
namespace {

constexpr size_t kMaxLayouts = 16;

}  // namespace

Region::Capture::Capture(Backend& backend, Counters& counters, std::span<const Span> tensors,
                         const Body& body)
    : backend_(backend), recording_(tensors, this), replayer_(recording_, counters) {
  std::unique_ptr<Graph> graph = backend.capture([&](Stream stream) {
    stream_ = stream;
    RegionPass pass(backend, &recording_);
    body(stream);
    trace_ = pass.trace();
  });
  if (graph->has_foreign_work()) recording_.pin();
  replayer_.adopt(std::move(graph), recording_);
}

void* Region::Capture::workspace(size_t bytes) {
  if (workspaces_.empty() || workspaces_.back().size() < bytes)
    workspaces_.emplace_back(backend_, bytes);
  return workspaces_.back().data();
}

Region::Region(std::shared_ptr<Runtime> runtime, wf_device device)
    : runtime_(std::move(runtime)), device_(device), backend_(runtime_->device(device).backend()) {}

void Region::run(std::span<const wf_tensor> tensors, const Body& body, intptr_t identity,
                 Stream stream) {
  // Inside another graph, the launches themselves are what must be recorded.
  if (RegionPass::current() != nullptr || backend_.is_capturing(stream)) return body(stream);

  const std::scoped_lock lock(mutex_);
  describe(tensors, identity);
  Layout& layout = recall_layout();
  if (layout.capture && layout.capture->move_to(spans_)) {
    layout.capture->replay(stream);
  } else if (layout.capture || !layout.trace || layout.has_varying_scalars) {
    const std::unique_ptr<Capture> left_behind = std::move(layout.capture);
    RegionPass pass(backend_, nullptr);
    body(stream);
    layout.trace = pass.trace();
  } else {
    capture(layout, body, stream);
  }
}

void Region::capture(Layout& layout, const Body& body, Stream stream) {
  auto made = std::make_unique<Capture>(backend_, runtime_->services().counters, spans_, body);
  made->replay(stream);
  const Trace now = made->trace();
  const auto before = std::exchange(layout.trace, now);
  if (before == now) {
    layout.capture = std::move(made);
    return;
  }
  // The graph was right for this run alone, and its workspace must outlive the run.
  backend_.synchronize(stream);
  if (before && before->calls == now.calls) {
    layout.has_varying_scalars = true;
    runtime_->services().log(WF_LOG_WARNING,
                             "a region's scalars differ between its runs, so it is not replayed. "
                             "Keep a value that changes in a tensor");
  }
}

void Region::reset() {
  if (RegionPass::current() != nullptr)
    fail(WF_ERROR_ARGUMENT, "a region cannot be reset from inside a region's body");
  const std::scoped_lock lock(mutex_);
  layouts_.clear();
}

void Region::describe(std::span<const wf_tensor> tensors, intptr_t identity) {
  signature_.assign({identity});
  spans_.clear();
  for (const wf_tensor& tensor : tensors) {
    if (const char* defect = defect_of(tensor)) {
      fail(WF_ERROR_ARGUMENT, "the region's tensor {} has {}", spans_.size(), defect);
    }
    if (tensor.device != device_) {
      fail(WF_ERROR_ARGUMENT, "the region is on {}, but its tensor {} is on {}",
           device_name(device_), spans_.size(), device_name(tensor.device));
    }
    const auto address = reinterpret_cast<uintptr_t>(address_of(tensor));
    spans_.push_back({address, address + std::max<int64_t>(extent_of(tensor), 0)});
    signature_.insert(signature_.end(),
                      {std::bit_cast<int32_t>(tensor.dtype), tensor.ndim,
                       static_cast<int64_t>(address % kWidestAccess), tensor.strides != nullptr});
    signature_.insert(signature_.end(), tensor.shape, tensor.shape + tensor.ndim);
    if (tensor.strides != nullptr)
      signature_.insert(signature_.end(), tensor.strides, tensor.strides + tensor.ndim);
  }
}

Region::Layout& Region::recall_layout() {
  const auto found = std::ranges::find(layouts_, signature_, &Layout::signature);
  if (found != layouts_.end()) {
    layouts_.splice(layouts_.begin(), layouts_, found);
  } else {
    if (layouts_.size() == kMaxLayouts) layouts_.pop_back();
    layouts_.push_front({signature_, nullptr, std::nullopt});
  }
  return layouts_.front();
}

}  // namespace warpfit::core
