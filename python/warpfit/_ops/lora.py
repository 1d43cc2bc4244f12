"""Implements the low-rank adapters of a Linear node, whose update is `dropout(x) @ A.T @ B.T`.

Every pass is cut at the small matrix S = dropout(x) @ A.T. The kernels read or write the wide one
once, in its own dtype. Where they cannot serve, the same steps run as PyTorch's products, which can
also be differentiated again.

The kernels take bf16 from sm_80 on, or f16 under autocast from sm_75 on, with ranks up to 64 and
widths that are multiples of 8. Without autocast PEFT computes float32 adapters in float32, so the
kernels split the small matrices into two bfloat16 pieces. A layer saves x and S.

After `prepare_model_for_kbit_training` and without autocast, adapters read a finer input than the
base product does, and stay PyTorch's steps. Of several active adapters, those that cannot join the
product stay PyTorch's steps. An adapter on an embedding, and DoRA on 4-bit weights, run as stock.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from warpfit._compat import cards
from warpfit._compat.tensors import plain_linear
from warpfit._core import ledger
from warpfit._core.errors import Error
from warpfit._core.runtime import builtin
from warpfit._ops import contests
from warpfit._ops.dropout import drop, threshold_for
from warpfit._ops.routing import suit_kernels
from warpfit._ops.spec import spec_of

KERNEL_DEVICES = ("cuda",)  # They need tensor cores.
MOST_RANKS = 64  # Past this the products are bound by arithmetic, and cuBLAS is the better.
_MOST_MEMBERS = 3  # that one launch rounds


class Adapter(NamedTuple):
    """Describes the adapter of one projection. Its first four fields are tensors, or None."""

    a: Tensor
    b: Tensor
    seed: Tensor | None  # of its dropout
    s: Any  # `project` fills it in, in `dtype`.
    scale: float
    rate: float
    dtype: torch.dtype  # that stock computes it in
    # `project` may fill these in, for the forward pass alone.
    scaled_b: Tensor | None = None
    group_step: tuple[Tensor, Tensor] | None = None  # as `joined_step` returns it

    @property
    def settings(self) -> tuple[Any, ...]:
        """Returns the fields that follow its first four, and that a backward pass needs."""
        return self.scale, self.rate, self.dtype

    @property
    def boost(self) -> float:
        """Returns what dropout multiplies the elements by that it keeps."""
        return 1 / (1 - self.rate)


Adapters = Sequence[Adapter | None]  # with an entry for each of a node's projections
# A group's dS, its A's if they have been rounded, and each B's gradient.
_UpGradients = tuple[Tensor, Tensor | None, Sequence[Any]]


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
        whole, diagonal = _down(x, members, contests.are_open(x) and is_a_step(members[0], x))
        step, rank, out = None if diagonal is None else (whole, diagonal), 0, 0
        for place, each in group.items():
            ranks, outs = (
                slice(rank, rank := rank + len(each.a)),
                slice(out, out := out + len(each.b)),
            )
            own_b = None if diagonal is None else diagonal[outs, ranks]
            projected[place] = each._replace(s=whole[:, ranks], scaled_b=own_b, group_step=step)
    return projected


def down(x: Tensor, adapter: Adapter) -> Tensor:
    """Computes its S."""
    return _down(x, [adapter], False)[0]


def _down(x: Tensor, members: list[Adapter], wants_step: bool) -> tuple[Tensor, Tensor | None]:
    """Computes a group's S. The same launches may also give the right operand of its step."""
    like, ranks = members[0], sum(each.a.shape[0] for each in members)
    if _suits_kernels(x, ranks, like):
        a = x.new_empty(_pieces(x, like), ranks, x.shape[1])
        outs = sum(each.b.shape[0] for each in members)
        diagonal = x.new_empty(outs, ranks) if wants_step and ranks % 8 == 0 else None
        s = x.new_empty(x.shape[0], ranks, dtype=like.dtype)
        settings = like.boost, *_options(x, like, masks=True)
        if _round(members, x, a, None, diagonal) and _launch(
            "_low_rank_reduce", x, a, s, None, None, None, *settings
        ):
            return s, diagonal
    a = _joined([each.a for each in members], 0).to(like.dtype)
    return _scaled(_dropped(x, like).to(like.dtype).mm(a.t()), like.boost), None


def write_update(y: Tensor, adapter: Adapter, bias: Tensor | None) -> None:
    """Sets y to the update plus the bias, for the base product to add to."""
    if _suits_kernels(y, len(adapter.a), adapter):
        tensors = adapter.s, None, adapter.b, bias, y
        if _launch("_low_rank_expand", *tensors, 0, adapter.scale, *_options(y, adapter)):
            return
    s, b = adapter.s * adapter.scale, adapter.b.to(adapter.dtype)
    y.copy_(plain_linear(s, b, bias if bias is None else bias.to(adapter.dtype)))


def up_gradients(
    adapters: Adapters, grads: Sequence[Any], needs_b: Sequence[bool]
) -> tuple[list[Share], list[Tensor | None]]:
    """Returns the gradient of each group's S, and those of the B's that need one."""
    shares, db = [], list[Tensor | None]([None] * len(adapters))
    reached = [None if dy is None else each for each, dy in zip(adapters, grads, strict=True)]
    for group in _groups(reached):
        ds, a, gradients = _up_gradients(group, grads, needs_b)
        for place, gradient in zip(group, gradients, strict=True):
            db[place] = gradient
        a = _joined([each.a for each in group.values()], 0) if a is None else a
        shares.append(Share(ds, a, group))
    return shares, db


def a_gradients(x: Any, shares: Sequence[Share], needs_a: Sequence[bool]) -> list[Tensor | None]:
    """Returns the gradients of the A's. x may be None if none of them needs one."""
    found: list[Tensor | None] = [None] * len(needs_a)
    for share in shares:
        if any(needs_a[place] for place in share.members):
            ranks = [len(each.a) for each in share.members.values()]
            parts = _a_gradient(x, share.ds, share.like).split(ranks)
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
    if adapter.scaled_b is not None:
        return adapter.scaled_b
    return torch.mul(adapter.b, adapter.scale, out=torch.empty_like(adapter.b, dtype=adapter.dtype))


def joined_step(adapters: Sequence[Any]) -> tuple[Tensor, Tensor]:
    """Returns the operands of one step for all of a node's adapters, side by side."""
    step: tuple[Tensor, Tensor] | None = adapters[0].group_step
    if step is not None and step is adapters[-1].group_step:
        return step
    return _joined([each.s for each in adapters], 1), torch.block_diag(*map(scaled_b, adapters))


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
) -> _UpGradients:
    calls = [(grads[place].contiguous(), each, needs_b[place]) for place, each in group.items()]
    fits = all(_suits_kernels(dy, each.a.shape[0], each) for dy, each, _ in calls)
    if fits and (found := _up_kernels(calls)) is not None:
        return found
    ds_parts, db_parts = zip(*(_up_products(*call) for call in calls), strict=True)
    return _joined(list(ds_parts), 1), None, db_parts


def _up_kernels(calls: list[tuple[Tensor, Adapter, bool]]) -> _UpGradients | None:
    """Computes them with one read of each dy, unless a kernel fails."""
    (first, like, _), members = calls[0], [each for _, each, _ in calls]
    outs, ranks = zip(*(each.b.shape for each in members), strict=True)
    rows, width, pieces = first.shape[0], like.a.shape[1], _pieces(first, like)
    a = first.new_empty(1, sum(ranks), width) if pieces == 1 and width % 8 == 0 else None
    if not _round(members, first, a, b := first.new_empty(pieces, max(ranks), sum(outs)), None):
        return None
    ds, db = like.s.new_empty(rows, sum(ranks)), []
    parts = zip(calls, b.split_with_sizes(outs, 2), ds.split_with_sizes(ranks, 1), strict=True)
    for (dy, each, needs), own_b, own_ds in parts:
        db.append(each.b.new_empty(each.b.shape) if needs else None)
        tensors = dy, own_b[:, : each.a.shape[0]], own_ds, each.s[:rows] if needs else None
        if not _launch("_low_rank_reduce", *tensors, None, db[-1], each.scale, pieces):
            return None
    return ds, None if a is None else a[0], db


def _up_products(dy: Tensor, adapter: Adapter, needs_b: bool) -> tuple[Tensor, Any]:
    b, s, dy = adapter.b, adapter.s[: len(dy)], dy.to(adapter.dtype)
    db = _scaled(dy.t().mm(s).to(b.dtype), adapter.scale) if needs_b else None
    return _scaled(dy.mm(b.to(adapter.dtype)), adapter.scale), db


def _a_gradient(x: Tensor, ds: Tensor, like: Adapter) -> Tensor:
    if _suits_kernels(x, ds.shape[1], like) and suit_kernels([ds]):
        da = like.a.new_empty(ds.shape[1], x.shape[1])
        tensors = x, None, None, ds, da, None
        if _launch("_low_rank_reduce", *tensors, like.boost, *_options(x, like, masks=True)):
            return da
    da = ds.t().mm(_dropped(x, like).to(like.dtype))
    return _scaled(da.to(like.a.dtype), like.boost)


def _round(members: list[Adapter], wide: Tensor, *results: Tensor | None) -> bool:
    """Fills the small operands of the group's products with a matrix like `wide`."""
    matrices = [x for each in members for x in each[:2]]
    absent = [None] * (2 * _MOST_MEMBERS - len(matrices))
    pieces, scales = _pieces(wide, members[0]), (each.scale for each in members)
    return _launch("_low_rank_operands", *matrices, *absent, pieces, *results, *scales)


def _groups(adapters: Adapters) -> list[dict[int, Adapter]]:
    """Joins those that one product serves, by their places. Each dropout has its own mask."""
    present = {place: each for place, each in enumerate(adapters) if each is not None}
    kinds = {(each.dtype, each.a.dtype, each.b.dtype) for each in present.values()}
    has_dropout = any(each.seed is not None for each in present.values())
    ranks = [len(each.a) for each in present.values()]
    outgrows_kernels = max(ranks, default=0) <= MOST_RANKS < sum(ranks)
    if len(kinds) == 1 and not (has_dropout or outgrows_kernels):
        members = list(present.items())
        return [dict(members[i : i + _MOST_MEMBERS]) for i in range(0, len(members), _MOST_MEMBERS)]
    return [{place: each} for place, each in present.items()]


def has_kernels(wide: Any, rank: int, like: Adapter) -> bool:
    """Tells whether they serve a matrix of this one's width, dtype and device."""
    device = wide.device
    if wide.dtype is torch.bfloat16:
        has_products = device.type != "cuda" or cards.of(device).widens_products
    else:  # Two pieces of f16 would lack the range of an f32 adapter's small gradients.
        has_products = wide.dtype is like.dtype is torch.float16
    is_sized = 0 < rank <= MOST_RANKS and wide.shape[-1] % 8 == 0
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
    pieces = _pieces(wide, like)
    return (pieces, like.seed, threshold_for(like.rate)) if masks else (pieces,)


def _pieces(wide: Tensor, like: Adapter) -> int:
    return 1 if like.dtype is wide.dtype else 2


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
