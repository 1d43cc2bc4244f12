"""Makes one kernel of Transformers' usual logits processors and the loop's choice of a token.

The loop is handed scores that have not been computed. If it goes on in the known way, by an argmax
or by a softmax and one draw, the kernel answers. Any other use computes them as stock does.

Ties at the edge of top-k and top-p fall as in stock. With `output_scores`, stock's processors run.
"""

import copy
import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from warpfit._compat.pytree import tree_map_only
from warpfit._core import ledger
from warpfit._hf import names
from warpfit._ops.sampling import Rules, best_tokens, sampled_tokens

SUBJECT = "sampling"
DEVICE_TYPES = ("cuda",)  # Only a GPU's sort has a rule for the ties at the edge of top-p.
_ORDER = list(names.PROCESSORS)
_FILTERS = ("temperature", "top_k", "top_p", "min_p")
_LAST_AXIS, _ONE_DRAW = {"dim": -1}, {"num_samples": 1}


def fused(processors: Any, samples: bool, is_wanted: Callable[[], bool]) -> Any:
    """Returns the list with one processor in place of the known ones at its end."""
    first, bound = len(processors), len(_ORDER)
    while first > 0 and (place := _place_of(processors[first - 1])) is not None and place < bound:
        first, bound = first - 1, place
    known = processors[first:]
    has_filter = any(hasattr(each, name) for each in known for name in _FILTERS)
    if not samples and (has_filter or not known):
        return processors
    shorter = copy.copy(processors)
    shorter[first:] = [_Sampler(known, samples, is_wanted)]
    return shorter


def _place_of(processor: Any) -> int | None:
    """Returns its place in the kernel's order, if it has only settings that the kernel knows."""
    kind = type(processor)
    settings = names.PROCESSORS.get(kind.__name__)
    if kind.__module__ != names.PROCESSORS_MODULE or settings is None:
        return None
    own = vars(processor)
    others = {name: x for name, x in own.items() if name not in settings and x is not None}
    usual = {"filter_value": -math.inf, "min_tokens_to_keep": 1}
    is_usual = all(name in usual and x == usual[name] for name, x in others.items())
    return _ORDER.index(kind.__name__) if is_usual and own.keys() >= set(settings) else None


class _Sampler:
    def __init__(self, known: list[Any], samples: bool, is_wanted: Callable[[], bool]) -> None:
        self._known, self.samples, self._is_wanted = known, samples, is_wanted
        self.has_failed = False

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        is_plain = type(scores) is Tensor and scores.dtype == torch.float32 and scores.dim() == 2
        if self.has_failed or not (
            is_plain and scores.device.type in DEVICE_TYPES and self._is_wanted()
        ):
            return self.as_stock(input_ids, scores)
        return _Deferred.of(_Choice(self, input_ids, scores), is_softmax=False)

    def as_stock(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        for processor in self._known:
            scores = processor(input_ids, scores)
        return scores

    def rules(self, input_ids: Tensor) -> Rules:
        seen, length = input_ids[:, :0], input_ids.shape[1]
        settings: dict[str, Any] = {}
        bans = []
        for own in map(vars, self._known):
            if "penalty" in own:
                seen = _without_start(input_ids, own["prompt_ignore_length"])
            elif "eos_token_id" in own:
                least = sum(own.get(name, 0) for name in names.LEAST_LENGTH)
                bans += [own["eos_token_id"].to(input_ids).flatten()] * (length < least)
            settings |= {name: own[name] for name in own.keys() & Rules._fields}
        return Rules(seen, torch.cat(bans) if bans else input_ids[0, :0], **settings)


def _without_start(input_ids: Tensor, lengths: Tensor | int | None) -> Tensor:
    if not isinstance(lengths, Tensor):
        return input_ids[:, lengths:]
    places = torch.arange(input_ids.shape[1], device=input_ids.device)
    return input_ids.masked_fill(places < lengths.to(places)[:, None], -1)


class _Choice:
    """Is one token's work, done either way."""

    def __init__(self, sampler: _Sampler, input_ids: Tensor, logits: Tensor) -> None:
        self.sampler, self.input_ids, self.logits = sampler, input_ids, logits

    @functools.cached_property
    def scores(self) -> Tensor:
        return self.sampler.as_stock(self.input_ids, self.logits)

    @property
    def is_open(self) -> bool:
        return "scores" not in vars(self)  # Once they exist, the loop may have changed them.

    def tokens(self) -> Tensor | None:
        choose = sampled_tokens if self.sampler.samples else best_tokens
        try:
            tokens = choose(self.logits, self.sampler.rules(self.input_ids))
        except Exception as error:  # Stock's way raises again whatever is the caller's fault.
            self.sampler.has_failed = True
            ledger.decline(SUBJECT, error)
            return None
        ledger.replaced(SUBJECT, "one kernel for the processors and the choice").calls += 1
        return tokens


class _Deferred(Tensor):
    """Stands for the processed scores, or for their softmax."""

    choice: _Choice
    is_softmax: bool

    @staticmethod
    def of(choice: _Choice, is_softmax: bool) -> "_Deferred":
        deferred = choice.logits.as_subclass(_Deferred)
        deferred.choice, deferred.is_softmax = choice, is_softmax
        return deferred

    @functools.cached_property
    def computed(self) -> Tensor:
        return self.choice.scores.softmax(-1) if self.is_softmax else self.choice.scores

    @classmethod
    def __torch_function__(cls, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if len(args) == 1 and type(args[0]) is cls and args[0].choice.is_open:
            options = {name: x for name, x in kwargs.items() if x is not None and name[0] != "_"}
            if (answer := args[0].answer(func, options)) is not None:
                return answer
        args, kwargs = tree_map_only(cls, lambda each: each.computed, (args, kwargs))
        return func(*args, **kwargs)

    def answer(self, func: Any, options: dict[str, Any]) -> Tensor | None:
        choice = self.choice
        if not choice.sampler.samples:
            return choice.tokens() if (func, options) == (torch.argmax, _LAST_AXIS) else None
        if not self.is_softmax:
            is_known = (func, options) == (functional.softmax, _LAST_AXIS)
            return self.of(choice, is_softmax=True) if is_known else None
        tokens = choice.tokens() if (func, options) == (torch.multinomial, _ONE_DRAW) else None
        return None if tokens is None else tokens[:, None]
