"""What a model with a head was called with, for the body that it calls in turn."""

import contextlib
from collections.abc import Iterator, Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

# The parameters through which a `forward` gets the targets of its loss.
TARGETS = frozenset(("labels", "start_positions"))

_IGNORED = -100


@dataclass
class Call:
    arguments: Mapping[str, Any]
    is_causal_lm: bool
    # Boolean [batch, tokens]: the first token of each packed sample, once the body has found them.
    starts: Tensor | None = None
    has_called_body: bool = False
    has_deferred_logits: bool = False

    def unscored(self, shape: torch.Size) -> Tensor | None:
        """On the host, the tokens that the loss does not predict. None if the labels do not say."""
        shifted = self.arguments.get("shift_labels")
        labels = self.arguments.get("labels") if shifted is None else shifted
        if not (self.is_causal_lm and isinstance(labels, Tensor) and labels.shape == shape):
            return None
        ignored: Tensor = labels.cpu() == self.arguments.get("ignore_index", _IGNORED)
        return ignored if shifted is None else ignored.roll(1, 1)


_current: ContextVar[Call | None] = ContextVar("warpfit_call", default=None)
current = _current.get


@contextlib.contextmanager
def running(call: Call) -> Iterator[None]:
    token = _current.set(call)
    try:
        yield
    finally:
        _current.reset(token)


def first_to_be_called() -> Mapping[str, Any]:
    """A causal language model's arguments for its own body, and none for those within that."""
    call = _current.get()
    if call is None or call.has_called_body or not call.is_causal_lm:
        return {}
    call.has_called_body = True
    return call.arguments
