"""Defines `warpfit optimize`, which profiles a model, fuses it, and says what that gained."""

import argparse
import shlex
import sys
from collections.abc import Callable
from pathlib import Path

from warpfit._core.errors import ArgumentError, Error
from warpfit._tools.cli import values


def register(add_parser: Callable[..., argparse.ArgumentParser]) -> None:
    """Adds `warpfit optimize` to the parser."""
    summary = "profile a model, generate fused kernels for it, and measure them"
    parser = add_parser("optimize", help=summary, description=summary)
    add = parser.add_argument
    add("source", type=Path, help="a file with Model and its inputs, or a Transformers folder")
    add("-o", "--output", type=Path, metavar="DIR", help="for templates, a bundle and a module")
    add("--report", type=Path, metavar="STEM", help="writes STEM.json and STEM.html")
    add("--device", type=values.device, help="cpu, cuda or cuda:N (default: a GPU, or the CPU)")
    add("--dtype", choices=("bfloat16", "float16", "float32"), help="default: the model's own")
    add("--eval", action="store_true", help="put the model in eval mode first")
    add("--no-compile", action="store_true", help="do not measure torch.compile")
    add("--seconds", type=values.seconds, default=1.0, help="to time each stack for (default: 1)")
    add = parser.add_argument_group("for a Transformers folder").add_argument
    add("--batch", type=_count, default=1, help="sequences or images (default: 1)")
    add("--tokens", type=_count, default=128, help="in each sequence (default: 128)")
    parser.set_defaults(execute=_execute)


def _count(text: str) -> int:
    if not (text.isascii() and text.isdigit() and int(text)):
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def _execute(arguments: argparse.Namespace) -> int:
    source, folder = arguments.source, arguments.output
    if not source.exists():
        raise ArgumentError(f"there is no file or folder {str(source)!r}")
    if source.name == "config.json":
        source = source.parent
    from warpfit._tools.optimize import views, workflow

    stem = arguments.report or Path(folder or "", f"{source.resolve().stem}.report")
    settings = workflow.Settings(
        source,
        device=arguments.device,
        dtype=arguments.dtype,
        shape=(arguments.batch, arguments.tokens),
        evaluates=arguments.eval,
        compiles=not arguments.no_compile,
        seconds=arguments.seconds,
        folder=folder,
    )
    try:
        for each in filter(None, (folder, stem.parent)):  # Before minutes are spent.
            each.mkdir(parents=True, exist_ok=True)
        report = workflow.optimize(settings, lambda now: print(f"warpfit: {now}", file=sys.stderr))
        views.show(report)
        for suffix, text in (("json", report.as_json()), ("html", views.as_html(report))):
            Path(f"{stem}.{suffix}").write_text(text, encoding="utf-8", errors="replace")
    except OSError as error:
        raise Error(f"cannot use {error.filename}: {error.strerror}") from error
    print(f"The report is in {stem}.json and {stem}.html.")
    if report.delivered:
        module, bundle = Path(report.delivered[0]), shlex.quote(report.delivered[-1])
        print(f"To use it: `model = {module.stem}.optimized(model)`, from {module}.")
        print(f"Call it under torch.no_grad(), in {report.mode} mode, on {report.inputs}.")
        print(f"With WARPFIT_BUNDLES={bundle} it compiles and tunes nothing.")
    has_failed = report.validation is not None and not report.is_valid
    return int(has_failed or (folder is not None and not report.delivered))
