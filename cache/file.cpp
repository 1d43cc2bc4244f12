#include "cache/file.hpp"

#include <dirent.h>
#include <fcntl.h>
#include <fmt/format.h>
#include <unistd.h>

#include <cerrno>
#include <csignal>
#include <ctime>
#include <system_error>

#include "cache/error.hpp"
#include "cache/key.hpp"

namespace warpfit::cache {
namespace fs = std::filesystem;
namespace {

constexpr std::string_view kDraftExtension = ".wfdraft";
constexpr time_t kAbandonedAfterSeconds = 600;

bool is_absent(int error) { return error == ENOENT || error == ENOTDIR; }

int open_descriptor(const fs::path& path, int flags) {
  // Opening a named pipe would wait for ever without O_NONBLOCK.
  return ::open(path.c_str(), flags | O_CLOEXEC | O_NONBLOCK, 0664);
}

/// Runs a system call that may grow a file. Past RLIMIT_FSIZE it then fails with EFBIG, where the
/// signal that comes with that would end the host's process.
auto within_size_limit(auto call) {
  sigset_t signal;
  sigset_t before;
  sigemptyset(&signal);
  sigaddset(&signal, SIGXFSZ);
  pthread_sigmask(SIG_BLOCK, &signal, &before);
  const auto result = TEMP_FAILURE_RETRY(call());
  const int error = errno;
  const timespec at_once{};
  if (result < 0 && error == EFBIG) sigtimedwait(&signal, nullptr, &at_once);
  pthread_sigmask(SIG_SETMASK, &before, nullptr);
  errno = error;
  return result;
}

/// Random, because process ids repeat between containers that share a folder.
fs::path draft_path(const fs::path& folder) {
  Key name;
  if (::getentropy(&name, sizeof name) != 0) fail("name a file in", folder);
  return folder / name.hex().append(kDraftExtension);
}

}  // namespace

void fail(std::string_view action, const fs::path& path) {
  const std::string reason = std::generic_category().message(errno);
  throw Error(fmt::format("cannot {} {}: {}", action, path.string(), reason));
}

// Not directory_iterator, which makes a path of every name, though a look-up wants only a few.
std::vector<fs::path> files_in(const fs::path& folder, std::string_view prefix) {
  const auto close = [](DIR* opened) { ::closedir(opened); };
  const std::unique_ptr<DIR, decltype(close)> listing(::opendir(folder.c_str()), close);
  if (!listing && is_absent(errno)) return {};
  if (!listing) fail("list", folder);
  const auto next = [&] {
    errno = 0;
    return ::readdir(listing.get());  // NOLINT(concurrency-mt-unsafe): no other thread has it.
  };
  std::vector<fs::path> files;
  while (const dirent* entry = next()) {
    if (!std::string_view(entry->d_name).starts_with(prefix)) continue;
    fs::path path = folder / entry->d_name;
    std::error_code vanished;
    if (entry->d_type == DT_REG || fs::is_regular_file(fs::symlink_status(path, vanished)))
      files.push_back(std::move(path));
  }
  if (errno != 0 && !is_absent(errno)) fail("list", folder);
  return files;
}

void remove_file(const fs::path& path) {
  if (::unlink(path.c_str()) != 0 && !is_absent(errno)) fail("remove", path);
}

void resize(const fs::path& path, off_t bytes) {
  if (within_size_limit([&] { return ::truncate(path.c_str(), bytes); }) != 0 && errno != ENOENT)
    fail("write", path);
}

File::File(const fs::path& path, int flags) : File(open_descriptor(path, flags), path) {}

File::File(int descriptor, const fs::path& path) : path_(path), descriptor_(descriptor) {
  if (descriptor_ < 0) fail("open", path);
  struct stat info{};
  if (::fstat(descriptor_, &info) != 0 || !S_ISREG(info.st_mode)) {
    ::close(descriptor_);
    throw Error(fmt::format("{} is not a regular file", path.string()));
  }
}

File::~File() { ::close(descriptor_); }

std::unique_ptr<File> File::find(const fs::path& path) {
  const int descriptor = open_descriptor(path, O_RDONLY);
  if (descriptor < 0 && is_absent(errno)) return nullptr;
  return std::unique_ptr<File>(new File(descriptor, path));
}

struct stat File::status() const {
  struct stat info{};
  if (::fstat(descriptor_, &info) != 0) fail("read", path_);
  return info;
}

std::string File::read(uint64_t offset, size_t size) const {
  std::string bytes(size, '\0');
  size_t done = 0;
  while (done < size) {
    const ssize_t count = TEMP_FAILURE_RETRY(
        ::pread(descriptor_, &bytes[done], size - done, static_cast<off_t>(offset + done)));
    if (count < 0) fail("read", path_);
    if (count == 0) break;
    done += count;
  }
  bytes.resize(done);
  return bytes;
}

void File::write(std::string_view bytes) const {
  while (!bytes.empty()) {
    const ssize_t count =
        within_size_limit([&] { return ::write(descriptor_, bytes.data(), bytes.size()); });
    if (count < 0) fail("write", path_);
    bytes.remove_prefix(count);
  }
}

Draft::Draft(const fs::path& folder) : File(draft_path(folder), O_WRONLY | O_CREAT | O_EXCL) {
  remove_abandoned_drafts(folder);
}

Draft::~Draft() { ::unlink(path().c_str()); }

bool Draft::try_link(const fs::path& target) const {
  return ::link(path().c_str(), target.c_str()) == 0;
}

void Draft::replace(const fs::path& target) const {
  if (::rename(path().c_str(), target.c_str()) != 0) fail("write", target);
}

void remove_abandoned_drafts(const fs::path& folder) {
  for (const fs::path& path : files_in(folder)) {
    struct stat info{};
    if (path.extension() == kDraftExtension && Key::from_hex(path.stem().string()) &&
        ::stat(path.c_str(), &info) == 0 &&
        info.st_mtime < std::time(nullptr) - kAbandonedAfterSeconds) {
      ::unlink(path.c_str());
    }
  }
}

}  // namespace warpfit::cache
