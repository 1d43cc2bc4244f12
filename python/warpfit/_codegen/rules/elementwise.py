"""Lowers the ops whose every element depends on the same element of their operands."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import sympy
import torch

from warpfit._codegen.rules.table import RULES, Result, rule
from warpfit._codegen.scalars import Kind, Scalar, call, constant, infix, kind_of, where
from warpfit._codegen.tensors import Tensor, Unsupported, as_stored, copied, filled, pointwise

Formula = Callable[..., Scalar]

exp, log, log1p, sqrt, rsqrt = (partial(call, f"{f}f") for f in "exp log log1p sqrt rsqrt".split())  # noqa: SIM905
sigmoid = partial(call, "sigmoid")
maximum, minimum, equal = partial(call, "maximum"), partial(call, "minimum"), partial(call, "equal")

_GELU_LINEAR = 2 * math.sqrt(2 / math.pi)
_GELU_CUBIC = _GELU_LINEAR * 0.044715


def absolute(x: Scalar) -> Scalar:
    return call("fabsf", x) if x.kind == "f32" else maximum(x, -x)


def _clamp(x: Scalar, low: Any, high: Any) -> Scalar:
    x = x if low is None else maximum(x, low)
    return x if high is None else minimum(x, high)


def _power(x: Any, exponent: Any) -> Scalar:
    if isinstance(exponent, Scalar) or not isinstance(x, Scalar):
        return call("powf", x, exponent)
    if exponent in (0.5, -0.5):
        return sqrt(x) if exponent > 0 else rsqrt(x)
    if exponent in (-1, -2):
        return 1.0 / _power(x, -exponent)
    if exponent in (2, 3, 4):
        return _power(x, exponent - 1) * x
    return x if exponent == 1 else call("powf", x, exponent)


def _divide(a: Any, b: Any, rounding: str | None = None) -> Scalar:
    if rounding == "floor":
        raise Unsupported("it rounds a quotient down")
    return infix("/", a, b) if rounding is None else call("truncf", a / b)


def _remainder(a: Any, b: Any) -> Scalar:
    rest = call("fmodf", a, b)
    return where(~equal(rest, 0) & ~equal(rest < 0, constant(b, "f32") < 0), rest + b, rest)


def _gelu_gate(x: Scalar, approximate: str) -> Scalar:
    if approximate == "tanh":  # (1 + tanh(u)) / 2 is sigmoid(2u).
        return sigmoid(x * (_GELU_LINEAR + _GELU_CUBIC * x * x))
    return 0.5 + 0.5 * call("erff", x * math.sqrt(0.5))


def _gelu_backward(grad: Scalar, x: Scalar, approximate: str) -> Scalar:
    gate = _gelu_gate(x, approximate)
    if approximate == "tanh":
        slope = gate * (1 - gate) * (_GELU_LINEAR + 3 * _GELU_CUBIC * x * x)
    else:
        slope = exp(-0.5 * x * x) * (2 * math.pi) ** -0.5
    return grad * (gate + x * slope)


def _elu(x: Scalar, alpha: float, scale: float = 1, input_scale: float = 1) -> Scalar:
    return where(x > 0, x * scale, call("expm1f", x * input_scale) * (alpha * scale))


def _softplus(x: Scalar, beta: float, threshold: float) -> Scalar:
    return where(x * beta > threshold, x, log1p(exp(x * beta)) / beta)


def _lerp(start: Scalar, end: Scalar, weight: Any) -> Scalar:
    weight, gap = constant(weight, "f32"), end - start
    return where(absolute(weight) < 0.5, start + weight * gap, end - gap * (1 - weight))


_OF_ANY_NUMBERS: dict[str, Formula] = {
    "add": lambda a, b, alpha: a + b * alpha,
    "sub": lambda a, b, alpha: a - b * alpha,
    "rsub": lambda a, b, alpha: b - a * alpha,
    "mul": lambda a, b: a * b,
    "neg": lambda x: -x,
    "abs": absolute,
    **dict.fromkeys(("sign", "sgn"), lambda x: (x > 0).widened(x.kind) - (x < 0)),
    "maximum": maximum,
    "minimum": minimum,
    "clamp": _clamp,
    "clamp_min": maximum,
    "clamp_max": minimum,
    "hardtanh": _clamp,
    "relu": lambda x: maximum(x, 0),
    "threshold": lambda x, threshold, value: where(x <= threshold, value, x),
    "threshold_backward": lambda grad, x, threshold: where(x <= threshold, 0, grad),
    "addcmul": lambda x, a, b, value: x + value * a * b,
    "bitwise_and": partial(infix, "&"),
    "bitwise_or": partial(infix, "|"),
    "bitwise_xor": partial(infix, "^"),
}

_SAME_NAME = (
    "sqrt rsqrt erf erfc floor ceil trunc exp exp2 expm1 lgamma log log2 log10 log1p sin cos tan "
    "asin acos atan sinh cosh tanh asinh acosh atanh atan2 hypot fmod fmin fmax copysign"
)
_OF_FLOATS: dict[str, Formula] = {
    **{name: partial(call, f"{name}f") for name in _SAME_NAME.split()},
    "round.default": partial(call, "rintf"),
    "div": _divide,
    "true_divide": _divide,
    "reciprocal": lambda x: 1.0 / x,
    "pow": _power,
    "lerp": _lerp,
    "addcdiv": lambda x, a, b, value: x + value * (a / b),
    "sigmoid": sigmoid,
    "silu": lambda x: x * sigmoid(x),
    "mish": partial(call, "mish"),
    "gelu": lambda x, approximate: x * _gelu_gate(x, approximate),
    "elu": _elu,
    "celu": lambda x, alpha: _elu(x, alpha, 1, 1 / alpha),
    "softplus": _softplus,
    **dict.fromkeys(("leaky_relu", "_prelu_kernel"), lambda x, slope: where(x > 0, x, x * slope)),
    "hardsigmoid": lambda x: _clamp(x + 3, 0, 6) * (1 / 6),
    "hardswish": lambda x: x * _clamp(x + 3, 0, 6) * (1 / 6),
    "gelu_backward": _gelu_backward,
    "sigmoid_backward": lambda grad, y: grad * (1 - y) * y,
    "tanh_backward": lambda grad, y: grad * (1 - y * y),
    "silu_backward": lambda grad, x: grad * sigmoid(x) * (1 + x * (1 - sigmoid(x))),
}

_COMPARISONS: dict[str, Formula] = {
    "eq": equal,
    "ne": lambda a, b: ~equal(a, b),
    "lt": lambda a, b: a < b,
    "le": lambda a, b: a <= b,
    "gt": lambda a, b: a > b,
    "ge": lambda a, b: a >= b,
    "isnan": lambda x: ~equal(x, x),
    "isinf": lambda x: equal(absolute(x.widened("f32")), math.inf),
}

_LOGICAL: dict[str, Formula] = {
    "logical_and": lambda a, b: a & b,
    "logical_or": lambda a, b: a | b,
    "logical_xor": lambda a, b: ~equal(a, b),
    "logical_not": lambda x: ~x,
}

# Their results jump at some values of their operands.
_STEPS = ("floor", "ceil", "trunc", "round.default", "fmod", "remainder", "threshold")


def _of_any_numbers(formula: Formula, out: Result, *args: Any) -> Tensor:
    kind: Kind = "f32" if out.dtype.is_floating_point else "i64"

    def promoted(value: Any, operand: Any) -> Any:
        if not isinstance(value, Scalar | sympy.Expr):
            return value
        # Among floats a single number keeps its digits. Integers wrap before the op.
        is_converted = kind == "i64" or (isinstance(operand, Tensor) and operand.shape)
        value = constant(value, kind)
        if is_converted and getattr(operand, "dtype", None) != out.dtype:
            return value.held_in(out.dtype).widened(kind)
        return value

    def element(*values: Any) -> Scalar:
        return formula(*map(promoted, values, args))

    if any(isinstance(each, complex) for each in args):
        raise Unsupported("it takes a complex number")
    # A refusal must come now, and not when an element is first asked for.
    element(*(constant(0, kind) if isinstance(x, Tensor) else x for x in args))
    return pointwise(element, *args, dtype=out.dtype)


def _of_floats(formula: Formula, out: Result, *args: Any) -> Tensor:
    if not out.dtype.is_floating_point:
        raise Unsupported("it is not covered for integers")
    return _of_any_numbers(formula, out, *args)


def _compared(formula: Formula, out: Result, *args: Any) -> Tensor:
    """Compares what PyTorch would have stored, since a value must equal its own saved copy."""
    stand_ins = [
        torch.empty((1,) * bool(x.shape), dtype=x.dtype, device="meta")
        if isinstance(x, Tensor)
        else (0 if isinstance(x, sympy.Expr) else x)
        for x in args
    ]
    common = torch.result_type(stand_ins[0], stand_ins[-1])
    common = torch.int64 if common == torch.bool else common

    def stored(value: Scalar, operand: Any) -> Scalar:
        if isinstance(operand, Tensor):
            value = value.held_in(operand.dtype)
        return constant(value, kind_of(common)).held_in(common)

    return pointwise(lambda *values: formula(*map(stored, values, args)), *args, dtype=out.dtype)


def _logical(formula: Formula, out: Result, *args: Any) -> Tensor:
    return _compared(lambda *values: formula(*(x.widened("bool") for x in values)), out, *args)


def _stepped(plain: Callable[..., Any], out: Result, *args: Any) -> Any:
    return plain(out, *(as_stored(x) if isinstance(x, Tensor) else x for x in args))


def _by_whole_number(formula: Formula, out: Result, x: Any, divisor: Any) -> Tensor:
    """Divides integers by a fixed number. Any other might be 0, which PyTorch reports."""
    is_signed = out.dtype.is_signed and not out.dtype.is_floating_point
    if not is_signed or type(divisor) is not int or not 0 < divisor <= torch.iinfo(out.dtype).max:
        raise Unsupported("it is covered only for signed integers and a fixed divisor above 0")
    return _of_any_numbers(formula, out, x, divisor)


rule("floor_divide")(partial(_by_whole_number, lambda a, b: a / b - (a < a / b * b)))


@rule("remainder")
def _any_remainder(out: Result, *args: Any) -> Tensor:
    if out.dtype.is_floating_point:
        return _of_floats(_remainder, out, *args)
    return _by_whole_number(partial(call, "modulo"), out, *args)


for _lower, _formulas in (
    (_of_any_numbers, _OF_ANY_NUMBERS),
    (_of_floats, _OF_FLOATS),
    (_compared, _COMPARISONS),
    (_logical, _LOGICAL),
):
    RULES.update({name: partial(_lower, formula) for name, formula in _formulas.items()})
RULES.update({name: partial(_stepped, RULES[name]) for name in _STEPS})


@rule("bitwise_not")
def _bitwise_not(out: Result, x: Tensor) -> Tensor:
    return pointwise(lambda v: ~v if v.kind == "bool" else -1 - v, x, dtype=out.dtype)


@rule("where.self")
def _where(out: Result, condition: Tensor, a: Any, b: Any) -> Tensor:
    def element(is_chosen: Scalar, *values: Any) -> Scalar:
        return where(is_chosen, *(constant(each, kind_of(out.dtype)) for each in values))

    return pointwise(element, condition, a, b, dtype=out.dtype)


rule("masked_fill")(lambda out, x, mask, value: _where(out, mask, value, x))


@rule("_to_copy", "prims.convert_element_type", "clone", "lift_fresh_copy")
def _cast(out: Result, x: Tensor, *_: Any) -> Tensor:
    if x.dtype == out.dtype:
        return copied(x)
    return pointwise(lambda v: v.held_in(x.dtype).held_in(out.dtype), x, dtype=out.dtype)


@rule("copy")
def _copy(out: Result, _: Tensor, source: Tensor, *__: Any) -> Tensor:
    zeros = filled(out.shape, 0, out.dtype)
    return pointwise(lambda _, value: value, zeros, _cast(out, source), dtype=out.dtype)
