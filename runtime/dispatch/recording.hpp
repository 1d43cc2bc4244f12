#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "cache/key.hpp"
#include "runtime/plan/queue.hpp"
#include "runtime/plan/services.hpp"
#include "warpfit/warpfit.h"

namespace warpfit::core {

/// Where one of a recording's tensors lies.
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

/// A list of launches on the host, which knows the tensor that each of its addresses points into.
class Recording final : public Queue {
 public:
  /// Passes the launches on to `next`, which also gives the workspace. With none, nothing runs, and
  /// the calls share a workspace that begins where the last of `tensors` does, and moves with it.
  explicit Recording(std::span<const Span> tensors, Queue* next = nullptr);

  void* workspace(size_t bytes) override;
  void submit(const Launch& launch) override;

  /// Points the launches at tensors of the same layout. False if they cannot be moved there.
  [[nodiscard]] bool move_to(std::span<const Span> tensors);
  /// Makes move_to refuse all other places.
  void pin() { is_movable_ = false; }
  /// Launches the kernels one by one.
  void launch(Backend& backend, Stream stream) const;

  [[nodiscard]] size_t launches() const { return nodes_.size(); }
  /// The most that a call has asked for.
  [[nodiscard]] size_t workspace_bytes() const { return workspace_bytes_; }

 private:
  friend class Replayer;

  struct Binding {
    uint32_t word;
    size_t tensor;
  };
  struct Node {
    [[nodiscard]] Launch launch() const;

    Launch head;  ///< With empty spans, so that a node can be copied.
    std::vector<uint64_t> params;
    std::vector<Pointer> pointers;  ///< Their names last only as long as the template.
    std::vector<Binding> bindings;
  };

  Queue* next_;
  std::vector<Span> tensors_;
  std::vector<Node> nodes_;
  size_t workspace_bytes_ = 0;
  uint64_t version_;  ///< Never that of another recording, or of this one in another place.
  bool is_movable_ = true;
};

/// One graph, for every recording that launches the same kernels in the same order.
class Replayer {
 public:
  /// Until it is given a graph, it can only say which recordings it serves.
  Replayer(const Recording& recording, Counters& counters)
      : counters_(counters), nodes_(recording.nodes_) {}

  [[nodiscard]] bool serves(const Recording& recording) const;
  [[nodiscard]] bool has_graph() const { return graph_ != nullptr; }
  /// `graph` is a capture of the launches of `recording`.
  void adopt(std::unique_ptr<Graph> graph, const Recording& recording);
  /// Rewrites the nodes that differ from the last replay's, and launches the graph.
  void replay(const Recording& recording, Stream stream);

 private:
  void rewrite(const Recording& recording);

  Counters& counters_;
  std::vector<Recording::Node> nodes_;  ///< What the graph now holds.
  uint64_t version_ = 0;                ///< Of the recording that they equal, if any.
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
