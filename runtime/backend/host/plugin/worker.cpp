#include "runtime/backend/host/plugin/worker.hpp"

#include <fmt/format.h>

#include <bit>
#include <exception>
#include <utility>

#include "runtime/backend/host/plugin/linker.hpp"

namespace warpfit::core::host {
namespace {

// Boost's public fiber unwinds its stack when it is dropped, and a kernel has no unwind tables.
using boost::context::detail::jump_fcontext;
using boost::context::detail::make_fcontext;

constexpr size_t kStackBytes = size_t{640} << 10;      // A GPU thread can have 512 KiB.
constexpr size_t kLargeStackBytes = size_t{64} << 20;  // A thread alone does a whole block's work.
constexpr size_t kStackGuardBytes = size_t{64} << 10;
constexpr size_t kCacheLine = 64;

const Kernel& kernel_of(const Launch& launch) {
  return *static_cast<const Kernel*>(launch.function.handle);
}

template <typename Visit>
void for_each_lane(uint32_t lanes, const Visit& visit) {
  for (; lanes != 0; lanes &= lanes - 1) visit(static_cast<unsigned>(std::countr_zero(lanes)));
}

}  // namespace

Worker& Worker::of_this_thread() {
  thread_local Worker worker;
  current_ = &worker;
  return worker;
}

// ---- Starting and ending ----

std::optional<Fault> Worker::run(const Launch& launch, uint64_t first, uint64_t last,
                                 const Pass& pass) {
  launch_ = &launch;
  pass_ = pass;
  first_ = first;
  last_ = last;
  cause_ = nullptr;
  ordering_ = {};
  shared_.reset(launch.cluster, pass.edge);
  lay_out_threads();
  while (next_cluster()) {
    start_threads();
    thread_ = pick_thread();
    jump_fcontext(thread_->context, &home_);
    if (cause_ != nullptr) return describe_fault();
  }
  return std::nullopt;
}

void Worker::lay_out_threads() {
  const auto [width, height, depth] = launch_->block;
  const unsigned size = width * height * depth;
  const unsigned count = size * launch_->cluster;
  alone_ = count == 1;
  warps_per_block_ = (size + kWarpSize - 1) / kWarpSize;
  blocks_.resize(launch_->cluster);
  warps_.resize(blocks_.size() * warps_per_block_);
  threads_.resize(warps_.size() * kWarpSize);
  for (unsigned rank = 0; rank < launch_->cluster; ++rank) {
    for (unsigned i = 0; i < size; ++i) {
      const auto warp = static_cast<unsigned>(rank * warps_per_block_ + i / kWarpSize);
      Thread& thread = threads_[warp * kWarpSize + i % kWarpSize];
      thread.index = {i % width, i / width % height, i / width / height};
      thread.rank = rank;
      thread.warp = warp;
      thread.lane = i % kWarpSize;
    }
  }
  if (alone_ && large_stack_.size() == 0) large_stack_ = {kLargeStackBytes, kStackGuardBytes};
  while (!alone_ && stacks_.size() < count) stacks_.emplace_back(kStackBytes, kStackGuardBytes);
}

bool Worker::next_cluster() {
  if (first_ == last_) return false;
  const uint64_t first_block = (pass_.blocks_reversed ? --last_ : first_++) * launch_->cluster;
  const uint64_t row = first_block / launch_->grid[0];
  for (unsigned rank = 0; rank < launch_->cluster; ++rank) {
    blocks_[rank].index = {static_cast<uint32_t>(first_block % launch_->grid[0] + rank),
                           static_cast<uint32_t>(row % launch_->grid[1]),
                           static_cast<uint32_t>(row / launch_->grid[1])};
  }
  return true;
}

void Worker::start_threads() {
  const unsigned size = launch_->block[0] * launch_->block[1] * launch_->block[2];
  std::fill(warps_.begin(), warps_.end(), Warp{});
  live_ = 0;
  for (unsigned rank = 0; rank < launch_->cluster; ++rank) {
    blocks_[rank] = {blocks_[rank].index, size, 0, 0, 0, 0};
    for (unsigned i = 0; i < size; ++i, ++live_) {
      Thread& thread = threads_[rank * warps_per_block_ * kWarpSize + i];
      const GuardedMemory& stack = alone_ ? large_stack_ : stacks_[live_];
      // Stacks that all began at a page's end would fight for the same few sets of the cache.
      const size_t stagger = size_t{thread.lane} * 2 * kCacheLine;
      thread.context = make_fcontext(stack.end() - stagger, stack.size() - stagger, &thread_main);
      Warp& warp = warps_[thread.warp];
      warp.ready = warp.live |= 1U << thread.lane;
    }
  }
  at_cluster_barrier_ = 0;
  turn_ = 0;
  if (!atomic_users_.empty()) atomic_users_.clear();
  barriers.reset();
  copy_engine.reset(!pass_.threads_reversed);
  tensor_cores.reset();
}

void Worker::thread_main(Transfer from) noexcept {
  *static_cast<Context*>(from.data) = from.fctx;
  Worker& worker = current();
  const Launch& launch = *worker.launch_;
  // Blocks of one thread need no fiber each: they are plain calls.
  const bool plain = worker.alone_ && !worker.pass_.checked;
  do {
    kernel_of(launch).entry(launch.params.data());
  } while (plain && worker.next_cluster());
  worker.finish_thread();
}

// A thread that has returned counts as present at every barrier and meeting.
void Worker::finish_thread() {
  const Thread& thread = *thread_;
  copy_engine.check_end(blocks_[thread.rank].live == 1);
  tensor_cores.check_end();
  Warp& warp = warps_[thread.warp];
  warp.ready &= warp.live &= ~(1U << thread.lane);
  --live_;
  if (--blocks_[thread.rank].live == 0 && pass_.checked) shared_.poison(thread.rank);
  for_each_lane(warp.meeting, [&](unsigned lane) {
    try_end_meeting(thread.warp, threads_[thread.warp * kWarpSize + lane].mask);
  });
  try_open_barriers(thread.rank);
  if (live_ == 0) stop(nullptr);
  switch_threads();
}

void Worker::stop(const char* cause, std::optional<const void*> address) {
  cause_ = cause;
  address_ = address;
  culprit_ = std::exchange(thread_, nullptr);
  jump_fcontext(home_, nullptr);
  __builtin_unreachable();
}

Fault Worker::describe_fault() const {
  const auto text = [](const Index& index) {
    if (index[1] == 0 && index[2] == 0) return std::to_string(index[0]);
    return fmt::format("({}, {}, {})", index[0], index[1], index[2]);
  };
  return {fmt::format("{}, block {}, thread {}", kernel_of(*launch_).name,
                      text(blocks_[culprit_->rank].index), text(culprit_->index)),
          cause_, address_};
}

std::optional<std::string> Worker::locate(const void* address) const {
  bool on_stack = large_stack_.surrounds(address);
  for (const GuardedMemory& stack : stacks_) on_stack |= stack.surrounds(address);
  return on_stack ? "a thread's stack or its edge" : shared_.locate(address);
}

// ---- Taking turns ----

Worker::Thread* Worker::pick_thread() {
  for (; turn_ < warps_.size(); ++turn_) {
    const size_t warp = pass_.threads_reversed ? warps_.size() - 1 - turn_ : turn_;
    const uint32_t ready = warps_[warp].ready;
    if (ready == 0) continue;
    const unsigned lane =
        pass_.threads_reversed ? kWarpSize - 1 - std::countl_zero(ready) : std::countr_zero(ready);
    return &threads_[warp * kWarpSize + lane];
  }
  return nullptr;
}

void Worker::switch_threads() {
  Thread* next = pick_thread();
  while (next == nullptr && copy_engine.end_oldest_load()) next = pick_thread();
  if (next == nullptr) {
    wake(&Warp::yielded, 0, warps_.size());
    next = pick_thread();
  }
  if (next == nullptr) stop_in_deadlock();
  if (next == thread_) return;
  // Only the fiber that is switched to learns where this one can be resumed, so it stores that.
  const Transfer from = jump_fcontext(next->context, &std::exchange(thread_, next)->context);
  *static_cast<Context*>(from.data) = from.fctx;
}

void Worker::stop_in_deadlock() {
  for (size_t warp = 0; warp < warps_.size(); ++warp) {
    if (warps_[warp].sleeping == 0) continue;
    thread_ = &threads_[warp * kWarpSize + std::countr_zero(warps_[warp].sleeping)];
    stop(
        "deadlock: it waits for a barrier that nothing will complete. A phase, a count of arrivals "
        "or a count of bytes is wrong");
  }
  stop(
      "deadlock: the threads that are left wait at different barriers, or shuffle with different "
      "masks");
}

void Worker::wait_in(uint32_t Warp::* set) {
  Warp& warp = warps_[thread_->warp];
  warp.ready &= ~(1U << thread_->lane);
  warp.*set |= 1U << thread_->lane;
}

void Worker::wake(uint32_t Warp::* set, size_t first_warp, size_t warps) {
  for (Warp& warp : std::span(warps_).subspan(first_warp, warps)) {
    warp.ready |= std::exchange(warp.*set, 0);
  }
  turn_ = 0;
}

void Worker::yield() {
  wait_in(&Warp::yielded);
  switch_threads();
}

void Worker::sleep_on(const void* event) {
  thread_->event = event;
  wait_in(&Warp::sleeping);
  switch_threads();
}

void Worker::signal(const void* event) {
  for (size_t index = 0; index < warps_.size(); ++index) {
    Warp& warp = warps_[index];
    for_each_lane(warp.sleeping, [&](unsigned lane) {
      if (threads_[index * kWarpSize + lane].event != event) return;
      warp.sleeping &= ~(1U << lane);
      warp.ready |= 1U << lane;
    });
  }
  turn_ = 0;
}

// ---- Barriers ----

unsigned Worker::sync_block(bool vote, unsigned line) {
  Block& block = blocks_[thread_->rank];
  if (block.arrived++ == 0) block.line = line;
  if (block.line != line && pass_.checked) {
    stop("divergent barrier: the threads of a block wait at different __syncthreads()");
  }
  block.votes += vote ? 1 : 0;
  wait_in(&Warp::at_block_barrier);
  try_open_barriers(thread_->rank);
  switch_threads();
  return block.last_votes;
}

void Worker::sync_cluster() {
  ++at_cluster_barrier_;
  wait_in(&Warp::at_cluster_barrier);
  try_open_barriers(thread_->rank);
  switch_threads();
}

void Worker::try_open_barriers(unsigned rank) {
  Block& block = blocks_[rank];
  if (block.arrived == block.live && block.live > 0) {
    block.arrived = 0;
    block.last_votes = std::exchange(block.votes, 0);
    wake(&Warp::at_block_barrier, rank * warps_per_block_, warps_per_block_);
  }
  if (at_cluster_barrier_ == live_ && live_ > 0) {
    at_cluster_barrier_ = 0;
    wake(&Warp::at_cluster_barrier, 0, warps_.size());
  }
}

// ---- Meetings of a warp's lanes ----

uint64_t Worker::shuffle(uint32_t mask, uint64_t value, unsigned source) {
  meet(mask, value, source);
  return thread_->received;
}

uint32_t Worker::ballot(uint32_t mask, bool vote) {
  meet(mask, vote ? 1 : 0, thread_->lane);
  return thread_->votes;
}

void Worker::meet(uint32_t mask, uint64_t value, unsigned source) {
  Thread& thread = *thread_;
  if ((mask >> thread.lane & 1) == 0) stop("the mask of a warp operation leaves out its own lane");
  thread.mask = mask;
  thread.sent = value;
  thread.source = source % kWarpSize;
  wait_in(&Warp::meeting);
  try_end_meeting(thread.warp, mask);
  switch_threads();
}

void Worker::try_end_meeting(unsigned warp_index, uint32_t mask) {
  Warp& warp = warps_[warp_index];
  const uint32_t present = mask & warp.live;
  if ((present & ~warp.meeting) != 0) return;

  Thread* const lanes = &threads_[size_t{warp_index} * kWarpSize];
  bool same_meeting = true;
  uint32_t votes = 0;
  for_each_lane(present, [&](unsigned lane) {
    same_meeting &= lanes[lane].mask == mask;
    votes |= static_cast<uint32_t>(lanes[lane].sent != 0) << lane;
  });
  if (!same_meeting) return;
  for_each_lane(present, [&](unsigned lane) {
    const unsigned source = lanes[lane].source;
    // What an absent lane gives is undefined, so it is a NaN here.
    lanes[lane].received = (present >> source & 1) != 0 ? lanes[source].sent : ~uint64_t{0};
    lanes[lane].votes = votes;
  });
  warp.meeting &= ~present;
  warp.ready |= present;
}

// ---- Memory ----

void* Worker::shared(const void* key, size_t bytes, size_t alignment) {
  try {
    return shared_.find(key, bytes, alignment, thread_->rank);
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): a handler must not be left.
  }
  stop("cannot allocate shared memory");
}

void* Worker::map_shared(const void* address, unsigned rank) {
  if (rank >= blocks_.size()) stop("maps the shared memory of a block outside its cluster");
  if (blocks_[rank].live == 0) stop("maps the shared memory of a block that has ended");
  void* mapped = shared_.map(address, thread_->rank, rank);
  if (mapped == nullptr) stop("maps what is not its own shared memory", address);
  return mapped;
}

void Worker::note_ordering(const void* address) {
  ordering_.between_blocks = true;
  if (address == nullptr || ordering_.within_blocks) return;
  ordering_.within_blocks = atomic_users_.try_emplace(address, thread_).first->second != thread_;
}

}  // namespace warpfit::core::host
