"""Compiles a new program's kernels side by side, where its first run would take them in turn.

Each op runs once on scratch tensors of the call's own sizes, and so meets the call's own keys.
"""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch.fx import Node

from warpfit._compat.pytree import tree_map_only
from warpfit._compile import adjoints, kernels
from warpfit._compile.program import Frame
from warpfit._core import runtime
from warpfit._core.errors import Error
from warpfit._ir.graph import Symbolic, Value, value
from warpfit._ops import boundaries
from warpfit._ops.causal_conv import ACTIVATED, CausalConv
from warpfit._ops.delta_rule import DeltaRule
from warpfit._ops.routing import Op

_MOST_THREADS = 8
# On a CPU the scratch runs would take longer than the compilations.
DEVICE_TYPES = ("cuda",)


class _Passes(NamedTuple):
    """An op's forward pass, and its backward pass if a gradient is needed."""

    op: type[Op]
    operands: tuple[Any, ...]
    needs_gradient: tuple[bool, ...]
    skips_forward: bool = False

    def run(self) -> None:
        frame, operands = Frame(), _scratch(self.operands)
        frame.needs_input_grad = self.needs_gradient
        results: Any = None, None
        if self.skips_forward:
            frame.save_for_backward(*operands[:-1])
        else:
            results = self.op.forward(frame, *operands)
        if any(self.needs_gradient):
            self.op.gradients(frame, *(results if isinstance(results, tuple) else (results,)))


class Call(NamedTuple):
    """A plain function that launches kernels. Its operands and options come from `as_called`."""

    function: Callable[..., object]
    operands: tuple[Any, ...]
    options: Mapping[str, Any]

    def run(self) -> None:
        self.function(*_scratch(self.operands), **_scratch(self.options))


_Job = _Passes | Call

_done: set[_Job] = set()


def compile_ahead(graph: fx.Graph, calls: Iterable[Call] = ()) -> None:
    every: list[_Job] = [*calls, *(job for node in graph.nodes for job in _passes(node))]
    jobs = {job for job in every if job.operands[0].device.type in DEVICE_TYPES} - _done
    if len(jobs) < 2 or (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()):
        return
    _done.update(jobs)
    with runtime.untuned(), ThreadPoolExecutor(_MOST_THREADS) as pool:
        list(pool.map(_run, jobs))


def as_called(arguments: Any) -> Any:
    """A node's arguments, with each tensor as its description at the traced call's sizes."""

    def described(node: Node) -> Any:
        traced = value(node)
        sizes = (size.traced if isinstance(size, Symbolic) else size for size in traced.shape)
        return traced._replace(shape=tuple(sizes))

    return fx.map_arg(arguments, described)


def _passes(node: Node) -> Iterator[_Passes]:
    if (call := adjoints.kernel_call(node)) is not None:
        op, args = kernels.NODES[call[0]], call[1]
    elif (mixing := _mixing_call(node)) is not None:
        op, args = mixing
    else:
        return
    with_gradients = torch.is_grad_enabled()
    needs = (with_gradients and isinstance(x, Node) and not x.meta.get("is_frozen") for x in args)
    job = _Passes(op, as_called(tuple(args)), tuple(needs))
    if op is DeltaRule and with_gradients:  # Each of its passes takes seconds to compile.
        yield job._replace(needs_gradient=(False,) * len(args))
        job = job._replace(skips_forward=True)
    yield job


def _mixing_call(node: Node) -> tuple[type[Op], tuple[Any, ...]] | None:
    """What a linear-attention layer's live call comes to, on a sequence's first tokens."""
    if node.op != "call_method" or node.target != "mix" or node.kwargs.get("initial_state"):
        return None
    _, *given = node.args
    (batch, *_), _, device = value(given[0])  # type: ignore[arg-type]
    offsets = None
    if boundaries.among(node.kwargs) is not None:
        if batch != 1:
            return None
        offsets = Value((2,), torch.int32, device)
    if len(given) == 5:
        return DeltaRule, (*given, offsets, None, bool(node.kwargs.get("output_final_state")))
    names = ("x", "weight", "bias", "activation")
    named: Any = dict(zip(names, given, strict=False), **node.kwargs)
    x, weight, bias, activation = map(named.get, names)
    return CausalConv, (x, weight, bias, offsets, None, ACTIVATED.get(activation, False), False)


def _run(job: _Job) -> None:
    # The call itself will meet any error again, and report it.
    with torch.no_grad(), contextlib.suppress(Error, torch.OutOfMemoryError):
        job.run()


def _scratch(arguments: Any) -> Any:
    def tensor(each: Any) -> Tensor:
        return torch.empty(each.shape, dtype=each.dtype, device=each.device)

    return tree_map_only(Value, tensor, arguments, is_leaf=lambda each: isinstance(each, Value))
