#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "cache/file.hpp"
#include "runtime/spec/dtype.hpp"

// A safetensors file is its header's length, that header as JSON, and the tensors' bytes.
namespace warpfit::core {

struct StoredTensor {
  Dtype dtype;
  std::vector<int64_t> shape;
  int64_t offset;  ///< In the file.
  int64_t bytes;
};

using TensorIndex = std::map<std::string, StoredTensor>;

/// Every tensor lies within the file, apart from the others. These throw WF_ERROR_ARGUMENT.
TensorIndex parse_tensor_index(std::string_view header, int64_t file_bytes, std::string_view file);
TensorIndex read_tensor_index(const cache::File& file);

}  // namespace warpfit::core
