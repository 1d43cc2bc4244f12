"""Spares a prefill its equal prompts, as when several completions are sampled, and its padding."""

import copy
from typing import Any

import torch
from torch import Tensor
from transformers import cache_utils

from warpfit._compat import modules
from warpfit._compat.cuda import generator_of
from warpfit._core import ledger
from warpfit._core.context import scoped
from warpfit._hf import calls, names, user_code
from warpfit._hf.generate import caches
from warpfit._ir.literals import is_literal

SUBJECT = "equal prompts"
_BY_ROW = ("input_ids", "attention_mask", "position_ids")
# Less padding costs no more than packing the prompts does.
_LEAST_PADDING, _LEAST_PADDED_SHARE = 512, 1 / 8


def shortened(model: Any, inputs: dict[str, Any], may_skip_padding: bool) -> Any:
    """Returns the model's outputs for the whole batch, or None if there is nothing to spare.

    With `may_skip_padding`, the padding's logits, keys and values may be other than stock's.
    """
    keyword = caches.keyword(inputs)
    cache, rows = inputs.get(keyword), _by_row(inputs, keyword)
    if not rows or type(cache) is not cache_utils.DynamicCache or cache.offloading:
        return None
    numbers: dict[bytes, int] = {}
    on_host = torch.stack(list(rows.values()), 1).cpu()
    sources = [numbers.setdefault(row.tobytes(), len(numbers)) for row in on_host.numpy()]
    firsts = [sources.index(each) for each in numbers.values()]
    shares = len(firsts) < len(sources)
    skips = may_skip_padding and len(rows) == len(_BY_ROW) and _is_worth_packing(on_host[firsts])
    if not (shares or skips) or cache.get_seq_length() or not _may_shorten(model, cache):
        return None

    device = inputs["input_ids"].device
    trial, generator = copy.deepcopy(cache), generator_of(device)
    state = generator.get_state()
    with scoped(calls.ignores_padding, skips):
        outputs = model(**inputs | {name: x[firsts] for name, x in rows.items()} | {keyword: trial})
    returned = [name for name, each in outputs.items() if each is trial]
    if outputs.keys() != {"logits", *returned} or not torch.equal(state, generator.get_state()):
        generator.set_state(state)  # Dropout draws for every token of the whole batch.
        return None
    logits = outputs.logits
    if shares:
        index: Any = torch.tensor(sources, device=device)
        trial.reorder_cache(index)
        logits = logits[index]
        ledger.replaced(SUBJECT, "one prefill").calls += 1
    vars(cache).update(vars(trial))
    return type(outputs)(logits=logits, **dict.fromkeys(returned, cache))


def _is_worth_packing(rows: Tensor) -> bool:
    _, mask, positions = rows.unbind(1)
    is_real = mask != 0
    padding = int((~is_real).sum())
    is_on_the_left = is_real[:, -1].all() and (is_real[:, :-1] <= is_real[:, 1:]).all()
    least = max(_LEAST_PADDING, _LEAST_PADDED_SHARE * mask.numel())
    # Dynamic RoPE follows the highest position, so that must be a real token's.
    return bool(is_on_the_left and padding >= least and positions[is_real].max() == positions.max())


def _by_row(inputs: dict[str, Any], keyword: str) -> dict[str, Tensor]:
    """Returns the tensors that tell the rows apart, unless other inputs might too."""
    ids = inputs.get("input_ids")
    if not isinstance(ids, Tensor) or len(ids) < 2 or ids.device.type not in ("cpu", "cuda"):
        return {}
    rows = {x: inputs[x] for x in _BY_ROW if getattr(inputs.get(x), "shape", None) == ids.shape}
    others = inputs.keys() - {*rows, keyword, names.QUERY_PLACES}
    return rows if all(is_literal(inputs[name]) for name in others) else {}


def _may_shorten(model: Any, cache: Any) -> bool:
    """Tells whether nothing would notice the smaller batch, or remember it."""
    return not (user_code.can_reach(cache, model) or user_code.within(model)) and not any(
        user_code.has_wrapper(module, is_root=module is model)
        or names.ECHOED in vars(module)
        or modules.is_sharded(module)  # A second try would leave the other ranks behind.
        for module in model.modules()
    )
