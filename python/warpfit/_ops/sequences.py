"""Handles the sequences of a recurrent op: the rows of a batch, or stretches of one packed row."""

import itertools
from collections.abc import Callable

import torch
from torch import Tensor


def count_sequences(x: Tensor, offsets: Tensor | None) -> int:
    """Counts the states that a call has."""
    return len(x) if offsets is None else len(offsets) - 1


def each_sequence(
    rule: Callable[..., tuple[Tensor, Tensor]],
    offsets: Tensor | None,
    initial: Tensor | None,
    *xs: Tensor,
) -> tuple[Tensor, Tensor]:
    """Runs `rule(initial, *xs)` on each sequence, and joins the outputs and the final states."""
    if offsets is None:
        return rule(initial, *xs)
    results = [
        rule(None if initial is None else initial[i, None], *(x[:, begin:end] for x in xs))
        for i, (begin, end) in enumerate(itertools.pairwise(offsets.tolist()))
    ]
    return torch.cat([y for y, _ in results], 1), torch.cat([final for _, final in results])
