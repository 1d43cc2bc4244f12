// warpfit-prewarm: `warpfit prewarm` for machines without Python. It uses only the public
// interface.

#include <charconv>
#include <cstdio>
#include <optional>
#include <stdexcept>
#include <string>
#include <string_view>
#include <utility>
#include <vector>
#include <warpfit/warpfit.hpp>

namespace {

constexpr const char* kUsage = R"(usage: warpfit-prewarm WORKLOAD -o BUNDLE [options]

Compiles and tunes all that a workload asks for, and writes it as one bundle.
WORKLOAD may also be the folder of an exported model.
If it is interrupted, the same command goes on from where it was.

  -o, --output BUNDLE  the file to write
  --template FILE      a template of yours that the workload names; may be repeated
  --lengths TEXT       of an exported model, such as "batch=1-8 tokens=1-2048"
  --device DEVICE      cpu, cuda or cuda:N (default: the first GPU, or else the CPU)
  --arch LIST          build default configurations for GPUs such as sm_80,sm_90; needs no GPU
  --version            print the version
  -h, --help           print this
)";

struct UsageError : std::invalid_argument {
  using std::invalid_argument::invalid_argument;
};

struct Request {
  wf_prewarm_options options{};
  std::vector<std::string> templates;
};

wf_device device_named(std::string_view name) {
  if (name == "cpu") return {WF_CPU, 0};
  if (name == "cuda") return {WF_CUDA, 0};
  constexpr std::string_view kPrefix = "cuda:";
  int index = -1;
  if (name.starts_with(kPrefix)) std::from_chars(name.begin() + kPrefix.size(), name.end(), index);
  if (index >= 0 && name.substr(kPrefix.size()) == std::to_string(index)) return {WF_CUDA, index};
  throw UsageError("--device is '" + std::string(name) + "', not cpu, cuda or cuda:N");
}

/// A line for each tenth of a stage, which reads as well in a build's log as on a terminal.
wf_status show_progress(void* context, const char* stage, size_t done, size_t total) {
  std::string& shown = *static_cast<std::string*>(context);
  const std::string step = stage + std::to_string(10 * done / total);
  if (step != shown) std::fprintf(stderr, "%s %zu/%zu\n", stage, done, total);
  shown = step;
  return WF_OK;
}

/// Returns nothing if the command was only asked about itself. This is not getopt_long, which takes
/// abbreviations that a later option would make ambiguous.
std::optional<Request> parse(int argc, char** argv) {
  Request request;
  for (int i = 1; i < argc; ++i) {
    const std::string_view word = argv[i];
    const std::string flag(word.substr(0, word.starts_with("--") ? word.find('=') : word.size()));
    const auto value = [&]() -> const char* {
      if (flag.size() < word.size()) return argv[i] + flag.size() + 1;
      if (++i == argc) throw UsageError(flag + " needs a value");
      return argv[i];
    };
    if (flag == "-h" || flag == "--help") {
      std::fputs(kUsage, stdout);
      return std::nullopt;
    }
    if (flag == "--version") {
      std::printf("warpfit %s\n", wf_version());
      return std::nullopt;
    }
    if (flag == "-o" || flag == "--output") {
      request.options.bundle = value();
    } else if (flag == "--template") {
      request.templates.emplace_back(value());
    } else if (flag == "--device") {
      request.options.device = device_named(value());
    } else if (flag == "--lengths") {
      request.options.lengths = value();
    } else if (flag == "--arch") {
      request.options.archs = value();
    } else if (flag.starts_with('-')) {
      throw UsageError("there is no option " + flag);
    } else if (std::exchange(request.options.workload, argv[i]) != nullptr) {
      throw UsageError("it takes one workload, but '" + flag + "' is a second");
    }
  }
  if (request.options.workload == nullptr) throw UsageError("it needs a workload file");
  if (request.options.bundle == nullptr) throw UsageError("it needs -o BUNDLE");
  if (request.options.archs != nullptr && request.options.device.type != 0)
    throw UsageError("--arch builds without a device, so it cannot go with --device");
  return request;
}

void prewarm(Request request) {
  const warpfit::Runtime runtime;
  std::vector<warpfit::Template> templates;
  std::vector<wf_template*> handles;
  handles.reserve(request.templates.size());
  for (const auto& file : request.templates)
    handles.push_back(templates.emplace_back(runtime.open(file)).get());
  std::string shown;
  wf_prewarm_options& options = request.options;
  options.templates = handles.data();
  options.template_count = handles.size();
  options.progress = show_progress;
  options.progress_context = &shown;
  runtime.prewarm(options);
}

}  // namespace

int main(int argc, char** argv) {
  try {
    if (const auto request = parse(argc, argv)) prewarm(*request);
    return 0;
  } catch (const UsageError& error) {
    std::fprintf(stderr, "warpfit-prewarm: %s. See --help\n", error.what());
    return 2;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "warpfit: %s\n", error.what());
    return 1;
  }
}
