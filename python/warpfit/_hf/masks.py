"""Keeps Transformers' causal, sliding-window, packed and padded masks from becoming dense."""

import functools
import importlib
import pkgutil
from collections.abc import Callable, Hashable
from contextvars import ContextVar
from types import FunctionType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from warpfit._compat import capture
from warpfit._compat.eager import is_on
from warpfit._compat.lazy_tensor import TO_COPY, LazyTensor
from warpfit._compat.tensors import version
from warpfit._hf import names, patching
from warpfit._hf.packing import samples
from warpfit._hf.patching import Function
from warpfit._ops.boundaries import Boundaries, reach
from warpfit._ops.padding import Padding
from warpfit._ops.plain_attention import band

aten = torch.ops.aten

# The attention implementations whose masks can be given boundaries.
CUT_IMPLEMENTATIONS = ("sdpa", "eager", "flex_attention")

# From whether a mask is only causal or a window, and that window, to what stands for the mask.
Maker = Callable[[bool, int | None], Any]


class Layout(NamedTuple):
    """Says what a backbone has found out about its rows. By default each is one sample."""

    samples: Boundaries | Padding | None = None
    is_dense: bool = False  # A lazy mask would break a compiled layer's graph.
    maker: Maker | None = None  # A dry run and a decoding step make the masks themselves.
    on_search: Callable[[], None] | None = None  # Is told when stock looks for packed samples.
    decodes: bool = False


# Every causal mask follows this layout, and not the positions, while it is set.
layout: ContextVar[Layout | None] = ContextVar("warpfit_layout", default=None)
# Whether the running model's eager attention can take a BandMask.
describes_eager = ContextVar("warpfit_describes_eager", default=False)


def additive(sees: Tensor, dtype: torch.dtype) -> Tensor:
    """Turns a boolean mask into the one that eager attention adds to its scores."""
    return torch.where(sees, sees.new_zeros((), dtype=dtype), torch.finfo(dtype).min)


class DryRunMask:
    """Stands for a mask, and answers in place of the attention that is given it."""

    def __init__(self, attend: Callable[[Tensor, Tensor, bool, str | None], Tensor]) -> None:
        self.attend = attend

    def __getitem__(self, index: Any) -> "DryRunMask":
        if not all(each in (slice(None), slice(0, None)) for each in index):
            raise TypeError("only the whole of a DryRunMask can be taken")
        return self


class BandMask(LazyTensor):
    """Stands for the mask that shows a token itself and the `window - 1` before it, or all.

    With `samples`, it sees only the real tokens of its own sample. In floats it is `additive`.
    """

    window: int | None
    samples: Boundaries | Padding | None
    _dense: Tensor | None = None
    _whole: "BandMask | None" = None  # the mask of which this one is an alias

    def __new__(
        cls,
        batch: int,
        length: int,
        window: int | None,
        device: torch.device,
        samples: Boundaries | Padding | None = None,
        dtype: torch.dtype = torch.bool,
    ) -> "BandMask":
        shape = (batch, 1, length, length)
        return super().__new__(cls, shape, dtype, device, window=window, samples=samples)

    @property
    def is_intact(self) -> bool:
        """Tells whether nobody has written to it. A checkpoint asks again after it was read."""
        if self._whole is not None:
            return self._whole.is_intact
        return self._dense is None or (not self.is_inference() and version(self) == 0)

    def description(self) -> Hashable:
        if self._whole is not None:
            return self._whole.description()
        is_formula = self.samples is None and self._dense is None
        return (self.shape, self.dtype, self.window) if is_formula else None

    def value(self) -> Tensor:
        if self._whole is not None:
            return self._whole.value()
        if self._dense is not None:
            return self._dense
        if isinstance(self.samples, Padding):
            dense = self.samples.dense_mask(self.window, self.device)
        else:
            dense = band(self.shape, self.window, self.device)
        if isinstance(self.samples, Boundaries):
            owners = self.samples.owners().to(self.device).view(len(self), 1, -1, 1)
            dense = dense & (owners == owners.mT)
        if self.dtype.is_floating_point:
            dense = additive(dense, self.dtype)
        if type(dense) is Tensor:  # A trace's fake must not outlive it.
            self._dense = dense
        return dense

    def deferred(self, op: Any, *args: Any, **kwargs: Any) -> Tensor | None:
        # Checkpointing detaches a layer's inputs, Accelerate moves them to the layer's GPU, and
        # Gemma 4 takes a slice that may hold every query.
        is_moved = op is TO_COPY and kwargs.get("dtype") in (None, self.dtype)
        is_alias = op in (aten.detach.default, aten.alias.default) or (
            op is aten.slice.Tensor and self._is_all(*args)
        )
        if not (is_moved or is_alias) or not self.is_intact:
            return None
        device = kwargs.get("device") or self.device
        mask = BandMask(len(self), self.shape[-1], self.window, device, self.samples, self.dtype)
        mask._whole = self if is_alias else None
        return mask

    def _is_all(self, dim: int = 0, start: Any = None, end: Any = None, step: int = 1) -> bool:
        return not start and step == 1 and (end is None or end >= self.shape[dim])


@functools.cache
def install() -> bool:
    """Patches Transformers' masks. Returns False, with nothing changed, if a probe fails."""
    if not patching.passes("attention masks", _probe):
        return False
    builders = pkgutil.resolve_name(names.MASK_BUILDERS)
    knows_eager = patching.passes(
        "eager attention's masks", functools.partial(_probe, kind="eager")
    )
    for name in builders.keys() & CUT_IMPLEMENTATIONS:
        builders[name] = _with_boundaries(builders[name])
    unknown = patching.keywords_read_by(builders["sdpa"]) - names.MASK_KEYWORDS
    builders["sdpa"] = _banded(builders["sdpa"], unknown, is_eager=False)
    if knows_eager:  # It hands its keywords on to SDPA's.
        own = patching.keywords_read_by(builders["eager"]) - names.MASK_KEYWORDS
        unknown = (unknown | own) - {names.MASK_DTYPE}
        builders["eager"] = _banded(builders["eager"], unknown, is_eager=True)
    for name in [name for name in builders if names.is_flash(name)]:
        builders[name] = _for_flash(builders[name])
    patching.replace(importlib.import_module(names.MASKING), names.FIND_PACKED, _unless_known)
    return True


def _probe(_: patching.Sample, kind: str = "sdpa") -> tuple[Any, Any]:
    """Returns the builder's masks over packed samples, without and with a window, and ours."""
    cpu, build = torch.device("cpu"), pkgutil.resolve_name(names.MASK_BUILDERS)[kind]
    owners = _stock(names.FIND_PACKED)(torch.tensor([[0, 1, 2, 0, 1]]))
    given = {names.BATCH: 1, names.QUERY_PLACES: torch.arange(5), names.MAY_SKIP_CAUSAL: False}
    given |= {names.QUERIES: 5, names.KEYS: 5}
    masks = [build(**given, **{names.PATTERN: _within(owners, _band(w))}) for w in (None, 2)]
    dtype = torch.float32 if kind == "eager" else torch.bool
    return masks, [
        BandMask(1, 5, w, cpu, Boundaries([3, 2], cpu), dtype).value() for w in (None, 2)
    ]


def _stock(name: str) -> Any:
    return getattr(importlib.import_module(names.MASKING), name)


def _band(window: int | None) -> Any:
    return _stock(names.CAUSAL_MASK) if window is None else _stock(names.WINDOW_MASK)(window)


def _within(owners: Tensor, pattern: Function) -> Any:
    return _stock(names.AND_MASKS)(pattern, _stock(names.PACKED_MASK)(owners))


def _with_boundaries(stock: Function) -> Function:
    """Wraps a builder of masks, which Transformers calls with keywords, to keep samples apart."""

    @patching.wraps(stock)
    def build(*args: Any, **kwargs: Any) -> Any:
        known = None if torch.compiler.is_compiling() else layout.get()
        if known is not None and isinstance(known.samples, Boundaries):
            owners, batch = known.samples.owners(), kwargs[names.BATCH]
            if len(owners) == batch * kwargs[names.KEYS]:  # An image has rows of its own.
                kwargs[names.PATTERN] = _within(owners.view(batch, -1), kwargs[names.PATTERN])
                kwargs |= dict.fromkeys(kwargs.keys() & names.MAY_SKIP, False)
        return stock(*args, **kwargs)

    return build


def _banded(stock: Function, unknown: set[str], is_eager: bool) -> Function:
    """Wraps a builder of masks, to describe those that are a band and use no unknown keyword."""

    @patching.wraps(stock)
    def build(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or args:
            return stock(*args, **kwargs)
        window, known = kwargs.get(names.WINDOW), layout.get() or Layout()
        is_band = _same_closure(kwargs.get(names.PATTERN), _band(window))
        is_band &= not patching.any_is_set(unknown, kwargs)
        if known.maker is not None:
            return known.maker(is_band, window)
        if not is_eager and _hides_nothing(kwargs) and not patching.any_is_set(unknown, kwargs):
            return None  # As stock does, except that it does not during a capture.
        if is_eager and not describes_eager.get():
            return stock(**kwargs)
        place = _square_without_past(kwargs) if is_band and not known.is_dense else None
        if place is None or not (known.samples or is_on()):
            return stock(**kwargs)
        length, device = place
        batch, given, found = kwargs[names.BATCH], kwargs.get(names.PADDING), known.samples
        if given is not None and (found is not None or given.shape != (batch, length)):
            return stock(**kwargs)
        if given is not None and not capture.holds(samples.is_full, given):
            # In inference SDPA gains little by it. Eager attention would make all scores.
            found = _padding(given, device) if is_eager or torch.is_grad_enabled() else None
            if found is None:
                return stock(**kwargs)
        is_plain = found is None and (window is None or window > length)
        if is_plain and not is_eager and kwargs.get(names.MAY_SKIP_CAUSAL, True):
            return None  # As stock does, except that it does not during a capture.
        longest = length if found is None else found.longest
        dtype = kwargs.get(names.MASK_DTYPE, torch.float32) if is_eager else torch.bool
        return BandMask(batch, length, reach(window, longest), device, found, dtype)

    return build


def _hides_nothing(arguments: dict[str, Any]) -> bool:
    return (
        bool(arguments.get(names.MAY_SKIP_BIDIRECTIONAL))
        and arguments.get(names.PADDING) is None
        and arguments.get(names.WINDOW) is None
        and layout.get() in (None, Layout())
        and is_on()
    )


def _for_flash(stock: Function) -> Function:
    """Wraps a builder that passes on only the padding, for the sake of a decoding step."""

    @patching.wraps(stock)
    def build(*args: Any, **kwargs: Any) -> Any:
        known = None if torch.compiler.is_compiling() else layout.get()
        if known is None or not known.decodes or known.maker is None:
            return stock(*args, **kwargs)
        return known.maker(True, None)

    return build


def _padding(mask: Tensor, device: torch.device) -> Padding | None:
    """Describes the padding, except where a graph would fix it."""
    if capture.is_step_graphed() or capture.capturing(device):
        return None
    found = samples.read(mask.shape, mask)
    return Padding(found.is_real, device) if found.is_real.any() and not found.has_holes else None


def _square_without_past(arguments: dict[str, Any]) -> tuple[int, torch.device] | None:
    """Returns the mask's length and device, if its queries and its keys are the same tokens."""
    places = arguments.get(names.QUERY_PLACES)
    length: Any = arguments.get(names.QUERIES) if places is None else places.shape[0]
    sizes = length, arguments[names.KEYS], *(arguments.get(x, 0) for x in names.MASK_OFFSETS)
    # A static cache's offset is a tensor, and a traced length is symbolic.
    if any(type(size) is not int for size in sizes) or sizes != (length, length, 0, 0):
        return None
    device = torch.device(arguments[names.DEVICE]) if places is None else places.device
    return (length, device) if device.type in ("cuda", "cpu") else None


def _same_closure(first: Any, second: Any) -> bool:
    """Tells whether two mask functions are the same code, closed over the same values."""
    if isinstance(first, FunctionType) and isinstance(second, FunctionType):
        cells = [tuple(c.cell_contents for c in f.__closure__ or ()) for f in (first, second)]
        return first.__code__ is second.__code__ and _same_closure(*cells)
    if isinstance(first, tuple) and isinstance(second, tuple):
        return len(first) == len(second) and all(map(_same_closure, first, second))
    if isinstance(first, Tensor):
        return first is second
    return type(first) is int and first == second


def _unless_known(stock: Function) -> Function:
    """Wraps the search for packed samples among the positions, whose result makes a mask dense.

    That a row holds one sample, stock finds out only outside a capture, or in version 4 never.
    """

    @patching.wraps(stock)
    def find(position_ids: Tensor, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return stock(position_ids, *args, **kwargs)
        if (known := layout.get()) is not None:
            if known.on_search is not None:
                known.on_search()
            return None
        is_readable = is_on() and not position_ids.is_meta
        if is_readable and capture.holds(samples.are_consecutive, position_ids):
            return None
        return stock(position_ids, *args, **kwargs)

    return find
