#pragma once

#include <map>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "runtime/spec/flags.hpp"
#include "runtime/spec/includes.hpp"
#include "runtime/spec/signatures.hpp"
#include "runtime/support/source.hpp"

// Finds the parts of a template's text that the runtime reads: declarations, includes and the
// kernels' signatures. The rest is the compiler's business.
namespace warpfit::core {

inline constexpr size_t kMaxTemplateBytes = size_t{1} << 20;
/// Of the headers from the include path, which hold whole libraries.
inline constexpr size_t kMaxLibraryBytes = size_t{64} << 20;

struct Pragma {
  std::string header;  ///< Empty in the template's own file.
  int line;
  std::string text;  ///< What follows "#pragma warpfit".
  /// If an #if may drop the line, the macro that is defined in its place.
  std::string witness;
};

struct TemplateText {
  /// "file:line", for errors.
  [[nodiscard]] std::string place(const std::string& header, int line) const;

  std::string origin;  ///< The path or name, for errors only.
  std::string name;    ///< The file's name without its extension, made safe to put in code.
  std::string code;    ///< With the declarations blanked out.
  Flags flags;
  std::vector<Pragma> pragmas;
  std::vector<Signature> kernels;
  std::vector<SourceFile> headers;  ///< All that it includes, directly or not.
  std::vector<std::string> paths;   ///< Of those that are the user's own files, as File::path.
  /// The names that conditions use, directly or through macros, and where each first does.
  std::map<std::string, std::string> tested;
  std::set<std::string> macros;  ///< The names that it defines.
};

/// The header that every template gets without asking.
inline constexpr std::string_view kBaseHeader = "lib/base.cuh";

/// Throws WF_ERROR_TEMPLATE.
TemplateText scan_template(std::string origin, std::string_view text, IncludePath path);

}  // namespace warpfit::core
