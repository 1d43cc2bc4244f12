#pragma once

#include <filesystem>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "runtime/backend/backend.hpp"

namespace warpfit::core::cuda {

/// What one run of the compiler gives.
struct Listing {
  std::string cubin;
  std::string ptx;
  std::string report;
};

/// The NVRTC library, found and loaded when it is first needed: a warm cache never needs it.
class Nvrtc {
 public:
  static constexpr int kNewestMajor = 13;

  /// Where the cubins are to run. The defaults rule out no NVRTC that warpfit supports.
  struct Needs {
    int driver_major = kNewestMajor;
    int sm = 0;
  };

  /// `folders` are searched before the usual places.
  explicit Nvrtc(std::vector<std::filesystem::path> folders);
  ~Nvrtc();

  [[nodiscard]] Listing compile(const Source& source, std::vector<std::string> options,
                                Needs needs);
  /// "13.0 at /usr/local/cuda/lib64/libnvrtc.so.13". Throws WF_ERROR_UNAVAILABLE.
  [[nodiscard]] std::string describe(Needs needs);
  /// Throws WF_ERROR_UNAVAILABLE if there are NVRTCs and none will do. To have none is no fault,
  /// since the cache may hold every kernel.
  void check(Needs needs);
  /// Those that lie beside each place where NVRTC is looked for. Loads nothing.
  [[nodiscard]] std::vector<std::filesystem::path> header_folders() const;

 private:
  struct Library;
  /// Null if there is none at all. Throws as check() does.
  const Library* find(Needs needs);
  const Library& library(Needs needs);

  std::vector<std::filesystem::path> folders_;
  std::mutex mutex_;
  std::map<std::filesystem::path, std::unique_ptr<Library>> loaded_;
};

/// Compiles for one architecture.
class NvrtcCompiler final : public Compiler {
 public:
  NvrtcCompiler(Nvrtc& nvrtc, const Target& target, int driver_major = Nvrtc::kNewestMajor);

  [[nodiscard]] std::string identity() const override;
  [[nodiscard]] std::string compile(const Source& source) const override;
  /// Compiles with line information, and has ptxas report on each kernel.
  [[nodiscard]] Listing list(const Source& source) const;

 private:
  Nvrtc& nvrtc_;
  std::vector<std::string> options_;
  Nvrtc::Needs needs_;
};

}  // namespace warpfit::core::cuda
