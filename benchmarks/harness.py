"""Runs each measurement in a process of its own, and saves its rows as they come."""

import importlib
import json
import multiprocessing
import os
import pickle
import tempfile
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks import machine
from benchmarks.rows import Row
from benchmarks.turns import Turn, in_turns

Job = Callable[[], Iterable[Row]]

processes = multiprocessing.get_context("fork")


class Task(NamedTuple):
    """Is a measurement that takes turns with others."""

    label: str
    job: Callable[[Turn], Iterable[Row]]
    environment: dict[str, str]
    first_import: str = ""  # a package that must come before all others, and so in a new process


@dataclass
class Harness:
    """Children are forked, which saves each the imports. So this process must never start CUDA."""

    results: Path
    origin: Row
    scratch: Path
    timeout: float  # seconds for each child
    build: Path
    stacks: Sequence[str]
    words: Sequence[str]
    is_tiny: bool
    kernels: int  # how many of the costliest a profile lists

    def stacks_among(self, *stacks: str) -> list[str]:
        return [stack for stack in stacks if stack in self.stacks]

    def cases_among(self, names: Iterable[str]) -> list[str]:
        return [name for name in names if any(word in name for word in self.words)]

    def new_folder(self) -> str:
        return tempfile.mkdtemp(dir=self.scratch)

    def empty_caches(self) -> dict[str, str]:
        """The environment in which every stack starts cold."""
        names = "WARPFIT_CACHE", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"
        return {name: self.new_folder() for name in names}

    def tuned_in_full(self) -> dict[str, str]:
        """The environment in which warpfit tunes every kernel before it is timed."""
        return {"WARPFIT_CACHE": self.new_folder(), "WARPFIT_TUNE_SECONDS": "600"}

    def settings_of(self, stack: str, cache: str) -> dict[str, str]:
        """Returns the environment of a stack whose warpfit starts from this cache."""
        return {"WARPFIT_CACHE": cache} | (
            {"WARPFIT_MODE": "default"} if stack == "libraries" else {}
        )

    def run(self, label: str, job: Job, **environment: str) -> None:
        self._finish(label, self._start(job, environment), self.timeout)

    def run_together(self, label: str, jobs: Sequence[Job]) -> None:
        """For work that is not timed, or that waits for the others."""
        for child in [self._start(job, {}) for job in jobs]:
            self._finish(label, child, self.timeout)

    def run_in_turns(self, tasks: Sequence[Task]) -> None:
        """Sets up as many side by side as the cores and the GPU's memory allow."""
        starts = [partial(self._start_task, task) for task in tasks]
        jobs = max(len(os.sched_getaffinity(0)) - 2, 2)
        for index, child in in_turns(starts, jobs, machine.memory_gib(), self.timeout):
            self._finish(tasks[index].label, child, 0)

    def save(self, row: Row) -> None:
        with self.results.open("a") as results:
            results.write(json.dumps(row | {"origin": self.origin}) + "\n")
        print(json.dumps(row), flush=True)

    def _start(self, job: Job, environment: dict[str, str]) -> Any:
        def work() -> None:
            os.environ.update(environment)
            for row in job():
                self.save(row)

        child = processes.Process(target=work)
        child.start()
        return child

    def _start_task(self, task: Task, turn: Turn) -> Any:
        kind = (
            multiprocessing.get_context("spawn").Process if task.first_import else processes.Process
        )
        job = pickle.dumps(task.job)  # Unpickling it imports its modules.
        child = kind(target=self._work_in_turn, args=(job, turn, *task[2:]))
        child.start()
        return child

    def _work_in_turn(
        self, job: bytes, turn: Turn, environment: dict[str, str], first_import: str
    ) -> None:
        os.setpgid(0, 0)
        os.environ.update(environment)
        if first_import:
            importlib.import_module(first_import)
        for row in pickle.loads(job)(turn):
            self.save(row)

    def _finish(self, label: str, child: Any, timeout: float) -> None:
        child.join(timeout)
        if child.exitcode != 0:
            cause = "timed out" if child.exitcode is None else f"exit code {child.exitcode}"
            child.kill()
            child.join()
            self.save({"part": "failure", "job": label, "cause": cause})


def without_compiler_pool() -> None:
    """Inductor's pool of compilers is slow to start, and would do so beside the timed work."""
    importlib.import_module("torch._inductor.config").compile_threads = 1  # type: ignore[attr-defined]
