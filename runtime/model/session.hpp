#pragma once

#include <map>
#include <memory>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "runtime/dispatch/recording.hpp"
#include "runtime/model/model.hpp"
#include "runtime/model/schedule.hpp"

namespace warpfit::core {

/// A block from the session's allocator, which grows when more is needed.
class Room {
 public:
  Room(Backend& backend, const wf_session_options& options)
      : backend_(backend), options_(options) {}
  Room(const Room&) = delete;
  Room& operator=(const Room&) = delete;
  ~Room();

  /// What it held is lost if it grows.
  [[nodiscard]] std::byte* at_least(int64_t bytes);

 private:
  void grow(int64_t bytes);
  void release(void* data) noexcept;

  Backend& backend_;
  const wf_session_options& options_;
  void* data_ = nullptr;
  int64_t bytes_ = 0;
  bool is_captured_ = false;
  std::vector<void*> kept_;  ///< Outgrown, but in a graph of the caller's.
};

/// One thread's use of a model: its stream, its scratch memory and its graphs.
///
/// A bucket is all the lengths that launch the same kernels in the same order, and has one graph.
/// Each set of lengths has only a recording, from which the graph takes its grids and parameters.
class Session {
 public:
  /// kOnce is for a run that someone waits for, at lengths that are unlikely to come again. A graph
  /// would start only when its kernels were tuned and all its nodes rewritten, where plain calls
  /// keep to the tuning budget, and the device runs each while the host prepares the next.
  enum class Use : uint8_t { kOnce, kRepeated };

  Session(std::shared_ptr<Model> model, const wf_session_options& options);

  [[nodiscard]] Model& model() const { return *model_; }
  [[nodiscard]] const wf_session_options& options() const { return options_; }

  void run(std::span<const wf_binding> bindings);
  /// `addresses` is the model's, with those of the ports filled in.
  void run(const Scope& lengths, std::vector<std::byte*> addresses, Use use);

 private:
  struct Bucket {
    Replayer replayer;
    int64_t last_use = 0;  ///< 0 before its first run.
  };
  /// What is kept for one set of lengths.
  struct Known {
    Schedule schedule;
    std::vector<std::pair<size_t, int64_t>> ports;  ///< Each one's buffer and bytes.
    std::optional<Recording> recording;
    std::shared_ptr<Bucket> bucket;  ///< Of the recording.
    int64_t last_use = 0;
    bool is_loaded = false;
  };

  Known& recall(const Scope& lengths);
  /// Makes room for a run, and notes in `spans_` where its tensors lie. Returns the scratch memory.
  std::byte* lay_out(const Known& known, std::span<std::byte* const> addresses);
  void record(Known& known, std::span<std::byte* const> addresses);
  std::shared_ptr<Bucket> bucket_for(const Recording& recording);
  void launch(const Recording& recording, Bucket& bucket);
  void load_kernels(const Schedule& schedule, std::span<std::byte* const> addresses);
  void call_steps(Known& known, std::span<std::byte*> addresses);

  std::shared_ptr<Model> model_;
  const wf_session_options options_;
  Room scratch_;  ///< The schedule's buffers, and then a recording's workspace.
  std::map<std::vector<int64_t>, Known> known_;
  std::vector<std::shared_ptr<Bucket>> buckets_;
  std::vector<Span> spans_;  ///< Of the current run: the ports, the buffers and the workspace.
  int64_t runs_ = 0;
};

}  // namespace warpfit::core
