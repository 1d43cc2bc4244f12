"""Greedy generate() of whole mixtures of experts, against the bytes that its tokens need.

It is timed as for dense models, with even routing and different prompts. A token needs the weights
outside the experts and the embedding, and once each expert that any row chose. The KV cache is not
counted. The peers' layers share one layer's experts, and they also run with `grouped_mm` kept.
"""

import contextlib
import importlib
from collections.abc import Iterator
from functools import partial

from benchmarks import decoding, expert_stacks, machine, models, routing, stacks
from benchmarks.decoding import BATCHES, Generation
from benchmarks.expert_stacks import GPT_OSS, QWEN, Variant
from benchmarks.harness import Harness, Task, without_compiler_pool
from benchmarks.rows import Row
from benchmarks.turns import Turn

_PEERS = (
    Variant("compile"),
    Variant("compile", "grouped_mm"),
    Variant("unsloth"),
    Variant("stock"),
    Variant("stock", "grouped_mm"),
    Variant("eager-experts"),
)
_COMPILERS = ("compile", "unsloth")
_SHARED_GIB = 9
_COMPILED_TOKENS, _EAGER_TOKENS = 32, 16


def _timed(job: Generation, variant: Variant, batch: int) -> Row:
    ms = round(job.token_seconds(batch) * 1e3, 3)
    return {
        "part": "expert decode",
        "model": job.name,
        "batch": batch,
        "ms": ms,
    } | variant._asdict()


def _needs(job: Generation, batch: int) -> Row:
    """Counts what the timed steps must read, by passing their tokens through stock's routers."""
    ids, steps = job.generate(batch, job.new_tokens)[:, :-1], job.new_tokens - 1
    chosen = routing.choices(job.model, partial(job.model.model, ids, use_cache=False))
    read = routing.distinct_experts(chosen, batch, steps)
    experts = sum(p.nbytes for name, p in job.model.named_parameters() if ".experts." in name)
    unread = experts * (1 - read / chosen[0].shape[1])
    return {
        "experts_read": round(read, 2),
        "distinct_tokens": [len(ids[:, -steps:].unique()), batch * steps],
        "mb": round((decoding.weight_bytes(job.model) - unread) / 1e6, 3),
    }


def _measure_ours(harness: Harness, name: str, turn: Turn) -> Iterator[Row]:
    turn.reserve(machine.memory_gib())
    model = expert_stacks.build(harness, variant := Variant("warpfit"), name, "generate")
    job, rows = Generation(harness, variant.stack, name, model), list[Row]()
    for batch in BATCHES:
        first_call = {"first_call_s": round(job.seconds(batch, job.new_tokens), 2)}
        rows.append(_timed(job, variant, batch) | first_call | stacks.counts(variant.stack))
    limit = {"limit_gb_per_s": decoding.gigabytes_per_second(harness)}
    for row in rows if harness.kernels else ():
        row |= decoding.profile(partial(job.generate, row["batch"]), harness.kernels)
    for row in rows:  # Last, since hooks would change how the layers run.
        yield row | limit | _needs(job, row["batch"])


def _measure_peer(
    harness: Harness, variant: Variant, name: str, batches: tuple[int, ...], turn: Turn
) -> Iterator[Row]:
    is_compiled = variant.stack == "compile"
    turn.reserve(models.mixture_gib(name) + 3)
    # generate() compiles the whole step itself.
    built = Variant("stock") if is_compiled else variant
    model = expert_stacks.build(harness, built, name, "generate")
    decoding.share_weights_between_layers(model, ".experts.")
    turn.reserve(_SHARED_GIB)
    if variant.setting == "grouped_mm":  # Transformers would change to batched_mm.
        model._optimize_model_for_decode = contextlib.nullcontext
    if variant.stack == "unsloth":
        importlib.import_module("unsloth").FastLanguageModel.for_inference(model)
    tokens = _COMPILED_TOKENS if is_compiled else _EAGER_TOKENS
    job = Generation(harness, variant.stack, name, model, tokens)
    # With a sliding cache every length has a graph, which the second whole call records.
    warm_up = (job.new_tokens, 1, job.new_tokens) if variant.stack in _COMPILERS else (2,)
    for batch in batches:
        for length in warm_up:
            job.seconds(batch, length)
        with turn.alone():
            row = _timed(job, variant, batch)
        yield row


def _peers(harness: Harness, names: list[str]) -> Iterator[Task]:
    for variant in (each for each in _PEERS if each.stack in harness.stacks):
        # A batch takes minutes to compile, so each has a process.
        groups = [(batch,) for batch in BATCHES] if variant.stack in _COMPILERS else [BATCHES]
        for name in names:
            for batches in groups:
                job = partial(_measure_peer, harness, variant, name, batches)
                yield expert_stacks.task(harness, f"{name}, batch {batches}", variant, job)


def run(harness: Harness) -> None:
    names = harness.cases_among([QWEN, GPT_OSS])
    models.import_code_of(names)
    without_compiler_pool()
    for name in names if "warpfit" in harness.stacks else ():
        job = partial(_measure_ours, harness, name)
        harness.run_in_turns([expert_stacks.task(harness, name, Variant("warpfit"), job)])
    harness.run_in_turns(list(_peers(harness, names)))
