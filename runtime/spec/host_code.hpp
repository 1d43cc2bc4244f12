#pragma once

#include <string>
#include <string_view>

#include "runtime/spec/macros.hpp"

// NVRTC compiles no host code, which a file for nvcc often has beside its kernels.
namespace warpfit::core {

/// Whether the file launches a kernel, calls CUDA's runtime, has a main() or uses PyTorch.
/// `bare` is the file with its comments and directives blanked.
bool shows_host_code(std::string_view bare);

/// Blanks each declaration of a namespace that only the host could use. Its #if lines stay.
void blank_host_code(std::string& code, std::string_view bare, const Macros& macros);

}  // namespace warpfit::core
