"""Attention with sinks on every route, against the formula in float64."""

import pytest
import torch
from imitated_cards import imitate
from steps import Rows, assert_near
from test_attention import BLOCKED, operands, with_gradients
from test_contests import card, winner  # noqa: F401
from torch._subclasses import FakeTensorMode

from warpfit._hf.attention import within_band
from warpfit._hf.masks import BandMask
from warpfit._ops import attention, blocked_attention, hopper_attention
from warpfit._ops.boundaries import Boundaries
from warpfit._ops.padding import Padding

BF16, LENGTH, SCALE = torch.bfloat16, 70, 0.2
SPANS = (0, LENGTH), (3, 9), (40, LENGTH)  # of each row's real tokens
LAYOUTS = {
    "plain": lambda _: None,
    "packed": lambda device: Boundaries([LENGTH, 1, 69, 30, 40], device),
    "padded": lambda device: Padding(
        torch.tensor([[a <= i < b for i in range(LENGTH)] for a, b in SPANS]), device
    ),
}
every_mask = pytest.mark.parametrize(
    ("layout", "window"), [(name, window) for name in LAYOUTS for window in (None, 20)]
)


def ours(query, key, value, sinks, mask):
    return within_band(query, key, value, SCALE, mask, sinks)


def by_formula(query, key, value, sinks, mask):
    key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
    shares = (query @ key.mT * SCALE).exp() * mask.value()
    return (shares / (shares.sum(-1, True) + sinks.exp()[:, None, None]) @ value).transpose(1, 2)


def check(layout, window, device, dtype, run=with_gradients, roundings=1):
    """Returns the kernels that ran."""
    heads, grad = operands(len(SPANS), 4, 2, LENGTH, 64, device, dtype)
    tensors = *heads, torch.tensor([3.0, -1.0, 5.0, 1.0], device=device)
    mask, rows = BandMask(len(SPANS), LENGTH, window, device, LAYOUTS[layout](device)), Rows()
    found = run(ours, tensors, grad, mask)
    exact = run(by_formula, [x.double() for x in tensors], grad.double(), mask)
    tolerance = 1e-5 if dtype == torch.float32 else roundings * 2**-7
    assert_near(found[:-1], exact[:-1], tolerance)
    assert_near(found[-1], exact[-1], 4 * tolerance)  # A sink's terms mostly cancel.
    assert not rows.left("attention")
    return rows.replaced("attention").keys() - {"one call for each sample"}


@pytest.fixture
def ampere(device, monkeypatch):
    if device.type == "cpu":
        imitate((8, 0), monkeypatch)
    return device


@every_mask
def test_on_batched_gemms(layout, window, device, monkeypatch):
    monkeypatch.setattr(blocked_attention, "MOST_QUERIES", 64)
    assert check(layout, window, device, torch.float32) == {BLOCKED}


@every_mask
def test_on_pytorchs_flash_kernel(layout, window, ampere):
    (kernel,) = check(layout, window, ampere, BF16)
    assert "flash attention" in kernel
    assert kernel != hopper_attention.NAME


@pytest.mark.parametrize(("layout", "window"), [("plain", None), ("packed", 20), ("padded", None)])
def test_on_hoppers_templates(layout, window, winner):  # noqa: F811
    assert check(layout, window, winner, BF16) == {hopper_attention.NAME}


def second_derivatives(function, tensors, grad, mask):
    leaves = [x.detach().requires_grad_() for x in tensors]
    first = torch.autograd.grad(function(*leaves, mask), leaves, grad, create_graph=True)
    total = sum(x.double().square().sum() for x in first)
    return [x.double() for x in torch.autograd.grad(total, leaves)]


@pytest.mark.parametrize(
    ("layout", "dtype"), [("plain", torch.float32), ("plain", BF16), ("padded", BF16)], ids=str
)
def test_second_derivatives(layout, dtype, ampere):
    check(layout, None, ampere, dtype, second_derivatives, roundings=4)


def test_second_derivatives_of_hoppers_templates(winner):  # noqa: F811
    assert check("plain", 20, winner, BF16, second_derivatives, 4) == {hopper_attention.NAME}


def test_the_flash_calls_fit_pytorchs_schemas():
    with FakeTensorMode():
        q = torch.empty(2, 33, 8, 64, device="cuda", dtype=BF16)
        options = (None, None, 33, 33), 0.1, 8, True
        output, log_sums, *unused = attention.flash_kernel(q, q, q, *options)
        assert log_sums.mT.shape == output.shape[:-1]
        assert (
            len(attention.flash_gradients(q, (q, q, q, output, log_sums, *unused), *options)) == 3
        )
