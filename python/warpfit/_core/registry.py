"""Keeps the templates that have passed the check, each with its reference in a folder.

They are copies, so a later edit of the originals cannot get around the check. They are no records
of the cache, which may evict whatever it holds, since nothing could make them again.
"""

import functools
import hashlib
import json
import os
import shutil
import stat
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

from warpfit._core import runtime
from warpfit._core.errors import ArgumentError, Error

REFERENCE, _CONTRACT, _SOURCES = "reference.py", "contract.json", "template"
_VERSION = 1


class Entry(NamedTuple):
    """Is one registered template."""

    folder: Path
    contract: dict[str, Any]

    @property
    def template(self) -> Path:
        """Returns the path of the copy's .cu file."""
        return self.folder / _SOURCES / str(self.contract["template"])

    @property
    def backward(self) -> Path | None:
        """Returns that of the backward template, if there is one."""
        name = self.contract.get("backward")
        return None if name is None else self.folder / _SOURCES / str(name)


class Files(NamedTuple):
    """Holds all that a registration consists of."""

    texts: dict[str, bytes]  # by their places in its folder
    templates: list[str]  # the forward one's place among the sources, and any backward one's


def files_of(template: Path, reference: Path, backward: Path | None = None) -> Files:
    """Reads the templates, their headers and the reference.

    A header that is found through an absolute path keeps that, since a copy would not be read.
    """
    templates = [os.path.abspath(path) for path in (template, backward) if path is not None]
    texts, copied = {REFERENCE: reference.read_bytes()}, {}
    for path in map(Path, templates):
        for name in path.name, *map(os.fsdecode, runtime.shared().open(bytes(path)).headers()):
            text = (path.parent / name).read_bytes()
            if os.path.isabs(name):
                texts[name] = text
            else:
                copied[os.path.abspath(path.parent / name)] = text
    root = os.path.commonpath([os.path.dirname(path) for path in copied])
    texts |= {f"{_SOURCES}/{os.path.relpath(path, root)}": text for path, text in copied.items()}
    return Files(texts, [os.path.relpath(path, root) for path in templates])


def add(name: str, read: Files, contract: dict[str, Any]) -> Path:
    """Registers the files, in place of any template of that name."""
    if len(contract["results"]) != 1 or contract["results"][0] in contract["inputs"]:
        raise ArgumentError("only a template with one `out` and no `inout` can be registered")
    files = read.texts
    contract = contract | dict(zip(("template", "backward"), read.templates, strict=False))
    contract = contract | {"version": _VERSION, "digest": _digest(files)}
    if outside := [place for place in files if os.path.isabs(place)]:
        contract["outside"] = outside
    copies = {place: text for place, text in files.items() if place not in outside}
    folder = _home() / name
    try:
        for parent in reversed(folder.parents[:2]):
            parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        draft = Path(tempfile.mkdtemp(dir=folder.parent, prefix="."))
        for place, text in (copies | {_CONTRACT: json.dumps(contract).encode()}).items():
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
    """Returns them by name, without any that was edited or that anyone could have written."""
    try:
        found = (_read(folder) for folder in sorted(_home().glob("[!.]*")))
        return {entry.folder.name: entry for entry in found if entry is not None}
    except (OSError, RuntimeError):
        return {}


def fingerprint() -> str:
    """Returns a text that changes with any registration."""
    return json.dumps({name: entry.contract for name, entry in entries().items()})


def _read(folder: Path) -> Entry | None:
    try:
        if any(each.stat().st_mode & stat.S_IWOTH for each in (folder, *folder.parents[:2])):
            return None
        entry = Entry(folder, json.loads((folder / _CONTRACT).read_bytes()))
        copies = (path for path in (folder / _SOURCES).rglob("*") if path.is_file())
        places = [str(path.relative_to(folder)) for path in copies]
        places += [REFERENCE, *entry.contract.get("outside", ())]
        files = {place: (folder / place).read_bytes() for place in places}
        is_intact = _digest(files) == entry.contract["digest"]
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        return None
    return entry if is_intact and entry.contract.get("version") == _VERSION else None


def _digest(files: dict[str, bytes]) -> str:
    return hashlib.sha256(repr(sorted(files.items())).encode()).hexdigest()


def _home() -> Path:
    return runtime.cache_folder() / "registered"
