"""Implements the low-rank adapters of a Linear node, whose update is `dropout(x) @ A.T @ B.T`.

Every pass is cut at the small matrix S = dropout(x) @ A.T. The kernels read or write the wide one
once, in its own dtype. Where they cannot serve, the same steps run as PyTorch's products, which
can also be differentiated again.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from warpfit._compat import cards
from warpfit._core import ledger
from warpfit._core.errors import Error
from warpfit._core.runtime import builtin
from warpfit._ops.dropout import drop, threshold_for
from warpfit._ops.routing import suit_kernels
from warpfit._ops.spec import spec_of

KERNEL_DEVICES = ("cuda",)  # They need tensor cores.
_MOST_RANKS = 64  # Past this the products are bound by arithmetic, and cuBLAS is the better.


class Adapter(NamedTuple):
    """Describes the adapter of one projection. Its first four fields are tensors, or None."""

    a: Tensor
    b: Tensor
    seed: Tensor | None  # of its dropout
    s: Any  # `project` fills it in.
    scale: float
    rate: float
    dtype: torch.dtype  # that stock computes it in

    @property
    def boost(self) -> float:
        """Returns what dropout multiplies the elements by that it keeps."""
        return 1 / (1 - self.rate)


Adapters = Sequence[Adapter | None]  # with an entry for each of a node's projections


def project(x: Tensor, adapters: Adapters) -> list[Adapter | None]:
    """Returns the adapters with their S. Those without dropout share one product."""
    projected = list(adapters)
    for group in _groups(adapters):
        members = list(group.values())
        whole = down(x, _joined([each.a for each in members], 0), members[0])
        parts = whole.split_with_sizes([len(each.a) for each in members], 1)
        for (place, adapter), s in zip(group.items(), parts, strict=True):
            projected[place] = adapter._replace(s=s)
    return projected


def down(x: Tensor, a: Tensor, like: Adapter) -> Tensor:
    """Computes S, with the dropout and the precision of that adapter."""
    if _suits_kernels(x, len(a), like):
        s = x.new_empty(len(x), len(a), dtype=torch.float32)
        tensors = x, a, None, s, None, None, None
        if _launch("_low_rank_reduce", *tensors, like.boost, *_options(x, like, masks=True)):
            return s
    return _scaled(_dropped(x, like).to(like.dtype).mm(a.to(like.dtype).t()), like.boost)


def write_update(y: Tensor, adapter: Adapter, bias: Tensor | None) -> None:
    """Sets y to the update plus the bias, for the base product to add to."""
    if _suits_kernels(y, len(adapter.a), adapter):
        tensors = adapter.s.float(), None, adapter.b, bias, y
        if _launch("_low_rank_expand", *tensors, 0, adapter.scale, *_options(y, adapter)):
            return
    s, b = (adapter.s * adapter.scale).to(adapter.dtype), adapter.b.to(adapter.dtype)
    y.copy_(functional.linear(s, b, bias if bias is None else bias.to(adapter.dtype)))


def gradients(
    x: Any, adapters: Adapters, grads: Sequence[Any], needs: Sequence[Sequence[bool]], dx: Any
) -> tuple[Tensor | None, list[list[Tensor | None]]]:
    """Returns the adapters' share of x's gradient, and the gradients of each one's A and B.

    `needs` says for each which of those two are wanted, and x may be None if none is. If x's is
    wanted, `dx` is a new tensor of its shape, which the kernels may write it to.
    """
    total = None
    found: list[list[Tensor | None]] = [[None, None] for _ in adapters]
    reached = [None if dy is None else each for each, dy in zip(adapters, grads, strict=True)]
    for group in _groups(reached):
        parts, members = [], list(group.values())
        for place, adapter in group.items():
            ds, found[place][1] = _up_gradients(grads[place], adapter, needs[place][1])
            parts.append(ds)
        ds, a = _joined(parts, 1), _joined([each.a for each in members], 0)
        if any(needs[place][0] for place in group):
            da = _a_gradient(x, ds, a, members[0])
            for place, part in zip(group, da.split([len(each.a) for each in members]), strict=True):
                found[place][0] = part
        if dx is not None:
            total = _x_gradient(ds, a, members[0], total, dx)
    return total, found


def _up_gradients(dy: Tensor, adapter: Adapter, needs_b: bool) -> tuple[Tensor, Any]:
    """Returns the gradients of S and of B, from one read of dy."""
    b, s = adapter.b, adapter.s[: len(dy)]
    if _suits_kernels(dy := dy.contiguous(), len(adapter.a), adapter):
        ds = dy.new_empty(s.shape, dtype=torch.float32)
        db = b.new_empty(b.shape) if needs_b else None
        tensors = dy, None, b, ds, s.float() if needs_b else None, None, db
        if _launch("_low_rank_reduce", *tensors, adapter.scale, *_options(dy, adapter)):
            return ds, db
    dy = dy.to(adapter.dtype)
    db = _scaled(dy.t().mm(s.to(adapter.dtype)).to(b.dtype), adapter.scale) if needs_b else None
    return _scaled(dy.mm(b.to(adapter.dtype)), adapter.scale), db


def _a_gradient(x: Tensor, ds: Tensor, a: Tensor, like: Adapter) -> Tensor:
    if _suits_kernels(x, len(a), like) and suit_kernels([ds]):
        da = a.new_empty(a.shape)
        tensors = x, None, None, None, ds.float(), da, None
        if _launch("_low_rank_reduce", *tensors, like.boost, *_options(x, like, masks=True)):
            return da
    da = ds.to(like.dtype).t().mm(_dropped(x, like).to(like.dtype))
    return _scaled(da.to(a.dtype), like.boost)


def _x_gradient(ds: Tensor, a: Tensor, like: Adapter, total: Any, dx: Tensor) -> Tensor:
    dx = dx if total is None else total
    if suit_kernels([ds]) and _suits_kernels(dx, len(a), like):
        tensors, adds = (ds.float(), a, None, None, dx), int(total is not None)
        if _launch("_low_rank_expand", *tensors, adds, like.boost, *_options(dx, like, masks=True)):
            return dx
    share = _scaled(ds.to(like.dtype), like.boost).mm(a.to(like.dtype))
    share = _dropped(share.to(dx.dtype), like)
    return share if total is None else total + share


def _groups(adapters: Adapters) -> list[dict[int, Adapter]]:
    """Joins those that one product serves, by their places. Each dropout has its own mask."""
    present = {place: each for place, each in enumerate(adapters) if each is not None}
    kinds = {(each.dtype, each.a.dtype) for each in present.values()}
    has_dropout = any(each.seed is not None for each in present.values())
    ranks = [len(each.a) for each in present.values()]
    outgrows_kernels = max(ranks, default=0) <= _MOST_RANKS < sum(ranks)
    if len(kinds) == 1 and not (has_dropout or outgrows_kernels):
        return [present]
    return [{place: each} for place, each in present.items()]


def has_kernels(wide: Any, rank: int, like: Adapter) -> bool:
    """Tells whether they serve a matrix of this one's width, dtype and device."""
    device = wide.device
    if wide.dtype is torch.bfloat16:
        has_products = device.type != "cuda" or cards.of(device).widens_products
    else:  # Two pieces of f16 would lack the range of an f32 adapter's small gradients.
        has_products = wide.dtype is like.dtype is torch.float16
    is_sized = 0 < rank <= _MOST_RANKS and wide.shape[-1] % 8 == 0
    return has_products and is_sized and device.type in KERNEL_DEVICES


def _suits_kernels(wide: Tensor, rank: int, like: Adapter) -> bool:
    return (
        has_kernels(wide, rank, like)
        and not torch.is_grad_enabled()
        and suit_kernels([wide])
        and wide.is_contiguous()
        and wide.data_ptr() % 16 == 0 < wide.numel()
    )


def _options(wide: Tensor, like: Adapter, *, masks: bool = False) -> tuple[Any, ...]:
    """Returns the last arguments of either kernel: the pieces, the seed and the threshold."""
    pieces = 1 if like.dtype is wide.dtype else 2
    return (pieces, like.seed, threshold_for(like.rate)) if masks else (pieces,)


def _launch(name: str, *args: Any) -> bool:
    try:
        builtin(name)(*args)
    except Error as error:
        ledger.decline("an adapter's products", error)
        return False
    return True


def _dropped(x: Tensor, like: Adapter) -> Tensor:
    if like.seed is None:
        return x
    if suit_kernels([x]):
        try:
            return drop(x, like.seed, threshold_for(like.rate))
        except Error as error:
            ledger.decline("an adapter's dropout", error)
    return spec_of(drop).reference(x, like.seed, threshold_for(like.rate))  # type: ignore[no-any-return]


def _joined(parts: list[Tensor], axis: int) -> Tensor:
    return torch.cat(parts, axis) if len(parts) > 1 else parts[0]


def _scaled(x: Tensor, factor: float) -> Tensor:
    return x if factor == 1 else x * factor
