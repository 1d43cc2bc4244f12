"""Spells the ops that a library would run in terms of those that have templates.

Each function returns NotImplemented for a call that it leaves as it is.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from warpfit._codegen.filters import Filters
from warpfit._codegen.rules.movement import MOST_PARTS
from warpfit._compat.aot import get_decompositions
from warpfit._compile.dynamo import aot
from warpfit._export import experts
from warpfit._export.linear import linear
from warpfit._ir.graph import aten

_MOST_SCATTERED = 64


@functools.cache
def table() -> dict[Any, Callable[..., Any]]:
    """Returns the decompositions that an export's trace applies."""
    return {
        **aot.decompositions(),
        **get_decompositions([aten.mv, aten.dot]),
        **{aten.addmm.default: _addmm, aten.baddbmm.default: _scaled_sum},
        **{aten.mm.default: _outer_product, aten.bmm.default: _outer_product},
        **{aten.scatter.src: _scatter, aten.scatter.value: _scatter},
        **{aten.convolution.default: _convolution, aten.topk.default: experts.topk},
        aten.cat.default: _cat,
    }


def _scaled_sum(addend: Tensor, a: Tensor, b: Tensor, *, beta: Any = 1, alpha: Any = 1) -> Tensor:
    product = a @ b if alpha == 1 else (a @ b) * alpha
    return product if beta == 0 else product + (addend if beta == 1 else addend * beta)


def _addmm(addend: Tensor, a: Tensor, b: Tensor, *, beta: Any = 1, alpha: Any = 1) -> Any:
    is_plain = beta == alpha == 1
    return NotImplemented if is_plain else _scaled_sum(addend, a, b, beta=beta, alpha=alpha)


def _outer_product(a: Tensor, b: Tensor) -> Any:
    """RoPE's angles are one, and then join the kernel that takes their sines."""
    return a * b if isinstance(a.shape[-1], int) and a.shape[-1] == 1 else NotImplemented


def _cat(parts: Sequence[Tensor], dim: int = 0) -> Any:
    """A generated kernel joins only a few tensors at once, and takes no empty one."""
    filled = [x for x in parts if not any(isinstance(n, int) and n == 0 for n in x.shape)]
    if 0 < len(filled) < len(parts) and len({x.dtype for x in parts}) == 1:
        return torch.cat(filled, dim)
    if len(parts) <= MOST_PARTS:
        return NotImplemented
    groups = (parts[first : first + MOST_PARTS] for first in range(0, len(parts), MOST_PARTS))
    return torch.cat([torch.cat([*each], dim) for each in groups], dim)


def _scatter(x: Tensor, dim: int, index: Tensor, source: Any) -> Any:
    """Takes a few positions along one axis, as a router scatters its choices."""
    dim, count = dim % x.dim(), index.shape[dim]
    others = (index.shape[axis] == x.shape[axis] for axis in range(x.dim()) if axis != dim)
    if not isinstance(count, int) or count > _MOST_SCATTERED or not all(others):
        return NotImplemented
    if isinstance(source, Tensor):
        source = source[tuple(slice(size) for size in index.shape)]
    places = torch.arange(x.shape[dim]).view(-1, *[1] * (x.dim() - dim - 1))
    result = x
    for place in range(count):
        value = source.narrow(dim, place, 1) if isinstance(source, Tensor) else source
        value = value if isinstance(value, Tensor) else x.new_full((), value)
        result = torch.where(index.narrow(dim, place, 1) == places, value, result)
    return result


def _convolution(x: Tensor, weight: Tensor, bias: Tensor | None, *settings: Any) -> Any:
    """Makes a product of the filters and the unfolded patches (im2col)."""
    filters, rank = Filters(tuple(weight.shape), *settings), x.dim() - 2
    if filters.suits_direct:
        return NotImplemented
    axes, groups = filters.axes[-rank:], filters.groups
    if filters.is_transposed:
        x, weight, axes = _as_plain(x, weight, axes, filters)
    patches = functional.pad(
        x, [side for _, _, padding, _ in reversed(axes) for side in [padding] * 2]
    )
    for axis, (taps, stride, _, dilation) in enumerate(axes, 2):
        patches = patches.unfold(axis, (taps - 1) * dilation + 1, stride)[..., ::dilation]
    pixels, terms = patches.shape[2 : 2 + rank], math.prod(weight.shape[1:])
    rows = patches.movedim(1, 1 + rank).reshape(-1, groups * terms)
    if groups == 1:
        y = linear(rows, [weight.reshape(-1, terms)], [bias])
    else:
        by_group = rows.view(-1, groups, terms).transpose(0, 1)
        y = (by_group @ weight.reshape(groups, -1, terms).mT).transpose(0, 1).flatten(1)
        y = y if bias is None else y + bias
    return y.view(x.shape[0], *pixels, -1).movedim(-1, 1).contiguous()


def _as_plain(
    x: Tensor, weight: Tensor, axes: Sequence[tuple[int, ...]], filters: Filters
) -> tuple[Tensor, Tensor, list[tuple[int, ...]]]:
    """A transposed convolution is a plain one with flipped filters, over pixels spread apart."""
    edges: list[int] = []
    for axis, (taps, stride, padding, dilation) in enumerate(axes, 2):
        gaps = [0, 0] * (x.dim() - axis - 1) + [0, stride - 1]
        x = functional.pad(x.unsqueeze(axis + 1), gaps).flatten(axis, axis + 1)
        reach = (taps - 1) * dilation - padding
        extra = filters.output_padding[(axis - 2) % len(filters.output_padding)]
        edges = [reach, reach + extra - (stride - 1), *edges]
    turned = weight.unflatten(0, (filters.groups, -1)).transpose(1, 2).flatten(0, 1)
    plain = [(taps, 1, 0, dilation) for taps, _, _, dilation in axes]
    return functional.pad(x, edges), turned.flip(list(range(2, x.dim()))), list(plain)
