"""`warpfit optimize`, from a file or a folder to its report and its delivery."""

import json
import re
import subprocess
import sys
import xml.etree.ElementTree as ElementTree

import pytest
import tiny_models
import torch
from torch import nn

from warpfit._compile.export import optimize as export
from warpfit._tools import accuracy
from warpfit._tools.cli import main
from warpfit._tools.optimize import meters, profiling, views
from warpfit._tools.optimize.meters import Measurement
from warpfit._tools.optimize.problem import Inputs
from warpfit._tools.optimize.report import Report
from warpfit._tools.optimize.validation import Validation

CPU = torch.device("cpu")
PROGRAM = """
import torch
from torch import nn

class Model(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(3, channels, 3), nn.BatchNorm2d(channels)
        self.bias = nn.Parameter(torch.randn(channels, 1, 1))

    def forward(self, x):
        y = self.norm(self.conv(x))
        return (y.clamp(max=0.5) + self.bias) * 2

def get_inputs():
    return [torch.randn(4, 3, 8, 8)]

def get_init_inputs():
    return [6]
"""
SMALL = PROGRAM.replace("self.norm(self.conv(x))", "x.repeat(1, 2, 1, 1)")

USER = """
import sys, torch, warpfit, fused_my_model
sys.path.append("..")
model = __import__("my model").Model(6).to(fused_my_model.DEVICE)
x = torch.randn(4, 3, 8, 8, device=fused_my_model.DEVICE)
with torch.no_grad():
    torch.testing.assert_close(fused_my_model.optimized(model)(x), model(x), atol=1e-2, rtol=1e-2)
assert warpfit.stats()["launches"] and not warpfit.stats()["compiles"]
"""


@pytest.fixture
def optimize(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())

    def run(program, *options, status=0):
        source = tmp_path / "my model.py" if isinstance(program, str) else program
        if isinstance(program, str):
            source.write_text(program)
        quickly = "--seconds", "0.01", "--report", "found"
        compiling = [] if "compile" in options else ["--no-compile"]
        options = [each for each in options if each != "compile"]
        assert main(["optimize", str(source), *quickly, *compiling, *options]) == status
        found = tmp_path / "found.json"
        return json.loads(found.read_text()) if found.exists() else None

    return run


def test_from_a_file_to_a_module_that_compiles_nothing(optimize, tmp_path, capsys, monkeypatch):
    report = optimize(PROGRAM, "-o", "out")
    regions = {each["module"]: each for each in report["regions"]}
    assert regions["conv (Conv2d)"]["ops"] == ["convolution"]
    assert regions["Model"]["ops"] == ["clamp", "add", "mul"]
    shares = [each["share"] for each in report["regions"]]
    assert (sum(shares), shares) == (pytest.approx(1), sorted(shares, reverse=True))
    assert report["validation"]["passed"]
    assert report["validation"]["against"] == "float64"
    assert [each["stack"] for each in report["measurements"]] == ["stock", "warpfit"]
    assert report["verdict"] in capsys.readouterr().out

    page = (tmp_path / "found.html").read_text()
    assert not re.search(r"https?:|src=|href=|<script", page)
    chart = ElementTree.fromstring(re.search("<svg.*?</svg>", page)[0])
    stock, ours = (float(bar.get("width")) for bar in chart.iter("rect"))
    shorter, longer = sorted((stock, ours))
    ratio = report["speedup"] if stock < ours else 1 / report["speedup"]
    assert shorter == pytest.approx(max(longer * ratio, 1), abs=0.1)  # No bar is under a pixel.

    kernels = {step["name"] for step in report["steps"] if step["is_generated"]}
    assert kernels
    assert kernels == {path.stem for path in tmp_path.glob("out/*.cu")}
    moved = (tmp_path / "out").rename(tmp_path / "moved")
    monkeypatch.setenv("WARPFIT_CACHE", str(tmp_path / "empty"))
    monkeypatch.setenv("WARPFIT_BUNDLES", str(moved / "fused_my_model.wfb"))
    monkeypatch.setenv("WARPFIT_MODE", "frozen")
    subprocess.run([sys.executable, "-c", USER], cwd=moved, check=True, timeout=300)


@pytest.mark.slow
def test_a_transformers_folder(optimize, tmp_path):
    tiny_models.model("qwen3-4b").save_pretrained(tmp_path / "qwen")
    report = optimize(tmp_path / "qwen" / "config.json", "--tokens", "9", "-o", "out")
    assert report["inputs"] == "int64[1, 9]"
    calls = {each["module"]: each["calls"] for each in report["regions"]}
    assert calls["model.layers.*.mlp.up_proj (Linear)"] == 2
    assert report["validation"]["passed"]


@pytest.mark.slow
def test_beside_torch_compile(optimize):
    measured = {each["stack"]: each for each in optimize(SMALL, "compile")["measurements"]}
    assert measured["torch.compile"]["seconds"] > 0


def test_a_peer_that_cannot_run_is_named(optimize, monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda *_, **__: __import__("no_triton"))
    report = optimize(SMALL, "compile")
    assert "no_triton" in report["measurements"][1]["failure"]
    assert report["speedup"]


@pytest.mark.parametrize("fault", ["result", "buffer"])
def test_a_wrong_model_is_neither_measured_nor_delivered(fault, optimize, monkeypatch, tmp_path):
    right = export.Optimized.__call__

    def wrong(optimized, x):
        optimized.model.norm.running_mean.add_(fault == "buffer")
        return right(optimized, x) * (1.01 if fault == "result" else 1)

    monkeypatch.setattr(export.Optimized, "__call__", wrong)
    report = optimize(SMALL, "-o", "out", status=1)
    assert "failed validation" in report["verdict"]
    assert report["speedup"] is None
    assert not list(tmp_path.glob("out/*"))


def test_a_model_that_cannot_be_traced_is_still_profiled(optimize):
    report = optimize(SMALL.replace("* 2", "* (2 if y.sum() > 0 else 3)"))
    assert report["verdict"].startswith("Nothing got faster: what Model does depends on the values")
    assert report["regions"]


def test_numbers_that_a_model_draws_in_any_mode_are_the_same_for_both(optimize):
    report = optimize(SMALL.replace("* 2", "* torch.rand_like(y)"))
    assert (report["validation"]["passed"], report["validation"]["against"]) == (True, "stock")


@pytest.mark.parametrize(
    "draw",
    [
        "random.uniform(1, 2)",
        "random.SystemRandom().uniform(1, 2)",
        "(1 + (numpy.random.rand() < 0.2))",
        "(1 + (self.own.random() < 0.2))",
    ],
)
def test_a_draw_on_the_host_is_not_frozen(draw, optimize, tmp_path):
    program = SMALL.replace("self.bias =", "self.own = random.Random(0); self.bias =")
    report = optimize(
        "import numpy, random" + program.replace("* 2", f"* {draw}"), "-o", "out", status=1
    )
    assert "own runs differ" in report["validation"]["cause"]
    assert not list(tmp_path.glob("out/*"))


def test_layerdrop_on_the_host_is_turned_off(optimize):
    program = SMALL.replace("* 2", "* (1 + (random.random() < 0.01 and self.training))")
    report = optimize("import random" + program)
    assert (report["mode"], report["validation"]["passed"]) == ("eval", True)


def test_inputs_with_gaps_and_state_that_is_replaced(optimize):
    program = SMALL.replace("8, 8)]", "8, 16)[..., ::2]]")
    program = program.replace("self.bias =", "self.mean = torch.ones(()); self.bias =")
    program = program.replace("return (y", "self.mean = self.mean + y.mean(); return (y")
    report = optimize(program.replace("* 2", "* self.mean"), "-o", "out")
    assert (report["validation"]["passed"], report["validation"]["against"]) == (True, "float64")


def test_a_large_result_is_compared_in_pieces(monkeypatch):
    exact = torch.randn(300, 1000, dtype=torch.float64)
    stock, wrong = exact.float(), exact.float()
    wrong[211, 7] += 1
    whole, found = accuracy.distance(wrong, exact, stock), []
    monkeypatch.setattr(accuracy, "_PIECE", 4096)
    peak = meters._peak_on_cpu(lambda: found.append(accuracy.distance(wrong, exact, stock)))
    assert (found[0].place, found[0].error) == ((211, 7), pytest.approx(whole.error))
    assert peak < stock.nbytes / 4


def test_the_report_outlives_a_delivery_that_fails(optimize):
    program = SMALL.replace("return (y", "return Pair(y, (y").replace("* 2", "* 2)")
    program += "Pair = __import__('collections').namedtuple('Pair', 'first second')"
    report = optimize(program, "-o", "out", status=1)
    assert report["speedup"]
    assert "could not be delivered: its results are of a class" in report["notes"][0]


def test_dropout_is_switched_off(optimize):
    report = optimize(SMALL.replace("y.clamp", "torch.dropout(y, 0.5, self.training).clamp"))
    assert report["validation"]["passed"]
    assert "eval mode" in report["notes"][0]


@pytest.mark.parametrize(
    ("program", "message"),
    [
        (PROGRAM.replace("get_inputs", "inputs"), "but lacks get_inputs"),
        (PROGRAM.replace("[6]", "[]"), "Model(*get_init_inputs()) raised TypeError"),
        (PROGRAM.replace("(4, 3,", "(4, 5,"), "the model's forward pass raised RuntimeError"),
        ("1 +", "raised SyntaxError"),
    ],
    ids=["convention", "constructor", "forward", "syntax"],
)
def test_bad_programs(program, message, optimize, capsys):
    assert optimize(program, status=1) is None
    assert message in capsys.readouterr().err


def test_a_slower_result_is_called_so_and_names_stay_text():
    times = [Measurement("stock", 1.0), Measurement("warpfit", 2.0)]
    region = profiling.Region("<b>[red]", ["mul"], 1, 1.0, 1.0)
    report = Report("<i>.py", "the CPU", "", {}, [region], [], "", Validation(True, ""), times)
    assert report.verdict == "Nothing got faster: warpfit runs at 0.50x stock's speed."
    assert not re.search("<[bi]>", views.as_html(report))


def test_memory_is_the_most_that_is_alive_at_once(device):
    def work():
        for _ in range(3):
            torch.ones(1024, device=device) + 1.0

    assert 8192 <= meters.Meter("", device).steady(work, 0.001).peak_bytes < 8300


def test_a_regions_ops_are_those_between_two_parts():
    class Two(nn.Sequential):
        def forward(self, x):
            return self[0](x.exp()).view(-1).sum()

    regions = profiling.rank(Two(nn.ReLU()), Inputs((torch.ones(2, 2),), {}), CPU)
    expected = [("0 (ReLU)", ["relu"]), ("Two", ["exp"]), ("Two", ["sum"])]
    assert sorted((each.module, each.ops) for each in regions) == expected
