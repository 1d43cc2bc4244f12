"""Implements attention for one token a sequence, with the steps around it."""

from typing import NamedTuple

from torch import Tensor

from warpfit._core.errors import Declined
from warpfit._core.runtime import builtin
from warpfit._ops.linear import as_autocast

# The most new tokens that a short sequence's cache gets room for. A limit is rarely reached.
ROOM = 1024
_NO_WINDOW = 2**31 - 1
_NO_NORM = None, None, 0.0, 0.0


class Ring(NamedTuple):
    """Describes a layer's buffers in the step's cache."""

    window: int | None
    moved: Tensor  # As `attend` takes it.


class Sight:
    """Is a step's attention mask: which of the cached tokens the new one sees."""

    def __init__(
        self, position: Tensor, starts: Tensor, window: int | None, rings: dict[int, Ring]
    ) -> None:
        """`rings` has the cache's layers, by the address of their keys."""
        self.position, self.starts = position, starts
        self._window, self._rings = window, rings

    def ring(self, keys: Tensor) -> Ring:
        """Returns the layer that has these keys."""
        if keys.data_ptr() not in self._rings:
            raise Declined("its attention reads something other than the cache")
        return self._rings[keys.data_ptr()]

    def window(self, keys: Tensor, own: int | None) -> int:
        """A token sees what its mask, or else its `own` window, shows and its layer has kept."""
        kept, shown = self.ring(keys).window, self._window or own
        # Stock sizes each kind of mask by one layer, and may then fail on the others.
        is_mixed = len({each.window for each in self._rings.values()}) > 1
        if is_mixed and (kept is None) != (shown is None):
            raise Declined("its masks do not match the layers of its cache")
        return min(shown or _NO_WINDOW, kept or _NO_WINDOW, _NO_WINDOW)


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
    half_tables: bool = False,
    norm: tuple[Tensor | None, Tensor | None, float, float] | None = None,
    norm_v: bool = False,
    sinks: Tensor | None = None,
    window: int | None = None,
) -> Tensor:
    """Returns [batch, 1, heads, width]. In q, k and v the heads may be axis 1 or axis 2.

    `tables` are RoPE's, with a column for each pair if they are `half_tables`. `norm` is the
    weights for q and for k, eps and offset.
    """
    if not isinstance(sight, Sight):
        raise Declined("the model makes or changes its attention mask itself")
    # Under autocast some of them may be float32, and the cache then is too.
    if any(x is not None and x.itemsize > keys.itemsize for x in (q, k, v)):
        raise Declined("its queries, keys and values differ in dtype")
    if keys.shape[-1] != values.shape[-1]:
        raise Declined("its keys and values differ in width")
    heads = [None if each is None else each.flatten(1, 2).to(keys.dtype) for each in (q, k, v)]
    y = keys.new_empty(q.flatten(1, 2).shape)
    builtin("attend")(
        *(*heads, keys, values, sight.position, y, scale),
        *(sight.window(keys, window), sight.starts),
        *(None if table is None else table.flatten(0, -2) for table in tables),
        *(int(norm is not None), int(norm_v), *(norm or _NO_NORM)),
        *(sinks, int(half_tables), sight.ring(keys).moved),
    )
    output: Tensor = as_autocast(y[:, None].to(q.dtype))[0]
    return output
