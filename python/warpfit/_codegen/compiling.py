"""Makes the jobs by which a program's templates are compiled side by side."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import torch

from warpfit._codegen.scripts import Launch
from warpfit._codegen.tensors import Buffer


def scratch_runs(launches: Sequence[Launch], device: torch.device) -> list[Callable[[], None]]:
    """Returns a run of each template on zeros. With those, no kernel checks its indices."""
    distinct = list({each.source.text: each for each in launches}.values())
    if len(distinct) < 2:
        return []

    def block(buffers: Iterable[Buffer]) -> torch.Tensor:
        largest = max((each.bytes for each in buffers), default=0)
        return torch.zeros(largest, dtype=torch.uint8, device=device)

    def run(launch: Launch) -> None:
        source = launch.source
        args: list[Any] = [
            (written if each in launch.writes else read)[: each.bytes].view(each.dtype)
            for each in source.buffers
        ]
        args += source.traced_numbers
        source.open()(*args)

    read = block(buffer for each in distinct for buffer in each.reads)
    written = block(buffer for each in distinct for buffer in each.writes)
    return [partial(run, each) for each in distinct]
