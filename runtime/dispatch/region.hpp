#pragma once

#include <functional>
#include <list>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <vector>

#include "runtime/dispatch/recording.hpp"
#include "runtime/dispatch/runtime.hpp"
#include "runtime/support/fork.hpp"

namespace warpfit::core {

/// A body of calls that is replayed as a graph, with one graph for each layout of its tensors.
class Region {
 public:
  using Body = std::function<void(Stream)>;

  Region(std::shared_ptr<Runtime> runtime, wf_device device);

  /// `identity` tells one body from another.
  void run(std::span<const wf_tensor> tensors, const Body& body, intptr_t identity, Stream stream);
  /// Forgets every graph.
  void reset();

 private:
  /// A body as a graph, with the workspace that it uses.
  class Capture final : Queue {
   public:
    Capture(Backend& backend, Counters& counters, std::span<const Span> tensors, const Body& body);
    Capture(const Capture&) = delete;
    Capture& operator=(const Capture&) = delete;

    [[nodiscard]] bool move_to(std::span<const Span> tensors) {
      return recording_.move_to(tensors);
    }
    void replay(Stream stream) { replayer_.replay(recording_, stream); }
    [[nodiscard]] const Trace& trace() const { return trace_; }

   private:
    void* workspace(size_t bytes) override;
    void submit(const Launch& launch) override { backend_.launch(launch, stream_); }

    Backend& backend_;
    Stream stream_ = nullptr;         ///< The one that is captured.
    std::vector<Buffer> workspaces_;  ///< Calls run in turn, so they share the largest so far.
    Trace trace_;
    Recording recording_;
    Replayer replayer_;
  };

  struct Layout {
    std::vector<int64_t> signature;
    std::unique_ptr<Capture> capture;
    std::optional<Trace> trace;  ///< Of the last run that called the body.
    bool has_varying_scalars = false;
  };

  void describe(std::span<const wf_tensor> tensors, intptr_t identity);
  void capture(Layout& layout, const Body& body, Stream stream);
  Layout& recall_layout();

  std::shared_ptr<Runtime> runtime_;
  wf_device device_;
  Backend& backend_;
  ForkFreedMutex mutex_;
  std::list<Layout> layouts_;  ///< The most recently used first.
  // Of the current run. Members, so that a replay allocates nothing.
  std::vector<int64_t> signature_;
  std::vector<Span> spans_;
};

}  // namespace warpfit::core
