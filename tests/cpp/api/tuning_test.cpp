#include <fstream>

#include "tests/cpp/api/fixture.hpp"

namespace warpfit::test {
namespace {

namespace fs = std::filesystem;
using testing::Each;
using testing::HasSubstr;
using testing::IsEmpty;
using testing::SizeIs;

class Tuning : public RuntimeTest {
 protected:
  /// Runs kAxpy once in a new runtime, and checks the result.
  wf_stats run_axpy(wf_mode mode = WF_MODE_TUNE, int64_t size = 1000) {
    const Runtime runtime = start(mode);
    const Array y(runtime, Floats(size));
    runtime.parse("axpy.cu", kAxpy)(Array(runtime, iota(size)), y);
    EXPECT_EQ(y.read(), iota(size));
    return runtime.stats();
  }

  /// Tunes a copy whose default, RIVAL=0, takes hundreds of times longer than `rival`.
  std::string winner_against(const std::string& rival, wf_mode mode = WF_MODE_TUNE) {
    const Runtime runtime = start(mode);
    const Template copy = runtime.parse("copy.cu", R"(
      #pragma warpfit in     x[n]: f32
      #pragma warpfit out    y[n]: f32
      #pragma warpfit tune   RIVAL = 0, 1
      #pragma warpfit launch grid(1) block(1)
      __global__ void copy(const float* x, float* y, i64 n) {
        for (i64 i = 0; i < n; ++i) {
      #line 1
          if constexpr (RIVAL) { )" + rival + R"( } else {
            for (int again = 0; again < 2000; ++again) static_cast<volatile float*>(y)[i] = x[i];
          }
        }
      })");
    const Array x(runtime, iota(256));
    const Array y(runtime, Floats(256));
    copy(x, y);
    EXPECT_EQ(y.read(), iota(256)) << rival;
    EXPECT_EQ(runtime.stats().tunes, mode == WF_MODE_TUNE ? 1 : 0) << rival;
    return copy.selected(x, y);
  }

  void damage_records(const std::function<void(const fs::path&)>& damage) const {
    for (const auto& entry : fs::recursive_directory_iterator(cache)) {
      if (entry.is_regular_file() && entry.file_size() > 64) damage(entry.path());
    }
  }
};

TEST_F(Tuning, AnInPlaceOpIsAppliedExactlyOnce) {
  const wf_stats stats = run_axpy(WF_MODE_TUNE, 5);
  EXPECT_EQ(stats.tunes, 1);
  EXPECT_EQ(stats.launches, 1);
  EXPECT_THAT(warnings, IsEmpty());
}

TEST_F(Tuning, AFarFasterRivalWins) { EXPECT_EQ(winner_against("y[i] = x[i];"), "RIVAL=1"); }

TEST_F(Tuning, AWrongRivalNeverWins) {
  EXPECT_EQ(winner_against("if (i < n / 2) y[i] = x[i];"), "RIVAL=0");
  EXPECT_EQ(winner_against("if (i < n - 1) y[i] = x[i];"), "RIVAL=0");
  EXPECT_EQ(winner_against("y[i] = x[i] * 1.01f;"), "RIVAL=0");
  EXPECT_EQ(winner_against("y[i] = i == 7 ? x[i] / 0.f : x[i];"), "RIVAL=0");
}

TEST_F(Tuning, ARivalThatDoesNotCompileIsLeftOut) {
  EXPECT_EQ(winner_against("int sized[1 - 2 * RIVAL];"), "RIVAL=0");
}

TEST_F(Tuning, CompilesAreBoundedByTheBuckets) {
  const Runtime runtime = start();
  const Template axpy = runtime.parse("axpy.cu", kAxpy);
  const Array x(runtime, Floats(3000, 1));
  const Array y(runtime, Floats(3000));
  Floats expected(3000);
  const auto run = [&](int64_t size) {
    axpy(x.view({size}), y.view({size}));
    for (int64_t i = 0; i < size; ++i) ++expected[i];
  };
  run(1024);
  run(1025);
  EXPECT_EQ(runtime.stats().tunes, 1);
  run(512);
  for (int64_t size = 200; size < 3000; size += 7) run(size);
  EXPECT_EQ(runtime.stats().tunes, 2);
  EXPECT_LE(runtime.stats().compiles, 3);  // Buckets share their configurations' code.
  EXPECT_EQ(y.read(), expected);
}

TEST_F(Tuning, ANewRuntimeFindsTheWinnerEvenInAMovedCache) {
  run_axpy();
  fs::rename(cache, folder / "moved");
  cache = folder / "moved";
  const wf_stats stats = run_axpy();
  EXPECT_EQ(stats.compiles + stats.tunes, 0);
  EXPECT_EQ(stats.disk_hits, 1);
}

TEST_F(Tuning, DefaultModeIgnoresAStoredWinner) {
  ASSERT_EQ(winner_against("y[i] = x[i];"), "RIVAL=1");
  EXPECT_EQ(winner_against("y[i] = x[i];", WF_MODE_FROZEN), "RIVAL=1");
  EXPECT_EQ(winner_against("y[i] = x[i];", WF_MODE_DEFAULT), "RIVAL=0");
}

TEST_F(Tuning, FrozenModeRunsOnlyWhatIsCached) {
  EXPECT_THAT(failure(WF_ERROR_FROZEN, [&] { run_axpy(WF_MODE_FROZEN); }), HasSubstr("axpy"));
  run_axpy();
  const wf_stats stats = run_axpy(WF_MODE_FROZEN, 1001);
  EXPECT_EQ(stats.compiles + stats.tunes, 0);
}

TEST_F(Tuning, AChangedHeaderOptionOrDtypeIsAMissButAMovedFileIsNot) {
  const std::string source = R"(
    #include "value.cuh"
    #pragma warpfit out    y[n]: Elem
    #pragma warpfit option EXTRA = 0
    #pragma warpfit launch grid(n) block(1)
    __global__ void fill(Elem* y) { y[blockIdx.x] = Elem(kValue + EXTRA); })";
  const auto compiles = [&](const std::string& place, int value, int extra, wf_dtype dtype) {
    write(place + "/value.cuh", "constexpr int kValue = " + std::to_string(value) + ";");
    const Runtime runtime = start();
    const Array y(runtime, Floats(2));
    runtime.open(write(place + "/fill.cu", source))(y.view({2}, {}, 0, dtype), extra);
    const float sum = dtype.code == WF_INT ? std::bit_cast<float>(value + extra) : value + extra;
    EXPECT_THAT(y.read(), Each(sum));
    return runtime.stats().compiles;
  };
  EXPECT_EQ(compiles("here", 1, 0, kF32), 1);
  EXPECT_EQ(compiles("there", 1, 0, kF32), 0);
  EXPECT_EQ(compiles("here", 2, 0, kF32), 1);
  EXPECT_EQ(compiles("here", 2, 1, kF32), 1);
  EXPECT_EQ(compiles("here", 2, 1, kI32), 1);
}

TEST_F(Tuning, AnotherSmIsAMiss) {
  const Runtime runtime = start();
  const Template axpy = runtime.parse("axpy.cu", kAxpy);
  const Tensor x(nullptr, {WF_CPU, 0}, kBf16, {100});
  for (const char* arch : {"sm_80", "sm_90", "sm_80"}) {
    check(wf_template_compile(axpy.get(), detail::to_args(x, x).data(), 2, arch));
  }
  EXPECT_EQ(runtime.stats().compiles, 2);
}

TEST_F(Tuning, TruncatedRecordsCostOneWarning) {
  run_axpy();
  damage_records([](const fs::path& path) { fs::resize_file(path, fs::file_size(path) / 2); });
  EXPECT_EQ(run_axpy().tunes, 1);
  EXPECT_EQ(run_axpy().compiles, 0);
  EXPECT_THAT(warnings, SizeIs(1));
}

TEST_F(Tuning, BitFlippedRecordsCostOneWarning) {
  run_axpy();
  damage_records([](const fs::path& path) {
    std::fstream file(path, std::ios::in | std::ios::out | std::ios::binary);
    const auto middle = static_cast<std::streamoff>(fs::file_size(path) / 2);
    const int byte = file.seekg(middle).get();
    file.seekp(middle).put(static_cast<char>(byte ^ 1));
  });
  EXPECT_EQ(run_axpy().tunes, 1);
  EXPECT_THAT(warnings, SizeIs(1));
}

TEST_F(Tuning, ACacheThatCannotBeWrittenCostsOneWarning) {
  cache = write("file", "") + "/cache";
  EXPECT_EQ(run_axpy().tunes, 1);
  EXPECT_THAT(warnings, testing::ElementsAre(HasSubstr(cache)));
}

TEST_F(Tuning, ACallCanDeclineToStartASearch) {
  const Runtime runtime = start();
  const Template axpy = runtime.parse("axpy.cu", kAxpy);
  const Array y(runtime, iota(100));
  wf_call_options untuned{};
  untuned.tuning = WF_TUNING_NEVER;
  axpy.call(untuned, y, y);
  EXPECT_EQ(runtime.stats().tunes, 0);
  axpy(y, y);
  EXPECT_EQ(runtime.stats().tunes, 1);
  EXPECT_EQ(y.read(), iota(100, 4));
}

TEST_F(Tuning, WhatAnEarlierProcessLeftUntunedDoesNotHoldUpALaterOne) {
  const auto tunes = [&](double seconds) {
    wf_runtime_options settings = options(WF_MODE_TUNE);
    settings.tune_seconds = seconds;
    const Runtime runtime(settings);
    const Array y(runtime, iota(100));
    runtime.parse("axpy.cu", kAxpy)(y, y);
    return runtime.stats().tunes;
  };
  ASSERT_EQ(tunes(1e-9), 0);  // So the cache has a kernel, and no winner.
  EXPECT_EQ(tunes(0), 0);
  EXPECT_EQ(tunes(60), 1);
}

TEST_F(Tuning, ACallCanSearchPastTheBudget) {
  wf_runtime_options thrifty = options(WF_MODE_TUNE);
  thrifty.tune_seconds = 1e-9;  // Compiling the default spends it.
  const Runtime runtime(thrifty);
  const Template axpy = runtime.parse("axpy.cu", kAxpy);
  const Array y(runtime, iota(100));
  axpy(y, y);
  EXPECT_EQ(runtime.stats().tunes, 0);
  wf_call_options urgent{};
  urgent.tuning = WF_TUNING_NOW;
  axpy.call(urgent, y, y);
  EXPECT_EQ(runtime.stats().tunes, 1);
  EXPECT_EQ(y.read(), iota(100, 4));
}

TEST_F(Tuning, ASearchLeavesATemplatesVariablesAlone) {
  const Runtime runtime = start();
  const Template count = runtime.parse("count.cu", R"(
    #pragma warpfit out    y[1]: f32
    #pragma warpfit tune   UNUSED = 1, 2
    #pragma warpfit launch grid(1) block(1)
    __device__ int calls;
    __global__ void count(float* y) { *y = ++calls; })");
  const Array y(runtime, Floats(1));
  for (const float calls : {1.F, 2.F}) {
    count(y);
    EXPECT_EQ(y.read(), Floats{calls});
  }
  EXPECT_EQ(runtime.stats().tunes, 1);
}

TEST_F(Tuning, ATunableMadeFromASizeFitsThatSize) {
  const Runtime runtime = start();
  const Template copy = runtime.parse("copy.cu", R"(
    #pragma warpfit in     x[n]: f32
    #pragma warpfit out    y[n]: f32
    #pragma warpfit tune   THREADS = n, ceil_pow2(n)
    #pragma warpfit launch grid(1) block(THREADS)
    __global__ void copy(const float* x, float* y, i64 n) {
      if (threadIdx.x < n) y[threadIdx.x] = x[threadIdx.x];
    })");
  for (const int64_t size : {200, 500}) {
    const Array y(runtime, Floats(size));
    copy(Array(runtime, iota(size)), y);
    EXPECT_EQ(y.read(), iota(size));
  }
}

}  // namespace
}  // namespace warpfit::test
