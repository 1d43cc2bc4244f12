#include "runtime/backend/host/loader.hpp"

#include <dlfcn.h>
#include <link.h>

#include <filesystem>
#include <string>
#include <vector>

#include "runtime/support/error.hpp"

namespace warpfit::core::host {
namespace {

namespace fs = std::filesystem;

constexpr const char* kPluginName = "libwarpfit-host.so";

/// The folder of the binary that holds this code. The loader's name for a library may be relative,
/// and for a program it is only argv[0].
fs::path own_folder() {
  Dl_info info{};
  link_map* map = nullptr;
  dladdr1(reinterpret_cast<void*>(&own_folder), &info, reinterpret_cast<void**>(&map),
          RTLD_DL_LINKMAP);
  const bool is_program = map == nullptr || *map->l_name == '\0';
  std::error_code ignored;
  return fs::weakly_canonical(is_program ? "/proc/self/exe" : map->l_name, ignored).parent_path();
}

// Found as the library loads, before the program can change its working directory.
const fs::path kOwnFolder = own_folder();

int open_flags() {
  // Deep binding keeps our Clang apart from any other in the process. It would also bypass a
  // sanitizer's interceptors, so sanitizers refuse it.
  const bool sanitized = dlsym(RTLD_DEFAULT, "__sanitizer_set_report_path") != nullptr;
  return RTLD_LAZY | RTLD_LOCAL | RTLD_NODELETE | (sanitized ? 0 : RTLD_DEEPBIND);
}

const PluginTable& open_plugin() {
  std::vector<fs::path> folders{kOwnFolder};
  if (kOwnFolder.filename() != "lib") folders.push_back(kOwnFolder.parent_path() / "lib");
  std::string attempts;
  for (const fs::path& folder : folders) {
    const fs::path path = folder / kPluginName;
    if (void* library = dlopen(path.c_str(), open_flags())) {
      if (const void* table = dlsym(library, PluginTable::kSymbol)) {
        return *static_cast<const PluginTable*>(table);
      }
    }
    attempts += fmt::format("\n  {}", dlerror());
  }
  fail(WF_ERROR_UNAVAILABLE,
       "the host back end is missing: {} is built only where Clang 19, LLVM 19 and Boost.Context "
       "are installed. Tried:{}",
       kPluginName, attempts);
}

}  // namespace

const PluginTable& plugin() {
  static const PluginTable& table = open_plugin();
  return table;
}

void check(wf_status status) {
  if (status != WF_OK) throw Error(status, plugin().last_error());
}

}  // namespace warpfit::core::host
