"""Replays a program as a CUDA Graph, for the shapes at which that turns out to be faster.

Only calls that the caller makes anyway are timed, so a program that changes its inputs or draws
random numbers still runs once for each. No result lies in the graph's memory: it is copied out, or
made by the last kernel of a `Staged` program, which is launched after the graph.
"""

import threading
import time
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from warpfit._compat.capture import capturing
from warpfit._compat.fast_paths import alias, stream_reader, view
from warpfit._core import runtime
from warpfit._core.errors import Declined, FrozenError
from warpfit._ir.running import Run, Staged, allows_tf32
from warpfit._replay.recorder import Recorder

DEVICE_TYPES = ("cuda",)
_MOST_SHAPES, _MOST_GRAPHS = 1024, 32
_MOST_COPIED_BYTES = 2**29
_TIMED_CALLS = 2
# The host's share of a call, below which even the gaps between launches are not worth a graph.
_LEAST_HOST_SHARE = 0.15

_address = Tensor.data_ptr


class _Graph:
    """Inputs that have kept their addresses are read in place. The others are copied in."""

    def __init__(self, run: Run, recorder: Recorder, inputs: list[Any], moving: set[int]) -> None:
        tensors = [place for place, each in enumerate(inputs) if isinstance(each, Tensor)]
        self._fixed = [place for place in tensors if place not in moving]
        self._addresses = [_address(inputs[place]) for place in self._fixed]
        with torch.inference_mode(False):
            own = [
                _room_for(each) if place in moving else each for place, each in enumerate(inputs)
            ]
        groups = defaultdict(list)
        for place in sorted(moving):
            groups[inputs[place].dtype].append(place)
        self._copies = [([own[place] for place in places], places) for places in groups.values()]
        start = run.start if isinstance(run, Staged) else run
        self._finish = run.finish if isinstance(run, Staged) else None
        self._replay, results = recorder.record(lambda: start(own.copy()))

        # Each result is a view of an input, or of a copy of some storage that the graph writes.
        bases = {own[place].untyped_storage().data_ptr(): place for place in tensors}
        written: dict[int, Tensor] = {}
        for each in results:
            if (
                isinstance(each, Tensor)
                and (storage := each.untyped_storage()).data_ptr() not in bases
            ):
                whole = each.as_strided((storage.nbytes() // each.itemsize,), (1,), 0)
                written.setdefault(storage.data_ptr(), whole)
        by_dtype = defaultdict(list)
        for whole in written.values():
            by_dtype[whole.dtype].append(whole)
        self._written = list(by_dtype.values())
        own += [whole for group in self._written for whole in group]
        bases |= {_address(own[place]): place for place in range(len(inputs), len(own))}
        recipes = [_recipe(each, own, bases) for each in results]
        # Autograd must notice a write to a result whose memory the caller also gets another way.
        holders = Counter([*range(len(inputs)), *(base for base, _ in recipes)])
        self._results = [
            (base, rest, alias if holders[base] > 1 and not self._finish else view)
            for base, rest in recipes
        ]

    def fits(self, inputs: list[Any]) -> bool:
        return [_address(inputs[place]) for place in self._fixed] == self._addresses

    def __call__(self, inputs: list[Any]) -> Sequence[Any]:
        for own, places in self._copies:
            torch._foreach_copy_(own, [inputs[place] for place in places])
        self._replay()
        runtime.count_graph_replay()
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
    return torch._foreach_mul(group, 1) if is_many else map(Tensor.clone, group)


def _require_small(results: Sequence[Any], inputs: list[Any], moving: set[int]) -> None:
    fixed = {x.untyped_storage().data_ptr() for x in inputs if isinstance(x, Tensor)}
    storages = [x.untyped_storage() for x in results if isinstance(x, Tensor)]
    made = {each.data_ptr(): each.nbytes() for each in storages if each.data_ptr() not in fixed}
    if sum(made.values()) + sum(inputs[place].nbytes for place in moving) > _MOST_COPIED_BYTES:
        raise Declined("it would hold a second copy of too much")


def _room_for(x: Tensor) -> Tensor:
    if not x.permute(sorted(range(x.dim()), key=x.stride, reverse=True)).is_contiguous():
        raise Declined("an input that moves is not dense")
    return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=x.device)


def _recipe(result: Any, own: list[Any], bases: dict[int, int]) -> tuple[int | None, Any]:
    if not isinstance(result, Tensor):
        return None, result
    if (
        same := next((place for place, each in enumerate(own) if each is result), None)
    ) is not None:
        return same, ()
    if result.numel() == 0:
        return None, result
    base = bases[result.untyped_storage().data_ptr()]
    if own[base].dtype != result.dtype:
        raise Declined("two results share their memory, but not their dtype")
    offset = result.storage_offset() - own[base].storage_offset()
    return base, (tuple(result.shape), result.stride(), offset)


class _Shape:
    """What is known of the calls with one set of lengths, on one stream."""

    def __init__(self) -> None:
        self.addresses: list[int | None] = []
        self.moving: set[int] = set()
        self.plain: list[float] = []
        self.replayed: list[float] = []
        self.graph: _Graph | None = None
        self.is_plain = False

    def note(self, inputs: list[Any]) -> None:
        now = [_address(each) if isinstance(each, Tensor) else None for each in inputs]
        pairs = enumerate(zip(now, self.addresses or now, strict=True))
        self.moving |= {place for place, (a, b) in pairs if a != b}
        self.addresses = now


class Replayed:
    @staticmethod
    def of(run: Run, device: torch.device, updated: Sequence[int]) -> Run:
        """`updated` has the places of the inputs that the program changes."""
        return Replayed(run, device, updated) if device.type in DEVICE_TYPES else run

    def __init__(self, run: Run, device: torch.device, updated: Sequence[int]) -> None:
        self._run, self._device, self._updated = run, device, updated
        self._stream = stream_reader(device)
        self._numbers: list[int] | None = None
        self._shapes: dict[Hashable, _Shape] = {}
        self._recorders: dict[int, Recorder] = {}
        self._graphs = 0
        self._lock = threading.Lock()

    def __call__(self, inputs: list[Any]) -> Sequence[Any]:
        if self._numbers is None:
            self._numbers = [i for i, each in enumerate(inputs) if not isinstance(each, Tensor)]
        stream = self._stream()
        key = stream, allows_tf32("conv"), *[inputs[place] for place in self._numbers]
        shape = self._shapes.get(key)
        if shape is None:
            if len(self._shapes) < _MOST_SHAPES:
                self._shapes[key] = shape = _Shape()
                shape.note(inputs)
            return self._run(inputs)
        # A graph's buffers serve one call at a time.
        if shape.is_plain or capturing(self._device) or not self._lock.acquire(blocking=False):
            return self._run(inputs)
        try:
            if shape.graph is None or not shape.graph.fits(inputs):
                return self._learn(shape, stream, inputs)
            if self._updated:
                torch.autograd.graph.increment_version([inputs[place] for place in self._updated])
            if len(shape.replayed) > _TIMED_CALLS:
                return shape.graph(inputs)
            results, _ = self._timed(shape.graph, inputs, shape.replayed)
            if len(shape.replayed) > _TIMED_CALLS and min(shape.replayed) > min(shape.plain):
                self._give_up(shape)
            return results
        finally:
            self._lock.release()

    def _learn(self, shape: _Shape, stream: int, inputs: list[Any]) -> Sequence[Any]:
        shape.note(inputs)
        if len(shape.plain) < _TIMED_CALLS:
            results, host_share = self._timed(self._run, inputs, shape.plain)
            shape.is_plain = host_share < _LEAST_HOST_SHARE
            return results
        shape.graph, shape.replayed = None, []
        is_elsewhere = (isinstance(x, Tensor) and x.device != self._device for x in inputs)
        if self._graphs >= _MOST_GRAPHS or shape.moving & {*self._updated} or any(is_elsewhere):
            self._give_up(shape)
            return self._run(inputs)
        self._graphs += 1
        if stream not in self._recorders:
            self._recorders[stream] = Recorder(self._device)
        recorder = self._recorders[stream]
        with recorder.own_stream():
            results = self._run(inputs.copy())
        try:
            _require_small(results, inputs, shape.moving)
            shape.graph = _Graph(self._run, recorder, inputs, shape.moving)
        except FrozenError:
            raise
        except (Declined, RuntimeError):  # Some op waits for the device, or memory is short.
            self._give_up(shape)
        inputs.clear()
        return results

    def _give_up(self, shape: _Shape) -> None:
        shape.graph, shape.is_plain = None, True
        if not any(each.graph for each in list(self._shapes.values())):
            self._recorders.clear()  # They keep the graphs' memory.

    def _timed(
        self, run: Run, inputs: list[Any], times: list[float]
    ) -> tuple[Sequence[Any], float]:
        """Also gives the host's share of the time."""
        _wait(self._device)
        start = time.perf_counter()
        results = run(inputs)
        host = time.perf_counter() - start
        _wait(self._device)
        times.append(time.perf_counter() - start)
        return results, host / times[-1]


def _wait(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()
