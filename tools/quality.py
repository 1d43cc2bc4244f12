"""Fine-tunes a real checkpoint on arithmetic, stock and with warpfit, and compares the outcomes.

Stock runs once for each seed, which orders the data, and warpfit runs with the first seed. The exit
status is 1 if warpfit is further from stock on that seed than stock's seeds are from each other.

The task is sums of two numbers below 100: 24 steps of 16 problems, scored on 200 held-out ones. So
short a run teaches the answer's format more than arithmetic, which makes the loss the sharper test.
On a CPU, QLoRA needs TORCH_COMPILE_DISABLE=1, or bitsandbytes compiles for each shape.
"""

import argparse
import contextlib
import itertools
import random
import statistics
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import peft
import torch
import transformers
from rich.console import Console
from rich.table import Table
from torch import Tensor

import warpfit
import warpfit.auto

IGNORED = -100
RATES = {"full": 5e-5, "lora": 5e-4, "qlora": 5e-4}
Problem = tuple[int, int]


@dataclass
class Outcome:
    curve: list[float]
    held_out_loss: float
    exact_match: float


DISTANCES: dict[str, Callable[[Outcome, Outcome], float]] = {
    "Loss curve (mean gap)": lambda a, b: statistics.fmean(
        abs(x - y) for x, y in zip(a.curve, b.curve, strict=True)
    ),
    "Held-out loss": lambda a, b: abs(a.held_out_loss - b.held_out_loss),
    "Exact match": lambda a, b: abs(a.exact_match - b.exact_match),
}


class Task:
    """Sums of two numbers below 100. Only the answer and its end count in the loss."""

    def __init__(self, options: argparse.Namespace) -> None:
        self._tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
        self._device = options.device
        problems = list(itertools.product(range(100), range(100)))
        random.Random(0).shuffle(problems)
        self.held_out, self.training = problems[: options.held_out], problems[options.held_out :]

    def batch(self, problems: list[Problem]) -> dict[str, Tensor]:
        encode, end = self._tokenizer.encode, self._tokenizer.eos_token_id
        columns: dict[str, list[list[int]]] = {"input_ids": [], "labels": [], "attention_mask": []}
        for a, b in problems:
            question = encode(f"{a} + {b} = ")
            answer = [*encode(str(a + b), add_special_tokens=False), end]
            columns["input_ids"].append(question + answer)
            columns["labels"].append([IGNORED] * len(question) + answer)
            columns["attention_mask"].append([1] * len(question + answer))
        fillers = {"input_ids": end, "labels": IGNORED, "attention_mask": 0}
        return {
            name: torch.nn.utils.rnn.pad_sequence(
                [torch.tensor(row) for row in rows], batch_first=True, padding_value=fillers[name]
            ).to(self._device)
            for name, rows in columns.items()
        }


@torch.no_grad()
def evaluate(model: Any, task: Task) -> tuple[float, float]:
    """Greedy decoding gives the answer exactly when each of its tokens is the likeliest."""
    model.eval()
    loss, tokens, matches = 0.0, 0, 0
    for start in range(0, len(task.held_out), 50):
        batch = task.batch(task.held_out[start : start + 50])
        outputs = model(**batch, num_items_in_batch=1, use_cache=False)
        targets = batch["labels"][:, 1:]
        is_right = (outputs.logits[:, :-1].argmax(-1) == targets) | (targets == IGNORED)
        loss += outputs.loss.item()
        tokens += int((targets != IGNORED).sum())
        matches += int(is_right.all(-1).sum())
    return loss / tokens, matches / len(task.held_out)


def load(options: argparse.Namespace) -> Any:
    dtype, in_4_bits = getattr(torch, options.dtype), None
    if options.method == "qlora":
        in_4_bits = transformers.BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype
        )
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(
        options.model, dtype=dtype, quantization_config=in_4_bits, device_map=options.device
    )
    if options.method == "full":
        return model
    torch.manual_seed(0)
    lora = peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM")
    return peft.get_peft_model(model, lora)


def fine_tune(options: argparse.Namespace, task: Task, seed: int, steps: int) -> Outcome:
    model = load(options).train()
    learned = [p for p in model.parameters() if p.requires_grad]
    optimizer = torch.optim.AdamW(learned, lr=options.lr or RATES[options.method], fused=True)
    schedule = transformers.get_linear_schedule_with_warmup(optimizer, steps // 10, steps)
    order = random.Random(seed)
    curve = []
    for _ in range(steps):
        batch = task.batch(order.sample(task.training, options.batch))
        loss = model(**batch, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        curve.append(loss.item())
    return Outcome(curve, *evaluate(model, task))


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--dtype", default="float32", choices=["float32", "bfloat16"])
    parser.add_argument("--method", default="full", choices=RATES)
    parser.add_argument("--steps", type=int, default=24)
    parser.add_argument("--batch", type=int, default=16)
    parser.add_argument("--lr", type=float, help="default: by the method")
    parser.add_argument("--held-out", type=int, default=200)
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    if options.seeds < 2 or options.steps < 1:
        parser.error("it takes at least two seeds and one step")
    if not (0 < options.held_out <= 5000 and 0 < options.batch <= 5000):
        parser.error("--held-out and --batch must be between 1 and 5000")
    return options


def main() -> int:
    options = parse_options()
    task, console = Task(options), Console()
    runs = Table("Run", "First loss", "Last loss", "Held-out loss", "Exact match")

    def run(name: str, seed: int, steps: int, *, is_stock: bool = True) -> Outcome:
        console.print(f"Running: {name}")
        with warpfit.disabled() if is_stock else contextlib.nullcontext():
            outcome = fine_tune(options, task, seed, steps)
        ends = [f"{outcome.curve[i]:.5f}" if steps else "" for i in (0, -1)]
        runs.add_row(name, *ends, f"{outcome.held_out_loss:.5f}", f"{outcome.exact_match:.1%}")
        return outcome

    run("before fine-tuning", 0, 0)
    ours = run("warpfit, seed 0", 0, options.steps, is_stock=False)
    stock = [run(f"stock, seed {seed}", seed, options.steps) for seed in range(options.seeds)]
    gaps = Table("Measure", "warpfit against stock", "Between stock's seeds")
    agrees = True
    for name, distance in DISTANCES.items():
        gap = distance(ours, stock[0])
        variation = max(distance(*pair) for pair in itertools.combinations(stock, 2))
        gaps.add_row(name, f"{gap:.2g}", f"{variation:.2g}")
        agrees &= gap <= variation
    console.print(runs, gaps)
    warpfit.report()
    if not warpfit.stats()["launches"]:
        console.print("No kernel ran, so this compared stock with itself.")
        return 1
    console.print("warpfit agrees with stock." if agrees else "warpfit differs from stock.")
    return 0 if agrees else 1


if __name__ == "__main__":
    sys.exit(main())
