"""Chooses next tokens from logits, with the usual penalties and filters, and no sort."""

from typing import NamedTuple

import torch
from torch import Tensor

from warpfit._compat.tensors import assert_on_device
from warpfit._core.runtime import builtin


class Rules(NamedTuple):
    """Holds what is done to the logits, in this order."""

    seen: Tensor  # Each row's tokens that `penalty` lowers.
    banned: Tensor
    penalty: float = 1.0
    temperature: float = 1.0
    top_k: int = 2**31 - 1
    top_p: float = 1.0
    min_p: float = 0.0


def best_tokens(logits: Tensor, rules: Rules) -> Tensor:
    """Returns the argmax of each row, after the penalty and the bans."""
    return _choose(logits, rules, None, None)


def sampled_tokens(logits: Tensor, rules: Rules) -> Tensor:
    """Returns what `torch.multinomial` would draw, and uses PyTorch's generator as that does."""
    is_sound = torch.ones(1, dtype=torch.bool, device=logits.device)
    tokens = _choose(logits, rules, logits.new_empty(logits.shape).exponential_(), is_sound)
    assert_on_device(is_sound, "probability tensor contains either `inf`, `nan` or element < 0")
    return tokens


def _choose(logits: Tensor, rules: Rules, noise: Tensor | None, is_sound: Tensor | None) -> Tensor:
    tokens = rules.seen.new_empty(len(logits))
    builtin("_sample")(logits, tokens, noise, is_sound, *rules)
    return tokens
