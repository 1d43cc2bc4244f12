// warpfit in a process that has its own stacks, threads and signals.

#include <pthread.h>

#include <algorithm>
#include <cstdlib>

#include "tests/cpp/api/fixture.hpp"

namespace warpfit::test {
namespace {

using Guest = RuntimeTest;

size_t count_threads() {
  return std::distance(std::filesystem::directory_iterator("/proc/self/task"), {});
}

TEST_F(Guest, AFirstCallFitsAFibersStack) {
  const Runtime runtime = start();
  const Array x(runtime, iota(1000));
  const Array y(runtime, Floats(1000));
  std::function<void()> call = [&] { runtime.parse("axpy.cu", kAxpy)(x, y); };
  const auto start = [](void* pointer) -> void* {
    EXPECT_NO_THROW((*static_cast<std::function<void()>*>(pointer))());
    return nullptr;
  };
  pthread_attr_t attributes;
  pthread_attr_init(&attributes);
#ifdef __SANITIZE_ADDRESS__
  pthread_attr_setstacksize(&attributes, 512 << 10);  // Its frames are several times as large.
#else
  pthread_attr_setstacksize(&attributes, 64 << 10);
#endif
  pthread_t thread{};
  ASSERT_EQ(pthread_create(&thread, &attributes, start, &call), 0);
  pthread_join(thread, nullptr);
  pthread_attr_destroy(&attributes);
  EXPECT_EQ(y.read(), iota(1000));
  EXPECT_EQ(runtime.stats().tunes, 1);
}

TEST_F(Guest, ALongExpressionOverflowsNoStack) {
#ifdef __SANITIZE_ADDRESS__
  GTEST_SKIP() << "Clang takes many minutes over this sum with the sanitizer's allocator";
#endif
  std::string sum = "one";
  for (int term = 1; term < 30000; ++term) sum += "+one";
  const Runtime runtime = start();
  const Array y(runtime, {1});
  runtime.parse("sum.cu", R"(
    #pragma warpfit inout  y[1]: f32
    #pragma warpfit launch grid(1) block(1)
    __global__ void sum(float* y) { const int one = *y; *y = )" +
                              sum + "; }")(y);
  EXPECT_EQ(y.read(), Floats{30000});
}

TEST_F(Guest, AnInterruptedSearchStoresNothingAndItsCallStillRuns) {
  bool is_interrupted = true;
  wf_runtime_options settings = options();
  settings.is_interrupted = [](void* flag) -> int { return *static_cast<bool*>(flag); };
  settings.interruption_context = &is_interrupted;
  const Runtime runtime(settings);
  const Template axpy = runtime.parse("axpy.cu", kAxpy);
  const Array x(runtime, iota(1000));
  const Array y(runtime, Floats(1000));
  axpy(x, y);
  EXPECT_EQ(y.read(), iota(1000));
  EXPECT_EQ(runtime.stats().tunes, 0);

  is_interrupted = false;
  axpy(x, y);
  EXPECT_EQ(y.read(), iota(1000, 2));
  EXPECT_EQ(runtime.stats().tunes, 1);
  EXPECT_THAT(warnings, testing::IsEmpty());
}

TEST_F(Guest, ASearchKeepsToTheLimitOnThreads) {
  setenv("OMP_NUM_THREADS", "1", 1);
  std::vector<size_t> counts;
  wf_runtime_options settings = options();
  settings.is_interrupted = [](void* seen) {
    static_cast<std::vector<size_t>*>(seen)->push_back(count_threads());
    return 0;
  };
  settings.interruption_context = &counts;
  const Runtime runtime(settings);
  const Array x(runtime, iota(1000));
  const size_t before = count_threads();
  runtime.parse("axpy.cu", kAxpy)(x, x);
  ASSERT_FALSE(counts.empty());
  // A compile's thread may still be listed just after it has been joined.
  EXPECT_EQ(std::ranges::min(counts), before);
  EXPECT_THAT(counts, testing::Each(testing::Le(before + 1)));
  unsetenv("OMP_NUM_THREADS");
}

}  // namespace
}  // namespace warpfit::test
