#include "runtime/deploy/recorder.hpp"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>

#include "cache/error.hpp"
#include "cache/file.hpp"
#include "cache/lock.hpp"
#include "runtime/deploy/entry.hpp"
#include "runtime/spec/space.hpp"
#include "runtime/support/error.hpp"

namespace warpfit::core {
namespace {

constexpr auto kPatience = std::chrono::seconds(30);
constexpr std::string_view kHeading =
    "# A workload for `warpfit prewarm`. A lower-case dimension may be a range: rows = [1, 8192]\n";

bool covers(const Entry& entry, const Declaration& declaration, const std::string& variant) {
  if (entry.name != declaration.name) return false;
  try {
    return std::ranges::any_of(calls_of(declaration, entry, {}), [&](const auto& stand_in) {
      return describe_variant(declaration, stand_in->call().scope) == variant;
    });
  } catch (const Error&) {
    return false;  // It may be for another version of the template. Prewarming will say.
  }
}

bool has_label_of(const Entry& entry, const std::vector<Entry>& entries) {
  return std::ranges::any_of(entries, [&](const Entry& other) {
    return other.name == entry.name && other.label == entry.label;
  });
}

}  // namespace

void Recorder::note(const Declaration& declaration, const Call& call) {
  try_to_append([&](const std::vector<Entry>& entries) -> std::optional<Entry> {
    const std::string variant = describe_variant(declaration, call.scope);
    const auto is_covering = [&](const Entry& other) {
      return covers(other, declaration, variant);
    };
    if (std::ranges::any_of(entries, is_covering)) return std::nullopt;
    Entry entry = entry_of(declaration, call);
    // The label is taken if its line was edited into something else.
    while (has_label_of(entry, entries)) entry.label += '_';
    return entry;
  });
}

void Recorder::note(const Entry& entry) {
  try_to_append([&](const std::vector<Entry>& entries) {
    return has_label_of(entry, entries) ? std::nullopt : std::optional(entry);
  });
}

void Recorder::try_to_append(const Choice& choose) {
  if (path_.empty()) return;
  try {
    append(choose);
  } catch (const std::runtime_error& error) {
    if (!warned_.test_and_set()) {
      log_(WF_LOG_WARNING, "WARPFIT_RECORD will be incomplete: {}", error.what());
    }
  }
}

void Recorder::append(const Choice& choose) const {
  const cache::File file(path_, O_RDWR | O_CREAT | O_APPEND);
  const auto turn = cache::acquire(path_, {}, kPatience);
  if (!turn) fail(WF_ERROR_UNAVAILABLE, "another process keeps {} locked", path_.string());

  const std::string text = file.read(0, std::min<size_t>(file.size(), kMaxWorkloadBytes + 1));
  const std::optional<Entry> entry = choose(parse_workload(text, path_.string()));
  if (!entry) return;
  const std::string_view lead = text.empty() ? kHeading : text.ends_with('\n') ? "" : "\n";
  const std::string addition = fmt::format("{}{}\n", lead, entry->line());
  // Refuses a file that would outgrow its limit, or whose last [table] would swallow the line.
  parse_workload(text + addition, path_.string() + " with a line added");
  try {
    file.write(addition);
  } catch (const cache::Error&) {
    // Half a line would spoil the whole file.
    if (::ftruncate(file.descriptor(), std::ssize(text)) != 0) cache::fail("repair", path_);
    throw;
  }
}

}  // namespace warpfit::core
