"""Does what every policy for CUDA Graphs needs: static inputs, capture, replay and giving up.

A policy only says which calls share a graph, when one is due, and how results leave it.
"""

import threading
import traceback
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from warpfit._compat.fast_paths import copy_each
from warpfit._compat.tensors import groups
from warpfit._core import ledger, runtime
from warpfit._core.errors import Declined, FrozenError, summary
from warpfit._replay.recorder import Recorder

G = TypeVar("G")
R = TypeVar("R")

DEVICE_TYPES = ("cuda",)
_LIBRARIES = (Path(torch.__file__).parent, Path(__file__).parents[1])
_address = Tensor.data_ptr


class StaticInputs:
    """Keeps the values of a call at the addresses that a graph has built in.

    Those at the places `copied` get buffers, which `load` fills. Those at `pinned` are read in
    place, and must not move. With `in_batches`, each dtype's copies are one launch.
    """

    def __init__(
        self,
        values: Sequence[Any],
        copied: Iterable[int],
        pinned: Iterable[int] = (),
        *,
        in_batches: bool = False,
        buffer_for: Callable[[int, Tensor], Tensor] = lambda _, like: like.detach().clone(),
    ) -> None:
        with torch.inference_mode(False):  # A replay may come outside of it.
            self.buffers = {place: buffer_for(place, values[place]) for place in copied}
        self.pinned = list(pinned)
        self._addresses = [_address(values[place]) for place in self.pinned]
        places, buffers = list(self.buffers), list(self.buffers.values())
        batches = groups(buffers) if in_batches and buffers else []
        self._batches = [([places[i] for i in x], [buffers[i] for i in x]) for x in batches]

    def instead_of(self, values: Sequence[Any]) -> list[Any]:
        """Returns the values as a graph reads them."""
        return [self.buffers.get(place, value) for place, value in enumerate(values)]

    def are_in_place(self, values: Sequence[Any] | dict[int, Tensor]) -> bool:
        """Tells whether the pinned values lie where they did."""
        return [_address(values[place]) for place in self.pinned] == self._addresses

    def load(self, values: Sequence[Any] | dict[int, Tensor]) -> None:
        """Copies a call's values into the buffers."""
        if self._batches:
            for places, buffers in self._batches:
                copy_each(buffers, [values[place] for place in places])
        else:
            for place, buffer in self.buffers.items():
                buffer.copy_(values[place])


class Graph(Generic[R]):
    """Captures `work` without running its kernels. Each replay writes over `outputs`."""

    def __init__(self, recorder: Recorder, work: Callable[[], R], may_fork: bool = False) -> None:
        self._launch, self.outputs = recorder.record(work, may_fork=may_fork)

    def replay(self) -> R:
        """Launches the graph on the current stream, and returns its outputs."""
        self._launch()
        runtime.count_graph_replay()
        return self.outputs


@dataclass
class Slot(Generic[G]):
    """Keeps what a policy has learnt of the calls that would share one graph."""

    graph: G | None = None
    warm_ups: int = 0
    obstacle: str = ""  # why it will never be captured


class Policy(ABC):
    """Runs each call in the way that `choose` picks. A graph's buffers serve one call at a time."""

    # Whether the user has asked for graphs, so that a call without one is a fallback, and warns.
    is_explicit = False

    def __init__(self, subject: str) -> None:
        self.subject = subject
        self._lock = threading.Lock()

    @abstractmethod
    def choose(self, call: Any) -> Callable[[Any], Any] | None:
        """Returns what runs the call, or None to run it plainly. It may raise Declined for that.

        It changes no tensor's value, so each call has its effects exactly once.
        """

    @abstractmethod
    def run_plainly(self, call: Any) -> Any:
        """Runs the call as if there were no graphs."""

    def run(self, call: Any) -> Any:
        """Runs the call, and reports why if that had to be without a graph."""
        reason = "another call of it is under way"
        if self._lock.acquire(False):
            try:
                way, reason = self.choose(call), ""
            except Declined as error:
                reason = str(error)
            else:
                if way is not None:
                    return way(call)
            finally:
                self._lock.release()
        if reason:
            ledger.decline(self.subject, reason, warn=self.is_explicit, calls=int(self.is_explicit))
        return self.run_plainly(call)

    def capture(self, slot: Slot[G], make: Callable[[], G]) -> None:
        """Fills the slot, or gives it up. An error of the work's own comes again when that runs."""
        try:
            slot.graph = make()
        except FrozenError:
            raise
        except Exception as error:
            self.give_up(slot, _reason(error))

    def give_up(self, slot: Slot[Any], reason: str) -> None:
        """Drops the slot's graph for good, and gives the reason to the report."""
        slot.graph, slot.obstacle = None, ledger.decline(self.subject, reason, calls=0)


def _reason(error: Exception) -> str:
    """Names the last line outside PyTorch and warpfit, which is the one to change."""
    if isinstance(error, Declined):
        return str(error)
    if "RNG op" in str(error) or "CUDA generator" in str(error):
        return "it draws random numbers, and cannot have the default generator to itself"
    message = summary(error) or type(error).__name__
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        is_generated = frame.filename.startswith("<warpfit")
        if not is_generated and not any(map(Path(frame.filename).is_relative_to, _LIBRARIES)):
            return f"{frame.filename}:{frame.lineno} failed in the capture: {message}"
    return f"the capture failed: {message}"
