"""A mixture of experts under each stack, with the same weights and at the stack's best settings."""

import importlib
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils import parametrize

from benchmarks import models, routing, stacks
from benchmarks.harness import Harness, Task
from benchmarks.machine import DEVICE
from benchmarks.rows import Row
from benchmarks.turns import Turn
from warpfit._tools.bench.case import UNSLOTH_SETTINGS

QWEN, OLMOE, GPT_OSS = "qwen3-30b-a3b", "olmoe-1b-7b", "gpt-oss-20b"

_LORA = {
    "r": 16,
    "lora_alpha": 16,
    "target_modules": ["q_proj", "k_proj", "v_proj", "o_proj"],
    "target_parameters": ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"],
}
_LONGEST = 4096


class Variant(NamedTuple):
    """Is a stack with one of its settings, of which the fastest counts."""

    stack: str
    setting: str = ""  # "flex" for that attention, or "grouped_mm" for those experts in decoding

    def __str__(self) -> str:
        return ", ".join(filter(None, self))


def build(harness: Harness, variant: Variant, name: str, use: str, **overrides: Any) -> Any:
    """Returns the model in training mode. For the use "LoRA" it has adapters and checkpoints."""
    overrides["is_tiny"] = harness.is_tiny
    if variant.stack == "unsloth":
        return _by_unsloth(Path(harness.new_folder()), name, use, **overrides)
    usual = "eager" if name == GPT_OSS else "sdpa"  # SDPA has no sinks.
    attention = "flex_attention" if variant.setting == "flex" else usual
    model = stacks.build(variant.stack, name, attention=attention, **overrides)
    if variant.stack == "eager-experts":
        model.set_experts_implementation("eager")
    routing.fill(model)
    if use != "LoRA":
        return model
    peft = importlib.import_module("peft")
    model.gradient_checkpointing_enable({"use_reentrant": False})
    with torch.device(DEVICE):  # The experts' adapters take seconds to draw on the host.
        return peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", **_LORA)).train()


def compile_experts_apart() -> None:
    """Keeps torch.compile from compiling experts with adapters again at every call.

    PEFT gives their module a new class each time. So its wrapper runs eagerly, and the compiled
    experts get the summed weights on a module of the first class.
    """
    moe = importlib.import_module("transformers.integrations.moe")
    wrapper = importlib.import_module("peft.tuners.lora.layer").ParamWrapper
    compiled = torch.compile(moe.grouped_mm_experts_forward, dynamic=False)

    def forward(experts: Any, *inputs: Tensor) -> Any:
        plain: Any = object.__new__(parametrize.type_before_parametrizations(experts))
        summed = {name: getattr(experts, name) for name in experts.parametrizations}
        vars(plain).update(vars(experts) | summed)
        return compiled(plain, *inputs)

    wrapper.forward = torch.compiler.disable(wrapper.forward)
    moe.ALL_EXPERTS_FUNCTIONS["grouped_mm"] = forward


def task(
    harness: Harness, subject: object, variant: Variant, job: Callable[[Turn], Iterable[Row]]
) -> Task:
    """Gives the job its stack's environment. warpfit's cache is the caller's, or the run's own."""
    environment = {"WARPFIT_CACHE": os.environ.get("WARPFIT_CACHE", str(harness.scratch / "cache"))}
    if variant.stack != "unsloth":
        return Task(f"{subject}, {variant}", job, environment)
    # It writes modules for the model, which those beside it would overwrite.
    own = {"UNSLOTH_COMPILE_LOCATION": harness.new_folder(), "UNSLOTH_WARN_UNINITIALIZED": "0"}
    own["UNSLOTH_COMPILE_DECODE"] = "1"  # CUDA Graphs for gpt-oss, which are off by default.
    return Task(f"{subject}, {variant}", job, UNSLOTH_SETTINGS | own, "unsloth")


def _by_unsloth(folder: Path, name: str, use: str, **overrides: Any) -> Any:
    fast = importlib.import_module("unsloth").FastLanguageModel
    models.save_without_weights(name, folder, **overrides)
    settings = {"max_seq_length": _LONGEST, "use_gradient_checkpointing": use == "LoRA"}
    model, _ = fast.from_pretrained(
        str(folder),
        dtype=torch.bfloat16,
        load_in_4bit=False,
        full_finetuning=use not in ("LoRA", "generate"),
        # Both of its own choices go by the free memory, which depends on the other processes.
        device_map={"": 0},
        offload_embedding=False,
        **settings,
    )
    routing.fill(model)
    return (fast.get_peft_model(model, **_LORA, **settings) if use == "LoRA" else model).train()
