"""Runs an ATen graph as generated kernels, with calls to PyTorch for the rest."""

import threading
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import fx

from warpfit._codegen import kernels
from warpfit._codegen.autotune import Match, Side, scratch_runs
from warpfit._codegen.calls import PLAIN_FORMS, Call
from warpfit._codegen.loop_nests import LoopNest
from warpfit._codegen.lowering import Lowering, Role
from warpfit._codegen.schedule import Contest, Step, schedule
from warpfit._codegen.scripts import Launch, Script
from warpfit._codegen.sources import MOST_NARROW_INDEX
from warpfit._compat import pytree
from warpfit._compat.fake_tensors import unset_fake_temporarily
from warpfit._compat.schemas import OpOverload, is_random, named_arguments
from warpfit._core import ledger, runtime
from warpfit._core.errors import Error, FrozenError
from warpfit._core.report import counted
from warpfit._ir.graph import aten
from warpfit._ir.running import Run, compile_side_by_side
from warpfit._replay.programs import Replayed

# With fewer launches, a graph's own and its copies cost as much. A call of PyTorch counts as two.
_FEWEST_REPLAYED = 3
_WIDEST_ALIGNMENT = 16
# From about this many elements on, a kernel may need its variant with wide indices.
_LARGE = MOST_NARROW_INDEX // 4


class Program:
    """Takes its inputs as one list, which it empties. Nothing is compiled before the first call."""

    _boxed_call = True  # That is how AOTAutograd is told.

    def __init__(self, module: fx.GraphModule, role: Role, subject: str) -> None:
        self.steps: Side = []
        self.refusal = ""
        self.module, self._role, self._subject = module, role, subject
        self._rows: list[tuple[ledger.Entry, int]] = []
        self._run: Run = self._first_run
        self._foresees: Callable[[list[Any]], bool] | None = None
        self._variants: set[tuple[int, ...]] = set()
        self._lock = threading.Lock()
        try:
            with unset_fake_temporarily():
                self.lowering = lowering = Lowering(module, role)
                passed = [lowering.outputs, *((each.args, each.kwargs) for each in lowering.calls)]
                self._preamble = lowering.unknowns.definitions(pytree.tree_leaves(passed))
                self._foresees = lowering.unknowns.guard()
                self._plan = self._planned()
        except Exception as error:
            self._give_up(error)

    def __call__(self, inputs: list[Any]) -> Sequence[Any]:
        if self._foresees is not None and not self._foresees(inputs):
            ledger.decline(self._subject, "a length is 0, or a position has left its range")
            return self._stock(inputs)
        spare = inputs.copy() if self._role != "backward" or self._may_compile(inputs) else None
        try:
            results = self._run(inputs)
        except FrozenError:
            raise
        except Error as error:  # Inputs change only after the last kernel.
            if spare is None:
                raise
            self._make_plain()
            results = self._stock(spare)  # If this raises too, the inputs are at fault.
            self._give_up(error)
        for row, calls in self._rows:
            row.calls += calls
        return results

    def _may_compile(self, inputs: list[Any]) -> bool:
        """Tells whether a backward pass has to hold on to what it would free as it goes.

        Kernels are compiled for their tensors' alignment, and for whether 32 bits index those.
        """
        tensors = [each for each in inputs if isinstance(each, torch.Tensor)]
        alignments = [each.data_ptr() % _WIDEST_ALIGNMENT for each in tensors]
        variant = max(map(torch.numel, tensors), default=0) // _LARGE, *alignments
        is_new = variant not in self._variants
        self._variants.add(variant)
        return is_new or self._run == self._first_run

    def _planned(self) -> list[Call | Launch | Match]:
        device = self.lowering.device
        runtime.require(device)
        steps = schedule(self.lowering)

        def planned(step: Step) -> Call | Launch | Match:
            if isinstance(step, Contest):
                return Match(step, device, is_alone=len(steps) < _FEWEST_REPLAYED)
            return Launch(kernels.write(step), step.writes) if isinstance(step, LoopNest) else step

        return [planned(step) for step in steps]

    def _first_run(self, inputs: list[Any]) -> Sequence[Any]:
        with self._lock:
            if self._run == self._first_run:
                run = self._load()
                results = run(inputs)
                if self.is_replayable:
                    run = Replayed.of(run, self.lowering.device, self.updated)
                self._run = run
                self._report()
                return results
        return self._run(inputs)

    def _steps(self, chosen: Callable[[Match], Side]) -> Side:
        sides = (chosen(step) if isinstance(step, Match) else [step] for step in self._plan)
        return [step for side in sides for step in side]

    def _load(self) -> Run:
        lowering = self.lowering
        launches = [each for each in self._steps(Match.candidates) if isinstance(each, Launch)]
        compile_side_by_side(partial(scratch_runs, launches, lowering.device), lowering.device)
        self.steps = self._steps(lambda match: match.winner(lowering.unknowns.all.values()))
        self.script = Script(
            self.steps,
            lowering.inputs,
            lowering.outputs,
            preamble=self._preamble,
            constants=lowering.constants,
            trusts_inputs=self._role != "backward",
            is_replayable=self.is_replayable,
        )
        run: Run = self.script.load(lowering.device)
        return run

    @property
    def updated(self) -> list[int]:
        """The places of the inputs that it changes."""
        last = [each for each in self.lowering.calls if each.target is aten._foreach_copy_.default]
        return [self.lowering.inputs.index(each.buffer) for call in last for each in call.args[0]]

    @property
    def is_replayable(self) -> bool:
        lowering = self.lowering
        return (
            sum(1 + isinstance(step, Call) for step in self.steps) >= _FEWEST_REPLAYED
            and lowering.is_on_one_device
            and all(map(_can_be_captured, self.module.graph.nodes))
        )

    def _report(self) -> None:
        launches = sum(isinstance(step, Launch) for step in self.steps)
        calls = [step for step in self.steps if isinstance(step, Call)]
        names = (op_name(step.target) for step in calls if step.target in PLAIN_FORMS)
        known = [name.removeprefix("warpfit.").removesuffix("_backward") for name in names]
        parts = [counted(launches, "generated kernel"), *dict.fromkeys(known)]
        if library := sum(not step.reason for step in calls) - len(known):
            parts.append(counted(library, "library call"))
        left = Counter((op_name(step.target), step.reason) for step in calls if step.reason)
        row = ledger.replaced(self._subject, ", ".join(parts))
        self._rows = [(row, 1)] if launches or known else []
        self._rows += [(ledger.left(*each), count) for each, count in left.items()]

    def _give_up(self, cause: Exception) -> None:
        reason = ledger.decline(self._subject, cause, calls=0)
        self.steps, self.refusal, self._run = [], reason, self._stock
        self._rows = [(ledger.left(self._subject, reason), 1)]

    def _make_plain(self) -> None:
        """Takes the written kernels out of what `_stock` runs, since one may have failed."""
        nodes = [node for node in self.module.graph.nodes if node.target in PLAIN_FORMS]
        for node in nodes:
            node.target = PLAIN_FORMS[node.target]
        if nodes:
            self.module.recompile()

    def _stock(self, inputs: list[Any]) -> Sequence[Any]:
        args = inputs.copy()
        inputs.clear()
        results: Sequence[Any] = self.module.forward(*args)  # A call would print its errors.
        return results


def _can_be_captured(node: fx.Node) -> bool:
    target = node.target
    if node.op != "call_function" or not hasattr(target, "namespace"):
        return True
    if not isinstance(target, OpOverload) or target.namespace not in ("aten", "prims", "warpfit"):
        return False
    # A graph would go on using the number that the host drew during the capture.
    first = next(iter(pytree.tree_leaves(node.meta.get("val"))), None)
    if is_random(target) and getattr(first, "is_cpu", False):
        return False
    # Attention keeps its dropout's seed on the host or on the device, as it is captured or not,
    # and a recurrent layer keeps a state of its own.
    given = named_arguments(target, node.args, node.kwargs)
    return not (given.get("dropout_p") or (given.get("dropout") and given.get("train")))


def op_name(target: Any) -> str:
    """Returns the name by which the report knows a call's target."""
    return str(getattr(target, "overloadpacket", None) or getattr(target, "__name__", target))
