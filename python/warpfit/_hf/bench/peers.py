"""Builds a causal LM under each peer, at that peer's best settings."""

import importlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from warpfit._core.errors import ArgumentError

# The stacks that are torch.compile, and their modes.
COMPILE_MODES = {"compile": "default", "reduce-overhead": "reduce-overhead"}
_WIDEST_FLEX_HEAD = 256


def sped_up(stack: str, model_type: str, build: Callable[[], Any], *, varying: bool = False) -> Any:
    """Returns the model for training. `varying` says that its length will change at every step."""
    if stack == "liger":
        _patch_with_liger(model_type)
    model = build()
    if any(vars(each).get("head_dim", 0) > _WIDEST_FLEX_HEAD for each in model.modules()):
        _keep_wide_heads_on_sdpa()
    if stack == "liger":
        model.loss_function = _liger_loss
    if mode := COMPILE_MODES.get(stack):
        importlib.import_module("torch._dynamo").config.recompile_limit = 64
        lists = (each for each in model.modules() if isinstance(each, nn.ModuleList))
        for layer in max(lists, key=lambda each: sum(p.numel() for p in each.parameters())):
            layer.compile(mode=mode, dynamic=varying)
        model.loss_function = torch.compile(model.loss_function, mode=mode, dynamic=varying)
    if stack == "reduce-overhead":
        # Each layer is a graph of its own, so none of them can tell where a step begins.
        model.register_forward_pre_hook(lambda *_: torch.compiler.cudagraph_mark_step_begin())
    return model


def has_window(config: Any, tokens: int) -> bool:
    """Tells whether SDPA would get a dense mask, so that flex attention may be faster."""
    return (getattr(config.get_text_config(), "sliding_window", None) or tokens) < tokens


def by_unsloth(
    folder: Path, tokens: int, checkpointing: bool | str, lora: dict[str, Any], *, in_4_bits: bool
) -> Any:
    """Returns Unsloth's model with adapters. The folder must have weights and a tokenizer."""
    fast = importlib.import_module("unsloth").FastLanguageModel
    settings = {"max_seq_length": tokens, "use_gradient_checkpointing": checkpointing}
    model, _ = fast.from_pretrained(
        str(folder), dtype=torch.bfloat16, load_in_4bit=in_4_bits, **settings
    )
    projections = [f"{name}_proj" for name in ("q", "k", "v", "o", "gate", "up", "down")]
    return fast.get_peft_model(model, **lora, target_modules=projections, **settings)


def _keep_wide_heads_on_sdpa() -> None:
    """Has layers without a window use SDPA if flex attention's tiles would not fit shared memory.

    Gemma 4 has such layers. The timed batches are not padded, so those need no mask.
    """
    table = importlib.import_module("transformers.modeling_utils").ALL_ATTENTION_FUNCTIONS
    flex = importlib.import_module("transformers.integrations.flex_attention")
    by_sdpa, by_flex = table["sdpa"], flex.flex_attention_forward

    def attend(module: nn.Module, q: Tensor, k: Tensor, v: Tensor, mask: Any, **rest: Any) -> Any:
        if q.shape[-1] > _WIDEST_FLEX_HEAD and rest.get("sliding_window") is None:
            return by_sdpa(module, q, k, v, None, **rest)
        return by_flex(module, q, k, v, mask, **rest)

    table["flex_attention"] = attend


def _patch_with_liger(model_type: str) -> None:
    liger = importlib.import_module("liger_kernel.transformers.monkey_patch")
    if model_type == "olmoe":  # Liger has no patch for it, but its parts for Qwen3-MoE fit.
        code: Any = importlib.import_module("transformers.models.olmoe.modeling_olmoe")
        code.OlmoeExperts, code.OlmoeRMSNorm = liger.LigerExperts, liger.LigerRMSNorm
        code.apply_rotary_pos_emb = liger.liger_rotary_pos_emb
        return
    if (patch := getattr(liger, f"apply_liger_kernel_to_{model_type}", None)) is None:
        raise ArgumentError(f"Liger has no patch for {model_type}")
    # Its RoPE cannot take Phi's partial rotation or Gemma 4's single tensor.
    patch(rope=model_type not in ("phi3", "gemma4_text"), fused_linear_cross_entropy=False)


def _liger_loss(logits: Tensor, labels: Tensor, vocab_size: int, **_: Any) -> Tensor:
    """Its plain cross-entropy on bf16 logits, which is faster than its fused head."""
    from liger_kernel.transformers.functional import liger_cross_entropy

    shifted = functional.pad(labels[:, 1:], (0, 1), value=-100)
    loss: Tensor = liger_cross_entropy(logits.view(-1, vocab_size), shifted.view(-1))
    return loss
