#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>

#include "runtime/support/source.hpp"
#include "runtime/support/target.hpp"

// All that the rest of the runtime knows of a device. Everything here may be called from several
// threads at once, except the methods of one Graph. Failures throw Error.
namespace warpfit::core {

using Stream = void*;

/// Turns source into a loadable image, without a device.
class Compiler {
 public:
  virtual ~Compiler() = default;

  /// All that an image depends on besides its source: architecture, preamble and options. It goes
  /// into cache keys, so it must be known without the compiler being installed.
  [[nodiscard]] virtual std::string identity() const = 0;
  /// Throws WF_ERROR_TEMPLATE with the diagnostics, or WF_ERROR_UNAVAILABLE.
  [[nodiscard]] virtual std::string compile(const Source& source) const = 0;
};

/// An entry point of a Module, valid while the module lives.
struct Function {
  void* handle = nullptr;
  int spilled_bytes = 0;  ///< Local memory per thread, where the back end knows it.
};

class Module {
 public:
  virtual ~Module() = default;

  [[nodiscard]] virtual Function function(const std::string& symbol, int64_t shared_bytes) = 0;
};

/// A word of a launch's parameters that holds an address, and the bytes that may be used there.
struct Pointer {
  uint32_t word;
  bool written;
  int64_t bytes;
  const char* name;
  int argument;  ///< Its place among the call's; -1 for workspace.
};

struct Launch {
  Function function;
  std::array<uint32_t, 3> grid;
  std::array<uint32_t, 3> block;
  uint32_t cluster;                   ///< Blocks per cluster along x; 1 for none.
  uint32_t shared_bytes;              ///< Dynamic shared memory.
  bool dependent;                     ///< May start before the previous kernel ends.
  std::span<const uint64_t> params;   ///< The bytes of the entry's Params struct.
  std::span<const Pointer> pointers;  ///< Null addresses are not listed.
  uint32_t tensor_maps = 0;           ///< How many TensorMapFields `params` begins with.
};

/// Whether two launches differ at most in their grids, the values of their parameters and the bytes
/// of their pointers.
inline bool is_same_kernel(const Launch& a, const Launch& b) {
  return a.function.handle == b.function.handle && a.block == b.block && a.cluster == b.cluster &&
         a.shared_bytes == b.shared_bytes && a.dependent == b.dependent &&
         a.tensor_maps == b.tensor_maps && a.params.size() == b.params.size() &&
         std::ranges::equal(a.pointers, b.pointers, {}, &Pointer::word, &Pointer::word);
}

/// Launches recorded by Backend::capture. The caller keeps their modules and memory alive.
class Graph {
 public:
  virtual ~Graph() = default;

  /// Replaces the index-th Backend::launch of the capture with one of the same kernel. Replays that
  /// are already queued do not change, and the names of its pointers are not read.
  virtual void rebind(size_t index, const Launch& launch) = 0;
  virtual void replay(Stream stream) = 0;
  /// Whether the capture also holds work that did not come through Backend::launch.
  [[nodiscard]] virtual bool has_foreign_work() const = 0;
};

/// Host memory for a copy from the device, which can be awaited without the work queued after it.
class Download {
 public:
  virtual ~Download() = default;

  /// Queues the copy. The last one must have been awaited.
  virtual void start(const void* from, Stream stream) = 0;
  [[nodiscard]] virtual const void* wait() = 0;
};

class Backend {
 public:
  virtual ~Backend() = default;

  [[nodiscard]] virtual const Target& target() const = 0;
  [[nodiscard]] virtual const Compiler& compiler() const = 0;
  [[nodiscard]] virtual std::unique_ptr<Module> load(const std::string& image) = 0;
  virtual void launch(const Launch& launch, Stream stream) = 0;

  /// Aligned to 256 bytes. Throws WF_ERROR_OUT_OF_MEMORY.
  [[nodiscard]] virtual void* allocate(size_t bytes) = 0;
  virtual void free(void* data) noexcept = 0;
  /// Memory for the work queued on `stream` between the two calls. Neither waits for the device.
  [[nodiscard]] virtual void* borrow(size_t bytes, Stream stream) = 0;
  virtual void give_back(void* data, Stream stream) noexcept = 0;
  [[nodiscard]] virtual size_t free_bytes() = 0;
  /// Either side may be host memory. Returns when the copy is done.
  virtual void copy(void* to, const void* from, size_t bytes, Stream stream) = 0;
  [[nodiscard]] virtual std::unique_ptr<Download> download(size_t bytes) = 0;
  virtual void fill(void* data, uint8_t value, size_t bytes, Stream stream) = 0;
  virtual void synchronize(Stream stream) = 0;

  /// Records, without running it, what `body` launches on the stream that it is given.
  [[nodiscard]] virtual std::unique_ptr<Graph> capture(const std::function<void(Stream)>& body) = 0;
  [[nodiscard]] virtual bool is_capturing(Stream stream) = 0;
  /// The device's seconds for one replay, after the work already on `stream`.
  [[nodiscard]] virtual double time(Graph& graph, Stream stream) = 0;
  /// The device's seconds for what `work` queues on `stream`, behind what `lead` has queued. They
  /// include any wait for the host, once the device has caught up with it.
  [[nodiscard]] virtual double time(const std::function<void()>& lead,
                                    const std::function<void()>& work, Stream stream) = 0;
};

}  // namespace warpfit::core
