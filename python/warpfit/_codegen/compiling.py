"""Compiles a program's templates side by side, where its first run would take them in turn."""

import contextlib
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from warpfit._codegen.scripts import Launch
from warpfit._codegen.sizes import hint
from warpfit._codegen.sources import MOST_NARROW_INDEX
from warpfit._codegen.tensors import Buffer
from warpfit._compat.capture import capturing
from warpfit._core import runtime
from warpfit._core.errors import Error

_MOST_THREADS = 16
# On a CPU the scratch runs would take longer than the compilations.
DEVICE_TYPES = ("cuda",)


def compile_together(launches: Sequence[Launch], device: torch.device) -> None:
    """Runs each once, on zeros. With those, no kernel checks its indices."""
    distinct = list({each.source.text: each for each in launches}.values())
    if len(distinct) < 2 or device.type not in DEVICE_TYPES or capturing(device):
        return

    # On the caller's stream nothing has to be waited for, and no other thread's work is touched.
    stream = torch.cuda.current_stream(device) if device.type == "cuda" else None

    def block(buffers: Iterable[Buffer]) -> torch.Tensor:
        largest = max((each.bytes for each in buffers), default=0)
        return torch.zeros(largest, dtype=torch.uint8, device=device)

    def run(launch: Launch) -> None:
        source = launch.source
        args: list[Any] = [
            (written if each in launch.writes else read)[: each.bytes].view(each.dtype)
            for each in source.buffers
        ]
        args += [each.hint for each in source.lengths]
        if source.extents:
            args.append(max(map(hint, source.extents)) >= MOST_NARROW_INDEX)
        with torch.cuda.stream(stream) if stream else contextlib.nullcontext(), runtime.untuned():
            source.open()(*args)

    # The first run will meet any error again, and report it.
    with contextlib.suppress(Error, torch.OutOfMemoryError):
        read = block(buffer for each in distinct for buffer in each.reads)
        written = block(buffer for each in distinct for buffer in each.writes)
        with ThreadPoolExecutor(_MOST_THREADS) as pool:
            list(pool.map(run, distinct))
