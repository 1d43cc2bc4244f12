"""Modules that are fused without Dynamo, and the files that they are delivered as."""

import copy
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import tiny_models
import torch
from torch import nn

from warpfit._codegen.scripts import Launch
from warpfit._compile.export import optimize
from warpfit._core import ledger
from warpfit._core.errors import Error
from warpfit._tools.optimize import delivery

FIRST_DELIVERY = Path(__file__).parents[1] / "delivered/version-1/fused_cell.py"


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.conv, self.norm = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4)
        self.plain = torch.full((4, 1, 1), 2.0)

    def forward(self, x, *, shift):
        y = self.norm(self.conv(x)) * self.plain.to(x) + shift
        return {"y": y, "sums": (y + torch.tensor([1.0, 2.0, 3.0]).to(y)).sum(1)}


@pytest.fixture
def exported(device, tmp_path):
    x = torch.randn(2, 3, 5, 5, device=device)
    optimized = optimize.optimize(Counting().to(device), [x], {"shift": 0.5})
    assert optimized.model.norm.num_batches_tracked == 0
    script, *others = delivery.write(optimized, tmp_path / "made", "fused")
    sources = {step.source.text for step in optimized.program.steps if isinstance(step, Launch)}
    assert {path.read_text() for path in others if path.suffix == ".cu"} == sources
    moved = script.parent.rename(tmp_path / "it's moved") / script.name
    return runpy.run_path(str(moved))["optimized"](Counting().to(device)), Counting().to(device), x


def test_an_exported_module_is_a_drop_in(exported, launches):
    ours, stock, x = copy.deepcopy(exported)

    def agree(*args, shift=0.5):
        before = launches()
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            found = ours(*args, shift=shift), stock(*args, shift=shift)
        torch.testing.assert_close(*found)
        torch.testing.assert_close(ours.model.state_dict(), stock.state_dict())
        return launches() > before

    with torch.no_grad():
        assert agree(x)
        for model in (ours.model, stock):
            model.conv.bias = nn.Parameter(torch.ones_like(model.conv.bias))
        assert agree(x * 2)
        assert not agree(x[:1])
        assert not agree(x.transpose(2, 3))
        assert not agree(x, shift=1.5)
    assert not agree(x)
    ours.eval(), stock.eval()
    with torch.no_grad():
        assert not agree(x)
    reasons = {each.detail for each in ledger.entries() if each.subject == "Counting"}
    assert "it was optimized without gradients" in reasons


def test_a_transformers_model_is_traced_and_serves_a_copy_from_disk(tmp_path, launches):
    model, tokens = tiny_models.model("qwen3-4b").eval(), tiny_models.tokens(1, 9)
    model.save_pretrained(tmp_path)
    with torch.no_grad():
        made = optimize.optimize(model, [tokens], {"use_cache": False})
        script = delivery.write(made, tmp_path, "fused")[0]
        ours = runpy.run_path(str(script))["optimized"](type(model).from_pretrained(tmp_path))
        before, logits = launches(), ours(tokens, use_cache=False).logits
        assert launches() > before
        torch.testing.assert_close(logits, model(tokens).logits, atol=1e-4, rtol=1e-4)


def test_a_module_that_cannot_be_traced_says_why():
    class Branching(nn.Module):
        def forward(self, x):
            return x if x.sum() > 0 else -x

    with pytest.raises(Error, match="what Branching does depends on the values in a tensor"):
        optimize.optimize(Branching(), [torch.ones(2)])
    with pytest.raises(Error, match="takes a list, which is no plain tensor"):
        optimize.optimize(Branching(), [[1]])


@pytest.mark.parametrize(
    "layer",
    [
        lambda: nn.LSTM(3, 5, 2, batch_first=True, proj_size=4),
        lambda: nn.GRU(3, 2, bidirectional=True),
        lambda: nn.RNN(3, 4, nonlinearity="relu", bias=False),
    ],
    ids=["lstm", "gru", "rnn_relu"],
)
def test_a_recurrent_layer_stays_one_call(layer, device, request):
    class Recurrent(nn.Sequential):
        def forward(self, x):
            y, state = self[0](x)
            return y.tanh(), state

    model, x = Recurrent(layer()).to(device), torch.randn(9, 9, 3, device=device)
    with torch.no_grad():
        optimized = optimize.optimize(model, [x])
        torch.testing.assert_close(optimized(x), model(x))
    left = [(each.name, each.reason) for each in optimized.steps() if not each.is_generated]
    assert left == [(f"aten.{request.node.callspec.id}", "")]


class Cell(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(()))
        self.hidden = torch.ones(3, 2)

    def forward(self, x, *, gain):
        self.calls += 1
        self.hidden = self.hidden + x.flip(0)
        return {"y": (self.hidden.sort(0).values * gain).t()}


def _assert_steps_as_stock(optimized, launches):
    stock, x = Cell(), torch.arange(6.0).view(2, 3).t()
    for turn in range(1, 4):
        torch.testing.assert_close(optimized(x, gain=2), stock(x, gain=2))
        torch.testing.assert_close(optimized.model.hidden, stock.hidden)
        assert optimized.model.calls == turn
    assert launches() >= 3


def test_a_tensor_that_the_model_replaces_is_replaced(launches):
    optimized = optimize.optimize(Cell(), [torch.ones(2, 3).t()], {"gain": 2})
    before = launches()
    _assert_steps_as_stock(optimized, lambda: launches() - before)


def test_a_delivered_resize_by_a_fraction_runs_in_a_new_process(tmp_path):
    model = nn.Sequential(nn.Upsample(scale_factor=1.5), nn.Tanh(), nn.ReLU())
    script, *_ = delivery.write(optimize.optimize(model, [torch.ones(1, 1, 5, 5)]), tmp_path, "up")
    torch.save(model, tmp_path / "model.pt")
    assert "resized" in script.read_text()
    job = f"""
import runpy, torch, warpfit
model, x = torch.load({str(tmp_path / "model.pt")!r}, weights_only=False), torch.randn(1, 1, 5, 5)
with torch.no_grad():
    torch.testing.assert_close(runpy.run_path({str(script)!r})["optimized"](model)(x), model(x))
assert warpfit.stats()["launches"]
"""
    subprocess.run([sys.executable, "-c", job], check=True)


def test_a_module_from_the_first_release_still_runs(launches):
    _assert_steps_as_stock(runpy.run_path(str(FIRST_DELIVERY))["optimized"](Cell()), launches)


def test_a_delivered_kernel_that_does_not_compile_leaves_the_calls_to_the_model(tmp_path):
    folder = shutil.copytree(FIRST_DELIVERY.parent, tmp_path / "broken")
    with (folder / "fused_mul.cu").open("a") as template:
        template.write("nonsense")
    optimized = runpy.run_path(str(folder / FIRST_DELIVERY.name))["optimized"](Cell())
    stock, x = Cell(), torch.arange(6.0).view(2, 3).t()
    with pytest.warns(RuntimeWarning, match="a kernel that fails") as caught:
        found = [optimized(x, gain=2) for _ in range(3)]
    torch.testing.assert_close(found, [stock(x, gain=2) for _ in range(3)])
    assert (optimized.model.calls, len(caught)) == (3, 1)


def test_a_delivery_needs_no_more_of_warpfit_than_the_first_did(tmp_path):
    optimized = optimize.optimize(Cell(), [torch.ones(2, 3).t()], {"gain": 2})
    script, *others = delivery.write(optimized, tmp_path, "fused")
    imports = (re.findall(".*import .*", path.read_text()) for path in (script, FIRST_DELIVERY))
    assert next(imports) == next(imports)
    facts = (runpy.run_path(str(path))["MADE_FOR"] for path in (script, FIRST_DELIVERY))
    assert next(facts).keys() - next(facts).keys() == {"names", "settings"}
    included = {name for path in others for name in re.findall('#include "(.*)"', path.read_text())}
    assert included == {path.name for path in tmp_path.glob("*.cuh")} != set()


@pytest.mark.parametrize("change", ["self.turn += 1", "self.seen.append(x)", "self.last = x, x"])
def test_a_model_that_keeps_other_state_is_refused_and_left_as_it_was(change):
    class Keeping(nn.Module):
        def forward(self, x):
            exec(change)
            return x * self.turn

    model = Keeping()
    model.turn, model.seen, model.last = 1, [], None
    with pytest.raises(Error, match=f"Keeping changes its attribute {change[5:9]}"):
        optimize.optimize(model, [torch.ones(2)])
    assert (model.turn, model.seen, model.last) == (1, [], None)


def test_the_first_run_changes_a_copy_with_the_same_gaps(monkeypatch):
    class Doubling(nn.Module):
        def forward(self, x):
            return x.mul_(2).sum()

    strides, call = [], optimize.Program.__call__

    def spy(program, inputs):
        strides.append(inputs[0].stride())
        return call(program, inputs)

    monkeypatch.setattr(optimize.Program, "__call__", spy)
    x = torch.ones(40)[::10]
    assert optimize.optimize(Doubling(), [x])(x) == 8
    assert strides == [(10,), (10,)]
