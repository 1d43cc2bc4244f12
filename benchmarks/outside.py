"""Measures three other projects' kernels, tuned by warpfit, beside nvcc's build of them.

nvcc builds each file with its authors' flags, and it is launched with their block sizes. Both
builds are first held to PyTorch's result. The times are the GPU's, from a cold L2.
"""

import ctypes
import os
import subprocess
import sysconfig
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils import cpp_extension

import warpfit
from benchmarks.harness import Harness, Task
from benchmarks.kernel_time import cold_microseconds
from benchmarks.machine import DEVICE, HAS_GPU
from benchmarks.rows import Row
from benchmarks.turns import Turn

DECLARATIONS = Path(__file__).parents[1] / "examples" / "outside"
_CUTLASS = "cutlass_library/source"


def include_path(build: Path) -> str:
    """Returns CPATH for the packages, which `./run` has installed into the build folder."""
    folders = "", f"{_CUTLASS}/include", f"{_CUTLASS}/tools/util/include"
    return os.pathsep.join(str(build.resolve() / "outside" / folder) for folder in folders)


class Kernel(NamedTuple):
    """Describes one of them. Its tensors are in the order of its declaration."""

    sizes: tuple[int, ...]
    tensors: Callable[..., dict[str, Tensor]]
    reference: Callable[..., dict[str, Tensor]]  # of the tensors that it writes
    flags: str  # its authors'
    launcher: str  # which takes the tensors as `p` and the sizes as `n`, and launches as they do


def _wkv_tensors(batch: int, tokens: int, channels: int) -> dict[str, Tensor]:
    k, v, y = torch.randn(3, batch, tokens, channels, device=DEVICE).half()
    state = torch.rand(3, batch, channels, device=DEVICE)
    decay, bonus = torch.rand(2, channels, device=DEVICE)
    states = {"numerator": state[0], "denominator": state[1] + 1, "exponent": state[2]}
    return {"decay": -decay, "bonus": bonus, "k": k, "v": v, "y": y, **states}


def _wkv(decay: Tensor, bonus: Tensor, k: Tensor, v: Tensor, **given: Tensor) -> dict[str, Tensor]:
    """In float64 the sums need no running exponent."""
    scale = given["exponent"].double().exp()
    above, below, outputs = given["numerator"] * scale, given["denominator"] * scale, []
    for key, value in zip(k.double().unbind(1), v.double().unbind(1), strict=True):
        own = (bonus + key).exp()
        outputs.append((above + own * value) / (below + own))
        above, below = decay.exp() * above + key.exp() * value, decay.exp() * below + key.exp()
    return {"y": torch.stack(outputs, 1).half()}


def _unpack_tensors(count: int) -> dict[str, Tensor]:
    packed = torch.randint(256, (count,), dtype=torch.uint8, device=DEVICE)
    return {"packed": packed, "nibbles": packed.new_zeros(2, count)}


def _norm_tensors(rows: int, cols: int) -> dict[str, Tensor]:
    x, y = torch.randn(2, rows, cols, device=DEVICE).half()
    return {"x": x, "weight": torch.randn(cols, device=DEVICE).half(), "y": y}


def _norm(x: Tensor, weight: Tensor, **_: Tensor) -> dict[str, Tensor]:
    return {"y": torch.rms_norm(x.float(), weight.shape, weight.float(), 1e-5).half()}


KERNELS = {
    "wkv": Kernel(
        (8, 1024, 2560),
        _wkv_tensors,
        _wkv,
        "--use_fast_math --extra-device-vectorization",
        """#include <rwkv/cuda/operators.cu>
        extern "C" void launch(void** p, const int* n) {
          cuda_wkv_forward(n[0], n[1], n[2], (float*)p[0], (float*)p[1], (fp16*)p[2], (fp16*)p[3],
                           (fp16*)p[4], (float*)p[5], (float*)p[6], (float*)p[7]);
        }""",
    ),
    "unpack": Kernel(
        (4096 * 14336 // 2,),
        _unpack_tensors,
        lambda packed, **_: {"nibbles": torch.stack([packed & 15, packed >> 4])},
        "--use_fast_math",
        """#include <optimum/quanto/library/extensions/cuda/unpack.cu>
        extern "C" void launch(unsigned char** p, const int* n) {
          unpack_4bit_kernel<<<cdiv(n[0], BLOCK_SIZE), BLOCK_SIZE>>>(p[0], p[1], n[0]);
        }""",
    ),
    "rmsnorm": Kernel(
        (4096, 4096),
        _norm_tensors,
        _norm,
        "",
        """#include <iostream>
        #include <cutlass/util/device_rmsnorm.h>
        extern "C" void launch(cutlass::half_t** p, const int* n) {
          const cutlass::layout::RowMajor rows(n[1]);
          cutlass::rmsnorm<cutlass::half_t>({n[0], n[1]}, {p[2], rows}, {p[0], rows},
                                            {p[1], rows}, nullptr);
        }""",
    ),
}


def assert_right(kernel: Kernel, tensors: dict[str, Tensor], launch: Callable[[], object]) -> None:
    """Launches once, and holds what is written to PyTorch's result."""
    expected = kernel.reference(**tensors)
    for name in expected:
        tensors[name].fill_(77)
    launch()
    for name, right in expected.items():
        torch.testing.assert_close(tensors[name], right, atol=2e-3, rtol=2e-3)


def _built_by_nvcc(kernel: Kernel, folder: Path) -> ctypes.CDLL:
    (source := folder / "launcher.cu").write_text(kernel.launcher)
    libraries = Path(torch.__file__).parent / "lib"
    command = [
        *(Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin", "nvcc"), source),
        *f"-O3 -std=c++17 -arch={'native' if HAS_GPU else 'sm_90'} {kernel.flags}".split(),
        *(f"-I{each}" for each in cpp_extension.include_paths()),
        *("-I", sysconfig.get_path("include"), f"-L{libraries}"),
        *("-lc10", "-lc10_cuda", "-ltorch_cpu", "-shared", "-Xcompiler=-fPIC"),
    ]
    subprocess.run([*map(str, command), "-o", source.with_suffix(".so")], check=True)
    return ctypes.CDLL(str(source.with_suffix(".so")))


def _measure(harness: Harness, name: str, turn: Turn) -> Iterator[Row]:
    turn.reserve(2)
    kernel = KERNELS[name]
    sizes = [min(size, 64) for size in kernel.sizes] if harness.is_tiny else kernel.sizes
    tensors, template = kernel.tensors(*sizes), warpfit.Template(DECLARATIONS / f"{name}.cu")
    addresses = (ctypes.c_void_p * len(tensors))(*(x.data_ptr() for x in tensors.values()))
    library = _built_by_nvcc(kernel, Path(harness.new_folder()))
    launches: dict[str, Callable[[], object]] = {
        "nvcc": partial(library.launch, addresses, (ctypes.c_int * len(sizes))(*sizes)),
        "warpfit": partial(template, **tensors),
    }
    if not HAS_GPU:  # The build is all that can be rehearsed.
        return
    with turn.alone():
        for launch in launches.values():
            assert_right(kernel, tensors, launch)
        times = {stack: cold_microseconds(launch) for stack, launch in launches.items()}
    yield {
        **{"part": "outside kernel", "case": name, "shape": list(sizes)},
        **{"winner": template.configuration(**tensors), "us": times},
    }


def run(harness: Harness) -> None:
    environment = harness.tuned_in_full() | {"CPATH": include_path(harness.build)}
    names = harness.cases_among(KERNELS)
    harness.run_in_turns([Task(x, partial(_measure, harness, x), environment) for x in names])
