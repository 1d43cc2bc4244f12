#include "runtime/dispatch/template.hpp"

#include "runtime/backend/cuda/cuda.hpp"
#include "runtime/dispatch/recording.hpp"
#include "runtime/dispatch/shortcut.hpp"
#include "runtime/spec/layout.hpp"
#include "runtime/support/error.hpp"
#include "runtime/support/profiler.hpp"
#include "runtime/tune/contest.hpp"

namespace warpfit::core {
namespace {

std::atomic<uint64_t> next_serial = 0;

/// Launches at once, on the caller's stream.
class StreamQueue final : public Queue {
 public:
  StreamQueue(Backend& backend, const wf_call_options& options, Counters& counters)
      : backend_(backend), options_(options), counters_(counters) {}
  StreamQueue(const StreamQueue&) = delete;
  StreamQueue& operator=(const StreamQueue&) = delete;
  ~StreamQueue() {
    if (borrowed_ != nullptr) backend_.give_back(borrowed_, options_.stream);
  }

  void* workspace(size_t bytes) override {
    if (options_.allocate == nullptr) return borrowed_ = backend_.borrow(bytes, options_.stream);
    void* lent = options_.allocate(options_.allocate_context, bytes);
    if (lent == nullptr)
      fail(WF_ERROR_OUT_OF_MEMORY, "the allocator has no {} bytes for workspace", bytes);
    return lent;
  }

  void submit(const Launch& launch) override {
    backend_.launch(launch, options_.stream);
    counters_.launches.fetch_add(1, std::memory_order_relaxed);
  }

 private:
  Backend& backend_;
  const wf_call_options& options_;
  Counters& counters_;
  void* borrowed_ = nullptr;
};

Tuning tuning_of(const wf_call_options& options, const RegionPass* pass) {
  if (options.tuning == WF_TUNING_NEVER || (pass != nullptr && pass->recording != nullptr))
    return Tuning::kNever;
  return options.tuning == WF_TUNING_NOW || pass != nullptr ? Tuning::kNow : Tuning::kWithinBudget;
}

std::function<void()> callback(wf_status (*function)(void*), void* context) {
  return [=] {
    const wf_status status = function(context);
    if (status != WF_OK) fail(status, "a callback stopped the contest");
  };
}

}  // namespace

Template::Template(std::shared_ptr<Runtime> runtime, Blueprint blueprint)
    : runtime_(std::move(runtime)),
      blueprint_(std::move(blueprint)),
      variants_(*runtime_, blueprint_),
      serial_(next_serial++) {}

void Template::call(Args args, const wf_call_options& options) {
  RegionPass* pass = RegionPass::current();
  const CallSignature signature(serial_, args);
  const bool is_ordinary = pass == nullptr && options.configuration == nullptr;
  Shortcut* shortcut = is_ordinary ? Shortcut::slot_for(signature) : nullptr;
  Counters& counters = runtime_->services().counters;
  if (shortcut != nullptr && shortcut->matches(signature)) {
    StreamQueue queue(shortcut->backend(), options, counters);
    return shortcut->run(args, queue);
  }

  Call call(blueprint_.declaration, args);
  Variant& variant = variants_[call];
  if (pass != nullptr) pass->admit(variant.backend(), blueprint_.fingerprint, args);
  const Plan& plan = options.configuration != nullptr
                         ? variant.named(options.configuration)
                         : variant.choose(call, args, options.stream, tuning_of(options, pass));
  const ProfilerRange range("{} {}", blueprint_.text.name, plan.text());
  if (pass != nullptr && pass->recording != nullptr) return plan.run(call, *pass->recording);
  StreamQueue queue(variant.backend(), options, counters);
  // A shortcut has no range, so that only a profiled process pays for one.
  if (shortcut == nullptr || !variant.is_settled_on(plan) || is_profiled())
    return plan.run(call, queue);

  Shortcut::Learner learner(*shortcut, variant.backend(), queue);
  plan.run(call, learner);
  learner.finish(signature);
}

wf_output Template::output(Args args, size_t index) const {
  const std::vector<Parameter>& parameters = blueprint_.declaration.parameters;
  if (index >= parameters.size() || parameters[index].role != WF_ROLE_OUT ||
      parameters[index].list) {
    fail(WF_ERROR_ARGUMENT, "argument {} is not a single 'out' tensor", index);
  }
  return Call(blueprint_.declaration, args, Call::Purpose::kDescribe).expected(index);
}

std::string Template::configurations(Args args) {
  std::string lines;
  const Call call(blueprint_.declaration, args, Call::Purpose::kDescribe);
  for (const Configuration& configuration : variants_[call].space())
    lines += configuration.text + "\n";
  return lines;
}

std::string Template::selected(Args args) {
  const Plan* plan =
      variants_[Call(blueprint_.declaration, args, Call::Purpose::kDescribe)].current();
  return plan != nullptr ? plan->text() : "";
}

void Template::compile(Args args, const std::string& arch) {
  const Target target = cuda::offline_target(arch);
  const Call call(blueprint_.declaration, args, Call::Purpose::kDescribe);
  obtain_image(runtime_->services(), blueprint_,
               search_space(blueprint_.declaration, call.scope, target).front(),
               cuda::NvrtcCompiler(runtime_->nvrtc(), target), target);
}

wf_verdict Template::contest(Args args, const wf_contest& contest) {
  Services& services = runtime_->services();
  Artifacts artifacts = runtime_->artifacts();
  const std::string name = contest.name;
  const Call scratch(blueprint_.declaration, args);
  Backend& backend = runtime_->device(scratch.device).backend();
  if (services.mode != WF_MODE_TUNE || backend.is_capturing(contest.stream))
    return artifacts.verdict(name);
  const auto lock =
      services.store.lock(cache::Key().with(cache::kVerdict).with(name), kLockPatience);
  if (const wf_verdict known = artifacts.verdict(name); known != WF_VERDICT_NONE) return known;

  const ProfilerRange range("contest {}", name);
  const auto own_call = [&](wf_tuning tuning) -> std::function<void()> {
    wf_call_options options{};
    options.stream = contest.stream;
    options.tuning = tuning;
    return [this, args, options] { call(args, options); };
  };
  const auto run_library = callback(contest.run_library, contest.context);
  const ContestRequest request{
      .declaration = blueprint_.declaration,
      .call = scratch,
      .stream = contest.stream,
      .counts_host_time = contest.counts_host_time != 0,
      .sustained_seconds = 1e-3 * contest.sustained_ms,
      .run_template = contest.run_template != nullptr
                          ? callback(contest.run_template, contest.context)
                          : own_call(WF_TUNING_NEVER),
      .check_template = own_call(WF_TUNING_NEVER),
      .tune_template = own_call(WF_TUNING_NOW),
      .run_library = run_library,
      .check_library = contest.check_library != nullptr
                           ? callback(contest.check_library, contest.context)
                           : run_library};
  try {
    static_cast<void>(variants_[scratch].choose(scratch, args, contest.stream, Tuning::kNever));
  } catch (const Error& error) {
    // It will not compile in a later process either, and a frozen one must not choose it.
    if (error.status() == WF_ERROR_TEMPLATE) artifacts.publish_verdict(name, WF_VERDICT_LIBRARY);
    throw;
  }
  return artifacts.publish_verdict(name, hold_contest(request, backend, services.log));
}

}  // namespace warpfit::core
