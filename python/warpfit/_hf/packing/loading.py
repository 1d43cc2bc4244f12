"""Defines the classes of `warpfit.pack`, which a DataLoader or Trainer takes."""

import os
import random
import sys
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, SupportsInt

import torch
from torch import Tensor, distributed
from torch.utils import data

from warpfit._core import switch
from warpfit._hf.packing import rows as bins

_IGNORED = -100
_SCORED = ("completion_mask", "assistant_masks")  # as TRL and chat templates mark a reply
_WITHOUT_WARPFIT = (
    "warpfit: warpfit.auto is not imported, or is disabled, so packed samples may see each other. "
    "Stock attention keeps them apart only with use_cache=False"
)
_has_collator = False


class Sampler(data.Sampler[list[int]]):
    """Gives every sample to one rank, once in each epoch, as a DataLoader's `batch_sampler`.

    All ranks and all epochs have the same number of batches. Each pass is the next epoch, unless
    `set_epoch` says which. `rank` and `world_size` default to the job's.
    """

    def __init__(
        self,
        lengths: Iterable[int],
        budget: int,
        *,
        truncate: bool = False,
        seed: int = 0,
        rank: int | None = None,
        world_size: int | None = None,
    ) -> None:
        self._rank = _of_the_job("RANK", 0) if rank is None else rank
        self._world_size = _of_the_job("WORLD_SIZE", 1) if world_size is None else world_size
        if not 0 <= self._rank < self._world_size:
            raise ValueError(f"rank {self._rank} is not one of {self._world_size} ranks")
        _require_count(budget, "the budget")
        self._lengths = [_fitted(n, budget, truncate, index) for index, n in enumerate(lengths)]
        self._budget, self._seed, self._epoch = budget, seed, 0
        self._first = bins.fill(self._lengths, budget, random.Random(f"{seed}"))
        self._steps = -(-len(self._first) // self._world_size)
        if self._steps * self._world_size > len(self._lengths):
            raise ValueError(
                f"{len(self._lengths)} samples that fill {len(self._first)} batches cannot give "
                f"{self._world_size} ranks the same number of batches"
            )

    def set_epoch(self, epoch: int) -> None:
        """Says which epoch the next pass is."""
        self._epoch = epoch

    def __len__(self) -> int:
        return self._steps

    def __iter__(self) -> Iterator[list[int]]:
        # A generator, since a DataLoader with workers makes an iterator that it never starts.
        rows = self._of_all_ranks(self._epoch)
        self._epoch += 1
        yield from rows[self._rank :: self._world_size]

    def _of_all_ranks(self, epoch: int) -> list[list[int]]:
        """Returns this epoch's rows before they are dealt to the ranks."""
        chance, count = random.Random(f"{self._seed} {epoch}"), self._steps * self._world_size
        rows = bins.fill(self._lengths, self._budget, chance) if epoch else self._first
        rows = bins.spread(rows if len(rows) <= count else self._first, count)
        chance.shuffle(rows)
        return rows


class Collator:
    """Joins samples into one row of `input_ids`, `labels` and `position_ids`.

    A sample's labels default to its tokens. Positions that it has are kept, so rows may be joined
    again. Tokens that its `attention_mask` hides are dropped, and those outside its
    `completion_mask` or `assistant_masks` are not scored. Other fields are left out.
    """

    def __init__(self, budget: int | None = None, *, truncate: bool = False) -> None:
        global _has_collator
        _has_collator = True
        if truncate and budget is None:
            raise ValueError("truncate=True needs a budget")
        if budget is not None:
            _require_count(budget, "the budget")
        if "warpfit.auto" not in sys.modules or switch.is_off_by_environment():
            warnings.warn(_WITHOUT_WARPFIT, RuntimeWarning, stacklevel=2)
        self._budget, self._truncate = budget, truncate

    def __call__(self, samples: Sequence[Mapping[str, Any]]) -> dict[str, Tensor]:
        if not samples:
            raise ValueError("a batch needs at least one sample")
        parts = [self._fields(sample, index) for index, sample in enumerate(samples)]
        return {name: torch.cat([part[name] for part in parts])[None] for name in parts[0]}

    def _fields(self, sample: Mapping[str, Any], index: int) -> dict[str, Tensor]:
        tokens = torch.as_tensor(_ids_of(sample, index), dtype=torch.long)
        if tokens.dim() != 1:
            shape = list(tokens.shape)
            raise ValueError(f"sample {index} has input_ids of shape {shape}, not one row of ids")
        fields = {"input_ids": tokens, "labels": tokens}
        for name in ("labels", "position_ids", "attention_mask", *_SCORED):
            if sample.get(name) is not None:
                fields[name] = torch.as_tensor(sample[name], dtype=torch.long)
                if fields[name].shape != tokens.shape:
                    count = fields[name].numel()
                    raise ValueError(f"sample {index} has {len(tokens)} tokens but {count} {name}")
        for name in fields.keys() & _SCORED:
            fields["labels"] = fields["labels"].where(fields.pop(name) != 0, _IGNORED)
        is_real = fields.pop("attention_mask", torch.ones_like(tokens)) != 0
        length = int(is_real.sum())
        budget = max(length, 1) if self._budget is None else self._budget
        length = _fitted(length, budget, self._truncate, index)
        fields = {name: values[is_real][:length] for name, values in fields.items()}
        positions = fields.get("position_ids", torch.arange(length))
        fields["position_ids"] = positions - positions[0]
        fields["labels"][0] = _IGNORED  # The sample before this one must not predict it.
        return fields


class Dataset(data.Dataset[dict[str, Tensor]]):
    """Holds a dataset's packed rows, for loaders that choose the order and the rank themselves.

    Give it to Trainer with a batch size of 1. Its length is a multiple of `world_size`, so that no
    row has to be repeated. Without `lengths`, every sample is read once to find them.
    """

    def __init__(
        self,
        samples: Any,
        budget: int,
        *,
        lengths: Iterable[int] | None = None,
        truncate: bool = False,
        seed: int = 0,
        world_size: int | None = None,
    ) -> None:
        indices = range(len(samples))
        lengths = [_length(samples[i], i) for i in indices] if lengths is None else list(lengths)
        if len(lengths) != len(indices):
            raise ValueError(f"there are {len(lengths)} lengths for {len(indices)} samples")
        job = Sampler(lengths, budget, truncate=truncate, seed=seed, rank=0, world_size=world_size)
        self._rows = job._of_all_ranks(0)  # noqa: SLF001 (It is no part of the public class.)
        self._samples, self._collate = samples, Collator(budget, truncate=truncate)

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        batch = self._collate([self._samples[each] for each in self._rows[index]])
        return {name: row[0] for name, row in batch.items()}


def _ids_of(sample: Mapping[str, Any], index: int) -> Any:
    if not hasattr(sample, "keys") or "input_ids" not in sample:
        raise ValueError(f"sample {index} has no input_ids: each must be a dict from a tokenizer")
    return sample["input_ids"]


def _length(sample: Mapping[str, Any], index: int) -> int:
    ids, mask = _ids_of(sample, index), sample.get("attention_mask")
    return len(ids) if mask is None else int(torch.as_tensor(mask).count_nonzero())


def _require_count(value: object, what: str) -> None:
    if not isinstance(value, int | SupportsInt):
        raise ValueError(f"{what} is a {type(value).__name__}, but must be a number of tokens")


def _fitted(length: int, budget: int, truncate: bool, index: int) -> int:
    _require_count(length, f"the length of sample {index}")
    if budget < 1:
        raise ValueError(f"the budget is {budget}, but must be at least 1 token")
    if length < 1:
        raise ValueError(f"sample {index} has no tokens")
    if length > budget and not truncate:
        raise ValueError(
            f"sample {index} has {length} tokens, more than the budget of {budget}: "
            "raise the budget, or pass truncate=True"
        )
    return min(int(length), budget)


def _of_the_job(name: str, default: int) -> int:
    """torchrun's variables are there before the process group is."""
    if distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank() if name == "RANK" else distributed.get_world_size()
    return int(os.environ.get(name, default))


def may_be_packed(arguments: Mapping[str, Any]) -> bool:
    """Tells, without reading a tensor, whether a model's call may have a row from a `Collator`.

    Such a call stays out of compiled graphs, which cannot follow the samples' boundaries.
    """
    positions = arguments.get("position_ids")
    is_row = isinstance(positions, Tensor) and positions.dim() == 2 and positions.shape[1] > 1
    return _has_collator and is_row and arguments.get("attention_mask") is None
