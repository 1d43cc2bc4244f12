"""Defines OpSpec, from which an op's function, autograd node and rewrite rules are derived."""

import functools
import inspect
import typing
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from warpfit._core import ledger
from warpfit._core.errors import Error
from warpfit._core.runtime import builtin
from warpfit._ops.foreign import on_arrays
from warpfit._ops.layout import Layout
from warpfit._ops.patterns import Pattern
from warpfit._ops.routing import ARRAYS, BARE, REFERENCE, Op, route, vjp

Kernels = Callable[[str], Callable[..., Any]]  # gives a template by its name
Needs = Sequence[bool]  # whether each operand needs a gradient
Gradients = tuple[Tensor | None, ...]
_Function = TypeVar("_Function", bound=Callable[..., Any])

SPECS: dict[str, "OpSpec"] = {}
_is_plain = ContextVar("warpfit_plain", default=False)


def no_kernels(_: str) -> Callable[..., None]:
    """Stands for the templates where only the shapes and layouts of a pass's results matter."""
    return lambda *_: None


@dataclass(eq=False)
class OpSpec:
    """Holds all that warpfit knows of an op.

    Each function here takes the op's arguments by position. The tensors among them come first.
    """

    # The op in PyTorch, or in smaller ops. It gives the name, the signature and the arithmetic.
    body: Callable[..., Any]
    # `forward(kernels, *args)` allocates the results and launches the templates.
    forward: Callable[..., Any]
    # `backward(kernels, needs, dy, *args)` gives the tensors' gradients. With several results, dy
    # is a tuple that may hold None. An op without a `backward` differentiates its reference.
    backward: Callable[..., Gradients] | None = None
    # Operands that come to `backward` only as a Layout, each with the result that has its shape.
    unsaved: Mapping[str, int] = field(default_factory=dict)
    # A result that `backward` gets after the arguments. The reference cannot then be
    # differentiated again, so `plain_backward(needs, dy, *args)` must do the same in PyTorch.
    saved_result: int | None = None
    plain_backward: Callable[..., Gradients] | None = None
    constants: tuple[str, ...] = ()  # tensors to which `backward` gives no gradient
    # Whether one kernel serves a call. If not, the body runs.
    is_fused: Callable[..., bool] | None = None

    # How models write it out. Casts are overlooked, and a match is then checked on numbers.
    spelling: Pattern | None = None
    # For an op that joins others: the exact steps behind each of its results.
    fusion: tuple[Pattern, ...] = ()
    # Whether the kernel takes a match's operands, of which it sees shapes, dtypes and devices.
    accepts: Callable[..., bool] = lambda *_: True
    rows: int = 0  # how many of the first operands have rows that it treats alike and alone
    is_one_stock_kernel: bool = False  # On a GPU it then pays only if it also saves a cast.
    beats_generated: bool = False  # The compile back end then calls it too.

    def __post_init__(self) -> None:
        signature = inspect.signature(self.body)
        parameters = signature.parameters.values()
        self.name = self.__name__ = self.body.__name__
        self.defaults = {each.name: each.default for each in parameters}
        self.names = tuple(self.defaults)
        self.tensors = sum(each.annotation in (Tensor, Tensor | None) for each in parameters)
        self.results = len(typing.get_args(signature.return_annotation)) or 1
        self._unsaved = {self.names.index(name): like for name, like in self.unsaved.items()}
        self._constants = [self.names.index(name) for name in self.constants]
        self._kept = [index for index in range(self.tensors) if index not in self._unsaved]
        self._kept += [] if self.saved_result is None else [len(self.names)]
        self._record = _node(self).record

    def run(self, *args: Any) -> Any:
        """Launches the kernels, records them for autograd, or runs the body."""
        how = route(*args[: self.tensors])
        if how == ARRAYS:
            return on_arrays(self, *args)
        if how == REFERENCE or _is_plain.get() or (self.is_fused and not self.is_fused(*args)):
            return self.body(**dict(zip(self.names, args, strict=True)))
        if how == BARE:
            return self.forward(builtin, *args)
        if self._constants and self.trains_constants(args):
            ledger.decline(self.name, f"{' or '.join(self.constants)} needs a gradient")
            return self.reference(*args)
        return self._record(*args)

    __call__ = run

    def reference(self, *args: Any, **kwargs: Any) -> Any:
        """Runs the op, and any op that it is made of, in plain PyTorch."""
        token = _is_plain.set(True)
        try:
            return self.body(**dict(zip(self.names, args, strict=False)), **kwargs)
        finally:
            _is_plain.reset(token)

    def trains_constants(self, args: Sequence[Any]) -> bool:
        """Tells whether a gradient is needed that `backward` does not give."""
        return any(args[index].requires_grad for index in self._constants)

    def saved(
        self, args: Sequence[Any], result: Any, layout: Callable[[Any], Any] = Layout.of
    ) -> list[Any]:
        """Returns the arguments of the backward pass, from those of the forward pass."""
        saved = list(args)
        for index in self._unsaved:
            saved[index] = layout(args[index])
        if self.saved_result is not None:
            saved.append(result[self.saved_result] if self.results > 1 else result)
        return saved

    def save(self, ctx: Any, args: tuple[Any, ...], result: Any) -> None:
        """Keeps them in an autograd node, where `restored` finds them."""
        if self.results > 1:
            ctx.set_materialize_grads(False)
        if not self._unsaved and self.saved_result is None:  # Most ops take this shorter way.
            ctx.save_for_backward(*args[: self.tensors])
            ctx.others = (None,) * self.tensors + args[self.tensors :]
            return
        saved = self.saved(args, result)
        ctx.save_for_backward(*[saved[index] for index in self._kept])
        ctx.others = [None if index in self._kept else x for index, x in enumerate(saved)]

    def restored(self, ctx: Any) -> list[Any]:
        """Returns the arguments of the backward pass that `save` has kept."""
        saved = list(ctx.others)
        for index, tensor in zip(self._kept, ctx.saved_tensors, strict=True):
            saved[index] = tensor
        return saved

    def gradients(self, needs: Needs, dy: Any, *saved: Any) -> Gradients:
        """Runs the backward kernels, or PyTorch's ops with one warning if those fail."""
        try:
            if self.backward is not None:
                return self.backward(builtin, needs, dy, *saved)
        except Error as error:
            ledger.decline(f"the backward pass of {self.name}", error)
        return self.plain_gradients(needs, dy, *saved)

    def plain_gradients(self, needs: Needs, dy: Any, *saved: Any) -> Gradients:
        """Finds the same gradients in PyTorch's ops, which can be differentiated again."""
        if self.plain_backward is not None:
            return self.plain_backward(needs, dy, *saved)
        args, grads = list(saved), dy if self.results > 1 else (dy,)
        some = next(each for each in grads if each is not None)
        for index, like in self._unsaved.items():  # The op is linear in these, so any value does.
            shape = (some if grads[like] is None else grads[like]).shape
            args[index] = torch.zeros(shape, dtype=saved[index].dtype, device=some.device)
        return vjp(self.reference, args, [*needs, *[False] * len(args)], *grads)


def _node(spec: OpSpec) -> type[Op]:
    def forward(ctx: Any, *args: Any) -> Any:
        result = spec.forward(builtin, *args)
        spec.save(ctx, args, result)
        return result

    def differentiating(function: Callable[..., Gradients]) -> Any:
        def gradients(ctx: Any, *grads: Tensor | None) -> Gradients:
            needs, found = ctx.needs_input_grad, cast(Gradients, ())
            if any(each is not None for each in grads):
                found = function(
                    needs, grads if spec.results > 1 else grads[0], *spec.restored(ctx)
                )
            return *found, *[None] * (len(needs) - len(found))

        return staticmethod(gradients)

    methods = {"forward": staticmethod(forward), "gradients": differentiating(spec.gradients)}
    methods["plain_gradients"] = differentiating(spec.plain_gradients)
    return type(spec.name.title().replace("_", ""), (Op,), methods)


def op(*passes: Any, **fields: Any) -> Callable[[_Function], _Function]:
    """Makes an op of its body and of the other fields of its OpSpec, which becomes its `spec`."""

    def define(body: _Function) -> _Function:
        spec = SPECS[body.__name__] = OpSpec(body, *passes, **fields)
        parameters = inspect.signature(body).parameters.values()
        bare = inspect.Signature([each.replace(annotation=each.empty) for each in parameters])
        # Python binds a function's arguments ten times faster than `inspect` does.
        scope: dict[str, Any] = {"run": spec.run}
        exec(f"def {spec.name}{bare}: return run({', '.join(spec.names)})", scope)
        scope[spec.name].spec = spec
        return cast(_Function, functools.wraps(body)(scope[spec.name]))

    return define


def spec_of(function: Any) -> OpSpec:
    """Returns the OpSpec of a function that `op` has made."""
    return cast(OpSpec, function.spec)
