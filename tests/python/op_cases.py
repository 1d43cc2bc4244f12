"""The table of ops under test, and the one rule by which their results are judged."""

# A case to a line reads better than a wrapped one.
# ruff: noqa: E501

from collections.abc import Callable
from dataclasses import dataclass, field

import references
import torch
from torch.nn import functional

from warpfit import ops
from warpfit._ops.dora import scale_columns
from warpfit._ops.rms_norm import rms_norm_passing
from warpfit._ops.rope_interleaved import rotary_interleaved

_UNLISTED = {op.__name__: op for op in (rms_norm_passing, rotary_interleaved, scale_columns)}
DTYPES = [torch.float32, torch.float16, torch.bfloat16]


class Make:
    """Seeded inputs of one dtype on one device."""

    def __init__(self, dtype, device, seed=0):
        self.dtype, self.device = dtype, device
        self.generator = torch.Generator().manual_seed(seed)

    def fixed(self, *shape, dtype=None, scale=1.0, shift=0.0):
        values = torch.randn(shape, generator=self.generator) * scale + shift
        return values.to(self.device, dtype or self.dtype)

    def __call__(self, *shape, view=lambda x: x, **settings):
        return view(self.fixed(*shape, **settings)).requires_grad_()

    def shifted(self, *shape):
        """Starts one element into its storage."""
        return self(torch.Size(shape).numel() + 1, view=lambda x: x[1:].view(shape))

    def heads(self, batch, heads, tokens, dim):
        """Transposed, as attention has them."""
        return self(batch, tokens, heads, dim, view=lambda x: x.transpose(1, 2))

    def tables(self, *shape, dtype=None):
        return self.fixed(*shape, dtype=dtype), self.fixed(*shape, dtype=dtype)

    def labels(self, *shape, classes):
        labels = torch.randint(classes, shape, generator=self.generator)
        labels.view(-1)[0], labels.view(-1)[1::4], labels.view(-1)[-1] = 0, -100, classes - 1
        return labels.to(self.device)


@dataclass
class Case:
    op: str
    name: str
    inputs: Callable
    options: dict = field(default_factory=dict)
    # Whether every configuration of its templates is run, and not only the default.
    sweep: bool = False

    def __str__(self):
        return f"{self.op}-{self.name}"

    def ours(self, *inputs):
        op = getattr(ops, self.op, None) or _UNLISTED[self.op]
        return op(*inputs, **self.options)

    def reference(self, *inputs):
        options = dict(self.options)
        if self.op == "rms_norm_passing":
            return references.rms_norm(*inputs, **options), inputs[0] * 1
        if self.op == "linear_cross_entropy":
            options.pop("chunk_rows", None)
            return references.cross_entropy(functional.linear(*inputs[:2]), inputs[2], **options)
        if inputs[0].dtype == torch.float64:
            options.pop("dtype", None)
        return getattr(references, self.op)(*inputs, **options)


def slices_of_qkv(make):
    qkv = make.fixed(2, 5, 8, 128)
    q, k = (qkv[:, :, part].transpose(1, 2).requires_grad_() for part in (slice(4), slice(4, 6)))
    return q, k, *make.tables(2, 5, 32)


def masked_scores(make):
    return (make(2, 9, 9, view=lambda x: x + torch.full_like(x, -torch.inf).triu(1)),)


AFTER = {"rounding": "after_weight"}
F32 = torch.float32

# fmt: off
CASES = [
    Case("rms_norm", "llama", lambda m: (m(2, 19, 2560), m(2560)), sweep=True),
    Case("rms_norm", "narrow", lambda m: (m(3, 211, 128), m(128)), sweep=True),
    Case("rms_norm", "olmo", lambda m: (m(7, 3584), m(3584)), AFTER),
    Case("rms_norm", "gemma", lambda m: (m(7, 256), m(256)), {"offset": 1.0, **AFTER}),
    Case("rms_norm", "offset_first", lambda m: (m(7, 256), m(256)), {"offset": 1.0}),
    Case("rms_norm", "no_weight", lambda m: (m(65, 96),)),
    Case("rms_norm", "frozen_weight", lambda m: (m(63, 96), m.fixed(96))),
    Case("rms_norm", "f32_weight", lambda m: (m(7, 256), m(256, dtype=F32))),
    Case("rms_norm", "width_1", lambda m: (m(5, 1), m(1)), {"eps": 0.5}),
    Case("rms_norm", "odd", lambda m: (m(5, 4099), m(4099))),
    Case("rms_norm", "16384", lambda m: (m(3, 16384), m(16384))),
    Case("rms_norm", "65536", lambda m: (m(6, 65536), m(65536))),
    Case("rms_norm", "shifted", lambda m: (m.shifted(7, 256), m.shifted(256))),
    Case("rms_norm", "transposed", lambda m: (m.heads(2, 3, 5, 64), m(64))),
    Case("rms_norm", "no_rows", lambda m: (m(0, 256), m(256))),
    Case("scale_columns", "dora", lambda m: (m(2, 19, 264), m(264, dtype=F32), m(264))),
    Case("scale_columns", "odd", lambda m: (m(5, 4099), m(4099))),
    Case("rms_norm_passing", "plain", lambda m: (m(7, 256), m(256))),
    Case("add_rms_norm", "plain", lambda m: (m(9, 2560), m(9, 2560), m(2560))),
    Case("add_rms_norm", "autocast", lambda m: (m(7, 256), m(7, 256, dtype=F32), m(256, dtype=F32))),
    Case("rms_norm_add", "plain", lambda m: (m(9, 2560), m(9, 2560), m(2560)), AFTER),
    Case("rms_norm_add", "autocast", lambda m: (m(7, 256), m(7, 256, dtype=F32), m(256, dtype=F32)), AFTER),
    Case("layer_norm", "plain", lambda m: (m(37, 768, shift=3), m(768), m(768)), sweep=True),
    Case("layer_norm", "bare", lambda m: (m(9, 33),)),
    Case("layer_norm", "wide", lambda m: (m(5, 20000), m(20000))),
    Case("rotate_half", "heads", lambda m: (m.heads(2, 5, 63, 128),), sweep=True),
    Case("rotate_half", "odd", lambda m: (m(4, 7),)),
    Case("rope", "llama", lambda m: (m.heads(2, 5, 13, 128), m.heads(2, 2, 13, 128), *m.tables(2, 13, 128)), sweep=True),
    Case("rope", "shared_tables", lambda m: (m(2, 3, 65, 64), m(2, 1, 65, 64), *m.tables(1, 65, 64))),
    Case("rope", "slices_of_qkv", slices_of_qkv),
    Case("rope", "phi", lambda m: (m.heads(1, 3, 7, 128), m.heads(1, 1, 7, 128), *m.tables(7, 96))),
    Case("rope", "f32_tables", lambda m: (m(1, 3, 7, 64), m(1, 1, 7, 64), *m.tables(1, 7, 64, dtype=F32))),
    Case("rotary", "gemma", lambda m: (m(2, 7, 3, 512), *m.tables(1, 7, 512)), {"unsqueeze_dim": 2}),
    Case("rms_norm_rotary", "qwen", lambda m: (m.heads(2, 5, 33, 128), m(128), *m.tables(2, 33, 128)), sweep=True),
    Case("rms_norm_rotary", "gemma", lambda m: (m(1, 7, 2, 512), m(512), *m.tables(1, 7, 512)), {"unsqueeze_dim": 2, **AFTER}),
    Case("rms_norm_rotary", "partial", lambda m: (m.heads(1, 2, 7, 256), m(256), *m.tables(1, 7, 64)), {"offset": 1.0, **AFTER}),
    Case("rms_norm_rotary", "composed", lambda m: (m.heads(1, 2, 7, 128), m(128), *m.tables(1, 7, 96))),
    Case("rotary_interleaved", "glm", lambda m: (m.heads(2, 5, 13, 128), *m.tables(2, 1, 13, 64)), sweep=True),
    Case("rotary_interleaved", "f32_tables", lambda m: (m(2, 7, 3, 32), *m.tables(1, 7, 1, 32, dtype=F32))),
    Case("rotary_interleaved", "shifted", lambda m: (m.shifted(2, 3, 5, 7), *m.tables(1, 1, 5, 6))),
    Case("silu", "ragged", lambda m: (m(5, 4099, scale=4),), sweep=True),
    Case("silu", "shifted", lambda m: (m.shifted(63),)),
    Case("silu", "channels_last", lambda m: (m(2, 5, 5, 8, view=lambda x: x.permute(0, 3, 1, 2)),)),
    Case("gelu", "exact", lambda m: (m(3, 1000, scale=3),)),
    Case("gelu", "tanh", lambda m: (m(3, 1000, scale=3),), {"approximate": "tanh"}),
    Case("swiglu", "apart", lambda m: (m(2, 5, 1832, scale=3), m(2, 5, 1832)), sweep=True),
    Case("swiglu", "fused", lambda m: (m(9, 512),)),
    Case("swiglu", "odd", lambda m: (m(9, 66),)),
    Case("geglu", "tanh", lambda m: (m(9, 256), m(9, 3, 256, view=lambda x: x[:, 1])), {"approximate": "tanh"}),
    Case("softmax", "rows", lambda m: (m(7, 1000, scale=3),), sweep=True),
    Case("softmax", "masked", masked_scores, {"dtype": F32}),
    Case("softmax", "middle_axis", lambda m: (m(3, 6, 5),), {"dim": 1}),
    Case("cross_entropy", "vocabulary", lambda m: (m(3, 50000, scale=3), m.labels(3, classes=50000)), sweep=True),
    # Two unequal spans, with a label on each side of where they meet.
    Case("cross_entropy", "odd_vocabulary", lambda m: (m(3, 50257, scale=3), torch.tensor([25128, 25129, 50256], device=m.device)), {"label_smoothing": 0.1, "softcap": 5.0}, sweep=True),
    Case("cross_entropy", "past_shared_memory", lambda m: (m(1, 1_000_000, scale=3), m.labels(1, classes=1_000_000))),
    Case("cross_entropy", "small", lambda m: (m(7, 11), m.labels(7, classes=11)), {"reduction": "sum"}),
    Case("cross_entropy", "per_token", lambda m: (m(2, 4, 15), m.labels(2, 4, classes=15)), {"reduction": "none"}),
    Case("cross_entropy", "shaped", lambda m: (m(9, 1000, scale=20), m.labels(9, classes=1000)), {"label_smoothing": 0.1, "scale": 0.5, "softcap": 30.0}),
    Case("linear_cross_entropy", "whole", lambda m: (m(2, 9, 16), m(96, 16), m.labels(2, 9, classes=96))),
    Case("linear_cross_entropy", "chunked", lambda m: (m(2, 9, 16), m(96, 16), m.labels(2, 9, classes=96)), {"chunk_rows": 5}),
    Case("linear_cross_entropy", "per_token", lambda m: (m(2, 4, 10), m(15, 10), m.labels(2, 4, classes=15)), {"reduction": "none", "chunk_rows": 3}),
]
# fmt: on


def outputs_and_gradients(function, inputs, dtype):
    outputs = function(*inputs)
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    make = Make(dtype, outputs[0].device, seed=1)
    upstream = [make.fixed(*y.shape).to(y.dtype) for y in outputs]
    gradients = torch.autograd.grad(outputs, [x for x in inputs if x.requires_grad], upstream)
    return [y.detach() for y in outputs] + list(gradients)


def widened(x):
    return x.detach().double().requires_grad_(x.requires_grad) if x.is_floating_point() else x


def assert_as_accurate(ours, stock, exact, dtype):
    """No further from float64 than stock is, give or take a rounding: at worst and on average."""
    assert (ours.dtype, ours.shape) == (stock.dtype, stock.shape)
    if not exact.numel():
        return
    # A sum in f32 carries several roundings, which the 16-bit types are too coarse to show.
    rounding = torch.finfo(dtype).eps * (4 if dtype == torch.float32 else 1)
    for measure in (torch.amax, torch.mean):
        our_error, stock_error = (measure((x.double() - exact).abs()) for x in (ours, stock))
        assert our_error <= stock_error + rounding * measure(exact.abs())


def checker(case, dtype, device):
    """A function that runs the case, forward and backward, and judges it."""
    inputs = case.inputs(Make(dtype, device))
    originals = [x.detach().clone() for x in inputs]
    stock = outputs_and_gradients(case.reference, inputs, dtype)
    exact = outputs_and_gradients(case.reference, [widened(x) for x in inputs], dtype)

    def check():
        for results in zip(
            outputs_and_gradients(case.ours, inputs, dtype), stock, exact, strict=True
        ):
            assert_as_accurate(*results, dtype)
        assert all(map(torch.equal, inputs, originals))

    return check
