#include "runtime/backend/cuda/cuda.hpp"

#include <array>
#include <charconv>
#include <mutex>
#include <tuple>

#include "runtime/backend/cuda/driver.hpp"
#include "runtime/backend/cuda/graph.hpp"
#include "runtime/backend/cuda/params.hpp"
#include "runtime/support/error.hpp"

namespace warpfit::core::cuda {
namespace {

constexpr int kOldestSm = 75;
constexpr int kHopper = 90;

CUdeviceptr on_device(const void* data) { return reinterpret_cast<CUdeviceptr>(data); }
CUstream cu(Stream stream) { return static_cast<CUstream>(stream); }

Target query_target(CUdevice device) {
  const auto attribute = [&](CUdevice_attribute which) { return attribute_of(device, which); };
  std::array<char, 256> name{};
  check(driver().DeviceGetName(name.data(), name.size() - 1, device), "query the GPU");
  const int sm = 10 * attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) +
                 attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR);
  if (sm < kOldestSm) {
    fail(WF_ERROR_UNAVAILABLE, "{} is sm_{}, but warpfit needs sm_{} or later", name.data(), sm,
         kOldestSm);
  }
  return {.arch = fmt::format("sm_{}", sm),
          .device = name.data(),
          .sm = sm,
          .processors = attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT),
          .cache_bytes = attribute(CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE),
          .shared_bytes = attribute(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)};
}

/// The context that frameworks use too. It is never released: that could destroy it under them.
CUcontext primary_context(CUdevice device) {
  CUcontext context = nullptr;
  check(driver().DevicePrimaryCtxRetain(&context, device), "open the GPU");
  return context;
}

class CudaModule final : public Module {
 public:
  CudaModule(CUcontext context, int sm, const std::string& image) : context_(context), sm_(sm) {
    const SetupScope scope(context_);
    check(driver().ModuleLoadData(module_.out(), image.data()), "load a kernel");
  }

  Function function(const std::string& symbol, int64_t shared_bytes) override {
    const SetupScope scope(context_);
    CUfunction function = nullptr;
    check(driver().ModuleGetFunction(&function, module_.get(), symbol.c_str()), "find a kernel");
    if (shared_bytes != 0) {
      check(driver().FuncSetAttribute(function, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                                      static_cast<int>(shared_bytes)),
            "reserve shared memory");
    }
    if (sm_ >= kHopper) {
      check(driver().FuncSetAttribute(function, CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED,
                                      1),
            "allow large clusters");
    }
    int spilled = 0;
    check(driver().FuncGetAttribute(&spilled, CU_FUNC_ATTRIBUTE_LOCAL_SIZE_BYTES, function),
          "query a kernel");
    return {function, spilled};
  }

 private:
  CUcontext context_;
  int sm_;
  Owned<CUmodule, &Driver::ModuleUnload> module_{context_};
};

class CudaDownload final : public Download {
 public:
  CudaDownload(CUcontext context, size_t bytes) : context_(context), bytes_(bytes) {
    const SetupScope scope(context_);
    // A copy to memory that is not pinned would wait at once.
    check(driver().MemHostAlloc(pinned_.out(), bytes, 0), "allocate pinned memory");
    check(driver().EventCreate(done_.out(), CU_EVENT_DISABLE_TIMING), "create an event");
  }

  void start(const void* from, Stream stream) override {
    const SetupScope scope(context_);
    check(driver().MemcpyAsync(on_device(pinned_.get()), on_device(from), bytes_, cu(stream)),
          "copy");
    check(driver().EventRecord(done_.get(), cu(stream)), "record an event");
  }

  const void* wait() override {
    const SetupScope scope(context_);
    check(driver().EventSynchronize(done_.get()), "finish the stream's work");
    return pinned_.get();
  }

 private:
  CUcontext context_;
  size_t bytes_;
  Owned<void*, &Driver::MemFreeHost> pinned_{context_};
  Owned<CUevent, &Driver::EventDestroy> done_{context_};
};

class CudaBackend final : public Backend {
 public:
  CudaBackend(CUdevice device, Nvrtc& nvrtc)
      : device_(device),
        target_(query_target(device)),
        compiler_(nvrtc, target_, driver().version / 1000),
        context_(primary_context(device)) {}

  [[nodiscard]] const Target& target() const override { return target_; }
  [[nodiscard]] const Compiler& compiler() const override { return compiler_; }

  std::unique_ptr<Module> load(const std::string& image) override {
    return std::make_unique<CudaModule>(context_, target_.sm, image);
  }

  void launch(const Launch& launch, Stream stream) override {
    std::array<CUlaunchAttribute, 2> attributes;
    CUlaunchConfig config{};
    std::tie(config.gridDimX, config.gridDimY, config.gridDimZ) = std::tuple_cat(launch.grid);
    std::tie(config.blockDimX, config.blockDimY, config.blockDimZ) = std::tuple_cat(launch.block);
    config.sharedMemBytes = launch.shared_bytes;
    config.hStream = cu(stream);
    config.attrs = attributes.data();
    if (launch.cluster > 1) {
      CUlaunchAttribute& attribute = attributes[config.numAttrs++];
      attribute.id = CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION;
      attribute.value.clusterDim = {launch.cluster, 1, 1};
    }
    if (launch.dependent && target_.sm >= kHopper) {
      CUlaunchAttribute& attribute = attributes[config.numAttrs++];
      attribute.id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
      attribute.value.programmaticStreamSerializationAllowed = 1;
    }
    const ContextScope scope(context_);
    EncodedParams params(launch.params, launch.tensor_maps);
    check(driver().LaunchKernelEx(&config, static_cast<CUfunction>(launch.function.handle),
                                  params.arguments(), nullptr),
          "launch the kernel");
    CudaGraph::note(config.hStream);
  }

  void* allocate(size_t bytes) override {
    const SetupScope scope(context_);
    CUdeviceptr data = 0;
    check(driver().MemAlloc(&data, std::max<size_t>(bytes, 1)),
          fmt::format("allocate {} bytes", bytes));
    return reinterpret_cast<void*>(data);
  }

  void free(void* data) noexcept override {
    const SetupScope scope(context_);
    driver().MemFree(on_device(data));
  }

  void* borrow(size_t bytes, Stream stream) override {
    std::call_once(pool_created_, [this] { create_pool(); });
    const SetupScope scope(context_);
    CUdeviceptr data = 0;
    check(driver().MemAllocFromPoolAsync(&data, bytes, pool_.get(), cu(stream)),
          "allocate workspace");
    return reinterpret_cast<void*>(data);
  }

  void give_back(void* data, Stream stream) noexcept override {
    const SetupScope scope(context_);
    driver().MemFreeAsync(on_device(data), cu(stream));
  }

  size_t free_bytes() override {
    const SetupScope scope(context_);
    size_t free = 0;
    size_t total = 0;
    check(driver().MemGetInfo(&free, &total), "query the GPU's memory");
    return free;
  }

  void copy(void* to, const void* from, size_t bytes, Stream stream) override {
    const SetupScope scope(context_);
    check(driver().MemcpyAsync(on_device(to), on_device(from), bytes, cu(stream)), "copy");
    synchronize(stream);
  }

  std::unique_ptr<Download> download(size_t bytes) override {
    return std::make_unique<CudaDownload>(context_, bytes);
  }

  void fill(void* data, uint8_t value, size_t bytes, Stream stream) override {
    const ContextScope scope(context_);
    check(driver().MemsetD8Async(on_device(data), value, bytes, cu(stream)), "fill memory");
  }

  void synchronize(Stream stream) override {
    const SetupScope scope(context_);
    check(driver().StreamSynchronize(cu(stream)), "finish the stream's work");
  }

  std::unique_ptr<Graph> capture(const std::function<void(Stream)>& body) override {
    return std::make_unique<CudaGraph>(context_, body);
  }

  bool is_capturing(Stream stream) override {
    const ContextScope scope(context_);
    CUstreamCaptureStatus status{};
    // The query fails on the legacy stream while another stream is being captured.
    return driver().StreamIsCapturing(cu(stream), &status) != CUDA_SUCCESS ||
           status != CU_STREAM_CAPTURE_STATUS_NONE;
  }

  double time(Graph& graph, Stream stream) override {
    // While the GPU runs the first replay, the host queues the rest, so its own pace is not timed.
    const auto replay = [&] { graph.replay(stream); };
    return time(replay, replay, stream);
  }

  double time(const std::function<void()>& lead, const std::function<void()>& work,
              Stream stream) override {
    const SetupScope scope(context_);
    Owned<CUevent, &Driver::EventDestroy> start(context_);
    Owned<CUevent, &Driver::EventDestroy> stop(context_);
    check(driver().EventCreate(start.out(), CU_EVENT_DEFAULT), "create an event");
    check(driver().EventCreate(stop.out(), CU_EVENT_DEFAULT), "create an event");
    lead();
    check(driver().EventRecord(start.get(), cu(stream)), "record an event");
    work();
    check(driver().EventRecord(stop.get(), cu(stream)), "record an event");
    check(driver().EventSynchronize(stop.get()), "run a candidate");
    float milliseconds = 0;
    check(driver().EventElapsedTime(&milliseconds, start.get(), stop.get()), "time a candidate");
    return milliseconds * 1e-3;
  }

 private:
  /// A pool of our own, so that keeping its memory changes nothing for the default pool's users.
  void create_pool() {
    const SetupScope scope(context_);
    CUmemPoolProps properties{};
    properties.allocType = CU_MEM_ALLOCATION_TYPE_PINNED;
    properties.location.type = CU_MEM_LOCATION_TYPE_DEVICE;
    properties.location.id = device_;
    check(driver().MemPoolCreate(pool_.out(), &properties), "create a memory pool");
    cuuint64_t kept_bytes = cuuint64_t{256} << 20;
    check(driver().MemPoolSetAttribute(pool_.get(), CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, &kept_bytes),
          "create a memory pool");
  }

  CUdevice device_;
  Target target_;
  NvrtcCompiler compiler_;
  CUcontext context_;
  std::once_flag pool_created_;
  Owned<CUmemoryPool, &Driver::MemPoolDestroy> pool_{context_};
};

}  // namespace

int driver_version() { return driver().version; }

int device_count() {
  int count = 0;
  check(driver().DeviceGetCount(&count), "count the GPUs");
  return count;
}

std::unique_ptr<Backend> open_backend(int index, Nvrtc& nvrtc) {
  if (index >= device_count()) {
    fail(WF_ERROR_UNAVAILABLE, "there is no cuda:{}; the driver sees {} GPUs", index,
         device_count());
  }
  CUdevice device = 0;
  check(driver().DeviceGet(&device, index), "find the GPU");
  return std::make_unique<CudaBackend>(device, nvrtc);
}

Target offline_target(const std::string& arch) {
  int sm = 0;
  if (arch.starts_with("sm_")) std::from_chars(arch.data() + 3, arch.data() + arch.size(), sm);
  if (arch != fmt::format("sm_{}", sm) || sm < kOldestSm) {
    fail(WF_ERROR_ARGUMENT, "'{}' is not an architecture such as sm_90, from sm_{} on", arch,
         kOldestSm);
  }
  const auto shared_kib = [&] {
    if (sm == 75) return 64;
    if (sm == 80 || sm == 87) return 163;
    return sm >= kHopper && sm < 120 ? 227 : 99;
  };
  constexpr int kTypicalProcessors = 128;
  return {.arch = arch,
          .device = arch,
          .sm = sm,
          .processors = kTypicalProcessors,
          .shared_bytes = int64_t{1024} * shared_kib()};
}

}  // namespace warpfit::core::cuda
