#include "python/binding/inspect.hpp"

namespace warpfit::python {
namespace {

using namespace py::literals;

py::dict as_dict(const wf_candidate& candidate) {
  return py::dict(
      "configuration"_a = candidate.configuration, "loss"_a = text_or_none(candidate.loss),
      "seconds"_a = candidate.seconds, "registers"_a = candidate.registers,
      "spilled_bytes"_a = candidate.spilled_bytes, "shared_bytes"_a = candidate.shared_bytes,
      "occupancy"_a = candidate.occupancy, "source"_a = text_or_none(candidate.source),
      "ptx"_a = text_or_none(candidate.ptx),
      "cubin"_a = py::bytes(static_cast<const char*>(candidate.cubin), candidate.cubin_bytes));
}

py::dict as_dict(const wf_inspection& found) {
  py::list candidates;
  for (size_t i = 0; i < found.count; ++i) candidates.append(as_dict(*found.candidates[i]));
  return py::dict(
      "key"_a = found.key, "device"_a = found.device, "sizes"_a = found.sizes,
      "bytes"_a = found.bytes, "flops"_a = found.flops, "peak_bytes"_a = found.peak_bytes,
      "peak_flops"_a = found.peak_flops, "winner"_a = text_or_none(found.winner),
      "stored_winner"_a = text_or_none(found.stored_winner), "candidates"_a = candidates);
}

}  // namespace

py::dict inspect(wf_template* kernel, const std::string& key, wf_device device, const char* arch) {
  struct Context : Callbacks {
    py::dict found;
  } context;
  const auto visit = [](void* pointer, const wf_inspection* inspection) noexcept {
    Context& called = *static_cast<Context*>(pointer);
    called.run([&] { called.found = as_dict(*inspection); });
  };
  const wf_inspect_options options{
      .size = sizeof(options), .key = key.c_str(), .device = device, .arch = arch};
  context.check(
      without_gil([&] { return wf_template_inspect(kernel, &options, visit, &context); }));
  return context.found;
}

}  // namespace warpfit::python
