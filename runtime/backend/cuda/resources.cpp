#include "runtime/backend/cuda/resources.hpp"

#include <cuda_occupancy.h>

#include <charconv>

#include "runtime/backend/cuda/driver.hpp"
#include "runtime/support/error.hpp"

namespace warpfit::core::cuda {
namespace {

constexpr int kWarp = 32;

/// What the driver cannot be asked, or cannot be without a GPU.
struct Multiprocessor {
  int threads;
  int f32_flops;  ///< A clock, as are the next.
  int tensor_flops;
};

Multiprocessor multiprocessor_of(int sm) {
  if (sm == 75) return {1024, 128, 1024};
  if (sm == 80) return {2048, 128, 2048};
  if (sm == 90) return {2048, 256, 4096};
  if (sm / 10 == 10) return {2048, 256, 8192};
  return {1536, 256, 1024};
}

/// The number in "168 registers". It is 0 if ptxas has left the item out.
int count_of(std::string_view unit, std::string_view text) {
  const size_t end = text.find(unit);
  int count = 0;
  if (end != std::string_view::npos)
    std::from_chars(text.data() + text.rfind(' ', end - 1) + 1, text.data() + end, count);
  return count;
}

}  // namespace

Usage usage_in(std::string_view report, const std::string& symbol) {
  const size_t begin = report.find(fmt::format("Function properties for {}\n", symbol));
  if (begin == std::string_view::npos)
    fail(WF_ERROR_UNAVAILABLE, "ptxas reports nothing of {}:\n{}", symbol, report);
  report.remove_prefix(begin);
  report = report.substr(0, report.find('\n', report.find(" registers")));
  return {count_of(" registers", report), count_of(" bytes spill stores", report),
          count_of(" bytes smem", report)};
}

double occupancy(const Target& target, const Usage& usage, int threads) {
  constexpr int kRegisters = 65536;
  constexpr int kMaxThreads = 1024;
  cudaOccDeviceProp device;
  device.computeMajor = target.sm / 10;
  device.computeMinor = target.sm % 10;
  device.numSms = target.processors;
  device.warpSize = kWarp;
  device.maxThreadsPerBlock = kMaxThreads;
  device.maxThreadsPerMultiprocessor = multiprocessor_of(target.sm).threads;
  device.regsPerBlock = device.regsPerMultiprocessor = kRegisters;
  device.reservedSharedMemPerBlock = target.sm >= 80 ? 1024 : 0;
  device.sharedMemPerBlock = device.sharedMemPerBlockOptin = target.shared_bytes;
  device.sharedMemPerMultiprocessor = target.shared_bytes + device.reservedSharedMemPerBlock;

  cudaOccFuncAttributes kernel;
  kernel.maxThreadsPerBlock = kMaxThreads;
  kernel.numRegs = usage.registers;
  kernel.numBlockBarriers = 1;
  const cudaOccDeviceState state;
  cudaOccResult result{};
  if (cudaOccMaxActiveBlocksPerMultiprocessor(&result, &device, &kernel, &state, threads,
                                              usage.shared_bytes) != CUDA_OCC_SUCCESS) {
    return 0;  // An architecture that is newer than the header.
  }
  const int warps = result.activeBlocksPerMultiprocessor * ((threads + kWarp - 1) / kWarp);
  return static_cast<double>(warps * kWarp) / device.maxThreadsPerMultiprocessor;
}

Peaks peaks_of(int index, const Target& target) {
  CUdevice device = 0;
  check(driver().DeviceGet(&device, index), "find the GPU");
  const double memory_hertz = 1e3 * attribute_of(device, CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE);
  const double bus_bytes = attribute_of(device, CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH) / 8.0;
  const double clocks =
      1e3 * attribute_of(device, CU_DEVICE_ATTRIBUTE_CLOCK_RATE) * target.processors;
  const Multiprocessor each = multiprocessor_of(target.sm);
  // Memory moves data on both edges of its clock.
  return {2 * memory_hertz * bus_bytes, each.f32_flops * clocks, each.tensor_flops * clocks};
}

}  // namespace warpfit::core::cuda
