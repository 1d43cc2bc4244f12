"""Writes the template that is tried in place of PyTorch's memory-efficient attention.

It takes f32 without gradients or dropout, with heads of up to 128 whose width is a multiple of 4.
"""

import math
from functools import partial
from typing import NamedTuple

import torch

from warpfit._codegen.loop_nests import LoopNest, Product
from warpfit._codegen.products import (
    address_of,
    has_tensor_cores,
    start_draft,
    with_epilogue,
)
from warpfit._codegen.scalars import constant
from warpfit._codegen.sizes import divides, hint, product
from warpfit._codegen.sources import Source
from warpfit._codegen.tensors import Reference, Tensor
from warpfit._compat.cards import Card

# With wider heads, a block would not fit every card's shared memory.
_WIDEST_HEAD = 128


class Settings(NamedTuple):
    """Holds a call's operands, as [batch, heads, tokens, width or keys], and its options."""

    q: Reference
    k: Reference
    v: Reference
    bias: Reference | None
    is_causal: bool
    scale: float | None


def attention(result: Tensor, card: Card, call: Settings) -> Product | None:
    """Offers the template, if the operands suit it."""
    q, k, v, bias, *_ = call
    is_f32 = all(each.buffer.dtype == torch.float32 for each in (q, k, v, bias) if each)
    if not (has_tensor_cores(card) and is_f32 and all(map(_has_packed_rows, (q, k, v)))):
        return None
    # The library has its own errors for what disagrees, and its own result without keys.
    scores = (*q.shape[:3], k.shape[2])
    agrees = k.shape == (*q.shape[:2], v.shape[2], q.shape[3]) and v.shape[:2] == q.shape[:2]
    if not agrees or (bias and bias.shape != scores) or not hint(k.shape[2]):
        return None
    work = hint(product(scores)) * (q.shape[3] + v.shape[3])
    return Product(result, lambda sums, _: sums, partial(_write, call=call), work)


def _has_packed_rows(x: Reference) -> bool:
    width, steps = x.shape[3], [step for n, step in zip(x.shape, x.strides, strict=True) if n != 1]
    is_narrow = isinstance(width, int) and 0 < width <= _WIDEST_HEAD
    return is_narrow and x.strides[3] == 1 and divides(4, width, x.offset, *steps[:-1])


def _write(nest: LoopNest, call: Settings) -> Source:
    q, k, v, bias, is_causal, scale = call
    counters = ["sample", "head", "token", "column"]
    draft = start_draft(nest, "attention", [each for each in (q, k, v, bias) if each], counters)
    code, size = draft.code, draft.code.size
    (batch, heads, tokens, dim), (*_, keys, value_dim) = q.shape, v.shape

    names = dict.fromkeys(draft.names[each.buffer] for each in (q, k, v))
    draft.declare("require", f"aligned(4, {', '.join(names)})")
    draft.tune("WARPS", [4, 8])
    draft.declare("let", "KEYS = 8 * WARPS")
    pitch, value_pitch = 16 * math.ceil(dim / 16) | 16, 32 * math.ceil(value_dim / 32) + 4
    words = f"(16 * WARPS + KEYS) * {pitch} + KEYS * {value_pitch}"
    draft.declare("let", f"SHARED_BYTES = 4 * ({words})")
    grid = f"{size(product([batch, heads]))} * ceil_div({size(tokens)}, 16 * WARPS)"
    flags = "block(32 * WARPS) shared(SHARED_BYTES) occupancy(12 / WARPS)"
    draft.declare("launch", f"grid({grid}) {flags}")

    kind = f"Attention<{dim}, {value_dim}, {str(is_causal).lower()}, WARPS, KEYS, VEC, Index>"
    factor = constant(dim**-0.5 if scale is None else scale, "f32").detail
    fields = ", ".join([*map(size, (heads, tokens, keys)), factor])
    code.line(f"const {kind} attention{{{fields}}};")
    parameters = ", ".join(f"Index {each}" for each in counters[:3])
    for name, operand in zip("qkv", (q, k, v), strict=True):
        with code.block(f"const auto {name} = [&]({parameters}) {{", "};"):
            code.line(f"return {address_of(draft, operand, counters[:3])};")
    with code.block(f"const auto bias = [&]({parameters}, Index column) {{", "};"):
        code.line(f"return read({address_of(draft, bias, counters)});" if bias else "return 0.f;")
    return with_epilogue(draft, "attention", "attention.run(q, k, v, bias,", counters)
