// A session's graphs, on an export that has every kind of launch that a graph must rewrite.

#include "tests/cpp/api/fixture.hpp"
#include "tests/cpp/deploy/pool.hpp"

namespace warpfit::test {
namespace {

using Lengths = std::vector<int64_t>;

constexpr int64_t kLong = 1000;

constexpr auto kFetch = R"(
#pragma warpfit in     x[n]: f32
#pragma warpfit out    y[n]: f32
#pragma warpfit tma    from = x box(128)
#pragma warpfit launch grid(ceil_div(n, 128)) block(128) shared(1024)
#include "lib/tma.cuh"
__global__ void fetch(float* y, const auto& from, i64 n) {
  struct Shared { float box[128]; Mbarrier loaded; };
  Shared& shared = aligned_shared<Shared>();
  const int first = blockIdx.x * 128;
  if (threadIdx.x == 0) shared.loaded.init(1);
  publish_mbarriers();
  if (threadIdx.x == 0) {
    shared.loaded.arrive_expecting(sizeof(shared.box));
    load_box(shared.box, from, {first}, shared.loaded);
  }
  shared.loaded.wait(0);
  if (first + threadIdx.x < n) y[first + threadIdx.x] = shared.box[threadIdx.x];
})";

/// For cards without TMA.
constexpr auto kCopy = R"(
#pragma warpfit in     x[n]: f32
#pragma warpfit out    y[n]: f32
#pragma warpfit launch grid(n) block(1)
__global__ void copy(const float* x, float* y) { y[blockIdx.x] = x[blockIdx.x]; })";

/// y is x backwards plus b, and its first n / 1000 elements are then negated.
constexpr auto kMirror = R"(
#pragma warpfit in        x[n]: f32
#pragma warpfit in        b[n]: f32
#pragma warpfit out       y[n]: f32
#pragma warpfit workspace saved[n]: f32
#pragma warpfit tune      THREADS = 32, 64
#pragma warpfit let       TEAM = SM >= 90 ? 2 : 1
#pragma warpfit launch    save grid(2 * ceil_div(n, 2 * THREADS)) block(THREADS) cluster(TEAM)
#pragma warpfit launch    load grid(ceil_div(n, THREADS)) block(THREADS) dependent
#pragma warpfit launch    negate grid(n / 1000) block(1)
#include "lib/cluster.cuh"
__global__ void save(const float* x, float* saved, i64 n) {
  admit_next_kernel();
  const i64 i = (blockIdx.x / TEAM * TEAM + cluster_rank()) * THREADS + threadIdx.x;
  if (i < n) saved[i] = x[i];
}
__global__ void load(const float* saved, const float* b, float* y, i64 n) {
  wait_for_previous_kernel();
  const i64 i = blockIdx.x * THREADS + threadIdx.x;
  if (i < n) y[i] = saved[n - 1 - i] + b[i];
}
__global__ void negate(float* y) { y[blockIdx.x] = -y[blockIdx.x]; })";

constexpr auto kPlan = R"({
"format": "warpfit-plan", "version": 1, "lengths": ["n"], "requires": [],
"templates": ["fetch", "copy", "mirror"],
"buffers": [
  {"role": "input", "name": "a", "dtype": "f32", "shape": ["n"]},
  {"role": "input", "name": "b", "dtype": "f32", "shape": ["n"]},
  {"role": "output", "name": "y", "dtype": "f32", "shape": ["n"]},
  {"role": "scratch", "dtype": "f32", "shape": ["n"]}],
"steps": [
  {"template": 0, "when": "SM >= 90", "args": {
    "x": {"buffer": 0, "offset": 0, "shape": ["n"], "strides": [1]},
    "y": {"buffer": 3, "offset": 0, "shape": ["n"], "strides": [1]}}},
  {"template": 1, "when": "SM < 90", "args": {
    "x": {"buffer": 0, "offset": 0, "shape": ["n"], "strides": [1]},
    "y": {"buffer": 3, "offset": 0, "shape": ["n"], "strides": [1]}}},
  {"template": 2, "args": {
    "x": {"buffer": 3, "offset": 0, "shape": ["n"], "strides": [1]},
    "b": {"buffer": 1, "offset": 0, "shape": ["n"], "strides": [1]},
    "y": {"buffer": 2, "offset": 0, "shape": ["n"], "strides": [1]}}}]})";

/// The tensors of one run.
struct Job {
  Job(const Runtime& runtime, int64_t length, float step = 1)
      : size(length),
        a(runtime, iota(length, step)),
        b(runtime, iota(length, 7)),
        y(runtime, Floats(length)) {}

  void run(Session& session) const {
    session.run({{"a", a.view({size})}, {"b", b.view({size})}, {"y", y.view({size})}});
  }

  void check() const {
    Floats expected = b.read();
    const Floats mirrored = a.read();
    for (int64_t i = 0; i < size; ++i) expected[i] += mirrored[size - 1 - i];
    for (int64_t i = 0; i < size / kLong; ++i) expected[i] = -expected[i];
    EXPECT_EQ(y.read(), expected) << "at length " << size;
  }

  int64_t size;
  Array a;
  Array b;
  Array y;
};

/// The parameter says whether to emulate a GPU, which also checks every access against its bounds.
class Buckets : public RuntimeTest, public testing::WithParamInterface<bool> {
 protected:
  void SetUp() override {
    if (GetParam() && runtime.default_device().type != WF_CPU) GTEST_SKIP() << "there is a GPU";
    write("model/templates/fetch.cu", kFetch);
    write("model/templates/copy.cu", kCopy);
    write("model/templates/mirror.cu", kMirror);
    write("model/plan.json", kPlan);
    write("model/weights.safetensors", std::string("\2\0\0\0\0\0\0\0{}", 10));
  }

  Runtime open(wf_mode mode) {
    wf_runtime_options settings = options(mode);
    settings.emulate = GetParam() ? 1 : 0;
    return Runtime(settings);
  }

  Session start_session(const wf_session_options& settings = {}) {
    return runtime.model(folder / "model").session(settings);
  }

  /// Queues all the runs before it reads any result, each on tensors of its own.
  void run(Session& session, const Lengths& lengths) {
    std::vector<Job> jobs;
    jobs.reserve(lengths.size());
    for (const int64_t length : lengths) jobs.emplace_back(runtime, length, ++step);
    for (const Job& job : jobs) job.run(session);
    for (const Job& job : jobs) job.check();
  }

  Runtime runtime = open(WF_MODE_DEFAULT);
  float step = 0;
};

TEST_P(Buckets, NewLengthsReplayOneGraphAtTheirFirstRun) {
  Session session = start_session();
  run(session, {760});
  EXPECT_EQ(runtime.stats().graph_captures, 0);
  const Lengths lengths{200, 759, 201, 512, 333, 700, 256, 640};
  run(session, lengths);
  EXPECT_EQ(runtime.stats().graph_captures, 1);
  EXPECT_EQ(runtime.stats().graph_replays, lengths.size());
  EXPECT_EQ(runtime.stats().launches, 3 * (1 + lengths.size()));
}

TEST_P(Buckets, LengthsAlternateOnTheSameTensorsAndOnMovedOnes) {
  Session session = start_session();
  const std::array jobs{Job(runtime, 700), Job(runtime, 200, 2), Job(runtime, 700, 3)};
  for (const size_t index : {0, 1, 0, 0, 1, 2, 0, 2, 1, 1}) {
    const Job& job = jobs.at(index);
    const Floats zeros(job.size);
    const wf_tensor& y = job.y;
    runtime.copy(y.device, y.data, zeros.data(), zeros.size() * sizeof(float));
    job.run(session);
    job.check();
  }
  EXPECT_EQ(runtime.stats().graph_captures, 1);
  EXPECT_EQ(runtime.stats().graph_replays, 9);
}

TEST_P(Buckets, AGraphOutlivesTheScratchMemory) {
  Pool pool{runtime, {}};
  Session session = start_session(pool.options());
  run(session, {200, 200, 400, 200, 700, 400, 200});
  EXPECT_EQ(pool.lent.size(), 1);

  pool.is_empty = true;
  failure(WF_ERROR_OUT_OF_MEMORY, [&] { Job(runtime, 900).run(session); });
  pool.is_empty = false;
  run(session, {200, 900, 700});
  EXPECT_EQ(runtime.stats().graph_captures, 1);
  EXPECT_EQ(runtime.stats().graph_replays, 9);
}

TEST_P(Buckets, ALaunchWithAnEmptyGridEndsABucket) {
  Session session = start_session();
  run(session, {2100, kLong - 1, kLong, 800, 2000, 900, 1500});
  EXPECT_EQ(runtime.stats().graph_captures, 2);
  EXPECT_EQ(runtime.stats().graph_replays, 5);
  EXPECT_EQ(runtime.stats().launches, 4 * 4 + 3 * 3);
}

TEST_P(Buckets, InputsThatWereOneTensorMayPart) {
  Session session = start_session();
  Job shared(runtime, 300);
  shared.b = shared.a;
  for (int i = 0; i < 3; ++i) shared.run(session);
  shared.check();
  run(session, {300, 300});
  EXPECT_EQ(runtime.stats().graph_captures, 1);
  EXPECT_EQ(runtime.stats().graph_replays, 4);
}

TEST_P(Buckets, AGraphOutlivesTheLengthsThatMadeIt) {
  Session session = start_session();
  Lengths lengths{1500, 1501};
  for (int64_t length = 1; length <= 260; ++length) lengths.push_back(length);
  lengths.insert(lengths.end(), {1500, 1, 260});
  run(session, lengths);
  EXPECT_EQ(runtime.stats().graph_captures, 2);
  EXPECT_EQ(runtime.stats().graph_replays, lengths.size() - 2);
}

TEST_P(Buckets, ABucketIsTunedBeforeItsFirstRun) {
  if (GetParam()) GTEST_SKIP() << "emulation does not tune";
  runtime = open(WF_MODE_TUNE);
  Session session = start_session();
  run(session, {700});
  EXPECT_EQ(runtime.stats().tunes, 1);
  run(session, {200, 700, 500});
  EXPECT_EQ(runtime.stats().tunes, 1);
  EXPECT_EQ(runtime.stats().graph_captures, 1);
  EXPECT_EQ(runtime.stats().graph_replays, 3);
}

INSTANTIATE_TEST_SUITE_P(, Buckets, testing::Bool(),
                         [](const auto& each) { return each.param ? "Emulated" : "Native"; });

}  // namespace
}  // namespace warpfit::test
