"""Finds the lines of Hopper's GEMM and attention on any machine, though short runs call neither."""

import json
import math
import multiprocessing
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import torch
from torch import Tensor

from warpfit._compile import store
from warpfit._core import runtime
from warpfit._ops import attention, contests, experts_decoding, hopper_attention
from warpfit._tools.prewarm.listener import Line
from warpfit._tools.prewarm.ranges import rows_of_gemm

_Values = dict[str, Any]


def lines_on_hopper(hear: Callable[[], set[Line]]) -> set[Line]:
    """Returns what `hear`, which runs a model on the CPU, would find on Hopper by either route.

    It runs in a process of its own, since Hopper has other programs and no guard tells them apart.
    """
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        heard = pool.submit(_as_hopper, hear).result()
    return {each for line in heard for each in _where_it_serves(line)}


def _as_hopper(hear: Callable[[], set[Line]]) -> set[Line]:
    vars(store).update(load=lambda _: [], save=lambda *_: None)
    vars(contests).update(DEVICE_TYPES=("cpu",), FEWEST_FLOPS=0, is_won=_take_both_routes)
    vars(attention).update(flash_supports=_suit_templates)
    vars(experts_decoding).update(DEVICE_TYPES=("cpu",))
    return hear()


def _take_both_routes(kind: contests.Kind, _: float, stage: contests.Stage, **__: bool) -> bool:
    if kind.template == "_attention":  # Its library needs a GPU, and calls no template.
        return True
    stage(torch.device("cpu")).rehearse(runtime.builtin)
    return False


def _suit_templates(query: Tensor, _: Tensor, value: Tensor) -> bool:
    return contests.are_open(query) and query.shape[3] == value.shape[3] in hopper_attention.WIDTHS


def _where_it_serves(line: Line) -> Iterator[Line]:
    """Yields a Hopper template's line for the sizes that have work enough, and any other whole."""
    if not line.template.startswith(("_gemm", "_attention")):
        yield line
        return
    values = {name: json.loads(value) for name, value in line.values}
    rows = rows_of_gemm(line)
    for sizes in _attention_sizes(values) if rows is None else _gemm_sizes(values, rows):
        spelled = ((name, json.dumps(value)) for name, value in (values | sizes).items())
        yield Line(line.template, tuple(spelled))


def _gemm_sizes(values: _Values, rows: str) -> Iterator[_Values]:
    widths = (values[name] for name in values.keys() & {"rows", "depth", "cols"} - {rows})
    # Idle padding is left out, so a product may have fewer rows than the smallest batch.
    low, high = math.ceil(contests.FEWEST_FLOPS / (2 * math.prod(widths))), values[rows][1]
    if low <= high:
        yield {rows: [low, high]}


def _attention_sizes(values: _Values) -> Iterator[_Values]:
    batch, (least, most) = values["batch"][1], values["tokens"]
    heads, groups = values["HEADS"], values["GROUPS"]
    fewest_scores = contests.FEWEST_FLOPS / (7 * heads * values["DIM"])
    if (low := math.ceil(math.sqrt(fewest_scores / batch))) > most:
        return
    dense = {"tokens": [max(low, least), most]}
    # A padded or packed batch is one row of samples.
    row = {"batch": 1, "tokens": [math.ceil(math.sqrt(fewest_scores)), batch * most]}
    for sizes in dense, row | {"HAS_OFFSETS": 1, "bounds": [2, batch + 1]}:
        if "SHARES" in values:  # Their number is compiled in, and falls as the tokens grow.
            shares = (n for n in range(groups, heads + 1, groups) if heads % n == 0)
            yield from (sizes | {"SHARES": n} for n in shares)
        else:
            yield sizes
