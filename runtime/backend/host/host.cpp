#include "runtime/backend/host/host.hpp"

#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cstdlib>
#include <cstring>
#include <fstream>
#include <string>
#include <string_view>
#include <vector>

#include "runtime/backend/host/loader.hpp"
#include "runtime/backend/host/recording.hpp"
#include "runtime/backend/host/thread_pool.hpp"
#include "runtime/support/error.hpp"
#include "runtime/support/fork.hpp"
#include "runtime/support/threads.hpp"

namespace warpfit::core::host {
namespace {

constexpr int64_t kSharedBytes = int64_t{227} << 10;
constexpr uint64_t kMostThreads = 1024;
constexpr uint32_t kLargestCluster = 16;
constexpr size_t kAlignment = 256;
// A kernel that touches less than this ends before a sleeping thread could wake to help it.
constexpr int64_t kParallelBytes = int64_t{256} << 10;

Bytes to_bytes(std::string_view text) { return {text.data(), text.size()}; }
std::string to_string(Bytes bytes) { return {bytes.data, bytes.size}; }

/// The value in a line such as "model name : AMD EPYC", or "".
std::string read_field(const char* path, std::string_view name) {
  std::ifstream file(path);
  for (std::string line; std::getline(file, line);) {
    const size_t value = line.find_first_not_of(" \t:", name.size());
    if (line.starts_with(name) && value != std::string::npos) return line.substr(value);
  }
  return "";
}

Target describe(Mode mode) {
  Bytes text{};
  check(plugin().architecture(&text));
  const std::string arch = to_string(text);
  if (mode == Mode::kEmulation) {
    return {.arch = "sm_90 on " + arch,
            .device = "Emulated sm_90",
            .sm = 90,
            .processors = 4,
            .shared_bytes = kSharedBytes};
  }
  const std::string model = read_field("/proc/cpuinfo", "model name");
  const auto threads = static_cast<int>(usable_cores());
  return {
      .arch = arch,
      .device = fmt::format("{} x{}", model.empty() ? arch : model, threads),
      .processors = threads,
      .cache_bytes = std::max({sysconf(_SC_LEVEL3_CACHE_SIZE), sysconf(_SC_LEVEL2_CACHE_SIZE), 0L}),
      .shared_bytes = kSharedBytes};
}

/// Refuses what a GPU would.
void check_geometry(const Launch& launch, Mode mode) {
  const auto [x, y, z] = launch.block;
  if (x == 0 || y == 0 || z == 0 || std::max({x, y, z}) > kMostThreads ||
      uint64_t{x} * y * z > kMostThreads) {
    fail(WF_ERROR_DEVICE, "a block of {} x {} x {} threads: it must have 1 to {}", x, y, z,
         kMostThreads);
  }
  if (launch.cluster == 0 || launch.cluster > kLargestCluster ||
      launch.grid[0] % launch.cluster != 0) {
    fail(WF_ERROR_DEVICE, "a cluster of {} blocks: it must have 1 to {} and divide the grid's {}",
         launch.cluster, kLargestCluster, launch.grid[0]);
  }
  if (launch.shared_bytes > kSharedBytes) {
    fail(WF_ERROR_DEVICE, "{} bytes of shared memory: a block can have {}", launch.shared_bytes,
         kSharedBytes);
  }
  if (mode == Mode::kEmulation && std::max(launch.grid[1], launch.grid[2]) > UINT16_MAX) {
    fail(WF_ERROR_DEVICE, "a grid of {} x {} x {} blocks: a GPU allows {} along y and z",
         launch.grid[0], launch.grid[1], launch.grid[2], UINT16_MAX);
  }
}

class HostCompiler final : public Compiler {
 public:
  explicit HostCompiler(Mode mode) : mode_(mode) {
    Bytes text{};
    check(plugin().identity(mode, &text));
    identity_ = to_string(text);
  }

  [[nodiscard]] std::string identity() const override { return identity_; }

  [[nodiscard]] std::string compile(const Source& source) const override {
    std::vector<FileBytes> files{{to_bytes(source.main.name), to_bytes(source.main.text)}};
    for (const SourceFile& header : source.headers) {
      files.push_back({to_bytes(header.name), to_bytes(header.text)});
    }
    Bytes image{};
    const ForkDelay delay;
    check(plugin().compile(mode_, files.data(), files.size(), &image));
    return to_string(image);
  }

 private:
  Mode mode_;
  std::string identity_;
};

class HostModule final : public Module {
 public:
  explicit HostModule(const std::string& image) {
    const ForkDelay delay;
    check(plugin().load(to_bytes(image), &handle_));
  }
  HostModule(const HostModule&) = delete;
  HostModule& operator=(const HostModule&) = delete;
  ~HostModule() override { plugin().unload(handle_); }

  [[nodiscard]] Function function(const std::string& symbol, int64_t /*shared_bytes*/) override {
    Function function;
    const ForkDelay delay;
    check(plugin().find(handle_, symbol.c_str(), &function.handle));
    return function;
  }

 private:
  void* handle_ = nullptr;
};

class HostDownload final : public Download {
 public:
  explicit HostDownload(size_t bytes) : bytes_(bytes) {}

  void start(const void* from, Stream /*stream*/) override {
    std::memcpy(bytes_.data(), from, bytes_.size());
  }
  [[nodiscard]] const void* wait() override { return bytes_.data(); }

 private:
  std::vector<std::byte> bytes_;
};

class HostBackend final : public Backend {
 public:
  explicit HostBackend(Mode mode)
      : mode_(mode), target_(describe(mode)), compiler_(mode), pool_(target_.processors) {}

  [[nodiscard]] const Target& target() const override { return target_; }
  [[nodiscard]] const Compiler& compiler() const override { return compiler_; }

  [[nodiscard]] std::unique_ptr<Module> load(const std::string& image) override {
    return std::make_unique<HostModule>(image);
  }

  void launch(const Launch& launch, Stream /*stream*/) override {
    check_geometry(launch, mode_);
    if (Recording* recording = Recording::active(*this)) return recording->add_launch(launch);
    if (mode_ == Mode::kEmulation) return check(plugin().emulate(&launch));

    const auto run = [&](uint64_t first, uint64_t last) {
      check(plugin().run(&launch, first, last));
    };
    int64_t bytes = 0;
    for (const Pointer& pointer : launch.pointers) bytes += pointer.bytes;
    if (bytes < kParallelBytes) return run(0, count_clusters(launch));
    pool_.for_ranges(count_clusters(launch), run);
  }

  [[nodiscard]] void* allocate(size_t bytes) override {
    void* data = nullptr;
    if (posix_memalign(&data, kAlignment, std::max<size_t>(bytes, 1)) != 0) {
      fail(WF_ERROR_OUT_OF_MEMORY, "cannot allocate {} bytes of host memory", bytes);
    }
    return data;
  }

  void free(void* data) noexcept override { std::free(data); }

  [[nodiscard]] void* borrow(size_t bytes, Stream /*stream*/) override {
    Recording* recording = Recording::active(*this);
    return recording != nullptr ? recording->borrow(bytes) : allocate(bytes);
  }

  void give_back(void* data, Stream /*stream*/) noexcept override {
    const Recording* recording = Recording::active(*this);
    if (recording == nullptr || !recording->has_lent(data)) free(data);
  }

  [[nodiscard]] size_t free_bytes() override {
    const std::string kibibytes = read_field("/proc/meminfo", "MemAvailable");
    return std::strtoull(kibibytes.c_str(), nullptr, 10) << 10;
  }

  void copy(void* to, const void* from, size_t bytes, Stream stream) override {
    synchronize(stream);
    if (bytes > 0) std::memmove(to, from, bytes);
  }

  [[nodiscard]] std::unique_ptr<Download> download(size_t bytes) override {
    return std::make_unique<HostDownload>(bytes);
  }

  void fill(void* data, uint8_t value, size_t bytes, Stream /*stream*/) override {
    const auto step = [=] { std::fill_n(static_cast<uint8_t*>(data), bytes, value); };
    if (Recording* recording = Recording::active(*this)) return recording->add_foreign(step);
    step();
  }

  void synchronize(Stream stream) override {
    if (is_capturing(stream)) fail(WF_ERROR_DEVICE, "cannot wait for work that is being captured");
  }

  [[nodiscard]] std::unique_ptr<Graph> capture(const std::function<void(Stream)>& body) override {
    auto recording = std::make_unique<Recording>(*this);
    recording->capture(body);
    return recording;
  }

  [[nodiscard]] bool is_capturing(Stream /*stream*/) override {
    return Recording::active(*this) != nullptr;
  }

  [[nodiscard]] double time(Graph& graph, Stream stream) override {
    return time([] {}, [&] { graph.replay(stream); }, stream);
  }

  [[nodiscard]] double time(const std::function<void()>& lead, const std::function<void()>& work,
                            Stream /*stream*/) override {
    lead();
    const auto start = std::chrono::steady_clock::now();
    work();
    return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  }

 private:
  Mode mode_;
  Target target_;
  HostCompiler compiler_;
  ThreadPool pool_;
};

}  // namespace

std::unique_ptr<Backend> open_backend(Mode mode) { return std::make_unique<HostBackend>(mode); }

}  // namespace warpfit::core::host
