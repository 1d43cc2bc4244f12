"""Keeps Transformers' causal, sliding-window, packed and padded masks from becoming dense."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from types import FunctionType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from warpfit._compat import capture
from warpfit._compat.eager import is_on
from warpfit._compat.lazy_tensor import LazyTensor
from warpfit._hf import probes
from warpfit._hf.packing import samples
from warpfit._ops.boundaries import Boundaries
from warpfit._ops.padding import Padding
from warpfit._ops.references import band

aten = torch.ops.aten

# The attention implementations whose masks can be given boundaries.
CUT_IMPLEMENTATIONS = ("sdpa", "eager", "flex_attention")

# From whether a mask is only causal or a window, and that window, to what stands for the mask.
Maker = Callable[[bool, int | None], Any]


class Layout(NamedTuple):
    """What a model's body has found out about its rows. With no field set, each is one sample."""

    samples: Boundaries | Padding | None = None
    is_dense: bool = False  # A lazy mask would break a compiled layer's graph.
    # A rehearsal makes the masks itself, and notes whether stock looks for packed samples.
    maker: Maker | None = None
    on_search: Callable[[], None] | None = None


_layout: ContextVar[Layout | None] = ContextVar("warpfit_layout", default=None)
layout = _layout.get


class Interceptor:
    """Stands for a mask, and answers in place of the attention that is given it."""

    def __init__(self, attend: Callable[[Tensor, Tensor, bool, str | None], Tensor]) -> None:
        self.attend = attend

    def __getitem__(self, index: Any) -> "Interceptor":
        if not all(each in (slice(None), slice(0, None)) for each in index):
            raise TypeError("only the whole of an Interceptor can be taken")
        return self


class BandMask(LazyTensor):
    """The mask by which a token sees itself and the `window - 1` before it, or all if None.

    With `samples`, it sees only the real tokens of its own sample.
    """

    window: int | None
    samples: Boundaries | Padding | None
    _dense: Tensor | None
    _whole: "BandMask | None"  # the mask of which this one is an alias

    def __new__(
        cls,
        batch: int,
        length: int,
        window: int | None,
        device: torch.device,
        samples: Boundaries | Padding | None = None,
    ) -> "BandMask":
        shape = (batch, 1, length, length)
        mask = Tensor._make_wrapper_subclass(cls, shape, dtype=torch.bool, device=device)
        mask.window, mask.samples = window, samples
        mask._dense = mask._whole = None
        return mask

    @property
    def is_intact(self) -> bool:
        """Reading must not count as a change: a checkpointed layer asks again in the backward."""
        if self._whole is not None:
            return self._whole.is_intact
        return self._dense is None or (not self.is_inference() and self._version == 0)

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
        if type(dense) is Tensor:  # A trace's fake must not outlive it.
            self._dense = dense
        return dense

    def deferred(self, op: Any, *args: Any, **kwargs: Any) -> Tensor | None:
        # Checkpointing detaches a layer's inputs, Accelerate moves them to the layer's GPU, and
        # Gemma 4 takes a slice that may hold every query.
        is_moved = op is aten._to_copy.default and kwargs.get("dtype") in (None, torch.bool)
        is_alias = op in (aten.detach.default, aten.alias.default) or (
            op is aten.slice.Tensor and self._is_all(*args)
        )
        if not (is_moved or is_alias) or not self.is_intact:
            return None
        device = kwargs.get("device") or self.device
        mask = BandMask(len(self), self.shape[-1], self.window, device, self.samples)
        mask._whole = self if is_alias else None
        return mask

    def _is_all(self, dim: int = 0, start: Any = None, end: Any = None, step: int = 1) -> bool:
        return not start and step == 1 and (end is None or end >= self.shape[dim])


@functools.cache
def install() -> bool:
    """Imports Transformers. False, with nothing changed, if its masks are not as we know them."""
    from transformers import masking_utils

    if not probes.passes("attention masks", functools.partial(_probe, masking_utils)):
        return False
    builders = masking_utils.AttentionMaskInterface._global_mapping
    for name in builders.keys() & CUT_IMPLEMENTATIONS:
        builders[name] = _with_boundaries(builders[name], masking_utils)
    builders["sdpa"] = _banded(builders["sdpa"], masking_utils)
    find = masking_utils.find_packed_sequence_indices
    masking_utils.find_packed_sequence_indices = _unless_known(find)
    return True


@contextlib.contextmanager
def laid_out(known: Layout | None) -> Iterator[None]:
    """Every causal mask that is built inside follows this layout, and not the positions."""
    token = _layout.set(known)
    try:
        yield
    finally:
        _layout.reset(token)


def made_by(maker: Maker) -> contextlib.AbstractContextManager[None]:
    return laid_out(Layout(maker=maker))


def _probe(masking_utils: Any, _: probes.Sample) -> tuple[Any, Any]:
    """The builder's mask for a window over packed samples, and ours."""
    cpu, positions = torch.device("cpu"), torch.tensor([[0, 1, 2, 0, 1]])
    owners = masking_utils.find_packed_sequence_indices(positions)
    within_samples = masking_utils.packed_sequence_mask_function(owners)
    masks = [
        masking_utils.AttentionMaskInterface._global_mapping["sdpa"](
            **{"batch_size": 1, "q_length": 5, "kv_length": 5, "cache_position": torch.arange(5)},
            mask_function=masking_utils.and_masks(_band(masking_utils, window), within_samples),
            allow_is_causal_skip=False,
        )
        for window in (None, 2)
    ]
    return masks, [BandMask(1, 5, w, cpu, Boundaries([3, 2], cpu)).value() for w in (None, 2)]


def _band(masking_utils: Any, window: int | None) -> Any:
    if window is None:
        return masking_utils.causal_mask_function
    return masking_utils.sliding_window_causal_mask_function(window)


def _with_boundaries(stock: Callable[..., Any], masking_utils: Any) -> Callable[..., Any]:
    """Wraps a builder of masks, which Transformers calls with keywords, to keep samples apart."""

    @functools.wraps(stock)
    def build(*args: Any, **kwargs: Any) -> Any:
        known = None if torch.compiler.is_compiling() else _layout.get()
        if known is not None and isinstance(known.samples, Boundaries):
            owners, batch = known.samples.owners(), kwargs["batch_size"]
            if len(owners) == batch * kwargs["kv_length"]:  # An image's encoder has its own rows.
                within = masking_utils.packed_sequence_mask_function(owners.view(batch, -1))
                kwargs["mask_function"] = masking_utils.and_masks(kwargs["mask_function"], within)
                kwargs |= dict.fromkeys(kwargs.keys() & _SKIPS, False)
        return stock(*args, **kwargs)

    return build


_SKIPS = ("allow_is_causal_skip", "allow_is_bidirectional_skip")
# The builder's parameters that a band mask accounts for.
_UNDERSTOOD = {
    *("batch_size", "cache_position", "q_length", "kv_length", "q_offset", "kv_offset", "device"),
    *("mask_function", "attention_mask", "local_size", "use_vmap", "allow_torch_fix", *_SKIPS),
}


def _banded(stock: Callable[..., Any], masking_utils: Any) -> Callable[..., Any]:
    """Wraps the builder of SDPA's masks, to describe those that are a band."""
    strange = probes.keywords_read_by(stock) - _UNDERSTOOD

    @functools.wraps(stock)
    def build(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or args:
            return stock(*args, **kwargs)
        window, known = kwargs.get("local_size"), _layout.get() or Layout()
        is_band = _same_closure(kwargs.get("mask_function"), _band(masking_utils, window))
        is_band &= not any(probes.is_set(kwargs[name]) for name in strange & kwargs.keys())
        if known.maker is not None:
            return known.maker(is_band, window)
        place = _square_without_past(kwargs) if is_band and not known.is_dense else None
        if place is None or not (known.samples or is_on()):
            return stock(**kwargs)
        length, device = place
        batch, given, found = kwargs["batch_size"], kwargs.get("attention_mask"), known.samples
        if given is not None and (found is not None or given.shape != (batch, length)):
            return stock(**kwargs)
        if given is not None and not capture.holds(samples.is_full, given):
            found = _padding(given, device)
            if found is None:
                return stock(**kwargs)
        if found is not None:
            longest = found.longest if isinstance(found, Boundaries) else found.shape[1]
            reach = window if window is not None and window < longest else None
            return BandMask(batch, length, reach, device, found)
        if window is not None and window < length:
            return BandMask(batch, length, window, device)
        if kwargs.get("allow_is_causal_skip", True) and window != length:
            return None  # As stock does, except that it does not during a capture.
        return BandMask(batch, length, None, device)

    return build


def _padding(mask: Tensor, device: torch.device) -> Padding | None:
    """None if a dense mask is needed. A graph would fix the lengths, and inference gains little."""
    if not torch.is_grad_enabled() or capture.is_step_graphed() or capture.capturing(device):
        return None
    found = samples.read(mask.shape, mask)
    return Padding(found.is_real, device) if found.is_real.any() and not found.has_holes else None


def _square_without_past(arguments: dict[str, Any]) -> tuple[int, torch.device] | None:
    """The mask's length and device, if its queries and its keys are the same tokens."""
    positions = arguments.get("cache_position")  # Transformers 4 describes the queries by these.
    length: Any = arguments.get("q_length") if positions is None else positions.shape[0]
    sizes = (
        length,
        arguments["kv_length"],
        arguments.get("q_offset", 0),
        arguments.get("kv_offset", 0),
    )
    # A static cache's offset is a tensor, and a traced length is symbolic.
    if any(type(size) is not int for size in sizes) or sizes != (length, length, 0, 0):
        return None
    device = torch.device(arguments["device"]) if positions is None else positions.device
    return (length, device) if device.type in ("cuda", "cpu") else None


def _same_closure(first: Any, second: Any) -> bool:
    """Whether two mask functions are the same code, closed over the same values."""
    if isinstance(first, FunctionType) and isinstance(second, FunctionType):
        cells = [tuple(c.cell_contents for c in f.__closure__ or ()) for f in (first, second)]
        return first.__code__ is second.__code__ and _same_closure(*cells)
    if isinstance(first, tuple) and isinstance(second, tuple):
        return len(first) == len(second) and all(map(_same_closure, first, second))
    if isinstance(first, Tensor):
        return first is second
    return type(first) is int and first == second


def _unless_known(stock: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps the search for packed samples among the positions, whose result makes a mask dense.

    That a row holds one sample, stock finds out only outside a capture, or in version 4 never.
    """

    @functools.wraps(stock)
    def find(position_ids: Tensor, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return stock(position_ids, *args, **kwargs)
        if (known := _layout.get()) is not None:
            if known.on_search is not None:
                known.on_search()
            return None
        is_readable = is_on() and not position_ids.is_meta
        if is_readable and capture.holds(samples.are_consecutive, position_ids):
            return None
        return stock(position_ids, *args, **kwargs)

    return find
