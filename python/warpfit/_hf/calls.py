"""Tells a backbone, and the loss, what the model around them was called with."""

from collections.abc import Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

_IGNORED = -100


@dataclass
class Call:
    """Describes the running call of a model that has a head."""

    arguments: Mapping[str, Any]
    is_causal_lm: bool
    # Boolean [batch, tokens]: the first token of each packed sample, once they are known.
    starts: Tensor | None = None
    has_called_backbone: bool = False
    has_deferred_logits: bool = False

    def unscored(self, shape: torch.Size) -> Tensor | None:
        """Returns the tokens that the loss does not predict, on the host, if the labels say."""
        shifted = self.arguments.get("shift_labels")
        labels = self.arguments.get("labels") if shifted is None else shifted
        if not (self.is_causal_lm and isinstance(labels, Tensor) and labels.shape == shape):
            return None
        ignored: Tensor = labels.cpu() == self.arguments.get("ignore_index", _IGNORED)
        return ignored if shifted is None else ignored.roll(1, 1)


current: ContextVar[Call | None] = ContextVar("warpfit_call", default=None)
# The call is a prefill whose padding is on the left, and nobody will read that padding's results.
ignores_padding = ContextVar("warpfit_ignores_padding", default=False)


def first_to_be_called() -> Mapping[str, Any]:
    """Returns a causal language model's arguments to its own backbone, and none to those within."""
    call = current.get()
    if call is None or call.has_called_backbone or not call.is_causal_lm:
        return {}
    call.has_called_backbone = True
    return call.arguments
