"""Gives linear layers their steps, for one row or for thousands, and on every card."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from sympy import And, Not
from torch import Tensor

from warpfit._export.macros import Macro, by_rows
from warpfit._export.plan import ON_HOPPER, SM, Plan, View
from warpfit._ops.activation import function_of
from warpfit._ops.matvec import MOST_ROWS, MOST_WEIGHTS, SAMPLES
from warpfit._ops.quantized import Weight4Bit

_SUFFIXES = ("", "2", "3")
_MATVEC_BLOCK = 64


def linear(
    x: Tensor,
    weights: Sequence[Tensor],
    biases: Sequence[Tensor | None],
    residual: Tensor | None = None,
    *,
    decodes: bool = False,
    norm: Sequence[Any] | None = None,
    gate: Sequence[str] | None = None,
) -> Any:
    """Traces a Linear node. With `decodes`, its weights are stored ones."""
    if gate is not None and residual is not None:
        return residual + linear(x, weights, biases, decodes=decodes, norm=norm, gate=gate)
    weight, eps, offset, rounding = norm or (None, 0.0, 0.0, None)
    job = _Linear(
        decodes,
        None if gate is None else function_of(*gate),
        None if norm is None else (float(eps), float(offset), rounding == "before_weight"),
    )
    absent = [None] * (MOST_WEIGHTS - len(weights))
    addend = None if residual is None else residual.reshape(-1, residual.shape[-1]).contiguous()
    dense_biases = [None if each is None else each.contiguous() for each in biases]
    rows = by_rows(x.reshape(-1, x.shape[-1]))
    (y,) = job(rows, addend, weight, *map(by_rows, weights), *absent, *dense_biases, *absent)
    y = y.view(*x.shape[:-1], y.shape[-1])
    is_whole = gate is not None or len(weights) == 1
    return y if is_whole else y.split_with_sizes([len(each) for each in weights], -1)


@dataclass(frozen=True)
class _Linear(Macro):
    is_stored: bool  # The decoding kernels read their weights while the last step still runs.
    function: int | None  # of the gate
    norm: tuple[float, float, bool] | None  # eps, the offset, and whether it rounds first

    def results(self, x: Tensor, _: Any, __: Any, *rest: Tensor | None) -> list[Tensor]:
        width = sum(each.shape[0] for each in rest[:MOST_WEIGHTS] if each is not None)
        return [x.new_empty(x.shape[0], width if self.function is None else width // 2)]

    def emit(self, plan: Plan, results: Sequence[View], x: View, *operands: Any) -> None:
        (y,), (residual, norm_weight, *rest) = results, operands
        pairs = [pair for pair in zip(rest, rest[MOST_WEIGHTS:], strict=False) if pair[0]]
        shared = {"y": y, "residual": residual, "GATED": self.function is not None}
        shared |= {"FUNCTION": self.function}
        for suffix, (weight, bias) in zip(_SUFFIXES, pairs, strict=False):
            shared |= {f"weight{suffix}": weight, f"bias{suffix}": bias}
        eps, offset, rounds_first = self.norm or (None, None, None)
        norming = {"NORM": self.norm is not None, "norm_weight": norm_weight}
        norming |= {"eps": eps, "offset": offset}

        left = sympy.true
        if self.is_stored:
            left = sympy.Gt(x.shape[0], MOST_ROWS)
            plan.launch("matvec", Not(left), x=x, **shared, **norming)
        normed = x if self.norm is None else plan.scratch(x.dtype, *x.shape)
        heights = [weight.shape[0] for weight, _ in pairs]
        has_halves = self.function is None or heights[1:] in ([], heights[:1])
        tensors = [normed, y, residual, *itertools.chain(*pairs)]
        is_usual = all(each.suits_tensor_cores for each in tensors if each is not None)
        is_usual &= has_halves and all(height % 8 == 0 for height in heights)
        if self.is_stored and is_usual:
            fits = And(ON_HOPPER, sympy.Le(x.shape[0], SAMPLES[-1]))
            if self.norm is not None:  # Unlike rms_norm, it lets the product start early.
                plan.launch("_prologue", And(left, fits), x=x, normed=normed, **norming)
            for low, high in itertools.pairwise((MOST_ROWS, *SAMPLES)):
                when = And(ON_HOPPER, sympy.Gt(x.shape[0], low), sympy.Le(x.shape[0], high))
                plan.launch("_skinny_gemm", when, SAMPLES=high, x=normed, **shared)
            left = And(left, Not(fits))
        if self.norm is not None:
            settings = {"eps": eps, "offset": offset, "ROUND_FIRST": rounds_first}
            plan.launch("rms_norm", left, x=x, weight=norm_weight, y=normed, **settings)
        if self.function is None:
            _side_by_side(plan, left, normed, pairs, y, residual)
        else:
            self._gated(plan, left, normed, pairs, y, is_usual)

    def _gated(self, plan: Plan, when: Any, x: View, pairs: Any, y: View, is_usual: bool) -> None:
        rows, width = y.shape
        if is_usual and not any(bias for _, bias in pairs):
            halves = [weight for weight, _ in pairs]
            if len(halves) == 1:
                halves = [halves[0].narrowed(0, first, width) for first in (0, width)]
            named = dict(zip(("gate_weight", "up_weight"), halves, strict=True))
            plan.launch(
                "_gemm_glu", And(when, ON_HOPPER), x=x, y=y, **named, FUNCTION=self.function
            )
            when = And(when, Not(ON_HOPPER))
        both = plan.scratch(y.dtype, rows, 2 * width)
        _side_by_side(plan, when, x, pairs, both, None)
        gate, up = (both.narrowed(1, first, width) for first in (0, width))
        plan.launch("glu", when, gate=gate, up=up, y=y, FUNCTION=self.function)


def _side_by_side(plan: Plan, when: Any, x: View, pairs: Any, y: View, addend: View | None) -> None:
    """Gives each weight's product its columns of y."""
    first = 0
    for weight, bias in pairs:
        part = y.narrowed(1, first, weight.shape[0])
        args, left = {"x": x, "weight": weight, "y": part, "bias": bias, "addend": addend}, when
        if all(each.suits_tensor_cores for each in args.values() if each is not None):
            plan.launch("_gemm", And(when, ON_HOPPER), **args)
            plan.launch("_linear_mma", And(when, Not(ON_HOPPER), SM > 0), **args)
            left = And(when, sympy.Eq(SM, 0))
        plan.launch("_linear", left, **args)
        first += weight.shape[0]


def quantized_linear(x: Tensor, weight: Weight4Bit, bias: Tensor | None) -> Tensor:
    """Traces a product with weights in 4 bits, which stay so in the plan."""
    stored = weight.codes, weight.table, weight.absmax, *weight.nested
    job = _QuantizedLinear(weight.shape[0], weight.block)
    (y,) = job(by_rows(x.reshape(-1, x.shape[-1])), bias, *stored)
    return y.view(*x.shape[:-1], weight.shape[0])


@dataclass(frozen=True)
class _QuantizedLinear(Macro):
    height: int
    block: int

    def results(self, x: Tensor, *_: Any) -> list[Tensor]:
        return [x.new_empty(x.shape[0], self.height)]

    def emit(self, plan: Plan, results: Sequence[View], x: View, *operands: Any) -> None:
        (y,), (bias, codes, table, absmax, *nested) = results, operands
        (rows, width), left = x.shape, sympy.true
        shared = dict(zip(("absmax_table", "absmax_scales", "absmax_offset"), nested, strict=False))
        shared["table"] = table
        is_stored = bias is None or plan.buffers[bias.buffer]["role"] == "weight"
        if self.block == _MATVEC_BLOCK and width % 2 == 0 and is_stored:
            left, packed = sympy.Gt(rows, MOST_ROWS), codes.as_dense(self.height, width // 2)
            args = {"x": x, "y": y, "bias": bias, "codes": packed, "absmax": absmax}
            plan.launch("_matvec_4bit", Not(left), **args, **shared)
        dense = plan.scratch(x.dtype, self.height * width)
        shared["absmax_codes" if absmax.dtype is torch.uint8 else "absmax"] = absmax
        plan.launch("_expand_4bit", left, y=dense, BLOCK=self.block, codes=codes, **shared)
        _side_by_side(plan, left, x, [(dense.as_dense(self.height, width), bias)], y, None)
