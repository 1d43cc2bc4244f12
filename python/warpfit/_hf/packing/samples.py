"""Reads where a batch's samples lie from its mask, its positions or its offsets, on the host."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from warpfit._core.errors import ArgumentError


@dataclass(frozen=True)
class Samples:
    """Describes a batch by two boolean [batch, tokens]. A run of padding starts like a sample."""

    is_real: Tensor
    starts: Tensor
    is_packed: bool  # Some row holds several samples.
    has_holes: bool  # Some sample goes on after padding.

    def lengths(self) -> list[int]:
        """Returns the lengths of the samples and the runs of padding."""
        owners = self.starts.flatten().cumsum(0)
        lengths: list[int] = owners.unique_consecutive(return_counts=True)[1].tolist()
        return lengths

    def positions(self) -> Tensor:
        """Returns each token's place in its sample."""
        columns = torch.arange(self.starts.shape[1], device="cpu")
        return columns - (columns * self.starts).cummax(1).values


def read(shape: torch.Size, mask: Tensor | None, cuts: Tensor | None = None) -> Samples:
    """Starts a sample with each row, and at each real token where the host's `cuts` are true."""
    is_real = _is_real(shape, mask)
    cuts = torch.zeros_like(is_real) if cuts is None else cuts
    continues_row = _continues_row(is_real)
    changes = functional.pad(is_real[:, 1:] != is_real[:, :-1], (1, 0), value=True)
    return Samples(
        is_real,
        starts=changes | (cuts & is_real),
        is_packed=bool((cuts & continues_row).any()),
        has_holes=bool((changes & continues_row & ~cuts).any()),
    )


def cuts_at_offsets(shape: torch.Size, offsets: Tensor) -> Tensor:
    """Marks the tokens at the caller's offsets, which run through the flattened batch."""
    offsets, tokens = offsets.cpu().flatten().long(), shape.numel()
    if len(offsets) < 2 or offsets[0] != 0 or offsets[-1] > tokens or (offsets.diff() < 0).any():
        raise ArgumentError(
            f"cu_seq_lens_q must rise from 0 to the batch's {tokens} tokens, but is {offsets}"
        )
    cuts = torch.zeros(tokens + 1, dtype=torch.bool, device="cpu")
    cuts[offsets] = True
    return cuts[:-1].view(shape)


def cuts_at_jumps(shape: torch.Size, positions: Tensor) -> Tensor:
    """Marks where the host's positions do not rise by one, as stock's attention does."""
    return functional.pad(positions.expand(shape).diff() != 1, (1, 0), value=False)


def cuts_at_runs(shape: torch.Size, positions: Tensor, mask: Tensor | None) -> Tensor | None:
    """Marks a row's later samples, if its real tokens' positions are runs of 0, 1, 2..."""
    is_real, is_zero = _is_real(shape, mask), positions.expand(shape) == 0
    follows_real = functional.pad(is_real[:, :-1], (1, 0), value=False)
    goes_on = follows_real & ~cuts_at_jumps(shape, positions)
    return is_zero & _continues_row(is_real) if (is_zero | goes_on)[is_real].all() else None


def are_consecutive(positions: Tensor) -> bool:
    """Tells whether each row's positions rise by one throughout."""
    return bool((positions.diff(dim=-1) == 1).all())


def are_whole_rows(positions: Tensor, mask: Tensor) -> bool:
    """Tells whether no labels could make these rows count as packed."""
    cuts = cuts_at_runs(mask.shape, positions.cpu(), mask)
    return cuts is None or not cuts.any()


def is_full(mask: Tensor) -> bool:
    """Tells whether the mask has no padding."""
    return bool(mask.all())


def _is_real(shape: torch.Size, mask: Tensor | None) -> Tensor:
    return torch.ones(shape, dtype=torch.bool, device="cpu") if mask is None else mask.cpu() != 0


def _continues_row(is_real: Tensor) -> Tensor:
    return is_real & (is_real.cumsum(1) > 1)
