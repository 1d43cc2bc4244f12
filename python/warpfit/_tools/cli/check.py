"""Implements `warpfit check`, which tests a template against a PyTorch function."""

import argparse
import contextlib
import dataclasses
import json
import math
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from warpfit._core import registry
from warpfit._core.errors import ArgumentError, Error
from warpfit._core.report import counted
from warpfit._tools.check import supervisor
from warpfit._tools.cli import values


def register(add_parser: Callable[..., argparse.ArgumentParser]) -> None:
    """Adds the command to the parser."""
    summary = "test a template against a PyTorch function, and time it"
    parser = add_parser("check", help=summary, description=summary)
    add = parser.add_argument
    add("template", type=Path, help="a .cu file")
    add("--against", required=True, type=Path, metavar="FILE", help="defines `reference`")
    add(
        "--set",
        action="append",
        default=[],
        type=_setting,
        metavar="NAME=N",
        help="a dimension's usual size, or the value of a scalar or an option; repeatable",
    )
    add(
        "--device",
        type=values.device,
        help="cpu, cuda or cuda:N (default: the first GPU, or the CPU)",
    )
    add("--timeout", type=values.seconds, default=120, metavar="SECONDS", help="for each case")
    add("--register", action="store_true", help="if it passes, use it in place of the reference")
    add("--json", action="store_true", help="print the outcome as JSON")
    parser.set_defaults(execute=_execute)


def _setting(text: str) -> tuple[str, float]:
    name, _, number = text.partition("=")
    try:
        if math.isfinite(float(number)):
            return name, float(number)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not like COLS=4096")


def _execute(arguments: argparse.Namespace) -> int:
    def show(stage: supervisor.Stage) -> None:
        skipped = f" ({stage.skipped} more were not taken)" if stage.skipped else ""
        if not arguments.json:
            print(f"ok    {stage.name:16}{counted(stage.passed, 'case')}{skipped}", flush=True)

    paths = arguments.template, arguments.against
    if missing := next((path for path in paths if not path.is_file()), None):
        hint = ": that is a folder" if missing.is_dir() else ""
        raise ArgumentError(f"there is no file {str(missing)!r}{hint}")
    files = {}
    with contextlib.suppress(Error):  # The check reports a template that cannot be read.
        files = registry.files_of(*paths)
    outcome = supervisor.check(
        *paths, dict(arguments.set), arguments.device, arguments.timeout, show
    )
    if arguments.json:
        fields = {k: v for k, v in dataclasses.asdict(outcome).items() if k != "contract"}
        print(json.dumps({"passed": outcome.failure is None, **fields}, indent=2))
    else:
        _conclude(outcome)
    if arguments.register and outcome.contract is not None:
        if registry.files_of(*paths) != files:
            raise Error("the files changed during the check, so nothing was registered")
        folder = _enrol(arguments.template.stem.lstrip(".") or "_", files, outcome.contract)
        if not arguments.json:
            print(f"Registered in {folder}. Delete that folder to undo it.")
    return int(outcome.failure is not None)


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


def _conclude(outcome: supervisor.Outcome) -> None:
    if (failure := outcome.failure) is not None:
        print(f"FAIL  {failure['stage']:16}{failure['case']}".rstrip(), failure["cause"], sep="\n")
    elif (speed := outcome.speed) is not None:
        from warpfit._tools.timing import as_text

        ours, stock = speed["seconds"], speed["reference_seconds"]
        print(f"\nPassed on {' and '.join(outcome.places)}. At {speed['case']}:")
        rate, winner = f"{speed['bytes'] / ours / 1e9:.1f} GB/s", speed["configuration"]
        print(f"  template   {as_text(ours):>10}  {rate}  {winner}".rstrip())
        print(f"  reference  {as_text(stock):>10}  The template is {stock / ours:.2f}x as fast.")
    for note in outcome.notes:
        print(f"Note: {note}")
