"""The benchmark's model families, shrunk until a training step takes milliseconds."""

import importlib
import json
import re
from pathlib import Path

import pytest
import torch
import transformers

FAMILIES = ("qwen3-4b", "llama-3.1-8b", "mistral-7b", "phi-4-mini", "gemma-4-e4b")
VOCABULARY = 256
IS_VERSION_4 = transformers.__version__.startswith("4.")

_PUBLISHED = json.loads((Path(__file__).parents[2] / "benchmarks" / "models.json").read_text())
_SMALL = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
# Every kind of layer: sliding and full, each plain, storing its keys and values, and reusing them.
_SMALL_GEMMA = {
    "num_hidden_layers": 6,
    "layer_types": ["sliding_attention", "full_attention"] * 3,
    "num_kv_shared_layers": 2,
    "global_head_dim": 32,
    "sliding_window": 8,
    "hidden_size_per_layer_input": 16,
    "vocab_size_per_layer_input": VOCABULARY,
}


def config(family, **overrides):
    settings = _PUBLISHED[family] | _SMALL
    model_type = settings.pop("model_type")
    if model_type not in transformers.CONFIG_MAPPING:
        pytest.skip(f"Transformers {transformers.__version__} has no {model_type}")
    if model_type == "gemma4_text":
        settings |= _SMALL_GEMMA
    rope = dict(settings["rope_parameters"])
    if rope.get("rope_type") == "longrope":
        pairs = int(settings["head_dim"] * rope["partial_rotary_factor"]) // 2
        rope |= {name: rope[name][:pairs] for name in ("short_factor", "long_factor")}
    settings["rope_parameters"] = rope
    if IS_VERSION_4:
        settings = _in_version_4_terms(settings)
    return transformers.AutoConfig.for_model(model_type, **settings | overrides)


def model(family, device="cpu", dtype=torch.float32, *, attention="sdpa", seed=0, **overrides):
    """A causal LM in training mode. Its norm weights are random, so that losing one shows."""
    torch.manual_seed(seed)
    built = transformers.AutoModelForCausalLM.from_config(
        config(family, **overrides), attn_implementation=attention
    )
    with torch.no_grad():
        for parameter in built.parameters():
            if parameter.dim() == 1:
                parameter.add_(0.2 * torch.randn_like(parameter))
        # Unscaled scores of random weights saturate the softmax, which magnifies every rounding:
        # stock's own bfloat16 gradients are then a third off.
        for module in built.modules():
            if getattr(module, "scaling", None) == 1.0:
                module.q_norm.weight.mul_(module.head_dim**-0.5)
    return built.to(device, dtype).train()


def tokens(batch=2, length=13, device="cpu", seed=0):
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(3, VOCABULARY, (batch, length), generator=generator).to(device)


def _in_version_4_terms(settings):
    settings = dict(settings)
    rope = settings.pop("rope_parameters")
    for name in ("rope_theta", "partial_rotary_factor"):
        if name in rope:
            settings[name] = rope.pop(name)
    if rope["rope_type"] == "longrope":
        factors = {name: rope[name] for name in ("short_factor", "long_factor")}
        settings["rope_scaling"] = {"type": "longrope", **factors}
    elif rope != {"rope_type": "default"}:
        settings["rope_scaling"] = rope
    return settings


def qwen_with_vision(device):
    """A Qwen2-VL, whose token 250 stands for a patch of an image."""
    text = _SMALL | {
        "initializer_range": 0.1,
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]},
    }
    settings = transformers.Qwen2VLConfig(
        text_config=_in_version_4_terms(text) if IS_VERSION_4 else text,
        vision_config={
            "depth": 1,
            "embed_dim": 32,
            "hidden_size": 64,
            "patch_size": 4,
            "num_heads": 2,
        },
        image_token_id=250,
        video_token_id=251,
        vision_start_token_id=253,
    )
    torch.manual_seed(0)
    return transformers.Qwen2VLForConditionalGeneration(settings).to(device).train()


def vision_tower(model_type, device, dtype=torch.float32):
    """The tower of a Qwen2.5-VL or a Qwen3-VL, for patches of 96 values."""
    sizes = {"depth": 2, "hidden_size": 32, "intermediate_size": 64, "num_heads": 2}
    sizes |= {
        "patch_size": 4,
        "out_hidden_size": 32,
        "window_size": 16,
        "fullatt_block_indexes": [1],
    }
    config = transformers.AutoConfig.for_model(model_type, vision_config=sizes).vision_config
    module = importlib.import_module(type(config).__module__.replace("configuration", "modeling"))
    (tower,) = (x for name, x in vars(module).items() if re.search("Vision.*Model$", name))
    torch.manual_seed(0)
    return tower._from_config(config, attn_implementation="sdpa").to(device, dtype).train()


def gemma_with_vision(device):
    """Its token 250 stands for four patches of an image."""
    layers = {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"]}
    vision = {
        **{"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "head_dim": 16},
        **{"num_attention_heads": 2, "num_key_value_heads": 2},
        **{"patch_size": 4, "pooling_kernel_size": 2, "position_embedding_size": 16},
    }
    settings = transformers.Gemma4Config(
        text_config=config("gemma-4-e4b", num_kv_shared_layers=0, **layers),
        vision_config=vision,
        image_token_id=250,
    )
    torch.manual_seed(0)
    return transformers.Gemma4ForConditionalGeneration(settings).to(device).train()
