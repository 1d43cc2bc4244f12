#pragma once

#include <vector>

#include "runtime/api/boundary.hpp"
#include "runtime/dispatch/template.hpp"

struct wf_template {
  wf_template(std::shared_ptr<warpfit::core::Runtime> runtime, warpfit::core::Blueprint blueprint);

  warpfit::core::Template inner;
  std::vector<wf_parameter> parameters;

 private:
  /// What a wf_parameter points to, and the declaration does not hold.
  struct Description {
    std::string dtypes;
    std::vector<const char*> axes;
  };

  std::vector<Description> descriptions_;
};

namespace warpfit::core {

/// Runs `work` on the template and its arguments. A failure's message starts with its name.
wf_status with_args(auto* kernel, const wf_arg* args, size_t count, auto work) {
  return guarded([&] { work(required(kernel, "kernel")->inner, array_of(args, count, "args")); },
                 kernel != nullptr ? std::string_view(kernel->inner.blueprint().text.name) : "");
}

}  // namespace warpfit::core
