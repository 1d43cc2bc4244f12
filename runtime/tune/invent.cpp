#include "runtime/tune/invent.hpp"

#include <algorithm>
#include <random>

#include "runtime/support/error.hpp"
#include "runtime/tune/numbers.hpp"

namespace warpfit::core {
namespace {

/// A prime, so that no two rows of a tensor repeat each other.
constexpr int64_t kPatternElements = 16381;

}  // namespace

void invent(const Parameter& parameter, const Scope& scope, const Scratch& tensor, double amplitude,
            Backend& backend, Stream stream) {
  const bool is_flag = tensor.dtype == Dtype::kBool;
  if (!parameter.values && !is_floating(tensor.dtype) && !is_flag) {
    fail(WF_ERROR_TEMPLATE, "'{}' holds integers, so it needs values(low, high)", parameter.name);
  }
  const auto bound = [&](const Expression ValueRange::* end, double otherwise) {
    return parameter.values ? static_cast<double>(((*parameter.values).*end)(scope)) : otherwise;
  };
  const double low = bound(&ValueRange::low, is_flag ? 0 : -amplitude);
  const double span = bound(&ValueRange::high, is_flag ? 2 : amplitude) - low;
  const bool sorted = parameter.values && parameter.values->sorted;

  const int64_t element_bytes = info(tensor.dtype).bytes;
  const int64_t elements = tensor.bytes / element_bytes;
  const int64_t count = sorted ? elements : std::min(elements, kPatternElements);
  if (count == 0) return;
  std::vector<std::byte> pattern(count * element_bytes);
  std::mt19937 random(tensor.seed);
  for (int64_t i = 0; i < count; ++i) {
    const double step = sorted ? span * static_cast<double>(i) /
                                     static_cast<double>(std::max<int64_t>(count - 1, 1))
                               : span * 0x1p-32 * static_cast<double>(random());
    write_number(tensor.dtype, low + step, &pattern[i * element_bytes]);
  }

  std::byte* data = tensor.data;
  backend.copy(data, pattern.data(), pattern.size(), stream);
  for (int64_t done = std::ssize(pattern); done < tensor.bytes; done *= 2) {
    backend.copy(data + done, data, std::min(done, tensor.bytes - done), stream);
  }
}

}  // namespace warpfit::core
