"""Takes a template through the stages of the check, in a child process that reports as it goes."""

import contextlib
import functools
import itertools
import json
import os
import random
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from warpfit._compat.pytree import tree_map_only
from warpfit._core import reference_file, runtime
from warpfit._core.errors import ArgumentError, Error
from warpfit._tools import timing
from warpfit._tools.check.backward import BackwardInventor
from warpfit._tools.check.cases import EXTREMES, NOT_FINITE, Case, Failure, Inventor, Skipped
from warpfit._tools.check.trial import POISONS, Place, Trial, same_bits

_FIRST_SIZES = (64, 128, 32, 256, 16, 8, 4, 3, 2, 1, 512, 1024)
_USUAL_SIZES = (5, 24, 96, 200, 768, 2560)
_EDGE_SIZES = (0, 1, 2, 31, 33, 127, 257, 1025, 4099, 16411)
_ODD_SIZES = (67, 35, 13, 7, 3)
_MOST_ELEMENTS = 1 << 18
_MOST_CONFIGURATIONS = 48
_TIMED_ELEMENTS = {"cpu": 1 << 20, "cuda": 1 << 24}
_OTHER_SCALAR = 0.3125
_ARCH = "sm_90"
_CPU = torch.device("cpu")

Report = Callable[..., None]


class Gate:
    """Takes a template through the stages, and reports each."""

    def __init__(
        self, job: dict[str, Any], report: Report, forward: Inventor | None = None
    ) -> None:
        """With `forward`, it is the job's backward template that is checked."""
        self._job, self._report = job, report
        self._prefix = "" if forward is None else "backward "
        self._cache = Path(job["cache"])
        self._template = os.fsencode(job["template" if forward is None else "backward"])
        self._places = self._open_places()
        if forward is None:
            function = reference_file.load(Path(job["reference"]))
            self._inventor = Inventor(self._places[-1].kernel, function, job["settings"])
        else:
            self._inventor = BackwardInventor(forward, self._places[-1].kernel)
        self._signatures: dict[str, Any] = {}
        self._passed = self._skipped = 0

    def stages(self) -> dict[str, Callable[[], None]]:
        """Returns them in their order."""
        return {
            "smoke": self._smoke,
            "shapes": self._shapes,
            "configurations": self._configurations,
            "extreme values": self._extremes,
            "determinism": self._determinism,
            "edge sizes": self._edges,
            "bounds": self._bounds,
            "speed": self._speed,
        }

    def run(self) -> None:
        """Runs every stage, and raises Failure at the first that the template fails."""
        for name, stage in self.stages().items():
            self._passed = self._skipped = 0
            self._report(stage=self._prefix + name, case="")
            stage()
            if not self._passed and name != "edge sizes":
                raise Failure("the declaration or the reference refuses every case")
            self._report(passed=self._passed, skipped=self._skipped)
        if self._prefix:
            return
        if self._job.get("backward"):
            self._report(stage="backward loading", case="")
            Gate(self._job, self._report, self._inventor).run()
        contract = self._inventor.terms._asdict() | {
            "numbers": self._inventor.numbers,
            "devices": sorted({place.device.type for place in self._places}),
            "signatures": list(self._signatures.values()),
        }
        self._report(contract=contract, places=[place.name for place in self._places])

    def _open_places(self) -> list[Place]:
        """The last is the device on which the template is to run."""
        plain = runtime.create(self._cache, mode=runtime.DEFAULT)
        device, name = timing.open_device(self._job["device"], plain)
        places = [Place(name, device, plain.open(self._template))]
        if plain.obstacle(False, 0) is None:
            emulator = runtime.create(self._cache, mode=runtime.DEFAULT, emulate=True)
            places.insert(0, Place("the emulator", _CPU, emulator.open(self._template)))
        else:
            self._report(note="There is no emulator here, so only canaries guard bounds.")
        return places

    def _trial(self, place: Place, case: Case) -> Trial:
        self._report(case=f"{case}, on {place.name}")
        return Trial(self._inventor, place, case)

    def _verify(self, cases: Iterable[Case], places: list[Place] | None = None) -> None:
        for case in cases:
            for place in places or self._places:
                trial = self._trial(place, case)
                try:
                    results = trial.verify()
                except Skipped:
                    self._skipped += 1
                    continue
                self._passed += 1
                if place is self._places[-1]:
                    self._remember(trial, results)

    def _remember(self, trial: Trial, results: list[Tensor]) -> None:
        tensors = [*(trial.arguments[name] for name in self._inventor.inputs), *results]
        kinds = [(str(x.dtype).removeprefix("torch."), list(x.shape)) for x in tensors]
        self._signatures.setdefault(repr([(dtype, len(shape)) for dtype, shape in kinds]), kinds)

    def _smoke(self) -> None:
        inventor, device = self._inventor, self._places[-1]
        given = {*inventor.terms.pairs.values(), *self._job["settings"]}
        for name, value in inventor.numbers.items():
            if not self._prefix and inventor.parameters[name].default is None and name not in given:
                self._report(note=f"The reference has no {name}, so it is {value}. See --set.")
        self._base = self._first_case()
        if device.device.type == "cuda" and len(self._places) > 1:
            try:
                self._trial(self._places[0], self._base).run()
            except (Failure, Skipped) as error:
                # The GPU will tell PTX, which the emulator lacks, from a real fault of compiling.
                if isinstance(error, Skipped) or re.search("error:|cannot link", str(error)):
                    self._report(note="The emulator cannot run it, so only canaries guard bounds.")
                    del self._places[0]
        self._verify([self._base])
        if device.device.type == "cpu":
            trial = self._trial(device, self._base)
            try:
                device.kernel.compile(trial.values(trial.on_device()), _ARCH)
            except Error as error:
                if "error" in str(error) and not isinstance(error, ArgumentError):
                    raise Failure(f"it does not compile for {_ARCH}: {error}") from error
                self._report(note=f"It was not compiled for a GPU: {error}")
        # Sizes that no block or vector divides, as far as the declaration allows them.
        self._odd = self._base
        for name, size in zip(inventor.dimensions, itertools.cycle(_ODD_SIZES), strict=False):
            if self._is_taken(odd := self._odd.sized(**{name: size})):
                self._odd = odd

    def _first_case(self) -> Case:
        """Small sizes where those are taken, and otherwise the caller's."""
        inventor, refusal = self._inventor, ""
        for given, size in itertools.product(({}, inventor.given_sizes), _FIRST_SIZES):
            sizes = dict.fromkeys(inventor.dimensions, size) | given
            case = Case(sizes, inventor.numbers, inventor.dtypes[0])
            if given or inventor.elements(case) <= _MOST_ELEMENTS:
                if (reason := self._refusal(case)) is None:
                    return case
                refusal = refusal or reason
        raise Failure(
            f"{refusal}\nNo size that was tried is taken. Others can be given with --set."
        )

    def _refusal(self, case: Case, *, asks_reference: bool = True) -> str | None:
        trial = self._trial(self._places[-1], case)
        try:
            trial.configurations()
            if asks_reference:
                trial.expected()
        except Skipped as error:
            return str(error)
        return None

    def _is_taken(self, case: Case) -> bool:
        return self._is_small(case) and self._refusal(case) is None

    def _is_small(self, case: Case) -> bool:
        elements = self._inventor.elements
        return elements(case) <= max(_MOST_ELEMENTS, elements(self._base))

    def _each_dimension(self, sizes: Iterable[int]) -> Iterator[Case]:
        """The others shrink where the call would be too large."""
        for name, size in itertools.product(self._inventor.dimensions, sizes):
            shrunk = replace(self._base, sizes={n: min(s, 3) for n, s in self._odd.sizes.items()})
            varied = (start.sized(**{name: size}) for start in (self._odd, self._base, shrunk))
            yield from itertools.islice(filter(self._is_small, varied), 1)

    def _shapes(self) -> None:
        inventor, odd = self._inventor, self._odd
        self._verify(self._each_dimension(_USUAL_SIZES))
        has_many = any(line.folds for line in inventor.parameters.values())
        for dtype, axes in itertools.product(inventor.dtypes, range(3 if has_many else 1)):
            self._verify([replace(odd, dtype=dtype, extra_axes=axes)])
        self._verify(replace(self._base, dtype=dtype) for dtype in inventor.dtypes[1:])
        for name, value in inventor.numbers.items():
            if isinstance(value, float) and name in inventor.terms.pairs.values():
                self._verify([replace(odd, numbers=odd.numbers | {name: _OTHER_SCALAR})])

    def _configurations(self) -> None:
        # A long last dimension takes several blocks, or several turns of a loop.
        longer = (self._odd.sized(**{name: 2600}) for name in self._inventor.dimensions[-1:])
        bases = [self._odd, next(filter(self._is_taken, longer), self._base)]
        for place, base in itertools.product(self._places, bases):
            try:
                found = self._trial(place, base).configurations()
            except Skipped:
                continue
            if len(found) > _MOST_CONFIGURATIONS:
                self._report(
                    note=f"{_MOST_CONFIGURATIONS} of {len(found)} configurations were run."
                )
                found = random.Random(0).sample(found, _MOST_CONFIGURATIONS)
            self._verify(
                (replace(base, configuration=each or None) for each in found or [""]), [place]
            )

    def _extremes(self) -> None:
        for dtype in self._inventor.dtypes:
            self._verify(replace(self._odd, dtype=dtype, values=name) for name in EXTREMES)
        for name in NOT_FINITE:
            trial = self._trial(self._places[-1], replace(self._odd, values=name))
            with contextlib.suppress(Skipped):
                pairs = zip(trial.run(), trial.expected(), strict=True)
                if not all(torch.equal(ours.isfinite(), stock.isfinite()) for ours, stock in pairs):
                    note = f"Given {name}, other results are finite than the reference's."
                    self._report(note=note)

    def _determinism(self) -> None:
        for place, case in itertools.product(self._places, (self._odd, self._base)):
            trial = self._trial(place, case)
            try:
                first, *others = (trial.run(poison) for poison in POISONS * 2)
            except Skipped:
                continue
            for results in others:
                for name, *pair in zip(self._inventor.results, first, results, strict=True):
                    if not same_bits(*pair):
                        raise Failure(
                            f"{name} differs between runs: it depends on the order of atomics, on "
                            "a race, or on what its memory held before"
                        )
            self._passed += 1

    def _edges(self) -> None:
        self._verify(self._each_dimension(_EDGE_SIZES))
        self._verify([replace(self._base, sizes=dict.fromkeys(self._base.sizes, 1))])

    def _bounds(self) -> None:
        dtypes = self._inventor.dtypes
        for base, layout in itertools.product((self._odd, self._base), ("misaligned", "strided")):
            self._verify(replace(base, layout=layout, dtype=x) for x in {dtypes[0], dtypes[-1]})

    def _speed(self) -> None:
        inventor, (name, device, _) = self._inventor, self._places[-1]
        tuner = runtime.create(self._cache, mode=runtime.TUNE)
        place = Place(name, device, tuner.open(self._template))
        case = self._timed_case(_TIMED_ELEMENTS[device.type])
        trial = self._trial(place, case)
        tensors = trial.on_device()
        ours = functools.partial(place.kernel, *trial.values(tensors))
        copies = tree_map_only(Tensor, lambda x: x.to(device, copy=True), trial.arguments)
        stock = functools.partial(inventor.call, copies)
        with runtime.tuned_at_once():
            self._verify([case], [place])
            ours()
        winner = place.kernel.selected(trial.values(tensors))
        seconds = [timing.seconds_per_call(each, device, 0.25) for each in (ours, stock)]
        speed = {
            **{"case": str(case), "configuration": winner},
            **{"seconds": seconds[0], "reference_seconds": seconds[1]},
            "bytes": sum(tensor.nbytes for tensor in tensors.values()),
        }
        self._report(**{"backward_speed" if self._prefix else "speed": speed})

    def _timed_case(self, most: int) -> Case:
        """The sizes that were not given double in turn, up to `most` elements."""
        inventor = self._inventor
        case = self._base.sized(**inventor.given_sizes)
        if (reason := self._refusal(case)) is not None:
            raise Failure(f"the sizes of --set are not taken: {reason}")
        growing = [name for name in inventor.dimensions if name not in inventor.given_sizes]
        while growing:
            name = growing.pop(0)
            larger = case.sized(**{name: 2 * case.sizes[name]})
            size = inventor.elements(larger)
            if size <= most and not self._refusal(larger, asks_reference=size <= _MOST_ELEMENTS):
                case = larger
                growing.append(name)
        return case


def main(kind: type[Gate] = Gate) -> None:
    """Runs the job that the command has put on the command line."""
    job = json.loads(sys.argv[1])
    with open(job["channel"], "w", buffering=1) as channel, torch.no_grad():

        def report(**event: Any) -> None:
            print(json.dumps(event), file=channel)

        sys.path.insert(0, str(Path(job["reference"]).resolve().parent))  # As for a script.
        try:
            kind(job, report).run()
        except (Failure, Skipped, Error) as error:
            report(failure=str(error))
        except Exception as error:  # After a fault on a GPU, PyTorch's next call raises.
            report(failure=f"{type(error).__name__}: {error}")


if __name__ == "__main__":
    main()
