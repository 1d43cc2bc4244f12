"""Implements `warpfit bench`, which times a job under stock, warpfit and the installed peers.

Each stack runs in a process of its own, and warpfit starts from an empty cache. A peer is tried
with each kind of attention that suits the model, and its fastest counts. Unsloth takes only adapter
jobs, and needs a checkpoint with a tokenizer. Adapters have rank 16, on all projections.

- A step's or a token's time is the median after a warm-up. A step includes clipping and AdamW, and
  a token's time leaves out the prompt.
- The first call includes compiling. torch.compile keeps whatever cache it has.
- The peak is what was allocated on the GPU while it was timed, with CUDA Graphs' pools in full.
- The distance from stock is relative, over the first ten losses or over 256 logits of three forced
  tokens. In bfloat16, rounding alone gives about 1e-4 for losses and 1e-2 for logits.
"""

import argparse
import dataclasses
import json
from collections.abc import Sequence
from importlib import metadata

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

import warpfit
from warpfit._core import runtime, tables
from warpfit._core.errors import ArgumentError
from warpfit._hf import folders
from warpfit._hf.bench import peers
from warpfit._tools import sources, timing
from warpfit._tools.bench import comparison
from warpfit._tools.bench.case import STACKS, Case, attentions_for, stacks_for
from warpfit._tools.bench.comparison import Outcome

# The batch and the tokens of the published figures.
_USUAL_SHAPES = {"full": (1, 4096), "lora": (2, 2048), "qlora": (2, 2048), "generate": (1, 512)}


def execute(arguments: argparse.Namespace) -> int:
    """Prints the figures, and writes the files that are asked for. It fails if warpfit has none."""
    if arguments.chart is not None:  # Before the work, since Matplotlib may be missing.
        from warpfit._tools.bench import chart
    _check(arguments)
    config = folders.on_meta(arguments.model, arguments.dtype).config
    device, card = timing.open_device(arguments.device, runtime.shared())
    batch, tokens = _USUAL_SHAPES[arguments.job]
    case = Case(
        *(str(arguments.model.resolve()), arguments.job, str(device), arguments.dtype),
        *(arguments.batch or batch, arguments.tokens or tokens),
        *(arguments.new_tokens, arguments.checkpointing),
    )
    outcomes = _compared(case, _variants(case, arguments.stacks, config), arguments.timeout)

    shape = f"{case.batch} x {case.tokens} tokens"
    title = f"{arguments.model}: {case.job}, {shape}, {case.dtype}, on {card}"
    failures = (f"{STACKS[x.stack]} has no figures: {x.failure}" for x in outcomes if x.failure)
    tables.show(title, _table(case, outcomes), *failures)
    if arguments.json is not None:
        versions = {"warpfit": warpfit.__version__}
        versions |= {name: metadata.version(name) for name in ("torch", "transformers")}
        document = {
            "case": case._asdict(),
            "card": card,
            "versions": versions,
            "stacks": [*map(dataclasses.asdict, outcomes)],
        }
        arguments.json.write_text(json.dumps(document, indent=2) + "\n", encoding="ascii")
    if arguments.chart is not None:
        chart.save(outcomes, title, arguments.chart)
    return int(any(each.failure for each in outcomes if each.stack == "warpfit"))


def _check(arguments: argparse.Namespace) -> None:
    """Refuses now what would otherwise fail after minutes of work."""
    sources.require_model(arguments.model)
    for path in filter(None, (arguments.json, arguments.chart)):
        if path.is_dir():
            raise ArgumentError(f"{path} is a folder")
        if not path.parent.is_dir():
            raise ArgumentError(f"there is no folder {path.parent}")
    if arguments.chart is not None and arguments.chart.suffix not in (".svg", ".png", ".pdf"):
        raise ArgumentError(f"the chart {arguments.chart} must end in .svg, .png or .pdf")
    if arguments.new_tokens < 2:
        raise ArgumentError("--new-tokens must be at least 2, since the first is not timed")
    if arguments.checkpointing and arguments.job == "generate":
        raise ArgumentError("--checkpointing is for training")


def _variants(case: Case, wanted: Sequence[str] | None, config: object) -> list[tuple[str, str]]:
    stacks = [*stacks_for(case)]
    if absent := set(wanted or ()) - {*stacks}:
        raise ArgumentError(
            f"{min(absent)} is not installed, or cannot do this job. These can: {', '.join(stacks)}"
        )
    has_window = peers.has_window(config, case.tokens)
    return [
        (stack, attention)
        for stack in stacks
        if stack in (wanted or stacks)
        for attention in attentions_for(case, stack, has_window=has_window)
    ]


def _compared(case: Case, variants: list[tuple[str, str]], timeout: float) -> list[Outcome]:
    columns = (
        BarColumn(),
        MofNCompleteColumn(),
        TimeElapsedColumn(),
        TextColumn("{task.description}"),
    )
    console = Console(stderr=True)
    with Progress(
        *columns, console=console, transient=True, disable=not console.is_terminal
    ) as bar:
        task = bar.add_task("", total=len(variants))

        def show(done: int, text: str) -> None:
            bar.update(task, completed=done, description=text)
            if not console.is_terminal:
                console.print(f"warpfit: {done}/{len(variants)} {text}", highlight=False)

        return comparison.compare(case, variants, timeout, show)


def _table(case: Case, outcomes: Sequence[Outcome]) -> tables.Table:
    unit, results = ("token", "logits") if case.job == "generate" else ("step", "losses")
    forms = {"ms": "{:.2f}", "tokens_per_second": "{:,.0f}", "over_stock": "{:.2f}x"}
    forms |= {"first_s": "{:.1f}", "peak_gib": "{:.2f}", "difference": "{:.1e}"}

    def cells(outcome: Outcome) -> list[str]:
        figures = ((form, getattr(outcome, name)) for name, form in forms.items())
        name = STACKS[outcome.stack] + f" ({outcome.attention})" * (outcome.attention != "sdpa")
        return [name, *("-" if x is None else form.format(x) for form, x in figures)]

    headings = (
        f"ms a {unit}",
        "Tokens/s",
        "Over stock",
        "First, s",
        "Peak GiB",
        f"From stock's {results}",
    )
    return tables.Table(["Stack", *(f">{each}" for each in headings)], [*map(cells, outcomes)])
