#pragma once

#include <optional>
#include <vector>

#include "runtime/model/program.hpp"

namespace warpfit::core {

/// A KV cache's capacity is a multiple of this, so that few recordings serve all lengths.
inline constexpr int64_t kCapacityStep = 256;
/// Prompts go in piece by piece, which bounds the scratch memory: so many tokens of a row, and of
/// all rows together.
inline constexpr int64_t kMaxPrefillTokens = 2048;
inline constexpr int64_t kMaxPrefillBatchTokens = 32768;

/// Where a decoder's program has the tensors and lengths that generation knows by name.
struct Decoder {
  /// Throws WF_ERROR_ARGUMENT if the program is no decoder.
  explicit Decoder(const Program& program);

  Generation generation;
  size_t ids;       ///< [batch, tokens]
  size_t position;  ///< [1]: how many tokens the cache holds.
  size_t starts;    ///< [batch]: each row's left padding.
  size_t logits;    ///< [batch, vocabulary], of the last token.
  int64_t vocabulary;
  std::vector<size_t> caches;  ///< With none, each step reads the whole sequence again.
  SymbolId batch;
  SymbolId tokens;
  SymbolId capacity;
  SymbolId fresh;  ///< 1 if the cache is empty and no row is padded.
};

}  // namespace warpfit::core
