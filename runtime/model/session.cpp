#include "runtime/model/session.hpp"

#include <algorithm>
#include <set>
#include <utility>

#include "runtime/spec/layout.hpp"
#include "runtime/support/error.hpp"
#include "runtime/support/threads.hpp"

namespace warpfit::core {
namespace {

/// Lengths that are forgotten cost the host one pass over the steps. A bucket costs a capture.
constexpr size_t kMaxSchedules = 256;
constexpr size_t kMaxBuckets = 256;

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

void place_buffers(const Schedule& schedule, std::byte* scratch, std::span<std::byte*> addresses) {
  for (size_t index = 0; index < addresses.size(); ++index) {
    if (schedule.offsets[index] >= 0) addresses[index] = scratch + schedule.offsets[index];
  }
}

/// Gives `work` a step's variant, call and arguments, and names the step in any error.
void with_call(Model& model, const Scope& scope, std::span<std::byte* const> addresses,
               size_t index, auto work) {
  const Step& step = model.program().steps[index];
  const StepArguments args(model.exported(), step, scope, addresses, model.device());
  Template& kernel = model.kernel(step.kernel);
  try {
    Call call(kernel.blueprint().declaration, args.get());
    work(kernel.variant(call), call, args.get());
  } catch (const Error& error) {
    if (error.status() == WF_ERROR_FROZEN) {
      fail(WF_ERROR_FROZEN,
           "{}. This run has {}, on {}. Make a bundle for that with `warpfit prewarm FOLDER "
           "--lengths ...`, and name it in WARPFIT_BUNDLES",
           error.what(), model.describe(scope), model.backend().target().arch);
    }
    fail(error.status(), "step {}, {}: {}", index, kernel.blueprint().text.name, error.what());
  }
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
    : model_(std::move(model)), options_(options), scratch_(model_->backend(), options_) {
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
  Known& known = recall(lengths);
  known.last_use = ++runs_;
  // Inside a graph of the caller's, the launches themselves are what must be captured.
  if (use == Use::kOnce || RegionPass::current() != nullptr ||
      model_->backend().is_capturing(options_.stream))
    return call_steps(known, addresses);

  // A new recording may need more workspace, and so move the scratch memory once more.
  while (true) {
    std::byte* scratch = lay_out(known, addresses);
    if (known.recording && known.recording->move_to(spans_))
      return launch(*known.recording, *known.bucket);
    place_buffers(known.schedule, scratch, addresses);
    record(known, addresses);
  }
}

Session::Known& Session::recall(const Scope& lengths) {
  const Program& program = model_->program();
  std::vector key(lengths.values.begin(), lengths.values.begin() + program.symbols.size());
  if (const auto found = known_.find(key); found != known_.end()) return found->second;
  Known known{Schedule(program, lengths), {}, std::nullopt, nullptr};
  for (size_t index = 0; index < program.storages.size(); ++index) {
    if (program.storages[index].is_port())
      known.ports.emplace_back(index, bytes_of(program.storages[index], lengths));
  }
  if (known_.size() == kMaxSchedules)
    known_.erase(std::ranges::min_element(known_, {}, [](auto& x) { return x.second.last_use; }));
  return known_.emplace(std::move(key), std::move(known)).first->second;
}

std::byte* Session::lay_out(const Known& known, std::span<std::byte* const> addresses) {
  const int64_t buffers = known.schedule.scratch_bytes;
  const size_t workspace = known.recording ? known.recording->workspace_bytes() : 0;
  std::byte* scratch = scratch_.at_least(buffers + static_cast<int64_t>(workspace));
  const auto add = [&](const std::byte* data, int64_t bytes) {
    const auto begin = reinterpret_cast<uintptr_t>(data);
    spans_.push_back({begin, begin + bytes});
  };
  spans_.clear();
  for (const auto& [index, bytes] : known.ports) add(addresses[index], bytes);
  add(scratch, buffers);
  add(scratch + buffers, 0);  // No tensor lies in the workspace.
  return scratch;
}

void Session::record(Known& known, std::span<std::byte* const> addresses) {
  Recording recording(spans_);
  const auto add = [&](Variant& variant, Call& call, Template::Args args) {
    variant.choose(call, args, options_.stream, Tuning::kNow).run(call, recording);
  };
  // In a bucket that has run every kernel is loaded, so new lengths take only this one pass.
  for (const size_t index : known.schedule.steps) {
    bool is_cold = false;
    with_call(*model_, known.schedule.scope, addresses, index,
              [&](Variant& variant, Call& call, Template::Args args) {
                is_cold = variant.current() == nullptr;
                if (!is_cold) add(variant, call, args);
              });
    if (!is_cold) continue;
    load_kernels(known.schedule, addresses);
    with_call(*model_, known.schedule.scope, addresses, index, add);
  }
  known.bucket = bucket_for(recording);
  known.recording = std::move(recording);
}

std::shared_ptr<Session::Bucket> Session::bucket_for(const Recording& recording) {
  const auto serves = [&](const auto& bucket) { return bucket->replayer.serves(recording); };
  if (const auto found = std::ranges::find_if(buckets_, serves); found != buckets_.end())
    return *found;
  if (buckets_.size() == kMaxBuckets)
    buckets_.erase(std::ranges::min_element(buckets_, {}, &Bucket::last_use));
  return buckets_.emplace_back(std::make_shared<Bucket>(
      Bucket{Replayer(recording, model_->runtime()->services().counters)}));
}

void Session::launch(const Recording& recording, Bucket& bucket) {
  Backend& backend = model_->backend();
  // A bucket that runs only once would not repay its graph.
  if (std::exchange(bucket.last_use, runs_) == 0) {
    recording.launch(backend, options_.stream);
    model_->runtime()->services().counters.launches += recording.launches();
    return;
  }
  if (!bucket.replayer.has_graph()) {
    const auto body = [&](Stream stream) { recording.launch(backend, stream); };
    bucket.replayer.adopt(backend.capture(body), recording);
  }
  bucket.replayer.replay(recording, options_.stream);
}

/// Side by side, where the steps would compile one after the other.
void Session::load_kernels(const Schedule& schedule, std::span<std::byte* const> addresses) {
  std::set<const Variant*> seen;
  std::vector<size_t> cold;
  for (const size_t index : schedule.steps) {
    with_call(*model_, schedule.scope, addresses, index,
              [&](const Variant& variant, const Call& /*call*/, Template::Args /*args*/) {
                if (variant.current() == nullptr && seen.insert(&variant).second)
                  cold.push_back(index);
              });
  }
  const auto load = [&](size_t i) {
    with_call(*model_, schedule.scope, addresses, cold[i],
              [](Variant& variant, const Call& call, Template::Args args) {
                static_cast<void>(variant.choose(call, args, nullptr, Tuning::kNever));
              });
  };
  for_each_in_parallel(cold.size(), load, [] {});
}

void Session::call_steps(Known& known, std::span<std::byte*> addresses) {
  const Schedule& schedule = known.schedule;
  place_buffers(schedule, scratch_.at_least(schedule.scratch_bytes), addresses);
  if (!known.is_loaded) load_kernels(schedule, addresses);
  known.is_loaded = true;
  const Export& exported = model_->exported();
  wf_call_options options{};
  options.stream = options_.stream;
  for (const size_t index : schedule.steps) {
    const Step& step = exported.program.steps[index];
    const StepArguments args(exported, step, schedule.scope, addresses, model_->device());
    model_->kernel(step.kernel).call(args.get(), options);
  }
}

}  // namespace warpfit::core
