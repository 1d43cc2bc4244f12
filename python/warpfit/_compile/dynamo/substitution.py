"""Puts registered templates into Dynamo's graph, as a custom op that fusion simply calls.

They are found in a trace of that graph to ATen, where the steps are spelled as in their patterns.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx import Node
from torch.fx.experimental import proxy_tensor

from warpfit._codegen.calls import PLAIN_FORMS
from warpfit._compat.schemas import is_mutable
from warpfit._compile import substitution
from warpfit._ir.canonical import canonicalise
from warpfit._ops.registered import find
from warpfit._trace.tracer import Refused


@torch.library.custom_op("warpfit::registered", mutates_args=())
def _registered(name: str, tensors: list[Tensor], numbers: list[float]) -> Tensor:
    return find(name).by_template(*tensors, *_typed(name, numbers))


@_registered.register_fake
def _(name: str, tensors: list[Tensor], numbers: list[float]) -> Tensor:
    like = find(name).by_reference(*tensors, *_typed(name, numbers))
    return like.new_empty(like.shape)


def _by_reference(name: str, tensors: list[Tensor], numbers: list[float]) -> Tensor:
    return find(name).by_reference(*tensors, *_typed(name, numbers)).contiguous()


def _keep(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.name, tensors, ctx.numbers = inputs
    ctx.save_for_backward(*tensors)


def _gradients(ctx: Any, upstream: Tensor) -> tuple[Any, ...]:
    tensors, numbers = ctx.saved_tensors, _typed(ctx.name, ctx.numbers)
    needs = [each.requires_grad for each in tensors]
    return None, find(ctx.name).gradients(tensors, numbers, needs, upstream), None


_registered.register_autograd(_gradients, setup_context=_keep)
PLAIN_FORMS[torch.ops.warpfit.registered.default] = _by_reference


def _typed(name: str, numbers: Sequence[float]) -> list[Any]:
    checked = find(name).contract["numbers"].values()
    return [type(like)(number) for like, number in zip(checked, numbers, strict=True)]


class _Follower(fx.Interpreter):
    """Notes which of Dynamo's nodes first stood for each traced tensor."""

    def __init__(self, module: fx.GraphModule) -> None:
        super().__init__(module)
        self.origins: dict[Node, Node] = {}
        self.writers: list[Node] = []  # those that change a tensor in place

    def run_node(self, n: Node) -> Any:
        tracer: Any = proxy_tensor.get_proxy_mode().tracer  # type: ignore[union-attr]
        before = len(tracer.graph.nodes)
        result = super().run_node(n)
        steps = itertools.islice(reversed(tracer.graph.nodes), len(tracer.graph.nodes) - before)
        if any(map(_changes_a_tensor, steps)):
            self.writers.append(n)
        if isinstance(result, Tensor) and n.op != "output":
            slot = proxy_tensor.get_proxy_slot(result, tracer, None)
            if slot is not None:
                self.origins.setdefault(slot.proxy.node, n)
        return result


def substitute(module: fx.GraphModule) -> None:
    fakes: list[Any] = [
        node.meta["example_value"] for node in module.graph.find_nodes(op="placeholder")
    ]
    follower = _Follower(module)
    try:
        with next(x.fake_mode for x in fakes if hasattr(x, "fake_mode")), torch.no_grad():
            traced = proxy_tensor.make_fx(lambda *x: follower.run(*x), pre_dispatch=True)(*fakes)
        canonicalise(traced.graph)
    except (Exception, Refused):  # The graph is then fused as it is.
        return
    origins = follower.origins
    for name, result, operands in substitution.found_in(traced.graph):
        tensors = [each for each in operands if isinstance(each, Node)]
        if not all(each in origins for each in (result, *tensors)):
            continue
        # Dynamo's graph still changes tensors in place, where the trace no longer does.
        last, first = origins[result], min(origins[each] for each in tensors)
        if any(first < each <= last for each in follower.writers):
            continue
        numbers = [float(each) for each in operands[len(tensors) :]]
        arguments = name, [origins[each] for each in tensors], numbers
        with module.graph.inserting_after(last):
            call = module.graph.call_function(torch.ops.warpfit.registered.default, arguments)
        call.meta.update(last.meta)
        last.replace_all_uses_with(call)
        origins[result] = call
    module.recompile()


def _changes_a_tensor(node: Node) -> bool:
    return is_mutable(node.target)
