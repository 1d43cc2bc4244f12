"""Holds a compiled function to all that a caller can observe of the eager one."""

from dataclasses import dataclass, field

import torch
from fusion_checks import watching
from torch.utils import _pytree as pytree


@dataclass
class Observation:
    error: Exception | None = None
    values: list = field(default_factory=list)  # the results, and then the arguments
    layouts: list = field(default_factory=list)
    gradients: list | Exception = field(default_factory=list)


def _tensors(tree):
    return [each for each in pytree.tree_leaves(tree) if isinstance(each, torch.Tensor)]


def _layout(x, everything):
    """Gives what matters of its strides, and where it lies in the first tensor that it aliases."""
    if not isinstance(x, torch.Tensor) or x.layout != torch.strided or not x.numel():
        return None
    strides = [step for size, step in zip(x.shape, x.stride(), strict=True) if size > 1]
    dense = (each for each in everything if each.layout == torch.strided and each.numel())
    storage = x.untyped_storage().data_ptr()
    place, first = next(
        (place, each)
        for place, each in enumerate(dense)
        if each.untyped_storage().data_ptr() == storage
    )
    return strides, x.requires_grad, place, x.data_ptr() - first.data_ptr()


def observe(function, args, meddle=None):
    """Calls it, and differentiates it. `meddle` gets the results and arguments in between."""
    leaves = [x for x in _tensors(args) if x.requires_grad and x.is_leaf]
    leaves += [x._base for x in _tensors(args) if x._base is not None and x._base.requires_grad]
    try:
        results = pytree.tree_leaves(function(*args))
    except Exception as error:
        return Observation(error)
    everything = [*results, *pytree.tree_leaves(args)]
    seen = Observation(
        values=[x.detach().clone() if isinstance(x, torch.Tensor) else x for x in everything],
        layouts=[_layout(x, _tensors(everything)[::-1]) for x in everything],
    )
    try:
        if meddle is not None:
            meddle(_tensors(results), _tensors(args))
        roots = [y for y in _tensors(results) if y.requires_grad and y.is_floating_point()]
        if roots and leaves:
            weights = [(torch.arange(y.numel()) * 5 % 7 - 2).view(y.shape).to(y) / 4 for y in roots]
            found = torch.autograd.grad(roots, leaves, weights, materialize_grads=True)
            seen.gradients = list(found)
    except RuntimeError as error:
        seen.gradients = error
    return seen


def assert_same_values(ours, eager, exact, rounding):
    """Allows a few roundings of the largest element, and a few times eager's own error.

    `exact` is from a run in float64, or None. `rounding` is the eps of the coarsest dtype.
    """
    assert len(ours) == len(eager)
    for place, (x, y, wide) in enumerate(zip(ours, eager, exact or eager, strict=True)):
        if not isinstance(y, torch.Tensor):
            assert (type(x), x) == (type(y), y), f"value {place}"
            continue
        tolerance = 0
        if (y.is_floating_point() or y.is_complex()) and y.layout == torch.strided:
            finite = y.isfinite()
            size = max(y[finite].abs().max().item() if finite.any() else 0, 1)
            unit = max(rounding, 2e-6) * size
            errors = (y - wide)[finite & wide.isfinite()].abs() if wide.shape == y.shape else []
            # Where eager has overflowed on the way, float64 says nothing about its rounding.
            tolerance = 4 * unit + 4 * min(max(errors.tolist(), default=0), 64 * unit)
        torch.testing.assert_close(
            x,
            y,
            rtol=0,
            atol=tolerance,
            equal_nan=True,
            msg=lambda text: f"value {place}: {text}",  # noqa: B023
        )


def assert_same(ours, eager, exact=None, rounding=0):
    if eager.error is not None:
        # Dynamo has its own class for an error that it meets while it traces.
        is_traced = type(ours.error).__module__.startswith("torch._dynamo")
        assert is_traced or type(ours.error) is type(eager.error), (ours.error, eager.error)
        return
    if ours.error is not None:
        raise ours.error
    exact = exact if exact is not None and exact.error is None else Observation()
    assert_same_values(ours.values, eager.values, exact.values, rounding)
    for place, (own, expected) in enumerate(zip(ours.layouts, eager.layouts, strict=True)):
        assert own == expected, f"value {place} lies as {own}, but eager's as {expected}"
    # What eager has saved and lost to a write, the back end may not need, or may compute again.
    if isinstance(eager.gradients, Exception):
        return
    if isinstance(ours.gradients, Exception):
        raise ours.gradients
    wide = exact.gradients if isinstance(exact.gradients, list) else None
    assert_same_values(ours.gradients, eager.gradients, wide, rounding)


def check(function, *calls, meddle=None, rounding=0, **options):
    """Compares one call for each of `calls`, which make its arguments. Returns the programs."""
    with watching() as programs:
        compiled = torch.compile(function, backend="warpfit", **options)
        for make in calls:
            seen = []
            for each in (compiled, function):
                torch.manual_seed(0)
                seen.append(observe(each, make(), meddle))
            assert_same(*seen, rounding=rounding)
    return programs
