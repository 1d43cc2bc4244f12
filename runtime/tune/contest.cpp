#include "runtime/tune/contest.hpp"

#include <algorithm>
#include <cmath>
#include <optional>
#include <tuple>

#include "runtime/plan/queue.hpp"
#include "runtime/support/stopwatch.hpp"
#include "runtime/tune/compare.hpp"
#include "runtime/tune/invent.hpp"
#include "runtime/tune/numbers.hpp"

namespace warpfit::core {
namespace {

using Run = std::function<void()>;

/// Long sums of larger numbers would leave a library's rounding to decide a steep epilogue.
constexpr double kAmplitude = 0.5;
/// An output may have gigabytes, so only this many stretches of it are read back.
constexpr int64_t kStretches = 64;
constexpr int64_t kStretchElements = 64;

/// The best of many short rounds, which another process on the GPU is unlikely to spoil all of.
constexpr int kRounds = 6;
constexpr double kRoundSeconds = 0.0005;
constexpr double kMostCalls = 8;
constexpr double kMostSustainedCalls = 10000;
/// A search is worth its time only if the default takes between these shares of the library's.
constexpr double kClearWin = 0.6;
constexpr double kClearLoss = 1.5;

/// Keeps the device busy while the host queues a round, so that the host's pace is not timed.
class Ballast {
 public:
  Ballast(Backend& backend, wf_device device, Stream stream)
      : backend_(backend),
        stream_(stream),
        memory_(backend, device.type == WF_CUDA ? kGpuBytes : kCpuBytes) {
    const auto once = [&] { fill(); };
    fill_seconds_ = backend.time(once, once, stream);
    // Another process's turn on the GPU would make a fill seem long, and the ballast too short.
    fill_seconds_ = std::min(fill_seconds_, backend.time(once, once, stream));
  }

  void queue(double seconds) {
    const double fills = std::min(seconds / std::max(fill_seconds_, 1e-9), kMostFills);
    for (int i = 0; i <= static_cast<int>(fills); ++i) fill();
  }

 private:
  /// The fastest GPU takes several times as long to fill this as the host does to ask for that.
  static constexpr size_t kGpuBytes = size_t{64} << 20;
  static constexpr size_t kCpuBytes = size_t{64} << 10;
  static constexpr double kMostFills = 256;

  void fill() { backend_.fill(memory_.data(), 0, memory_.size(), stream_); }

  Backend& backend_;
  Stream stream_;
  Buffer memory_;
  double fill_seconds_ = 0;
};

class Contest {
 public:
  Contest(const ContestRequest& request, Backend& backend)
      : request_(request), parameters_(request.declaration.parameters), backend_(backend) {
    if (!request.counts_host_time) ballast_.emplace(backend, request.call.device, request.stream);
  }

  wf_verdict run(const Log& log) && {
    invent_all(WF_ROLE_IN);
    const auto ours = results_of(request_.check_template);
    if (!std::ranges::equal(results_of(request_.check_library), ours, mostly_agree))
      return WF_VERDICT_MISMATCH;

    request_.run_template();  // A first call costs the host more than any other.
    double seconds = seconds_of(request_.run_template);
    double limit = seconds_of(request_.run_library);
    if (kClearWin * limit < seconds && seconds < kClearLoss * limit) {
      request_.tune_template();
      seconds = seconds_of(request_.run_template);
      if (request_.sustained_seconds > 0) std::tie(seconds, limit) = under_load(limit);
    }
    log(WF_LOG_DEBUG, "{} takes {:.2f} us, to the library's {:.2f}", request_.declaration.name,
        seconds * 1e6, limit * 1e6);
    return seconds < limit ? WF_VERDICT_TEMPLATE : WF_VERDICT_LIBRARY;
  }

 private:
  /// For one call.
  struct Timing {
    double host;
    double device;
  };

  [[nodiscard]] Scratch scratch(size_t index) const {
    const BoundTensor& tensor = request_.call.tensors[index];
    return {tensor.data, tensor.bytes, parameters_[index].type(request_.call.scope),
            static_cast<int64_t>(index)};
  }

  [[nodiscard]] std::vector<size_t> present(auto is_wanted) const {
    std::vector<size_t> indices;
    for (size_t i = 0; i < parameters_.size(); ++i) {
      if (is_wanted(parameters_[i]) && request_.call.tensors[i].bytes != 0) indices.push_back(i);
    }
    return indices;
  }

  void invent_all(wf_role role) {
    for (const size_t i : present([&](const Parameter& each) { return each.role == role; }))
      invent(parameters_[i], request_.call.scope, scratch(i), kAmplitude, backend_,
             request_.stream);
  }

  /// Runs a side once, on poisoned outputs, and samples each tensor that it writes.
  std::vector<std::vector<double>> results_of(const Run& side) {
    const std::vector<size_t> written = present(std::mem_fn(&Parameter::is_written));
    for (const size_t i : written)
      backend_.fill(scratch(i).data, kPoison, scratch(i).bytes, request_.stream);
    invent_all(WF_ROLE_INOUT);
    side();
    std::vector<std::vector<double>> results;
    results.reserve(written.size());
    for (const size_t i : written) results.push_back(sample_of(scratch(i)));
    return results;
  }

  std::vector<double> sample_of(const Scratch& tensor) {
    const int64_t size = info(tensor.dtype).bytes;
    const int64_t elements = tensor.bytes / size;
    // An odd step keeps the stretches from all falling into the same columns.
    const int64_t step = std::max((elements / kStretches) | 1, kStretchElements);
    std::vector<std::byte> stretch(kStretchElements * size);
    std::vector<double> values;
    for (int64_t first = 0; first < elements; first += step) {
      const int64_t count = std::min(kStretchElements, elements - first);
      backend_.copy(stretch.data(), tensor.data + first * size, count * size, request_.stream);
      for (int64_t i = 0; i < count; ++i)
        values.push_back(read_number(tensor.dtype, &stretch[i * size]));
    }
    return values;
  }

  double seconds_of(const Run& side) {
    const Timing first = time(side, 1, [] {});
    const double longest = std::max({first.host, first.device, 1e-9});
    const int calls = static_cast<int>(std::clamp(kRoundSeconds / longest, 1.0, kMostCalls));
    const Run lead = [&] {
      if (!ballast_) return;
      ballast_->queue(2 * first.host * (calls + 1));
      side();  // The ballast has pushed its data out of the cache.
    };
    double best = INFINITY;
    for (int round = 0; round < kRounds; ++round) {
      const auto [host, device] = time(side, calls, lead);
      best = std::min(best, request_.counts_host_time ? std::max(host, device) : device);
    }
    return best;
  }

  /// The seconds of the template and of the library. The first run only heats the card, and the
  /// others are in an order that cancels a drift.
  std::pair<double, double> under_load(double library_seconds) {
    const int calls = static_cast<int>(
        std::clamp(request_.sustained_seconds / library_seconds, 1.0, kMostSustainedCalls));
    const auto run = [&](const Run& side) { return time(side, calls, side).device; };
    run(request_.run_library);
    const double first = run(request_.run_template);
    const double library = run(request_.run_library) + run(request_.run_library);
    return {(first + run(request_.run_template)) / 2, library / 2};
  }

  Timing time(const Run& side, int calls, const Run& lead) {
    double host = 0;
    const auto work = [&] {
      const Stopwatch clock;
      for (int i = 0; i < calls; ++i) side();
      host = clock.seconds();
    };
    backend_.synchronize(request_.stream);
    const double device = backend_.time(lead, work, request_.stream);
    return {host / calls, device / calls};
  }

  const ContestRequest& request_;
  const std::vector<Parameter>& parameters_;
  Backend& backend_;
  std::optional<Ballast> ballast_;
};

}  // namespace

wf_verdict hold_contest(const ContestRequest& request, Backend& backend, const Log& log) {
  if (std::ranges::any_of(request.declaration.parameters, &Parameter::list))
    fail(WF_ERROR_ARGUMENT, "a template that takes lists cannot be set against a library");
  return Contest(request, backend).run(log);
}

}  // namespace warpfit::core
