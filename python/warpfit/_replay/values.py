"""Takes a step's arguments and results apart, into tensors and everything else."""

import enum
from collections import UserDict
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from warpfit._compat import pytree
from warpfit._compat.capture import Question
from warpfit._compat.lazy_tensor import LazyTensor
from warpfit._core.errors import Declined

_CONSTANTS = (type(None), bool, int, float, str, bytes, enum.Enum, torch.dtype, torch.device)


class Arguments:
    """Keeps a call's distinct `tensors`, and as `key` all that a graph of it has built in."""

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._given = args, kwargs
        self.tensors: list[Tensor] = []
        self.answers: dict[Question, bool] = {}  # what the step has asked about their elements
        self._indices: dict[int, int] = {}
        self.key = self._describe(self._given)

    def with_tensors(self, tensors: Sequence[Tensor]) -> Any:
        """Returns the positional and keyword arguments, with stand-ins for `self.tensors`."""

        def swap(leaf: Any) -> Any:
            if isinstance(leaf, UserDict):
                return type(leaf)(pytree.tree_map(swap, leaf.data))
            return tensors[self._indices[id(leaf)]] if isinstance(leaf, Tensor) else leaf

        return pytree.tree_map(swap, self._given)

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
    """Raises Declined unless a copy of the results' tensors is as good as the results."""
    for leaf in pytree.tree_leaves(results):
        if not isinstance(leaf, (*_CONSTANTS, Tensor)):
            raise Declined(f"it returns a {type(leaf).__qualname__}")
        if isinstance(leaf, Tensor) and leaf.requires_grad and not ran_backward:
            raise Declined("its result needs a gradient: call backward in it, or use no_grad")


def detached(results: Any) -> Any:
    """Computes the results' elements, and drops their autograd graph, which holds on to streams."""
    return pytree.tree_map_only(
        Tensor, lambda x: (x.value() if isinstance(x, LazyTensor) else x).detach(), results
    )
