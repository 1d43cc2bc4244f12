"""`warpfit check`, and templates that it has registered."""

import hashlib
import json
import os
import shutil
from pathlib import Path
from types import MappingProxyType

import pytest
import torch
from against_stock import compare, forward_and_backward
from steps import Rows, assert_near
from torch import nn
from torch.nn import functional

import warpfit
from warpfit._core import registry, runtime
from warpfit._core.reference_file import load
from warpfit._ops import registered
from warpfit._tools.check import gate
from warpfit._tools.check.cases import Case, Failure, Inventor, allowed_dtypes
from warpfit._tools.cli import main

EXAMPLES = Path(__file__).parents[3] / "examples"
MISH = load(EXAMPLES / "mish.py")
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"

SOFTMAX = """
#pragma warpfit in      x[rows, cols]: f32
#pragma warpfit out     y[rows, cols]: f32
#pragma warpfit tune    THREADS = 32, 64
#pragma warpfit launch  grid(rows) block(THREADS)

__global__ void softmax(const float* x, float* y, i64 cols) {
  __shared__ float sums[THREADS];
  x += blockIdx.x * cols;
  y += blockIdx.x * cols;
  float top = -3e38f, own = 0, total = 0;
  for (i64 i = 0; i < cols; ++i) top = fmaxf(top, x[i]);
  for (i64 i = threadIdx.x; i < cols; i += THREADS) own += expf(x[i] - top);
  sums[threadIdx.x] = own;
  __syncthreads();
  for (int i = 0; i < THREADS; ++i) total += sums[i];
  for (i64 i = threadIdx.x; i < cols; i += THREADS) y[i] = expf(x[i] - top) / total;
}
"""
REFERENCE = "def softmax(scores):\n    return scores.softmax(-1)\n"


@pytest.fixture
def files(tmp_path):
    def write(template=SOFTMAX, reference=REFERENCE):
        (tmp_path / "my kernel.cu").write_text(template)
        (tmp_path / "reference.py").write_text(reference)
        return str(tmp_path / "my kernel.cu"), str(tmp_path / "reference.py")

    return write


@pytest.fixture
def run_gate(files, tmp_path, monkeypatch):
    """In this process and on the CPU, where the emulator turns a fault into an error."""
    if obstacle := runtime.unavailable(torch.device("cpu")):
        pytest.skip(obstacle)
    monkeypatch.setattr(gate, "_USUAL_SIZES", (5, 96))
    monkeypatch.setattr(gate, "_EDGE_SIZES", (0, 1, 257))
    monkeypatch.setattr(gate, "_TIMED_ELEMENTS", {"cpu": 1 << 10})
    events = []

    def run(*texts, backward=None, **settings):
        paths = dict(zip(("template", "reference"), files(*texts), strict=True))
        job = paths | {"settings": settings, "device": "cpu", "cache": str(tmp_path / "cache")}
        if backward is not None:
            job["backward"] = str(tmp_path / "backward.cu")
            Path(job["backward"]).write_text(backward)
        gate.Gate(job, lambda **event: events.append(event)).run()

    run.last = lambda kind: [event[kind] for event in events if kind in event][-1]
    return run


@pytest.mark.parametrize(
    ("right", "wrong", "stage", "cause"),
    [
        ("/ total;", "/ total * 1.0002f;", "smoke", r"y\[\d+, \d+\] is .*, but should be"),
        ("THREADS) y[i]", "2 * THREADS) y[i]", "smoke", "is it ever written"),
        ("__syncthreads();", "", "smoke", "race"),
        ("/ total;", "/ total, ((float*)x)[i] = 0;", "smoke", "stray write .* the input 'x'"),
        ("float top", "flaot top", "smoke", "flaot"),
        ("0; i < cols; ++i", "0; i < (cols + 3) / 4 * 4; ++i", "shapes", "past|race|stray|end"),
        ("i < THREADS; ++i", "i < 32; ++i", "configurations", "should be"),
        ("-3e38f", "0", "extreme values", "is nan, but should be"),
        ("/ total;", "/ total + (y[i] > 0 ? 1e-8f : 0);", "determinism", "differs between runs"),
        ("/ total;", "/ total * (cols > 1);", "edge sizes", "is 0, but should be 1"),
    ],
)
def test_each_fault_is_found_at_its_stage(right, wrong, stage, cause, run_gate):
    assert SOFTMAX.count(right) == 1
    with pytest.raises(Failure, match=cause):
        run_gate(SOFTMAX.replace(right, wrong))
    assert run_gate.last("stage") == stage


SOFTMAX_BACKWARD = """
#pragma warpfit in      dy[rows, cols]: f32
#pragma warpfit in      y[rows, cols]: f32
#pragma warpfit out     dx[rows, cols]: f32
#pragma warpfit launch  grid(rows) block(1)

__global__ void softmax_backward(const float* dy, const float* y, float* dx, i64 cols) {
  const i64 first = blockIdx.x * cols;
  double dot = 0;
  for (i64 i = first; i < first + cols; ++i) dot += dy[i] * y[i];
  for (i64 i = first; i < first + cols; ++i) dx[i] = y[i] * (dy[i] - dot);
}
"""


def test_a_backward_template_is_held_to_autograd(run_gate):
    with pytest.raises(Failure, match=r"dx\[\d+, \d+\] is .*, but should be"):
        run_gate(backward=SOFTMAX_BACKWARD.replace("- dot", ""))
    assert run_gate.last("stage") == "backward smoke"
    run_gate(backward=SOFTMAX_BACKWARD)
    assert run_gate.last("backward_speed")["seconds"] > 0
    assert run_gate.last("contract")["results"] == ["y"]


def test_a_registered_backward_template_gives_the_gradients(files, tmp_path, monkeypatch):
    (backward := tmp_path / "gradients" / "backward.cu").parent.mkdir()
    backward.write_text(SOFTMAX_BACKWARD)
    paths = files(reference="def softmax(x):\n    return x.exp() / x.exp().sum(-1, True)\n")
    contract = {"pairs": {"x": "x"}, "inputs": ["x"], "results": ["y"], "numbers": {}}
    contract |= {"devices": [DEVICE], "signatures": [[["float32", [3, 24]]] * 2]}
    monkeypatch.setenv("WARPFIT_CACHE", str(tmp_path / "cache"))
    try:
        registry.add("my softmax", registry.files_of(*map(Path, paths), backward), contract)
        backward.unlink()
        block, x = Block(load(Path(paths[1]))), torch.randn(5, 8, device=DEVICE)
        seen = compare(forward_and_backward(block, x))
        assert "the gradients of my softmax" in seen.replaced
        assert seen.launches == 2
        rows, compiled = Rows(), torch.compile(block, backend="warpfit")
        with warpfit.disabled():
            expected = forward_and_backward(block, x)()
        assert_near(forward_and_backward(compiled, x)(), expected, 1e-5)
        assert rows.replaced("the gradients of my softmax")["the registered template"] == 1
    finally:
        registry.entries.cache_clear()
        registered.find.cache_clear()


def test_rows_that_are_taken_to_be_dense(run_gate):
    source = SOFTMAX.replace("cols]: f32\n", "cols]: f32 strided\n", 1)
    source = source.replace("const float* x,", "Strided<const float, 2> x,")
    with pytest.raises(Failure):
        run_gate(
            source.replace("x += b", "const float* row = x.row(0) + b")
            .replace("(x[i]", "(row[i]")
            .replace(" x[i]", " row[i]")
        )
    assert (run_gate.last("stage"), "strided" in run_gate.last("case")) == ("bounds", True)


def test_a_template_that_changes_an_argument(run_gate):
    run_gate((EXAMPLES / "axpy.cu").read_text(), "def axpy(x, y, a):\n    y += a * x\n", n=1000)
    assert run_gate.last("speed")["case"] == "n=1000 a=0.75, f32"
    with pytest.raises(ValueError, match="one `out` and no `inout`"):
        registry.add("axpy", registry.Files({}, []), run_gate.last("contract"))


@pytest.mark.parametrize(
    ("reference", "settings", "message"),
    [
        ("def a(x): pass\ndef b(x): pass", {}, "must define `reference`"),
        ("import missing", {}, "raised ModuleNotFoundError"),
        ("def reference(a, b): pass", {}, r"needs \(a, b\), but the template takes \(x\)"),
        ("def reference(x): return 1", {}, r"must return tensors for \(y\)"),
        ("def reference(x): return x.sum(0)", {}, r"but the reference's is float32\[64\]"),
        ("def reference(x): raise KeyError(7)", {}, "raises KeyError: 7\nNo size that was"),
        (REFERENCE, {"COLS": 8}, "--set COLS: the template has only rows, cols"),
    ],
)
def test_a_reference_that_does_not_fit(reference, settings, message, run_gate):
    with pytest.raises((Failure, warpfit.Error), match=message):
        run_gate(SOFTMAX, reference, **settings)


@pytest.mark.parametrize(
    ("template", "reference", "cause"),
    [
        pytest.param(
            SOFTMAX.replace("++i) total", "i += cols < 0) *(volatile float*)&total"),
            REFERENCE,
            "it did not finish within 5 s",
            marks=pytest.mark.slow,
        ),
        (SOFTMAX, "import os\ndef reference(x):\n    os._exit(0)", "ended early, with status 0"),
    ],
    ids=["hang", "exit"],
)
def test_a_child_that_does_not_finish_fails(template, reference, cause, files, capsys):
    kernel, against = files(template, reference)
    patience = "5" if "within" in cause else "120"
    assert main(["check", kernel, "--against", against, "--timeout", patience, "--json"]) == 1
    outcome = json.loads(capsys.readouterr().out)
    assert list(outcome) == ["passed", "stages", "notes", "failure", "speed", "places"]
    assert not outcome["passed"]
    assert (outcome["failure"]["stage"], bool(outcome["failure"]["case"])) == ("smoke", True)
    assert cause in outcome["failure"]["cause"]


def test_a_declaration_is_read_as_the_preprocessor_leaves_it(run_gate, tmp_path):
    arguments, tunables, rest = SOFTMAX.partition("#pragma warpfit tune")
    (tmp_path / "arguments.cuh").write_text(arguments)
    dropped = "#if 0\n#pragma warpfit in mask[rows, width]: f32\n#endif\n"
    run_gate(f'{dropped}#include "arguments.cuh"\n{tunables}{rest}')
    assert run_gate.last("contract")["inputs"] == ["x"]


def test_sizes_and_ranges_are_worked_out_by_the_runtime(files):
    template, _ = files(
        """
#pragma warpfit option  PAD = 3
#pragma warpfit in      x[rows..., cols]: Elem strided
#pragma warpfit let     last = cols > 4 ? cols - 1 : cols
#pragma warpfit in      places[ceil_div(cols, 2) + PAD]: i32 values(0, last) sorted
#pragma warpfit type    Result = Elem, f64
#pragma warpfit out     y[rows..., cols]: Result
#pragma warpfit launch  grid(rows) block(1)
__global__ void nothing(Result* y) {}
"""
    )
    inventor = Inventor(runtime.shared().open(os.fsencode(template)), lambda x, places: x, {})
    assert (inventor.dimensions, inventor.numbers) == (["rows", "cols"], {"PAD": 3})
    assert allowed_dtypes(inventor.parameters["y"]) == ["f32", "f16", "bf16", "f64"]
    made = inventor.arguments(Case({"rows": 2, "cols": 7}, inventor.numbers, extra_axes=1))
    assert (made["x"].shape, made["places"].shape) == ((2, 2, 7), (7,))
    assert made["places"][[0, -1]].tolist() == [0, 6]


class TestHeadersOfARegistration:
    CONTRACT = MappingProxyType({"inputs": ["x"], "results": ["y"]})

    @pytest.fixture(autouse=True)
    def _own_registry(self, tmp_path, monkeypatch):
        runtime.shared()  # It keeps the suite's cache.
        monkeypatch.setenv("WARPFIT_CACHE", str(tmp_path / "cache"))
        (tmp_path / "include").mkdir()
        (tmp_path / "include" / "body.cuh").write_text('#include "rest.cuh"\n')
        (tmp_path / "include" / "rest.cuh").write_text(SOFTMAX.replace("i64", "long long"))
        yield
        registry.entries.cache_clear()

    def register(self, files, folder):
        paths = files(f'#pragma warpfit nvcc "-I{folder}"\n#include <body.cuh>\n')
        registry.add("softmax", registry.files_of(*map(Path, paths)), dict(self.CONTRACT))
        return registry.entries()["softmax"]

    def test_those_from_the_include_path_are_copied(self, files, tmp_path, device):
        entry = self.register(files, "include")
        shutil.rmtree(tmp_path / "include")
        x = torch.randn(3, 5, device=device)
        assert_near(warpfit.Template(entry.template)(x), x.softmax(-1), 1e-5)

    def test_an_edit_of_one_that_has_an_absolute_path_is_noticed(self, files, tmp_path):
        self.register(files, tmp_path / "include")
        (tmp_path / "include" / "rest.cuh").write_text(SOFTMAX.replace("/ total", ""))
        registry.entries.cache_clear()
        assert not registry.entries()

    def test_the_first_release_also_copied_those_that_are_not_read(self, tmp_path):
        texts = {
            "reference.py": REFERENCE.encode(),
            "template/old.cu": f'#if 0\n#include "unread.cuh"\n#endif\n{SOFTMAX}'.encode(),
            "template/unread.cuh": b"",
        }
        digest = hashlib.sha256(repr(sorted(texts.items())).encode()).hexdigest()
        contract = {**self.CONTRACT, "version": 1, "template": "old.cu", "digest": digest}
        folder = tmp_path / "cache" / "registered" / "old"
        (folder / "template").mkdir(parents=True)
        for place, text in (texts | {"contract.json": json.dumps(contract).encode()}).items():
            (folder / place).write_bytes(text)
        registry.entries.cache_clear()
        assert list(registry.entries()) == ["old"]


def test_a_missing_file(capsys):
    assert main(["check", "nowhere.cu", "--against", __file__]) == 1
    assert "there is no file 'nowhere.cu'" in capsys.readouterr().err


class Block(nn.Module):
    def __init__(self, activation):
        super().__init__()
        self.linear, self.activation = nn.Linear(8, 24, device=DEVICE), activation

    def forward(self, x):
        return self.activation(self.linear(x))


class TestRegistered:
    @pytest.fixture(scope="class")
    @staticmethod
    def folder(tmp_path_factory):
        cache = tmp_path_factory.mktemp("registry")
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("WARPFIT_CACHE", str(cache))
            paths = str(EXAMPLES / "mish.cu"), "--against", str(EXAMPLES / "mish.py")
            assert main(["check", *paths, "--register"]) == 0
            yield cache / "registered" / "mish"
        registry.entries.cache_clear()
        registered.find.cache_clear()

    @pytest.mark.parametrize(
        ("activation", "is_replaced"),
        [
            (lambda x: MISH(x, 1.5), True),
            (lambda x: 3 * (torch.tanh(functional.softplus(x)) * x) + 1, True),
            (lambda x: x * functional.softplus(x, beta=2).tanh() * 1.5, False),
            (lambda x: x * functional.softplus(x.neg()).tanh() * 1.5, False),
            (lambda x: MISH(x.double(), 1.5), False),
            (lambda x: MISH(x[None], 1.5), False),
        ],
        ids=["as written", "reordered", "a constant", "an operand", "a dtype", "unchecked rank"],
    )
    def test_it_replaces_exactly_its_reference(self, activation, is_replaced, folder):
        block = Block(activation)
        for length in (5, 9):
            seen = compare(forward_and_backward(block, torch.randn(2, length, 8, device=DEVICE)))
            assert ("the steps of mish" in seen.replaced) == is_replaced
            assert seen.launches == is_replaced

    @pytest.mark.parametrize("works_in_place", [False, pytest.param(True, marks=pytest.mark.slow)])
    def test_under_torch_compile(self, works_in_place, folder):
        def activation(x):
            x = x + 1
            inner = functional.softplus(x)
            if works_in_place:
                inner.tanh_()
            return MISH(x * (inner if works_in_place else inner.tanh()) * 2, 0.5)

        block = Block(activation)
        compiled = torch.compile(block, backend="warpfit", dynamic=True)
        for length in (5, 9):
            x = torch.randn(2, length, 8, device=DEVICE)
            with warpfit.disabled():
                expected = forward_and_backward(block, x)()
            rows = Rows()
            assert_near(forward_and_backward(compiled, x)(), expected, 1e-5)
            calls = rows.replaced("the steps of mish")["the registered template"]
            assert calls == 2

    def test_its_contract_is_that_of_the_first_release(self, folder):
        """Registered folders outlive a release. Another layout needs a version and a migration."""
        contract = json.loads((folder / "contract.json").read_text())
        assert ["float32", [2, 67]] in [x for x, _ in contract.pop("signatures")]
        assert DEVICE in contract.pop("devices")
        files = {"reference.py": "mish.py", "template/mish.cu": "mish.cu"}
        texts = [(place, (EXAMPLES / name).read_bytes()) for place, name in files.items()]
        assert contract == {
            **{"version": 1, "template": "mish.cu", "pairs": {"x": "x", "scale": "scale"}},
            **{"inputs": ["x"], "results": ["y"], "numbers": {"scale": 1.0}},
            "digest": hashlib.sha256(repr(texts).encode()).hexdigest(),
        }

    def test_an_edited_copy_does_not_count(self, folder):
        source = folder / "template" / "mish.cu"
        text = source.read_text()
        source.write_text(text.replace("20.0f", "2.0f"))
        registry.entries.cache_clear()
        assert not registry.entries()
        source.write_text(text)
        registry.entries.cache_clear()
        assert list(registry.entries()) == ["mish"]


def test_a_scalar_that_the_reference_lacks_is_pointed_out(run_gate):
    template = SOFTMAX.replace("i64 cols", "i64 cols, f32 gain").replace(
        "/ total", "/ total * gain"
    )
    with pytest.raises(Failure, match="but should be"):
        run_gate(template + "#pragma warpfit scalar gain: f32\n")
    assert run_gate.last("note") == "The reference has no gain, so it is 0.75. See --set."
