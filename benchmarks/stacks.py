"""A model under each way of speeding it up, each at its best settings."""

import importlib
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from benchmarks import models
from benchmarks.rows import Row

STACKS = ("stock", "liger", "compile", "warpfit")
# "libraries" is warpfit as on cards before Hopper, with GEMMs and attention on cuBLAS and cuDNN.
OURS = ("warpfit", "libraries")
# The stacks that are torch.compile, and their modes.
COMPILE_MODES = {"compile": "default", "reduce-overhead": "reduce-overhead"}
UNSLOTH_SETTINGS = dict.fromkeys(
    ("HF_HUB_OFFLINE", "UNSLOTH_DISABLE_STATISTICS", "UNSLOTH_FORCE_SINGLE_COMPILE_WORKER"), "1"
)

# On a smaller card stock cannot train these without gradient checkpointing, so every stack gets it.
_LARGE_MODELS = ("llama-3.1-8b", "mistral-7b", "gemma-4-e4b")
_LARGE_CARD = 100 << 30


def build(
    stack: str, name: str, *, varying: bool = False, may_checkpoint: bool = True, **overrides: Any
) -> Any:
    """`varying` says that the length will change at every step."""
    if stack in OURS:
        importlib.import_module("warpfit.auto")
    elif varying:
        # cuDNN builds a plan for each new length, which takes longer than the step.
        torch.backends.cuda.enable_cudnn_sdp(False)
    if stack == "liger":
        _patch_with_liger(models.DIMENSIONS[name]["model_type"])

    model = models.build(name, **overrides)
    is_large = may_checkpoint and name in _LARGE_MODELS
    if is_large and torch.cuda.get_device_properties(0).total_memory < _LARGE_CARD:
        model.gradient_checkpointing_enable()
    if stack == "liger":
        model.loss_function = _liger_loss
    if mode := COMPILE_MODES.get(stack):
        torch._dynamo.config.recompile_limit = 64
        for layer in model.model.layers:
            layer.compile(mode=mode, dynamic=varying)
        model.loss_function = torch.compile(model.loss_function, mode=mode, dynamic=varying)
    if stack == "reduce-overhead":
        # Each layer is a graph of its own, so none of them can tell where a step begins.
        model.register_forward_pre_hook(lambda *_: torch.compiler.cudagraph_mark_step_begin())
    return model


def is_compiling(stack: str) -> bool:
    """Tells whether kernels that will change the stack's speed are still on their way."""
    return stack in OURS and bool(importlib.import_module("warpfit._ops.contests").are_compiling())


def counts(stack: str) -> Row:
    """What shows that warpfit's kernels ran, and what they left to stock."""
    if stack not in OURS:
        return {}
    import warpfit
    from warpfit._core import ledger

    left = [f"{entry.subject}: {entry.detail}" for entry in ledger.entries() if not entry.replaced]
    return {"stats": {name: round(n, 2) for name, n in warpfit.stats().items()}, "left": left}


def _patch_with_liger(model_type: str) -> None:
    liger = importlib.import_module("liger_kernel.transformers.monkey_patch")
    if model_type == "olmoe":  # Liger has no patch for it, but its parts for Qwen3-MoE fit.
        code: Any = importlib.import_module("transformers.models.olmoe.modeling_olmoe")
        code.OlmoeExperts, code.OlmoeRMSNorm = liger.LigerExperts, liger.LigerRMSNorm
        code.apply_rotary_pos_emb = liger.liger_rotary_pos_emb
        return
    getattr(liger, f"apply_liger_kernel_to_{model_type}")(
        # Its RoPE cannot take Phi's partial rotation or Gemma 4's single tensor.
        rope=model_type not in ("phi3", "gemma4_text"),
        fused_linear_cross_entropy=False,
    )


def _liger_loss(logits: Tensor, labels: Tensor, vocab_size: int, **_: Any) -> Tensor:
    """Its plain cross-entropy on bf16 logits, which is faster than its fused head."""
    from liger_kernel.transformers.functional import liger_cross_entropy

    shifted = functional.pad(labels[:, 1:], (0, 1), value=-100)
    loss: Tensor = liger_cross_entropy(logits.view(-1, vocab_size), shifted.view(-1))
    return loss
