#pragma once

#include <filesystem>
#include <string_view>
#include <vector>

#include "cache/record.hpp"

// The plain files that the first release kept beside `records/`: generated templates and verdicts
// in `generated/`, and traced programs in `programs/`. They are read where they lie, since a
// command line may name them and that release may share the folder. Every failure throws Error.
namespace warpfit::cache::legacy {

/// The generated templates and verdicts whose names start with `prefix`. No program is among them:
/// each is keyed by the source of the release that traced it.
[[nodiscard]] std::vector<Artifact> artifacts(const std::filesystem::path& root,
                                              std::string_view prefix);

/// A frozen process of that release could leave programs in a folder that has no record.
[[nodiscard]] bool has_programs(const std::filesystem::path& root);

/// Goes by name, since a mistyped path may have such folders of its own.
void remove_all(const std::filesystem::path& root);

}  // namespace warpfit::cache::legacy
