"""Lets a caller change in place a tensor that a program has saved for the backward pass.

Stock often saves only a wider copy, as a norm in bfloat16 does, and then allows `x += f(norm(x))`.
A program saves x as it is, so it must not share x with a caller, who may write in any step.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from warpfit._compat import checkpoints
from warpfit._compat.tensors import VersionProbe


def apart(program: object, args: tuple[Any, ...], name: str, x: Tensor) -> Tensor:
    """Returns an argument for the program to read, or a saved result for its caller.

    That is a copy, except under a checkpoint. There only the recomputation saves, and the forward
    pass has shown by then whether the caller writes.
    """
    if x.is_inference() or (journal := checkpoints.journal()) is None:
        return x.clone()
    module = args[0] if args and isinstance(args[0], nn.Module) else None
    place = program, id(module), name
    if journal.is_replay:
        return x.clone() if journal.recall(place).has_changed() else x
    journal.note(place, VersionProbe(x))
    return x


def each_apart(
    program: object, args: tuple[Any, ...], places: Sequence[int], values: Sequence[Any]
) -> list[Any]:
    """Returns the values, with those at these places set `apart`."""
    own = list(values)
    for place in places:
        own[place] = apart(program, args, str(place), own[place])
    return own
