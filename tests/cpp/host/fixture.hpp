#pragma once

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <array>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "runtime/backend/host/host.hpp"
#include "tests/cpp/support/failure.hpp"

namespace warpfit::core::host {

struct Shape {
  uint32_t blocks = 1;
  uint32_t threads = 1;
  uint32_t cluster = 1;
  uint32_t shared_bytes = 0;
};

/// A kernel body that sees `const float* x`, `float* y` and `t`, its thread's index.
class Probe {
 public:
  Probe(Mode mode, const std::string& body) : backend_(open_backend(mode)) {
    const std::string text =
        "struct Params { const float* x; float* y; };\n"
        "__global__ void kernel(const float* x, float* y) { const int t = threadIdx.x;\n" +
        body + "}\nWF_ENTRY(probe, 0, 1, Params) { kernel(params.x, params.y); }\n";
    module_ = backend_->load(backend_->compiler().compile({{"probe.cu", text}, {}}));
    function_ = module_->function("probe", 0);
  }

  [[nodiscard]] Backend& backend() const { return *backend_; }

  void run(Shape shape, const std::vector<float>& x, std::vector<float>& y) const {
    with_launch(shape, x, y, [&](const Launch& launch) { backend_->launch(launch, nullptr); });
  }

  void with_launch(Shape shape, const std::vector<float>& x, std::vector<float>& y,
                   const std::function<void(const Launch&)>& use) const {
    const std::array words{reinterpret_cast<uint64_t>(x.data()),
                           reinterpret_cast<uint64_t>(y.data())};
    const std::array pointers{Pointer{0, false, std::ssize(x) * 4, "x", 0},
                              Pointer{1, true, std::ssize(y) * 4, "y", 1}};
    use({function_,
         {shape.blocks, 1, 1},
         {shape.threads, 1, 1},
         shape.cluster,
         shape.shared_bytes,
         false,
         words,
         pointers});
  }

  /// With an output as large as the input.
  std::vector<float> operator()(Shape shape, const std::vector<float>& x) const {
    std::vector<float> y(x.size());
    run(shape, x, y);
    return y;
  }

 private:
  std::unique_ptr<Backend> backend_;
  std::unique_ptr<Module> module_;
  Function function_;
};

/// {f(0), ..., f(count - 1)}
template <typename F>
std::vector<float> tabulate(int count, F f) {
  std::vector<float> values(count);
  for (int i = 0; i < count; ++i) values[i] = static_cast<float>(f(i));
  return values;
}

inline std::vector<float> iota(int count) {
  return tabulate(count, [](int i) { return i; });
}

}  // namespace warpfit::core::host
