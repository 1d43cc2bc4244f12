#include "runtime/dispatch/shortcut.hpp"

#include <algorithm>
#include <bit>
#include <memory>
#include <utility>

#include "runtime/spec/layout.hpp"
#include "runtime/support/hash.hpp"

namespace warpfit::core {
namespace {

constexpr int kSlotBits = 7;
/// The most words that one argument takes.
constexpr size_t kArgumentWords = 2 + 2 * WF_MAX_RANK;
/// In an argument's first word, where no other kind has a bit.
constexpr int64_t kDenseTensor = int64_t{1} << 48;
constexpr int64_t kStridedTensor = int64_t{1} << 49;

/// Plain data, so that it can still be read by destructors that run after the thread's own.
thread_local Shortcut* own_slots = nullptr;

/// Null once the thread has begun to end.
[[gnu::noinline]] Shortcut* make_slots() {
  thread_local bool has_ended = false;
  struct Owner {
    ~Owner() {
      has_ended = true;
      own_slots = nullptr;
    }
    std::vector<Shortcut> slots{size_t{1} << kSlotBits};
  };
  if (has_ended) return nullptr;
  thread_local Owner owner;
  return own_slots = owner.slots.data();
}

}  // namespace

CallSignature::CallSignature(uint64_t owner, std::span<const wf_arg> args) {
  int64_t* next = words_.data();
  *next++ = static_cast<int64_t>(owner);
  for (const wf_arg& arg : args) {
    if (next + kArgumentWords > words_.data() + words_.size() || arg.kind == WF_ARG_LIST) return;
    if (arg.kind != WF_ARG_TENSOR) {
      *next++ = static_cast<uint32_t>(arg.kind);
      if (arg.kind == WF_ARG_INT) *next++ = arg.value.integer;
      if (arg.kind == WF_ARG_FLOAT) *next++ = std::bit_cast<int64_t>(arg.value.real);
      continue;
    }

    const wf_tensor* tensor = arg.value.tensor;
    if (tensor == nullptr || tensor->data == nullptr) return;
    const int64_t rank = tensor->ndim;
    if (rank < 0 || rank > WF_MAX_RANK || (rank > 0 && tensor->shape == nullptr)) return;
    const int64_t* shape = tensor->shape;
    const int64_t* strides = tensor->strides;
    const int64_t misalignment =
        reinterpret_cast<intptr_t>(address_of(*tensor)) & (kWidestAccess - 1);
    *next++ = std::bit_cast<uint32_t>(tensor->dtype) | rank << 32 | misalignment << 40 |
              (strides != nullptr ? kStridedTensor : kDenseTensor);
    *next++ = std::bit_cast<int64_t>(tensor->device);
    for (int axis = 0; axis < rank; ++axis) {
      *next++ = shape[axis];
      if (strides != nullptr) *next++ = strides[axis];
    }
  }
  size_ = next - words_.data();
}

Shortcut* Shortcut::slot_for(const CallSignature& signature) {
  Shortcut* slots = own_slots != nullptr ? own_slots : make_slots();
  if (slots == nullptr || signature.words().empty()) return nullptr;
  Shortcut& slot = slots[hash_of(signature.words(), kSlotBits)];
  return slot.in_use_ ? nullptr : &slot;
}

bool Shortcut::matches(const CallSignature& signature) const {
  const std::span words = signature.words();
  return std::equal(signature_.begin(), signature_.end(), words.data(),
                    words.data() + words.size());
}

void Shortcut::run(std::span<const wf_arg> args, Queue& queue) {
  uintptr_t workspace = 0;
  if (workspace_bytes_ != 0) {
    in_use_ = true;
    const std::unique_ptr<bool, void (*)(bool*)> release(&in_use_,
                                                         [](bool* flag) { *flag = false; });
    workspace = reinterpret_cast<uintptr_t>(queue.workspace(workspace_bytes_));
  }
  const uintptr_t moved = workspace - std::exchange(workspace_, workspace);
  for (const Step& step : steps_) {
    uint64_t* words = words_.data() + step.first_word;
    for (const Pointer& pointer : step.launch.pointers) {
      words[pointer.word] =
          pointer.argument < 0
              ? words[pointer.word] + moved
              : reinterpret_cast<uintptr_t>(address_of(*args[pointer.argument].value.tensor));
    }
  }
  for (const Step& step : steps_) queue.submit(step.launch);
}

Shortcut::Learner::Learner(Shortcut& shortcut, Backend& backend, Queue& queue)
    : shortcut_(shortcut), queue_(queue) {
  shortcut.in_use_ = true;
  shortcut.backend_ = &backend;
  shortcut.signature_.clear();
  shortcut.steps_.clear();
  shortcut.words_.clear();
  shortcut.pointers_.clear();
  shortcut.workspace_bytes_ = shortcut.workspace_ = 0;
}

void* Shortcut::Learner::workspace(size_t bytes) {
  void* memory = queue_.workspace(bytes);
  shortcut_.workspace_bytes_ = bytes;
  shortcut_.workspace_ = reinterpret_cast<uintptr_t>(memory);
  return memory;
}

void Shortcut::Learner::submit(const Launch& launch) {
  shortcut_.steps_.push_back({launch, shortcut_.words_.size(), shortcut_.pointers_.size()});
  shortcut_.words_.insert(shortcut_.words_.end(), launch.params.begin(), launch.params.end());
  shortcut_.pointers_.insert(shortcut_.pointers_.end(), launch.pointers.begin(),
                             launch.pointers.end());
  queue_.submit(launch);
}

void Shortcut::Learner::finish(const CallSignature& signature) {
  for (auto& [launch, first_word, first_pointer] : shortcut_.steps_) {
    launch.params = std::span(shortcut_.words_).subspan(first_word, launch.params.size());
    launch.pointers = std::span(shortcut_.pointers_).subspan(first_pointer, launch.pointers.size());
  }
  shortcut_.signature_.assign(signature.words().begin(), signature.words().end());
}

}  // namespace warpfit::core
