#include "runtime/model/model.hpp"

#include <fcntl.h>
#include <fmt/ranges.h>

#include "runtime/model/safetensors.hpp"
#include "runtime/model/schedule.hpp"
#include "runtime/spec/layout.hpp"
#include "runtime/support/error.hpp"

namespace warpfit::core {
namespace {

constexpr int64_t kBytesPerRead = int64_t{16} << 20;

std::vector<std::string> texts_of(std::span<const Expression> shape) {
  std::vector<std::string> texts;
  for (const Expression& size : shape) texts.push_back(size.text());
  return texts;
}

[[noreturn]] void refuse(const Storage& port, const wf_tensor& tensor, const std::string& lengths) {
  const auto dtype = from_abi(tensor.dtype);
  fail(WF_ERROR_ARGUMENT, "'{}' is {}{}, but must be {}[{}]{}{}", port.name,
       dtype ? info(*dtype).name : "", shape_of(tensor), info(port.dtype).name,
       fmt::join(texts_of(port.shape), ", "), lengths.empty() ? "" : " with ", lengths);
}

}  // namespace

Model::Model(std::shared_ptr<Runtime> runtime, const std::filesystem::path& folder,
             wf_device device)
    : runtime_(std::move(runtime)),
      device_(device),
      backend_(runtime_->device(device).backend()),
      exported_(folder, runtime_->nvrtc().header_folders()),
      addresses_(program().storages.size()) {
  for (const Blueprint& blueprint : exported_.blueprints)
    kernels_.emplace_back(runtime_, blueprint);
  load_weights(folder / "weights.safetensors");
}

void Model::load_weights(const std::filesystem::path& path) {
  const cache::File file(path, O_RDONLY);
  const TensorIndex index = read_tensor_index(file);
  std::vector<std::pair<size_t, const StoredTensor*>> wanted;
  int64_t total = 0;
  for (size_t place = 0; place < program().storages.size(); ++place) {
    const Storage& weight = program().storages[place];
    if (weight.role != Storage::Role::kWeight) continue;
    const auto found = index.find(weight.name);
    const auto varies = [](const Expression& size) { return !size.symbols().empty(); };
    if (found == index.end() || found->second.dtype != weight.dtype ||
        std::ranges::any_of(weight.shape, varies) ||
        found->second.shape != evaluate_all(weight.shape, {})) {
      fail(WF_ERROR_ARGUMENT, "{} has no {}[{}] named '{:.200}'", path.string(),
           info(weight.dtype).name, fmt::join(texts_of(weight.shape), ", "), weight.name);
    }
    wanted.emplace_back(place, &found->second);
    total += aligned_bytes(found->second.bytes);
  }

  std::byte* next = weights_.emplace(backend_, total).data();
  for (const auto& [place, tensor] : wanted) {
    addresses_[place] = std::exchange(next, next + aligned_bytes(tensor->bytes));
    for (int64_t done = 0; done < tensor->bytes; done += kBytesPerRead) {
      const int64_t bytes = std::min(tensor->bytes - done, kBytesPerRead);
      const std::string piece = file.read(tensor->offset + done, bytes);
      if (std::ssize(piece) != bytes) fail(WF_ERROR_ARGUMENT, "{} is cut short", path.string());
      backend_.copy(addresses_[place] + done, piece.data(), piece.size(), nullptr);
    }
  }
}

std::string Model::describe(const Scope& lengths) const {
  std::vector<std::string> words;
  for (size_t id = Symbols::kSharedLimit + 1; id < program().symbols.size(); ++id) {
    if (lengths[id] != 0)
      words.push_back(fmt::format("{}={}", program().symbols[id].name, lengths[id]));
  }
  return fmt::format("{}", fmt::join(words, " "));
}

Scope Model::lengths_of(std::span<const wf_binding> bindings) const {
  Scope scope = scope_for(backend_.target());
  std::vector<std::pair<const Storage*, const wf_tensor*>> given;
  for (const auto& [name, tensor] : bindings) {
    if (name == nullptr || tensor == nullptr) fail(WF_ERROR_ARGUMENT, "a binding has a NULL");
    const Storage& port = program().storages[program().port(name)];
    if (const char* defect = defect_of(*tensor))
      fail(WF_ERROR_ARGUMENT, "'{}' has {}", name, defect);
    if (std::ranges::count(given, &port, [](const auto& pair) { return pair.first; }) != 0)
      fail(WF_ERROR_ARGUMENT, "'{}' is given twice", name);
    if (from_abi(tensor->dtype) != port.dtype || !std::cmp_equal(tensor->ndim, port.shape.size()))
      refuse(port, *tensor, "");
    given.emplace_back(&port, tensor);
    for (size_t axis = 0; axis < port.shape.size() && port.role != Storage::Role::kOutput; ++axis) {
      const auto length = program().symbols.find(port.shape[axis].text());
      if (!length || *length <= Symbols::kSharedLimit || scope[*length] != 0) continue;
      if ((scope[*length] = tensor->shape[axis]) == 0)
        fail(WF_ERROR_ARGUMENT, "'{}' is empty", name);
    }
  }
  for (const Storage& port : program().storages) {
    const bool is_read = port.is_port() && port.role != Storage::Role::kOutput;
    if (is_read &&
        std::ranges::count(given, &port, [](const auto& pair) { return pair.first; }) == 0)
      fail(WF_ERROR_ARGUMENT, "the input '{}' is missing", port.name);
  }
  for (const auto& [port, tensor] : given) {
    if (!std::ranges::equal(shape_of(*tensor), evaluate_all(port->shape, scope)))
      refuse(*port, *tensor, describe(scope));
  }
  return scope;
}

}  // namespace warpfit::core
