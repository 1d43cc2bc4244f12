"""Implements `warpfit check`. The gate runs in a child, so a crash or a hang is just a failure."""

import argparse
import contextlib
import json
import os
import select
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from warpfit._core import registry
from warpfit._core.errors import ArgumentError, Error
from warpfit._core.report import counted
from warpfit._tools.timing import as_text


def execute(arguments: argparse.Namespace) -> int:
    """Tests a template against a PyTorch function, and registers it if that is asked for."""
    paths = arguments.template, arguments.against
    if missing := next((path for path in paths if not path.is_file()), None):
        hint = ": that is a folder" if missing.is_dir() else ""
        raise ArgumentError(f"there is no file {str(missing)!r}{hint}")
    files = {}
    with contextlib.suppress(Error):  # The check reports a template that cannot be read.
        files = registry.files_of(*paths)
    outcome = _outcome(arguments)
    contract = outcome.pop("contract", None)
    if arguments.json:
        print(json.dumps({"passed": contract is not None, **outcome}, indent=2))
    else:
        _conclude(outcome)
    if arguments.register and contract is not None:
        if registry.files_of(*paths) != files:
            raise Error("the files changed during the check, so nothing was registered")
        folder = _enrol(arguments.template.stem.lstrip(".") or "_", files, contract)
        if not arguments.json:
            print(f"Registered in {folder}. Delete that folder to undo it.")
    return int(contract is None)


def _outcome(arguments: argparse.Namespace) -> dict[str, Any]:
    """Gathers what the gate reports. There is a `contract` only if every stage was passed."""
    outcome: dict[str, Any] = {
        "stages": [],
        "notes": [],
        "failure": None,
        "speed": None,
        "places": [],
    }
    now = {"stage": "loading", "case": ""}
    job: dict[str, Any] = {"settings": dict(arguments.set), "device": arguments.device}
    job |= {"template": str(arguments.template), "reference": str(arguments.against)}
    for event in _events(job, arguments.timeout):
        if "case" in event:
            now |= event
        elif "passed" in event:
            outcome["stages"].append({"name": now["stage"], **event})
            skipped = f" ({event['skipped']} more were not taken)" if event["skipped"] else ""
            if not arguments.json:
                passed = counted(event["passed"], "case")
                print(f"ok    {now['stage']:16}{passed}{skipped}", flush=True)
        elif "note" in event:
            outcome["notes"] = list(dict.fromkeys([*outcome["notes"], event["note"]]))
        elif "failure" not in event:
            outcome |= event
        elif outcome["failure"] is None and "contract" not in outcome:
            outcome["failure"] = now | {"cause": event["failure"]}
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


def _enrol(name: str, files: dict[str, bytes], contract: dict[str, Any]) -> Path:
    from warpfit._compile.passes.registered import can_be_found

    folder = registry.add(name, files, contract)
    try:
        if not can_be_found(name):
            raise Error(
                "the reference cannot be traced, since it depends on the data, draws random "
                "numbers or makes tensors from Python values"
            )
    except Error as error:
        shutil.rmtree(folder)
        raise Error(f"nothing was registered: {error}") from error
    return folder


def _conclude(outcome: dict[str, Any]) -> None:
    if (failure := outcome["failure"]) is not None:
        print(f"FAIL  {failure['stage']:16}{failure['case']}".rstrip(), failure["cause"], sep="\n")
    elif (speed := outcome["speed"]) is not None:
        ours, stock = speed["seconds"], speed["reference_seconds"]
        print(f"\nPassed on {' and '.join(outcome['places'])}. At {speed['case']}:")
        rate, winner = f"{speed['bytes'] / ours / 1e9:.1f} GB/s", speed["configuration"]
        print(f"  template   {as_text(ours):>10}  {rate}  {winner}".rstrip())
        print(f"  reference  {as_text(stock):>10}  The template is {stock / ours:.2f}x as fast.")
    for note in outcome["notes"]:
        print(f"Note: {note}")
