#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <map>
#include <unordered_map>
#include <vector>

namespace warpfit::core::host {

class Worker;

/// One thread's part of a wgmma.m64nNk16, as lib/wgmma.cuh passes it.
struct Wgmma {
  float* sums;
  const uint32_t* a_registers;  ///< Null if A is in shared memory.
  uint64_t a, b;                ///< The hardware's descriptors.
  int columns;
  bool is_bf16, is_a_mn_major, is_b_mn_major, adds;
};

/// The running cluster's asynchronous products.
///
/// A product reads shared memory only when its thread waits for it, and its registers hold NaN
/// until then. So a stage that is released too early shows, and so does a wait that is missing.
class TensorCores {
 public:
  explicit TensorCores(Worker& worker) : worker_(worker) {}

  void reset();

  void start(const Wgmma& instruction);
  void commit();
  /// For all of the running warp's groups but the newest `pending`.
  void wait(size_t pending);
  /// Stops the launch if the running thread, which is about to end, leaves a product behind.
  void check_end();

 private:
  static constexpr int kDepth = 16;
  using Row = std::array<float, kDepth>;

  struct Product {
    Wgmma instruction;
    std::array<Row, 2> a;  ///< The thread's two rows, if they came in registers.
  };
  /// What the registers of an accumulator stand for, while products write them.
  struct Accumulator {
    std::vector<float> sums;
    int products = 0;
  };
  struct Queue {
    std::deque<std::vector<Product>> groups;
    std::vector<Product> open;
    std::map<float*, Accumulator> accumulators;
  };

  void check_operands(const Wgmma& instruction);
  [[nodiscard]] uint8_t* start_of(uint64_t descriptor) const;
  [[nodiscard]] Row read_row(uint64_t descriptor, bool is_mn_major, bool is_bf16, size_t row) const;
  void finish(Product& product, Queue& queue);

  Worker& worker_;
  std::unordered_map<size_t, Queue> queues_;  ///< By thread.
};

}  // namespace warpfit::core::host
