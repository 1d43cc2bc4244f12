#include <gmock/gmock.h>

#include <set>

#include "runtime/deploy/entry.hpp"
#include "runtime/plan/blueprint.hpp"
#include "runtime/spec/space.hpp"
#include "tests/cpp/support/failure.hpp"

namespace warpfit::core {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

constexpr std::string_view kTemplate = R"(// Größe
#pragma warpfit in     x[rows..., cols]: Elem strided
#pragma warpfit in     weight[WIDTH]: Weight optional
#pragma warpfit out    y[rows..., cols]: Out
#pragma warpfit scalar factor: f32 = 1
#pragma warpfit option MODE = 0
#pragma warpfit type   Out = Elem, f32
#pragma warpfit tune   VEC = alignment(16 / sizeof(Elem), x)
#pragma warpfit launch grid(rows) \
                       block(32)
__global__ void rows(Out* y) {}
)";

const Blueprint& blueprint() {
  static const Blueprint parsed = Blueprint::parse("rows.cu", kTemplate);
  return parsed;
}

std::vector<std::string> variants_in(const std::string& workload) {
  std::vector<std::string> variants;
  for (const Entry& entry : parse_workload(workload, "work.toml")) {
    for (const auto& each : calls_of(blueprint().declaration, entry, {})) {
      variants.push_back(describe_variant(blueprint().declaration, each->call().scope));
    }
  }
  return variants;
}

std::vector<std::string> variants_of(const std::string& values) {
  return variants_in("rows.a = { " + values + " }");
}

std::string refusal_of_text(const std::string& workload) {
  return failure(WF_ERROR_ARGUMENT, [&] { variants_in(workload); });
}

std::string refusal_of(const std::string& values) {
  return failure(WF_ERROR_ARGUMENT, [&] { variants_of(values); });
}

std::string replaced(std::string text, const std::string& from, const std::string& to) {
  for (size_t at = text.find(from); at != std::string::npos; at = text.find(from, at + to.size())) {
    text.replace(at, from.size(), to);
  }
  return text;
}

/// The same text as other editors save it.
std::vector<std::string> resaved(const std::string& text) {
  return {"\xEF\xBB\xBF" + text, replaced(text, "\n", "\r\n"), text.substr(0, text.size() - 1)};
}

TEST(Workloads, WhatALineLeavesOutTakesItsDefault) {
  EXPECT_THAT(
      variants_of("rows = 5, cols = 64, Elem = 'bf16'"),
      ElementsAre("rows~4 cols~64 Elem=bf16 WIDTH=0 Weight=f32 HAS_WEIGHT=0 Out=bf16 MODE=0"));
}

TEST(Workloads, RangesReachExactlyTheVariantsOfTheirSizes) {
  for (const auto [low, high] :
       {Range{0, 300}, {3, 3}, {11, 12}, {41, 50}, {185, 191}, {700, 790}}) {
    std::set<std::string> expected;
    for (int64_t cols = low; cols <= high; ++cols) {
      for (const int rows : {2, 3}) {
        expected.insert(
            variants_of(fmt::format("rows = {}, cols = {}, Elem = 'f16'", rows, cols))[0]);
      }
    }
    EXPECT_THAT(variants_of(fmt::format("rows = [2, 3], cols = [{}, {}], Elem = 'f16'", low, high)),
                testing::UnorderedElementsAreArray(expected));
  }
}

TEST(Workloads, ACallsLineNamesOnlyWhatItsShapeDoesNotExplain) {
  const auto line_for = [](int64_t cols, int64_t stride) {
    const std::array<int64_t, 2> shape{5, cols};
    const std::array<int64_t, 2> strides{stride, 1};
    const wf_tensor x{nullptr, {}, 2, to_abi(Dtype::kF16), shape.data(), strides.data(), 0};
    const wf_arg arg{WF_ARG_TENSOR, 1, {.tensor = &x}};
    const Call call(blueprint().declaration, {&arg, 1}, Call::Purpose::kDescribe);
    const std::string line = entry_of(blueprint().declaration, call).line();
    EXPECT_THAT(variants_in(line),
                ElementsAre(describe_variant(blueprint().declaration, call.scope)));
    return line.substr(line.find('{'));
  };
  EXPECT_EQ(line_for(66, 66), R"({ rows = 5, cols = 66, Elem = "f16", Out = "f16" })");
  EXPECT_EQ(line_for(64, 66),
            R"({ rows = 5, cols = 64, Elem = "f16", Out = "f16", x-alignment = 2 })");
}

TEST(Workloads, ARealIsWrittenPlainlyAndStaysReal) {
  const Entry entry{"t", "a", {{"b", 2.0}, {"c", double{0.1F}}, {"d", -1e20}, {"e", 1e-6}}, ""};
  EXPECT_EQ(entry.line(), "t.a = { b = 2.0, c = 0.1, d = -1e+20, e = 1e-06 }");
  EXPECT_EQ(parse_workload(entry.line(), "work.toml").at(0).line(), entry.line());
}

TEST(Workloads, ReadTheSameHoweverTheyWereSaved) {
  const std::string clean = "# Größe 大小\nrows.a = { rows = [1, 9], cols = 64, Elem = \"f16\" }\n";
  ASSERT_EQ(variants_in(clean).size(), 2);
  for (const std::string& text : resaved(clean)) EXPECT_EQ(variants_in(text), variants_in(clean));
  EXPECT_EQ(variants_in(replaced(clean, " ", "\t")), variants_in(clean));
  EXPECT_EQ(variants_in("[rows.a]\nrows = [\n  1,\n  9,\n]\ncols = 64\nElem = 'f16'\n"),
            variants_in(clean));
}

TEST(Templates, ReadTheSameHoweverTheyWereSaved) {
  for (const std::string& text : resaved(std::string(kTemplate))) {
    EXPECT_EQ(Blueprint::parse("my folder/rows.cu", text).fingerprint, blueprint().fingerprint);
  }
  const Blueprint tabbed = Blueprint::parse("rows.cu", replaced(std::string(kTemplate), " ", "\t"));
  EXPECT_EQ(tabbed.declaration.key, blueprint().declaration.key);
}

TEST(Workloads, AWrongValueIsNamed) {
  const std::string valid = "rows = 1, cols = 8, Elem = 'f16', ";
  EXPECT_THAT(refusal_of("rows = 1, Elem = 'f16'"), HasSubstr("needs a value for 'cols'"));
  EXPECT_THAT(refusal_of(valid + "mode = 1"), HasSubstr("'mode' means nothing here"));
  EXPECT_THAT(refusal_of(valid + "Weight = 'f16'"), HasSubstr("'Weight' means nothing here"));
  EXPECT_THAT(refusal_of(valid + "MODE = 1.5"), HasSubstr("'MODE' must be one whole number"));
  EXPECT_THAT(refusal_of(valid + "HAS_WEIGHT = 2"), HasSubstr("from 0 to 1"));
  EXPECT_THAT(refusal_of(valid + "x-alignment = 3"), HasSubstr("power of two"));
  EXPECT_THAT(refusal_of(valid + "HAS_WEIGHT = true, Weight = 'f16', WIDTH = [1, 8]"),
              HasSubstr("'WIDTH' is compiled in"));
  EXPECT_THAT(refusal_of("rows = -1, cols = 8, Elem = 'f16'"), HasSubstr("'rows' is -1"));
  EXPECT_THAT(refusal_of("rows = [9, 1]"), HasSubstr("work.toml:1: 'rows' must be"));
  EXPECT_THAT(refusal_of("rows = [1, 2, 3]"), HasSubstr("[lowest, highest]"));
}

TEST(Workloads, AValueNeverBecomesCode) {
  EXPECT_THAT(refusal_of("rows = 1, cols = 8, Elem = 'f16; int planted'"),
              HasSubstr("'Elem' must be a dtype"));
  EXPECT_THAT(refusal_of("rows = 1, cols = 8, Elem = 'f16', MODE = '1; int planted'"),
              HasSubstr("whole number"));
}

TEST(Workloads, ABrokenFileNamesItsLine) {
  EXPECT_THAT(refusal_of_text("\n\nrows.a = { rows = }"), HasSubstr("work.toml:3:"));
  EXPECT_THAT(refusal_of_text("\nrows = { rows = 1 }"), HasSubstr("work.toml:2: a line must be"));
  EXPECT_THAT(refusal_of_text("rows.a = {}\nrows.a = {}"), HasSubstr("work.toml:2:"));
  EXPECT_THAT(refusal_of_text("rows.größe = {}"), HasSubstr("a workload is ASCII"));
  EXPECT_THAT(refusal_of_text("[[#"), HasSubstr("work.toml:1:"));
  EXPECT_THAT(refusal_of_text(std::string("\xFF\xFE#\0", 4)), HasSubstr("UTF-8"));
}

TEST(Workloads, LimitsAreNamed) {
  EXPECT_THAT(refusal_of_text(std::string(kMaxWorkloadBytes + 1, '\n')),
              HasSubstr("4194304 bytes"));
  EXPECT_THAT(refusal_of_text(replaced(std::string(100000, '.'), ".", "a.") + "a = 1"),
              HasSubstr("4096 bytes"));
  EXPECT_THAT(refusal_of_text("a = " + std::string(1000, '[')), HasSubstr("depth"));
  const Blueprint cube = Blueprint::parse("cube", R"(
#pragma warpfit out y[a, b, c, d]: f32
#pragma warpfit launch grid(1) block(1)
__global__ void cube(float* y) {})");
  const Range wide{1, 1 << 20};
  const Entry entry{"cube", "", {{"a", wide}, {"b", wide}, {"c", wide}, {"d", wide}}, ""};
  EXPECT_THAT(failure(WF_ERROR_ARGUMENT, [&] { calls_of(cube.declaration, entry, {}); }),
              HasSubstr("more than 4096 variants"));
}

TEST(Workload, ARangeReachesEverySizeThatATunableIsMadeFrom) {
  const Blueprint exact = Blueprint::parse("exact.cu", R"(
    #pragma warpfit out    y[n]: f32
    #pragma warpfit tune   THREADS = ceil_pow2(n)
    #pragma warpfit launch grid(1) block(THREADS)
    __global__ void exact(float* y) {})");
  const auto variants = [&](const std::string& range) {
    std::vector<std::string> all;
    const Entry entry = parse_workload("exact.a = { n = " + range + " }", "work.toml").at(0);
    for (const auto& each : calls_of(exact.declaration, entry, {}))
      all.push_back(describe_variant(exact.declaration, each->call().scope));
    return all;
  };
  EXPECT_THAT(variants("[4, 6]"), ElementsAre("n=4", "n=5", "n=6"));
  EXPECT_THAT(failure(WF_ERROR_ARGUMENT, [&] { variants("[1, 8192]"); }), HasSubstr("bucket(n)"));
}

}  // namespace
}  // namespace warpfit::core
