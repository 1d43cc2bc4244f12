#pragma once

#include <array>
#include <boost/context/detail/fcontext.hpp>
#include <cstdint>
#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

#include "runtime/backend/backend.hpp"
#include "runtime/backend/host/plugin/barriers.hpp"
#include "runtime/backend/host/plugin/copy_engine.hpp"
#include "runtime/backend/host/plugin/guarded_memory.hpp"
#include "runtime/backend/host/plugin/shared_memory.hpp"
#include "runtime/backend/host/plugin/tensor_cores.hpp"

namespace warpfit::core::host {

using Index = std::array<uint32_t, 3>;

/// How to run a launch. Emulation makes two passes that differ in all of this.
struct Pass {
  bool checked = false;
  bool threads_reversed = false;
  bool blocks_reversed = false;
  Edge edge = Edge::kStart;
};

/// Why a launch stopped.
struct Fault {
  std::string place;  ///< The kernel, block and thread.
  std::string cause;
  std::optional<const void*> address;
};

/// What atomics and fences showed of how far a kernel's results may depend on its order of running.
struct Ordering {
  bool between_blocks = false;
  bool within_blocks = false;
};

/// Runs clusters on one system thread, one at a time, with a fiber for each CUDA thread.
///
/// The first thread that can run always does. So every warp gets as far ahead of the next as the
/// barriers let it, which lock step would not, and a barrier that is missing shows.
class Worker {
 public:
  static constexpr unsigned kWarpSize = 32;

  static Worker& of_this_thread();
  /// The worker of the kernel that calls.
  static Worker& current() { return *current_; }

  /// Runs the clusters [first, last), or those up to a fault.
  std::optional<Fault> run(const Launch& launch, uint64_t first, uint64_t last, const Pass& pass);
  /// Known only after a checked pass.
  [[nodiscard]] Ordering ordering() const { return ordering_; }
  /// Where a stray address lies, if that is near shared memory or a stack.
  [[nodiscard]] std::optional<std::string> locate(const void* address) const;
  [[nodiscard]] bool is_in_kernel() const { return thread_ != nullptr; }

  // The rest is for the running kernel.

  [[nodiscard]] const Launch& launch() const { return *launch_; }
  [[nodiscard]] const Index& thread_index() const { return thread_->index; }
  [[nodiscard]] const Index& block_index() const { return blocks_[thread_->rank].index; }
  [[nodiscard]] unsigned rank() const { return thread_->rank; }
  [[nodiscard]] unsigned lane() const { return thread_->lane; }
  [[nodiscard]] uint32_t live_lanes() const { return warps_[thread_->warp].live; }
  [[nodiscard]] size_t warp_in_block() const { return thread_->warp % warps_per_block_; }
  /// Tells the running thread from the others of its cluster.
  [[nodiscard]] size_t thread_number() const { return thread_ - threads_.data(); }

  void* shared(const void* key, size_t bytes, size_t alignment);
  /// The launch's dynamic shared memory. Whoever asks first decides its alignment.
  void* dynamic_shared(size_t alignment) { return shared(this, launch_->shared_bytes, alignment); }
  /// The same, aligned for swizzled tiles. The addresses in wgmma's descriptors count from here.
  uint8_t* aligned_shared() { return static_cast<uint8_t*>(dynamic_shared(1024)); }
  void* map_shared(const void* address, unsigned rank);

  /// Returns how many of the block's threads voted true.
  unsigned sync_block(bool vote, unsigned line);
  void sync_cluster();
  /// What `value` was in the lane `source`, once all lanes of `mask` have called.
  uint64_t shuffle(uint32_t mask, uint64_t value, unsigned source);
  uint32_t ballot(uint32_t mask, bool vote);
  /// Lets every other thread go first, as a loop that waits for one of them must.
  void yield();
  /// Lets a thread go on that the caller has woken, if that comes first in the pass's order.
  void give_way() { switch_threads(); }
  /// Waits until `signal` is called with the same address.
  void sleep_on(const void* event);
  void signal(const void* event);

  /// Notes an atomic whose effect depends on its turn or, without an address, a fence.
  void note_ordering(const void* address);
  /// Ends the launch. The fibers are dropped where they stand: kernels own nothing.
  [[noreturn]] void stop(const char* cause, std::optional<const void*> address = std::nullopt);

  Barriers barriers{*this};
  CopyEngine copy_engine{*this};
  TensorCores tensor_cores{*this};

 private:
  using Context = boost::context::detail::fcontext_t;
  using Transfer = boost::context::detail::transfer_t;

  struct Thread {
    Context context;
    Index index;
    unsigned rank, warp, lane;
    // What it brings to a meeting of its warp, and what it takes away.
    uint32_t mask, votes;
    unsigned source;
    uint64_t sent, received;
    const void* event;  ///< That it sleeps on.
  };
  /// Sets of lanes. A live lane is in just one of the others.
  struct Warp {
    uint32_t live, ready, meeting, at_block_barrier, at_cluster_barrier, yielded, sleeping;
  };
  struct Block {
    Index index;
    unsigned live, arrived, votes, last_votes;
    unsigned line;  ///< Of the barrier that its threads are arriving at.
  };

  void lay_out_threads();
  bool next_cluster();
  void start_threads();
  static void thread_main(Transfer from) noexcept;
  void finish_thread();

  Thread* pick_thread();
  void switch_threads();
  [[noreturn]] void stop_in_deadlock();
  void wait_in(uint32_t Warp::* set);
  void wake(uint32_t Warp::* set, size_t first_warp, size_t warps);
  void meet(uint32_t mask, uint64_t value, unsigned source);
  void try_end_meeting(unsigned warp, uint32_t mask);
  void try_open_barriers(unsigned rank);
  [[nodiscard]] Fault describe_fault() const;

  static inline thread_local constinit Worker* current_ = nullptr;

  const Launch* launch_ = nullptr;
  Pass pass_;
  uint64_t first_ = 0, last_ = 0;  ///< The clusters that are yet to start.
  size_t warps_per_block_ = 0;
  bool alone_ = false;  ///< A cluster has one thread.

  std::vector<GuardedMemory> stacks_;
  GuardedMemory large_stack_;
  SharedMemory shared_;
  std::vector<Thread> threads_;  ///< kWarpSize for each warp, full or not.
  std::vector<Warp> warps_;
  std::vector<Block> blocks_;
  unsigned live_ = 0, at_cluster_barrier_ = 0;
  size_t turn_ = 0;  ///< No warp before this one in the pass's order is ready.

  Thread* thread_ = nullptr;
  Context home_ = nullptr;
  const Thread* culprit_ = nullptr;
  const char* cause_ = nullptr;
  std::optional<const void*> address_;

  Ordering ordering_;
  std::unordered_map<const void*, const Thread*> atomic_users_;
};

}  // namespace warpfit::core::host
