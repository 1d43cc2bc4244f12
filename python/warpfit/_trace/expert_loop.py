"""Traces a loop that gives each expert of a list its own tokens, without knowing the routing.

    mask = one_hot(choices, count).permute(2, 1, 0)
    for e in range(count):  # or only those that have tokens
        slots, tokens = where(mask[e])
        total.index_add_(0, tokens, experts[e](x[tokens]) * scores[tokens, slots, None])

What depends on the data is a stand-in, which only these steps can take. The last turn makes one
call for all the experts.
"""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from types import FunctionType
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from warpfit._compat.tensors import KERNEL_DTYPES, version
from warpfit._trace.expert_list import ExpertList
from warpfit._trace.pieces import DATA_DEPENDENT_STEPS

if TYPE_CHECKING:
    from warpfit._trace.tracer import Tracer

UNKNOWN_LOOP = "its loop over the experts does more than add up their weighted results"
_DESCRIBING = ("dtype", "device", "shape", "size", "dim")


class _Part(NamedTuple):
    """Says what a tensor is to the loop.

    A mask's `axes` have a letter each: tokens, slots, experts, or 1. Its counts have only "e".
    """

    kind: str
    expert: Any = None
    dtype: Any = None
    axes: str = ""
    choices: Any = None


@dataclass
class _Turns:
    """Holds what one loop has done so far."""

    experts: ExpertList
    operands: dict[str, Tensor] = field(default_factory=dict)
    asked: set[int] = field(default_factory=set)  # whether they have tokens
    added: list[int] = field(default_factory=list)
    has_begun: bool = False


class ExpertLoop:
    """Serves one trace, in which either `all_have_tokens`, or only the last expert."""

    def __init__(self, tracer: "Tracer", all_have_tokens: bool) -> None:
        self._tracer, self._all_have_tokens = tracer, all_have_tokens
        self.has_asked = False
        self._count, self._turns = 0, _Turns(ExpertList(tracer))
        self._parts: dict[int, tuple[Tensor, _Part]] = {}
        self._versions: list[tuple[Tensor, int]] = []  # of the choices and their masks

    def intercept(self, name: str, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Returns the result of a step of the loop, or None for any other call."""
        if self._turns.experts.is_following:
            return self._turns.experts.intercept(name, func, args, kwargs)
        if not (self._parts and args):
            return None
        operands = (*args, *kwargs.values()) if kwargs.keys() <= {"dim", "dtype"} else args
        if name == "__getitem__" and type(args[1]) is tuple:
            operands = args[0], *args[1]
        made = None
        if len(operands) >= len(args) + len(kwargs) or kwargs == {"as_tuple": True}:
            made = self._step("where" if "as_tuple" in kwargs else name, operands)
        is_harmless = name in _DESCRIBING and id(args[0]) not in self._parts
        if made is None and self._turns.has_begun and not is_harmless:
            self._refuse()
        return made

    def observe(self, name: str, args: Sequence[Any], kwargs: dict[str, Any], made: Tensor) -> None:
        """Follows the masks. They are traced as ever, since other code may have a use for them."""
        given, others = self._part(args[0]) if args else _Part(""), [*args[1:], *kwargs.values()]
        others = [*others[0]] if len(others) == 1 and type(others[0]) in (tuple, list) else others
        if not all(type(each) is int for each in others):
            return
        axes, expert = given.axes, given.expert
        match name, others:
            case "one_hot", [count] if made.dim() == 3 and not self._turns.operands:
                self._count, given, axes = count, _Part("", choices=args[0]), "tse"
                self._parts.clear()
                self._versions = [(args[0], version(args[0]))]
            case "permute", _ if axes:
                axes = "".join(axes[dim] for dim in others)
            case "sum", [_, *_] if "e" in axes:
                axes = "".join(each for each in axes if each not in [axes[dim] for dim in others])
            case "greater" | "gt", [0] if axes:
                pass
            case "__getitem__", [expert] if axes[:1] == "e":
                axes = axes[1:]
            case _:
                return
        if made.dim() == len(axes):
            self._parts[id(made)] = made, _Part("mask", expert, None, axes, given.choices)
            self._versions.append((made, version(made)))

    def call_module(self, proxy: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Returns an expert's result for its rows, or None for any other call."""
        experts = self._turns.experts
        if experts.is_following or not args or (rows := self._part(args[0])).kind != "rows":
            return None
        if args[1:] or kwargs or not experts.has(proxy, rows.expert, self._count):
            self._refuse()
        return self._stand_in("results", rows.expert, experts.dtype(self._turns.operands["x"]))

    def _step(self, name: str, operands: Sequence[Any]) -> Any:
        parts = [*map(self._part, operands)]
        first, experts = parts[0], {each.expert for each in parts} - {None}
        if len(experts) > 1:
            self._refuse()
        sketch = [part.kind or _sketch(x) for part, x in zip(parts, operands, strict=True)]
        if first.kind == "mask":
            return self._of_mask(name, first, sketch[1:], parts[-1].expert)
        if first.kind in ("numbers", "listed numbers", "number", "listed number"):
            return self._of_numbers(name, first, sketch[1:])
        expert, kind, dtype = next(iter(experts), None), first.kind, first.dtype
        match name, sketch:
            case "numel", ["tokens" | "slots"]:
                return self._number_of_rows(expert)
            case "size", ["tokens" | "slots" | "rows", 0]:
                return self._number_of_rows(expert)
            case "shape", ["tokens" | "slots"]:
                return (self._number_of_rows(expert),)
            case "dtype", [_] if dtype:
                return dtype
            case "__getitem__", ["tensor", "tokens"] | ["tensor", "tokens", ":"]:
                kind, dtype = "rows", self._bind("x", operands[0]).dtype
            case "__getitem__", ["tensor", None, "tokens"]:
                kind, dtype = "listed rows", self._bind("x", operands[0]).dtype
            case "reshape" | "view", ["listed rows" | "rows", -1, int(width)]:
                if width != self._turns.operands["x"].shape[-1]:
                    return None
                kind = "rows"
            case "__getitem__", ["tensor", "tokens", "slots", *rest] if rest in ([], [None]):
                kind, dtype = (
                    "column" if rest else "scores",
                    self._bind("scores", operands[0]).dtype,
                )
            case ("unsqueeze", ["scores", 1 | -1]) | ("__getitem__", ["scores", ":", None]):
                kind = "column"
            case "mul", ["results", "column"] | ["column", "results"]:
                kind, dtype = "terms", dtype if dtype == parts[1].dtype else torch.float32
            case "to" | "type", ["results" | "scores" | "column" | "terms", torch.dtype() as dtype]:
                if dtype not in KERNEL_DTYPES:
                    return None
            case "index_add_", ["tensor", 0, "tokens", "terms"] if (
                operands[0].dtype == parts[3].dtype
            ):
                return self._add(self._bind("total", operands[0]), expert)
            case _:
                return None
        return self._stand_in(kind, expert, dtype)

    def _of_mask(self, name: str, mask: _Part, others: list[Any], expert: Any) -> Any:
        match name, mask.axes, others:
            case "nonzero", "e", []:
                self._bind("choices", mask.choices)
                return self._stand_in("listed numbers")
            case "where", "e", []:
                self._bind("choices", mask.choices)
                return (self._stand_in("numbers"),)
            case "where", "ts" | "st", [] if mask.expert in range(self._count):
                self._bind("choices", mask.choices)
                self._turns.has_begun = True
                kinds = ("tokens" if axis == "t" else "slots" for axis in mask.axes)
                return tuple(self._stand_in(kind, mask.expert) for kind in kinds)
            case "__getitem__", "ets" | "est", [int(expert)] if self._turns.has_begun:
                axes = mask.axes[1:]
            case "__getitem__", "ets" | "est", ["number" | "listed number" as kind]:
                axes = "1" * (kind != "number") + mask.axes[1:]
            case "squeeze", "1ts" | "1st", [0]:
                axes, expert = mask.axes[1:], mask.expert
            case _:
                return None
        return self._stand_in("mask", expert, None, axes, mask.choices)

    def _of_numbers(self, name: str, part: _Part, others: list[Any]) -> Any:
        """They name the experts that have tokens. `nonzero` lists each in a row of its own."""
        match name, part.kind, others:
            case "dim", _, []:
                return part.kind.startswith("listed") + part.kind.endswith("s")
            case "unbind", "numbers" | "listed numbers", [0]:
                numbers = filter(self._has_tokens, range(self._count))
                return tuple(self._stand_in(part.kind[:-1], number) for number in numbers)
            case "__index__" | "__int__" | "item", "number" | "listed number", []:
                return part.expert
            case "__getitem__", "listed number", [0]:
                return self._stand_in("number", part.expert)
        return None

    def _has_tokens(self, expert: int) -> bool:
        self._turns.asked.add(expert)
        self.has_asked = True
        return self._all_have_tokens or expert == self._count - 1

    def _number_of_rows(self, expert: Any) -> Any:
        """Of that, code may only ask whether it is zero."""

        def comparison(compare: Callable[[int, int], bool]) -> Callable[..., bool]:
            def ask(other: Any = 0) -> bool:
                if type(other) is not int or other:
                    self._refuse()
                return compare(self._has_tokens(expert), 0)

            return ask

        tests = {"eq": operator.eq, "ne": operator.ne, "gt": operator.gt, "bool": operator.ne}
        methods = {f"__{name}__": comparison(test) for name, test in tests.items()}
        return self._tracer.opaque(UNKNOWN_LOOP, **methods)

    def _add(self, total: Tensor, expert: Any) -> Tensor:
        turns, everyone = self._turns, [*range(self._count)]
        turns.added.append(expert)
        if expert == everyone[-1]:
            skips_idle = bool(turns.asked)
            expected = everyone[-1:] if skips_idle and not self._all_have_tokens else everyone
            is_intact = all(version(each) == first for each, first in self._versions)
            if (
                not is_intact
                or turns.added != expected
                or sorted(turns.asked) not in ([], everyone)
            ):
                self._refuse()
            self._turns = _Turns(ExpertList(self._tracer))
            self._parts.clear()
            x, choices, scores = (turns.operands[name] for name in ("x", "choices", "scores"))
            is_by_token = x.shape == total.shape == (choices.shape[0], x.shape[1])
            if not (is_by_token and choices.shape == scores.shape) or total is x or total is scores:
                self._refuse()
            total.add_(turns.experts.typed_call(x, choices, scores, skips_idle).to(total.dtype))
        return total

    def finish(self) -> None:
        """Refuses a trace that has left a loop halfway."""
        if self._turns.operands or self._turns.asked:
            self._refuse()

    def _bind(self, role: str, tensor: Tensor) -> Tensor:
        """Every turn must use the same matrix."""
        self._tracer.notice(tensor)
        if self._turns.operands.setdefault(role, tensor) is not tensor or tensor.dim() != 2:
            self._refuse()
        return tensor

    def _part(self, value: Any) -> _Part:
        return self._parts.get(id(value), (None, _Part("")))[1]

    def _stand_in(self, *meaning: Any) -> Tensor:
        made = self._tracer.sealed(UNKNOWN_LOOP if self._turns.has_begun else DATA_DEPENDENT_STEPS)
        self._parts[id(made)] = made, _Part(*meaning)
        if meaning[0] in ("tokens", "slots"):  # Older code indexes by lists.
            vars(made)["tolist"] = lambda: made
        return made

    def _refuse(self) -> NoReturn:
        self._tracer.refuse(UNKNOWN_LOOP)


def with_obstacle(function: FunctionType, obstacle: str) -> str:
    """Words the reason why a function is not traced. It names the experts if it has their loop."""
    if "one_hot" in function.__code__.co_names and "index_add_" in function.__code__.co_names:
        return f"its experts have no kernel, since their loop is in a function that {obstacle}"
    return f"{function.__name__} {obstacle}"


def _sketch(value: Any) -> Any:
    """Gives a pattern what it can compare without tracing anything."""
    if value is None or type(value) in (int, torch.dtype):
        return value
    if type(value) is slice and all(each is None for each in (value.start, value.stop, value.step)):
        return ":"
    return "tensor" if issubclass(type(value), Tensor) else "other"
