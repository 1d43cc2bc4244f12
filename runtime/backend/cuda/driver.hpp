#pragma once

#include <cuda.h>
#include <cudaTypedefs.h>

#include <string_view>

namespace warpfit::core::cuda {

// Each function is asked for at the version of its typedef, since later ones change signatures.
#define WARPFIT_DRIVER_FUNCTIONS(X)         \
  X(Init, 2000)                             \
  X(DriverGetVersion, 2020)                 \
  X(GetErrorString, 6000)                   \
  X(DeviceGet, 2000)                        \
  X(DeviceGetCount, 2000)                   \
  X(DeviceGetName, 2000)                    \
  X(DeviceGetAttribute, 2000)               \
  X(DevicePrimaryCtxRetain, 7000)           \
  X(CtxGetCurrent, 4000)                    \
  X(CtxSetCurrent, 4000)                    \
  X(CtxPushCurrent, 4000)                   \
  X(CtxPopCurrent, 4000)                    \
  X(ModuleLoadData, 2000)                   \
  X(ModuleUnload, 2000)                     \
  X(ModuleGetFunction, 2000)                \
  X(FuncGetAttribute, 2020)                 \
  X(FuncSetAttribute, 9000)                 \
  X(LaunchKernelEx, 11060)                  \
  X(TensorMapEncodeTiled, 12000)            \
  X(MemAlloc, 3020)                         \
  X(MemFree, 3020)                          \
  X(MemHostAlloc, 2020)                     \
  X(MemFreeHost, 2000)                      \
  X(MemGetInfo, 3020)                       \
  X(MemcpyAsync, 4000)                      \
  X(MemsetD8Async, 3020)                    \
  X(MemPoolCreate, 11020)                   \
  X(MemPoolDestroy, 11020)                  \
  X(MemPoolSetAttribute, 11020)             \
  X(MemAllocFromPoolAsync, 11020)           \
  X(MemFreeAsync, 11020)                    \
  X(StreamCreate, 2000)                     \
  X(StreamDestroy, 4000)                    \
  X(StreamSynchronize, 2000)                \
  X(StreamIsCapturing, 10000)               \
  X(StreamBeginCapture, 10010)              \
  X(StreamEndCapture, 10000)                \
  X(StreamGetCaptureInfo, 11030)            \
  X(ThreadExchangeStreamCaptureMode, 10010) \
  X(EventCreate, 2000)                      \
  X(EventDestroy, 4000)                     \
  X(EventRecord, 2000)                      \
  X(EventSynchronize, 2000)                 \
  X(EventElapsedTime, 2000)                 \
  X(GraphDestroy, 10000)                    \
  X(GraphGetNodes, 10000)                   \
  X(GraphInstantiateWithFlags, 11040)       \
  X(GraphExecDestroy, 10000)                \
  X(GraphExecKernelNodeSetParams, 12000)    \
  X(GraphLaunch, 10000)

/// The Driver API without the "cu": `driver().MemAlloc`.
struct Driver {
#define WARPFIT_MEMBER(name, version) PFN_cu##name##_v##version name;
  WARPFIT_DRIVER_FUNCTIONS(WARPFIT_MEMBER)
#undef WARPFIT_MEMBER
  int version;  ///< 13000 for CUDA 13.0.
};

Driver load_driver();

/// Loads and initialises the driver at first use. Throws WF_ERROR_UNAVAILABLE.
inline const Driver& driver() {
  static const Driver loaded = load_driver();
  return loaded;
}

[[noreturn]] void fail_with(CUresult result, std::string_view action);

/// `action` completes "could not ...".
inline void check(CUresult result, std::string_view action) {
  if (result != CUDA_SUCCESS) [[unlikely]]
    fail_with(result, action);
}

inline int attribute_of(CUdevice device, CUdevice_attribute which) {
  int value = 0;
  check(driver().DeviceGetAttribute(&value, which, device), "query the GPU");
  return value;
}

/// Makes a context current for a scope. A new thread has none, and a caller may have another.
class ContextScope {
 public:
  explicit ContextScope(CUcontext context) noexcept {
    CUcontext current = nullptr;
    driver().CtxGetCurrent(&current);
    // A failure shows in the next call, which has a better message for it.
    if (current == context) return;
    // A thread that has none keeps ours, as it would after a call to the CUDA runtime.
    if (current == nullptr) driver().CtxSetCurrent(context);
    pushed_ = current != nullptr && driver().CtxPushCurrent(context) == CUDA_SUCCESS;
  }
  ContextScope(const ContextScope&) = delete;
  ContextScope& operator=(const ContextScope&) = delete;
  ~ContextScope() {
    CUcontext popped = nullptr;
    if (pushed_) driver().CtxPopCurrent(&popped);
  }

 private:
  bool pushed_ = false;
};

/// A ContextScope for work that belongs to no graph, such as loading a module. Without it the
/// driver would take that work for a mistake, and end any capture that is under way.
class SetupScope {
 public:
  explicit SetupScope(CUcontext context) noexcept : context_(context) {
    driver().ThreadExchangeStreamCaptureMode(&mode_);
  }
  SetupScope(const SetupScope&) = delete;
  SetupScope& operator=(const SetupScope&) = delete;
  ~SetupScope() { driver().ThreadExchangeStreamCaptureMode(&mode_); }

 private:
  ContextScope context_;
  CUstreamCaptureMode mode_ = CU_STREAM_CAPTURE_MODE_RELAXED;
};

/// Owns a handle of the driver's. `kDestroy` is the member of Driver that destroys it.
template <typename Handle, auto kDestroy>
class Owned {
 public:
  explicit Owned(CUcontext context) : context_(context) {}
  Owned(const Owned&) = delete;
  Owned& operator=(const Owned&) = delete;
  ~Owned() {
    if (handle_ == nullptr) return;
    const SetupScope scope(context_);
    (driver().*kDestroy)(handle_);
  }

  [[nodiscard]] Handle get() const { return handle_; }
  [[nodiscard]] Handle* out() { return &handle_; }

 private:
  CUcontext context_;
  Handle handle_ = nullptr;
};

}  // namespace warpfit::core::cuda
