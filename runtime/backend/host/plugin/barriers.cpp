#include "runtime/backend/host/plugin/barriers.hpp"

#include "runtime/backend/host/plugin/worker.hpp"

namespace warpfit::core::host {

void Barriers::reset() {
  if (!mbarriers_.empty()) mbarriers_.clear();
  named_.clear();
}

void Barriers::init(const void* mbarrier, int arrivals) {
  if (arrivals < 1) worker_.stop("makes an mbarrier for no arrivals", mbarrier);
  mbarriers_[mbarrier] = {arrivals, arrivals, 0, 0};
}

Barriers::Mbarrier& Barriers::find(const void* mbarrier) {
  const auto found = mbarriers_.find(mbarrier);
  if (found == mbarriers_.end()) worker_.stop("uses an mbarrier before its init", mbarrier);
  return found->second;
}

void Barriers::arrive(const void* mbarrier, int bytes) {
  Mbarrier& state = find(mbarrier);
  if (state.missing_arrivals-- == 0)
    worker_.stop("wrong phase: one arrival too many, while copies are under way,", mbarrier);
  state.missing_bytes += bytes;
  try_end_phase(state);
  worker_.give_way();
}

void Barriers::deliver(const void* mbarrier, int bytes) {
  Mbarrier& state = find(mbarrier);
  state.missing_bytes -= bytes;
  try_end_phase(state);
}

void Barriers::try_end_phase(Mbarrier& state) {
  if (state.missing_arrivals != 0 || state.missing_bytes != 0) return;
  state.missing_arrivals = state.arrivals;
  state.parity ^= 1;
  worker_.signal(&state);
}

void Barriers::wait(const void* mbarrier, int parity) {
  // As on a GPU, a thread that sleeps through two phases has missed its own.
  for (const Mbarrier& state = find(mbarrier); state.parity == parity;) worker_.sleep_on(&state);
}

void Barriers::meet(int name, int threads, bool waits) {
  constexpr int kNames = 16;
  if (name < 1 || name >= kNames || threads % Worker::kWarpSize != 0)
    worker_.stop("a named barrier has a number from 1 to 15, and takes whole warps");
  worker_.ballot(~0U, false);
  Named& state = named_[{worker_.rank(), name}];
  const int64_t openings = state.openings;
  if (++state.arrived == threads) {
    state = {0, openings + 1};
    worker_.signal(&state);
  }
  while (waits && state.openings == openings) worker_.sleep_on(&state);
}

}  // namespace warpfit::core::host
