"""Lowers an ATen graph. Ops with a rule become formulas, and the rest calls to PyTorch."""

import operator
import re
from collections import Counter
from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import fx
from torch.fx import Node

from warpfit._codegen import attention, convolutions, eligibility, products, tensors
from warpfit._codegen.calls import Call, Code
from warpfit._codegen.eligibility import SYMBOLIC, arguments_of, is_empty
from warpfit._codegen.filters import Filters
from warpfit._codegen.lengths import Unknowns
from warpfit._codegen.rules.table import CHECKED, SELECTIVE, VIEWS, Result, rule_for
from warpfit._codegen.scalars import C_TYPES
from warpfit._codegen.sizes import Shape, dense_strides
from warpfit._codegen.tensors import CHECKS, Alias, Buffer, Reference, Tensor, Unsupported
from warpfit._compat import cards, pytree
from warpfit._compat.schemas import is_mutable
from warpfit._compat.tensors import KERNEL_DTYPES
from warpfit._core.errors import Declined
from warpfit._ir.graph import aten, calls

Role = Literal["inference", "forward", "backward"]

_COPIES = (aten.lift_fresh_copy.default, aten._to_copy.default, aten.clone.default)
# Their operands may have any strides, and their libraries are hard to beat.
_MATMULS = (aten.mm.default, aten.addmm.default, aten.bmm.default)
_SKIPPING = re.compile(r"pool|pad|_like|new_|copy\.|fill\.|zero|_unsafe_index")
_ASSERTION = aten._assert_tensor_metadata.default  # The trace has checked it.
_ARITHMETIC = ("add", "sub", "mul", "div", "true_divide")


class Lowering:
    """Holds a graph as the tensors that must be stored, and the calls between their kernels."""

    def __init__(self, module: fx.GraphModule, role: Role) -> None:
        self.inputs: list[Buffer | None] = []
        self.calls: list[Call] = []
        self.realized: list[Tensor] = []
        self.checked: set[Buffer] = set()  # stored only so that all their positions are checked
        self.constants: dict[Buffer, torch.Tensor] = {}
        self._module, self._role = module, role
        self._values: dict[Node, Any] = {}
        self._bases: dict[Node, Node] = {}  # of views
        self._numbers: dict[Node, Any] = {}  # of tensors whose one value is known
        self._copies: dict[tuple[Tensor, Shape], Tensor] = {}
        self._updates: list[tuple[Reference, Reference]] = []

        traced = pytree.tree_leaves([node.meta.get("val") for node in module.graph.nodes])
        devices = [each.device for each in traced if isinstance(each, torch.Tensor)]
        self.device = next((each for each in devices if each.type != "cpu"), torch.device("cpu"))
        self.is_on_one_device = all(
            node.meta["val"].device == self.device
            for node in module.graph.find_nodes(op="placeholder")
            if isinstance(node.meta.get("val"), torch.Tensor)
        )
        eligibility.require_plain(traced)
        self.unknowns = Unknowns(module.graph)
        for node in module.graph.nodes:
            self._lower(node)
        self.outputs = self._results(module.graph.output_node().args[0])
        self._add_updates()

    def _lower(self, node: Node) -> None:
        traced = node.meta.get("val")
        if node.op == "placeholder":
            made = self._in_memory(traced) if isinstance(traced, torch.Tensor) else None
            self._values[node] = made or Code(f"a{len(self.inputs)}")  # such as a random generator
            self.inputs.append(made.buffer if made else None)
        elif node.op == "get_attr":
            self._attribute(node, operator.attrgetter(str(node.target))(self._module))
        elif node.op == "output" or isinstance(traced, SYMBOLIC) or calls(node, _ASSERTION):
            return
        elif calls(node, operator.getitem):
            self._item(node, *node.args)
        elif calls(node, aten.copy_.default):
            self._update(node, *node.args[:2])
        elif is_mutable(node.target):
            raise Declined(f"it changes a tensor in place, by {node.target}")
        elif not self._as_number(node):
            try:
                self._values[node] = self._by_rule(node)
            except Unsupported as refusal:
                is_meant = eligibility.is_meant_for_pytorch(node, self.device)
                self._values[node] = self._call(node, "" if is_meant else str(refusal))

    def _attribute(self, node: Node, value: Any) -> None:
        self._values[node] = value
        if isinstance(value, torch.Tensor):
            self._values[node] = made = self._in_memory(value)
            self.constants[made.buffer] = value  # type: ignore[index]
            if value.numel() == 1 and all(calls(user, _COPIES[0]) for user in node.users):
                self._numbers[node] = value.item()

    def _as_number(self, node: Node) -> bool:
        """Folds a `torch.tensor(0.5)`, which lies on the CPU whichever device it is used on."""
        traced, source = node.meta.get("val"), next(iter(node.args), None)
        if calls(node, *_COPIES) and source in self._numbers:
            number = self._numbers[source]  # type: ignore[index]
        elif calls(node, aten.scalar_tensor.default) and isinstance(source, int | float):
            number = source
        else:
            return False
        assert isinstance(traced, torch.Tensor)
        is_cast = calls(node, *_COPIES)  # Unlike a cast, `scalar_tensor` refuses to overflow.
        if traced.dtype not in (*C_TYPES, torch.float64):
            return False
        if not is_cast and not eligibility.holds(traced.dtype, number):
            return False
        exact = torch.tensor(number, dtype=torch.float64 if isinstance(number, float) else None)
        self._number(node, exact.to(traced.dtype).item())
        return True

    def _number(self, node: Node, number: Any) -> None:
        traced = node.meta["val"]
        self._numbers[node] = number
        dtype = traced.dtype if traced.dtype in C_TYPES else torch.float32
        self._values[node] = tensors.filled(self.unknowns.shape(traced.shape), number, dtype)

    def _item(self, node: Node, whole: Any, index: Any) -> None:
        self._values[node] = self._values[whole][index]
        if whole in self._bases:
            self._bases[node] = self._bases[whole]
        elif self._values[node] is not None and is_empty(node.meta.get("val")):
            self._number(node, 0)

    def _update(self, node: Node, target: Any, source: Any) -> None:
        if target.op != "placeholder":
            raise Declined("it changes a tensor in place, by copy_")
        self._updates.append((self._reference(target), self._reference(source)))
        is_returned = any(user.op == "output" for user in node.users)
        if is_returned and len(node.users) > 1:
            raise Declined("it reads an argument again after it has changed it")
        self._bases[node] = self._bases.get(source, source) if not is_returned else target
        self._values[node] = self._values[target if is_returned else source]
        if not is_returned:
            node.replace_all_uses_with(source)

    def _add_updates(self) -> None:
        """Adds the writes to arguments, which come last, when every step has read those."""
        for dtype in dict.fromkeys(target.buffer.dtype for target, _ in self._updates):
            pairs = [pair for pair in self._updates if pair[0].buffer.dtype == dtype]
            targets, sources = map(list, zip(*pairs, strict=True))
            self.calls.append(Call(aten._foreach_copy_.default, (targets, sources)))

    def _results(self, nodes: Any) -> list[Any]:
        found = self._operands(nodes)
        holders = Counter([*self.inputs, *(x.buffer for x in found if isinstance(x, Reference))])
        views = {node for node in self._bases if not calls(node, aten.copy_.default)}
        return [
            Alias(*each) if node in views and holders[each.buffer] > 1 else each
            for node, each in zip(nodes, found, strict=True)
        ]

    # ---- Formulas ----

    def _by_rule(self, node: Node) -> Any:
        if calls(node, aten.convolution.default, *_MATMULS):
            return self._product(node)
        if calls(node, aten._scaled_dot_product_efficient_attention.default):
            return self._attention(node)
        name, rule = eligibility.aten_name(node.target), rule_for(node.target)
        if rule is None:
            raise Unsupported("no rule covers it" if name else "it is no ATen op")
        traced = pytree.tree_leaves(node.meta["val"])
        numbers = [x for x in node.all_input_nodes if self._is_host_scalar(x, name in _ARITHMETIC)]
        ignored = [x for x in node.all_input_nodes if name == "cat" and is_empty(x.meta["val"])]
        self._require_kernels(node, traced[0], numbers + ignored)
        eligibility.require_accepted(node, name)
        eligibility.require_numbers_in_range(node, traced[0].dtype, self._numbers, numbers)
        if calls(node, aten.select.int, aten.select_scatter.default):
            x, *_, axis, position = fx.map_arg(arguments_of(node), lambda each: each.meta["val"])
            self.unknowns.expect_within(position, x.shape[axis])
        first_serial = tensors.next_serial()

        def operand(x: Node) -> Any:
            if x in numbers:
                return self._filled(Buffer((), torch.float32, ()), self._operands(x), self.device)
            if isinstance(size := x.meta.get("val"), torch.SymInt):
                return (self.unknowns.position if rule in SELECTIVE else self.unknowns.number)(size)
            return self._values[x]

        args = fx.map_arg(arguments_of(node), operand)
        made = rule(Result(self.unknowns.shape(traced[0].shape), traced[0].dtype), *args)
        results = [
            self._as_traced(each, like)
            for each, like in zip([made] if isinstance(made, Tensor) else made, traced, strict=True)
        ]
        if rule in CHECKED:
            self._check_positions(node, results[0])
        if rule in VIEWS:
            source: Any = node.args[0]
            self._bases[node] = self._bases.get(source, source)
        else:
            _set_origin(results, name.strip("_"), first_serial)
        return results[0] if isinstance(node.meta["val"], torch.Tensor) else results

    def _check_positions(self, node: Node, result: Tensor) -> None:
        if CHECKS not in self.constants:
            self.constants[CHECKS] = torch.ones((), dtype=torch.int32, device=self.device)
        if self._role != "backward" and not _is_read_whole(node):
            self.checked.add(self._stored(result, self.unknowns.shape(node.meta["val"].stride())))

    def _is_host_scalar(self, node: Node, may_round: bool) -> bool:
        """Tells whether it is a real number that only the host knows, and only at run time."""
        traced = node.meta.get("val")
        if not isinstance(traced, torch.Tensor) or node in self._numbers:
            return may_round and isinstance(traced, torch.SymFloat)
        if traced.shape or not traced.is_cpu:
            return False
        if traced.dtype == torch.float64:
            return may_round
        return traced.dtype == torch.float32 and traced.device != self.device

    def _filled(self, buffer: Buffer, number: Any, device: torch.device) -> Tensor:
        options = {"dtype": buffer.dtype, "device": device}
        self.calls.append(Call(aten.full.default, (buffer.shape, number), options, buffer))
        return Tensor(buffer.shape, buffer.dtype, buffer=buffer)

    def _require_kernels(
        self, node: Node, result: torch.Tensor, exempt: Sequence[Node] = ()
    ) -> None:
        operands = [x for x in node.all_input_nodes if x not in self._numbers and x not in exempt]
        eligibility.require_kernels([result, *(x.meta.get("val") for x in operands)], self.device)

    def _as_traced(self, made: Tensor, traced: torch.Tensor) -> Tensor:
        if is_empty(traced):
            return made
        shape = self.unknowns.shape(traced.shape)
        return tensors.reshape(tensors.retyped(made, traced.dtype), shape)

    def _product(self, node: Node) -> Tensor:
        traced, args = node.meta["val"], arguments_of(node)
        self._require_kernels(node, traced)
        settings_vary = any(isinstance(x, Node) for x in pytree.tree_leaves(args[3:]))
        has_bias = calls(node, aten.addmm.default)
        if traced.dtype not in KERNEL_DTYPES or settings_vary or (has_bias and args[3:] != [1, 1]):
            raise Unsupported("only the library has such a product")
        if calls(node, aten.convolution.default):
            return self._convolution(node, *args)
        # In f32, cuBLAS has faster kernels for a product without a bias, and the sum is the same.
        if has_bias and traced.dtype == torch.float32 and _only_kernels_read(node):
            result = self._matmul(node, aten.mm.default, *args[1:3])
            return _with_bias(result, self._values[args[0]])
        return self._matmul(node, node.target, *args[: 2 + has_bias])

    def _matmul(self, node: Node, target: Any, *operands: Node) -> Tensor:
        result, args = self._in_memory(node.meta["val"]), self._operands(operands)
        *bias, a, b = args
        product = products.matmul(result, cards.of(self.device), a, b, *bias)
        self.calls.append(Call(target, args, {}, result.buffer, product=product))
        return result

    def _convolution(self, node: Node, x: Node, weight: Node, bias: Any, *settings: Any) -> Tensor:
        """Leaves the bias to the next kernel, since PyTorch would add it in a pass of its own."""
        result = self._in_memory(node.meta["val"])
        operands = self._values[x], self._values[weight]
        filters, card = Filters(operands[1].shape, *settings), cards.of(self.device)
        assert result.buffer is not None
        is_inference = self._role == "inference"
        if is_inference and convolutions.prefers_channels_last(result, card, operands[0], filters):
            order = [0, *range(2, len(result.shape)), 1]
            images, weights = (
                Reference.to(self._stored(each, dense_strides(each.shape, order)))
                for each in operands
            )
            result.buffer.strides, product = dense_strides(result.shape, order), None
        else:
            images, weights = self._reference(x), self._reference(weight)
            product = convolutions.convolution(result, card, images, weights, filters)
        args = images, weights, None, *settings
        self.calls.append(Call(node.target, args, {}, result.buffer, product=product))
        if bias is None:
            return result
        return _with_bias(result, tensors.by_channel(self._values[bias], result))

    def _attention(self, node: Node) -> Any:
        made = self._call(node, "")
        call, (*_, dropout, is_causal, scale) = self.calls[-1], arguments_of(node)
        q, k, v, bias, *_ = call.args
        # A backward pass reads the other results.
        is_alone = all(user.args[1] == 0 or not user.users for user in node.users)
        if is_alone and not (dropout or isinstance(scale, Node) or is_empty(node.meta["val"][0])):
            settings = attention.Settings(q, k, v, bias, is_causal, scale)
            call.product = attention.attention(made[0], cards.of(self.device), settings)
        return made

    # ---- Calls ----

    def _call(self, node: Node, reason: str) -> Any:
        args, kwargs = self._operands((node.args, node.kwargs))
        made = pytree.tree_map(
            lambda each: self._in_memory(each) if isinstance(each, torch.Tensor) else None,
            node.meta.get("val"),
        )
        results = pytree.tree_map_only(Tensor, lambda each: each.buffer, made)
        self.calls.append(Call(node.target, args, dict(kwargs), results, reason))
        return made

    def _in_memory(self, traced: torch.Tensor) -> Tensor:
        shape, strides = self.unknowns.shape(traced.shape), self.unknowns.shape(traced.stride())
        return Tensor(shape, traced.dtype, buffer=Buffer(shape, traced.dtype, strides))

    def _operands(self, tree: Any) -> Any:
        def operand(node: Node) -> Any:
            traced = node.meta.get("val")
            if isinstance(traced, SYMBOLIC):
                return traced
            value = self._values[node]
            if isinstance(value, list | tuple):
                raise Declined(f"it hands on all the results of {node.target}")
            return self._reference(node) if isinstance(value, Tensor) else value

        return fx.map_arg(tree, operand)

    def _reference(self, node: Node) -> Reference:
        """Stores the node's value, with the layout and the aliases that it had in the trace."""
        base = self._bases.get(node, node)
        own, whole = node.meta["val"], base.meta["val"]
        tensor, shape = self._values[base], self.unknowns.shape
        if base in self._numbers and base.op != "get_attr":
            buffer = Buffer(shape(whole.shape), whole.dtype, shape(whole.stride()))
            self._filled(buffer, self._numbers[base], whole.device)
        elif is_empty(whole) and not tensor.is_computed:
            buffer = tensor.buffer
        else:
            buffer = self._stored(tensor, shape(whole.stride()))
        if node is base:
            return Reference.to(buffer)
        offset = self.unknowns.position(own.storage_offset() - whole.storage_offset())
        return Reference(buffer, shape(own.shape), shape(own.stride()), offset)

    def _stored(self, tensor: Tensor, strides: Shape) -> Buffer:
        if tensor.buffer is not None and not tensor.buffer.has_strides(strides):
            if (tensor, strides) not in self._copies:
                self._copies[tensor, strides] = tensors.copied(tensor)
                self._copies[tensor, strides].origin = "copy"
            tensor = self._copies[tensor, strides]
        if tensor.buffer is None:
            tensor.buffer = Buffer(tensor.shape, tensor.dtype, strides)
            self.realized.append(tensor)
        return tensor.buffer


def _with_bias(product: Tensor, bias: Tensor) -> Tensor:
    total = tensors.pointwise(operator.add, product, bias, dtype=product.dtype)
    total.origin = "bias"
    return total


def _only_kernels_read(node: Node) -> bool:
    """Tells whether every op that uses it, or a view of it, has a rule."""
    for user in node.users:
        rule = rule_for(user.target)
        is_view = rule in VIEWS or calls(user, operator.getitem)
        if not (_only_kernels_read(user) if is_view else rule):
            return False
    return True


def _is_read_whole(node: Node) -> bool:
    """Tells whether each of its elements is sure to be computed, as a part of what is stored."""
    waiting, seen = [node], {node}
    while waiting:
        read = waiting.pop()
        for user in read.users.keys() - seen:
            rule = rule_for(user.target)
            if rule is None and not calls(user, operator.getitem):
                return True
            is_partial = rule in SELECTIVE or _SKIPPING.search(str(user.target))
            if not is_partial and not (rule in CHECKED and user.args[0] is read):
                seen.add(user)
                waiting.append(user)
    return False


def _set_origin(made: Sequence[Tensor], origin: str, first_serial: int) -> None:
    for tensor in made:
        if tensor.serial > first_serial and not tensor.origin:
            tensor.origin = origin
            _set_origin(tensor.inputs, origin, first_serial)
