"""Writes the templates for elementwise work, reductions and scans, with their search spaces."""

import math
from collections.abc import Iterator, Sequence

from warpfit._codegen import staging
from warpfit._codegen.indices import Axis, Index
from warpfit._codegen.loop_nests import LoopNest
from warpfit._codegen.loop_order import LoopOrder
from warpfit._codegen.scalars import Scalar
from warpfit._codegen.sizes import at_most, divides, hint, unknowns_in
from warpfit._codegen.sources import Draft, Source

# About as many threads as fill a large GPU, and as many blocks as keep it evenly busy.
_FULL_THREADS, _FULL_BLOCKS = 2**17, 2048
# Below this many elements a kernel takes as long as its launch, and a search would find nothing.
_FEWEST_TUNED = 2**18
_SECTOR_BYTES = 32
# A choice should still do when a short length has grown to this.
_USUAL_LENGTH = 256


def write(nest: LoopNest) -> Source:
    """Returns the template that runs the nest."""
    draft = Draft(nest, LoopOrder(nest))
    if nest.is_scan:
        return _scan(draft)
    return _Reduction(draft).source() if nest.reduced else _elementwise(draft)


def ceil_pow2(number: float) -> int:
    """Rounds up to a power of two."""
    return 1 << max(math.ceil(number) - 1, 0).bit_length()


def _is_tuned(order: LoopOrder) -> bool:
    elements = order.count(order.sizes)
    moved = sum(each.weight for each in order.accesses) // 8
    return bool(unknowns_in(elements)) or max(hint(elements), moved) >= _FEWEST_TUNED


def _choose_lanes(draft: Draft) -> int:
    """Declares VEC, and returns its default."""
    order, widest = draft.order, draft.widest_lanes()
    if order.favours_lanes:
        draft.tune("VEC", [widest])
        return order.lanes
    draft.tune("VEC", ["alignment(1, out0)", widest][: 1 + _is_tuned(order)])
    return 1


def _elementwise(draft: Draft) -> Source:
    order, code = draft.order, draft.code
    lanes, count = _choose_lanes(draft), order.count(order.kept)
    if loads := staging.loads_to_stage(draft):
        return staging.write(draft, loads)
    has_loop = any(each.op == "fold" for each in draft.nest.scalars())
    packs = 1 if has_loop or hint(count) < 8 * _FULL_THREADS * lanes else 2 if lanes > 2 else 4
    if order.crossing is not None and lanes > 2:
        packs = 1  # Its gathers already keep several loads in flight.
    draft.tune("PACKS", [packs, 1, 2, 4] if _is_tuned(order) else [1], on_cpu=1024)
    draft.tune("THREADS", [256 if hint(count) >= _FULL_THREADS * lanes else 128], on_cpu=1)
    if order.crossing is None:
        blocks = f"ceil_div({code.size(count)}, THREADS * PACKS * VEC)"
        draft.declare("launch", f"grid({blocks}) block(THREADS)")
        flat, axes = code.flat_name(order.kept, "at"), order.kept
        loop = f"for_elements<THREADS, PACKS, VEC, Index>({code.size(count)}, [&](Index {flat}) {{"
    else:
        loop, flat, axes = _tiles(draft, order.crossing, lanes)
    with code.block(loop, "});"):
        code.counters(flat, axes)
        code.store(draft.stores)
    return draft.finish("loops")


def _tiles(draft: Draft, crossing: Axis, lanes: int) -> tuple[str, str, list[Axis]]:
    """Returns the opening of the loop's body, its counter, and the axes that this runs through."""
    order, code, vector = draft.order, draft.code, draft.order.vector
    axes = [axis for axis in order.kept if axis not in (crossing, vector)]
    rows, columns = order.sizes[crossing], order.sizes[vector]
    width = min(ceil_pow2(hint(columns) / lanes), 8 if lanes > 2 else 16)
    draft.declare("let", f"ROWS = clamp(THREADS / {width}, 1, {ceil_pow2(hint(rows))})")
    draft.declare("let", "RUN = min(THREADS / ROWS, VEC == 1 ? 8 : 4)")
    down, across, sheets = map(code.size, (rows, columns, order.count(axes)))
    tiles = f"ceil_div({down}, ROWS) * ceil_div({across}, THREADS / ROWS * PACKS * VEC)"
    draft.declare("launch", f"grid({sheets} * {tiles}) block(THREADS)")

    flat, store = code.flat_name(axes, "sheet"), max(draft.stores, key=lambda s: s.buffer.bytes)
    parameters = f"Index {flat}, Index {code.axes[crossing]}"
    sector = _SECTOR_BYTES // store.buffer.dtype.itemsize
    is_turned = order.is_packed(store.address) and at_most(sector, columns)
    with code.block(f"const auto skew = [&]({parameters}) {{", "};"):
        if is_turned and not divides(sector, columns):
            code.counters(flat, axes)
            code.line(f"return ({code.index(store.address - Index.of(vector))}) % {sector};")
        else:
            code.line("return 0;")
    code.line(f"for_tiles<THREADS, PACKS, VEC, ROWS, RUN, Index>({down}, {across}, skew,")
    return f"    [&]({parameters}, Index {code.axes[vector]}) {{", flat, axes


def _form_teams(draft: Draft, is_split: bool) -> tuple[str, str]:
    """Gives each team its row. Returns the launch's number of blocks, and its `block`."""
    order, code, is_along = draft.order, draft.code, draft.order.is_along_rows
    rows, terms = (code.size(order.count(x)) for x in (order.kept, order.reduced))
    direction, parts = "kAlongRows" if is_along else "kAcrossRows", "PARTS" if is_split else 1
    code.line(
        f"const Team<{direction}, VEC, MEMBERS, TEAMS, {parts}, Index> team({rows}, {terms});"
    )
    code.counters("team.row", order.kept)
    if is_along:
        return f"ceil_div({rows}, TEAMS)", "block(MEMBERS, TEAMS)"
    return f"ceil_div({rows}, TEAMS * VEC)", "block(TEAMS, MEMBERS)"


def _reducer(reduction: Scalar) -> str:
    return f"{reduction.detail}<{reduction.kind}>"


def _scan(draft: Draft) -> Source:
    """Gives a row to up to a warp, or else to one thread beside those of its neighbours."""
    order, code, lanes = draft.order, draft.code, _choose_lanes(draft)
    steps = hint(order.count(order.reduced)) / lanes
    draft.tune("MEMBERS", [min(ceil_pow2(steps), 32) if order.is_along_rows else 1], on_cpu=1)
    draft.tune("TEAMS", ["128 / MEMBERS"], on_cpu=1)
    blocks, block = _form_teams(draft, is_split=False)
    draft.declare("launch", f"grid({blocks}) {block}")
    reductions = {each: code.fresh("earlier") for each in draft.nest.scalars() if each.op == "scan"}
    for reduction, earlier in reductions.items():
        code.line(f"Lanes<{_reducer(reduction)}, VEC> {earlier};")
    flat = code.flat_name(order.reduced, "at")
    with code.block(f"team.in_step([&](Index {flat}, bool is_own) {{", "});"):
        code.counters(flat, order.reduced)
        for reduction, earlier in reductions.items():
            term = code.value(reduction.args[0])
            code.define(reduction, "total", f"team.running({earlier}, {term})")
        code.line("if (!is_own) return;")
        code.store(draft.stores)
    return draft.finish("team")


class _Reduction:
    """Has a team pass over its row once for each round of reductions, and once more to store."""

    def __init__(self, draft: Draft) -> None:
        self._draft, self._code, self._order = draft, draft.code, draft.order
        self._rows = self._order.count(self._order.kept)
        self._terms = self._order.count(self._order.reduced)
        self._is_along = self._order.is_along_rows
        self._reductions = [each for each in draft.nest.scalars() if each.op == "reduce"]
        self._passes = max((each.passes for each in self._reductions), default=0)
        reduced = set(self._order.reduced)
        self._of_terms = [each for each in draft.stores if each.address.axes & reduced]
        self._has_last_pass = any(each.value.passes == self._passes for each in self._of_terms)

    def source(self) -> Source:
        draft, code = self._draft, self._code
        is_split = self._declare_space()
        blocks, block = _form_teams(draft, is_split)
        for done in range(self._passes):
            self._pass(done, is_split)
        if self._has_last_pass:
            self._sweep([], self._passes)
        if of_rows := [each for each in draft.stores if each not in self._of_terms]:
            with code.block("if (team.leads()) {"):
                code.store(of_rows)

        if not is_split:
            draft.declare("launch", f"grid({blocks}) {block}")
            return draft.finish("team")
        for stage in range(self._passes + 1):
            parts = ", PARTS" if stage < self._passes or self._has_last_pass else ""
            draft.declare("launch", f"{draft.name}_{stage} grid({blocks}{parts}) {block}")
        return draft.finish("team", self._passes + 1)

    def _declare_space(self) -> bool:
        """Returns whether blocks share rows, which they do where there are too few to go round."""
        draft, lanes = self._draft, _choose_lanes(self._draft)
        rows = hint(self._rows) / (1 if self._is_along else lanes)
        steps = hint(self._terms, _USUAL_LENGTH) / (lanes if self._is_along else 1)
        # Eight teams side by side read whole lines, and make four times as many blocks as 32 do.
        teams = 1 if self._is_along else min(ceil_pow2(rows), 32 if rows >= 2**14 else 8)
        # Several passes want rows that end soon, so that they are still in the cache.
        is_reread = self._passes + self._has_last_pass > 1
        wanted = max(_FULL_THREADS / 2 / rows, steps / (8 if self._is_along or is_reread else 1e9))
        most = (1024 if is_reread else 512) // teams
        members = min(ceil_pow2(wanted), ceil_pow2(steps / 2), most)
        if self._is_along:  # Fewer than 8 would not use whole lines of memory.
            members = max(members, min(ceil_pow2(steps), 8))
        parts = 1
        if rows / teams < _FULL_BLOCKS / 4 and steps / members >= 16 and self._passes:
            members = min(members, (256 if self._is_along else 512) // teams)
            # Each block of a later launch reads all the parts of its rows.
            blocks = _FULL_BLOCKS if self._is_along else _FULL_BLOCKS / 4
            parts = min(ceil_pow2(blocks * teams / rows), ceil_pow2(steps / members / 8))
            parts = min(parts, 4 * members)
        is_tuned = _is_tuned(self._order)
        rivals = [members * 2, members // 2, members // 4] if is_tuned and parts == 1 else []
        draft.tune("MEMBERS", [members, *(n for n in rivals if 0 < n * teams <= 1024)], on_cpu=1)
        draft.tune("TEAMS", [f"max(128 / MEMBERS, {teams})"], on_cpu=1)
        if parts > 1:
            draft.tune("PARTS", [parts, *([parts * 2, max(parts // 2, 2)] * is_tuned)], on_cpu=4)
        return parts > 1

    def _pass(self, done: int, is_split: bool) -> None:
        code = self._code
        reductions = [each for each in self._reductions if each.passes == done + 1]
        if is_split:
            totals = []
            with code.block(f"if constexpr (STAGE == {done}) {{"):
                for each, share in zip(reductions, self._sweep(reductions, done), strict=True):
                    workspace = self._workspace()
                    code.line(f"team.publish({share}, {workspace});")
                    totals.append(f"team.template collect<{_reducer(each)}>({workspace})")
                code.line("return;")
        else:
            totals = [f"team.merged({share})" for share in self._sweep(reductions, done)]
        for reduction, total in zip(reductions, totals, strict=True):
            code.define(reduction, "total", total)

    def _workspace(self) -> str:
        name = self._code.fresh("parts")
        self._draft.workspaces.append(name)
        self._draft.declare("workspace", f"{name}[6, PARTS, {self._code.size(self._rows)}]: i32")
        return name

    def _sweep(self, reductions: Sequence[Scalar], done: int) -> list[str]:
        """Writes one loop over the row. Returns the names of this thread's partial results."""
        code = self._code
        stores = [each for each in self._of_terms if each.value.passes == done]
        wanted = [*(term for each in reductions for term in each.args), *(s.value for s in stores)]
        for each in dict.fromkeys(self._of_row(wanted, set())):
            code.value(each, named=True)
        shares = [code.fresh("share") for _ in reductions]
        for reduction, share in zip(reductions, shares, strict=True):
            code.line(f"Lanes<{_reducer(reduction)}, VEC> {share};")
        flat = code.flat_name(self._order.reduced, "at")
        with code.block(f"team.each([&](Index {flat}) {{", "});"):
            code.counters(flat, self._order.reduced)
            for reduction, share in zip(reductions, shares, strict=True):
                code.line(f"add({share}, {', '.join(map(code.value, reduction.args))});")
            if stores:
                code.line("if (!team.live) return;")
            code.store(stores)
        return shares

    def _of_row(self, scalars: Sequence[Scalar], seen: set[Scalar]) -> Iterator[Scalar]:
        """Yields what they need that is the same for the whole row, and is always read."""
        for each in scalars:
            if each not in seen:
                seen.add(each)
                if each.axes.isdisjoint(self._order.reduced):
                    yield each
                elif each.op in ("call", "infix"):
                    yield from self._of_row(each.args, seen)
