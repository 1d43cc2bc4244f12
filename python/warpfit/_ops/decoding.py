"""The fused steps that a layer's decoding program calls, each on one token a sequence."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from warpfit import ops
from warpfit._core.errors import Declined
from warpfit._core.runtime import builtin
from warpfit._ops.activation import glu
from warpfit._ops.references import Rounding
from warpfit._ops.state_steps import conv_step as conv_step
from warpfit._ops.state_steps import delta_step as delta_step

LARGEST_BATCH = 8  # Above this the products are cuBLAS's.
# The most new tokens that a short sequence's cache gets room for. A limit is rarely reached.
ROOM = 1024
_NO_WINDOW = 2**31 - 1


class Sight:
    """A step's attention mask: which of the cached tokens the new one sees."""

    def __init__(
        self, position: Tensor, starts: Tensor, window: int | None, kept: dict[int, int | None]
    ) -> None:
        """`kept` has the windows of the cache's own layers, by the address of their keys."""
        self.position, self.starts = position, starts
        self._window, self._kept = window, kept

    def window(self, keys: Tensor) -> int:
        """A token sees what both its mask shows and its layer of the cache has kept."""
        if keys.data_ptr() not in self._kept:
            raise Declined("its attention reads something other than the cache")
        kept = self._kept[keys.data_ptr()]
        # Stock sizes each kind of mask by one layer, and may then fail on the others.
        if len(set(self._kept.values())) > 1 and (kept is None) != (self._window is None):
            raise Declined("its masks do not match the layers of its cache")
        return min(self._window or _NO_WINDOW, kept or _NO_WINDOW, _NO_WINDOW)


class _Norm(NamedTuple):
    weight: Tensor | None
    eps: float
    offset: float


def project(
    x: Tensor,
    weights: Sequence[Tensor],
    biases: Sequence[Tensor | None],
    *,
    norm: tuple[Tensor | None, float, float] | None = None,
    rounding: Rounding = "before_weight",
    gate: int | None = None,
    residual: Tensor | None = None,
) -> Tensor:
    """`residual + gate(cat(linear(norm(x), w, b) ...))`, for up to three weights.

    `norm` is RMSNorm's weight, eps and offset, and `gate` the templates' option FUNCTION.
    """
    scaling = _Norm(*norm or (None, 0.0, 0.0))
    if x.shape[:-1].numel() > LARGEST_BATCH:
        if norm is not None:
            x = ops.rms_norm(
                x, scaling.weight, scaling.eps, offset=scaling.offset, rounding=rounding
            )
        parts = [functional.linear(x, *pair) for pair in zip(weights, biases, strict=True)]
        if gate is not None:
            y = glu(parts[0], parts[1] if len(parts) > 1 else None, gate)
        else:
            y = torch.cat(parts, -1) if len(parts) > 1 else parts[0]
        return y if residual is None else y.add_(residual)

    width = sum(weight.shape[0] for weight in weights) // (1 if gate is None else 2)
    y = x.new_empty(*x.shape[:-1], width)
    builtin("matvec")(
        *(x, *weights, *[None] * (3 - len(weights)), int(gate is not None), gate or 0, y, residual),
        *(int(norm is not None), *scaling, *biases),
    )
    return y


def attend(
    q: Tensor,
    k: Tensor | None,
    v: Tensor | None,
    keys: Tensor,
    values: Tensor,
    sight: object,
    scale: float,
    *,
    tables: tuple[Tensor, Tensor] | tuple[None, None] = (None, None),
    norm: tuple[Tensor | None, Tensor | None, float, float] | None = None,
    norm_v: bool = False,
) -> Tensor:
    """Attention as [batch, 1, heads, width]. In q, k and v the heads may be axis 1 or axis 2.

    `tables` are RoPE's, and `norm` is the weights for q and for k, eps and offset.
    """
    if not isinstance(sight, Sight):
        raise Declined("the model makes or changes its attention mask itself")
    if any(each is not None and each.dtype != q.dtype for each in (k, v, keys, values)):
        raise Declined("its queries, keys and values differ in dtype")
    heads = [None if each is None else each.flatten(1, 2) for each in (q, k, v)]
    y = q.new_empty(q.flatten(1, 2).shape)
    builtin("attend")(
        *(*heads, keys, values, sight.position, y, scale),
        *(sight.window(keys), sight.starts),
        *(None if table is None else table.flatten(0, -2) for table in tables),
        *(int(norm is not None), int(norm_v), *(norm or ())),
    )
    return y[:, None]
