#include "runtime/backend/host/recording.hpp"

#include <algorithm>
#include <utility>

#include "runtime/support/error.hpp"

namespace warpfit::core::host {
namespace {

thread_local Recording* capturing = nullptr;

}  // namespace

Recording::~Recording() {
  for (void* data : lent_) backend_.free(data);
}

Recording* Recording::active(const Backend& backend) {
  return capturing != nullptr && &capturing->backend_ == &backend ? capturing : nullptr;
}

void Recording::capture(const std::function<void(Stream)>& body) {
  struct Restore {
    Recording* outer;
    ~Restore() { capturing = outer; }
  };
  const Restore restore{std::exchange(capturing, this)};
  body(this);
}

void Recording::add_launch(const Launch& launch) {
  Node& node = nodes_.emplace_back();
  node.params.assign(launch.params.begin(), launch.params.end());
  node.pointers.assign(launch.pointers.begin(), launch.pointers.end());
  for (Pointer& pointer : node.pointers) {
    pointer.name = node.names.emplace_back(pointer.name).c_str();
  }
  node.launch = launch;
  node.launch.params = node.params;
  node.launch.pointers = node.pointers;
  steps_.emplace_back([this, &node] { backend_.launch(node.launch, nullptr); });
}

void* Recording::borrow(size_t bytes) {
  void*& data = lent_.emplace_back();
  data = backend_.allocate(bytes);
  return data;
}

bool Recording::has_lent(const void* data) const {
  return std::find(lent_.begin(), lent_.end(), data) != lent_.end();
}

void Recording::rebind(size_t index, const Launch& launch) {
  if (index >= nodes_.size() || !is_same_kernel(launch, nodes_[index].launch))
    fail(WF_ERROR_INTERNAL, "the graph's launch {} is not of this kernel", index);
  Node& node = nodes_[index];
  node.launch.grid = launch.grid;
  std::ranges::copy(launch.params, node.params.begin());
  for (size_t i = 0; i < node.pointers.size(); ++i)
    node.pointers[i].bytes = launch.pointers[i].bytes;
}

void Recording::replay(Stream /*stream*/) {
  // In a capture the steps would be taken for its own launches, and shift their indices.
  if (Recording* outer = active(backend_)) return outer->add_foreign([this] { replay(nullptr); });
  for (const auto& step : steps_) step();
}

}  // namespace warpfit::core::host
