"""Implements `warpfit inspect`, which repeats a search and shows every candidate.

It runs every configuration on invented data, and stores no winner. The key may also have rows=5000
for an exact size, HAS_WEIGHT=1 for an optional tensor, "aligned(x)=2", or a scalar's value. A
scalar with no default is 1.

The time is the median of the search's rounds. Registers, spills and shared memory come from ptxas,
for the worst of a template's kernels, and the occupancy is computed from them. The winner's rates
count each tensor once, unless the template has a `work` line. The card's peaks are nominal: at its
highest clocks, and with tensor cores if a tensor has floats of 16 bits or fewer.

The extra warpfit[inspect] installs Matplotlib for --plot, and nvdisasm for the SASS.
"""

import argparse
import os
import sys
from pathlib import Path

from warpfit import _native
from warpfit._core import runtime, tables
from warpfit._core.errors import ArgumentError, Error
from warpfit._tools.inspect import code
from warpfit._tools.inspect.findings import Candidate, Inspection


def execute(arguments: argparse.Namespace) -> int:
    """Prints the candidates of one key, and writes the plot and the code that are asked for."""
    if arguments.plot is not None:  # Before the search, since Matplotlib may be missing.
        from warpfit._tools.inspect import plot
    if arguments.configuration is not None and arguments.code is None:
        raise ArgumentError("--configuration chooses whose code is written, so it needs --code")
    name, key = Path(arguments.template).stem, os.fsencode(" ".join(arguments.key))
    arch = None if arguments.arch is None else os.fsencode(arguments.arch)
    device = runtime.device_named(arguments.device)
    found = Inspection.of(_open(arguments.template).inspect(key, device, arch))
    title = f"{name} on {found.device}: {found.key}"
    if arguments.json:
        print(found.as_json())
    else:
        tables.show(title, found.table(), found.summary(), width=160)
    if arguments.plot is not None:
        plot.save(found, title, arguments.plot)
    if arguments.code is not None:
        paths = code.write(_chosen(found, arguments.configuration), arguments.code, name)
        print(f"warpfit: wrote {', '.join(map(str, paths))}", file=sys.stderr)
    return 0


def _open(template: str) -> _native.Kernel:
    if template in _native.builtin_names():
        return runtime.builtin(template)
    if "." in template or os.sep in template:
        return runtime.shared().open(os.fsencode(template))
    try:
        return runtime.shared().cached(os.fsencode(template))
    except Error as error:
        raise ArgumentError(f"{template!r} is no .cu file and no built-in, and {error}") from error


def _chosen(found: Inspection, configuration: str | None) -> Candidate:
    if configuration is None:
        return found.best
    for candidate in found.candidates:
        if sorted(candidate.configuration.split()) == sorted(configuration.split()):
            return candidate
    raise ArgumentError(
        f"{configuration!r} is no configuration, as {found.best.configuration!r} is"
    )
