#pragma once

#include <map>
#include <memory>

#include "tests/cpp/api/fixture.hpp"

namespace warpfit::test {

/// An allocator of the caller's.
struct Pool {
  Runtime runtime;
  std::map<void*, std::shared_ptr<void>> lent;
  bool is_empty = false;

  wf_session_options options() {
    wf_session_options made{};
    made.context = this;
    made.allocate = [](void* context, size_t bytes) -> void* {
      Pool& own = *static_cast<Pool*>(context);
      if (own.is_empty) return nullptr;
      const auto memory = own.runtime.allocate(own.runtime.default_device(), bytes);
      return own.lent.emplace(memory.get(), memory).first->first;
    };
    made.free = [](void* context, void* data) {
      EXPECT_EQ(static_cast<Pool*>(context)->lent.erase(data), 1);
    };
    return made;
  }
};

}  // namespace warpfit::test
