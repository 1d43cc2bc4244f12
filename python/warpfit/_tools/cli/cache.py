"""Implements `warpfit cache`, which looks into bundles and cache folders and tidies them.

With --json, an action prints `kernels`, `winners`, `programs`, `sources`, `verdicts`, `bytes`,
`targets` and `problems`. `list` and `show` add `records`, and `prune` and `clear` add `removed`.
`verify` exits with 1 if a record cannot be used, and a damaged record is an error to `merge`. A
folder that holds other things and no records/ is refused.
"""

import argparse
import json
import math
import os
from pathlib import Path
from typing import Any

from warpfit import _native
from warpfit._core import runtime, tables
from warpfit._core.errors import ArgumentError
from warpfit._core.report import counted

_Record = dict[str, Any]
_MIB = 1 << 20
_NO_LIMIT = (1 << 64) - 1
_KINDS = ("program", "source", "verdict", "kernel", "winner")


def execute(arguments: argparse.Namespace) -> int:
    """Carries out one action."""
    actions = {"list": _list, "show": _show, "verify": _verify, "merge": _merge}
    return actions.get(arguments.action, _shrink)(arguments)


def _is_unborn(given: Path | None) -> bool:
    """The user's own cache gets its `records` with the first one, and until then is just empty."""
    folder = runtime.cache_folder()
    is_filled = folder.is_file() or any((folder / n).exists() for n in ("records", "programs"))
    return given is None and not is_filled


def _records(given: Path | None) -> list[_Record]:
    if _is_unborn(given):
        return []
    return _native.inspect_cache(os.fsencode(given or runtime.cache_folder()))


def _totals(records: list[_Record]) -> dict[str, Any]:
    return {
        **{f"{kind}s": sum(record["kind"] == kind for record in records) for kind in _KINDS},
        "bytes": sum(record["bytes"] for record in records),
        "targets": sorted({record["target"] for record in records} - {None}),
        "problems": [record["problem"] for record in records if record["problem"]],
    }


def _conclude(arguments: argparse.Namespace, records: list[_Record], /, **more: Any) -> int:
    """Every action ends by saying what is there now."""
    totals = _totals(records)
    if arguments.json:
        print(json.dumps(totals | more))
        return 0
    for problem in totals["problems"]:
        print(problem)
    shown = (kind for kind in _KINDS if totals[f"{kind}s"] or kind in ("kernel", "winner"))
    *counts, last = (counted(totals[f"{kind}s"], kind) for kind in shown)
    text = f"{', '.join(counts)} and {last}, {totals['bytes'] / _MIB:.2f} MiB"
    if totals["targets"]:
        text += f", for {_printable('; '.join(totals['targets']))}"
    if "removed" in more:
        text = f"removed {counted(more['removed'], 'record')}, leaving {text}"
    print(text)
    return 0


def _printable(text: str) -> str:
    """A record's text must not steer the terminal."""
    return "".join(c if c.isprintable() else "?" for c in text)


def _list(arguments: argparse.Namespace) -> int:
    records = _records(arguments.path)
    winners = [record for record in records if "configuration" in record]
    for winner in winners:
        for name in ("seconds", "default_seconds"):
            winner[name] = winner[name] if math.isfinite(winner[name]) else 0.0
        winner["gain"] = winner["default_seconds"] / winner["seconds"] if winner["seconds"] else 1.0
    if winners and not arguments.json:
        _print_winners(winners)
    rows = [{key: value for key, value in each.items() if key != "data"} for each in records]
    return _conclude(arguments, records, records=rows)


def _show(arguments: argparse.Namespace) -> int:
    found = [
        each | {"data": each["data"].decode(errors="replace")}
        for each in _records(arguments.path)
        if "data" in each and each["template"].startswith(arguments.name)
    ]
    if not found:
        raise ArgumentError(f"no source, program or verdict is named {arguments.name!r}")
    for each in [] if arguments.json else found:
        lines = f"// {each['kind']} {each['template']}", *each["data"].splitlines()
        print(*map(_printable, lines), sep="\n")
    return _conclude(arguments, found, records=found) if arguments.json else 0


def _print_winners(winners: list[_Record]) -> None:
    rows = [
        [
            *(_printable(each[name]) for name in ("template", "target", "call", "configuration")),
            *(f"{each['seconds'] * 1e6:.1f} us", f"{each['gain']:.2f}x"),
        ]
        for each in sorted(winners, key=lambda w: (w["template"], w["target"], w["seconds"]))
    ]
    columns = "Template", "Device", "Call", "Winner", ">Time", ">Gain"
    tables.show(tables.Table(columns, rows), width=1000)  # A winner stays on one line, for grep.


def _verify(arguments: argparse.Namespace) -> int:
    records = _records(arguments.path)
    _conclude(arguments, records)
    return int(any(record["problem"] for record in records))


def _merge(arguments: argparse.Namespace) -> int:
    _native.merge_caches(list(map(os.fsencode, arguments.sources)), os.fsencode(arguments.output))
    return _conclude(arguments, _records(arguments.output))


def _shrink(arguments: argparse.Namespace) -> int:
    max_bytes = 0 if arguments.action == "clear" else int(min(arguments.mib * _MIB, _NO_LIMIT))
    before = _records(arguments.path)
    if not _is_unborn(arguments.path):
        _native.prune_cache(os.fsencode(arguments.path or runtime.cache_folder()), max_bytes)
    after = _records(arguments.path)
    return _conclude(arguments, after, removed=max(len(before) - len(after), 0))
