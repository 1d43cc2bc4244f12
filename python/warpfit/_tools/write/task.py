"""Turns a function and example inputs into a template's arguments and a reference of ATen ops."""

import contextlib
import hashlib
import operator
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import sympy
import torch
from torch import Tensor, fx, nn
from torch.fx.experimental.proxy_tensor import make_fx

from warpfit._compat import pytree
from warpfit._compat.fake_tensors import DATA_DEPENDENT, FakeTensorMode
from warpfit._compat.schemas import OpOverload
from warpfit._compat.symbolic import Environment, as_python, assumptions_of
from warpfit._compat.tensors import DTYPE_NAMES
from warpfit._core.errors import ArgumentError, blamed_on
from warpfit._ir.literals import literal
from warpfit._tools import accuracy

_MOST_CONSTANT_ELEMENTS = 64
# What a declaration's expressions can say, once Python's operators are spelt as C's.
_C_SPELLINGS = {"//": "/", " and ": " && ", " or ": " || "}
_DECLARABLE = re.compile(r"(?:[nD]\d+|\d+|[-+/%()<>=!&| ]|\*(?!\*))+")


class Argument(NamedTuple):
    """Is one tensor of the template."""

    name: str
    dtype: str
    axes: list[str]
    values: str = ""  # the range of an input of integers

    @property
    def is_result(self) -> bool:
        return self.name.startswith("y")

    def __str__(self) -> str:
        role = "out" if self.is_result else "in"
        return f"{role:7} {self.name}[{', '.join(self.axes)}]: {self.dtype} {self.values}".rstrip()


class Task(NamedTuple):
    """Is all that the language model is told of the user's code. It holds no tensor's data."""

    name: str
    arguments: list[Argument]
    requirements: list[str]
    sizes: dict[str, int]  # the examples'
    reference: str

    @property
    def digest(self) -> str:
        """Returns a short text that differs between tasks."""
        return hashlib.sha256(repr(self).encode()).hexdigest()[:8]

    @property
    def declaration(self) -> str:
        """Returns the lines of a template that are not the language model's to choose."""
        lines = [*map(str, self.arguments), *(f"require {each}" for each in self.requirements)]
        return "".join(f"#pragma warpfit {line}\n" for line in lines)


def of_call(name: str, function: Callable[..., Any], args: Any, kwargs: Any) -> Task:
    """Traces one call. The tensors of a module come after its arguments."""
    state: dict[str, Tensor] = {}
    if isinstance(function, nn.Module):
        state = dict(function.named_parameters()) | dict(function.named_buffers())
    leaves, layout = pytree.tree_flatten((args, kwargs, state))
    places = [place for place, each in enumerate(leaves) if isinstance(each, Tensor)]

    def flat(*tensors: Tensor) -> list[Any]:
        given = dict(enumerate(leaves)) | dict(zip(places, tensors, strict=True))
        args, kwargs, state = pytree.tree_unflatten(list(given.values()), layout)
        if isinstance(function, nn.Module):
            return pytree.tree_leaves(
                torch.func.functional_call(function, state, tuple(args), kwargs)
            )
        return pytree.tree_leaves(function(*args, **kwargs))

    examples = [leaves[place].detach() for place in places]
    name = re.sub(r"\W", "_", name, flags=re.ASCII)
    with torch.no_grad(), blamed_on(f"tracing {name}"):
        _refuse_effects(flat, examples)
        fixed = _Trace(flat, examples, []).as_task(name)
        # As many sizes vary as a declaration can follow: all of them, the batch, or none.
        for sizes in [size for x in examples for size in x.shape], examples[0].shape[:1]:
            with contextlib.suppress(Exception):
                return _Trace(flat, examples, sizes).as_task(name)
    return fixed


def _refuse_effects(flat: Callable[..., list[Any]], examples: Sequence[Tensor]) -> None:
    copies, generators = [x.clone() for x in examples], accuracy.generator_states()
    results = flat(*copies)
    if accuracy.generator_states() != generators:
        raise ArgumentError("it draws random numbers, which no template could repeat. Try --eval")
    if not all(x.isclose(y, 0, 0, True).all() for x, y in zip(copies, examples, strict=True)):
        raise ArgumentError("it changes an input or a buffer, but a template here only returns")
    if not examples or not results or not all(isinstance(each, Tensor) for each in results):
        raise ArgumentError("it must take a tensor, and return only tensors")


class _Trace:
    """Sizes that are equal in the examples share a dimension, and those of 1 stay 1."""

    def __init__(
        self, flat: Callable[..., list[Any]], examples: Sequence[Tensor], varying: Sequence[int]
    ) -> None:
        self._examples, self._environment = examples, Environment()
        hints = dict.fromkeys(size for size in varying if size > 1)
        self._sizes = {hint: self._environment.new_size(f"size{hint}", hint) for hint in hints}
        try:
            with FakeTensorMode(
                shape_env=self._environment if hints else None, allow_non_fake_inputs=True
            ):
                fakes = [
                    torch.empty(
                        [self._sizes.get(n, n) for n in x.shape], dtype=x.dtype, device=x.device
                    )
                    for x in examples
                ]
                self._module = make_fx(flat, pre_dispatch=True)(*fakes)
        except DATA_DEPENDENT as error:
            raise ArgumentError("what it does depends on the values in a tensor") from error
        self._module.graph.eliminate_dead_code()
        inputs = zip(self._module.graph.find_nodes(op="placeholder"), examples, strict=True)
        self._inputs = {node: example for node, example in inputs if node.users}
        self._names = {node: f"x{place}" for place, node in enumerate(self._inputs)}
        self._dimensions: dict[sympy.Symbol, sympy.Symbol] = {}
        self._hints: dict[str, int] = {}

    def as_task(self, name: str) -> Task:
        # A row's length is compiled in, so that a kernel can keep the row in registers.
        widths = {x.shape[-1] for x in self._inputs.values() if x.dim() > 1}
        for hint in dict.fromkeys(size for x in self._inputs.values() for size in x.shape):
            if hint in self._sizes and (symbol := self._sizes[hint].node.expr).is_symbol:
                own = f"{'D' if hint in widths else 'n'}{len(self._dimensions)}"
                self._dimensions[symbol], self._hints[own] = sympy.Symbol(own), hint
        arguments = [
            self._argument(self._names[node], node, _range_of(example))
            for node, example in self._inputs.items()
        ]
        results = pytree.tree_leaves(self._module.graph.output_node().args)
        arguments += [self._argument(f"y{place}", node) for place, node in enumerate(results)]
        known = map(self._environment.replace, assumptions_of(self._environment))
        conditions = [each for each in dict.fromkeys(known) if each.free_symbols]
        requirements = [*map(self._in_c, conditions)]
        return Task(name, arguments, requirements, self._hints, self._source(arguments, conditions))

    def _argument(self, name: str, node: fx.Node, values: str = "") -> Argument:
        fake = node.meta["val"]
        if fake.dtype not in DTYPE_NAMES:
            raise ArgumentError(f"a template cannot take a tensor of {fake.dtype}")
        axes = [str(n) if isinstance(n, int) else self._in_c(n.node.expr) for n in fake.shape]
        return Argument(name, DTYPE_NAMES[fake.dtype], axes, values)

    def _in_python(self, expression: sympy.Basic) -> str:
        return as_python(expression.xreplace(self._dimensions))

    def _in_c(self, expression: sympy.Basic) -> str:
        text = self._in_python(expression)
        for python, c in _C_SPELLINGS.items():
            text = text.replace(python, c)
        if not _DECLARABLE.fullmatch(text):
            raise ArgumentError(f"a declaration cannot say {text}")
        return text

    def _source(self, arguments: list[Argument], conditions: list[sympy.Basic]) -> str:
        inputs = [each for each in arguments if not each.is_result]
        lines = []
        if conditions:
            axes = {n: f"{x.name}.shape[{i}]" for x in inputs for i, n in enumerate(x.axes)}
            lines += [f"{name} = {axes[name]}" for name in self._hints]
            lines += [f"assert {self._in_python(each)}" for each in conditions]
        for node in self._module.graph.nodes:
            if node.op == "output":
                lines.append(
                    f"return {', '.join(map(self._operand, pytree.tree_leaves(node.args)))}"
                )
            elif node.op != "placeholder":
                self._names[node] = f"t{len(self._names) - len(inputs)}"
                lines.append(f"{self._names[node]} = {self._expression(node)}")
        body = "".join(f"    {line}\n" for line in lines)
        imports = "import operator\n\n" * ("operator." in body) + "import torch\n"
        head = f"def reference({', '.join(each.name for each in inputs)}):\n"
        return f"{imports}\naten = torch.ops.aten\n\n\n{head}{body}"

    def _expression(self, node: fx.Node) -> str:
        target: Any = node.target
        if node.op == "get_attr":
            constant = operator.attrgetter(target)(self._module)
            if not isinstance(constant, Tensor) or constant.numel() > _MOST_CONSTANT_ELEMENTS:
                raise ArgumentError("it uses a large tensor that is no input, parameter or buffer")
            settings = f"dtype={constant.dtype}, device=x0.device"
            return f"torch.tensor({self._operand(constant.tolist())}, {settings})"
        if isinstance(target, OpOverload) and target.namespace == "aten":
            callee = str(target)
        elif getattr(operator, name := getattr(target, "__name__", ""), None) is target:
            callee = f"operator.{name}"
        else:
            raise ArgumentError(f"it calls {target}, which is no ATen operator")
        keywords = (f"{key}={self._operand(each)}" for key, each in node.kwargs.items())
        return f"{callee}({', '.join([*map(self._operand, node.args), *keywords])})"

    def _operand(self, value: Any) -> str:
        if isinstance(value, fx.Node):
            return self._names[value]
        if isinstance(value, list | tuple):
            return f"[{', '.join(map(self._operand, value))}]"
        return "x0.device" if isinstance(value, torch.device) else literal(value)


def _range_of(example: Tensor) -> str:
    if example.is_floating_point() or example.dtype is torch.bool or not example.numel():
        return ""
    return f"values({int(example.min())}, {int(example.max()) + 1})"
