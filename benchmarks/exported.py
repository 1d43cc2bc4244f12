"""Times exported models from C++, beside `generate()`, torch.compile and AOTInductor.

The models are in bf16 and tuned in full. Each call is followed by a read of its result, and its
time is a median after three warm-ups. Prefill ends with the first token, and its peers keep no KV
cache. ModernBERT-base has no padding, and its peers are compiled for the exact shape.
"""

import importlib
import json
import os
import statistics
import subprocess
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers

from benchmarks import decoding, models
from benchmarks.harness import Harness
from benchmarks.machine import DEVICE
from benchmarks.rows import Row
from warpfit._hf.bench.peers import COMPILE_MODES

_ENCODER = "modernbert"
_TINY_ENCODER = {"num_hidden_layers": 2, "hidden_size": 64, "num_attention_heads": 2}


class Work(NamedTuple):
    """Describes one timed call. With no new tokens it is a forward pass."""

    name: str
    batch: int
    tokens: int
    new_tokens: int
    peers: tuple[str, ...]


_DECODING = (
    Work("decoding", 1, 512, 128, ("warpfit",)),
    Work("decoding", 32, 512, 128, ("warpfit",)),
    Work("prefill", 1, 2048, 1, ("compile", "reduce-overhead")),
)
_ENCODING = tuple(
    Work("forward", *shape, 0, ("reduce-overhead", "aotinductor"))
    for shape in ((1, 128), (32, 512))
)
WORKS = {_ENCODER: _ENCODING, models.MAIN: _DECODING, "llama-3.1-8b": _DECODING}


def _build(harness: Harness, name: str) -> Any:
    if name != _ENCODER:
        return models.build(name, is_tiny=harness.is_tiny).eval()
    config = transformers.AutoConfig.for_model(name, **_TINY_ENCODER if harness.is_tiny else {})
    with torch.device(DEVICE):
        return transformers.AutoModel.from_config(config, dtype=torch.bfloat16).eval()


def _sizes(harness: Harness, work: Work) -> tuple[int, ...]:
    sizes = work.batch, work.tokens, work.new_tokens
    return tuple(min(size, 8) for size in sizes) if harness.is_tiny else sizes


def _row(name: str, work: Work, stack: str, ms: float) -> Row:
    case = f"{name}, {work.name}, {work.batch} x {work.tokens}"
    return {"part": "exported", "case": case, "stack": stack, "ms": round(ms, 3)}


def _natively(harness: Harness, folder: Path, work: Work, **variables: str) -> Row:
    program = harness.build / "bin" / "benchmark_exported"
    command = [*map(str, (program, folder, *_sizes(harness, work)))]
    spawned = time.monotonic()
    found: Row = json.loads(subprocess.check_output(command, env=os.environ | variables))
    return found | {"first_s": found["first_s"] + found["entered"] - spawned}


def _export(harness: Harness, name: str, folder: Path) -> list[Row]:
    import warpfit

    ids = torch.randint(256, (2, 128), device=DEVICE)
    inputs = {"input_ids": ids} if name == _ENCODER else None
    if notes := warpfit.export(_build(harness, name), folder, inputs).notes:
        raise RuntimeError(f"{name} is not exported at its best. {notes[0]}")
    return []


def _ours(harness: Harness, name: str, folder: Path) -> Iterator[Row]:
    from warpfit._core import runtime

    nvrtc = {each.subject: each.detail for each in runtime.diagnose()}["nvrtc"].partition(" at ")[2]
    os.environ["WARPFIT_NVRTC"] = nvrtc
    for work in WORKS[name]:
        yield _row(name, work, "exported", _natively(harness, folder, work)["ms"])

    # A bundle is as large with default configurations as with tuned ones, and is made far sooner.
    bundle = Path(harness.new_folder(), "kernels.wfb")
    lengths = "batch=1-2 tokens=1-16" if harness.is_tiny else "batch=1-32 tokens=1-4096"
    prewarm = harness.build / "bin" / "warpfit-prewarm", folder, "-o", bundle, "--lengths", lengths
    subprocess.run(prewarm, env=os.environ | {"WARPFIT_MODE": "default"}, check=True)
    frozen = {
        "WARPFIT_BUNDLES": str(bundle),
        "WARPFIT_MODE": "frozen",
        "WARPFIT_CACHE": harness.new_folder(),
    }
    start = _natively(harness, folder, WORKS[name][0]._replace(tokens=16), **frozen)
    files = (
        bundle,
        harness.build / "lib" / "libwarpfit.so",
        folder / "plan.json",
        *folder.rglob("*.cu*"),
    )
    yield {
        **{"part": "exported start", "model": name, "compiles": start["compiles"]},
        **{key: round(start[key], 3) for key in ("driver_s", "first_s")},
        "mb": round(sum(file.stat().st_size for file in files) / 1e6, 2),
    }


def _median_ms(call: Callable[[], Any]) -> float:
    seconds = []
    for _ in range(3 + 15):
        start = time.perf_counter()
        call().flatten()[0].item()
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds[3:]) * 1e3


@torch.no_grad()
def _peer(harness: Harness, name: str, work: Work, stack: str) -> Iterator[Row]:
    batch, tokens, _ = _sizes(harness, work)
    if stack == "warpfit":
        job = decoding.Generation(harness, stack, name)
        job.seconds(batch, job.new_tokens)
        yield _row(name, work, stack, job.token_seconds(batch) * 1e3)
        return
    model, ids = _build(harness, name), torch.randint(256, (batch, tokens), device=DEVICE)
    settings = {"return_dict": False} | (
        {} if name == _ENCODER else {"logits_to_keep": 1, "use_cache": False}
    )
    if stack == "aotinductor":
        inductor = importlib.import_module("torch._inductor")
        program = torch.export.export(model, (ids,), settings)
        call = inductor.aoti_load_package(inductor.aoti_compile_and_package(program))
    else:
        call = torch.compile(model, mode=COMPILE_MODES[stack], dynamic=False)
    yield _row(name, work, stack, _median_ms(lambda: call(ids, **settings)[0]))


def run(harness: Harness) -> None:
    for name in harness.cases_among((_ENCODER, models.MAIN) if harness.is_tiny else WORKS):
        tuned = harness.tuned_in_full()
        if "exported" in harness.stacks:
            folder = Path(harness.new_folder())
            harness.run(f"{name}, export", partial(_export, harness, name, folder), **tuned)
            harness.run(f"{name}, from C++", partial(_ours, harness, name, folder), **tuned)
            (folder / "weights.safetensors").unlink(missing_ok=True)
        for work in WORKS[name]:
            for stack in harness.stacks_among(*work.peers):
                job = partial(_peer, harness, name, work, stack)
                harness.run(f"{name}, {work.name}, {stack}", job, **tuned)
