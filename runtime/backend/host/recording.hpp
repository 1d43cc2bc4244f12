#pragma once

#include <deque>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "runtime/backend/backend.hpp"

namespace warpfit::core::host {

/// The host's graph: a list of steps to run again.
class Recording final : public Graph {
 public:
  explicit Recording(Backend& backend) : backend_(backend) {}
  Recording(const Recording&) = delete;
  Recording& operator=(const Recording&) = delete;
  ~Recording() override;

  /// What this thread is capturing for `backend`, or null.
  static Recording* active(const Backend& backend);
  /// Makes this the active recording while `body` runs.
  void capture(const std::function<void(Stream)>& body);

  void add_launch(const Launch& launch);
  void add_foreign(std::function<void()> step) { steps_.push_back(std::move(step)); }
  /// Memory that lives as long as the recording.
  void* borrow(size_t bytes);
  [[nodiscard]] bool has_lent(const void* data) const;

  void rebind(size_t index, const Launch& launch) override;
  void replay(Stream stream) override;
  [[nodiscard]] bool has_foreign_work() const override { return steps_.size() > nodes_.size(); }

 private:
  /// A launch with all that it refers to.
  struct Node {
    Launch launch;
    std::vector<uint64_t> params;
    std::vector<Pointer> pointers;
    std::deque<std::string> names;
  };

  Backend& backend_;
  std::deque<Node> nodes_;
  std::vector<std::function<void()>> steps_;
  std::vector<void*> lent_;
};

}  // namespace warpfit::core::host
