#pragma once

#include <memory>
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

  Download& download_for(int64_t tokens);

  Session& session_;
  const Decoder decoder_;
  Template sample_;
  Template draw_;
  Template next_step_;
  std::unique_ptr<Download> download_;
  int64_t downloaded_tokens_ = 0;
  Room room_;  ///< Last, since its end waits for the stream.
};

}  // namespace warpfit::core
