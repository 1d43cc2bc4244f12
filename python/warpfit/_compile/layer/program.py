"""Defines what became of one trace: guards, and then straight-line code or a reason for stock."""

import functools
import linecache
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from warpfit._compile.layer.in_place import apart, each_apart
from warpfit._core import ledger, verify
from warpfit._core.errors import Declined, Error
from warpfit._core.runtime import builtin
from warpfit._ops.spec import OpSpec
from warpfit._replay import layers
from warpfit._trace.guards import MISS, SCOPE, fingerprint, is_check

STOCK: Any = object()  # What a program returns if its guards hold, and it leaves the call to stock.
DROPOUT = "dropout"  # The op of a program that draws masks from seeds.

_Function = Callable[[tuple[Any, ...], dict[str, Any]], Any]


class Runner:
    """Is a program that is ready to be called with a function's arguments and keywords."""

    def __init__(self, program: "Program", subject: str, scope: dict[str, Any]) -> None:
        self._program, self._subject, self._scope = program, subject, scope
        self.guarded = self._compiled(program.source())
        self.draws_seeds = DROPOUT in program.detail.split(", ")

    @functools.cached_property
    def unguarded(self) -> _Function:
        """Serves a recomputation, which must run this program whatever has changed since."""
        fetches = [line for line in self._program.guards if not is_check(line)]
        return self._compiled(replace(self._program, guards=fetches or ["pass"]).entry_source())

    def _compiled(self, source: str) -> _Function:
        name = f"<warpfit program {hash(source) & 0xFFFFFFFF:08x} for {self._subject}>"
        linecache.cache[name] = len(source), None, source.splitlines(keepends=True), name
        exec(compile(source, name, "exec"), self._scope)
        function: _Function = self._scope["run"]
        return function


@dataclass(frozen=True)
class Program:
    """Is plain data, which holds no part of a model."""

    guards: list[str]
    fingerprints: dict[str, str]
    definitions: list[str]
    body: list[str]  # empty for a refusal
    detail: str  # the ops that it calls, or the reason for a refusal that is worth reporting
    # If the body may be replayed as a graph: the variables that it reads, the hidden states first.
    graph_inputs: list[str] = field(default_factory=list)
    prologue: list[str] = field(default_factory=list)  # what no graph may stand for
    # Each variable that stands for a copy of an argument, and that argument's.
    copies: dict[str, str] = field(default_factory=dict)

    def source(self) -> str:
        """Writes the module that defines `run(args, kwargs)`."""
        lines = list(self.definitions)
        if inputs := ", ".join(self.graph_inputs):
            lines += [f"def body({inputs}):", *(f"    {line}" for line in self.body)]
        return "\n".join([*lines, self.entry_source()])

    def entry_source(self) -> str:
        """Writes `run` alone, without what it calls."""
        if self.graph_inputs:  # A graph makes its own copies.
            given = [self.copies.get(name, name) for name in self.graph_inputs]
            places = tuple(i for i, name in enumerate(self.graph_inputs) if name in self.copies)
            first = f"args[0], {given[0]}, body, partial(each_apart, args, {places})"
            body = [f"return run_layer({first}, {', '.join(given)})"]
        else:
            body = [f"{own} = apart(args, {x!r}, {x})" for own, x in self.copies.items()]
            body += self.body or ["return STOCK"]
        lines = [
            "def run(args, kwargs):",
            "    try:",
            *(f"        {line}" for line in self.guards),
            "    except Exception:",
            "        return MISS",
            "    (entry or first_call()).calls += 1",
            *(f"    {line}" for line in (*self.prologue, *body)),
        ]
        return "\n".join(lines) + "\n"

    def link(
        self, stock: Callable[..., Any], subject: str, on_refusal: Callable[[], None]
    ) -> Runner:
        """Makes it callable in this process, for that function."""

        def adopt(name: str, candidate: Any) -> bool:
            is_known = fingerprint(candidate) == self.fingerprints[name]
            if is_known:
                scope[name] = candidate
            return is_known

        def failed(error: Error, op: OpSpec) -> Callable[..., Any]:
            """The program goes on with the op's reference: it may already have filled a cache."""
            ledger.decline(f"{op.name} in {subject}", error)
            return op.reference

        def leave(reason: str) -> None:
            """The program is about to make an opaque call, for this reason."""
            if verify.is_on_copies.get():
                raise Declined(f"a part that it calls may have effects, since {reason}")
            ledger.decline(subject, reason)

        def first_call() -> ledger.Entry:
            """A program that never runs gets no row in the report."""
            if not self.body:
                on_refusal()
            if self.body or self.detail:
                entry = (ledger.replaced if self.body else ledger.left)(subject, self.detail)
            else:
                entry = ledger.Entry(subject, False, "")
            scope["entry"] = entry
            return entry

        scope = SCOPE | dict.fromkeys(self.fingerprints, MISS)
        scope |= {
            each.__name__: each for each in (adopt, failed, leave, first_call, builtin, Error)
        }
        scope |= {"__name__": "warpfit", "STOCK": STOCK, "run_layer": layers.run}
        scope |= {"stock": stock, "entry": None, "partial": partial}
        scope |= {each.__name__: partial(each, object()) for each in (apart, each_apart)}
        return Runner(self, subject, scope)
