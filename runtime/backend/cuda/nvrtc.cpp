#include "runtime/backend/cuda/nvrtc.hpp"

#include <dlfcn.h>
#include <fmt/ranges.h>
#include <nvrtc.h>

#include <algorithm>
#include <optional>

#include "runtime/support/environment.hpp"
#include "runtime/support/error.hpp"

namespace warpfit::core::cuda {
namespace {

namespace fs = std::filesystem;

constexpr int kOldestMajor = 12;
constexpr int kOldestMinor = 4;

/// What support/source.hpp promises a template.
constexpr std::string_view kPreamble = R"(#undef __global__
#undef __launch_bounds__
#define __global__ __device__ __forceinline__
#define __launch_bounds__(...)
#define WF_ENTRY(symbol, threads, blocks_per_sm, Params) \
  extern "C" __attribute__((global)) __attribute__((launch_bounds(threads, blocks_per_sm))) \
  void symbol(const __grid_constant__ Params params)
)";

/// `folders`, and then the other places of NVRTC. An empty one leaves the search to the loader.
std::vector<fs::path> usual_folders(std::vector<fs::path> folders) {
  folders.emplace_back();
  for (const char* variable : {"CUDA_HOME", "CUDA_PATH"}) {
    if (const auto toolkit = environment(variable)) folders.push_back(fs::path(*toolkit) / "lib64");
  }
  folders.emplace_back("/usr/local/cuda/lib64");
  return folders;
}

/// The files to try, best first.
std::vector<fs::path> candidates(const std::vector<fs::path>& folders, int driver_major) {
  if (const auto chosen = environment("WARPFIT_NVRTC")) return {*chosen};
  std::vector<fs::path> files;
  for (int major = std::min(driver_major, Nvrtc::kNewestMajor); major >= kOldestMajor; --major) {
    for (const fs::path& folder : usual_folders(folders))
      files.push_back(folder / fmt::format("libnvrtc.so.{}", major));
  }
  return files;
}

/// The advice for someone whose NVRTC will not do. NVIDIA's wheel of CUDA 12 has its own name.
std::string how_to_install(int major) {
  return fmt::format(
      "Run `pip install --upgrade nvidia-cuda-nvrtc{}`, or set WARPFIT_NVRTC to another library",
      major == kOldestMajor ? "-cu12" : "");
}

/// Code for sm_90a runs on the same GPUs as code for sm_90, and may use wgmma.
std::string instruction_set(const std::string& arch) { return arch == "sm_90" ? "sm_90a" : arch; }

std::vector<const char*> c_strings(const auto& items, auto projection) {
  std::vector<const char*> strings;
  strings.reserve(items.size());
  for (const auto& item : items) strings.push_back(std::invoke(projection, item).c_str());
  return strings;
}

}  // namespace

struct Nvrtc::Library {
#define WARPFIT_FUNCTION(name) \
  decltype(&nvrtc##name) name = reinterpret_cast<decltype(&nvrtc##name)>(find("nvrtc" #name))

  explicit Library(void* opened) : handle(opened) {
    Version(&major, &minor);
    Dl_info info{};
    if (dladdr(reinterpret_cast<void*>(Version), &info) != 0) path = info.dli_fname;
    // NVRTC opens this by its bare name, which the loader does not find inside a wheel.
    const fs::path builtins = fmt::format("libnvrtc-builtins.so.{}.{}", major, minor);
    dlopen((path.parent_path() / builtins).c_str(), RTLD_NOW | RTLD_LOCAL);
  }

  [[nodiscard]] void* find(const char* name) const {
    void* address = dlsym(handle, name);
    if (address == nullptr) fail(WF_ERROR_UNAVAILABLE, "the NVRTC library lacks {}", name);
    return address;
  }

  void check(nvrtcResult result) const {
    if (result != NVRTC_SUCCESS)
      fail(WF_ERROR_UNAVAILABLE, "NVRTC failed: {}", GetErrorString(result));
  }

  [[nodiscard]] bool is_at_least(int some_major, int some_minor) const {
    return std::pair(major, minor) >= std::pair(some_major, some_minor);
  }

  [[nodiscard]] std::string describe() const {
    return fmt::format("{}.{} at {}", major, minor, path.string());
  }

  /// Why it will not do, and what to do about that.
  [[nodiscard]] std::optional<std::string> objection(Needs needs) const {
    if (!is_at_least(kOldestMajor, kOldestMinor)) {
      return fmt::format("NVRTC {} is too old: warpfit needs {}.{} or later. {}", describe(),
                         kOldestMajor, kOldestMinor, how_to_install(kOldestMajor));
    }
    if (major > needs.driver_major) {
      return fmt::format("NVRTC {} is newer than the driver, which is for CUDA {}. {}", describe(),
                         needs.driver_major, how_to_install(needs.driver_major));
    }
    int count = 0;
    check(GetNumSupportedArchs(&count));
    std::vector<int> known(count);
    check(GetSupportedArchs(known.data()));
    if (needs.sm == 0 || std::ranges::count(known, needs.sm) != 0) return std::nullopt;
    return fmt::format("NVRTC {} does not know sm_{}, but only sm_{}. {}", describe(), needs.sm,
                       fmt::join(known, ", sm_"), how_to_install(needs.driver_major));
  }

  std::string read(nvrtcProgram program, auto get_size, auto get) const {
    size_t size = 0;
    check(get_size(program, &size));
    std::string bytes(size, '\0');
    check(get(program, bytes.data()));
    return bytes;
  }

  std::string read_text(nvrtcProgram program, auto get_size, auto get) const {
    const std::string text = read(program, get_size, get);
    return text.substr(0, text.find('\0'));
  }

  void* handle;  ///< Never closed: NVRTC's exit handlers must outlive every runtime.
  WARPFIT_FUNCTION(Version);
  WARPFIT_FUNCTION(GetErrorString);
  WARPFIT_FUNCTION(GetNumSupportedArchs);
  WARPFIT_FUNCTION(GetSupportedArchs);
  WARPFIT_FUNCTION(CreateProgram);
  WARPFIT_FUNCTION(DestroyProgram);
  WARPFIT_FUNCTION(CompileProgram);
  WARPFIT_FUNCTION(GetProgramLogSize);
  WARPFIT_FUNCTION(GetProgramLog);
  WARPFIT_FUNCTION(GetPTXSize);
  WARPFIT_FUNCTION(GetPTX);
  WARPFIT_FUNCTION(GetCUBINSize);
  WARPFIT_FUNCTION(GetCUBIN);
  int major = 0;
  int minor = 0;
  fs::path path;

#undef WARPFIT_FUNCTION
};

Nvrtc::Nvrtc(std::vector<fs::path> folders) : folders_(std::move(folders)) {}
Nvrtc::~Nvrtc() = default;

const Nvrtc::Library* Nvrtc::find(Needs needs) {
  const std::scoped_lock lock(mutex_);
  std::optional<std::string> first_objection;
  for (const fs::path& file : candidates(folders_, needs.driver_major)) {
    std::unique_ptr<Library>& library = loaded_[file];
    if (!library) {
      void* handle = dlopen(file.c_str(), RTLD_NOW | RTLD_LOCAL);
      if (handle == nullptr) continue;
      library = std::make_unique<Library>(handle);
    }
    const auto objection = library->objection(needs);
    if (!objection) return library.get();
    if (!first_objection) first_objection = objection;
  }
  if (first_objection) throw Error(WF_ERROR_UNAVAILABLE, *first_objection);
  return nullptr;
}

const Nvrtc::Library& Nvrtc::library(Needs needs) {
  if (const Library* found = find(needs)) return *found;
  if (const auto chosen = environment("WARPFIT_NVRTC"))
    fail(WF_ERROR_UNAVAILABLE, "WARPFIT_NVRTC names no NVRTC that can be used: {}", *chosen);
  std::vector<std::string> tried;
  for (const fs::path& file : candidates(folders_, needs.driver_major)) tried.push_back(file);
  fail(WF_ERROR_UNAVAILABLE,
       "NVRTC was not found. Set CUDA_HOME to a toolkit of CUDA {}.{} or later, or WARPFIT_NVRTC "
       "to the library. Tried {}",
       kOldestMajor, kOldestMinor, fmt::join(tried, ", "));
}

std::vector<fs::path> Nvrtc::header_folders() const {
  std::vector<fs::path> roots;
  if (const auto chosen = environment("WARPFIT_NVRTC"))
    roots.push_back(fs::path(*chosen).parent_path());
  std::ranges::copy(usual_folders(folders_), std::back_inserter(roots));
  std::vector<fs::path> folders;
  for (const fs::path& root : roots) {
    if (root.empty()) continue;
    // CUDA 12's wheels each have a folder of their own.
    for (const char* folder : {"../include", "../include/cccl", "../../cuda_runtime/include",
                               "../../cuda_cccl/include", "../../cuda_nvcc/include"}) {
      std::error_code error;
      if (fs::is_directory(root / folder, error)) folders.push_back(fs::absolute(root / folder));
    }
  }
  return folders;
}

void Nvrtc::check(Needs needs) { find(needs); }

std::string Nvrtc::describe(Needs needs) { return library(needs).describe(); }

Listing Nvrtc::compile(const Source& source, std::vector<std::string> options, Needs needs) {
  const Library& nvrtc = library(needs);
  options.insert(options.end(), source.options.begin(), source.options.end());
  // NVRTC's own cache would start the driver, which a process that forks later cannot afford.
  if (nvrtc.is_at_least(12, 9)) options.emplace_back("--no-cache");

  nvrtcProgram program = nullptr;
  nvrtc.check(nvrtc.CreateProgram(&program, (std::string(kPreamble) + source.main.text).c_str(),
                                  source.main.name.c_str(), static_cast<int>(source.headers.size()),
                                  c_strings(source.headers, &SourceFile::text).data(),
                                  c_strings(source.headers, &SourceFile::name).data()));
  const std::unique_ptr<nvrtcProgram, decltype(nvrtc.DestroyProgram)> owner(&program,
                                                                            nvrtc.DestroyProgram);
  const nvrtcResult result = nvrtc.CompileProgram(program, static_cast<int>(options.size()),
                                                  c_strings(options, std::identity()).data());
  const std::string log = nvrtc.read_text(program, nvrtc.GetProgramLogSize, nvrtc.GetProgramLog);
  if (result == NVRTC_SUCCESS) {
    return {nvrtc.read(program, nvrtc.GetCUBINSize, nvrtc.GetCUBIN),
            nvrtc.read_text(program, nvrtc.GetPTXSize, nvrtc.GetPTX), log};
  }
  fail(result == NVRTC_ERROR_COMPILATION ? WF_ERROR_TEMPLATE : WF_ERROR_UNAVAILABLE,
       "NVRTC {}.{} could not compile it ({}):\n{}", nvrtc.major, nvrtc.minor,
       nvrtc.GetErrorString(result), log);
}

NvrtcCompiler::NvrtcCompiler(Nvrtc& nvrtc, const Target& target, int driver_major)
    : nvrtc_(nvrtc),
      options_{"--gpu-architecture=" + instruction_set(target.arch), "--std=c++20",
               "--device-as-default-execution-space"},
      needs_{driver_major, target.sm} {}

std::string NvrtcCompiler::identity() const {
  return fmt::format("nvrtc {}\n{}", fmt::join(options_, " "), kPreamble);
}

std::string NvrtcCompiler::compile(const Source& source) const {
  return nvrtc_.compile(source, options_, needs_).cubin;
}

Listing NvrtcCompiler::list(const Source& source) const {
  std::vector<std::string> options = options_;
  options.insert(options.end(), {"-lineinfo", "--ptxas-options=-v"});
  return nvrtc_.compile(source, std::move(options), needs_);
}

}  // namespace warpfit::core::cuda
