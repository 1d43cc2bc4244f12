"""`warpfit.Template`, and what a whole process sees of tuning and the cache."""

import json
import os
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from manual import snippet

import warpfit
from warpfit import _native
from warpfit._core import runtime

SCALE = snippet("templates.md", "void scale")

ACCUMULATE = """
#pragma warpfit inout   total[n]: f32
#pragma warpfit in      step[n]: f32 optional
#pragma warpfit out     before[n]: f32
#pragma warpfit out     sign[n]: i32
#pragma warpfit tune    THREADS = 32, 64, 128
#pragma warpfit launch  grid(ceil_div(n, THREADS)) block(THREADS)

__global__ void accumulate(float* total, const float* step, float* before, int* sign, i64 n) {
  const i64 i = blockIdx.x * THREADS + threadIdx.x;
  if (i >= n) return;
  before[i] = total[i];
  total[i] += HAS_STEP ? step[i] : 1;
  sign[i] = total[i] < 0 ? -1 : 1;
}
"""


@pytest.fixture
def template(tmp_path):
    def load(source):
        path = tmp_path / "my kernel.cu"
        path.write_text(source)
        return warpfit.Template(path)

    return load


def run_python(code, tmp_path, **environment):
    """The JSON that a new process prints, in the tuning mode and with the test's own cache."""
    settings = os.environ | {"WARPFIT_MODE": "tune", "WARPFIT_CACHE": str(tmp_path / "cache")}
    done = subprocess.run(
        [sys.executable, "-c", code],
        cwd=tmp_path,
        env=settings | environment,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_guides_example(template, device, dtype, launches):
    x = torch.randn(3, 5000, device=device, dtype=dtype)
    scale = template(SCALE)
    assert scale.configuration(x, 2) == ""
    assert torch.equal(scale(x, factor=2.0), 2 * x)
    assert torch.equal(pickle.loads(pickle.dumps(scale))(x.T, 4), 4 * x.T)
    assert scale.configuration(x, 2).startswith("THREADS=")
    assert launches() == 2


def test_outputs_are_allocated_or_taken_by_name(template, device):
    total = torch.tensor([-3.0, 2.0], device=device)
    mine = torch.empty_like(total)
    before, sign = template(ACCUMULATE)(total, before=mine)
    assert before is mine
    assert (total.tolist(), before.tolist(), sign.tolist()) == ([-2, 3], [-3, 2], [-1, 1])
    assert sign.dtype == torch.int32


def test_autograd_notices_a_write_in_place(template, device):
    total = torch.ones(2, device=device)
    product = (total * torch.ones_like(total, requires_grad=True)).sum()
    template(ACCUMULATE)(total)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.backward()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda f, x: f(x), "'factor' must be a number"),
        (lambda f, x: f(x, "2"), "'factor' must be a number, but got str"),
        (lambda f, x: f([1.0], 2), "'x' must be a tensor, but got list"),
        (lambda f, x: f(x, 2, 3), r"takes \(x, factor\)"),
        (lambda f, x: f(x, 2, factor=3), "two values for 'factor'"),
        (lambda f, x: f(x, facter=3), "no argument 'facter'"),
        (lambda f, x: f(x, 2, y=x[1:]), r"'y' has shape \[3\]"),
        (lambda f, x: f(x[:2], 2, y=x[::2]), "'y' has shape .* must be dense"),
    ],
)
def test_a_bad_call_names_its_cause(call, message, template, device):
    with pytest.raises((TypeError, ValueError), match=message):
        call(template(SCALE), torch.ones(4, device=device))


def test_a_bad_file_names_its_line(template, device, tmp_path):
    with pytest.raises(warpfit.Error, match=r"absent\.cu"):
        warpfit.Template(tmp_path / "absent.cu")
    with pytest.raises(warpfit.Error, match=r"my kernel\.cu:3: "):
        template(SCALE.replace("scalar ", "scaler "))
    with pytest.raises(warpfit.Error, match=r"my_kernel\.cu[:(]11.*fictor"):
        template(SCALE.replace("factor *", "fictor *"))(torch.ones(4, device=device), 2)


def test_a_pending_negation_is_read_and_never_written(template, device):
    z = torch.tensor([[1 + 2j], [3 - 4j]], device=device)
    scale = template(SCALE)
    for x in z.conj().imag, z[0].conj().imag, torch._neg_view(z.real.contiguous()):
        assert x.is_neg()
        assert torch.equal(scale(x, 2), x * 2)
        with pytest.raises(TypeError, match="'y' must be free of a pending negation"):
            scale(x, 2, y=x)
    assert warpfit.ops.rms_norm(z.conj().imag).round().tolist() == [[-1], [1]]


def test_ctrl_c_ends_a_search(tmp_path):
    counts = ", ".join(map(str, range(1, 1001)))
    (tmp_path / "many.cu").write_text(ACCUMULATE.replace("32, 64, 128", counts))
    code = """
import json, signal, threading, time, numpy, warpfit
from warpfit._core import runtime as _runtime
signal.signal(signal.SIGINT, signal.default_int_handler)
def interrupt():
    while _runtime.counters()["compiles"] < 2:
        time.sleep(0.01)
    signal.raise_signal(signal.SIGINT)
threading.Thread(target=interrupt, daemon=True).start()
try:
    warpfit.Template("many.cu")(numpy.zeros(64, "f4"))
except KeyboardInterrupt:
    print(json.dumps(_runtime.counters()))
"""
    counters = run_python(code, tmp_path, WARPFIT_TUNE_SECONDS="inf", OMP_NUM_THREADS="1")
    assert counters["tunes"] == 0
    assert counters["compiles"] < 500


def test_nvrtc_takes_a_file_whose_name_looks_like_an_option(tmp_path):
    path = tmp_path / "-o $(x).cu"
    path.write_text((Path(__file__).parents[3] / "examples" / "axpy.cu").read_text())
    compiler = _native.Runtime(cache_dir="", nvrtc_dirs=runtime.nvrtc_folders())
    compiler.open(os.fsencode(path)).compile((torch.ones(4), torch.ones(4), 2.0), "sm_90")
    assert compiler.stats()["compiles"] == 1


def test_a_first_call_tunes_and_a_second_process_only_loads(device, tmp_path):
    (tmp_path / "accumulate.cu").write_text(ACCUMULATE)
    code = f"""
import json, torch, warpfit
accumulate = warpfit.Template("accumulate.cu")
totals = [torch.zeros(n, device="{device}") for n in (1024, 1025, *range(800, 3000, 7))]
for total in totals:
    accumulate(total)
print(json.dumps(warpfit.stats() | {{"values": torch.cat(totals).unique().tolist()}}))
"""
    cold, warm = (run_python(code, tmp_path) for _ in range(2))
    assert (cold["tunes"], cold["compiles"], cold["values"]) == (1, 3, [1])
    assert (warm["tunes"], warm["compiles"], warm["disk_hits"], warm["values"]) == (0, 0, 1, [1])


def test_import_starts_nothing_and_needs_no_triton(device, tmp_path):
    code = f"""
import json, os, sys, threading
sys.modules["triton"] = None
import torch
threads = len(os.listdir("/proc/self/task"))
import warpfit.auto
assert len(os.listdir("/proc/self/task")) == threads
if os.fork():
    sys.exit(os.waitstatus_to_exitcode(os.wait()[1]))
x, results = torch.ones(2, 8, device="{device}"), []
thread = threading.Thread(target=lambda: results.append(warpfit.ops.rms_norm(x, eps=3.0)))
thread.start()
thread.join()
print(json.dumps([results[0].unique().tolist(), warpfit.stats()["launches"]]), flush=True)
os._exit(0)
"""
    assert run_python(code, tmp_path, WARPFIT_MODE="default") == [[0.5], 1]
