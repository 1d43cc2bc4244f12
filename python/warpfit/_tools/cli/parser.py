"""Declares the subcommands of `warpfit`, and their flags."""

import argparse
import ast
import contextlib
import math
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import warpfit
from warpfit._tools.bench.case import JOBS, STACKS

T = TypeVar("T")

USES = ("train", "generate")
_DTYPES = ("bfloat16", "float16", "float32")
_DEVICE_HELP = "cpu, cuda or cuda:N (default: the first GPU, or the CPU)"


def _value(read: Callable[[str], T], test: Callable[[T], object], kind: str) -> Callable[[str], T]:
    """Makes a flag's type, which refuses a text that cannot be read or that fails the test."""

    def parse(text: str) -> T:
        with contextlib.suppress(ValueError):
            if test(value := read(text)):
                return value
        raise argparse.ArgumentTypeError(f"{text!r} is not {kind}")

    return parse


def _name_and_number(text: str) -> tuple[str, float]:
    name, number = text.split("=")
    return name, float(number)


def _ends(text: str) -> tuple[int, int]:
    low, high = text.split("-") if "-" in text else (text, text)
    return int(low), int(high)


_device = _value(str, re.compile(r"cpu|cuda(:[0-9]{1,2})?").fullmatch, "cpu, cuda or cuda:N")
_seconds = _value(float, lambda seconds: 0 < seconds < 1e6, "a positive number")
_count = _value(int, lambda count: count > 0, "a positive whole number")
_mebibytes = _value(float, lambda size: size >= 0, "a number of MiB")
_setting = _value(_name_and_number, lambda pair: math.isfinite(pair[1]), "like COLS=4096")
_range = _value(_ends, lambda x: 1 <= x[0] <= x[1] < 1e9, "a size or a range such as 1-8192")


class _Command(argparse.ArgumentParser):
    """Ends a subcommand's help with the rest of its module's docstring."""

    def format_help(self) -> str:
        # To import that module might take seconds.
        source = Path(__file__).with_name(f"{self.prog.split()[-1]}.py").read_bytes()
        self.epilog = (ast.get_docstring(ast.parse(source)) or "").partition("\n\n")[2]
        self.formatter_class = argparse.RawDescriptionHelpFormatter
        return super().format_help()


def build() -> argparse.ArgumentParser:
    """Returns a parser whose result names the `subcommand`."""
    # An abbreviation would stop working on the day that a similar flag is added.
    parser = argparse.ArgumentParser("warpfit", description=warpfit.__doc__, allow_abbrev=False)
    parser.add_argument("--version", action="version", version=f"warpfit {warpfit.__version__}")
    commands = parser.add_subparsers(
        title="commands", dest="subcommand", required=True, metavar="COMMAND", parser_class=_Command
    )
    summary = "check the driver, the compilers and the cache, and run a kernel on each device"
    _add(commands, "doctor", summary)
    _run(_add(commands, "run", "run a script with warpfit.auto imported first"))
    _bench(_add(commands, "bench", "time a job under stock, warpfit and the installed peers"))
    _export(_add(commands, "export", "write a model as a folder that the C library can run"))
    _prewarm(_add(commands, "prewarm", "compile and tune ahead of time, into one bundle"))
    _cache(_add(commands, "cache", "list, show, verify, merge, prune or clear caches and bundles"))
    _check(_add(commands, "check", "test a template against a PyTorch function, and time it"))
    _inspect(_add(commands, "inspect", "time every configuration of a template, and show its code"))
    summary = "profile a model, generate fused kernels for it, and measure them"
    _optimize(_add(commands, "optimize", summary))
    _write(_add(commands, "write", "have a language model write a template for a PyTorch function"))
    return parser


def _add(commands: Any, name: str, summary: str) -> Any:
    return commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)


def _run(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--report", action="store_true", help="print the report at the end")
    add(
        "--verify",
        action="store_true",
        help="also run the first calls of each replaced part as stock, and fail on a difference",
    )
    add("-m", dest="is_module", action="store_true", help="SCRIPT names a module")
    add("command", nargs=argparse.PARSER, metavar="SCRIPT", help="and its arguments")


def _bench(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", type=Path, help="a causal LM's folder, or its config for random weights")
    add(
        "--job", choices=JOBS, default="full", help="a training step, or generate() (default: full)"
    )
    add("--batch", type=_count, help="default: 2 with adapters, and otherwise 1")
    add("--tokens", type=_count, help="in a row (default: 4096, 2048 with adapters, a prompt 512)")
    add("--new-tokens", type=_count, default=128, metavar="N", help="to generate (default: 128)")
    add("--checkpointing", action="store_true", help="train with gradient checkpointing")
    add("--dtype", choices=_DTYPES, default="bfloat16", help="default: bfloat16")
    add("--device", type=_device, help=_DEVICE_HELP)
    add("--stacks", nargs="+", choices=STACKS, help="default: all that can do the job")
    add(
        "--timeout",
        type=_seconds,
        default=1800,
        metavar="SECONDS",
        help="for each stage of a stack",
    )
    add("--json", type=Path, metavar="FILE", help="write the figures")
    add("--chart", type=Path, metavar="FILE", help="draw them, as .svg, .png or .pdf")


def _export(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("source", type=Path, help="a Transformers folder, or a file with Model and its inputs")
    add("-o", "--output", required=True, type=Path, metavar="FOLDER", help="the folder to write")
    add("--dtype", choices=_DTYPES, help="default: the model's own")
    add("--device", type=_device, help=f"to check it on: {_DEVICE_HELP}")
    add = parser.add_argument_group("for a Transformers folder").add_argument
    add("--adapter", type=Path, metavar="FOLDER", help="a PEFT adapter to put on the model")
    add("--forward", action="store_true", help="export a causal LM's forward pass, not a decoder")


def _prewarm(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("source", type=Path, help="a workload, an exported model, or a Transformers folder")
    add("-o", "--output", required=True, metavar="BUNDLE", help="the file to write")
    add("--template", action="append", default=[], metavar="FILE", help="one of yours; repeatable")
    add("--lengths", metavar="TEXT", help="of an exported model, as in 'batch=1-8 tokens=1-2048'")
    add = parser.add_mutually_exclusive_group().add_argument
    add("--device", type=_device, help=_DEVICE_HELP)
    add("--arch", metavar="LIST", help="such as sm_80,sm_90: default configurations, with no GPU")
    add = parser.add_argument_group("for a Transformers folder").add_argument
    add("--tokens", type=_range, metavar="LOW-HIGH", help="of a sequence (default: 1-8192)")
    add("--batch", type=_range, metavar="LOW-HIGH", help="sequences at once (default: 1)")
    add("--use", choices=USES, help="only this one (default: both)")
    add("--dtype", choices=_DTYPES, help="default: the config's")
    add("--autocast", choices=("bfloat16", "float16"), help="if the model runs under autocast")
    add("--save-workload", type=Path, metavar="FILE", help="keep the model's workload, to edit")


def _cache(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(
        title="actions",
        dest="action",
        required=True,
        metavar="ACTION",
        parser_class=argparse.ArgumentParser,
    )

    def action(name: str, summary: str, path: str | None = "a bundle or folder") -> Any:
        add = _add(actions, name, summary).add_argument
        add("--json", action="store_true", help="print one JSON object")
        if path is not None:
            add("path", nargs="?", type=Path, help=f"{path} (default: your cache)")
        return add

    action("list", "show each winner, its time and its gain over the default")
    add = action("show", "print generated templates, programs or verdicts")
    add("--name", required=True, help="the start of their names")
    action("verify", "check every record")
    add = action("merge", "write bundles and folders as one bundle", None)
    add("sources", nargs="+", metavar="SOURCE", help="the first with a key wins")
    add("-o", "--output", required=True, type=Path, metavar="BUNDLE", help="the file to write")
    add = action("prune", "remove damaged records, and the least recently used", "a folder")
    add("--mib", type=_mebibytes, default=math.inf, metavar="N", help="shrink to N MiB")
    action("clear", "remove every record", "a folder")


def _check(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("template", type=Path, help="a .cu file")
    add("--against", required=True, type=Path, metavar="FILE", help="defines `reference`")
    add("--backward", type=Path, metavar="FILE", help="a template for the gradients, to check too")
    add(
        "--set",
        action="append",
        default=[],
        type=_setting,
        metavar="NAME=N",
        help="a dimension's usual size, or the value of a scalar or an option; repeatable",
    )
    add("--device", type=_device, help=_DEVICE_HELP)
    add("--timeout", type=_seconds, default=120, metavar="SECONDS", help="for each case")
    add("--register", action="store_true", help="if it passes, use it in place of the reference")
    add("--json", action="store_true", help="print the outcome as JSON")


def _inspect(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("template", help="a .cu file, or the name of a built-in or a generated template")
    add("key", nargs="*", help="the call as `warpfit cache list` shows it: rows~4096 Elem=bf16")
    add("--json", action="store_true", help="print one JSON object")
    add("--plot", type=Path, metavar="FILE", help="draw the candidates, as .svg, .png or .pdf")
    add("--code", type=Path, metavar="DIR", help="write the winner's source, PTX, cubin and SASS")
    add("--configuration", metavar="TEXT", help="with --code: this one in place of the winner")
    add = parser.add_mutually_exclusive_group().add_argument
    add("--device", type=_device, help=_DEVICE_HELP)
    add("--arch", help="such as sm_90: only compile, with no GPU")


def _optimize(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("source", type=Path, help="a file with Model and its inputs, or a Transformers folder")
    add("-o", "--output", type=Path, metavar="DIR", help="for templates, a bundle and a module")
    add("--report", type=Path, metavar="STEM", help="writes STEM.json and STEM.html")
    add("--device", type=_device, help=_DEVICE_HELP)
    add("--dtype", choices=_DTYPES, help="default: the model's own")
    add("--eval", action="store_true", help="put the model in eval mode first")
    add("--no-compile", action="store_true", help="do not measure torch.compile")
    add("--seconds", type=_seconds, default=1.0, help="to time each stack for (default: 1)")
    add = parser.add_argument_group("for a Transformers folder").add_argument
    add("--batch", type=_count, default=1, help="sequences or images (default: 1)")
    add("--tokens", type=_count, default=128, help="in each sequence (default: 128)")
    add = parser.add_argument
    add("--write", type=_count, metavar="N", help="ask for templates of the N slowest ops left")
    _language_model(parser)


def _write(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("source", type=Path, help="a file with `reference` or Model, and get_inputs")
    add("-o", "--output", required=True, type=Path, metavar="DIR", help="a rerun goes on from it")
    add("--dry-run", action="store_true", help="print the next request, and send nothing")
    add("--device", type=_device, help=_DEVICE_HELP)
    add("--dtype", choices=_DTYPES, help="default: the inputs' own")
    add("--eval", action="store_true", help="put the model in eval mode first")
    _language_model(parser)


def _language_model(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group(
        "the language model", "Its key is WARPFIT_API_KEY."
    ).add_argument
    add("--url", help="of an OpenAI-compatible server, such as http://localhost:8080/v1")
    add("--model", metavar="NAME", help="as that server calls it")
    add("--rounds", type=_count, default=8, metavar="N", help="in all (default: 8)")
    add("--minutes", type=_seconds, default=60, metavar="N", help="for this run (default: 60)")
    add("--total-tokens", type=_count, default=200_000, metavar="N", help="default: 200000")
    add("--reply-tokens", type=_count, default=8192, metavar="N", help="default: 8192")
    add(
        "--patience",
        type=_seconds,
        default=600,
        metavar="SECONDS",
        help="for a reply (default: 600)",
    )
    add(
        "--timeout", type=_seconds, default=120, metavar="SECONDS", help="for a case (default: 120)"
    )
