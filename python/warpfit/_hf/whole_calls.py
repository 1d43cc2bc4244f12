"""Replays a whole call of an encoder or a classifier as one CUDA Graph, in inference.

A replay runs no Python. So all that the call runs must be the libraries' own, and the model and its
code are watched for changes. Otherwise its layers may still get graphs, behind their guards.

The model must be in evaluation mode, have no `generate()`, read nothing back, and be given no
`position_ids`. A graph starts at about the fourth call of the first shape and the tenth of any
other, for up to 32 shapes. Padding may change from call to call.
"""

import gc
import pkgutil
import sys
import time
import weakref
from collections.abc import Callable, Hashable, Iterable
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from warpfit._compat import capture, cuda, module_hooks
from warpfit._compat.eager import is_on
from warpfit._core import ledger
from warpfit._core.context import scoped
from warpfit._core.errors import Declined
from warpfit._hf import names, patching
from warpfit._hf.patching import Function
from warpfit._hf.snapshot import Snapshot
from warpfit._replay import core
from warpfit._replay.inference import Forward, Recurring, is_within_candidate
from warpfit._replay.values import Arguments, check_results

_MARK = "_warpfit_replays"
# These lead to decisions on the host. Positions come third or later.
_LAYOUT = frozenset(("position_ids", *names.PACKING_KEYWORDS))
_MOST_POSITIONAL = 2
_LONGEST_WAIT = 0.2  # For the GPU after a call, as a share of the host's time in it.
_TRUSTED = names.LIBRARIES | names.THEIR_HELPERS | sys.stdlib_module_names

_policies: "weakref.WeakKeyDictionary[nn.Module, _Model]" = weakref.WeakKeyDictionary()


def patch_forward(cls: type) -> None:
    """Wraps the `forward` of a model that does not generate."""
    owner: Any = next(each for each in cls.__mro__ if "forward" in vars(each))
    if not (owner is nn.Module or hasattr(cls, "generate") or hasattr(owner.forward, _MARK)):
        owner.forward = _replayed(owner.forward)


def _replayed(stock: Function) -> Function:
    @patching.wraps(stock)
    def forward(model: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not is_on() or torch.is_grad_enabled() or model.training or is_within_candidate.get():
            return stock(model, *args, **kwargs)
        policy = _policies.get(model) or _policies.setdefault(model, _Model(model))
        return policy.run(_Call(stock, model, args, kwargs))

    setattr(forward, _MARK, True)
    return forward


class _Call:
    arguments: Arguments
    values: list[Tensor]
    homes: set[str]  # The Python modules whose code it has been seen to run.

    def __init__(self, forward: Function, model: Any, args: Any, kwargs: dict[str, Any]) -> None:
        self.forward, self.model, self.args, self.kwargs = forward, model, args, kwargs
        self.is_candidate = False

    def run(self) -> Any:
        with scoped(is_within_candidate, self.is_candidate):
            return self.forward(self.model, *self.args, **self.kwargs)

    def on(self, *tensors: Tensor) -> Any:
        args, kwargs = self.arguments.with_tensors(tensors)
        with scoped(is_within_candidate, True):
            return self.forward(self.model, *args, **kwargs)

    def is_plain(self) -> bool:
        """Tells whether it has only tensors of one GPU and constants, on the default stream."""
        given = {name: x for name, x in self.kwargs.items() if x is not None}
        others = (x for x in (*self.args, *given.values()) if type(x) is not Tensor)
        if len(self.args) > _MOST_POSITIONAL or not _LAYOUT.isdisjoint(given):
            return False
        if not all(isinstance(x, bool | int | float | str | None) for x in others):
            return False
        tensors = [x for x in (*self.args, *given.values()) if type(x) is Tensor]
        if len(devices := {x.device for x in tensors}) != 1 or any(
            x.requires_grad for x in tensors
        ):
            return False
        (device,) = devices
        return device.type in core.DEVICE_TYPES and cuda.current_stream(device.index) == 0


class _Model(Recurring):
    def __init__(self, model: nn.Module) -> None:
        super().__init__(model)
        self._has_changed: Callable[[], bool] | None = None
        self._timed: set[Hashable] = set()  # The keys that were found to wait for the host.
        self._was_refused = False  # Then its layers should have graphs meanwhile.
        self._has_failed = False

    def run_plainly(self, call: _Call) -> Any:
        return call.run()

    def choose(self, call: _Call) -> Callable[[_Call], Any] | None:
        if self._has_failed or not call.is_plain() or capture.is_step_graphed():
            return None
        if self._has_changed is not None and self._has_changed():
            self._has_changed = None
            self.forget()
        call.arguments = arguments = Arguments(call.args, call.kwargs)
        call.values = arguments.tensors
        slot = self.slot_of(
            (call.forward, arguments.key, capture.thread_modes(call.values[0].device))
        )
        call.is_candidate = not self._was_refused
        return self.way_for(slot)

    def judge(self, call: _Call) -> tuple[Any, bool | None]:
        if (key := call.arguments.key) not in self._timed:
            output, waits = _run_timed(call)
            if waits:
                self._timed.add(key)
            return output, None if waits else False
        if sys.getprofile() is not None:
            return call.run(), None
        output, obstacle = _run_watched(call)
        if obstacle is not None:
            ledger.decline(self.subject, obstacle, calls=0)
            self._was_refused = True
        return output, obstacle is None

    def give_up(self, slot: core.Slot[Any], reason: str) -> None:
        """Other shapes would fail alike, and each failed capture keeps some memory."""
        super().give_up(slot, reason)
        self._has_failed = True

    def forward_of(self, call: _Call) -> Forward:
        forward = Forward(call.on, call.values, call.values[0].device)
        self._has_changed = self._has_changed or _watch(call.model, call.homes)
        return forward


def _run_timed(call: _Call) -> tuple[Any, bool]:
    """Also tells whether the GPU has had to wait for the host."""
    stream = torch.cuda.current_stream(call.values[0].device)
    stream.synchronize()
    start = time.perf_counter()
    output = call.run()
    launched = time.perf_counter()
    stream.synchronize()
    return output, time.perf_counter() - launched < _LONGEST_WAIT * (launched - start)


def _run_watched(call: _Call) -> tuple[Any, str | None]:
    """Also returns what a replay would leave out."""
    homes = call.homes = set()
    random_state = torch.get_rng_state()
    has_changed, inputs = _watch(call.model), [x.clone() for x in call.values]

    def note(frame: FrameType, event: str, _: object) -> None:
        if event == "call":
            homes.add(frame.f_globals.get("__name__", ""))

    # A collection runs callbacks and finalizers that are no part of the call.
    collects = gc.isenabled()
    gc.disable()
    sys.setprofile(note)
    try:
        output = call.run()
    finally:
        sys.setprofile(None)
        if collects:
            gc.enable()
    written = (home for home in homes if not home.startswith("namedtuple_"))
    strangers = sorted(home for home in written if home.partition(".")[0] not in _TRUSTED)
    parts = list(call.model.modules())
    obstacles = {
        f"it runs code from {', '.join(strangers)}": strangers,
        "it has hooks": module_hooks.are_on_all_modules()
        or any(map(module_hooks.of_user, parts[1:])),
        "it changes the model or its inputs": (
            has_changed() or not all(map(torch.equal, inputs, call.values))
        ),
        "a part of it is in training mode": any(part.training for part in parts),
        "it draws random numbers on the host": not torch.equal(random_state, torch.get_rng_state()),
    }
    try:
        check_results(output, ran_backward=False)
    except Declined as refusal:
        return output, str(refusal)
    return output, patching.first_reason(obstacles)


def _watch(model: nn.Module, homes: Iterable[str] = ()) -> Callable[[], bool]:
    """Returns a test for a change to the model, or to the code that people patch."""
    has_changed = Snapshot(model).watch()
    parts = list(model.modules())[1:]  # The model itself must not be kept alive.
    kinds = list(map(type, parts))
    classes = {base for kind in (type(model), *kinds) for base in kind.__mro__}
    # warpfit's own globals count the replays.
    ran = (home for home in homes if home.partition(".")[0] in names.LIBRARIES - {"warpfit"})
    files = set(map(sys.modules.get, (*ran, *(each.__module__ for each in classes)))) - {None}
    tables = [*map(vars, (torch, functional, *files)), pkgutil.resolve_name(names.ATTENTION_TABLE)]
    copies, views = list(map(dict, tables)), list(map(vars, (Tensor, *classes)))
    definitions = list(map(dict, views))

    def has_any_changed() -> bool:
        is_same_code = tables == copies and views == definitions
        return not is_same_code or list(map(type, parts)) != kinds or has_changed()

    return has_any_changed
