#pragma once

#include <cstdint>
#include <map>
#include <unordered_map>
#include <utility>

namespace warpfit::core::host {

class Worker;

/// The mbarriers and named barriers of the running cluster.
class Barriers {
 public:
  explicit Barriers(Worker& worker) : worker_(worker) {}

  void reset();

  void init(const void* mbarrier, int arrivals);
  /// One arrival, after which the phase also waits for `bytes` more of copies.
  void arrive(const void* mbarrier, int bytes);
  void deliver(const void* mbarrier, int bytes);
  /// Returns once the phase of this parity is over.
  void wait(const void* mbarrier, int parity);

  /// `bar.sync`, or else `bar.arrive`, by a whole warp.
  void meet(int name, int threads, bool waits);

 private:
  struct Mbarrier {
    int arrivals;  ///< In each phase.
    int missing_arrivals;
    int missing_bytes;  ///< Negative if another block's copy came before it was announced.
    int parity;         ///< Of the phase under way.
  };
  struct Named {
    int arrived;
    int64_t openings;
  };

  Mbarrier& find(const void* mbarrier);
  void try_end_phase(Mbarrier& state);

  Worker& worker_;
  std::unordered_map<const void*, Mbarrier> mbarriers_;
  std::map<std::pair<unsigned, int>, Named> named_;  ///< By rank and name.
};

}  // namespace warpfit::core::host
