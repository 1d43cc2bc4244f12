"""One call of generate(). The loop stays Transformers' own, and this is the model that it calls."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from transformers.modeling_outputs import CausalLMOutputWithPast

from warpfit import _ledger, _runtime
from warpfit._capture import thread_modes
from warpfit._decode import caches, keeping
from warpfit._decode.ops import ROOM, NotServed
from warpfit._decode.snapshot import snapshot
from warpfit._decode.step import Step, signature
from warpfit._errors import FrozenError, summary
from warpfit._patch.generation import SUBJECT

_SERVED = "_warpfit_outputs"
# The places and sizes of the prompt's images, which are handed on after the images have left.
_IMAGE_LAYOUT = (
    "mm_token_type_ids",
    *("image_grid_thw", "image_position_ids", "video_grid_thw", "video_position_ids"),
)


class Session:
    def __init__(self, model: Any, max_length: int | None) -> None:
        self._model, self._max_length = model, max_length
        self._kept = keeping.of(model)
        self._is_serving = self._has_lock = self._kept.lock.acquire(blocking=False)
        self._lender: Any = None  # The caller's cache, while the rings are ahead of it.
        self._entry: _ledger.Entry | None = None
        self._arguments: dict[str, Any] = {}  # The loop's, as its next step will bring them.
        self._early: tuple[Tensor, Any] | None = None  # A step's tokens and its outputs.
        if not self._has_lock:
            _ledger.left(SUBJECT, "another call is decoding with the same model").calls += 1

    def close(self) -> None:
        try:
            self._give_back()
        finally:
            if self._has_lock:
                self._kept.lock.release()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)

    def _valid_auto_compile_criteria(self, *_: Any, **__: Any) -> bool:
        """Transformers would hand a model with a static cache to torch.compile."""
        return False

    def prepare_inputs_for_generation(self, input_ids: Tensor, **kwargs: Any) -> Any:
        """Takes the step too: only the caller's own arguments can still go to stock if it fails."""
        if self._is_serving:
            with self._else_stock():
                if self._lender is not None or not _is_prefill(kwargs):
                    return {_SERVED: self._outputs(input_ids, kwargs)}
        return self._model.prepare_inputs_for_generation(input_ids, **kwargs)

    def _update_model_kwargs_for_generation(self, *args: Any, **kwargs: Any) -> Any:
        updated = self._model._update_model_kwargs_for_generation(*args, **kwargs)
        self._arguments |= updated
        return updated

    def start_early(self, input_ids: Tensor, *_: Any, **__: Any) -> bool:
        """A stopping criterion that stops nothing.

        The loop is about to wait for its new token, to learn whether it goes on. Starting that
        token's step now keeps the GPU busy through the loop's Python, and wastes one step at most.
        """
        rings, step = self._kept.rings, self._kept.step
        if self._lender is not None and rings is not None and step is not None:
            is_last = input_ids.shape[1] == self._max_length or rings.length == rings.capacity
            if step.can_start_early and not is_last:
                with self._else_stock():
                    self._early = input_ids, self._advance(input_ids, self._arguments)
        return False

    def _outputs(self, input_ids: Tensor, kwargs: dict[str, Any]) -> Any:
        self._arguments = kwargs
        if self._early is not None and self._early[0] is input_ids:
            outputs, self._early = self._early[1], None
        else:
            self._take_back_early_step()
            outputs = self._advance(input_ids, kwargs)
        assert self._kept.step is not None
        self._kept.step.join()
        return outputs

    def _take_back_early_step(self) -> None:
        early, self._early = self._early, None
        if early is not None and self._kept.step is not None:
            self._kept.step.take_back()

    @contextlib.contextmanager
    def _else_stock(self) -> Iterator[None]:
        try:
            yield
        except FrozenError:
            raise
        except Exception as error:
            self._give_up(error)

    def __call__(self, **inputs: Any) -> Any:
        return inputs[_SERVED] if _SERVED in inputs else self._model(**inputs)

    def _advance(self, input_ids: Tensor, kwargs: dict[str, Any]) -> Any:
        kept = self._kept
        is_first = self._lender is None or (
            kept.rings is not None and kept.rings.length == kept.rings.capacity
        )
        if is_first:
            self._give_back()
            self._borrow(kwargs.get("past_key_values"), kwargs.get("attention_mask"), input_ids)
        assert kept.rings is not None
        inputs = self._model.prepare_inputs_for_generation(
            input_ids, **kwargs | {"past_key_values": kept.rings}
        )
        if inputs.pop("past_key_values", None) is not kept.rings:
            raise NotServed("the model drops its cache at this length")
        inputs = _for_a_step(inputs)
        if kept.step is None or (is_first and kept.step.signature != signature(inputs)):
            kept.step = Step(kept.rings, inputs)
        try:
            logits = kept.step(self._model, inputs)
        except Exception as error:
            kept.step = None
            if not isinstance(error, torch.OutOfMemoryError | FrozenError):
                kept.failure = _reason(error)
            raise
        if self._entry is None:
            how = "a graph replay for each token" if logits.is_cuda else "the decoding kernels"
            self._entry = _ledger.replaced(SUBJECT, how)
            self._entry.calls += 1
        return CausalLMOutputWithPast(logits=logits, past_key_values=self._lender)  # type: ignore[arg-type,unused-ignore]

    def _borrow(self, cache: Any, mask: Any, input_ids: Tensor) -> None:
        if (obstacle := _runtime.unavailable(input_ids.device)) is not None:
            raise NotServed(obstacle)
        if cache is None:
            raise NotServed("it keeps no KV cache")
        length = int(cache.get_seq_length())
        if not (layers := caches.contents(cache, length)):
            raise NotServed("its cache stays empty, as with checkpointing before model.eval()")
        if {each[0].device for each in layers.values()} != {input_ids.device}:
            raise NotServed("its cache is not all on the tokens' device")
        starts = _left_padding(mask, length)

        kept = self._kept
        key = [caches.layout(layers), thread_modes(input_ids.device), snapshot(self._model)]
        if key != kept.key:
            kept.key, kept.rings, kept.step, kept.failure = key, None, None, None
        if kept.failure is not None:
            raise NotServed(kept.failure)
        # The last token is chosen, but never goes through the model.
        steps = ROOM if self._max_length is None else self._max_length - input_ids.shape[1]
        needed = length + max(1, min(steps, max(ROOM, length // 4)))
        if kept.rings is None or kept.rings.capacity < needed:
            kept.rings = kept.step = None  # Their memory is free before more is asked for.
            capacity = min(1 << (needed - 1).bit_length(), -(-needed // ROOM) * ROOM)
            kept.rings = caches.Rings(layers, capacity)
        kept.rings.borrow(layers, length, starts)
        self._lender = cache

    def _give_back(self) -> None:
        self._take_back_early_step()
        lender, self._lender = self._lender, None
        if lender is not None and self._kept.rings is not None:
            self._kept.rings.give_back(lender)

    def _give_up(self, error: Exception) -> None:
        self._is_serving = False
        self._give_back()
        if self._kept.step is None:
            self._kept.rings = None
        if not isinstance(error, NotServed):
            _ledger.warn_once(f"generate() runs as stock: {_reason(error)}")
        _ledger.left(SUBJECT, _reason(error)).calls += 1


def _reason(error: Exception) -> str:
    if isinstance(error, NotServed):
        return summary(error)
    return f"its step raised {type(error).__name__}: {summary(error)}"


def _for_a_step(inputs: dict[str, Any]) -> dict[str, Any]:
    """The rings stand for the mask, and the tokenizer is only for `stop_strings`."""
    unread = ["attention_mask", "tokenizer"]
    if all(x is None for name, x in inputs.items() if name.startswith("pixel_values")):
        unread += _IMAGE_LAYOUT
    return {name: x for name, x in inputs.items() if name not in unread}


def _is_prefill(kwargs: dict[str, Any]) -> bool:
    """Transformers 4 sends the prompt this way too."""
    places = kwargs.get("cache_position")
    return places is not None and (len(places) > 1 or int(places[0]) == 0)


def _left_padding(mask: Any, length: int) -> Tensor | int:
    """The number of each sequence's first real token."""
    if mask is None:
        return 0
    if not isinstance(mask, Tensor) or mask.dim() != 2 or mask.shape[1] != length + 1:
        raise NotServed("its attention mask does not match its cache")
    is_real = mask != 0
    if bool((is_real[:, :-1] > is_real[:, 1:]).any()):
        raise NotServed("there is padding after a real token")
    return (~is_real).sum(1)
