// What warpfit costs the host from C++: a first call, a warm call and a region's replay.
// Prints one JSON object for each. With the argument `warm`, it measures only the warm call.

#include <cuda.h>
#include <dlfcn.h>
#include <fmt/format.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <filesystem>
#include <functional>
#include <stdexcept>
#include <string_view>
#include <vector>

#include "warpfit/warpfit.hpp"

namespace {

constexpr wf_device kGpu{WF_CUDA, 0};
constexpr int64_t kCols = 2560;
constexpr int kRegionOps = 100;
constexpr int kRounds = 200;

#define STRINGIFY(text) #text
// cuda.h renames some functions to their current versions, so the name is expanded first.
#define DRIVER(name) find_in_driver<decltype(&name)>(STRINGIFY(name))

template <typename Function>
Function find_in_driver(const char* name) {
  void* address = dlsym(dlopen("libcuda.so.1", RTLD_NOW), name);
  if (address == nullptr) throw std::runtime_error(fmt::format("the driver lacks {}", name));
  return reinterpret_cast<Function>(address);
}

void check(CUresult result) {
  if (result != CUDA_SUCCESS)
    throw std::runtime_error(fmt::format("CUDA error {}", static_cast<int>(result)));
}

double microseconds_of(const auto& work) {
  const auto start = std::chrono::steady_clock::now();
  work();
  return std::chrono::duration<double, std::micro>(std::chrono::steady_clock::now() - start)
      .count();
}

class Matrix {
 public:
  Matrix(const warpfit::Runtime& runtime, std::vector<int64_t> shape)
      : memory_(runtime.allocate(kGpu, 2 * shape.front() * (shape.size() > 1 ? shape.back() : 1))),
        view_(memory_.get(), kGpu, warpfit::kBf16, std::move(shape)) {}

  operator const wf_tensor&() const { return view_; }

 private:
  std::shared_ptr<void> memory_;
  warpfit::Tensor view_;
};

class Benchmark {
 public:
  Benchmark() {
    cache_ = std::filesystem::temp_directory_path() / "warpfit-benchmark-XXXXXX";
    if (mkdtemp(cache_.data()) == nullptr) throw std::runtime_error("cannot make a cache folder");
    CUcontext context = nullptr;
    check(DRIVER(cuInit)(0));
    check(DRIVER(cuDevicePrimaryCtxRetain)(&context, 0));
    check(DRIVER(cuCtxSetCurrent)(context));
    check(DRIVER(cuStreamCreate)(&stream_, CU_STREAM_NON_BLOCKING));
  }
  Benchmark(const Benchmark&) = delete;
  Benchmark& operator=(const Benchmark&) = delete;
  ~Benchmark() {
    std::error_code ignored;
    std::filesystem::remove_all(cache_, ignored);
  }

  /// From an initialised runtime to the end of the first call's kernels.
  void first_calls(const char* state) {
    const warpfit::Runtime runtime = open();
    const Matrix x(runtime, {4096, kCols}), y(runtime, {4096, kCols}), dx(runtime, {4096, kCols});
    const Matrix weight(runtime, {kCols}), dweight(runtime, {kCols});
    const auto first_call = [&](const char* name, const auto&... args) {
      const wf_stats before = runtime.stats();
      const double time = microseconds_of([&] {
        runtime.builtin(name).call(stream_, args...);
        runtime.synchronize(kGpu, stream_);
      });
      fmt::print(R"({{"part": "first call", "template": "{}", "cache": "{}", "ms": {:.2f}, )"
                 R"("compiles": {}, "tunes": {}}})"
                 "\n",
                 name, state, time / 1e3, runtime.stats().compiles - before.compiles,
                 runtime.stats().tunes - before.tunes);
    };
    first_call("rms_norm", x, weight, y);
    first_call("rms_norm_backward", y, x, weight, dx, dweight);
  }

  /// The bare launch is of the very kernel and parameters that warpfit launches.
  void warm_call() {
    const warpfit::Runtime runtime = open();
    const warpfit::Template norm = runtime.builtin("rms_norm");
    const Matrix x(runtime, {1, kCols}), weight(runtime, {kCols}), y(runtime, {1, kCols});
    const auto call = [&] { norm.call(stream_, x, weight, y, 1e-6); };
    call();

    CUgraph graph = nullptr;
    CUgraphNode node = nullptr;
    size_t nodes = 1;
    CUDA_KERNEL_NODE_PARAMS bare{};
    check(DRIVER(cuStreamBeginCapture)(stream_, CU_STREAM_CAPTURE_MODE_GLOBAL));
    call();
    check(DRIVER(cuStreamEndCapture)(stream_, &graph));
    check(DRIVER(cuGraphGetNodes)(graph, &node, &nodes));
    check(DRIVER(cuGraphKernelNodeGetParams)(node, &bare));
    const auto launch_kernel = DRIVER(cuLaunchKernel);
    const auto launch = [&] {
      check(launch_kernel(bare.func, bare.gridDimX, bare.gridDimY, bare.gridDimZ, bare.blockDimX,
                          bare.blockDimY, bare.blockDimZ, bare.sharedMemBytes, stream_,
                          bare.kernelParams, nullptr));
    };
    const auto times = medians(runtime, 100, {call, launch});
    fmt::print(R"({{"part": "c++ call", "us": {{"wf_call": {:.3f}, "cuLaunchKernel": {:.3f}}}}})"
               "\n",
               times[0], times[1]);
    check(DRIVER(cuGraphDestroy)(graph));
  }

  void region() {
    const warpfit::Runtime runtime = open();
    const warpfit::Template norm = runtime.builtin("rms_norm");
    const Matrix a(runtime, {1, kCols}), b(runtime, {1, kCols}), weight(runtime, {kCols});
    const auto ops = [&](const Matrix& x, const Matrix& y, void* stream) {
      for (int i = 0; i < kRegionOps; ++i)
        norm.call(stream, i % 2 == 0 ? x : y, weight, i % 2 == 0 ? y : x);
    };
    const auto run = [&](warpfit::Region& region, const Matrix& x, const Matrix& y) {
      region.run({x, y}, [&](void* stream) { ops(x, y, stream); }, stream_);
    };
    warpfit::Region still = runtime.region(kGpu);
    warpfit::Region moving = runtime.region(kGpu);
    int turn = 0;
    const auto times = medians(runtime, 1,
                               {[&] { ops(a, b, stream_); }, [&] { run(still, a, b); },
                                [&] { ++turn % 2 == 0 ? run(moving, a, b) : run(moving, b, a); }});
    fmt::print(R"({{"part": "region", "ops": {}, "replays": {}, "us": {{"launched": {:.1f}, )"
               R"("replayed": {:.1f}, "replayed, every pointer rebound": {:.1f}}}}})"
               "\n",
               kRegionOps, runtime.stats().graph_replays, times[0], times[1], times[2]);
  }

 private:
  [[nodiscard]] warpfit::Runtime open() const {
    wf_runtime_options options{};
    options.cache_dir = cache_.c_str();
    return warpfit::Runtime(options);
  }

  /// Each contender's host time for a call. They take turns, each starting on an idle GPU.
  std::vector<double> medians(const warpfit::Runtime& runtime, int calls,
                              const std::vector<std::function<void()>>& contenders) {
    std::vector<std::vector<double>> times(contenders.size());
    for (int round = 0; round < kRounds; ++round) {
      for (size_t i = 0; i < contenders.size(); ++i) {
        runtime.synchronize(kGpu, stream_);
        times[i].push_back(microseconds_of([&] {
          for (int call = 0; call < calls; ++call) contenders[i]();
        }));
      }
    }
    runtime.synchronize(kGpu, stream_);
    std::vector<double> result;
    for (std::vector<double>& each : times) {
      std::ranges::sort(each);
      result.push_back(each[each.size() / 2] / calls);
    }
    return result;
  }

  std::string cache_;
  CUstream stream_ = nullptr;
};

}  // namespace

int main(int count, char** arguments) try {
  Benchmark benchmark;
  if (count > 1 && std::string_view(arguments[1]) == "warm") {
    benchmark.warm_call();
    return 0;
  }
  benchmark.first_calls("cold");
  benchmark.first_calls("warm");
  benchmark.warm_call();
  benchmark.region();
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
