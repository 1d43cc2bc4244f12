"""Shows a trace each call that PyTorch gets from traced code."""

import inspect
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from warpfit._compat import modes
from warpfit._compat.fake_tensors import FakeTensor
from warpfit._trace.objects import OWN_BACKWARD
from warpfit._trace.opaque import Opaque

if TYPE_CHECKING:
    from warpfit._trace.tracer import Tracer

# What a graph cannot hold: memory, autograd's state, and effects outside tensors.
_UNTRACEABLE = {
    *("data_ptr", "untyped_storage", "storage_offset", "stride", "as_strided", "data"),
    *("grad", "grad_fn", "is_leaf", "requires_grad", "requires_grad_", "retain_grad"),
    *("register_hook", "backward", "__repr__", "__format__"),
}


class Watch(TorchFunctionMode):
    """Sees every use of a tensor, and refuses those that the graph would not show."""

    def __init__(self, tracer: "Tracer") -> None:
        super().__init__()
        self._tracer = tracer
        self._with_gradients = torch.is_grad_enabled()

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name = getattr(func, "__name__", "")
        if name in ("__get__", "__set__"):
            name = getattr(func.__self__, "__name__", "")
        if name in _UNTRACEABLE or self._tracer.tail is not None:
            self._tracer.refuse(f"it uses a tensor's {name}")
        if torch.is_grad_enabled() != self._with_gradients:
            self._tracer.refuse(OWN_BACKWARD)
        if inspect.isroutine(func) and getattr(Tensor, name, None) is func:
            self._tracer.guards.same(f"Tensor.{name}", func)
        if (made := self._tracer.loop.intercept(name, func, args, kwargs or {})) is not None:
            return made
        self._tracer.count_turn()
        if (made := self._tracer.pieces.intercept(func, args, kwargs or {})) is not None:
            return made
        with modes.without_torch_function():
            self._notice((args, kwargs))
        if type(result := func(*args, **kwargs or {})) is FakeTensor:
            self._tracer.pieces.offer(result)
            self._tracer.loop.observe(name, args, kwargs or {}, result)
        return result

    def _notice(self, value: Any) -> None:
        cls = type(value)
        if cls is Opaque:
            bool(value)
        elif issubclass(cls, Tensor):
            self._tracer.notice(value)
        elif cls is slice:
            self._notice((value.start, value.stop, value.step))
        elif issubclass(cls, tuple | list | dict):
            for item in value.values() if issubclass(cls, dict) else value:
                self._notice(item)
