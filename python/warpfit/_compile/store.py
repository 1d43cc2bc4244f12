"""Keeps programs on disk, so that a later process need not trace.

A file's name covers what guards cannot: the versions of Python, PyTorch and this pipeline, and
the registered templates. The rest of the name only keeps files short, as each program's own guards
decide whether it applies.
"""

import contextlib
import dataclasses
import functools
import hashlib
import json
import os
import stat
import sys
import tempfile
from pathlib import Path

import torch

from warpfit._compile.program import Program
from warpfit._core import registry, runtime

_MOST_PROGRAMS_PER_FILE = 32
_MOST_FILES = 1024


def load(topic: str) -> list[Program]:
    """Newest first. A file that is damaged, or that anyone could have written, holds none."""
    try:
        path = _path(topic)
        if any(each.stat().st_mode & stat.S_IWOTH for each in (path, *path.parents[:2])):
            return []
        checksum, _, text = path.read_text(encoding="ascii").partition("\n")
        return [Program(**fields) for fields in json.loads(text)] if checksum == _hash(text) else []
    except (OSError, RuntimeError, ValueError):
        return []


def save(topic: str, program: Program) -> None:
    """Of two processes that save at once, one's program is lost and will be traced again."""
    if runtime.mode() == "frozen":
        return
    programs = [program, *(other for other in load(topic) if other != program)]
    text = json.dumps([dataclasses.asdict(each) for each in programs[:_MOST_PROGRAMS_PER_FILE]])
    # The runtime has already warned of a folder that cannot be written.
    with contextlib.suppress(OSError, RuntimeError):
        path = _path(topic)
        for folder in reversed(path.parents[:2]):
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        descriptor, draft = tempfile.mkstemp(dir=path.parent)
        with open(descriptor, "w", encoding="ascii") as file:
            file.write(f"{_hash(text)}\n{text}")
        os.replace(draft, path)
        if len(files := list(path.parent.iterdir())) > _MOST_FILES:
            min(files, key=lambda each: each.stat().st_mtime).unlink()


def _path(topic: str) -> Path:
    return (
        runtime.cache_folder()
        / "programs"
        / _hash(_versions() + registry.fingerprint() + topic)[:32]
    )


@functools.cache
def _versions() -> str:
    package = Path(__file__).parents[1]
    sources = [*package.glob("_[ioth]*/**/*.py"), *package.glob("_compile/*.py")]
    texts = (source.read_text(encoding="utf-8") for source in sorted(sources))
    return _hash("\n".join((sys.version, torch.__version__, *texts)))


def _hash(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()
