"""generate() as people call it: sampled, in batches, at length, with adapters and in 4 bits.

The given context is that at the middle of the timed tokens. The clock is read once a token from the
seventh on: for 96 tokens, or 24 under torch.compile and 8 for stock. Sampling has temperature 0.6,
top-k 20 and top-p 0.95. The adapter has rank 16 in float32, and NF4 has double quantisation.

Stock and torch.compile are set as for greedy decoding, and share one layer's weights among all
layers. `generate_batch` has paged SDPA and CUDA Graphs, and its time is the least median gap
between two tokens of any request. It is left out at batch 128, where its first requests end before
its last prompts are read. warpfit runs its kernels' defaults. The floor is the weights and the KV
cache that a step reads, at the card's measured bandwidth.
"""

import contextlib
import importlib
import os
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers

from benchmarks import decoding, machine, models, stacks
from benchmarks.harness import Harness, Task, without_compiler_pool
from benchmarks.machine import DEVICE
from benchmarks.rows import Row
from benchmarks.tables.generation import MOST_CONTINUOUS
from benchmarks.turns import Turn

LARGE, SMALL = "llama-3.1-8b", "qwen3-0.6b"
SAMPLING = {"do_sample": True, "temperature": 0.6, "top_k": 20, "top_p": 0.95}
_UNTIMED = 6  # The first tokens wait for compilers and captures.
_TIMED = {"warpfit": 96, "compile": 24, "stock": 8, "continuous": 16}
_LORA = {"r": 16, "target_modules": "all-linear", "task_type": "CAUSAL_LM"}


class Case(NamedTuple):
    model: str
    batch: int = 1
    kind: str = "greedy"  # or "sampled"; or greedy with "LoRA" or in "NF4"
    context: int = 1024  # at the middle of the timed tokens

    def __str__(self) -> str:
        return f"{self.model}, {self.kind}, {self.batch} x {self.context}"

    def cache_bytes(self, config: Any) -> int:
        width = 2 * config.num_key_value_heads * config.head_dim
        return int(2 * config.num_hidden_layers * width * self.batch * self.context)

    def most_gib(self) -> float:
        """Returns a rough bound on a peer's memory, most of which its prefill takes."""
        return 3 + 3 * self.cache_bytes(models.config_of(self.model)) / 2**30


CASES = (
    *(Case(x, batch, "sampled") for x in (models.MAIN, LARGE) for batch in (1, 8, 16, 32, 128)),
    *(Case(models.MAIN), Case(SMALL), Case(SMALL, 8), Case(models.MAIN, context=32768)),
    *(Case(models.MAIN, kind="LoRA"), Case(models.MAIN, kind="NF4")),
)


def _build(harness: Harness, name: str, kind: str) -> Any:
    sizes: dict[str, Any] = {"is_tiny": harness.is_tiny, "max_position_embeddings": 40960}
    if kind == "NF4":
        settings = transformers.BitsAndBytesConfig(
            load_in_4bit=True,
            bnb_4bit_quant_type="nf4",
            bnb_4bit_use_double_quant=True,
            bnb_4bit_compute_dtype=torch.bfloat16,
        )
        folder = models.saved(name, Path(harness.new_folder()), **sizes)
        model = transformers.AutoModelForCausalLM.from_pretrained(
            folder, quantization_config=settings, dtype=torch.bfloat16, device_map=DEVICE
        )
    else:
        model = models.build(name, **sizes)
    # No token ends a sequence, but the loop still looks for one that does.
    model.generation_config.update(eos_token_id=model.config.vocab_size, pad_token_id=0)
    if kind == "LoRA":
        peft = importlib.import_module("peft")
        with torch.device(DEVICE):
            model = peft.get_peft_model(model, peft.LoraConfig(**_LORA))
    return model.eval()


def _prompts(model: Any, case: Case, stack: str) -> torch.Tensor:
    length = case.context - _UNTIMED - _TIMED[stack] // 2
    ids = torch.arange(case.batch * length, device=DEVICE).view(case.batch, -1)
    return ids * 7919 % int(model.config.vocab_size)


def _generate(model: Any, case: Case, stack: str, tokens: int) -> None:
    ids, settings = _prompts(model, case, stack), dict[str, Any]()
    settings |= SAMPLING if case.kind == "sampled" else {}
    settings |= {"cache_implementation": "static"} if stack == "compile" else {}
    model.generate(input_ids=ids, attention_mask=ids >= 0, max_new_tokens=tokens, **settings)


def _token_seconds(model: Any, case: Case, stack: str, alone: Any) -> float:
    """Reads the clock where the loop has just waited for a token, and asks whether to go on."""
    owner, times = type(getattr(model, "get_base_model", lambda: model)()), list[float]()
    goes_on = owner._has_unfinished_sequences

    def noted(*args: Any, **kwargs: Any) -> Any:
        answer = goes_on(*args, **kwargs)
        if len(times) == _UNTIMED - 2:
            turn.enter_context(alone)
        times.append(time.perf_counter())
        return answer

    with contextlib.ExitStack() as turn:
        owner._has_unfinished_sequences = noted
        turn.callback(delattr, owner, "_has_unfinished_sequences")
        _generate(model, case, stack, _UNTIMED + _TIMED[stack])
    return (times[-1] - times[_UNTIMED]) / _TIMED[stack]


def _continuous_seconds(model: Any, case: Case, alone: Any) -> float:
    """Times the tokens of `generate_batch` that come after every prompt's first few."""
    settings = transformers.GenerationConfig(
        max_new_tokens=_UNTIMED + _TIMED["continuous"], eos_token_id=-1, **SAMPLING
    )
    blocks = case.batch * (case.context // 256 + 2) + 8
    batching = transformers.ContinuousBatchingConfig(
        num_blocks=blocks, max_batch_tokens=2048, use_cuda_graph=machine.HAS_GPU
    )
    prompts = _prompts(model, case, "continuous").tolist()
    with alone:
        outputs = model.generate_batch(
            prompts, settings, batching, record_timestamps=True, progress_bar=False
        )
    # The least time between two tokens of the last request, which shares its steps with fewest.
    steps = (torch.tensor(x.timestamps, dtype=torch.float64).diff() for x in outputs.values())
    return min(float(each[_UNTIMED:].median()) for each in steps)


def _sized(harness: Harness, case: Case) -> Case:
    return case._replace(batch=min(case.batch, 9), context=64) if harness.is_tiny else case


def _row(case: Case, stack: str, seconds: float) -> Row:
    return {"part": "token", "case": str(case), "stack": stack, "ms": round(seconds * 1e3, 3)}


def _measure_ours(harness: Harness, cases: list[Case], turn: Turn) -> Iterator[Row]:
    turn.reserve(models.weights_gib(cases[0].model) + max(map(Case.most_gib, cases)))
    importlib.import_module("warpfit.auto")
    model, rows = _build(harness, cases[0].model, cases[0].kind), list[Row]()
    for case in cases:
        seconds = _token_seconds(model, sized := _sized(harness, case), "warpfit", turn.alone())
        read = decoding.weight_bytes(model) + sized.cache_bytes(model.config)
        rows.append(_row(case, "warpfit", seconds) | {"mb": round(read / 1e6, 3)})
        machine.release_memory()
    with turn.alone():
        limit = {"limit_gb_per_s": decoding.gigabytes_per_second(harness)}
        for case, row in zip(cases, rows, strict=True):
            if harness.kernels and case.batch * case.context <= 32768:
                work = partial(_generate, model, case, "warpfit")
                row |= decoding.profile(work, harness.kernels)
            yield row | limit | stacks.counts("warpfit")


def _measure_peer(harness: Harness, stack: str, case: Case, turn: Turn) -> Iterator[Row]:
    turn.reserve(max(models.weights_gib(case.model) + 1, case.most_gib()))
    # cuDNN builds a plan for each length, and so for each token.
    torch.backends.cuda.enable_cudnn_sdp(stack == "compile")
    model, sized = _build(harness, case.model, case.kind), _sized(harness, case)
    if case.model != SMALL and case.kind != "NF4":
        decoding.share_weights_between_layers(model)
    turn.reserve(case.most_gib())
    if stack == "continuous":
        yield _row(case, stack, _continuous_seconds(model, sized, turn.alone()))
    else:
        yield _row(case, stack, _token_seconds(model, sized, stack, turn.alone()))


def _first_token(harness: Harness, stack: str) -> Iterator[Row]:
    """Times a process's first call, from an empty cache, for one token and for a short answer."""
    if stack == "warpfit":
        importlib.import_module("warpfit.auto")
    else:
        torch.backends.cuda.enable_cudnn_sdp(False)
    model, times = _build(harness, models.MAIN, "greedy"), list[float]()
    ids = _prompts(model, _sized(harness, Case(models.MAIN, context=512)), "stock")
    streamer = transformers.generation.streamers.BaseStreamer()
    vars(streamer).update(put=lambda _: times.append(time.perf_counter()), end=lambda: None)
    machine.wait()
    start = time.perf_counter()
    model.generate(ids, attention_mask=ids >= 0, max_new_tokens=256, streamer=streamer)
    seconds = {str(n): round(times[n] - start, 2) for n in (1, 16, 64, 256)}
    yield {"part": "cold start", "stack": stack, "seconds": seconds} | stacks.counts(stack)


def run(harness: Harness) -> None:
    cases = [case for case in CASES if harness.cases_among([str(case)])]
    models.import_code_of({case.model for case in CASES})
    without_compiler_pool()
    for stack in harness.stacks_among("stock", "warpfit") if harness.cases_among(["first"]) else ():
        job = partial(_first_token, harness, stack)
        harness.run(f"first call, {stack}", job, WARPFIT_CACHE=harness.new_folder())

    groups: dict[tuple[str, str], list[Case]] = {}
    for case in cases if "warpfit" in harness.stacks else ():
        groups.setdefault((case.model, case.kind * (case.kind in ("LoRA", "NF4"))), []).append(case)
    # Its kernels' defaults, with which a process runs until it has decoded for a minute.
    cache = os.environ.get("WARPFIT_CACHE", harness.new_folder())
    ours = {"WARPFIT_CACHE": cache, "WARPFIT_MODE": "default"}
    tasks = [Task(str(x[0]), partial(_measure_ours, harness, x), ours) for x in groups.values()]
    tasks += [
        Task(f"{case}, {stack}", partial(_measure_peer, harness, stack, case), {})
        for stack in harness.stacks_among("compile", "stock", "continuous")
        for case in cases
        if case.kind == "sampled" or stack == "stock"
        if stack != "continuous" or case.batch <= MOST_CONTINUOUS
    ]
    harness.run_in_turns(tasks)
