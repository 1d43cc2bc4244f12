"""One token's way through a model, at fixed addresses: on a GPU, a graph."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from warpfit._core import runtime
from warpfit._core.errors import Declined
from warpfit._hf import masks
from warpfit._hf.generate import parts
from warpfit._hf.generate.caches import Rings
from warpfit._hf.generate.snapshot import ECHOED
from warpfit._replay.recorder import Recorder
from warpfit._trace.guards import is_literal

# Enough for the five kernels of a Llama layer, and short enough to sit through.
_TUNING_SECONDS = 5.0


def signature(inputs: dict[str, Any]) -> dict[str, Any]:
    """Inputs with the same signature can share a step."""
    if not all(isinstance(inputs.get(name), Tensor) for name in ("input_ids", "position_ids")):
        raise Declined("the model is not given token ids and their positions")
    described = dict(inputs)
    for name, given in inputs.items():
        if isinstance(given, Tensor) and given.shape[-1:] == (1,):
            described[name] = given.shape, given.dtype, given.device
        elif not is_literal(given):
            raise Declined(f"the model is given {name}")
    return described


class Step:
    """It does not hold its model, whose end must free it."""

    def __init__(self, rings: Rings, keyword: str, inputs: dict[str, Any]) -> None:
        self.signature = signature(inputs)
        self._rings, self._keyword = rings, keyword
        self._form: tuple[type, list[str]] | None = None  # Of the outputs, and their cache's names.
        self._inputs = {
            name: given.clone() if isinstance(given, Tensor) else given
            for name, given in inputs.items()
        }
        self._tensors = [name for name, given in inputs.items() if isinstance(given, Tensor)]
        self._tables = parts.Tables(self._inputs)
        self._graph: tuple[Callable[[], None], Tensor] | None = None
        # On a stream of its own, a step does not hold up the caller's wait for the step before.
        device = rings.position.device
        self._recorder = Recorder(device) if device.type == "cuda" else None
        self._stream = None if self._recorder is None else self._recorder.stream

    @property
    def can_start_early(self) -> bool:
        """Rotary tables that are made on the host wait for the GPU, and remember the length."""
        return self._tables.is_empty

    @property
    def has_run(self) -> bool:
        return self._form is not None

    def outputs(self, logits: Tensor, cache: Any) -> Any:
        """Wraps them as the model does."""
        assert self._form is not None
        kind, names = self._form
        return kind(logits=logits, **dict.fromkeys(names, cache))

    def __call__(self, model: nn.Module, inputs: dict[str, Any]) -> Tensor:
        """The logits, which may be read from `join` until the next call."""
        for name in self._tensors:
            self._inputs[name].copy_(inputs[name])
        self._tables.refresh()
        if self._graph is None:
            logits = self._run_and_record(model)
        else:
            replay, logits = self._graph
            assert self._stream is not None
            self._stream.wait_stream(torch.cuda.current_stream(self._stream.device))
            with self._stream:
                replay()
            runtime.count_graph_replay()
        self._rings.length += 1
        return logits

    def join(self) -> None:
        if self._stream is not None:
            torch.cuda.current_stream(self._stream.device).wait_stream(self._stream)

    def take_back(self) -> None:
        """Forgets the last call's token."""
        self.join()
        self._rings.length -= 1
        self._rings.position.sub_(1)

    def _run_and_record(self, model: nn.Module) -> Tensor:
        if (recorder := self._recorder) is None:
            return self._run(model)
        with recorder.own_stream(), runtime.tuned_at_once(_TUNING_SECONDS):
            logits = self._run(model)
        self._graph = recorder.record(lambda: self._run(model))
        return self._graph[1].copy_(logits)

    def _run(self, model: nn.Module) -> Tensor:
        rings = self._rings
        self._tables.rewind()
        with parts.replaced(parts.forwards(model, self._tables)), masks.made_by(rings.sight):
            rings.is_stepping = True
            try:
                outputs = model(**self._inputs, **{self._keyword: rings}, return_dict=True)
            finally:
                rings.is_stepping = False
        names = [name for name, each in outputs.items() if each is rings]
        if others := sorted(outputs.keys() - {"logits", ECHOED, *names}):  # The loop reads no echo.
            raise Declined(f"the model also returns {others[0]}")
        self._form = type(outputs), names
        rings.position.add_(1)
        logits: Tensor = outputs.logits
        return logits
