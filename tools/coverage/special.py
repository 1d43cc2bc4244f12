"""Settings for the types whose defaults are incomplete, or do not survive shrinking."""

from typing import Any

_HYBRID = ["linear_attention", "full_attention"] * 2
# Tying the shared block takes two layers that use it.
_ZAMBA = {"layers_block_type": ["linear_attention", "hybrid"] * 2, "use_mamba_kernels": False}
_ZAMBA |= {"attention_hidden_size": 128, "attention_head_dim": 32}
_GLOBAL_WIDTH = {"hidden_size_global": 128}
_INDEXER = {
    "indexer_n_heads": 2,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 16,
    "indexer_budget": 8,
    "indexer_compress_ratio": 2,
}

_SETTINGS: dict[str, dict[str, Any]] = {
    "bamba": {"attn_layer_indices": [1, 3]},
    "blt": {
        "use_cache": False,
        "encoder_hash_byte_group_vocab": 64,
        "encoder_config": _GLOBAL_WIDTH,
        "decoder_config": _GLOBAL_WIDTH,
        "global_config": {"hidden_size": 128, "head_dim": 32},
    },
    "cohere_compass_text": {
        "rope_parameters": {
            "full_attention": {
                "rope_type": "default",
                "rope_theta": 10000.0,
                "mrope_section": [3, 3, 2],
            }
        }
    },
    "dbrx": {"attn_config": {"clip_qkv": 8.0, "rope_theta": 10000.0}},
    "dots1": {"n_shared_experts": 1},
    "granitemoehybrid": {"layer_types": _HYBRID},
    "kimi_linear": {
        "layer_types": _HYBRID,
        "num_experts_per_token": 2,
        "linear_head_dim": 16,
        "linear_num_heads": 4,
    },
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "mimo_v2_flash": {"num_key_value_heads": 2, "head_dim": 24},
    "qwen4_exp": {"text_config": _INDEXER},
    "qwen4_exp_text": _INDEXER,
    "reformer": {
        "axial_pos_embds": False,
        # It seeds its hashes and its dropout afresh at every step.
        "hash_seed": 0,
        "hidden_dropout_prob": 0.0,
        "local_attention_probs_dropout_prob": 0.0,
    },
    "xlstm": {"embedding_dim": 64, "num_blocks": 4, "qk_dim_factor": 1.0, "use_cache": False},
    "xmod": {"default_language": "en_XX"},
    "zamba": _ZAMBA | {"mamba_dt_rank": 4},
    "zamba2": _ZAMBA | {"mamba_headdim": 16, "hybrid_layer_ids": [1, 3]},
}


def _merged(settings: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    return settings | {
        name: _merged(settings.get(name, {}), value) if isinstance(value, dict) else value
        for name, value in changes.items()
    }


def with_special_settings(model_type: str, settings: dict[str, Any]) -> dict[str, Any]:
    return _merged(settings, _SETTINGS.get(model_type, {}))
