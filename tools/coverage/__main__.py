"""Runs a tiny model of every causal-LM type in Transformers, stock and with warpfit.

    python -m tools.coverage                  # every type that has no result yet
    python -m tools.coverage llama gpt2       # these, again
    python -m tools.coverage --table docs/models.md
    python -m tools.coverage --export --table docs/reference/exported.md

It exits with 1 if any type's results differ from stock's.
"""

import argparse
import contextlib
import importlib
import json
import multiprocessing
import os
import sys
import time
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from tools.coverage.exports import compare_export, export_table
from tools.coverage.table import table
from tools.coverage.training import Result, compare
from tools.coverage.uses import compare_uses
from warpfit._hf.generate import patience

_SECONDS_PER_TYPE = 300
_TABLE_START = "<!-- python -m tools.coverage writes the rest of this page. -->"

Work = Callable[[str], Result]


def _compare_all(model_type: str) -> Result:
    result = compare(model_type)
    if "error" in result:
        result["uses"] = compare_uses(model_type, result["sensitivity"])
    return result


def _report_to(parent: Connection, work: Work, model_type: str) -> None:
    torch.set_num_threads(1)  # A fork has no pool, and autograd's threads would race to make it.
    parent.send(work(model_type))


def _verdicts(result: Result) -> list[str]:
    return [result["verdict"], *(use["verdict"] for use in result.get("uses", {}).values())]


def _in_own_processes(work: Work, types: list[str], jobs: int) -> Iterator[tuple[str, Result]]:
    """A fork starts at once, and leaves the next type an empty report and all of the memory."""
    context, waiting = multiprocessing.get_context("fork"), types[::-1]
    running: dict[Any, tuple[str, Any, float]] = {}
    while waiting or running:
        while waiting and len(running) < jobs:
            receiver, sender = context.Pipe(duplex=False)
            child = context.Process(target=_report_to, args=(sender, work, waiting[-1]))
            child.start()
            sender.close()
            running[receiver] = waiting.pop(), child, time.monotonic() + _SECONDS_PER_TYPE
        ready = wait(list(running), timeout=1)
        for receiver, (model_type, child, deadline) in list(running.items()):
            if receiver in ready or time.monotonic() > deadline:
                result = {"verdict": "unfinished", "reason": "it crashed or ran out of time"}
                with contextlib.suppress(EOFError):
                    result = receiver.recv() if receiver in ready else result
                child.kill()
                child.join()
                del running[receiver]
                yield model_type, result


def main() -> int:
    parser = argparse.ArgumentParser(
        prog="python -m tools.coverage",
        description=__doc__,
        formatter_class=argparse.RawTextHelpFormatter,
    )
    parser.add_argument("types", nargs="*", metavar="TYPE")
    parser.add_argument("--export", action="store_true", help="export each, instead of training")
    parser.add_argument("--results", type=Path, help="the file to resume from")
    parser.add_argument("--table", type=Path, help="a page whose table to rewrite")
    parser.add_argument("--jobs", type=int, default=1, help="how many types to run at once")
    options = parser.parse_args()
    if unknown := set(options.types) - set(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES):
        parser.error(f"Transformers has no causal LM of type {', '.join(sorted(unknown))}")
    work, as_table = (compare_export, export_table) if options.export else (_compare_all, table)
    options.results = options.results or Path(
        f"build/{'exports' if options.export else 'coverage'}.json"
    )

    os.nice(10)
    patience.is_waived.set(True)
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # Or no fork could start CUDA.
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    for module in (
        "transformers.modeling_utils",
        "warpfit.auto",
        "warpfit._compile.layer.build",
        "warpfit._tools.export.api",
        "torch._inductor.config",
    ):
        importlib.import_module(module)  # Once, instead of in every fork.
    results = json.loads(options.results.read_text()) if options.results.exists() else {}
    options.results.parent.mkdir(parents=True, exist_ok=True)
    missing = [name for name in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES if name not in results]
    for model_type, result in _in_own_processes(work, options.types or missing, options.jobs):
        results[model_type] = result
        print(f"{model_type:28} {', '.join(_verdicts(result)):50} {result['reason']}", flush=True)
        draft = options.results.with_suffix(".draft")
        draft.write_text(json.dumps(results, indent=1))
        draft.replace(options.results)

    if options.table:
        introduction = options.table.read_text().partition(_TABLE_START)[0]
        options.table.write_text(f"{introduction}{_TABLE_START}\n\n{as_table(results)}")
    counts = Counter(verdict for result in results.values() for verdict in _verdicts(result))
    print(dict(counts))
    return 1 if counts["wrong"] or counts["unfinished"] else 0


if __name__ == "__main__":
    sys.exit(main())
