"""Makes fake tensors that remember what their commonest ops gave.

PyTorch finds a fake result through Python decompositions, which is most of a trace's time. A layer
repeats its steps, and a model's kinds of layer repeat each other.
"""

import functools
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

import sympy
import torch
from torch import Tensor
from torch._subclasses import fake_tensor
from torch._subclasses.fake_tensor import FakeTensor as FakeTensor
from torch._subclasses.fake_tensor import FakeTensorMode as FakeTensorMode
from torch._subclasses.fake_tensor import in_kernel_invocation_manager
from torch._subclasses.fake_tensor import unset_fake_temporarily as unset_fake_temporarily
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode, ShapeEnv

aten = torch.ops.aten

# What a trace raises where a branch or a shape comes from a tensor's elements.
DATA_DEPENDENT = (
    fake_tensor.DataDependentOutputException,
    fake_tensor.DynamicOutputShapeException,
    GuardOnDataDependentSymNode,
)

# With the pointwise ops, these make one new tensor whose layout follows from their operands'.
_FUNCTIONAL = (aten._to_copy, aten.mean, aten.sum, aten.mm, aten.addmm, aten.cat)
_VIEWS = (aten.view.default, aten._unsafe_view.default)
_CONSTANTS = (bool, int, float, str, type(None), torch.dtype, torch.device, torch.layout)
_MOST_REMEMBERED = 10_000


class _Layout(NamedTuple):
    """Sizes and strides are numbers or SymPy expressions, which outlive a trace."""

    sizes: tuple[Any, ...]
    strides: tuple[Any, ...]
    dtype: torch.dtype
    device: torch.device


class _Unusual(Exception):
    pass


_results: dict[Hashable, _Layout] = {}


@functools.cache
def _is_remembered(op: Any) -> bool:
    if op.overloadpacket in _FUNCTIONAL or torch.Tag.pointwise in op.tags:
        return not any(argument.alias_info for argument in op._schema.arguments)
    return op in _VIEWS


def _layout(tensor: Tensor) -> _Layout:
    sizes, strides = (
        tuple(size if type(size) is int else size.node.expr for size in each)  # type: ignore[attr-defined]
        for each in (tensor.shape, tensor.stride())
    )
    return _Layout(sizes, strides, tensor.dtype, tensor.device)


def _key(value: Any) -> Any:
    if type(value) is FakeTensor and value.constant is None and value.layout is torch.strided:
        return _layout(value)
    if type(value) is torch.SymInt:
        return value.node.expr
    if isinstance(value, _CONSTANTS):
        return type(value), value
    if isinstance(value, list | tuple):
        return tuple(map(_key, value))
    raise _Unusual


class RememberingMode(FakeTensorMode):
    """Makes fake tensors, and looks the layout of a repeated result up."""

    def __init__(self, environment: ShapeEnv, traced_sizes: Mapping[sympy.Symbol, int]) -> None:
        super().__init__(shape_env=environment, static_shapes=True)
        self.cache_enabled = False  # With symbols, its keys cost more than they save.
        self._environment, self._traced_sizes = environment, traced_sizes
        self._symbolic_sizes: dict[Any, Any] = {}

    def dispatch(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        try:
            if not _is_remembered(func):
                raise _Unusual
            key = func, torch.get_default_dtype(), _key((args, [*(kwargs or {}).items()]))
        except _Unusual:
            return super().dispatch(func, types, args, kwargs)
        if (known := _results.get(key)) is not None:
            return self._make(known, args[0] if func in _VIEWS else None)
        guards = len(self._environment.guards)
        result = super().dispatch(func, types, args, kwargs)
        is_general = len(self._environment.guards) == guards and self._assumes_nothing()
        if is_general and type(result) is FakeTensor and len(_results) < _MOST_REMEMBERED:
            _results[key] = _layout(result)
        return result

    def _assumes_nothing(self) -> bool:
        """Only then does a result hold in another trace. A symbol that became a number is gone."""
        known = self._environment
        fixed = [sympy.Eq(*pair) for pair in known.replacements.items() if pair[1].is_number]
        return not known.deferred_runtime_asserts and all(x.expr in fixed for x in known.guards)

    def _make(self, layout: _Layout, viewed: Tensor | None) -> Tensor:
        sizes, strides = ([*map(self._size, each)] for each in layout[:2])
        with in_kernel_invocation_manager(self), self._environment.suppress_guards():
            if viewed is None:
                meta = torch.empty_strided(sizes, strides, dtype=layout.dtype, device="meta")
            else:
                meta = aten.as_strided.default(viewed, sizes, strides, viewed.storage_offset())
        return FakeTensor(self, meta, layout.device)

    def _size(self, expression: Any) -> Any:
        if type(expression) is int:
            return expression
        if expression not in self._symbolic_sizes:
            hint = int(expression.xreplace(self._traced_sizes))
            made = self._environment.create_symintnode(expression, hint=hint)
            self._symbolic_sizes[expression] = made
        return self._symbolic_sizes[expression]
