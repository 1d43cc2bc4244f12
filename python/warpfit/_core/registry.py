"""Templates that have passed, each kept with its reference in a folder of the cache.

They are copies, so a later edit of the originals cannot get around the check.
"""

import functools
import hashlib
import json
import os
import re
import shutil
import stat
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

from warpfit._core import runtime
from warpfit._core.errors import ArgumentError, Error

REFERENCE, _CONTRACT, _SOURCES = "reference.py", "contract.json", "template"
_VERSION = 1
_INCLUDE = re.compile(rb'^[ \t]*#[ \t]*include[ \t]*"([^"\n]+)"', re.MULTILINE)


class Entry(NamedTuple):
    folder: Path
    contract: dict[str, Any]

    @property
    def template(self) -> Path:
        return self.folder / _SOURCES / str(self.contract["template"])


def files_of(template: Path, reference: Path) -> dict[str, bytes]:
    """All that a registration holds, by its place there."""
    sources, waiting = {}, [Path(os.path.abspath(template))]
    while waiting:
        if (path := waiting.pop()) not in sources and path.is_file():
            sources[path] = path.read_bytes()
            names = map(os.fsdecode, _INCLUDE.findall(sources[path]))
            waiting += [Path(os.path.normpath(path.parent / name)) for name in names]
    root = os.path.commonpath([path.parent for path in sources])
    files = {f"{_SOURCES}/{path.relative_to(root)}": text for path, text in sources.items()}
    return files | {REFERENCE: reference.read_bytes()}


def add(name: str, files: dict[str, bytes], contract: dict[str, Any]) -> Path:
    if len(contract["results"]) != 1 or contract["results"][0] in contract["inputs"]:
        raise ArgumentError("only a template with one `out` and no `inout` can be registered")
    template = next(iter(files)).removeprefix(f"{_SOURCES}/")
    contract = contract | {"version": _VERSION, "template": template, "digest": _digest(files)}
    folder = _home() / name
    try:
        for parent in reversed(folder.parents[:2]):
            parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        draft = Path(tempfile.mkdtemp(dir=folder.parent, prefix="."))
        for place, text in (files | {_CONTRACT: json.dumps(contract).encode()}).items():
            (draft / place).parent.mkdir(parents=True, exist_ok=True)
            (draft / place).write_bytes(text)
        shutil.rmtree(folder, ignore_errors=True)
        draft.rename(folder)
    except OSError as error:
        raise Error(f"cannot write {folder}: {error.strerror}") from error
    entries.cache_clear()
    return folder


@functools.cache
def entries() -> dict[str, Entry]:
    """By name. One that was edited, or that anyone could have written, does not count."""
    try:
        found = (_read(folder) for folder in sorted(_home().glob("[!.]*")))
        return {entry.folder.name: entry for entry in found if entry is not None}
    except (OSError, RuntimeError):
        return {}


def fingerprint() -> str:
    return json.dumps({name: entry.contract for name, entry in entries().items()})


def _read(folder: Path) -> Entry | None:
    try:
        if any(each.stat().st_mode & stat.S_IWOTH for each in (folder, *folder.parents[:2])):
            return None
        entry = Entry(folder, json.loads((folder / _CONTRACT).read_bytes()))
        is_intact = (
            _digest(files_of(entry.template, folder / REFERENCE)) == entry.contract["digest"]
        )
    except (OSError, ValueError, KeyError, TypeError):
        return None
    return entry if is_intact and entry.contract.get("version") == _VERSION else None


def _digest(files: dict[str, bytes]) -> str:
    return hashlib.sha256(repr(sorted(files.items())).encode()).hexdigest()


def _home() -> Path:
    return runtime.cache_folder() / "registered"
