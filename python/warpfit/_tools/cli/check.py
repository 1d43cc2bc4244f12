"""Implements `warpfit check`, which tests a template against a PyTorch function.

The Python file defines `reference`, or only one public function. Its parameters are matched to the
template's inputs, scalars and options by name, or in order if one without a default has another
name. It returns the `out` and `inout` tensors in order, or changes the latter in place. An optional
input is given only if it takes that.

Inputs are normal values, unless values(low, high) gives a range. `list` arguments are not taken.

    Smoke           One small call. Without a GPU, also a compile for sm_90.
    Shapes          Each dimension from 5 to 2560, each dtype, and other scalars
    Configurations  Up to 48 of them, at two sizes
    Extreme values  Zeros, equal, tiny and large values. NaN and infinity are only noted.
    Determinism     Four runs give the same bits, so atomic float sums fail on a GPU.
    Edge sizes      0, 1, 2, and sizes beside powers of two up to 16,411
    Bounds          Misaligned tensors, and rows with gaps where `strided` allows them
    Speed           A large call is tuned, verified, and timed beside the reference.

Each case runs in the emulator, and then on the device between poisoned margins. A template with PTX
of its own, or with CUDA's headers other than those of 16-bit types, needs a GPU and skips the
emulator. All this happens in a child process, which is no sandbox. The first failure gives the exit
status 1. If a narrow `require` refuses the cases, name sizes with --set.

An element's error against float64 is divided by its size plus its tensor's root mean square. The
largest may be four times PyTorch's own, or four times what one float32 rounding of the inputs
changes, and in any case 1e-5 in float32 or two roundings in 16 bits. Integers must be equal.

--register copies the template, its headers and its reference to registered/NAME in the cache
folder. Delete that to undo it. A copy that is edited is ignored, and so is one whose header from an
absolute -I or CPATH has changed.

- The template must have one `out` and no `inout`, and the reference may import no file beside it.
- It replaces the same ATen ops with the same constants, on the dtypes, ranks and kind of device
  that were checked. Float scalars may differ, and sums and products may be swapped.
- Without a backward template, gradients come from running the reference again, so training may be
  slower than stock. `warpfit optimize` uses no registered templates.
"""

import argparse
import contextlib
import json
import shutil
from pathlib import Path
from typing import Any

from warpfit._core import registry
from warpfit._core.errors import ArgumentError, Error
from warpfit._core.report import counted
from warpfit._tools.check.child import outcome_of
from warpfit._tools.units import as_text


def execute(arguments: argparse.Namespace) -> int:
    """Tests a template against a PyTorch function, and registers it if that is asked for."""
    paths = [*filter(None, (arguments.template, arguments.against, arguments.backward))]
    if missing := next((path for path in paths if not path.is_file()), None):
        hint = ": that is a folder" if missing.is_dir() else ""
        raise ArgumentError(f"there is no file {str(missing)!r}{hint}")
    files = None
    with contextlib.suppress(Error):  # The check reports a template that cannot be read.
        files = registry.files_of(*paths)
    job: dict[str, Any] = {"settings": dict(arguments.set), "device": arguments.device}
    job |= zip(("template", "reference", "backward"), map(str, paths), strict=False)
    outcome = outcome_of(
        job, arguments.timeout, (lambda _: None) if arguments.json else _print_stage
    )
    contract = outcome.pop("contract", None)
    if arguments.json:
        print(json.dumps({"passed": contract is not None, **outcome}, indent=2))
    else:
        _conclude(outcome)
    if arguments.register and contract is not None:
        if files is None or registry.files_of(*paths) != files:
            raise Error("the files changed during the check, so nothing was registered")
        folder = _enrol(arguments.template.stem.lstrip(".") or "_", files, contract)
        if not arguments.json:
            print(f"Registered in {folder}. Delete that folder to undo it.")
    return int(contract is None)


def _print_stage(stage: dict[str, Any]) -> None:
    skipped = f" ({stage['skipped']} more were not taken)" if stage["skipped"] else ""
    print(f"ok    {stage['name']:15} {counted(stage['passed'], 'case')}{skipped}", flush=True)


def _enrol(name: str, files: registry.Files, contract: dict[str, Any]) -> Path:
    from warpfit._compile.passes.registered import can_be_found

    folder = registry.add(name, files, contract)
    try:
        if not can_be_found(name):
            raise Error(
                "the reference cannot be traced, since it depends on the data, draws random "
                "numbers or makes tensors from Python values"
            )
    except Error as error:
        shutil.rmtree(folder)
        raise Error(f"nothing was registered: {error}") from error
    return folder


def _conclude(outcome: dict[str, Any]) -> None:
    if (failure := outcome["failure"]) is not None:
        print(f"FAIL  {failure['stage']:15} {failure['case']}".rstrip(), failure["cause"], sep="\n")
    else:
        print(f"\nPassed on {' and '.join(outcome['places'])}. At {outcome['speed']['case']}:")
        _print_speed(outcome["speed"])
        if "backward_speed" in outcome:
            print("The backward pass, for which the reference also runs forward:")
            _print_speed(outcome["backward_speed"])
        if outcome["places"][-1] == "the CPU":
            print("These times say nothing about a GPU.")
    for note in outcome["notes"]:
        print(f"Note: {note}")


def _print_speed(speed: dict[str, Any]) -> None:
    ours, stock = speed["seconds"], speed["reference_seconds"]
    rate, winner = f"{speed['bytes'] / ours / 1e9:.1f} GB/s", speed["configuration"]
    print(f"  template   {as_text(ours):>10}  {rate}  {winner}".rstrip())
    print(f"  reference  {as_text(stock):>10}  The template is {stock / ours:.2f}x as fast.")
