"""Recording, prewarming and frozen replicas, through the commands that an operator types."""

import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import tiny_models
import torch
from kernel_spy import templates_in
from replicas import COMMAND, MODEL_JOB, replica, run

import warpfit.ops
from warpfit import _native
from warpfit._core import runtime as _runtime
from warpfit._core.errors import FrozenError
from warpfit._tools.cli import main
from warpfit._tools.prewarm.listener import Line, listening
from warpfit._tools.prewarm.ranges import Shape, stretched

VERSION_1 = Path(__file__).parents[2] / "cpp" / "deploy" / "version-1"
FROZEN = 3
SAY_IF_TRACED = "print(json.dumps('warpfit._trace.tracer' in sys.modules))"

OWN_TEMPLATE_JOB = """
import json, sys, warpfit
try:
    import cupy as arrays
except ImportError:
    import numpy as arrays
scale = warpfit.Template(sys.argv[1])
for size in map(int, sys.argv[2:]):
    assert scale(arrays.ones(size, "float32"), 3.0).sum() == 3 * size
print(json.dumps(warpfit.stats()))
"""

# It goes through a step as an H100 would, but only looks for each kernel that it would launch.
HOPPER_JOB = """
import json, sys, pytest, torch, transformers, warpfit.auto
from imitated_cards import imitate
from kernel_spy import spying
from warpfit._compile import store
from warpfit._core import runtime
from warpfit._ops import attention, contests, gemm
from warpfit._ops.boundaries import Boundaries

class Finder:
    def __init__(self, name):
        self.name, self.compile = name, frozen.builtin(name).compile

    def __call__(self, *values):
        self.compile(values, "sm_90")
        launched.add(self.name)

imitate((9, 0), pytest.MonkeyPatch())
contests.DEVICE_TYPES, gemm._ONE_WAVE = ("cpu",), 0
store.load = lambda _: []  # The bundle's programs are for a CPU, so a GPU traces its own.
frozen, launched = runtime.shared(), set()
config = transformers.AutoConfig.from_pretrained(sys.argv[1])
model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
with spying(None):
    runtime.shared().builtin = Finder
    for shape in (2, 2048), (2, 4096):  # They cut attention's heads into different shares.
        hidden = model.model(torch.zeros(shape, dtype=torch.int64), use_cache=False)[0]
        hidden.backward(hidden.detach())
    q, k = (torch.empty(1, n, 8192, 128, dtype=torch.bfloat16, requires_grad=True) for n in (16, 4))
    samples = Boundaries([4000, 4192], q.device)
    attention.packed_attention(q, k, k, 0.1, None, samples).sum().backward()
print(json.dumps([sorted(launched), [each.serves for each in contests._standings.values()]]))
"""

COMPILED_JOB = """
import time, torch, warpfit
from warpfit._codegen import autotune
from warpfit._core import ledger
device = "cuda" if torch.cuda.is_available() else "cpu"
autotune.TIMED_DEVICE_TYPES = (device,)

class Slowed(autotune.Script):
    def __init__(self, steps, *args, **kwargs):
        super().__init__(steps, *args, **kwargs)
        self.pause = 0.02 * (len(steps) == 1)

    def load(self, device):
        run = super().load(device)
        return lambda inputs: (time.sleep(self.pause), run(inputs))[1]

autotune.Script = Slowed
a = torch.randn(8, 8, device=device)
for function, dynamic in (lambda a: (a @ a).relu(), False), (lambda a: a.sin().sum(0), True):
    compiled = torch.compile(function, backend="warpfit", dynamic=dynamic)
    torch.testing.assert_close(compiled(a), function(a))
print([entry.detail for entry in ledger.entries()])
"""


@pytest.fixture
def here(tmp_path, monkeypatch):
    """A folder with spaces in its name, a template in it, and a cold cache."""
    folder = tmp_path / "my größe job"
    folder.mkdir()
    shutil.copy(VERSION_1 / "scale.cu", folder)
    monkeypatch.setenv("WARPFIT_CACHE", str(folder / "cache"))
    monkeypatch.setenv("WARPFIT_MODE", "tune")
    return folder


@pytest.fixture
def cache(capsys):
    def command(*arguments, status=0):
        assert main(["cache", *map(str, arguments), "--json"]) == status
        return json.loads(capsys.readouterr().out)

    return command


def test_a_recorded_job_runs_frozen_and_a_miss_gives_its_line(here):
    job = sys.executable, "-c", OWN_TEMPLATE_JOB, here / "scale.cu"
    workload, bundle = here / "work.toml", here / "kernels.wfb"
    prewarm = *COMMAND, "prewarm", workload, "--template", here / "scale.cu", "-o", bundle
    run(*job, "5", "1000", WARPFIT_RECORD=str(workload), WARPFIT_MODE="default")
    assert "tuning 2/2" in run(*prewarm).stderr

    served = run(*job, "6", "1025", **replica(bundle))
    stats = json.loads(served.stdout)
    assert (stats["launches"], stats["compiles"], stats["tunes"]) == (2, 0, 0)
    assert not served.stderr

    # Every bucket of this template has the same default, which is in the bundle.
    (here / "scale.cu").write_text((VERSION_1 / "scale.cu").read_text() + "// Changed.\n")
    missed = run(*job, "70", status=1, **replica(bundle)).stderr
    assert "FrozenError" in missed
    workload.write_text(missed.splitlines()[-1])
    run(*prewarm)
    run(*job, "70", **replica(bundle))


def test_a_wrong_path_to_nvrtc_is_named_with_its_variable(here):
    workload = VERSION_1 / "work.toml"
    prewarm = *COMMAND, "prewarm", workload, "--template", here / "scale.cu", "--arch", "sm_90"
    done = run(*prewarm, "-o", here / "kernels.wfb", status=1, WARPFIT_NVRTC="/nonexistent")
    assert "WARPFIT_NVRTC names no NVRTC that can be used: /nonexistent" in done.stderr


def test_a_bundle_for_another_gpu_is_a_miss_that_names_this_device(here, device, cache):
    (here / "work.toml").write_text('activation.a = { n = [1, 5000], Elem = "f32" }')
    archs = ["sm_75", "sm_120"]
    if device.type == "cuda" and "sm_{}{}".format(*torch.cuda.get_device_capability()) in archs:
        archs = ["sm_80", "sm_90"]
    bundle = here / "kernels.wfb"
    prewarm = *COMMAND, "prewarm", here / "work.toml", "--arch", ",".join(archs), "-o", bundle
    run(*prewarm, CUDA_VISIBLE_DEVICES="")
    held = cache("list", bundle)
    assert (held["kernels"], held["winners"], held["targets"]) == (2, 0, sorted(archs))

    kernel = _native.Runtime(bundles=str(bundle), mode=FROZEN).builtin("activation")
    x = torch.ones(100, device=device)
    for arch in archs:
        kernel.compile((x,), arch)  # Frozen, so this only finds what such a GPU would load.
    with pytest.raises(FrozenError, match=r"on .+ \(.+\)\. Prewarm for that device"):
        kernel(x, torch.empty_like(x))


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
def test_an_interrupted_prewarm_keeps_its_work(here, cache, ending):
    lines = (f'glu.{n} = {{ rows = 4, COLS = {8 * n}, Elem = "f32" }}\n' for n in range(1, 1000))
    (here / "work.toml").write_text("".join(lines))
    command = [*COMMAND, "prewarm", here / "work.toml", "-o", here / "kernels.wfb"]
    command[:0] = "env", "--default-signal=INT"  # A shell's background jobs ignore it.
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        while not list(here.glob("cache/records/*")):
            with pytest.raises(subprocess.TimeoutExpired):
                process.wait(0.05)
        process.send_signal(ending)
        assert "Traceback" not in process.stderr.read()
    assert process.returncode == (130 if ending == signal.SIGINT else -ending)
    assert not (here / "kernels.wfb").exists()
    assert 0 < cache("verify")["kernels"] < 999


@pytest.mark.parametrize(
    "family",
    [
        tiny_models.FAMILIES[0],
        *(pytest.param(family, marks=pytest.mark.slow) for family in tiny_models.FAMILIES[1:]),
    ],
)
def test_a_model_trains_and_generates_frozen_from_its_config_alone(here, family):
    tiny_models.config(family).save_pretrained(here / "model")
    bundle = here / "kernels.wfb"
    ranges = "--tokens", "1-200", "--batch", "1-3"
    run(*COMMAND, "prewarm", here / "model", *ranges, "-o", bundle, WARPFIT_MODE="default")
    served = run(sys.executable, "-c", MODEL_JOB + SAY_IF_TRACED, here / "model", **replica(bundle))
    stats, traced = map(json.loads, served.stdout.splitlines())
    # Another family may call a layer in a way that the short runs of `prewarm` do not.
    assert not traced or family != tiny_models.FAMILIES[0]
    assert stats["compiles"] == 0
    assert stats["disk_hits"] >= 10
    assert "runs as stock" not in served.stderr


@pytest.mark.slow
@pytest.mark.skipif(tiny_models.IS_VERSION_4, reason="its experts are not stacked")
def test_so_does_a_mixture_of_experts(here):
    sizes = {"num_experts": 16, "num_experts_per_tok": 4, "moe_intermediate_size": 32}
    tiny_models.config("qwen3-30b-a3b", **sizes, dtype="bfloat16").save_pretrained(here / "model")
    bundle, ranges = here / "kernels.wfb", ("--tokens", "1-200", "--batch", "1-3")
    run(*COMMAND, "prewarm", here / "model", *ranges, "-o", bundle, WARPFIT_MODE="default")
    served = run(
        sys.executable, "-c", MODEL_JOB + "warpfit.report()", here / "model", **replica(bundle)
    )
    assert json.loads(served.stdout.splitlines()[0])["compiles"] == 0
    assert "experts" in served.stdout
    assert "runs as stock" not in served.stderr


@pytest.mark.slow
def test_a_models_bundle_has_hoppers_templates_and_other_cards_do_without(here):
    widths = {"hidden_size": 2048, "intermediate_size": 2560, "head_dim": 128}
    heads = {"num_attention_heads": 16, "num_key_value_heads": 4, "num_hidden_layers": 1}
    tiny_models.config("llama-3.1-8b", **widths, **heads).save_pretrained(here / "model")
    workload, bundle = here / "work.toml", here / "kernels.wfb"
    options = "--use", "train", "--tokens", "2048-4096", "--batch", "2", "--arch", "sm_80,sm_90"
    prewarm = *COMMAND, "prewarm", here / "model", *options, "--save-workload", workload
    assert "left out" not in run(*prewarm, "-o", bundle, CUDA_VISIBLE_DEVICES="").stderr

    helpers = {"PYTHONPATH": str(Path(__file__).parents[1])}
    served = run(sys.executable, "-c", HOPPER_JOB, here / "model", **replica(bundle), **helpers)
    launched, kinds_serve = json.loads(served.stdout)
    assert {*templates_in("gemm"), "_attention", "_attention_backward"} <= set(launched)
    assert all(kinds_serve)
    lines = workload.read_text().splitlines()
    assert {"glu", "glu_backward"} <= {line.partition(".")[0] for line in lines}

    for_ampere = *COMMAND, "prewarm", workload, "--arch", "sm_80", "-o", bundle
    assert "lines for other architectures" in run(*for_ampere).stderr
    workload.write_text(next(line for line in lines if line.startswith("_gemm.")))
    assert "requires another architecture than sm_80" in run(*for_ampere, status=1).stderr


@pytest.mark.slow
def test_a_models_workload_has_the_sampler_and_hoppers_products_for_its_batches(here):
    tiny_models.config("llama-3.1-8b", dtype="bfloat16").save_pretrained(here / "model")
    options = "--use", "generate", "--tokens", "8-16", "--batch", "1-40", "--arch", "sm_90"
    files = "--save-workload", here / "work.toml", "-o", here / "kernels.wfb"
    run(*COMMAND, "prewarm", here / "model", *options, *files, CUDA_VISIBLE_DEVICES="")
    workload = pytest.importorskip("tomllib").loads((here / "work.toml").read_text())
    products = {(line["SAMPLES"], *line["batch"]) for line in workload["_skinny_gemm"].values()}
    assert products == {(32, 9, 32), (64, 33, 40)}
    assert len(workload["_sample"]) == 2
    assert "_prologue" in workload


def test_a_replica_of_a_recorded_model_does_not_trace(here, cache):
    tiny_models.config(tiny_models.FAMILIES[0]).save_pretrained(here / "model")
    job = sys.executable, "-c", MODEL_JOB + SAY_IF_TRACED, here / "model"
    workload, bundles = here / "work.toml", [here / "prewarmed.wfb", here / "merged.wfb"]
    recorded = run(*job, WARPFIT_RECORD=str(workload), WARPFIT_MODE="default")
    stats, traced = map(json.loads, recorded.stdout.splitlines())
    assert traced
    run(*COMMAND, "prewarm", workload, "-o", bundles[0], WARPFIT_MODE="default")
    cache("merge", here / "cache", "-o", bundles[1])
    assert cache("verify", bundles[0])["programs"] == cache("verify", bundles[1])["programs"] > 0
    served, traced = map(json.loads, run(*job, **replica(bundles[0])).stdout.splitlines())
    assert (served["launches"], traced) == (stats["launches"], False)


def test_a_replica_has_the_generated_templates_and_verdicts_of_its_job(here, cache):
    """The library is made to win, where an untimed product of this size takes the template."""
    job = sys.executable, "-c", COMPILED_JOB
    workload, bundle = here / "work.toml", here / "kernels.wfb"
    recorded = run(*job, WARPFIT_RECORD=str(workload))
    assert "1 library call" in recorded.stdout
    run(*COMMAND, "prewarm", workload, "-o", bundle, WARPFIT_MODE="default")
    (verdict,) = (
        each
        for each in cache("show", bundle, "--name", "fused_")["records"]
        if each["kind"] == "verdict"
    )
    assert verdict["data"] == "library"
    assert run(*job, **replica(bundle)).stdout == recorded.stdout


def test_a_workload_names_a_template_that_the_first_release_generated(filled, here, cache, capsys):
    """That release kept it as a file, beside its header and its verdict."""
    name = f"fused_{'long_' * 10}0123456789ab"
    (filled / "generated").mkdir(mode=0o700)
    (filled / "generated" / f"{name}.cu").write_text('#include "fused_all_0.cuh"\n')
    shutil.copy(here / "scale.cu", filled / "generated" / "fused_all_0.cuh")
    (filled / "generated" / f"{name}_01234567.winner").write_text("library")
    (here / "work.toml").write_text(f"{name[:64]}.a = {{ n = 5 }}")
    run(*COMMAND, "prewarm", here / "work.toml", "-o", here / "kernels.wfb")
    frozen = _native.Runtime(bundles=str(here / "kernels.wfb"), mode=FROZEN)
    x = torch.ones(5, device="cuda" if torch.cuda.is_available() else "cpu")
    frozen.open(os.fsencode(filled / "generated" / f"{name}.cu"))(x, torch.empty_like(x))

    merged = cache("merge", filled, "-o", here / "all.wfb")
    assert (merged["sources"], merged["verdicts"]) == (2, 1)
    for owner in _native.Runtime(), _native.Runtime(bundles=str(here / "all.wfb"), mode=FROZEN):
        assert owner.verdict(f"{name}_01234567") == "library"
    assert main(["cache", "show", "--name", name]) == 0
    assert capsys.readouterr().out == f"// verdict {name}_01234567\nlibrary\n"
    assert main(["cache", "show", "--name", "absent"]) == 1


def test_a_step_that_is_tuned_for_a_graph_can_be_listened_to():
    """Only a GPU's decoding step is, and without this its kernels would miss from the bundle."""
    with listening() as heard, _runtime.tuned_at_once():
        warpfit.ops.silu(torch.empty(8))
    assert {line.template for line in heard} == {"activation"}


def test_each_dimension_is_stretched_by_what_it_follows():
    def lines_of(shape):
        rows = (shape.batch * shape.tokens * 4, shape.batch * 4)
        return {
            *(Line("norm", (("rows", str(each)), ("COLS", "64"))) for each in rows),
            Line("rope", (("batch", str(shape.batch)), ("tokens", str(shape.tokens)), ("n", "9"))),
            Line("cross_entropy", (("rows", str(shape.batch * shape.tokens)),)),
        }

    assert stretched(lines_of, Shape(3, 100), Shape(8, 1000)) == {
        Line("norm", (("rows", "[12, 32000]"), ("COLS", "64"))),
        Line("rope", (("batch", "[3, 8]"), ("tokens", "[100, 1000]"), ("n", "[9, 9]"))),
        Line("cross_entropy", (("rows", "[1, 8000]"),)),
    }


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["absent.toml"], "there is no file or folder 'absent.toml'"),
        (["Qwen/Qwen3-4B"], "A model is not downloaded"),
        (["scale.cu"], "scale.cu:7:"),
        (["scale.cu", "--tokens", "8"], "--tokens is for a Transformers folder"),
        (["scale.cu", "--template", "absent.cu"], "absent.cu: there is no readable file"),
    ],
)
def test_prewarm_names_the_cause_of_a_mistake(here, monkeypatch, capsys, arguments, cause):
    monkeypatch.chdir(here)
    assert main(["prewarm", *arguments, "-o", "kernels.wfb"]) == 1
    assert cause in capsys.readouterr().err


@pytest.fixture
def filled(here):
    (here / "cache" / "records").mkdir(mode=0o700, parents=True)
    for record in (VERSION_1 / "cache" / "records").iterdir():
        shutil.copy(record, here / "cache" / "records")
    return here / "cache"


def test_list_shows_the_winner_its_time_and_its_gain(filled, cache, capsys):
    (winner,) = (record for record in cache("list")["records"] if record["kind"] == "winner")
    assert winner["configuration"] == "ITEMS=1024"
    assert winner["gain"] == winner["default_seconds"] / winner["seconds"]
    assert main(["cache", "list"]) == 0
    shown = " ".join(capsys.readouterr().out.split())
    assert "n~1024 ITEMS=1024 0.3 us 1.15x 3 kernels and 1 winner," in shown


def test_verify_finds_damage_and_prune_removes_it(filled, cache):
    assert cache("verify")["problems"] == []
    damaged = next(filled.glob("records/*.wfwinner"))
    damaged.write_bytes(damaged.read_bytes()[:-1])
    (problem,) = cache("verify", status=1)["problems"]
    assert damaged.name in problem
    assert cache("prune")["removed"] == 1
    assert cache("verify")["kernels"] == 3
    assert 0 < cache("prune", "--mib", "0.01")["kernels"] < 3


def test_a_merged_folder_is_the_same_bundle(filled, here, cache):
    assert cache("merge", filled, "-o", here / "all.wfb")["kernels"] == 3
    assert (here / "all.wfb").read_bytes() == (VERSION_1 / "kernels.wfb").read_bytes()


def test_clear_removes_records_and_programs_and_nothing_else(filled, cache):
    (filled / "programs").mkdir()
    (filled / "generated").mkdir()
    generated = [f"generated/fused_add_0.{end}" for end in ("cu", "cuh", "winner")]
    for name in "programs/" + "a" * 32, *generated, "programs/mine.py", "notes.txt":
        (filled / name).write_text("text")
    assert cache("clear")["removed"] == 6  # The two sources count, but no verdict says "text".
    assert {path.name for path in filled.rglob("*") if path.is_file()} == {"mine.py", "notes.txt"}


def test_a_cache_that_was_never_used_is_empty_but_a_wrong_path_is_an_error(here, cache, capsys):
    for action in "list", "verify", "prune", "clear":
        assert cache(action)["kernels"] == 0
        assert main(["cache", action, str(here / "absent")]) == 1
        assert "absent" in capsys.readouterr().err


def test_a_folder_of_other_things_does_not_pass_for_an_empty_cache(here, cache, capsys):
    for action in ["list"], ["verify"], ["prune"], ["clear"], ["merge", "-o", here / "all.wfb"]:
        assert main(["cache", *map(str, action), str(here)]) == 1
        assert "job is not a cache folder" in capsys.readouterr().err
    assert not (here / "all.wfb").exists()

    # A frozen replica keeps programs, and no kernel.
    program = here / "replica" / "programs" / ("a" * 32)
    program.parent.mkdir(parents=True)
    program.touch()
    assert cache("clear", here / "replica")["removed"] == 0
    assert not program.exists()


def test_the_cap_comes_from_the_environment(here, monkeypatch, device):
    (here / "cache" / "records").mkdir(mode=0o700, parents=True)
    for number in range(3):
        (here / "cache" / "records" / f"{number:032x}.wfkernel").write_bytes(bytes(1 << 19))
    monkeypatch.setenv("WARPFIT_CACHE_MIB", "1")
    runtime = _native.Runtime(nvrtc_dirs=_runtime.nvrtc_folders())
    x = torch.ones(8, device=device)
    runtime.open(os.fsencode(here / "scale.cu"))(x, torch.empty_like(x))
    assert 1 << 19 < sum(path.stat().st_size for path in here.glob("cache/records/*")) < 1 << 20

    monkeypatch.setenv("WARPFIT_CACHE_MIB", "1G")
    with pytest.raises(ValueError, match="WARPFIT_CACHE_MIB is '1G'"):
        _native.Runtime()
