"""Encoders as classifiers: a call at batch 1, and a padded training step at batch 32.

They are the base sizes in bf16, on 128 tokens or an image of 224 pixels. Training has clipping and
fused AdamW, on rows of 64 to 128 tokens. torch.compile has the whole model, with `reduce-overhead`.
"""

import importlib
import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import transformers

from benchmarks import machine, stacks
from benchmarks.harness import Harness, Task, without_compiler_pool
from benchmarks.machine import DEVICE
from benchmarks.rows import Row
from benchmarks.turns import Turn
from warpfit._hf.bench.peers import COMPILE_MODES

# Their configs' defaults are the base sizes.
MODELS = ("bert", "modernbert", "vit")
BATCHES = {"inference": 1, "training": 32}
_TOKENS, _WARM_UPS, _CALLS = 128, 8, 30
_TINY = {"num_hidden_layers": 2, "hidden_size": 64, "num_attention_heads": 2, "image_size": 32}


def _build(harness: Harness, name: str) -> Any:
    is_vision = name == "vit"
    kind = transformers.AutoModelForSequenceClassification
    kind = transformers.AutoModelForImageClassification if is_vision else kind  # type: ignore[assignment]
    config = transformers.AutoConfig.for_model(name, **_TINY if harness.is_tiny else {})
    torch.manual_seed(0)
    with torch.device(DEVICE):
        return kind.from_config(config, attn_implementation="sdpa", dtype=torch.bfloat16)


def _inputs(model: Any, batch: int) -> dict[str, torch.Tensor]:
    """Rows have from half of the tokens to all, and the first has all."""
    if model.main_input_name == "pixel_values":
        side = model.config.image_size
        return {"pixel_values": torch.randn(batch, 3, side, side, device=DEVICE).bfloat16()}
    lengths = torch.linspace(_TOKENS, _TOKENS // 2, batch, device=DEVICE)[:, None]
    mask = (torch.arange(_TOKENS, device=DEVICE) < lengths).long()
    return {"input_ids": torch.randint_like(mask, 1000, 2000), "attention_mask": mask}


def _work(model: Any, use: str, stack: str) -> Callable[[], float]:
    inputs, call = _inputs(model.train(use == "training"), BATCHES[use]), model
    if stack in COMPILE_MODES:
        call = torch.compile(model, mode=COMPILE_MODES[stack], dynamic=False)
    labels = torch.arange(BATCHES[use], device=DEVICE) % 2
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=True)

    @torch.inference_mode()
    def infer() -> float:
        return float(call(**inputs).logits[0, 0])

    def train() -> float:
        loss = call(**inputs, labels=labels).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return float(loss.detach())

    return train if use == "training" else infer


def _measure(harness: Harness, stack: str, name: str, use: str, turn: Turn) -> Iterator[Row]:
    turn.reserve(4 if use == "training" else 1.5)
    if stack == "warpfit":
        importlib.import_module("warpfit.auto")
    work, seconds = _work(_build(harness, name), use, stack), []
    first = work()
    with turn.alone():  # Whether a layer is captured depends on how busy the GPU is.
        for _ in range(3 if harness.is_tiny else _WARM_UPS + _CALLS):
            start = time.perf_counter()
            work()
            machine.wait()
            seconds.append(time.perf_counter() - start)
    ms = round(statistics.median(seconds[-_CALLS:]) * 1e3, 3)
    row = {"part": "encoder", "model": name, "case": use, "stack": stack, "ms": ms, "first": first}
    yield row | stacks.counts(stack)


def run(harness: Harness) -> None:
    without_compiler_pool()
    environment = {"WARPFIT_CACHE": harness.new_folder()}
    harness.run_in_turns(
        [
            Task(
                f"{name}, {use}, {stack}", partial(_measure, harness, stack, name, use), environment
            )
            for stack in harness.stacks_among("reduce-overhead", "warpfit", "stock")
            for name in harness.cases_among(MODELS)
            for use in BATCHES
        ]
    )
