#include <random>

#include "tests/cpp/spec/fixture.hpp"

namespace warpfit::core {
namespace {

using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::StartsWith;

constexpr std::string_view kSource = R"(// A comment with #pragma warpfit in it.
#pragma warpfit in     x[rows..., COLS]: Elem strided
#pragma warpfit in     bias[COLS]: f32 optional values(0, 2)  // So is this.
#pragma warpfit out    y[rows..., 2 * COLS]: Elem
#pragma warpfit scalar eps: f32 = 1e-6
#pragma warpfit tune   THREADS = 128, \
                                 256
/* #pragma warpfit nonsense */
#pragma warpfit launch grid(rows) block(THREADS) dependent
__global__ void __launch_bounds__(THREADS) kernel(
    Elem* __restrict__ y, Strided<const Elem, 2> x, /* unused, */ float eps) {}
)";

std::string refusal(const std::string& source, const Files& files = {}) {
  return failure(WF_ERROR_TEMPLATE, [&] { parse_declaration(scan(source, files)); });
}

TEST(Declaration, HoldsWhatTheLinesSay) {
  const Declaration declaration = parse_declaration(scan(std::string(kSource)));
  ASSERT_EQ(declaration.parameters.size(), 4);
  const auto& [x, bias, y, eps] = std::tie(declaration.parameters[0], declaration.parameters[1],
                                           declaration.parameters[2], declaration.parameters[3]);
  EXPECT_TRUE(x.folds && x.strided && x.is_read() && !x.is_written());
  EXPECT_TRUE(bias.presence && bias.values && !bias.folds);
  EXPECT_EQ(y.axes[1].size.text(), "2 * COLS");
  EXPECT_EQ(y.type.variable, x.type.variable);
  EXPECT_EQ(eps.fallback, 1e-6);
  EXPECT_EQ(declaration.definitions.at(0).values.size(), 2);

  const Stage& stage = declaration.stages.at(0);
  EXPECT_TRUE(stage.dependent);
  EXPECT_EQ(stage.line, 10);
  std::vector<std::string> fields;
  for (const Field& field : stage.fields)
    fields.push_back(declaration.parameters[field.index].name);
  EXPECT_THAT(fields, ElementsAre("y", "x", "eps"));
}

TEST(Declaration, ReadsAnExponentAsCDoes) {
  for (const auto& [text, value] : {std::pair("1e+3", 1e3), {"2.5E-2", 2.5e-2}, {"1E3", 1e3}}) {
    const std::string scalar = std::string("scalar a: f32 = ") + text;
    const Declaration declaration = declare(scalar + "; out y[n]: f32; launch grid(1) block(1)");
    EXPECT_EQ(declaration.parameters[0].fallback, value);
  }
}

TEST(Declaration, ReadsAFileSavedOnWindows) {
  std::string saved = "\xEF\xBB\xBF";
  for (const char c : kSource) saved += c == '\n' ? "\r\n" : std::string(1, c);
  EXPECT_EQ(scan(saved).code, scan(std::string(kSource)).code);
  EXPECT_THAT(refusal(std::string("\xFF\xFE#\0", 4)), HasSubstr("UTF-8"));
}

TEST(Declaration, AnErrorNamesItsLineAndCause) {
  const std::pair<const char*, const char*> cases[] = {
      {"input x[n]: f32", "found 'input'"},
      {"in x[n] f32", "expected ':'"},
      {"in x[n]: float", "'float' is no dtype"},
      {"in y[n]: f32", "'y' is already declared"},
      {"in x[n]: f32 sparse", "found 'sparse'"},
      {"in x[n]: f32 strided", "two axes"},
      {"in x[a, b, c, d, e, f, g, h, i]: f32", "at most 8 axes"},
      {"in x[n?, C]: f32", "broadcast"},
      {"scalar s: f16", "f32, f64, i32 or i64"},
      {"option flag = 1", "upper-case"},
      {"let HALF = n / 2", "lower-case"},
      {"tune A =", "the line ends"},
      {"tune A = 1 2", "found '2'"},
      {"cpu A = 1", "not a tunable"},
      {"require y > 0", "'y' is not an integer"},
      {"require n > T", "one winner serves many sizes"},
      {"tolerance -1", "negative"},
      {"launch grid(1) block(n)", "known when compiling"},
      {"launch other grid(1) block(1)", "no __global__ function 'other'"},
      {"tune A = 1 × 2", "found '×'"},
  };
  for (const auto& [line, cause] : cases) {
    const std::string lines =
        fmt::format("out y[n]: f32; tune T = 1, 2; {}; launch grid(1) block(1)", line);
    EXPECT_THAT(failure(WF_ERROR_TEMPLATE, [&] { declare(lines); }),
                AllOf(StartsWith("test.cu:3: "), HasSubstr(cause)));
  }
}

TEST(Declaration, MustBeComplete) {
  const auto incomplete = [](const std::string& lines, const std::string& parameters = "") {
    return failure(WF_ERROR_TEMPLATE, [&] { declare(lines, parameters); });
  };
  EXPECT_THAT(refusal(""), HasSubstr("launch"));
  EXPECT_THAT(incomplete("in x[n]: f32; launch grid(1) block(1)"), HasSubstr("no 'out'"));
  EXPECT_THAT(incomplete("out y[n]: f32; launch grid(1) block(1)", "float* z"),
              StartsWith("test.cu:3: the kernel's parameter 'z'"));
}

TEST(Declaration, BoundsItsSearchSpace) {
  std::string lines = "out y[n]: f32;";
  for (int i = 0; i < 17; ++i) lines += fmt::format("tune T{} = 0, 1;", i);
  EXPECT_THAT(failure(WF_ERROR_TEMPLATE, [&] { declare(lines + "launch grid(1) block(1)"); }),
              HasSubstr("65536"));
}

TEST(Includes, AreCollectedOnceEvenInACycle) {
  const Files files{{"a.cuh", "#include \"b.cuh\""}, {"b.cuh", "#include \"a.cuh\""}};
  std::vector<std::string> names;
  for (const SourceFile& file : scan("#include \"a.cuh\"", files).headers)
    names.push_back(file.name);
  EXPECT_THAT(names, ElementsAre(kBaseHeader, "a.cuh", "b.cuh"));
}

TEST(Includes, NameTheLineThatCannotBeServed) {
  EXPECT_THAT(refusal("#include \"a.cuh\"", {{"a.cuh", "\n#include \"gone.cuh\""}}),
              StartsWith("a.cuh:2: cannot read \"gone.cuh\""));
  EXPECT_THAT(refusal("#include <cuda_fp16.h>"),
              StartsWith("test.cu:1: cannot find <cuda_fp16.h>"));
}

// Worth most under the sanitizers.
TEST(Declaration, DamagedTextIsParsedOrRefused) {
  std::mt19937 random(1);
  int refused = 0;
  for (int trial = 0; trial < 3000; ++trial) {
    std::string text(kSource);
    for (int edit = 0; edit < 3; ++edit) {
      text.replace(random() % text.size(), random() % 4,
                   kSource.substr(random() % kSource.size(), random() % 4));
    }
    if (trial % 4 == 0) text.resize(random() % text.size());
    try {
      parse_declaration(scan(text));
    } catch (const Error& error) {
      ASSERT_EQ(error.status(), WF_ERROR_TEMPLATE) << text;
      ASSERT_THAT(error.what(), StartsWith("test.cu")) << text;
      ++refused;
    }
  }
  EXPECT_GT(refused, 1000);
}

}  // namespace
}  // namespace warpfit::core
