"""Writes templates for the convolutions that may beat the library's.

- An implicit GEMM is tried for 16 bits on tensor cores, with up to 64 input channels and sums of
  up to 512 terms.
- A direct convolution in f32 is tried for up to 16 input channels to a group, or 32 if transposed.
- In inference cuDNN gets the others channels-last, with the transposes fused into their neighbours.
"""

import math
from functools import partial

import torch

from warpfit._codegen.calls import has_libraries
from warpfit._codegen.filters import Filters
from warpfit._codegen.implicit_gemm import Tiling
from warpfit._codegen.kernels import ceil_pow2
from warpfit._codegen.loop_nests import LoopNest, Product
from warpfit._codegen.products import address_of, has_tensor_cores, start_draft, with_epilogue
from warpfit._codegen.scalars import C_TYPES
from warpfit._codegen.sizes import Size, divides, hint, product
from warpfit._codegen.sources import Draft, Source
from warpfit._codegen.tensors import Reference, Tensor
from warpfit._compat import cards
from warpfit._ir.running import allows_tf32

# To keep a large GPU busy.
_FEWEST_STRIPS = 2**16
# A block keeps no more in shared memory.
_MOST_SHARED_WEIGHTS = 2**14
# The shared memory that a block may have before sm_80, and at least from then on.
_SHARED_BYTES_BEFORE_80, _SHARED_BYTES = 64 * 1024, 99 * 1024


def prefers_channels_last(result: Tensor, card: cards.Card, x: Tensor, filters: Filters) -> bool:
    """Tells whether cuDNN would transpose for its tensor cores, which a kernel can fuse."""
    if _tiling(result, card, filters) and not _comes_channels_last(x):
        return False
    inputs, outputs = filters.channels
    taps = product(filters.shape[2:])
    fills_tiles = inputs >= 16 and outputs >= 64
    # Tensor cores are twice as fast in 16 bits, and the ordinary cores are not.
    fills_tiles |= x.dtype.itemsize == 2 and inputs * hint(taps) >= 128 and outputs >= 32
    is_direct = filters.suits_direct and (filters.is_transposed or not fills_tiles)
    if is_direct or filters.groups != 1 or len(filters.shape) < 4:
        return False
    if not has_libraries.get() or (x.dtype == torch.float32 and not allows_tf32("conv")):
        return False
    # A filter of one tap is a matrix product in any layout.
    return (taps != 1 or _comes_channels_last(x)) and divides(8, *filters.shape[:2])


def _comes_channels_last(x: Tensor) -> bool:
    """Tells whether the nearest stored tensor of its size, among its sources, lies so."""
    while x.buffer is None and x.inputs:
        x = max(x.inputs, key=lambda each: hint(each.numel))
    return x.buffer is not None and len(x.shape) > 3 and x.buffer.strides[1] == 1


def convolution(
    result: Tensor, card: cards.Card, x: Reference, weight: Reference, filters: Filters
) -> Product | None:
    """Offers a template, if the filters suit one."""
    if tiling := _tiling(result, card, filters):
        write = partial(_write_implicit_gemm, tiling=tiling)
    elif filters.suits_direct:
        write = partial(_write_direct)
    else:
        return None
    work = hint(result.numel) * filters.channels[0] * math.prod(filters.shape[2:])
    write = partial(write, result=result, x=x, weight=weight, filters=filters)
    return Product(result, lambda sums, _: sums, write, work)


def _tiling(result: Tensor, card: cards.Card, filters: Filters) -> Tiling | None:
    if not has_tensor_cores(card) or result.dtype.itemsize != 2:
        return None
    return Tiling.of(filters, _volume(result), _SHARED_BYTES)


def _volume(images: Tensor | Reference) -> list[Size]:
    """Lists their depth, height and width."""
    return [1, 1, *images.shape[2:]][-3:]


def _counters(x: Reference) -> list[str]:
    return ["image", "channel", *"zyx"[2 - len(x.shape) :]]


def _write_implicit_gemm(
    nest: LoopNest,
    result: Tensor,
    x: Reference,
    weight: Reference,
    filters: Filters,
    tiling: Tiling,
) -> Source:
    draft = start_draft(nest, "convolution", (x, weight), _counters(x))
    tiling.declare(draft, product([x.shape[0], _volume(result)[0]]))
    inputs, outputs = filters.channels
    kind = (
        f"mma::ImplicitGemm<{C_TYPES[result.dtype]}, Depth, Height, Width, {inputs}, {outputs}, "
        "CHANNELS, ROWS, COLUMNS, WARPS, PIXELS, VEC, Index>"
    )
    return _run(draft, "implicit_gemm", kind, result, x, weight, filters)


def _write_direct(
    nest: LoopNest, result: Tensor, x: Reference, weight: Reference, filters: Filters
) -> Source:
    draft = start_draft(nest, "convolution", (x, weight), _counters(x))
    size, volume = draft.code.size, _volume(result)
    (inputs, outputs), taps = filters.channels, math.prod(filters.shape[2:])

    # A transposed filter's taps repeat with its stride, which a thread's pixels must line up with.
    pixels = math.lcm(4, filters.axes[-1][1] if filters.is_transposed else 1)
    most = min(ceil_pow2(outputs), 16 if pixels == 4 else 4)
    most = min(most, _MOST_SHARED_WEIGHTS // ceil_pow2(inputs * taps))
    is_plenty = hint(result.numel) >= _FEWEST_STRIPS * most * pixels
    channels = [most, most // 2] if is_plenty else [most // 2, most, most // 4]

    def fitting(wanted: int, shared_bytes: int) -> int:
        room = (shared_bytes - 16) // (4 * (inputs * taps + 128 * pixels))
        return max(min(wanted, ceil_pow2(room + 1) // 2), 1)

    early, late = (fitting(channels[0], x) for x in (_SHARED_BYTES_BEFORE_80, _SHARED_BYTES))
    default = late if early == late else f"SM >= 80 ? {late} : {early}"
    draft.tune("CHANNELS", [default, *(max(each, 1) for each in channels[1:])])
    draft.tune("PIXELS", [pixels, 2 * pixels], on_cpu=pixels)
    draft.declare("require", f"PIXELS == {pixels} || CHANNELS * PIXELS <= 64")
    draft.tune("THREADS", [128], on_cpu=1)
    lines = size(product([x.shape[0], *volume[:2]]))
    strips = f"ceil_div({lines} * ceil_div({size(volume[2])}, PIXELS), THREADS)"
    grid = f"{strips} * {filters.groups} * ceil_div({outputs}, CHANNELS)"
    shared = f"4 * CHANNELS * ({inputs * taps} + THREADS * PIXELS) + 16"
    draft.declare("launch", f"grid({grid}) block(THREADS) shared({shared})")
    kind = (
        f"Convolution<Depth, Height, Width, {filters.groups}, {inputs}, {outputs}, CHANNELS, "
        "PIXELS, THREADS, VEC, Index>"
    )
    return _run(draft, "convolution", kind, result, x, weight, filters)


def _run(
    draft: Draft,
    topic: str,
    kind: str,
    result: Tensor,
    x: Reference,
    weight: Reference,
    filters: Filters,
) -> Source:
    """Writes the body: an object of the class `kind`, its operands, and its epilogue."""
    code, size = draft.code, draft.code.size
    rank, counters = len(x.shape) - 2, ["image", "channel", *"zyx"]
    inputs, outputs = filters.channels
    transposed = ", true" if filters.is_transposed else ""
    for name, settings in zip(("Depth", "Height", "Width"), filters.axes, strict=True):
        code.line(f"using {name} = Filter<{', '.join(map(str, settings))}{transposed}>;")
    code.line(f"const {kind}")
    extents = (f"{{{', '.join(map(size, _volume(each)))}}}" for each in (x, result))
    code.line(f"    convolution{{{size(x.shape[0])}, {', '.join(extents)}}};")
    first, second = ("input", "output") if filters.is_transposed else ("output", "input")
    filter_of = f"(group * {inputs if filters.is_transposed else outputs} + {first})"
    for name, operand, parameters, leading in (
        ("pixel", x, counters, counters[:2]),
        ("weight", weight, ["group", "output", "input", *counters[2:]], [filter_of, second]),
    ):
        with code.block(
            f"const auto {name} = [&]({', '.join(f'Index {p}' for p in parameters)}) {{", "};"
        ):
            code.line(f"return {address_of(draft, operand, [*leading, *counters[-rank:]])};")
    return with_epilogue(draft, topic, "convolution.run(pixel, weight,", counters)
