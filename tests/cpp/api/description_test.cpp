#include <array>

#include "tests/cpp/api/fixture.hpp"

namespace warpfit::test {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::StrEq;
using Descriptions = RuntimeTest;

constexpr const char* kGather = R"(
#pragma warpfit in     x[rows..., COLS]: Elem strided
#pragma warpfit let    last = rows - 1
#pragma warpfit in     places[2 * rows]: i32 values(0, last) sorted
#pragma warpfit type   Result = Elem, f64
#pragma warpfit out    y[COLS]: Result
#pragma warpfit scalar gain: f32 = 1.5
#pragma warpfit launch grid(1) block(1)
__global__ void gather(Result* y) {})";

TEST_F(Descriptions, AParameterHasAllThatItsLineSays) {
  const Template gather = start().parse("gather", kGather);
  const auto at = [&](size_t index) { return *wf_template_parameter(gather.get(), index); };
  EXPECT_THAT(std::vector(at(0).axes, at(0).axes + at(0).ndim),
              ElementsAre(StrEq("rows"), StrEq("COLS")));
  EXPECT_TRUE(at(0).folds && at(0).strided && !at(0).sorted && at(0).low == nullptr);
  EXPECT_TRUE(!at(1).folds && !at(1).strided && at(1).sorted);
  EXPECT_STREQ(at(1).high, "last");
  EXPECT_STREQ(at(1).dtypes, "i32");
  EXPECT_STREQ(at(2).dtypes, "* f64");
  EXPECT_EQ(at(3).default_value, 1.5);
}

TEST_F(Descriptions, AnExpressionNeedsOnlyTheValuesThatItUses) {
  const Template gather = start().parse("gather", kGather);
  const auto value = [&](const char* expression, const char* name = "rows") {
    const int64_t five = 5;
    int64_t result = 0;
    check(wf_template_evaluate(gather.get(), expression, &name, &five, 1, &result));
    return result;
  };
  EXPECT_EQ(value(wf_template_parameter(gather.get(), 1)->axes[0]), 10);
  EXPECT_EQ(value("last"), 4);
  EXPECT_THAT(failure(WF_ERROR_ARGUMENT, [&] { value("COLS"); }), HasSubstr("value of 'COLS'"));
  EXPECT_THAT(failure(WF_ERROR_ARGUMENT, [&] { value("1", "Elem"); }), HasSubstr("'Elem' is not"));
  failure(WF_ERROR_TEMPLATE, [&] { value("rows rows"); });
}

TEST_F(Descriptions, TheHeadersAreThoseThatWereRead) {
  write("include/a.cuh", "#include \"deep/b.cuh\"\n");
  write("include/deep/b.cuh", kAxpy);
  write("kernels/unread.cuh", "");
  const std::string far = write("far/c.cuh", "");
  const std::string flags = "-I../include -I" + (folder / "far").string();
  const Template axpy =
      start().open(write("kernels/axpy.cu", "#pragma warpfit nvcc \"" + flags + R"("
#if 0
#include "unread.cuh"
#endif
#include <a.cuh>
#include "lib/pack.cuh"
#include <c.cuh>)"));
  std::vector<std::string> paths;
  while (const char* path = wf_template_header(axpy.get(), paths.size())) paths.emplace_back(path);
  EXPECT_THAT(paths, ElementsAre("../include/a.cuh", "../include/deep/b.cuh", far));
}

TEST_F(Descriptions, AGeneratedTemplateHasTheKernelsOfItsFilesOnDisk) {
  const auto generated = [](const Runtime& runtime, const char* header) {
    const std::array files{wf_file{"axpy_1.cu", "#include \"body_1.cuh\"\n"},
                           wf_file{"body_1.cuh", header}};
    wf_template* handle = nullptr;
    check(wf_template_generated(runtime.get(), files.data(), files.size(), &handle));
    return Template(handle);
  };
  const Runtime runtime = start();
  const Array x(runtime, iota(5));
  const Template from_text = generated(runtime, kAxpy);
  from_text(x, x);

  write("body_1.cuh", kAxpy);
  const Runtime later = start();
  later.open(write("axpy_1.cu", "#include \"body_1.cuh\"\n"))(x, x);
  EXPECT_EQ(x.read(), iota(5, 4));
  EXPECT_EQ(later.stats().compiles + later.stats().tunes, 0);

  generated(runtime, kGather);
  EXPECT_THAT(warnings, ElementsAre(HasSubstr("the cache has another body_1.cuh")));
}

}  // namespace
}  // namespace warpfit::test
