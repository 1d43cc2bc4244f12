"""Keeps eager's layouts and aliases in a graph that writes in place.

AOTAutograd turns each write into a new tensor. That one may lie otherwise than the old one did, and
no other argument that shares the old one's memory sees it.
"""

import itertools
import operator
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn

from warpfit._codegen.eager_layouts import hint, order_of, orders
from warpfit._compat import pytree
from warpfit._compat.tensors import version
from warpfit._compile.dynamo.overrides import passes_on, resizes
from warpfit._core.errors import Declined


def keep_layouts(module: fx.GraphModule, original: fx.GraphModule) -> None:
    """Has each result that owns its memory lie as it would in eager's run of the original."""
    examples = [*map(_example, _results(original))]
    ends = [*map(_example, original.graph.find_nodes(op="placeholder")), *examples]
    memory = _memory(original)
    holders = Counter(memory(x) for x in ends if x is not None)
    graph, output = module.graph, module.graph.output_node()
    known = orders(original.graph, _example)
    for node, first, x in zip(_results(module), _results(original), examples, strict=True):
        if x is not None and _is_dense(x) and holders[memory(x)] == 1 and not resizes(first):
            with graph.inserting_before(output):
                laid = graph.call_function(_laid_out, (node, known.get(first) or order_of(x)))
            laid.meta.update(node.meta)
            output.replace_input_with(node, laid)
    module.recompile()


def _laid_out(x: Tensor, order: list[int]) -> Tensor:
    long = [axis for axis in order if hint(x.shape[axis]) > 1]
    if long == [axis for axis in order_of(x) if axis in long]:
        return x
    return torch.empty_permuted(x.shape, order, dtype=x.dtype, device=x.device).copy_(x)


def require_no_casts(module: fx.GraphModule) -> None:
    """Refuses an `out=` of another dtype, which a trace would cast to where eager may raise."""
    for node in module.graph.nodes:
        outs, operands = (pytree.tree_leaves(x) for x in (node.kwargs.get("out"), node.args))
        written, read = (
            {x.dtype for x in map(_example, each) if x is not None} for each in (outs, operands)
        )
        if read and written - read:
            raise Declined("it has an `out=` of another dtype")


def precondition(module: fx.GraphModule) -> Callable[[Sequence[Any]], bool] | None:
    """Makes the test of whether a call's writes do what the traced ones did, if it has any."""
    inputs = module.graph.find_nodes(op="placeholder")
    examples = {at: x for at, node in enumerate(inputs) if (x := _example(node)) is not None}
    memory = _memory(module)
    targets = {memory(x) for node in module.graph.nodes if (x := _written(node)) is not None}
    written = [at for at, x in examples.items() if memory(x) in targets]
    if not written:
        return None
    watched = [at for at, x in examples.items() if at in written or not isinstance(x, nn.Parameter)]

    # Where sizes vary, a view of a written argument is made again by the new tensor's offsets.
    results = [x for x in map(_example, _results(module)) if x is not None]
    varies = any(isinstance(node.meta.get("example_value"), torch.SymInt) for node in inputs)
    shared = {memory(x) for x in results if varies}
    viewed = [at for at in written if memory(examples[at]) in shared]

    def holds(args: Sequence[Any]) -> bool:
        if any(args[at].storage_offset() or not args[at].is_contiguous() for at in viewed):
            return False
        if len({args[at].untyped_storage() for at in watched}) == len(watched):
            return True
        spans = {at: _span(args[at]) for at in watched}
        pairs = ((spans[a], spans[b]) for a, b in itertools.product(written, watched) if a != b)
        return not any(a.start < b.stop and b.start < a.stop for a, b in pairs)

    return holds


def _memory(module: fx.GraphModule) -> Callable[[Tensor], torch.UntypedStorage]:
    """Makes the function that says which storage an example would lie in, in eager PyTorch."""
    originals: dict[torch.UntypedStorage, torch.UntypedStorage] = {}

    def memory(x: Tensor) -> torch.UntypedStorage:
        return originals.get(x.untyped_storage(), x.untyped_storage())

    for node in filter(passes_on, module.graph.nodes):
        copy, x = _example(node), _example(node.all_input_nodes[0])
        if copy is not None and x is not None:
            originals[copy.untyped_storage()] = memory(x)
    return memory


def _written(node: fx.Node) -> Tensor | None:
    # Some releases of Dynamo note an assignment to an item without running it.
    if node.target is operator.setitem:
        return _example(node.args[0])
    x = _example(node)
    return x if x is not None and version(x) else None


def _results(module: fx.GraphModule) -> list[Any]:
    return pytree.tree_leaves(module.graph.output_node().args)


def _example(node: Any) -> Tensor | None:
    """Gives the plain tensor that stood for it in Dynamo's run, if one did."""
    x = node.meta.get("example_value") if isinstance(node, fx.Node) else None
    is_plain = isinstance(x, Tensor) and x.layout == torch.strided and not x.is_nested
    return x if is_plain and not hasattr(x, "__tensor_flatten__") else None


def _is_dense(x: Tensor) -> bool:
    step = 1
    for axis in reversed(order_of(x)):
        size = hint(x.shape[axis])
        if size == 0 or (size > 1 and hint(x.stride(axis)) != step):
            return False
        step *= size
    return x.dim() > 1


def _span(x: Tensor) -> range:
    last = sum((size - 1) * step for size, step in zip(x.shape, x.stride(), strict=True))
    return range(x.data_ptr(), x.data_ptr() + (last + 1) * x.itemsize * bool(x.numel()))
