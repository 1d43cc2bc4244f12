"""Reads the arguments of one call to a backbone, and makes the same call in other layouts."""

import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor

from warpfit._compat.pytree import tree_leaves
from warpfit._compat.tensors import PLAIN_TYPES
from warpfit._hf import names


class Batch:
    """Holds a call's arguments, with those that describe its samples set apart."""

    def __init__(self, arguments: dict[str, Any], tokens: Tensor, takes: Sequence[str]) -> None:
        self._takes_use_cache = "use_cache" in (*takes, *arguments)
        self.shape, self.device = tokens.shape[:2], tokens.device
        self.mask: Tensor | None = arguments.get("attention_mask")
        self.positions: Tensor | None = arguments.get("position_ids")
        self.offsets: Tensor | None = arguments.get(names.OFFSETS)
        # The description was given to a model that keeps it from its backbone.
        self.is_described_outside = False
        self.others: dict[str, Any] = {
            name: value
            for name, value in arguments.items()
            if name not in (*names.PACKING_KEYWORDS, "attention_mask", "position_ids")
        }

    @classmethod
    def of(cls, arguments: dict[str, Any], takes: Sequence[str]) -> "Batch | None":
        """Returns None unless the call starts its samples, and describes them by rows of tokens."""
        tokens: Any = arguments.get("input_ids")
        rank = 3 if tokens is None else 2
        tokens = arguments.get("inputs_embeds") if tokens is None else tokens
        if not _is_plain(tokens) or tokens.dim() != rank or not tokens.numel():
            return None
        batch = cls(arguments, tokens, takes)
        is_understood = (
            not any(itertools.starmap(names.is_cache, arguments.items()))
            and (batch.mask is None or (_is_plain(batch.mask) and batch.mask.shape == batch.shape))
            and batch._takes(batch.positions, batch.offsets)
        )
        return batch if is_understood else None

    def adopt_description(self, outer: Mapping[str, Any]) -> None:
        """Takes the positions or offsets of the model around the backbone, if it got neither."""
        positions, offsets = outer.get("position_ids"), outer.get(names.OFFSETS)
        # Without their mask, the positions of left padding look like runs.
        is_whole = self.mask is not None or outer.get("attention_mask") is None
        is_open = is_whole and self.positions is None and self.offsets is None
        if is_open and self._takes(positions, offsets):
            self.positions, self.offsets = positions, offsets
            self.is_described_outside = positions is not None or offsets is not None

    def _takes(self, positions: Any, offsets: Any) -> bool:
        rows = (self.shape, (1, self.shape[1]))
        return (positions is None or (_is_plain(positions) and positions.shape[-2:] in rows)) and (
            offsets is None or _is_plain(offsets)
        )

    @property
    def text_positions(self) -> Tensor | None:
        """Returns the text's positions, which multimodal ones may have before their three axes."""
        if self.positions is None or self.positions.dim() == 2:
            return self.positions
        return self.positions[0] if self.positions.shape[:-2] == (4,) else None

    def not_by_token(self) -> str | None:
        """Names an argument with tensors that cannot be cut up by token, such as an image."""
        for name, value in self.others.items():
            is_many = any(isinstance(leaf, Tensor) and leaf.dim() for leaf in tree_leaves(value))
            if is_many and not self._is_by_token(value):
                return name
        return None

    def arranged(self, arrange: Callable[[Tensor], Tensor]) -> dict[str, Any]:
        """Applies `arrange` to each [batch, tokens, ...] argument, and drops mask and cache."""
        arguments = {
            name: arrange(value) if self._is_by_token(value) else value
            for name, value in self.others.items()
        }
        if self._takes_use_cache:
            arguments["use_cache"] = False
        if self.positions is not None and not self.is_described_outside:
            axes = self.positions.shape[:-2]
            by_token = self.positions.expand(*axes, *self.shape).movedim((-2, -1), (0, 1))
            arguments["position_ids"] = arrange(by_token).movedim((0, 1), (-2, -1))
        return arguments

    def each_sample(self, lengths: list[int]) -> Iterator[dict[str, Any]]:
        """Yields the arguments for a call on each sample alone."""
        for start, end in itertools.pairwise([0, *itertools.accumulate(lengths)]):
            yield self.arranged(functools.partial(_tokens_between, start, end))

    def _is_by_token(self, value: Any) -> bool:
        return isinstance(value, Tensor) and value.shape[:2] == self.shape


def _tokens_between(start: int, end: int, x: Tensor) -> Tensor:
    return x.flatten(0, 1)[None, start:end].contiguous()


def _is_plain(value: Any) -> bool:
    return type(value) in PLAIN_TYPES and not value.is_meta
