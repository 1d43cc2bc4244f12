"""Loads the model in a Transformers folder, and invents inputs for it."""

from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

from warpfit._core.context import scoped
from warpfit._core.errors import ArgumentError, summary
from warpfit._hf.generate import patience


def has_weights(folder: Path) -> bool:
    """Tells whether the folder holds a checkpoint beside its config."""
    return any(folder.glob("*.safetensors")) or any(folder.glob("pytorch_model*.bin"))


def load(folder: Path, dtype: torch.dtype | None) -> Any:
    """Returns the model, with random weights if there are none. No code in the folder is run."""
    config = config_at(folder)
    is_causal = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    usual = transformers.AutoModelForCausalLM if is_causal else transformers.AutoModel
    cls: Any = getattr(transformers, (config.architectures or [""])[0], usual)
    dtype = dtype or config.dtype or torch.float32
    if has_weights(folder):
        return cls.from_pretrained(folder, dtype=dtype, local_files_only=True)
    return (usual.from_config(config) if cls is usual else cls(config)).to(dtype)


def causal_lm(path: Path, dtype: torch.dtype, device: str, attention: str) -> Any:
    """Returns the model on a device. If there are no weights, each call draws the same ones."""
    kind, settings = transformers.AutoModelForCausalLM, {"dtype": dtype, "trust_remote_code": False}
    if attention != "sdpa":  # That is the default of every model that has it.
        settings["attn_implementation"] = attention
    torch.manual_seed(0)
    if has_weights(path):
        return kind.from_pretrained(path, local_files_only=True, **settings).to(device)
    with torch.device(device):
        return kind.from_config(config_at(path), **settings)


def random_inputs(model: Any, batch: int, tokens: int) -> tuple[Tensor, dict[str, Any]] | None:
    """Returns pixels or token ids, and the keywords for them, unless the model needs others."""
    config, text = model.config, model.config.get_text_config()
    if model.main_input_name == "pixel_values":
        size = getattr(config, "image_size", 224)
        sides = (size, size) if isinstance(size, int) else size
        return torch.randn(batch, getattr(config, "num_channels", 3), *sides), {}
    if model.main_input_name != "input_ids" or config.is_encoder_decoder:
        return None
    no_cache = {"use_cache": False} if getattr(text, "use_cache", False) else {}
    return torch.randint(text.vocab_size, (batch, tokens)), no_cache


def on_meta(path: Path, dtype: str | None) -> Any:
    """Returns the model that a local config describes, with its tensors on the meta device."""
    try:
        config = config_at(path)
        chosen = getattr(torch, dtype) if dtype else config.dtype or torch.bfloat16
        with torch.device("meta"):
            return transformers.AutoModelForCausalLM.from_config(
                config, dtype=chosen, trust_remote_code=False
            )
    except Exception as error:  # A config's own checks raise errors of many kinds.
        raise ArgumentError(f"{path} is not the config of a causal LM: {summary(error)}") from error


def generate(model: Any, ids: Tensor) -> None:
    """Runs the prompt and one decoding step."""
    model.generation_config = transformers.GenerationConfig(max_new_tokens=2)
    with scoped(patience.is_waived, True):
        model.generate(ids, attention_mask=torch.ones_like(ids))


def config_at(path: Path) -> Any:
    """Reads a local config, or that of a local folder."""
    return transformers.AutoConfig.from_pretrained(
        path, local_files_only=True, trust_remote_code=False
    )
