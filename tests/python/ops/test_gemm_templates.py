"""Hopper's GEMMs against float64: in emulation, or on such a GPU."""

import pytest
import torch
from hopper import assert_rounded, emulating, random, within
from kernel_spy import run_every_configuration

from warpfit._core import runtime
from warpfit._ops.activation import function_of, geglu, swiglu

BF16, F16 = torch.bfloat16, torch.float16
# More tiles than the emulated card has processors, and more steps than a ring has stages.
SWEPT = 520, 392, 200
ODD = [(1, 8, 8), (129, 264, 72), (64, 136, 520)]


def forward(like, rows, cols, depth, *, full=False):
    x, weight = random(rows, depth, like=like), random(cols, depth, like=like)
    exact, extras = x.double() @ weight.double().T, ()
    y, has_margins = within(rows, cols, like=like)
    if full:
        bias, s, b = (random(*shape, like=like) for shape in [(cols,), (rows, 24), (cols, 24)])
        y.copy_(random(rows, cols, like=like))
        exact += bias.double() + y.double() + s.double() @ b.double().T
        extras = bias, y, s, b
    runtime.builtin("_gemm")(x, weight, y, *extras)
    assert_rounded(y, exact)
    assert has_margins()


def input_gradient(like, rows, cols, depth, *, full=False):
    depths = (depth, 16, 72, 8) if full else (depth,)
    terms = [(random(rows, each, like=like), random(each, cols, like=like)) for each in depths]
    addend = random(rows, cols, like=like) if full else None
    exact = sum(dy.double() @ weight.double() for dy, weight in terms) + (addend if full else 0)
    dx, has_margins = within(rows, cols, like=like)
    runtime.builtin("_gemm_input_gradient")(*terms[0], dx, addend, *sum(terms[1:], ()))
    assert_rounded(dx, exact)
    assert has_margins()


def weight_gradient(like, tokens, cols, rows, *, full=False):
    dy, x = random(tokens, rows, like=like), random(tokens, cols, like=like)
    dweight, has_margins = within(rows, cols, like=like)
    dweight.copy_(random(rows, cols, like=like))
    exact = dy.double().T @ x.double() + (dweight if full else 0)
    runtime.builtin("_gemm_weight_gradient")(dy, x, dweight, dweight if full else None)
    assert_rounded(dweight, exact)
    assert has_margins()


def glu(like, rows, cols, depth, *, full=False, form=()):
    x, weights = random(rows, depth, like=like), random(2 * cols, depth, like=like) / depth**0.5
    exact, adapter = x.double() @ weights.double().T, ()
    if full:
        s, b = random(rows, 16, like=like), random(2 * cols, 16, like=like) / 4
        exact, adapter = exact + s.double() @ b.double().T, (s, *b.chunk(2))
    both, bare = like.new_empty(rows, 2 * cols), like.new_empty(rows, cols)
    y, has_margins = within(rows, cols, like=like)
    kernel = runtime.builtin("_gemm_glu")
    kernel(x, *weights.chunk(2), y, *both.chunk(2, 1), function_of(*form), *adapter)
    assert_rounded(both, exact)
    assert_rounded(y, gated(both.double(), form), roundings=2)
    assert has_margins()
    if full:
        kernel(x, *weights.chunk(2), bare, None, None, function_of(*form), *adapter)
        assert torch.equal(bare, y)


def glu_backward(like, rows, cols, depth, *, full=False, form=()):
    dy, weight = random(rows, depth, like=like), random(depth, cols, like=like)
    both, dx, extras = random(rows, 2 * cols, like=like), dy.double() @ weight.double(), ()
    if full:
        ds, a = random(rows, 16, like=like), random(16, cols, like=like)
        dx, extras = dx + ds.double() @ a.double(), (like.new_empty(rows, cols), ds, a)
    found, has_margins = within(rows, 2 * cols, like=like)
    runtime.builtin("_gemm_glu_backward")(
        dy, weight, *both.chunk(2, 1), *found.chunk(2, 1), function_of(*form), *extras
    )
    x = gated(wide := both.double().requires_grad_(), form)
    assert_rounded(found, *torch.autograd.grad(x, wide, dx))
    assert has_margins()
    if full:
        assert_rounded(extras[0], x, roundings=2)


def gated(both, form):
    return (geglu if form else swiglu).spec.reference(both, None, *form)


CHECKS = forward, input_gradient, weight_gradient, glu, glu_backward


@pytest.mark.parametrize("full", [False, True])
@pytest.mark.parametrize("check", CHECKS)
def test_sizes_that_fill_no_tile(check, full, hopper):
    for sizes in ODD:
        check(torch.empty(0, dtype=BF16 if full else F16, device=hopper), *sizes, full=full)


@pytest.mark.parametrize("form", ["none", "tanh"])
@pytest.mark.parametrize("check", [glu, glu_backward])
def test_geglu(check, form, hopper):
    check(torch.empty(0, dtype=BF16, device=hopper), 40, 72, 64, form=(form,))


@pytest.mark.parametrize(
    ("check", "full"),
    [
        (input_gradient, True),
        (glu, False),
        *(pytest.param(check, False, marks=pytest.mark.slow) for check in CHECKS[:3]),
        *(pytest.param(check, True, marks=pytest.mark.slow) for check in (*CHECKS[::2], glu)),
    ],
)
def test_every_configuration(check, full, hopper):
    like = torch.empty(0, dtype=BF16, device=hopper)
    sizes = [size * (5 if like.is_cuda else 1) for size in SWEPT]
    assert run_every_configuration(lambda: check(like, *sizes, full=full), emulating()) >= 6
