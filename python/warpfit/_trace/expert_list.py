"""Proves that the modules of a list are gated MLPs of one kind, and makes their typed call.

Only the first is traced. A guard compares the others with it, so their number costs little.
"""

import operator
from collections.abc import Callable, Collection, Sequence
from typing import TYPE_CHECKING, Any, NoReturn

import torch
from torch import Tensor, nn

from warpfit._compat import modules
from warpfit._compat.pytree import tree_leaves, tree_map
from warpfit._compat.tensors import KERNEL_DTYPES
from warpfit._ir.calls import EXPERTS
from warpfit._ir.literals import is_literal, literal
from warpfit._ops import experts, grouped
from warpfit._ops.expert_lists import listed_experts
from warpfit._ops.gate import Gate, fitted
from warpfit._trace.objects import reader_of, real_of

if TYPE_CHECKING:
    from warpfit._trace.tracer import Tracer

# To copy a larger expert takes longer than to launch the dozen kernels of its turn in stock's loop.
MOST_BYTES = 128 << 20
_NOT_PLAIN = (
    "its experts have hooks, adapters, biases or quantised weights, or they are no gated MLPs"
)
_PARAMETERS, _, _CHILDREN = modules.TABLES
_WITHOUT_PARTS = {_PARAMETERS: None, _CHILDREN: None}
_TRAITS = operator.attrgetter("shape", "dtype", "device", "layout")


def are_alike(group: Sequence[Any]) -> bool:
    """Tells whether modules, or parameters, differ only in their elements. Guards call this."""
    if len({*map(type, group)}) > 1:
        return False
    if not isinstance(group[0], nn.Module):
        return group[0] is None or _are_equal([*map(_TRAITS, group)])
    states = [*map(vars, group)]
    try:  # The hooks are among these settings.
        if not _are_equal([each | _WITHOUT_PARTS for each in states]):
            return False
    except (RuntimeError, ValueError):  # They have arrays of their own.
        return False
    for registry in _WITHOUT_PARTS:
        tables = [each[registry] for each in states]
        if not _are_equal([*map(tuple, tables)]):
            return False
        if not all(are_alike([each[name] for each in tables]) for name in tables[0]):
            return False
    return True


def _are_equal(items: list[Any]) -> bool:
    return items.count(items[0]) == len(items)


def weights_of(group: Collection[Any], paths: Sequence[str]) -> list[tuple[Tensor, ...]]:
    """Returns each module's parameters of those names. Guards call this."""
    columns = []
    for *owners, name in (path.split(".") for path in paths):
        column = group
        for owner in owners:
            column = [modules.children(each)[owner] for each in column]
        columns.append([modules.parameters(each)[name] for each in column])
    return [*zip(*columns, strict=True)]


class ExpertList:
    """Learns about the experts of one loop.

    While it `is_following` the first, that computes on stand-ins, and its steps go on a tape.
    """

    def __init__(self, tracer: "Tracer") -> None:
        self._tracer, self.is_following = tracer, False
        tracer.holding(self)
        self._table: Any = None  # the proxy of the list's table of modules
        self._keys: list[str] = []
        self._group: list[nn.Module] = []
        self._variable = self._weights = ""
        self._dtype: Any = None
        self._gate = Gate()
        self._values: dict[int, Tensor] = {}  # the stand-ins, of which the first is the input
        self._projections: list[tuple[Tensor, Tensor, Tensor]] = []  # input, weight and result
        self._tape: list[tuple[Callable[..., Any], Any, Tensor]] = []

    def has(self, proxy: Any, place: int, count: int) -> bool:
        """Tells whether a module has that place in a list of that length, which is always one."""
        if not self._keys:
            for real, variable, table in self._tracer.met.values():
                is_table = type(real) is dict and len(real) == count
                if is_table and [*real.values()][place] is real_of(proxy):
                    self._table, self._variable, self._keys = table, variable, [*table]
                    self._group = [*real.values()]
                    break
        return bool(self._keys) and self._table[self._keys[place]] is proxy

    def dtype(self, x: Tensor) -> torch.dtype:
        """Returns the dtype of an expert's results for rows of x, and proves the experts first."""
        if self._dtype is None:
            self._prove(x)
        return self._dtype  # type: ignore[no-any-return]

    def typed_call(self, x: Tensor, choices: Tensor, scores: Tensor, skips_idle: bool) -> Tensor:
        """Traces the sum of the experts' weighted results."""
        tracer = self._tracer
        if scores.dtype not in KERNEL_DTYPES or {choices.device, scores.device} != {x.device}:
            self._decline("their scores have an unusual dtype or device")
        operands = x.to(self._dtype), choices, scores, tracer.passable(object(), self._weights)
        step = tracer.call(EXPERTS, listed_experts, *operands, tuple(self._gate), skips_idle)
        return tracer.result(step, None, x.shape, self._dtype, x.device)

    def intercept(self, name: str, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Returns a stand-in for the result of a step of the first expert."""
        if name == "linear" and not kwargs and all(bias is None for bias in args[2:]):
            self._projections.append((args[0], args[1], made := self._stand_in()))
            return made
        inner = [*self._values][1:]
        is_inner = all(
            id(each) in inner or is_literal(each) for each in tree_leaves((args, kwargs))
        )
        if not is_inner or func.__name__ == "__get__":  # Code could branch on a dtype.
            self._tracer.refuse(_NOT_PLAIN)
        self._tape.append((func, (args, kwargs), made := self._stand_in()))
        return made

    def _prove(self, x: Tensor) -> None:
        tracer, first = self._tracer, self._table[self._keys[0]]
        rows, self.is_following = self._stand_in(), True
        with tracer.blaming(_NOT_PLAIN):
            result = reader_of(first).call_module(rows)
            self.is_following = False
            inputs, weights, results = zip(*self._projections, strict=True)
            described = [*map(tracer.describe, weights)]
            names = {id(each): name for name, each in real_of(first).named_parameters()}
            found = {id(proxy): names.get(key) for key, (*_, proxy) in tracer.met.items()}
            paths = [found.get(id(weight)) for weight in weights]
            is_mlp = len(paths) == len({*paths} - {None}) == 3 and result is results[2]
            if not (is_mlp and inputs[0] is inputs[1] is rows):
                tracer.refuse(_NOT_PLAIN)
        self._require_usual(x, described)
        width = 2 * described[0][0][0]
        for order in (0, 1), (1, 0):
            if gate := self._fitted([results[place] for place in order], inputs[2], width):
                break
        else:
            self._decline("their activation is no gated SiLU or GELU")
        own, group = f"import_module({__name__!r})", f"{self._variable}.values()"
        with tracer.outside():
            is_uniform = are_alike(self._group)
        if not tracer.guards.outcome(f"{own}.are_alike([*{group}])", is_uniform):
            self._decline("some differ from the first, or have hooks")
        self._gate, ordered = gate, literal(tuple(paths[place] for place in (*order, 2)))
        self._weights = tracer.guards.fetch(f"{own}.weights_of({group}, {ordered})")

    def _require_usual(self, x: Tensor, weights: list[Any]) -> None:
        (_, width), given, device = self._tracer.describe(x)
        shape, dtype, _ = weights[0]
        self._dtype, inner = given, shape[0]
        if torch.is_autocast_enabled(device.type) and given in KERNEL_DTYPES:
            self._dtype, given = torch.get_autocast_dtype(device.type), dtype
        shapes = (inner, width), (inner, width), (width, inner)
        if dtype not in KERNEL_DTYPES or weights != [(each, given, device) for each in shapes]:
            self._decline("their weights have an unusual shape, dtype or device")
        if (
            len(self._keys) > experts.MOST_EXPERTS
            or 3 * shape.numel() * dtype.itemsize > MOST_BYTES
        ):
            self._decline("they are too large to be stacked for each call")
        if not grouped.has_kernels(self._dtype, device, shape):
            self._decline(
                f"this GPU's tensor cores do not take their {self._dtype} or their widths"
            )

    def _fitted(self, halves: list[Tensor], result: Tensor, width: int) -> Gate | None:
        def activation(both: Tensor) -> Tensor:
            values = {
                id(x): half.clone() for x, half in zip(halves, both.chunk(2, -1), strict=True)
            }
            for func, operands, made in self._tape:
                args, kwargs = tree_map(lambda each: values.get(id(each), each), operands)
                values[id(made)] = func(*args, **kwargs)
            return values[id(result)]

        with self._tracer.blaming(_NOT_PLAIN), self._tracer.outside():
            return fitted(activation, width)

    def _stand_in(self) -> Tensor:
        made = self._tracer.sealed(_NOT_PLAIN)
        self._values[id(made)] = made
        return made

    def _decline(self, reason: str) -> NoReturn:
        self._tracer.refuse(f"its experts have no kernel, since {reason}")
