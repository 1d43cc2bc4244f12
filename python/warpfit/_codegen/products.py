"""Writes templates for the matrix products that may beat the library's.

- A tiled product is tried for f32 without TF32, which it splits into two TF32 numbers with no loss
  of accuracy, and for 16 bits and TF32 up to 2^27 multiplications.
- Hopper's GEMM is tried for larger 16-bit products that have an epilogue.

At the first call a template is timed against the library and the epilogue's own kernel. Where
nothing is timed and no verdict is stored, it takes products of up to 2^27 multiplications.
"""

import math
from collections.abc import Sequence
from functools import partial

import torch

from warpfit._codegen import scalars
from warpfit._codegen.calls import has_libraries
from warpfit._codegen.indices import Axis, Position, address
from warpfit._codegen.loop_nests import LoopNest, Product
from warpfit._codegen.loop_order import LoopOrder
from warpfit._codegen.scalars import C_TYPES, Scalar
from warpfit._codegen.sizes import divides, hint, product, unknowns_in
from warpfit._codegen.sources import Draft, Source
from warpfit._codegen.tensors import Reference, Tensor, broadcast_position, load
from warpfit._compat.cards import CPU, Card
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
_FEWEST_TILES = 120


def has_tensor_cores(card: Card) -> bool:
    """Tells whether a template may count on those of Ampere, and on its shared memory."""
    # An exported plan must also fit a T4, and a CPU only emulates them.
    return has_libraries.get() and card.multiplies_bf16 and card != CPU


def start_draft(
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


def with_epilogue(draft: Draft, topic: str, opening: str, counters: Sequence[str]) -> Source:
    """Ends the draft with a call that begins with `opening`, and whose last argument stores."""
    parameters = "".join(f"Index {name}, " for name in counters)
    draft.code.line(opening)
    with draft.code.block(f"    [&]({parameters}Lanes<f32, VEC> sums) {{", "});"):
        sums = "sums" if draft.order.vector in draft.nest.kept else "sums.of[0]"
        draft.code.bind(scalars.make("product", "f32", axes=draft.nest.kept), sums)
        draft.code.store(draft.stores)
    return draft.finish(topic)


def pointer(draft: Draft, operand: Reference) -> str:
    """Spells the address of the operand's first element."""
    name = draft.names[operand.buffer]
    return name if operand.offset == 0 else f"{name} + {draft.code.size(operand.offset)}"


def address_of(draft: Draft, operand: Reference, position: Sequence[str]) -> str:
    """Spells the address at these counters of the operand's first axes."""
    pairs = zip(position, operand.strides, strict=False)
    terms = (at if step == 1 else f"{at} * {draft.code.size(step)}" for at, step in pairs)
    return f"{pointer(draft, operand)} + ({' + '.join(terms)})"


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
    draft = start_draft(nest, "matmul", (), counters, most_lanes=8)
    for name, operand, is_k_major in ("a", a, a.strides[1] == 1), ("b", b, b.strides[1] != 1):
        draft.matrices.append(stored := _as_stored(operand))
        draft.declare("in", f"{name}[{stored.shape[0]}, {stored.shape[1]}]: Elem strided")
        draft.declare("let", f"{name.upper()}_IS_K_MAJOR = {int(is_k_major)}")
    for name, size in zip(("ROWS", "TERMS", "COLS"), (*a.shape, b.shape[1]), strict=True):
        draft.declare("let", f"{name} = {size}")
    draft.own_parameters += ["const auto& a_map", "const auto& b_map", "i64 down", "i64 across"]
    opening = "hopper::multiply(a_map, b_map, down, across,"
    return with_epilogue(draft, "hopper_matmul", opening, counters)


def _write_matmul(nest: LoopNest, a: Reference, b: Reference, is_exact: bool) -> Source:
    counters = ["batch", "row", "column"]
    draft = start_draft(nest, "matmul", (a, b), counters[-len(a.shape) :])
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
            [pointer(draft, operand), *map(size, (length, batch_step, step, term_step))]
        )
        layout = f"{C_TYPES[operand.buffer.dtype]}, {vec}, {str(by_rows).lower()}, Index"
        draft.code.line(f"const Operand<{layout}> {name}{{{fields}}};")
    occupancy = "METHOD == 3 && TILE == 64 ? 3 : 1"
    draft.declare("launch", f"grid({grid}) block(THREADS) shared({shared}) occupancy({occupancy})")
    opening = f"Matmul<Method(METHOD), TILE, DEPTH, THREADS, VEC, Index>::run(a, b, {size(terms)},"
    return with_epilogue(draft, "matmul", opening, counters)
