#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <vector>

#include "runtime/plan/queue.hpp"
#include "warpfit/warpfit.h"

namespace warpfit::core {

/// All of a call's arguments but its tensors' addresses, of which only the alignment counts.
class CallSignature {
 public:
  /// `owner` is a number that no other template ever has.
  CallSignature(uint64_t owner, std::span<const wf_arg> args);

  /// Empty if the call has lists, or is too long or too strange to be worth remembering.
  [[nodiscard]] std::span<const int64_t> words() const { return {words_.data(), size_}; }

 private:
  std::array<int64_t, 128> words_;
  size_t size_ = 0;
};

/// The launches of an earlier call, for the next with the same signature, which then need not be
/// checked and worked out again.
///
/// Each thread has its own few, so that they need no lock and cannot grow.
class Shortcut {
 public:
  /// The one place where this thread keeps a shortcut for the signature; null if it has none.
  [[nodiscard]] static Shortcut* slot_for(const CallSignature& signature);

  [[nodiscard]] bool matches(const CallSignature& signature) const;
  [[nodiscard]] Backend& backend() const { return *backend_; }
  void run(std::span<const wf_arg> args, Queue& queue);

  /// Passes a call's work on to a queue, and makes a shortcut of it if it all goes through.
  class Learner final : public Queue {
   public:
    Learner(Shortcut& shortcut, Backend& backend, Queue& queue);
    Learner(const Learner&) = delete;
    Learner& operator=(const Learner&) = delete;
    ~Learner() { shortcut_.in_use_ = false; }

    void* workspace(size_t bytes) override;
    void submit(const Launch& launch) override;
    void finish(const CallSignature& signature);

   private:
    Shortcut& shortcut_;
    Queue& queue_;
  };

 private:
  struct Step {
    Launch launch;  ///< Its spans lie in the vectors below, from these places on.
    size_t first_word;
    size_t first_pointer;
  };

  std::vector<int64_t> signature_;
  Backend* backend_ = nullptr;
  std::vector<Step> steps_;
  std::vector<uint64_t> words_;
  std::vector<Pointer> pointers_;
  size_t workspace_bytes_ = 0;
  uintptr_t workspace_ = 0;  ///< The address that `words_` now hold for it.
  bool in_use_ = false;      ///< A caller's allocator may itself make a call.
};

}  // namespace warpfit::core
