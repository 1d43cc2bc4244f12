"""A full fine-tuning step in bf16 at batch 1, as Transformers' Trainer does it.

A step is forward with labels, backward, `clip_grad_norm_`, fused AdamW, `zero_grad` and
`loss.item()`. Its time is the median after three steps of warm-up, which follow any compiles in the
background. Processes of warpfit's have differed by up to 3%.

- warpfit is `import warpfit.auto` and nothing else, from an empty cache.
- torch.compile has each decoder layer and the loss, and at 512 tokens also runs with
  `reduce-overhead`.
- Liger is patched in before the model is built, with its plain cross-entropy on bf16 logits. Its
  RoPE is off for Phi and Gemma, whose forms it was not written for.
- Under a sliding window and on packed rows, each peer also tries flex attention. Gemma's heads of
  512, which have no window and are too wide for it, then stay on SDPA.
- On an 80 GB card every stack checkpoints the three largest models, which stock needs there.
"""

import collections
import itertools
import random
import statistics
from collections.abc import Iterator, Sequence
from functools import partial

import torch
from torch import Tensor
from transformers import DataCollatorWithFlattening

from benchmarks import machine, models, stacks
from benchmarks.harness import Harness, without_compiler_pool
from benchmarks.kernel_time import busy_microseconds, kernels_of
from benchmarks.machine import DEVICE, HAS_GPU
from benchmarks.rows import Row
from benchmarks.samples import packed_lengths
from warpfit._hf.bench.peers import COMPILE_MODES, has_window
from warpfit._hf.bench.training import Training

DENSE = ("qwen3-4b", "llama-3.1-8b", "mistral-7b", "phi-4-mini")
FAMILIES = (*DENSE, "gemma-4-e4b")

_LONG, _SHORT = 4096, 512
_PACKED_STEPS, _VARYING_STEPS = 9, 200


class _PackedTraining(Training):
    packing_seed = 100

    def inputs(self, ids: Tensor) -> dict[str, Tensor]:
        """Cuts the row into samples, differently at each step but alike for every stack."""
        samples = ids[0].split(packed_lengths(ids.shape[1], seed=self.packing_seed))
        self.packing_seed += 1
        batch = DataCollatorWithFlattening()([{"input_ids": each.tolist()} for each in samples])
        return {name: tensor.to(DEVICE) for name, tensor in batch.items()}


def _compile_peer(
    stack: str, name: str, tokens: int, attention: str, is_tiny: bool
) -> Iterator[Row]:
    """Fills Inductor's caches from a shallow model."""
    depth = models.fewest_layers(name)
    ids = torch.zeros(1, tokens, dtype=torch.long, device=DEVICE)
    model = stacks.build(stack, name, attention=attention, is_tiny=is_tiny, **depth)
    model(input_ids=ids, labels=ids, use_cache=False).loss.backward()
    return iter(())


def measure_steady(
    harness: Harness,
    stack: str,
    name: str,
    tokens: int,
    cache: str,
    attention: str = "sdpa",
    *,
    checkpointed: bool = False,
) -> Iterator[Row]:
    model = stacks.build(stack, name, attention=attention, is_tiny=harness.is_tiny)
    if checkpointed:
        model.gradient_checkpointing_enable()
    job = Training(model)
    warm_up = job.warm_up(tokens)
    machine.forget_peak()
    before = machine.millijoules()
    seconds = [job.step(tokens) for _ in range(20 if tokens == _SHORT else 7)]
    row = {
        "part": "checkpointed step" if checkpointed else "step",
        "model": name,
        "tokens": tokens,
        "stack": stack,
        "cache": cache,
        "attention": attention,
        "checkpointing": model.is_gradient_checkpointing,
        "ms": round(statistics.median(seconds) * 1e3, 1),
        **warm_up,
        "peak_gib": machine.peak_gib(),
        "mj_per_token": round((machine.millijoules() - before) / (len(seconds) * tokens), 1),
        "losses": [job.losses[0], job.losses[-1]],
        **stacks.counts(stack),
    }
    if HAS_GPU and (stack in stacks.OURS or harness.kernels):
        row |= profile(job, tokens, harness.kernels)
    yield row


def profile(job: Training, tokens: int, count: int) -> Row:
    """Last, since the profiler slows every launch after it."""
    kernels = kernels_of(lambda: job.step(tokens))
    totals: collections.Counter[str] = collections.Counter()
    for (start, end), name in kernels:
        totals[name] += end - start
    calls = collections.Counter(name for _, name in kernels)
    row: Row = {"gpu_ms": round(busy_microseconds(interval for interval, _ in kernels) / 1e3, 1)}
    if count:
        row["kernels"] = [
            (round(ns / 1e6, 2), calls[name], name[:160]) for name, ns in totals.most_common(count)
        ]
    return row


def _compile_packed(stack: str, name: str, attention: str, is_tiny: bool) -> Iterator[Row]:
    model = stacks.build(stack, name, attention=attention, is_tiny=is_tiny, num_hidden_layers=1)
    _PackedTraining(model).step(64 if is_tiny else _LONG)
    return iter(())


def _measure_packed(harness: Harness, stack: str, name: str, attention: str) -> Iterator[Row]:
    model = stacks.build(stack, name, attention=attention, is_tiny=harness.is_tiny)
    job, tokens = _PackedTraining(model), 64 if harness.is_tiny else _LONG
    job.warm_up(tokens)
    job.packing_seed = 0  # Some stacks have taken more steps than others.
    seconds = [job.step(tokens) for _ in range(_PACKED_STEPS)]
    yield {
        "part": "packed step",
        "model": name,
        "stack": stack,
        "attention": attention,
        "checkpointing": model.is_gradient_checkpointing,
        "ms": round(statistics.median(seconds) * 1e3, 1),
        "losses": [job.losses[0], job.losses[-1]],
        **stacks.counts(stack),
    }


def _measure_varying(stack: str, name: str, is_tiny: bool) -> Iterator[Row]:
    lengths = random.Random(0).sample(range(200, _LONG + 1), 4 if is_tiny else _VARYING_STEPS)
    job = Training(stacks.build(stack, name, varying=True, is_tiny=is_tiny))
    seconds = [job.step(tokens) for tokens in lengths]
    yield {
        "part": "varying",
        "model": name,
        "stack": stack,
        "steps": len(lengths),
        "tokens": sum(lengths),
        "seconds": round(sum(seconds), 1),
        "last_half_seconds": round(sum(seconds[len(seconds) // 2 :]), 1),
        "losses": [job.losses[0], job.losses[-1]],
        **stacks.counts(stack),
    }


def _run_steady(harness: Harness, names: Sequence[str], tokens: int, *others: str) -> None:
    """Times the usual stacks, and `others` too."""
    chosen = harness.stacks_among(*stacks.STACKS, *others)
    names = harness.cases_among(names)[: 1 if harness.is_tiny else None]
    models.import_code_of(names)
    without_compiler_pool()

    def attentions(stack: str, name: str) -> list[str]:
        tries_flex = (
            HAS_GPU and stack not in stacks.OURS and has_window(models.config_of(name), tokens)
        )
        return ["sdpa", *["flex_attention"] * tries_flex]

    compiles = [
        partial(_compile_peer, stack, name, tokens, attention, harness.is_tiny)
        for stack, name in itertools.product(chosen, names)
        for attention in attentions(stack, name)
        if stack in COMPILE_MODES or attention != "sdpa"
    ]
    # Side by side, since a steady step leaves compiling out.
    harness.run_together("torch.compile's compiles", compiles)
    for name in names:
        cache = harness.new_folder()
        for stack in chosen:
            states = ["cold"] if stack in stacks.OURS else ["warm"]
            if (stack, name, tokens) == ("warpfit", models.MAIN, _LONG):
                states.append("warm")
            for setting in itertools.product(states, attentions(stack, name)):
                job = partial(measure_steady, harness, stack, name, tokens, *setting)
                harness.run(
                    f"{name}, {stack}, {setting[1]}", job, **harness.settings_of(stack, cache)
                )


def run_families(harness: Harness) -> None:
    _run_steady(harness, FAMILIES, _LONG)


def run_short(harness: Harness) -> None:
    # A short step waits for the host, which is where CUDA Graphs help the peer.
    _run_steady(harness, [models.MAIN], _SHORT, "reduce-overhead")


def run_checkpointed(harness: Harness) -> None:
    models.import_code_of([models.MAIN])
    without_compiler_pool()
    for stack in harness.stacks_among(*stacks.STACKS):
        job = partial(measure_steady, harness, stack, models.MAIN, _LONG, "cold", checkpointed=True)
        harness.run(stack, job, WARPFIT_CACHE=harness.new_folder())


def run_packed(harness: Harness) -> None:
    names = harness.cases_among(DENSE)[: 1 if harness.is_tiny else None]
    models.import_code_of(names)
    without_compiler_pool()
    # SDPA gets a dense mask from Transformers. Flex attention has no backward pass on a CPU.
    rows = [
        (stack, name, attention)
        for name, stack in itertools.product(names, harness.stacks_among(*stacks.STACKS))
        for attention in ["sdpa", *["flex_attention"] * (HAS_GPU and stack not in stacks.OURS)]
    ]
    compiled = [x for x in rows if x[0] == "compile" or (x[0], x[2]) == ("stock", "flex_attention")]
    jobs = [partial(_compile_packed, *row, harness.is_tiny) for row in compiled]
    harness.run_together("the peers' compiles", jobs)
    for stack, name, attention in rows:
        job = partial(_measure_packed, harness, stack, name, attention)
        settings = harness.settings_of(stack, harness.new_folder())
        harness.run(f"{name}, {stack}, {attention}", job, **settings)


def run_varying(harness: Harness) -> None:
    models.import_code_of([models.MAIN])
    for stack in harness.stacks_among(*stacks.STACKS):
        job = partial(_measure_varying, stack, models.MAIN, harness.is_tiny)
        harness.run(stack, job, **harness.empty_caches())
