"""A submodule that cannot be traced is called as it is, and the steps before it stay a program."""

import pytest
import torch
from against_stock import compare, forward_and_backward
from torch import nn
from torch.utils.checkpoint import checkpoint

WIDTH = 32


class Untraceable(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.calls = nn.Linear(WIDTH, WIDTH), 0

    def forward(self, x):
        self.calls += 1
        return self.up(x)


class Layer(nn.Module):
    def __init__(self, last):
        super().__init__()
        self.mix, self.norm = nn.Linear(WIDTH, WIDTH), nn.RMSNorm(WIDTH, eps=1e-5)
        self.last, self.after, self.gain = last, nn.RMSNorm(WIDTH, eps=1e-5), 2.0

    def forward(self, x):
        residual = x + self.mix(x)
        return residual + self.after(self.last(self.norm(residual))) * self.gain


class Unpacking(Layer):
    def forward(self, x):
        residual = x + self.mix(x)
        y, _ = self.last(self.norm(residual))
        return residual + y.tanh()


class Branching(Layer):
    def forward(self, x):
        residual = x + self.mix(x)
        y = self.last(self.norm(residual))
        return residual if y is None else residual + y


class InPlace(Layer):
    def forward(self, x):
        residual = x + self.mix(x)
        total = residual.clone()
        total += self.last(self.norm(residual))
        return total


@pytest.fixture
def x(device):
    return torch.randn(3, 5, WIDTH, device=device)


def hooked(kind, hook, device):
    layer = kind(nn.Linear(WIDTH, WIDTH)).to(device)
    layer.last.register_forward_hook(lambda _, inputs, y: hook(layer, y))
    return layer


@pytest.mark.parametrize("checkpointed", [False, True])
def test_the_steps_before_it_are_fused_and_its_effects_happen(checkpointed, x, device):
    layer = Layer(Untraceable()).to(device)
    caller = nn.Sequential(layer)
    if checkpointed:
        caller.forward = lambda x: checkpoint(layer, x, use_reentrant=False)
    seen = compare(forward_and_backward(caller, x))
    assert seen.replaced["Layer"] == {"add_rms_norm"}
    assert seen.left["Layer"] == "it sets last.calls"
    assert layer.last.calls == 2 * (1 + checkpointed)


@pytest.mark.parametrize("change", [lambda y: y[:1, :1], lambda y: y.mT.contiguous().mT])
def test_its_result_may_have_any_shape(change, x, device):
    results = iter([lambda y: y, lambda y: y, change, change])
    layer = hooked(Layer, lambda _, y: next(results)(y), device)
    for _ in range(2):
        assert "Layer" in compare(forward_and_backward(layer, x)).replaced


def test_what_it_changes_in_the_layer_is_seen(x, device):
    layer = hooked(Layer, lambda layer, _: setattr(layer, "gain", 5.0), device)

    def run():
        layer.gain = 2.0
        return forward_and_backward(layer, x)()

    assert "Layer" in compare(run).replaced


def test_its_results_are_unpacked_and_counted(x, device):
    extras = [None]
    layer = hooked(Unpacking, lambda _, y: (y, *extras), device)
    assert "Unpacking" in compare(forward_and_backward(layer, x)).replaced
    extras.append(None)
    with pytest.raises(ValueError, match="too many values to unpack"):
        layer(x)


@pytest.mark.parametrize("kind", [Branching, InPlace])
def test_code_that_would_have_to_look_at_its_result_stays_stock(kind, x, device):
    seen = compare(forward_and_backward(hooked(kind, lambda _, y: None, device), x))
    assert kind.__name__ not in seen.replaced
    assert seen.left[kind.__name__] == "last has hooks"


def test_the_whole_layer_is_a_program_once_the_hook_is_gone(x, device):
    layer = Layer(nn.Linear(WIDTH, WIDTH)).to(device)
    with layer.last.register_forward_hook(lambda *_: None):
        assert compare(forward_and_backward(layer, x)).left["Layer"] == "last has hooks"
    assert "Layer" not in compare(forward_and_backward(layer, x)).left


class Nested(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.mix, self.norm = nn.Linear(WIDTH, WIDTH), nn.RMSNorm(WIDTH, eps=1e-5)
        self.inner = inner

    def forward(self, x):
        return x + self.inner(self.norm(self.mix(x)))


def test_only_a_call_in_the_traced_function_itself_is_opaque(x, device):
    layer = Nested(Nested(Untraceable())).to(device)
    assert compare(forward_and_backward(layer, x)).replaced["Nested"] == {"rms_norm"}
    assert layer.inner.inner.calls == 2
