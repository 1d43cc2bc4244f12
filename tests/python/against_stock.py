"""Runs something as stock and with warpfit, and tells what the report says of it."""

import contextlib
from dataclasses import dataclass, field

import torch

import warpfit
import warpfit.auto
from warpfit._core import ledger

TOLERANCES = {torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}


@dataclass
class Seen:
    replaced: dict[str, set[str]] = field(default_factory=dict)  # ops, by subject
    left: dict[str, str] = field(default_factory=dict)  # reasons, by subject
    launches: int = 0


@contextlib.contextmanager
def watching():
    seen, launches = Seen(), warpfit.stats()["launches"]
    before = {entry: entry.calls for entry in ledger.entries()}
    yield seen
    seen.launches = warpfit.stats()["launches"] - launches
    for entry in ledger.entries():
        if entry.calls > before.get(entry, 0):
            if entry.replaced:
                seen.replaced.setdefault(entry.subject, set()).update(entry.detail.split(", "))
            else:
                seen.left[entry.subject] = entry.detail


def compare(run, tolerance=TOLERANCES[torch.float32]):
    """`run` returns a list of tensors. They must be stock's, in dtype and within the tolerance."""
    torch.manual_seed(0)
    with warpfit.disabled(), watching() as unpatched:
        expected = [each.detach().clone() for each in run()]
    assert not unpatched.launches
    torch.manual_seed(0)
    with watching() as seen:
        actual = run()
    assert [(each.shape, each.dtype) for each in actual] == [(e.shape, e.dtype) for e in expected]
    for index, (ours, stock) in enumerate(zip(actual, expected, strict=True)):
        error = (ours.double() - stock.double()).norm()
        assert error <= tolerance * stock.double().norm(), f"result {index}"
    assert seen.launches or not seen.replaced
    return seen


def gradients(module):
    return [p.grad for p in module.parameters() if p.grad is not None]


def training_step(model, tokens, **arguments):
    """The loss is computed here, so that all launches are the layers'."""

    def run():
        model.zero_grad()
        logits = model(tokens, **arguments).logits
        loss = torch.nn.functional.cross_entropy(logits.float().flatten(0, 1), tokens.flatten())
        loss.backward()
        return [loss, logits, *gradients(model)]

    return run


def forward_and_backward(module, *inputs):
    def run():
        module.zero_grad()
        leaves = [each.detach().requires_grad_() for each in inputs]
        result = module(*leaves)
        ramp = torch.linspace(-1, 2, result.numel(), device=result.device).view(result.shape)
        (result * ramp).sum().backward()
        return [result, *(each.grad for each in leaves), *gradients(module)]

    return run
