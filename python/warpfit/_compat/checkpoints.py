"""Makes a checkpoint's recomputation take the path that its forward pass took.

`torch.utils.checkpoint` requires both to save the same tensors, and a program saves other ones than
stock does. In between, `warpfit.disabled()` may end, or a hook may come or go. The reentrant kind
saves nothing in its first pass, but both must still draw the same dropout masks.
"""

import sys
import weakref
from collections import Counter, defaultdict
from collections.abc import Hashable
from typing import Any

import torch
from torch.autograd.function import BackwardCFunction

from warpfit._compat import modes
from warpfit._core import switch

_ATTRIBUTE = "_warpfit_journal"
_SWITCH = "switch"
FIRST_CALLS = "first calls"  # Among reentrant notes: how often `note_first_call` has run.


class Journal:
    """Keeps the choices of a forward pass, as that pass or a recomputation sees them."""

    def __init__(self, choices: defaultdict[Hashable, list[Any]], is_replay: bool) -> None:
        self._choices, self.is_replay = choices, is_replay
        self._recalled: Counter[Hashable] = Counter()

    def note(self, place: Hashable, choice: Any) -> None:
        """Adds a choice that the forward pass has made at this place."""
        self._choices[place].append(choice)

    def recall(self, place: Hashable) -> Any:
        """Returns the next choice that was noted at this place, or None if there is no other."""
        choices, index = self._choices[place], self._recalled[place]
        self._recalled[place] += 1
        return choices[index] if index < len(choices) else None


def journal() -> Journal | None:
    """Returns the running checkpoint's journal. The reentrant kind has only notes."""
    if (hooks := modes.saved_tensors_hooks(True)) is None:
        return None
    pack = hooks[0]
    if getattr(pack, "__module__", None) != "torch.utils.checkpoint":
        return None
    if _ATTRIBUTE not in vars(pack):
        setattr(pack, _ATTRIBUTE, _new_journal(pack))
    found: Journal | None = getattr(pack, _ATTRIBUTE)
    return found


def reentrant_notes() -> tuple[dict[Hashable, Any], bool] | None:
    """Returns the notes of the running autograd function, and whether this is its backward pass."""
    if torch.is_grad_enabled():
        notes = getattr(torch._C._current_autograd_node(), _ATTRIBUTE, None)
        return None if notes is None else (notes, True)
    # A function's forward pass turns off both modes of differentiation, as only inference does too.
    if torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled():
        return None
    frame: Any = sys._getframe()
    while frame := frame.f_back:
        if frame.f_code.co_name == "forward" and frame.f_code.co_varnames[:1] == ("ctx",):
            ctx = frame.f_locals["ctx"]
            if isinstance(ctx, BackwardCFunction):
                return vars(ctx).setdefault(_ATTRIBUTE, {}), False
    return None


def note_first_call() -> None:
    """Notes that a module is left to stock only because this is its first call."""
    if (reentrant := reentrant_notes()) is not None:
        reentrant[0][FIRST_CALLS] = reentrant[0].get(FIRST_CALLS, 0) + 1


def is_enabled() -> bool:
    """Tells whether warpfit is on or, in a recomputation, was on in the forward pass."""
    if (running := journal()) is None:
        return switch.enabled()
    if running.is_replay:
        return bool(running.recall(_SWITCH))
    running.note(_SWITCH, is_on := switch.enabled())
    return is_on


def _new_journal(pack: Any) -> Journal | None:
    """Each pass has its own hook, which holds the checkpoint's frame: weakly, if it replays."""
    for cell in getattr(pack, "__wrapped__", pack).__closure__ or ():
        is_weak = isinstance(cell.cell_contents, weakref.ref)
        frame = cell.cell_contents() if is_weak else cell.cell_contents
        if hasattr(frame, "recompute_fn"):
            return Journal(vars(frame).setdefault(_ATTRIBUTE, defaultdict(list)), is_weak)
    return None
