"""Where the samples of a packed batch begin, for the layers that mix tokens.

A model's body is called with them under `KEYWORD`, and hands its keywords down to every layer. A
checkpointed layer keeps its keywords, so its recomputation finds the same boundaries. Such a call
has no padding mask, and its cache starts empty.
"""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

KEYWORD = "warpfit_boundaries"

_listener: ContextVar[Callable[["Boundaries | None"], None] | None] = ContextVar(
    "warpfit_rehearsal", default=None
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
        """For each token, the number of its sample."""
        tokens = torch.arange(self.total, dtype=torch.int32, device=self.offsets.device)
        return torch.bucketize(tokens, self.offsets[1:], right=True)

    def last_of_rows(self, rows: int) -> list[int]:
        """The number of the sample that ends each row."""
        ends = list(itertools.accumulate(self.lengths))
        return [index for index, end in enumerate(ends) if end % (self.total // rows) == 0]

    def apart(self, function: Callable[..., Tensor], *tensors: Tensor) -> Tensor:
        """Calls `function` for each sample. It takes and gives [batch, tokens, ...]."""
        parts = (x.flatten(0, 1)[None].split_with_sizes(self.lengths, 1) for x in tensors)
        joined = torch.cat([function(*sample) for sample in zip(*parts, strict=True)], 1)
        return joined.view(*tensors[0].shape[:2], *joined.shape[2:])


def among(keywords: Mapping[str, Any]) -> Boundaries | None:
    return keywords.get(KEYWORD)


def is_rehearsed(keywords: Mapping[str, Any]) -> bool:
    """To be called first by a function that mixes tokens, and keeps samples apart on every path.

    If True, the model is only being examined: the function returns empty results of its shapes.
    """
    if torch.compiler.is_compiling():
        return False
    if (listener := _listener.get()) is not None:
        listener(among(keywords))
    return listener is not None


@contextlib.contextmanager
def rehearsing(listener: Callable[[Boundaries | None], None]) -> Iterator[None]:
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)
