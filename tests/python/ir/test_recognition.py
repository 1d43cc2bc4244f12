"""What is taken for an op, and what only looks like one."""

import pytest
import tiny_models
import torch
from against_stock import TOLERANCES, compare, forward_and_backward, training_step, watching
from batches import other
from torch import nn
from torch.nn import functional

import warpfit
from warpfit import ops
from warpfit._compile.passes import recognition
from warpfit._ops.patterns import tensors
from warpfit._ops.rms_norm import NORMALISED

WIDTH = 32


class Formula(nn.Module):
    def __init__(self, formula):
        super().__init__()
        self.formula = formula
        self.weight = nn.Parameter(torch.randn(WIDTH, generator=torch.Generator().manual_seed(1)))

    def forward(self, *inputs):
        return self.formula(self.weight, *inputs)


def ops_for(formula, device, *shapes, dtype=torch.bfloat16):
    module = Formula(formula).to(device, dtype)
    generator = torch.Generator().manual_seed(2)
    inputs = [
        torch.randn(s, generator=generator).to(device, dtype) for s in shapes or [(3, 5, WIDTH)]
    ]
    seen = compare(forward_and_backward(module, *inputs), TOLERANCES[dtype])
    assert ("Formula" in seen.replaced) != ("Formula" in seen.left)
    return seen.replaced.get("Formula", set())


def unit(x, eps=1e-5):
    x = x.float()
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + eps)


def turned(x):
    first, second = x.chunk(2, -1)
    return torch.cat((-second, first), -1)


NORMS = {
    "rounded before the weight": lambda w, x: w * unit(x).to(x.dtype),
    "rounded after the weight": lambda w, x: (w * unit(x)).to(x.dtype),
    "one plus the weight": lambda w, x: (unit(x) * (1.0 + w.float())).type_as(x),
    "no weight": lambda w, x: unit(x).to(x.dtype),
    "a division": lambda w, x: (
        (y := x.float()) / ((y * y).mean(dim=2, keepdim=True) + 1e-5).sqrt()
    ).to(x.dtype),
    "only the mean in float32": lambda w, x: (
        w * (x * (x.float().square().mean(-1, True) + 1e-5) ** -0.5).to(w.dtype)
    ),
}


@pytest.mark.parametrize("name", NORMS)
def test_each_norm_keeps_its_own_roundings(name, device):
    assert ops_for(NORMS[name], device) == {"rms_norm"}
    module = Formula(NORMS[name]).to(device, torch.bfloat16)
    x = torch.randn(50, 40, WIDTH, device=device).bfloat16()
    # Another order of roundings changes a quarter of all elements.
    assert (module(x) != NORMS[name](module.weight, x)).float().mean() < 0.01


NEAR_MISSES = {
    "a clamped mean": lambda w, x: w * x * (x.pow(2).mean(-1, True).clamp(max=1e6) + 1e-5).rsqrt(),
    "epsilon outside the root": lambda w, x: w * (x / (x.pow(2).mean(-1, True).sqrt() + 1e-5)),
    "a sum for the mean": lambda w, x: w * (x * (x.pow(2).sum(-1, True) + 1e-5).rsqrt()),
    "a mean over tokens": lambda w, x: w * (x * (x.pow(2).mean(1, True) + 1e-5).rsqrt()),
    "a detached scale": lambda w, x: w * (x * (x.detach().pow(2).mean(-1, True) + 1e-5).rsqrt()),
    "a doubled epsilon": lambda w, x: x * x.pow(2).mean(-1, True).add(1e-5, alpha=2).rsqrt(),
    "halves in their order": lambda w, x: torch.cat((-x[..., :16], x[..., 16:]), -1),
    "unequal halves": lambda w, x: torch.cat((-x[..., 8:], x[..., :8]), -1),
    "interleaved pairs": lambda w, x: torch.cat((-x[..., 1::2], x[..., ::2]), -1),
}


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_a_near_miss_is_left(name, device):
    assert ops_for(NEAR_MISSES[name], device, dtype=torch.float32) == set()


@pytest.mark.parametrize(
    "between", [lambda x: x.clamp(max=1e4), lambda x: functional.dropout(x, 0.3)]
)
def test_a_step_inside_a_gate_is_kept(between, device):
    def formula(w, gate, up):
        return between(functional.silu(gate)) * up

    assert "swiglu" not in ops_for(formula, device, (3, WIDTH), (3, WIDTH), dtype=torch.float32)


@pytest.mark.parametrize(
    ("op", "formula"),
    [
        ("swiglu", lambda w, x: x[..., 16:] * functional.silu(x[..., :16])),
        ("swiglu", lambda w, x: x[..., :16] * functional.silu(x[..., 16:])),
        ("geglu", lambda w, x: functional.gelu(x, approximate="tanh") * x.cos()),
        ("rotate_half", lambda w, x: turned(x)),
        ("rms_norm", lambda w, x: functional.rms_norm(x, (WIDTH,), w, 1e-5)),
        ("rms_norm_add", lambda w, x: x.cos() + w * unit(x).to(x.dtype)),
        ("add_rms_norm", lambda w, x: unit(total := x + x.cos()).to(x.dtype) * total),
        ("softmax", lambda w, x: x.softmax(-1, torch.float32).to(x.dtype)),
        ("layer_norm", lambda w, x: functional.layer_norm(x.float(), (WIDTH,), w.float()).to(x)),
    ],
)
def test_an_op_is_recognised(op, formula, device):
    assert ops_for(formula, device) == {op}


@pytest.mark.parametrize("width", [WIDTH, 8])
def test_rotation_of_all_or_a_part_of_strided_heads(width, device):
    def formula(w, x, tables):
        cos, sin = tables.detach().unbind()
        heads = x[..., :WIDTH].transpose(1, 2)
        head, tail = heads[..., :width], heads[..., width:]
        rotated = head * cos.unsqueeze(1) + turned(head) * sin.unsqueeze(1)
        return torch.cat((rotated, tail), -1) + tables.mean()

    assert ops_for(formula, device, (3, 5, 4, 2 * WIDTH), (2, 3, 5, width)) == {"rotary"}


def test_a_result_that_stock_returns_dense_can_be_viewed(device):
    module = Formula(lambda w, x: turned(x.transpose(0, 1)))
    x = torch.randn(3, 5, WIDTH, device=device)
    assert compare(lambda: [module(x).view(-1)]).replaced["Formula"] == {"rotate_half"}


@pytest.mark.parametrize(
    ("fault", "expected"),
    [
        ({}, {"rms_norm"}),
        ({"rounding": "after_weight"}, set()),
        ({"offset": 1e-2}, set()),
        ({"eps": 2e-5}, set()),
    ],
)
def test_the_probe_rejects_a_wrong_match(fault, expected, device, monkeypatch):
    spec, stock = ops.rms_norm.spec, recognition.arguments
    weighted = NORMALISED * tensors("weight")[0]
    monkeypatch.setattr(spec, "spelling", weighted)
    monkeypatch.setattr(recognition, "arguments", lambda of, found: stock(of, found | fault))
    label = str(fault)  # A formula that reads another value gets another trace.
    assert ops_for(lambda w, x: label and w * unit(x).to(x.dtype), device) == expected


@pytest.mark.parametrize("family", ["glm4", "cohere", "ernie4_5"])
def test_interleaved_rope_is_recognised_in_models(family, device):
    model = other(family, device, head_dim=16, initializer_range=0.2).bfloat16().float()
    step, layer = training_step(model, tiny_models.tokens(device=device)), model.model.layers[0]
    assert "rotary_interleaved" in compare(step).replaced[type(layer).__name__]

    exact = [each.detach().clone() for each in step()]
    model.bfloat16()

    def error():
        return sum((x - y).norm() / y.norm() for x, y in zip(step(), exact, strict=True))

    with warpfit.disabled():
        stocks = error()
    with watching() as seen:
        assert error() < 1.25 * stocks
    assert "rotary_interleaved" in seen.replaced[type(layer).__name__]


@pytest.mark.parametrize(
    ("starts", "reads_early", "is_whole"),
    [
        ((0, 16), False, True),
        ((16, 0), False, True),
        ((0, 16), True, False),
        ((0, 8, 16), False, False),
    ],
)
def test_columns_that_are_copied_into_an_empty_tensor(starts, reads_early, is_whole, device):
    def formula(weight, x):
        whole, total = x.new_empty(x.shape), 0
        for place, start in enumerate(starts):
            whole[..., start : start + 16].copy_(x[..., 8:24] * (place + 1))
            total = total + whole[..., :16] * 2 if reads_early else 0
        return unit(whole + (torch.cat((total, total), -1) if reads_early else x)) * weight

    assert bool(ops_for(formula, device, dtype=torch.float32)) == is_whole
