#include "runtime/dispatch/recording.hpp"

#include <algorithm>

#include "runtime/support/error.hpp"

namespace warpfit::core {

Recording::Recording(Backend& backend, std::span<const Span> tensors,
                     const std::function<void(Stream)>& body)
    : backend_(backend), tensors_(tensors.begin(), tensors.end()) {
  graph_ = backend.capture([&](Stream stream) {
    capture_stream_ = stream;
    RegionPass pass(backend, this);
    body(stream);
    trace_ = pass.trace();
  });
  if (graph_->has_foreign_work()) is_movable_ = false;
}

void* Recording::workspace(size_t bytes) {
  if (workspaces_.empty() || workspaces_.back().size() < bytes)
    workspaces_.emplace_back(backend_, bytes);
  return workspaces_.back().data();
}

void Recording::submit(const Launch& launch) {
  Node node{{launch.params.begin(), launch.params.end()}, {}};
  for (const Pointer& pointer : launch.pointers) {
    const uintptr_t address = node.params[pointer.word];
    const auto holds_it = [&](const Span& span) {
      return span.begin <= address && address < span.end;
    };
    const auto owner = std::ranges::find_if(tensors_, holds_it);
    if (owner == tensors_.end()) continue;
    node.bindings.push_back({pointer.word, static_cast<size_t>(owner - tensors_.begin())});
    // In overlapping tensors there is no telling which one the body meant.
    if (std::any_of(owner + 1, tensors_.end(), holds_it)) is_movable_ = false;
  }
  backend_.launch(launch, capture_stream_);
  nodes_.push_back(std::move(node));
}

bool Recording::move_to(std::span<const Span> tensors) {
  if (std::ranges::equal(tensors, tensors_)) return true;
  if (!is_movable_) return false;
  for (size_t index = 0; index < nodes_.size(); ++index) {
    Node& node = nodes_[index];
    bool moved = false;
    for (const auto [word, tensor] : node.bindings) {
      node.params[word] += tensors[tensor].begin - tensors_[tensor].begin;
      moved |= tensors[tensor] != tensors_[tensor];
    }
    if (moved) graph_->rebind(index, node.params);
  }
  std::ranges::copy(tensors, tensors_.begin());
  return true;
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
