"""Says where the samples of a packed batch begin, for the layers that mix tokens.

A backbone is called with them under `KEYWORD`, and hands its keywords down to every layer. A
checkpointed layer keeps its keywords, so its recomputation finds the same boundaries. Such a call
has no padding mask, and its cache starts empty.
"""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

KEYWORD = "warpfit_boundaries"

# During a dry run, it is given the boundaries that reach each call of `is_dry_run`.
dry_run_listener: ContextVar[Callable[["Boundaries | None"], None] | None] = ContextVar(
    "warpfit_dry_run", default=None
)


class Boundaries:
    """Cuts a batch's tokens, taken row after row, into samples. None spans two rows.

    It is no tuple or dataclass, which FSDP and accelerate would take apart and build again.
    """

    def __init__(self, lengths: Sequence[int], device: torch.device) -> None:
        self.lengths = list(lengths)
        self.longest, self.total = max(lengths), sum(lengths)
        # int32 [samples + 1], from 0 to the number of tokens
        self.offsets = torch.tensor(
            [0, *itertools.accumulate(lengths)], dtype=torch.int32, device=device
        )

    def owners(self) -> Tensor:
        """Returns for each token the number of its sample."""
        tokens = torch.arange(self.total, dtype=torch.int32, device=self.offsets.device)
        return torch.bucketize(tokens, self.offsets[1:], right=True)

    def last_of_rows(self, rows: int) -> list[int]:
        """Returns the number of the sample that ends each row."""
        ends = list(itertools.accumulate(self.lengths))
        return [index for index, end in enumerate(ends) if end % (self.total // rows) == 0]

    def split(self, *tensors: Tensor) -> Iterator[tuple[Tensor, ...]]:
        """Yields each sample's part of these [batch, tokens, ...], as a batch of one."""
        parts = (x.flatten(0, 1)[None].split_with_sizes(self.lengths, 1) for x in tensors)
        return zip(*parts, strict=True)

    def apart(self, function: Callable[..., Tensor], *tensors: Tensor) -> Tensor:
        """Calls `function` for each sample. It takes and gives [batch, tokens, ...]."""
        joined = torch.cat([function(*sample) for sample in self.split(*tensors)], 1)
        return joined.view(*tensors[0].shape[:2], *joined.shape[2:])


def among(keywords: Mapping[str, Any]) -> Boundaries | None:
    """Returns the boundaries among a layer's keywords, if the batch is packed."""
    return keywords.get(KEYWORD)


def reach(window: int | None, length: int) -> int | None:
    """Returns the window, or None if it hides nothing within this many tokens."""
    return window if window is not None and window < length else None


def is_dry_run(keywords: Mapping[str, Any]) -> bool:
    """Tells whether the model is only being examined, so that empty results are enough.

    A function that mixes tokens calls this first, and so promises to keep samples apart.
    """
    listener = None if torch.compiler.is_compiling() else dry_run_listener.get()
    if listener is not None:
        listener(among(keywords))
    return listener is not None
