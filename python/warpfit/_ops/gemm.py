"""Runs the three GEMMs of training, on cuBLAS or on a template that has beaten it.

Each may leave out idle padding, and take in an adapter's product as one more step of its sum.

Widths must be multiples of 8 for a template. Two passes stay apart from it, because a program could
tell: autograd adds to `.grad`, where hooks must see that, and clipping reads the gradients itself,
which DDP or a hook may have changed.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from warpfit._compat.tensors import plain_linear
from warpfit._core import ledger
from warpfit._core.errors import ArgumentError, Error
from warpfit._core.runtime import builtin
from warpfit._ops import contests, lora
from warpfit._ops.routing import suit_kernels

Factors = tuple[Tensor, Tensor]
MOST_TERMS = 3  # that one input gradient's template sums
_ONE_WAVE = 120 * 128 * 256  # So many results give nearly every multiprocessor a tile.
_LONG_ENOUGH = 2048  # With fewer tokens, a template must win its contest before it serves.
_POSTPONED = "_warpfit_factors"


class Contested:
    """Runs a GEMM's template where that has won, and else `library`, which has its arguments.

    The first of those has a row for each token, and `result` is the place of the first result.
    """

    def __init__(self, template: str, library: Callable[..., object], result: int = 2) -> None:
        self._template, self._library, self._result = template, library, result

    def __call__(self, *args: Any) -> None:
        if (kind := self.won(*args)) is None:
            self._library(*args)
        else:
            self.launch(kind, *args)

    def won(self, *args: Any) -> contests.Kind | None:
        """Returns the call's kind if the template serves it. Only the first's dtype is read."""
        first = args[0]
        if not contests.are_open(first):
            return None
        (rows, depth), result = first.shape, args[self._result].shape
        if (flops := 2 * rows * depth * result[1]) < contests.FEWEST_FLOPS:
            return None
        shapes, tensors = list(args), []
        for place, x in enumerate(args):
            if isinstance(x, Tensor):
                shapes[place] = shape = x.shape
                tensors.append(x)
                if shape[-1] % 8 or x.stride(-1) != 1:
                    return None
        if not suit_kernels(tensors):
            return None
        # Only the plain GEMMs have an addend, and their result comes third.
        in_place = next((i for i in range(3, len(args)) if args[i] is args[2]), None)
        widths = [x[-1] if type(x) is torch.Size else x for x in shapes]
        sizes = contests.bucket(rows), in_place, *widths
        kind = contests.Kind(self._template, first.device, first.dtype, sizes)
        stage = partial(self._match, kind, shapes, in_place)
        fills_gpu = rows >= _LONG_ENOUGH and result.numel() >= _ONE_WAVE
        return kind if contests.is_won(kind, flops, stage, fills_gpu=fills_gpu) else None

    def launch(self, kind: contests.Kind, *args: Any) -> None:
        """Runs a call whose kind `won` has returned."""
        try:
            builtin(self._template)(*args)
            ledger.replaced("matrix products", self._template.lstrip("_")).calls += 1
            return
        except ArgumentError:  # A view that TMA cannot read, such as one at an odd address.
            ledger.decline("matrix products", "their rows are not aligned to 16 bytes")
        except Error as error:
            contests.concede(kind, error)
        self._library(*args)

    def _match(
        self, kind: contests.Kind, shapes: Any, in_place: int | None, device: torch.device
    ) -> contests.Match:
        scratch = partial(torch.empty, dtype=kind.dtype, device=device)
        values = tuple(scratch(x) if type(x) is torch.Size else x for x in shapes)
        # The check needs an output of its own. cuBLAS would then first copy the addend there.
        timed = values if in_place is None else (*values[:2], values[in_place], *values[3:])
        return contests.Match(
            values,
            run_template=partial(builtin(self._template), *timed),
            run_library=partial(self._library, *timed),
            check_library=partial(self._library, *values),
            rehearse=lambda kernels: kernels(self._template)(*timed),
        )


def skipped_rows(padding: Any) -> Any:
    """Returns the padding if the running forward pass is a recomputation that may leave it out."""
    return padding if padding and padding.is_idle and padding.skips_recomputation else None


def live_rows(padding: Any, *matrices: Any) -> Sequence[Any]:
    """Returns the rows of each that the running backward pass needs."""
    return matrices if padding is None else [*map(padding.live, matrices)]


def fill_skipped(padding: Any, *results: Tensor) -> None:
    """Gives skipped rows values. Zeros have no norm, and a NaN would outlive a gradient of zero."""
    for live, idle in () if padding is None else map(padding.split, results):
        idle.copy_(live[0])


def zero_idle(padding: Any, *gradients: Tensor) -> None:
    """Clears the rows that the running backward pass has left out."""
    for _, idle in map(padding.split, gradients) if padding and padding.is_idle else ():
        idle.zero_()


def product(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None = None,
    padding: Any = None,
    out: Tensor | None = None,
    adapter: lora.Adapter | None = None,
) -> Tensor:
    """Computes `linear(x, weight, bias)` of one dtype, plus a residual or an adapter's update."""
    padding = skipped_rows(padding)
    if out is None and padding is None and not contests.are_open(x):
        if residual is not None and bias is None:
            return residual.addmm(x, weight.t())
        y = plain_linear(x, weight, bias)
        return y if residual is None else y.add_(residual)
    out = x.new_empty(x.shape[0], weight.shape[0]) if out is None else out
    x, y, residual, s = live_rows(padding, x, out, residual, adapter and adapter.s)
    operands = x, weight, y, bias, residual
    if adapter is None:
        _forward(*operands)
    elif lora.is_a_step(adapter, x) and (kind := _forward.won(*operands, s, adapter.b)):
        _forward.launch(kind, *operands, s, lora.scaled_b(adapter))
    else:
        _update_first(*operands, adapter._replace(s=s))
    fill_skipped(padding, out)
    return out


def _update_first(
    x: Tensor, weight: Tensor, y: Tensor, bias: Any, residual: Any, adapter: lora.Adapter
) -> None:
    lora.write_update(y, adapter, bias)
    _forward(x, weight, y, None, y)
    if residual is not None:  # Last, since a small update would be rounded away beside it.
        y += residual


@partial(Contested, "_gemm")
def _forward(x: Tensor, weight: Tensor, y: Tensor, bias: Any, addend: Any, *step: Tensor) -> None:
    if step:
        s, b = step
        _update_first(x, weight, y, bias, addend, lora.of_factors(b.t(), b, s))
        return
    _by_cublas(x, weight.t(), y, addend if bias is None else bias)
    if bias is not None and addend is not None:
        y += addend


def _by_cublas(left: Tensor, right: Tensor, out: Tensor, addend: Tensor | None) -> None:
    if addend is None:
        torch.mm(left, right, out=out)
    else:
        torch.addmm(addend, left, right, out=out)


def input_gradient(
    grads: Sequence[Tensor | None],
    weights: Sequence[Tensor],
    padding: Any,
    total: Tensor | None = None,
    in_place: bool = True,
    shares: Sequence[lora.Share] = (),
) -> Tensor | None:
    """Sums each `dy @ weight`, the adapters' shares and `total`, where there are any."""
    terms = [(dy, weight) for dy, weight in zip(grads, weights, strict=True) if dy is not None]
    if not terms:
        return total
    dy, weight = terms[0]
    is_plain = torch.is_grad_enabled() or not suit_kernels([dy for dy, _ in terms])
    if is_plain or not (shares or contests.are_open(dy) or (padding and padding.is_idle)):
        for share in shares:
            total = lora.x_gradient(share, total, None, dy.dtype)
        for dy, weight in terms:
            # vmap has no rule for a product that adds in place.
            adds = Tensor.addmm_ if in_place and not is_plain else Tensor.addmm
            total, in_place = dy.mm(weight) if total is None else adds(total, dy, weight), True
        return total

    dx = total if total is not None and in_place else dy.new_empty(len(dy), weight.shape[1])
    out, addend = live_rows(padding, dx, total)
    addend = out if dx is total else addend  # A contest tells a sum in place by identity.
    terms = [(live_rows(padding, dy)[0], weight) for dy, weight in terms]
    for first in range(0, len(terms), MOST_TERMS):
        _sum_terms(terms[first : first + MOST_TERMS], out, addend, shares)
        addend, shares = out, ()
    if total is None:
        zero_idle(padding, dx)
    elif dx is not total and out is not dx:
        dx[len(out) :] = total[len(out) :]
    return dx


def _sum_terms(terms: Sequence[Factors], dx: Tensor, addend: Any, shares: Any) -> None:
    first, others = terms[0], [each for term in terms[1:] for each in term]
    step = lora.step_of(shares, dx)
    if step and (kind := _input_gradient.won(*first, dx, addend, *step, *others)):
        _input_gradient.launch(kind, *first, dx, addend, step[0], step[1].to(dx.dtype), *others)
    else:
        _input_gradient(*first, dx, _with_shares(shares, dx, addend), None, None, *others)


def _with_shares(shares: Sequence[lora.Share], dx: Tensor, addend: Tensor | None) -> Tensor | None:
    for share in shares:
        addend = lora.x_gradient(share, addend, dx, dx.dtype)
    return addend


@partial(Contested, "_gemm_input_gradient")
def _input_gradient(
    dy: Tensor, weight: Tensor, dx: Tensor, addend: Any, ds: Any, a: Any, *others: Tensor
) -> None:
    if ds is not None:
        addend = _with_shares([lora.share_of(ds, a)], dx, addend)
    for left, right in (dy, weight), *zip(others[::2], others[1::2], strict=True):
        _by_cublas(left, right, dx, addend)
        addend = dx


def weight_gradient(weight: Any, dy: Any, rows: Tensor, padding: Any = None) -> Tensor | None:
    """Computes `dy.T @ rows`, unless it is postponed. The weight may be None if it was not kept."""
    if dy is None:
        return None
    dy, rows = live_rows(padding, dy, rows)
    if not is_postponed(weight):
        return outer_sum(dy, rows)
    kind = _weight_gradient.won(dy, rows, weight, None)
    return now_or_later(weight, _OuterSum(dy.t(), rows.detach(), kind))


def outer_sum(dy: Tensor, rows: Tensor, total: Tensor | None = None) -> Tensor:
    """Computes `dy.T @ rows`, or adds that to `total`."""
    if torch.is_grad_enabled() or not (contests.are_open(dy) and suit_kernels([dy])):
        return dy.t().mm(rows) if total is None else total.addmm_(dy.t(), rows)
    out = dy.new_empty(dy.shape[1], rows.shape[1]) if total is None else total
    _weight_gradient(dy, rows, out, total)
    return out


@partial(Contested, "_gemm_weight_gradient")
def _weight_gradient(dy: Tensor, x: Tensor, out: Tensor, addend: Any) -> None:
    _by_cublas(dy.t(), x, out, addend)


class Postponed(Protocol):
    """Is a weight's gradient that is yet to be multiplied: a named tuple of its operands."""

    def added_to(self, total: Tensor | None) -> Tensor:
        """Computes the product, or adds it to `total`."""


def now_or_later(weight: Tensor, product: Postponed) -> Tensor | None:
    """Returns the product, unless the weight's are postponed."""
    if not is_postponed(weight):
        return product.added_to(None)
    getattr(weight, _POSTPONED).append(product)
    return None


class _OuterSum(NamedTuple):
    """Is a dense weight's gradient, by the route that its capture chose."""

    left: Tensor
    right: Tensor
    kind: contests.Kind | None

    def added_to(self, total: Tensor | None) -> Tensor:
        left, right, kind = self
        if total is not None:
            return outer_sum(left.t(), right, total)
        if kind is None:
            return left.mm(right)
        out = left.new_empty(left.shape[0], right.shape[1])
        _weight_gradient.launch(kind, left.t(), right, out, None)
        return out


def postpone(weight: Tensor) -> list[Postponed]:
    """Returns a list for backward passes to fill, whose products this leaf's gradient then lacks.

    A CUDA Graph could only write a product into its own memory, from where it must be copied.
    """
    postponed: list[Postponed] = []
    setattr(weight, _POSTPONED, postponed)
    return postponed


def is_postponed(weight: Any) -> bool:
    """Tells whether `postpone` has been called for it."""
    return hasattr(weight, _POSTPONED)
