"""Times each op of a stock forward pass, and ranks the model's regions by their share."""

import contextlib
import re
import statistics
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn

from warpfit._compat.modes import TorchDispatchMode
from warpfit._tools import timing
from warpfit._tools.optimize.problem import Inputs

_PASSES = 3

_Key = tuple[str, tuple[str, ...]]  # a module and the ops of one stretch of its own code


@dataclass
class Region:
    """Is what a module computes between two calls of its parts. A stack's layers count as one."""

    module: str
    ops: list[str]
    calls: int
    seconds: float
    share: float


class _Stopwatch(TorchDispatchMode):
    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.modules: list[str] = []
        self.stretches: list[tuple[str, list[str], list[Callable[[], float]]]] = []
        self._on_gpu = device.type == "cuda"

    def enter(self, name: str, *_: object) -> None:
        self.modules.append(name)
        self.stretches.append((name, [], []))

    def leave(self, *_: object) -> None:
        self.modules.pop()
        if self.modules:
            self.stretches.append((self.modules[-1], [], []))

    def __torch_dispatch__(
        self, op: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if op.is_view or op is torch.ops.aten._unsafe_view.default or not self.modules:
            return op(*args, **kwargs or {})
        start = self._now()
        result = op(*args, **kwargs or {})
        end = self._now()
        _, names, timers = self.stretches[-1]
        names.append(op.overloadpacket.__name__.strip("_"))
        timers.append(lambda: start.elapsed_time(end) / 1e3 if self._on_gpu else end - start)
        return result

    def _now(self) -> Any:
        if not self._on_gpu:
            return time.perf_counter()
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event


def rank(model: nn.Module, inputs: Inputs, device: torch.device) -> list[Region]:
    """Returns the regions of a forward pass, the slowest first."""
    passes = [_one_pass(model, inputs, device) for _ in range(_PASSES)]
    seconds = {key: statistics.median(sum(each[key]) for each in passes) for key in passes[0]}
    total = sum(seconds.values()) or 1.0
    regions = [
        Region(key[0], list(dict.fromkeys(key[1])), len(passes[0][key]), spent, spent / total)
        for key, spent in seconds.items()
    ]
    return sorted(regions, key=lambda region: -region.seconds)


def _one_pass(model: nn.Module, inputs: Inputs, device: torch.device) -> dict[_Key, list[float]]:
    watch, work = _Stopwatch(device), inputs.mapped(torch.clone).given_to(model)
    with contextlib.ExitStack() as hooks, watch:
        for path, module in model.named_modules():
            place, kind = re.sub(r"(?<![^.])\d+(?=\.)", "*", path), type(module).__name__
            name = f"{place} ({kind})" if place else kind
            hooks.enter_context(module.register_forward_pre_hook(partial(watch.enter, name)))
            hooks.enter_context(module.register_forward_hook(watch.leave))
        work()
    timing.wait_for(device)
    seconds = defaultdict(list)
    for module, ops, timers in watch.stretches:
        if ops:
            seconds[module, tuple(ops)].append(sum(timer() for timer in timers))
    return seconds
