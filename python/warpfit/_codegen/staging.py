"""Writes the template for large elementwise work whose inputs cross its results in memory."""

from collections.abc import Iterable, Iterator

from warpfit._codegen.indices import Index
from warpfit._codegen.loop_order import Access, LoopOrder
from warpfit._codegen.scalars import C_TYPES, Scalar
from warpfit._codegen.sizes import divides, hint
from warpfit._codegen.sources import Draft, Source

# Tensors that fit the L2 lose little when each warp takes only sectors of them.
FEWEST_ELEMENTS = 2**23
_LINE_BYTES, _PACK_BYTES = 128, 16
_MOST_STAGES = 2  # of 16 KiB each


def loads_to_stage(draft: Draft) -> list[Scalar]:
    """Returns the loads that are worth a pass through shared memory."""
    order = draft.order
    if order.crossing is None or hint(order.count(order.kept)) < FEWEST_ELEMENTS:
        return []
    heaviest = max(each.weight for each in order.accesses)
    loads = [
        each
        for each in dict.fromkeys(_unconditional_loads(store.value for store in draft.stores))
        if _crosses(each, order) and 4 * Access(each.detail, each.indices[0]).weight >= heaviest
    ]
    fills_tiles = min(hint(order.sizes[order.crossing]), hint(order.sizes[order.vector])) >= 64
    return loads if fills_tiles and len(loads) <= _MOST_STAGES else []


def write(draft: Draft, loads: list[Scalar]) -> Source:
    """Returns the template that stages these loads."""
    order, code = draft.order, draft.code
    assert order.crossing is not None
    axes = [axis for axis in order.kept if axis not in (order.crossing, order.vector)]
    rows, columns = (code.size(order.sizes[axis]) for axis in (order.crossing, order.vector))
    widest = max(each.detail.dtype.itemsize for each in loads)
    # Rows of the results may start inside a sector, which a long run pays for less often.
    draft.tune("COLUMNS", [128, 64] if hint(order.sizes[order.vector]) >= 128 else [64])
    draft.declare("let", f"ROWS = {_LINE_BYTES // widest * 128} / COLUMNS")
    draft.tune("THREADS", [256, 128], on_cpu=1)
    tiles = f"ceil_div({rows}, ROWS) * ceil_div({columns}, COLUMNS)"
    code.line("using Tile = StagedTile<THREADS, ROWS, COLUMNS, Index>;")
    code.line(f"const Tile tile({rows}, {columns});")
    sheet = code.flat_name(axes, "sheet")
    if axes:
        code.line(f"const Index {sheet} = tile.sheet();")
        code.counters(sheet, axes)
    for place, load in enumerate(loads):
        _stage(draft, load, place)
    draft.declare("launch", f"grid({code.size(order.count(axes))} * {tiles}) block(THREADS)")

    row, column = code.axes[order.crossing], code.axes[order.vector]
    with code.block(f"tile.each<VEC>([&](Index {row}, Index {column}) {{", "});"):
        for place, load in enumerate(loads):
            code.define(load, "x", f"tile.read<VEC>(stage{place}, {row}, {column})")
        code.store(draft.stores)
    return draft.finish("staged")


def _stage(draft: Draft, load: Scalar, place: int) -> None:
    order, code = draft.order, draft.code
    assert order.crossing is not None
    name, dtype, (index,) = draft.names[load.detail], load.detail.dtype, load.indices
    step = index.step(order.vector)
    start = index - Index.of(order.crossing) - Index.of(order.vector) * step
    others = [each for atom, each in start.terms if atom not in order.dropped]
    run = _PACK_BYTES // dtype.itemsize
    while not divides(run, order.sizes[order.crossing], step, start.offset, *others):
        run //= 2
    draft.tune(f"RUN{place}", [f"alignment({run}, {name})"])
    code.line(f"__shared__ Tile::Stage<{C_TYPES[dtype]}> stage{place};")
    pointer = code.pointer(name, start)
    code.line(f"tile.load<RUN{place}>(stage{place}, {pointer}, {code.size(step)});")


def _crosses(load: Scalar, order: LoopOrder) -> bool:
    """Tells whether it reads a matrix of floats that is dense down the tile's columns."""
    assert order.crossing is not None
    (index,) = load.indices
    is_affine = all(atom in order.sizes or atom in order.dropped for atom, _ in index.terms)
    is_dense = index.step(order.crossing) == 1 and index.step(order.vector) != 0
    return is_affine and is_dense and load.detail.dtype.is_floating_point


def _unconditional_loads(scalars: Iterable[Scalar]) -> Iterator[Scalar]:
    """Leaves out those of a padding or a window, which may lie outside their tensors."""
    waiting = list(dict.fromkeys(scalars))
    for each in waiting:
        if each.op == "load":
            yield each
        elif each.op in ("call", "infix"):
            waiting += [operand for operand in each.args if operand not in waiting]
