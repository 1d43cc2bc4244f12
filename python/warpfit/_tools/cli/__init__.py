"""Runs the `warpfit` command. Each subcommand has a module here."""

import argparse
import functools
import os
import signal
import sys
from collections.abc import Sequence

import warpfit
from warpfit._core import switch
from warpfit._tools.cli import cache, check, doctor, optimize, prewarm, run

_SUBCOMMANDS = (doctor, run, prewarm, cache, check, optimize)
_ENDED_BY_SIGNAL = 128  # Plus its number, as a shell reports it.


def main(argv: Sequence[str] | None = None) -> int:
    """Runs the command, and returns its exit status."""
    arguments = _parser().parse_args(argv)
    try:
        switch.read_environment()  # Refuses a bad value.
        status = int(arguments.execute(arguments))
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


def _parser() -> argparse.ArgumentParser:
    # An abbreviation would stop working on the day that a similar flag is added.
    parser = argparse.ArgumentParser("warpfit", description=warpfit.__doc__, allow_abbrev=False)
    parser.add_argument("--version", action="version", version=f"warpfit {warpfit.__version__}")
    subparsers = parser.add_subparsers(title="commands", required=True, metavar="COMMAND")
    for subcommand in _SUBCOMMANDS:
        subcommand.register(functools.partial(subparsers.add_parser, allow_abbrev=False))
    return parser


def _flush() -> None:
    if sys.stdout is not None and not sys.stdout.closed:
        sys.stdout.flush()


def _drop_unwritable_output() -> None:
    """Discards output that cannot be written, which Python would try again at exit."""
    try:
        _flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
