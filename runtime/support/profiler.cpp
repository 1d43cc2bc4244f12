#include "runtime/support/profiler.hpp"

#include <nvtx3/nvToolsExt.h>

#include "runtime/support/environment.hpp"

namespace warpfit::core {
namespace {

nvtxDomainHandle_t domain() {
  static nvtxDomainHandle_t handle = nvtxDomainCreateA("warpfit");
  return handle;
}

}  // namespace

bool is_profiled() {
  // A tool tells NVTX of itself through this variable.
  static const bool listens = environment("NVTX_INJECTION64_PATH").has_value();
  return listens;
}

void ProfilerRange::open(const std::string& text) {
  nvtxEventAttributes_t event{};
  event.version = NVTX_VERSION;
  event.size = sizeof(event);
  event.messageType = NVTX_MESSAGE_TYPE_ASCII;
  event.message.ascii = text.c_str();
  nvtxDomainRangePushEx(domain(), &event);
}

ProfilerRange::~ProfilerRange() {
  if (is_profiled()) nvtxDomainRangePop(domain());
}

}  // namespace warpfit::core
