"""A whole step of TRL's GRPOTrainer with LoRA: sampling, the log-probabilities and the update.

The model is Qwen3-4B at rank 16, with 8 prompts of 64 to 120 tokens, 8 samples of 512 tokens each,
and 8 micro-batches. It is warpfit's third step, and stock's first after a short run.
"""

import contextlib
import importlib
import time
from collections.abc import Iterator
from functools import partial
from typing import Any

import tokenizers
import torch
import transformers

from benchmarks import machine, models, stacks
from benchmarks.harness import Harness, Task
from benchmarks.machine import HAS_GPU
from benchmarks.rows import Row
from benchmarks.turns import Turn

_PROMPTS = _SAMPLES = 8
_TOKENS, _WORDS = 512, 200
_STEPS = 3


def _tokenizer() -> Any:
    words = tokenizers.models.WordLevel({str(each): each for each in range(_WORDS)}, "0")
    (
        tokenizer := tokenizers.Tokenizer(words)
    ).pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, pad_token="0", eos_token="1"
    )


def _seconds(harness: Harness, model: Any, steps: int, tokens: int, alone: Any) -> float:
    """Returns the time of the last step, which it takes `alone`."""
    trl, datasets = map(importlib.import_module, ("trl", "datasets"))
    times = list[float]()

    class Timer(transformers.TrainerCallback):
        def on_step_begin(self, *_: Any, **__: Any) -> None:
            if len(times) == 2 * (steps - 1):
                turn.enter_context(alone)
            self.on_step_end()

        def on_step_end(self, *_: Any, **__: Any) -> None:
            machine.wait()
            times.append(time.perf_counter())

    lengths = range(64, 128, 64 // _PROMPTS)
    prompts = [" ".join(str(2 + (n + i) % 190) for i in range(n)) for n in lengths]
    settings = trl.GRPOConfig(
        harness.new_folder(),
        max_steps=steps,
        per_device_train_batch_size=_SAMPLES,
        gradient_accumulation_steps=_PROMPTS,
        num_generations=_SAMPLES,
        max_completion_length=4 if harness.is_tiny else tokens,
        save_strategy="no",
        disable_tqdm=True,
        use_cpu=not HAS_GPU,
    )
    trainer = trl.GRPOTrainer(
        model,
        lambda completion_ids, **_: [sum(ids) % 100 / 100 for ids in completion_ids],
        settings,
        train_dataset=datasets.Dataset.from_dict({"prompt": prompts}),
        processing_class=_tokenizer(),
        callbacks=[Timer()],
    )
    with contextlib.ExitStack() as turn:
        trainer.train()
    return times[-1] - times[-2]


def _measure(harness: Harness, stack: str, turn: Turn) -> Iterator[Row]:
    turn.reserve(24)
    if stack == "stock":
        torch.backends.cuda.enable_cudnn_sdp(False)  # It would build a plan for each token.
    peft = importlib.import_module("peft")
    settings = peft.LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM")
    model = stacks.build(stack, models.MAIN, is_tiny=harness.is_tiny)
    with torch.device(machine.DEVICE):
        model = peft.get_peft_model(model, settings)
    if stack == "stock":  # It has nothing to compile, and a whole step takes most of a minute.
        _seconds(harness, model, 1, 4, contextlib.nullcontext())
    steps = 1 if stack == "stock" else _STEPS
    seconds = round(_seconds(harness, model, steps, _TOKENS, turn.alone()), 2)
    row = {"part": "grpo", "stack": stack, "seconds": seconds, "peak_gib": machine.peak_gib()}
    yield row | {"trl": importlib.import_module("trl").__version__} | stacks.counts(stack)


def run(harness: Harness) -> None:
    models.import_code_of([models.MAIN])
    environment = {"WARPFIT_CACHE": harness.new_folder()}
    each = harness.stacks_among("warpfit", "stock")
    harness.run_in_turns([Task(x, partial(_measure, harness, x), environment) for x in each])
