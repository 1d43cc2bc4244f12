"""Decides which tensors are stored, and which of those share a kernel."""

import math
from collections import defaultdict
from collections.abc import Collection, Sequence
from contextlib import suppress
from typing import NamedTuple

from warpfit._codegen.calls import Call
from warpfit._codegen.loop_nests import CannotFuse, LoopNest
from warpfit._codegen.loop_order import LoopOrder
from warpfit._codegen.lowering import Lowering
from warpfit._codegen.sizes import Shape, dense_strides, hint, unknowns_in
from warpfit._codegen.tensors import Buffer, Tensor
from warpfit._ir.plan import leaves

# A template takes 32 arguments, of which a product needs some, and formulas are walked recursively.
_MOST_ARGUMENTS, _MOST_READS = 24, 12
_MOST_ROOTS, _MOST_DEPTH, _MOST_SCALAR_DEPTH = 12, 20, 120
# How many steps back to look for a kernel that reads the same tensor.
_REACH = 8
# Each of these takes more instructions than all the rest of a usual formula.
_DEAR_OPS = ("sin", "cos", "tan")


class Contest(NamedTuple):
    """Offers a product and its epilogue as one template, or as the library's call and a kernel."""

    template: LoopNest
    call: Call
    epilogue: LoopNest | None


# A nest is a step that one generated template runs.
Step = Call | LoopNest | Contest


class _Cost(NamedTuple):
    """Says what it takes to compute a tensor's element again."""

    reads: frozenset[Tensor]
    depth: int
    has_loop: bool
    is_dear: bool


def schedule(lowering: Lowering) -> list[Step]:
    """Returns the graph's steps, in an order in which they can run."""
    steps = _Steps()
    items: list[Tensor | Call] = [*_roots(lowering.realized), *lowering.calls]
    for item in sorted(items, key=lambda each: each.serial):
        steps.add(item)
    returned = {*leaves(lowering.outputs, Buffer), *lowering.checked}
    readers: dict[Buffer, list[Step]] = defaultdict(list)
    for step in steps.order:
        for buffer in step.reads:
            readers[buffer].append(step)
    for step in steps.order:
        if isinstance(step, LoopNest):
            step.keep(returned | readers.keys())
    return _with_contests(steps.order, readers, returned)


def _roots(realized: Sequence[Tensor]) -> list[Tensor]:
    """Finds the tensors that get a buffer, unless all their readers come to share their kernel."""
    needed, waiting = set(realized), list(realized)
    while waiting:
        found = {each for each in waiting.pop().inputs if each.is_computed} - needed
        needed |= found
        waiting += found
    in_order = sorted(needed, key=lambda each: each.serial)
    roots = {each for each in in_order if each.buffer or each.reduction}

    served: dict[Tensor, set[Tensor]] = defaultdict(set)
    for tensor in reversed(in_order):
        is_fork = len(served[tensor]) > 1 and not tensor.is_view
        for each in tensor.inputs:
            served[each] |= {tensor} if tensor in roots or is_fork else served[tensor]

    costs: dict[Tensor, _Cost] = {}

    def cost_of(tensor: Tensor) -> _Cost:
        if tensor in roots or not tensor.is_computed:
            return _Cost(frozenset([tensor]), 0, False, False)
        if tensor.is_view:
            return cost_of(tensor.inputs[0])
        return costs[tensor]

    def combined(tensor: Tensor) -> _Cost:
        parts = [cost_of(each) for each in tensor.inputs]
        return _Cost(
            frozenset().union(*(part.reads for part in parts)),
            max((part.depth for part in parts), default=0) + 1,
            tensor.window > 1 or any(part.has_loop for part in parts),
            tensor.origin in _DEAR_OPS or any(part.is_dear for part in parts),
        )

    for tensor in in_order:
        whole = combined(tensor)
        is_too_much = len(whole.reads) > _MOST_READS or whole.depth > _MOST_DEPTH
        is_too_much |= _arguments([x.buffer or x for x in (tensor, *whole.reads)]) > _MOST_ARGUMENTS
        for each in filter(lambda each: each.is_computed, map(_unviewed, tensor.inputs)):
            cost = cost_of(each)
            is_repeated = hint(tensor.numel) * tensor.window > hint(each.numel)
            # The kernel that reduces a row can as well finish it, once for all the row.
            ends_reduction = any(x.reduction and x.numel == each.numel for x in cost.reads)
            is_table = cost.is_dear and len(served[each]) > 1  # as RoPE's are
            is_worth_storing = cost.has_loop or ends_reduction or is_table
            if (is_repeated and is_worth_storing) or (is_too_much and cost.reads):
                roots.add(each)
        costs[tensor] = cost = combined(tensor)
        is_costly = cost.has_loop or sum(map(_bytes, cost.reads)) >= 2 * _bytes(tensor)
        if len(served[tensor]) > 1 and is_costly and not tensor.is_view:
            roots.add(tensor)
    return [each for each in in_order if each in roots]


def _arguments(passed: Collection[Buffer | Tensor]) -> int:
    """Counts the arguments that a template needs for these, with their varying sizes."""
    sizes = (x.shape + x.strides if isinstance(x, Buffer) else x.shape for x in passed)
    return len(passed) + len({n for each in sizes for size in each for n in unknowns_in(size)})


def _unviewed(tensor: Tensor) -> Tensor:
    return _unviewed(tensor.inputs[0]) if tensor.is_view and not tensor.buffer else tensor


def _bytes(tensor: Tensor) -> int:
    return hint(tensor.numel) * tensor.dtype.itemsize


class _Steps:
    def __init__(self) -> None:
        self.order: list[Call | LoopNest] = []
        self._writers: dict[Buffer, Call | LoopNest] = {}

    def add(self, item: Call | Tensor) -> None:
        step = item if isinstance(item, Call) else _alone(item)
        if isinstance(step, Call) or not any(self._join(host, step) for host in self._hosts(step)):
            self._insert(len(self.order), step)

    def _insert(self, place: int, step: Call | LoopNest) -> None:
        self.order.insert(place, step)
        self._writers.update(dict.fromkeys(step.writes, step))

    def _hosts(self, guest: LoopNest) -> list[LoopNest]:
        """Finds kernels to join: those that write what it reads, then those that read the same."""
        writers = {self._writers[each] for each in guest.reads if each in self._writers}
        largest = max((each.bytes for each in guest.reads), default=0)
        wide = {each for each in guest.reads if 2 * each.bytes >= largest}
        siblings = [
            step
            for step in self.order[-_REACH:]
            if isinstance(step, LoopNest) and step.reads & wide and _shapes(step) & _shapes(guest)
        ]
        candidates = [*sorted(writers, key=self.order.index, reverse=True), *siblings[::-1]]
        return [each for each in dict.fromkeys(candidates) if isinstance(each, LoopNest)]

    def _join(self, host: LoopNest, guest: LoopNest) -> bool:
        place = self.order.index(host)
        later = self.order[place + 1 :]
        must_wait = any(self._writers.get(each) in later for each in guest.reads)
        if must_wait and not all(step.reads.isdisjoint(host.writes) for step in later):
            return False
        roots = [*host.roots, *guest.roots]
        buffers = {*host.reads, *guest.reads, *host.writes, *guest.writes}
        if len(roots) > _MOST_ROOTS or _arguments(buffers) > _MOST_ARGUMENTS:
            return False
        try:
            nest = LoopNest(roots)
        except CannotFuse:
            return False
        if any(store.value.depth > _MOST_SCALAR_DEPTH for store in nest.stores.values()):
            return False
        if nest.reduced and LoopOrder(nest).is_uncoalesced:
            return False
        del self.order[place]
        self._insert(len(self.order) if must_wait else place, nest)
        return True


def _shapes(nest: LoopNest) -> set[Shape]:
    """Returns the shapes that it runs over, be it to reduce them or not."""
    reductions = (root.reduction for root in nest.roots if root.reduction)
    reduced = {tuple(each.source.shape[axis] for axis in each.order) for each in reductions}
    return reduced | {root.shape for root in nest.roots if not root.reduction}


def _alone(root: Tensor) -> LoopNest:
    """Makes a root's own nest. One without a layout yet takes that of its largest operand."""
    if root.buffer is not None:
        return LoopNest([root])
    root.buffer = Buffer(root.shape, root.dtype, dense_strides(root.shape))
    nest = LoopNest([root])
    if loads := nest.loads():
        (leader,) = max(loads, key=lambda each: each.detail.bytes).indices
        position = nest.stores[root].position
        slopes = [min(map(leader.slope_key, index.axes), default=math.inf) for index in position]
        order = sorted(range(len(slopes)), key=lambda axis: -slopes[axis])
        root.buffer.strides = dense_strides(root.shape, order)
    return nest


def _with_contests(
    order: Sequence[Step], readers: dict[Buffer, list[Step]], returned: set[Buffer]
) -> list[Step]:
    replacements: dict[Step, Step | None] = {}
    for call in order:
        if not isinstance(call, Call) or call.product is None:
            continue
        result = call.product.result.buffer
        assert result is not None
        reader, *others = readers.get(result) or [call]
        is_private = not others and result not in returned and reader not in replacements
        if is_private and isinstance(reader, LoopNest) and not reader.reduced:
            with suppress(CannotFuse):
                nest = LoopNest(reader.roots, call.product)
                nest.keep(reader.writes)
                replacements |= {call: None, reader: Contest(nest, call, reader)}
                continue
        if not call.product.needs_epilogue:
            replacements[call] = Contest(LoopNest([call.product.result], call.product), call, None)
    return [step for each in order if (step := replacements.get(each, each)) is not None]
