"""Says where a padded batch's real tokens lie, and whether a backward pass may skip the others.

Anyone may read a padded position's output, so the forward pass computes all of them. Its gradient
is known when the backward pass starts. If that is zero, only the real tokens need to be worked on.
"""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from warpfit._core import ledger
from warpfit._ops.boundaries import Boundaries
from warpfit._ops.routing import suit_kernels

KEYWORD = "warpfit_padding"
SUBJECT = "padding"


class Padding:
    """Describes rows that each have one run of real tokens, or none.

    In sorted order the real tokens come first, then the tails of padding that follow them, both row
    by row, and last the padding that no real token precedes.
    """

    def __init__(self, is_real: Tensor, device: torch.device, *, is_sorted: bool = False) -> None:
        has_begun = is_real.cumsum(1) > 0
        is_tail, is_filled = has_begun & ~is_real, has_begun[:, -1]
        order = (2 - has_begun.int() - is_real.int()).flatten().argsort(stable=True)
        self.shape, self.real_tokens = is_real.shape, int(is_real.sum())
        self.longest = self.shape[1]  # Padded queries attend too, so a whole row counts.
        self.samples = Boundaries(is_real.sum(1)[is_filled].tolist(), device)
        self.tails = Boundaries(is_tail.sum(1)[is_filled].tolist(), device)
        self.order, self.inverse = torch.stack((order, order.argsort())).to(device)
        # The layers get the tokens in sorted order, as one row.
        self.is_sorted = is_sorted
        # The running backward pass brings no gradient to the padding.
        self.is_idle = False
        # Rows that a recomputation skips hold other values, which no step's shape may depend on.
        self.skips_recomputation = False
        self._has_second_order = False
        self._is_real, self._order_on_host = is_real, order
        self._fully_masked: dict[int | None, tuple[Tensor, Boundaries]] = {}

    @functools.cached_property
    def rows(self) -> Boundaries:
        """Returns the boundaries of the whole rows, in the batch's order."""
        return Boundaries([self.shape[1]] * self.shape[0], self.order.device)

    def fully_masked(self, window: int | None) -> tuple[Tensor, Boundaries]:
        """Returns the queries that see no key: their places in the sorted padding, and rows."""
        if window not in self._fully_masked:
            seen = self._is_real.cumsum(1)
            if window is not None:
                seen[:, window:] -= seen[:, :-window].clone()
            places = self._order_on_host.argsort()[(seen == 0).flatten()] - self.real_tokens
            counts = Boundaries((seen == 0).sum(1).tolist(), self.order.device)
            self._fully_masked[window] = places.to(self.order.device), counts
        return self._fully_masked[window]

    def live(self, rows: Any) -> Any:
        """Returns the rows of a sorted matrix that the running backward pass needs."""
        return rows[: self.real_tokens] if self.is_idle and rows is not None else rows

    def split(self, tokens: Tensor) -> Sequence[Tensor]:
        """Returns the real ones among sorted tokens, and the padding."""
        return tokens.split_with_sizes((self.real_tokens, tokens.shape[0] - self.real_tokens))

    def sort(self, tokens: Tensor) -> Tensor:
        """Puts [tokens, ...] in sorted order."""
        sorted_: Tensor = _Permutation.apply(tokens, self.order, self.inverse)
        return sorted_

    def unsort(self, tokens: Tensor) -> Tensor:
        """Puts sorted [tokens, ...] back in the batch's order."""
        unsorted: Tensor = _Permutation.apply(tokens, self.inverse, self.order)
        return unsorted

    def as_batch(self, row: Tensor) -> Tensor:
        """Gives the sorted layers' output the batch's shape. Its gradient sets `is_idle`."""
        batch: Tensor = _Exit.apply(row, self)
        return batch

    def dense_mask(self, window: int | None, device: torch.device) -> Tensor:
        """Returns the keys that each query sees: [batch, 1, queries, keys], in their layout."""
        tokens = torch.arange(self.shape.numel(), device=device)
        if self.is_sorted:
            places, is_real = self.order.to(device)[None], tokens[None] < self.real_tokens
        else:
            places = tokens.view(self.shape)
            is_real = self.inverse.to(device).view(self.shape) < self.real_tokens
        queries, keys = places[:, None, :, None], places[:, None, None, :]
        first = queries - queries % self.shape[1]
        first = first if window is None else first.maximum(queries + 1 - window)
        return torch.logical_and(first <= keys, keys <= queries) & is_real[:, None, None, :]

    def note_gradient(self, gradient: Tensor) -> None:
        """Decides from the sorted output's gradient whether this backward pass skips padding."""
        # A second-order pass enters the layers by other ways than this one.
        self._has_second_order |= torch.is_grad_enabled()
        self.is_idle = (
            not self._has_second_order
            and suit_kernels([gradient])
            and not gradient[self.real_tokens :].any()
        )
        if self.is_idle:
            ledger.replaced(SUBJECT, "skipped in the backward pass").calls += 1
        else:
            ledger.decline(SUBJECT, "gradients reach it")


def among(keywords: Mapping[str, Any]) -> Padding | None:
    """Returns the padding among a layer's keywords, if its tokens are sorted."""
    return keywords.get(KEYWORD)


class _Permutation(torch.autograd.Function):
    """Gathers in its backward pass too, where that of `index_select` would add atomically."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, order: Tensor, inverse: Tensor) -> Tensor:
        ctx.inverse = inverse
        return x.index_select(0, order.to(x.device))

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, None, None]:
        return dy.index_select(0, ctx.inverse.to(dy.device)), None, None


class _Exit(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, row: Tensor, padding: Padding) -> Tensor:
        ctx.padding = padding
        return row[0][padding.inverse.to(row.device).view(padding.shape)]

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, None]:
        tokens = dy.reshape(-1, *dy.shape[2:]).index_select(0, ctx.padding.order.to(dy.device))
        ctx.padding.note_gradient(tokens)
        return tokens.unsqueeze(0), None
