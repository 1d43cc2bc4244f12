"""Defines `warpfit run`, which runs a script as Python would after `import warpfit.auto`.

Put a launcher in front: torchrun --nproc-per-node 8 -m warpfit run train.py

With --verify, the first three calls of each replaced part also run on copies of their arguments:
with warpfit, as stock, and as stock in the next wider dtype. The job's own results, random draws,
hooks and gradients are not touched. The parts are traced modules, attention, linear attention, the
loss, clipping, AdamW on about 16 tensors, and four tokens of generate(). Graph replays, the
torch.compile back end and spawned children are not verified.

A result's or a gradient's error is its distance from the wider run's, over that one's norm. It may
be three times stock's own error, plus two roundings (2e-5 in float32). With dropout, in generate(),
or with no memory for the wider run, the distance from stock may be eight roundings (2e-4). A larger
error gives the exit status 1. A part needs memory for its gradients three times over, and is named
as skipped if that is lacking.
"""

import argparse
import atexit
import importlib
import multiprocessing
import os
import runpy
import shutil
import sys
from pathlib import Path
from typing import Any

import warpfit
from warpfit._core import verify


class _Import:
    """Imports `warpfit.auto`, and does so again in any process that unpickles it."""

    def __init__(self) -> None:
        importlib.import_module("warpfit.auto")

    def __reduce__(self) -> tuple[type["_Import"], tuple[()]]:
        return _Import, ()


def execute(arguments: argparse.Namespace) -> int:
    """Runs the script, and returns its exit status."""
    command = arguments.command[1:] if arguments.command[0] == "--" else arguments.command
    target, is_module = command[0], arguments.is_module
    if not is_module and not os.path.exists(target):
        hint = ": name the .py file, not a program that runs it" if shutil.which(target) else ""
        raise warpfit.Error(f"there is no script {target!r}{hint}")
    if not is_module and os.path.isdir(target) and not Path(target, "__main__.py").exists():
        raise warpfit.Error(f"{target!r} is a folder without a __main__.py: name the script")
    if not getattr(sys.flags, "safe_path", False):
        sys.path[0] = os.getcwd() if is_module else os.path.dirname(os.path.realpath(target))

    for flag in {"--report", "--verify"}.intersection(command[1:]):
        print(
            f"warpfit: {flag} goes to the script. To give it to warpfit, put it first",
            file=sys.stderr,
        )
    if arguments.verify:
        verify.listener = _run_trial
    # A spawned child runs the script's own imports again, which lack this one. It is also sent its
    # parent's settings.
    vars(multiprocessing.current_process())["_config"]["warpfit"] = _Import()
    if arguments.report:
        atexit.register(warpfit.report)
    sys.argv = command
    try:
        status = _run(target, is_module)
    except SystemExit as ending:
        if arguments.verify and _has_differences() and not ending.code:
            return 1
        raise
    return 1 if arguments.verify and _has_differences() else status


def _run_trial(trial: str, subject: str, function: Any, args: Any, kwargs: Any) -> None:
    from warpfit._tools.verify import trials  # It imports PyTorch, which the script may set up.

    if trials.may_start():
        getattr(trials, trial)(subject, function, *args, **kwargs)


def _has_differences() -> bool:
    from warpfit._tools.verify import findings

    if parts := findings.show():
        print(f"warpfit: these parts differ from stock: {', '.join(parts)}", file=sys.stderr)
    return bool(parts)


def _run(target: str, is_module: bool) -> int:
    try:
        if is_module:
            runpy.run_module(target, run_name="__main__", alter_sys=True)
        else:
            runpy.run_path(os.path.abspath(target), run_name="__main__")
    except (Exception, KeyboardInterrupt) as error:
        _show_as_python_would(error)
        if isinstance(error, KeyboardInterrupt):
            raise
        return 1
    return 0


def _show_as_python_would(error: BaseException) -> None:
    """Prints the script's whole traceback, be the error warpfit's or not, and none of ours."""
    frames = error.__traceback__
    while frames and frames.tb_frame.f_globals.get("__name__") in (__name__, "runpy"):
        frames = frames.tb_next
    sys.excepthook(type(error), error.with_traceback(frames), frames)
