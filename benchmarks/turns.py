"""Lets several measurements set up side by side, and gives each the machine alone to be timed.

Loading, tracing and compiling take far longer than the timed steps. While one process is timed the
others are stopped, so they only hold memory.
"""

import contextlib
import os
import signal
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from multiprocessing import Pipe
from multiprocessing.connection import Connection, wait
from typing import Any

from benchmarks import machine

_CONTEXT_GIB = 1  # What a process holds once it has freed its tensors.


class Turn:
    """Is a measurement's side of the agreement. Each of its requests waits until it is granted."""

    def __init__(self, line: Connection) -> None:
        self._line = line

    def reserve(self, gib: float) -> None:
        """Waits until so much of the GPU's memory is free for this process.

        It replaces an earlier reservation. Before a larger one, the process must free its tensors.
        """
        self._ask(gib)

    @contextlib.contextmanager
    def alone(self) -> Iterator[None]:
        """Has all the other measurements stopped meanwhile."""
        self._ask(None)
        machine.wait_until_idle()  # A stopped process may have seconds of work in the GPU's queue.
        yield
        self._line.send(None)

    def _ask(self, request: float | None) -> None:
        self._line.send(request)
        self._line.recv()


Start = Callable[[Turn], Any]  # It returns the process, which must lead a process group.


@dataclass(eq=False)
class _Runner:
    index: int
    process: Any
    line: Connection
    deadline: float
    wanted_gib: float = 0
    held_gib: float = 0

    def signal(self, number: int) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, number)


def in_turns(
    starts: Sequence[Start], jobs: int, gib: float, timeout: float
) -> Iterator[tuple[int, Any]]:
    """Runs `jobs` at a time. Yields each one's index and process, when it ends or is overdue."""
    waiting, running = list(enumerate(starts)), list[_Runner]()
    try:
        while waiting or running:
            while waiting and len(running) < jobs:
                (index, start), (ours, theirs) = waiting.pop(0), Pipe()
                running.append(_Runner(index, start(Turn(theirs)), ours, time.time() + timeout))
                theirs.close()
            _grant_memory(running, gib, timeout)
            wait([end for each in running for end in (each.line, each.process.sentinel)], 1)
            for runner in list(running):
                _serve(runner, running, timeout)
                is_overdue = not runner.wanted_gib and time.time() > runner.deadline
                if is_overdue or not runner.process.is_alive():
                    yield runner.index, runner.process
                    runner.signal(signal.SIGKILL)
                    running.remove(runner)
    finally:
        for runner in running:
            runner.signal(signal.SIGKILL)


def _grant_memory(running: list[_Runner], gib: float, timeout: float) -> None:
    for runner in running:
        held = sum(each.held_gib for each in running if each is not runner)
        is_idle = not any(each.held_gib and not each.wanted_gib for each in running)
        fits = runner.wanted_gib <= max(gib - held, runner.held_gib)
        if runner.wanted_gib and (is_idle or fits):
            runner.held_gib, runner.wanted_gib = runner.wanted_gib, 0
            runner.deadline = time.time() + timeout
            runner.line.send(None)


def _serve(runner: _Runner, running: list[_Runner], timeout: float) -> None:
    with contextlib.suppress(EOFError, ConnectionError):  # Its exit code tells the rest.
        if not runner.line.poll():
            return
        if (gib := runner.line.recv()) is not None:
            runner.wanted_gib = gib
            runner.held_gib = gib if gib <= runner.held_gib else min(runner.held_gib, _CONTEXT_GIB)
            return
        with _stopped([each for each in running if each is not runner]):
            runner.line.send(None)
            if runner.line.poll(timeout):
                runner.line.recv()
                runner.deadline = time.time() + timeout


@contextlib.contextmanager
def _stopped(runners: list[_Runner]) -> Iterator[None]:
    start = time.time()
    try:
        for runner in runners:
            runner.signal(signal.SIGSTOP)
        yield
    finally:
        for runner in runners:
            runner.signal(signal.SIGCONT)
            runner.deadline += time.time() - start
