"""A module's forward pass, fused for one set of argument shapes, and called without Dynamo."""

import copy
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from warpfit import _ledger, _switch
from warpfit._errors import ArgumentError
from warpfit._fusion.running import Run, allows_tf32

_is_grad_enabled = torch.is_grad_enabled
_TensorGuards: Any = torch._C._dynamo.guards.TensorGuards


class Signature(NamedTuple):
    """All that a program was made for, as plain data."""

    state: tuple[str, ...]  # the names of the model's tensors, which come first among its inputs
    rebound: tuple[str, ...]  # those that the model replaces, by the program's last results
    keywords: tuple[str, ...]
    inputs: tuple[Any, ...]  # each one's `described`
    training: tuple[bool, ...]
    uses_tf32: bool


def described(value: Any) -> Any:
    if not isinstance(value, Tensor):
        return repr(value) if isinstance(value, bool | int | float | str | None) else object()
    if (
        type(value) not in (Tensor, nn.Parameter)
        or value.layout != torch.strided
        or value.is_nested
    ):
        return object()
    strides = tuple(
        0 if size == 1 else step for size, step in zip(value.shape, value.stride(), strict=True)
    )
    return tuple(value.shape), strides, str(value.dtype), str(value.device)


def state_of(model: nn.Module) -> Iterator[tuple[str, dict[str, Any], str]]:
    """Each tensor's full name, the dictionary that holds it, and its key there."""
    for path, module in model.named_modules():
        for holder in (module._parameters, module._buffers, module.__dict__):
            for key, value in holder.items():
                if isinstance(value, Tensor):
                    yield f"{path}.{key}".removeprefix("."), holder, key


def _slot(model: nn.Module, name: str) -> tuple[dict[str, Any], str]:
    """A model may lack a plain attribute until its first call has set it."""
    path, _, key = name.rpartition(".")
    try:
        module = model.get_submodule(path)
    except AttributeError:
        raise ArgumentError(f"the {type(model).__name__} has no tensor {name!r}") from None
    registered = (each for each in (module._parameters, module._buffers) if key in each)
    return next(registered, module.__dict__), key


class Specialised(nn.Module):
    """Calls that are unlike the traced one, or that need gradients, run `model` as stock."""

    def __init__(
        self,
        model: nn.Module,
        run: Run,
        signature: Signature,
        results: pytree.TreeSpec,
    ) -> None:
        super().__init__()
        self.model = model
        self.training = model.training
        self.signature, self.results, self._run = signature, results, run
        self._call = _fast_call(model, run, signature, results)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Specialised":
        """A plain copy would go on reading the original's tensors."""
        return Specialised(copy.deepcopy(self.model, memo), self._run, self.signature, self.results)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._call(args, kwargs)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # Module's own call takes as long as a launch.
        if self._forward_hooks or self._forward_pre_hooks:
            return super().__call__(*args, **kwargs)
        return self._call(args, kwargs)


def _fast_call(
    model: nn.Module, run: Run, signature: Signature, results: pytree.TreeSpec
) -> Callable[[tuple[Any, ...], dict[str, Any]], Any]:
    modules, training = list(model.modules()), list(signature.training)
    slots = [_slot(model, name) for name in signature.state]
    rebound, is_single = [_slot(model, name) for name in signature.rebound], results.is_leaf()
    count, subject = len(signature.inputs), type(model).__name__
    all_tensors = not any(isinstance(each, str) for each in signature.inputs)
    is_known: Callable[..., bool] = lambda *_: False  # noqa: E731

    def obstacle(inputs: list[Any]) -> str | None:
        nonlocal is_known
        if tuple(map(described, inputs)) != signature.inputs:
            return "it was optimized for other arguments"
        if torch._C._is_any_autocast_enabled():
            return "it was optimized without autocast"
        if all_tensors:
            is_known = _TensorGuards(
                *inputs, dynamic_dims_sizes=None, dynamic_dims_strides=None
            ).check
        return None

    def call(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        inputs = [holder.get(key) for holder, key in slots]
        inputs += (*args, *kwargs.values()) if kwargs else args
        if len(inputs) != count or tuple(kwargs) != signature.keywords:
            reason = "it was optimized for other arguments"
        elif [each.training for each in modules] != training or (
            signature.uses_tf32 and not allows_tf32("matmul")
        ):
            reason = "it was optimized in another mode"
        elif _is_grad_enabled() and any(getattr(each, "requires_grad", False) for each in inputs):
            reason = "it was optimized without gradients"
        elif not _switch.enabled():
            return model(*args, **kwargs)
        elif is_known(*inputs) or (reason := obstacle(inputs)) is None:  # type: ignore[assignment]
            found = run(inputs)
            if rebound:
                for (holder, key), tensor in zip(rebound, found[-len(rebound) :], strict=True):
                    holder[key] = tensor
                found = found[: -len(rebound)]
            return found[0] if is_single else pytree.tree_unflatten(found, results)
        _ledger.left(subject, reason).calls += 1
        return model(*args, **kwargs)

    return call
