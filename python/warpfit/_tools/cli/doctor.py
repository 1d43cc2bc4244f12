"""Defines `warpfit doctor`, which says what this machine has and whether a kernel runs on it."""

import argparse
import os
import shlex
from collections.abc import Iterator

import warpfit
from warpfit._core import runtime, supported
from warpfit._core.runtime import Finding
from warpfit._hf import names


def execute(_: argparse.Namespace) -> int:
    """Prints a line for each finding, and fails if kernels cannot run."""
    findings = runtime.diagnose()
    devices = [f.subject for f in findings if f.ok and f.subject.startswith(("cuda:", "cpu"))]
    excuse = _why_no_trial()
    trials = [] if excuse else list(_trials(devices))
    packages = supported.TORCH, names.TRANSFORMERS
    rows = [*findings, *map(_verdict, packages), *trials]
    print(f"warpfit {warpfit.__version__}")
    for name, value in sorted(os.environ.items()):
        if name.startswith("WARPFIT_") and value:
            print(f"  with {name}={shlex.quote(value)}")
    for subject, ok, detail in rows:
        print(f"  {'ok' if ok else '--'}  {subject:<14} {detail}")
    if not devices:
        print("Kernels cannot run here: that takes a GPU with NVRTC, or the host back end.")
    elif excuse:
        print(f"No kernel was tried, since {excuse}.")
    if devices == ["cpu"]:
        print("No GPU can be used, so jobs run on the CPU. That is for testing, and is not fast.")
    is_supported = not any(package.objection() for package in packages)
    return 0 if devices and is_supported and all(trial.ok for trial in trials) else 1


def _verdict(support: supported.Support) -> Finding:
    version = support.installed()
    if version is None:
        return Finding(support.package, False, f"not installed (supported: {support})")
    if objection := support.objection():
        return Finding(support.package, False, objection)
    detail = f"{version} (supported: {support}; tested up to {support.newest_tested})"
    if support.is_untested(version):
        detail += ". What has changed in it runs as stock, and warpfit.report() says so"
    return Finding(support.package, True, detail)


def _why_no_trial() -> str | None:
    if runtime.mode() == "frozen":
        return "the mode is frozen"
    if supported.TORCH.objection():
        return "this PyTorch is not supported"
    return None if supported.TORCH.installed() else "that takes PyTorch"


def _trials(devices: list[str]) -> Iterator[Finding]:
    import torch

    from warpfit import ops

    for device in devices:
        subject = f"run on {device}"
        if obstacle := runtime.unavailable(torch.device(device)):
            yield Finding(subject, False, obstacle)
            continue
        try:
            x = torch.randn(4, 256, device=device)
            with runtime.untuned():
                torch.testing.assert_close(
                    ops.rms_norm(x), torch.rms_norm(x, x.shape[-1:], eps=1e-6)
                )
        except (RuntimeError, AssertionError) as error:
            yield Finding(subject, False, str(error))
        else:
            yield Finding(subject, True, "rms_norm agrees with PyTorch")
