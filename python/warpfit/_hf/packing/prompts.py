"""Runs left-padded prompts as one packed row, and gives their KV cache the batch's layout."""

from typing import Any

from torch import Tensor
from transformers import cache_utils

SUBJECT = "padded prompts"


class PackedPrompts(cache_utils.DynamicCache):
    """Stands for the batch's empty KV cache, while the layers see only the real tokens."""

    def __init__(self, cache: Any, is_real: Tensor, device: Any) -> None:
        super().__init__()
        self._cache = cache
        flat = is_real.flatten().long()
        self._real = flat.nonzero()[:, 0].to(device)
        # Padding repeats its row's first token, which no other row's NaN can have reached.
        self._places = (flat.cumsum(0) - flat).view(is_real.shape).to(device)

    def packed(self, x: Tensor) -> Tensor:
        """Takes [batch, tokens, ...] to [1, real tokens, ...]."""
        return x.flatten(0, 1)[None, self._real]

    def padded(self, x: Tensor) -> Tensor:
        """Is the inverse of `packed`."""
        return x[0, self._places.to(x.device)]

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        """Fills a layer of the batch's cache, and returns what the packed row attends to."""
        by_token = (self.padded(x.transpose(1, 2)) for x in (key_states, value_states))
        self._cache.update(*(x.transpose(1, 2) for x in by_token), *args, **kwargs)
        return key_states, value_states
