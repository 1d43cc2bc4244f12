// Uses every name of warpfit.hpp, so that none can go or change unnoticed. It is only compiled.

#include <warpfit/warpfit.hpp>

void use_the_wrapper(void* data, void* stream) try {
  const warpfit::Runtime plain;
  const warpfit::Runtime runtime(wf_runtime_options{});
  const wf_device device = runtime.default_device();
  warpfit::check(wf_runtime_open_device(runtime.get(), device));
  [[maybe_unused]] const wf_stats stats = runtime.stats();
  runtime.prewarm(wf_prewarm_options{});

  const std::shared_ptr<void> memory = runtime.allocate(device, 4);
  runtime.copy(device, memory.get(), data, 4);
  runtime.copy(device, memory.get(), data, 4, stream);
  runtime.synchronize(device);
  runtime.synchronize(device, stream);

  [[maybe_unused]] constexpr std::array<wf_dtype, 10> kDtypes{
      warpfit::kF64, warpfit::kF32, warpfit::kF16, warpfit::kBf16, warpfit::kI64,
      warpfit::kI32, warpfit::kI16, warpfit::kI8,  warpfit::kU8,   warpfit::kBool};
  const warpfit::Tensor x(data, device, warpfit::kF32, {2, 3});
  const warpfit::Tensor y(data, device, warpfit::kF32, {2, 3}, {4, 1});
  const wf_tensor& view = x;
  const std::vector<wf_tensor> list{x, y};

  warpfit::Template kernel = runtime.builtin("name");
  kernel = runtime.open("path");
  kernel = runtime.parse("name", "source");
  kernel(x, view, list, 1, 1.0F, 1.0, true, std::nullopt, std::optional(y), std::optional(1));
  kernel.call(stream, x);
  kernel.call(wf_call_options{}, x);
  [[maybe_unused]] const wf_output output = kernel.output(1, x);
  const std::string text = kernel.configurations(x) + kernel.selected(x);
  const warpfit::Template owner(static_cast<wf_template*>(kernel.get()));

  warpfit::Region region = runtime.region(device);
  const auto body = [](void* /*stream*/) {};
  region.run({}, body);
  region.run({x, y}, body, stream);
  region.run(list, body);
  region.run(list, body, stream);
  region.reset();
  const warpfit::Region other_owner(static_cast<wf_region*>(region.get()));
} catch (const warpfit::Error& error) {
  const std::runtime_error& base = error;
  throw warpfit::Error(error.status(), base.what());
}
