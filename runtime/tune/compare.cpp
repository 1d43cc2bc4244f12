#include "runtime/tune/compare.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <cstring>

#include "runtime/tune/numbers.hpp"

namespace warpfit::core {
namespace {

/// Stretches that are equal bit for bit, as most are, need no arithmetic.
constexpr size_t kStretchBytes = 256;

/// A few roundings in the coarsest type that the call handles.
double default_tolerance(const Declaration& declaration, const Sample& sample) {
  double tolerance = 1e-12;
  for (const SampleTensor& tensor : sample.tensors) {
    if (tensor.dtype == Dtype::kF32) tolerance = std::max(tolerance, 1e-4);
    if (tensor.dtype == Dtype::kF16) tolerance = std::max(tolerance, 0x1p-9);
    if (tensor.dtype == Dtype::kBf16) tolerance = std::max(tolerance, 0x1p-6);
    // An input of 8 bits is the same for every candidate, and says nothing of their arithmetic.
    if (is_f8(tensor.dtype) && declaration.parameters[tensor.parameter].is_written())
      tolerance = std::max(tolerance, tensor.dtype == Dtype::kF8E4M3 ? 0x1p-3 : 0x1p-2);
  }
  return tolerance;
}

double typical_size(Dtype dtype, std::span<const std::byte> data) {
  const size_t elements = data.size() / info(dtype).bytes;
  double sum = 0;
  int count = 0;
  for (size_t i = 0; i < elements; i += (elements / 4096) | 1) {
    const double value = read_number(dtype, &data[i * info(dtype).bytes]);
    if (!std::isfinite(value)) continue;
    sum += std::abs(value);
    ++count;
  }
  return sum / std::max(count, 1);
}

std::optional<size_t> first_stray(Dtype dtype, std::span<const std::byte> expected,
                                  std::span<const std::byte> actual, double tolerance) {
  const size_t step = info(dtype).bytes;
  const double typical = typical_size(dtype, expected);
  const auto agrees = [&](size_t at) {
    if (std::memcmp(&expected[at], &actual[at], step) == 0) return true;
    const double wanted = read_number(dtype, &expected[at]);
    const double got = read_number(dtype, &actual[at]);
    if (!std::isfinite(wanted)) return std::isnan(wanted) && std::isnan(got);
    return is_floating(dtype) && std::abs(got - wanted) <= tolerance * (std::abs(wanted) + typical);
  };
  for (size_t begin = 0; begin < expected.size(); begin += kStretchBytes) {
    const size_t end = std::min(begin + kStretchBytes, expected.size());
    if (std::memcmp(&expected[begin], &actual[begin], end - begin) == 0) continue;
    for (size_t at = begin; at < end; at += step) {
      if (!agrees(at)) return at;
    }
  }
  return std::nullopt;
}

}  // namespace

std::optional<std::string> find_difference(const Declaration& declaration, const Sample& sample,
                                           const Results& expected, const Results& actual) {
  const double tolerance = declaration.tolerance.value_or(default_tolerance(declaration, sample));
  for (size_t i = 0; i < sample.tensors.size(); ++i) {
    const Dtype dtype = sample.tensors[i].dtype;
    if (const auto at = first_stray(dtype, expected[i], actual[i], tolerance)) {
      return fmt::format(
          "element {} of '{}' is {}, where the default gives {}", *at / info(dtype).bytes,
          declaration.parameters[sample.tensors[i].parameter].name,
          read_number(dtype, &actual[i][*at]), read_number(dtype, &expected[i][*at]));
    }
  }
  return std::nullopt;
}

bool mostly_agree(std::span<const double> library, std::span<const double> ours) {
  constexpr double kTolerance = 0.03;
  constexpr double kLeastShare = 0.95;
  if (library.empty()) return true;
  std::vector<double> sizes(library.size());
  std::ranges::transform(library, sizes.begin(),
                         [](double value) { return std::isfinite(value) ? std::abs(value) : 0; });
  const auto median = sizes.begin() + (std::ssize(sizes) - 1) / 2;
  std::ranges::nth_element(sizes, median);
  const double typical = *median > 0 ? *median : 1;

  double agreeing = 0;
  for (size_t i = 0; i < library.size(); ++i) {
    const double wanted = library[i];
    const bool agrees =
        std::isfinite(wanted)
            ? std::abs(ours[i] - wanted) <= kTolerance * (std::abs(wanted) + typical)
            : ours[i] == wanted || (std::isnan(wanted) && std::isnan(ours[i]));
    agreeing += agrees ? 1 : 0;
  }
  return agreeing >= kLeastShare * static_cast<double>(library.size());
}

}  // namespace warpfit::core
