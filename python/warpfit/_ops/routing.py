"""Chooses how each pass of an op runs: as a bare launch, under autograd, or in plain PyTorch."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NoReturn, TypeVar

import torch
from torch import Tensor

from warpfit._compat.modes import (
    dispatch_modes,
    is_autocasting,
    is_batched,
    is_transformed,
    without_autocast,
    without_transforms,
)
from warpfit._compat.tensors import PLAIN_TYPES
from warpfit._core import ledger
from warpfit._core.arrays import is_array
from warpfit._core.errors import ArgumentError, Error

BARE, RECORDED, REFERENCE, ARRAYS = range(4)

_Choice = TypeVar("_Choice")
# Bound once, since every call pays for the look-ups.
_is_compiling = torch.compiler.is_dynamo_compiling
_is_grad_enabled = torch.is_grad_enabled


def route(first: Tensor, *others: Tensor | None) -> int:
    """Chooses REFERENCE for tensors without memory of their own, or whose ops are watched."""
    if _is_compiling() or dispatch_modes() or is_transformed():
        return REFERENCE
    if type(first) not in PLAIN_TYPES or first.is_meta:
        return _foreign(first)
    recording = _is_grad_enabled()
    how = RECORDED if recording and first.requires_grad else BARE
    for other in others:
        if other is not None:
            if type(other) not in PLAIN_TYPES:
                return _foreign(other)
            if recording and other.requires_grad:
                how = RECORDED
    return how


def _foreign(value: object) -> int:
    if is_array(value):
        return ARRAYS
    if not isinstance(value, Tensor):
        raise TypeError(f"expected a tensor, but got {type(value).__name__}")
    return REFERENCE


class Choices(dict[str, _Choice]):
    """Holds the values that an argument may have, each with what it stands for."""

    def __init__(self, argument: str, **choices: _Choice) -> None:
        super().__init__(choices)
        self._argument = argument

    def __missing__(self, value: str) -> NoReturn:
        raise ArgumentError(f"{self._argument} is {value!r}, but must be one of {', '.join(self)}")


class Op(torch.autograd.Function):
    """Is an autograd node whose `gradients` are kernels.

    Its `plain_gradients` are the same in differentiable PyTorch ops. They serve what kernels
    cannot: `create_graph=True`, batched gradients, and a kernel that does not compile or load.
    """

    # `apply` without its checks for functorch, which `route` has made for less.
    record: ClassVar[Callable[..., Any]]
    gradients: ClassVar[Callable[..., Any]]
    plain_gradients: ClassVar[Callable[..., Any]]

    def __init_subclass__(cls) -> None:
        cls.record = super(torch.autograd.Function, cls).apply  # type: ignore[misc]

    @classmethod
    def backward(cls, ctx: Any, *grads: Tensor | None) -> Any:
        if is_autocasting():  # The forward pass has chosen every dtype.
            with without_autocast():
                return cls.backward(ctx, *grads)
        ctx = _Unpacked(ctx)
        if not _is_grad_enabled() and suit_kernels(grads):
            try:
                return cls.gradients(ctx, *grads)
            except Error as error:
                ledger.decline(f"the backward pass of {cls.__name__.lstrip('_')}", error)
        return cls.plain_gradients(ctx, *grads)


class _Unpacked:
    """A node's `ctx` with its saved tensors at hand, since a checkpoint gives them only once."""

    __slots__ = ("_ctx", "needs_input_grad", "saved_tensors")

    def __init__(self, ctx: Any) -> None:
        self._ctx, self.needs_input_grad = ctx, ctx.needs_input_grad
        self.saved_tensors = ctx.saved_tensors

    def __getattr__(self, name: str) -> Any:
        return getattr(self._ctx, name)


def suit_kernels(grads: Sequence[Tensor | None]) -> bool:
    """Tells whether incoming gradients have their own memory, and are not batched or watched."""
    if is_transformed() or dispatch_modes():
        return False
    return all(x is None or (type(x) in PLAIN_TYPES and not is_batched(x)) for x in grads)


def vjp(
    function: Callable[..., Any],
    inputs: Sequence[Any],
    needs: Sequence[bool],
    *grads: Tensor | None,
) -> tuple[Tensor | None, ...]:
    """Runs `function(*inputs)` again, and gives the gradient of each input that needs one.

    With gradients on, as under `create_graph=True`, the results can be differentiated in turn.
    """
    needs, creates_graph = needs[: len(inputs)], _is_grad_enabled()
    with torch.enable_grad():
        inputs = [_tapped(x) if need else x for x, need in zip(inputs, needs, strict=True)]
        results = function(*inputs)
    pairs = zip(results if isinstance(results, tuple) else (results,), grads, strict=True)
    flows = [(y, dy) for y, dy in pairs if dy is not None and y.requires_grad]
    if not flows:
        return (None,) * len(inputs)
    outputs, upstream = zip(*flows, strict=True)
    wanted = [x for x, need in zip(inputs, needs, strict=True) if need]
    found = iter(
        torch.autograd.grad(
            outputs, wanted, upstream, create_graph=creates_graph, allow_unused=True
        )
    )
    return tuple(next(found) if need else None for need in needs)


def _tapped(x: Tensor) -> Tensor:
    """A node of its own, so that no gradient reaches it by way of another input's history."""
    if x.requires_grad:
        return x.view_as(x)
    with without_transforms():  # Under vmap no leaf could be made.
        return x.detach().requires_grad_()
