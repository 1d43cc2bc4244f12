#pragma once

#include <sys/stat.h>

#include <cstdint>
#include <filesystem>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

namespace warpfit::cache {

/// Throws Error with the text of errno: "cannot <action> <path>: <reason>".
[[noreturn]] void fail(std::string_view action, const std::filesystem::path& path);

/// The regular files in `folder` whose names start with `prefix`: none if there is no such folder.
/// Throws Error.
[[nodiscard]] std::vector<std::filesystem::path> files_in(const std::filesystem::path& folder,
                                                          std::string_view prefix = "");

/// Does nothing if there is no such file. Throws Error.
void remove_file(const std::filesystem::path& path);

/// Does nothing if there is no such file. Throws Error.
void resize(const std::filesystem::path& path, off_t bytes);

/// An open regular file. Every failure throws Error.
class File {
 public:
  /// `flags` are those of open(2).
  File(const std::filesystem::path& path, int flags);
  File(const File&) = delete;
  File& operator=(const File&) = delete;
  ~File();

  /// Opens `path` for reading. Null if there is no such file.
  [[nodiscard]] static std::unique_ptr<File> find(const std::filesystem::path& path);

  [[nodiscard]] const std::filesystem::path& path() const { return path_; }
  [[nodiscard]] int descriptor() const { return descriptor_; }
  [[nodiscard]] struct stat status() const;
  [[nodiscard]] uint64_t size() const { return status().st_size; }

  /// Returns fewer than `size` bytes only where the file ends.
  [[nodiscard]] std::string read(uint64_t offset, size_t size) const;
  void write(std::string_view bytes) const;

 private:
  File(int descriptor, const std::filesystem::path& path);

  std::filesystem::path path_;
  int descriptor_;
};

/// A file that is written under a random name, so that no reader sees a part of it.
class Draft : public File {
 public:
  /// Also removes the drafts that killed writers left in `folder`.
  explicit Draft(const std::filesystem::path& folder);
  ~Draft();

  /// Appears as `target`, unless that exists or the file system has no hard links.
  [[nodiscard]] bool try_link(const std::filesystem::path& target) const;
  /// Appears as `target`, in place of whatever is there.
  void replace(const std::filesystem::path& target) const;
};

/// Removes the drafts in `folder` that have not been written to for ten minutes.
void remove_abandoned_drafts(const std::filesystem::path& folder);

}  // namespace warpfit::cache
