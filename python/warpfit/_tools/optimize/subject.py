"""The model that is to be optimized, and a way to draw its inputs."""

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
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def mapped(self, change: Callable[[Tensor], Tensor]) -> "Inputs":
        return Inputs(*tree_map_only(Tensor, change, (self.args, self.kwargs)))

    def __str__(self) -> str:
        tensors = (each for each in tree_leaves(tuple(self)) if isinstance(each, Tensor))
        return ", ".join(f"{str(x.dtype).removeprefix('torch.')}{list(x.shape)}" for x in tensors)


@dataclass
class Subject:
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
    """For the user's own code."""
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
) -> Subject:
    """`shape` is the batch and the tokens of a Transformers model's input."""
    torch.manual_seed(0)
    notes: list[str] = []
    if source.is_dir():
        model, draw = _from_folder(source, dtype, shape, notes)
        dtype = dtype or next(model.parameters()).dtype
        return Subject(model.to(device).eval(), device, dtype, draw, notes)
    model, draw = _from_file(source)
    return Subject(model.to(device=device, dtype=dtype), device, dtype, draw, notes)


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
    folder: Path, dtype: torch.dtype | None, shape: tuple[int, int], notes: list[str]
) -> tuple[nn.Module, Callable[[], Inputs]]:
    if not (folder / "config.json").is_file():
        raise ArgumentError(f"{folder} has no config.json, so it is no Transformers model")
    with blamed_on(f"loading {folder}"):
        import transformers

        config = transformers.AutoConfig.from_pretrained(
            folder, local_files_only=True, trust_remote_code=False
        )
        is_causal = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
        usual = transformers.AutoModelForCausalLM if is_causal else transformers.AutoModel
        cls: Any = getattr(transformers, (config.architectures or [""])[0], usual)
        dtype = dtype or config.dtype or torch.float32
        if any(folder.glob("*.safetensors")) or any(folder.glob("pytorch_model*.bin")):
            model = cls.from_pretrained(folder, dtype=dtype, local_files_only=True)
        else:
            notes.append("The folder has no weights, so the model has random ones.")
            model = (usual.from_config(config) if cls is usual else cls(config)).to(dtype)
    text, (batch, tokens) = config.get_text_config(), shape

    def draw() -> Inputs:
        if model.main_input_name == "pixel_values":
            size = getattr(config, "image_size", 224)
            sides = (size, size) if isinstance(size, int) else size
            return Inputs((torch.randn(batch, getattr(config, "num_channels", 3), *sides),), {})
        if model.main_input_name != "input_ids" or config.is_encoder_decoder:
            raise ArgumentError(
                f"no inputs can be invented for a {type(model).__name__}: give a file with "
                f"{', '.join(_CONVENTION)}"
            )
        no_cache = {"use_cache": False} if getattr(text, "use_cache", False) else {}
        return Inputs((torch.randint(text.vocab_size, (batch, tokens)),), no_cache)

    return model, draw
