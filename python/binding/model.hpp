#pragma once

#include "python/binding/boundary.hpp"

namespace warpfit::python {

/// An exported model with one session, on the default stream.
class Model {
 public:
  Model(wf_runtime* runtime, const std::string& folder, wf_device device);

  /// Adds the class to the module.
  static void define(py::module_& module);

 private:
  std::unique_ptr<wf_model, decltype(&wf_model_destroy)> model_{nullptr, wf_model_destroy};
  std::unique_ptr<wf_session, decltype(&wf_session_destroy)> session_{nullptr, wf_session_destroy};
};

}  // namespace warpfit::python
