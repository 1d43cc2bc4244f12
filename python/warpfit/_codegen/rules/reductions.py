"""Lowers reductions and scans, and the ops that are made of them: softmax and the norms."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from warpfit._codegen import tensors
from warpfit._codegen.calls import has_libraries
from warpfit._codegen.rules.elementwise import absolute, equal, exp, log, maximum, rsqrt, sqrt
from warpfit._codegen.rules.table import Result, rule
from warpfit._codegen.scalars import Scalar, call, constant, where
from warpfit._codegen.sizes import Size, divided, hint, product
from warpfit._codegen.tensors import Tensor, Unsupported, as_stored, pointwise, reduce, reshape

Axes = int | Sequence[int] | torch.dtype | None

# A row's scan is the work of one warp, so long ones must be many to fill a GPU.
_MOST_TERMS_OF_FEW_SCANS, _FEWEST_LONG_SCANS = 2048, 2048


def _axes(x: Tensor, axes: Axes) -> list[int]:
    """Lists the axes from 0 up. None or an empty list stands for all."""
    axes = None if isinstance(axes, torch.dtype) else axes  # An overload may have no axes.
    named = [axes] if isinstance(axes, int) else axes or range(len(x.shape))
    return sorted(axis % len(x.shape) for axis in named) if x.shape else []


def _count(x: Tensor, axes: Axes) -> Scalar:
    return constant(product(x.shape[axis] for axis in _axes(x, axes)), "f32")


def _reduced(name: str, x: Tensor, axes: Axes) -> Tensor:
    return reduce(x, _axes(x, axes), name)[0]


def _cast_first(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Does what a `dtype` argument does to the operand."""
    return x if x.dtype == dtype else pointwise(lambda v: v.held_in(dtype), x, dtype=dtype)


def _plain(name: str, out: Result, x: Tensor, axes: Axes = None, *_: Any) -> Tensor:
    return _reduced(name, _cast_first(x, out.dtype), axes)


def _of_truths(name: str, out: Result, *args: Any) -> Tensor:
    """Reduces as bool. Of uint8, `any` and `all` give uint8, but still only 0 or 1."""
    return _plain(name, out._replace(dtype=torch.bool), *args)


def _extreme(name: str, out: Result, x: Tensor, axis: Axes, _: bool) -> tuple[Tensor, Tensor]:
    # Most callers drop the positions, and the values alone are much cheaper.
    return _reduced(name, x, axis), reduce(as_stored(x), _axes(x, axis), f"Arg{name}")[1]


rule("sum", "prims.sum")(partial(_plain, "Sum"))
rule("prod")(partial(_plain, "Product"))
rule("amax", "max.default")(partial(_plain, "Max"))
rule("amin", "min.default")(partial(_plain, "Min"))
rule("any.default", "any.dim")(partial(_of_truths, "Max"))
rule("all.default", "all.dim")(partial(_of_truths, "Min"))
rule("max.dim")(partial(_extreme, "Max"))
rule("min.dim")(partial(_extreme, "Min"))
rule("argmax")(lambda *args: _extreme("Max", *args)[1])
rule("argmin")(lambda *args: _extreme("Min", *args)[1])


@rule("mean")
def _mean(out: Result, x: Tensor, axes: Axes = None, *_: Any) -> Tensor:
    return pointwise(lambda total: total / _count(x, axes), _plain("Sum", out, x, axes))


def _variance_and_mean(x: Tensor, axes: Axes, correction: Any = 0, *_: Any) -> Sequence[Tensor]:
    mean, squares = reduce(x, _axes(x, axes), "Moments")
    count = _count(x, axes)
    if correction != 0:
        count = maximum(count - (1 if correction is None else correction), 0)
    return pointwise(lambda total: total / count, squares), mean


@rule("std_mean.correction")
def _std_mean(out: Result, x: Tensor, axes: Axes, correction: Any, *_: Any) -> Sequence[Tensor]:
    variance, mean = _variance_and_mean(x, axes, correction)
    return pointwise(sqrt, variance), mean


rule("var_mean.correction")(lambda out, *args: _variance_and_mean(*args))
rule("var.correction", "prims.var")(lambda out, *args: _variance_and_mean(*args)[0])
rule("std.correction")(lambda *args: _std_mean(*args)[0])


@rule("linalg_vector_norm")
def _vector_norm(out: Result, x: Tensor, order: float, axes: Axes, *_: Any) -> Tensor:
    if not isinstance(order, int | float):
        raise Unsupported("its order varies")
    if order in (1, math.inf, -math.inf):
        name = "Sum" if order == 1 else "Max" if order > 0 else "Min"
        return _reduced(name, pointwise(absolute, x), axes)
    if order == 0:
        return _reduced("Sum", pointwise(lambda v: ~equal(v, 0), x), axes)
    if order == 2:
        return pointwise(sqrt, _reduced("Sum", pointwise(lambda v: v * v, x), axes))
    powers = pointwise(lambda v: call("powf", absolute(v), order), x)
    return pointwise(lambda total: call("powf", total, 1 / order), _reduced("Sum", powers, axes))


def _cumulative(name: str, out: Result, x: Tensor, axis: int, _: Any) -> Tensor:
    if not x.shape or x.shape[axis] == 1 or out.dtype == torch.bool:
        raise Unsupported("it has nothing to add up")
    terms = x.shape[axis]
    is_short = isinstance(terms, int) and terms <= _MOST_TERMS_OF_FEW_SCANS
    if has_libraries.get() and not is_short and hint(x.numel) // hint(terms) < _FEWEST_LONG_SCANS:
        raise Unsupported("it has few rows, which may be long")
    return tensors.scan(_cast_first(x, out.dtype), axis % len(x.shape), name)


rule("cumsum.default")(partial(_cumulative, "Sum"))
rule("cumprod.default")(partial(_cumulative, "Product"))


# ---- Softmax ----


def _exponentials(x: Tensor, axes: Axes) -> tuple[Tensor, Tensor]:
    """Returns the largest term, and the sum of e^(term - largest)."""
    x = x if x.dtype.is_floating_point else tensors.retyped(x, torch.float32)
    return reduce(x, _axes(x, axes), "Exponentials")


@rule("logsumexp")
def _logsumexp(out: Result, x: Tensor, axes: Axes, _: bool) -> Tensor:
    return pointwise(lambda most, total: most + log(total), *_exponentials(x, axes))


def _unless_infinite(most: Scalar, value: Scalar) -> Scalar:
    """Gives NaN for the whole row of an infinite term."""
    return where(equal(most, math.inf), math.nan, value)


def _probabilities(x: Tensor, axis: int) -> tuple[Tensor, Tensor]:
    """Returns the softmax, and the largest terms."""
    most, total = _exponentials(x, axis)
    share = pointwise(lambda m, t: _unless_infinite(m, 1.0 / t), most, total)
    return pointwise(lambda v, m, s: exp(v - m) * s, x, most, share), most


@rule("_softmax")
def _softmax(out: Result, x: Tensor, axis: int, _: bool) -> Tensor:
    return _probabilities(x, axis)[0]


@rule("_safe_softmax")
def _safe_softmax(out: Result, x: Tensor, axis: int, _: Any) -> Tensor:
    found = _probabilities(_cast_first(x, out.dtype), axis)
    return pointwise(lambda p, most: where(equal(most, -math.inf), 0, p), *found)


@rule("_log_softmax")
def _log_softmax(out: Result, x: Tensor, axis: int, _: bool) -> Tensor:
    most, total = _exponentials(x, axis)
    logarithm = pointwise(lambda m, t: _unless_infinite(m, log(t)), most, total)
    return pointwise(lambda v, m, excess: v - m - excess, x, most, logarithm)


@rule("_softmax_backward_data")
def _softmax_backward(out: Result, grad: Tensor, y: Tensor, axis: int, _: Any) -> Tensor:
    total = _reduced("Sum", pointwise(lambda g, p: g * p, grad, y), axis)
    return pointwise(lambda g, p, t: p * (g - t), grad, y, total)


@rule("_log_softmax_backward_data")
def _log_softmax_backward(out: Result, grad: Tensor, y: Tensor, axis: int, _: Any) -> Tensor:
    return pointwise(lambda g, p, t: g - exp(p) * t, grad, y, _reduced("Sum", grad, axis))


# ---- Norms ----


def _normalised(x: Tensor, statistics: Sequence[Tensor], eps: float) -> Sequence[Tensor]:
    """Returns the result, the mean and the scale, from the variance and the mean."""
    variance, mean = statistics
    scale = pointwise(lambda v: rsqrt(v + eps), variance)
    return pointwise(lambda v, m, s: (v - m) * s, x, mean, scale), mean, scale


def _affine(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    x = x if weight is None else pointwise(lambda v, w: v * w, x, weight)
    return x if bias is None else pointwise(lambda v, b: v + b, x, bias)


@rule("native_layer_norm")
def _layer_norm(
    out: Result, x: Tensor, row: Sequence[Size], weight: Any, bias: Any, eps: float
) -> Sequence[Tensor]:
    y, *kept = _normalised(x, _variance_and_mean(x, range(-len(row), 0)), eps)
    return _affine(y, weight, bias), *kept


@rule("_fused_rms_norm")
def _rms_norm(
    out: Result, x: Tensor, row: Sequence[Size], weight: Any, eps: float | None
) -> Sequence[Tensor]:
    if eps is None:
        raise Unsupported("its eps is left to PyTorch's release")
    axes = range(-len(row), 0)
    squares = _reduced("Sum", pointwise(lambda v: v * v, x), axes)
    scale = pointwise(lambda total: rsqrt(total / _count(x, axes) + eps), squares)
    return _affine(pointwise(lambda v, s: v * s, x, scale), weight, None), scale


@rule("native_group_norm")
def _group_norm(out: Result, x: Tensor, weight: Any, bias: Any, *rest: Any) -> Sequence[Tensor]:
    groups, eps = rest[-2:]
    if (members := divided(x.shape[1], groups)) is None:
        raise Unsupported("its number of channels varies")
    grouped = reshape(x, [x.shape[0], groups, members, *x.shape[2:]])
    y, *kept = _normalised(grouped, _variance_and_mean(grouped, range(2, len(grouped.shape))), eps)
    y = reshape(y, x.shape)
    return _affine(y, tensors.by_channel(weight, x), tensors.by_channel(bias, x)), *kept


def _batch_norm(x: Tensor, weight: Any, bias: Any, statistics: Any, eps: float) -> Sequence[Tensor]:
    y, *kept = _normalised(x, statistics, eps)
    return _affine(y, tensors.by_channel(weight, x), tensors.by_channel(bias, x)), *kept


def _all_but_channels(x: Tensor) -> list[int]:
    return [0, *range(2, len(x.shape))]


@rule("_native_batch_norm_legit_no_training")
def _frozen_batch_norm(out: Result, x: Tensor, *args: Any) -> Sequence[Tensor]:
    weight, bias, mean, variance, _, eps = args
    return _batch_norm(x, weight, bias, [tensors.by_channel(v, x) for v in (variance, mean)], eps)


@rule("_native_batch_norm_legit.no_stats")
def _unrecorded_batch_norm(out: Result, x: Tensor, *args: Any) -> Sequence[Tensor]:
    weight, bias, _, _, eps = args
    return _batch_norm(x, weight, bias, _variance_and_mean(x, _all_but_channels(x)), eps)


@rule("_native_batch_norm_legit_functional")
def _recorded_batch_norm(out: Result, x: Tensor, *args: Any) -> Sequence[Tensor]:
    weight, bias, running_mean, running_variance, is_training, momentum, eps = args
    if not is_training:
        raise Unsupported("it keeps statistics that it does not use")
    variance, mean = _variance_and_mean(x, _all_but_channels(x))
    count = _count(x, _all_but_channels(x))
    unbiased = pointwise(lambda v: v * (count / (count - 1)), variance)
    updated = [
        pointwise(lambda a, b: (1 - momentum) * a + momentum * b, old, reshape(new, old.shape))
        for old, new in ((running_mean, mean), (running_variance, unbiased))
    ]
    return *_batch_norm(x, weight, bias, (variance, mean), eps), *updated
