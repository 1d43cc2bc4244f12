"""Serves the eager attention function of a model's own file, if a probe shows what it computes.

The function stays where it is. It returns its weights, so only a program can stand in for it,
where the trace has shown that nothing reads them.

In training that is done for attention with sinks, as in gpt-oss, which has no SDPA path. It then
takes the routes of attention.py. Any other eager attention is traced step by step, with its dense
mask, except in a step of `generate()`.
"""

import functools
import sys
from types import FunctionType
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from warpfit._compat import modules
from warpfit._compat.eager import is_on
from warpfit._compat.tensors import KERNEL_DTYPES
from warpfit._core import ledger
from warpfit._core.context import scoped
from warpfit._hf import attention, masks, names, patching
from warpfit._hf.patching import Function
from warpfit._ops.attention import SUBJECT
from warpfit._ops.linear import as_autocast
from warpfit._ops.padding import Padding
from warpfit._ops.plain_attention import band, masked_attention
from warpfit._trace.guards import STOCKS


def is_one(function: Any) -> bool:
    """Tells whether a function has the parameters of Transformers' attention functions."""
    leading = names.ATTENTION_PARAMETERS
    return type(function) is FunctionType and _code(function).co_varnames[: len(leading)] == leading


def reads_sinks(function: Any) -> bool:
    """Tells whether the function may read its module's sinks."""
    return names.SINKS in _code(function).co_names


def helpers_of(function: Any) -> dict[str, Any]:
    """Returns the functions of its file that it calls, on which a probe's verdict rests too."""
    named = ((name, function.__globals__.get(name)) for name in _code(function).co_names)
    return {name: STOCKS.get(x, x) for name, x in named if type(x) is FunctionType}


def _code(function: Any) -> Any:
    return STOCKS.get(function, function).__code__


def is_recognised(function: Any, has_sinks: bool) -> bool:
    """Tells whether it is a softmax over scaled and masked scores, and over any sinks."""
    return _passes(STOCKS.get(function, function), has_sinks, *helpers_of(function).values())


@functools.cache
def _passes(function: Function, has_sinks: bool, *_helpers: Function) -> bool:
    return patching.passes(SUBJECT, functools.partial(_probe, function, has_sinks))


@functools.cache
def marked(function: Function) -> Function:
    """Gives a recognised function our mark, by which a CUDA Graph knows that it has no effects."""
    return patching.wraps(function)(lambda *args, **kwargs: function(*args, **kwargs))


class _Module:
    """Has all that a recognised function may read of its module."""

    def __init__(self, sinks: Tensor | None, training: bool) -> None:
        vars(self).update({names.SINKS: sinks, names.HEADS_PER_KEY: 2}, training=training)

    def __getattr__(self, name: str) -> NoReturn:
        raise LookupError(f"it reads its module's {name}")  # No default may hide this one.


def _probe(function: Function, has_sinks: bool, sample: patching.Sample) -> tuple[Any, Any]:
    key, value, found, expected = sample(2, 2, 5, 8), sample(2, 2, 5, 8), [], []
    # Large scores show a cap or a clamp.
    for size, window, training in (1, None, True), (1, 2, False), (20, None, False):
        query, sinks = size * sample(2, 4, 5, 8), size * sample(4) if has_sinks else None
        sees = band((2, 1, 5, 5), window, query.device)
        sees[0, :, 0, 0] = not has_sinks  # As after padding: the first query sees only its sink.
        operands = _Module(sinks, training), query, key, value, masks.additive(sees, torch.float32)
        found.append(function(*operands, **{names.SCALE: 0.7, names.DROPOUT: 0.0})[0])
        expected.append(masked_attention(query, key, value, 0.7, sees, sinks))
    return found, expected


def _function_of(cls: type) -> Any:
    files = (sys.modules.get(base.__module__) for base in cls.__mro__)
    return next(filter(is_one, (getattr(x, "__dict__", {}).get(names.EAGER) for x in files)), None)


def serves(model: Any) -> bool:
    """Tells whether the model runs the eager function of its file, and that is recognised."""
    if getattr(model.config.get_text_config(), names.ATTENTION_IMPLEMENTATION) != "eager":
        return False
    function = _function_of(type(model))
    return function is not None and is_recognised(function, reads_sinks(function))


def describing_masks(cls: type, stock: Function) -> Function:
    """Wraps the `forward` of a backbone with sinks, so that its eager masks are not made dense.

    Other eager attention is traced step by step, which needs the dense mask.
    """
    if (function := _function_of(cls)) is None or not reads_sinks(function):
        return stock

    @functools.wraps(stock)
    def forward(backbone: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        # A lazy mask would break a compiled layer's graph.
        if not (is_on() and serves(backbone)) or any(map(modules.is_compiled, backbone.modules())):
            return stock(backbone, *args, **kwargs)
        with scoped(masks.describes_eager, True):
            return stock(backbone, *args, **kwargs)

    return forward


def attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Any,
    /,
    *,
    stock: Function,
    sinks: Tensor | None,
    has_options: bool,
    needs_weights: bool = True,
    **kwargs: Any,
) -> Any:
    """Stands in for `stock`, in a program. It is given the sinks that `stock` would read."""
    if is_on():
        is_band = isinstance(mask, masks.BandMask) and mask.is_intact
        is_padded = is_band and isinstance(mask.samples, Padding)
        obstacles = {
            "it has dropout": kwargs.get(names.DROPOUT),
            "its weights are returned": needs_weights,
            "it has an argument that only stock knows": has_options,
            "it has more keys than queries": query.shape[2] != key.shape[2],
            # Without sinks, a query that sees no key attends to its whole row.
            "its mask has padding or another pattern": not is_band or (is_padded and sinks is None),
            "no kernel takes these shapes": not attention.is_grouped(query, key, value),
            "no kernel takes these dtypes": not _have_kernels(*as_autocast(query, key, value)),
        }
        if (reason := patching.first_reason(obstacles)) is None:
            wide = None if sinks is None else sinks.float().contiguous()
            return attention.within_band(query, key, value, kwargs[names.SCALE], mask, wide), None
        ledger.decline(SUBJECT, reason)
    return stock(module, query, key, value, mask, **kwargs)


def _have_kernels(query: Tensor, key: Tensor, value: Tensor) -> bool:
    return query.dtype == key.dtype == value.dtype and query.dtype in KERNEL_DTYPES
