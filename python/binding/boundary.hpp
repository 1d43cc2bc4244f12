#pragma once

#include <pybind11/pybind11.h>

#include <exception>
#include <optional>
#include <string>

#include "warpfit/warpfit.h"

// What every call from the binding into the library goes through.
namespace warpfit::python {

namespace py = pybind11;

inline void check(wf_status status) {
  if (status == WF_OK) return;
  const py::bytes message(wf_last_error());
  const py::object error = py::module_::import("warpfit._core.errors")
                               .attr("from_status")(static_cast<int>(status), message);
  PyErr_SetObject(py::type::handle_of(error).ptr(), error.ptr());
  throw py::error_already_set();
}

/// For anything that may compile, tune or wait.
wf_status without_gil(auto work) {
  const py::gil_scoped_release release;
  return work();
}

/// Carries what a callback raises, a KeyboardInterrupt above all, through the library.
class Callbacks {
 public:
  /// Runs Python code from within a call into the library.
  wf_status run(auto work) noexcept {
    const py::gil_scoped_acquire gil;
    try {
      work();
      return WF_OK;
    } catch (...) {
      raised_ = std::current_exception();
      return WF_ERROR_INTERNAL;
    }
  }

  /// Raises what a callback did, or else the library's own error.
  void check(wf_status status) const {
    if (raised_) std::rethrow_exception(raised_);
    python::check(status);
  }

 private:
  std::exception_ptr raised_;
};

/// For text from a file or a path, neither of which need be UTF-8.
inline py::object text_or_none(const char* text) {
  if (text == nullptr) return py::none();
  return py::bytes(text).attr("decode")("utf-8", "replace");
}

inline const char* or_null(const std::optional<std::string>& text) {
  return text ? text->c_str() : nullptr;
}

}  // namespace warpfit::python
