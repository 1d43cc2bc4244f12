#pragma once

#include <pthread.h>

#include <atomic>
#include <cstdint>

// A forked child has one thread, and must not wait for the others.
namespace warpfit::core {

/// A mutex that a child finds free, for sections too long to keep a fork waiting. What it guards
/// must be fit for use at every moment.
class ForkFreedMutex {
 public:
  void lock() {
    const uint32_t ours = generation_;
    while (holder_.exchange(ours) == ours) holder_.wait(ours);
  }

  void unlock() {
    holder_ = 0;
    holder_.notify_one();
  }

 private:
  static inline std::atomic<uint32_t> generation_ = 1;  ///< One more in each child.
  static inline const int kHandler = pthread_atfork(nullptr, nullptr, [] { ++generation_; });

  std::atomic<uint32_t> holder_ = 0;  ///< The generation of the process that locked it.
};

/// Keeps a fork waiting while it lives, for calls into a library that has locks of its own. Threads
/// may hold one each, but none may hold two.
class ForkDelay {
 public:
  ForkDelay() {
    for (++holders_; const int forks = forks_; ++holders_) {
      leave(holders_);  // A fork waits only for the calls that have begun.
      forks_.wait(forks);
    }
  }
  ForkDelay(const ForkDelay&) = delete;
  ForkDelay& operator=(const ForkDelay&) = delete;
  ~ForkDelay() { leave(holders_); }

 private:
  static void leave(std::atomic<int>& count) {
    --count;
    count.notify_all();
  }

  static void prepare_fork() {
    ++forks_;
    while (const int holders = holders_) holders_.wait(holders);
  }

  static inline std::atomic<int> holders_ = 0;
  static inline std::atomic<int> forks_ = 0;
  static inline const int kHandlers =
      pthread_atfork(prepare_fork, [] { leave(forks_); }, [] { holders_ = forks_ = 0; });
};

}  // namespace warpfit::core
