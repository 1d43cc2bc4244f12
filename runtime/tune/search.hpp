#pragma once

#include <map>
#include <span>
#include <string>

#include "runtime/plan/device.hpp"
#include "runtime/tune/sample.hpp"

namespace warpfit::core {

struct SearchRequest {
  const Blueprint& blueprint;
  std::span<const Configuration> space;  ///< The default first.
  std::span<const wf_arg> args;
  const Call& call;
  Stream stream;
  std::string subject;  ///< What messages call it.
  bool exhaustive;      ///< Try every configuration, however long it takes to compile them.
};

/// What became of one configuration.
struct Outcome {
  double seconds = 0;  ///< The median, or 0 if it was not timed.
  std::string loss;    ///< Why it did not win.
};

struct SearchResult {
  Plan plan;
  double seconds;
  double default_seconds;
  std::map<std::string, Outcome> outcomes;  ///< Of those that were compiled.
  Sample sample;
};

/// What a search throws when the host asks it to end.
struct Interrupted {};

/// Finds the fastest configuration that gives the default's results. Never touches the call's data.
/// Throws what Bench does if there is nothing to tune on.
SearchResult search(const SearchRequest& request, Device& device, const Services& services);

}  // namespace warpfit::core
