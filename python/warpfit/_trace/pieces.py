"""Traces `cat([f(piece) for piece in x.split(lengths.tolist())])` without knowing the lengths.

Vision blocks attend within each image or window so. The loop runs over stand-ins, which only an
adapter's function can take, and the program makes one call for all the pieces.
"""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, fx

if TYPE_CHECKING:
    from warpfit._trace.tracer import Tracer

DATA_DEPENDENT_STEPS = "its steps depend on the data"


class Piece(NamedTuple):
    """Says which part of a tensor a stand-in is."""

    whole: Tensor
    lengths: Tensor
    dim: int
    place: int


class _Result(NamedTuple):
    place: int
    dim: int
    operands: Sequence[Any]
    join: Callable[[], Tensor]


class Pieces:
    """Serves one trace, in which every split has `count` pieces."""

    def __init__(self, tracer: "Tracer", count: int) -> None:
        self._tracer, self._count = tracer, count
        self.are_joined = False
        self._known: dict[int, tuple[Any, Any]] = {}  # a stand-in and its meaning, by its id

    def offer(self, fake: Tensor) -> None:
        """Makes `tolist()` give a stand-in, if the tensor may hold lengths. No mode sees it."""

        def as_lengths() -> Any:
            self._tracer.describe(fake)
            return self._stand_in(fake, self._tracer.opaque(DATA_DEPENDENT_STEPS))

        if fake.dim() == 1 and fake.dtype in (torch.int32, torch.int64):
            vars(fake)["tolist"] = as_lengths

    def intercept(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Returns the result of a call that makes or takes stand-ins, or None for any other."""
        is_split = (func is torch.split or func is Tensor.split) and len(args) > 1
        if is_split and isinstance(self.meaning(args[1]), Tensor):
            whole, lengths = args[0], self.meaning(args[1])
            self._tracer.notice(whole)
            dim = (args[2] if args[2:] else kwargs.get("dim", 0)) % whole.dim()
            return tuple(self._stand_in(Piece(whole, lengths, dim, i)) for i in range(self._count))
        if func is torch.cat and args and args[0] and type(self.meaning(args[0][0])) is _Result:
            return self._joined([*map(self.meaning, args[0])], *args[1:], **kwargs)
        return None

    def meaning(self, value: Any) -> Any:
        """Returns what a stand-in stands for, such as a Piece, or None for any other value."""
        return self._known.get(id(value), (None, None))[1]

    def result(
        self, place: int, dim: int, operands: Sequence[Any], join: Callable[[], Tensor]
    ) -> Any:
        """Stands for one piece's result. `join` traces all of them, joined along that axis."""
        return self._stand_in(_Result(place, dim, operands, join))

    def _joined(self, results: list[Any], dim: int = 0) -> Tensor:
        def sketch(each: Any) -> Any:
            # Floats may be made anew for each piece. Anything else must be the same object.
            operands = [x if type(x) is float else id(x) for x in each.operands]
            return each.place, each.dim, operands

        first: _Result = results[0]
        expected = [sketch(first._replace(place=place, dim=dim)) for place in range(self._count)]
        if [type(each) is _Result and sketch(each) for each in results] != expected:
            self._tracer.refuse(DATA_DEPENDENT_STEPS)
        self.are_joined = True
        return first.join()

    def _stand_in(self, meaning: Any, made: Any = None) -> Any:
        made = self._tracer.sealed(DATA_DEPENDENT_STEPS) if made is None else made
        self._known[id(made)] = made, meaning
        return made


def steps_of(graph: fx.Graph | None) -> list[str]:
    """Describes a trace for comparison with another. Sizes count by their values alone."""
    names: dict[fx.Node, str] = {}
    steps: list[str] = []
    for node in graph.nodes if graph else ():
        if isinstance(size := node.meta.get("val"), torch.SymInt):
            names[node] = str(size)
        else:
            names[node] = f"step {len(steps)}"
            steps.append(repr((node.target, fx.map_arg((node.args, node.kwargs), names.get))))
    return steps
