"""Takes the steps of one call of generate(), on a cache that it borrows from the loop."""

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from warpfit._compat.capture import thread_modes
from warpfit._compile.layer.region import may_trace
from warpfit._core import runtime
from warpfit._core.context import scoped
from warpfit._core.errors import Declined, FrozenError
from warpfit._core.ledger import reason_of
from warpfit._hf import names
from warpfit._hf.generate import caches, patience
from warpfit._hf.generate.model_state import ModelState
from warpfit._hf.generate.rings import RingCache
from warpfit._hf.generate.step import Step, signature
from warpfit._hf.snapshot import Snapshot
from warpfit._ops.decoding import ROOM

# Errors that come of a call's inputs or of its moment, and say nothing of the model.
_PASSING = (torch.OutOfMemoryError, IndexError, FrozenError, patience.Postponed)
# Enough for the five kernels of a Llama layer, and short enough to sit through.
_TUNING_SECONDS = 5.0
_ROOM_BYTES = 1 << 30
_ENDED = 2**62  # A row that starts here sees nothing but its newest token.
# A step's inputs and outputs as the loop sees them, with the loop's own cache.
_Taken = tuple[dict[str, Any], Any]


class Decoder:
    """Runs the model's step for each token, and may run one ahead of the loop."""

    def __init__(
        self, model: Any, state: ModelState, options: dict[str, Any], has_user_code: bool
    ) -> None:
        self._model, self._state, self._settings = model, state, options["generation_config"]
        self._outlasts_limit = options.get("synced_gpus")  # It goes on until all ranks are done.
        self._has_user_code = has_user_code
        self._facts: list[Any] | None = None
        self._has_changed: Callable[[], bool] | None = None
        self._lender: Any = None  # The loop's cache, while ours is ahead of it.
        self._keyword = ""  # Under which the model takes it.
        self._horizon: float = 0  # Steps start early while the cache is shorter than this.
        self._early: tuple[Tensor, _Taken] | None = None
        self._ended: Tensor | None = None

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

    def skip(self, has_ended: Tensor) -> None:
        """Spares later steps the attention of these rows, whose results nobody will read."""
        self._ended = has_ended if self._ended is None else self._ended | has_ended

    def give_back(self) -> None:
        """Brings the loop's cache up to date, in memory of its own if there is enough."""
        if (lender := self._return_tokens()) is not None:
            with contextlib.suppress(torch.OutOfMemoryError):
                caches.compact(lender)

    def discard(self) -> None:
        """Ends a call whose cache nobody will read."""
        self._take_back_early_step()
        lender, self._lender = self._lender, None
        if lender is not None and self._state.cache is not None:
            self._state.cache.release()

    def give_up(self) -> None:
        """Hands the next tokens to stock, and frees the states that no step uses."""
        self.give_back()
        if self._state.step is None:
            self._state.cache = None

    def _return_tokens(self) -> Any:
        self._take_back_early_step()
        lender, self._lender = self._lender, None
        if lender is not None and self._state.cache is not None:
            self._state.cache.give_back(lender)
        return lender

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
            self._return_tokens()
            self._borrow(input_ids, kwargs)
        assert state.cache is not None
        name = self._keyword
        prepare = getattr(self._model, names.PREPARE_INPUTS)
        prepared = prepare(input_ids, **kwargs | {name: state.cache})
        if prepared.get(name) is not state.cache:
            raise Declined("the model drops its cache at this length")
        inputs = _for_a_step(prepared, name)
        if state.step is None or (is_first and not self._suits(state.step, inputs)):
            state.step = None  # Its memory is free before more is asked for.
            is_provisional = state.decoding.is_within(patience.BEFORE_TUNING)
            state.step = Step(state.cache, name, inputs, is_provisional)
        if self._ended is not None:
            state.cache.starts.masked_fill_(self._ended, _ENDED)
        # Read before the step is queued, so that the host does not wait for it.
        position = int(inputs["position_ids"].max()) if is_first else 0
        step, is_proven = state.step, state.step.has_run
        try:
            logits = step(self._model, inputs, self._compiling(step))
        except Exception as error:
            state.step = None
            if not is_proven and not isinstance(error, _PASSING):
                state.failure = reason_of(error)
            raise
        if is_first:
            room = self._steps_that_cannot_fail(position, logits) if step.can_start_early else 0
            self._horizon = min(state.cache.length + room, state.cache.end)
        return prepared | {name: self._lender}, step.outputs(logits, self._lender)

    def _suits(self, step: Step, inputs: dict[str, Any]) -> bool:
        assert self._state.cache is not None
        is_due = step.is_provisional and not self._state.decoding.is_within(patience.BEFORE_TUNING)
        is_outgrown = self._state.cache.capacity > 2 * step.capacity
        return step.signature == signature(inputs) and not (is_due or is_outgrown)

    @contextlib.contextmanager
    def _compiling(self, step: Step) -> Iterator[None]:
        """Allows a step's Python what tracing and tuning the model's decoding has earned."""
        clock = self._state.decoding
        is_earned = clock.has_passed(patience.BEFORE_TUNING)
        tuned = runtime.tuned_at_once(_TUNING_SECONDS, is_earned=is_earned)
        with (
            scoped(may_trace, not clock.is_within(patience.BEFORE_TRACING)),
            runtime.untuned() if step.is_provisional else tuned,
        ):
            yield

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
        steps = ROOM if most is None or self._outlasts_limit else most - input_ids.shape[1]
        capacity = length + max(1, min(steps, max(_room(layers), length // 8)))
        state.cache = state.cache or RingCache(layers)
        state.cache.starts[:] = starts
        self._lender = cache
        state.cache.borrow(cache, layers, length, capacity)


def _room(layers: caches.Layers) -> int:
    """Returns how many new tokens to make room for at a time, which is fewer for a large batch."""
    tensors = (
        x for held in layers.values() if isinstance(held, caches.KeyValues) for x in held[:2]
    )
    token_bytes = sum(x[:, :, :1].nbytes for x in tensors)
    return min(ROOM, max(ROOM // 8, _ROOM_BYTES // max(token_bytes, 1)))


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
