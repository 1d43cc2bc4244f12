"""Loads the model that is to be optimized, with a way to draw its inputs."""

import functools
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from warpfit._compat.pytree import tree_leaves, tree_map_only
from warpfit._core.errors import ArgumentError, blamed_on
from warpfit._core.reference_file import run_file
from warpfit._tools.accuracy import kind_of

_CONVENTION = ("Model", "get_inputs", "get_init_inputs")


class Inputs(NamedTuple):
    """Holds the arguments of one call."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def mapped(self, change: Callable[[Tensor], Tensor]) -> "Inputs":
        return Inputs(*tree_map_only(Tensor, change, (self.args, self.kwargs)))

    def given_to(self, run: Callable[..., Any]) -> Callable[[], Any]:
        return functools.partial(run, *self.args, **self.kwargs)

    def __str__(self) -> str:
        return ", ".join(kind_of(x) for x in tree_leaves(tuple(self)) if isinstance(x, Tensor))


class Function(nn.Module):
    """Makes a module of a function."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.function = function

    def forward(self, *args: Any) -> Any:
        return self.function(*args)


class Problem:
    """Holds a model on its device, and draws inputs for it from a seed."""

    model: nn.Module

    def __init__(
        self, source: Path, device: torch.device, dtype: torch.dtype | None, shape: tuple[int, int]
    ) -> None:
        """Loads a file or a Transformers folder. `shape` is a folder's batch and tokens."""
        self.device = device
        self.notes: list[str] = []
        self._dtype = dtype  # for floating-point inputs, if it is not their own
        torch.manual_seed(0)
        loaded = self._from_folder(source, shape) if source.is_dir() else self._from_file(source)
        self.model, self._draw = loaded

    def inputs(self, seed: int) -> Inputs:
        torch.manual_seed(seed)
        with blamed_on("making the inputs"):
            drawn = self._draw()
        return drawn.mapped(
            lambda x: x.detach().to(self.device, self._dtype if x.is_floating_point() else None)
        )

    def _from_file(self, path: Path) -> tuple[nn.Module, Callable[[], Inputs]]:
        sys.path.insert(0, str(path.resolve().parent))  # As for a script.
        scope = run_file(path)
        is_function = "Model" not in scope and "reference" in scope
        needed = ("reference", "get_inputs") if is_function else _CONVENTION
        if absent := [name for name in needed if not callable(scope.get(name))]:
            raise ArgumentError(f"{path} must define {', '.join(needed)}, but lacks {absent[0]}")
        with blamed_on("Model(*get_init_inputs())"):
            if is_function:
                model = Function(scope["reference"])
            else:
                model = scope["Model"](*scope["get_init_inputs"]())
        if not isinstance(model, nn.Module):
            raise ArgumentError(f"Model is a {type(model).__name__}, not a torch.nn.Module")

        def draw() -> Inputs:
            if not isinstance(args := scope["get_inputs"](), list | tuple):
                raise ArgumentError(f"get_inputs() returns a {type(args).__name__}, not a list")
            return Inputs(tuple(args), {})

        return model.to(device=self.device, dtype=self._dtype), draw

    def _from_folder(self, path: Path, shape: tuple[int, int]) -> tuple[Any, Callable[[], Inputs]]:
        if not (path / "config.json").is_file():
            raise ArgumentError(f"{path} has no config.json, so it is no Transformers model")
        with blamed_on(f"loading {path}"):
            from warpfit._hf import folders

            model = folders.load(path, self._dtype)

        def draw() -> Inputs:
            if (drawn := folders.random_inputs(model, *shape)) is None:
                raise ArgumentError(
                    f"no inputs can be invented for a {type(model).__name__}: give a file with "
                    f"{', '.join(_CONVENTION)}"
                )
            return Inputs(drawn[:1], drawn[1])

        self._dtype = self._dtype or next(model.parameters()).dtype
        if not folders.has_weights(path):
            self.notes.append("The folder has no weights, so the model has random ones.")
        return model.to(self.device).eval(), draw
