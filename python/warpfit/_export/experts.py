"""Gives mixtures of experts their steps: the choice, the sort by expert, and grouped products."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch import Tensor

from warpfit._compat.tensors import KERNEL_DTYPES
from warpfit._export.macros import Macro, by_rows
from warpfit._export.plan import ON_HOPPER, SM, Plan, View
from warpfit._ops.experts_decoding import suits_kernels
from warpfit._ops.gate import Gate
from warpfit._ops.matvec import MOST_ROWS

_BLOCK_ROWS = 64

Projection = tuple[Tensor, Tensor | None]  # the experts' stacked weights, and their biases


def topk(x: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Any:
    """Traces ATen's operator of this name."""
    if x.dtype not in KERNEL_DTYPES or not isinstance(k, int) or not x.dim() or not k:
        return NotImplemented
    moved = x.movedim(dim, -1)
    found = _TopK(k, largest)(by_rows(moved.reshape(-1, moved.shape[-1])))
    return tuple(each.view(*moved.shape[:-1], k).movedim(-1, dim) for each in found)


def mixture(
    x: Tensor,
    routing: tuple[Tensor, Tensor],
    projections: tuple[Projection, Projection],
    activation: Callable[[Tensor], Tensor],
    is_transposed: bool,
) -> Tensor:
    """Traces the sum of each token's chosen experts, weighted by their scores."""
    (choices, scores), (up, down), grouped = routing, projections, _Grouped(is_transposed)
    x, choices, scores = x.contiguous(), choices.long().contiguous(), scores.contiguous()
    if isinstance(activation, Gate) and suits_kernels(
        x, choices, up, down, activation, is_transposed
    ):
        sort = _Sort(len(up[0]), skips_few=True)(choices, scores)[:3]
        return _GatedMixture(activation)(x, choices, scores, *sort, *up, *down)[0]
    offsets, places, tokens, _ = _Sort(len(up[0]))(choices, scores)
    (inner,) = grouped(x, *up, offsets, tokens)
    (outer,) = grouped(activation(inner).contiguous(), *down, offsets, None)
    return (outer[places] * scores[..., None]).sum(1).to(x.dtype)


def _are_few(choices: View) -> Any:
    """Returns the condition under which the decoding kernels run."""
    return sympy.And(SM >= 80, sympy.Le(choices.shape[0], MOST_ROWS))


@dataclass(frozen=True)
class _TopK(Macro):
    k: int
    largest: bool

    def results(self, x: Tensor) -> list[Tensor]:
        return [x.new_empty(x.shape[0], self.k, dtype=each) for each in (x.dtype, torch.int64)]

    def emit(self, plan: Plan, results: Sequence[View], x: View) -> None:
        values, places = results
        plan.launch("_top_k", K=self.k, LARGEST=self.largest, x=x, values=values, places=places)


@dataclass(frozen=True)
class _Sort(Macro):
    experts: int
    skips_few: bool = False

    def results(self, choices: Tensor, _: Tensor) -> list[Tensor]:
        pairs = choices.numel()
        # Each expert that is chosen may have one block that is not full.
        rows = _BLOCK_ROWS * (pairs // _BLOCK_ROWS + torch.sym_min(pairs, self.experts))
        shapes = (self.experts + 1,), choices.shape, (rows,)
        counts = [choices.new_empty(shape, dtype=torch.int32) for shape in shapes]
        return [*counts, choices.new_empty(rows, dtype=torch.float32)]

    def emit(self, plan: Plan, results: Sequence[View], choices: View, scores: View) -> None:
        made = dict(zip(("offsets", "places", "tokens", "row_scores"), results, strict=True))
        when = sympy.Not(_are_few(choices)) if self.skips_few else sympy.true
        plan.launch("_sort_by_expert", when, choices=choices, scores=scores, **made)


@dataclass(frozen=True)
class _Grouped(Macro):
    is_transposed: bool

    def results(self, x: Tensor, weight: Tensor, _: Any, __: Any, tokens: Any) -> list[Tensor]:
        rows = (x if tokens is None else tokens).shape[0]
        return [x.new_empty(rows, weight.shape[2 if self.is_transposed else 1])]

    def emit(self, plan: Plan, results: Sequence[View], *operands: Any) -> None:
        _grouped(plan, sympy.true, self.is_transposed, *results, *operands)


@dataclass(frozen=True)
class _GatedMixture(Macro):
    """Has kernels that read each chosen expert once, for the few tokens of a decoding step."""

    gate: Gate

    def results(self, x: Tensor, *_: Any) -> list[Tensor]:
        return [x.new_empty(x.shape)]

    def emit(self, plan: Plan, results: Sequence[View], *operands: Any) -> None:
        (y,), (x, choices, scores, offsets, places, tokens, *weights) = results, operands
        up, up_bias, down, down_bias = weights
        function, clamp, limit, alpha, shift, is_transposed = self.gate
        gating: dict[str, float] = {"FUNCTION": function, "CLAMP": clamp}
        gating |= {"limit": float(limit), "alpha": float(alpha), "shift": float(shift)}
        (count, chosen), inner = choices.shape, down.shape[1 if is_transposed else 2]

        few, held = _are_few(choices), sympy.Min(count, MOST_ROWS)
        h = plan.scratch(x.dtype, held * chosen, held, inner)
        shared = {"TRANSPOSED": is_transposed, "K": chosen, "h": h}
        shared |= {"choices": choices, "scores": scores}
        plan.launch("_experts_up", few, x=x, weight=up, bias=up_bias, **shared, **gating)
        plan.launch("_experts_down", few, y=y, weight=down, bias=down_bias, **shared)

        many, widths = sympy.Not(few), (2 * inner, inner, y.shape[1])
        both, h, z = (plan.scratch(x.dtype, tokens.shape[0], width) for width in widths)
        _grouped(plan, many, is_transposed, both, x, up, up_bias, offsets, tokens)
        plan.launch(
            "_gate", many, h=h, both=both, offsets=offsets, INTERLEAVED=is_transposed, **gating
        )
        _grouped(plan, many, is_transposed, z, h, down, down_bias, offsets, None)
        plan.launch("_combine", many, z=z, places=places, y=y, scores=scores)


def _grouped(plan: Plan, when: Any, is_transposed: bool, *operands: Any) -> None:
    args = dict(zip(("y", "x", "weight", "bias", "offsets", "tokens"), operands, strict=True))
    is_usual = all(args[name].suits_tensor_cores for name in ("x", "weight", "y"))
    on_hopper = ON_HOPPER if is_usual else sympy.false
    args["TRANSPOSED"] = is_transposed
    plan.launch("_grouped_gemm", sympy.And(when, on_hopper), **args)
    plan.launch("_grouped_mma", sympy.And(when, sympy.Not(on_hopper)), **args)
