"""Holds an optimized model to the original: its results, and what it changes in place."""

import copy
import pickle
import random
import sys
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from warpfit._compat.pytree import tree_leaves
from warpfit._compile.export.modules import state_of
from warpfit._core import ledger, switch
from warpfit._ir.running import allows_tf32, twin
from warpfit._tools import accuracy
from warpfit._tools.optimize.problem import Inputs, Problem

_SEEDS = (1, 2, 3)  # The model was traced on the inputs of seed 0.
_DRAWS = 4  # The seed of the numbers that a model draws itself.
_RUNS_WITH_HOST_DRAWS = 100


@dataclass
class Validation:
    """Says how the worst result compared with float64's, or with stock's."""

    passed: bool
    against: str
    error: float = 0.0
    allowed: float = 0.0
    cause: str = ""


def is_random(model: nn.Module, inputs: Inputs) -> bool:
    """Tells whether a forward pass draws random numbers, as dropout does in training mode."""
    torch.manual_seed(_DRAWS)
    before = accuracy.generator_states()
    _observed(model, model, inputs)
    return accuracy.generator_states() != before


def draws_on_the_host(model: nn.Module, inputs: Inputs) -> bool:
    """Tells whether a forward pass draws from a generator of Python's or NumPy's."""
    held = [each for module in model.modules() for each in vars(module).values()]
    generators = [x for x in held if _is_generator(x) and not isinstance(x, random.SystemRandom)]

    def states() -> bytes:
        numpy = sys.modules.get("numpy.random")
        return pickle.dumps([random.getstate(), numpy and numpy.get_state(), generators])

    before = states()
    _observed(model, model, inputs)
    return states() != before


def _is_generator(value: Any) -> bool:
    return isinstance(value, random.Random) or type(value).__module__.startswith("numpy.random")


def _is_repeatable(model: nn.Module, inputs: Inputs) -> bool:
    """Tells whether runs agree. A trace fixes what the host draws, which may seldom matter."""
    runs = _RUNS_WITH_HOST_DRAWS if draws_on_the_host(model, inputs) else 1
    first = _observed(model, model, inputs)
    return all(all(map(_agree, first, _observed(model, model, inputs))) for _ in range(runs))


def _agree(x: Any, y: Any) -> bool:
    if _kind(x) != _kind(y) or not isinstance(x, Tensor):
        return bool(_kind(x) == _kind(y))
    return accuracy.distance(y, x, x, floor=accuracy.allowed_beside_stock(x.dtype)).is_close


def validate(problem: Problem, optimized: Callable[..., Any], ops: set[str]) -> Validation:
    """Compares on new inputs. `optimized` shares the problem's model, which runs `ops`."""
    with switch.disabled():
        if not _is_repeatable(problem.model, problem.inputs(0)):
            cause = "the model's own runs differ, as when it draws from Python's generator"
            return Validation(False, "stock", cause=cause)
    found = []
    for seed in _SEEDS:
        found.append(_validated(problem, optimized, ops, problem.inputs(seed)))
        if not found[-1].passed:
            return found[-1]
    return max(found, key=lambda each: each.error)


def _validated(
    problem: Problem, optimized: Callable[..., Any], ops: set[str], inputs: Inputs
) -> Validation:
    model, passed_over = problem.model, _calls_left_to(problem.model)
    with switch.disabled():
        # In float64 it would draw other numbers.
        exact = None if is_random(model, inputs) else _in_float64(model, inputs)
        stock = _observed(model, model, inputs)
    ours = _observed(optimized, model, inputs)
    against = "float64" if exact else "stock"
    if cause := next(iter(_calls_left_to(model) - passed_over), ""):
        if cause.endswith("other arguments"):
            cause = "get_inputs() gives other shapes or other Python numbers each time"
        return Validation(False, against, cause=cause)
    if [_kind(each) for each in ours] != [_kind(each) for each in stock]:
        return Validation(False, against, cause="its results have other shapes or dtypes")
    worst = Validation(True, against)
    for index, (actual, expected) in enumerate(zip(ours, stock, strict=True)):
        if not isinstance(actual, Tensor) or actual is expected:
            continue
        floor = 0 if exact else accuracy.allowed_beside_stock(actual.dtype)
        floor = max(floor, accuracy.TF32 * _may_use_tf32(problem.device, ops))
        found = accuracy.distance(actual, (exact or stock)[index], expected, floor=floor)
        if not found.is_close:
            cause = f"element {list(found.place)} of result {index} is off"
            return Validation(False, against, found.error, found.allowed, cause)
        if found.error >= worst.error:
            worst = Validation(True, against, found.error, found.allowed)
    return worst


def _observed(
    run: Callable[..., Any],
    model: nn.Module,
    inputs: Inputs,
    copied: Callable[[Tensor], Tensor] = twin,
) -> list[Any]:
    """Returns the results, then the inputs and the model's state as the call left them.

    The state is put back. An input that is unchanged is given as itself, to save memory.
    """
    args, kwargs = own = inputs.mapped(copied)
    state = [(holder, key, holder[key], holder[key].clone()) for holder, key in _state(model)]
    torch.manual_seed(_DRAWS)
    seen = [*tree_leaves(run(*args, **kwargs)), *(holder[key] for holder, key, _, _ in state)]
    for holder, key, tensor, content in state:
        holder[key] = tensor
        if tensor.shape == content.shape and not torch.equal(tensor, content):
            seen = [x.clone() if _overlap(x, tensor) else x for x in seen]
            tensor.copy_(content)
    pairs = zip(tree_leaves(inputs), tree_leaves(own), strict=True)
    return seen + [old if isinstance(old, Tensor) and old.equal(new) else new for old, new in pairs]


def _overlap(x: Any, tensor: Tensor) -> bool:
    return isinstance(x, Tensor) and x.untyped_storage() is tensor.untyped_storage()


def _state(model: nn.Module) -> list[tuple[dict[str, Any], str]]:
    """Finds its buffers, and the tensors that it holds as plain attributes."""
    slots = ((holder, key) for _, holder, key in state_of(model))
    return [(holder, key) for holder, key in slots if not isinstance(holder[key], nn.Parameter)]


def _in_float64(model: nn.Module, inputs: Inputs) -> list[Any] | None:
    """Runs a wider copy. Returns None if that does not fit, or insists on its dtype."""

    def widened(x: Tensor) -> Tensor:
        return x.to(torch.float64 if x.is_floating_point() else x.dtype, copy=True)

    try:
        wide = copy.deepcopy(model).double()
        for holder, key in _state(wide):
            holder[key] = widened(holder[key])
        return _observed(wide, wide, inputs, widened)
    except (RuntimeError, TypeError, ValueError, MemoryError):
        return None


def _may_use_tf32(device: torch.device, ops: set[str]) -> bool:
    """Tells whether PyTorch allows TF32, though its own library may happen not to use it."""
    convolves = "convolution" in ops and allows_tf32("conv")
    multiplies = bool(ops & {"mm", "addmm", "bmm"}) and allows_tf32("matmul")
    return device.type == "cuda" and (convolves or multiplies)


def _calls_left_to(model: nn.Module) -> Counter[str]:
    rows = (row for row in ledger.entries() if row.subject == type(model).__name__)
    return Counter({x.detail: x.calls for x in rows if x.detail.startswith("it was optimized")})


def _kind(result: Any) -> Any:
    if isinstance(result, Tensor):
        return result.shape, result.dtype
    return result if isinstance(result, int | float | str | None) else type(result)
