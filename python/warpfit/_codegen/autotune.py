"""Runs templates on scratch tensors: to compile them ahead, or to time one against a library."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from warpfit._codegen import includes, kernels
from warpfit._codegen.calls import Call
from warpfit._codegen.products import SMALL_WORK
from warpfit._codegen.schedule import Contest
from warpfit._codegen.scripts import Launch, Script
from warpfit._codegen.sizes import Unknown, hint
from warpfit._codegen.sources import Source
from warpfit._codegen.tensors import Buffer, Reference
from warpfit._compat.capture import capturing
from warpfit._core import ledger, runtime
from warpfit._core.errors import Error
from warpfit._ir import running
from warpfit._ops.contests import SUSTAINED_MS

# The devices on which there is a library worth timing. Elsewhere small products take the template.
TIMED_DEVICE_TYPES = ("cuda",)

Side = list[Call | Launch]


class Match:
    """Holds the steps of both sides of a contest."""

    def __init__(self, contest: Contest, device: torch.device, *, is_alone: bool) -> None:
        """Alone in its program, a product's host time counts. Among others, a graph removes it."""
        template, call, epilogue = contest
        assert call.product is not None
        self._device, self._is_alone = device, is_alone
        self._reads, self._writes = list(call.reads | template.reads), template.writes
        self._source: Source = call.product.write(template)
        self.by_template: Side = [Launch(self._source, template.writes)]
        self.by_library: Side = [call]
        if epilogue is not None:
            self.by_library.append(Launch(kernels.write(epilogue), template.writes))
        self._untimed = self.by_template if call.product.work <= SMALL_WORK else self.by_library
        card = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
        facts = card, torch.__version__, running.allows_tf32("conv"), is_alone
        self._name = f"{self._source.stem}_{includes.digest(str(facts))[:8]}"

    def candidates(self) -> Side:
        """Returns the steps that may yet run."""
        return self._known_winner() or [*self.by_template, *self.by_library]

    def winner(self, unknowns: Iterable[Unknown]) -> Side:
        """Returns the faster side, for which it may have both timed at the traced lengths."""
        if (known := self._known_winner()) is not None:
            return known
        try:
            verdict = self._time([f"{each.name} = {each.hint}" for each in unknowns])
        except torch.OutOfMemoryError:
            return self.by_library
        except Error as error:
            ledger.decline(self._source.name, error, calls=0)
            return self.by_library
        if verdict == "mismatch":
            ledger.decline(self._source.name, "it disagrees with the library", warn=True, calls=0)
        return self._side(verdict)

    def _known_winner(self) -> Side | None:
        if self._device.type not in TIMED_DEVICE_TYPES or runtime.mode() == "default":
            return self._untimed
        verdict = runtime.shared().verdict(self._name)
        can_time = runtime.mode() != "frozen" and not capturing(self._device)
        return None if verdict is None and can_time else self._side(verdict)

    def _side(self, verdict: str | None) -> Side:
        if verdict is None:
            return self._untimed
        return self.by_template if verdict == "template" else self.by_library

    def _time(self, lengths: list[str]) -> str | None:
        reads, writes = self._reads, self._writes
        memory = {
            each: torch.zeros(hint(each.extent), dtype=each.dtype, device=self._device)
            for each in (*reads, *writes)
        }
        inputs = [_shaped(memory[each], each) for each in reads]
        outputs = [Reference.to(each) for each in writes]

        def loaded(side: Side) -> Callable[[], Any]:
            run = Script(side, reads, outputs, preamble=lengths).load(self._device)
            return lambda: run(inputs.copy())

        def check_library() -> None:
            for buffer, result in zip(writes, by_library(), strict=True):
                _shaped(memory[buffer], buffer).copy_(result)

        by_library = loaded(self.by_library)
        values = _values(self._source, memory.__getitem__)
        with runtime.untuned():
            return self._source.open().contest(
                values,
                self._name,
                run_template=loaded(self.by_template),
                run_library=by_library,
                check_library=check_library,
                counts_host_time=self._is_alone,
                sustained_ms=SUSTAINED_MS if self._source.matrices else 0,
            )


def _values(source: Source, flat: Callable[[Buffer], Tensor]) -> tuple[Any, ...]:
    """Returns a call's arguments at the traced sizes, from each buffer's memory."""
    matrices = (flat(x.buffer).as_strided(x.shape, x.strides, x.offset) for x in source.matrices)
    return *map(flat, source.buffers), *source.traced_numbers, *matrices


def _shaped(flat: Tensor, buffer: Buffer) -> Tensor:
    return flat.as_strided([*map(hint, buffer.shape)], [*map(hint, buffer.strides)])


def scratch_runs(launches: Sequence[Launch], device: torch.device) -> list[Callable[[], None]]:
    """Returns a run of each template on zeros. With those, no kernel checks its indices."""
    distinct = list({each.source.text: each for each in launches}.values())
    if len(distinct) < 2:
        return []

    def block(buffers: Iterable[Buffer]) -> Tensor:
        largest = max((each.bytes for each in buffers), default=0)
        return torch.zeros(largest, dtype=torch.uint8, device=device)

    def run(launch: Launch) -> None:
        def flat(each: Buffer) -> Tensor:
            return (written if each in launch.writes else read)[: each.bytes].view(each.dtype)

        launch.source.open()(*_values(launch.source, flat))

    read = block(buffer for each in distinct for buffer in each.reads)
    written = block(buffer for each in distinct for buffer in each.writes)
    return [partial(run, each) for each in distinct]
