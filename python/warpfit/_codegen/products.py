"""Writes templates for the matrix products and convolutions that may beat the library's.

- A direct convolution in f32 is tried for up to 16 input channels to a group, or 32 if transposed.
  In inference cuDNN gets wider ones channels-last, with the transposes fused into their neighbours.
- A tiled product is tried for f32 without TF32, which it splits into two TF32 numbers with no loss
  of accuracy, and for 16 bits and TF32 up to 2^27 multiplications.
- Hopper's GEMM is tried for larger 16-bit products that have an epilogue.

At the first call a template is timed against the library and the epilogue's own kernel. Where
nothing is timed and no verdict is stored, it takes products of up to 2^27 multiplications.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import torch

from warpfit._codegen import scalars
from warpfit._codegen.calls import has_libraries
from warpfit._codegen.indices import Axis, Position, address
from warpfit._codegen.kernels import ceil_pow2
from warpfit._codegen.loop_nests import LoopNest, Product
from warpfit._codegen.loop_order import LoopOrder
from warpfit._codegen.scalars import C_TYPES, Scalar
from warpfit._codegen.sizes import Shape, divides, hint, product, unknowns_in
from warpfit._codegen.sources import Draft, Source
from warpfit._codegen.tensors import Reference, Tensor, broadcast_position, load
from warpfit._compat.cards import Card
from warpfit._ir.running import allows_tf32

# Up to here a product takes about as long as the library's host code does.
SMALL_WORK = 2**27
# Up to here it is over before tensor cores could make up for splitting the operands.
_MOST_PLAIN_WORK = 2**23
# Past here a search takes many seconds, and the largest tile on tensor cores wins it.
_MOST_TUNED_WORK = 2**34
# From here on a product gives nearly every multiprocessor of Hopper a tile.
_FEWEST_HOPPER_RESULTS = 100 * 128 * 128
# To keep a large GPU busy.
_FEWEST_TILES, _FEWEST_STRIPS = 120, 2**16
# Past these, a convolution is better off on tensor cores. Transposed ones waste much of those.
_MOST_INPUTS, _MOST_TRANSPOSED_INPUTS, _MOST_WEIGHTS, _MOST_SPAN = 16, 32, 1024, 64
# A block keeps no more in shared memory.
_MOST_SHARED_WEIGHTS = 2**14
# The shared memory that a block may have before sm_80, and at least from then on.
_SHARED_BYTES_BEFORE_80, _SHARED_BYTES = 64 * 1024, 99 * 1024


def _start(
    nest: LoopNest,
    name: str,
    operands: Sequence[Reference],
    counters: Sequence[str],
    most_lanes: int = 4,
) -> Draft:
    """Starts a draft whose axes have the names that the epilogue's parameters will have."""
    axes = [next(iter(index.axes), Axis(1)) for index in nest.position]
    order = LoopOrder(nest, axes[-1])
    order.lanes = min(order.lanes, most_lanes)
    draft = Draft(nest, order, name, [each.buffer for each in operands])
    draft.code.axes = dict(zip(axes, counters, strict=True))
    draft.tune("VEC", [draft.widest_lanes()])
    return draft


def _finish(draft: Draft, topic: str, opening: str, counters: Sequence[str]) -> Source:
    parameters = "".join(f"Index {name}, " for name in counters)
    draft.code.line(opening)
    with draft.code.block(f"    [&]({parameters}Lanes<f32, VEC> sums) {{", "});"):
        sums = "sums" if draft.order.vector in draft.nest.kept else "sums.of[0]"
        draft.code.bind(scalars.make("product", "f32", axes=draft.nest.kept), sums)
        draft.code.store(draft.stores)
    return draft.finish(topic)


def _pointer(draft: Draft, operand: Reference) -> str:
    name = draft.names[operand.buffer]
    return name if operand.offset == 0 else f"{name} + {draft.code.size(operand.offset)}"


# ---- Matrix products ----


def matmul(
    result: Tensor, card: Card, a: Reference, b: Reference, bias: Reference | None = None
) -> Product | None:
    """Offers a template, unless the library is sure to win."""

    def element(sums: Scalar, at: Position) -> Scalar:
        if bias is None:
            return sums
        position = broadcast_position(bias, at)
        return sums + load(bias.buffer, address(position, bias.strides) + bias.offset)

    terms, outputs = hint(a.shape[-1]), hint(result.numel)
    is_exact = result.dtype == torch.float32 and not allows_tf32("matmul")
    tiled = Product(
        result, element, partial(_write_matmul, a=a, b=b, is_exact=is_exact), outputs * terms
    )
    if not has_libraries.get():
        return tiled
    # Which side wins depends on the sizes, and a wrong choice can cost a factor of ten.
    if unknowns_in(result.numel * a.shape[-1]):
        return None
    # The library has instructions for 16 bits and TF32 that are twice as fast as the tiled
    # template's, and splits a long sum over blocks where there are few results.
    if outputs * terms > SMALL_WORK and not is_exact:
        is_large = card.has_wgmma and outputs >= _FEWEST_HOPPER_RESULTS
        if not (is_large and _suits_tma(a) and _suits_tma(b)):
            return None
        write = partial(_write_hopper_matmul, a=a, b=b)
        return Product(result, element, write, outputs * terms, needs_epilogue=True)
    if terms > 1024 and (outputs < 2**16 or min(map(hint, result.shape[-2:])) < 16):
        return None
    return tiled


def _suits_tma(x: Reference) -> bool:
    """Tells whether it is a 16-bit matrix whose rows, or columns, start every 16 bytes."""
    numbers = *x.shape, *x.strides, x.offset
    if len(x.shape) != 2 or x.buffer.dtype.itemsize != 2 or any(map(unknowns_in, numbers)):
        return False
    (_, width), (pitch, step) = _as_stored(x)[1:3]
    return step == 1 and hint(pitch) >= hint(width) and divides(8, pitch, x.offset)


def _as_stored(x: Reference) -> Reference:
    """Returns the matrix, or its transpose if the columns are what lies together."""
    return x if x.strides[1] == 1 else x._replace(shape=x.shape[::-1], strides=x.strides[::-1])


def _write_hopper_matmul(nest: LoopNest, a: Reference, b: Reference) -> Source:
    counters = ["row", "column"]
    draft = _start(nest, "matmul", (), counters, most_lanes=8)
    for name, operand, is_k_major in ("a", a, a.strides[1] == 1), ("b", b, b.strides[1] != 1):
        draft.matrices.append(stored := _as_stored(operand))
        draft.declare("in", f"{name}[{stored.shape[0]}, {stored.shape[1]}]: Elem strided")
        draft.declare("let", f"{name.upper()}_IS_K_MAJOR = {int(is_k_major)}")
    for name, size in zip(("ROWS", "TERMS", "COLS"), (*a.shape, b.shape[1]), strict=True):
        draft.declare("let", f"{name} = {size}")
    draft.own_parameters += ["const auto& a_map", "const auto& b_map", "i64 down", "i64 across"]
    opening = "hopper::multiply(a_map, b_map, down, across,"
    return _finish(draft, "hopper_matmul", opening, counters)


def _write_matmul(nest: LoopNest, a: Reference, b: Reference, is_exact: bool) -> Source:
    counters = ["batch", "row", "column"]
    draft = _start(nest, "matmul", (a, b), counters[-len(a.shape) :])
    size = draft.code.size
    batch, rows, terms, columns = product(a.shape[:-2]), *a.shape[-2:], b.shape[-1]

    def tiles(side: int) -> int:
        return hint(batch) * math.ceil(hint(rows) / side) * math.ceil(hint(columns) / side)

    fitting = [
        side
        for side in (128, 64)
        if tiles(side) >= _FEWEST_TILES and 2 * min(hint(rows), hint(columns)) > side
    ]
    work = hint(product([batch, rows, terms, columns]))
    sides = [*fitting, 32][:2]
    three_tf32 = "SM == 90 && TILE >= 64 ? 3 : SM >= 80 ? 1 : 0"
    methods: list[int | str] = [three_tf32, 0] if is_exact else ["SM >= 80 ? 2 : 0"]
    if work > _MOST_TUNED_WORK:
        sides, methods = sides[:1], methods[:1]
    elif work > _MOST_PLAIN_WORK:
        sides = [sides[0], 64]
    elif is_exact:
        methods = [0]
    # The largest tile does not fit in the shared memory of earlier cards.
    draft.tune("TILE", ["SM >= 80 ? 128 : 64" if side == 128 else side for side in sides])
    draft.tune("METHOD", methods)
    draft.tune("THREADS", ["TILE == 128 ? 256 : 128"], on_cpu=1)
    draft.declare("let", "DEPTH = TILE == 128 ? 16 : 32")
    grid = f"{size(batch)} * ceil_div({size(rows)}, TILE) * ceil_div({size(columns)}, TILE)"
    shared = "4 * TILE * max(METHOD == 3 || DEPTH == 32 ? 192 : 80, TILE + 8)"
    for name, operand, axes in (("a", a, (-2, -1)), ("b", b, (-1, -2))):
        (length, _), (step, term_step) = ([each[axis] for axis in axes] for each in operand[1:3])
        batch_step = operand.strides[0] if len(operand.shape) == 3 else 0
        by_rows = term_step == 1 or step != 1
        run, unit, other = (terms, term_step, step) if by_rows else (length, step, term_step)
        steps = run, other, batch_step, operand.offset
        lanes = next(n for n in (4, 2, 1) if n == 1 or (unit == 1 and divides(n, *steps)))
        vec = f"{name.upper()}_VEC"
        draft.declare("let", f"{vec} = alignment({lanes}, {draft.names[operand.buffer]})")
        fields = ", ".join(
            [_pointer(draft, operand), *map(size, (length, batch_step, step, term_step))]
        )
        layout = f"{C_TYPES[operand.buffer.dtype]}, {vec}, {str(by_rows).lower()}, Index"
        draft.code.line(f"const Operand<{layout}> {name}{{{fields}}};")
    occupancy = "METHOD == 3 && TILE == 64 ? 3 : 1"
    draft.declare("launch", f"grid({grid}) block(THREADS) shared({shared}) occupancy({occupancy})")
    opening = f"Matmul<Method(METHOD), TILE, DEPTH, THREADS, VEC, Index>::run(a, b, {size(terms)},"
    return _finish(draft, "matmul", opening, counters)


# ---- Convolutions ----


class Filters(NamedTuple):
    """Holds the weights' shape, and then the settings of `aten.convolution`."""

    shape: Shape
    stride: Sequence[int]
    padding: Sequence[int]
    dilation: Sequence[int]
    is_transposed: bool
    output_padding: Sequence[int]
    groups: int

    @property
    def channels(self) -> tuple[int, int]:
        """Counts the inputs and the outputs of one group."""
        pair = hint(self.shape[0]) // self.groups, hint(self.shape[1])
        return pair if self.is_transposed else pair[::-1]

    @property
    def axes(self) -> list[tuple[int, ...]]:
        """Lists taps, stride, padding and dilation for depth, height and width."""
        settings = self.stride, self.padding, self.dilation
        given = [
            (taps, *(each[axis % len(each)] for each in settings))
            for axis, taps in enumerate(self.shape[2:])
        ]
        return [(1, 1, 0, 1)] * (3 - len(given)) + given

    @property
    def suits_template(self) -> bool:
        if not all(isinstance(size, int) for size in self.shape):
            return False
        inputs, (taps, stride, _, dilation) = self.channels[0], self.axes[-1]
        # An output of a transposed filter meets only one tap in each stride.
        skipped = math.prod(each[1] for each in self.axes) if self.is_transposed else 1
        return (
            inputs <= (_MOST_TRANSPOSED_INPUTS if self.is_transposed else _MOST_INPUTS)
            and inputs * math.prod(self.shape[2:]) <= _MOST_WEIGHTS * min(skipped, 4)
            and (taps - 1) * dilation + 8 * stride <= _MOST_SPAN
        )

    def prefers_channels_last(self, x: Tensor) -> bool:
        """Tells whether cuDNN would transpose for its tensor cores, which a kernel can fuse."""
        inputs, outputs = self.channels
        fills_tiles = inputs >= 16 and outputs >= 64
        if (
            x.dtype.itemsize == 2
        ):  # Tensor cores are twice as fast at these, and the template is not.
            fills_tiles |= inputs * hint(product(self.shape[2:])) >= 128 and outputs >= 32
        is_direct = self.suits_template and (self.is_transposed or not fills_tiles)
        if is_direct or self.groups != 1 or len(self.shape) < 4:
            return False
        if not has_libraries.get() or (x.dtype == torch.float32 and not allows_tf32("conv")):
            return False
        # A filter of one tap is a matrix product in any layout.
        is_wanted = product(self.shape[2:]) != 1 or _comes_channels_last(x)
        return is_wanted and divides(8, *self.shape[:2])


def _comes_channels_last(x: Tensor) -> bool:
    """Tells whether the nearest stored tensor of its size, among its sources, lies so."""
    while x.buffer is None and x.inputs:
        x = max(x.inputs, key=lambda each: hint(each.numel))
    return x.buffer is not None and len(x.shape) > 3 and x.buffer.strides[1] == 1


def convolution(
    result: Tensor, x: Reference, weight: Reference, filters: Filters
) -> Product | None:
    """Offers the direct template, if the filters suit it."""
    if not filters.suits_template:
        return None
    work = hint(result.numel) * filters.channels[0] * math.prod(filters.shape[2:])
    write = partial(_write_convolution, result=result, x=x, weight=weight, filters=filters)
    return Product(result, lambda sums, _: sums, write, work)


def _write_convolution(
    nest: LoopNest, result: Tensor, x: Reference, weight: Reference, filters: Filters
) -> Source:
    rank, counters = len(x.shape) - 2, ["image", "channel", "z", "y", "x"]
    draft = _start(nest, "convolution", (x, weight), counters[:2] + counters[-rank:])
    code, size = draft.code, draft.code.size
    (inputs, outputs), taps = filters.channels, math.prod(filters.shape[2:])
    volumes = [[1] * (3 - rank) + list(each.shape[2:]) for each in (x, result)]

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
    lines = size(product([x.shape[0], *volumes[1][:2]]))
    strips = f"ceil_div({lines} * ceil_div({size(volumes[1][2])}, PIXELS), THREADS)"
    grid = f"{strips} * {filters.groups} * ceil_div({outputs}, CHANNELS)"
    shared = f"4 * CHANNELS * ({inputs * taps} + THREADS * PIXELS) + 16"
    draft.declare("launch", f"grid({grid}) block(THREADS) shared({shared})")

    transposed = ", true" if filters.is_transposed else ""
    for name, settings in zip(("Depth", "Height", "Width"), filters.axes, strict=True):
        code.line(f"using {name} = Filter<{', '.join(map(str, settings))}{transposed}>;")
    code.line(
        f"const Convolution<Depth, Height, Width, {filters.groups}, {inputs}, {outputs}, CHANNELS, "
        "PIXELS, THREADS, VEC, Index>"
    )
    extents = (f"{{{', '.join(map(size, volume))}}}" for volume in volumes)
    code.line(f"    convolution{{{size(x.shape[0])}, {', '.join(extents)}}};")
    first, second = ("input", "output") if filters.is_transposed else ("output", "input")
    filter_of = f"(group * {inputs if filters.is_transposed else outputs} + {first})"
    for name, operand, parameters, leading in (
        ("pixel", x, counters, counters[:2]),
        ("weight", weight, ["group", "output", "input", *counters[2:]], [filter_of, second]),
    ):
        pairs = zip([*leading, *counters[-rank:]], operand.strides, strict=True)
        offset = " + ".join(at if step == 1 else f"{at} * {size(step)}" for at, step in pairs)
        with code.block(
            f"const auto {name} = [&]({', '.join(f'Index {p}' for p in parameters)}) {{", "};"
        ):
            code.line(f"return read({_pointer(draft, operand)} + ({offset}));")
    return _finish(draft, "convolution", "convolution.run(pixel, weight,", counters)
