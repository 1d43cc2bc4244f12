"""Prewarming, a frozen model, the opening of a bundle, and a soak.

The whole `warpfit prewarm` command runs on a model's config, from an empty cache. The model then
trains at 4096 tokens, and generates 32 tokens after a prompt of 128, whose time is included. The
frozen process goes on through seven other lengths, and is held against one with
`WARPFIT_TUNE_SECONDS=inf`.
"""

import importlib
import json
import os
import statistics
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch

import warpfit
from benchmarks import models
from benchmarks.harness import Harness, Job
from benchmarks.machine import DEVICE
from benchmarks.rows import Row
from warpfit._core import runtime

_WARM_UP_STEPS = 3
_TIMED_STEPS = 7
_NEW_TOKENS = 32


def _most_tokens(harness: Harness) -> int:
    return 64 if harness.is_tiny else 8192


def _lines_of(command: list[Any], timeout: float, *, stderr: int | None = None) -> Iterator[str]:
    """As they come, so that a command which fails late has still reported what it could."""
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=stderr, text=True) as process:
        # Before the harness gives up on this process, which would leave the command running.
        timer = threading.Timer(0.95 * timeout, process.kill)
        timer.daemon = True
        timer.start()
        yield from process.stdout or ()
    if process.returncode != 0:
        raise subprocess.CalledProcessError(process.returncode, command)


def _native(harness: Harness) -> Iterator[Row]:
    # A program without Python does not look in PyTorch's wheels.
    if (nvrtc := {found.subject: found for found in runtime.diagnose()}["nvrtc"]).ok:
        os.environ["WARPFIT_NVRTC"] = nvrtc.detail.partition(" at ")[2]
    calls = 10_000 if harness.is_tiny else 1_000_000
    command = [harness.build / "bin" / "benchmark_deployment", harness.new_folder(), str(calls)]
    return map(json.loads, _lines_of(command, harness.timeout))


def _prewarm(harness: Harness, bundle: Path) -> Iterator[Row]:
    """The whole command from a cold cache, with Python's start and its imports."""
    folder, tokens = harness.new_folder(), _most_tokens(harness)
    models.config_of(models.MAIN, is_tiny=harness.is_tiny).save_pretrained(folder)
    command: list[Any] = [sys.executable, "-m", "warpfit", "prewarm", folder]
    command += ["-o", bundle, "--tokens", f"1-{tokens}", "--dtype", "bfloat16"]
    start = time.perf_counter()
    stages: dict[str, Row] = {}
    for line in _lines_of(command, harness.timeout, stderr=subprocess.STDOUT):
        seconds = round(time.perf_counter() - start, 1)
        print(f"{seconds:6} s  {line}", end="", file=sys.stderr, flush=True)
        stage, _, count = line.strip().partition(" ")
        if stage in ("compiling", "tuning"):
            stages.setdefault(stage, {"from": seconds, "jobs": int(count.partition("/")[2])})
    seconds = round(time.perf_counter() - start, 1)
    listing = [sys.executable, "-m", "warpfit", "cache", "list", "--json", str(bundle)]
    held = json.loads(subprocess.check_output(listing))
    gains = sorted(record["gain"] for record in held["records"] if "gain" in record) or [1.0]
    yield {
        "part": "prewarm",
        "model": models.MAIN,
        "tokens": [1, tokens],
        "cores": len(os.sched_getaffinity(0)),
        "seconds": seconds,
        "stages": stages,
        **{name: held[name] for name in ("kernels", "winners", "bytes", "targets")},
        "gain": {"median": round(statistics.median(gains), 3), "most": round(gains[-1], 3)},
    }


class _Job:
    def __init__(self, harness: Harness) -> None:
        importlib.import_module("warpfit.auto")
        self._model = models.build(models.MAIN, is_tiny=harness.is_tiny)
        self._optimizer = torch.optim.AdamW(self._model.parameters(), lr=1e-5, fused=True)
        self.losses: list[float] = []

    def _ids(self, tokens: int) -> torch.Tensor:
        ids = torch.arange(tokens, device=DEVICE)[None]
        return ids * 7919 % int(self._model.config.vocab_size)

    def step_ms(self, tokens: int) -> float:
        ids, start = self._ids(tokens), time.perf_counter()
        loss = self._model.train()(input_ids=ids, labels=ids, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(self._model.parameters(), 1.0)
        self._optimizer.step()
        self._optimizer.zero_grad()
        self.losses.append(round(loss.item(), 4))
        return (time.perf_counter() - start) * 1e3

    def token_ms(self, prompt: int) -> float:
        ids, start = self._ids(prompt), time.perf_counter()
        lengths = {"min_new_tokens": _NEW_TOKENS, "max_new_tokens": _NEW_TOKENS}
        self._model.eval().generate(ids, attention_mask=torch.ones_like(ids), **lengths).tolist()
        return (time.perf_counter() - start) * 1e3 / _NEW_TOKENS


def _use(harness: Harness, mode: str) -> Iterator[Row]:
    def row(use: str, **figures: Any) -> Row:
        counts = {name: round(count, 1) for name, count in warpfit.stats().items()}
        has_nvrtc = any(found.subject == "nvrtc" and found.ok for found in runtime.diagnose())
        return {"part": mode, "use": use, **figures, "nvrtc": has_nvrtc, "so far": counts}

    job, most = _Job(harness), _most_tokens(harness)
    tokens = most // 2
    times = [job.step_ms(tokens) for _ in range(_WARM_UP_STEPS + _TIMED_STEPS)][_WARM_UP_STEPS:]
    yield row("train", tokens=tokens, ms=round(statistics.median(times), 2), losses=job.losses)
    times = [job.token_ms(most // 64) for _ in range(2)]
    yield row("generate", ms_per_token=round(times[-1], 2))
    if mode == "frozen":
        lengths = [n for n in (2, 5, 33, 100, 701, 2049) if n < most] + [most]
        for length in lengths:
            job.step_ms(length)
        job.token_ms(most - _NEW_TOKENS)
        yield row("other lengths", tokens=lengths)


def run(harness: Harness) -> None:
    def measure(part: str, job: Job, **environment: str) -> None:
        cold = {"WARPFIT_CACHE": harness.new_folder(), "WARPFIT_MODE": "tune"}
        harness.run(part, job, **cold | environment)

    models.config_of(models.MAIN)
    bundle = harness.scratch / "kernels.wfb"
    measure("native", partial(_native, harness))
    measure("prewarm", partial(_prewarm, harness, bundle))
    frozen = {"WARPFIT_BUNDLES": str(bundle), "WARPFIT_NVRTC": "/nonexistent"}
    measure("frozen", partial(_use, harness, "frozen"), **frozen, WARPFIT_MODE="frozen")
    # What the bundle is held against: a process that tunes all for itself.
    measure("tuned", partial(_use, harness, "tuned"), WARPFIT_TUNE_SECONDS="inf")
