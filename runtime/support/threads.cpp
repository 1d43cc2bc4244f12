#include "runtime/support/threads.hpp"

#include <pthread.h>

#include <algorithm>
#include <atomic>
#include <future>
#include <system_error>
#include <vector>

namespace warpfit::core {

void for_each_in_parallel(size_t count, const std::function<void(size_t)>& work,
                          const std::function<void()>& between) {
  std::atomic<size_t> next = 0;
  const auto take_turns = [&](const std::function<void()>& before_turn) {
    try {
      for (size_t i = next++; i < count; i = next++) {
        before_turn();
        work(i);
      }
    } catch (...) {
      next = count;
      throw;
    }
  };
  const size_t threads = std::min(usable_cores(), count);
  std::vector<std::future<void>> helpers;
  try {
    while (helpers.size() + 1 < threads)
      helpers.push_back(std::async(std::launch::async, take_turns, [] {}));
  } catch (const std::system_error&) {  // NOLINT(bugprone-empty-catch): fewer threads will do.
  }
  take_turns(between);
  for (std::future<void>& helper : helpers) helper.get();
}

void run_on_stack(size_t bytes, const std::function<void()>& work) {
  constexpr size_t kLeastBytes = size_t{2} << 20;
  using Task = std::packaged_task<void()>;
  Task task(work);
  const auto start = [](void* pointer) -> void* {
    (*static_cast<Task*>(pointer))();
    return nullptr;
  };
  for (; bytes >= kLeastBytes; bytes /= 2) {
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, bytes);
    pthread_t thread{};
    const bool has_started = pthread_create(&thread, &attributes, start, &task) == 0;
    pthread_attr_destroy(&attributes);
    if (!has_started) continue;
    pthread_join(thread, nullptr);
    return task.get_future().get();
  }
  work();  // The process may have no more threads.
}

}  // namespace warpfit::core
