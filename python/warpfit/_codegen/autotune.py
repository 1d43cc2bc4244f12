"""Sets a product's template against the library and a kernel after it, and keeps the faster."""

import contextlib
import math
import time
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from warpfit._codegen import files, kernels
from warpfit._codegen.calls import Call
from warpfit._codegen.products import SMALL_WORK
from warpfit._codegen.schedule import Contest
from warpfit._codegen.scripts import Launch, Script
from warpfit._codegen.sizes import Unknown, hint
from warpfit._codegen.tensors import CHECKS, Buffer, Reference
from warpfit._compat import fast_paths
from warpfit._compat.capture import capturing
from warpfit._core import ledger, runtime
from warpfit._core.errors import Error
from warpfit._ir import running

# The devices on which there is a library worth timing. Elsewhere small products take the template.
TIMED_DEVICE_TYPES = ("cuda",)

_SAMPLES = 4096
# The best of many short rounds, which another process on the GPU is unlikely to spoil all of.
_ROUNDS, _ROUND_SECONDS, _MOST_CALLS = 6, 0.0005, 8
# Of the results' typical size. The library may round its operands to TF32, or its sums to 16 bits.
_MOST_MEAN_ERROR = 0.03

Side = list[Call | Launch]


class Match:
    """Both sides of a contest, written out."""

    def __init__(self, contest: Contest, device: torch.device, *, is_alone: bool) -> None:
        """Alone in its program, a product's host time counts. Among others, a graph removes it."""
        assert contest.call.product is not None
        self._contest, self._device, self._is_alone = contest, device, is_alone
        self._is_small = contest.call.product.work <= SMALL_WORK
        ours = Launch(contest.call.product.write(contest.template.nest), contest.writes)
        self.by_template: Side = [ours]
        self.by_library: Side = [contest.call]
        if contest.epilogue is not None:
            self.by_library.append(Launch(kernels.write(contest.epilogue.nest), contest.writes))
        self._name = ours.source.name
        self._is_timed = device.type in TIMED_DEVICE_TYPES and runtime.mode() != "default"
        facts = _device_name(device), torch.__version__, running.allows_tf32("conv"), is_alone
        self._file = f"{ours.source.stem}_{files.digest(str(facts))[:8]}.winner"

    def known_winner(self) -> Side | None:
        with contextlib.suppress(OSError, RuntimeError, KeyError):
            if self._is_timed:
                sides = {b"template": self.by_template, b"library": self.by_library}
                return sides[(files.generated_folder() / self._file).read_bytes()]
        if self._is_timed and runtime.mode() != "frozen" and not capturing(self._device):
            return None
        return self.by_template if self._is_small else self.by_library

    def candidates(self) -> Side:
        """The steps that may yet run."""
        return self.known_winner() or [*self.by_template, *self.by_library]

    def winner(self, unknowns: Iterable[Unknown]) -> Side:
        if (known := self.known_winner()) is not None:
            return known
        try:
            wins = self._template_wins([f"{each.name} = {each.hint}" for each in unknowns])
        except torch.OutOfMemoryError:
            return self.by_library
        files.stored({self._file: "template" if wins else "library"})
        return self.by_template if wins else self.by_library

    def _template_wins(self, lengths: list[str]) -> bool:
        reads = list(self._contest.reads)
        generator = torch.Generator(self._device).manual_seed(0)
        data = [_invented(each, generator) for each in reads]
        outputs = [Reference.to(each) for each in self._contest.writes]
        ours, theirs = (
            partial(_call, Script(side, reads, outputs, preamble=lengths).load(self._device), data)
            for side in (self.by_template, self.by_library)
        )
        try:
            with runtime.untuned():
                samples = [[*map(_sample, run())] for run in (ours, theirs)]
                first, limit = self._seconds(ours), self._seconds(theirs)
        except Error as error:
            ledger.decline(self._name, error, calls=0)
            return False
        if not all(map(_agree, *samples)):
            ledger.decline(self._name, "it disagrees with the library", warn=True, calls=0)
            return False
        # A search is worth its time only if it could change the outcome.
        if not 0.6 * limit < first < 1.5 * limit:
            return first < limit
        with runtime.tuned_at_once():
            ours()
        return self._seconds(ours) < limit

    def _seconds(self, run: Callable[[], Any]) -> float:
        host, device = _host_and_device_seconds(run, self._device, 1)
        calls = max(min(int(_ROUND_SECONDS / max(host, device)), _MOST_CALLS), 1)
        rounds = [_host_and_device_seconds(run, self._device, calls) for _ in range(_ROUNDS)]
        return min(max(host, device) if self._is_alone else device for host, device in rounds)


def _host_and_device_seconds(
    run: Callable[[], Any], device: torch.device, calls: int
) -> tuple[float, float]:
    """For each of that many calls."""
    if device.type != "cuda":
        start = time.perf_counter()
        for _ in range(calls):
            run()
        return ((time.perf_counter() - start) / calls,) * 2
    with torch.cuda.device(device):
        before, after = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        torch.cuda.current_stream().synchronize()
        # The GPU idles for some cycles first, so that the host stays ahead of it.
        if sleep := getattr(torch.cuda, "_sleep", None):
            sleep(calls * 200_000)
        before.record()
        start = time.perf_counter()
        for _ in range(calls):
            run()
        host = time.perf_counter() - start
        after.record()
        after.synchronize()
        return host / calls, before.elapsed_time(after) / 1e3 / calls


def _device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else device.type


def _call(run: Callable[[list[Tensor]], Any], data: list[Tensor]) -> Any:
    return run(data.copy())


def _invented(buffer: Buffer, generator: torch.Generator) -> Tensor:
    flat = torch.empty(hint(buffer.extent), dtype=buffer.dtype, device=generator.device)
    if buffer.dtype.is_floating_point:
        flat.uniform_(-0.5, 0.5, generator=generator)
    else:
        flat.random_(1 if buffer is CHECKS else 2, generator=generator)
    return flat.as_strided([*map(hint, buffer.shape)], [*map(hint, buffer.strides)])


def _sample(result: Tensor) -> Tensor:
    flat = fast_paths.view(result, (result.numel(),), (1,), 0)
    return flat[:: len(flat) // _SAMPLES | 1].float().cpu()


def _agree(ours: Tensor, theirs: Tensor) -> bool:
    """Loosely, and for most elements: an epilogue may hold a threshold or a pole."""
    typical = theirs.abs().nan_to_num(0, 0).median().item() or 1
    bound = _MOST_MEAN_ERROR * typical if math.isfinite(typical) else math.inf
    close = torch.isclose(ours, theirs, rtol=_MOST_MEAN_ERROR, atol=bound, equal_nan=True)
    return close.float().mean().item() >= 0.95
