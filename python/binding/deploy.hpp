#pragma once

#include <span>
#include <string>

#include "python/binding/boundary.hpp"

namespace warpfit::python {

/// What `progress` raises, a KeyboardInterrupt above all, ends the work and is raised from here.
void prewarm(wf_runtime* runtime, const std::string& workload, const std::string& bundle,
             std::span<wf_template* const> templates, wf_device device, const char* archs,
             const char* lengths, const py::function& progress);

void save_program(wf_runtime* runtime, const std::string& topic, const std::string& data);
py::list load_programs(wf_runtime* runtime, const std::string& topic);

/// Adds the functions behind `warpfit cache`.
void define_cache(py::module_& module);

}  // namespace warpfit::python
