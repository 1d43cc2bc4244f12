"""What the tests of a training step share: a run beside stock's, and the report's rows."""

import contextlib
import copy
from collections import Counter

import torch

import warpfit
from warpfit._core import ledger

# For Gemma 4, where a test has no use for its other four kinds, which each take a trace.
TWO_KINDS_OF_LAYER = {
    "num_hidden_layers": 2,
    "layer_types": ["sliding_attention", "full_attention"],
    "num_kv_shared_layers": 0,
}


def _calls():
    return Counter({(e.replaced, e.subject, e.detail): e.calls for e in ledger.entries()})


class Rows:
    """The calls that the report gained, as {detail: count} for one subject."""

    def __init__(self):
        self._before = _calls()

    def replaced(self, subject):
        return self._gained(True, subject)

    def left(self, subject):
        return self._gained(False, subject)

    def _gained(self, *kind):
        return {key[2]: n for key, n in (_calls() - self._before).items() if key[:2] == kind}


def beside_stock(model, run):
    """`run(model)` and the gradients that it leaves, with warpfit and without."""
    outcomes = []
    for switch in (contextlib.nullcontext(), warpfit.disabled()):
        twin = copy.deepcopy(model)
        with switch:
            result = run(twin)
        grads = {name: p.grad for name, p in twin.named_parameters() if p.grad is not None}
        outcomes.append((result, grads))
    return outcomes


def assert_like_stock(model, run, tolerance=1e-4):
    ours, stock = beside_stock(model, run)
    assert ours[1].keys() == stock[1].keys()
    assert_near(ours, stock, tolerance)


def assert_near(ours, stock, tolerance):
    """Each tensor's error is measured against its own norm."""
    leaves = (torch.utils._pytree.tree_leaves_with_path(tree) for tree in (ours, stock))
    for (path, actual), (_, expected) in zip(*leaves, strict=True):
        if not isinstance(expected, torch.Tensor):
            assert actual == expected, path
            continue
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), path
        error = (actual.double() - expected.double()).norm()
        assert error <= tolerance * expected.double().norm(), path


def loss_and_backward(**inputs):
    def run(model):
        loss = model(**inputs).loss
        loss.backward()
        return loss.detach()

    return run
