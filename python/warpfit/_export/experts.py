"""Gives mixtures of experts their steps: the choice, the sort by expert, and grouped products."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch import Tensor

from warpfit._compat.tensors import KERNEL_DTYPES
from warpfit._export.macros import Macro, by_rows
from warpfit._export.plan import ON_HOPPER, Plan, View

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
    offsets, places, tokens, _ = _Sort(len(up[0]))(choices.long().contiguous(), scores.contiguous())
    (inner,) = grouped(x.contiguous(), *up, offsets, tokens)
    (outer,) = grouped(activation(inner).contiguous(), *down, offsets, None)
    return (outer[places] * scores[..., None]).sum(1).to(x.dtype)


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

    def results(self, choices: Tensor, _: Tensor) -> list[Tensor]:
        pairs = choices.numel()
        # Each expert that is chosen may have one block that is not full.
        rows = _BLOCK_ROWS * (pairs // _BLOCK_ROWS + torch.sym_min(pairs, self.experts))
        shapes = (self.experts + 1,), choices.shape, (rows,)
        counts = [choices.new_empty(shape, dtype=torch.int32) for shape in shapes]
        return [*counts, choices.new_empty(rows, dtype=torch.float32)]

    def emit(self, plan: Plan, results: Sequence[View], choices: View, scores: View) -> None:
        made = dict(zip(("offsets", "places", "tokens", "row_scores"), results, strict=True))
        plan.launch("_sort_by_expert", choices=choices, scores=scores, **made)


@dataclass(frozen=True)
class _Grouped(Macro):
    is_transposed: bool

    def results(self, x: Tensor, weight: Tensor, _: Any, __: Any, tokens: Any) -> list[Tensor]:
        rows = (x if tokens is None else tokens).shape[0]
        return [x.new_empty(rows, weight.shape[2 if self.is_transposed else 1])]

    def emit(self, plan: Plan, results: Sequence[View], *operands: Any) -> None:
        args = dict(zip(("x", "weight", "bias", "offsets", "tokens"), operands, strict=True))
        args |= {"y": results[0], "TRANSPOSED": self.is_transposed}
        is_usual = all(args[name].suits_tensor_cores for name in ("x", "weight", "y"))
        on_hopper = ON_HOPPER if is_usual else sympy.false
        plan.launch("_grouped_gemm", on_hopper, **args)
        plan.launch("_grouped_mma", sympy.Not(on_hopper), **args)
