"""Holds what an optimization found, as plain data and as the tables that every format shows."""

import dataclasses
import json
import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

from warpfit._compile.export.optimize import Step
from warpfit._core.tables import Table
from warpfit._tools.optimize.meters import Measurement
from warpfit._tools.optimize.profiling import Region
from warpfit._tools.optimize.validation import Validation
from warpfit._tools.timing import LEAST_GAIN
from warpfit._tools.units import as_text

STOCK, OURS = "stock", "warpfit"
_MOST_ROWS = 15
# For each figure of a Measurement, its column and its text.
FIGURES: dict[str, tuple[str, Callable[[float], str]]] = {
    "seconds": (">Time", as_text),
    "first_call_seconds": (">First call", as_text),
    "peak_bytes": (">Peak memory", lambda count: f"{count / 2**20:,.2f} MiB"),
    "watts": (">Power", "{:.0f} W".format),
    "joules": (">Energy", lambda joules: f"{joules * 1e3:,.2f} mJ"),
}


@dataclass
class Report:
    """Has the fields of the JSON report, and words its verdict."""

    source: str
    device: str
    inputs: str
    versions: dict[str, str]
    regions: list[Region]
    steps: list[Step] = field(default_factory=list)
    refusal: str = ""  # why the model could not be fused
    validation: Validation | None = None
    measurements: list[Measurement] = field(default_factory=list)
    delivered: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    mode: str = "training"  # or "eval"

    @property
    def times(self) -> dict[str, float]:
        return {each.stack: each.seconds for each in self.measurements if each.seconds}

    @property
    def speedup(self) -> float | None:
        return self.times[STOCK] / self.times[OURS] if OURS in self.times else None

    @property
    def verdict(self) -> str:
        if self.validation is not None and not self.validation.passed:
            return f"The optimized model failed validation: {self.validation.cause}."
        if self.speedup is None:
            return f"Nothing got faster: {self.refusal}."
        if self.speedup < LEAST_GAIN:
            return f"Nothing got faster: warpfit runs at {self.speedup:.2f}x stock's speed."
        peers = {stack: time for stack, time in self.times.items() if stack not in (STOCK, OURS)}
        best = min(peers, key=peers.__getitem__, default=None)
        beside = (
            "" if best is None else f", and {peers[best] / self.times[OURS]:.2f}x that of {best}"
        )
        return f"warpfit runs at {self.speedup:.2f}x stock's speed{beside}."

    @property
    def remarks(self) -> list[str]:
        lines = [f"{x.stack} was not measured: {x.failure}" for x in self.measurements if x.failure]
        if (found := self.validation) is not None and found.allowed:
            limit = f"{found.error:.2g}, where {found.allowed:.2g} is allowed"
            lines.insert(0, f"The largest relative error against {found.against} is {limit}.")
        return lines + self.notes

    def as_json(self) -> str:
        fields = {"verdict": self.verdict, "speedup": self.speedup, **dataclasses.asdict(self)}
        if self.validation is not None and not math.isfinite(self.validation.error):
            fields["validation"] = dataclasses.asdict(self.validation) | {"error": None}
        return json.dumps(fields, indent=2) + "\n"

    def tables(self) -> list[Table]:
        tables = self._regions(), self._steps(), self._measurements()
        return [table for table in tables if table.rows]

    def _regions(self) -> Table:
        rows = [
            [x.module, ", ".join(x.ops), str(x.calls), as_text(x.seconds), f"{x.share:.1%}"]
            for x in self.regions
        ]
        columns = ["Region", "Ops", ">Calls", ">Time", ">Share"]
        return Table(columns, _shortened(rows), "Where stock spends its time")

    def _steps(self) -> Table:
        def runner(step: Step) -> str:
            return step.name if step.is_generated else f"PyTorch: {step.reason}".rstrip(": ")

        counts = Counter((", ".join(step.ops), runner(step)) for step in self.steps)
        rows = [[*key, str(count)] for key, count in counts.items()]
        generated = sum(step.is_generated for step in self.steps)
        title = f"What runs instead: {generated} of {len(self.steps)} steps are generated kernels"
        return Table(["Ops", "Run by", ">Calls"], _shortened(rows), title)

    def _measurements(self) -> Table:
        rows = []
        for each in self.measurements:
            if each.seconds:
                figures = [(getattr(each, name), text) for name, (_, text) in FIGURES.items()]
                time, *others = ("-" if value is None else text(value) for value, text in figures)
                rows.append([each.stack, time, f"{self.times[STOCK] / each.seconds:.2f}x", *others])
        time, *others = (column for column, _ in FIGURES.values())
        return Table(["Stack", time, ">Speed", *others], rows, "One forward pass")


def _shortened(rows: list[list[str]]) -> list[list[str]]:
    if len(rows) <= _MOST_ROWS + 1:
        return rows
    rest = [f"and {len(rows) - _MOST_ROWS} more, in the JSON", *[""] * (len(rows[0]) - 1)]
    return [*rows[:_MOST_ROWS], rest]
