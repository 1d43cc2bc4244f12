"""Whether a causal model can do without a batch's padding, or without the mask for it.

No real token sees padding that comes after it, so only the outputs at padded positions change.
"""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from warpfit import _capture

# The parameters through which a `forward` gets the targets of its loss.
TARGETS = frozenset(("labels", "start_positions"))

_IGNORED = -100


@dataclass
class Scoring:
    """What a model's loss will read, and what its body found out for it."""

    labels: object
    shift_labels: object
    shape: torch.Size | None = None  # the batch's
    starts: Tensor | None = None  # boolean [batch, tokens]: the first token of each packed sample
    kept: Tensor | None = None  # the flat indices of the tokens that the layers saw


_scoring: ContextVar[Scoring | None] = ContextVar("warpfit_scoring", default=None)
_conversion: ContextVar[tuple[Tensor, Tensor] | None] = ContextVar("warpfit_padding", default=None)


@contextlib.contextmanager
def scored_by(labels: object, shift_labels: object) -> Iterator[None]:
    """Tells the masks that are built inside which positions the loss will read."""
    token = _scoring.set(Scoring(labels, shift_labels))
    try:
        yield
    finally:
        _scoring.reset(token)


def read_everywhere() -> contextlib.AbstractContextManager[None]:
    return scored_by(None, None)


def as_read_by(
    model: Any, parameters: Sequence[str], given: Mapping[str, Any], *, has_head: bool
) -> contextlib.AbstractContextManager[None]:
    """For a `forward` with a loss. Only a language model's labels tell which positions it reads."""
    labels = given.get("labels")
    if has_head and labels is not None:
        return scored_by(labels, given.get("shift_labels"))
    if has_head or not torch.is_grad_enabled():
        return contextlib.nullcontext()
    only_pools = labels is None and "start_positions" not in parameters
    return (
        contextlib.nullcontext()
        if only_pools and _sees_padding(model, given)
        else read_everywhere()
    )


def _sees_padding(model: Any, given: Mapping[str, Any]) -> bool:
    """A classifier pools the last token that is not its pad token, whatever the mask says."""
    ids, mask = given.get("input_ids"), given.get("attention_mask")
    if not (isinstance(ids, Tensor) and isinstance(mask, Tensor) and ids.shape == mask.shape):
        return False
    pad = getattr(getattr(model, "config", None), "pad_token_id", None)
    if pad is None or ids.is_meta or _capture.is_step_graphed() or _capture.capturing(ids.device):
        return False
    return bool(((ids == pad) | (mask.to(ids.device) != 0)).all())


def scoring() -> Scoring | None:
    return _scoring.get()


def is_unscored(is_real: Tensor) -> bool:
    """Whether the running model's loss predicts nothing from the padding of this host mask.

    A label counts for the position before it and, since not every loss shifts, for its own.
    """
    if (scored := scoring()) is None:
        return False
    is_shifted = scored.shift_labels is not None
    labels = scored.shift_labels if is_shifted else scored.labels
    if not isinstance(labels, Tensor) or labels.shape != is_real.shape:
        return False
    counts = labels.cpu() != _IGNORED
    if not is_shifted:
        counts[:, :-1] |= counts[:, 1:].clone()
    return not (counts & ~is_real).any()


def note_conversion(given: Tensor, converted: Tensor) -> None:
    """During a capture only the caller's own tensor is known, not Transformers' boolean copy."""
    _conversion.set((given, converted))


def is_absent(padding: Tensor) -> bool:
    return _capture.holds(_is_full, _as_given(padding))


def is_harmless(padding: Tensor) -> bool:
    """Only in training: the users of a text encoder, for one, do read padded positions."""
    if not torch.is_grad_enabled():
        return False
    given = _as_given(padding)
    if (scored := scoring()) is None:
        return _capture.holds(_is_trailing, given)
    labels = scored.labels
    return (
        scored.shift_labels is None
        and isinstance(labels, Tensor)
        and (labels.shape, labels.device) == (given.shape, given.device)
        and _capture.holds(_is_trailing_and_unscored, given, labels)
    )


def _as_given(padding: Tensor) -> Tensor:
    given, converted = _conversion.get() or (padding, padding)
    return given if converted is padding else padding


def _is_full(mask: Tensor) -> bool:
    return bool(mask.all())


def _is_trailing(mask: Tensor) -> bool:
    return not bool(((mask[:, :-1] == 0) & (mask[:, 1:] != 0)).any())


def _is_trailing_and_unscored(mask: Tensor, labels: Tensor) -> bool:
    return _is_trailing(mask) and not bool(((mask == 0) & (labels != _IGNORED)).any())
