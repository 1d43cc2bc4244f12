"""Chooses between Hopper's templates and the libraries, for each kind of call.

A kind starts on the library, so a first step compiles nothing. From time to time the kind that has
done the most work is timed both ways, under sustained load, and its verdict is stored.
"""

import dataclasses
import hashlib
import os
import threading
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from warpfit._compat import cards, modes
from warpfit._compat.capture import capturing
from warpfit._core import ledger, runtime
from warpfit._core.errors import Error

# Where the templates may run. A wrong barrier would hang a job, so "cuda" belongs here only once
# their tests have passed on a card.
DEVICE_TYPES: tuple[str, ...] = ()
# Below this much work in a call, either kernel is done before the host has launched the next.
FEWEST_FLOPS = 2e10
_SECONDS_APART = 40  # A contest takes about two, most of them in the compiler.
_SUSTAINED_MS = 20


class Match(NamedTuple):
    """Holds both sides of a contest, on scratch tensors. `wf_contest` explains the functions."""

    values: tuple[Any, ...]
    run_template: Callable[[], object]
    run_library: Callable[[], object]
    check_library: Callable[[], object]


class Kind(NamedTuple):
    """Describes the calls that share a verdict."""

    template: str
    device: torch.device
    dtype: torch.dtype
    sizes: tuple[Any, ...]  # and options, with the number of tokens as its `bucket`
    # A checkpoint's recomputation must save what its forward pass did. So a route that saves other
    # tensors than the library's starts only at an optimizer's step, when no backward is pending.
    waits_for_step: bool = False


@dataclasses.dataclass
class _Standing:
    name: str
    is_won: bool | None
    flops: float = 0  # since the last contest
    stage: Callable[[], Match] | None = None


@dataclasses.dataclass
class _Pace:
    last: float | None = None  # when the last contest ended, or the first kind began to wait
    spent: float = 0
    has_steps: bool = False


_standings: dict[Kind, _Standing] = {}
_pace = _Pace()
_holding = threading.Lock()


def install() -> None:
    """Has the contests held after an optimizer's step, when the activations' memory is free."""
    register_optimizer_step_post_hook(_after_optimizer_step)


def are_open(like: Any) -> bool:
    """Tells whether the templates may serve a tensor of this one's dtype and device."""
    return (
        bool(DEVICE_TYPES)
        and like.dtype in (torch.bfloat16, torch.float16)
        and (device := like.device).type in DEVICE_TYPES
        and (device.type != "cuda" or cards.of(device).has_wgmma)
        # When a route starts depends on the clock, and attention adds with atomics.
        and not torch.are_deterministic_algorithms_enabled()
    )


def bucket(size: int) -> int:
    """Returns a number that the sizes around a power of two share."""
    return (3 * size).bit_length()


def is_won(kind: Kind, flops: float, stage: Callable[[], Match]) -> bool:
    """Tells whether the template serves this call. `stage` must hold none of the call's tensors."""
    standing = _standings.get(kind) or _standings.setdefault(kind, _recalled(kind))
    if standing.is_won is None and not _holding.locked():
        standing.flops, standing.stage = standing.flops + flops, stage
        if not _pace.has_steps:
            _review(is_at_step=False)
    return bool(standing.is_won)


def concede(kind: Kind, error: Error) -> None:
    """Leaves a kind to the library for the rest of the process, since its template has failed."""
    _standings[kind].is_won = False
    ledger.decline(kind.template, error)


def _recalled(kind: Kind) -> _Standing:
    card = torch.cuda.get_device_name(kind.device) if kind.device.type == "cuda" else "cpu"
    facts = repr((card, torch.__version__, *kind[2:])).encode()
    name = f"{kind.template}_{hashlib.sha256(facts).hexdigest()[:16]}"
    if (verdict := runtime.shared().verdict(name)) is not None:
        return _Standing(name, verdict == "template")
    return _Standing(name, None if runtime.mode() == "tune" else False)


def _after_optimizer_step(*_: Any) -> None:
    if not torch.compiler.is_compiling() and _standings:
        _pace.has_steps = True
        _review(is_at_step=True)


def _is_due() -> bool:
    _pace.last = _pace.last or time.monotonic()
    allowed = float(os.environ.get("WARPFIT_TUNE_SECONDS") or 0)
    return _pace.spent < allowed or time.monotonic() - _pace.last >= _SECONDS_APART


def _review(*, is_at_step: bool) -> None:
    if not (_is_due() and _holding.acquire(blocking=False)):
        return
    try:
        waiting = [
            (kind, standing)
            for kind, standing in list(_standings.items())
            if standing.is_won is None and standing.flops > 0
            if (is_at_step or not kind.waits_for_step) and not capturing(kind.device)
        ]
        for kind, standing in sorted(waiting, key=lambda each: -each[1].flops):
            standing.flops = 0
            if _is_due():
                start = time.monotonic()
                _hold(kind, standing)
                _pace.last = time.monotonic()
                _pace.spent += _pace.last - start
    finally:
        _holding.release()


def _hold(kind: Kind, standing: _Standing) -> None:
    assert standing.stage is not None
    try:
        with torch.inference_mode(False), torch.no_grad(), modes.without_autocast():
            values, *sides = standing.stage()
            verdict = runtime.builtin(kind.template).contest(
                values,
                standing.name,
                **dict(zip(Match._fields[1:], sides, strict=True)),
                counts_host_time=False,
                sustained_ms=_SUSTAINED_MS,
            )
    except torch.OutOfMemoryError:
        return
    except Error as error:
        concede(kind, error)
        return
    if verdict == "mismatch":
        ledger.decline(kind.template, "it disagrees with the library", warn=True, calls=0)
    standing.is_won = verdict == "template"
