"""Takes a proposed template through the gate, then through calls that its author cannot know."""

import functools
import math
import os
import random
import statistics
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from warpfit._compile.export import optimize as export
from warpfit._core import reference_file, runtime
from warpfit._core.errors import Error
from warpfit._core.template import Template
from warpfit._tools import timing
from warpfit._tools.check import gate
from warpfit._tools.check.cases import Case, Failure, Skipped
from warpfit._tools.check.trial import Place
from warpfit._tools.inspect.findings import Inspection
from warpfit._tools.optimize.problem import Function

_UNSEEN_CASES = 12
_MOST_SHORTFALL = 61
_TURNS, _SECONDS_A_TURN = 3, 0.15
_MOST_PROFILE_ROWS = 8


class Examination(gate.Gate):
    """Adds the stage "unseen", and times the template against all that could run in its place."""

    _chance: random.Random = random.SystemRandom()

    def stages(self) -> dict[str, Callable[[], None]]:
        usual = {name: stage for name, stage in super().stages().items() if name != "speed"}
        return usual | {"unseen": self._unseen, "speed": self._contest}

    def _with_new_values(self, case: Case) -> Case:
        return replace(case, seed=self._chance.getrandbits(48))

    def _unseen(self) -> None:
        example = self._base.sized(**self._inventor.given_sizes)
        for _ in range(_UNSEEN_CASES):
            case = self._base
            for name in self._chance.sample(list(example.sizes), len(example.sizes)):
                size = round(math.exp(self._chance.uniform(0, math.log(2 * example.sizes[name]))))
                if self._is_small(other := case.sized(**{name: size})) and self._is_defined(other):
                    case = other
            self._demand(case, self._places)
        # The emulator would take too long, but a tail may go missing only in a large grid.
        for name, size in example.sizes.items():
            shorter = max(size - self._chance.randint(1, _MOST_SHORTFALL), 1)
            if self._is_defined(case := example.sized(**{name: shorter})):
                self._demand(case, self._places[-1:])
        self._demand(example, self._places[-1:])

    def _is_defined(self, case: Case) -> bool:
        try:
            self._trial(self._places[-1], case).expected()
        except Skipped:
            return False
        return True

    def _demand(self, case: Case, places: list[Place]) -> None:
        """A template must not pass by refusing all but the sizes that its author was shown."""
        for place in places:
            trial = self._trial(place, self._with_new_values(case))
            try:
                trial.verify()
            except Skipped as error:
                if self._is_defined(case):
                    raise Failure(f"it must take these sizes too, but {error}") from error
                self._skipped += 1
            else:
                self._passed += 1

    def _contest(self) -> None:
        name, device, _ = self._places[-1]
        case = self._with_new_values(self._base.sized(**self._inventor.given_sizes))
        tuner = runtime.create(self._cache, mode=runtime.TUNE, tune_seconds=math.inf)
        place = Place(name, device, tuner.open(self._template))
        self._demand(case, [place])
        arguments = self._trial(place, case).arguments
        tensors = [arguments[each].to(device) for each in self._inventor.inputs]
        reference = Function(reference_file.load(Path(self._job["reference"])))
        with runtime.replaced_by(tuner):
            sides: dict[str, Callable[..., Any]] = {"PyTorch": reference}
            try:
                sides["warpfit's generated kernels"] = export.optimize(reference, tensors)
            except Error as error:
                self._report(note=f"No kernels could be generated: {error}")
            sides["ours"] = ours = Template(os.fsdecode(self._template))
            works = {side: functools.partial(run, *tensors) for side, run in sides.items()}
            turns = [
                [timing.seconds_per_call(work, device, _SECONDS_A_TURN) for work in works.values()]
                for _ in range(_TURNS)
            ]
            # A kernel could count its calls, and stop working once it is being timed.
            self._demand(case, [place])
            winner = ours.configuration(*tensors)
        rivals = dict(zip(works, map(statistics.median, zip(*turns, strict=True)), strict=True))
        seconds, profile = rivals.pop("ours"), self._profile(place, case)
        speed = {"seconds": seconds, "rivals": rivals, "configuration": winner, "profile": profile}
        self._report(speed=speed)

    @staticmethod
    def _profile(place: Place, case: Case) -> str:
        key = " ".join(f"{name}={size}" for name, size in case.sizes.items()).encode()
        found = Inspection.of(
            place.kernel.inspect(key, runtime.device_named(str(place.device)), None)
        )
        table = found.table()
        rows = [[each.lstrip(">") for each in table.columns], *table.rows[:_MOST_PROFILE_ROWS]]
        return "\n".join([*map(" | ".join, rows), found.summary()])


if __name__ == "__main__":
    gate.main(Examination)
