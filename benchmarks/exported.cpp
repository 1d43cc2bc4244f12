// Times an exported model, and prints one JSON object.
//
//     benchmark_exported FOLDER BATCH TOKENS NEW_TOKENS
//
// With no new tokens it times a forward pass on `input_ids`, and otherwise generation. After its
// first call it prints an empty line, and waits for its input to end.

#include <fmt/core.h>

#include <algorithm>
#include <chrono>
#include <iostream>
#include <warpfit/warpfit.hpp>

#include "runtime/model/export.hpp"

namespace {

using Ids = std::vector<int64_t>;

constexpr int kWarmUps = 3;

/// On the clock of Python's time.monotonic().
double now() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

double seconds_of(const std::function<void()>& work) {
  const double start = now();
  work();
  return now() - start;
}

double median_seconds(const std::function<void()>& work, size_t repeats) {
  for (int i = 0; i < kWarmUps; ++i) work();
  std::vector<double> seconds(repeats);
  std::ranges::generate(seconds, [&] { return seconds_of(work); });
  std::ranges::sort(seconds);
  return seconds[repeats / 2];
}

/// Each call ends by reading a part of its result.
std::function<void()> forward_pass(const warpfit::Runtime& runtime, const warpfit::Model& model,
                                   warpfit::Session& session, const std::vector<Ids>& rows) {
  const wf_device device = runtime.default_device();
  Ids ids;
  for (const Ids& row : rows) ids.insert(ids.end(), row.begin(), row.end());
  const size_t bytes = ids.size() * sizeof(int64_t);
  const auto input = runtime.allocate(device, bytes);
  runtime.copy(device, input.get(), ids.data(), bytes);
  const Ids shape{std::ssize(rows), std::ssize(rows[0])};
  warpfit::Named tensors{{"input_ids", {input.get(), device, warpfit::kI64, shape}}};
  const wf_output kind = model.output(tensors, "last_hidden_state");
  const auto output = runtime.allocate(device, ids.size() * kind.shape[2] * kind.dtype.bits / 8);
  tensors.push_back(
      {"last_hidden_state", {output.get(), device, kind.dtype, {kind.shape, kind.shape + 3}}});
  return [&, device, tensors, input, output] {
    session.run(tensors);
    char first = 0;
    runtime.copy(device, &first, output.get(), 1);
  };
}

void measure(const std::string& folder, int64_t batch, int64_t tokens, int64_t new_tokens) {
  const double entered = now();
  const warpfit::Runtime runtime;
  static_cast<void>(runtime.allocate(runtime.default_device(), 1));
  const double driver = now() - entered;
  // What opening a model takes, its weights aside.
  const double plan = seconds_of([&] { const warpfit::core::Export exported(folder, {}); });
  const warpfit::Model model = runtime.model(folder);
  warpfit::Session session = model.session();

  std::vector<Ids> rows(batch, Ids(tokens));
  int64_t count = 0;
  for (Ids& row : rows) std::ranges::generate(row, [&] { return count++ * 7919 % 251; });
  const auto generating = [&](int64_t most) -> std::function<void()> {
    return [&, most] {
      wf_generate_options options{};
      options.max_new_tokens = most;
      options.end_tokens = &most;  // None of them is counted.
      session.generate(rows, options);
    };
  };
  const auto call = new_tokens > 0 ? generating(1) : forward_pass(runtime, model, session, rows);
  const double first = seconds_of(call);
  if (new_tokens > 1) generating(new_tokens)();
  std::cout << '\n' << std::flush;
  std::cin.get();
  const double later = median_seconds(call, new_tokens > 1 ? 3 : 15);
  const double steps = new_tokens > 1 ? median_seconds(generating(new_tokens), 3) - later : later;
  fmt::print(R"({{"entered": {}, "driver_s": {}, "first_s": {}, "ms": {}, "compiles": {}}})",
             entered, driver, plan + first,
             1e3 * steps / static_cast<double>(std::max<int64_t>(new_tokens - 1, 1)),
             runtime.stats().compiles);
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc != 5)
    throw std::runtime_error("usage: benchmark_exported FOLDER BATCH TOKENS NEW_TOKENS");
  measure(argv[1], std::stoll(argv[2]), std::stoll(argv[3]), std::stoll(argv[4]));
} catch (const std::exception& error) {
  fmt::print(stderr, "{}\n", error.what());
  return 1;
}
