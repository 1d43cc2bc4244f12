#include "cache/bundle.hpp"

#include <fcntl.h>
#include <fmt/format.h>
#include <unistd.h>

#include <algorithm>
#include <array>

#include "cache/bytes.hpp"
#include "cache/error.hpp"

namespace warpfit::cache {
namespace {

constexpr std::array<char, 8> kMagic{'W', 'F', 'B', 'U', 'N', 'D', 'L', 'E'};

/// The records follow, and then the index, which ends the file.
struct Header {
  std::array<char, 8> magic;
  uint32_t format;
  uint32_t records;
  uint64_t index_offset;
  uint64_t index_checksum;
};

std::filesystem::path folder_of(const std::filesystem::path& path) {
  return path.has_parent_path() ? path.parent_path() : ".";
}

}  // namespace

Bundle::Bundle(const std::filesystem::path& path) : file_(path, O_RDONLY) {
  const auto require = [&](bool condition, std::string_view otherwise) {
    if (!condition) throw Damaged(fmt::format("{} is damaged: {}", path.string(), otherwise));
  };
  const auto header = leading<Header>(file_.read(0, sizeof(Header)));
  if (header.magic != kMagic)
    throw Damaged(fmt::format("{} is not a warpfit bundle", path.string()));
  if (header.format > kBundleFormat) {
    throw NewerFormat(
        fmt::format("{} is from a newer warpfit: it has format {} and this release reads format {}",
                    path.string(), header.format, kBundleFormat));
  }
  require(header.format != 0, "it has no format number");
  require(header.records <= kMaxBundleRecords,
          fmt::format("it claims more than the limit of {} records", kMaxBundleRecords));
  const uint64_t size = file_.size();
  const size_t index_size = header.records * sizeof(Slot);
  require(size >= sizeof header + index_size && size - index_size == header.index_offset,
          "its length is not the one in its header");

  const std::string index = file_.read(header.index_offset, index_size);
  require(index.size() == index_size && checksum(index) == header.index_checksum,
          "the checksum of its index is wrong");
  index_.reserve(header.records);
  uint64_t end = sizeof header;
  for (std::string_view rest = index; !rest.empty(); rest.remove_prefix(sizeof(Slot))) {
    const auto slot = leading<Slot>(rest);
    require(slot.kind < std::variant_size_v<Record> && slot.size <= kMaxRecordBytes &&
                slot.offset == end && (index_.empty() || index_.back().id() < slot.id()),
            "its index has an impossible entry");
    index_.push_back(slot);
    end += slot.size;
  }
  require(end == header.index_offset, "its index does not match its records");
}

void Bundle::write(const std::filesystem::path& path, const std::set<RecordId>& ids,
                   const std::function<std::string(RecordId)>& encoded) {
  if (ids.size() > kMaxBundleRecords) {
    throw Error(fmt::format("a bundle is limited to {} records", kMaxBundleRecords));
  }
  check_writable(path);
  const Draft draft(folder_of(path));
  const uint32_t format =
      std::ranges::count(ids, Kind::kArtifact, &RecordId::kind) == 0 ? 1 : kBundleFormat;
  Header header{kMagic, format, static_cast<uint32_t>(ids.size()), sizeof header, 0};
  draft.write(bytes_of(header));
  std::string index;
  for (const RecordId id : ids) {
    const std::string bytes = encoded(id);
    static_cast<void>(decode(id, bytes));
    draft.write(bytes);
    index += bytes_of(Slot{id.key, static_cast<uint32_t>(id.kind),
                           static_cast<uint32_t>(bytes.size()), header.index_offset});
    header.index_offset += bytes.size();
  }
  draft.write(index);
  header.index_checksum = checksum(index);
  if (::lseek(draft.descriptor(), 0, SEEK_SET) != 0) fail("write", path);
  draft.write(bytes_of(header));
  // A record that a power cut tears is compiled again. A deployment's bundle cannot be.
  if (::fsync(draft.descriptor()) != 0) fail("write", path);
  draft.replace(path);
}

void Bundle::check_writable(const std::filesystem::path& path) {
  const auto old = File::find(path);
  if (old && old->size() != 0 && leading<Header>(old->read(0, sizeof(Header))).magic != kMagic) {
    throw Error(fmt::format("{} is not a bundle, so it is not replaced", path.string()));
  }
  if (::access((folder_of(path) / ".").c_str(), W_OK) != 0) fail("write", path);
}

std::vector<RecordId> Bundle::ids() const {
  std::vector<RecordId> all(index_.size());
  std::ranges::transform(index_, all.begin(), &Slot::id);
  return all;
}

std::vector<RecordId> Bundle::ids_under(uint64_t high) const {
  const auto slots =
      std::ranges::equal_range(index_, high, {}, [](const Slot& slot) { return slot.key.high; });
  std::vector<RecordId> found(slots.size());
  std::ranges::transform(slots, found.begin(), &Slot::id);
  return found;
}

std::optional<std::string> Bundle::read(RecordId id) const {
  const auto slot = std::ranges::lower_bound(index_, id, {}, &Slot::id);
  if (slot == index_.end() || slot->id() != id) return std::nullopt;
  return file_.read(slot->offset, slot->size);
}

std::string Bundle::locate(RecordId id) const {
  return fmt::format("record {} of {}", id.key.hex(), file_.path().string());
}

}  // namespace warpfit::cache
