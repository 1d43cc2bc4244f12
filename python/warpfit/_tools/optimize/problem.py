"""Loads the model that is to be optimized, with a way to draw its inputs."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from warpfit._compat.pytree import tree_leaves, tree_map_only
from warpfit._core.errors import ArgumentError, Error, summary
from warpfit._core.reference_file import run_file

_CONVENTION = ("Model", "get_inputs", "get_init_inputs")


class Inputs(NamedTuple):
    """Holds the arguments of one call."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def mapped(self, change: Callable[[Tensor], Tensor]) -> "Inputs":
        return Inputs(*tree_map_only(Tensor, change, (self.args, self.kwargs)))

    def __str__(self) -> str:
        tensors = (each for each in tree_leaves(tuple(self)) if isinstance(each, Tensor))
        return ", ".join(f"{str(x.dtype).removeprefix('torch.')}{list(x.shape)}" for x in tensors)


@dataclass
class Problem:
    """Holds a model on its device, and draws inputs for it from a seed."""

    model: nn.Module
    device: torch.device
    dtype: torch.dtype | None  # for floating-point inputs, if it is not their own
    draw: Callable[[], Inputs]
    notes: list[str]

    def inputs(self, seed: int) -> Inputs:
        torch.manual_seed(seed)
        with blamed_on("making the inputs"):
            drawn = self.draw()
        return drawn.mapped(
            lambda x: x.detach().to(self.device, self.dtype if x.is_floating_point() else None)
        )


@contextlib.contextmanager
def blamed_on(activity: str) -> Iterator[None]:
    """Turns an exception of the user's own code into a message that says what was under way."""
    try:
        yield
    except Error:
        raise
    except Exception as error:
        raise ArgumentError(
            f"{activity} raised {type(error).__name__}: {summary(error)}"
        ) from error


def load(
    source: Path, device: torch.device, dtype: torch.dtype | None, shape: tuple[int, int]
) -> Problem:
    """Loads a file or a Transformers folder. `shape` is the batch and the tokens for a folder."""
    torch.manual_seed(0)
    if source.is_dir():
        return _from_folder(source, device, dtype, shape)
    model, draw = _from_file(source)
    return Problem(model.to(device=device, dtype=dtype), device, dtype, draw, [])


def _from_file(path: Path) -> tuple[nn.Module, Callable[[], Inputs]]:
    sys.path.insert(0, str(path.resolve().parent))  # As for a script.
    scope = run_file(path)
    if missing := [name for name in _CONVENTION if not callable(scope.get(name))]:
        raise ArgumentError(f"{path} must define {', '.join(_CONVENTION)}, but lacks {missing[0]}")
    with blamed_on("Model(*get_init_inputs())"):
        model = scope["Model"](*scope["get_init_inputs"]())
    if not isinstance(model, nn.Module):
        raise ArgumentError(f"Model is a {type(model).__name__}, not a torch.nn.Module")

    def draw() -> Inputs:
        if not isinstance(args := scope["get_inputs"](), list | tuple):
            raise ArgumentError(f"get_inputs() returns a {type(args).__name__}, not a list")
        return Inputs(tuple(args), {})

    return model, draw


def _from_folder(
    folder: Path, device: torch.device, dtype: torch.dtype | None, shape: tuple[int, int]
) -> Problem:
    if not (folder / "config.json").is_file():
        raise ArgumentError(f"{folder} has no config.json, so it is no Transformers model")
    with blamed_on(f"loading {folder}"):
        from warpfit._hf import folders

        model = folders.load(folder, dtype)

    def draw() -> Inputs:
        if (drawn := folders.random_inputs(model, *shape)) is None:
            raise ArgumentError(
                f"no inputs can be invented for a {type(model).__name__}: give a file with "
                f"{', '.join(_CONVENTION)}"
            )
        return Inputs(drawn[:1], drawn[1])

    dtype = dtype or next(model.parameters()).dtype
    problem = Problem(model.to(device).eval(), device, dtype, draw, [])
    if not folders.has_weights(folder):
        problem.notes.append("The folder has no weights, so the model has random ones.")
    return problem
