"""Compiles a new program's kernels side by side, where its first run would take them in turn.

Each op runs once on scratch tensors of the call's own sizes, and so meets the call's own keys.
"""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx import Node

from warpfit._compat.pytree import tree_map_only
from warpfit._core.runtime import builtin
from warpfit._ir import calls as live
from warpfit._ir.graph import Symbolic, Value, calls, is_tensor, value
from warpfit._ir.running import compile_side_by_side
from warpfit._ops import boundaries, contests, experts, lora
from warpfit._ops.causal_conv import causal_conv
from warpfit._ops.delta_rule import delta_rule
from warpfit._ops.gate import Gate
from warpfit._ops.linear import linear
from warpfit._ops.matvec import MOST_ROWS, SAMPLES
from warpfit._ops.spec import OpSpec, no_kernels, spec_of

_Job = tuple[Any, ...]  # a function and its arguments, with each tensor as its Value
_done: set[_Job] = set()


def compile_ahead(graph: fx.Graph) -> None:
    """Compiles the kernels of both passes of the graph's ops."""
    jobs = {job: device for node in graph.nodes for job, device in _jobs(node) if job not in _done}
    _done.update(jobs)
    for device in set(jobs.values()):
        compile_side_by_side(functools.partial(_runs_on, device, jobs), device)


def _runs_on(device: torch.device, jobs: dict[_Job, torch.device]) -> list[Callable[[], None]]:
    runs: list[Callable[[], None]] = []
    for job in (job for job, place in jobs.items() if place == device):
        if job[0] is _calls_of_experts:
            runs += _run(*job)
        else:
            runs.append(functools.partial(_run, *job))
    return runs


def _jobs(node: Node) -> Iterator[tuple[_Job, torch.device]]:
    if calls(node, linear) and "decodes" in node.kwargs:
        if not all(map(is_tensor, node.args[1])):  # type: ignore[arg-type]
            return
        (x, *args), options = _as_called(node.args), _as_called(node.kwargs)
        if math.prod(x.shape[:-1]) <= (SAMPLES[-1] if contests.has_wgmma(x) else MOST_ROWS):
            yield (_project, options, x, *args), x.device
        return
    if calls(node, linear) and "adapters" in node.kwargs:
        x, adapters = _as_called((node.args[0], node.kwargs["adapters"]))
        passes = [lora.project, _update, *[_adapters_backward] * torch.is_grad_enabled()]
        # PyTorch's products would leave a workspace of cuBLAS behind for each thread.
        if all(_has_kernels(x, lora.Adapter(*each)) for each in adapters if each is not None):
            yield from (((_adapt, each, x, adapters), x.device) for each in passes)
        return
    if calls(node, experts.experts):
        tensors: Any = *node.args[:4], *node.args[4], *node.args[5]  # type: ignore[misc]
        needs = tuple(map(_needs_gradient, tensors))
        yield (
            (_calls_of_experts, needs, *_as_called((*node.args[6:], *tensors))),
            value(node).device,
        )
        return
    spec, args = (node.target, node.args) if isinstance(node.target, OpSpec) else _mixing(node)
    if spec is not None and spec.backward is not None:
        values, needs = _as_called(tuple(args)), tuple(map(_needs_gradient, args))
        yield (spec.forward, builtin, *values), values[0].device
        if any(needs):  # No gradient reaches the state that a recurrence keeps for a cache.
            values = values if spec is node.target else (*values[:-1], False)
            yield (_backward, spec, needs, *values), values[0].device


def _needs_gradient(x: Any) -> bool:
    return torch.is_grad_enabled() and isinstance(x, Node) and not x.meta.get("is_frozen")


def _has_kernels(x: Value, adapter: lora.Adapter) -> bool:
    width, rank = adapter.b.shape
    return all(lora.has_kernels(each, rank, adapter) for each in (x, x._replace(shape=(width,))))


def _as_called(arguments: Any) -> Any:
    def at_traced_sizes(node: Node) -> Any:
        sizes = (size.traced if isinstance(size, Symbolic) else size for size in value(node).shape)
        return value(node)._replace(shape=tuple(sizes))

    return fx.map_arg(arguments, at_traced_sizes)


def _mixing(node: Node) -> tuple[OpSpec | None, Sequence[Any]]:
    """Finds what a linear-attention layer's live call comes to, on a sequence's first tokens."""
    if not calls(node, live.CONVOLUTION, live.DELTA_RULE) or node.kwargs.get(
        node.meta.get("initial", "")
    ):
        return None, ()
    _, *given = node.args
    (batch, *_), _, device = value(given[0])
    offsets = None if boundaries.among(node.kwargs) is None else Value((2,), torch.int32, device)
    if offsets is not None and batch != 1:
        return None, ()
    if node.target is live.DELTA_RULE:
        return spec_of(delta_rule), (*given, offsets, None, node.meta["keeps_state"])
    return spec_of(causal_conv), (*given[:3], offsets, None, bool(node.meta["activated"]), False)


def _project(options: dict[str, Any], *args: Any) -> None:
    linear(*args, **options)


def _adapt(function: Callable[..., Any], x: Tensor, fields: Sequence[Any]) -> None:
    rows = x.flatten(0, -2)
    adapters = [lora.Adapter(*each) for each in fields if each is not None]
    s = [rows.new_empty(len(rows), len(each.a), dtype=each.dtype) for each in adapters]
    function(rows, [each._replace(s=own) for each, own in zip(adapters, s, strict=True)])


def _update(x: Tensor, adapters: list[lora.Adapter]) -> None:
    for each in adapters:
        lora.write_update(x.new_empty(len(x), len(each.b)), each, None)


def _adapters_backward(x: Tensor, adapters: list[lora.Adapter]) -> None:
    grads = [x.new_empty(len(x), len(each.b)) for each in adapters]
    shares, _ = lora.up_gradients(adapters, grads, needs := [True] * len(grads))
    lora.a_gradients(x, shares, needs)
    dx, total = torch.empty_like(x), None
    for share in shares:
        total = lora.x_gradient(share, total, dx, x.dtype)


def _calls_of_experts(
    needs: Sequence[bool], gate: Any, is_transposed: bool, *tensors: Any
) -> list[Callable[[], None]]:
    """They have many kernels, so each is a job. Those need a true routing, which comes first."""
    noted: list[Callable[[], None]] = []

    def kernels(name: str) -> Callable[..., Any]:
        later = functools.partial(functools.partial, builtin(name))
        return builtin(name) if name == "_sort_by_expert" else lambda *x: noted.append(later(*x))

    def with_backward(*state: Any) -> Tensor:
        experts.Backward(kernels, *state).gradients(tensors[0], experts.Operands.of(needs))
        return torch.empty_like(tensors[0])

    operands = experts.Operands.of(tensors).laid_out()
    record = with_backward if any(needs) else None
    experts.forward(kernels, operands, Gate(*gate), is_transposed, record)
    return noted


def _backward(spec: Any, needs: Sequence[bool], *args: Any) -> None:
    result = spec.forward(no_kernels, *args)
    spec.backward(builtin, needs, result, *spec.saved(args, result))


def _run(function: Callable[..., Any], *args: Any) -> Any:
    def scratch(each: Any) -> Tensor:
        return torch.empty(each.shape, dtype=each.dtype, device=each.device)

    return function(
        *tree_map_only(Value, scratch, args, is_leaf=lambda each: isinstance(each, Value))
    )
