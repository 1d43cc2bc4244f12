#pragma once

#include <array>
#include <map>
#include <memory>

#include "runtime/backend/backend.hpp"
#include "runtime/plan/blueprint.hpp"
#include "runtime/plan/plan.hpp"
#include "runtime/plan/services.hpp"

namespace warpfit::core {

/// Compiled code, as the cache files it.
struct Image {
  cache::Key key;
  std::string bytes;
  bool compiled;  ///< Just now, and not found in the cache.
};

/// A compiler recurses as deeply as the source nests, and the caller may be a fiber with 64 KiB.
/// Pages that it does not reach cost nothing.
[[nodiscard]] size_t stack_bytes_for(const Source& source);

[[nodiscard]] cache::Key image_key(const Blueprint& blueprint, const Configuration& configuration,
                                   const Compiler& compiler);

/// Finds a configuration's code in the cache, or compiles and publishes it. Needs no device.
/// Throws WF_ERROR_FROZEN if it would have to compile and may not.
Image obtain_image(Services& services, const Blueprint& blueprint,
                   const Configuration& configuration, const Compiler& compiler,
                   const Target& target);

/// A back end, with every module that has been loaded into it.
///
/// Modules stay as long as the runtime: a caller's own graph may hold their kernels, and unloading
/// one would make the whole device wait.
class Device {
 public:
  Device(Services& services, std::unique_ptr<Backend> backend)
      : services_(services), backend_(std::move(backend)) {}

  [[nodiscard]] Backend& backend() const { return *backend_; }

  /// A search has copies of the modules, so that it leaves a template's __device__ variables alone.
  enum class Use : uint8_t { kCalls, kTrials };

  /// May be called from several threads, which then compile in parallel.
  [[nodiscard]] Plan plan(const Blueprint& blueprint, const Configuration& configuration, Use use);

 private:
  struct Code {
    std::string image;                               ///< Empty until it has been loaded.
    std::array<std::unique_ptr<Module>, 2> modules;  ///< By use.
  };

  /// Replaces the image if it has to be compiled again.
  std::unique_ptr<Module> load(Image& image, const Source& source);

  Services& services_;
  std::unique_ptr<Backend> backend_;
  std::map<cache::Key, Code> codes_;  ///< Guarded by cache::fork_safe_mutex().
};

}  // namespace warpfit::core
