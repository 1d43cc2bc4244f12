"""What kernels cannot do in a backward pass, the ops' references do."""

import warnings

import pytest
import references
import tiny_models
import torch
from kernel_spy import spying
from op_cases import CASES, Make
from steps import Rows, assert_near

import warpfit
import warpfit.auto
from warpfit._core import ledger
from warpfit._ops.blocked_attention import blocked_attention
from warpfit._ops.causal_conv import causal_conv
from warpfit._ops.delta_rule import delta_rule
from warpfit._ops.gated_rms_norm import gated_rms_norm


def delta_inputs(make):
    decay = -make.fixed(1, 5, 2).square()
    return (
        make(1, 5, 1, 8),
        make(1, 5, 1, 8),
        make(1, 5, 2, 8),
        decay,
        make.fixed(1, 5, 2).sigmoid(),
    )


OPS = {str(case): (case.ours, case.reference, case.inputs) for case in CASES if case.sweep} | {
    "gated_rms_norm": (
        gated_rms_norm,
        references.gated_rms_norm,
        lambda make: (make(3, 16), make(3, 16), make(16)),
    ),
    "causal_conv": (
        lambda *inputs: causal_conv(*inputs, keeps_state=True),
        references.causal_conv,
        lambda make: (make(2, 7, 8), make(8, 4), make(8)),
    ),
    "delta_rule": (
        lambda *inputs: delta_rule(*inputs, keeps_state=True),
        references.delta_rule,
        delta_inputs,
    ),
    "blocked_attention": (
        lambda *inputs: blocked_attention(*inputs, 0.3, 4, None),
        lambda *inputs: references.causal_attention(*inputs, 0.3, 4),
        lambda make: (make(2, 4, 9, 8), make(2, 2, 9, 8), make(2, 2, 9, 8)),
    ),
}


def loss_and_leaves(function, inputs):
    outputs = function(*inputs)
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    make = Make(torch.float32, outputs[0].device, seed=1)
    loss = sum(((0.1 * y).sin() * make.fixed(*y.shape)).sum() for y in outputs)
    return loss, [x for x in inputs if x.requires_grad]


def second_order(loss, leaves):
    slopes = torch.autograd.grad(loss, leaves, create_graph=True)
    return slopes, torch.autograd.grad(sum(x.square().sum() for x in slopes), leaves)


def batched(loss, leaves):
    weights = torch.tensor([1.0, -2.0], device=loss.device)
    return torch.autograd.grad(loss, leaves, weights, is_grads_batched=True)


def vmapped(loss, leaves):
    weights = torch.tensor([1.0, -2.0], device=loss.device)
    return torch.vmap(lambda weight: torch.autograd.grad(loss, leaves, weight))(weights)


def under_autocast(loss, leaves):
    with torch.autocast(loss.device.type, torch.bfloat16):
        return torch.autograd.grad(loss, leaves)


@pytest.mark.parametrize("backward", [second_order, batched, vmapped])
@pytest.mark.parametrize("name", OPS)
def test_unusual_backward_passes(name, backward, device, launches):
    ours, reference, inputs = OPS[name]
    inputs = inputs(Make(torch.float32, device))
    found = backward(*loss_and_leaves(ours, inputs))
    assert launches() > 0
    assert_near(found, backward(*loss_and_leaves(reference, inputs)), 2e-4)


@pytest.mark.parametrize("name", OPS)
def test_a_backward_kernel_that_fails(name, device, monkeypatch):
    def broken(*_):
        raise warpfit.Error("a planted compile error")

    ours, reference, inputs = OPS[name]
    inputs = inputs(Make(torch.float32, device))
    monkeypatch.setattr(ledger, "_warned", set())
    started = loss_and_leaves(ours, inputs)
    with spying(broken), warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        found = torch.autograd.grad(*started)
    # A head that is fused with its loss finds its gradients in the forward pass.
    assert len(seen) == 1 or name.startswith("linear_cross_entropy")
    assert_near(found, torch.autograd.grad(*loss_and_leaves(reference, inputs)), 1e-4)


@pytest.mark.parametrize("checkpointed", [False, True])
class TestInAModel:
    @pytest.fixture
    def model(self, device, checkpointed):
        model = tiny_models.model("qwen3-4b", device, attention="eager")
        if checkpointed:
            model.gradient_checkpointing_enable({"use_reentrant": False})
        return model

    @staticmethod
    def started(model):
        ids = tiny_models.tokens(device=model.device)
        return model(ids, labels=ids, use_cache=False).loss, list(model.parameters())

    @pytest.mark.parametrize("backward", [second_order, batched, under_autocast])
    def test_unusual_backward_passes(self, backward, model):
        rows = Rows()
        found = backward(*self.started(model))
        assert rows.replaced("Qwen3DecoderLayer")
        with warpfit.disabled():
            expected = backward(*self.started(model))
        assert_near(found, expected, 3e-2 if backward is under_autocast else 2e-4)

    def test_backward_kernels_that_fail(self, model, monkeypatch):
        def on_call(name, kernel, values):
            if name.endswith("_backward") or name == "scale_all":
                raise warpfit.Error("a planted compile error")
            kernel(*values)

        monkeypatch.setattr(ledger, "_warned", set())
        rows = Rows()
        with spying(on_call), pytest.warns(RuntimeWarning, match="planted") as seen:
            found = torch.autograd.grad(*self.started(model))
        assert len(seen) == 1
        assert rows.left("the backward pass of swiglu") == {"a planted compile error": 2}
        with warpfit.disabled():
            assert_near(found, torch.autograd.grad(*self.started(model)), 1e-4)
