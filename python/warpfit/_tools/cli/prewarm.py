"""Implements `warpfit prewarm`, which compiles and tunes a workload or a model into one bundle."""

import argparse
import contextlib
import os
import re
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from warpfit._core import runtime as _runtime
from warpfit._core.errors import ArgumentError, Error
from warpfit._tools.cli import values

_CPU, _CUDA = 1, 2
_USES = ("train", "generate")
_MODEL_OPTIONS = ("tokens", "batch", "use", "dtype", "autocast", "save_workload")


def register(add_parser: Callable[..., argparse.ArgumentParser]) -> None:
    """Adds the command to the parser."""
    summary = "compile and tune ahead of time, into one bundle"
    parser = add_parser("prewarm", help=summary, description=summary)
    add = parser.add_argument
    add("source", type=Path, help="a workload file, or a Transformers model folder or config.json")
    add("-o", "--output", required=True, metavar="BUNDLE", help="the file to write")
    add("--template", action="append", default=[], metavar="FILE", help="one of yours; repeatable")
    add = parser.add_mutually_exclusive_group().add_argument
    add("--device", type=_device, help="cpu, cuda or cuda:N (default: the first GPU, or the CPU)")
    add("--arch", metavar="LIST", help="such as sm_80,sm_90: default configurations, with no GPU")
    add = parser.add_argument_group("for a model").add_argument
    add("--tokens", type=_range, metavar="LOW-HIGH", help="of a sequence (default: 1-8192)")
    add("--batch", type=_range, metavar="LOW-HIGH", help="sequences at once (default: 1)")
    add("--use", choices=_USES, help="only this one (default: both)")
    add("--dtype", choices=("bfloat16", "float16", "float32"), help="default: the config's")
    add("--autocast", choices=("bfloat16", "float16"), help="if the model runs under autocast")
    add("--save-workload", type=Path, metavar="FILE", help="keep the model's workload, to edit")
    parser.set_defaults(execute=_execute)


def _device(text: str) -> tuple[int, int]:
    kind, _, index = values.device(text).partition(":")
    return _CPU if kind == "cpu" else _CUDA, int(index or 0)


def _range(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"([0-9]{1,9})(?:-([0-9]{1,9}))?", text)
    if not match or not 1 <= int(match[1]) <= int(match[2] or match[1]):
        raise argparse.ArgumentTypeError(f"{text!r} is not a size or a range such as 1-8192")
    return int(match[1]), int(match[2] or match[1])


def _execute(arguments: argparse.Namespace) -> int:
    runtime = _runtime.shared()
    templates = [runtime.open(os.fsencode(path)) for path in arguments.template]
    try:
        with _workload(arguments) as workload, _progress() as progress:
            paths = os.fsencode(workload), os.fsencode(arguments.output)
            archs = None if arguments.arch is None else os.fsencode(arguments.arch)
            runtime.prewarm(*paths, templates, arguments.device or (0, 0), archs, progress)
    except KeyboardInterrupt:
        print("warpfit: interrupted; the same command goes on from here", file=sys.stderr)
        raise
    return 0


@contextlib.contextmanager
def _workload(arguments: argparse.Namespace) -> Iterator[Path]:
    source = arguments.source
    if not source.exists():
        hint = "" if source.suffix == ".toml" else ". A model is not downloaded: give its folder"
        raise ArgumentError(f"there is no file or folder {str(source)!r}{hint}")
    if not source.is_dir() and source.suffix != ".json":
        if given := next((name for name in _MODEL_OPTIONS if getattr(arguments, name)), None):
            raise ArgumentError(f"--{given.replace('_', '-')} is for a model, not for a workload")
        yield source
        return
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

    from warpfit._tools.prewarm.model import HollowModel
    from warpfit._tools.prewarm.ranges import Shape

    kind, index = arguments.device or (_CUDA, 0)
    device = f"cuda:{index}" if kind == _CUDA and index < torch.cuda.device_count() else "cpu"
    print(f"warpfit: finding the kernels that {arguments.source} calls", file=sys.stderr)
    model = HollowModel(arguments.source, device, arguments.dtype, arguments.autocast)
    least, most = map(Shape, arguments.batch or (1, 1), arguments.tokens or (1, 8192))
    return model.workload([arguments.use] if arguments.use else _USES, least, most)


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
