"""Runs the `warpfit` command. Each subcommand has a module here, with a function `execute`."""

import importlib
import os
import signal
import sys
from collections.abc import Sequence

import warpfit
from warpfit._core import switch
from warpfit._tools.cli import parser

_ENDED_BY_SIGNAL = 128  # Plus its number, as a shell reports it.


def main(argv: Sequence[str] | None = None) -> int:
    """Runs the command, and returns its exit status."""
    arguments = parser.build().parse_args(argv)
    try:
        switch.read_environment()  # Refuses a bad value.
        # Only now, since some need PyTorch.
        subcommand = importlib.import_module(f"{__name__}.{arguments.subcommand}")
        status = int(subcommand.execute(arguments))
        _flush()
    except KeyboardInterrupt:
        return _ENDED_BY_SIGNAL + signal.SIGINT
    except ModuleNotFoundError as error:  # Installing warpfit does not bring PyTorch.
        print(f"warpfit: this command needs the package {error.name}", file=sys.stderr)
        return 1
    except (warpfit.Error, OSError) as error:
        _drop_unwritable_output()
        if isinstance(error, BrokenPipeError):
            return _ENDED_BY_SIGNAL + signal.SIGPIPE
        print(f"warpfit: {error}", file=sys.stderr)
        return 1
    return status


def _flush() -> None:
    if sys.stdout is not None and not sys.stdout.closed:
        sys.stdout.flush()


def _drop_unwritable_output() -> None:
    """Discards output that cannot be written, which Python would try again at exit."""
    try:
        _flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
