#include "tests/cpp/deploy/readers.hpp"

#include <fcntl.h>
#include <unistd.h>

#include <array>
#include <map>

#include "cache/bundle.hpp"
#include "cache/error.hpp"
#include "cache/maintenance.hpp"
#include "runtime/backend/cuda/cuda.hpp"
#include "runtime/deploy/entry.hpp"
#include "runtime/model/decoder.hpp"
#include "runtime/model/safetensors.hpp"
#include "runtime/model/schedule.hpp"
#include "runtime/plan/blueprint.hpp"
#include "runtime/spec/generate.hpp"
#include "runtime/support/embedded.hpp"
#include "runtime/support/error.hpp"
#include "tests/cpp/cache/sealing.hpp"

namespace warpfit::core {
std::span<const EmbeddedFile> embedded_templates();
}  // namespace warpfit::core

namespace warpfit::test {
namespace {

using namespace core;  // NOLINT(google-build-using-namespace)

const cache::Key kKey = cache::Key().with("a key");
const cache::Kernel kKernel{"scale", "sm_90", "an image"};
const cache::Winner kWinner{"scale", "A GPU", "n~1024", "THREADS=128", kKey, 1.5e-6, 2};
const cache::Artifact kArtifact{cache::kProgram, "topic", "some bytes", 3};

void promise(bool is_kept, const std::string& what) {
  if (!is_kept) throw std::logic_error(what);
}

bool unless_refused(wf_status refusal, auto work) {
  try {
    work();
    return true;
  } catch (const Error& error) {
    if (error.status() != refusal) throw;
    return false;
  }
}

/// Goes as far as the source of a kernel. On the way, a call's line must lead back to its variant.
void follow(const Blueprint& blueprint, const Entry& entry) {
  const Declaration& declaration = blueprint.declaration;
  const auto calls = calls_of(declaration, entry, {});
  const Call& call = calls.back()->call();
  const std::string line = entry_of(declaration, call).line();
  const bool is_read = unless_refused(WF_ERROR_ARGUMENT, [&] {
    const auto again = calls_of(declaration, parse_workload(line, "line").at(0), {});
    promise(describe_variant(declaration, again.at(0)->call().scope) ==
                describe_variant(declaration, call.scope),
            "another variant: " + line);
  });
  promise(is_read, "unreadable: " + line);
  const auto space = search_space(declaration, call.scope, cuda::offline_target("sm_90"));
  generate_source(declaration, blueprint.text, space.front());
}

/// A line that gives each of a template's names some value.
Entry some_entry(const Declaration& declaration) {
  Entry entry;
  for (const SymbolId id : declaration.key) {
    const Symbol& symbol = declaration.symbols[id];
    if (symbol.kind == Symbol::Kind::kDimension) entry.values.emplace_back(symbol.name, 64);
    if (symbol.kind == Symbol::Kind::kPresence) entry.values.emplace_back(symbol.name, 1);
  }
  for (const TypeVariable& type : declaration.types) {
    const Dtype dtype = type.allowed.empty() ? Dtype::kF32 : type.allowed.front().fixed;
    entry.values.emplace_back(declaration.symbols[type.symbol].name, std::string(info(dtype).name));
  }
  return entry;
}

bool read_template(std::string_view bytes) {
  return unless_refused(WF_ERROR_TEMPLATE, [&] {
    const Blueprint blueprint = Blueprint::parse("fuzzed.cu", bytes);
    unless_refused(WF_ERROR_ARGUMENT,
                   [&] { follow(blueprint, some_entry(blueprint.declaration)); });
  });
}

std::vector<std::string> template_seeds() {
  std::vector<std::string> seeds;
  for (const EmbeddedFile& file : embedded_templates()) {
    if (file.name.ends_with(".cu")) seeds.emplace_back(file.text);
  }
  return seeds;
}

const std::map<std::string, Blueprint>& builtins() {
  static const auto all = [] {
    std::map<std::string, Blueprint> read;
    for (const auto& name : Blueprint::builtin_names())
      read.emplace(name, Blueprint::builtin(name));
    return read;
  }();
  return all;
}

bool read_lines(std::string_view bytes) {
  return unless_refused(WF_ERROR_ARGUMENT, [&] {
    for (const Entry& entry : parse_workload(bytes, "fuzzed.toml")) {
      if (builtins().contains(entry.name)) follow(builtins().at(entry.name), entry);
    }
  });
}

std::vector<std::string> workload_seeds() {
  std::vector<std::string> seeds{
      "# größe\n[softmax.wide]\nrows = [1, 9]\ncols = [5, 1_000]\nElem = 'f16'\nx-alignment = 2\n"};
  for (const char* name : {"adamw", "_band_softmax", "cross_entropy", "embed", "glu", "rope"}) {
    const Blueprint& blueprint = builtins().at(name);
    const auto calls = calls_of(blueprint.declaration, some_entry(blueprint.declaration), {});
    seeds.push_back(entry_of(blueprint.declaration, calls.front()->call()).line());
  }
  return seeds;
}

/// The bytes are a record's body.
bool read_record(std::string_view bytes) {
  bool is_accepted = false;
  for (const cache::Kind kind :
       {cache::Kind::kKernel, cache::Kind::kWinner, cache::Kind::kArtifact}) {
    try {
      const cache::Record record = cache::decode({kKey, kind}, cache::sealed_record(bytes));
      promise(record.index() == static_cast<size_t>(kind), "a record of another kind");
      is_accepted = true;
    } catch (const cache::Damaged&) {  // NOLINT(bugprone-empty-catch)
    }
  }
  return is_accepted;
}

std::vector<std::string> record_seeds() {
  return {encode(kKey, kKernel).substr(cache::kRecordHeaderBytes),
          encode(kKey, kWinner).substr(cache::kRecordHeaderBytes),
          encode(kKey, kArtifact).substr(cache::kRecordHeaderBytes)};
}

class ScratchFile {
 public:
  ScratchFile() { promise(close(mkstemp(path.data())) == 0, "no scratch file"); }
  ScratchFile(const ScratchFile&) = delete;
  ScratchFile& operator=(const ScratchFile&) = delete;
  ~ScratchFile() { unlink(path.c_str()); }

  std::string path = std::filesystem::temp_directory_path() / "warpfit-XXXXXX";
};

bool read_bundle(std::string_view bytes) {
  const ScratchFile file;
  cache::File(file.path, O_WRONLY).write(cache::resealed_bundle(std::string(bytes)));
  try {
    cache::inspect(file.path, [](const cache::Finding& finding) {
      promise(finding.record || !finding.problem.empty(), "neither a record nor a problem");
    });
    return true;
  } catch (const cache::Error&) {
    return false;
  }
}

std::vector<std::string> bundle_seeds() {
  const ScratchFile file;
  cache::Bundle::write(file.path, {{kKey, cache::Kind::kKernel}, {kKey, cache::Kind::kWinner}},
                       [](cache::RecordId id) {
                         return id.kind == cache::Kind::kKernel ? encode(kKey, kKernel)
                                                                : encode(kKey, kWinner);
                       });
  const cache::File written(file.path, O_RDONLY);
  return {written.read(0, written.size())};
}

/// Goes as far as the places of its buffers, with every length at 3.
bool read_plan(std::string_view bytes) {
  return unless_refused(WF_ERROR_ARGUMENT, [&] {
    const Program program = parse_program(bytes, "plan.json");
    Scope lengths = scope_for(cuda::offline_target("sm_90"));
    for (size_t id = Symbols::kSharedLimit + 1; id < program.symbols.size(); ++id) lengths[id] = 3;
    const Schedule schedule(program, lengths);
    for (size_t index = 0; index < program.storages.size(); ++index) {
      const int64_t offset = schedule.offsets[index];
      promise(offset < 0 ||
                  offset + bytes_of(program.storages[index], lengths) <= schedule.scratch_bytes,
              "a buffer beyond the scratch memory");
    }
    if (program.generation) promise(Decoder(program).vocabulary > 0, "no vocabulary");
  });
}

std::vector<std::string> plan_seeds() {
  return {
      R"json({"format": "warpfit-plan", "version": 1, "lengths": ["batch", "tokens", "capacity", "fresh"],
    "requires": ["tokens % 3 == 0"], "generation": {"end_tokens": [2], "max_tokens": 99},
    "templates": ["first"], "buffers": [
      {"role": "input", "name": "input_ids", "dtype": "i64", "shape": ["batch", "tokens"]},
      {"role": "input", "name": "position", "dtype": "i64", "shape": [1]},
      {"role": "input", "name": "starts", "dtype": "i64", "shape": ["batch"]},
      {"role": "output", "name": "logits", "dtype": "f32", "shape": ["batch", 32]},
      {"role": "cache", "name": "keys.0", "dtype": "bf16", "shape": ["batch", 1, "capacity", 8]},
      {"role": "scratch", "dtype": "f32", "shape": ["64 * batch * tokens / 2"]}],
    "steps": [{"template": 0, "when": "SM == 90", "args": {"eps": 0.5, "n": "min(tokens, 8)",
      "y": {"buffer": 5, "offset": 16, "shape": ["batch * tokens", 16], "strides": [32, 1]}}}]})json"};
}

/// The bytes are the header of a safetensors file of 4096 bytes.
bool read_weights(std::string_view bytes) {
  constexpr int64_t kFileBytes = 4096;
  return unless_refused(WF_ERROR_ARGUMENT, [&] {
    for (const auto& [name, tensor] : parse_tensor_index(bytes, kFileBytes, "weights")) {
      promise(tensor.offset > 0 && tensor.bytes >= 0 && tensor.offset + tensor.bytes <= kFileBytes,
              "a tensor beyond the file");
    }
  });
}

std::vector<std::string> weights_seeds() {
  return {
      R"({"__metadata__": {"format": "pt"}, "a": {"dtype": "BF16", "shape": [4, 8], "data_offsets": [0, 64]},
              "b": {"dtype": "I32", "shape": [], "data_offsets": [64, 68]}})"};
}

}  // namespace

std::span<const Reader> readers() {
  static constexpr std::array kReaders{Reader{"template", read_template, template_seeds},
                                       Reader{"workload", read_lines, workload_seeds},
                                       Reader{"record", read_record, record_seeds},
                                       Reader{"bundle", read_bundle, bundle_seeds},
                                       Reader{"plan", read_plan, plan_seeds},
                                       Reader{"weights", read_weights, weights_seeds}};
  return kReaders;
}

}  // namespace warpfit::test
