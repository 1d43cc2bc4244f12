"""Hopper's attention against float64: in emulation, or on such a GPU."""

import pytest
import torch
from hopper import emulating, random
from kernel_spy import run_every_configuration

from warpfit._core import runtime

BF16, F16 = torch.bfloat16, torch.float16


def reference(q, k, v, sinks, dy, sees, scale, cap, rounded=lambda x: x):
    """Both passes in float64. `rounded` is applied where every flash kernel has to round."""
    q, k, v, dy = (x.double() for x in (q, k, v, dy))
    groups = k.shape[2]
    k, v = (x.repeat_interleave(q.shape[2] // groups, 2) for x in (k, v))
    scores = torch.einsum("bqhd,bkhd->bhqk", q, k) * scale
    slope = 1 if cap is None else 1 - (scores / cap).tanh() ** 2
    scores = (scores if cap is None else cap * (scores / cap).tanh()).masked_fill(~sees, -torch.inf)
    log_sums = scores.logsumexp(-1)
    log_sums = log_sums if sinks is None else log_sums.logaddexp(sinks[:, None])
    p = (scores - log_sums[..., None]).exp()
    y = rounded(torch.einsum("bhqk,bkhd->bqhd", rounded(p), v))
    deltas = (dy * y).sum(-1).mT
    ds = rounded(p * slope * (torch.einsum("bqhd,bkhd->bhqk", dy, v) - deltas[..., None]))
    dq = torch.einsum("bhqk,bkhd->bqhd", ds, k) * scale
    dk, dv = (
        torch.einsum("bhqk,bqhd->bkhd", *pair).unflatten(2, (groups, -1)).sum(3)
        for pair in ((ds * scale, q), (rounded(p), dy))
    )
    return log_sums, y, *map(rounded, (dq, dk, dv))


def sink_terms(sinks, log_sums, y, dy):
    """What each token adds to the sinks' gradient. It needs no rounding but that of `y`."""
    return -(sinks[:, None] - log_sums).exp() * (dy.double() * y.double()).sum(-1).mT


def test_the_reference_has_autograds_gradients():
    shapes = (1, 9, 4, 8), (1, 9, 2, 8), (1, 9, 2, 8), (4,), (1, 9, 4, 8)
    *inputs, dy = (torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes)
    log_sums, y, *grads = reference(*inputs, dy, visible(9, None, 4, True, "cpu"), 0.3, 2.0)
    terms = sink_terms(inputs[3], log_sums, y, dy)
    torch.testing.assert_close((*grads, terms.sum((0, 2))), torch.autograd.grad(y, inputs, dy))


def visible(tokens, offsets, window, causal, device):
    places = torch.arange(tokens, device=device)
    behind = places[:, None] - places
    sees = (behind >= 0) & (behind < (window or tokens)) if causal else behind > -tokens
    if offsets is None:
        return sees
    owners = torch.bucketize(places, offsets, right=True)
    is_inside = (places >= offsets[0]) & (places < offsets[-1])
    return sees & (owners[:, None] == owners) & is_inside | (behind == 0)


def check(like, tokens, *, width=128, batch=1, heads=(2, 1), shares=1, offsets=None, **options):
    window, causal, cap = options.get("window", 0), options.get("causal", True), options.get("cap")
    torch.manual_seed(tokens)
    # The queries lie as a KV cache does, and the keys and values as the halves of a projection.
    q = random(batch, heads[0], tokens, width, like=like).transpose(1, 2)
    k, v = random(batch, tokens, 2 * heads[1], width, like=like).chunk(2, 2)
    dy = random(*q.shape, like=like)
    sinks = random(heads[0], like=like.float()) + 2 if options.get("sinks") else None
    offsets = offsets and torch.tensor(offsets, dtype=torch.int32, device=like.device)
    scale = options.get("scale", width**-0.5)
    settings = offsets, sinks, scale, window, int(causal), int(cap is not None), cap

    y, dq = like.new_empty(q.shape), like.new_empty(q.shape)
    log_sums, terms = like.new_empty(2, batch, heads[0], tokens, dtype=torch.float32)
    dk, dv = like.new_empty(2, batch, tokens, heads[1] * shares, width)
    runtime.builtin("_attention")(q, k, v, y, log_sums, *settings)
    terms = None if sinks is None else terms
    runtime.builtin("_attention_backward")(dy, q, k, v, y, log_sums, dq, dk, dv, terms, *settings)

    given = q, k, v, sinks, dy, visible(tokens, offsets, window, causal, like.device), scale, cap
    exact_sums, *exact = reference(*given)
    _, *unavoidable = reference(*given, lambda x: x.to(like.dtype).double())
    assert (log_sums - exact_sums).abs().max() < (1e-4 if cap is None else 5e-3)
    dk, dv = (x.double().unflatten(2, (-1, shares)).sum(3) for x in (dk, dv))
    for ours, right, flash in zip((y, dq, dk, dv), exact, unavoidable, strict=True):
        error, allowed = ours - right, flash - right
        assert error.norm() <= 1.2 * allowed.norm() + 1e-4
        assert error.abs().max() <= 2.5 * allowed.abs().max() + 1e-4
    if sinks is not None:
        right = sink_terms(sinks, exact_sums, y, dy)
        torch.testing.assert_close(terms.double(), right, rtol=1e-4, atol=1e-5)


CASES = {
    "one token": {"tokens": 1},
    "a batch": {"tokens": 131, "batch": 2, "heads": (4, 2)},
    "shares": {"tokens": 70, "heads": (4, 1), "shares": 2},
    "a window": {"tokens": 400, "window": 100},
    "a window of two": {"tokens": 140, "window": 2},
    "a window past the row": {"tokens": 70, "window": 2**31 - 1},
    "packed": {"tokens": 450, "offsets": [0, 1, 130, 130, 140, 450]},
    "packed with a window": {"tokens": 300, "offsets": [0, 200, 300], "window": 70},
    "tokens outside the samples": {"tokens": 300, "offsets": [3, 50, 120]},
    "bidirectional": {"tokens": 300, "offsets": [0, 100, 290, 300], "causal": False},
    "a soft cap": {"tokens": 150, "cap": 2.0},
    "sinks": {"tokens": 150, "sinks": True, "window": 20},
}


@pytest.mark.parametrize("width", [64, 128, 256])
def test_both_passes(width, hopper):
    like = torch.empty(0, dtype=BF16, device=hopper)
    for case in CASES.values():
        check(like, width=width, **case)


def test_f16_and_a_scale_that_would_overflow_the_lowest_float(hopper):
    check(torch.empty(0, dtype=F16, device=hopper), 200, width=64, window=10, scale=0.75)


def test_offsets_in_disorder_touch_nothing_else(hopper):
    q = random(1, 200, 1, 64, like=torch.empty(0, dtype=BF16, device=hopper))
    offsets = torch.tensor([-5, 150, 20, 2**31 - 1, 7], dtype=torch.int32, device=hopper)
    y, *grads = results = q.new_empty(4, *q.shape)
    log_sums = q.new_empty(1, 1, 200, dtype=torch.float32)
    runtime.builtin("_attention")(q, q, q, y, log_sums, offsets, None, 0.1)
    runtime.builtin("_attention_backward")(
        q, q, q, q, y, log_sums, *grads, None, offsets, None, 0.1
    )
    assert results[0].isfinite().all()


@pytest.mark.parametrize(
    "width", [128, *(pytest.param(each, marks=pytest.mark.slow) for each in (64, 256))]
)
def test_every_configuration(width, hopper):
    like = torch.empty(0, dtype=BF16, device=hopper)
    tokens, heads = (3000, (16, 8)) if like.is_cuda else (390, (2, 2))

    def run():
        check(like, tokens, width=width, heads=heads, offsets=[0, 40, tokens])

    assert run_every_configuration(run, emulating()) >= 2
