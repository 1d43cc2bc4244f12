#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>
#include <variant>

#include "cache/key.hpp"

namespace warpfit::cache {

/// Compiled code.
struct Kernel {
  std::string name;  ///< The template's.
  std::string arch;
  std::string image;

  bool operator==(const Kernel&) const = default;
};

/// The outcome of a search.
struct Winner {
  std::string name;  ///< The template's.
  std::string device;
  std::string call;           ///< For people: "COLS=2560 rows~4096 Elem=bf16".
  std::string configuration;  ///< "THREADS=128 VEC=8"
  Key kernel;
  double seconds = 0;
  double default_seconds = 0;

  bool operator==(const Winner&) const = default;
};

/// What a front end has worked out, as bytes that the cache does not read.
struct Artifact {
  std::string kind;  ///< One of those below. A later release may add more.
  std::string name;
  std::string data;
  double serial = 0;  ///< Of the programs that share a name, a later one has a higher.

  /// Programs of one name share its upper half, so that they can be listed. Of any other kind, a
  /// name has one key.
  [[nodiscard]] Key key() const;

  bool operator==(const Artifact&) const = default;
};

/// A traced program. Its name is its topic.
inline constexpr const char* kProgram = "program";
/// A file of a generated template.
inline constexpr const char* kSource = "source";
/// Which of a template and a library call was faster: one of the two words below.
inline constexpr const char* kVerdict = "verdict";
inline constexpr const char* kTemplateWins = "template";
inline constexpr const char* kLibraryWins = "library";

/// What a generated file is filed as: a header as it is included, and a template as a workload
/// names it, which is without its extension and cut to this many characters.
inline constexpr size_t kMaxTemplateName = 64;
[[nodiscard]] std::string source_name(const std::string& file);

using Record = std::variant<Kernel, Winner, Artifact>;

/// In the order of Record's alternatives. Bundles store these numbers.
enum class Kind : uint8_t { kKernel, kWinner, kArtifact };

[[nodiscard]] const char* name_of(Kind kind);

/// What a record is filed under. A kernel and a winner may share a key.
struct RecordId {
  Key key;
  Kind kind = Kind::kKernel;

  auto operator<=>(const RecordId&) const = default;
};

inline constexpr uint16_t kRecordFormat = 1;
inline constexpr size_t kRecordHeaderBytes = 16;
inline constexpr size_t kMaxRecordBytes = size_t{64} << 20;
inline constexpr size_t kMaxRecordDepth = 8;
inline constexpr size_t kMaxRecordValues = 4096;

/// Throws Error if the result would be over kMaxRecordBytes.
[[nodiscard]] std::string encode(Key key, const Record& record);

/// Throws NewerFormat, or Damaged if `bytes` are anything but a whole record for `id`.
[[nodiscard]] Record decode(RecordId id, std::string_view bytes);

/// Whether a record that starts with `header` was written in a later format.
[[nodiscard]] bool is_newer_record(std::string_view header);

}  // namespace warpfit::cache
