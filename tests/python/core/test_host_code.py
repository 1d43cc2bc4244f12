"""Files for nvcc that have host code beside their kernels, and three other projects' kernels."""

import os
import re
from functools import partial

import pytest
import torch
from manual import ROOT

import warpfit
from benchmarks import outside
from warpfit._core import runtime

HEAD = """\
#pragma warpfit nvcc   "FLAGS"
#pragma warpfit in     x[n]: f32
#pragma warpfit out    y[n]: f32
#pragma warpfit launch twice grid(1) block(8)
#include "theirs.cu"
"""
KERNEL = "__global__ void twice(const float* x, float* y) { y[threadIdx.x] = f(x[threadIdx.x]); }\n"
HELPER = "__device__ float f(float x) { return 2 * x; }\n"
LAUNCHER = "void launch(float* x, float* y, cudaStream_t s) { twice<<<1, 8, 0, s>>>(x, y); }\n"

PROGRAM = """
#include <iostream>
#include <vector>
#define CHECK(call) if ((call) != cudaSuccess) std::cerr << "failed }" << '{' << 1'000
static std::vector<float> filled(int count, float value = float(1));
struct Timer { Timer() { cudaEventCreate(&start); } cudaEvent_t start; };
HELPER KERNEL
template <typename T, bool WIDE = (sizeof(T) > 4)>
auto run(T* x) -> decltype(x) {
#pragma unroll
  for (int i = 0; i < 2; ++i) { twice<<<1, 8>>>(x, x); }
  return x;
}
template float* run<float>(float*);
extern "C" { int version() { return cudaRuntimeGetVersion(nullptr); } }
int main() { CHECK(cudaDeviceSynchronize()); }
"""
EXTENSION = """
#include <torch/extension.h>
#include <ATen/cuda/CUDAContext.h>
using torch::Tensor;
namespace ours { namespace {
HELPER
} }
using namespace ours;
KERNEL
class Twice : public torch::autograd::Function<Twice> { static Tensor forward(Tensor x); };
Tensor doubled(const at::Tensor& x) { TORCH_CHECK(x.is_cuda(), "on a GPU"); return x; }
PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) { m.def("doubled", &doubled); }
"""
# Each defines f, in a way that could be taken for host code.
HELPERS = {
    "a macro's space": "#define HD __host__ __device__\nHD float f(float x) { return 2 * x; }",
    "constexpr": "constexpr float f(float x) { return 2 * x; }",
    "a macro that defines it": (
        "#define DEFINE(n) __device__ float f(float x) { return n * x; }\nDEFINE(2)"
    ),
    "an operator": (
        "struct alignas(4) Two { __device__ float operator()(float x) const { return 2 * x; } };"
        "__device__ bool operator==(Two, Two) { return true; }\n#define f Two()"
    ),
    "a trait from a macro, before a host function": (
        "template <typename> struct Gain { static constexpr int value = 3; };\n"
        "#define GAIN(T, n) template <> struct Gain<T> { static constexpr int value = n; };\n"
        "GAIN(float, 2)\nvoid wait() { cudaDeviceSynchronize(); }\n"
        "__device__ float f(float x) { return Gain<float>::value * x; }"
    ),
    "a constant with a call": (
        "const int kGain = sizeof(short); typedef float (*Map)(float);"
        "__device__ float f(float x) { return kGain * x; }"
    ),
}
FILES = {
    "a program": PROGRAM.replace("HELPER", HELPER).replace("KERNEL", KERNEL),
    "an extension of PyTorch": EXTENSION.replace("HELPER", HELPER).replace("KERNEL", KERNEL),
    **{name: f"{helper}\n{KERNEL}{LAUNCHER}" for name, helper in HELPERS.items()},
    "no host code": HELPER.replace("__device__", "") + KERNEL,
    "set apart": (
        HELPER.replace("__device__", "")
        + KERNEL
        + f"#if !__CUDACC_RTC__ && !defined(WF_HOST)\n{LAUNCHER}#endif"
    ),
}


@pytest.fixture
def declared(tmp_path):
    def declare(source, flags=""):
        (tmp_path / "theirs.cu").write_text(source)
        (tmp_path / "declared.cu").write_text(HEAD.replace("FLAGS", flags))
        return tmp_path / "declared.cu"

    return declare


def compile_for_hopper(path, *tensors):
    runtime.shared().open(os.fsencode(path)).compile(tensors, "sm_90")


@pytest.mark.parametrize("name", FILES)
def test_the_kernel_runs_and_the_host_code_is_left_out(name, declared, device):
    path, x = declared(FILES[name]), torch.arange(8.0, device=device)
    assert torch.equal(warpfit.Template(path)(x), 2 * x)
    if name in ("a program", "an extension of PyTorch"):
        compile_for_hopper(path, x, x)


def test_an_error_keeps_its_line(declared, device):
    path = declared(f"void launch() {{\n  twice<<<1, 1>>>(0, 0);\n}}\n{KERNEL}")
    with pytest.raises(warpfit.Error, match=r"theirs\.cu[:(]4\b"):
        warpfit.Template(path)(torch.ones(8, device=device))


def test_a_test_of_pytorchs_version_is_not_silently_false(declared, device):
    helper = HELPER.replace("2 * x;", "\n#if TORCH_VERSION_MAJOR >= 2\n2 *\n#endif\nx;")
    source = f"#include <torch/extension.h>\n{helper}{KERNEL}"
    with pytest.raises(warpfit.Error, match=r"theirs\.cu:3: .* -DTORCH_VERSION_MAJOR"):
        warpfit.Template(declared(source))
    template = warpfit.Template(declared(source, "-DTORCH_VERSION_MAJOR=2"))
    assert template(torch.ones(8, device=device)).tolist() == [2] * 8


@pytest.mark.parametrize("directive", ["include_next", "import", "embed"])
def test_no_directive_reads_a_file_that_is_not_in_the_key(directive, declared, tmp_path, device):
    (tmp_path / "helper.cuh").write_text(HELPER)
    path = declared(f'#{directive} "{tmp_path}/helper.cuh"\n{KERNEL}')
    with pytest.raises(warpfit.Error, match=re.escape(f"#{directive} would read a file")):
        warpfit.Template(path)(torch.ones(8, device=device))


@pytest.mark.skipif(not (ROOT / "build" / "outside").exists(), reason="needs ./run build")
class TestOutside:
    @pytest.fixture(autouse=True)
    def _packages(self, monkeypatch):
        monkeypatch.setenv("CPATH", outside.include_path(ROOT / "build"))

    @pytest.mark.parametrize("name", outside.KERNELS)
    def test_it_compiles_with_no_edit(self, name):
        kernel = outside.KERNELS[name]
        tensors = kernel.tensors(*[64] * len(kernel.sizes))
        before = warpfit.stats()["compiles"]
        compile_for_hopper(outside.DECLARATIONS / f"{name}.cu", *tensors.values())
        assert warpfit.stats()["compiles"] == before + 1

    @pytest.mark.parametrize(
        "name", ["unpack", *(pytest.param(x, marks=pytest.mark.gpu) for x in ("wkv", "rmsnorm"))]
    )
    def test_it_is_right(self, name, launches):
        kernel, template = (
            outside.KERNELS[name],
            warpfit.Template(outside.DECLARATIONS / f"{name}.cu"),
        )
        tensors = kernel.tensors(*(3, 37, 1056)[-len(kernel.sizes) :])
        outside.assert_right(kernel, tensors, partial(template, **tensors))
        assert launches() == 1

    def test_cute_compiles(self, declared):
        helper = """
            #include <cute/tensor.hpp>
            __device__ float f(float x) {
              using namespace cute;
              Tensor held = make_tensor<float>(Shape<_1, _2>{});
              fill(held, x);
              static_assert(size(held) == 2);
              return held(0, 0) + held(0, 1);
            }"""
        x = torch.ones(8)
        before = warpfit.stats()["compiles"]
        compile_for_hopper(declared(f"{helper}\n{KERNEL}"), x, x)
        assert warpfit.stats()["compiles"] == before + 1
