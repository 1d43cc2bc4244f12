"""Times exported models from C++, beside `generate()`, torch.compile and AOTInductor.

The models are in bf16. Decoders run their kernels' defaults, from C++ as in `generate()`, and
ModernBERT is tuned in full. Each call is followed by a read of its result, and its time is a median
after three warm-ups.

Prefill ends with the first token. Its peers have each layer compiled, and keep no KV cache.
ModernBERT-base has no padding. Its peers are compiled whole for the exact shape, and are given
their masks ready-made. With CUDA Graphs they also try flex attention.
"""

import contextlib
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
from transformers import masking_utils

from benchmarks import decoding, machine, models, stacks
from benchmarks.harness import Harness, Task, without_compiler_pool
from benchmarks.machine import DEVICE, HAS_GPU
from benchmarks.rows import Row
from benchmarks.turns import Turn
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


def _build(harness: Harness, name: str, attention: str = "sdpa") -> Any:
    if name != _ENCODER:
        return models.build(name, is_tiny=harness.is_tiny).eval()
    config = transformers.AutoConfig.for_model(name, **_TINY_ENCODER if harness.is_tiny else {})
    with torch.device(DEVICE):
        settings: dict[str, Any] = {"dtype": torch.bfloat16, "attn_implementation": attention}
        return transformers.AutoModel.from_config(config, **settings).eval()


def _weights_gib(name: str) -> float:
    return 1 if name == _ENCODER else models.weights_gib(name)


def _sizes(harness: Harness, work: Work) -> tuple[int, ...]:
    sizes = work.batch, work.tokens, work.new_tokens
    return tuple(min(size, 8) for size in sizes) if harness.is_tiny else sizes


def _row(name: str, work: Work, stack: str, ms: float) -> Row:
    case = f"{name}, {work.name}, {work.batch} x {work.tokens}"
    return {"part": "exported", "case": case, "stack": stack, "ms": round(ms, 3)}


def _natively(harness: Harness, folder: Path, work: Work, alone: Any, **variables: str) -> Row:
    """The program says when it has warmed up, and then waits for its input to end."""
    program = harness.build / "bin" / "benchmark_exported"
    command = [*map(str, (program, folder, *_sizes(harness, work)))]
    spawned, pipe = time.monotonic(), subprocess.PIPE
    with subprocess.Popen(command, env=os.environ | variables, stdin=pipe, stdout=pipe) as child:
        assert child.stdout is not None
        child.stdout.readline()
        with alone:
            found: Row = json.loads(child.communicate()[0])
    return found | {"first_s": found["first_s"] + found["entered"] - spawned}


def _export(harness: Harness, name: str, folder: Path) -> None:
    import warpfit

    ids = torch.randint(256, (2, 128), device=DEVICE)
    inputs = {"input_ids": ids} if name == _ENCODER else None
    if notes := warpfit.export(_build(harness, name), folder, inputs).notes:
        raise RuntimeError(f"{name} is not exported at its best. {notes[0]}")


def _ours(harness: Harness, name: str, turn: Turn) -> Iterator[Row]:
    from warpfit._core import runtime

    turn.reserve(2 * _weights_gib(name) + 2)  # Its check has a second copy of the weights.
    _export(harness, name, folder := Path(harness.new_folder()))
    machine.release_memory()
    turn.reserve(min(_weights_gib(name) + 7, 2 * _weights_gib(name) + 2))
    nvrtc = {each.subject: each.detail for each in runtime.diagnose()}["nvrtc"].partition(" at ")[2]
    os.environ["WARPFIT_NVRTC"] = nvrtc
    for work in WORKS[name]:
        if name == _ENCODER:
            tuned = harness.tuned_in_full() | {"WARPFIT_MODE": "tune"}
            with turn.alone():
                found = _natively(harness, folder, work, contextlib.nullcontext(), **tuned)
        else:
            found = _natively(harness, folder, work, turn.alone())
        yield _row(name, work, "exported", found["ms"])
    yield _start(harness, name, folder, turn)
    (folder / "weights.safetensors").unlink()


def _start(harness: Harness, name: str, folder: Path, turn: Turn) -> Row:
    """Times a frozen process up to its first result, and weighs what it needs."""
    bundle = Path(harness.new_folder(), "kernels.wfb")
    lengths = "batch=1-2 tokens=1-16" if harness.is_tiny else "batch=1-32 tokens=1-4096"
    prewarm = harness.build / "bin" / "warpfit-prewarm", folder, "-o", bundle, "--lengths", lengths
    subprocess.run(prewarm, check=True)
    frozen = {
        "WARPFIT_BUNDLES": str(bundle),
        "WARPFIT_MODE": "frozen",
        "WARPFIT_CACHE": harness.new_folder(),
    }
    work = WORKS[name][0]._replace(tokens=16, new_tokens=int(name != _ENCODER))
    with turn.alone():
        start = _natively(harness, folder, work, contextlib.nullcontext(), **frozen)
    files = (
        bundle,
        harness.build / "lib" / "libwarpfit.so",
        folder / "plan.json",
        *folder.rglob("*.cu*"),
    )
    return {
        **{"part": "exported start", "model": name, "compiles": start["compiles"]},
        **{key: round(start[key], 3) for key in ("driver_s", "first_s")},
        "mb": round(sum(file.stat().st_size for file in files) / 1e6, 2),
    }


def _median_ms(call: Callable[[], Any], turn: Turn) -> float:
    def seconds() -> float:
        start = time.perf_counter()
        call()[0].flatten()[0].item()
        return time.perf_counter() - start

    for _ in range(3):
        seconds()
    with turn.alone():
        return statistics.median([seconds() for _ in range(3 + 15)][3:]) * 1e3


def _generate(harness: Harness, name: str, turn: Turn) -> Iterator[Row]:
    turn.reserve(_weights_gib(name) + 9)
    job = decoding.Generation(harness, "warpfit", name)
    for work in (each for each in WORKS[name] if "warpfit" in each.peers):
        job.seconds(batch := _sizes(harness, work)[0], job.new_tokens)
        with turn.alone():
            seconds = job.token_seconds(batch)
        yield _row(name, work, "warpfit", seconds * 1e3)


def _prefill(harness: Harness, name: str, stack: str, ids: torch.Tensor) -> Callable[[], Any]:
    model = stacks.build(stack, name, may_checkpoint=False, is_tiny=harness.is_tiny).eval()
    return partial(model, ids, logits_to_keep=1, use_cache=False)


def _encoding(harness: Harness, stack: str, attention: str, ids: torch.Tensor) -> Callable[[], Any]:
    model = _build(harness, _ENCODER, attention)
    given = model.config, model.embeddings(ids), None
    masks = {
        "full_attention": masking_utils.create_bidirectional_mask(*given),
        "sliding_attention": masking_utils.create_bidirectional_sliding_window_mask(*given),
    }
    settings = {"attention_mask": masks, "return_dict": False}
    if stack == "aotinductor":
        inductor = importlib.import_module("torch._inductor")
        program = torch.export.export(model, (ids,), settings)
        call = inductor.aoti_load_package(inductor.aoti_compile_and_package(program))
    else:
        call = torch.compile(model, mode=COMPILE_MODES[stack], dynamic=False)
    return partial(call, ids, **settings)


def _peer(
    harness: Harness, name: str, work: Work, stack: str, attention: str, turn: Turn
) -> Iterator[Row]:
    turn.reserve(_weights_gib(name) + 2)
    torch.set_grad_enabled(False)
    ids = torch.randint(256, _sizes(harness, work)[:2], device=DEVICE)
    if name == _ENCODER:
        call = _encoding(harness, stack, attention, ids)
    else:
        call = _prefill(harness, name, stack, ids)
    yield _row(name, work, stack, _median_ms(call, turn)) | {"attention": attention}


def _tasks(harness: Harness, name: str) -> Iterator[Task]:
    defaults = {"WARPFIT_CACHE": harness.new_folder(), "WARPFIT_MODE": "default"}
    if "exported" in harness.stacks:
        yield Task(f"{name}, from C++", partial(_ours, harness, name), defaults)
    if "warpfit" in harness.stacks and name != _ENCODER:
        yield Task(f"{name}, generate()", partial(_generate, harness, name), defaults)
    for work in WORKS[name]:
        for stack in (each for each in harness.stacks_among(*work.peers) if each != "warpfit"):
            tries_flex = HAS_GPU and (name, stack) == (_ENCODER, "reduce-overhead")
            for attention in ["sdpa", *["flex_attention"] * tries_flex]:
                job = partial(_peer, harness, name, work, stack, attention)
                yield Task(f"{name}, {work.name}, {stack}, {attention}", job, {})


def run(harness: Harness) -> None:
    without_compiler_pool()
    names = harness.cases_among((_ENCODER, models.MAIN) if harness.is_tiny else WORKS)
    harness.run_in_turns([task for name in names for task in _tasks(harness, name)])
