"""Holds the process's one native runtime, which is made at first use."""

import contextlib
import functools
import os
import sys
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from warpfit import _native
from warpfit._core.errors import Error

TUNE, DEFAULT, FROZEN = 1, 2, 3  # the values of `wf_mode`

_lock = threading.Lock()
_shared: _native.Runtime | None = None
_torch_graph_replays = 0


class Device(Protocol):
    """Has what the runtime reads of a `torch.device`."""

    type: str
    index: int

    def __hash__(self) -> int: ...


class Finding(NamedTuple):
    """Is one line of `warpfit doctor`."""

    subject: str
    ok: bool
    detail: str


def nvrtc_folders() -> bytes:
    """Returns where NVIDIA's wheels, which PyTorch brings, keep NVRTC."""
    places = (
        Path(entry, "nvidia", part, "lib") for entry in sys.path for part in ("cu13", "cuda_nvrtc")
    )
    return b":".join(os.fsencode(place) for place in places if os.path.isdir(place))


def outdated_nvrtc() -> str | None:
    """Says what to install if NVRTC is too old, with no driver call and no thread.

    None if it will do, if there is none (the cache may have every kernel), or in frozen mode.
    """
    if mode() == "frozen":
        return None
    try:
        _native.check_nvrtc(nvrtc_folders())
    except Error as error:
        return str(error)
    return None


def create(cache: Path | None = None, **options: Any) -> _native.Runtime:
    """Makes a runtime. What is not given is as the environment says."""
    folder = None if cache is None else bytes(cache)
    return _native.Runtime(cache_dir=folder, nvrtc_dirs=nvrtc_folders(), **options)


def shared() -> _native.Runtime:
    """Returns the runtime that every op uses."""
    global _shared
    with _lock:
        if _shared is None:
            _shared = create()
        return _shared


@contextlib.contextmanager
def replaced_by(other: _native.Runtime) -> Iterator[None]:
    """Sends every op in the process to another runtime."""

    def install(chosen: _native.Runtime) -> None:
        global _shared
        _shared = chosen
        builtin.cache_clear()
        unavailable.cache_clear()

    usual = shared()
    install(other)
    try:
        yield
    finally:
        install(usual)


def device_named(name: str | None) -> tuple[int, int]:
    """Returns the `wf_device` of "cpu", "cuda" or "cuda:1". With None, the library chooses."""
    kind, _, index = (name or "").partition(":")
    return ("", "cpu", "cuda").index(kind), int(index or 0)


def mode() -> str:
    """Returns "tune", "default" or "frozen", as the environment says."""
    return os.environ.get("WARPFIT_MODE", "tune")


def cache_folder() -> Path:
    """Returns the folder that the runtime writes to, found as it finds it."""
    if not (folder := os.environ.get("WARPFIT_CACHE")):
        folder = f"{os.environ.get('XDG_CACHE_HOME') or Path.home() / '.cache'}/warpfit"
    return _located(folder)


@functools.cache
def _located(folder: str) -> Path:
    """Once, so that a relative path does not follow the process to another directory."""
    return Path(folder).expanduser().absolute()


@functools.cache
def builtin(name: str) -> _native.Kernel:
    """Returns a built-in template of the shared runtime."""
    return shared().builtin(name)


@contextlib.contextmanager
def untuned() -> Iterator[None]:
    """Starts no search on this thread, for calls on stand-in data, which are not worth one."""
    _native.suspend_tuning(+1)
    try:
        yield
    finally:
        _native.suspend_tuning(-1)


@contextlib.contextmanager
def tuned_at_once(seconds: float = 4.0, *, is_earned: bool = False) -> Iterator[None]:
    """Tunes whatever the budget, for calls that a graph is about to capture for good.

    No search starts after `seconds`. Nor does one in a process that has found all its kernels in
    the cache, unless it `is_earned` by a long run: such a process should start quickly.
    """
    _native.hasten_tuning(seconds if is_earned or shared().stats()["compiles"] else 0)
    try:
        yield
    finally:
        _native.hasten_tuning(0)


def diagnose() -> list[Finding]:
    """Returns the state of the cache, the driver, NVRTC and each device."""
    rows = (line.split("\t") for line in os.fsdecode(shared().diagnose()).splitlines())
    return [Finding(subject, verdict == "ok", detail) for subject, verdict, detail in rows]


@functools.cache
def unavailable(device: Device) -> str | None:
    """Returns why kernels cannot run on the device, or None if they can."""
    if device.type not in ("cpu", "cuda"):
        return f"there is no back end for {device.type}"
    return shared().obstacle(device.type == "cuda", device.index or 0)


def require(device: Device) -> None:
    """Raises Error unless kernels can run on the device."""
    if (obstacle := unavailable(device)) is not None:
        raise Error(obstacle)


def count_graph_replay() -> None:
    """Counts a replay of a graph that PyTorch holds, and the runtime so does not see."""
    global _torch_graph_replays
    _torch_graph_replays += 1


def counters() -> dict[str, float]:
    """Returns the runtime's counters, by the names of `wf_stats`."""
    values = shared().stats()
    values["graph_replays"] += _torch_graph_replays
    return values
