"""Replays a program as a CUDA Graph, for the shapes at which that turns out to be faster.

Only calls that the caller makes anyway are timed, so a program that changes its inputs or draws
random numbers still runs once for each. No result lies in the graph's memory: it is copied out, or
made by the last kernel of a `Staged` program, which is launched after the graph.

A program of three steps, or of two with a call of PyTorch, is captured if the host takes over 15%
of its time. That is settled within 8 calls, five of which wait for the GPU. It has at most 32
graphs, and none if it holds a custom op or attention with dropout, or would copy more than 512 MiB.
"""

import time
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from warpfit._compat.capture import capturing
from warpfit._compat.fast_paths import alias, multiply_each, stream_reader, view
from warpfit._compat.tensors import groups
from warpfit._core.errors import Declined
from warpfit._ir.running import Run, Staged, allows_tf32
from warpfit._replay import core
from warpfit._replay.recorder import Recorder

_MOST_SHAPES, _MOST_GRAPHS = 1024, 32
_MOST_COPIED_BYTES = 2**29
_TIMED_CALLS = 2
# The host's share of a call, below which even the gaps between launches are not worth a graph.
_LEAST_HOST_SHARE = 0.15


@dataclass
class _Shape(core.Slot["_Graph"]):
    """Keeps what is known of the calls with one set of lengths, on one stream."""

    addresses: list[int | None] = field(default_factory=list)
    moving: set[int] = field(default_factory=set)  # the places of the inputs that have moved
    plain: list[float] = field(default_factory=list)  # seconds
    replayed: list[float] = field(default_factory=list)

    def note(self, inputs: list[Any]) -> None:
        now = [each.data_ptr() if isinstance(each, Tensor) else None for each in inputs]
        pairs = enumerate(zip(now, self.addresses or now, strict=True))
        self.moving |= {place for place, (a, b) in pairs if a != b}
        self.addresses = now


class Replayed(core.Policy):
    """Times a few calls at each shape without a graph and with one, and keeps the faster way."""

    @staticmethod
    def of(run: Run, device: torch.device, updated: Sequence[int]) -> Run:
        """Wraps a program that changes the inputs at the places `updated`."""
        return Replayed(run, device, updated).run if device.type in core.DEVICE_TYPES else run

    def __init__(self, run: Run, device: torch.device, updated: Sequence[int]) -> None:
        super().__init__("CUDA Graphs for a fused program")
        self._run, self._device, self._updated = run, device, updated
        self._stream = stream_reader(device)
        self._numbers: list[int] | None = None
        self._shapes: dict[Hashable, _Shape] = {}
        self._recorders: dict[int, Recorder] = {}
        self._captures = 0

    def run_plainly(self, inputs: list[Any]) -> Sequence[Any]:
        return self._run(inputs)

    def choose(self, inputs: list[Any]) -> Run | None:
        if self._numbers is None:
            self._numbers = [i for i, each in enumerate(inputs) if not isinstance(each, Tensor)]
        key = self._stream(), allows_tf32("conv"), *map(inputs.__getitem__, self._numbers)
        if (shape := self._shapes.get(key)) is None:
            if len(self._shapes) >= _MOST_SHAPES:
                raise Declined(f"it has been called with {_MOST_SHAPES} shapes")
            self._shapes[key] = shape = _Shape()
            shape.note(inputs)
            return None
        if shape.obstacle or capturing(self._device):
            return None
        if shape.graph is None or not shape.graph.inputs.are_in_place(inputs):
            shape.note(inputs)
            is_timed = len(shape.plain) >= _TIMED_CALLS
            return partial(self._run_and_capture if is_timed else self._time_plainly, shape)
        if self._updated:
            torch.autograd.graph.increment_version([inputs[place] for place in self._updated])
        if len(shape.replayed) > _TIMED_CALLS:
            return shape.graph.run
        return partial(self._time_replay, shape, shape.graph)

    def _time_plainly(self, shape: _Shape, inputs: list[Any]) -> Sequence[Any]:
        results, host_share = self._timed(self._run, inputs, shape.plain)
        if host_share < _LEAST_HOST_SHARE:
            shape.obstacle = "the GPU is the slower side"
        return results

    def _time_replay(self, shape: _Shape, graph: "_Graph", inputs: list[Any]) -> Sequence[Any]:
        results, _ = self._timed(graph.run, inputs, shape.replayed)
        if len(shape.replayed) > _TIMED_CALLS and min(shape.replayed) > min(shape.plain):
            shape.graph, shape.obstacle = None, "its graph is slower"
            self._free_unused_pools()
        return results

    def _run_and_capture(self, shape: _Shape, inputs: list[Any]) -> Sequence[Any]:
        shape.graph, shape.replayed = None, []
        if obstacle := self._obstacle(shape, inputs):
            self.give_up(shape, obstacle)
            return self._run(inputs)
        self._captures += 1
        if (stream := self._stream()) not in self._recorders:
            self._recorders[stream] = Recorder(self._device)
        recorder = self._recorders[stream]
        with recorder.own_stream():
            results = self._run(inputs.copy())
        self.capture(shape, lambda: _Graph(self._run, recorder, inputs, shape.moving, results))
        inputs.clear()
        return results

    def _obstacle(self, shape: _Shape, inputs: list[Any]) -> str | None:
        if self._captures >= _MOST_GRAPHS:
            return f"it has captured {_MOST_GRAPHS} graphs already"
        if not shape.moving.isdisjoint(self._updated):
            return "it changes an input whose address varies"
        if any(isinstance(x, Tensor) and x.device != self._device for x in inputs):
            return "its inputs are on several devices"
        return None

    def give_up(self, slot: core.Slot[Any], reason: str) -> None:
        super().give_up(slot, reason)
        self._free_unused_pools()

    def _free_unused_pools(self) -> None:
        if not any(each.graph for each in self._shapes.values()):
            self._recorders.clear()

    def _timed(
        self, run: Run, inputs: list[Any], times: list[float]
    ) -> tuple[Sequence[Any], float]:
        """Adds a call's time to `times`. Returns its results, and the host's share of that time."""
        _wait(self._device)
        start = time.perf_counter()
        results = run(inputs)
        host = time.perf_counter() - start
        _wait(self._device)
        times.append(time.perf_counter() - start)
        return results, host / times[-1]


class _Graph:
    """Reads in place the inputs that have kept their addresses, and copies the others in."""

    def __init__(
        self, run: Run, recorder: Recorder, inputs: list[Any], moving: set[int], like: Sequence[Any]
    ) -> None:
        """Captures `run`. `like` are a plain run's results, which show how much is copied out."""
        copied = [*_new_storages(like, inputs), *(inputs[place] for place in moving)]
        if sum(each.nbytes for each in copied) > _MOST_COPIED_BYTES:
            raise Declined("it would hold a second copy of too much")
        if not all(_is_dense(inputs[place]) for place in moving):
            raise Declined("an input that moves is not dense")
        tensors = [place for place, each in enumerate(inputs) if isinstance(each, Tensor)]
        pinned = [place for place in tensors if place not in moving]
        self.inputs = core.StaticInputs(inputs, sorted(moving), pinned, in_batches=True)
        own = self.inputs.instead_of(inputs)
        start = run.start if isinstance(run, Staged) else run
        self._finish = run.finish if isinstance(run, Staged) else None
        self._graph = core.Graph(recorder, lambda: start(own.copy()))
        # It holds on to the storages that it writes, but to no input of the caller's.
        results, self._graph.outputs = self._graph.outputs, ()

        # Each result is a view of an input, or of a copy of some storage that the graph writes.
        written = _new_storages(results, own)
        self._written = (
            [[written[i] for i in group] for group in groups(written)] if written else []
        )
        own += [whole for group in self._written for whole in group]
        bases = {_storage(x): place for place, x in enumerate(own) if isinstance(x, Tensor)}
        recipes = [_recipe(each, own, bases) for each in results]
        # Autograd must notice a write to a result whose memory the caller also gets another way.
        holders = Counter([*range(len(inputs)), *(base for base, _ in recipes)])
        self._results = [
            (base, rest, alias if holders[base] > 1 and not self._finish else view)
            for base, rest in recipes
        ]

    def run(self, inputs: list[Any]) -> Sequence[Any]:
        self.inputs.load(inputs)
        self._graph.replay()
        for group in self._written:
            inputs += group if self._finish else _copies(group)
        results = [
            rest if base is None else make(inputs[base], *rest) if rest else inputs[base]
            for base, rest, make in self._results
        ]
        inputs.clear()
        return self._finish(*results) if self._finish else results


def _copies(group: list[Tensor]) -> Iterable[Tensor]:
    is_many = len(group) > 1 and group[0].is_floating_point()
    return multiply_each(group, 1) if is_many else map(Tensor.clone, group)


def _storage(x: Tensor) -> int:
    return x.untyped_storage().data_ptr()


def _new_storages(results: Sequence[Any], inputs: list[Any]) -> list[Tensor]:
    """Returns each storage that results lie in and no input does, as one flat tensor."""
    given = {_storage(x) for x in inputs if isinstance(x, Tensor)}
    found: dict[int, Tensor] = {}
    for x in results:
        if isinstance(x, Tensor) and _storage(x) not in given:
            whole = x.as_strided((x.untyped_storage().nbytes() // x.itemsize,), (1,), 0)
            found.setdefault(_storage(x), whole)
    return list(found.values())


def _is_dense(x: Tensor) -> bool:
    return x.permute(sorted(range(x.dim()), key=x.stride, reverse=True)).is_contiguous()


def _recipe(result: Any, own: list[Any], bases: dict[int, int]) -> tuple[int | None, Any]:
    """Returns the place of the tensor that a result is a view of, and how; or None, and itself."""
    if not isinstance(result, Tensor):
        return None, result
    for place, each in enumerate(own):
        if each is result:
            return place, ()
    if result.numel() == 0:
        return None, result
    base = bases[_storage(result)]
    if own[base].dtype != result.dtype:
        raise Declined("two results share their memory, but not their dtype")
    offset = result.storage_offset() - own[base].storage_offset()
    return base, (tuple(result.shape), result.stride(), offset)


def _wait(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()
