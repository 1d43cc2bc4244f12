"""Captures CUDA Graphs on one device, and leaves it usable when a capture fails."""

import contextlib
import warnings
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import TypeVar

import torch

from warpfit._compat import cuda
from warpfit._core.errors import Declined
from warpfit._replay import driver, threads

R = TypeVar("R")

# PyTorch's allocators go on pointing at a graph whose capture did not end.
_broken_graphs: list[torch.cuda.CUDAGraph] = []
# Libraries keep a workspace for each stream that they meet, so streams are used again.
_idle_streams: defaultdict[int, list[torch.cuda.Stream]] = defaultdict(list)


class Recorder:
    """Captures graphs into one memory pool, so a replay may overwrite what another left there.

    It serves one thread at a time, and so does its stream, which it may be lent by another.
    """

    def __init__(self, device: torch.device, stream: torch.cuda.Stream | None = None) -> None:
        if device.type != "cuda":
            raise Declined(f"it runs on the {device.type}, and graphs need CUDA")
        self._index = torch.cuda.current_device() if device.index is None else device.index
        self.stream = self._lease_stream() if stream is None else stream
        self._anchor: _Graph | None = None  # A pool lives only as long as a graph.

    def _lease_stream(self) -> torch.cuda.Stream:
        idle = _idle_streams[self._index]
        try:
            stream = idle.pop()
        except IndexError:
            stream = driver.new_stream(self._index)
        weakref.finalize(self, idle.append, stream)
        return stream

    def fork(self) -> torch.cuda.Stream:
        """Returns its stream, which from now on comes after the work on the current one."""
        self.stream.wait_stream(torch.cuda.current_stream(self._index))
        return self.stream

    def join(self) -> None:
        """Has the current stream wait for the work on its own."""
        torch.cuda.current_stream(self._index).wait_stream(self.stream)

    @contextlib.contextmanager
    def own_stream(self) -> Iterator[None]:
        """Runs code on its stream. A warm-up must too: libraries and autograd remember streams."""
        stream = self.fork()
        try:
            with torch.cuda.device(self._index), torch.cuda.stream(stream):
                yield
        finally:
            self.join()

    def record(
        self, work: Callable[[], R], *, may_fork: bool = False
    ) -> tuple[Callable[[], None], R]:
        """Captures `work` without running its kernels. Returns the replay and what `work` did.

        `may_fork` says that the work is a stranger's, and may use streams of its own.
        """
        graph: _Graph
        if threads.is_alone():
            graph = _DrawingGraph(self._index)
        else:
            graph = driver.Graph(self._index)
            threads.make_waits_take_turns()
        anchor, self._anchor = self._anchor, None  # A failed capture may leave its pool unusable.
        is_shared = anchor is not None and type(anchor) is type(graph)
        pool = anchor.pool if anchor and is_shared else torch.cuda.graph_pool_handle()
        with self.own_stream(), threads.turns.capture():
            self.stream.synchronize()
            torch.cuda.empty_cache()  # The pool cannot use what the warm-up left cached.
            graph.begin(pool)
            try:
                result = work()
                if may_fork and isinstance(graph, driver.Graph) and graph.misses_memory():
                    raise Declined("it uses several streams while other threads are running")
            except BaseException:
                with contextlib.suppress(RuntimeError):
                    graph.abandon()
                raise
            graph.end()
        self._anchor = graph
        return graph.replay, result


class _DrawingGraph:
    """Captures as PyTorch does, which alone can give each replay new random numbers."""

    def __init__(self, index: int) -> None:
        self._index = index
        self._graph = torch.cuda.CUDAGraph()
        self.replay = self._graph.replay

    def begin(self, pool: cuda.Pool) -> None:
        self.pool = pool
        self._graph.capture_begin(pool, capture_error_mode="thread_local")  # type: ignore[arg-type,unused-ignore]

    def end(self) -> None:
        try:
            self._graph.capture_end()
        except RuntimeError:
            _broken_graphs.append(self._graph)
            with contextlib.suppress(RuntimeError):
                cuda.end_pool(self._index, self.pool)
                cuda.release_pool(self._index, self.pool)
            # Only a capture that ends well takes the random generator out of its capture mode.
            repair = torch.cuda.CUDAGraph()
            repair.capture_begin(capture_error_mode="thread_local")
            torch.zeros(1, device=self._index)
            repair.capture_end()
            raise

    def abandon(self) -> None:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # The graph may be empty.
            self.end()


_Graph = _DrawingGraph | driver.Graph
