"""Takes the steps of one call of generate(), on a cache that it borrows from the loop."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from warpfit._compat.capture import thread_modes
from warpfit._core import runtime
from warpfit._core.errors import Declined, FrozenError
from warpfit._core.ledger import reason_of
from warpfit._hf import names
from warpfit._hf.generate import caches
from warpfit._hf.generate.model_state import ModelState
from warpfit._hf.generate.snapshot import Snapshot
from warpfit._hf.generate.step import Step, signature
from warpfit._ops.decoding import ROOM

# Errors that come of a call's inputs or of its moment, and say nothing of the model.
_PASSING = (torch.OutOfMemoryError, IndexError, FrozenError)
# A step's inputs and outputs as the loop sees them, with the loop's own cache.
_Taken = tuple[dict[str, Any], Any]


class Decoder:
    """Runs the model's step for each token, and may run one ahead of the loop."""

    def __init__(self, model: Any, state: ModelState, settings: Any, has_user_code: bool) -> None:
        self._model, self._state, self._settings = model, state, settings
        self._has_user_code = has_user_code
        self._facts: list[Any] | None = None
        self._has_changed: Callable[[], bool] | None = None
        self._lender: Any = None  # The loop's cache, while ours is ahead of it.
        self._keyword = ""  # Under which the model takes it.
        self._horizon: float = 0  # Steps start early while the cache is shorter than this.
        self._early: tuple[Tensor, _Taken] | None = None

    @property
    def has_borrowed(self) -> bool:
        return self._lender is not None

    def step(self, input_ids: Tensor, kwargs: dict[str, Any]) -> _Taken:
        """Takes the step for these tokens, unless it has started early, and waits for it."""
        if self._early is not None and self._early[0] is input_ids:
            taken, self._early = self._early[1], None
        else:
            self._take_back_early_step()
            taken = self._advance(input_ids, kwargs)
        assert self._state.step is not None
        self._state.step.join()
        return taken

    def start_early(self, input_ids: Tensor, kwargs: dict[str, Any]) -> None:
        """Queues the step for these tokens, if it is safe to take back."""
        cache = self._state.cache
        if self._lender is None or cache is None or self._early is not None:
            return
        if cache.length < self._horizon and input_ids.shape[1] != self._settings.max_length:
            self._early = input_ids, self._advance(input_ids, kwargs)

    def give_back(self) -> None:
        """Brings the loop's cache up to date."""
        self._take_back_early_step()
        lender, self._lender = self._lender, None
        if lender is not None and self._state.cache is not None:
            self._state.cache.give_back(lender)

    def give_up(self) -> None:
        """Hands the rest of the call to stock, and frees buffers that no step uses."""
        self.give_back()
        if self._state.step is None:
            self._state.cache = None

    def _take_back_early_step(self) -> None:
        early, self._early = self._early, None
        if early is not None and self._state.step is not None:
            self._state.step.take_back()

    def _advance(self, input_ids: Tensor, kwargs: dict[str, Any]) -> _Taken:
        state = self._state
        if self._has_changed is not None and self._has_changed():
            raise Declined("the model changes between its tokens")
        is_first = self._lender is None or (state.cache is not None and state.cache.is_full)
        if is_first:
            self.give_back()
            self._borrow(input_ids, kwargs)
        assert state.cache is not None
        name = self._keyword
        prepare = getattr(self._model, names.PREPARE_INPUTS)
        prepared = prepare(input_ids, **kwargs | {name: state.cache})
        if prepared.get(name) is not state.cache:
            raise Declined("the model drops its cache at this length")
        inputs = _for_a_step(prepared, name)
        if state.step is None or (is_first and state.step.signature != signature(inputs)):
            state.step = Step(state.cache, name, inputs)
        # Read before the step is queued, so that the host does not wait for it.
        position = int(inputs["position_ids"].max()) if is_first else 0
        step, is_proven = state.step, state.step.has_run
        try:
            logits = step(self._model, inputs)
        except Exception as error:
            state.step = None
            if not is_proven and not isinstance(error, _PASSING):
                state.failure = reason_of(error)
            raise
        if is_first:
            room = self._steps_that_cannot_fail(position, logits) if step.can_start_early else 0
            self._horizon = min(state.cache.length + room, state.cache.end)
        return prepared | {name: self._lender}, step.outputs(logits, self._lender)

    def _steps_that_cannot_fail(self, position: int, logits: Tensor) -> float:
        """Counts the later steps that find their position, and any token, in the model's tables.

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

        if self._facts is None:
            snapshot = Snapshot(self._model)
            self._facts = snapshot.facts
            self._has_changed = snapshot.watch() if self._has_user_code else None
        state = self._state
        key = [caches.layout(layers), thread_modes(input_ids.device), self._facts]
        if key != state.key:
            state.cache, state.step, state.failure = None, None, None
        state.key = key
        if state.failure is not None:
            raise Declined(state.failure)
        # The last token is chosen, but never goes through the model.
        most = self._settings.max_length
        steps = ROOM if most is None else most - input_ids.shape[1]
        needed = length + max(1, min(steps, max(ROOM, length // 4)))
        if state.cache is None or state.cache.capacity < needed:
            state.cache = state.step = None  # Their memory is free before more is asked for.
            capacity = min(1 << (needed - 1).bit_length(), -(-needed // ROOM) * ROOM)
            state.cache = caches.RingCache(layers, capacity)
        state.cache.borrow(layers, length, starts)
        self._lender = cache


def _for_a_step(inputs: dict[str, Any], cache: str) -> dict[str, Any]:
    """Drops the mask, for which the cache stands, and the tokenizer of `stop_strings`."""
    unread = [cache, "attention_mask", "tokenizer"]
    if all(x is None for name, x in inputs.items() if name.startswith(names.IMAGES)):
        unread += names.IMAGE_LAYOUT
    return {name: x for name, x in inputs.items() if name not in unread}


def _left_padding(mask: Any, length: int) -> Tensor | int:
    """Returns the number of each sequence's first real token."""
    if mask is None:
        return 0
    if not isinstance(mask, Tensor) or mask.dim() != 2 or mask.shape[1] != length + 1:
        raise Declined("its attention mask does not match its cache")
    is_real = mask != 0
    if bool((is_real[:, :-1] > is_real[:, 1:]).any()):
        raise Declined("there is padding after a real token")
    return (~is_real).sum(1)
