"""Overrides the functions whose trace would differ from eager's result, or be far slower."""

import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from warpfit._codegen.eager_layouts import is_row_major
from warpfit._core.errors import Declined
from warpfit._ir.graph import aten
from warpfit._ops.resize import resized

_INTERPOLATE = inspect.signature(functional.interpolate)
_ATTENTION_ARGUMENTS = "query", "key", "value", "attn_mask", "dropout_p", "is_causal"
_RESIZERS = {
    "nearest": "upsample_nearest",
    "nearest-exact": "_upsample_nearest_exact",
    **{mode: f"upsample_{mode}" for mode in ("linear", "bilinear", "trilinear", "bicubic")},
}


def _dropout(input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Gives the input itself where nothing is dropped. A trace would give a copy."""
    if _is_idle(input, *args, **kwargs):
        return input
    kwargs.pop("train", None)  # ATen's name for `training`, which is true here.
    return functional.dropout(input, *args, **kwargs)


def _is_idle(
    input: Any, p: Any = 0.5, training: Any = True, inplace: Any = False, train: Any = True
) -> bool:
    return not (training and train) or (isinstance(p, int | float) and p == 0)


def _zero(x: Tensor) -> Tensor:
    """Keeps the tensor's layout, where a traced `zero_` makes it contiguous."""
    return x.fill_(0)


def _attention(*args: Any, **kwargs: Any) -> Tensor:
    """Applies a mask that is the same for all keys to the result, where it hides whole queries.

    Transformers gives a trace such a mask in place of none, and no fused kernel takes its strides.
    """
    attend = functional.scaled_dot_product_attention
    traced = attend(*args, **kwargs)  # It checks the call, and lays the result out.
    given = dict(zip(_ATTENTION_ARGUMENTS, args, strict=False)) | kwargs
    mask = given.pop("attn_mask", None)
    if mask is None or mask.dtype != torch.bool or given.get("dropout_p") or given.get("is_causal"):
        return traced
    if not (mask.dim() and statically_known_true(mask.stride(-1) == 0) and mask.shape[-1] > 0):
        return traced
    result = attend(**given).where(mask[..., :1], 0)
    order = traced.dim_order()  # Any use of `traced` itself would keep its work in the graph.
    return result.permute(order).contiguous().permute([*map(order.index, range(len(order)))])


def _interpolate(*args: Any, **kwargs: Any) -> Any:
    """Keeps a resize whole if its factor leaves a fraction of a pixel, or its pixels are integers.

    What PyTorch's kernels do then depends on the device, the layout and the sizes.
    """
    bound = _INTERPOLATE.bind(*args, **kwargs)
    bound.apply_defaults()
    x, size, factor, mode, aligns, recomputes, antialiases, *_ = bound.arguments.values()
    traced = functional.interpolate(*args, **kwargs)  # It checks the call, and sizes the result.
    factors = list(factor) if isinstance(factor, Sequence) else [factor] * (x.dim() - 2)
    if size is not None or recomputes:
        factors = [None] * len(factors)
    is_even = all(map(_is_whole, x.shape[2:], factors))
    is_laid_right = x.dim() == 4 or is_row_major(x)  # A trace minds only the layouts of images.
    is_traced_right = is_even and is_laid_right and x.is_floating_point()
    if is_traced_right or antialiases or mode not in _RESIZERS:
        return traced
    scales = [None if each is None else float(each) for each in factors]
    settings = repr(scales if mode.startswith("nearest") else [bool(aligns), *scales])
    return resized(x, f"{_RESIZERS[mode]}{len(factors)}d", traced.shape, settings)


def _upsample_bilinear(*args: Any, **kwargs: Any) -> Any:
    return _interpolate(*args, **kwargs, mode="bilinear", align_corners=True)


def _is_whole(size: int | torch.SymInt, factor: Any) -> bool:
    if factor is None:
        return True
    scaled = size * float(factor) if isinstance(size, int) else float(factor)
    return scaled == math.floor(scaled)


def _laid_alike(x: Tensor, op: str, shape: Sequence[int], settings: str) -> Tensor:
    is_channels_last = x.dim() > 3 and is_row_major(x.movedim(1, -1)) and not is_row_major(x)
    order = [0, *range(2, x.dim()), 1] if is_channels_last else [*range(x.dim())]
    return torch.empty_permuted(shape, order, dtype=x.dtype, device=x.device)


def _keep(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, op, _, settings = inputs
    ctx.call = f"{op}_backward", x.shape, settings


torch.library.register_fake(resized, _laid_alike)
torch.library.register_autograd(
    resized, lambda ctx, grad: (resized(grad, *ctx.call), None, None, None), setup_context=_keep
)

_OVERRIDES: dict[Any, Callable[..., Any]] = {
    functional.dropout: _dropout,
    torch.dropout: _dropout,
    aten.dropout: _dropout,
    aten.dropout.default: _dropout,
    functional.scaled_dot_product_attention: _attention,
    functional.interpolate: _interpolate,
    functional.upsample: _interpolate,
    functional.upsample_nearest: _interpolate,
    functional.upsample_bilinear: _upsample_bilinear,
    "zero_": _zero,
    Tensor.zero_: _zero,
    torch.zero_: _zero,
}


# Eager refuses them integers, but their decompositions do not.
_OF_FLOATS = functional.hardshrink, functional.multi_margin_loss, functional.multilabel_margin_loss


def put_into(module: fx.GraphModule) -> None:
    """Has Dynamo's graph, and the graphs within it, call the overrides."""
    for node in module.graph.nodes:
        examples = (each.meta["example_value"] for each in node.all_input_nodes)
        if node.target in _OF_FLOATS and not next(examples).is_floating_point():
            raise Declined(f"it gives integers to {node.target.__name__}")
    for each in (each for each in module.modules() if isinstance(each, fx.GraphModule)):
        called = (node for node in each.graph.nodes if node.op in ("call_function", "call_method"))
        nodes = [node for node in called if node.target in _OVERRIDES]
        for node in nodes:
            node.op, node.target = "call_function", _OVERRIDES[node.target]
        if nodes:
            each.recompile()


def passes_on(node: fx.Node) -> bool:
    """Tells whether it gives its input itself, though Dynamo's run of the graph has copied that."""
    is_dropout = _OVERRIDES.get(node.target, node.target) is _dropout
    return is_dropout and _is_idle(*node.args, **node.kwargs)


class OverrideMode(TorchFunctionMode):
    """Has the code that this thread runs call the overrides."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _OVERRIDES.get(func, func)(*args, **kwargs or {})
