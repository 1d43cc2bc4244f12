#include <sys/wait.h>
#include <unistd.h>

#include <cmath>
#include <limits>
#include <thread>

#include "tests/cpp/host/fixture.hpp"

namespace warpfit::core::host {
namespace {

using testing::Each;
using testing::HasSubstr;

class BothModes : public testing::TestWithParam<Mode> {};
INSTANTIATE_TEST_SUITE_P(Host, BothModes, testing::Values(Mode::kFast, Mode::kEmulation),
                         [](const auto& mode) {
                           return mode.param == Mode::kFast ? "Fast" : "Emulation";
                         });

constexpr const char* kAddRow =
    "for (int i = 0; i < 1024; ++i) y[blockIdx.x * 1024 + i] += x[blockIdx.x * 1024 + i];";
constexpr int kRows = 128;  // Enough bytes for the pool to take part.

TEST_P(BothModes, TheCallersDataSeesOneLaunch) {
  EXPECT_EQ(Probe(GetParam(), kAddRow)({kRows, 1}, iota(kRows * 1024)), iota(kRows * 1024));
}

TEST_P(BothModes, ReducesWithShufflesAndSharedMemory) {
  const Probe sum(GetParam(), R"(
    __shared__ float partial[4];
    float v = x[blockIdx.x * 128 + t];
    for (int d = 16; d > 0; d /= 2) v += __shfl_xor_sync(~0u, v, d);
    if (t % 32 == 0) partial[t / 32] = v;
    __syncthreads();
    y[blockIdx.x * 128 + t] = partial[0] + partial[1] + partial[2] + partial[3];)");
  EXPECT_EQ(sum({3, 128}, iota(384)),
            tabulate(384, [](int i) { return 8128 + (i / 128) * 128 * 128; }));
}

TEST_P(BothModes, ShufflesStayInTheirSegment) {
  const auto run = [](const std::string& call) {
    return Probe(GetParam(), "y[t] = " + call + ";")({1, 32}, iota(32));
  };
  EXPECT_EQ(run("__shfl_sync(~0u, x[t], 3, 8)"), tabulate(32, [](int i) { return i - i % 8 + 3; }));
  EXPECT_EQ(run("__shfl_up_sync(~0u, x[t], 2, 8)"),
            tabulate(32, [](int i) { return i % 8 < 2 ? i : i - 2; }));
  EXPECT_EQ(run("__shfl_down_sync(~0u, x[t], 2, 8)"),
            tabulate(32, [](int i) { return i % 8 > 5 ? i : i + 2; }));
  EXPECT_THAT(run("__ballot_sync(~0u, t == 1 || t == 4)"), Each(18));
  EXPECT_THAT(run("__any_sync(~0u, t == 9) + 2 * __all_sync(~0u, t != 9)"), Each(1));
  EXPECT_THAT(run("__syncthreads_count(t % 4 == 0)"), Each(8));
}

TEST_P(BothModes, AnExternSharedArrayIsTheDynamicSharedMemory) {
  const Probe probe(GetParam(), R"(
    extern __shared__ float s[];
    s[t] = x[t];
    __syncthreads();
    y[t] = static_cast<float*>(wf_host_dynamic_shared())[t ^ 1];)");
  EXPECT_EQ(probe({1, 4, 1, 16}, iota(4)), (std::vector<float>{1, 0, 3, 2}));
}

TEST_P(BothModes, AtomicsLoseNothing) {
  std::vector<float> y(2);
  Probe(GetParam(), "atomicAdd(y, 1); atomicMax(reinterpret_cast<int*>(y + 1), __float_as_int(t));")
      .run({4096, 4}, iota(1 << 17), y);
  EXPECT_EQ(y, (std::vector<float>{16384, 3}));
}

TEST_P(BothModes, ExponentialsAreAccurateEverywhere) {
  constexpr float kInfinity = std::numeric_limits<float>::infinity();
  std::vector<float> x = tabulate(40000, [](int i) { return (i - 20000) * 0.0056; });
  x.insert(x.end(), {1e-30F, -1e-6F, 1e30F, -1e30F, kInfinity, -kInfinity, std::nanf("")});
  const auto check = [&](const std::string& name, double (*exact)(double)) {
    const auto y = Probe(GetParam(), fmt::format("for (int i = 0; i < {}; ++i) y[i] = {}(x[i]);",
                                                 x.size(), name))({}, x);
    for (size_t i = 0; i < x.size(); ++i) {  // To 4 units in the last place.
      ASSERT_THAT(y[i], testing::NanSensitiveFloatEq(static_cast<float>(exact(x[i]))))
          << name << " of " << x[i];
    }
  };
  check("__expf", std::exp);
  check("tanhf", std::tanh);
}

TEST_P(BothModes, ARoundedProductIsNotFused) {
  const std::vector<float> x{1 + 0x1p-13F, 1 + 0x1p-12F};
  const Probe probe(GetParam(),
                    "y[0] = __fmul_rn(x[0], x[0]) - x[1]; y[1] = fmaf(x[0], x[0], -x[1]);");
  EXPECT_EQ(probe({}, x), (std::vector<float>{0, 0x1p-26F}));
}

TEST_P(BothModes, ErrorsNameTheirCause) {
  EXPECT_THAT(failure(WF_ERROR_TEMPLATE, [] { Probe(GetParam(), "y[0] = nonsense;"); }),
              HasSubstr("probe.cu:3:8: error: use of undeclared identifier 'nonsense'"));
  EXPECT_THAT(failure(WF_ERROR_TEMPLATE, [] { Probe(GetParam(), "void absent(); absent();"); }),
              HasSubstr("absent() is not defined"));
  EXPECT_THAT(failure(WF_ERROR_DEVICE, [] { Probe(GetParam(), "")({1, 1025}, iota(1)); }),
              HasSubstr("1025"));
  EXPECT_THAT(failure(WF_ERROR_DEVICE, [] { Probe(GetParam(), "__trap();")({}, iota(1)); }),
              HasSubstr("__trap"));
  failure(WF_ERROR_DEVICE, [] { (void)open_backend(GetParam())->load("junk")->function("f", 0); });
}

TEST_P(BothModes, AGraphRunsOnlyWhenReplayedAndCanBeRebound) {
  const Probe add(GetParam(), "y[4 * blockIdx.x + t] += x[4 * blockIdx.x + t];");
  const std::vector<float> x = iota(12);
  std::vector<float> first(4);
  std::vector<float> second(12);
  const auto graph = add.backend().capture([&](Stream) { add.run({1, 4}, x, first); });
  EXPECT_THAT(first, Each(0));
  graph->replay(nullptr);
  const auto rebind = [&](const Launch& launch) { graph->rebind(0, launch); };
  add.with_launch({3, 4}, x, second, rebind);
  graph->replay(nullptr);
  EXPECT_EQ(first, iota(4));
  EXPECT_EQ(second, x);
  failure(WF_ERROR_INTERNAL, [&] { add.with_launch({3, 2}, x, second, rebind); });
  EXPECT_FALSE(graph->has_foreign_work());
}

TEST_P(BothModes, ThreadsCompileAndLaunchAtOnce) {
  const Probe shared(GetParam(), kAddRow);
  const std::vector<float> x = iota(kRows * 1024);
  std::array<std::jthread, 4> threads;
  for (std::jthread& thread : threads) {
    thread = std::jthread([&] {
      EXPECT_EQ(Probe(GetParam(), kAddRow)({kRows, 1}, x), x);
      for (int i = 0; i < 5; ++i) EXPECT_EQ(shared({kRows, 1}, x), x);
    });
  }
}

TEST_P(BothModes, WorksInAForkedChild) {
#ifdef __SANITIZE_THREAD__
  GTEST_SKIP() << "ThreadSanitizer cannot start threads in the child";
#elif defined(__SANITIZE_ADDRESS__)
  GTEST_SKIP()
      << "The child would inherit AddressSanitizer's allocator as another thread locked it";
#endif
  const Probe add(GetParam(), kAddRow);
  const std::vector<float> x = iota(kRows * 1024);
  ASSERT_EQ(add({kRows, 1}, x), x);
  const pid_t child = fork();
  if (child == 0) {
    _exit(add({kRows, 1}, x) == x && Probe(GetParam(), kAddRow)({kRows, 1}, x) == x ? 0 : 1);
  }
  int status = -1;
  waitpid(child, &status, 0);
  EXPECT_EQ(status, 0);
}

}  // namespace
}  // namespace warpfit::core::host
