"""Has a language model write templates for the slowest ops that a program leaves to PyTorch."""

import argparse
import time
from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, fx

from warpfit._compat.pytree import tree_leaves, tree_map_only
from warpfit._compile.dynamo.programs import op_name
from warpfit._compile.export.modules import state_of
from warpfit._compile.export.optimize import Optimized
from warpfit._core.errors import ArgumentError, Error
from warpfit._tools import timing
from warpfit._tools.accuracy import kind_of
from warpfit._tools.optimize.problem import Inputs
from warpfit._tools.write import task
from warpfit._tools.write.chat import Chat
from warpfit._tools.write.rounds import Writer

_SECONDS_AN_OP = 0.02


class _Recorder(fx.Interpreter):
    """Runs a graph, and keeps one call of each chosen op for each kind of operands."""

    def __init__(self, module: fx.GraphModule, names: set[str]) -> None:
        super().__init__(module)
        self._names = names
        self.calls: dict[str, tuple[Any, Inputs]] = {}
        self.counts: Counter[str] = Counter()

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        if op_name(target) in self._names:
            leaves = tree_leaves((args, kwargs))
            kind = f"{target}{[kind_of(x) if isinstance(x, Tensor) else x for x in leaves]}"
            self.counts[kind] += 1
            if kind not in self.calls:
                self.calls[kind] = target, Inputs(args, kwargs).mapped(torch.clone)
        return target(*args, **kwargs)


def _slowest(
    optimized: Optimized, inputs: Inputs, device: torch.device
) -> list[tuple[Any, Inputs]]:
    """A library's product has no reason, since it is left on purpose."""
    recorder = _Recorder(optimized.program.module, {x.name for x in optimized.steps() if x.reason})
    state = [holder[key] for _, holder, key in state_of(optimized.model)]
    recorder.run(
        *tree_map_only(Tensor, torch.clone, (*state, *inputs.args, *inputs.kwargs.values()))
    )

    def seconds(kind: str) -> float:
        op, operands = recorder.calls[kind]
        work = operands.mapped(torch.clone).given_to(op)
        return recorder.counts[kind] * timing.seconds_per_call(work, device, _SECONDS_AN_OP)

    return [recorder.calls[kind] for kind in sorted(recorder.calls, key=seconds, reverse=True)]


def write(
    optimized: Optimized,
    inputs: Inputs,
    device: tuple[torch.device, str],
    chat: Chat,
    arguments: argparse.Namespace,
) -> Iterator[str]:
    """Yields a note for the report on each op. The limit of time is for all of them together."""
    deadline = time.monotonic() + 60 * arguments.minutes
    calls = _slowest(optimized, inputs, device[0])[: arguments.write]
    if not calls:
        yield "No op is left to PyTorch but the libraries' own, so no template was asked for."
    for op, operands in calls:
        name = op_name(op).removeprefix("aten.")
        try:
            traced = task.of_call(name, op, *operands)
            folder = arguments.output / "written" / f"{traced.name}_{traced.digest}"
            writer = Writer(traced, folder, device[1], arguments)
        except ArgumentError as error:
            yield f"No template was asked for {name}: {error}."
            continue
        try:
            writer.run(chat, deadline)
        except Error as error:
            yield f"The rounds for {name} ended early: {error}."
        yield f"A template for {name}: {writer.deliver()[1]}"
