"""Lets a caller change in place a tensor that a program has saved for the backward pass.

Stock often saves only a wider copy, as a norm in bfloat16 does, and then allows `x += f(norm(x))`.
A program saves x itself. So a module's first step runs on copies, and shows which of its arguments
and results the caller writes to. Only those are copied from then on.
"""

import weakref
from typing import Any

from torch import Tensor, nn
from torch.multiprocessing.reductions import StorageWeakRef

from warpfit._compat import checkpoints
from warpfit._compat.tensors import VersionProbe


class _Trial:
    """Finds out whether the caller writes to one argument or result of one module."""

    def __init__(self) -> None:
        self.is_written: bool | None = None
        self._calls: list[tuple[VersionProbe, StorageWeakRef]] = []

    def watch(self, held: Tensor, saved: Tensor) -> None:
        self._calls.append((VersionProbe(held), StorageWeakRef(saved.untyped_storage())))

    def judge(self) -> None:
        """A write can do no more harm once autograd has let go of the saved tensor."""
        if any(probe.has_changed() for probe, _ in self._calls):
            self.is_written, self._calls = True, []
        elif any(saved.expired() for _, saved in self._calls):
            self.is_written, self._calls = False, []


class Copies:
    """Keeps the tensors that one program saves apart from those that its callers write to."""

    def __init__(self) -> None:
        self._trials: weakref.WeakKeyDictionary[Any, dict[str, _Trial]] = (
            weakref.WeakKeyDictionary()
        )

    def apart(self, args: tuple[Any, ...], name: str, x: Tensor, is_result: bool = False) -> Tensor:
        """Returns x or a copy: an argument for the program to read, or a result for the caller."""
        if x.is_inference():  # Autograd refuses to save it.
            return x.clone()
        owner = args[0] if args and isinstance(args[0], nn.Module) else self
        if (journal := checkpoints.journal()) is not None:  # Only the recomputation saves.
            place = self, id(owner), name
            if journal.is_replay:
                return x.clone() if journal.recall(place).has_changed() else x
            journal.note(place, VersionProbe(x))
            return x
        trials = self._trials.get(owner) or self._trials.setdefault(owner, {})
        trial = trials.get(name) or trials.setdefault(name, _Trial())
        if trial.is_written is None:
            trial.judge()
        if trial.is_written is False:
            return x
        copy = x.clone()
        if trial.is_written is None:
            trial.watch(*((copy, x) if is_result else (x, copy)))
        return copy
