"""Published model dimensions, with random weights."""

import importlib
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import tokenizers
import torch
import transformers
from safetensors.torch import save_file

from benchmarks.machine import DEVICE

DIMENSIONS: dict[str, dict[str, Any]] = json.loads(
    Path(__file__).with_name("models.json").read_text()
)

MAIN = "qwen3-4b"

_TINY = {"vocab_size": 256, "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2}
_TINY |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}
_TINY |= {"bos_token_id": 1, "eos_token_id": 2}
_TINY_HYBRID = {"layer_types": ["linear_attention", "full_attention"], "head_dim": 256}
_TINY_HYBRID |= {"linear_num_key_heads": 1, "linear_num_value_heads": 2}
_TINY_EXPERTS = {"num_experts": 16, "num_local_experts": 16, "num_experts_per_tok": 2}
_TINY_EXPERTS |= {"moe_intermediate_size": 32}
_TINY_GEMMA = {"global_head_dim": 32, "hidden_size_per_layer_input": 16}
_TINY_GEMMA |= {"vocab_size_per_layer_input": _TINY["vocab_size"]}


def fewest_layers(name: str) -> dict[str, Any]:
    """Returns the settings for a shallow model that has every kind of the full one's layers."""
    if "num_kv_shared_layers" not in DIMENSIONS[name]:
        return {"num_hidden_layers": 1}
    kinds = ["sliding_attention", "full_attention"] * 3
    return {"num_hidden_layers": len(kinds), "num_kv_shared_layers": 2, "layer_types": kinds}


def config_of(name: str, *, is_tiny: bool = False, **overrides: Any) -> Any:
    """Returns a model's configuration. Phi's cannot be made tiny."""
    settings = DIMENSIONS[name]
    if is_tiny:
        settings = settings | _TINY | (_TINY_HYBRID if "linear_num_key_heads" in settings else {})
        settings |= {key: size for key, size in _TINY_EXPERTS.items() if key in settings}
        if "num_kv_shared_layers" in settings:
            settings |= _TINY_GEMMA | fewest_layers(name)
    return transformers.AutoConfig.for_model(**settings | overrides)


def weights_gib(name: str) -> float:
    """Returns about the size of a dense model's weights in bf16."""
    config = config_of(name)
    heads = 2 * (config.num_attention_heads + config.num_key_value_heads) * config.head_dim
    layers = config.num_hidden_layers * (heads + 3 * config.intermediate_size)
    return float(2 * config.hidden_size * (layers + 2 * config.vocab_size) / 2**30)


def mixture_gib(name: str, layers: int | None = None) -> float:
    """Returns about the size of a mixture of experts' weights in bf16."""
    config = config_of(name)
    inner = getattr(config, "moe_intermediate_size", config.intermediate_size)
    layer = 3 * inner * config.num_local_experts + 5 * config.hidden_size
    rows = (layers or config.num_hidden_layers) * layer + 2 * config.vocab_size
    return float(2 * config.hidden_size * rows / 2**30)


def import_code_of(names: Iterable[str]) -> None:
    """Before forking, so that no child has to."""
    importlib.import_module("torch._dynamo")
    for name in names:
        module = type(config_of(name)).__module__
        importlib.import_module(module.replace("configuration_", "modeling_"))


def build(name: str, attention: str = "sdpa", **overrides: Any) -> Any:
    """Returns a bf16 causal LM in training mode. Every call gives the same weights."""
    torch.manual_seed(0)
    with torch.device(DEVICE):
        model = transformers.AutoModelForCausalLM.from_config(
            config_of(name, **overrides), attn_implementation=attention, dtype=torch.bfloat16
        )
    return model.train()


def saved(name: str, parent: Path, **overrides: Any) -> Path:
    """Returns a folder with the model, and with a tokenizer of a few words."""
    if not (folder := parent / name).exists():
        build(name, **overrides).save_pretrained(folder)
        _save_tokenizer(folder)
    return folder


def save_without_weights(name: str, folder: Path, **overrides: Any) -> None:
    """Saves only the last norm, so that loading makes the other weights on the device."""
    config = config_of(name, dtype=torch.bfloat16, **overrides)
    classes = transformers.models.auto.modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    config.architectures = [classes[config.model_type]]
    config.save_pretrained(folder)
    weights = {"model.norm.weight": torch.ones(config.hidden_size, dtype=torch.bfloat16)}
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    _save_tokenizer(folder)


def _save_tokenizer(folder: Path) -> None:
    words = tokenizers.models.WordLevel({"<pad>": 0, "<s>": 1, "</s>": 2}, "<pad>")
    tokens = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"}
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer(words), **tokens
    ).save_pretrained(folder)
