"""`warpfit inspect`, and what a profiler is shown."""

import json
import os
import re
import subprocess
import sys

import pytest
import torch
from manual import ROOT

from warpfit import _native
from warpfit._core import runtime
from warpfit._tools.cli import main

# WORK is what makes a configuration slow, and the kernel does not compile with 3 or get 0 right.
SPIN = """
#pragma warpfit in      x[n]: f32
#pragma warpfit out     y[n]: f32
#pragma warpfit scalar  gain: f32
#pragma warpfit work    flops(7 * n)
#pragma warpfit tune    WORK = 3000, 1, 3, 0, 9000
#pragma warpfit launch  grid(n) block(1)
__global__ void spin(const float* x, float* y, float gain) {
  static_assert(WORK != 3, "three is unlucky");
  volatile float value = x[blockIdx.x];
  for (int i = 0; i < WORK; ++i) value = value * gain;
  if (WORK != 0) y[blockIdx.x] = value;
}
"""
SHARED = """
#pragma warpfit in      x[n]: f32
#pragma warpfit out     y[n]: f32
#pragma warpfit tune    KIB = 1, 100
#pragma warpfit tune    RESIDENT = 1, 8
#pragma warpfit launch  grid(1) block(256) shared(KIB * 1024) occupancy(RESIDENT)
__global__ void hold(const volatile float* x, volatile float* y) {
  __shared__ volatile float fixed[256];
  float held[64];
#pragma unroll
  for (int i = 0; i < 64; ++i) held[i] = x[i];
  fixed[threadIdx.x] = held[0];
  __syncthreads();
#pragma unroll
  for (int i = 0; i < 64; ++i) y[i] = held[63 - i] + fixed[i];
}
"""
KEY = "rows~64 COLS=96 Elem=bf16"


@pytest.fixture
def saved(tmp_path):
    def save(source, name="mine.cu"):
        (tmp_path / name).write_text(source)
        return str(tmp_path / name)

    return save


@pytest.fixture
def inspect(capsys):
    def run(*arguments):
        assert main(["inspect", *arguments, "--json"]) == 0
        found = json.loads(capsys.readouterr().out)
        return found, {each["configuration"]: each for each in found["candidates"]}

    return run


def test_each_candidate_has_its_time_or_the_reason_that_it_lost(saved, inspect):
    found, rows = inspect(saved(SPIN.replace("3000, 1,", "3000, 300,")), "n=500")
    assert (found["key"], found["sizes"], found["stored_winner"]) == ("n~256", "n=500", None)
    assert list(rows) == ["WORK=3000", "WORK=300", "WORK=3", "WORK=0", "WORK=9000"]
    assert "three is unlucky" in rows["WORK=3"]["loss"]
    assert rows["WORK=3"]["seconds"] == 0
    assert rows["WORK=0"]["loss"].startswith("wrong: ")
    assert [text for text, row in rows.items() if row["loss"] is None] == [found["winner"]]
    seconds = rows[found["winner"]]["seconds"]
    assert (found["bytes"], found["flops"]) == (4000, 3500)
    assert found["flops_per_second"] == pytest.approx(3500 / seconds)


def test_registers_spills_and_occupancy_need_no_gpu(saved, inspect):
    found, rows = inspect(saved(SHARED), "n=64", "--arch", "sm_90")
    assert (found["winner"], found["bytes_per_second"]) == (None, None)
    free, tight, large = (rows[f"KIB={k} RESIDENT={r}"] for k, r in ((1, 1), (1, 8), (100, 1)))
    assert 64 < free["registers"] <= 80
    assert (free["spilled_bytes"], free["shared_bytes"], free["occupancy"]) == (0, 2048, 3 / 8)
    assert (tight["registers"], tight["occupancy"]) == (32, 1)
    assert tight["spilled_bytes"] >= 4 * 32
    assert (large["shared_bytes"], large["occupancy"]) == (101 * 1024, 2 / 8)


def test_it_takes_the_key_of_a_stored_winner_and_leaves_that_alone(tmp_path, inspect, device):
    tuner = runtime.create(tmp_path, mode=runtime.TUNE, tune_seconds=float("inf"))
    x = torch.ones(9, 1 + 96, device=device)[:, 1:].contiguous()
    with runtime.replaced_by(tuner):
        runtime.builtin("rms_norm")(x, None, torch.empty_like(x))

        def winners():
            return [x for x in _native.inspect_cache(bytes(tmp_path)) if x["kind"] == "winner"]

        (stored,) = winners()
        found, _ = inspect("rms_norm", stored["call"])
        assert (found["key"], found["stored_winner"]) == (stored["call"], stored["configuration"])
        inspect("rms_norm", "rows=1 COLS=8 Elem=f32")
        assert winners() == [stored]


def test_an_alignment_in_the_key(inspect):
    found, rows = inspect("rms_norm", KEY, "aligned(x)=2", "--arch", "sm_90")
    assert "aligned(x)=2" in found["key"]
    assert all(text.startswith("VEC=2") for text in rows)


def test_a_generated_template_goes_by_its_name(inspect):
    runtime.shared().generated(
        [("hold_0123.cu", SHARED.replace("1, 100", "1").replace("1, 8", "1"))]
    )
    assert list(inspect("hold_0123", "n=64", "--arch", "sm_80")[1]) == ["KIB=1 RESIDENT=1"]


def test_the_code_and_the_plot(saved, tmp_path, capsys):
    path, options = saved(SHARED), ["--code", str(tmp_path), "--plot", str(tmp_path / "plot.svg")]
    options += ["--configuration", "RESIDENT=8 KIB=1"]
    assert main(["inspect", path, "n=64", "--arch", "sm_90", *options]) == 0
    assert re.search(r"KIB=100 RESIDENT=1 +\d+ +0 B +103,424 B +25%", capsys.readouterr().out)
    assert (tmp_path / "mine.cu").read_text() == SHARED
    assert "int RESIDENT = 8;" in (tmp_path / "mine.specialized.cu").read_text()
    assert ".entry wf_hold" in (tmp_path / "mine.ptx").read_text()
    line = SHARED.splitlines().index("  __syncthreads();") + 1
    assert re.search(rf'mine\.cu", line {line}\n.*BAR\.SYNC', (tmp_path / "mine.sass").read_text())
    assert "32 registers, 100% occupancy" in (tmp_path / "plot.svg").read_text()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["rms_nrm"], "'rms_nrm' is no .cu file and no built-in"),
        (["nowhere.cu"], "nowhere.cu: there is no readable file"),
        (["rms_norm", "rows=4", "Elem=f32"], "it needs a value for 'COLS'"),
        (["rms_norm", KEY, "4096"], "'4096' is not like rows~4096"),
        (["rms_norm", KEY, "Weight=bf16"], "'Weight' means nothing here"),
        (["rms_norm", KEY, "rows=many"], "'rows' must be one whole number"),
        (["rms_norm", KEY, "--arch", "hopper"], "'hopper' is not an architecture"),
        (["_gemm", "rows=8 cols=8 depth=8 Elem=bf16", "--arch", "sm_80"], "Hopper"),
        (["rms_norm", KEY, "--configuration", "VEC=8"], "it needs --code"),
    ],
)
def test_a_wrong_command_is_explained(arguments, message, capsys):
    assert main(["inspect", *arguments]) == 1
    assert message in capsys.readouterr().err


@pytest.mark.gpu
def test_the_share_of_the_cards_peaks(inspect):
    found, rows = inspect("rms_norm", "rows=8192 COLS=4096 Elem=bf16")
    assert 1e11 < found["peak_bytes"] < 2e13 < found["peak_flops"] < 5e15
    assert found["share_of_bandwidth"] == pytest.approx(
        found["bytes_per_second"] / found["peak_bytes"]
    )
    assert rows[found["winner"]]["registers"] > 0


LISTENER = """
#define NVTX_NO_IMPL
#include <nvtx3/nvToolsExt.h>
#include <stdio.h>

static int push(nvtxDomainHandle_t, const nvtxEventAttributes_t* event) {
  return fprintf(stderr, "push %s\\n", event->message.ascii);
}
static int pop(nvtxDomainHandle_t) { return fprintf(stderr, "pop\\n"); }

extern "C" int InitializeInjectionNvtx2(NvtxGetExportTableFunc_t tables) {
  NvtxFunctionTable table;
  unsigned size;
  ((const NvtxExportTableCallbacks*)tables(NVTX_ETID_CALLBACKS))
      ->GetModuleFunctionTable(NVTX_CB_MODULE_CORE2, &table, &size);
  *table[NVTX_CBID_CORE2_DomainRangePushEx] = (NvtxFunctionPointer)push;
  *table[NVTX_CBID_CORE2_DomainRangePop] = (NvtxFunctionPointer)pop;
  return 1;
}
"""
THREE_CALLS = """
import sys, numpy, warpfit
mish = warpfit.Template(sys.argv[1])
for _ in range(3):
    mish(numpy.ones(8, "float32"))
"""


def three_calls(tmp_path, **environment):
    environment = os.environ | {"WARPFIT_CACHE": str(tmp_path / "cache"), **environment}
    command = sys.executable, "-c", THREE_CALLS, ROOT / "examples" / "mish.cu"
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(done.stderr)
    return done.stderr


def test_a_profiler_sees_compiles_searches_and_every_call(tmp_path):
    (source := tmp_path / "listener.cpp").write_text(LISTENER)
    folders = [f"-I{os.fsdecode(x)}/../include" for x in runtime.nvrtc_folders().split(b":")]
    subprocess.run(
        ["c++", "-shared", "-fPIC", *folders, source, "-o", tmp_path / "listener.so"], check=True
    )
    log = three_calls(
        tmp_path, NVTX_INJECTION64_PATH=str(tmp_path / "listener.so"), WARPFIT_MODE="tune"
    )
    ranges = re.findall(r"^push (.*)", log, re.MULTILINE)
    assert ranges[:3] == ["compile mish.cu", "tune mish (n~4 Elem=f32)", "compile mish.cu"]
    assert [re.sub(r"\d{4}", "N", text) for text in ranges[3:]] == ["mish THREADS=1 TILE=N"] * 3
    assert log.count("pop\n") == len(ranges)


def test_kernels_with_line_information_are_kept_apart_but_not_asked_of_a_bundle(tmp_path):
    def kernels():
        return len(_native.inspect_cache(bytes(tmp_path / "cache")))

    three_calls(tmp_path)
    three_calls(tmp_path, WARPFIT_LINEINFO="1", WARPFIT_MODE="frozen")
    assert kernels() == 1
    three_calls(tmp_path, WARPFIT_LINEINFO="1")
    assert kernels() == 2
