"""Each op's arithmetic in plain PyTorch, under the signature that it has in `warpfit.ops`."""

import itertools
from collections.abc import Callable, Sequence
from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional

Rounding = Literal["before_weight", "after_weight"]
Approximation = Literal["none", "tanh"]


def _widened(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def rms_norm(
    x: Tensor,
    weight: Tensor | None = None,
    eps: float = 1e-6,
    *,
    offset: float = 0.0,
    rounding: Rounding = "before_weight",
) -> Tensor:
    wide = _widened(x)
    normed = wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + eps)
    if weight is None:
        return normed.to(x.dtype)
    if rounding == "before_weight":
        return (weight + offset if offset else weight) * normed.to(x.dtype)
    return (normed * (_widened(weight) + offset)).to(x.dtype)


def add_rms_norm(
    x: Tensor,
    residual: Tensor,
    weight: Tensor | None = None,
    eps: float = 1e-6,
    *,
    offset: float = 0.0,
    rounding: Rounding = "before_weight",
) -> tuple[Tensor, Tensor]:
    total = x + residual
    return rms_norm(total, weight, eps, offset=offset, rounding=rounding), total


def rms_norm_add(
    x: Tensor,
    residual: Tensor,
    weight: Tensor | None = None,
    eps: float = 1e-6,
    *,
    offset: float = 0.0,
    rounding: Rounding = "before_weight",
) -> Tensor:
    return residual + rms_norm(x, weight, eps, offset=offset, rounding=rounding)


def gated_rms_norm(x: Tensor, gate: Tensor, weight: Tensor, eps: float = 1e-6) -> Tensor:
    return (rms_norm(x, weight, eps) * silu(_widened(gate))).to(x.dtype)


def layer_norm(
    x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5
) -> Tensor:
    wide = _widened(x)
    scale, shift = (None if t is None else t.to(wide.dtype) for t in (weight, bias))
    return functional.layer_norm(wide, x.shape[-1:], scale, shift, eps).to(x.dtype)


def rotate_half(x: Tensor) -> Tensor:
    half = x.shape[-1] // 2
    return torch.cat((-x[..., half:], x[..., :half]), dim=-1)


def rotary(x: Tensor, cos: Tensor, sin: Tensor, unsqueeze_dim: int = 1) -> Tensor:
    cos, sin = (t if t.dim() == 3 else t[None] for t in (cos, sin))
    width = cos.shape[-1]
    head = x[..., :width]
    turned = head * cos.unsqueeze(unsqueeze_dim) + rotate_half(head) * sin.unsqueeze(unsqueeze_dim)
    return turned if width == x.shape[-1] else torch.cat((turned, x[..., width:]), dim=-1)


def rope(
    q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, unsqueeze_dim: int = 1
) -> tuple[Tensor, Tensor]:
    return rotary(q, cos, sin, unsqueeze_dim), rotary(k, cos, sin, unsqueeze_dim)


def rms_norm_rotary(
    x: Tensor,
    weight: Tensor | None,
    cos: Tensor,
    sin: Tensor,
    eps: float = 1e-6,
    *,
    offset: float = 0.0,
    rounding: Rounding = "before_weight",
    unsqueeze_dim: int = 1,
) -> Tensor:
    normed = rms_norm(x, weight, eps, offset=offset, rounding=rounding)
    return rotary(normed, cos, sin, unsqueeze_dim)


def silu(x: Tensor) -> Tensor:
    return functional.silu(x)


def gelu(x: Tensor, approximate: Approximation = "none") -> Tensor:
    return functional.gelu(x, approximate=approximate)


def swiglu(gate: Tensor, up: Tensor | None = None) -> Tensor:
    if up is None:
        gate, up = gate.chunk(2, dim=-1)
    return silu(gate) * up


def geglu(gate: Tensor, up: Tensor | None = None, approximate: Approximation = "none") -> Tensor:
    if up is None:
        gate, up = gate.chunk(2, dim=-1)
    return gelu(gate, approximate) * up


def softmax(x: Tensor, dim: int = -1, dtype: torch.dtype | None = None) -> Tensor:
    return functional.softmax(x, dim, dtype=dtype)


def cross_entropy(
    logits: Tensor,
    labels: Tensor,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    scale: float = 1.0,
    softcap: float | None = None,
) -> Tensor:
    if scale != 1.0:
        logits = logits * scale
    if softcap is not None:
        logits = torch.tanh(logits / softcap) * softcap
    loss = functional.cross_entropy(
        _widened(logits).reshape(-1, logits.shape[-1]),
        labels.reshape(-1),
        ignore_index=ignore_index,
        reduction=reduction,
        label_smoothing=label_smoothing,
    )
    return loss.view(labels.shape) if reduction == "none" else loss


def band(shape: Sequence[int], window: int | None, device: torch.device) -> Tensor:
    """Which keys each query sees, as a dense mask."""
    causal = torch.ones(shape, dtype=torch.bool, device=device).tril()
    return causal if window is None else causal.triu(1 - window)


def causal_attention(
    query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None
) -> Tensor:
    length, groups = query.shape[2], query.shape[1] // key.shape[1]
    key, value = (_widened(x).repeat_interleave(groups, 1) for x in (key, value))
    sees = band((length, length), window, query.device)
    scores = (_widened(query) @ key.mT * scale).masked_fill(~sees, -torch.inf)
    return (scores.softmax(-1) @ value).transpose(1, 2).to(query.dtype)


def _each_sequence(
    rule: Callable[..., tuple[Tensor, Tensor]], offsets: Tensor, initial: Tensor | None, *xs: Tensor
) -> tuple[Tensor, Tensor]:
    results = [
        rule(*(x[:, begin:end] for x in xs), initial=None if initial is None else initial[i, None])
        for i, (begin, end) in enumerate(itertools.pairwise(offsets.tolist()))
    ]
    return torch.cat([y for y, _ in results], 1), torch.cat([final for _, final in results])


def causal_conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    offsets: Tensor | None = None,
    initial: Tensor | None = None,
    *,
    activated: bool = True,
) -> tuple[Tensor, Tensor]:
    def rule(x: Tensor, initial: Tensor | None) -> tuple[Tensor, Tensor]:
        (batch, length, channels), width = x.shape, weight.shape[1]
        history = x.new_zeros(batch, width - 1, channels) if initial is None else initial
        inputs = torch.cat((history, x), 1)
        wide = _widened(inputs)
        terms = torch.stack([wide[:, tap : tap + length] * weight[:, tap] for tap in range(width)])
        sums = terms.sum(0) if bias is None else terms.sum(0) + bias
        return (silu(sums) if activated else sums).to(x.dtype), inputs[:, length:]

    return rule(x, initial) if offsets is None else _each_sequence(rule, offsets, initial, x)


def delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    offsets: Tensor | None = None,
    initial: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    if offsets is not None:
        return _each_sequence(delta_rule, offsets, initial, q, k, v, g, beta)
    (batch, length, heads, value_dim), key_dim = v.shape, k.shape[-1]
    q, k = (_widened(x).repeat_interleave(heads // x.shape[2], 2)[..., None] for x in (q, k))
    q, k = (x * torch.rsqrt(x.square().sum(-2, keepdim=True) + 1e-6) for x in (q, k))
    state = k.new_zeros(batch, heads, key_dim, value_dim) if initial is None else initial
    outputs = [v[:, :0]]
    for t in range(length):
        state = state * g[:, t, :, None, None].exp()
        news = (v[:, t] - (state * k[:, t]).sum(-2)) * beta[:, t, :, None]
        state = state + k[:, t] * news[:, :, None]
        outputs.append(((state * q[:, t]).sum(-2) * key_dim**-0.5).to(v.dtype)[:, None])
    return torch.cat(outputs, 1), state
