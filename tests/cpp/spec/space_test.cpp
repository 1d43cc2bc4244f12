#include "runtime/spec/space.hpp"

#include "runtime/spec/call.hpp"
#include "tests/cpp/spec/fixture.hpp"

namespace warpfit::core {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

Target target(int sm) {
  return {.arch = fmt::format("sm_{}", sm), .device = "", .sm = sm, .shared_bytes = 1024};
}

/// The configurations of a call on one bf16 tensor `y[rows, COLS]`.
std::vector<std::string> space(const std::string& lines, std::array<int64_t, 2> shape, int sm = 90,
                               uint64_t byte_offset = 0) {
  alignas(16) static char memory[16];
  const Declaration declaration = declare("out y[rows, COLS]: Elem;" + lines);
  const wf_tensor y{memory,       {WF_CPU, 0}, 2,          to_abi(Dtype::kBf16),
                    shape.data(), nullptr,     byte_offset};
  const wf_arg arg{WF_ARG_TENSOR, 0, {&y}};
  const Call call(declaration, {&arg, 1});
  std::vector<std::string> texts;
  for (const Configuration& configuration : search_space(declaration, call.scope, target(sm))) {
    texts.push_back(configuration.text);
  }
  return texts;
}

TEST(Buckets, ChangeAtThreeTimesAPowerOfFour) {
  EXPECT_EQ(bucket_of(1), 1);
  for (int64_t bucket = 1; bucket < int64_t{1} << 60; bucket *= 4) {
    EXPECT_EQ(bucket_of(3 * bucket - 1), bucket);
    EXPECT_EQ(bucket_of(3 * bucket), 4 * bucket);
  }
}

TEST(SearchSpace, StartsWithTheFirstConfigurationThatFits) {
  EXPECT_THAT(
      space("tune A = 4, 2; tune B = 3, 1; require A * B < 12; launch grid(1) block(1)", {1, 8}),
      ElementsAre("A=4 B=1", "A=2 B=3", "A=2 B=1"));
}

TEST(SearchSpace, SeesBucketsAndDropsRepeats) {
  EXPECT_THAT(
      space("tune A = bucket(rows), min(rows, 1024), COLS; launch grid(1) block(1)", {1025, 7}),
      ElementsAre("A=1024", "A=7"));
}

TEST(SearchSpace, SeesASizeItselfUnlessItAsksForTheBucket) {
  EXPECT_THAT(space("tune A = rows, bucket(rows); launch grid(1) block(1)", {500, 7}),
              ElementsAre("A=500", "A=256"));
  EXPECT_THAT(
      space("let twice = 2 * rows; let more = twice + 1; tune A = more; launch grid(1) block(1)",
            {500, 7}),
      ElementsAre("A=1001"));
}

TEST(SearchSpace, TakesCpuLinesOnlyInFastMode) {
  const std::string lines = "tune T = 64, 32; cpu T = 1; launch grid(1) block(T)";
  EXPECT_THAT(space(lines, {1, 8}, 0), ElementsAre("T=1"));
  EXPECT_THAT(space(lines, {1, 8}, 80), ElementsAre("T=64", "T=32"));
}

TEST(SearchSpace, NarrowsVectorsToTheAlignmentOfEveryRow) {
  const std::string lines = "tune VEC = 8, 2, 1; launch grid(1) block(1)";
  EXPECT_EQ(space(lines, {2, 16}).front(), "VEC=8");
  EXPECT_EQ(space(lines, {2, 16}, 90, 4).front(), "VEC=2");
  EXPECT_EQ(space(lines, {2, 16}, 90, 2).front(), "VEC=1");
  EXPECT_EQ(space(lines, {2, 6}).front(), "VEC=2");
  EXPECT_EQ(space(lines, {2, 7}).front(), "VEC=1");
}

TEST(SearchSpace, KeepsToTheTargetsLimits) {
  EXPECT_THAT(space("tune T = 64, 32; launch grid(1) block(T, 32)", {1, 8}), ElementsAre("T=32"));
  EXPECT_THAT(space("tune S = 1025, 1024; launch grid(1) block(1) shared(S)", {1, 8}),
              ElementsAre("S=1024"));
  const std::string clustered = "tune C = 2, 1; launch grid(C) block(1) cluster(C)";
  EXPECT_THAT(space(clustered, {1, 8}, 90), ElementsAre("C=2", "C=1"));
  EXPECT_THAT(space(clustered, {1, 8}, 80), ElementsAre("C=1"));
}

TEST(SearchSpace, SaysWhyNothingFits) {
  const auto refusal = [](const std::string& line) {
    return failure(WF_ERROR_ARGUMENT, [&] { space(line + "; launch grid(1) block(1)", {1, 7}); });
  };
  EXPECT_EQ(refusal("require COLS % 2 == 0 \"rows are halved\""),
            "rows are halved: it requires COLS % 2 == 0, but COLS=7");
  EXPECT_THAT(refusal("tune A = 4, 2; require COLS % A == 0"), HasSubstr("COLS=7, A=2"));
  EXPECT_THAT(refusal("type Elem = f32, f16"),
              HasSubstr("'y' is bf16, but must be one of f32, f16"));
}

}  // namespace
}  // namespace warpfit::core
