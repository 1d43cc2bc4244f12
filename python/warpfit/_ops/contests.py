"""Chooses between Hopper's templates and the libraries, for each kind of call.

A kind starts on the library, so a first step waits for no compiler. If it fills the GPU, its
template is compiled in the background and then takes over: at once, if the cache has it. From time
to time the kind that has done the most work is timed both ways, under sustained load, and its
verdict is stored.

A kind has calls of at least 20 GFLOP with the same widths and options, and about as many tokens. A
product needs 2048 tokens to take the template without a verdict. In training, sides change only at
an optimizer's step. There is a contest every 40 seconds, and WARPFIT_TUNE_SECONDS holds them all at
once. In the `default` mode every kind stays on the library, and a frozen process takes the
templates that its bundles hold.

The templates take only 16 bits. gemm.py and hopper_attention.py have their other limits.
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
from warpfit._ops.spec import Kernels

DEVICE_TYPES = ("cuda",)
# Below this much work in a call, either kernel is done before the host has launched the next.
FEWEST_FLOPS = 2e10
_SECONDS_APART = 40  # A contest takes about two, most of them in the compiler.
SUSTAINED_MS = 20
_NICENESS = 10
_CACHE_SECONDS = 0.1  # Within this a compiler has found its kernels in the cache.


class Match(NamedTuple):
    """Holds both sides of a contest, on scratch tensors. `wf_contest` explains the functions."""

    values: tuple[Any, ...]
    run_template: Callable[[], object]
    run_library: Callable[[], object]
    check_library: Callable[[], object]
    # Makes the template side's calls, of the templates that it is given.
    rehearse: Callable[[Kernels], object]


Stage = Callable[[torch.device], Match]  # It holds none of a call's tensors.


class Kind(NamedTuple):
    """Describes the calls that share a verdict."""

    template: str
    device: torch.device
    dtype: torch.dtype
    sizes: tuple[Any, ...]  # and options, with the number of tokens as its `bucket`
    # A contest of both passes runs autograd, and so cannot be held in the middle of a step.
    waits_for_step: bool = False


@dataclasses.dataclass(eq=False)
class _Standing:
    name: str
    is_won: bool | None
    flops: float = 0  # since the last contest
    stage: Stage | None = None
    is_replayed: bool = False  # A CUDA Graph makes calls that are not counted.
    compiler: threading.Thread | None = None
    is_compiled: bool = False
    is_presumed: bool = False  # to win

    @property
    def serves(self) -> bool:
        return self.is_presumed if self.is_won is None else self.is_won


@dataclasses.dataclass
class _Pace:
    last: float | None = None  # when the last contest ended, or the first kind began to wait
    spent: float = 0
    has_steps: bool = False
    generation: int = 0
    compiling: list[_Standing] = dataclasses.field(default_factory=list)


_standings: dict[Kind, _Standing] = {}
_pace = _Pace()
_holding = threading.Lock()


def install() -> None:
    """Has the contests held after an optimizer's step, when the activations' memory is free."""
    register_optimizer_step_post_hook(_after_optimizer_step)


def has_wgmma(like: Any) -> bool:
    """Tells whether Hopper's templates take a tensor of this one's dtype and device."""
    return (
        like.dtype in (torch.bfloat16, torch.float16)
        and (device := like.device).type in DEVICE_TYPES
        and (device.type != "cuda" or cards.of(device).has_wgmma)
    )


def are_open(like: Any) -> bool:
    """Tells whether they may serve it in a library's place."""
    # When a route starts depends on the clock, and attention adds with atomics.
    return has_wgmma(like) and not torch.are_deterministic_algorithms_enabled()


def bucket(size: int) -> int:
    """Returns a number that the sizes around a power of two share."""
    return (3 * size).bit_length()


def is_won(kind: Kind, flops: float, stage: Stage, *, fills_gpu: bool) -> bool:
    """Tells whether the template serves this call."""
    standing = _standings.get(kind) or _meet(kind, stage, fills_gpu)
    if standing.is_won is None and not _holding.locked():
        standing.flops, standing.stage = standing.flops + flops, stage
        standing.is_replayed = standing.is_replayed or capturing(kind.device)
        if fills_gpu and standing.compiler is None:
            _start_compiler(standing, stage)
            _pace.compiling.append(standing)
        if not _pace.has_steps:
            _review(is_at_step=False)
    return standing.serves


def generation() -> int:
    """Returns a number that grows when a CUDA Graph of these calls had better be captured again."""
    return _pace.generation


def are_compiling() -> bool:
    """Tells whether some kinds are about to go over to their templates."""
    return bool(_pace.compiling)


def concede(kind: Kind, error: Error) -> None:
    """Leaves a kind to the library for the rest of the process, since its template has failed."""
    _standings[kind].is_won = False
    ledger.decline(kind.template, error)


def _meet(kind: Kind, stage: Stage, fills_gpu: bool) -> _Standing:
    """Starts a new kind on its template if that is in the cache, which spares cuDNN's plan too."""
    standing, mode = _recalled(kind), runtime.mode()
    is_open = standing.is_won is None
    if mode == "frozen":
        standing.is_won = bool(standing.is_won or (is_open and fills_gpu)) and _compiles(stage)
    elif is_open and mode == "default":
        standing.is_won = False
    elif is_open and fills_gpu and _may_start_at_once():
        _start_compiler(standing, stage).join(_CACHE_SECONDS)
        standing.is_presumed = standing.is_compiled
    known = _standings.setdefault(kind, standing)
    if known is standing and standing.compiler is not None and not standing.is_presumed:
        _pace.compiling.append(standing)
    return known


def _may_start_at_once() -> bool:
    is_cold = _pace.compiling or runtime.shared().stats()["compiles"]
    # A workload must also list the kernels between the library's calls.
    return not (is_cold or _holding.locked() or os.environ.get("WARPFIT_RECORD"))


def _recalled(kind: Kind) -> _Standing:
    card = torch.cuda.get_device_name(kind.device) if kind.device.type == "cuda" else "cpu"
    facts = repr((card, torch.__version__, *kind[2:])).encode()
    name = f"{kind.template}_{hashlib.sha256(facts).hexdigest()[:16]}"
    verdict = runtime.shared().verdict(name)
    return _Standing(name, None if verdict is None else verdict == "template")


def _start_compiler(standing: _Standing, stage: Stage) -> threading.Thread:
    def work() -> None:
        os.nice(_NICENESS)  # On Linux that is this thread's alone.
        standing.is_compiled = _compiles(stage)

    standing.compiler = threading.Thread(target=work)
    standing.compiler.start()
    return standing.compiler


def _compiles(stage: Stage) -> bool:
    """Finds or compiles the default configurations, for which only layouts are read."""

    def compiler_of(name: str) -> Callable[..., None]:
        return lambda *values: runtime.builtin(name).compile(values, "sm_90")

    try:
        stage(torch.device("cpu")).rehearse(compiler_of)
    except Error:  # A contest will meet it again, and report it.
        return False
    return True


def _presume_wins(may_switch: Callable[[Kind], bool]) -> None:
    """Gives the compiled kinds to their templates, all at once, so that graphs change only once."""
    if any(each.compiler and each.compiler.is_alive() for each in _pace.compiling):
        return
    for kind, standing in list(_standings.items()):
        if standing in _pace.compiling and may_switch(kind):
            _pace.compiling.remove(standing)
            standing.is_presumed = standing.is_compiled
            _pace.generation += 1


def _after_optimizer_step(*_: Any) -> None:
    if not torch.compiler.is_compiling() and _standings:
        _pace.has_steps = True
        _review(is_at_step=True)


def _is_due() -> bool:
    _pace.last = _pace.last or time.monotonic()
    allowed = float(os.environ.get("WARPFIT_TUNE_SECONDS") or 0)
    return _pace.spent < allowed or time.monotonic() - _pace.last >= _SECONDS_APART


def _review(*, is_at_step: bool) -> None:
    def may_switch(kind: Kind) -> bool:
        return (is_at_step or not kind.waits_for_step) and not capturing(kind.device)

    if (_is_due() or _pace.compiling) and _holding.acquire(blocking=False):
        try:
            _presume_wins(may_switch)
            if _is_due():
                _hold_those_due(may_switch)
        finally:
            _holding.release()


def _hold_those_due(may_switch: Callable[[Kind], bool]) -> None:
    waiting = [
        (kind, standing)
        for kind, standing in list(_standings.items())
        if standing.is_won is None and standing.flops > 0 and may_switch(kind)
    ]
    for place, (kind, standing) in enumerate(sorted(waiting, key=lambda each: -each[1].flops), 1):
        standing.flops *= standing.is_replayed
        if _is_due():
            start, served = time.monotonic(), standing.serves
            _hold(kind, standing)
            _pace.last = time.monotonic()
            _pace.spent += _pace.last - start
            # The configurations that the searches have found can wait for the last of them.
            _pace.generation += standing.serves != served or place == len(waiting)


def _hold(kind: Kind, standing: _Standing) -> None:
    assert standing.stage is not None
    try:
        with torch.inference_mode(False), torch.no_grad(), modes.without_autocast():
            match = standing.stage(kind.device)
            verdict = runtime.builtin(kind.template).contest(
                match.values,
                standing.name,
                run_template=match.run_template,
                run_library=match.run_library,
                check_library=match.check_library,
                counts_host_time=False,
                sustained_ms=SUSTAINED_MS,
            )
    except torch.OutOfMemoryError:
        standing.flops = 0
        return
    except Error as error:
        concede(kind, error)
        return
    if verdict == "mismatch":
        ledger.decline(kind.template, "it disagrees with the library", warn=True, calls=0)
    standing.is_won = verdict == "template"
