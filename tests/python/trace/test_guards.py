"""A program runs only while all that its trace read stays the same, here and in later processes."""

import enum
import json
import os
import random
import subprocess
import sys
import types
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from against_stock import compare, forward_and_backward, watching
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import warpfit
from warpfit import _native
from warpfit._compile import store
from warpfit._compile.layer.program import Program
from warpfit._core import ledger, runtime

WIDTH = 32
GAIN = BOOST = SHIFT = 1.0
COLLECTED = []


class Settings:
    gain = 1.0
    table = {"gain": [1.0]}  # noqa: RUF012

    @classmethod
    def scaled(cls, x):
        return x * cls.table["gain"][0] * BOOST


class Level(enum.Enum):
    USUAL = 1.0


def squared(x):
    return x.pow(2)


class Norm(nn.Module):
    eps = 1e-2

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(WIDTH))

    def forward(self, x):
        return self.weight * (x * torch.rsqrt(squared(x).mean(-1, keepdim=True) + self.eps))


class ScaledNorm(Norm):
    ratio = 1.0

    def forward(self, x, scale=1.0):
        from test_guards import SHIFT

        scale *= GAIN * Settings.gain * Level.USUAL.value * self.__class__.ratio * type(self).ratio
        return Settings.scaled(super().forward(x)) * scale + SHIFT


class Block(nn.Module):
    def __init__(self, then=lambda block, x: x):
        super().__init__()
        self.norm, self.linear, self.then = ScaledNorm(), nn.Linear(WIDTH, WIDTH), then
        self.settings = types.SimpleNamespace(shifts={"all": [0.5]})
        self.layer_idx = 0

    def forward(self, x):
        y = functional.dropout(self.linear(self.norm(x)), 0.5, self.training)
        y = y + self.settings.shifts["all"][0] + getattr(self, "extra", 0) + self.layer_idx
        return self.then(self, y if x.shape[1] < 8 else -y)


def step_of(block, device, length=5):
    return forward_and_backward(block.to(device), torch.randn(3, length, WIDTH, device=device))


THIS = sys.modules[__name__]
CHANGES = {
    "training": lambda block, patch: block.eval(),
    "a shadowed class attribute": lambda block, patch: setattr(block.norm, "eps", 1.0),
    "a class attribute": lambda block, patch: patch.setattr(Norm, "eps", 2.0),
    "a new attribute": lambda block, patch: setattr(block, "extra", 2),
    "the layer's index": lambda block, patch: setattr(block, "layer_idx", 3),
    "a nested setting": lambda block, patch: block.settings.shifts["all"].insert(0, 4.0),
    "a parameter": lambda block, patch: setattr(block.linear, "bias", None),
    "a part": lambda block, patch: setattr(block, "linear", nn.Tanh()),
    "a global": lambda block, patch: patch.setattr(THIS, "GAIN", 3.0),
    "a class of settings": lambda block, patch: patch.setattr(Settings, "gain", 3.0),
    "a table in a class": lambda block, patch: patch.setitem(Settings.table, "gain", [3.0]),
    "a class method's global": lambda block, patch: patch.setattr(THIS, "BOOST", 3.0),
    "its own class": lambda block, patch: patch.setattr(ScaledNorm, "ratio", 3.0),
    "an enum": lambda block, patch: patch.setattr(
        THIS, "Level", enum.Enum("Level", {"USUAL": 3.0})
    ),
    "a local import": lambda block, patch: patch.setattr(THIS, "SHIFT", 3.0),
    "a function of PyTorch's": lambda block, patch: patch.setattr(torch, "rsqrt", torch.sqrt),
    "one that nn.Linear calls": lambda block, patch: patch.setattr(
        functional, "linear", lambda x, weight, bias: x @ weight
    ),
    "a tensor's method": lambda block, patch: patch.setattr(
        torch.Tensor, "pow", lambda x, _: x.abs(), raising=False
    ),
    "a helper": lambda block, patch: patch.setattr(THIS, "squared", lambda x: x.pow(4)),
    "a parent's forward": lambda block, patch: patch.setattr(Norm, "forward", lambda _, x: x),
    "a part's forward": lambda block, patch: setattr(block.linear, "forward", torch.sin),
    "how a part is called": lambda block, patch: patch.setattr(
        nn.Linear, "__call__", lambda self, x: -self.forward(x), raising=False
    ),
    "a hook": lambda block, patch: block.linear.register_forward_pre_hook(lambda _, x: -x[0]),
    "a backward hook": lambda block, patch: block.linear.register_full_backward_hook(
        lambda _, grads, __: (grads[0] * 2,)
    ),
    "a parametrization": lambda block, patch: nn.utils.parametrize.register_parametrization(
        block.linear, "weight", nn.Tanh()
    ),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_after_the_trace_takes_effect(name, device, monkeypatch):
    block = Block()
    step = step_of(block, device)
    assert compare(step).replaced == {"Block": {"rms_norm"}}
    CHANGES[name](block, monkeypatch)
    compare(step)


def test_code_can_tell_a_parameter_from_a_tensor(device):
    def then(block, x):
        return (
            x * (1 + isinstance(block.linear.bias, nn.Parameter)) * (2 + (type(x) is torch.Tensor))
        )

    assert compare(step_of(Block(then), device)).replaced == {"Block": {"rms_norm"}}


def test_a_branch_on_the_length(device):
    block = Block()
    for length in (5, 9, 7, 8, 1):
        assert compare(step_of(block, device, length)).replaced == {"Block": {"rms_norm"}}


def test_a_hook_on_all_modules_sees_every_part(device):
    step, called = step_of(Block(), device), []
    compare(step)
    with nn.modules.module.register_module_forward_hook(lambda m, *_: called.append(type(m))):
        step()
    assert called == [ScaledNorm, nn.Linear, Block]


def test_threads_may_meet_a_new_module_together(device):
    block, x = Block(lambda _, x: x * 7).to(device).eval(), torch.randn(3, 5, WIDTH, device=device)
    with warpfit.disabled():
        expected = block(x)
    with watching() as seen, ThreadPoolExecutor(4) as pool:
        for result in pool.map(lambda _: block(x), range(12)):
            torch.testing.assert_close(result, expected)
    assert (seen.replaced, seen.left) == ({"Block": {"rms_norm"}}, {})


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(_, x):
        return x

    @staticmethod
    def backward(_, grad):
        return -grad


def without_gradient(_, x):
    torch.set_grad_enabled(False)
    scale = x.abs().max()
    torch.set_grad_enabled(True)
    return x / scale


def hooked(_, x):
    x.register_hook(lambda grad: grad * 2)
    return x


def in_float32(block, x):
    with torch.autocast(x.device.type, enabled=False):
        return block.linear(x)


UNTRACEABLE = {
    "a backward of its own": lambda _, x: Reversed.apply(x) * 2,
    "turns gradients off": without_gradient,
    "register_hook": hooked,
    "opens a context": in_float32,
    "depend on the data": lambda _, x: x if x.sum() > 0 else -x,
    "uses checkpoint": lambda _, x: checkpoint(torch.sin, x, use_reentrant=False),
    "it sets self.last": lambda block, x: setattr(block, "last", 1) or x,
    "it changes COLLECTED": lambda _, x: COLLECTED.append(0) or x,
    "uses random": lambda _, x: x * (1 + (random.random() > 2)),
    "uses os, in <lambda> (test_guards.py:": lambda _, x: x * len(os.getenv("PATH")),
    "in place": lambda _, x: x[:, 0].zero_().sum() + x,
}


@pytest.mark.parametrize("reason", UNTRACEABLE)
def test_what_a_graph_cannot_hold_is_left_and_the_parts_still_run(reason, device):
    seen = compare(step_of(Block(UNTRACEABLE[reason]), device))
    assert reason in seen.left["Block"]
    assert seen.replaced == {"ScaledNorm": {"rms_norm"}}


def test_bad_input_raises_stocks_error_and_spoils_nothing(device):
    block = Block(lambda _, x: x * 5).to(device)
    with pytest.raises(RuntimeError, match="must match the size"):
        block(torch.randn(3, 5, WIDTH + 1, device=device))
    assert compare(step_of(block, device)).replaced == {"Block": {"rms_norm"}}


def test_text_stays_text(device):
    text = "'\"\n); raise SystemExit #"
    block = Block(lambda block, x: x * getattr(block, text)[text])
    setattr(block, text, {text: 2.0})
    assert compare(step_of(block, device)).replaced == {"Block": {"rms_norm"}}


def test_a_module_that_keeps_changing_is_not_traced_for_ever(device, monkeypatch):
    monkeypatch.setattr("warpfit._compile.layer.region._MOST_TRACES_PER_MODULE", 2)
    norm = Norm()
    for count in range(4):
        norm.eps = 0.37 + count
        seen = compare(step_of(norm, device))
    assert seen.left == {"Norm": "what it reads keeps changing"}


def test_a_loop_over_tokens_is_not_unrolled(device, monkeypatch):
    monkeypatch.setattr("warpfit._compile.layer.region._MOST_TRACES_PER_MODULE", 1)

    class Recurrent(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm = Norm()

        def forward(self, x):
            x, state = self.norm(x), 0
            for token in range(x.shape[1]):
                state = torch.tanh(state + x[:, token])
            return state

    model = Recurrent().to(device)
    for length in (5000, 5001):
        with watching() as seen:
            model(torch.randn(2, length, WIDTH, device=device))
        assert seen.left == {"Recurrent": "it loops over its tokens"}
        assert seen.launches


def test_without_a_back_end_stock_runs_with_one_warning(device, monkeypatch):
    monkeypatch.setattr(runtime, "unavailable", lambda _: "a planted lack of NVRTC")
    monkeypatch.setattr(ledger, "_warned", set())
    block = Block(lambda _, x: x * 6)
    block.norm.eps = 0.61
    with pytest.warns(RuntimeWarning, match="a planted lack of NVRTC") as warnings:
        seen = compare(step_of(block, device))
    assert len(warnings) == 1
    assert seen.left["Block"] == "a planted lack of NVRTC"
    assert not seen.launches


def test_a_failed_kernel_gives_way_to_its_reference(device, monkeypatch):
    def broken(*_, **__):
        raise warpfit.Error("a planted compile error")

    monkeypatch.setattr(warpfit.ops.rms_norm.spec, "forward", broken)
    norm, x = Norm().to(device), torch.randn(3, WIDTH, device=device)
    norm.eps = 0.62
    with pytest.warns(RuntimeWarning, match="a planted compile error"), watching() as seen:
        result = norm(x)
    torch.testing.assert_close(result, functional.rms_norm(x, (WIDTH,), norm.weight, norm.eps))
    assert seen.left == {"rms_norm in Norm": "a planted compile error"}


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this release has no TorchScript")
def test_torchscript_and_fx_see_stock(device):
    model = nn.Sequential(nn.LayerNorm(WIDTH), nn.GELU()).to(device)
    x = torch.randn(3, WIDTH, device=device)
    expected = model(x)
    copies = (
        torch.jit.script(model),
        torch.jit.trace(model, x),
        torch.export.export(model, (x,)).module(),
    )
    with watching() as seen:
        for each in copies:
            torch.testing.assert_close(each(x), expected)
    assert not seen.launches


def test_many_classes_can_each_be_compiled(device):
    graphs, x = [], torch.randn(3, WIDTH, device=device)

    def backend(graph, _):
        graphs.append(graph)
        return graph

    torch.compiler.reset()
    count = torch._dynamo.config.recompile_limit + 1
    for index in range(count):
        forward = eval("lambda _, x: x + 1")  # Each class has code of its own.
        module = type(f"Kind{index}", (nn.Module,), {"forward": forward})()
        module(x)
        module.compile(backend=backend)
        module(x)
    assert len(graphs) == count


SCRIPT = """
import importlib, json, sys, torch

def squared(x):
    return x.pow({power})

class Norm(torch.nn.Module):
    def forward(self, x):
        return x * torch.rsqrt(squared(x).mean(-1, keepdim=True) + 1e-5)

norm, x = Norm(), torch.randn(3, 32)
expected = norm(x)
import warpfit.auto
importlib.reload(warpfit.auto)
assert not torch.cuda.is_initialized()
torch.testing.assert_close(norm(x.to({device!r})).cpu(), expected)
print(json.dumps(["warpfit._trace.tracer" in sys.modules, warpfit.stats()["launches"] > 0]))
"""


def test_a_later_process_traces_only_what_has_changed(device, tmp_path):
    def traced_and_launched(power):
        script = SCRIPT.format(power=power, device=str(device))
        environment = os.environ | {"WARPFIT_CACHE": str(tmp_path), "WARPFIT_MODE": "default"}
        output = subprocess.check_output([sys.executable, "-c", script], env=environment)
        return json.loads(output)

    assert traced_and_launched(power=2) == [True, True]
    assert traced_and_launched(power=2) == [False, True]
    assert traced_and_launched(power=4) == [True, False]


EDITED = """
import enum, sys, torch, warpfit.auto
from torch.nn import functional

class Scale(enum.Enum):
    MLP = {value}

class Mlp(torch.nn.Module):
    TABLE = dict(gain={value})

    def forward(self, x):
        return functional.silu(x) * x.sin() * self.__class__.TABLE["gain"] * Scale.MLP.value

if {patched}:
    functional.silu = lambda x: functional.gelu(x)
mlp, x = Mlp(), torch.randn(3, 32, device={device!r})
found = mlp(x)
assert warpfit.stats()["launches"]
with warpfit.disabled():
    torch.testing.assert_close(found, mlp(x))
"""


def test_no_process_replays_anothers_constants_or_patches(device, tmp_path):
    environment = os.environ | {"WARPFIT_CACHE": str(tmp_path)}
    for value, patched in (1.0, True), (1.0, False), (2.0, False):
        script = EDITED.format(value=value, patched=patched, device=str(device))
        subprocess.run([sys.executable, "-c", script], env=environment, check=True)


@pytest.mark.parametrize("harm", ["truncated", "altered", "writable by all"])
def test_a_doubtful_file_holds_no_program(harm, tmp_path, monkeypatch):
    own = _native.Runtime(cache_dir=os.fsencode(tmp_path))
    monkeypatch.setattr(runtime, "shared", lambda: own)
    program = Program(["pass"], {}, [], ["return 1"], "ops")
    store.save("topic", program)
    assert store.load("topic") == [program]
    (path,) = (tmp_path / "records").iterdir()
    data = path.read_bytes()
    if harm == "writable by all":
        path.parent.chmod(0o777)
    else:
        altered = data.replace(b"return 1", b"return 2")
        path.write_bytes(data[:-9] if harm == "truncated" else altered)
    assert store.load("topic") == []
