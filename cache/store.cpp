#include "cache/store.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <atomic>
#include <cmath>
#include <map>
#include <mutex>
#include <set>

#include "cache/folder.hpp"
#include "cache/layer.hpp"
#include "cache/lock.hpp"

namespace warpfit::cache {

struct Store::State {
  std::vector<std::unique_ptr<Layer>> layers;
  std::optional<Folder> folder;
  uint64_t max_bytes = 0;
  std::function<void(const std::string&)> warn;

  /// What the folder would not take. Guarded by fork_safe_mutex(); entries never change or go.
  std::map<RecordId, Record> memory;

  std::atomic_flag warned_of_damage;
  std::atomic_flag warned_of_format;
  std::atomic_flag warned_of_access;

  /// Runs `action`, and turns the first failure of each kind into a warning.
  template <typename Action>
  void attempt(Action action) {
    const auto warn_once = [&](std::atomic_flag& warned, const Error& error, const char* outcome) {
      if (!warned.test_and_set() && warn) warn(fmt::format("{}; {}", error.what(), outcome));
    };
    try {
      action();
    } catch (const Damaged& error) {
      warn_once(warned_of_damage, error, "it is treated as missing");
    } catch (const NewerFormat& error) {
      warn_once(warned_of_format, error, "it is left alone and not used");
    } catch (const Error& error) {
      warn_once(warned_of_access, error, "what cannot be cached is kept in memory");
    }
  }

  const Record* recall(RecordId id) const {
    const std::lock_guard guard(fork_safe_mutex());
    const auto entry = memory.find(id);
    return entry == memory.end() ? nullptr : &entry->second;
  }

  const Record& remember(RecordId id, Record&& record) {
    const std::lock_guard guard(fork_safe_mutex());
    return memory.try_emplace(id, std::move(record)).first->second;
  }

  std::optional<Record> find(RecordId id) {
    std::optional<Stored> stored;
    for (const auto& layer : layers) {
      attempt([&] { stored = layer->find(id); });
      if (stored) return std::move(stored->record);
    }
    // Before the folder: whatever appears there under the same key was published later.
    if (const Record* remembered = recall(id)) return *remembered;
    if (!folder) return std::nullopt;
    attempt([&] { stored = folder->find(id); });
    if (!stored) return std::nullopt;
    folder->touch(id);
    return std::move(stored->record);
  }

  /// Runs `action` on each layer and then on the folder.
  void for_each_place(const std::function<void(const Layer&)>& action) {
    for (const auto& layer : layers) attempt([&] { action(*layer); });
    if (folder) attempt([&] { action(*folder); });
  }

  std::set<RecordId> ids_under(uint64_t high) {
    std::set<RecordId> ids;
    for_each_place([&](const Layer& place) {
      for (const RecordId id : place.ids_under(high)) ids.insert(id);
    });
    const std::lock_guard guard(fork_safe_mutex());
    for (auto entry = memory.lower_bound({{high, 0}});
         entry != memory.end() && entry->first.key.high == high; ++entry) {
      ids.insert(entry->first);
    }
    return ids;
  }

  Record publish(Key key, Record record) {
    const RecordId id{key, static_cast<Kind>(record.index())};
    if (auto first = find(id)) return std::move(*first);
    bool on_disk = false;
    attempt([&] {
      if (!folder) return;
      const std::string bytes = encode(key, record);
      if (bytes.size() > max_bytes / 2) {
        throw Error(fmt::format("a record of {} bytes is too large for a cache of {} bytes",
                                bytes.size(), max_bytes));
      }
      std::optional<Record> first = folder->publish(id, bytes);
      on_disk = true;
      if (first) {
        record = std::move(*first);
      } else {
        folder->charge(bytes.size(), max_bytes);
      }
    });
    if (on_disk) return record;
    return remember(id, std::move(record));
  }
};

namespace {

template <typename T>
std::optional<T> as(std::optional<Record> record) {
  if (!record) return std::nullopt;
  return std::get<T>(std::move(*record));
}

}  // namespace

Store::Store(StoreOptions options) : state_(std::make_unique<State>()) {
  for (const auto& path : options.layers) state_->layers.push_back(open_layer(path));
  if (!options.folder.empty()) state_->folder.emplace(options.folder);
  state_->max_bytes = options.max_bytes;
  state_->warn = std::move(options.warn);
}

Store::~Store() = default;

std::optional<Kernel> Store::find_kernel(Key key) {
  return as<Kernel>(state_->find({key, Kind::kKernel}));
}

std::optional<Winner> Store::find_winner(Key key) {
  return as<Winner>(state_->find({key, Kind::kWinner}));
}

Kernel Store::publish(Key key, Kernel kernel) {
  return std::get<Kernel>(state_->publish(key, std::move(kernel)));
}

Winner Store::publish(Key key, Winner winner) {
  return std::get<Winner>(state_->publish(key, std::move(winner)));
}

std::optional<Artifact> Store::find_artifact(const std::string& kind, const std::string& name) {
  const Key key = Artifact{kind, name, ""}.key();
  std::optional<Artifact> found = as<Artifact>(state_->find({key, Kind::kArtifact}));
  state_->for_each_place([&](const Layer& place) {
    if (found) return;
    for (Artifact& artifact : place.legacy_artifacts(name)) {
      if (artifact.key() == key) found = std::move(artifact);
    }
  });
  return found;
}

Artifact Store::publish(Artifact artifact) {
  const Key key = artifact.key();
  return std::get<Artifact>(state_->publish(key, std::move(artifact)));
}

std::vector<Artifact> Store::find_programs(const std::string& topic) {
  std::vector<Artifact> programs;
  for (const RecordId id : state_->ids_under(Artifact{kProgram, topic, ""}.key().high)) {
    if (id.kind != Kind::kArtifact) continue;
    std::optional<Artifact> found = as<Artifact>(state_->find(id));
    if (found && found->kind == kProgram && found->name == topic && !std::isnan(found->serial))
      programs.push_back(std::move(*found));
  }
  std::ranges::stable_sort(programs, std::greater(), &Artifact::serial);
  return programs;
}

void Store::add_program(const std::string& topic, std::string data) {
  const std::vector<Artifact> earlier = find_programs(topic);
  if (std::ranges::count(earlier, data, &Artifact::data) != 0) return;
  publish({kProgram, topic, std::move(data), earlier.empty() ? 0 : earlier.front().serial + 1});
  for (size_t i = kMaxProgramsPerTopic - 1; state_->folder && i < earlier.size(); ++i)
    state_->attempt([&] { state_->folder->remove({earlier[i].key(), Kind::kArtifact}); });
}

std::shared_ptr<void> Store::lock(Key key, std::chrono::milliseconds patience) {
  std::filesystem::path file;
  state_->attempt([&] {
    if (!state_->folder) return;
    state_->folder->prepare();
    file = state_->folder->lock_file();
  });
  return acquire(file, key, patience);
}

std::optional<std::string> Store::folder_problem() {
  if (!state_->folder) return "no cache folder is set";
  try {
    state_->folder->probe();
    return std::nullopt;
  } catch (const Error& error) {
    return error.what();
  }
}

}  // namespace warpfit::cache
