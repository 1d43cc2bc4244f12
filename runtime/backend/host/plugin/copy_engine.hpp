#pragma once

#include <array>
#include <cstdint>
#include <deque>
#include <functional>
#include <unordered_map>
#include <vector>

#include "runtime/support/tensor_map.hpp"

namespace warpfit::core::host {

class Worker;

/// Where a byte of shared memory lies in a tile whose rows have `span` bytes, or 0 for no swizzle.
inline uint8_t* swizzled(uint8_t* plain, unsigned span) {
  const auto address = reinterpret_cast<uintptr_t>(plain);
  return span == 0 ? plain : reinterpret_cast<uint8_t*>(address ^ (address >> 3 & (span - 16)));
}

/// The running cluster's TMA copies.
///
/// In one pass a copy is over at once. In the other it ends as late as it can, and a load leaves
/// NaN until then. So a kernel that waits for the wrong thing has two results, or an error.
class CopyEngine {
 public:
  explicit CopyEngine(Worker& worker) : worker_(worker) {}

  void reset(bool is_late);

  /// `corner` starts with the innermost axis. `ranks` has a bit for each block of a multicast.
  void load_box(uint8_t* to, const TensorMapFields& map, const int* corner, const void* mbarrier,
                unsigned ranks);
  void load_bytes(uint8_t* to, const uint8_t* from, int bytes, const void* mbarrier);
  void store_box(const TensorMapFields& map, const int* corner, uint8_t* from);
  void add_floats(float* to, const float* from, int bytes);

  void commit_stores();
  /// For all of the running thread's groups of stores but the newest `pending`.
  void wait_for_stores(size_t pending);

  /// False if no load is under way.
  bool end_oldest_load();
  [[nodiscard]] bool is_loading(const uint8_t* address) const;
  /// Stops the launch if the running thread, which is about to end, leaves a copy behind.
  void check_end(bool is_last_of_block);

 private:
  using Copy = std::function<void()>;
  struct Load {
    uint8_t* to;
    int bytes;
    unsigned rank;
    const void* mbarrier;
    Copy copy;
  };
  struct Stores {
    std::deque<std::vector<Copy>> groups;
    std::vector<Copy> open;
  };

  void check_box(const TensorMapFields& map, const int* corner, const uint8_t* shared);
  void check_run(const void* global, const void* shared, int bytes);
  void start_load(Load load);
  void start_store(Copy copy);

  Worker& worker_;
  bool is_late_ = false;
  std::deque<Load> loads_;
  std::unordered_map<size_t, Stores> stores_;  ///< By thread.
};

}  // namespace warpfit::core::host
