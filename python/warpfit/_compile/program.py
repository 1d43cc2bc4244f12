"""What became of one trace: guards, and then either straight-line code or a reason for stock."""

import functools
import importlib
import inspect
import linecache
import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from warpfit._compat import module_hooks
from warpfit._compile import kernels
from warpfit._core import ledger
from warpfit._core.errors import Error
from warpfit._hf.adapters.cache import update_cache
from warpfit._hf.adapters.linear_attention import held_state
from warpfit._ops import decoding as decoding
from warpfit._ops.layout import laid_out, stride_order
from warpfit._ops.linears import add_projection
from warpfit._ops.padded_linears import live_input_gradient, live_linear, padded_linear
from warpfit._ops.routing import Op, vjp
from warpfit._ops.weight_gradients import weight_gradient
from warpfit._replay import layers
from warpfit._trace.guards import STOCKS, fingerprint, is_check

MISS: Any = object()  # The guards failed.
STOCK: Any = object()  # They held, and the call is left to stock.

_Function = Callable[[tuple[Any, ...], dict[str, Any]], Any]


class Runner:
    """A program that is ready to be called with a function's arguments and keywords."""

    def __init__(self, program: "Program", subject: str, scope: dict[str, Any]) -> None:
        self._program, self._subject, self._scope = program, subject, scope
        self.guarded = self._compiled(program)

    @functools.cached_property
    def unguarded(self) -> _Function:
        """For a recomputation, which must run this program whatever has changed since."""
        fetches = [line for line in self._program.guards if not is_check(line)]
        bare = replace(self._program, guards=fetches or ["pass"], definitions=[], graph_inputs=[])
        return self._compiled(bare)

    def _compiled(self, program: "Program") -> _Function:
        source = program.source()
        name = f"<warpfit program {hash(source) & 0xFFFFFFFF:08x} for {self._subject}>"
        linecache.cache[name] = len(source), None, source.splitlines(keepends=True), name
        exec(compile(source, name, "exec"), self._scope)
        function: _Function = self._scope["run"]
        return function


@dataclass(frozen=True)
class Program:
    """Plain data, which holds no part of a model."""

    guards: list[str]
    fingerprints: dict[str, str]
    definitions: list[str]
    body: list[str]  # empty for a refusal
    detail: str  # the ops that it calls, or the reason for a refusal that is worth reporting
    # If the body may be replayed as a graph: the variables that it reads, the hidden states first.
    graph_inputs: list[str] = field(default_factory=list)

    def source(self) -> str:
        definitions, body = self.definitions, self.body or ["return STOCK"]
        if inputs := ", ".join(self.graph_inputs):
            definitions = [*definitions, f"def body({inputs}):", *(f"    {line}" for line in body)]
            body = [f"return run_layer(args[0], {self.graph_inputs[0]}, body, {inputs})"]
        lines = [
            *definitions,
            "def run(args, kwargs):",
            "    try:",
            *(f"        {line}" for line in self.guards),
            "    except Exception:",
            "        return MISS",
            "    (entry or first_call()).calls += 1",
            *(f"    {line}" for line in body),
        ]
        return "\n".join(lines) + "\n"

    def link(
        self, stock: Callable[..., Any], subject: str, on_refusal: Callable[[], None]
    ) -> Runner:
        def adopt(name: str, candidate: Any) -> bool:
            is_known = fingerprint(candidate) == self.fingerprints[name]
            if is_known:
                scope[name] = candidate
            return is_known

        def failed(error: Exception, op: str) -> Callable[..., Any]:
            """The program goes on with the op's reference: it may already have filled a cache."""
            ledger.decline(f"{op} in {subject}", error)
            return kernels.REFERENCES[op]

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

        scope: dict[str, Any] = {
            **_NAMES,
            **kernels.IMPLEMENTATIONS,
            **kernels.NODES,
            **dict.fromkeys(self.fingerprints, MISS),
            "stock": stock,
            "adopt": adopt,
            "failed": failed,
            "entry": None,
            "first_call": first_call,
        }
        return Runner(self, subject, scope)


class Frame:
    """The `ctx` of one op inside a segment."""

    saved_tensors: tuple[torch.Tensor | None, ...]
    needs_input_grad: tuple[bool, ...]
    places: list[int]  # of its saved tensors, among the segment's

    def save_for_backward(self, *tensors: torch.Tensor | None) -> None:
        self.saved_tensors = tensors

    def set_materialize_grads(self, _: bool) -> None:
        pass


def _stash(ctx: Any, tensors: list[torch.Tensor | None], frames: list[Frame]) -> None:
    """Hands what a segment's ops saved to autograd, so that checkpointing and offloading see it."""
    places = {id(each): place for place, each in enumerate(tensors)}
    for frame in frames:  # Each tensor goes once, since every one costs a checkpoint three calls.
        for each in frame.saved_tensors:
            if places.setdefault(id(each), len(tensors)) == len(tensors):
                tensors.append(each)
        frame.places = [places[id(each)] for each in frame.saved_tensors]
        del frame.saved_tensors
    ctx.save_for_backward(*tensors)
    ctx.set_materialize_grads(False)


class _Devices(dict[str, torch.device]):
    def __missing__(self, name: str) -> torch.device:
        return self.setdefault(name, torch.device(name))


_NAMES = {
    "MISS": MISS,
    "STOCK": STOCK,
    "Error": Error,
    "Op": Op,
    "vjp": vjp,
    "update_cache": update_cache,
    "held_state": held_state,
    "run_layer": layers.run,
    "decoding": decoding,
    "Frame": Frame,
    "stash": _stash,
    "__name__": "warpfit",
    "Tensor": torch.Tensor,
    "torch": torch,
    "math": math,
    "stock_of": STOCKS.get,
    "devices": _Devices(),
    "linear": torch.nn.functional.linear,
    "add_projection": add_projection,
    "live_linear": live_linear,
    "live_input_gradient": live_input_gradient,
    "padded_linear": padded_linear,
    "laid_out": laid_out,
    "stride_order": stride_order,
    "import_module": importlib.import_module,
    "weight_gradient": weight_gradient,
    "getattr_static": inspect.getattr_static,
    "any_is_busy": module_hooks.any_is_busy,
    "get_default_dtype": torch.get_default_dtype,
    "is_grad_enabled": torch.is_grad_enabled,
    "is_autocast_enabled": torch.is_autocast_enabled,
    "get_autocast_dtype": torch.get_autocast_dtype,
}
