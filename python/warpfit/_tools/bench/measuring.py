"""Builds a case's model under one stack, and takes its figures."""

import functools
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

import warpfit
from warpfit._core.errors import ArgumentError
from warpfit._hf import folders
from warpfit._hf.bench import adapters, peers
from warpfit._hf.bench.generation import Generation
from warpfit._hf.bench.training import Training
from warpfit._tools.bench.case import WITHOUT_CUDNN, Case

Figures = dict[str, Any]
Stage = Callable[[str], None]

_STEPS, _SHORT_STEPS, _SHORT = 7, 20, 512
_COMPARED_LOSSES, _COMPARED_TOKENS, _COMPARED_LOGITS = 10, 3, 256


def measure(case: Case, stack: str, attention: str, stage: Stage) -> Figures:
    """Its `results` are what other stacks' are compared with: losses, or some of the logits."""
    stage("loading")
    if case.device != "cpu":
        torch.cuda.set_device(torch.device(case.device).index or 0)
    if attention == WITHOUT_CUDNN:
        torch.backends.cuda.enable_cudnn_sdp(False)
    model = _model(case, stack, "sdpa" if attention == WITHOUT_CUDNN else attention)
    stage("warming up")
    if case.job == "generate":
        figures = _generating(case, stack, model, stage)
    else:
        figures = _training(case, model, stage)
    return figures | {"launches": warpfit.stats()["launches"]}


def peak_gib() -> float:
    """Counts the pools of CUDA Graphs in full, since a replay uses them with no allocation."""
    pools = (x for x in torch.cuda.memory_snapshot() if tuple(x["segment_pool_id"]) != (0, 0))
    unseen = sum(x["total_size"] - x["allocated_size"] for x in pools)
    return float(round((torch.cuda.max_memory_allocated() + unseen) / 2**30, 2))


def _model(case: Case, stack: str, attention: str) -> Any:
    path = Path(case.model)
    if stack.startswith("unsloth"):
        if not folders.has_weights(path) or case.dtype != "bfloat16":
            raise ArgumentError("it is timed only in bfloat16, from a checkpoint with a tokenizer")
        kind = "unsloth" if stack == "unsloth-offloaded" else case.checkpointing
        return peers.by_unsloth(
            path, case.tokens, kind, adapters.LORA, in_4_bits=case.job == "qlora"
        )
    load = functools.partial(
        folders.causal_lm, path, getattr(torch, case.dtype), case.device, attention
    )
    if case.job == "generate":
        return load()
    model = peers.sped_up(stack, folders.config_at(path).model_type, load)
    if case.job == "qlora":
        adapters.quantize(model)
    if case.checkpointing:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    return model if case.job == "full" else adapters.with_lora(model)


def _timed(case: Case, stage: Stage, seconds: Callable[[], float]) -> Figures:
    stage("timing")
    if case.device == "cpu":
        return {"ms": 1e3 * seconds(), "peak_gib": None}
    torch.cuda.reset_peak_memory_stats()
    return {"ms": 1e3 * seconds(), "peak_gib": peak_gib()}


def _training(case: Case, model: Any, stage: Stage) -> Figures:
    is_mixed = case.job != "full" and case.dtype != "float32"  # as under Trainer's bf16=True
    job = Training(
        model.train(), case.batch, autocast=getattr(torch, case.dtype) if is_mixed else None
    )
    first = job.warm_up(case.tokens)["first_step_s"]
    steps = range(_SHORT_STEPS if case.batch * case.tokens <= _SHORT else _STEPS)
    figures = _timed(case, stage, lambda: statistics.median(job.step(case.tokens) for _ in steps))
    return figures | {"first_s": first, "results": job.losses[:_COMPARED_LOSSES]}


def _generating(case: Case, stack: str, model: Any, stage: Stage) -> Figures:
    job = Generation(model, stack, case.tokens, case.new_tokens)
    # With a sliding cache every length has a graph, which torch.compile's second call records.
    first, _ = (job.seconds(case.batch, case.new_tokens) for _ in range(2))
    figures = _timed(case, stage, lambda: job.token_seconds(case.batch))
    logits = job.forced_logits(case.batch, min(case.new_tokens, 1 + _COMPARED_TOKENS))
    return figures | {
        "first_s": first,
        "results": logits[:: case.batch, :_COMPARED_LOGITS].flatten().tolist(),
    }
