#include "cache/record.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <map>
#include <msgpack.hpp>

#include "cache/bytes.hpp"
#include "cache/error.hpp"

namespace warpfit::cache {
namespace {

constexpr std::array<char, 4> kMagic{'W', 'F', 'R', 'C'};

struct Header {
  std::array<char, 4> magic;
  uint16_t format;
  /// Tells a flipped bit from a later format without knowing that format's checksum.
  uint16_t inverted_format;
  uint64_t checksum;

  [[nodiscard]] bool intact() const {
    return magic == kMagic && format != 0 && (format ^ inverted_format) == 0xffff;
  }
};
static_assert(sizeof(Header) == kRecordHeaderBytes);

/// The strings and numbers of a msgpack map, by name. Anything else is skipped, so that a later
/// release can add fields of any type. Nothing is allocated for a size that the input only claims.
class Fields : public msgpack::null_visitor {
 public:
  explicit Fields(std::string_view body) {
    size_t end = 0;
    if (!msgpack::parse(body.data(), body.size(), end, *this) || end != body.size()) {
      throw Damaged("it is not one msgpack value");
    }
  }

  [[nodiscard]] std::string text(std::string_view name) const {
    return std::string(get<std::string_view>(name));
  }
  [[nodiscard]] double number(std::string_view name) const { return get<double>(name); }
  [[nodiscard]] Key key(std::string_view name) const {
    if (const auto parsed = Key::from_hex(get<std::string_view>(name))) return *parsed;
    throw Damaged(fmt::format("its field '{}' is not a key", name));
  }

  bool visit_str(const char* data, uint32_t size) { return keep(std::string_view(data, size)); }
  bool visit_bin(const char* data, uint32_t size) { return visit_str(data, size); }
  bool visit_float64(double value) { return keep(value); }
  bool visit_float32(float value) { return keep(value); }
  // msgpack writes a whole double as an integer.
  bool visit_positive_integer(uint64_t value) { return keep(static_cast<double>(value)); }
  bool visit_negative_integer(int64_t value) { return keep(static_cast<double>(value)); }

  bool start_map(uint32_t pairs) { return enter(size_t{2} * pairs); }
  bool start_array(uint32_t items) { return enter(items); }
  bool end_map() { return leave(); }
  bool end_array() { return leave(); }
  bool start_map_key() {
    if (depth_ == 1) name_ = {};
    in_name_ = true;
    return true;
  }
  bool start_map_value() {
    in_name_ = false;
    return true;
  }

 private:
  using Value = std::variant<std::string_view, double>;

  template <typename T>
  [[nodiscard]] T get(std::string_view name) const {
    const auto field = fields_.find(name);
    if (field == fields_.end() || !std::holds_alternative<T>(field->second)) {
      throw Damaged(fmt::format("its field '{}' is missing or of the wrong type", name));
    }
    return std::get<T>(field->second);
  }

  bool keep(Value value) {
    if (depth_ != 1) return true;
    if (!in_name_) {
      fields_.emplace(name_, value);
    } else if (const auto* name = std::get_if<std::string_view>(&value)) {
      name_ = *name;
    }
    return true;
  }

  bool enter(size_t values) {
    if (++depth_ > kMaxRecordDepth) {
      throw Damaged(fmt::format("it nests deeper than the limit of {}", kMaxRecordDepth));
    }
    values_ += values;
    if (values_ > kMaxRecordValues) {
      throw Damaged(fmt::format("it holds more than the limit of {} values", kMaxRecordValues));
    }
    return true;
  }

  bool leave() {
    --depth_;
    return true;
  }

  std::map<std::string_view, Value> fields_;
  std::string_view name_;
  bool in_name_ = false;
  size_t depth_ = 0;
  size_t values_ = 0;
};

using Packer = msgpack::packer<msgpack::sbuffer>;

void pack(Packer& out, Key key, const Kernel& kernel) {
  const auto size = static_cast<uint32_t>(kernel.image.size());
  out.pack_map(5);
  out.pack("kind").pack("kernel");
  out.pack("key").pack(key.hex());
  out.pack("name").pack(kernel.name);
  out.pack("arch").pack(kernel.arch);
  out.pack("image").pack_bin(size).pack_bin_body(kernel.image.data(), size);
}

void pack(Packer& out, Key key, const Winner& winner) {
  out.pack_map(9);
  out.pack("kind").pack("winner");
  out.pack("key").pack(key.hex());
  out.pack("name").pack(winner.name);
  out.pack("device").pack(winner.device);
  out.pack("call").pack(winner.call);
  out.pack("configuration").pack(winner.configuration);
  out.pack("kernel").pack(winner.kernel.hex());
  out.pack("seconds").pack(winner.seconds);
  out.pack("default_seconds").pack(winner.default_seconds);
}

void pack(Packer& out, Key key, const Artifact& artifact) {
  const auto size = static_cast<uint32_t>(artifact.data.size());
  out.pack_map(6);
  out.pack("kind").pack("artifact");
  out.pack("key").pack(key.hex());
  out.pack("artifact").pack(artifact.kind);
  out.pack("name").pack(artifact.name);
  out.pack("serial").pack(artifact.serial);
  out.pack("data").pack_bin(size).pack_bin_body(artifact.data.data(), size);
}

template <typename Refusal>
void check_size(size_t bytes) {
  if (bytes > kMaxRecordBytes) {
    throw Refusal(fmt::format("a record is limited to {} MiB", kMaxRecordBytes >> 20));
  }
}

}  // namespace

Key Artifact::key() const {
  const Key named = Key().with(kind).with(name);
  return kind == kProgram ? Key{named.high, named.with(data).low} : named;
}

std::string source_name(const std::string& file) {
  constexpr std::string_view kExtension = ".cu";
  if (!file.ends_with(kExtension)) return file;
  return file.substr(0, std::min(file.size() - kExtension.size(), kMaxTemplateName));
}

const char* name_of(Kind kind) {
  return std::array{"kernel", "winner", "artifact"}.at(static_cast<size_t>(kind));
}

std::string encode(Key key, const Record& record) {
  msgpack::sbuffer buffer;
  Packer out(buffer);
  std::visit([&](const auto& alternative) { pack(out, key, alternative); }, record);
  const std::string_view body(buffer.data(), buffer.size());
  check_size<Error>(sizeof(Header) + body.size());
  const Header header{kMagic, kRecordFormat, static_cast<uint16_t>(~kRecordFormat), checksum(body)};
  return std::string(bytes_of(header)).append(body);
}

Record decode(RecordId id, std::string_view bytes) {
  const auto header = leading<Header>(bytes);
  if (is_newer_record(bytes)) {
    throw NewerFormat(fmt::format("it has format {} and this release reads format {}",
                                  header.format, kRecordFormat));
  }
  if (bytes.size() <= sizeof header || !header.intact()) throw Damaged("it has no record header");
  check_size<Damaged>(bytes.size());
  const std::string_view body = bytes.substr(sizeof header);
  if (checksum(body) != header.checksum) throw Damaged("its checksum is wrong");

  const Fields fields(body);
  if (fields.key("key") != id.key || fields.text("kind") != name_of(id.kind)) {
    throw Damaged("it is filed under another record's name");
  }
  if (id.kind == Kind::kKernel)
    return Kernel{fields.text("name"), fields.text("arch"), fields.text("image")};
  if (id.kind == Kind::kArtifact) {
    return Artifact{fields.text("artifact"), fields.text("name"), fields.text("data"),
                    fields.number("serial")};
  }
  return Winner{fields.text("name"),
                fields.text("device"),
                fields.text("call"),
                fields.text("configuration"),
                fields.key("kernel"),
                fields.number("seconds"),
                fields.number("default_seconds")};
}

bool is_newer_record(std::string_view header) {
  const auto start = leading<Header>(header);
  return start.intact() && start.format > kRecordFormat;
}

}  // namespace warpfit::cache
