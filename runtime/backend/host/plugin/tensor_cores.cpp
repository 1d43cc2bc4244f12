#include "runtime/backend/host/plugin/tensor_cores.hpp"

#include <algorithm>
#include <bit>
#include <cstring>
#include <numeric>
#include <utility>

#include "runtime/backend/host/plugin/worker.hpp"

namespace warpfit::core::host {
namespace {

float widen(uint32_t bits, bool is_bf16) {
  if (is_bf16) return std::bit_cast<float>(bits << 16);
  const uint32_t moved = (bits & 0x8000) << 16 | (bits & 0x7fff) << 13;
  if ((bits & 0x7c00) == 0x7c00) return std::bit_cast<float>(moved | 0x7f800000);
  return std::bit_cast<float>(moved) * 0x1p112F;
}

/// A descriptor has 14 bits for each of its offsets, in units of 16 bytes.
size_t bytes_at(uint64_t descriptor, int bit) { return (descriptor >> bit & 0x3fff) * 16; }

}  // namespace

void TensorCores::reset() {
  if (!queues_.empty()) queues_.clear();
}

uint8_t* TensorCores::start_of(uint64_t descriptor) const {
  return worker_.aligned_shared() + bytes_at(descriptor, 0);
}

void TensorCores::check_operands(const Wgmma& instruction) {
  const auto check = [&](uint64_t descriptor) {
    if (descriptor >> 62 == 0) worker_.stop("only swizzled operands of wgmma are emulated");
    if (worker_.copy_engine.is_loading(start_of(descriptor))) {
      worker_.stop("wrong phase, or an early release: wgmma reads what a TMA load is writing,",
                   start_of(descriptor));
    }
  };
  if (instruction.a_registers == nullptr) check(instruction.a);
  check(instruction.b);
}

void TensorCores::start(const Wgmma& instruction) {
  check_operands(instruction);
  Product product{instruction, {}};
  for (unsigned i = 0; instruction.a_registers != nullptr && i < 8; ++i) {
    // Word w of lane 4g + t has row g + 8 (w % 2), in columns 8 (w / 2) + 2t and the next.
    const size_t row = i / 4, t = i % 4;
    const uint32_t* own = instruction.a_registers + row;
    const uint64_t words =
        worker_.shuffle(~0U, uint64_t{own[2]} << 32 | own[0], worker_.lane() / 4 * 4 + t);
    for (size_t k = 0; k < 4; ++k)
      product.a[row][k / 2 * 8 + 2 * t + k % 2] =
          widen(words >> 16 * k & 0xffff, instruction.is_bf16);
  }
  Queue& queue = queues_[worker_.thread_number()];
  Accumulator& accumulator = queue.accumulators[instruction.sums];
  if (accumulator.products++ == 0) {
    accumulator.sums.assign(instruction.sums, instruction.sums + instruction.columns / 2);
    std::memset(instruction.sums, kPoison, accumulator.sums.size() * sizeof(float));
  }
  queue.open.push_back(product);
}

void TensorCores::commit() {
  Queue& queue = queues_[worker_.thread_number()];
  queue.groups.push_back(std::exchange(queue.open, {}));
}

void TensorCores::wait(size_t pending) {
  Queue& queue = queues_[worker_.thread_number()];
  for (; queue.groups.size() > pending; queue.groups.pop_front()) {
    for (Product& product : queue.groups.front()) finish(product, queue);
  }
  worker_.ballot(~0U, false);
}

TensorCores::Row TensorCores::read_row(uint64_t descriptor, bool is_mn_major, bool is_bf16,
                                       size_t row) const {
  const size_t span = size_t{256} >> (descriptor >> 62);
  const size_t leading = bytes_at(descriptor, 16), stride = bytes_at(descriptor, 32);
  uint8_t* start = start_of(descriptor) + (is_mn_major ? 2 * row / span * leading + 2 * row % span
                                                       : row / 8 * stride + row % 8 * span);
  Row values;
  for (size_t k = 0; k < values.size(); ++k) {
    uint16_t bits = 0;
    const size_t step = is_mn_major ? k / 8 * stride + k % 8 * span : 2 * k;
    std::memcpy(&bits, swizzled(start + step, span), sizeof(bits));
    values[k] = widen(bits, is_bf16);
  }
  return values;
}

void TensorCores::finish(Product& product, Queue& queue) {
  const Wgmma& op = product.instruction;
  check_operands(op);
  const size_t first_row = worker_.warp_in_block() % 4 * 16 + worker_.lane() / 4;
  for (size_t row = 0; op.a_registers == nullptr && row < 2; ++row)
    product.a[row] = read_row(op.a, op.is_a_mn_major, op.is_bf16, first_row + 8 * row);

  auto& [sums, products] = queue.accumulators[op.sums];
  for (size_t i = 0; i < sums.size() / 2; ++i) {
    const size_t column = i / 2 * 8 + size_t{worker_.lane()} % 4 * 2 + i % 2;
    const Row b = read_row(op.b, op.is_b_mn_major, op.is_bf16, column);
    for (size_t row = 0; row < 2; ++row) {
      float& sum = sums[i / 2 * 4 + 2 * row + i % 2];
      sum = std::inner_product(b.begin(), b.end(), product.a[row].begin(), op.adds ? sum : 0);
    }
  }
  if (--products != 0) return;
  const auto is_untouched = [](float held) { return std::bit_cast<uint32_t>(held) == ~0U; };
  if (!std::all_of(op.sums, op.sums + sums.size(), is_untouched))
    worker_.stop("writes the registers of a wgmma that it has not waited for");
  std::copy(sums.begin(), sums.end(), op.sums);
}

void TensorCores::check_end() {
  if (queues_.empty()) return;
  const Queue& own = queues_[worker_.thread_number()];
  if (!own.groups.empty() || !own.open.empty())
    worker_.stop("ends without having waited for its wgmma");
}

}  // namespace warpfit::core::host
