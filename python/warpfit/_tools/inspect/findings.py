"""Holds an inspection as plain data, and words it as a table and as JSON."""

import json
import math
from typing import Any, NamedTuple

from warpfit._core.tables import Table
from warpfit._tools.units import as_text

CODE = ("source", "ptx", "cubin")


class Candidate(NamedTuple):
    """Is one configuration. Its fields are those of `wf_candidate` in warpfit.h."""

    configuration: str
    loss: str | None
    seconds: float
    registers: int
    spilled_bytes: int
    shared_bytes: int
    occupancy: float
    source: str
    ptx: str | None
    cubin: bytes


class Inspection(NamedTuple):
    """Has the fields of `wf_inspection` in warpfit.h."""

    key: str
    device: str
    sizes: str
    bytes: float
    flops: float
    peak_bytes: float
    peak_flops: float
    winner: str | None
    stored_winner: str | None
    candidates: list[Candidate]

    @classmethod
    def of(cls, fields: dict[str, Any]) -> "Inspection":
        """Reads what `Kernel.inspect` returns."""
        return cls(**fields)._replace(candidates=[Candidate(**row) for row in fields["candidates"]])

    @property
    def best(self) -> Candidate:
        """Returns the winner or, if nothing was timed, the default."""
        found = (each for each in self.candidates if each.configuration == self.winner)
        return next(found, self.candidates[0])

    @property
    def ranked(self) -> list[Candidate]:
        """Returns the candidates, the fastest first."""
        return sorted(self.candidates, key=lambda each: each.seconds or math.inf)

    def rates(self) -> dict[str, float | None]:
        """Returns the winner's rates, and their shares of the card's peaks, as far as known."""

        def over(amount: float | None, whole: float) -> float | None:
            return amount / whole if amount and whole else None

        moved, computed = over(self.bytes, self.best.seconds), over(self.flops, self.best.seconds)
        return {
            **{"bytes_per_second": moved, "share_of_bandwidth": over(moved, self.peak_bytes)},
            **{"flops_per_second": computed, "share_of_flops": over(computed, self.peak_flops)},
        }

    def outcome(self, candidate: Candidate) -> str:
        """Words a candidate's roles, and why it lost."""
        roles = {
            "winner": self.winner,
            "default": self.candidates[0].configuration,
            "in the cache": self.stored_winner,
        }
        held = [role for role, holder in roles.items() if holder == candidate.configuration]
        return "; ".join(held + (candidate.loss or "").strip().splitlines()[:2])

    def table(self) -> Table:
        """Returns a row for each candidate, without the columns of which nothing is known."""
        ranked = self.ranked
        columns = {"Configuration": [each.configuration or "(no tunables)" for each in ranked]}
        if self.winner is not None:
            columns[">Time"] = [as_text(each.seconds) if each.seconds else "-" for each in ranked]
        if self.best.cubin:
            texts = {
                ">Registers": "{0.registers}",
                ">Spills": "{0.spilled_bytes} B",
                ">Shared": "{0.shared_bytes:,} B",
                ">Occupancy": "{0.occupancy:.0%}",
            }
            for heading, text in texts.items():
                columns[heading] = [text.format(each) if each.cubin else "-" for each in ranked]
        columns["Outcome"] = [*map(self.outcome, ranked)]
        return Table(list(columns), list(zip(*columns.values(), strict=True)))

    def summary(self) -> str:
        """Words the winner's rates."""
        if self.winner is None:
            return "Nothing was timed, since only an architecture was given."
        rates, parts = self.rates(), []
        for rate, share, unit, scale in (
            ("bytes_per_second", "share_of_bandwidth", "GB/s", 1e9),
            ("flops_per_second", "share_of_flops", "TFLOP/s", 1e12),
        ):
            if amount := rates[rate]:
                of_peak = f" ({rates[share]:.0%} of the card's peak)" if rates[share] else ""
                parts.append(f"{amount / scale:,.4g} {unit}{of_peak}")
        took = f"On a sample of {self.sizes}, the winner takes {as_text(self.best.seconds)}"
        return f"{took}: {' and '.join(parts)}." if parts else f"{took}."

    def as_json(self) -> str:
        """Returns all but the code."""
        candidates = [
            {name: value for name, value in each._asdict().items() if name not in CODE}
            for each in self.candidates
        ]
        return json.dumps(self._asdict() | self.rates() | {"candidates": candidates}, indent=2)
