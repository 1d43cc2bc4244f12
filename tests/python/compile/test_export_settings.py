"""A delivered module runs its program only on a model that its trace holds for."""

import runpy
import warnings

import pytest
import torch
from test_export import FIRST_DELIVERY, Cell
from torch import nn

from warpfit._compile.export import optimize
from warpfit._core import ledger
from warpfit._core.errors import Error
from warpfit._tools.optimize import delivery

SOURCE = """
import numpy, torch, types
from torch import nn

GAIN = 2.0

def shifted(x, by=0.5):
    return x + by

class Model(nn.Module):
    limit = 3.0

    def __init__(self):
        super().__init__()
        self.weight, self.act = nn.Parameter(torch.ones(8)), nn.LeakyReLU(0.1)
        self.register_parameter("bias", None)
        self.config = types.SimpleNamespace(mode="tanh", note="unread")
        self.steps, self.tables, self.power0 = [1, 2], [numpy.ones(8, 'float32')], 1

    def forward(self, x):
        y = self.act(shifted(x * self.weight) * GAIN).clamp(max=self.limit) + self.steps[1]
        y = y if self.bias is None else y + self.bias
        y = y * torch.tensor(self.tables[0].tolist()) * getattr(self, f"power{0}")
        y = y * getattr(self, "late", 1)
        return nn.functional.gelu(y, approximate=self.config.mode)
"""

CHANGES = {
    "an attribute": "model.act.negative_slope = 0.9",
    "a submodule": "model.act = nn.ELU()",
    "a config": "model.config.mode = 'none'",
    "a list": "model.steps[1] = 5",
    "an array": "model.tables[0][2] = 4",
    "a new attribute": "model.late = 3",
    "a composed name": "model.power0 = 2",
    "a new parameter": "model.bias = nn.Parameter(torch.ones(8))",
    "a class's attribute": "Model.limit = 0.5",
    "a global": "GAIN = 7.0",
    "a function": "shifted = lambda x: x",
    "its own forward": "model.act.forward = torch.sin",
    "a hook": "model.act.register_forward_hook(lambda module, args, y: y * 0)",
    "a hook on the model": "model.register_forward_pre_hook(lambda module, args: args[0] + 1)",
}


def _loaded(folder, source=SOURCE):
    (path := folder / "model.py").write_text(source)
    scope = {"__name__": "model"}
    exec(compile(source, path, "exec"), scope)
    scope["model"] = scope["Model"]()
    return scope


@pytest.fixture(scope="module")
def optimized(tmp_path_factory):
    folder = tmp_path_factory.mktemp("delivered")
    made = optimize.optimize(_loaded(folder)["model"], [torch.randn(4, 8)])
    return runpy.run_path(str(delivery.write(made, folder, "fused")[0]))["optimized"]


@pytest.fixture
def is_fused(launches):
    """A function that calls a module, holds it to its model, and says whether kernels ran."""

    def call(module):
        x, before = torch.randn(4, 8), launches()
        with torch.no_grad():
            torch.testing.assert_close(module(x), module.model(x))
        return launches() > before

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "warpfit: Model runs as stock")
        yield call


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_before_or_after_wrapping_runs_the_model(change, optimized, is_fused, tmp_path):
    scope = _loaded(tmp_path)
    module = optimized(scope["model"])
    assert is_fused(module)
    exec(CHANGES[change], scope)
    assert not is_fused(module)
    assert not is_fused(optimized(scope["model"]))


@pytest.mark.parametrize(("old", "new"), [("x + by", "x - by"), ("by=0.5", "by=1.5")])
def test_an_edit_of_the_source_runs_the_model_with_a_warning(
    old, new, optimized, is_fused, tmp_path, monkeypatch
):
    monkeypatch.setattr(ledger, "_warned", set())
    model = _loaded(tmp_path, SOURCE.replace(old, new))["model"]
    with pytest.warns(RuntimeWarning, match="it was optimized when .*shifted"):
        module = optimized(model)
    assert not is_fused(module)


def test_what_the_trace_did_not_read_may_differ(optimized, is_fused, tmp_path):
    model = _loaded(tmp_path, SOURCE.replace("x + by", "x + by  # A comment."))["model"]
    model.config.note, model.name, model.act = "another", "mine", nn.LeakyReLU(0.1)
    assert is_fused(optimized(model))


def test_the_wrappers_of_the_import_are_no_change(optimized, is_fused, tmp_path):
    import warpfit.auto  # noqa: F401

    model = _loaded(tmp_path)["model"]
    module = optimized(model)
    assert [is_fused(module), is_fused(module)] == [True, True]
    assert hasattr(type(model).forward, "__wrapped__")


def test_the_program_is_back_once_a_hook_is_removed(optimized, is_fused, tmp_path):
    module, seen = optimized(_loaded(tmp_path)["model"]), []
    for register in (
        module.model.act.register_forward_hook,
        nn.modules.module.register_module_forward_hook,
    ):
        with register(lambda called, *_: seen.append(called)):
            assert not is_fused(module)
        assert is_fused(module)
    assert seen.count(module.model.act) == 4
    assert seen.count(module) == 1


def test_a_model_with_a_hook_is_not_traced():
    model = nn.Sequential(nn.Tanh())
    model[0].register_forward_hook(lambda *_: None)
    with pytest.raises(Error, match=r"model\.0 has a hook"):
        optimize.optimize(model, [torch.ones(2)])


def test_a_module_from_the_first_release_calls_hooks(launches):
    module = runpy.run_path(str(FIRST_DELIVERY))["optimized"](Cell())
    module.model.register_forward_hook(lambda *_: "hooked")
    assert (module(torch.ones(2, 3).t(), gain=2), launches()) == ("hooked", 0)
