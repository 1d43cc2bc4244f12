#include <chrono>
#include <optional>
#include <thread>
#include <utility>

#include "tests/cpp/api/fixture.hpp"

namespace warpfit::test {
namespace {

using namespace std::chrono_literals;
using testing::HasSubstr;

constexpr int64_t kCount = 10000;

constexpr const char* kScale = R"(
#pragma warpfit in     x[n]: f32
#pragma warpfit out    y[n]: f32
#pragma warpfit scalar a: f32
#pragma warpfit tune   ITEMS = 64, 256
#pragma warpfit launch grid(ceil_div(n, ITEMS)) block(1)
__global__ void scale(const float* x, float* y, float a, i64 n) {
  for (i64 i = blockIdx.x * i64{ITEMS}; i < min(n, (blockIdx.x + i64{1}) * ITEMS); ++i) {
    y[i] = a * x[i];
  }
})";

/// The library is the same template in another runtime, with a factor and a pause of its own.
class Contests : public RuntimeTest {
 protected:
  wf_verdict hold(const Runtime& runtime, const char* source = kScale) {
    kernel.emplace(runtime.parse("scale", source));
    const wf_tensor& from = x;
    const wf_tensor& to = y;
    args = {wf_arg{WF_ARG_TENSOR, 1, {.tensor = &from}}, wf_arg{WF_ARG_TENSOR, 1, {.tensor = &to}},
            wf_arg{WF_ARG_FLOAT, 0, {.real = 2}}};
    wf_verdict verdict = WF_VERDICT_NONE;
    check(wf_template_contest(kernel->get(), args.data(), args.size(), &contest, &verdict));
    return verdict;
  }

  wf_verdict stored() {
    wf_verdict verdict = WF_VERDICT_NONE;
    check(wf_verdict_find(start().get(), contest.name, &verdict));
    return verdict;
  }

  static wf_status run_library(void* context) {
    auto& test = *static_cast<Contests*>(context);
    ++test.library_runs;
    std::this_thread::sleep_for(test.library_pause);
    test.library(test.x, test.y, test.factor);
    return test.library_status;
  }

  static wf_status run_template(void* context) {
    auto& test = *static_cast<Contests*>(context);
    std::this_thread::sleep_for(test.template_pause);
    wf_call_options options{};
    options.size = sizeof(options);
    options.tuning = WF_TUNING_NEVER;
    return wf_call(test.kernel->get(), test.args.data(), test.args.size(), &options);
  }

  const Runtime other = start(WF_MODE_DEFAULT);
  const Template library = other.parse("library", kScale);
  const Array x{other, Floats(kCount)};
  const Array y{other, Floats(kCount)};
  std::optional<Template> kernel;
  std::vector<wf_arg> args;
  wf_contest contest{
      sizeof(wf_contest), "scale_1", nullptr, run_library, nullptr, run_template, this, 1, 0};

  double factor = 2;
  std::chrono::milliseconds library_pause{};
  std::chrono::milliseconds template_pause{};
  wf_status library_status = WF_OK;
  int library_runs = 0;
};

TEST_F(Contests, AClearWinNeedsNoSearchAndIsTimedOnce) {
  library_pause = 20ms;
  contest.run_template = nullptr;
  const Runtime runtime = start();
  EXPECT_EQ(hold(runtime), WF_VERDICT_TEMPLATE);
  EXPECT_EQ(runtime.stats().tunes, 0);
  library_runs = 0;
  for (const wf_mode mode : {WF_MODE_TUNE, WF_MODE_FROZEN})
    EXPECT_EQ(hold(start(mode)), WF_VERDICT_TEMPLATE);
  EXPECT_EQ(library_runs, 0);
}

TEST_F(Contests, AClearLossNeedsNoSearch) {
  template_pause = 20ms;
  const Runtime runtime = start();
  EXPECT_EQ(hold(runtime), WF_VERDICT_LIBRARY);
  EXPECT_EQ(runtime.stats().tunes, 0);
  EXPECT_EQ(stored(), WF_VERDICT_LIBRARY);
}

TEST_F(Contests, ACloseOneTunesTheTemplate) {
  template_pause = library_pause = 40ms;
  const Runtime runtime = start();
  EXPECT_NE(hold(runtime), WF_VERDICT_NONE);
  EXPECT_EQ(runtime.stats().tunes, 1);
}

TEST_F(Contests, ACloseOneMayBeSettledInLongRuns) {
  template_pause = library_pause = 10ms;
  hold(start());
  const int burst_runs = std::exchange(library_runs, 0);
  contest.name = "scale_2";
  contest.sustained_ms = 100;
  EXPECT_NE(hold(start()), WF_VERDICT_NONE);
  EXPECT_GE(library_runs, burst_runs + 6);  // Three runs, each after a call that is not timed.
}

TEST_F(Contests, HostTimeIsHiddenBehindQueuedWorkUnlessItCounts) {
  library_pause = 20ms;
  hold(start());
  const int plain_runs = std::exchange(library_runs, 0);
  contest.name = "scale_2";
  contest.counts_host_time = 0;
  EXPECT_NE(hold(start()), WF_VERDICT_NONE);
  EXPECT_GT(library_runs, plain_runs);  // Each round starts with a call that is not timed.
}

TEST_F(Contests, TheDataIsInventedAndALibraryMayRoundDifferently) {
  factor = 2.02;
  EXPECT_NE(hold(start()), WF_VERDICT_MISMATCH);
  EXPECT_THAT(x.read(), testing::Each(testing::FloatNear(0, 0.5)));
  EXPECT_THAT(x.read(), testing::Contains(testing::Gt(0.4)));
}

TEST_F(Contests, AMismatchGoesToTheLibraryHoweverSlow) {
  factor = 2.5;
  library_pause = 20ms;
  EXPECT_EQ(hold(start()), WF_VERDICT_MISMATCH);
  EXPECT_EQ(stored(), WF_VERDICT_LIBRARY);
}

TEST_F(Contests, TheTemplatesResultsDoNotPassForTheLibrarys) {
  contest.check_library = [](void*) { return WF_OK; };
  EXPECT_EQ(hold(start()), WF_VERDICT_MISMATCH);
}

TEST_F(Contests, ATemplateThatDoesNotCompileLosesForGood) {
  const std::string broken = std::string(kScale) + "\nflaot wrong;";
  EXPECT_THAT(failure(WF_ERROR_TEMPLATE, [&] { hold(start(), broken.c_str()); }),
              HasSubstr("flaot"));
  EXPECT_EQ(stored(), WF_VERDICT_LIBRARY);
}

TEST_F(Contests, ACallbackThatFailsLeavesNoVerdict) {
  library_status = WF_ERROR_OUT_OF_MEMORY;
  failure(WF_ERROR_OUT_OF_MEMORY, [&] { hold(start()); });
  EXPECT_EQ(stored(), WF_VERDICT_NONE);
}

TEST_F(Contests, NothingIsTimedInAnotherMode) {
  for (const wf_mode mode : {WF_MODE_DEFAULT, WF_MODE_FROZEN})
    EXPECT_EQ(hold(start(mode)), WF_VERDICT_NONE);
  EXPECT_EQ(library_runs, 0);
}

TEST_F(Contests, NothingIsTimedDuringACapture) {
  const Runtime runtime = start();
  const Template scale = runtime.parse("scale", kScale);
  Region region = runtime.region(runtime.default_device());
  std::optional<wf_verdict> verdict;
  int runs = 0;
  const auto body = [&](void* stream) {
    scale.call(stream, x, y, 2.0);
    contest.stream = stream;
    if (++runs == 2) verdict = hold(runtime);
  };
  for (int i = 0; i < 2; ++i) region.run({x, y}, body);
  EXPECT_EQ(verdict, WF_VERDICT_NONE);
  EXPECT_EQ(library_runs, 0);
}

TEST_F(Contests, WhatIsWrongWithTheRequestIsNamed) {
  contest.name = "a = {}\n";
  EXPECT_THAT(failure(WF_ERROR_ARGUMENT, [&] { hold(start()); }), HasSubstr("letters, digits"));
  contest.run_library = nullptr;
  EXPECT_THAT(failure(WF_ERROR_ARGUMENT, [&] { hold(start()); }), HasSubstr("'run_library'"));
}

}  // namespace
}  // namespace warpfit::test
