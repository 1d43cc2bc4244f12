#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "runtime/deploy/recorder.hpp"
#include "runtime/deploy/workload.hpp"
#include "runtime/plan/blueprint.hpp"
#include "runtime/plan/services.hpp"

namespace warpfit::core {

/// What a front end keeps in the store: traced programs, generated templates and verdicts.
///
/// A workload gets a line for each topic and verdict that a run uses, by which prewarming copies
/// them into the bundle. A frozen runtime adds nothing to the store.
class Artifacts {
 public:
  Artifacts(Services& services, Recorder& recorder) : services_(services), recorder_(recorder) {}

  /// These throw WF_ERROR_ARGUMENT for a name that a workload could not hold.
  [[nodiscard]] std::vector<cache::Artifact> programs(const std::string& topic);
  void add_program(const std::string& topic, std::string data);
  [[nodiscard]] wf_verdict verdict(const std::string& name);
  /// Returns the verdict that stands, which is the first to be published.
  wf_verdict publish_verdict(const std::string& name, wf_verdict verdict);

  /// Reads the template `files[0]`, which may include the others, and keeps their texts.
  [[nodiscard]] Blueprint add_template(std::span<const SourceFile> files,
                                       const Blueprint::Folders& cuda);
  /// The generated template that a workload calls `name`. Appends its records to `used`.
  [[nodiscard]] std::optional<Blueprint> find_template(const std::string& name,
                                                       const Blueprint::Folders& cuda,
                                                       std::vector<cache::Artifact>& used);

  /// Those that the store has for a workload's line, or nothing if it is a template's line.
  [[nodiscard]] std::optional<std::vector<cache::Artifact>> asked_by(const Entry& entry);

 private:
  void record(const char* kind, const std::string& name);

  Services& services_;
  Recorder& recorder_;
};

}  // namespace warpfit::core
