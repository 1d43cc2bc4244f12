"""Describes what is timed, and under which stacks. It imports no library that a peer patches."""

from collections.abc import Iterator
from importlib.util import find_spec
from typing import NamedTuple

JOBS = ("full", "lora", "qlora", "generate")
STACKS = {
    "stock": "Stock",
    "liger": "Liger",
    "compile": "torch.compile",
    "reduce-overhead": "torch.compile, with CUDA Graphs",
    "unsloth": "Unsloth",
    "unsloth-offloaded": "Unsloth, offloading",
    "warpfit": "warpfit",
}
UNSLOTH_SETTINGS = dict.fromkeys(
    ("HF_HUB_OFFLINE", "UNSLOTH_DISABLE_STATISTICS", "UNSLOTH_FORCE_SINGLE_COMPILE_WORKER"), "1"
)
WITHOUT_CUDNN = "sdpa without cuDNN"


class Case(NamedTuple):
    """Is one job on one model."""

    model: str  # a folder or a config
    job: str
    device: str
    dtype: str
    batch: int
    tokens: int  # of a sequence or a prompt
    new_tokens: int
    checkpointing: bool


def stacks_for(case: Case) -> Iterator[str]:
    """Yields those that are installed, and that can do the job on its device."""
    is_training, has_gpu = case.job != "generate", case.device != "cpu"
    has_unsloth = has_gpu and "lora" in case.job and find_spec("unsloth") is not None
    applies = {
        "liger": has_gpu and is_training and find_spec("liger_kernel") is not None,
        # torch.compile's CUDA Graphs raise under checkpointing, and generate() always has them.
        "reduce-overhead": has_gpu and is_training and not case.checkpointing,
        "unsloth": has_unsloth,
        "unsloth-offloaded": has_unsloth and case.checkpointing,
    }
    return (stack for stack in STACKS if applies.get(stack, True))


def attentions_for(case: Case, stack: str, *, has_window: bool) -> list[str]:
    """Returns the settings to try for a stack. The fastest of them counts."""
    if case.device == "cpu" or case.job == "generate" or stack.startswith(("warpfit", "unsloth")):
        return ["sdpa"]
    return ["sdpa", WITHOUT_CUDNN, *["flex_attention"] * has_window]
