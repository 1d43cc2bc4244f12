"""Finds the line of a model's source that an export cannot serve."""

import contextlib
import traceback
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch

from warpfit._compat.modes import TorchDispatchMode
from warpfit._core.errors import ArgumentError

_LIBRARIES = tuple(f"{Path(file).parent}/" for file in (torch.__file__, Path(__file__).parent))
_UNKNOWN = "an unknown line"


class Unsupported(Exception):
    """Says that an op has no template."""

    def __init__(self, op: Any, reason: str) -> None:
        self.op, self.reason = op, reason


def refusal(op: Any, line: str, reason: str) -> ArgumentError:
    """Words the error that a user sees."""
    if "dropout" in str(op):
        op, reason = "dropout", "call model.eval() first"
    return ArgumentError(f"{op} cannot be exported: {reason}. It is called at {line}")


def line_of(error: BaseException) -> str:
    """Returns where the model's own code was when the error was raised."""
    return _innermost(traceback.extract_tb(error.__traceback__))


def line_calling(op: Any, run: Callable[[], object]) -> str:
    """Runs the model until it calls the op, since a trace does not keep its lines."""
    watch = _Watch(op)
    with contextlib.suppress(Exception), watch, torch.no_grad():
        run()
    return watch.line


class _Watch(TorchDispatchMode):
    def __init__(self, op: Any) -> None:
        super().__init__()
        self._name, self.line = _name_of(op), _UNKNOWN

    def __torch_dispatch__(self, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if _name_of(op) == self._name:
            self.line = _innermost(traceback.extract_stack())
            raise InterruptedError
        return op(*args, **kwargs or {})


def _name_of(op: Any) -> str:
    """A trace has the twin of an op that works in place, and a GPU's dropout on a CPU too."""
    name = str(getattr(op, "overloadpacket", op)).rstrip("_")
    return "aten.bernoulli" if "dropout" in name else name


def _innermost(frames: Iterable[traceback.FrameSummary]) -> str:
    own = [
        x
        for x in frames
        if not x.filename.startswith((*_LIBRARIES, "<")) and "contextlib" not in x.filename
    ]
    return f"{own[-1].filename}:{own[-1].lineno}: {own[-1].line}" if own else _UNKNOWN
