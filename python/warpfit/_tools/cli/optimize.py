"""Implements `warpfit optimize`, which profiles, fuses, validates, measures and delivers.

A file follows KernelBench's convention: Model(*get_init_inputs()) is called on get_inputs(), or a
function `reference` stands for the model. It stays in training mode, unless --eval is given or it
draws random numbers. A Transformers folder runs in eval mode on random tokens or pixels. The model
may change its buffers and inputs in place. It cannot be traced if it branches on a tensor's values,
counts its calls, fills a cache or has a forward hook.

Results and changed state are held to a float64 run on three new draws, with the tolerance of
`warpfit check`, or 2^-8 where PyTorch permits TF32. A model that cannot run in float64, or that
draws random numbers in eval mode, is held to stock: within 1e-4 in float32, 0.01 in float16 and
0.08 in bfloat16. The exit status is 1 if that fails, or if -o has nothing to deliver.

A time is the median of five rounds of back-to-back calls, and a gain under 3% counts as none. The
first call starts from an empty cache for warpfit alone. The peak leaves out weights and inputs.
Power and energy need a GPU and nvidia-ml-py. The tables also go to NAME.report.json and .html.

Keep the delivered files in one folder: the templates, fused_NAME.py, its constants in
fused_NAME.pt, and the bundle fused_NAME.wfb. The module runs the original model if the call has
other shapes, dtypes or Python arguments, gradients, autocast or hooks. It does so with one warning
if the model's settings or your code differ, or if a kernel fails. Installed packages are known only
by name, so deliver anew after an upgrade that changes what a model computes.

--write leaves its templates in written/, and the delivered module does not call them. It asks for
no products and no attention.
"""

import argparse
import contextlib
import os
import re
import runpy
import shlex
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from warpfit import _native
from warpfit._compile.export import optimize as export
from warpfit._core import runtime, switch
from warpfit._core.errors import ArgumentError, Error, blamed_on, summary, with_type
from warpfit._hf import hooks
from warpfit._tools import timing
from warpfit._tools.optimize import delivery, leftovers, profiling, validation, views
from warpfit._tools.optimize.meters import Measurement, Meter
from warpfit._tools.optimize.problem import Problem
from warpfit._tools.optimize.report import OURS, STOCK, Report
from warpfit._tools.write.chat import Chat

_TUNE_SECONDS = 600


def execute(arguments: argparse.Namespace) -> int:
    """Optimizes the model, prints the report, and writes it to files."""
    if not arguments.source.exists():
        raise ArgumentError(f"there is no file or folder {str(arguments.source)!r}")
    if arguments.source.name == "config.json":
        arguments.source = arguments.source.parent
    folder = arguments.output
    if arguments.write and folder is None:
        raise ArgumentError("--write keeps its templates in the folder of -o, so it needs that")
    stem = arguments.report or Path(folder or "", f"{arguments.source.resolve().stem}.report")
    try:
        for each in filter(None, (folder, stem.parent)):  # Before minutes are spent.
            each.mkdir(parents=True, exist_ok=True)
        report = _optimize(arguments)
        views.show(report)
        for suffix, text in (("json", report.as_json()), ("html", views.as_html(report))):
            Path(f"{stem}.{suffix}").write_text(text, encoding="utf-8", errors="replace")
    except OSError as error:
        raise Error(f"cannot use {error.filename}: {error.strerror}") from error
    except torch.OutOfMemoryError as error:
        raise Error(
            "there is too little memory, since stock's results are kept beside warpfit's; "
            f"try smaller inputs. {summary(error)}"
        ) from error
    print(f"The report is in {stem}.json and {stem}.html.")
    if report.delivered:
        module, bundle = Path(report.delivered[0]), shlex.quote(report.delivered[-1])
        print(f"To use it: `model = {module.stem}.optimized(model)`, from {module}.")
        print(f"Call it under torch.no_grad(), in {report.mode} mode, on {report.inputs}.")
        print(f"With WARPFIT_BUNDLES={bundle} it compiles and tunes nothing.")
    has_failed = report.validation is not None and not report.validation.passed
    return int(has_failed or (folder is not None and not report.delivered))


def _optimize(arguments: argparse.Namespace) -> Report:
    device, name = timing.open_device(arguments.device, runtime.shared())
    hooks.install()
    on_device = torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext()
    with tempfile.TemporaryDirectory() as scratch, on_device, torch.no_grad():
        return _Workflow(arguments, device, Path(scratch)).run(name)


class _Workflow:
    def __init__(self, arguments: argparse.Namespace, device: torch.device, scratch: Path) -> None:
        self._arguments, self._device, self._scratch = arguments, device, scratch
        self._chat = Chat.of(arguments) if arguments.write else None
        dtype = arguments.dtype and getattr(torch, arguments.dtype)
        shape = arguments.batch, arguments.tokens
        self._problem = Problem(arguments.source, device, dtype, shape)
        self._inputs = self._problem.inputs(0)

    def run(self, device_name: str) -> Report:
        arguments, model, device = self._arguments, self._problem.model, self._device
        if arguments.eval:
            model.eval()
        _say("profiling")
        # The model's file may import warpfit.auto.
        with switch.disabled(), blamed_on("the model's forward pass"):
            stock = self._measured(STOCK, model)
            tests = validation.is_random, validation.draws_on_the_host
            if model.training and any(draws(model, self._inputs) for draws in tests):
                self._problem.notes.append("It draws random numbers, so it is put in eval mode.")
                stock = self._measured(STOCK, model.eval())
            regions = profiling.rank(model, self._inputs, device)
        versions = {"warpfit": _native.version(), "PyTorch": str(torch.__version__)}
        report = Report(str(arguments.source), device_name, str(self._inputs), versions, regions)
        report.measurements, report.notes = [stock], self._problem.notes
        report.mode = "training" if model.training else "eval"
        ours = self._fuse(report)
        if ours and not arguments.no_compile:
            modes = ("default", "reduce-overhead") if device.type == "cuda" else ("default",)
            report.measurements += map(self._compiled, modes)
        report.measurements += ours
        if stock.watts is None:
            report.notes.append("Power is measured only on a GPU, with the package nvidia-ml-py.")
        return report

    def _measured(self, stack: str, run: Callable[..., Any]) -> Measurement:
        meter = Meter(stack, self._device)
        meter.first_call(self._inputs.given_to(run))
        return meter.steady(self._inputs.given_to(run), self._arguments.seconds)

    def _compiled(self, mode: str) -> Measurement:
        stack = "torch.compile" if mode == "default" else f"torch.compile, {mode}"
        _say(f"measuring {stack}")
        torch.compiler.reset()
        try:
            return self._measured(stack, torch.compile(self._problem.model, mode=mode))
        except Exception as error:  # It needs Triton on a GPU, and a C++ compiler on a CPU.
            return Measurement(stack, failure=with_type(error))

    def _fuse(self, report: Report) -> list[Measurement]:
        """Fuses in a new cache, which makes the first call a cold one and becomes the bundle."""
        _say("fusing and tuning")
        meter, model, made = Meter(OURS, self._device), self._problem.model, []
        ops = {op for region in report.regions for op in region.ops}
        cold = runtime.create(self._scratch / "cache", bundles=b"", tune_seconds=_TUNE_SECONDS)
        with runtime.replaced_by(cold):
            try:
                meter.first_call(lambda: made.append(export.optimize(model, *self._inputs)))
            except Error as error:
                report.refusal = str(error)
                return []
            (optimized,) = made
            report.steps = optimized.steps()
            _say("validating and measuring")
            report.validation = validation.validate(self._problem, optimized, ops)
            if not report.validation.passed:
                return []
            measurement = meter.steady(self._inputs.given_to(optimized), self._arguments.seconds)
        if (folder := self._arguments.output) is not None:
            _say("delivering")
            try:
                report.delivered = [*map(str, self._deliver(optimized, folder, ops))]
            except Error as error:
                report.notes.append(f"It could not be delivered: {error}.")
        if self._chat is not None:
            device = self._device, report.device
            report.notes += leftovers.write(
                optimized, self._inputs, device, self._chat, self._arguments
            )
        return [measurement]

    def _deliver(self, optimized: export.Optimized, folder: Path, ops: set[str]) -> list[Path]:
        """Writes the module, which must pass the same validation with nothing but its bundle."""
        stem = re.sub(r"\W", "_", self._arguments.source.resolve().stem, flags=re.ASCII)
        name = f"fused_{stem}"
        paths = [*delivery.write(optimized, folder, name), folder / f"{name}.wfb"]
        (self._scratch / "cache").mkdir(exist_ok=True)
        _native.merge_caches([os.fsencode(self._scratch / "cache")], os.fsencode(paths[-1]))
        # Through a link, since a list of bundles cannot hold a path with a colon.
        (link := self._scratch / "bundle").symlink_to(paths[-1].resolve())
        frozen = runtime.create(self._scratch / "empty", bundles=bytes(link), mode=runtime.FROZEN)
        with runtime.replaced_by(frozen):
            module = runpy.run_path(str(paths[0]))["optimized"](self._problem.model)
            found = validation.validate(self._problem, module, ops)
        if not found.passed:
            raise Error(f"{paths[0]} fails validation and must not be used: {found.cause}")
        return paths


def _say(stage: str) -> None:
    print(f"warpfit: {stage}", file=sys.stderr)
