"""Stands for Transformers' attention functions, which choose kernels by the mask."""

import functools
import pkgutil
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from warpfit._hf import eager_attention, names, patching
from warpfit._hf.attention import attend_in_pieces
from warpfit._ir.calls import ATTENTION, ATTENTION_WITH_DROPOUT, RAGGED_ATTENTION
from warpfit._ops.decoding import Sight
from warpfit._trace.objects import real_of
from warpfit._trace.pieces import DATA_DEPENDENT_STEPS, Piece

if TYPE_CHECKING:
    from warpfit._trace.guards import Source
    from warpfit._trace.tracer import Tracer


class Functions:
    """Makes a typed call of whichever function the layer looks up."""

    def __init__(self, tracer: "Tracer", table: Any, source: "Source") -> None:
        self._tracer, self._table, self._variable = tracer, table, source.variable

    def __contains__(self, name: str) -> bool:
        return self._tracer.guards.outcome(f"{name!r} in {self._variable}", name in self._table)

    def __getitem__(self, name: str) -> Callable[..., Any]:
        if name not in self._table and name not in self:
            raise KeyError(name)
        tracer = self._tracer

        def attend(
            module: Any, query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any
        ) -> tuple[Tensor, Any]:
            if type(tracer.pieces.meaning(query)) is Piece:
                pieces = [*map(tracer.pieces.meaning, (query, key, value))]
                return _of_pieces(tracer, name, attend, module, pieces, args, kwargs)
            kind = ATTENTION if _is_zero(kwargs.get(names.DROPOUT)) else ATTENTION_WITH_DROPOUT
            step = tracer.call(kind, attend, module, query, key, value, *args, **kwargs)
            is_flash = names.is_flash(name)
            options = _options_of(names.FLASH if is_flash else names.SDPA)
            step.meta["has_options"] = any(map(step.kwargs.get, options - {names.FLASH_WINDOW}))
            step.meta["window"] = step.kwargs.get(names.FLASH_WINDOW) if is_flash else None
            step.meta["scale"] = step.kwargs.get(names.SCALE)
            output = _output(tracer, step, 0, query, value)
            return output, None if name == "sdpa" else tracer.opaque_result(step, 1)

        return tracer.passable(attend, tracer.guards.fetch(f"{self._variable}[{name!r}]"))

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self._table or name in self else default

    def get_interface(self, name: str, default: Any) -> Any:
        return self.get(name, default) if name in (None, "eager") else self[name]


def eager(tracer: "Tracer", function: Any, source: "Source", traced: Any) -> Any:
    """Makes a typed call of a model's own function that is recognised, and has sinks or decodes."""
    if not eager_attention.is_one(function):
        return traced

    def attend(*args: Any, **kwargs: Any) -> Any:
        if (
            len(args) != len(names.ATTENTION_PARAMETERS)
            or type(kwargs.get(names.SCALE)) is not float
        ):
            return traced(*args, **kwargs)
        module, query, _, value, mask = args
        reads_sinks = eager_attention.reads_sinks(function)
        if not (reads_sinks or type(real_of(mask)) is Sight):
            return traced(*args, **kwargs)
        sinks = getattr(module, names.SINKS, None) if reads_sinks else None
        for name in eager_attention.helpers_of(function):  # For their guards.
            expression = f"{source.variable}.__globals__[{name!r}]"
            tracer.proxy_of(function.__globals__[name], expression, name)
        fits = sinks is None or (sinks.shape == query.shape[1:2] and sinks.device == query.device)
        with tracer.outside():
            is_known = fits and eager_attention.is_recognised(function, sinks is not None)
        if not is_known:
            return traced(*args, **kwargs)
        options = patching.keywords_read_by(function) - {names.SCALE, names.DROPOUT}
        has_options = patching.any_is_set(options, kwargs)
        has_dropout = not _is_zero(kwargs.get(names.DROPOUT))
        kind = ATTENTION_WITH_DROPOUT if has_dropout else ATTENTION
        marked = f"import_module({eager_attention.__name__!r}).marked({source.variable})"
        stock = tracer.passable(object(), tracer.guards.fetch(marked))
        own = {"stock": stock, "sinks": sinks, "has_options": has_options}
        step = tracer.call(kind, eager_attention.attend, *args, **own, **kwargs)
        step.meta |= {"has_options": has_options or has_dropout, "scale": kwargs[names.SCALE]}
        step.meta["is_eager"] = True
        return _output(tracer, step, 0, query, value), tracer.opaque_result(step, 1)

    return tracer.passable(functools.wraps(traced)(attend), source.variable)


def _output(tracer: "Tracer", step: Any, index: int | None, query: Tensor, value: Tensor) -> Tensor:
    batch, heads, length, _ = query.shape
    shape = batch, length, heads, tracer.describe(value)[0][-1]
    return tracer.result(step, index, shape, _result_dtype(query), query.device)


def _of_pieces(
    tracer: "Tracer",
    name: str,
    function: Any,
    module: Any,
    pieces: list[Any],
    args: Any,
    kwargs: dict[str, Any],
) -> tuple[Tensor, Any]:
    """Stands for attention within one piece of the tokens, as a vision block has for an image."""
    _, lengths, _, place = pieces[0]
    if not all(type(x) is Piece and x.lengths is lengths and x[2:] == (2, place) for x in pieces):
        tracer.refuse(DATA_DEPENDENT_STEPS)
    query, key, value = (each.whole for each in pieces)

    def join() -> Tensor:
        options = *args, *map(kwargs.get, _options_of(names.SDPA))
        is_whole = kwargs.get("is_causal") is False and all(map(_is_zero, options))
        is_plain = is_whole and name == "sdpa" and len(args) <= 1
        operands = function, is_plain, lengths, module, query, key, value, *args
        step = tracer.call(RAGGED_ATTENTION, attend_in_pieces, *operands, **kwargs)
        return _output(tracer, step, None, query, value)

    operands = function, lengths, module, query, key, value, *args, *kwargs, *kwargs.values()
    return tracer.pieces.result(place, 1, operands, join), tracer.opaque(DATA_DEPENDENT_STEPS)


def _is_zero(rate: Any) -> bool:
    return type(rate) in (int, float, type(None)) and not rate


def _options_of(function: str) -> set[str]:
    """It ignores the keywords that it does not name."""
    return patching.keywords_read_by(pkgutil.resolve_name(function)) - {names.SCALE, "is_causal"}


def _result_dtype(query: Tensor) -> torch.dtype:
    device_type = query.device.type
    if torch.is_autocast_enabled(device_type) and query.dtype != torch.float64:
        return torch.get_autocast_dtype(device_type)
    return query.dtype
