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
    s: Any  # `project` fills it in, in `dtype`.
    scale: float
    rate: float
    dtype: torch.dtype  # that stock computes it in

    @property
    def boost(self) -> float:
        """Returns what dropout multiplies the elements by that it keeps."""
        return 1 / (1 - self.rate)


Adapters = Sequence[Adapter | None]  # with an entry for each of a node's projections


class Share(NamedTuple):
    """Holds the factors of x's gradient, `dS @ A`, for the adapters that one product serves."""

    ds: Tensor
    a: Tensor
    members: dict[int, Adapter]  # by their places

    @property
    def like(self) -> Adapter:
        """Returns one of them, for the dropout and the precision of all."""
        return next(iter(self.members.values()))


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
        s = x.new_empty(x.shape[0], a.shape[0], dtype=like.dtype)
        tensors = x, a, None, s, None, None, None
        if _launch("_low_rank_reduce", *tensors, like.boost, *_options(x, like, masks=True)):
            return s
    return _scaled(_dropped(x, like).to(like.dtype).mm(a.to(like.dtype).t()), like.boost)


def write_update(y: Tensor, adapter: Adapter, bias: Tensor | None) -> None:
    """Sets y to the update plus the bias, for the base product to add to."""
    if _suits_kernels(y, len(adapter.a), adapter):
        tensors = adapter.s, None, adapter.b, bias, y
        if _launch("_low_rank_expand", *tensors, 0, adapter.scale, *_options(y, adapter)):
            return
    s, b = adapter.s * adapter.scale, adapter.b.to(adapter.dtype)
    y.copy_(functional.linear(s, b, bias if bias is None else bias.to(adapter.dtype)))


def up_gradients(
    adapters: Adapters, grads: Sequence[Any], needs_b: Sequence[bool]
) -> tuple[list[Share], list[Tensor | None]]:
    """Returns the gradient of each group's S, and those of the B's that need one."""
    shares, db = [], list[Tensor | None]([None] * len(adapters))
    reached = [None if dy is None else each for each, dy in zip(adapters, grads, strict=True)]
    for group in _groups(reached):
        ds, gradients = _up_gradients(group, grads, needs_b)
        for place, gradient in zip(group, gradients, strict=True):
            db[place] = gradient
        shares.append(Share(ds, _joined([each.a for each in group.values()], 0), group))
    return shares, db


def a_gradients(x: Any, shares: Sequence[Share], needs_a: Sequence[bool]) -> list[Tensor | None]:
    """Returns the gradients of the A's. x may be None if none of them needs one."""
    found: list[Tensor | None] = [None] * len(needs_a)
    for share in shares:
        if any(needs_a[place] for place in share.members):
            ranks = [len(each.a) for each in share.members.values()]
            parts = _a_gradient(x, share.ds, share.a, share.like).split(ranks)
            for place, part in zip(share.members, parts, strict=True):
                found[place] = part
    return found


def x_gradient(share: Share, total: Any, dx: Tensor | None, dtype: torch.dtype) -> Tensor:
    """Returns the share of x's gradient plus `total`, in `dx` if that is given."""
    ds, a, like = share.ds, share.a, share.like
    if dx is not None and _suits_kernels(dx, len(a), like):
        if total is not None and total is not dx:
            total = dx.copy_(total)
        tensors, adds = (ds, a, None, None, dx), int(total is not None)
        if _launch("_low_rank_expand", *tensors, adds, like.boost, *_options(dx, like, masks=True)):
            return dx
    own = _scaled(ds, like.boost).mm(a.to(like.dtype))
    own = _dropped(own.to(dtype), like)
    own = own if total is None else total + own
    return own if dx is None else dx.copy_(own)


def is_a_step(adapter: Adapter, x: Tensor) -> bool:
    """Tells whether its update can be a step of the base product, which has x's precision."""
    return adapter.dtype is x.dtype


def scaled_b(adapter: Adapter) -> Tensor:
    """Returns the right operand of that step."""
    return torch.mul(adapter.b, adapter.scale, out=torch.empty_like(adapter.b, dtype=adapter.dtype))


def joined_step(adapters: Sequence[Any]) -> tuple[Tensor, Tensor]:
    """Returns the operands of one step for the adapters of neighbouring columns."""
    s = _joined([each.s for each in adapters], 1)
    return s, torch.block_diag(*map(scaled_b, adapters))


def step_of(shares: Sequence[Share], dx: Tensor) -> tuple[Tensor, ...]:
    """Returns dS and A, if the shares can be one step of the input gradient. A mask cannot."""
    is_one = len(shares) == 1 and shares[0].like.seed is None and is_a_step(shares[0].like, dx)
    return shares[0][:2] if is_one else ()


def of_factors(a: Tensor, b: Tensor, s: Tensor | None) -> Adapter:
    """Returns the adapter that a step with these operands stands for."""
    return Adapter(a, b, None, s, 1.0, 0.0, a.dtype)


def share_of(ds: Tensor, a: Tensor) -> Share:
    """Returns the share that a step with these operands stands for."""
    return Share(ds, a, {0: of_factors(a, a.t(), None)})


def _up_gradients(
    group: dict[int, Adapter], grads: Sequence[Any], needs_b: Sequence[bool]
) -> tuple[Tensor, Sequence[Any]]:
    """Returns the gradients of the group's S and of each B. The kernel reads a dy only once."""
    calls = [(grads[place].contiguous(), each, needs_b[place]) for place, each in group.items()]
    ranks = [each.a.shape[0] for each in group.values()]
    if all(_suits_kernels(dy, each.a.shape[0], each) for dy, each, _ in calls):
        ds = calls[0][1].s.new_empty(rows := calls[0][0].shape[0], sum(ranks))
        db = [each.b.new_empty(each.b.shape) if needs else None for _, each, needs in calls]
        parts = zip(calls, ds.split_with_sizes(ranks, 1), db, strict=True)
        if all(
            _launch(
                "_low_rank_reduce",
                *(dy, None, each.b, own_ds, each.s[:rows] if needs else None, None, own_db),
                *(each.scale, *_options(dy, each)),
            )
            for (dy, each, needs), own_ds, own_db in parts
        ):
            return ds, db
    ds_parts, db_parts = zip(*(_up_products(*call) for call in calls), strict=True)
    return _joined(list(ds_parts), 1), db_parts


def _up_products(dy: Tensor, adapter: Adapter, needs_b: bool) -> tuple[Tensor, Any]:
    b, s, dy = adapter.b, adapter.s[: len(dy)], dy.to(adapter.dtype)
    db = _scaled(dy.t().mm(s).to(b.dtype), adapter.scale) if needs_b else None
    return _scaled(dy.mm(b.to(adapter.dtype)), adapter.scale), db


def _a_gradient(x: Tensor, ds: Tensor, a: Tensor, like: Adapter) -> Tensor:
    if _suits_kernels(x, len(a), like) and suit_kernels([ds]):
        da = a.new_empty(a.shape)
        tensors = x, None, None, None, ds, da, None
        if _launch("_low_rank_reduce", *tensors, like.boost, *_options(x, like, masks=True)):
            return da
    da = ds.t().mm(_dropped(x, like).to(like.dtype))
    return _scaled(da.to(a.dtype), like.boost)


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
