"""Gives the loop of Transformers' greedy and sampled decoding a faster model to call."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from torch import nn

from warpfit._compat.eager import is_on
from warpfit._core import ledger, verify
from warpfit._core.errors import summary
from warpfit._hf import masks, model_classes
from warpfit._hf.generate import user_code

if TYPE_CHECKING:
    from warpfit._hf.generate.session import Session

SUBJECT = "generate()"

_PER_TOKEN = ("prepare_inputs_for_generation", "_update_model_kwargs_for_generation")
_OTHER_LOOPS = {"_beam_search": "beam search", "_assisted_decoding": "assisted decoding"}


def install() -> None:
    model_classes.on_model_class(_patch_transformers)


def _patch_transformers(_: type[nn.Module]) -> None:
    import transformers

    loops: Any = getattr(transformers, "GenerationMixin", None)
    if not hasattr(loops, "_sample"):
        ledger.left(SUBJECT, "this Transformers keeps its loop in an unknown place")
        return
    if hasattr(loops._sample, "_warpfit"):
        return
    masks.install()
    loops._sample = _served(loops._sample)
    if hasattr(loops, "_prepare_cache_for_generation"):
        loops._prepare_cache_for_generation = _noting_caches(loops._prepare_cache_for_generation)
    for name, what in _OTHER_LOOPS.items():
        if hasattr(loops, name):
            setattr(loops, name, _reported(getattr(loops, name), f"it is {what}"))


def _served(stock: Callable[..., Any]) -> Callable[..., Any]:
    @verify.part("generation", SUBJECT)
    @functools.wraps(stock)
    def sample(model: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not is_on() or (session := _session(model, kwargs)) is None:
            return stock(model, *args, **kwargs)
        try:
            return stock(session, *args, **session.options)
        finally:
            session.close()

    sample._warpfit = True  # type: ignore[attr-defined]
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


def _noting_caches(stock: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps the method that adds a new cache to the model's arguments, unless they have one."""

    def caches_in(arguments: list[Any]) -> list[Any]:
        tables = (each for each in arguments if isinstance(each, dict))
        return [x for table in tables for x in table.values() if hasattr(x, "get_seq_length")]

    @functools.wraps(stock)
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
    attention = model.config.get_text_config()._attn_implementation
    obstacles = {
        "the model has an encoder": model.config.is_encoder_decoder,
        f"the model's attention is {attention}, not sdpa": attention != "sdpa",
        "the model is quantised": getattr(model, "hf_quantizer", None) is not None,
        "it returns attentions or hidden states": (
            settings.output_attentions or settings.output_hidden_states
        ),
        "it asks for torch.compile": getattr(settings, "compile_config", None) is not None,
        "it drafts for another model": getattr(settings, "is_assistant", False),
        "it keeps in step with other GPUs": kwargs.get("synced_gpus"),
        "it keeps no KV cache": not kwargs.get("use_cache", True),
        # They would be given the step's cache, and be called for a step that starts early.
        **{f"the model has its own {x}": user_code.wrote(getattr(model, x)) for x in _PER_TOKEN},
    }
    return next((reason for reason, holds in obstacles.items() if holds), None)


def _reported(stock: Callable[..., Any], reason: str) -> Callable[..., Any]:
    @functools.wraps(stock)
    def loop(*args: Any, **kwargs: Any) -> Any:
        if is_on():
            ledger.decline(SUBJECT, reason)
        return stock(*args, **kwargs)

    return loop
