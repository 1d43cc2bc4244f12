"""Builds a causal LM from its config alone, and has it generate, for `warpfit prewarm`."""

from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

from warpfit._core.errors import ArgumentError, summary


def on_meta(path: Path, dtype: str | None) -> Any:
    """Returns the model that a local config describes, with its tensors on the meta device."""
    try:
        config = transformers.AutoConfig.from_pretrained(
            path, local_files_only=True, trust_remote_code=False
        )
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
    model.generate(ids, attention_mask=torch.ones_like(ids))
