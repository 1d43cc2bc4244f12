"""Stands in for the model during one call of generate(), whose loop stays Transformers' own."""

import contextlib
import copy
import functools
from collections.abc import Callable, Iterator
from types import MethodType
from typing import Any

from torch import Tensor

from warpfit._compile.layer.region import TOO_EARLY, may_trace
from warpfit._core import ledger
from warpfit._core.context import scoped
from warpfit._core.errors import Declined
from warpfit._hf import names, user_code
from warpfit._hf.generate import caches, model_state, patience, prefill, sampler, sharded
from warpfit._hf.generate.decoder import Decoder
from warpfit._hf.generate.patch import SUBJECT

# What the loop gave the method that prepares inputs, by position and by name, and what it got.
_Request = tuple[tuple[Any, ...], dict[str, Any], dict[str, Any]]


class Session:
    """Takes a loop's steps once it has shown, on stock's inputs, that it goes the known way.

    That way is to prepare inputs, call the model with just those, and update its arguments.
    """

    def __init__(self, model: Any, options: dict[str, Any]) -> None:
        """Sets `options` to the loop's keyword arguments, with this session's callbacks added."""
        self._model = model
        settings, streamer = options["generation_config"], options.get("streamer")
        criteria, processors = options["stopping_criteria"], options["logits_processor"]
        callbacks = criteria, streamer, processors
        in_criteria, in_streamer, in_processors = map(user_code.is_behind, callbacks)
        has_user_code = in_criteria or in_streamer or in_processors
        is_reachable = user_code.can_reach(options.get(caches.keyword(options)), model)
        self._writes_through = has_user_code and is_reachable
        self._returns_cache = is_reachable or settings.return_dict_in_generate
        # The loop gives a row that has ended padding, whatever its logits.
        pads = any(hasattr(each, "eos_token_id") for each in criteria)
        skips_rows = pads and not (
            self._returns_cache or in_processors or user_code.wrote(criteria)
        )

        # The step may run beside Transformers' own callbacks. The user's may touch the model.
        criteria = _reporting(criteria, self._note_ended) if skips_rows else copy.copy(criteria)
        criteria.insert(len(criteria) if in_criteria else 0, self._after_criteria)
        self.options = options | {"stopping_criteria": criteria}
        if not (settings.return_dict_in_generate and settings.output_scores):
            self.options["logits_processor"] = sampler.fused(
                processors, settings.do_sample, lambda: self._is_reported and self._is_active
            )
        if streamer is not None:
            self.options["streamer"] = _Streamer(streamer, self)
        self._waits_for_streamer = in_streamer
        self._is_streamed = False
        self._chosen: Tensor | None = None  # The sequences, once the criteria have seen them.

        self._may_gather, self._gathering = options.get("synced_gpus"), contextlib.ExitStack()
        self._tokens, self._most_tokens = 0, settings.max_length
        self._arguments: dict[str, Any] = {}  # The loop's, as its next step will bring them.
        self._request: _Request | None = None
        self._outputs: Any = None  # Of a step that was taken while its inputs were prepared.
        self._has_prefilled = self._is_reported = self._is_postponed = False

        self._state = model_state.of(model)
        self._decoder = Decoder(model, self._state, options, has_user_code)
        self._is_active = self._has_lock = self._state.lock.acquire(blocking=False)
        if not self._has_lock:
            ledger.decline(SUBJECT, "another call is decoding with the same model")

    def close(self) -> None:
        """Brings the loop's cache up to date, and frees the model for other calls."""
        was_idle = self._is_active and not self._is_reported and self._tokens > 1
        has_lock, self._has_lock, self._is_active = self._has_lock, False, False
        try:
            with self._gathering:
                (self._decoder.give_back if self._returns_cache else self._decoder.discard)()
        finally:
            # Its callbacks lead back to it, so it would keep the cache until the collector runs.
            self.options, self._arguments, self._request, self._outputs = {}, {}, None, None
            if has_lock:
                self._state.prefilling.stop()
                self._state.decoding.stop()
                self._state.lock.release()
        if was_idle:
            reason = "its loop calls the model in an unknown way"
            ledger.decline(SUBJECT, TOO_EARLY if self._is_postponed else reason)

    # What the loop asks of its model.

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._model, name)
        if name == names.PREFILL and _is_the_loops_own(found):
            return MethodType(found.__func__, self)  # So that the prompt too comes this way.
        if name not in names.HARMLESS_METHODS and callable(found):
            self._decoder.give_back()  # It may read the cache.
        return found

    def may_compile(self, *_: Any, **__: Any) -> bool:
        """Says no, or Transformers would hand a model with a static cache to torch.compile."""
        return False

    def prepare_inputs(self, *args: Any, **kwargs: Any) -> Any:
        """Takes the step too while the cache is borrowed, as stock could not use its inputs."""
        self._request = self._outputs = None
        if self._has_prefilled and self._has_lock:
            self._state.prefilling.stop()
            self._state.decoding.start()
        if self._has_prefilled and self._may_gather and args:
            self._may_gather = False
            self._gather(args[0], kwargs)
        if self._decoder.has_borrowed:
            with self._else_stock():
                inputs, self._outputs = self._step(args, kwargs)
                return inputs
        inputs = getattr(self._model, names.PREPARE_INPUTS)(*args, **kwargs)
        is_waiting = self._is_postponed and self._state.decoding.is_within(patience.BEFORE_TRACING)
        if self._is_active and self._has_prefilled and not is_waiting:
            self._request = args, kwargs, inputs | {"return_dict": True}
        return inputs

    def __call__(self, *args: Any, **inputs: Any) -> Any:
        request, outputs = self._request, self._outputs
        self._request = self._outputs = None
        if outputs is not None:
            return outputs
        if request is not None:
            positional, keywords, prepared = request
            with self._else_stock():
                if args or _identities(inputs) != _identities(prepared):
                    raise Declined("its loop changes the inputs that it has prepared")
                return self._step(positional, keywords)[1]
        self._decoder.give_back()
        return self._without_step(args, inputs)

    def _without_step(self, args: tuple[Any, ...], inputs: dict[str, Any]) -> Any:
        is_prompt = not self._has_prefilled
        clock = self._state.prefilling if is_prompt else self._state.decoding
        if is_prompt and self._has_lock:
            clock.start()
        # Programs for one token are of no use to a call that is waiting for its step.
        is_early = clock.is_within(patience.BEFORE_TRACING) or self._is_postponed
        with scoped(may_trace, may_trace.get() and not is_early):
            outputs = None
            if is_prompt and not args:
                # Packing needs a dry run of the model, which takes as long as tracing does.
                may_skip_padding = not (is_early or self._returns_cache)
                outputs = prefill.shortened(self._model, inputs, may_skip_padding)
            return self._model(*args, **inputs) if outputs is None else outputs

    def update_arguments(self, *args: Any, **kwargs: Any) -> Any:
        """Notes the arguments that the loop will bring to its next step."""
        updated = getattr(self._model, names.UPDATE_ARGUMENTS)(*args, **kwargs)
        self._arguments |= updated
        self._has_prefilled, self._is_streamed, self._chosen = True, False, None
        return updated

    def _gather(self, input_ids: Tensor, kwargs: dict[str, Any]) -> None:
        """Comes after the prefill, which so has all the memory that it would have in stock."""
        held = caches.bytes_in(kwargs.get(caches.keyword(kwargs)))
        to_come = held * (self._most_tokens or input_ids.shape[1]) // input_ids.shape[1]
        gathered = sharded.gathered(self._model, self._state.weights, input_ids.device, to_come)
        try:
            self._gathering.enter_context(gathered)
        except Declined as refusal:
            self._is_active = False
            ledger.decline(SUBJECT, refusal)

    # The step, and its early start.

    def _step(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[dict[str, Any], Any]:
        if len(args) != 1:
            raise Declined("its loop prepares its inputs in an unknown way")
        self._arguments = dict(kwargs)
        inputs, outputs = self._decoder.step(args[0], kwargs)
        self._is_postponed = False
        if self._writes_through:
            self._decoder.give_back()
        if not self._is_reported:
            self._is_reported = True
            how = "a graph replay for each token" if args[0].is_cuda else "the decoding kernels"
            ledger.replaced(SUBJECT, how).calls += 1
        return inputs, outputs

    def _after_criteria(self, input_ids: Tensor, *_: Any, **__: Any) -> bool:
        """Is a stopping criterion that stops nothing."""
        self._tokens += 1
        self._chosen = input_ids
        self._start_early()
        return False

    def _note_ended(self, is_done: Tensor) -> None:
        if len(is_done) > 1:
            self._decoder.skip(is_done)

    def after_streamer(self) -> None:
        """Notes that the streamer has had the new token."""
        self._is_streamed = True
        self._start_early()

    def _start_early(self) -> None:
        """Starts the new token's step, before the loop waits to learn whether it goes on.

        That keeps the GPU busy through the loop's Python, and wastes one step at most.
        """
        if self._chosen is not None and (self._is_streamed or not self._waits_for_streamer):
            chosen, self._chosen = self._chosen, None
            with self._else_stock():
                self._decoder.start_early(chosen, self._arguments)

    @contextlib.contextmanager
    def _else_stock(self) -> Iterator[None]:
        try:
            yield
        except patience.Postponed:
            self._is_postponed = True
            self._decoder.give_up()
        except Exception as error:
            self._is_active = self._is_postponed = False
            self._decoder.give_up()
            ledger.decline(SUBJECT, error)


setattr(Session, names.MAY_COMPILE, Session.may_compile)
setattr(Session, names.PREPARE_INPUTS, Session.prepare_inputs)
setattr(Session, names.UPDATE_ARGUMENTS, Session.update_arguments)


class _Streamer:
    def __init__(self, streamer: Any, session: Session) -> None:
        self._streamer, self._session = streamer, session

    def __getattr__(self, name: str) -> Any:
        return getattr(self._streamer, name)

    def put(self, *args: Any, **kwargs: Any) -> Any:
        result = self._streamer.put(*args, **kwargs)
        self._session.after_streamer()
        return result

    def end(self, *args: Any, **kwargs: Any) -> Any:
        """Closes the session first, since the stream's reader may now use cache and model."""
        self._session.close()
        return self._streamer.end(*args, **kwargs)


def _is_the_loops_own(method: Any) -> bool:
    """A model's own method may call `super()`, which needs the real model."""
    owner = getattr(method, "__qualname__", "").partition(".")[0]
    return owner == names.GENERATION and not user_code.wrote(method)


def _reporting(criteria: Any, listener: Callable[[Tensor], None]) -> Any:
    """Returns a copy of the list that also tells the listener which rows it stops."""
    reporting = _reporting_kind(criteria.__class__)(criteria)
    reporting.listener = listener
    return reporting


@functools.cache
def _reporting_kind(kind: Any) -> Any:
    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        self.listener(is_done := kind.__call__(self, *args, **kwargs))
        return is_done

    return type(kind.__name__, (kind,), {"__call__": call})


def _identities(inputs: dict[str, Any]) -> dict[str, int]:
    return {name: id(given) for name, given in inputs.items()}
