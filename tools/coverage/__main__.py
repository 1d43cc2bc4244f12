"""Runs a tiny model of every causal-LM type in Transformers, stock and with warpfit.

    python -m tools.coverage                  # every type that has no result yet
    python -m tools.coverage llama gpt2       # these, again
    python -m tools.coverage --table docs/models.md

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
from collections.abc import Iterator
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from tools.coverage.table import table
from tools.coverage.training import Result, compare
from tools.coverage.uses import compare_uses
from warpfit._hf.generate import patience

_SECONDS_PER_TYPE = 300
_TABLE_START = "<!-- python -m tools.coverage writes the rest of this page. -->"


def _report_to(parent: Connection, model_type: str) -> None:
    result = compare(model_type)
    if "error" in result:
        result["uses"] = compare_uses(model_type, result["sensitivity"])
    parent.send(result)


def _verdicts(result: Result) -> list[str]:
    return [result["verdict"], *(use["verdict"] for use in result.get("uses", {}).values())]


def _in_own_processes(types: list[str], jobs: int) -> Iterator[tuple[str, Result]]:
    """A fork starts at once, and leaves the next type an empty report and all of the memory."""
    context, waiting = multiprocessing.get_context("fork"), types[::-1]
    running: dict[Any, tuple[str, Any, float]] = {}
    while waiting or running:
        while waiting and len(running) < jobs:
            receiver, sender = context.Pipe(duplex=False)
            child = context.Process(target=_report_to, args=(sender, waiting[-1]))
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
    parser.add_argument("--results", type=Path, default=Path("build/coverage.json"))
    parser.add_argument("--table", type=Path, help="a page whose table to rewrite")
    parser.add_argument("--jobs", type=int, default=1, help="how many types to run at once")
    options = parser.parse_args()
    if unknown := set(options.types) - set(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES):
        parser.error(f"Transformers has no causal LM of type {', '.join(sorted(unknown))}")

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
        "torch._inductor.config",
    ):
        importlib.import_module(module)  # Once, instead of in every fork.
    results = json.loads(options.results.read_text()) if options.results.exists() else {}
    options.results.parent.mkdir(parents=True, exist_ok=True)
    missing = [name for name in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES if name not in results]
    for model_type, result in _in_own_processes(options.types or missing, options.jobs):
        results[model_type] = result
        print(f"{model_type:28} {', '.join(_verdicts(result)):50} {result['reason']}", flush=True)
        draft = options.results.with_suffix(".draft")
        draft.write_text(json.dumps(results, indent=1))
        draft.replace(options.results)

    if options.table:
        introduction = options.table.read_text().partition(_TABLE_START)[0]
        options.table.write_text(f"{introduction}{_TABLE_START}\n\n{table(results)}")
    counts = Counter(verdict for result in results.values() for verdict in _verdicts(result))
    print(dict(counts))
    return 1 if counts["wrong"] or counts["unfinished"] else 0


if __name__ == "__main__":
    sys.exit(main())
