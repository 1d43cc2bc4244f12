#include "runtime/backend/host/plugin/signals.hpp"

#include <pthread.h>
#include <ucontext.h>

#include <array>
#include <atomic>
#include <mutex>

namespace warpfit::core::host {
namespace {

constexpr std::array kSignals{SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGTRAP};

// Handlers belong to the whole process, and so does all of this. `turn` guards it.
std::mutex turn;
std::atomic<pthread_t> owner;
Worker* owners_worker = nullptr;
std::array<struct sigaction, NSIG> outer_actions;
alignas(16) std::array<char, size_t{256} << 10> rescue_stack;  // The kernel's may be full.
siginfo_t crash;

[[noreturn]] void stop_kernel() {
  Worker& worker = *owners_worker;
  if (crash.si_signo == SIGFPE) worker.stop("integer division by zero, or its overflow");
  if (crash.si_signo == SIGILL || crash.si_signo == SIGTRAP) {
    worker.stop("reached a trap, or code that should be unreachable");
  }
  // The CPU gives no address for these.
  if (crash.si_code == SI_KERNEL)
    worker.stop(
        "misaligned vector access, or a wild pointer (a float4 of x needs `require aligned(4, "
        "x)`)");
  worker.stop("stray access", crash.si_addr);
}

/// Makes the handler return into stop_kernel(). Jumping out of it would leave the signal blocked
/// in whatever wraps handlers, as sanitizers do.
void redirect(ucontext_t& context) {
  const auto code = reinterpret_cast<intptr_t>(&stop_kernel);
  const auto stack = reinterpret_cast<intptr_t>(rescue_stack.data() + rescue_stack.size());
#if defined(__x86_64__)
  context.uc_mcontext.gregs[REG_RIP] = code;
  context.uc_mcontext.gregs[REG_RSP] = stack - 8;  // As after a call.
#elif defined(__aarch64__)
  context.uc_mcontext.pc = code;
  context.uc_mcontext.sp = stack;
#else
#error "The host back end runs on x86-64 and AArch64: configure with -DWARPFIT_HOST=OFF"
#endif
}

void on_signal(int number, siginfo_t* info, void* context) {
  const bool raised_by_cpu = info->si_code > 0;
  if (raised_by_cpu && pthread_equal(owner, pthread_self()) != 0 && owners_worker->is_in_kernel()) {
    crash = *info;
    return redirect(*static_cast<ucontext_t*>(context));
  }
  const struct sigaction& outer = outer_actions[number];
  if (outer.sa_handler == SIG_DFL || outer.sa_handler == SIG_IGN) {
    sigaction(number, &outer, nullptr);
    raise(number);
  } else if ((outer.sa_flags & SA_SIGINFO) != 0) {
    outer.sa_sigaction(number, info, context);
  } else {
    outer.sa_handler(number);
  }
}

}  // namespace

CrashCatcher::CrashCatcher(Worker& worker) {
  // A fork waits for the launch, or the child would have our handlers and no one to remove them.
  [[maybe_unused]] static const int at_fork =
      pthread_atfork([] { turn.lock(); }, [] { turn.unlock(); }, [] { turn.unlock(); });
  turn.lock();
  owners_worker = &worker;
  owner = pthread_self();

  const stack_t stack{.ss_sp = rescue_stack.data(), .ss_flags = 0, .ss_size = rescue_stack.size()};
  sigaltstack(&stack, &outer_stack_);
  struct sigaction action{};
  action.sa_sigaction = on_signal;
  action.sa_flags = SA_SIGINFO | SA_ONSTACK;
  for (const int number : kSignals) sigaction(number, &action, &outer_actions[number]);
}

CrashCatcher::~CrashCatcher() {
  for (const int number : kSignals) sigaction(number, &outer_actions[number], nullptr);
  sigaltstack(&outer_stack_, nullptr);
  owner = pthread_t{};
  turn.unlock();
}

}  // namespace warpfit::core::host
