"""Makes a region of the `forward` of every module that is no larger than one layer.

A region that runs as a program never calls its parts. One that is refused calls them as stock does,
and so each part, and each function that its `forward` names, gets a chance of its own.
"""

import contextlib
import functools
import inspect
import itertools
from collections.abc import Callable, Iterator
from types import CellType, FunctionType
from typing import Any

import torch
from torch import nn

from warpfit._compat import modules
from warpfit._compat.eager import never_compile
from warpfit._compile.layer.program import STOCK
from warpfit._compile.layer.region import Region
from warpfit._core import ledger, registry
from warpfit._hf import names
from warpfit._hf.adapters import ADAPTERS
from warpfit._trace.guards import STOCKS, is_library

_MOST_PARTS = 200  # A layer with LoRA on every projection has about a hundred.
_OPS_OF_PYTORCH = (nn.LayerNorm, nn.RMSNorm, nn.SiLU, nn.GELU, nn.Softmax)


def hide_from_dynamo() -> None:
    """Keeps Dynamo out of tracing and running programs, wherever compiled code falls back."""
    never_compile(Region.run, nor_callees=True)


def patch_forward(module: nn.Module) -> None:
    """Makes a region of the `forward` of the module's class, if the module is small enough."""
    owner = next(cls for cls in type(module).__mro__ if "forward" in vars(cls))
    forward = vars(owner)["forward"]
    may_be_registered = owner.__module__ == nn.ReLU.__module__ and bool(registry.entries())
    is_ours = owner in _OPS_OF_PYTORCH or may_be_registered or not is_library(owner.__module__)
    if not (is_ours and _is_patchable(forward) and _is_layer_or_part(module)):
        return
    # Decorators stay in place and run as they are. One of them may be the library's gradient
    # checkpointing, which acts only while it is the class's very `forward`.
    cell, inner = None, forward
    # The decorator of experts is their real `forward`: it seldom calls what it wraps.
    while inner not in STOCKS and not names.is_experts(module):
        if (found := _cell_with(inner, vars(inner).get("__wrapped__"))) is None:
            break
        cell, inner = found, found.cell_contents
    if inner in STOCKS:
        return
    if _cell_with(inner, inner) is not None:
        ledger.decline(owner.__name__, "its forward may check that nothing wraps it")
        return
    region = _as_region(inner, functools.partial(_patch_helpers, inner))
    if cell is None:
        owner.forward = region  # type: ignore[attr-defined]
    else:
        cell.cell_contents = region


def _cell_with(wrapper: FunctionType, function: Any) -> CellType | None:
    """Returns the cell of the wrapper's closure that holds the function, or our region of it."""
    for cell in wrapper.__closure__ or ():
        with contextlib.suppress(ValueError):  # The cell is empty.
            held = cell.cell_contents
            if type(held) is FunctionType and function in (held, STOCKS.get(held, held)):
                return cell
    return None


def _is_patchable(function: Any) -> bool:
    return type(function) is FunctionType and function not in STOCKS


def _is_layer_or_part(module: nn.Module) -> bool:
    """Whole models and stacks take too long to trace, and their layers are all that matters."""
    parts = list(itertools.islice(_parts(module), _MOST_PARTS + 1))
    return len(parts) <= _MOST_PARTS and not any(map(_belongs_to_a_model, parts))


def _parts(module: nn.Module) -> Iterator[nn.Module]:
    """A list of experts is no stack of layers, and a trace follows only one of them."""
    yield module
    for name, child in module.named_children():
        if not (isinstance(child, nn.ModuleList) and names.EXPERT in name):
            yield from _parts(child)


def _belongs_to_a_model(part: nn.Module) -> bool:
    if isinstance(part, nn.ModuleList | nn.Sequential):
        blocks = [type(each) for each in part if each is not None and modules.children(each)]
        return len(set(blocks)) < len(blocks) or (isinstance(part, nn.ModuleList) and bool(blocks))
    return isinstance(part, nn.Embedding) or names.is_whole_model(part)


def _patch_helpers(forward: FunctionType) -> None:
    forward = inspect.unwrap(forward)
    scope = getattr(forward, "__globals__", {})
    if not scope or is_library(scope.get("__name__")):
        return
    for name in forward.__code__.co_names:
        helper: Any = scope.get(name)
        if _is_patchable(helper) and helper.__globals__ is scope:
            scope[name] = _as_region(helper, lambda: None)


def _as_region(stock: FunctionType, on_refusal: Callable[[], None]) -> Callable[..., Any]:
    run, is_compiling = Region(stock, ADAPTERS, on_refusal).run, torch.compiler.is_compiling

    def eagerly(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = run(args, kwargs)
        return stock(*args, **kwargs) if result is STOCK else result

    # For a module that compiled code builds, Dynamo can take only functions from this closure.
    def region(*args: Any, **kwargs: Any) -> Any:
        return stock(*args, **kwargs) if is_compiling() else eagerly(args, kwargs)

    never_compile(eagerly, nor_callees=False)

    # TorchScript reads the source behind `__wrapped__` but the globals in front of it, and Dynamo
    # counts recompilations by code object. So each region has stock's globals and its own code.
    code = region.__code__.replace(co_name=stock.__name__)
    own = FunctionType(code, stock.__globals__, stock.__name__, None, region.__closure__)
    functools.update_wrapper(own, stock)
    if not hasattr(stock, "__wrapped__"):  # `getfullargspec` does not look behind a wrapper.
        vars(own)["__signature__"] = inspect.signature(stock)
    STOCKS[own] = stock
    return own
