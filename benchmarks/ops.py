"""Each op's GPU time in bf16, beside a copy of its bytes, stock, torch.compile and Liger.

A time is the median of 25 runs of the time for which kernels were running, each after a 256 MB fill
has emptied the L2. The floor is one copy that moves as many bytes, timed in the same way. warpfit's
kernels are tuned, and torch.compile compiles stock's formula for the exact shape.

Liger's RoPE works in place and reads half of each table, and warpfit's does neither.
`ops.cross_entropy` leaves the logits intact, so it reads them twice. Liger overwrites them, and so
does warpfit where it owns them.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from benchmarks.harness import Harness, without_compiler_pool
from benchmarks.kernel_time import cold_microseconds, copy_microseconds
from benchmarks.machine import DEVICE
from benchmarks.rows import Row

_VOCABULARY = 151_936

_Op = Callable[..., Any]


def _random(*shape: int) -> Tensor:
    return torch.randn(shape, device=DEVICE, dtype=torch.bfloat16)


def _leaves(*shapes: tuple[int, ...]) -> list[Tensor]:
    return [_random(*shape).requires_grad_() for shape in shapes]


def _heads(tokens: int, *counts: int) -> list[Tensor]:
    return [_random(1, tokens, count, 128).transpose(1, 2).requires_grad_() for count in counts]


def _tables(tokens: int) -> list[Tensor]:
    angles = torch.rand(1, tokens, 64, device=DEVICE).mul(100).repeat(1, 1, 2)
    return [angles.cos().bfloat16(), angles.sin().bfloat16()]


@dataclass(frozen=True)
class Case:
    op: str
    shape: str
    inputs: Callable[[], list[Tensor]]
    elements: int
    # How many times the forward and the backward pass must each move that many elements.
    passes: tuple[int, int]


def _rms_norm(rows: int, cols: int) -> Case:
    return Case(
        "rms_norm", f"{rows} x {cols}", lambda: _leaves((rows, cols), (cols,)), rows * cols, (2, 3)
    )


def _cases(tokens: int) -> list[Case]:
    mlp, heads = (tokens, 9728), f"{tokens} x (32 + 8) x 128"
    in_mlp, in_heads = tokens * 9728, tokens * 40 * 128
    return [
        _rms_norm(tokens, 2560),
        _rms_norm(tokens * 32, 128),
        _rms_norm(tokens * 8, 4096),
        Case("swiglu", f"{tokens} x 9728", lambda: _leaves(mlp, mlp), in_mlp, (3, 5)),
        Case("silu", f"{tokens} x 9728", lambda: _leaves(mlp), in_mlp, (2, 3)),
        Case("rope", heads, lambda: _heads(tokens, 32, 8) + _tables(tokens), in_heads, (2, 2)),
        Case("rotate_half", heads, lambda: _heads(tokens, 32 + 8), in_heads, (2, 2)),
    ]


def _liger(op: str) -> _Op | None:
    from liger_kernel.transformers import functional

    return {
        "rms_norm": lambda x, weight: functional.liger_rms_norm(x, weight, 1e-6),
        "swiglu": functional.liger_swiglu,
        "rope": functional.liger_rope,
        "cross_entropy": functional.liger_cross_entropy,
    }.get(op)


def _implementation(stack: str, op: str) -> _Op | None:
    from warpfit import ops
    from warpfit._ops.cross_entropy import plain_cross_entropy
    from warpfit._ops.spec import spec_of

    if stack == "liger":
        return _liger(op)
    function: _Op = getattr(ops, op)
    if stack == "compile":  # Dynamo sees an op's arithmetic in plain PyTorch.
        return torch.compile(function, dynamic=False)
    if stack == "warpfit":
        return function
    return plain_cross_entropy if op == "cross_entropy" else spec_of(function).reference


def _workloads(function: _Op, inputs: list[Tensor]) -> tuple[Callable[[], object], ...]:
    """The forward pass, and the forward with the backward."""
    leaves = [x for x in inputs if x.requires_grad]
    outputs = function(*inputs)
    upstream = [
        torch.randn_like(y) if y.dim() else torch.ones_like(y)
        for y in (outputs if isinstance(outputs, tuple) else [outputs])
    ]
    forward = functools.partial(function, *inputs)
    return forward, lambda: torch.autograd.grad(forward(), leaves, upstream)


def _loss_inputs(tokens: int) -> list[Tensor]:
    return [*_leaves((tokens, _VOCABULARY)), torch.randint(_VOCABULARY, (tokens,), device=DEVICE)]


def _compile_peers(
    peers: Sequence[str], op: str, inputs: Callable[[], list[Tensor]]
) -> Iterator[Row]:
    for stack in peers:
        if function := _implementation(stack, op):
            _workloads(function, inputs())[1]()
    return iter(())


def _measure(stacks: Sequence[str], cases: Sequence[Case]) -> Iterator[Row]:
    for case in cases:
        forward_bytes, backward_bytes = (2 * case.elements * count for count in case.passes)
        times = {
            "copy": [
                copy_microseconds(forward_bytes),
                copy_microseconds(forward_bytes + backward_bytes),
            ]
        }
        for stack in stacks:
            if function := _implementation(stack, case.op):
                times[stack] = [
                    cold_microseconds(work) for work in _workloads(function, case.inputs())
                ]
        yield {"part": "ops", "op": case.op, "shape": case.shape, "us": times}


def _measure_loss(stacks: Sequence[str], tokens: int) -> Iterator[Row]:
    from warpfit._ops.cross_entropy import Criterion

    def owning(logits: Tensor, labels: Tensor) -> Tensor:
        """All that a patched model's loss does between its head's GEMMs."""
        factor = Criterion().factor(labels, None)
        return Criterion().consume(logits.detach(), labels, factor).sum() * factor

    times = {"copy": copy_microseconds(4 * tokens * _VOCABULARY)}
    for stack in stacks:
        if function := _implementation(stack, "cross_entropy"):
            times[stack] = cold_microseconds(_workloads(function, _loss_inputs(tokens))[1])
    times["warpfit, owning the logits"] = cold_microseconds(
        functools.partial(owning, *_loss_inputs(tokens))
    )
    yield {
        "part": "step ops",
        "op": "cross_entropy",
        "shape": f"{tokens} x {_VOCABULARY}",
        "us": times,
    }


def _measure_adamw(is_tiny: bool) -> Iterator[Row]:
    from warpfit import optim

    # Four layers of Qwen3-4B.
    layer = [(4096, 2560), (1024, 2560), (1024, 2560), (2560, 4096), *[(9728, 2560)] * 3]
    norms = [(2560,), (2560,), (128,), (128,)]
    parameters = _leaves(*norms if is_tiny else [*layer, *norms] * 4)
    for parameter in parameters:
        parameter.grad = torch.randn_like(parameter)
    elements = sum(parameter.numel() for parameter in parameters)
    times = {
        "copy": copy_microseconds(14 * elements),
        "warpfit": cold_microseconds(optim.AdamW(parameters).step),
        "stock": cold_microseconds(torch.optim.AdamW(parameters, fused=True).step),
    }
    yield {"part": "step ops", "op": "adamw", "shape": f"{elements:,} parameters", "us": times}


def run(harness: Harness) -> None:
    def measure() -> Iterator[Row]:
        yield from _measure(stacks, cases)
        if has_loss:
            yield from _measure_loss(stacks, tokens)
        if harness.cases_among(["adamw"]):
            yield from _measure_adamw(harness.is_tiny)

    tokens = 8 if harness.is_tiny else 4096
    stacks = [*harness.stacks_among("stock", "liger", "compile"), "warpfit"]
    cases = [case for case in _cases(tokens) if harness.cases_among([case.op])]
    inputs = [(case.op, case.inputs) for case in cases]
    if has_loss := bool(harness.cases_among(["cross_entropy"])):
        inputs.append(("cross_entropy", functools.partial(_loss_inputs, tokens)))
    without_compiler_pool()
    peers = harness.stacks_among("compile", "liger")
    compiles = [functools.partial(_compile_peers, peers, *each) for each in inputs]
    harness.run_together("the peers' compiles", compiles)
    harness.run("ops", measure, **harness.tuned_in_full())
