"""Gives the loop of Transformers' greedy and sampled decoding a faster model to call."""

import functools
from typing import TYPE_CHECKING, Any

from warpfit._compat.eager import is_on
from warpfit._core import ledger
from warpfit._core.errors import Declined, summary
from warpfit._hf import eager_attention, masks, names, patching, user_code
from warpfit._hf.patching import Function

if TYPE_CHECKING:
    from warpfit._hf.generate.session import Session

SUBJECT = "generate()"


def install() -> None:
    """Wraps the sampling loop, and has the other loops reported as left to stock."""
    import transformers

    loops = getattr(transformers, names.GENERATION, None)
    if not hasattr(loops, names.SAMPLING_LOOP):
        raise Declined("this Transformers keeps its loop in an unknown place")
    masks.install()
    patching.replace(loops, names.SAMPLING_LOOP, _with_session)
    patching.replace(loops, names.PREPARE_CACHE, _noting_caches)
    for name, what in names.OTHER_LOOPS.items():
        patching.replace(loops, name, functools.partial(_reported, f"it is {what}"))


def _with_session(stock: Function) -> Function:
    @patching.wraps(stock, "generation", SUBJECT)
    def sample(model: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not is_on() or (session := _session(model, kwargs)) is None:
            return stock(model, *args, **kwargs)
        try:
            return stock(session, *args, **session.options)
        finally:
            session.close()

    return sample


def _session(model: Any, kwargs: dict[str, Any]) -> "Session | None":
    try:
        if (obstacle := _obstacle(model, kwargs)) is None:
            from warpfit._hf.generate.session import Session

            return Session(model, kwargs)
    except (AttributeError, ImportError, TypeError) as error:
        obstacle = f"this Transformers differs from those that warpfit knows: {summary(error)}"
    ledger.decline(SUBJECT, obstacle)
    return None


def _noting_caches(stock: Function) -> Function:
    """Wraps the method that adds a new cache to the model's arguments, unless they have one."""

    def caches_in(arguments: list[Any]) -> list[Any]:
        tables = (each for each in arguments if isinstance(each, dict))
        return [x for table in tables for x in table.values() if hasattr(x, "get_seq_length")]

    @patching.wraps(stock)
    def prepare(*args: Any, **kwargs: Any) -> Any:
        if not is_on():
            return stock(*args, **kwargs)
        arguments = [*args, *kwargs.values()]
        given = caches_in(arguments)
        result = stock(*args, **kwargs)
        if not given:
            user_code.private_caches.update((id(each), each) for each in caches_in(arguments))
        return result

    return prepare


def _obstacle(model: Any, kwargs: dict[str, Any]) -> str | None:
    if not kwargs.keys() >= {"generation_config", "logits_processor", "stopping_criteria"}:
        return "its loop is called in an unknown way"
    settings = kwargs["generation_config"]
    attention = getattr(model.config.get_text_config(), names.ATTENTION_IMPLEMENTATION)
    quantizer = getattr(model, names.QUANTIZER, None)
    obstacles = {
        "the model has an encoder": model.config.is_encoder_decoder,
        f"the model's attention is {attention}, not sdpa or flash": (
            attention != "sdpa"
            and not names.is_flash(attention)
            and not eager_attention.serves(model)
        ),
        "the model is quantised, other than to 4 bits by bitsandbytes": (
            quantizer is not None and type(quantizer).__name__ != names.QUANTIZER_4BIT
        ),
        "it returns attentions or hidden states": (
            settings.output_attentions or settings.output_hidden_states
        ),
        "it asks for torch.compile": getattr(settings, "compile_config", None) is not None,
        "it drafts for another model": getattr(settings, "is_assistant", False),
        "it keeps no KV cache": not kwargs.get("use_cache", True),
    }
    # The user's would be given the step's cache, and be called for a step that starts early.
    for name in (names.PREPARE_INPUTS, names.UPDATE_ARGUMENTS):
        obstacles[f"the model has its own {name}"] = user_code.wrote(getattr(model, name))
    return patching.first_reason(obstacles)


def _reported(reason: str, stock: Function) -> Function:
    @patching.wraps(stock)
    def loop(*args: Any, **kwargs: Any) -> Any:
        if is_on():
            ledger.decline(SUBJECT, reason)
        return stock(*args, **kwargs)

    return loop
