"""The arguments of one call to a model's body, and the same call in other layouts."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from warpfit._tensors import PLAIN_TYPES

# The caller's own description of the samples, which `Boundaries` replaces.
_DESCRIPTIONS = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx")


class Batch:
    def __init__(self, arguments: dict[str, Any], tokens: Tensor) -> None:
        self.shape, self.device = tokens.shape[:2], tokens.device
        self.mask: Tensor | None = arguments.get("attention_mask")
        self.positions: Tensor | None = arguments.get("position_ids")
        self.offsets: Tensor | None = arguments.get("cu_seq_lens_q")
        self.others: dict[str, Any] = {
            name: value
            for name, value in arguments.items()
            if name not in (*_DESCRIPTIONS, "attention_mask", "position_ids")
        } | {"use_cache": False}

    @classmethod
    def of(cls, arguments: dict[str, Any]) -> "Batch | None":
        """None unless the call starts its samples, and describes them by rows of tokens."""
        tokens: Any = arguments.get("input_ids")
        rank = 3 if tokens is None else 2
        tokens = arguments.get("inputs_embeds") if tokens is None else tokens
        if not _is_plain(tokens) or tokens.dim() != rank or not tokens.numel():
            return None
        batch = cls(arguments, tokens)
        mask, positions = batch.mask, batch.positions
        rows = (batch.shape, (1, batch.shape[1]))
        is_understood = (
            arguments.get("past_key_values") is None
            and (mask is None or (_is_plain(mask) and mask.shape == batch.shape))
            and (positions is None or (_is_plain(positions) and positions.shape[-2:] in rows))
            and (batch.offsets is None or _is_plain(batch.offsets))
        )
        return batch if is_understood else None

    @property
    def text_positions(self) -> Tensor | None:
        """Multimodal positions have three axes of their own, and may have the text's in front."""
        if self.positions is None or self.positions.dim() == 2:
            return self.positions
        return self.positions[0] if self.positions.shape[:-2] == (4,) else None

    def stranger(self) -> str | None:
        """An argument with tensors that cannot be cut up by token, such as an image."""
        for name, value in self.others.items():
            is_many = any(isinstance(leaf, Tensor) and leaf.dim() for leaf in tree_leaves(value))
            if is_many and not self._is_by_token(value):
                return name
        return None

    def arranged(self, arrange: Callable[[Tensor], Tensor]) -> dict[str, Any]:
        """The arguments, with `arrange` applied to each [batch, tokens, ...] and with no mask."""
        arguments = {
            name: arrange(value) if self._is_by_token(value) else value
            for name, value in self.others.items()
        }
        if self.positions is not None:
            axes = self.positions.shape[:-2]
            by_token = self.positions.expand(*axes, *self.shape).movedim((-2, -1), (0, 1))
            arguments["position_ids"] = arrange(by_token).movedim((0, 1), (-2, -1))
        return arguments

    def each_sample(self, lengths: list[int]) -> Iterator[dict[str, Any]]:
        for kept in torch.arange(self.shape.numel(), device=self.device).split(lengths):
            yield self.only(kept)

    def only(self, kept: Tensor) -> dict[str, Any]:
        """One row with the tokens at these flat indices."""
        return self.arranged(lambda x: x.flatten(0, 1).index_select(0, kept.to(x.device))[None])

    def restored(self, row: Tensor, kept: Tensor) -> Tensor:
        """Undoes `only`. The other tokens get a real one's values, since zeros have no norm."""
        whole = row[0, :1].detach().expand(self.shape.numel(), *row.shape[2:])
        return whole.index_copy(0, kept.to(row.device), row[0]).view(*self.shape, *row.shape[2:])

    def _is_by_token(self, value: Any) -> bool:
        return isinstance(value, Tensor) and value.shape[:2] == self.shape


def _is_plain(value: Any) -> bool:
    return type(value) in PLAIN_TYPES and not value.is_meta
