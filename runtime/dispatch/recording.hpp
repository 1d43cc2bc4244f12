#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "cache/key.hpp"
#include "runtime/plan/queue.hpp"
#include "warpfit/warpfit.h"

namespace warpfit::core {

/// Where one of a region's tensors lies.
struct Span {
  uintptr_t begin;
  uintptr_t end;

  bool operator==(const Span&) const = default;
};

/// Hashes of what one run of a body asked for.
struct Trace {
  cache::Key calls;
  cache::Key scalars;

  bool operator==(const Trace&) const = default;
};

/// A region's launches as a graph, which knows the tensor that each of its addresses points into.
class Recording final : public Queue {
 public:
  Recording(Backend& backend, std::span<const Span> tensors,
            const std::function<void(Stream)>& body);

  /// Points the graph at tensors of the same layout. False if it cannot be moved there.
  [[nodiscard]] bool move_to(std::span<const Span> tensors);
  void replay(Stream stream) { graph_->replay(stream); }
  [[nodiscard]] const Trace& trace() const { return trace_; }
  [[nodiscard]] size_t launches() const { return nodes_.size(); }

  void* workspace(size_t bytes) override;
  void submit(const Launch& launch) override;

 private:
  struct Binding {
    uint32_t word;
    size_t tensor;
  };
  struct Node {
    std::vector<uint64_t> params;
    std::vector<Binding> bindings;
  };

  Backend& backend_;
  std::vector<Span> tensors_;
  std::vector<Node> nodes_;
  std::vector<Buffer> workspaces_;  ///< Calls run in turn, so they share the largest so far.
  Trace trace_;
  bool is_movable_ = true;
  Stream capture_stream_ = nullptr;
  std::unique_ptr<Graph> graph_;
};

/// Tells the calls that this thread makes that they are inside a region's body.
class RegionPass {
 public:
  /// `into` is null while the body runs plainly.
  RegionPass(const Backend& backend, Recording* into);
  RegionPass(const RegionPass&) = delete;
  RegionPass& operator=(const RegionPass&) = delete;
  ~RegionPass() { current_ = nullptr; }

  [[nodiscard]] static RegionPass* current() { return current_; }

  /// Notes a call of the template whose fingerprint is `kernel`. Throws WF_ERROR_ARGUMENT if the
  /// region's graph could not hold it.
  void admit(const Backend& backend, cache::Key kernel, std::span<const wf_arg> args);
  [[nodiscard]] const Trace& trace() const { return trace_; }

  Recording* const recording;

 private:
  static inline thread_local RegionPass* current_ = nullptr;
  const Backend& backend_;
  Trace trace_;
};

}  // namespace warpfit::core
