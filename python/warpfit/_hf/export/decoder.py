"""Presents a causal LM as the step that the C library's generation repeats."""

import contextlib
import inspect
from typing import Any, NamedTuple
from unittest import mock

import torch
import transformers
from torch import Tensor

from warpfit._compat.fake_tensors import unset_fake_temporarily
from warpfit._compat.modes import without_dispatch_modes, without_torch_function
from warpfit._core.errors import ArgumentError
from warpfit._export import tracing
from warpfit._export.attention import CachedAttention
from warpfit._export.tracing import Input, Trace
from warpfit._hf import names
from warpfit._hf.export import locality, substitutes

_IMPLEMENTATION = "warpfit_export"
_USUAL_LENGTHS = {"batch": 3, "tokens": 53}
_NO_LIMIT = 2**30
# These change RoPE's frequencies once a sequence is long, and are the plain kind until then.
_SWITCHING_ROPES = ("dynamic", "longrope")
_KNOWN_TENSORS = {"position_ids", "cache_position", "s_aux"}


def is_decoder(model: Any) -> bool:
    """Tells whether it is a causal LM of Transformers, or PEFT's wrapper of one."""
    base = _base_of(model)
    is_pretrained = isinstance(base, transformers.PreTrainedModel)
    return is_pretrained and base.can_generate() and not base.config.is_encoder_decoder


def end_tokens(model: Any) -> list[int]:
    """Returns the tokens at which a decoder's `generate()` stops."""
    ends = _base_of(model).generation_config.eos_token_id
    return [ends] if isinstance(ends, int) else list(ends or ())


def _base_of(model: Any) -> Any:
    return model.get_base_model() if hasattr(model, "get_base_model") else model


class _Band(NamedTuple):
    """Stands for a causal mask."""

    window: int | None


class Decoder:
    """Takes `input_ids` from slot `position` on, of rows with `starts` tokens of left padding."""

    def __init__(self, model: Any) -> None:
        self.model, base = model, _base_of(model)
        self._accepted = inspect.signature(base.forward).parameters.keys()
        self._config = base.config.get_text_config()
        self.device = next(model.parameters()).device
        self.vocabulary: int = base.get_input_embeddings().num_embeddings
        self._ropes = [
            x for x in model.modules() if getattr(x, "rope_type", None) in _SWITCHING_ROPES
        ]

    def __call__(self, input_ids: Tensor, position: Tensor, starts: Tensor) -> dict[str, Tensor]:
        """Returns the last token's logits. Outside a trace with a cache, `position` must be 0."""
        counts = position + torch.arange(input_ids.shape[1], device=self.device) - starts[:, None]
        offered = {"position_ids": counts.clamp(min=0), "logits_to_keep": 1}
        keywords = {name: x for name, x in offered.items() if name in self._accepted}
        mask = (counts >= 0).long()
        result = self.model(input_ids=input_ids, attention_mask=mask, use_cache=False, **keywords)
        return {"logits": result.logits[:, -1].float()}

    def by_generate(self, prompt: Tensor, count: int) -> tuple[Tensor, Tensor]:
        """Returns the tokens before the last that stock's `generate()` makes, and their logits."""
        greedy = {"do_sample": False, "num_beams": 1, "num_return_sequences": 1, "pad_token_id": 0}
        made = self.model.generate(
            input_ids=prompt,
            attention_mask=torch.ones_like(prompt),
            **{"min_new_tokens": count, "max_new_tokens": count, **greedy},
            **{"output_logits": True, "return_dict_in_generate": True},
        )
        return made.sequences[:, :-1], made.logits[-1].float()

    def generation(self) -> dict[str, Any]:
        """Returns the plan's settings for generating."""
        limits = [getattr(self._config, "max_position_embeddings", None) or _NO_LIMIT, _NO_LIMIT]
        for rope in self._ropes:
            settings = getattr(rope.config, "rope_parameters", None) or vars(rope.config)
            limits.append(settings.get("original_max_position_embeddings") or _NO_LIMIT)
        longest = min(each for each in limits if each > 0)
        return {"end_tokens": end_tokens(self.model), "max_tokens": longest}

    def trace(self, *, has_cache: bool) -> Trace:
        """Raises ArgumentError if the model cannot be traced so."""
        axes: dict[str, Any] = {
            "input_ids": ("batch", "tokens"),
            "position": (1,),
            "starts": ("batch",),
        }
        inputs = {name: Input(torch.int64, self.device, each) for name, each in axes.items()}
        with substitutes.installed(self.model), contextlib.ExitStack() as stack:
            for rope in self._ropes:
                stack.enter_context(mock.patch.object(rope, "rope_type", "default"))
            step = self._with_cache if has_cache else self
            traced = tracing.trace(self.model, step, inputs, _USUAL_LENGTHS)
        for name, length in traced.lengths.items():
            if length.node.expr.is_number:
                raise ArgumentError(
                    f"it cannot be exported: its steps vary with its {name}, as in a loop"
                )
        if has_cache:
            locality.require_cached_mixing(traced)
        return traced

    def _with_cache(self, input_ids: Tensor, position: Tensor, starts: Tensor) -> dict[str, Tensor]:
        # PyTorch's attention has no cap, and Transformers then leaves it out.
        has_caps = getattr(self._config, names.ATTENTION_IMPLEMENTATION) != "sdpa"
        callers = []

        def attention(
            module: Any, q: Tensor, k: Tensor, v: Tensor, mask: Any = None, **given: Any
        ) -> Any:
            callers.append(module)
            mask = given.pop("attention_mask", mask)
            tensors = {name for name, x in given.items() if isinstance(x, Tensor)}
            if not isinstance(mask, _Band) or given.get("dropout") or not tensors <= _KNOWN_TENSORS:
                raise ArgumentError("its attention is not causal, or has dropout or a bias")
            if not q.dtype == k.dtype == v.dtype:
                raise ArgumentError("its queries, keys and values differ in dtype")
            scale = given.get("scaling") or q.shape[-1] ** -0.5
            cap = given.get("softcap") if has_caps else None
            job = CachedAttention(float(scale), mask.window, cap and float(cap))
            return job(q, k, v, position, starts, given.get("s_aux"))[0], None

        transformers.AttentionInterface.register(_IMPLEMENTATION, attention)
        transformers.AttentionMaskInterface.register(_IMPLEMENTATION, _band)
        with substitutes.configured(self.model, names.ATTENTION_IMPLEMENTATION, _IMPLEMENTATION):
            try:
                return self(input_ids, position, starts)
            except (TypeError, AttributeError, IndexError) as error:
                if callers:
                    raise
                raise ArgumentError("it reads its mask outside the attention interface") from error


def _band(*, mask_function: Any, local_size: int | None = None, **_: Any) -> _Band | None:
    """Returns None unless the model's pattern is a band, asked on either side of each edge."""
    reach = local_size or 1 << 20
    with unset_fake_temporarily(), without_dispatch_modes(), without_torch_function():
        queries = torch.tensor([0, 1, reach, reach + 1, 2 * reach - 1, 3 * reach + 5])[:, None]
        distances = torch.tensor([-1, 0, 1, reach - 1, reach, reach + 1]).minimum(queries)
        sees = mask_function(queries * 0, queries * 0, queries, queries - distances)
        is_band = torch.equal(sees, (distances >= 0) & (distances < (local_size or _NO_LIMIT)))
    return _Band(local_size) if is_band else None
