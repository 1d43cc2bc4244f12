#include "runtime/backend/host/plugin/intrinsics.hpp"

#include <dlfcn.h>

#include <array>
#include <string_view>
#include <unordered_map>

#include "runtime/backend/host/plugin/worker.hpp"

namespace warpfit::core::host {
namespace {

// The shim makes threadIdx and every __shared__ variable thread-local. With emulated TLS a kernel
// then asks __emutls_get_address where one lies, and we answer for the running fiber or its block.

/// The start of what the compiler passes for a variable, under the symbol kVariablePrefix + name.
struct Variable {
  size_t bytes;
  size_t alignment;
};
constexpr std::string_view kVariablePrefix = "__emutls_v.";

enum Builtin : uint8_t { kThreadIdx, kBlockIdx, kBlockDim, kGridDim, kDynamicShared, kBuiltins };
constexpr std::array<Variable, kBuiltins> kBuiltin{};  // Only their addresses count.

Worker& worker() { return Worker::current(); }

void* dynamic_shared() { return worker().dynamic_shared(16); }

const void* variable_address(const Variable* variable) {
  Worker& running = worker();
  if (variable == &kBuiltin[kThreadIdx]) return &running.thread_index();
  if (variable == &kBuiltin[kBlockIdx]) return &running.block_index();
  if (variable == &kBuiltin[kBlockDim]) return &running.launch().block;
  if (variable == &kBuiltin[kGridDim]) return &running.launch().grid;
  if (variable == &kBuiltin[kDynamicShared]) return dynamic_shared();
  return running.shared(variable, variable->bytes, variable->alignment);
}

void check_alignment(const void* address, unsigned bytes) {
  if (reinterpret_cast<uintptr_t>(address) % bytes != 0) {
    worker().stop("misaligned vector access", address);
  }
}

template <typename Lambda>
const void* function(Lambda lambda) {
  return reinterpret_cast<const void*>(+lambda);
}

/// A method of one of the running worker's units, as a plain function.
template <auto kUnit, auto kMethod>
const void* method() {
  return []<typename Unit, typename... Args>(void (Unit::*)(Args...)) {
    return function([](Args... args) { ((worker().*kUnit).*kMethod)(args...); });
  }(kMethod);
}

}  // namespace

const void* find_intrinsic(const std::string& symbol) {
  static const std::unordered_map<std::string_view, const void*> intrinsics{
      {"__emutls_get_address", function(variable_address)},
      {"__emutls_v.threadIdx", &kBuiltin[kThreadIdx]},
      {"__emutls_v.blockIdx", &kBuiltin[kBlockIdx]},
      {"__emutls_v.blockDim", &kBuiltin[kBlockDim]},
      {"__emutls_v.gridDim", &kBuiltin[kGridDim]},
      {"wf_host_dynamic_shared", function(dynamic_shared)},
      {"wf_host_check_alignment", function(check_alignment)},
      {"wf_host_lane", function([] { return worker().lane(); })},
      {"wf_host_live_lanes", function([] { return worker().live_lanes(); })},
      {"wf_host_cluster_rank", function([] { return worker().rank(); })},
      {"wf_host_cluster_sync", function([] { worker().sync_cluster(); })},
      {"wf_host_sync",
       function([](bool vote, unsigned line) { return worker().sync_block(vote, line); })},
      {"wf_host_yield", function([] { worker().yield(); })},
      {"wf_host_trap", function([](const char* cause) { worker().stop(cause); })},
      {"wf_host_ordering", function([](const void* address) { worker().note_ordering(address); })},
      {"wf_host_map_shared",
       function([](const void* own, unsigned rank) { return worker().map_shared(own, rank); })},
      {"wf_host_ballot",
       function([](uint32_t mask, bool vote) { return worker().ballot(mask, vote); })},
      {"wf_host_shuffle", function([](uint32_t mask, uint64_t value, unsigned source) {
         return worker().shuffle(mask, value, source);
       })},
      // The headers in templates/lib that use the rest declare them.
      {"wf_host_aligned_shared", function([] { return worker().aligned_shared(); })},
      {"wf_host_mbarrier_init", method<&Worker::barriers, &Barriers::init>()},
      {"wf_host_mbarrier_arrive", method<&Worker::barriers, &Barriers::arrive>()},
      {"wf_host_mbarrier_wait", method<&Worker::barriers, &Barriers::wait>()},
      {"wf_host_named_barrier", method<&Worker::barriers, &Barriers::meet>()},
      {"wf_host_tma_load", method<&Worker::copy_engine, &CopyEngine::load_box>()},
      {"wf_host_tma_store", method<&Worker::copy_engine, &CopyEngine::store_box>()},
      {"wf_host_bulk_load", method<&Worker::copy_engine, &CopyEngine::load_bytes>()},
      {"wf_host_bulk_add", method<&Worker::copy_engine, &CopyEngine::add_floats>()},
      {"wf_host_commit_stores", method<&Worker::copy_engine, &CopyEngine::commit_stores>()},
      {"wf_host_wait_for_stores", method<&Worker::copy_engine, &CopyEngine::wait_for_stores>()},
      {"wf_host_wgmma", method<&Worker::tensor_cores, &TensorCores::start>()},
      {"wf_host_wgmma_commit", method<&Worker::tensor_cores, &TensorCores::commit>()},
      {"wf_host_wgmma_wait", method<&Worker::tensor_cores, &TensorCores::wait>()},
  };
  if (const auto found = intrinsics.find(symbol); found != intrinsics.end()) return found->second;
  // Any other variable that is only declared is an `extern __shared__` array.
  if (symbol.starts_with(kVariablePrefix)) return &kBuiltin[kDynamicShared];

  // libm brings libc with it. libgcc converts _Float16 where the CPU cannot.
  static const std::array libraries{dlopen("libm.so.6", RTLD_LAZY),
                                    dlopen("libgcc_s.so.1", RTLD_LAZY)};
  for (void* library : libraries) {
    if (const void* address = dlsym(library, symbol.c_str())) return address;
  }
  return nullptr;
}

}  // namespace warpfit::core::host
