"""Runs each distinct prompt of a batch once, as when several completions are sampled for each."""

import copy
from typing import Any

import torch
from torch import Tensor
from transformers import cache_utils

from warpfit._compat import modules
from warpfit._compat.cuda import generator_of
from warpfit._core import ledger
from warpfit._hf import names, user_code
from warpfit._hf.generate import caches
from warpfit._ir.literals import is_literal

SUBJECT = "equal prompts"
_BY_ROW = ("input_ids", "attention_mask", "position_ids")


def shared(model: Any, inputs: dict[str, Any]) -> Any:
    """Returns the model's outputs for the whole batch, or None if there is nothing to share."""
    keyword = caches.keyword(inputs)
    cache, rows = inputs.get(keyword), _by_row(inputs, keyword)
    if not rows or type(cache) is not cache_utils.DynamicCache or cache.offloading:
        return None
    numbers: dict[bytes, int] = {}
    joined = torch.cat(list(rows.values()), 1).cpu().numpy()
    sources = [numbers.setdefault(row.tobytes(), len(numbers)) for row in joined]
    if len(numbers) == len(sources) or cache.get_seq_length() or not _may_share(model, cache):
        return None

    device = inputs["input_ids"].device
    firsts = torch.tensor([sources.index(each) for each in numbers.values()], device=device)
    trial, generator = copy.deepcopy(cache), generator_of(device)
    state = generator.get_state()
    outputs = model(**inputs | {name: x[firsts] for name, x in rows.items()} | {keyword: trial})
    returned = [name for name, each in outputs.items() if each is trial]
    if outputs.keys() != {"logits", *returned} or not torch.equal(state, generator.get_state()):
        generator.set_state(state)  # With dropout, equal prompts have unequal results.
        return None
    index: Any = torch.tensor(sources, device=device)
    trial.reorder_cache(index)
    vars(cache).update(vars(trial))
    ledger.replaced(SUBJECT, "one prefill").calls += 1
    return type(outputs)(logits=outputs.logits[index], **dict.fromkeys(returned, cache))


def _by_row(inputs: dict[str, Any], keyword: str) -> dict[str, Tensor]:
    """Returns the tensors that tell the rows apart, unless other inputs might too."""
    ids = inputs.get("input_ids")
    if not isinstance(ids, Tensor) or len(ids) < 2 or ids.device.type not in ("cpu", "cuda"):
        return {}
    rows = {x: inputs[x] for x in _BY_ROW if getattr(inputs.get(x), "shape", None) == ids.shape}
    others = inputs.keys() - {*rows, keyword, names.QUERY_PLACES}
    return rows if all(is_literal(inputs[name]) for name in others) else {}


def _may_share(model: Any, cache: Any) -> bool:
    """Tells whether nothing would notice the smaller batch, or remember it."""
    return not user_code.can_reach(cache, model) and not any(
        user_code.has_wrapper(module, is_root=module is model)
        or user_code.wrote(type(module).forward)
        or names.ECHOED in vars(module)
        or modules.is_sharded(module)  # A second try would leave the other ranks behind.
        for module in model.modules()
    )
