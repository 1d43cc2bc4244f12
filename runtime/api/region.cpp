#include "runtime/dispatch/region.hpp"

#include "runtime/api/boundary.hpp"

using namespace warpfit::core;  // NOLINT(google-build-using-namespace)

struct wf_region {
  Region inner;
};

wf_status wf_region_create(wf_runtime* runtime, wf_device device, wf_region** region) {
  return guarded([&] {
    *required(region, "region") = nullptr;
    *region = new wf_region{Region(required(runtime, "runtime")->shared, device)};
  });
}

void wf_region_destroy(wf_region* region) { delete region; }

wf_status wf_region_run(wf_region* region, const wf_tensor* tensors, size_t count,
                        wf_region_body body, void* context, void* stream) {
  const auto run_body = [body, context](Stream given) {
    const wf_status status = body(context, given);
    if (status != WF_OK)
      fail(status, "the region's body failed; warpfit's last error was: {}", wf_last_error());
  };
  return guarded([&] {
    required(body, "body");
    required(region, "region")
        ->inner.run(array_of(tensors, count, "tensors"), run_body, reinterpret_cast<intptr_t>(body),
                    stream);
  });
}

wf_status wf_region_reset(wf_region* region) {
  return guarded([&] { required(region, "region")->inner.reset(); });
}
