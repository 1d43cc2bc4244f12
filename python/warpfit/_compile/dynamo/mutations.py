"""Keeps eager's layouts and aliases in a graph that writes in place.

AOTAutograd turns each write into a new tensor. That one may lie otherwise than the old one did, and
no other argument that shares the old one's memory sees it.
"""

import itertools
import operator
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx, nn

from warpfit._codegen.eager_layouts import hint, layouts, order_of, storages
from warpfit._codegen.sizes import dense_strides, extent
from warpfit._compat import pytree
from warpfit._compat.tensors import has_storage, version
from warpfit._compile.dynamo.overrides import passes_on
from warpfit._core.errors import Declined
from warpfit._ir.graph import insert


def correct_layouts(module: fx.GraphModule) -> None:
    """Has each new tensor lie as eager's, so that its views, copies and errors are eager's too."""
    for node, real in layouts(module.graph, _value).items():
        order = node.meta["order"] = order_of(real)
        x, given = _example(node), storages([*map(_value, _operands(node))])
        is_new = x is not None and x.untyped_storage() not in given and not passes_on(node)
        if x is not None and is_new and _is_dense(real) and not _lies_in(x, order):
            laid = _lay_out(node, order, before=node.next)
            node.replace_all_uses_with(laid, partial(operator.is_not, laid))
    module.recompile()


def _operands(node: fx.Node) -> list[fx.Node]:
    """Lists the operands of the op that made it, which may have made several tensors."""
    first = node.all_input_nodes[0]
    return (first if isinstance(_value(first), tuple | list) else node).all_input_nodes


def keep_layouts(module: fx.GraphModule, original: fx.GraphModule) -> None:
    """Has each result that owns its memory lie as it would in eager's run of the original."""
    examples = [*map(_example, _results(original))]
    ends = [*map(_example, original.graph.find_nodes(op="placeholder")), *examples]
    memory = _memory(original)
    holders = Counter(memory(x) for x in ends if x is not None)
    output = module.graph.output_node()
    for node, first, x in zip(_results(module), _results(original), examples, strict=True):
        if x is not None and x.dim() > 1 and _is_dense(x) and holders[memory(x)] == 1:
            order = first.meta.get("order") or order_of(x)
            output.replace_input_with(node, _lay_out(node, order, before=output))
    module.recompile()


def _lay_out(node: fx.Node, order: list[int], before: fx.Node) -> fx.Node:
    laid = insert(before, _laid_out, node, order, like=None)
    laid.meta.update(node.meta)
    return laid


def _laid_out(x: Tensor, order: list[int]) -> Tensor:
    if _lies_in(x, order):
        return x
    return torch.empty_permuted(x.shape, order, dtype=x.dtype, device=x.device).copy_(x)


def _lies_in(x: Tensor, order: list[int]) -> bool:
    long = [axis for axis in order if hint(x.shape[axis]) > 1]
    return long == [axis for axis in order_of(x) if axis in long]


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
    # AOTAutograd would trace two such arguments as one, which no later call need have.
    for a, b in itertools.product(written, examples):
        if a != b and _may_overlap(examples[a], examples[b]):
            raise Declined("it was traced on a write to an argument that may overlap another")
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


def _may_overlap(x: Tensor, y: Tensor) -> bool:
    if x.untyped_storage() is not y.untyped_storage():
        return False
    first, last = sorted((x, y), key=lambda each: hint(each.storage_offset()))
    is_apart = hint(first.storage_offset() + first.numel()) <= hint(last.storage_offset())
    is_dense = all(_is_dense(each) and _lies_in(each, [*range(each.dim())]) for each in (x, y))
    return not (is_apart and is_dense and x.dtype == y.dtype)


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
    return x if isinstance(x := _value(node), Tensor) else None


def _value(node: Any) -> Any:
    """Gives what stood for it in Dynamo's run, unless that holds a tensor which is not plain."""
    value = node.meta.get("example_value") if isinstance(node, fx.Node) else None
    return value if all(map(_is_plain, pytree.tree_leaves(value))) else None


def _is_plain(x: Any) -> bool:
    if not isinstance(x, Tensor):
        return True
    is_wrapper = x.is_nested or hasattr(x, "__tensor_flatten__") or not has_storage(x)
    return x.layout == torch.strided and not is_wrapper


def _is_dense(x: Tensor) -> bool:
    shape = [*map(hint, x.shape)]
    triples = zip(shape, x.stride(), dense_strides(shape, order_of(x)), strict=True)
    return 0 not in shape and all(size == 1 or hint(own) == dense for size, own, dense in triples)


def _span(x: Tensor) -> range:
    return range(x.data_ptr(), x.data_ptr() + extent(x.shape, x.stride()) * x.itemsize)
