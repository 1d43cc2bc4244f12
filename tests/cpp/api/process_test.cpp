// Only the children touch the default device: CUDA does not survive a fork.

#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <fstream>
#include <future>
#include <set>
#include <thread>

#include "tests/cpp/api/fixture.hpp"

namespace warpfit::test {
namespace {

using testing::KilledBySignal;

/// A child process that fails if an expectation in `body` does.
pid_t spawn(const std::function<void()>& body) {
  std::fflush(nullptr);
  const pid_t child = fork();
  if (child != 0) return child;
  EXPECT_NO_THROW(body());
  std::fflush(nullptr);
  _exit(testing::Test::HasFailure() ? 1 : 0);
}

int join(pid_t child) {
  int status = -1;
  waitpid(child, &status, 0);
  return status;
}

void limit_files_to(rlim_t bytes) {
  const rlimit size{bytes, bytes};
  ASSERT_EQ(setrlimit(RLIMIT_FSIZE, &size), 0);
}

/// Has the system end this process at link(2), by which a draft becomes a record.
void die_before_publishing() {
  std::array<sock_filter, 4> filter{{
      BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, nr)),
      BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_link, 0, 1),
      BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_TRAP),
      BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
  }};
  const sock_fprog program{filter.size(), filter.data()};
  const rlimit none{0, 0};
  ASSERT_EQ(setrlimit(RLIMIT_CORE, &none), 0);
  ASSERT_EQ(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0), 0);
  ASSERT_EQ(prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program), 0);
}

/// Returns the winner.
std::string run_axpy(const Runtime& runtime) {
  const Template axpy = runtime.parse("axpy.cu", kAxpy);
  const Array x(runtime, iota(1000));
  const Array y(runtime, Floats(1000));
  axpy(x, y);
  EXPECT_EQ(y.read(), iota(1000));
  return axpy.selected(x, y);
}

using Processes = RuntimeTest;

TEST_F(Processes, EightTuneAColdKeyOnceAndAgreeOnItsWinner) {
  std::array<pid_t, 8> children{};
  for (pid_t& child : children) {
    child = spawn([&] {
      const Runtime runtime = start();
      const std::string winner = run_axpy(runtime);
      write(std::to_string(getpid()), winner + " " + std::to_string(runtime.stats().tunes));
    });
  }
  std::set<std::string> winners;
  int all_tunes = 0;
  for (const pid_t child : children) {
    EXPECT_EQ(join(child), 0);
    std::string winner;
    int tunes = 0;
    std::ifstream(folder / std::to_string(child)) >> winner >> tunes;
    winners.insert(winner);
    all_tunes += tunes;
  }
  EXPECT_THAT(winners, testing::ElementsAre(testing::StartsWith("ITEMS=")));
  EXPECT_EQ(all_tunes, 1);
}

TEST_F(Processes, OneKilledWhileTuningHoldsNoOneUp) {
  if (!has_cpu()) GTEST_SKIP() << "needs the host back end";
  // On the CPU a candidate can end its own process, at a moment when that holds the key's lock.
  const auto tune = [&] {
    const Runtime runtime = start();
    float value = 0;
    runtime.parse("fatal.cu", R"(
      #pragma warpfit out    y[n]: f32
      #pragma warpfit tune   RIVAL = 0, 1
      #pragma warpfit launch grid(1) block(1)
      extern "C" char* getenv(const char*);
      extern "C" int raise(int);
      __global__ void fatal(float* y) {
        if (RIVAL && getenv("FATAL")) raise(9);
        y[0] = 1;
      })")(Tensor(&value, {WF_CPU, 0}, kF32, {1}));
    EXPECT_EQ(value, 1);
    EXPECT_EQ(runtime.stats().tunes, 1);
  };
  const auto die = [&] {
    setenv("FATAL", "1", 1);
    tune();
  };
  EXPECT_PRED1(KilledBySignal(SIGKILL), join(spawn(die)));
  tune();
  EXPECT_THAT(warnings, testing::IsEmpty());
}

TEST_F(Processes, OneKilledWhileWritingLeavesNoDamage) {
  const auto die = [&] {
    die_before_publishing();
    run_axpy(start());
  };
  EXPECT_PRED1(KilledBySignal(SIGSYS), join(spawn(die)));
  EXPECT_EQ(join(spawn([&] {
              run_axpy(start());
              EXPECT_THAT(warnings, testing::IsEmpty());
            })),
            0);
}

TEST_F(Processes, ALimitOnFilesCostsOneWarning) {
  EXPECT_EQ(join(spawn([&] {
              limit_files_to(512);
              run_axpy(start());
              EXPECT_THAT(warnings, testing::SizeIs(1));
            })),
            0);
}

TEST_F(Processes, ARuntimeStartsNoThreadAndServesAForkedChild) {
  const Runtime runtime = start();
  const Template unused = runtime.parse("axpy.cu", kAxpy);
  EXPECT_EQ(std::distance(std::filesystem::directory_iterator("/proc/self/task"), {}), 1);
  EXPECT_EQ(join(spawn([&] { run_axpy(runtime); })), 0);
}

TEST_F(Processes, TheCpuServesAChildAfterItsParent) {
  if (!has_cpu()) GTEST_SKIP() << "needs the host back end";
  const Runtime runtime = start();
  const Template axpy = runtime.parse("axpy.cu", kAxpy);
  const auto run = [&](int64_t size) {
    Floats values = iota(size);
    const Tensor tensor(values.data(), {WF_CPU, 0}, kF32, {size});
    axpy(tensor, tensor);
    EXPECT_EQ(values, iota(size, 2));
  };
  run(1 << 16);
  EXPECT_EQ(join(spawn([&] {
              run(1 << 16);
              run(1 << 18);
              EXPECT_EQ(runtime.stats().tunes, 2);
            })),
            0);
}

TEST_F(Processes, AChildForkedDuringASearchGoesOnWithoutIt) {
#ifdef __SANITIZE_ADDRESS__
  GTEST_SKIP()
      << "The child would inherit AddressSanitizer's allocator as another thread locked it";
#endif
  if (!has_cpu()) GTEST_SKIP() << "needs the host back end";
  // Holds the first search, with all its locks, until the child has ended.
  struct Pause {
    std::promise<void> reached;
    std::promise<void> released;
    bool is_over = false;
  } pause;
  wf_runtime_options settings = options();
  settings.cache_dir = "";  // Or the child would wait for its parent's winner, as it should.
  settings.interruption_context = &pause;
  settings.is_interrupted = [](void* pointer) {
    Pause& held = *static_cast<Pause*>(pointer);
    if (std::exchange(held.is_over, true)) return 0;
    held.reached.set_value();
    held.released.get_future().wait();
    return 0;
  };
  const Runtime runtime(settings);
  const Template axpy = runtime.parse("axpy.cu", kAxpy);
  const auto run = [&](int64_t size) {
    Floats values = iota(size);
    const Tensor tensor(values.data(), {WF_CPU, 0}, kF32, {size});
    axpy(tensor, tensor);
    EXPECT_EQ(values, iota(size, 2));
  };
  std::thread searcher(run, 1000);
  pause.reached.get_future().wait();
  EXPECT_EQ(join(spawn([&] {
              alarm(120);
              run(1000);
              run(10);
              EXPECT_EQ(runtime.stats().tunes, 2);
            })),
            0);
  pause.released.set_value();
  searcher.join();
}

}  // namespace
}  // namespace warpfit::test
