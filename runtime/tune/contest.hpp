#pragma once

#include <functional>

#include "runtime/backend/backend.hpp"
#include "runtime/spec/call.hpp"
#include "runtime/support/log.hpp"

namespace warpfit::core {

/// A template and a candidate from outside, such as a call of cuBLAS. Each queues its work on the
/// stream. They are not captured, as a search's candidates are: a library may allocate or wait.
struct ContestRequest {
  const Declaration& declaration;
  const Call& call;  ///< Its tensors are scratch.
  Stream stream;
  bool counts_host_time;
  double sustained_seconds;  ///< Of each timed run. With 0 they are short bursts.
  std::function<void()> run_template;
  std::function<void()> check_template;  ///< Leaves its results in the call's outputs.
  std::function<void()> tune_template;   ///< Searches its configurations now.
  std::function<void()> run_library;
  std::function<void()> check_library;
};

/// Checks the two against each other on invented data, and says which is faster.
wf_verdict hold_contest(const ContestRequest& request, Backend& backend, const Log& log);

}  // namespace warpfit::core
