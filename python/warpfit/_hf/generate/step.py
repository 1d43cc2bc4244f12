"""Takes one token through a model at fixed addresses, and on a GPU replays that as a graph."""

from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn

from warpfit._core.context import scoped
from warpfit._core.errors import Declined
from warpfit._hf import masks
from warpfit._hf.generate import parts
from warpfit._hf.generate.rings import RingCache
from warpfit._hf.names import ECHOED
from warpfit._hf.patching import overridden
from warpfit._ir.literals import is_literal
from warpfit._replay import core
from warpfit._replay.recorder import Recorder


def signature(inputs: dict[str, Any]) -> dict[str, Any]:
    """Describes inputs, so that those with equal descriptions can share a step."""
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
    """Captures its first call, and replays the others. It does not keep its model alive."""

    def __init__(
        self, rings: RingCache, keyword: str, inputs: dict[str, Any], is_provisional: bool
    ) -> None:
        """A step that `is_provisional` is to be made again, once its kernels are worth tuning."""
        self.signature, self.is_provisional = signature(inputs), is_provisional
        self.capacity = rings.capacity  # Its attention is split to suit that.
        self._rings, self._keyword = rings, keyword
        self._form: tuple[type, list[str]] | None = None  # Of the outputs, and their cache's names.
        self._tensors = [name for name, given in inputs.items() if isinstance(given, Tensor)]
        tensors = [inputs[name] for name in self._tensors]
        self._static = core.StaticInputs(tensors, range(len(tensors)))
        self._inputs = inputs | dict(zip(self._tensors, self._static.buffers.values(), strict=True))
        self._tables = parts.Tables(self._inputs)
        self._graph: core.Graph[Tensor] | None = None
        device = rings.position.device
        self._recorder = Recorder(device) if device.type in core.DEVICE_TYPES else None

    @property
    def can_start_early(self) -> bool:
        """Is false with rotary tables from the host: they wait, and remember the length."""
        return self._tables.is_empty

    @property
    def has_run(self) -> bool:
        return self._form is not None

    def outputs(self, logits: Tensor, cache: Any) -> Any:
        """Wraps the logits and the cache as the model does."""
        assert self._form is not None
        kind, names = self._form
        return kind(logits=logits, **dict.fromkeys(names, cache))

    def __call__(
        self, model: nn.Module, inputs: dict[str, Any], tuning: AbstractContextManager[None]
    ) -> Tensor:
        """Returns the logits, which may be read from `join` until the next call."""
        self._static.load([inputs[name] for name in self._tensors])
        self._tables.refresh()
        if self._graph is None:
            self._rings.anchor()
        if (recorder := self._recorder) is None:
            with tuning:
                logits = self._run(model)
        elif self._graph is None:
            with recorder.own_stream(), tuning:
                logits = self._run(model)
            self._graph = core.Graph(recorder, lambda: self._run(model))
            logits = self._graph.outputs.copy_(logits)
        else:
            with recorder.fork():  # It then does not hold up the caller's wait for the step before.
                logits = self._graph.replay()
        self._rings.length += 1
        return logits

    def join(self) -> None:
        """Has the current stream wait for the last call."""
        if self._recorder is not None:
            self._recorder.join()

    def take_back(self) -> None:
        """Forgets the last call's token."""
        self.join()
        self._rings.length -= 1
        self._rings.position.sub_(1)

    def _run(self, model: nn.Module) -> Tensor:
        rings = self._rings
        self._tables.rewind()
        layout = masks.Layout(maker=rings.sight, decodes=True)
        with overridden(parts.forwards(model, self._tables)), scoped(masks.layout, layout):
            rings.is_stepping = True
            torch.clear_autocast_cache()  # A cast from outside the graph would never be renewed.
            try:
                outputs = model(**self._inputs, **{self._keyword: rings}, return_dict=True)
            finally:
                rings.is_stepping = False
                torch.clear_autocast_cache()
        names = [name for name, each in outputs.items() if each is rings]
        if others := sorted(outputs.keys() - {"logits", ECHOED, *names}):  # The loop reads no echo.
            raise Declined(f"the model also returns {others[0]}")
        self._form = type(outputs), names
        rings.position.add_(1)
        logits: Tensor = outputs.logits
        return logits
