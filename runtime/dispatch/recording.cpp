#include "runtime/dispatch/recording.hpp"

#include <algorithm>
#include <atomic>
#include <utility>

#include "runtime/support/error.hpp"
#include "runtime/support/profiler.hpp"

namespace warpfit::core {
namespace {

std::atomic<uint64_t> last_version = 0;

}  // namespace

Launch Recording::Node::launch() const {
  Launch whole = head;
  whole.params = params;
  whole.pointers = pointers;
  return whole;
}

Recording::Recording(std::span<const Span> tensors, Queue* next)
    : next_(next), tensors_(tensors.begin(), tensors.end()), version_(++last_version) {}

void* Recording::workspace(size_t bytes) {
  workspace_bytes_ = std::max(workspace_bytes_, bytes);
  return next_ != nullptr ? next_->workspace(bytes)
                          : reinterpret_cast<void*>(tensors_.back().begin);
}

void Recording::submit(const Launch& launch) {
  Node node{launch,
            {launch.params.begin(), launch.params.end()},
            {launch.pointers.begin(), launch.pointers.end()},
            {}};
  node.head.params = {};
  node.head.pointers = {};
  for (const Pointer& pointer : launch.pointers) {
    if (pointer.argument < 0) {
      if (next_ == nullptr) node.bindings.push_back({pointer.word, tensors_.size() - 1});
      continue;
    }
    const uintptr_t address = node.params[pointer.word];
    const auto holds_it = [&](const Span& span) {
      return span.begin <= address && address < span.end;
    };
    const auto owner = std::ranges::find_if(tensors_, holds_it);
    if (owner == tensors_.end()) continue;
    node.bindings.push_back({pointer.word, static_cast<size_t>(owner - tensors_.begin())});
    // In overlapping tensors there is no telling which one the body meant.
    if (std::any_of(owner + 1, tensors_.end(), holds_it)) pin();
  }
  if (next_ != nullptr) next_->submit(launch);
  nodes_.push_back(std::move(node));
}

bool Recording::move_to(std::span<const Span> tensors) {
  if (std::ranges::equal(tensors, tensors_)) return true;
  if (!is_movable_) return false;
  for (Node& node : nodes_) {
    for (const auto [word, tensor] : node.bindings)
      node.params[word] += tensors[tensor].begin - tensors_[tensor].begin;
  }
  std::ranges::copy(tensors, tensors_.begin());
  version_ = ++last_version;
  return true;
}

void Recording::launch(Backend& backend, Stream stream) const {
  for (const Node& node : nodes_) backend.launch(node.launch(), stream);
}

bool Replayer::serves(const Recording& recording) const {
  return std::ranges::equal(nodes_, recording.nodes_, is_same_kernel, &Recording::Node::launch,
                            &Recording::Node::launch);
}

void Replayer::adopt(std::unique_ptr<Graph> graph, const Recording& recording) {
  nodes_ = recording.nodes_;
  version_ = recording.version_;
  graph_ = std::move(graph);
  ++counters_.graph_captures;
}

void Replayer::replay(const Recording& recording, Stream stream) {
  const ProfilerRange range("replay {} launches", nodes_.size());
  if (version_ != recording.version_) rewrite(recording);
  graph_->replay(stream);
  counters_.launches.fetch_add(nodes_.size(), std::memory_order_relaxed);
  counters_.graph_replays.fetch_add(1, std::memory_order_relaxed);
}

void Replayer::rewrite(const Recording& recording) {
  version_ = 0;  // A failure leaves the graph between two recordings.
  for (size_t index = 0; index < nodes_.size(); ++index) {
    Recording::Node& held = nodes_[index];
    const Recording::Node& wanted = recording.nodes_[index];
    if (held.head.grid == wanted.head.grid && held.params == wanted.params &&
        std::ranges::equal(held.pointers, wanted.pointers, {}, &Pointer::bytes, &Pointer::bytes))
      continue;
    graph_->rebind(index, wanted.launch());
    held = wanted;
  }
  version_ = recording.version_;
}

RegionPass::RegionPass(const Backend& backend, Recording* into)
    : recording(into), backend_(backend) {
  current_ = this;
}

void RegionPass::admit(const Backend& backend, cache::Key kernel, std::span<const wf_arg> args) {
  if (&backend != &backend_) {
    fail(WF_ERROR_ARGUMENT, "a call inside a region must use the region's runtime and device");
  }
  trace_.calls = trace_.calls.with(kernel.hex());
  for (const wf_arg& arg : args) {
    const bool is_number = arg.kind == WF_ARG_INT || arg.kind == WF_ARG_FLOAT;
    const auto* bytes = reinterpret_cast<const char*>(&arg.value);
    trace_.scalars = trace_.scalars.with({bytes, is_number ? sizeof(arg.value) : 0});
  }
}

}  // namespace warpfit::core
