"""Implements `warpfit export`, which writes a model as a folder that the C library can run.

The folder is run through the C API, and kept only if its results are PyTorch's to within 1e-4 in
float32, 1e-2 in float16 and 8e-2 in bfloat16. A forward pass is compared at the examples' lengths,
at longer ones and at 1. A decoder is compared on a left-padded batch, and with stock's generate().
Only the steps of the device in use are so checked, and it needs room for the weights twice: if a
GPU lacks that, pass --device cpu. After a failure an earlier export stays as it was, and a folder
with other files is refused.

- A branch on a length becomes a requirement, which is printed and which a run must meet. A decoder
  must serve every length up to 64, which rules out those that scan in chunks, as Mamba-2 does.
- A decoder gets a KV cache if it takes positions, and its tokens meet only in Transformers'
  attention interface under a causal mask or a window. Otherwise each token reads the whole sequence
  again, and the export says so. The cache holds every token, even under a window.
- A sequence may not pass max_position_embeddings, nor a length at which a dynamic RoPE changes.
- LoRA adapters stay unmerged, and bitsandbytes' 4-bit weights stay packed. On a CPU, export those
  before the model's first call. Experts need Transformers 5.
- A tie in a top-k goes to the first element, as on a GPU. PyTorch on a CPU may choose another, and
  the check then fails.
- Products of float32 weights use no tensor cores.
"""

import argparse
import sys
from pathlib import Path
from typing import Any

import torch

from warpfit._core import runtime
from warpfit._core.errors import ArgumentError, blamed_on
from warpfit._export import folder
from warpfit._tools import sources, timing
from warpfit._tools.export.api import export_into
from warpfit._tools.optimize.problem import Problem

# Enough for a model's ops to show, and few enough to compare quickly.
_EXAMPLE_SHAPE = 2, 16


def execute(arguments: argparse.Namespace) -> int:
    """Exports the model, and says what the folder takes and gives."""
    source: Path = arguments.source
    sources.require_model(source)
    if source.is_dir():
        from warpfit._hf import folders
        from warpfit._hf.export import checkpoint

        if not folders.has_weights(source):
            raise ArgumentError(f"{source} has no weights of a Transformers model")
    elif arguments.adapter is not None or arguments.forward:
        raise ArgumentError(f"--adapter and --forward are for a folder, but {source} is a file")
    device, name = timing.open_device(arguments.device, runtime.shared())
    dtype = arguments.dtype and getattr(torch, arguments.dtype)
    with folder.drafting(arguments.output) as draft:
        print(f"warpfit: exporting {source}, and checking it on {name}", file=sys.stderr)
        problem = Problem(source, device, dtype, _EXAMPLE_SHAPE)
        model = problem.model.eval()
        inputs: Any = problem.inputs(0).args if source.is_file() else None
        if source.is_dir():
            with blamed_on("reading the adapter or the tokenizer"):
                model = checkpoint.with_adapter(model, arguments.adapter)
                checkpoint.save_tokenizer(model, source, draft)
            inputs = checkpoint.examples(model, problem.inputs(0).args, arguments.forward)
        made = export_into(draft, model, inputs, None)
    print(
        f"Exported to {arguments.output}. Its relative distance from PyTorch is {made.error:.1e}."
    )
    for port, kind in made.tensors.items():
        print(f"  {port}: {kind}")
    for line in (*(f"It requires {each}." for each in made.requirements), *made.notes):
        print(line)
    return 0
