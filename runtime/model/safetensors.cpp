#include "runtime/model/safetensors.hpp"

#include <algorithm>
#include <cstring>

#include "runtime/model/json.hpp"

namespace warpfit::core {
namespace {

constexpr int64_t kLengthBytes = 8;
constexpr uint64_t kMaxHeaderBytes = uint64_t{64} << 20;

Dtype dtype_of(std::string name) {
  for (char& c : name) c = c >= 'A' && c <= 'Z' ? static_cast<char>(c - 'A' + 'a') : c;
  std::erase(name, '_');
  const auto dtype = dtype_named(name);
  if (!dtype) fail(WF_ERROR_ARGUMENT, "'{:.40}' is no dtype that warpfit has", name);
  return *dtype;
}

StoredTensor tensor_of(const std::string& name, const Json& entry, int64_t first, int64_t end) {
  StoredTensor tensor{dtype_of(entry.at("dtype")), {}, 0, 0};
  tensor.bytes = info(tensor.dtype).bytes;
  bool overflows = false;
  for (const Json& size : list_of(entry, "shape")) {
    tensor.shape.push_back(count_below(size, INT64_MAX, "a size"));
    overflows |= __builtin_mul_overflow(tensor.bytes, tensor.shape.back(), &tensor.bytes);
  }
  const Json& span = entry.at("data_offsets");
  const int64_t from = count_below(span.at(0), INT64_MAX, "an offset");
  const int64_t to = count_below(span.at(1), INT64_MAX, "an offset");
  if (overflows || to - from != tensor.bytes)
    fail(WF_ERROR_ARGUMENT, "the bytes of '{:.200}' do not match its shape", name);
  if (to > end - first) fail(WF_ERROR_ARGUMENT, "it ends before '{:.200}' does", name);
  tensor.offset = first + from;
  return tensor;
}

}  // namespace

TensorIndex parse_tensor_index(std::string_view header, int64_t file_bytes, std::string_view file) {
  return read_json(header, file, [&](const Json& document) {
    TensorIndex index;
    std::vector<std::pair<int64_t, int64_t>> spans;
    for (const auto& [name, entry] : document.get_ref<const Json::object_t&>()) {
      if (name == "__metadata__") continue;
      const StoredTensor& tensor = index[name] =
          tensor_of(name, entry, kLengthBytes + std::ssize(header), file_bytes);
      spans.emplace_back(tensor.offset, tensor.offset + tensor.bytes);
    }
    // Or a small file could ask for any amount of memory.
    std::ranges::sort(spans);
    const auto overlap = [](const auto& left, const auto& right) {
      return left.second > right.first;
    };
    if (std::ranges::adjacent_find(spans, overlap) != spans.end())
      fail(WF_ERROR_ARGUMENT, "two of its tensors overlap");
    return index;
  });
}

TensorIndex read_tensor_index(const cache::File& file) {
  const std::string name = file.path().string();
  const std::string start = file.read(0, kLengthBytes);
  uint64_t length = 0;
  std::memcpy(&length, start.data(), start.size());
  if (length > kMaxHeaderBytes || length + kLengthBytes > file.size())
    fail(WF_ERROR_ARGUMENT, "{} is cut short, or is no safetensors file", name);
  return parse_tensor_index(file.read(kLengthBytes, length), static_cast<int64_t>(file.size()),
                            name);
}

}  // namespace warpfit::core
