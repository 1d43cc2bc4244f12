#include "runtime/model/session.hpp"

#include <algorithm>
#include <deque>
#include <set>
#include <utility>

#include "runtime/spec/layout.hpp"
#include "runtime/support/error.hpp"
#include "runtime/support/threads.hpp"

namespace warpfit::core {
namespace {

/// Each has its graph. A server sees many lengths, and to capture one again costs several runs.
constexpr size_t kMaxSchedules = 256;
constexpr wf_dtype kByte = to_abi(Dtype::kU8);

bool is_dense(const wf_tensor& tensor) {
  int64_t step = 1;
  for (int axis = tensor.ndim - 1; axis >= 0 && tensor.strides != nullptr;
       step *= tensor.shape[axis--]) {
    if (tensor.shape[axis] != 1 && tensor.strides[axis] != step) return false;
  }
  return true;
}

bool overlap(const wf_tensor& a, const wf_tensor& b) {
  return address_of(a) < address_of(b) + extent_of(b) &&
         address_of(b) < address_of(a) + extent_of(a);
}

}  // namespace

std::byte* Room::at_least(int64_t bytes) {
  if (bytes > bytes_ || data_ == nullptr) grow(bytes);
  is_captured_ = is_captured_ || backend_.is_capturing(options_.stream);
  return static_cast<std::byte*>(data_);
}

void Room::grow(int64_t bytes) {
  // A capture cannot wait for the last run, and its graph holds the addresses for good.
  if (data_ != nullptr && (is_captured_ || backend_.is_capturing(options_.stream)))
    kept_.push_back(std::exchange(data_, nullptr));
  release(std::exchange(data_, nullptr));
  bytes_ = 0;
  is_captured_ = false;
  bytes = std::max(bytes, kStorageAlignment);
  data_ = options_.allocate != nullptr ? options_.allocate(options_.context, bytes)
                                       : backend_.allocate(bytes);
  if (data_ == nullptr) fail(WF_ERROR_OUT_OF_MEMORY, "the allocator has no {} bytes", bytes);
  if (reinterpret_cast<uintptr_t>(data_) % kWidestAccess != 0)
    fail(WF_ERROR_ARGUMENT, "the allocator must align its memory to {} bytes", kWidestAccess);
  bytes_ = bytes;
}

Room::~Room() {
  release(data_);
  for (void* each : kept_) release(each);
}

void Room::release(void* data) noexcept {
  if (data == nullptr) return;
  try {
    backend_.synchronize(options_.stream);  // The last run may still use it.
  } catch (const Error&) {                  // NOLINT(bugprone-empty-catch)
    // After a fault on the device, nothing runs any more.
  }
  options_.free != nullptr ? options_.free(options_.context, data) : backend_.free(data);
}

Session::Session(std::shared_ptr<Model> model, const wf_session_options& options)
    : model_(std::move(model)),
      options_(options),
      scratch_(model_->backend(), options_),
      region_(model_->runtime(), model_->device(), kMaxSchedules) {
  if ((options.allocate == nullptr) != (options.free == nullptr))
    fail(WF_ERROR_ARGUMENT, "give both 'allocate' and 'free', or neither");
}

void Session::run(std::span<const wf_binding> bindings) {
  const Program& program = model_->program();
  const Scope lengths = model_->lengths_of(bindings);
  std::vector<std::byte*> addresses = model_->addresses();
  for (const auto& [name, tensor] : bindings) {
    const size_t port = program.port(name);
    if (tensor->device != model_->device()) {
      fail(WF_ERROR_ARGUMENT, "the model is on {}, but '{}' is on {}",
           device_name(model_->device()), name, device_name(tensor->device));
    }
    addresses[port] = address_of(*tensor);
    if (!is_dense(*tensor) || reinterpret_cast<uintptr_t>(addresses[port]) % kWidestAccess != 0)
      fail(WF_ERROR_LAYOUT, "'{}' must be dense, and aligned to {} bytes", name, kWidestAccess);
    if (program.storages[port].role == Storage::Role::kInput) continue;
    for (const wf_binding& other : bindings) {
      if (other.name != name && overlap(*other.tensor, *tensor))
        fail(WF_ERROR_ARGUMENT, "'{}' is written, so it cannot overlap '{}'", name, other.name);
    }
  }
  for (size_t port = 0; port < addresses.size(); ++port) {
    if (program.storages[port].is_port() && addresses[port] == nullptr)
      fail(WF_ERROR_ARGUMENT, "'{}' is missing, or has no memory", program.storages[port].name);
  }
  run(lengths, std::move(addresses), Use::kRepeated);
}

void Session::run(const Scope& lengths, std::vector<std::byte*> addresses, Use use) {
  const std::vector<Storage>& storages = model_->program().storages;
  Known& known = recall(lengths);
  known.last_use = ++runs_;
  const Schedule& schedule = known.schedule;
  std::byte* scratch = scratch_.at_least(schedule.scratch_bytes);
  for (size_t index = 0; index < storages.size(); ++index) {
    if (schedule.offsets[index] >= 0) addresses[index] = scratch + schedule.offsets[index];
  }
  if (!known.is_loaded) load_kernels(schedule, addresses);
  known.is_loaded = true;
  const auto body = [&](Stream stream) { call_steps(schedule, addresses, stream); };
  if (use == Use::kOnce) return body(options_.stream);

  // The graph follows these to wherever they next lie.
  std::deque<int64_t> sizes;
  std::vector<wf_tensor> moving;
  const auto add = [&](std::byte* data, int64_t bytes) {
    moving.push_back({data, model_->device(), 1, kByte, &sizes.emplace_back(bytes), nullptr, 0});
  };
  add(scratch, schedule.scratch_bytes);
  for (size_t index = 0; index < storages.size(); ++index) {
    if (storages[index].is_port()) add(addresses[index], bytes_of(storages[index], lengths));
  }
  region_.run(moving, body, known.serial, options_.stream);
}

Session::Known& Session::recall(const Scope& lengths) {
  std::vector key(lengths.values.begin(),
                  lengths.values.begin() + model_->program().symbols.size());
  if (const auto found = known_.find(key); found != known_.end()) return found->second;
  if (known_.size() == kMaxSchedules)
    known_.erase(std::ranges::min_element(known_, {}, [](auto& x) { return x.second.last_use; }));
  Known known{Schedule(model_->program(), lengths), runs_};
  return known_.emplace(std::move(key), std::move(known)).first->second;
}

/// Side by side, where the steps would compile one after the other.
void Session::load_kernels(const Schedule& schedule, std::span<std::byte* const> addresses) {
  const Export& exported = model_->exported();
  const auto with_call = [&](size_t index, auto work) {
    const Step& step = exported.program.steps[index];
    const StepArguments args(exported, step, schedule.scope, addresses, model_->device());
    Template& kernel = model_->kernel(step.kernel);
    try {
      const Call call(kernel.blueprint().declaration, args.get());
      work(kernel.variant(call), call, args.get());
    } catch (const Error& error) {
      if (error.status() == WF_ERROR_FROZEN) {
        fail(WF_ERROR_FROZEN,
             "{}. This run has {}, on {}. Make a bundle for that with `warpfit prewarm FOLDER "
             "--lengths ...`, and name it in WARPFIT_BUNDLES",
             error.what(), model_->describe(schedule.scope), model_->backend().target().arch);
      }
      fail(error.status(), "step {}, {}: {}", index, kernel.blueprint().text.name, error.what());
    }
  };
  std::set<const Variant*> seen;
  std::vector<size_t> cold;
  for (const size_t index : schedule.steps) {
    with_call(index, [&](const Variant& variant, const Call& /*call*/, Template::Args /*args*/) {
      if (variant.current() == nullptr && seen.insert(&variant).second) cold.push_back(index);
    });
  }
  const auto load = [](Variant& variant, const Call& call, Template::Args args) {
    static_cast<void>(variant.choose(call, args, nullptr, Tuning::kNever));
  };
  for_each_in_parallel(cold.size(), [&](size_t i) { with_call(cold[i], load); }, [] {});
}

void Session::call_steps(const Schedule& schedule, std::span<std::byte* const> addresses,
                         Stream stream) {
  const Export& exported = model_->exported();
  wf_call_options options{};
  options.stream = stream;
  for (const size_t index : schedule.steps) {
    const Step& step = exported.program.steps[index];
    const StepArguments args(exported, step, schedule.scope, addresses, model_->device());
    model_->kernel(step.kernel).call(args.get(), options);
  }
}

}  // namespace warpfit::core
