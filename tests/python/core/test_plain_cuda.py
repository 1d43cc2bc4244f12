"""Files that were written for nvcc: CUDA's headers, flags, and kernels of any form."""

import os
import re

import pytest
import torch
from manual import snippet

import warpfit
from warpfit import _native
from warpfit._core import runtime
from warpfit._tools.cli import main

HEAD = """\
#pragma warpfit nvcc
#pragma warpfit in     x[n]: T
#pragma warpfit out    y[n]: T
#pragma warpfit tune   THREADS = 64
"""
LAUNCH = "#pragma warpfit launch grid(1) block(THREADS)\n"


def kernel(includes, body):
    lines = "".join(f"#include <{name}>\n" for name in includes.split())
    head = "__global__ void run(const T* x, T* y) {\n  const int i = threadIdx.x;"
    return f"{HEAD}{LAUNCH}{lines}{head}\n  {body}\n}}\n"


# The headers, the body of a kernel on 64 elements, its dtype, and what it computes.
WITH_HEADERS = {
    "fp16": ("cuda_runtime.h cuda_fp16.h", "y[i] = __hmul(x[i], x[i]);", torch.half, torch.square),
    "bf16": (
        "cstdint cuda_bf16.h",
        "using bf16 = __nv_bfloat16; const bf16 a = x[i]; y[i] = __float2bfloat16(2 * float(a));",
        torch.bfloat16,
        lambda x: 2 * x,
    ),
    "fp8": (
        "cuda_fp8.h",
        "y[i] = float(__nv_fp8_e4m3(x[i]));",
        torch.float,
        lambda x: x.to(torch.float8_e4m3fn).float(),
    ),
    "libcu++": (
        "cstdint cfloat climits cmath limits type_traits cuda/std/cstdint cuda/std/cmath",
        "static_assert(std::is_same_v<std::int64_t, cuda::std::int64_t>);"
        "y[i] = std::fmin(x[i], std::numeric_limits<T>::epsilon());",
        torch.float,
        lambda x: x.clamp(max=torch.finfo().eps),
    ),
    "cooperative groups": (
        "cooperative_groups.h cooperative_groups/reduce.h",
        "namespace cg = cooperative_groups;"
        "y[i] = cg::reduce(cg::tiled_partition<32>(cg::this_thread_block()), x[i], cg::plus<T>());",
        torch.float,
        lambda x: x.view(2, 32).sum(1).repeat_interleave(32),
    ),
    "cub": (
        "cub/cub.cuh",
        "using Scan = cub::BlockScan<T, THREADS>; __shared__ Scan::TempStorage storage;"
        "Scan(storage).InclusiveSum(x[i], y[i]);",
        torch.float,
        lambda x: x.cumsum(0),
    ),
}


@pytest.fixture
def write(tmp_path):
    def write(source, name="run.cu"):
        (path := tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(source)
        return path

    return write


@pytest.fixture
def compiler(tmp_path):
    return _native.Runtime(cache_dir=str(tmp_path / "cache"), nvrtc_dirs=runtime.nvrtc_folders())


def compile_for_hopper(compiler, path, dtype=torch.float):
    x = torch.empty(64, dtype=dtype)
    compiler.open(os.fsencode(path)).compile((x, x), "sm_90")
    return compiler.stats()["compiles"]


def with_headers(name, write):
    """PyTorch's wheels bring some of CUDA's headers, and a toolkit or two more wheels the rest."""
    headers, body, dtype, formula = WITH_HEADERS[name]
    try:
        warpfit.Template(write(kernel("cuda/std/cstdint", "")))
    except warpfit.Error as error:
        if "cannot find <cuda/std/cstdint>" not in str(error):
            raise
        if name not in ("fp16", "bf16", "fp8"):
            pytest.skip("needs nvidia-cuda-cccl")
    return write(kernel(headers, body)), dtype, formula


@pytest.mark.parametrize("name", WITH_HEADERS)
def test_cudas_headers_compile(name, write, compiler):
    path, dtype, _ = with_headers(name, write)
    assert compile_for_hopper(compiler, path, dtype) == 1


@pytest.mark.gpu
@pytest.mark.parametrize("name", WITH_HEADERS)
def test_cudas_headers_give_the_right_values(name, write):
    path, dtype, formula = with_headers(name, write)
    x = torch.arange(-20, 44, device="cuda").to(dtype) / 4
    assert torch.equal(warpfit.Template(path)(x), formula(x))


def test_the_cpu_says_that_it_cannot_run_most_of_cudas_headers(write):
    path, dtype, _ = with_headers("fp8", write)
    with pytest.raises(warpfit.Error, match=r"cuda_fp8\.h.* is for GPUs") as refusal:
        warpfit.Template(path)(torch.ones(64, dtype=dtype))
    assert "__nv_fp8_e4m3" not in str(refusal.value)


IN_PAIRS = """
    const auto* pairs = reinterpret_cast<const PAIR*>(x);
    const PAIR a = pairs[i / 2], b = __floats2WORD2_rn(0.3f, -1.7f);
    PAIR sum = __hfma2(a, a, b) + __hmax2(a, b) * a;
    sum -= __habs2(__shfl_xor_sync(~0u, a, 2));
    T own = i % 2 ? __high2WORD(sum) : sum.x;
    own /= T(3);
    y[i] = __hgt(x[i], T(0.f)) ? own : __float2WORD(__WORD22float2(a).y) - hsqrt(-x[i]);"""


@pytest.mark.parametrize(
    ("dtype", "header", "pair", "word"),
    [
        (torch.half, "cuda_fp16.h", "half2", "half"),
        (torch.bfloat16, "cuda_bf16.h", "__nv_bfloat162", "bfloat16"),
    ],
)
def test_cudas_16_bit_types_run_in_emulation(dtype, header, pair, word, write, compiler):
    path = write(kernel(header, IN_PAIRS.replace("PAIR", pair).replace("WORD", word)))
    x = torch.randn(64, generator=torch.Generator().manual_seed(0)).to(dtype)
    b, y = x.new_tensor([0.3, -1.7]).repeat(32), torch.empty_like(x)
    runtime.create(emulate=True).open(os.fsencode(path))(x, y)
    total = (x.double() ** 2 + b).to(dtype) + x.maximum(b) * x - x[torch.arange(64) ^ 2].abs()
    assert torch.equal(y, torch.where(x > 0, total / 3, x[torch.arange(64) | 1] - (-x).sqrt()))
    assert compile_for_hopper(compiler, path, dtype) == 1


def test_a_fused_multiply_add_in_16_bits_rounds_once(write, device):
    path = write(kernel("cuda_bf16.h", "y[i] = __hfma(x[i], x[i], T(0x1p-30f));"))
    x = torch.full((64,), 1.0625, dtype=torch.bfloat16, device=device)
    assert warpfit.Template(path)(x)[0] == 1.1328125


def test_the_standard_headers_serve_both_compilers(write, compiler, device):
    headers = "cstdint stddef.h climits cfloat cmath cassert cstdio cuda_runtime.h"
    body = """
        static_assert(sizeof(std::uint16_t) == 2 && INT32_MIN == INT_MIN && FLT_MAX < INFINITY);
        using i64 = long;  // The name is free.
        assert(x != NULL && !std::isnan(x[i]));
        y[std::size_t(i)] = std::fmax(std::sqrt(x[i]) * float(M_PI), -INFINITY);"""
    path, x = write(kernel(headers, body)), torch.rand(64, device=device)
    torch.testing.assert_close(warpfit.Template(path)(x), x.sqrt() * torch.pi)
    assert compile_for_hopper(compiler, path) == 1


PACKAGE = """
#pragma once
#define STANDARD(name) <name>
#include STANDARD(cstdint)
#include "detail/factor.cuh"

namespace their::ops {
template <typename T>
struct Params {
  const T* input;
  int32_t count;
};

template <typename T, int BLOCK>
__global__ void __launch_bounds__(BLOCK) scale(T* __restrict__ y, const T* x, int64_t n) {
  for (int64_t i = threadIdx.x; i < n; i += BLOCK) y[i] = x[i] * kFactor * GAIN;
}

template <typename T>
static __global__ void shift(const Params<T> p, void* output, const int N) {
  if (threadIdx.x < p.count) static_cast<T*>(output)[threadIdx.x] = p.input[threadIdx.x] + N;
}
}
"""


@pytest.fixture
def package(write):
    write(PACKAGE, "include/their/ops.cuh")
    write("__constant__ float kFactor = 3;", "include/their/detail/factor.cuh")

    def declare(launch, flags="-I ../include -DGAIN=2"):
        head = HEAD.replace("nvcc", f'nvcc "{flags}"')
        line = f"#pragma warpfit launch {launch} grid(1) block(THREADS)\n"
        return write(f"{head}{line}#include <their/ops.cuh>\n", "mine/declared.cu")

    return declare


@pytest.mark.parametrize(
    ("launch", "formula"),
    [
        ("their::ops::scale<T, THREADS>", lambda x: 6 * x),
        ("their::ops::scale<T, THREADS>(y, x, n)", lambda x: 6 * x),
        ("their::ops::shift(their::ops::Params<T>{x, int(n)}, y, THREADS)", lambda x: x + 64),
    ],
    ids=["by name", "by place", "a struct"],
)
def test_another_projects_kernel_needs_no_edit(launch, formula, package, compiler, device):
    path, x = package(launch), torch.arange(50.0, device=device)
    assert torch.equal(warpfit.Template(path)(x), formula(x))
    assert compile_for_hopper(compiler, path) == 1


def test_the_manuals_declaration(package, write, compiler, device):
    path = write(snippet("templates.md", "their::ops::scale"), "mine/declared.cu")
    assert warpfit.Template(path)(torch.ones(2, device=device)).tolist() == [6, 6]
    assert compile_for_hopper(compiler, path) == 1


def test_lists_and_strides_work_in_a_file_for_nvcc(write, device):
    source = """
        #pragma warpfit nvcc
        #pragma warpfit in     x[rows, 2]: f32 strided
        #pragma warpfit inout  totals[n]: f32 list
        #pragma warpfit launch add(totals + block, x.row(1)) grid(n) block(1)
        struct Strided;
        __global__ void add(float* to, const float* from) { *to += *from; }"""
    x, totals = torch.arange(8.0, device=device).view(2, 4), torch.ones(3, device=device)
    warpfit.Template(write(source))(x[:, :2], [totals[:1], totals[1:]])
    assert totals.tolist() == [5, 5, 5]


def test_cpath_names_more_folders(package, tmp_path, monkeypatch, device):
    path = package("their::ops::scale<T, THREADS>", "-DGAIN")
    with pytest.raises(warpfit.Error, match=r"declared\.cu:6: cannot find <their/ops\.cuh>"):
        warpfit.Template(path)
    monkeypatch.setenv("CPATH", f"/nonexistent:{tmp_path / 'include'}")
    assert warpfit.Template(path)(torch.ones(2, device=device)).tolist() == [3, 3]


def test_headers_and_flags_are_in_the_key_and_their_folders_are_not(
    package, write, compiler, tmp_path, monkeypatch
):
    def compiles(folder, flags="-DGAIN --ftz=false"):
        monkeypatch.setenv("CPATH", str(tmp_path / folder))
        return compile_for_hopper(compiler, package("their::ops::scale<T, THREADS>", flags))

    assert compiles("include") == 1
    (tmp_path / "include").rename(tmp_path / "moved")
    assert compiles("moved") == 1
    assert compiles("moved", "-DGAIN --fmad=true") == 2
    write("__constant__ float kFactor = 4;", "moved/their/detail/factor.cuh")
    assert compiles("moved") == 3


@pytest.mark.parametrize(
    ("launch", "flags", "reason"),
    [
        ("their::ops::scale", "-arch=sm_80", "declared.cu:1: the flag '-arch=sm_80' is not one of"),
        ("their::ops::scale", "-I", "-I needs a value"),
        ("their::ops::scale<T", "-I../include", "declared.cu:5: expected '>'"),
        ("their::ops::shift<T>", "-I../include", "the kernel's parameter 'p' is not in"),
        ("their::ops::shift<T>(x)", "-I../include -DGAIN", "declared.cu:5"),
    ],
)
def test_a_wrong_line_is_named(launch, flags, reason, package):
    with pytest.raises(warpfit.Error, match=re.escape(reason)):
        warpfit.Template(package(launch, flags))(torch.ones(2))


def test_restrict_has_the_effect_that_it_has_for_nvcc(write, tmp_path):
    body = "for (int i = threadIdx.x; i < 256; i += THREADS) y[i] = 2 * x[i];"
    text = f"{HEAD}{LAUNCH}__global__ void run(const T* __restrict__ x, T* y) {{ {body} }}\n"
    code = tmp_path / "code"
    command = "inspect", write(text), "n=256", "T=f32", "--arch", "sm_90", "--code", code
    assert main([*map(str, command)]) == 0
    (ptx,) = code.glob("*.ptx")
    assert set(re.findall(r"ld\.global(\.nc)?", ptx.read_text())) == {".nc"}
