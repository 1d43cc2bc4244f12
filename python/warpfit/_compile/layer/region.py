"""Runs a function as a program wherever one has been proven for its arguments."""

import contextlib
import dataclasses
import threading
import weakref
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from types import FunctionType
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

from warpfit._compat import checkpoints, modes, module_hooks, modules
from warpfit._compile import store
from warpfit._compile.layer.program import STOCK, Program, Runner
from warpfit._core import ledger, runtime, switch, verify
from warpfit._core.errors import Error
from warpfit._ops import contests
from warpfit._ops.dropout import counting_draws
from warpfit._trace.adapters import Adapters
from warpfit._trace.guards import MISS

if TYPE_CHECKING:
    from warpfit._compile.layer.build import Builder

_Outcome = tuple[Any, Runner | None]  # a call's result or STOCK, and the runner that gave it

_MOST_PROGRAMS = 128
_MOST_HINTS = 4096
_MOST_TRACES_PER_MODULE = 24
_BY_PARTS = "by parts"
TOO_EARLY = "it has not yet run long enough to be worth compiling"

# PyTorch has one stack of pre-dispatch modes for all threads.
_building = threading.RLock()
# Whether a reentrant checkpoint is recomputing a call whose program drew seeds.
_is_redrawing = ContextVar("warpfit_redrawing", default=False)
# Whether a call that has no program yet should be traced, or had better run as stock for now.
may_trace = ContextVar("warpfit_may_trace", default=True)


class Region:
    """Keeps the programs of a function, or those with which it `decodes`, and picks among them."""

    def __init__(
        self,
        stock: FunctionType,
        adapters: Adapters,
        on_refusal: Callable[[], None] = lambda: None,
        *,
        decodes: bool = False,
    ) -> None:
        self.stock, self.is_decoding = stock, decodes
        self._adapters, self._on_refusal = adapters, on_refusal
        self._runners: list[Runner] = []
        # Only a hint, by the module's id: guards decide, and no module is kept alive.
        self._recent: dict[int, Runner] = {}
        self._traces: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        self._stored: dict[str, Iterator[Program]] = {}
        self._builder: Builder | None = None

    @verify.part("program")
    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Returns the call's result, or STOCK."""
        if (journal := checkpoints.journal()) is None:
            if (reentrant := checkpoints.reentrant_notes()) is not None:
                return self._run_reentrant(*reentrant, args, kwargs)
            return self._run(args, kwargs)[0]
        place = self, id(_module(args))
        if not journal.is_replay:
            result, runner = self._run(args, kwargs)
            journal.note(place, None if result is STOCK else runner)
            return result
        if (runner := journal.recall(place)) is None:
            return STOCK
        with modes.without_dispatch_modes() if modes.dispatch_modes() else contextlib.nullcontext():
            return runner.unguarded(args, kwargs)

    def _run_reentrant(
        self, notes: dict[Any, Any], is_replay: bool, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        """The two passes run different programs, which draw alike. Stock draws other masks."""
        place = self, id(_module(args))
        if not is_replay:
            first_calls = notes.get(checkpoints.FIRST_CALLS)
            with counting_draws() as draws:
                result, _ = self._run(args, kwargs)
            # The next program would take in a part that has now drawn stock's masks.
            notes[place, _BY_PARTS] = notes.get(checkpoints.FIRST_CALLS) != first_calls
            notes.setdefault(place, set()).update([] if result is STOCK else [len(draws)])
            return result
        if place not in notes and _is_redrawing.get():  # It was a part of a program then.
            return self._run(args, kwargs, is_on=True)[0]
        if not (counts := notes.get(place)):
            return STOCK
        token = _is_redrawing.set(any(counts))
        try:
            with counting_draws() as draws:
                result = STOCK if notes[place, _BY_PARTS] else self._run(args, kwargs, True)[0]
                if result is STOCK and any(counts):  # The programs of its parts may draw alike.
                    result = self.stock(*args, **kwargs)
        finally:
            _is_redrawing.reset(token)
        if len(draws) not in counts:
            raise Error(
                f"{self.subject(args)} cannot draw its adapters' dropout masks again, as a hook or "
                "a mode has come or gone since its forward pass. Checkpoint it with "
                "use_reentrant=False."
            )
        return result

    def _run(self, args: tuple[Any, ...], kwargs: dict[str, Any], is_on: bool = False) -> _Outcome:
        if not (is_on or switch.enabled()):
            return STOCK, None
        if modes.is_watched():
            return self._leave(args, "PyTorch is tracing or transforming it")
        if (
            module_hooks.are_on_all_modules()
            and _module(args) is not None
            and modules.children(args[0])
        ):
            return self._leave(args, "there are hooks on all modules")
        runner = self._recent.get(id(args[0])) if args else None
        result = MISS if runner is None else runner.guarded(args, kwargs)
        return self._search(args, kwargs) if result is MISS else (result, runner)

    def _search(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Outcome:
        if (outcome := self._try(self._runners, args, kwargs)) is not None:
            return outcome
        first = next((x for x in (*args, *kwargs.values()) if isinstance(x, Tensor)), None)
        if first is None:
            return self._leave(args, "it is given no tensor")
        if (obstacle := runtime.unavailable(first.device)) is not None:
            if first.device.type in ("cpu", "cuda"):
                ledger.decline(self.subject(args), Error(obstacle), calls=0)
            return self._leave(args, obstacle)
        for runner in self._new_runners(args, kwargs, first):
            self._runners = [runner, *self._runners[: _MOST_PROGRAMS - 1]]
            if (outcome := self._try([runner], args, kwargs)) is not None:
                return outcome
        if not may_trace.get():
            return self._leave(args, TOO_EARLY)
        return self._leave(args, "what it reads keeps changing")

    def _try(
        self, runners: list[Runner], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> _Outcome | None:
        for runner in runners:
            if (result := runner.guarded(args, kwargs)) is not MISS:
                if _module(args) is not None:
                    if len(self._recent) > _MOST_HINTS:
                        self._recent.clear()
                    self._recent[id(args[0])] = runner
                return result, runner
        return None

    def _new_runners(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], first: Tensor
    ) -> Iterator[Runner]:
        """Yields the stored ones that have not been tried, and then one from a trace."""
        module = _module(args)
        owner = self if module is None else module
        if self._traces.get(owner, 0) >= _MOST_TRACES_PER_MODULE:
            return
        parameters = [] if module is None else [tuple(p.shape) for p in module.parameters()]
        where = self.stock.__module__, self.subject(args)
        topic = repr((where, parameters, first.dtype, first.device, contests.are_open(first)))
        if topic not in self._stored:
            self._stored[topic] = iter(store.load(topic))
        for program in self._stored[topic]:
            yield self._link(program, args)
        if not may_trace.get():
            return

        with _building:
            self._traces[owner] = self._traces.get(owner, 0) + 1
            self._builder = self._builder or self._new_builder()
            program, is_lasting = self._builder.build(topic, args, kwargs)
        if is_lasting:
            store.save(topic, program)
        yield self._link(program, args)

    def _new_builder(self) -> "Builder":
        from warpfit._compile.layer.build import Builder

        return Builder(self.stock, self._adapters, self.is_decoding)

    def _link(self, program: Program, args: tuple[Any, ...]) -> Runner:
        if not program.body and not _has_parameters(args):
            program = dataclasses.replace(program, detail="")
        return program.link(self.stock, self.subject(args), self._on_refusal)

    def _leave(self, args: tuple[Any, ...], reason: str) -> _Outcome:
        if _has_parameters(args):
            ledger.decline(self.subject(args), reason)
        return STOCK, None

    def subject(self, args: tuple[Any, ...]) -> str:
        """Returns the name by which the report knows the call."""
        is_method = _module(args) is not None and self.stock.__name__ == "forward"
        name = type(args[0]).__name__ if is_method else self.stock.__name__
        return f"{name}, decoding" if self.is_decoding else name


def _module(args: tuple[Any, ...]) -> nn.Module | None:
    return args[0] if args and isinstance(args[0], nn.Module) else None


def _has_parameters(args: tuple[Any, ...]) -> bool:
    """Helpers such as rotary tables are tried too, but to leave them is no fallback."""
    module = _module(args)
    return module is not None and next(module.parameters(), None) is not None
