#include "runtime/model/decoder.hpp"

#include <algorithm>

#include "runtime/support/error.hpp"

namespace warpfit::core {
namespace {

const Generation& generation_of(const Program& program) {
  if (!program.generation)
    fail(WF_ERROR_ARGUMENT, "the model was not exported as a decoder, so it cannot generate");
  return *program.generation;
}

/// An empty text stands for any constant.
size_t port_like(const Program& program, std::string_view name, Dtype dtype,
                 std::initializer_list<std::string_view> shape) {
  const size_t index = program.port(name);
  const auto is_like = [](const Expression& size, std::string_view text) {
    return text.empty() ? size.symbols().empty() && size({}) > 0 : size.text() == text;
  };
  const Storage& port = program.storages[index];
  if (port.dtype != dtype || !std::ranges::equal(port.shape, shape, is_like))
    fail(WF_ERROR_ARGUMENT, "the plan is damaged: '{}' is not as a decoder has it", name);
  return index;
}

SymbolId length_named(const Program& program, std::string_view name) {
  const auto found = program.symbols.find(name);
  if (!found) fail(WF_ERROR_ARGUMENT, "the plan is damaged: it has no length '{}'", name);
  return *found;
}

}  // namespace

Decoder::Decoder(const Program& program)
    : generation(generation_of(program)),
      ids(port_like(program, "input_ids", Dtype::kI64, {"batch", "tokens"})),
      position(port_like(program, "position", Dtype::kI64, {"1"})),
      starts(port_like(program, "starts", Dtype::kI64, {"batch"})),
      logits(port_like(program, "logits", Dtype::kF32, {"batch", ""})),
      vocabulary(program.storages[logits].shape[1]({})),
      batch(length_named(program, "batch")),
      tokens(length_named(program, "tokens")),
      capacity(length_named(program, "capacity")),
      fresh(length_named(program, "fresh")) {
  for (size_t index = 0; index < program.storages.size(); ++index) {
    const Storage& storage = program.storages[index];
    if (!storage.is_port() || index == ids || index == position || index == starts ||
        index == logits)
      continue;
    const auto is_of_a_step = [&](const Expression& size) {
      return std::ranges::any_of(size.symbols(),
                                 [&](SymbolId id) { return id == tokens || id == fresh; });
    };
    if (storage.role != Storage::Role::kCache || std::ranges::any_of(storage.shape, is_of_a_step))
      fail(WF_ERROR_ARGUMENT, "the plan is damaged: a decoder has no '{:.200}'", storage.name);
    caches.push_back(index);
  }
}

}  // namespace warpfit::core
