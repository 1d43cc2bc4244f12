"""Real tokens a second when fine-tuning Qwen3-4B on samples of unequal length.

Lengths are log-normal, with median 1500 and sigma 0.9, and are cut at 8192. The model trains on 32
samples twice, with checkpointing, and the second pass is timed. A step is two padded batches of 2
samples, or one packed row of up to 8192 tokens. The peers are set as for varying lengths. On
packed rows they have flex attention, which beats SDPA's dense mask even at half this length.
"""

import math
import random
import time
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import DataCollatorWithFlattening

from benchmarks import machine, models, stacks
from benchmarks.harness import Harness, Task
from benchmarks.rows import Row
from benchmarks.turns import Turn
from warpfit import pack

_BATCH, _ACCUMULATION = 2, 2
_SAMPLES, _MOST_GIB = 32, 60
_MEDIAN, _SIGMA, _BUDGET = 1500, 0.9, 8192

Step = list[dict[str, Tensor]]


def _lengths(count: int, budget: int) -> list[int]:
    chance, median = random.Random(0), _MEDIAN * budget / _BUDGET
    drawn = (chance.lognormvariate(math.log(median), _SIGMA) for _ in range(count))
    return [min(max(2, round(length)), budget) for length in drawn]


def _padded_steps(samples: list[Tensor]) -> list[Step]:
    def padded(rows: list[Tensor]) -> dict[str, Tensor]:
        labels = pad_sequence(rows, batch_first=True, padding_value=-100)
        return {"input_ids": labels.relu(), "attention_mask": labels.ge(0).long(), "labels": labels}

    batches = [padded(samples[at : at + _BATCH]) for at in range(0, len(samples), _BATCH)]
    return [batches[at : at + _ACCUMULATION] for at in range(0, len(batches), _ACCUMULATION)]


def _packed_steps(samples: list[Tensor], budget: int, stack: str) -> list[Step]:
    """One row a step, which holds about as many tokens as a padded step."""
    rows = pack.Sampler(map(len, samples), budget, rank=0, world_size=1)
    collate = pack.Collator() if stack == "warpfit" else DataCollatorWithFlattening()
    return [[collate([{"input_ids": samples[index].tolist()} for index in row])] for row in rows]


def _train(model: Any, optimizer: torch.optim.Optimizer, step: Step) -> float:
    total = torch.zeros((), device=model.device)
    for batch in step:
        inputs = {name: tensor.to(model.device) for name, tensor in batch.items()}
        loss = model(**inputs, use_cache=False).loss / len(step)
        loss.backward()
        total += loss.detach()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    return round(total.item(), 4)


def _measure(stack: str, batches: str, attention: str, is_tiny: bool, turn: Turn) -> Iterator[Row]:
    # warpfit times its kernels as it warms up, and so needs the card to itself.
    turn.reserve(machine.memory_gib() if stack == "warpfit" else _MOST_GIB)
    budget = 64 if is_tiny else _BUDGET
    model = stacks.build(stack, models.MAIN, varying=True, attention=attention, is_tiny=is_tiny)
    model.gradient_checkpointing_enable()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)
    lengths = _lengths(_SAMPLES, budget)
    generator = torch.Generator().manual_seed(len(lengths))
    samples = [torch.randint(model.config.vocab_size, (n,), generator=generator) for n in lengths]
    steps = _packed_steps(samples, budget, stack) if batches == "packed" else _padded_steps(samples)
    # A first pass over the same batches, so that no stack compiles or grows while it is timed.
    losses = [_train(model, optimizer, step) for step in steps]
    with turn.alone():
        start = time.perf_counter()
        losses += [_train(model, optimizer, step) for step in steps]
        seconds = time.perf_counter() - start
    yield {
        "part": "packing",
        "model": models.MAIN,
        "stack": stack,
        "batches": batches,
        "attention": attention,
        "steps": len(steps),
        "real_tokens": sum(lengths),
        "given_tokens": sum(batch["input_ids"].numel() for step in steps for batch in step),
        "tokens_per_s": round(sum(lengths) / seconds),
        "peak_gib": machine.peak_gib(),
        "losses": [losses[0], losses[-1]],
        **stacks.counts(stack),
    }


def _fill() -> Iterator[Row]:
    for count in (_SAMPLES, 1000, 100_000):
        lengths = _lengths(count, _BUDGET)
        rows = len(pack.Sampler(lengths, _BUDGET, rank=0, world_size=1))
        filled = round(sum(lengths) / (rows * _BUDGET), 4)
        yield {"part": "packing fill", "samples": count, "rows": rows, "filled": filled}


def run(harness: Harness) -> None:
    models.import_code_of([models.MAIN])
    environment, tasks = {"WARPFIT_CACHE": harness.new_folder()}, []
    for batches in harness.cases_among(["padded", "packed"]):
        for stack in harness.stacks_among(*stacks.STACKS):
            # Flex attention has no backward pass on a CPU.
            has_flex = batches == "packed" and machine.HAS_GPU and stack != "warpfit"
            way = stack, batches, "flex_attention" if has_flex else "sdpa"
            job = partial(_measure, *way, harness.is_tiny)
            tasks.append(Task(", ".join(way), job, environment))
    harness.run_in_turns(tasks)


def run_fill(harness: Harness) -> None:
    harness.run("fill", _fill)
