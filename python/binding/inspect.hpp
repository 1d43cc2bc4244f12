#pragma once

#include <string>

#include "python/binding/boundary.hpp"

namespace warpfit::python {

/// The fields of wf_inspection, with a list of its candidates'.
py::dict inspect(wf_template* kernel, const std::string& key, wf_device device, const char* arch);

}  // namespace warpfit::python
