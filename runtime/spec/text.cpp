#include "runtime/spec/text.hpp"

#include <algorithm>
#include <deque>
#include <filesystem>
#include <ranges>
#include <utility>

#include "cache/record.hpp"
#include "runtime/spec/conditions.hpp"
#include "runtime/spec/directives.hpp"
#include "runtime/spec/host_code.hpp"
#include "runtime/spec/macros.hpp"
#include "runtime/spec/tokens.hpp"

namespace warpfit::core {
namespace {

constexpr int kMaxDepth = 200;

std::string safe_stem(const std::string& origin) {
  std::string stem =
      std::filesystem::path(origin).stem().string().substr(0, cache::kMaxTemplateName);
  std::ranges::replace_if(stem, [](char c) { return !is_word(c) && c != '-'; }, '_');
  return stem.empty() ? "template" : stem;
}

std::string rest_of(Tokens tokens) {
  const std::string_view first = tokens.peek();
  while (!tokens.done()) tokens.take();
  return tokens.since(first);
}

struct HeaderName {
  std::string name;
  bool is_quoted;
};

/// Nothing if a macro would have to give it.
std::optional<HeaderName> header_name(Tokens& tokens) {
  if (tokens.peek().starts_with('"')) return HeaderName{tokens.quoted(), true};
  if (!tokens.accept("<")) return std::nullopt;
  std::string name;
  while (!tokens.done() && !tokens.accept(">")) name += tokens.take();
  return HeaderName{name, false};
}

/// How many files and bytes have been read, of those that one limit bounds.
struct Quota {
  const char* subject;
  size_t most_files;
  size_t most_bytes;
  size_t files = 0;
  size_t bytes = 0;

  void charge(const File& file, const Tokens& place) {
    if (++files > most_files || (bytes += file.text.size()) > most_bytes)
      place.fail("{} may have at most {} files and {} bytes", subject, most_files, most_bytes);
  }
};

/// Walks a template and its includes in the order in which the preprocessor will.
///
/// The compiler gets every header from memory, under a name that the scanner has chosen. So it
/// cannot read a file that is not in the key, and its own rules of search play no part.
class Scanner {
 public:
  Scanner(TemplateText& result, IncludePath path) : result_(result), path_(std::move(path)) {}

  void run(std::string_view text) && {
    const File main{File::Source::kOwn, "", "", normalized(text, result_.origin)};
    const std::string quoted = fmt::format(R"("{}")", kBaseHeader);
    Tokens base(quoted, result_.origin);
    own_quota_.charge(main, base);
    include({File::Source::kEmbedded, "", "", ""}, base, Fate::kKept);
    result_.code = scan(main, Fate::kKept);
    while (!postponed_.empty()) {
      for (; !postponed_.empty(); postponed_.pop_front()) {
        const auto& [index, file] = postponed_.front();
        fill(index, file, Fate::kUndecided);
      }
      for (const std::string& use : std::set(computed_includes_))
        forward(cuda_macros_.expansions(Tokens(use, result_.origin)), base);
    }
    result_.macros = macros_.names();
    for (const auto& [condition, place] : expanded_) {
      for (const std::string& name : macros_.reached_from(condition))
        result_.tested.try_emplace(name, place);
    }
    refuse_tests_of_torch();
  }

 private:
  /// Returns the text that the compiler gets.
  std::string scan(const File& file, Fate outer) {
    std::string code = file.text;
    std::string bare = without_comments(code);
    std::vector<std::pair<size_t, std::string>> insertions;
    Conditions conditions(outer);
    size_t done = 0;
    for (const Directive& directive : directives(bare)) {
      const size_t unread = conditions.fate() == Fate::kDropped ? done : directive.begin;
      if (auto replacement = follow(file, directive, conditions)) {
        blank_directive(code, bare, directive);
        insertions.emplace_back(directive.begin, std::move(*replacement));
      }
      blank(bare, unread, done = directive.end);
    }
    // A file that tests for NVRTC has set its host code apart itself.
    if (is_users_for_nvcc(file) && file.text.find("__CUDACC_RTC__") == std::string::npos &&
        shows_host_code(bare)) {
      blank_host_code(code, bare, macros_);
    }
    for (const auto& [at, text] : std::views::reverse(insertions)) code.insert(at, text);
    if (file.source != File::Source::kCuda)
      std::ranges::move(signatures(file.name, bare), std::back_inserter(result_.kernels));
    return code;
  }

  [[nodiscard]] bool is_users_for_nvcc(const File& file) const {
    return result_.flags.is_for_nvcc && file.is_users();
  }

  /// With a stand-in for PyTorch's headers, such a name would silently count as 0.
  void refuse_tests_of_torch() const {
    if (!aliases_.contains(kTorchStandIn)) return;
    for (const auto& [name, place] : result_.tested) {
      const bool is_torchs =
          name.starts_with("TORCH_") || name.starts_with("C10_") || name.starts_with("AT_");
      const bool is_given = result_.flags.macros.find(" " + name) != std::string::npos;
      if (is_torchs && !is_given && !result_.macros.contains(name)) {
        fail(WF_ERROR_TEMPLATE,
             "{0}: PyTorch's headers are not read, so set {1} with -D{1} or -U{1}", place, name);
      }
    }
  }

  /// Returns the directive's replacement, if the compiler must not see it as it is.
  std::optional<std::string> follow(const File& file, const Directive& directive,
                                    Conditions& conditions) {
    Tokens tokens(directive.text, result_.place(file.name, directive.line));
    if (!tokens.at_name()) return std::nullopt;
    const std::string keyword = tokens.name("a directive");
    const bool is_cudas = file.source == File::Source::kCuda;
    if (conditions.follow(keyword, tokens)) {
      if (conditions.fate() == Fate::kDropped) return std::nullopt;
      if (!is_cudas) note_tests(keyword, tokens);
      return answer_probes(file, keyword, tokens);
    }
    const Fate fate = conditions.fate();
    if (fate == Fate::kDropped) return std::nullopt;
    if (keyword == "include") return include(file, tokens, fate);
    if (keyword == "include_next" || keyword == "import" || keyword == "embed")
      return fmt::format("#error #{} would read a file that is not in the key", keyword);
    if (keyword == "define") (is_cudas ? cuda_macros_ : macros_).add(tokens);
    if (keyword != "pragma" || !tokens.accept("warpfit")) return std::nullopt;
    return declare(file, directive, tokens, conditions);
  }

  void note_tests(std::string_view keyword, Tokens condition) {
    bool is_expanded = keyword != "ifdef" && keyword != "ifndef";
    for (; !condition.done(); condition.take()) {
      if (!condition.at_name()) continue;
      const std::string name(condition.peek());
      (is_expanded ? expanded_ : result_.tested).try_emplace(name, condition.place());
      is_expanded = name != "defined";
    }
  }

  std::string declare(const File& file, const Directive& directive, Tokens& tokens,
                      Conditions& conditions) {
    if (!conditions.admit_declaration()) {
      tokens.fail(
          "the declaration is read before any macro has a value, so #if cannot choose its "
          "lines. Use '? :' or when()");
    }
    const std::string witness = conditions.fate() == Fate::kKept
                                    ? ""
                                    : fmt::format("WF_DECLARED_{}", result_.pragmas.size());
    const char* end = directive.text.data() + directive.text.size();
    result_.pragmas.push_back({file.name, directive.line, {tokens.peek().data(), end}, witness});
    if (tokens.accept("nvcc")) {
      for (const std::string& folder : result_.flags.read(tokens))
        path_.user.insert(path_.user.begin() + flagged_folders_++, folder);
    }
    return witness.empty() ? "" : "#define " + witness;
  }

  // ---- Includes ----

  std::optional<std::string> include(const File& includer, Tokens& tokens, Fate fate) {
    // Where an #if may drop the line, only the compiler can tell whether it is a fault.
    const auto refuse = [&](const std::string& reason) {
      if (fate == Fate::kKept) tokens.fail("{}", reason);
      return "#error " + reason;
    };
    const auto header = header_name(tokens);
    if (!header && includer.source == File::Source::kCuda) {
      computed_includes_.insert(rest_of(tokens));  // Its macros may be in a postponed file.
      return std::nullopt;
    }
    if (!header) {
      if (forward(macros_.expansions(tokens), tokens)) return std::nullopt;
      return refuse("a macro in an include must give a name in angle brackets");
    }
    const auto& [name, is_quoted] = *header;
    if (name.starts_with('/'))
      return refuse(fmt::format(R"(include "{}" by a path relative to the template)", name));
    auto file = path_.find(includer, name, is_quoted);
    if (!file && is_users_for_nvcc(includer)) file = path_.stand_in_for_host(name);
    if (!file && is_quoted)
      return refuse(fmt::format(R"(cannot read "{}", which it includes)", name));
    if (!file) {
      return refuse(fmt::format(
          "cannot find <{}>. The headers of CUDA come from a toolkit in CUDA_HOME, or from the "
          "wheels "
          "nvidia-cuda-runtime, nvidia-cuda-cccl and nvidia-cuda-crt. Name another folder with -I "
          "or CPATH. Keep a header for host code under #ifndef __CUDACC_RTC__",
          name));
    }
    const std::string alias = add(std::move(*file), tokens, fate);
    if (is_quoted && alias == name) return std::nullopt;
    return fmt::format(R"(#include "{}")", alias);
  }

  /// Serves an include whose name a macro gives, as in Thrust and CuTe: each of the names that it
  /// may give gets a header that forwards to the file. False if one is not in angle brackets.
  bool forward(const std::vector<std::string>& names, const Tokens& place) {
    bool are_all_angled = true;
    for (const std::string& text : names) {
      Tokens tokens(text, place.place());
      const auto header = text.starts_with('<') ? header_name(tokens) : std::nullopt;
      are_all_angled &= header.has_value();
      if (!header || is_taken(header->name)) continue;
      auto file = path_.find({File::Source::kCuda, "", "", ""}, header->name, false);
      if (!file) continue;
      const std::string alias = add(std::move(*file), place, Fate::kUndecided);
      if (!is_taken(header->name))
        result_.headers.push_back({header->name, fmt::format("#include \"{}\"\n", alias)});
    }
    return are_all_angled;
  }

  [[nodiscard]] bool is_taken(const std::string& alias) const {
    return std::ranges::count(result_.headers, alias, &SourceFile::name) != 0;
  }

  /// Returns what the compiler knows the file as.
  std::string add(File file, const Tokens& place, Fate fate) {
    using Source = File::Source;
    if (file.is_users() && std::ranges::count(result_.paths, file.path.string()) == 0)
      result_.paths.push_back(file.path);
    const auto [known, is_new] =
        aliases_.try_emplace(file.source == Source::kEmbedded ? file.name : file.location.string());
    if (!is_new) return known->second;
    const bool is_own = file.source == Source::kOwn || file.source == Source::kEmbedded;
    (is_own ? own_quota_ : library_quota_).charge(file, place);
    known->second = new_alias(file);
    const size_t index = result_.headers.size();
    result_.headers.push_back({known->second, ""});
    file.text = normalized(file.text, file.name);
    // CUDA's declare nothing, so their order is free, and they nest too deeply for a small stack.
    if (file.source == Source::kCuda) {
      postponed_.emplace_back(index, std::move(file));
    } else {
      if (++depth_ > kMaxDepth) place.fail("includes may nest at most {} deep", kMaxDepth);
      fill(index, file, fate);
      --depth_;
    }
    return known->second;
  }

  /// One without a folder, for a compiler looks beside a header first. Embedded files keep theirs.
  [[nodiscard]] std::string new_alias(const File& file) const {
    if (file.source == File::Source::kEmbedded) return file.name;
    std::string alias = file.name;
    std::ranges::replace(alias, '/', '%');
    while (is_taken(alias)) alias += '%';
    return alias;
  }

  /// What the CPU gets in the place of one of CUDA's headers.
  static std::string on_host(const File& file) {
    if (file.name == "cuda_fp16.h" || file.name == "cuda_bf16.h")
      return "#include \"/shim/half.cuh\"\n";
    // A missing include is fatal, which spares the user the errors that would follow.
    return fmt::format(
        "#error this header of CUDA is for GPUs, so the template cannot run on the CPU or in "
        "emulation. `warpfit inspect --arch sm_90` compiles it without a GPU\n"
        "#include \"/cuda/{}\"\n",
        file.name);
  }

  void fill(size_t index, const File& file, Fate fate) {
    std::string code = scan(file, fate);
    SourceFile& header = result_.headers[index];
    const std::string line = fmt::format("#line 1 \"{}\"\n", file.name);
    if (file.source == File::Source::kCuda) {
      header.text =
          fmt::format("#ifdef WF_HOST\n{0}{1}#else\n{0}{2}#endif\n", line, on_host(file), code);
    } else {
      header.text = header.name == file.name ? std::move(code) : line + code;
    }
  }

  /// Puts the answer in the place of each __has_include, since the compiler has other files.
  [[nodiscard]] std::optional<std::string> answer_probes(const File& includer,
                                                         const std::string& keyword,
                                                         Tokens tokens) const {
    std::string line = "#" + keyword + " ";
    std::string_view rest = tokens.peek();
    bool has_probe = false;
    while (!tokens.done()) {
      if (tokens.peek() != "__has_include" || tokens.peek_second() != "(") {
        tokens.take();
        continue;
      }
      line.append(rest.data(), tokens.peek().data());
      tokens.expect("__has_include");
      tokens.expect("(");
      const auto header = header_name(tokens);
      line += header && path_.find(includer, header->name, header->is_quoted) ? "(1" : "(0";
      while (!tokens.done() && tokens.peek() != ")") tokens.take();
      rest = tokens.peek();
      tokens.expect(")");
      has_probe = true;
    }
    return has_probe ? std::optional(line + tokens.since(rest)) : std::nullopt;
  }

  TemplateText& result_;
  IncludePath path_;
  ptrdiff_t flagged_folders_ = 0;  ///< Those from -I, which come before the rest of the user's.
  Quota own_quota_{"a template with its includes", 64, kMaxTemplateBytes};
  Quota library_quota_{"the headers from a template's include path", 4096, kMaxLibraryBytes};
  std::map<std::filesystem::path, std::string> aliases_;  ///< By location.
  std::deque<std::pair<size_t, File>> postponed_;
  int depth_ = 0;
  Macros macros_;
  Macros cuda_macros_;
  /// The names whose values conditions use, and where each first is.
  std::map<std::string, std::string> expanded_;
  std::set<std::string> computed_includes_;  ///< Those in CUDA's headers.
};

}  // namespace

std::string TemplateText::place(const std::string& header, int line) const {
  return fmt::format("{}:{}", header.empty() ? origin : header, line);
}

TemplateText scan_template(std::string origin, std::string_view text, IncludePath path) {
  if (text.size() > kMaxTemplateBytes) {
    fail(WF_ERROR_TEMPLATE, "{}: a template may have at most {} bytes", origin, kMaxTemplateBytes);
  }
  TemplateText result;
  result.name = safe_stem(origin);
  result.origin = std::move(origin);
  Scanner(result, std::move(path)).run(text);
  return result;
}

}  // namespace warpfit::core
