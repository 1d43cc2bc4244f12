"""Runs the gate in a child process, so that a crash or a hang is one more way to fail."""

import json
import os
import select
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any


@dataclass
class Stage:
    """Counts the cases of one stage."""

    name: str
    passed: int = 0
    skipped: int = 0


@dataclass
class Outcome:
    """Holds what the child process has reported."""

    stages: list[Stage] = field(default_factory=list)  # those that it passed
    notes: list[str] = field(default_factory=list)
    failure: dict[str, str] | None = None  # its stage, case and cause
    speed: dict[str, Any] | None = None
    places: list[str] = field(default_factory=list)
    contract: dict[str, Any] | None = None  # what registering needs


def check(
    template: Path,
    reference: Path,
    settings: dict[str, float],
    device: str | None,
    timeout: float,
    on_stage: Callable[[Stage], None],
) -> Outcome:
    """Returns the outcome of checking a template, with `timeout` seconds for each case."""
    outcome, stage, case = Outcome(), "loading", ""
    job = {"template": str(template), "reference": str(reference), "settings": settings}
    for event in _events(job | {"device": device}, timeout):
        if "stage" in event:
            stage, case = event["stage"], ""
        elif "case" in event:
            case = event["case"]
        elif "passed" in event:
            outcome.stages.append(Stage(stage, **event))
            on_stage(outcome.stages[-1])
        elif "note" in event:
            outcome.notes = list(dict.fromkeys([*outcome.notes, event["note"]]))
        elif "speed" in event:
            outcome.speed = event["speed"]
        elif "contract" in event:
            outcome.contract, outcome.places = event["contract"], event["places"]
        elif outcome.failure is None and outcome.contract is None:
            outcome.failure = {"stage": stage, "case": case, "cause": event["failure"]}
    return outcome


def _events(job: dict[str, Any], timeout: float) -> Iterator[dict[str, Any]]:
    """The last one says how the child ended, which is a failure unless it had finished."""
    reader, writer = os.pipe()
    # A cache of its own, so that a template that fails leaves no winner behind.
    with tempfile.TemporaryDirectory() as cache, open(reader, "rb", buffering=0) as channel:
        text = json.dumps(job | {"channel": writer, "cache": cache})
        command = sys.executable, "-m", "warpfit._tools.check.gate", text
        environment = os.environ | {"PYTHONSAFEPATH": "1"}  # No file here may shadow a module.
        try:  # Whatever the child prints must not mix with the report.
            child = subprocess.Popen(
                command, pass_fds=[writer], stdin=subprocess.DEVNULL, stdout=2, env=environment
            )
        finally:
            os.close(writer)
        try:
            patience = max(timeout, 300)  # Importing PyTorch may take longer than any case.
            while select.select([channel], [], [], patience)[0]:
                if not (line := channel.readline()).endswith(b"\n"):
                    yield {"failure": _ending(child.wait())}
                    return
                patience = timeout
                yield json.loads(line)
            yield {"failure": f"it did not finish within {patience:g} s"}
        finally:
            child.kill()
            child.wait()


def _ending(status: int) -> str:
    if status < 0:
        return f"the process crashed: {signal.strsignal(-status)}"
    return f"the process ended early, with status {status}"
