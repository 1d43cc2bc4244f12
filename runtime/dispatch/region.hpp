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

  Region(std::shared_ptr<Runtime> runtime, wf_device device, size_t max_layouts = 16);

  /// `identity` tells one body from another.
  void run(std::span<const wf_tensor> tensors, const Body& body, intptr_t identity, Stream stream);
  /// Forgets every graph.
  void reset();

 private:
  struct Layout {
    std::vector<int64_t> signature;
    std::unique_ptr<Recording> recording;
    std::optional<Trace> trace;  ///< Of the last run that called the body.
    bool has_varying_scalars = false;
  };

  void describe(std::span<const wf_tensor> tensors, intptr_t identity);
  void capture(Layout& layout, const Body& body, Stream stream);
  void replay(Recording& recording, Stream stream);
  Layout& recall_layout();

  std::shared_ptr<Runtime> runtime_;
  wf_device device_;
  Backend& backend_;
  size_t max_layouts_;
  ForkFreedMutex mutex_;
  std::list<Layout> layouts_;  ///< The most recently used first.
  // Of the current run. Members, so that a replay allocates nothing.
  std::vector<int64_t> signature_;
  std::vector<Span> spans_;
};

}  // namespace warpfit::core
