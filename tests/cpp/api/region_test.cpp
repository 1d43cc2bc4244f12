#include "tests/cpp/api/fixture.hpp"

namespace warpfit::test {
namespace {

using testing::Each;
using testing::HasSubstr;

class Regions : public RuntimeTest {
 protected:
  /// sum += 3 term, in two calls.
  void step(const wf_tensor& term, const wf_tensor& sum) {
    region.run({term, sum}, [&](void* stream) {
      ++bodies;
      axpy.call(stream, term, sum, 1);
      axpy.call(stream, term, sum, 2);
    });
  }

  Runtime runtime = start();
  Template axpy = runtime.parse("axpy.cu", kAxpy);
  Region region = runtime.region(runtime.default_device());
  Array x{runtime, iota(100)};
  Array y{runtime, Floats(100)};
  int bodies = 0;
};

TEST_F(Regions, ARepeatIsCapturedAndThenReplayed) {
  for (int i = 1; i <= 5; ++i) {
    step(x, y);
    EXPECT_EQ(y.read(), iota(100, 3.F * i));
  }
  EXPECT_EQ(bodies, 2);
  EXPECT_EQ(runtime.stats().graph_captures, 1);
  EXPECT_EQ(runtime.stats().graph_replays, 4);
  EXPECT_EQ(runtime.stats().launches, 10);
}

TEST_F(Regions, AReplayFollowsItsTensors) {
  std::vector<Array> outputs;
  for (int i = 0; i < 5; ++i) {
    step(Array(runtime, iota(100, i)), outputs.emplace_back(runtime, Floats(100)));
    runtime.synchronize(runtime.default_device());
  }
  for (int i = 0; i < 5; ++i) EXPECT_EQ(outputs[i].read(), iota(100, 3.F * i));
  EXPECT_EQ(bodies, 2);
}

TEST_F(Regions, AReplayRewritesTensorMaps) {
  const Template copy = runtime.parse("copy.cu", R"(
#pragma warpfit in     x[n]: f32
#pragma warpfit out    y[n]: f32
#pragma warpfit tma    from = x box(128)
#pragma warpfit launch grid(1) block(128) shared(1024)
#include "lib/tma.cuh"
__global__ void copy(float* y, const auto& from, i64 n) {
  struct Shared { float box[128]; Mbarrier loaded; };
  Shared& shared = aligned_shared<Shared>();
  if (threadIdx.x == 0) shared.loaded.init(1);
  publish_mbarriers();
  if (threadIdx.x == 0) {
    shared.loaded.arrive_expecting(sizeof(shared.box));
    load_box(shared.box, from, {0}, shared.loaded);
  }
  shared.loaded.wait(0);
  if (threadIdx.x < n) y[threadIdx.x] = shared.box[threadIdx.x];
})");
  try {
    copy(x, y);
  } catch (const Error& error) {
    ASSERT_THAT(error.what(), HasSubstr("TMA needs Hopper"));
    GTEST_SKIP();
  }
  std::vector<Array> inputs;
  for (int i = 1; i <= 4; ++i) {
    const wf_tensor& input = inputs.emplace_back(runtime, iota(100, i));
    region.run({input, y}, [&](void* stream) { copy.call(stream, input, y); });
    EXPECT_EQ(y.read(), iota(100, i));
  }
  EXPECT_EQ(runtime.stats().graph_replays, 3);
}

TEST_F(Regions, TheTensorsCanBeAVector) {
  std::vector<Array> terms;
  for (int i = 1; i <= 3; ++i) {
    const std::vector<wf_tensor> tensors{terms.emplace_back(runtime, iota(100, i)), y};
    region.run(tensors, [&](void* stream) { axpy.call(stream, tensors[0], tensors[1]); });
  }
  EXPECT_EQ(y.read(), iota(100, 6));
  EXPECT_EQ(runtime.stats().graph_replays, 2);
}

TEST_F(Regions, AReplayFollowsViewsIntoItsTensors) {
  for (int i = 0; i < 4; ++i) {
    const Array both(runtime, Floats(8, 1));
    region.run({both},
               [&](void* stream) { axpy.call(stream, both.view({4}), both.view({4}, {}, 4)); });
    EXPECT_EQ(both.read(), (Floats{1, 1, 1, 1, 2, 2, 2, 2}));
  }
  EXPECT_EQ(runtime.stats().graph_replays, 3);
}

TEST_F(Regions, TensorsThatWereOneAtCaptureMayPart) {
  const Array both(runtime, Floats(100, 1));
  for (int i = 0; i < 3; ++i) step(both, both);
  step(x, y);
  EXPECT_EQ(y.read(), iota(100, 3));
  EXPECT_EQ(x.read(), iota(100));
  EXPECT_THAT(both.read(), Each(6 * 6 * 6));
}

TEST_F(Regions, WarmAtOneLengthItIsRightAtAnother) {
  for (int i = 0; i < 3; ++i) step(x, y);
  const Array longer(runtime, Floats(1000));
  for (int i = 0; i < 3; ++i) step(Array(runtime, iota(1000)), longer);
  step(x, y);
  EXPECT_EQ(longer.read(), iota(1000, 9));
  EXPECT_EQ(y.read(), iota(100, 12));
  EXPECT_EQ(bodies, 4);
}

TEST_F(Regions, AMisalignedTensorIsNotGivenToAWideKernel) {
  const Template width = runtime.parse("width.cu", R"(
    #pragma warpfit out    y[n]: f32
    #pragma warpfit tune   VEC = 4, 1
    #pragma warpfit launch grid(n) block(1)
    __global__ void width(float* y) { y[blockIdx.x] = VEC; })");
  for (const int64_t first : {0, 4, 8, 13}) {
    const Tensor view = y.view({1}, {}, first);
    region.run({view}, [&](void* stream) { width.call(stream, view); });
  }
  EXPECT_EQ(y.read()[8], 4);
  EXPECT_EQ(y.read()[13], 1);
}

TEST_F(Regions, AGraphKeepsItsWorkspaceAndCodeAlive) {
  std::optional<Template> reverse = runtime.parse("reverse.cu", R"(
    #pragma warpfit inout     y[n]: f32
    #pragma warpfit workspace copy[n]: f32
    #pragma warpfit launch    save grid(n) block(1)
    #pragma warpfit launch    load grid(n) block(1)
    __global__ void save(const float* y, float* copy) { copy[blockIdx.x] = y[blockIdx.x]; }
    __global__ void load(float* y, const float* copy, i64 n) {
      y[blockIdx.x] = copy[n - 1 - blockIdx.x];
    })");
  const auto run = [&] { region.run({x}, [&](void* stream) { reverse.value().call(stream, x); }); };
  run();
  run();
  (*reverse)(Array(runtime, Floats(100000)));
  reverse.reset();
  const std::vector<Array> newcomers{{runtime, Floats(100, 7)}, {runtime, Floats(100, 7)}};
  run();
  const Floats reversed = x.read();
  EXPECT_EQ(Floats(reversed.rbegin(), reversed.rend()), iota(100));
  for (const Array& newcomer : newcomers) EXPECT_THAT(newcomer.read(), Each(7));
}

TEST_F(Regions, AKeysFirstCallInsideACaptureRunsTheDefault) {
  for (int i = 0; i < 3; ++i) {
    region.run({x, y}, [&](void* stream) {
      if (i > 0) axpy.call(stream, x, y);
    });
  }
  EXPECT_EQ(y.read(), iota(100, 2));
  EXPECT_EQ(runtime.stats().tunes, 0);
  axpy(x, y);
  EXPECT_EQ(runtime.stats().tunes, 1);
}

TEST_F(Regions, ARegionInsideAnotherJoinsItsGraph) {
  Region outer = runtime.region(runtime.default_device());
  for (int i = 0; i < 4; ++i) {
    const Array sum(runtime, Floats(100));
    outer.run({x, sum}, [&](void* stream) {
      for (int repeat = 0; repeat < 3; ++repeat) {
        region.run({x, sum}, [&](void* inner) { axpy.call(inner, x, sum); }, stream);
      }
    });
    EXPECT_EQ(sum.read(), iota(100, 3));
  }
}

TEST_F(Regions, AFailedCaptureRunsNothingAndLeavesTheRegionUsable) {
  const auto run = [&](bool fails) {
    region.run({x, y}, [&](void* stream) {
      axpy.call(stream, x, y);
      if (fails) axpy.call(stream, x, 1.0);
    });
  };
  run(false);
  EXPECT_THAT(failure(WF_ERROR_ARGUMENT, [&] { run(true); }), HasSubstr("'y'"));
  EXPECT_EQ(y.read(), iota(100, 1));
  for (int i = 0; i < 3; ++i) run(false);
  EXPECT_EQ(y.read(), iota(100, 4));
  EXPECT_EQ(runtime.stats().graph_replays, 3);
}

TEST_F(Regions, EachBodyHasAGraphOfItsOwn) {
  for (int i = 1; i <= 4; ++i) {
    step(x, y);
    region.run({x, y}, [&](void* stream) { axpy.call(stream, x, y, 7); });
    EXPECT_EQ(y.read(), iota(100, 10.F * i));
  }
  EXPECT_EQ(runtime.stats().graph_replays, 6);
}

TEST_F(Regions, ABodyWhoseScalarChangesIsNotReplayed) {
  for (const double a : {1, 2, 3, 3, 3, 8}) {
    region.run({x, y}, [&](void* stream) { axpy.call(stream, x, y, a); });
  }
  EXPECT_EQ(y.read(), iota(100, 20));
  EXPECT_THAT(warnings, testing::ElementsAre(HasSubstr("scalars differ")));
}

TEST_F(Regions, AResetLetsABodyChange) {
  for (const double a : {1, 5}) {
    region.reset();
    for (int i = 0; i < 3; ++i) {
      region.run({x, y}, [&](void* stream) { axpy.call(stream, x, y, a); });
    }
    runtime.synchronize(runtime.default_device());
  }
  EXPECT_EQ(y.read(), iota(100, 18));
  EXPECT_EQ(runtime.stats().graph_replays, 4);
}

}  // namespace
}  // namespace warpfit::test
