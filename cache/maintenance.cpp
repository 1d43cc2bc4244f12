#include "cache/maintenance.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <map>
#include <set>

#include "cache/bundle.hpp"
#include "cache/error.hpp"
#include "cache/folder.hpp"
#include "cache/legacy.hpp"

namespace warpfit::cache {
namespace fs = std::filesystem;

void inspect(const fs::path& path, const std::function<void(const Finding&)>& visit) {
  const auto layer = open_layer(path);
  const std::vector<RecordId> ids = layer->ids();
  // A folder evicts kernels and winners apart, and compiles again. A bundle has no second chance.
  const bool must_be_whole = dynamic_cast<const Bundle*>(layer.get()) != nullptr;
  for (const RecordId id : ids) {
    Finding finding{id, {}, 0, {}};
    try {
      std::optional<Stored> stored = layer->find(id);
      if (!stored) continue;
      const auto* winner = std::get_if<Winner>(&stored->record);
      if (must_be_whole && winner != nullptr &&
          !std::ranges::binary_search(ids, RecordId{winner->kernel, Kind::kKernel})) {
        finding.problem = fmt::format("{} lacks the kernel that won for {} ({})", path.string(),
                                      winner->name, winner->call);
      }
      finding.bytes = stored->bytes.size();
      finding.record = std::move(stored->record);
    } catch (const Error& error) {
      finding.problem = error.what();
    }
    visit(finding);
  }
  for (Artifact& artifact : layer->legacy_artifacts("")) {
    const RecordId id{artifact.key(), Kind::kArtifact};
    const uint64_t bytes = artifact.data.size();
    if (!std::ranges::binary_search(ids, id)) visit({id, std::move(artifact), bytes, {}});
  }
}

void merge(std::span<const fs::path> sources, const fs::path& bundle) {
  std::map<RecordId, Stored> records;
  for (const fs::path& source : sources) {
    const auto layer = open_layer(source);
    for (const RecordId id : layer->ids()) {
      if (records.contains(id)) continue;
      if (auto stored = layer->find(id)) records.emplace(id, std::move(*stored));
    }
    for (const Artifact& artifact : layer->legacy_artifacts("")) {
      const Key key = artifact.key();
      records.try_emplace({key, Kind::kArtifact}, Stored{artifact, encode(key, artifact)});
    }
  }
  std::set<RecordId> ids;
  for (const auto& [id, stored] : records) {
    // A winner whose kernel was evicted would keep a frozen process from running the default.
    const auto* winner = std::get_if<Winner>(&stored.record);
    if (winner == nullptr || records.contains({winner->kernel, Kind::kKernel})) ids.insert(id);
  }
  Bundle::write(bundle, ids, [&](RecordId id) { return records.at(id).bytes; });
}

void prune(const fs::path& folder, uint64_t max_bytes) {
  std::error_code unreachable;
  if (!fs::is_directory(folder, unreachable)) {
    throw Error(fmt::format("{} is not a cache folder", folder.string()));
  }
  const Folder cache(folder);
  cache.check_is_cache();
  cache.remove_damaged();
  cache.evict(max_bytes);
  if (max_bytes == 0) legacy::remove_all(folder);
}

}  // namespace warpfit::cache
