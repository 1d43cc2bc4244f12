"""Implements `warpfit prewarm`, which compiles and tunes a workload or a model into one bundle.

The bundle is written whole or not at all, and replaces a file only if that is a bundle too.
Finished steps stay in the cache, so the same command goes on after an interruption. A winner that
the cache has is kept: set WARPFIT_CACHE to an empty folder to tune afresh. With
WARPFIT_MODE=default nothing is tuned. A template of yours goes by its file's name, and hides a
built-in of that name.

A Transformers model is run on a few short inputs, with no weights and no launches, and the sizes
that it asks for are stretched over the ranges. That covers full fine-tuning and generate() with the
default attention, and for sm_90 also Hopper's GEMM and attention. Only a recorded job brings the
timings of those against the libraries, so without one they take every call that fills the GPU.
Record a job instead if it has frozen weights, adapters or hooks, or a sliding window in float32 or
on the CPU. So too on the CPU if from_pretrained maps misaligned weights from a file.

For an exported decoder, `tokens` bounds a prompt together with all that is generated from it. A
length that is not named is 1, but `tokens` goes up to 2048.
"""

import argparse
import contextlib
import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from warpfit._core import runtime
from warpfit._core.errors import ArgumentError, Error
from warpfit._tools import sources
from warpfit._tools.cli.parser import USES

_MODEL_OPTIONS = ("tokens", "batch", "use", "dtype", "autocast", "save_workload")


def execute(arguments: argparse.Namespace) -> int:
    """Writes the bundle."""
    templates = [runtime.shared().open(os.fsencode(path)) for path in arguments.template]
    device = runtime.device_named(arguments.device)
    try:
        with _workload(arguments) as workload, _progress() as progress:
            paths = os.fsencode(workload), os.fsencode(arguments.output)
            texts = arguments.arch, arguments.lengths
            archs, lengths = (None if each is None else os.fsencode(each) for each in texts)
            runtime.shared().prewarm(*paths, templates, device, archs, lengths, progress)
    except KeyboardInterrupt:
        print("warpfit: interrupted; the same command goes on from here", file=sys.stderr)
        raise
    return 0


@contextlib.contextmanager
def _workload(arguments: argparse.Namespace) -> Iterator[Path]:
    source = arguments.source
    sources.require_model(source)
    if (source / "plan.json").exists() or not (source.is_dir() or source.suffix == ".json"):
        if given := next((name for name in _MODEL_OPTIONS if getattr(arguments, name)), None):
            raise ArgumentError(
                f"--{given.replace('_', '-')} is for a Transformers folder. "
                "A workload has its own sizes, and an export takes --lengths"
            )
        yield source
        return
    if arguments.lengths is not None:
        raise ArgumentError(f"--lengths is for an export. For {source}, use --batch and --tokens")
    with tempfile.TemporaryDirectory() as folder:
        path = arguments.save_workload or Path(folder, "model.toml")
        text = _workload_of_model(arguments)
        try:
            # A repeated command may find its own file, but must not undo a person's edits.
            if path.exists() and path.read_bytes() != text.encode():
                raise ArgumentError(f"{path} holds something else, so it is not replaced")
            path.write_text(text, encoding="ascii")
        except OSError as error:
            raise Error(f"cannot write {path}: {error.strerror}") from error
        yield path


def _workload_of_model(arguments: argparse.Namespace) -> str:
    import torch

    from warpfit._compat import cards
    from warpfit._tools.prewarm.model import HollowModel
    from warpfit._tools.prewarm.ranges import Shape

    kind, _, number = (arguments.device or "cuda").partition(":")
    index = int(number or 0)
    device = f"cuda:{index}" if kind == "cuda" and index < torch.cuda.device_count() else "cpu"
    print(f"warpfit: finding the kernels that {arguments.source} calls", file=sys.stderr)
    model = HollowModel(arguments.source, device, arguments.dtype, arguments.autocast)
    least, most = map(Shape, arguments.batch or (1, 1), arguments.tokens or (1, 8192))
    if arguments.arch is None:
        for_hopper = cards.of(torch.device(device)).has_wgmma
    else:
        for_hopper = "sm_90" in arguments.arch
    # A workload that is kept may later be prewarmed for any card.
    for_hopper = for_hopper or arguments.save_workload is not None
    return model.workload([arguments.use] if arguments.use else USES, least, most, for_hopper)


@contextlib.contextmanager
def _progress() -> Iterator[Callable[[str, int, int], None]]:
    from rich import progress
    from rich.console import Console

    console = Console(stderr=True)
    columns = progress.BarColumn(), progress.MofNCompleteColumn(), progress.TimeElapsedColumn()
    bars = progress.Progress(
        "{task.description}", *columns, console=console, disable=not console.is_terminal
    )
    tasks: dict[str, progress.TaskID] = {}
    tenths: set[tuple[str, int]] = set()

    def show(stage: str, done: int, total: int) -> None:
        if stage not in tasks:
            tasks[stage] = bars.add_task(stage, total=total)
        bars.update(tasks[stage], completed=done)
        if bars.disable and (tenth := (stage, 10 * done // total)) not in tenths:
            tenths.add(tenth)
            print(f"{stage} {done}/{total}", file=sys.stderr)

    with contextlib.nullcontext() if bars.disable else bars:
        yield show
