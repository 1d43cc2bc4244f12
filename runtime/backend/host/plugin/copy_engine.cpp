#include "runtime/backend/host/plugin/copy_engine.hpp"

#include <algorithm>
#include <atomic>
#include <cstring>
#include <utility>

#include "runtime/backend/host/plugin/worker.hpp"

namespace warpfit::core::host {
namespace {

/// A box of a tensor, and its image in shared memory.
class Box {
 public:
  Box(const TensorMapFields& map, const int* corner, uint8_t* shared) : map_(map), shared_(shared) {
    std::copy_n(corner, map.rank, corner_.begin());
  }

  [[nodiscard]] int bytes() const {
    uint32_t total = element_bytes();
    for (uint32_t axis = 0; axis < map_.rank; ++axis) total *= map_.box[axis];
    return static_cast<int>(total);
  }

  void load() const {
    each([&](uint8_t* shared, const uint8_t* global) {
      global != nullptr ? std::memcpy(shared, global, element_bytes())
                        : std::memset(shared, 0, element_bytes());
    });
  }

  void store() const {
    each([&](const uint8_t* shared, uint8_t* global) {
      if (global != nullptr) std::memcpy(global, shared, element_bytes());
    });
  }

 private:
  [[nodiscard]] size_t element_bytes() const { return map_.dtype.bits / 8; }

  /// The offset of an element along one axis, or nothing if it lies outside the tensor.
  [[nodiscard]] std::optional<uint64_t> offset(size_t axis, size_t index) const {
    const uint64_t place = corner_[axis] + static_cast<int64_t>(index);
    return place < map_.sizes[axis] ? std::optional(place * map_.strides[axis]) : std::nullopt;
  }

  void each(const auto& visit) const {
    const size_t row_bytes = map_.box[0] * element_bytes();
    for (size_t row = 0; row < bytes() / row_bytes; ++row) {
      auto* start = reinterpret_cast<uint8_t*>(map_.address);
      for (size_t axis = 1, rest = row; axis < map_.rank; rest /= map_.box[axis++]) {
        const auto step = offset(axis, rest % map_.box[axis]);
        start = start != nullptr && step ? start + *step : nullptr;
      }
      for (size_t i = 0; i < map_.box[0]; ++i) {
        const auto step = offset(0, i);
        visit(swizzled(shared_ + row * row_bytes + i * element_bytes(), map_.swizzle),
              start != nullptr && step ? start + *step : nullptr);
      }
    }
  }

  TensorMapFields map_;
  std::array<int, TensorMapFields::kMaxRank> corner_{};
  uint8_t* shared_;
};

bool is_aligned(const void* address, size_t bytes) {
  return reinterpret_cast<uintptr_t>(address) % bytes == 0;
}

}  // namespace

void CopyEngine::reset(bool is_late) {
  is_late_ = is_late;
  loads_.clear();
  if (!stores_.empty()) stores_.clear();
}

void CopyEngine::check_box(const TensorMapFields& map, const int* corner, const uint8_t* shared) {
  const std::span params = worker_.launch().params;
  if (&map.address < params.data() || &map.address >= params.data() + params.size())
    worker_.stop("uses a copy of a tensor map: take the parameter by reference");
  if (map.address == 0) worker_.stop("uses the map of a tensor that is absent or empty");
  if (int64_t{corner[0]} * map.dtype.bits % 128 != 0)
    worker_.stop("a box must start a multiple of 16 bytes into its rows");
  if (!is_aligned(shared, std::max(128U, 8 * map.swizzle)))
    worker_.stop("a box must be aligned to 128 bytes, and to 8 swizzled rows,", shared);
}

void CopyEngine::check_run(const void* global, const void* shared, int bytes) {
  if (!is_aligned(global, 16) || !is_aligned(shared, 16) || bytes % 16 != 0)
    worker_.stop("a bulk copy's addresses and size must be multiples of 16 bytes", global);
}

void CopyEngine::load_box(uint8_t* to, const TensorMapFields& map, const int* corner,
                          const void* mbarrier, unsigned ranks) {
  check_box(map, corner, to);
  for (unsigned rank = 0; ranks >> rank != 0; ++rank) {
    if ((ranks >> rank & 1) == 0) continue;
    auto* there = static_cast<uint8_t*>(worker_.map_shared(to, rank));
    const Box box(map, corner, there);
    start_load({there, box.bytes(), rank, worker_.map_shared(mbarrier, rank), [=] { box.load(); }});
  }
}

void CopyEngine::load_bytes(uint8_t* to, const uint8_t* from, int bytes, const void* mbarrier) {
  check_run(from, to, bytes);
  start_load({to, bytes, worker_.rank(), mbarrier, [=] { std::memcpy(to, from, bytes); }});
}

void CopyEngine::start_load(Load load) {
  if (is_loading(load.to))
    worker_.stop("wrong phase: starts a load where another is under way,", load.to);
  std::memset(load.to, kPoison, load.bytes);
  loads_.push_back(std::move(load));
  if (!is_late_) end_oldest_load();
}

bool CopyEngine::end_oldest_load() {
  if (loads_.empty()) return false;
  loads_.front().copy();
  worker_.barriers.deliver(loads_.front().mbarrier, loads_.front().bytes);
  loads_.pop_front();
  return true;
}

bool CopyEngine::is_loading(const uint8_t* address) const {
  return std::any_of(loads_.begin(), loads_.end(), [&](const Load& load) {
    return load.to <= address && address < load.to + load.bytes;
  });
}

void CopyEngine::store_box(const TensorMapFields& map, const int* corner, uint8_t* from) {
  check_box(map, corner, from);
  if (*std::min_element(corner, corner + map.rank) < 0)
    worker_.stop("stores a box that starts before its tensor");
  start_store([box = Box(map, corner, from)] { box.store(); });
}

void CopyEngine::add_floats(float* to, const float* from, int bytes) {
  check_run(to, from, bytes);
  worker_.note_ordering(to);
  start_store([=] {
    for (size_t i = 0; i < bytes / sizeof(float); ++i)
      std::atomic_ref(to[i]).fetch_add(from[i], std::memory_order_relaxed);
  });
}

void CopyEngine::start_store(Copy copy) {
  if (!is_late_) std::exchange(copy, [] {})();
  stores_[worker_.thread_number()].open.push_back(std::move(copy));
}

void CopyEngine::commit_stores() {
  Stores& own = stores_[worker_.thread_number()];
  own.groups.push_back(std::exchange(own.open, {}));
}

void CopyEngine::wait_for_stores(size_t pending) {
  const auto own = stores_.find(worker_.thread_number());
  if (own == stores_.end()) return;
  for (auto& groups = own->second.groups; groups.size() > pending; groups.pop_front()) {
    for (const Copy& copy : groups.front()) copy();
  }
}

void CopyEngine::check_end(bool is_last_of_block) {
  if (!stores_.empty()) {
    const Stores& own = stores_[worker_.thread_number()];
    if (!own.groups.empty() || !own.open.empty())
      worker_.stop("ends without having waited for its TMA stores");
  }
  for (const Load& load : loads_) {
    if (is_last_of_block && load.rank == worker_.rank())
      worker_.stop("wrong phase, or no wait: the block ends during a TMA load", load.to);
  }
}

}  // namespace warpfit::core::host
