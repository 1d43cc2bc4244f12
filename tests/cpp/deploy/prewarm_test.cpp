#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <cstdlib>
#include <fstream>
#include <iterator>

#include "tests/cpp/api/fixture.hpp"

// NOLINTBEGIN(concurrency-mt-unsafe): the environment changes only between runtimes.
namespace warpfit::test {
namespace {

namespace fs = std::filesystem;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;

constexpr const char* kRanges = "axpy.all = { n = [1, 100], Elem = 'f32' }\n";

std::string contents(const fs::path& path) {
  std::ifstream file(path, std::ios::binary);
  return {std::istreambuf_iterator<char>(file), {}};
}

void run_axpy(const Runtime& runtime, int64_t count) {
  const Array x(runtime, iota(count));
  const Array y(runtime, iota(count));
  runtime.parse("axpy", kAxpy)(x, y, 2);
  EXPECT_EQ(y.read(), iota(count, 3));
}

std::string selected_for(const Runtime& runtime, int64_t count) {
  const Template axpy = runtime.parse("axpy", kAxpy);
  const Array x(runtime, iota(count));
  axpy(x, x);
  return axpy.selected(x, x);
}

class Deployment : public RuntimeTest {
 protected:
  ~Deployment() override { unsetenv("WARPFIT_RECORD"); }

  wf_stats prewarm(const std::string& text, wf_prewarm_options request = {},
                   wf_mode mode = WF_MODE_TUNE, const char* source = kAxpy) {
    const Runtime runtime = start(mode);
    const Template axpy = runtime.parse("axpy", source);
    wf_template* const handle = axpy.get();
    write("my work/work.toml", text);
    request.workload = workload.c_str();
    if (request.bundle == nullptr) request.bundle = bundle.c_str();
    request.templates = &handle;
    request.template_count = 1;
    runtime.prewarm(request);
    return runtime.stats();
  }

  Runtime frozen() {
    wf_runtime_options chosen = options(WF_MODE_FROZEN);
    chosen.bundles = bundle.c_str();
    return Runtime(chosen);
  }

  Runtime recording() {
    fs::create_directories(workload.parent_path());
    setenv("WARPFIT_RECORD", workload.c_str(), 1);
    Runtime runtime = start(WF_MODE_DEFAULT);
    unsetenv("WARPFIT_RECORD");
    return runtime;
  }

  [[nodiscard]] std::vector<std::string> recorded_lines() const {
    std::vector<std::string> lines;
    std::ifstream file(workload);
    for (std::string line; std::getline(file, line);) {
      if (!line.starts_with('#')) lines.push_back(line);
    }
    return lines;
  }

  fs::path workload = folder / "my work" / "work.toml";
  fs::path bundle = folder / "kernels.wfb";
};

std::vector<std::string> programs_of(const Runtime& runtime, const char* topic) {
  std::vector<std::string> found;
  const auto visit = [](void* list, const void* data, size_t bytes) {
    static_cast<decltype(found)*>(list)->emplace_back(static_cast<const char*>(data), bytes);
  };
  check(wf_program_load(runtime.get(), topic, visit, &found));
  return found;
}

TEST_F(Deployment, ABundleHasTheProgramsOfTheRecordedTopics) {
  check(wf_program_save(start().get(), "read", "a", 1));
  check(wf_program_save(start().get(), "unused", "b", 1));
  programs_of(recording(), "read");
  for (const char* data : {"c", "d"}) check(wf_program_save(recording().get(), "traced", data, 1));
  EXPECT_THAT(recorded_lines(),
              ElementsAre("warpfit-program.read = {}", "warpfit-program.traced = {}"));
  prewarm(contents(workload) + "warpfit-verdict.lost = {}\n");
  EXPECT_THAT(warnings, ElementsAre(HasSubstr("work.toml:4: the cache lacks")));

  const Runtime replica = frozen();
  check(wf_program_save(replica.get(), "read", "e", 1));
  EXPECT_THAT(programs_of(replica, "read"), ElementsAre("a"));
  EXPECT_THAT(programs_of(replica, "traced"), ElementsAre("d", "c"));
  EXPECT_THAT(programs_of(replica, "unused"), IsEmpty());
}

TEST_F(Deployment, ARecordedRunIsServedFrozenFromAMovedBundle) {
  for (const int count : {5, 6, 1000}) run_axpy(recording(), count);
  EXPECT_THAT(recorded_lines(), ElementsAre(HasSubstr("{ n = 5, Elem = \"f32\" }"),
                                            HasSubstr("{ n = 1000, Elem = \"f32\" }")));
  EXPECT_EQ(prewarm(contents(workload)).tunes, 2);
  const std::string winner = selected_for(start(), 1000);

  fs::remove_all(cache);
  fs::rename(bundle, folder / "moved.wfb");
  bundle = folder / "moved.wfb";
  const Runtime replica = frozen();
  for (const int count : {3, 11, 1025}) run_axpy(replica, count);
  EXPECT_EQ(selected_for(replica, 1000), winner);
  EXPECT_EQ(replica.stats().compiles + replica.stats().tunes, 0);
  EXPECT_FALSE(fs::exists(cache));
  EXPECT_THAT(warnings, IsEmpty());
}

TEST_F(Deployment, AMissPrintsTheLineThatCuresIt) {
  const std::string other = "axpy.half = { n = 5, Elem = 'f16' }\n";
  prewarm(other);
  // A replica's own cache must not make it differ from the others.
  run_axpy(start(), 7);
  const std::string message = failure(WF_ERROR_FROZEN, [&] { run_axpy(frozen(), 7); });
  prewarm(other + message.substr(message.rfind('\n')));
  run_axpy(frozen(), 7);
}

TEST_F(Deployment, BucketsShareTheirCompilesAndASecondRunDoesNothing) {
  const wf_stats first = prewarm(kRanges);
  EXPECT_EQ(first.compiles, 3);
  EXPECT_EQ(first.tunes, 4);
  const std::string bytes = contents(bundle);
  const wf_stats second = prewarm(kRanges);
  EXPECT_EQ(second.compiles + second.tunes, 0);
  EXPECT_TRUE(contents(bundle) == bytes);
}

TEST_F(Deployment, AnInterruptedRunGoesOnFromWhereItWas) {
  wf_prewarm_options request{};
  request.progress = [](void*, const char* stage, size_t done, size_t total) {
    return std::string(stage) == "tuning" && done == total - 1 ? WF_ERROR_INTERNAL : WF_OK;
  };
  EXPECT_THAT(failure(WF_ERROR_INTERNAL, [&] { prewarm(kRanges, request); }), HasSubstr("stopped"));
  EXPECT_FALSE(fs::exists(bundle));
  const wf_stats rest = prewarm(kRanges);
  EXPECT_EQ(rest.compiles, 0);
  EXPECT_EQ(rest.tunes, 1);
  for (const int count : {1, 3, 12, 100}) run_axpy(frozen(), count);
}

TEST_F(Deployment, DefaultModeAndAnUnwritableCacheStillGiveABundle) {
  cache = write("file", "") + "/cache";
  const wf_stats stats = prewarm(kRanges, {}, WF_MODE_DEFAULT);
  EXPECT_EQ(stats.compiles, 1);
  EXPECT_EQ(stats.tunes, 0);
  EXPECT_EQ(selected_for(frozen(), 50), "ITEMS=64");
}

TEST_F(Deployment, SizesThatTheTemplateRefusesAreLeftOut) {
  const std::string picky = std::string(kAxpy) + "\n#pragma warpfit require n % 16 == 0\n";
  EXPECT_EQ(prewarm(kRanges, {}, WF_MODE_TUNE, picky.c_str()).tunes, 2);
  EXPECT_THAT(warnings, ElementsAre(HasSubstr("2 of 4 variants are left out")));
  const auto none_fits = [&] {
    prewarm("axpy.a = { n = [1, 9], Elem = 'f32' }", {}, WF_MODE_TUNE, picky.c_str());
  };
  EXPECT_THAT(failure(WF_ERROR_ARGUMENT, none_fits), HasSubstr("requires n % 16 == 0"));
}

TEST_F(Deployment, MistakesAreFoundBeforeAnythingIsCompiled) {
  const auto refusal = [&](const std::string& text, const wf_prewarm_options& request = {},
                           wf_mode mode = WF_MODE_TUNE) {
    return failure(WF_ERROR_ARGUMENT, [&] { prewarm(text, request, mode); });
  };
  const std::string valid = kRanges;
  write("my work/planted.cu", kAxpy);
  EXPECT_THAT(refusal(valid + "'./planted.cu'.a = {}"), HasSubstr("work.toml:2: ./planted.cu: no"));
  EXPECT_THAT(refusal(valid + "axpy.b = { n = 1 }"), HasSubstr("work.toml:2: axpy: it needs"));
  EXPECT_THAT(refusal("# nothing"), HasSubstr("has no lines"));
  EXPECT_THAT(refusal(valid, {}, WF_MODE_FROZEN), HasSubstr("frozen"));
  wf_prewarm_options request{};
  request.archs = "sm_90,hopper";
  EXPECT_THAT(refusal(valid, request), HasSubstr("'hopper' is not an architecture"));
  request = {};
  request.bundle = workload.c_str();
  EXPECT_THAT(refusal(valid, request), HasSubstr("is not a bundle"));
  request.bundle = "/no such folder/kernels.wfb";
  EXPECT_THAT(refusal(valid, request), HasSubstr("cannot write /no such folder"));
  EXPECT_FALSE(fs::exists(cache));
}

TEST_F(Deployment, ADefaultThatDoesNotCompileNamesItsLine) {
  const std::string broken = std::string(kAxpy) + "\nstatic_assert(ITEMS != 64);\n";
  EXPECT_THAT(
      failure(WF_ERROR_TEMPLATE, [&] { prewarm(kRanges, {}, WF_MODE_TUNE, broken.c_str()); }),
      HasSubstr("work.toml:1: axpy:"));
  EXPECT_FALSE(fs::exists(bundle));
}

TEST_F(Deployment, RecordingKeepsEditsAndAddsOnlyWhatTheyDoNotCover) {
  run_axpy(recording(), 1000);
  const std::string label = recorded_lines().at(0).substr(0, recorded_lines().at(0).find(' '));
  const std::string edited = "# Mine\r\n" + label + " = { n = [1, 100], Elem = 'f32' } # too";
  write("my work/work.toml", edited);
  run_axpy(recording(), 50);
  EXPECT_EQ(contents(workload), edited);
  run_axpy(recording(), 1000);
  EXPECT_EQ(contents(workload), edited + "\n" + label + "_ = { n = 1000, Elem = \"f32\" }\n");
}

TEST_F(Deployment, RecordingToAnotherKindOfFileIsOneWarningAndNoChange) {
  write("my work/work.toml", "import torch\n");
  const Runtime runtime = recording();
  for (const int count : {5, 1000}) run_axpy(runtime, count);
  EXPECT_EQ(contents(workload), "import torch\n");
  EXPECT_THAT(warnings, ElementsAre(HasSubstr("WARPFIT_RECORD")));
}

TEST_F(Deployment, RecordingToAFullDiskLeavesNoHalfLine) {
  run_axpy(recording(), 5);
  const std::string before = contents(workload);
  rlimit usual{};
  getrlimit(RLIMIT_FSIZE, &usual);
  const rlimit full{before.size() + 10, usual.rlim_max};
  setrlimit(RLIMIT_FSIZE, &full);
  run_axpy(recording(), 1000);
  setrlimit(RLIMIT_FSIZE, &usual);
  EXPECT_EQ(contents(workload), before);
  EXPECT_THAT(warnings, ElementsAre(HasSubstr("cannot write")));
}

TEST_F(Deployment, SixteenProcessesOnAColdCacheRecordToOneFile) {
  constexpr int kProcesses = 16;
  for (int rank = 0; rank < kProcesses; ++rank) {
    if (fork() != 0) continue;
    const Runtime runtime = recording();
    for (int step = 0; step < 4; ++step) run_axpy(runtime, 1 << 2 * ((rank + step) % 6));
    _exit(HasFailure() || !warnings.empty() ? 1 : 0);
  }
  for (int rank = 0; rank < kProcesses; ++rank) {
    int status = -1;
    wait(&status);
    EXPECT_EQ(status, 0);
  }
  EXPECT_EQ(recorded_lines().size(), 6);
  EXPECT_EQ(prewarm(contents(workload)).tunes, 6);
}

}  // namespace
}  // namespace warpfit::test
// NOLINTEND(concurrency-mt-unsafe)
