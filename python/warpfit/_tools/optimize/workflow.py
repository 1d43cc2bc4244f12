"""Profiles, fuses, validates, measures and delivers, in that order."""

import contextlib
import os
import re
import runpy
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from warpfit import _native
from warpfit._compile.export import optimize as export
from warpfit._core import runtime as _runtime
from warpfit._core import switch
from warpfit._core.errors import ArgumentError, Error, summary
from warpfit._hf import hooks
from warpfit._tools.optimize import delivery, problem, profiling, validation
from warpfit._tools.optimize.meters import Measurement, Meter
from warpfit._tools.optimize.report import OURS, STOCK, Report, Step
from warpfit._tools.timing import Work

_FROZEN = 3
_TUNE_SECONDS = 600


@dataclass
class Settings:
    """Holds the command's options."""

    source: Path
    device: str | None
    dtype: str | None
    shape: tuple[int, int]
    evaluates: bool
    compiles: bool
    seconds: float
    folder: Path | None


def optimize(settings: Settings, on_stage: Callable[[str], None]) -> Report:
    """Runs every stage, and tells `on_stage` of each as it starts."""
    device = torch.device(settings.device or ("cuda" if torch.cuda.is_available() else "cpu"))
    if obstacle := _runtime.unavailable(device):
        raise ArgumentError(obstacle)
    hooks.install()
    on_device = torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext()
    with tempfile.TemporaryDirectory() as scratch, on_device, torch.no_grad():
        try:
            return _Workflow(settings, device, Path(scratch), on_stage).run()
        except torch.OutOfMemoryError as error:
            raise Error(
                "there is too little memory, since stock's results are kept beside warpfit's; "
                f"try smaller inputs. {summary(error)}"
            ) from error


class _Workflow:
    def __init__(
        self,
        settings: Settings,
        device: torch.device,
        scratch: Path,
        on_stage: Callable[[str], None],
    ) -> None:
        self._settings, self._device, self._scratch, self._say = settings, device, scratch, on_stage
        dtype = settings.dtype and getattr(torch, settings.dtype)
        self._problem = problem.load(settings.source, device, dtype or None, settings.shape)
        self._inputs = self._problem.inputs(0)

    def run(self) -> Report:
        model, device = self._problem.model, self._device
        if self._settings.evaluates:
            model.eval()
        self._say("profiling")
        # The model's file may import warpfit.auto.
        with switch.disabled(), problem.blamed_on("the model's forward pass"):
            stock = self._measured(STOCK, model)
            if model.training and validation.is_random(self._problem, self._inputs):
                self._problem.notes.append("It draws random numbers, so it is put in eval mode.")
                stock = self._measured(STOCK, model.eval())
            regions = profiling.rank(model, self._inputs, device)
        name = torch.cuda.get_device_name(device) if device.type == "cuda" else "the CPU"
        versions = {"warpfit": _native.version(), "PyTorch": str(torch.__version__)}
        report = Report(str(self._settings.source), name, str(self._inputs), versions, regions)
        report.measurements, report.notes = [stock], self._problem.notes
        report.mode = "training" if model.training else "eval"
        ours = self._fuse(report)
        if self._settings.compiles and ours:
            modes = ("default", "reduce-overhead") if device.type == "cuda" else ("default",)
            report.measurements += map(self._compiled, modes)
        report.measurements += ours
        if stock.watts is None:
            report.notes.append("Power is measured only on a GPU, with the package nvidia-ml-py.")
        return report

    def _work(self, run: Callable[..., Any]) -> Work:
        args, kwargs = self._inputs
        return lambda: run(*args, **kwargs)

    def _measured(self, stack: str, run: Callable[..., Any]) -> Measurement:
        meter = Meter(stack, self._device)
        meter.first_call(self._work(run))
        return meter.steady(self._work(run), self._settings.seconds)

    def _compiled(self, mode: str) -> Measurement:
        stack = "torch.compile" if mode == "default" else f"torch.compile, {mode}"
        self._say(f"measuring {stack}")
        torch.compiler.reset()
        try:
            return self._measured(stack, torch.compile(self._problem.model, mode=mode))
        except Exception as error:  # It needs Triton on a GPU, and a C++ compiler on a CPU.
            return Measurement(stack, failure=f"{type(error).__name__}: {summary(error)}")

    def _fuse(self, report: Report) -> list[Measurement]:
        """Fuses in a new cache, which makes the first call a cold one and becomes the bundle."""
        self._say("fusing and tuning")
        meter, made = Meter(OURS, self._device), []
        ops = {op for region in report.regions for op in region.ops}
        with _own_runtime(self._scratch / "cache", tune_seconds=_TUNE_SECONDS):
            try:
                meter.first_call(
                    lambda: made.append(export.optimize(self._problem.model, *self._inputs))
                )
            except Error as error:
                report.refusal = str(error)
                return []
            (optimized,) = made
            report.steps = [
                Step(each.name, list(each.ops), each.source is not None, each.reason)
                for each in optimized.regions()
            ]
            self._say("validating and measuring")
            report.validation = validation.validate(self._problem, optimized, ops)
            if not report.is_valid:
                return []
            measurement = meter.steady(self._work(optimized), self._settings.seconds)
        if self._settings.folder is not None:
            self._say("delivering")
            try:
                report.delivered = [*map(str, self._deliver(optimized, self._settings.folder, ops))]
            except Error as error:
                report.notes.append(f"It could not be delivered: {error}.")
        return [measurement]

    def _deliver(self, optimized: export.Optimized, folder: Path, ops: set[str]) -> list[Path]:
        """Writes the module, which must pass the same validation with nothing but its bundle."""
        stem = re.sub(r"\W", "_", self._settings.source.resolve().stem, flags=re.ASCII)
        name = f"fused_{stem}"
        paths = [*delivery.write(optimized, folder, name), folder / f"{name}.wfb"]
        (self._scratch / "cache").mkdir(exist_ok=True)
        _native.merge_caches([os.fsencode(self._scratch / "cache")], os.fsencode(paths[-1]))
        # Through a link, since a list of bundles cannot hold a path with a colon.
        (link := self._scratch / "bundle").symlink_to(paths[-1].resolve())
        with _own_runtime(self._scratch / "empty", bundles=os.fsencode(link), mode=_FROZEN):
            module = runpy.run_path(str(paths[0]))["optimized"](self._problem.model)
            found = validation.validate(self._problem, module, ops)
        if not found.passed:
            raise Error(f"{paths[0]} fails validation and must not be used: {found.cause}")
        return paths


@contextlib.contextmanager
def _own_runtime(cache: Path, bundles: bytes = b"", **options: Any) -> Iterator[None]:
    folders, path = _runtime.nvrtc_folders(), os.fsencode(cache)
    runtime = _native.Runtime(cache_dir=path, bundles=bundles, nvrtc_dirs=folders, **options)
    with _runtime.replaced_by(runtime):
        yield
