"""Stands in for the runtime: it notes each call's workload line, and compiles and runs nothing."""

import contextlib
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, cast

from torch import Tensor

from warpfit import _native
from warpfit._compat.schemas import scoped_library
from warpfit._core import runtime
from warpfit._core.template import SCALAR


class Line(NamedTuple):
    """Is a workload's line without its label. Values are as TOML spells them."""

    template: str
    values: tuple[tuple[str, str], ...]


class _Runtime:
    def __init__(self, real: _native.Runtime, topics: set[str]) -> None:
        self._real, self._topics = real, topics
        self.heard: set[Line] = set()

    def builtin(self, name: str) -> Callable[..., None]:
        kernel = self._real.builtin(name)
        # These may follow the call's sizes, and would then not suit a whole range of them.
        omitted = {n for n, role, optional, _ in kernel.parameters() if role == SCALAR and optional}

        def note(*values: Any) -> None:
            head, _, body = kernel.workload_line(values).partition(" = ")
            pairs = (pair.split(" = ") for pair in body.strip("{ }").split(", "))
            kept = tuple((key, value) for key, value in pairs if key not in omitted)
            self.heard.add(Line(head.partition(".")[0], kept))

        return note

    def load_programs(self, topic: str) -> list[bytes]:
        self._topics.add(topic)
        return self._real.load_programs(topic)

    def obstacle(self, on_gpu: bool, index: int) -> None:
        """No back end is needed."""

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)


def _product(left: Tensor, right: Tensor) -> Tensor:
    return left.new_empty(len(left), right.shape[1])


@contextlib.contextmanager
def _skipping_cpu_products() -> Iterator[None]:
    """They would take a large model many minutes. A dispatch mode would turn the kernels off."""
    with scoped_library("aten", "IMPL") as library:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
            library.impl("mm", _product, "CPU")
            library.impl("addmm", lambda _, left, right, **__: _product(left, right), "CPU")
            library.impl("addmm_", lambda total, *_, **__: total, "CPU")
            for name in "mm.out", "addmm.out":
                library.impl(name, lambda *_, out, **__: out, "CPU")
        yield


@contextlib.contextmanager
def listening(topics: set[str] | None = None) -> Iterator[set[Line]]:
    """Yields a set that fills as ops are called, and adds the programs' topics to `topics`.

    Within it every op's output is uninitialised.
    """
    stand_in = _Runtime(runtime.shared(), set() if topics is None else topics)
    with runtime.replaced_by(cast(_native.Runtime, stand_in)), _skipping_cpu_products():
        yield stand_in.heard


def is_run_time(name: str) -> bool:
    """Tells whether a line's value of this name is a run-time dimension."""
    return name[0].islower() and name.isidentifier()
