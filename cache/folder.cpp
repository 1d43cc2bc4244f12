#include "cache/folder.hpp"

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <ctime>
#include <tuple>

#include "cache/error.hpp"
#include "cache/file.hpp"
#include "cache/legacy.hpp"
#include "cache/lock.hpp"

namespace warpfit::cache {
namespace fs = std::filesystem;
namespace {

constexpr std::string_view kRecords = "records";
constexpr std::string_view kDrafts = "drafts";
constexpr std::string_view kLockFile = "warpfit.lock";
/// Its length is the number of blocks in use: writers add to it with one append and no lock.
constexpr std::string_view kUsageFile = "warpfit.usage";
constexpr std::array<std::string_view, 3> kExtensions{".wfkernel", ".wfwinner", ".wfartifact"};

constexpr uint64_t kBlockBytes = 4096;
constexpr time_t kTouchEverySeconds = 60;
constexpr std::chrono::seconds kReplacePatience{2};

uint64_t blocks_of(uint64_t bytes) { return (bytes + kBlockBytes - 1) / kBlockBytes; }

void make_folder(const fs::path& path, mode_t mode) {
  const auto made = [&] { return ::mkdir(path.c_str(), mode) == 0 || errno == EEXIST; };
  if (made()) return;
  if (errno == ENOENT && path.has_parent_path() && path.has_relative_path()) {
    make_folder(path.parent_path(), mode);
    if (made()) return;
  }
  fail("create", path);
}

bool holds_newer_record(const fs::path& path) {
  const auto file = File::find(path);
  return file && is_newer_record(file->read(0, kRecordHeaderBytes));
}

std::vector<RecordId> ids_of(const std::vector<fs::path>& files) {
  std::vector<RecordId> all;
  for (const fs::path& path : files) {
    const std::optional<Key> key = Key::from_hex(path.stem().string());
    const auto* extension = std::ranges::find(kExtensions, path.extension().string());
    if (key && extension != kExtensions.end()) {
      all.push_back({*key, static_cast<Kind>(extension - kExtensions.begin())});
    }
  }
  std::ranges::sort(all);
  return all;
}

}  // namespace

// Absolute, because the program may change its working directory.
Folder::Folder(const fs::path& root) {
  std::error_code error;
  root_ = fs::absolute(root, error);
  if (error) root_ = root;
}

void Folder::check_trust() const {
  for (const fs::path& path : {root_, root_ / kRecords, root_ / kDrafts}) {
    struct stat info{};
    if (::stat(path.c_str(), &info) == 0 && S_ISDIR(info.st_mode) &&
        (info.st_mode & S_IWOTH) != 0) {
      throw Error(
          fmt::format("{} is refused: anyone may write to it, and a cache holds executable code",
                      path.string()));
    }
  }
}

void Folder::check_is_cache() const {
  std::error_code error;
  if (fs::exists(root_ / kRecords, error) || legacy::has_programs(root_) ||
      fs::is_empty(root_, error))
    return;
  if (error) throw Error(fmt::format("cannot list {}: {}", root_.string(), error.message()));
  throw Error(
      fmt::format("{} is not a cache folder: it has no {}/. For a bundle, give the file itself",
                  root_.string(), kRecords));
}

void Folder::prepare() const {
  make_folder(root_, 0700);
  check_trust();
  // The root alone decides who gets in, so one chmod shares a cache.
  make_folder(root_ / kRecords, 0775);
  make_folder(root_ / kDrafts, 0775);
}

void Folder::probe() const {
  prepare();
  if (::access((root_ / kRecords).c_str(), W_OK) != 0) fail("write to", root_ / kRecords);
  Draft(root_ / kDrafts).write(std::string(kBlockBytes, '\0'));
}

fs::path Folder::lock_file() const { return root_ / kLockFile; }

std::vector<RecordId> Folder::ids() const { return ids_of(files_in(root_ / kRecords)); }

std::vector<RecordId> Folder::ids_under(uint64_t high) const {
  return ids_of(files_in(root_ / kRecords, fmt::format("{:016x}", high)));
}

std::vector<Artifact> Folder::legacy_artifacts(std::string_view prefix) const {
  check_trust();
  return legacy::artifacts(root_, prefix);
}

std::optional<Record> Folder::publish(RecordId id, std::string_view bytes) const {
  prepare();
  const Draft draft(root_ / kDrafts);
  draft.write(bytes);
  const fs::path path = locate(id);
  if (draft.try_link(path)) return std::nullopt;

  // Of several writers that find a damaged record, only the first may replace it.
  const auto turn = acquire(lock_file(), id.key.with("replace"), kReplacePatience);
  try {
    if (auto first = find(id)) return std::move(first->record);
  } catch (const Damaged&) {  // NOLINT(bugprone-empty-catch): it is replaced below.
  }
  if (!turn) throw Error(fmt::format("cannot write {}: it is locked", path.string()));
  draft.replace(path);
  return std::nullopt;
}

void Folder::touch(RecordId id) const {
  const std::string path = locate(id);
  struct stat info{};
  if (::stat(path.c_str(), &info) == 0 && info.st_mtime < std::time(nullptr) - kTouchEverySeconds) {
    ::utimensat(AT_FDCWD, path.c_str(), nullptr, 0);
  }
}

void Folder::charge(uint64_t bytes, uint64_t max_bytes) const {
  const File usage(root_ / kUsageFile, O_WRONLY | O_CREAT | O_APPEND);
  const bool counted = usage.size() > 0;
  usage.write(std::string(blocks_of(bytes), '\0'));
  if (counted && usage.size() <= max_bytes / kBlockBytes) return;
  // One evictor is enough. The slack it makes pays for its scan with many publishes that need none.
  if (const auto turn = acquire(lock_file(), Key{}.with("evict"), {})) {
    evict(max_bytes - max_bytes / 10);
  }
}

void Folder::evict(uint64_t max_bytes) const {
  check_trust();
  remove_abandoned_drafts(root_ / kDrafts);
  const fs::path usage = root_ / kUsageFile;
  const auto counted_blocks = [&] {
    struct stat info{};
    return ::stat(usage.c_str(), &info) == 0 ? info.st_size : 0;
  };
  const off_t counted_before = counted_blocks();

  uint64_t bytes_left = 0;
  std::vector<std::tuple<time_t, long, uint64_t, RecordId>> by_age;
  for (const RecordId id : ids()) {
    struct stat info{};
    if (::stat(locate(id).c_str(), &info) != 0) continue;
    const uint64_t bytes = blocks_of(info.st_size) * kBlockBytes;
    by_age.emplace_back(info.st_mtim.tv_sec, info.st_mtim.tv_nsec, bytes, id);
    bytes_left += bytes;
  }
  std::ranges::sort(by_age);

  for (const auto& [seconds, nanoseconds, bytes, id] : by_age) {
    if (max_bytes > 0 && bytes_left <= max_bytes) break;
    // A newer record is not counted either: if it were, every publish could start a futile scan.
    bytes_left -= bytes;
    const fs::path path = locate(id);
    if (!holds_newer_record(path)) remove_file(path);
  }

  const off_t published_meanwhile = std::max<off_t>(counted_blocks() - counted_before, 0);
  const off_t blocks = static_cast<off_t>(blocks_of(bytes_left)) + published_meanwhile;
  resize(usage, blocks);
}

void Folder::remove(RecordId id) const { remove_file(locate(id)); }

void Folder::remove_damaged() const {
  for (const RecordId id : ids()) {
    try {
      static_cast<void>(find(id));
    } catch (const Damaged&) {
      remove(id);
    } catch (const NewerFormat&) {  // NOLINT(bugprone-empty-catch): a later release may want it.
    }
  }
}

std::optional<std::string> Folder::read(RecordId id) const {
  check_trust();
  const auto file = File::find(locate(id));
  if (!file) return std::nullopt;
  const uint64_t size = file->size();
  if (size <= kMaxRecordBytes) return file->read(0, size);
  if (std::string header = file->read(0, kRecordHeaderBytes); is_newer_record(header))
    return header;
  throw Damaged(fmt::format("{} is damaged: a record is limited to {} MiB", locate(id),
                            kMaxRecordBytes >> 20));
}

std::string Folder::locate(RecordId id) const {
  return root_ / kRecords / id.key.hex().append(kExtensions.at(static_cast<size_t>(id.kind)));
}

}  // namespace warpfit::cache
