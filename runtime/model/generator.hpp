#pragma once

#include <vector>

#include "runtime/deploy/workload.hpp"
#include "runtime/model/decoder.hpp"
#include "runtime/model/session.hpp"

namespace warpfit::core {

/// Generates text with a session's model. It keeps its KV cache's memory between calls.
class Generator {
 public:
  /// Throws WF_ERROR_ARGUMENT if the model is no decoder.
  explicit Generator(Session& session);

  void generate(const wf_generate_options& options);

  /// The lines of a workload for choosing tokens.
  static std::vector<Entry> workload(const Decoder& decoder, Range batch, int64_t most_tokens);

 private:
  class Run;

  Session& session_;
  const Decoder decoder_;
  Template sample_;
  Template draw_;
  Room room_;
};

}  // namespace warpfit::core
