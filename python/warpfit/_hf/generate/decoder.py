"""Takes the steps of one call of generate(), on a cache that it borrows from the loop."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from warpfit._compat.capture import thread_modes
from warpfit._core import runtime
from warpfit._core.errors import Declined, FrozenError
from warpfit._core.ledger import reason_of
from warpfit._hf.generate import caches, parts, user_code
from warpfit._hf.generate.model_state import Kept
from warpfit._hf.generate.snapshot import snapshot
from warpfit._hf.generate.step import Step, signature
from warpfit._ops.decoding import ROOM

# The places and sizes of the prompt's images, which are handed on after the images have left.
_IMAGE_LAYOUT = (
    "mm_token_type_ids",
    *("image_grid_thw", "image_position_ids", "video_grid_thw", "video_position_ids"),
)
# Errors that come of a call's inputs or of its moment, and say nothing of the model.
_PASSING = (torch.OutOfMemoryError, IndexError, FrozenError)


class Taken(NamedTuple):
    """A step as the loop sees it, with the loop's own cache."""

    inputs: dict[str, Any]
    outputs: Any


class Decoder:
    def __init__(self, model: Any, kept: Kept, settings: Any, has_strangers: bool) -> None:
        self._model, self._kept, self._settings = model, kept, settings
        self._has_strangers = has_strangers
        self._snapshot: list[Any] | None = None
        self._watch: user_code.Watch | None = None
        self._lender: Any = None  # The loop's cache, while the rings are ahead of it.
        self._keyword = ""  # Under which the model takes it.
        self._horizon: float = 0  # Steps start early while the cache is shorter than this.
        self._early: tuple[Tensor, Taken] | None = None

    @property
    def has_borrowed(self) -> bool:
        return self._lender is not None

    def step(self, input_ids: Tensor, kwargs: dict[str, Any]) -> Taken:
        if self._early is not None and self._early[0] is input_ids:
            taken, self._early = self._early[1], None
        else:
            self._take_back_early_step()
            taken = self._advance(input_ids, kwargs)
        assert self._kept.step is not None
        self._kept.step.join()
        return taken

    def start_early(self, input_ids: Tensor, kwargs: dict[str, Any]) -> None:
        rings = self._kept.rings
        if self._lender is None or rings is None or self._early is not None:
            return
        if rings.length < self._horizon and input_ids.shape[1] != self._settings.max_length:
            self._early = input_ids, self._advance(input_ids, kwargs)

    def give_back(self) -> None:
        """Brings the loop's cache up to date."""
        self._take_back_early_step()
        lender, self._lender = self._lender, None
        if lender is not None and self._kept.rings is not None:
            self._kept.rings.give_back(lender)

    def give_up(self) -> None:
        self.give_back()
        if self._kept.step is None:
            self._kept.rings = None

    def _take_back_early_step(self) -> None:
        early, self._early = self._early, None
        if early is not None and self._kept.step is not None:
            self._kept.step.take_back()

    def _advance(self, input_ids: Tensor, kwargs: dict[str, Any]) -> Taken:
        kept = self._kept
        if self._watch is not None and self._watch.sees_change():
            raise Declined("the model changes between its tokens")
        is_first = self._lender is None or (kept.rings is not None and kept.rings.is_full)
        if is_first:
            self.give_back()
            self._borrow(input_ids, kwargs)
        assert kept.rings is not None
        name = self._keyword
        prepared = self._model.prepare_inputs_for_generation(
            input_ids, **kwargs | {name: kept.rings}
        )
        if prepared.get(name) is not kept.rings:
            raise Declined("the model drops its cache at this length")
        inputs = _for_a_step(prepared, name)
        if kept.step is None or (is_first and kept.step.signature != signature(inputs)):
            kept.step = Step(kept.rings, name, inputs)
        # Read before the step is queued, so that the host does not wait for it.
        position = int(inputs["position_ids"].max()) if is_first else 0
        step, is_proven = kept.step, kept.step.has_run
        try:
            logits = step(self._model, inputs)
        except Exception as error:
            kept.step = None
            if not is_proven and not isinstance(error, _PASSING):
                kept.failure = reason_of(error)
            raise
        if is_first:
            room = self._steps_that_cannot_fail(position, logits) if step.can_start_early else 0
            self._horizon = min(kept.rings.length + room, kept.rings.end)
        return Taken(prepared | {name: self._lender}, step.outputs(logits, self._lender))

    def _steps_that_cannot_fail(self, position: int, logits: Tensor) -> float:
        """How many steps after this one find their position, and any token, in the model's tables.

        Stock may never take a step that starts early, and on a GPU a stray look-up is fatal.
        """
        settings = self._settings
        padding = settings.eos_token_id if settings.pad_token_id is None else settings.pad_token_id
        tokens = [logits.shape[-1] - 1]
        if padding is not None and len(logits) > 1:  # A row that has ended is given this.
            tokens += torch.as_tensor(padding).flatten().tolist()
        if not 0 <= min(tokens) <= max(tokens) < len(self._model.get_input_embeddings().weight):
            return 0
        config = self._model.config.get_text_config()
        positions = getattr(config, "max_position_embeddings", None) or math.inf
        return positions - 1 - position

    def _borrow(self, input_ids: Tensor, kwargs: dict[str, Any]) -> None:
        if (obstacle := runtime.unavailable(input_ids.device)) is not None:
            raise Declined(obstacle)
        self._keyword = caches.keyword(kwargs)
        if (cache := kwargs.get(self._keyword)) is None:
            raise Declined("it keeps no KV cache")
        length, layers = caches.contents(cache)
        if {each[0].device for each in layers.values()} != {input_ids.device}:
            raise Declined("its cache is not all on the tokens' device")
        starts = _left_padding(kwargs.get("attention_mask"), length)

        if self._snapshot is None:
            self._snapshot = snapshot(self._model)
            if self._has_strangers:
                steady = [x for x in self._model.modules() if not parts.branches_on_positions(x)]
                self._watch = user_code.Watch(steady)
        kept = self._kept
        key = [caches.layout(layers), thread_modes(input_ids.device), self._snapshot]
        if key != kept.key:
            kept.rings, kept.step, kept.failure = None, None, None
        kept.key = key
        if kept.failure is not None:
            raise Declined(kept.failure)
        # The last token is chosen, but never goes through the model.
        most = self._settings.max_length
        steps = ROOM if most is None else most - input_ids.shape[1]
        needed = length + max(1, min(steps, max(ROOM, length // 4)))
        if kept.rings is None or kept.rings.capacity < needed:
            kept.rings = kept.step = None  # Their memory is free before more is asked for.
            capacity = min(1 << (needed - 1).bit_length(), -(-needed // ROOM) * ROOM)
            kept.rings = caches.Rings(layers, capacity)
        kept.rings.borrow(layers, length, starts)
        self._lender = cache


def _for_a_step(inputs: dict[str, Any], cache: str) -> dict[str, Any]:
    """The rings stand for the mask, and the tokenizer is only for `stop_strings`."""
    unread = [cache, "attention_mask", "tokenizer"]
    if all(x is None for name, x in inputs.items() if name.startswith("pixel_values")):
        unread += _IMAGE_LAYOUT
    return {name: x for name, x in inputs.items() if name not in unread}


def _left_padding(mask: Any, length: int) -> Tensor | int:
    """The number of each sequence's first real token."""
    if mask is None:
        return 0
    if not isinstance(mask, Tensor) or mask.dim() != 2 or mask.shape[1] != length + 1:
        raise Declined("its attention mask does not match its cache")
    is_real = mask != 0
    if bool((is_real[:, :-1] > is_real[:, 1:]).any()):
        raise Declined("there is padding after a real token")
    return (~is_real).sum(1)
