"""Joins the CUDA C++ that generated templates are written in into headers.

A template includes a copy that goes along with it and is named for its text. So a delivered
template goes on working, and releases can share a cache, however these headers change.
"""

import functools
import hashlib
import re
from pathlib import Path

_HEADERS = Path(__file__).with_name("headers")  # In a checkout, a link to templates/.
_NEIGHBOUR = re.compile(r'^#include "(\w+)\.cuh"\n', re.MULTILINE)
# One of the written templates' headers stays in its place, which may be inside a namespace.
_WRITTEN = re.compile(r'^#include "(\w+/\w+\.cuh)"\n', re.MULTILINE)
_INCLUDED = re.compile(r'^#include "([\w/]+\.cuh)"', re.MULTILINE)


def digest(text: str) -> str:
    """Returns a hash of the text. Delivered modules hold such hashes, so it must not change."""
    return hashlib.sha256(text.encode()).hexdigest()[:16]


@functools.cache
def header(topic: str) -> tuple[str, str]:
    """Returns the name and the text of one header, joined with all that it includes."""
    text = _joined(topic, set())
    return f"fused_{topic}_{digest(text)[:12]}.cuh", text


@functools.cache
def written(name: str) -> dict[str, str]:
    """Returns the files of one of the written templates, by their paths from its folder."""
    (path,) = _HEADERS.glob(f"*/{name}.cu")
    files, waiting = {}, [(f"{name}.cu", path)]
    for place, path in waiting:
        files[place] = path.read_text(encoding="utf-8")
        for included in _INCLUDED.findall(files[place]):
            header = _HEADERS / included if "/" in included else path.parent / included
            if (pair := (header.relative_to(_HEADERS).as_posix(), header)) not in waiting:
                waiting.append(pair)
    return files


def _joined(topic: str, seen: set[str]) -> str:
    text = _expanded(f"lib/fused/{topic}.cuh", seen)
    included = (_joined(each, seen) for each in _NEIGHBOUR.findall(text))
    return "".join(f"{each}\n" for each in included if each) + _NEIGHBOUR.sub("", text)


def _expanded(name: str, seen: set[str]) -> str:
    if name in seen:
        return ""
    seen.add(name)
    text = (_HEADERS / name).read_text(encoding="utf-8")
    return _WRITTEN.sub(lambda found: _expanded(found[1], seen), text)
