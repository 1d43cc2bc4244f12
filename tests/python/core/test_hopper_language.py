"""Tensor maps, pipelines, wgmma and f8 in a user's template, and what emulation catches in one."""

import os
import re

import pytest
import torch
from hopper import random
from manual import ROOT, snippet

import warpfit
from warpfit import _native
from warpfit._core import runtime

EXAMPLE = (ROOT / "examples" / "wgmma.cu").read_text()


@pytest.fixture
def template(hopper, tmp_path):
    def opened(source):
        (path := tmp_path / "own.cu").write_text(source)
        return warpfit.Template(path)

    return opened


def operands(device, depth=456):
    like = torch.empty(0, dtype=torch.bfloat16, device=device)
    return random(130, depth, like=like), random(70, depth + 8, like=like)[:, 8:]


def test_the_example_follows_its_tensors_from_call_to_call(template, hopper):
    multiply = template(EXAMPLE)
    for a, b in [operands(hopper) for _ in range(3)]:
        torch.testing.assert_close(multiply(a, b), a.float() @ b.float().T, rtol=1e-4, atol=1e-4)


WAIT = "      wgmma_wait(sums);\n"
RELEASE = "      shared.pipeline.release(slot);\n"
FAULTS = {
    "a parity that never turns": ("wait(slot)", "wait({slot.stage, 0})", "wrong phase|deadlock"),
    "the other parity": ("wait(slot)", "wait({slot.stage, !slot.parity})", "wrong phase"),
    "no wait for the load": ("shared.pipeline.wait(slot);", "", "wrong phase"),
    "an early release": (WAIT + RELEASE, RELEASE + WAIT, "early release"),
    "no release": (RELEASE, "", "deadlock"),
    "too few arrivals": ("init(8)", "init(4)", "wrong phase|deadlock|race"),
    "too many bytes": ("+ sizeof(shared.b[0])", "+ 2 * sizeof(shared.b[0])", "a count of bytes"),
    "no barrier after init": ("publish_mbarriers();", "", "before its init"),
    "no wait for the product": (WAIT, "", "early release"),
    "no commit": ("wgmma_commit();", "", "without having waited for its wgmma"),
    "a map by value": ("const auto& a_map", "auto a_map", "by reference"),
    "a misaligned box": ("{top, k}", "{top, k + 1}", "multiple of 16 bytes"),
}


@pytest.mark.parametrize(("right", "wrong", "message"), FAULTS.values(), ids=FAULTS)
def test_emulation_catches(right, wrong, message, template):
    assert EXAMPLE.count(right) == 1
    with pytest.raises(warpfit.Error, match=message):
        template(EXAMPLE.replace(right, wrong))(*operands("cpu"))


def test_a_box_must_fit_its_tile(template):
    with pytest.raises(warpfit.Error, match="must be swizzled matrices that fit"):
        template(EXAMPLE.replace("a box(128, 64)", "a box(128, 32)"))(*operands("cpu"))


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("c box(128, 64)", "'c' is not a tensor argument"),
        ("a box(64)", "a size for each of the 2 axes"),
        ("a box(rows, 64)", "must be known when compiling"),
        ("a box(512, 64)", "sizes from 1 to 256"),
        ("a box(128, 24) swizzled", "32, 64 or 128 bytes"),
        ("a box(128, 4)", "a multiple of 16 bytes"),
    ],
)
def test_a_map_that_cannot_be_is_refused(line, message, template):
    with pytest.raises(warpfit.Error, match=message):
        template(EXAMPLE.replace("a box(128, 64) swizzled", line))(*operands("cpu"))


def test_rows_that_tma_cannot_read_are_refused(template):
    with pytest.raises(warpfit.Error, match=r"steps of 16 bytes.*aligned\(a\)=4"):
        template(EXAMPLE)(*operands("cpu", depth=12))


def compile_for(arch, source, values, folder):
    (path := folder / "own.cu").write_text(source)
    compiler = _native.Runtime(cache_dir="", nvrtc_dirs=runtime.nvrtc_folders())
    compiler.open(os.fsencode(path)).compile(values, arch)
    assert compiler.stats()["compiles"] == 1


COPY = snippet("templates.md", "store_box")


@pytest.mark.parametrize("dtype", [torch.float32, torch.int16, torch.float8_e4m3fn], ids=str)
@pytest.mark.parametrize("spelt_out", [False, True])
def test_the_manuals_copy(dtype, spelt_out, template, hopper, tmp_path):
    source = '#include "lib/f8.cuh"\n' + COPY
    source = re.sub(r"launch +", r"launch copy(from, to) ", source) if spelt_out else source
    x = torch.randint(16, (37, 112), device=hopper).to(dtype)[:, 16:]
    y = template(source)(x)
    assert torch.equal(y.float(), x.float())
    compile_for("sm_90", source, (x, y), tmp_path)
    with pytest.raises(warpfit.Error, match="TMA needs Hopper"):
        compile_for("sm_80", source, (x, y), tmp_path)


def test_emulation_catches_a_store_that_is_not_waited_for(template):
    with pytest.raises(warpfit.Error, match="without having waited for its TMA stores"):
        template(COPY.replace("wait_for_stores();", ""))(torch.ones(4, 32))


CONVERT = """
#pragma warpfit in      x[n]: From
#pragma warpfit inout   y[n]: To
#pragma warpfit tune    THREADS = 256, 128
#pragma warpfit launch  grid(ceil_div(n, THREADS)) block(THREADS)
#include "lib/f8.cuh"

__global__ void convert(const From* x, To* y, i64 n) {
  if (const i64 i = blockIdx.x * THREADS + threadIdx.x; i < n) y[i] = To(float(x[i]));
}
"""


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2], ids=str)
def test_f8_has_pytorchs_values_and_saturates(dtype, template, hopper, tmp_path):
    convert, most = template(CONVERT), torch.finfo(dtype).max
    every = torch.arange(256, dtype=torch.uint8, device=hopper).view(dtype)
    convert(every, wide := torch.empty(256, device=hopper))
    torch.testing.assert_close(wide, every.float(), rtol=0, atol=0, equal_nan=True)

    # Every tie is among the f16, and their neighbours in f32 lie on either side of it.
    x = torch.arange(-(2**15), 2**15, 8, dtype=torch.int16, device=hopper).view(torch.half).float()
    x = torch.cat([x, x.nextafter(2 * x), x.nextafter(0 * x)])
    convert(x, narrow := torch.empty_like(x, dtype=dtype))
    expected = x.clamp(-most, most).to(dtype).float()
    torch.testing.assert_close(narrow.float(), expected, rtol=0, atol=0, equal_nan=True)
    for arch in ("sm_80", "sm_89"):
        compile_for(arch, CONVERT, (x, narrow), tmp_path)


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2], ids=str)
def test_f8_data_is_invented_in_its_range(dtype, hopper, tmp_path):
    (path := tmp_path / "own.cu").write_text(CONVERT)
    own = _native.Runtime(cache_dir="", nvrtc_dirs=runtime.nvrtc_folders(), mode=1, emulate=True)
    x, y = torch.zeros(4096, device=hopper).to(dtype), torch.zeros(4096, device=hopper)
    kernel = own.open(os.fsencode(path))
    sides = {"run_template": lambda: kernel(x, y), "counts_host_time": True}
    sides |= dict.fromkeys(("run_library", "check_library"), lambda: y.copy_(x))
    assert kernel.contest((x, y), "f8", **sides) in ("template", "library")
    assert -0.5 <= y.min() < -0.4 < 0.4 < y.max() <= 0.5
