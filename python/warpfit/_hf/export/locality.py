"""Checks that a traced decoder's tokens meet only in its cached attention.

A step sees only its new tokens. Any other op across tokens, or any count of them, would so give
another result than on the whole sequence.
"""

from typing import Any, cast

import torch
from torch import Tensor, fx

from warpfit._compat.symbolic import as_made
from warpfit._core.errors import ArgumentError
from warpfit._export import macros
from warpfit._export.attention import CachedAttention
from warpfit._export.tracing import Trace
from warpfit._ir.graph import aten, calls

# These work along an axis that is named by their second argument, or by `dim`.
_ALONG = (
    "cumsum",
    "cumprod",
    "logcumsumexp",
    "softmax",
    "log_softmax",
    "sum",
    "mean",
    "roll",
    "flip",
)
_ACROSS = (
    "conv1d",
    "conv2d",
    "convolution",
    "scaled_dot_product_attention",
    "tril",
    "triu",
    "unfold",
)


def require_cached_mixing(trace: Trace) -> None:
    """Raises ArgumentError, naming an op, unless a KV cache is all the state that steps need."""
    tokens = as_made(trace.lengths["tokens"])
    position = trace.graph.find_nodes(op="placeholder")[list(trace.inputs).index("position")]
    for node in trace.graph.nodes:
        is_from_position = any(position in user.all_input_nodes for user in node.users)
        if _mixes(node, tokens) or (_counts(node, tokens) and not is_from_position):
            raise ArgumentError(
                f"it counts or mixes its tokens outside attention, by {node.target}"
            )
    jobs = (macros.at(cast(int, x.args[1])) for x in trace.graph.nodes if calls(x, macros.OPERATOR))
    if not any(isinstance(each, CachedAttention) for each in jobs):
        raise ArgumentError("it does not call Transformers' attention interface")


def _has(size: Any, tokens: Any) -> bool:
    size = size.meta.get("val") if isinstance(size, fx.Node) else size
    return isinstance(size, torch.SymInt | torch.SymFloat) and size.node.expr.has(tokens)


def _counts(node: fx.Node, tokens: Any) -> bool:
    """Tells whether the number of tokens becomes a value in a tensor."""
    is_numeric = torch.Tag.pointwise in getattr(node.target, "tags", ())
    is_numeric |= getattr(node.target, "overloadpacket", None) in (aten.arange, aten.linspace)
    return is_numeric and any(_has(each, tokens) for each in node.args)


def _mixes(node: fx.Node, tokens: Any) -> bool:
    name = getattr(getattr(node.target, "overloadpacket", None), "__name__", "")
    x = next((each.meta.get("val") for each in node.all_input_nodes), None)
    if not isinstance(x, Tensor) or not any(_has(size, tokens) for size in x.shape):
        return False
    if name in _ALONG:
        axes: Any = node.kwargs.get(
            "dim", node.args[-1 if name == "roll" else 1] if node.args[1:] else None
        )
        axes = [axes] if isinstance(axes, int) else axes or range(x.dim())
        return any(_has(x.shape[axis], tokens) for axis in axes)
    if name in ("matmul", "bmm", "mm", "linear"):
        return _has(x.shape[-1], tokens)
    result = node.meta.get("val")
    sizes = [size.node.expr for size in getattr(result, "shape", ()) if _has(size, tokens)]
    # A shift, as by a pad or a slice, leaves a length such as `tokens - 1`.
    return name in _ACROSS or any(size.is_Add and size.is_polynomial() for size in sizes)
