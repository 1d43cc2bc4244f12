#pragma once

#include <pybind11/pybind11.h>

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

inline const char* or_null(const std::optional<std::string>& text) {
  return text ? text->c_str() : nullptr;
}

}  // namespace warpfit::python
