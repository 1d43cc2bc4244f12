"""Runs work in a child process, so that a crash or a hang is a failure like any other."""

import importlib.util
import json
import math
import os
import select
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from typing import Any

# Importing PyTorch may take longer than any case.
_SECONDS_TO_START = 300


def events(
    module: str, job: dict[str, Any], timeout: float, deadline: float = math.inf
) -> Iterator[dict[str, Any]]:
    """Runs a module on the job, and yields each line of JSON that it writes to the job's `channel`.

    The last says how the child ended, which is a failure unless it had finished. `timeout` is for
    each line.
    """
    if importlib.util.find_spec("torch") is None:  # Or the child would only say that it ended.
        raise ModuleNotFoundError("No module named 'torch'", name="torch")
    reader, writer = os.pipe()
    # A cache of its own, so that a template that fails leaves no winner behind.
    with tempfile.TemporaryDirectory() as cache, open(reader, "rb", buffering=0) as channel:
        text = json.dumps(job | {"channel": writer, "cache": cache})
        command = sys.executable, "-m", module, text
        environment = os.environ | {"PYTHONSAFEPATH": "1"}  # No file here may shadow a module.
        try:  # Whatever the child prints must not mix with the report.
            child = subprocess.Popen(
                command, pass_fds=[writer], stdin=subprocess.DEVNULL, stdout=2, env=environment
            )
        finally:
            os.close(writer)
        try:
            patience = max(timeout, _SECONDS_TO_START)
            while select.select([channel], [], [], min(patience, _left(deadline)))[0]:
                if not (line := channel.readline()).endswith(b"\n"):
                    yield {"failure": _ending(child.wait())}
                    return
                patience = timeout
                yield json.loads(line)
            if not _left(deadline):
                raise TimeoutError
            yield {"failure": f"it did not finish within {patience:g} s"}
        finally:
            child.kill()
            child.wait()


def _left(deadline: float) -> float:
    return max(deadline - time.monotonic(), 0)


def _ending(status: int) -> str:
    if status < 0:
        return f"the process crashed: {signal.strsignal(-status)}"
    return f"the process ended early, with status {status}"
