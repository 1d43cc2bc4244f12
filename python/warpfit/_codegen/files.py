"""Keeps generated files in the cache folder, or in a scratch folder if that cannot be written."""

import contextlib
import functools
import hashlib
import os
import tempfile
from collections.abc import Mapping
from pathlib import Path

from warpfit._core import runtime


def digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def generated_folder() -> Path:
    return runtime.cache_folder() / "generated"


def stored(texts: Mapping[str, str]) -> Path:
    """A folder that has files of these names and texts."""
    with contextlib.suppress(OSError, RuntimeError):
        return _filled(generated_folder(), texts, is_frozen=runtime.mode() == "frozen")
    return _filled(Path(_scratch_folder().name), texts, is_frozen=False)


def _filled(folder: Path, texts: Mapping[str, str], *, is_frozen: bool) -> Path:
    for name, text in texts.items():
        with contextlib.suppress(OSError):
            if (folder / name).read_bytes() == text.encode():
                continue
        if is_frozen:
            raise PermissionError("a frozen cache is not written")
        for each in (folder.parent, folder):
            each.mkdir(mode=0o700, parents=True, exist_ok=True)
        descriptor, draft = tempfile.mkstemp(dir=folder)
        with open(descriptor, "wb") as file:
            file.write(text.encode())
        os.replace(draft, folder / name)
    return folder


@functools.cache
def _scratch_folder() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="warpfit-")
