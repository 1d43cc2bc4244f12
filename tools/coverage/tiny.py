"""A small model of any type, found by shrinking its default configuration."""

import copy
import re
from collections.abc import Iterator
from typing import Any

import torch
import transformers

from tools.coverage.special import with_special_settings

Step = tuple[torch.Tensor, dict[str, torch.Tensor]]  # A loss, and the parameters' gradients.

_MOST_PARAMETERS = 60_000_000
_VOCABULARY = 256

_SMALL = {
    _VOCABULARY: "vocab_size vocab_size_per_layer_input decoder_vocab_size",
    128: "intermediate_size ffn_dim ffn_hidden_size n_inner d_ff dff decoder_ffn_dim "
    "encoder_ffn_dim intermediate_size_mlp dense_intermediate_size dim_ff",
    64: "hidden_size d_model n_embd embed_dim emb_dim word_embed_proj_dim embedding_size "
    "lru_width attention_hidden_size input_embedding_size output_embedding_size",
    32: "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size "
    "expert_ffn_hidden_size moe_shared_expert_intermediate_size q_lora_rank kv_lora_rank",
    16: "head_dim global_head_dim kv_channels d_head v_head_dim hidden_size_per_layer_input "
    "linear_key_head_dim linear_value_head_dim mamba_d_state state_size "
    "mamba_chunk_size chunk_size",
    8: "qk_rope_head_dim qk_nope_head_dim rotary_dim",
    4: "num_attention_heads n_head n_heads num_heads attention_heads decoder_attention_heads "
    "encoder_attention_heads num_key_value_heads num_experts num_local_experts n_routed_experts "
    "moe_num_experts linear_num_key_heads linear_num_value_heads mamba_n_heads mamba_num_heads",
    2: "num_experts_per_tok moe_topk moe_k top_k_experts",
    1: "n_group topk_group n_groups mamba_n_groups first_k_dense_replace",
}
_SIZES = {name: size for size, names in _SMALL.items() for name in names.split()}
_DEPTHS = ("num_hidden_layers", "num_layers", "n_layer", "n_layers", "decoder_layers")
_DEPTH = 4
_OFTEN_UNSET = ("num_key_value_heads", "num_experts_per_tok", "n_routed_experts")
_BOOKKEEPING = ("_name_or_path", "output_attentions")  # Some configurations refuse them back.


def _shrunk(settings: dict[str, Any], keep: tuple[str, ...]) -> dict[str, Any]:
    """A configuration's settings with small sizes, but for those in `keep`."""
    depth = next((settings[name] for name in _DEPTHS if settings.get(name)), None)
    small: dict[str, Any] = {}
    for name, value in settings.items():
        if name in _BOOKKEEPING:
            continue
        if name in keep:
            pass
        elif isinstance(value, dict) and "model_type" in value:
            value = _shrunk(value, keep)
        elif name in _SIZES and (value if type(value) is int else name in _OFTEN_UNSET):
            value = _SIZES[name]
        elif type(value) is int and name in (*_DEPTHS, "encoder_layers") and "depth" not in keep:
            value = min(value, _DEPTH)
        elif name == "is_decoder":
            value = True
        elif isinstance(value, list) and len(value) == depth and "depth" not in keep:
            value = [*value[: _DEPTH - 1], value[-1]][:depth]
        elif name.endswith("_token_id") and type(value) is int and value >= _VOCABULARY:
            value = 2
        elif name == "num_kv_shared_layers" and "depth" not in keep:
            value = 0
        small[name] = value
    return small


def _attempts(model_type: str) -> Iterator[dict[str, Any]]:
    """Sizes constrain each other in ways that differ by type, so there are several attempts."""
    published = transformers.CONFIG_MAPPING[model_type]().to_dict()
    heads = ("head_dim", "qk_rope_head_dim", "qk_nope_head_dim", "v_head_dim")
    changes: list[dict[str, Any]] = [
        {},
        {"head_dim": 8},
        {"head_dim": 32},
        {"mamba_d_head": 32},
        {"mamba_d_head": 32, "mamba_d_ssm": 128},
        {"num_experts_per_tok": 1},
        {"encoder_layers": _DEPTH},
    ]
    for keep in ((), heads, ("depth",)):
        for change in changes:
            settings = _shrunk(copy.deepcopy(published), keep)
            if change.keys() <= settings.keys():
                for derived in ("qk_head_dim", "per_layer_config"):
                    settings.pop(derived, None)
                yield with_special_settings(model_type, settings | change)


def _without_noise(settings: dict[str, Any]) -> dict[str, Any]:
    quiet = dict(settings)
    for name, value in settings.items():
        if isinstance(value, dict):
            quiet[name] = _without_noise(value)
        elif type(value) is float and re.search("drop|jitter", str(name)):
            quiet[name] = 0.0
    return quiet


def step(model: Any, tokens: torch.Tensor, **inputs: torch.Tensor) -> Step:
    torch.manual_seed(0)  # Dropout must draw the same numbers.
    model.zero_grad()
    return backward(model, model(input_ids=tokens, **{"labels": tokens} | inputs).loss)


def backward(model: Any, loss: torch.Tensor) -> Step:
    loss.backward()
    gradients = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    return loss.detach(), gradients


def tiny_model(model_type: str, tokens: torch.Tensor, *, is_random: bool = True) -> Any:
    first_error: Exception | None = None
    for settings in _attempts(model_type):
        try:
            settings = settings if is_random else _without_noise(settings)
            config = transformers.CONFIG_MAPPING[model_type].from_dict(settings)
            with torch.device("meta"):
                outline = transformers.AutoModelForCausalLM.from_config(copy.deepcopy(config))
            if sum(p.numel() for p in outline.parameters()) > _MOST_PARAMETERS:
                raise MemoryError("it stays too large")
            torch.manual_seed(0)
            model = transformers.AutoModelForCausalLM.from_config(config).float().train()
            with torch.no_grad():
                for parameter in model.parameters():
                    if parameter.dim() == 1:  # A norm's weight of all ones would hide its loss.
                        size = min(parameter.abs().max().item() or 1, 1)
                        parameter.add_(0.2 * size * torch.randn_like(parameter))
            loss, gradients = step(model.to(tokens.device), tokens)
            if not all(each.isfinite().all() for each in (loss, *gradients.values())):
                raise FloatingPointError("stock's loss or gradients are not finite")
        except Exception as error:
            first_error = first_error or error
        else:
            return model
    assert first_error is not None
    raise first_error
