#pragma once

#include <map>
#include <memory>
#include <span>
#include <vector>

#include "runtime/dispatch/region.hpp"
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
class Session {
 public:
  /// Whether a run's lengths are likely to come again, and so are worth a graph.
  enum class Use : uint8_t { kOnce, kRepeated };

  Session(std::shared_ptr<Model> model, const wf_session_options& options);

  [[nodiscard]] Model& model() const { return *model_; }
  [[nodiscard]] const wf_session_options& options() const { return options_; }

  void run(std::span<const wf_binding> bindings);
  /// `addresses` is the model's, with those of the ports filled in.
  void run(const Scope& lengths, std::vector<std::byte*> addresses, Use use);

 private:
  struct Known {
    Schedule schedule;
    intptr_t serial;
    intptr_t last_use = 0;
    bool is_loaded = false;
  };

  Known& recall(const Scope& lengths);
  void load_kernels(const Schedule& schedule, std::span<std::byte* const> addresses);
  void call_steps(const Schedule& schedule, std::span<std::byte* const> addresses, Stream stream);

  std::shared_ptr<Model> model_;
  const wf_session_options options_;
  Room scratch_;
  Region region_;
  std::map<std::vector<int64_t>, Known> known_;
  intptr_t runs_ = 0;
};

}  // namespace warpfit::core
