#include "runtime/tune/bench.hpp"

#include <algorithm>

#include "runtime/support/error.hpp"
#include "runtime/tune/invent.hpp"

namespace warpfit::core {
namespace {

constexpr int64_t kGpuSampleBytes = int64_t{384} << 20;
constexpr int64_t kCpuSampleBytes = int64_t{4} << 20;
constexpr int64_t kMaxCopies = 16;
/// A GPU's timer ticks in about a microsecond, so a graph is several launches long.
constexpr int kMinGpuLaunches = 8;

int copies_of(const Sample& sample, const Target& target, int64_t sample_limit) {
  const int64_t wanted = std::min(3 * target.cache_bytes, 2 * sample_limit);
  return static_cast<int>(std::min(wanted / std::max<int64_t>(sample.bytes, 1) + 1, kMaxCopies));
}

int64_t sample_limit_on(wf_device device) {
  return device.type == WF_CUDA ? kGpuSampleBytes : kCpuSampleBytes;
}

size_t affordable(Backend& backend, size_t bytes) {
  if (bytes > backend.free_bytes() / 2)
    fail(WF_ERROR_OUT_OF_MEMORY, "memory is too full for {} bytes of scratch", bytes);
  return bytes;
}

}  // namespace

class Bench::BenchQueue final : public Queue {
 public:
  BenchQueue(Bench& bench, Stream stream) : bench_(bench), stream_(stream) {}

  void* workspace(size_t bytes) override {
    std::vector<Buffer>& all = bench_.workspaces_;
    if (all.empty() || all.back().size() < bytes) all.emplace_back(bench_.backend_, bytes);
    return all.back().data();
  }

  void submit(const Launch& launch) override { bench_.backend_.launch(launch, stream_); }

 private:
  Bench& bench_;
  Stream stream_;
};

Bench::Bench(const Declaration& declaration, std::span<const wf_arg> args, const Call& call,
             Backend& backend, Stream stream)
    : declaration_(declaration),
      args_(args),
      device_(call.device),
      backend_(backend),
      stream_(stream),
      sample_(sample_of(declaration, call, sample_limit_on(device_))),
      copies_(copies_of(sample_, backend.target(), sample_limit_on(device_))),
      launches_(device_.type == WF_CUDA ? (kMinGpuLaunches + copies_ - 1) / copies_ * copies_
                                        : copies_),
      memory_(backend, affordable(backend, sample_.bytes * copies_)) {
  backend_.fill(memory_.data(), kPoison, sample_.bytes, stream_);
  for (const SampleTensor& tensor : sample_.tensors) {
    if (declaration_.parameters[tensor.parameter].is_read()) invent(tensor);
  }
  for (int copy = 1; copy < copies_; ++copy) {
    backend_.copy(memory_.data() + copy * sample_.bytes, memory_.data(), sample_.bytes, stream_);
  }
}

void Bench::invent(const SampleTensor& tensor) {
  core::invent(declaration_.parameters[tensor.parameter], sample_.scope,
               {memory_.data() + tensor.offset, tensor.bytes, tensor.dtype, tensor.offset}, 1,
               backend_, stream_);
}

void Bench::run(const Plan& plan, int copy, Stream stream) {
  std::vector<wf_tensor> tensors;
  tensors.reserve(sample_.tensors.size());
  std::vector<wf_arg> args(args_.begin(), args_.end());
  for (size_t i = 0; i < args.size(); ++i) {
    if (declaration_.parameters[i].is_tensor()) args[i].count = 0;
  }
  for (const SampleTensor& tensor : sample_.tensors) {
    tensors.push_back({memory_.data() + copy * sample_.bytes + tensor.offset, device_,
                       static_cast<int32_t>(tensor.shape.size()), to_abi(tensor.dtype),
                       tensor.shape.data(), tensor.strides.data(), 0});
    wf_arg& arg = args[tensor.parameter];
    if (arg.count++ == 0) arg.value.tensor = &tensors.back();
  }
  Call call(declaration_, args);
  BenchQueue queue(*this, stream);
  plan.run(call, queue);
}

Results Bench::results_of(const Plan& plan) {
  for (const Buffer& workspace : workspaces_)
    backend_.fill(workspace.data(), kPoison, workspace.size(), stream_);
  for (const SampleTensor& tensor : sample_.tensors) {
    const wf_role role = declaration_.parameters[tensor.parameter].role;
    if (role == WF_ROLE_INOUT) invent(tensor);
    if (role == WF_ROLE_OUT)
      backend_.fill(memory_.data() + tensor.offset, kPoison, tensor.bytes, stream_);
  }
  run(plan, 0, stream_);
  Results results;
  for (const SampleTensor& tensor : sample_.tensors) {
    const bool is_written = declaration_.parameters[tensor.parameter].is_written();
    std::vector<std::byte>& bytes = results.emplace_back(is_written ? tensor.bytes : 0);
    if (!bytes.empty())
      backend_.copy(bytes.data(), memory_.data() + tensor.offset, bytes.size(), stream_);
  }
  return results;
}

std::unique_ptr<Graph> Bench::record(const Plan& plan) {
  return backend_.capture([&](Stream stream) {
    for (int i = 0; i < launches_; ++i) run(plan, i % copies_, stream);
  });
}

}  // namespace warpfit::core
