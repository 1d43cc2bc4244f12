"""A step's arguments and results, taken apart into tensors and everything else."""

import enum
from collections import UserDict
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from warpfit._compat import pytree
from warpfit._compat.lazy_tensor import LazyTensor
from warpfit._core.errors import Declined

_CONSTANTS = (type(None), bool, int, float, str, bytes, enum.Enum, torch.dtype, torch.device)


class Arguments:
    """`key` holds all that a graph has built in; `tensors` are the distinct tensors."""

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.given = args, kwargs
        self.tensors: list[Tensor] = []
        self._indices: dict[int, int] = {}
        self.key = self._describe(self.given)

    def with_tensors(self, tensors: Sequence[Tensor]) -> Any:
        """The positional and keyword arguments, with stand-ins for `self.tensors`."""

        def swap(leaf: Any) -> Any:
            if isinstance(leaf, UserDict):
                return type(leaf)(pytree.tree_map(swap, leaf.data))
            return tensors[self._indices[id(leaf)]] if isinstance(leaf, Tensor) else leaf

        return pytree.tree_map(swap, self.given)

    def _describe(self, tree: Any) -> Hashable:
        leaves, structure = pytree.tree_flatten(tree)
        return str(structure), *map(self._describe_leaf, leaves)

    def _describe_leaf(self, leaf: Any) -> Hashable:
        if isinstance(leaf, (*_CONSTANTS, nn.Module, Optimizer)):
            return type(leaf).__qualname__, leaf  # True equals 1, but need not act like it.
        if isinstance(leaf, UserDict):  # such as a tokenizer's batch
            return type(leaf).__qualname__, self._describe(leaf.data)
        if type(leaf) is not Tensor or leaf.layout != torch.strided:
            raise Declined(f"an argument is a {type(leaf).__qualname__}, not a plain tensor")
        if leaf.requires_grad:
            raise Declined("an argument needs a gradient")
        index = self._indices.setdefault(id(leaf), len(self.tensors))
        if index == len(self.tensors):
            self.tensors.append(leaf)
        return index, leaf.shape, leaf.stride(), leaf.dtype, leaf.device


def check_results(results: Any, ran_backward: bool) -> None:
    for leaf in pytree.tree_leaves(results):
        if not isinstance(leaf, (*_CONSTANTS, Tensor)):
            raise Declined(f"it returns a {type(leaf).__qualname__}")
        if isinstance(leaf, Tensor) and leaf.requires_grad and not ran_backward:
            raise Declined("its result needs a gradient: call backward in it, or use no_grad")


def detached(results: Any) -> Any:
    """With their elements computed, and without the autograd graph, which holds on to streams."""
    return _map_tensors(lambda x: (x.value() if isinstance(x, LazyTensor) else x).detach(), results)


def copied(results: Any) -> Any:
    return _map_tensors(Tensor.clone, results)


def _map_tensors(function: Callable[[Tensor], Tensor], tree: Any) -> Any:
    return pytree.tree_map_only(Tensor, function, tree)
