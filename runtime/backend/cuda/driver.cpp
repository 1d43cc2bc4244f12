#include "runtime/backend/cuda/driver.hpp"

#include <dlfcn.h>

#include "runtime/support/error.hpp"

namespace warpfit::core::cuda {

Driver load_driver() {
  void* library = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr) fail(WF_ERROR_UNAVAILABLE, "there is no NVIDIA driver ({})", dlerror());
  const auto get_address =
      reinterpret_cast<PFN_cuGetProcAddress_v12000>(dlsym(library, "cuGetProcAddress_v2"));
  if (get_address == nullptr) {
    fail(WF_ERROR_UNAVAILABLE, "the NVIDIA driver is too old: CUDA 12 needs version 525");
  }
  const auto find = [&](const char* name, int version) {
    void* address = nullptr;
    // A missing function is a success with a null address.
    get_address(name, &address, version, CU_GET_PROC_ADDRESS_LEGACY_STREAM, nullptr);
    if (address == nullptr) fail(WF_ERROR_UNAVAILABLE, "the NVIDIA driver lacks {}", name);
    return address;
  };

  Driver loaded{};
#define WARPFIT_FIND(name, version) \
  loaded.name = reinterpret_cast<decltype(loaded.name)>(find("cu" #name, version));
  WARPFIT_DRIVER_FUNCTIONS(WARPFIT_FIND)
#undef WARPFIT_FIND

  if (const CUresult result = loaded.Init(0); result != CUDA_SUCCESS) {
    const char* cause = "unknown error";
    loaded.GetErrorString(result, &cause);
    fail(WF_ERROR_UNAVAILABLE, "CUDA did not start: {}",
         cause != nullptr ? cause : "unknown error");
  }
  loaded.DriverGetVersion(&loaded.version);
  return loaded;
}

void fail_with(CUresult result, std::string_view action) {
  const char* cause = nullptr;
  driver().GetErrorString(result, &cause);
  fail(result == CUDA_ERROR_OUT_OF_MEMORY ? WF_ERROR_OUT_OF_MEMORY : WF_ERROR_DEVICE,
       "could not {}: {} (CUDA error {})", action, cause != nullptr ? cause : "unknown error",
       static_cast<int>(result));
}

}  // namespace warpfit::core::cuda
