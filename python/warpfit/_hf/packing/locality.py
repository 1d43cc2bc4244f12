"""Watches ATen ops on meta tensors for any by which a token learns of another, or of its place.

The row is `TOKENS` long, a prime, so an axis runs over tokens if its size is a multiple of that.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from warpfit._compat.modes import TorchDispatchMode
from warpfit._compat.pytree import tree_leaves
from warpfit._compat.schemas import named_arguments
from warpfit._compat.tensors import is_alias

TOKENS = 100_003

_REARRANGING = {"alias", "detach", "expand", "permute", "squeeze", "t", "transpose", "unsqueeze"}
_RESHAPING = {"view", "_unsafe_view"}
_TOKENWISE = {
    *("_to_copy", "bernoulli", "clone", "copy", "embedding", "fill", "masked_fill", "stack"),
    *("native_dropout", "hardswish", "log_sigmoid_forward", "view_as_complex", "view_as_real"),
    *("polar", "complex", "zero", "floor_divide", "repeat"),
    *("empty", "full", "ones", "zeros"),
    *("empty_like", "full_like", "ones_like", "zeros_like"),
    *("new_empty", "new_full", "new_ones", "new_zeros"),
}
# These work along their `dim` or `dims`, and along all axes if that is empty.
_ALONG_AXES = {
    *("cat", "select", "slice", "split", "split_with_sizes", "unbind", "flip", "roll", "glu"),
    *("all", "amax", "amin", "any", "argmax", "argmin", "logsumexp", "max", "mean", "min", "prod"),
    *("sum", "std", "var", "var_mean", "linalg_vector_norm", "cumsum", "cumprod", "sort", "topk"),
    *("_softmax", "_log_softmax", "gather", "scatter", "scatter_add", "index_select"),
}
_PRODUCTS = {"mm", "bmm", "addmm", "baddbmm"}
_NORMS = {"native_layer_norm", "_fused_rms_norm"}


class Mixes(BaseException):
    """Says that samples would leak into each other. As no Exception, it passes watched code."""


class Unknowable(BaseException):
    """Says that the next step must not run on tensors that have no memory."""


def token_axes(tensor: Tensor) -> list[int]:
    """Returns the axes that run over tokens."""
    return [axis for axis, size in enumerate(tensor.shape) if size and size % TOKENS == 0]


class LocalityCheck(TorchDispatchMode):
    """Raises at an op that mixes tokens, and adds to `doubts` at one that it cannot judge.

    Tokens may be numbered by `positions`. Without those, one range may take their place. A
    summary of the tokens, such as an auxiliary loss, mixes them only once it reaches a token.
    """

    def __init__(self, positions: Tensor | None, doubts: list[str]) -> None:
        super().__init__()
        self.steps: list[str] = []  # the ops that computed numbers for each token
        self.summaries: list[tuple[Tensor, str]] = []  # each with how it was made
        self._positions, self._doubts = positions, doubts
        self._ranges: list[Tensor] = []

    def __torch_dispatch__(
        self, op: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if op.namespace != "aten":
            raise Unknowable(f"it calls {op}")
        name = op.overloadpacket.__name__.removesuffix("_")
        operands = _tensors(args, kwargs)
        if name == "_local_scalar_dense" and operands[0].is_meta:
            raise Unknowable("its steps depend on the data")
        if op is torch.ops.aten.max.default and self._are_positions(operands[0]):
            # Dynamic rotary tables ask. The caller keeps the highest position in the batch.
            return torch.zeros((), dtype=operands[0].dtype, device="cpu")
        if name == "convolution" and token_axes(operands[0]):
            raise Mixes("it convolves over tokens")
        result = op(*args, **kwargs or {})
        results = _tensors(result)
        if (reason := self._summary_among(operands)) is not None:
            if any(map(token_axes, operands)):
                raise Mixes(reason)
            self._note_summary(results, reason)
            return result
        if not any(map(token_axes, operands + results)):
            return result
        if (name == "arange" and results[0].shape == (TOKENS,) and _from_zero(args)) or (
            name == "add" and self._is_range(operands[0]) and len(operands) == 1 and args[1] == 0
        ):
            self._ranges.append(results[0])
            return result
        if not op.is_view and any(each.dtype != torch.bool for each in results):
            self.steps.append(name)
        if self._positions is not None:
            self._judge(op, name, named_arguments(op, args, kwargs), results)
        return result

    def _judge(self, op: Any, name: str, arguments: dict[str, Any], results: list[Tensor]) -> None:
        operands = _tensors(arguments)
        if name == "arange" or (not op.is_view and any(map(self._is_range, operands))):
            raise Mixes("it numbers tokens by their place in the row")
        if any(len(token_axes(each)) > 1 for each in results):
            raise Mixes(f"its {name} pairs tokens")
        stays = _stays_within_tokens(op, name, arguments, operands, results)
        if stays is False and operands[0].is_floating_point():
            if op.is_view:  # A write to it would reach the tokens.
                raise Mixes(f"its {name} runs along tokens")
            self._note_summary(results, f"its {name} runs along tokens")
        elif not stays:
            self._doubts.append(f"its {name} may mix tokens")

    def _note_summary(self, results: list[Tensor], reason: str) -> None:
        if any(map(token_axes, results)):
            raise Mixes(reason)
        self.summaries += [(each, reason) for each in results]

    def _summary_among(self, tensors: list[Tensor]) -> str | None:
        pairs = itertools.product(self.summaries, tensors)
        return next((reason for (summary, reason), x in pairs if is_alias(summary, x)), None)

    def raise_if_mixed(self) -> None:
        """Raises if any summary has been made, for a run that could not be followed to its end."""
        if self.summaries:
            raise Mixes(self.summaries[0][1])

    def judge_outputs(self, outputs: Any) -> None:
        """Raises if a summary is among them, or may be."""
        if not all(each is None or isinstance(each, Tensor) for each in tree_leaves(outputs)):
            self.raise_if_mixed()
        if (reason := self._summary_among(_tensors(outputs))) is not None:
            raise Mixes(reason)

    def _is_range(self, tensor: Tensor) -> bool:
        return any(is_alias(tensor, each) for each in self._ranges)

    def _are_positions(self, tensor: Tensor) -> bool:
        if self._positions is None:
            return self._is_range(tensor)
        return is_alias(tensor, self._positions)


def _stays_within_tokens(
    op: Any, name: str, arguments: dict[str, Any], operands: list[Tensor], results: list[Tensor]
) -> bool | None:
    """Returns None if there is no telling."""
    if name in _TOKENWISE or name in _REARRANGING or torch.Tag.pointwise in op.tags:
        is_tiling = name == "repeat" and _token_sizes(operands[0]) != _token_sizes(results[0])
        return None if is_tiling else True
    if name in _RESHAPING:  # A token's elements must remain together.
        return _elements_around(operands[0]) == _elements_around(results[0]) or None
    if name in _PRODUCTS:
        return operands[-1].dim() - 2 not in token_axes(operands[-1])
    if name in _NORMS:
        return math.prod(arguments["normalized_shape"]) % TOKENS != 0
    if name == "index":
        return not token_axes(operands[0]) or None
    if name not in _ALONG_AXES:
        return None
    is_all_or_nothing = operands[0].shape == results[0].shape or not results[0].numel()
    if name in ("slice", "cat") and is_all_or_nothing:
        return True
    if not any(map(token_axes, operands)):  # A table is cut to the length of the row.
        return False
    if name == "index_select" and not token_axes(operands[0]):
        return True
    dims = arguments.get("dim", arguments.get("dims"))
    dims = [dims] if isinstance(dims, int) else dims or []
    return bool(dims) and not any(
        dim % each.dim() in token_axes(each) for dim in dims for each in operands if each.dim()
    )


def _from_zero(arguments: Sequence[Any]) -> bool:
    return tuple(arguments) in ((TOKENS,), (0, TOKENS), (0, TOKENS, 1))


def _token_sizes(tensor: Tensor) -> list[int]:
    return [tensor.shape[axis] for axis in token_axes(tensor)]


def _elements_around(tensor: Tensor) -> list[int]:
    """Returns how many times the tokens come round."""
    return [math.prod(tensor.shape[:axis]) for axis in token_axes(tensor)]


def _tensors(*trees: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(trees) if isinstance(leaf, Tensor)]


class NoPointers(TorchFunctionMode):
    """Stops another library's kernel from being launched on a meta tensor's null pointer."""

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if getattr(func, "__name__", "") in ("data_ptr", "__dlpack__"):
            raise Unknowable("it launches kernels of its own")
        return func(*args, **kwargs or {})
