#include "runtime/deploy/artifacts.hpp"

#include <algorithm>

#include "runtime/support/error.hpp"

namespace warpfit::core {
namespace {

constexpr size_t kMaxNameBytes = 128;

/// What stands in a workload's line in the place of a template's name.
std::string line_name(const char* kind) { return fmt::format("warpfit-{}", kind); }

/// It has to be a bare key of TOML.
void check_name(const std::string& name) {
  if (name.empty() || name.size() > kMaxNameBytes ||
      !std::ranges::all_of(name, [](char c) { return is_word(c) || c == '-'; })) {
    fail(WF_ERROR_ARGUMENT, "the name '{}' is not 1 to {} letters, digits, '_' and '-'", name,
         kMaxNameBytes);
  }
}

wf_verdict verdict_in(const cache::Artifact& artifact) {
  return artifact.data == cache::kTemplateWins ? WF_VERDICT_TEMPLATE : WF_VERDICT_LIBRARY;
}

}  // namespace

std::vector<cache::Artifact> Artifacts::programs(const std::string& topic) {
  check_name(topic);
  std::vector<cache::Artifact> found = services_.store.find_programs(topic);
  if (!found.empty()) record(cache::kProgram, topic);
  return found;
}

void Artifacts::add_program(const std::string& topic, std::string data) {
  check_name(topic);
  record(cache::kProgram, topic);
  if (services_.mode != WF_MODE_FROZEN) services_.store.add_program(topic, std::move(data));
}

wf_verdict Artifacts::verdict(const std::string& name) {
  check_name(name);
  if (services_.mode == WF_MODE_DEFAULT) return WF_VERDICT_NONE;
  const auto found = services_.store.find_artifact(cache::kVerdict, name);
  if (!found) return WF_VERDICT_NONE;
  record(cache::kVerdict, name);
  return verdict_in(*found);
}

wf_verdict Artifacts::publish_verdict(const std::string& name, wf_verdict verdict) {
  check_name(name);
  record(cache::kVerdict, name);
  const char* text = verdict == WF_VERDICT_TEMPLATE ? cache::kTemplateWins : cache::kLibraryWins;
  const wf_verdict first = verdict_in(services_.store.publish({cache::kVerdict, name, text}));
  return verdict == WF_VERDICT_MISMATCH ? verdict : first;
}

Blueprint Artifacts::add_template(std::span<const SourceFile> files,
                                  const Blueprint::Folders& cuda) {
  if (files.empty() || !files.front().name.ends_with(".cu"))
    fail(WF_ERROR_ARGUMENT, "the first file must be the template, with a name that ends in .cu");
  check_name(cache::source_name(files.front().name));
  const auto read_header = [&](const std::string& name) -> std::optional<std::string> {
    const auto found = std::ranges::find(files, name, &SourceFile::name);
    return found == files.end() ? std::nullopt : std::optional(found->text);
  };
  Blueprint blueprint =
      Blueprint::generated(files.front().name, files.front().text, read_header, cuda);
  if (services_.mode == WF_MODE_FROZEN) return blueprint;
  for (const auto& [name, text] : files) {
    if (services_.store.publish({cache::kSource, cache::source_name(name), text}).data != text)
      services_.log(WF_LOG_WARNING, "the cache has another {}, which prewarming would use", name);
  }
  return blueprint;
}

std::optional<Blueprint> Artifacts::find_template(const std::string& name,
                                                  const Blueprint::Folders& cuda,
                                                  std::vector<cache::Artifact>& used) {
  const auto read = [&](const std::string& file) -> std::optional<std::string> {
    const auto found = services_.store.find_artifact(cache::kSource, file);
    if (!found) return std::nullopt;
    return used.emplace_back(*found).data;
  };
  const auto source = read(name);
  if (!source) return std::nullopt;
  return Blueprint::generated(name + ".cu", *source, read, cuda);
}

std::optional<std::vector<cache::Artifact>> Artifacts::asked_by(const Entry& entry) {
  if (entry.name == line_name(cache::kProgram)) return services_.store.find_programs(entry.label);
  if (entry.name != line_name(cache::kVerdict)) return std::nullopt;
  const auto found = services_.store.find_artifact(cache::kVerdict, entry.label);
  return found ? std::vector{*found} : std::vector<cache::Artifact>();
}

void Artifacts::record(const char* kind, const std::string& name) {
  recorder_.note({line_name(kind), name, {}, ""});
}

}  // namespace warpfit::core
