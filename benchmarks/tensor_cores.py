"""Hopper's templates beside cuBLAS, cuDNN and PyTorch's flash kernel, under sustained load.

The work is in bf16, on 4096 tokens and Qwen3-4B's widths. Each side is a CUDA Graph, and the two
take turns in runs of 0.1 s, so that the card stays at its power limit. The MLP has both passes, and
cuBLAS gets warpfit's activation kernels. Packed samples have 100 to 2000 tokens, and the window
1024. With `--kernels N`, a row also lists each template's N fastest configurations.
"""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks import models
from benchmarks.harness import Harness
from benchmarks.machine import DEVICE, HAS_GPU
from benchmarks.rows import Row
from benchmarks.samples import packed_lengths
from benchmarks.sustained import Work, sustained_microseconds
from warpfit import _native
from warpfit._core import runtime
from warpfit._ops import attention, hopper_attention
from warpfit._ops.boundaries import Boundaries

_TOKENS, _WINDOW = 4096, 1024
_ROUNDS = 3


def _random(*shape: int, spread: float = 1) -> Tensor:
    return torch.randn(shape, device=DEVICE, dtype=torch.bfloat16) * spread


def _replayed(work: Work) -> Work:
    """A graph, so that the host's pace is not timed."""
    work()
    if not HAS_GPU:
        return work
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        work()
    return graph.replay


def _replayed_microseconds(works: Mapping[str, Work], rounds: int = _ROUNDS) -> dict[str, float]:
    return sustained_microseconds({name: _replayed(work) for name, work in works.items()}, rounds)


class _Spy:
    """Stands for the runtime, and notes each template's last call."""

    def __init__(self, inner: _native.Runtime) -> None:
        self.inner, self.calls = inner, dict[str, tuple[Any, ...]]()

    def builtin(self, name: str) -> Callable[..., None]:
        def call(*values: Any) -> None:
            self.calls[name] = values
            kernel(*values)

        kernel = self.inner.builtin(name)
        return call


def _row(harness: Harness, case: str, flops: float, peers: dict[str, Work], ours: Work) -> Row:
    """With --kernels, it also times every configuration of each template that `ours` calls."""
    spy: Any = _Spy(runtime.create(emulate=True))
    with runtime.replaced_by(spy):
        times = _replayed_microseconds(peers | {"warpfit": ours})
    row = {"part": "tensor cores", "case": case, "us": times, "gflop": round(flops / 1e9, 1)}
    for name, values in spy.calls.items() if harness.kernels else ():
        kernel = spy.inner.builtin(name)
        every = {
            x: partial(kernel.run, values, x) for x in kernel.configurations(values).splitlines()
        }
        ranked = sorted(_replayed_microseconds(every, 1).items(), key=lambda each: each[1])
        row[name] = {"chosen": kernel.selected(values), "fastest": ranked[: harness.kernels]}
    return row


def _widths(is_tiny: bool) -> dict[str, tuple[int, int]]:
    """Each projection's inputs and outputs."""
    config = models.config_of(models.MAIN, is_tiny=is_tiny)
    hidden, inner = config.hidden_size, config.intermediate_size
    queries, keys = (
        config.head_dim * n for n in (config.num_attention_heads, config.num_key_value_heads)
    )
    return {"q": (hidden, queries), "k": (hidden, keys), "o": (queries, hidden)} | {
        "gate": (hidden, inner),
        "down": (inner, hidden),
    }


def _launch(name: str, *values: Any) -> None:
    runtime.builtin(name)(*values)


def _gemms(harness: Harness, tokens: int, name: str) -> Iterator[Row]:
    inputs, outputs = _widths(harness.is_tiny)[name]
    x, weight, dy = (
        _random(tokens, inputs),
        _random(outputs, inputs, spread=0.02),
        _random(tokens, outputs),
    )
    for layout, template, operands, factors in (
        ("forward", "_gemm", (x, weight), (x, weight.t())),
        ("input gradient", "_gemm_input_gradient", (dy, weight), (dy, weight)),
        ("weight gradient", "_gemm_weight_gradient", (dy, x), (dy.t(), x)),
    ):
        out = torch.mm(*factors)
        peers: dict[str, Work] = {"cuBLAS": partial(torch.mm, *factors, out=out)}
        ours = partial(_launch, template, *operands, out)
        yield _row(harness, f"GEMM, {name}, {layout}", 2 * x.numel() * outputs, peers, ours)


def _gated_mlp(harness: Harness, tokens: int) -> Iterator[Row]:
    hidden, inner = _widths(harness.is_tiny)["gate"]
    x, dy, y, dx = (_random(tokens, hidden) for _ in range(4))
    gate, up, h, dh, dgate, dup = (_random(tokens, inner) for _ in range(6))
    shapes = (inner, hidden), (inner, hidden), (hidden, inner)
    w_gate, w_up, w_down = (_random(*shape, spread=0.02) for shape in shapes)
    outer = [
        (*pair, _random(*shape))
        for pair, shape in zip(((dgate, x), (dup, x), (dy, h)), shapes, strict=True)
    ]

    def by_cublas() -> None:
        _launch("glu", torch.mm(x, w_gate.t(), out=gate), torch.mm(x, w_up.t(), out=up), h)
        torch.mm(h, w_down.t(), out=y)
        _launch("glu_backward", torch.mm(dy, w_down, out=dh), gate, up, dgate, dup)
        torch.mm(dgate, w_gate, out=dx).addmm_(dup, w_up)
        for left, right, out in outer:
            torch.mm(left.t(), right, out=out)

    def ours() -> None:
        _launch("_gemm_glu", x, w_gate, w_up, h, gate, up)
        _launch("_gemm", h, w_down, y)
        _launch("_gemm_glu_backward", dy, w_down, gate, up, dgate, dup)
        _launch("_gemm_input_gradient", dgate, w_gate, dx, None, None, None, dup, w_up)
        for operands in outer:
            _launch("_gemm_weight_gradient", *operands)

    yield _row(harness, "gated MLP", 18 * x.numel() * inner, {"cuBLAS": by_cublas}, ours)


def _attention(harness: Harness, tokens: int, case: str) -> Iterator[Row]:
    heads = (2, 1, 1) if harness.is_tiny else (32, 8, 8)
    leaves = [_random(1, tokens, count, 128).transpose(1, 2).requires_grad_() for count in heads]
    dy, device = _random(1, tokens, heads[0], 128), torch.device(DEVICE)
    lengths = packed_lengths(tokens) if case == "packed" else [tokens]
    window = _WINDOW * tokens // _TOKENS if case == "window" else None
    samples = Boundaries(lengths, device) if case == "packed" else None
    pattern = hopper_attention.Pattern(128**-0.5, window, samples, True)
    pairs = sum(min(i + 1, window or length) for length in lengths for i in range(length))

    def by_cudnn(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION if HAS_GPU else SDPBackend.MATH):
            y = functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        return y.transpose(1, 2)

    def by_flash(*tensors: Any) -> Tensor:
        return attention.fastest_library(*tensors, *pattern) if HAS_GPU else by_cudnn(*tensors)

    def by_template(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return hopper_attention.attend(q, k, v, pattern, attention.fastest_library)

    def passes(route: Callable[..., Tensor], has_backward: bool) -> None:
        fresh = [x.detach().requires_grad_() for x in leaves]  # A leaf remembers its stream.
        output = route(*fresh)
        if has_backward:
            torch.autograd.grad(output, fresh, dy)

    name, peer = ("cuDNN", by_cudnn) if case == "causal" else ("flash", by_flash)
    for label, products in (("forward", 2), ("both passes", 7)):
        theirs, ours = (partial(passes, route, products > 2) for route in (peer, by_template))
        flops = 2 * products * pairs * heads[0] * 128
        yield _row(harness, f"attention, {case}, {label}", flops, {name: theirs}, ours)


def run(harness: Harness) -> None:
    tokens = 40 if harness.is_tiny else _TOKENS
    jobs = {
        f"GEMM, {name}": partial(_gemms, harness, tokens, name) for name in _widths(harness.is_tiny)
    }
    jobs["gated MLP"] = partial(_gated_mlp, harness, tokens)
    for case in ("causal", "packed", "window"):
        jobs[f"attention, {case}"] = partial(_attention, harness, tokens, case)
    mode = "tune" if HAS_GPU else "default"  # An emulated search would take minutes.
    environment = {"WARPFIT_CACHE": harness.new_folder(), "WARPFIT_TUNE_SECONDS": "inf"}
    for label in harness.cases_among(jobs):
        harness.run(label, jobs[label], WARPFIT_MODE=mode, **environment)
