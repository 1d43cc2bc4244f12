"""Defines a tensor whose elements are computed only if something reads them."""

from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

_Lazy = TypeVar("_Lazy", bound="LazyTensor")

TO_COPY = torch.ops.aten._to_copy.default  # A cast or a move reaches `deferred` as this.


def _on_value(name: str) -> Callable[..., Any]:
    def method(self: "LazyTensor", *args: Any, **kwargs: Any) -> Any:
        return getattr(self.plain(), name)(*args, **kwargs)

    return method


class LazyTensor(Tensor):
    """Has a shape, a dtype and a place in the autograd graph, but no memory of its own.

    It works below autograd, so code that only walks a model's outputs or hooks them, as DDP and
    FSDP do, computes nothing. Any op that `deferred` declines runs on `value()`.
    """

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(
        cls: type[_Lazy], shape: Any, dtype: torch.dtype, device: torch.device, **fields: Any
    ) -> _Lazy:
        lazy = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device)
        vars(lazy).update(fields)
        return lazy

    def value(self) -> Tensor:
        """Returns the elements, outside the autograd graph."""
        raise NotImplementedError

    def deferred(self, op: Any, *args: Any, **kwargs: Any) -> Tensor | None:
        """Returns `op(self, *args, **kwargs)` lazily, or None if the op needs the elements."""
        raise NotImplementedError

    def description(self) -> Hashable:
        """Returns something that fixes all its elements, if it can. Once they are read, None."""
        return None

    def plain(self) -> Tensor:
        """Returns an ordinary tensor with the same elements, through which gradients flow."""
        return self.view(self.shape)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if args and isinstance(args[0], LazyTensor):
            result = args[0].deferred(op, *args[1:], **kwargs)
            if result is not None:
                return result
        args, kwargs = tree_map_only(LazyTensor, lambda lazy: lazy.value(), (args, kwargs))
        return op(*args, **kwargs)

    # These reach for memory without going through the dispatcher.
    data_ptr = _on_value("data_ptr")
    numpy = _on_value("numpy")
    tolist = _on_value("tolist")
    untyped_storage = _on_value("untyped_storage")
    __deepcopy__ = _on_value("__deepcopy__")
    __dlpack__ = _on_value("__dlpack__")
    __reduce_ex__ = _on_value("__reduce_ex__")
    __repr__ = _on_value("__repr__")  # type: ignore[assignment]
