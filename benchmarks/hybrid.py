"""Linear attention's kernels in bf16, and a training step of a model that has them.

They are timed as the ops are. Stock is Transformers' PyTorch fallback. flash-linear-attention
refuses its backward pass on Hopper with this Triton.
"""

import collections
import importlib
import inspect
import itertools
import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from benchmarks import models, training
from benchmarks.harness import Harness
from benchmarks.kernel_time import cold_microseconds, copy_microseconds, kernels_of
from benchmarks.machine import DEVICE, HAS_GPU
from benchmarks.rows import Row

MODEL = "qwen3.5-4b"
_Op = Callable[..., Tensor]


class Inputs:
    """One layer's tensors. Its decays are slow, so that errors have time to add up."""

    def __init__(self, is_tiny: bool) -> None:
        self.tokens, self.heads, self.dim = (128, 2, 32) if is_tiny else (4096, 32, 128)
        torch.manual_seed(0)

    def _random(self, *shape: int) -> Tensor:
        return torch.randn(shape, device=DEVICE, dtype=torch.bfloat16)

    def delta_rule(self, groups: int) -> list[Tensor]:
        counts = groups, groups, self.heads
        qkv = [functional.silu(self._random(1, self.tokens, n, self.dim)) for n in counts]
        a, b = self._random(2, 1, self.tokens, self.heads)
        return [x.requires_grad_() for x in (*qkv, -0.02 * a.float().square(), b.sigmoid())]

    def causal_conv(self) -> list[Tensor]:
        channels = 2 * self.heads * self.dim
        return [
            self._random(*s).requires_grad_() for s in ((1, self.tokens, channels), (channels, 4))
        ]

    def gated_rms_norm(self) -> list[Tensor]:
        rows = self.tokens * self.heads, self.dim
        return [self._random(*shape).requires_grad_() for shape in (rows, rows, rows[1:])]

    def offsets(self) -> Tensor:
        """Five samples of unequal lengths."""
        ends = (self.tokens * share // 100 for share in itertools.accumulate((37, 9, 24, 4, 26)))
        return torch.tensor([0, *ends], dtype=torch.int32, device=DEVICE)


def _implementations(stack: str) -> dict[str, _Op]:
    """Each delta rule takes grouped heads and offsets."""
    if stack == "warpfit":
        from warpfit._ops import causal_conv, delta_rule, gated_rms_norm

        return {
            "delta_rule": lambda *xs: delta_rule.delta_rule(*xs)[0],
            "causal_conv": lambda *xs: causal_conv.causal_conv(*xs)[0],
            "gated_rms_norm": gated_rms_norm.gated_rms_norm,
        }
    if stack == "fla":
        chunked = importlib.import_module("fla.ops.gated_delta_rule").chunk_gated_delta_rule
        return {
            "delta_rule": lambda *xs: chunked(
                *xs[:5], cu_seqlens=xs[5], use_qk_l2norm_in_kernel=True
            )[0]
        }
    from warpfit._ops.catalog import op_named

    home = importlib.import_module("transformers.models.qwen3_5.modeling_qwen3_5")
    rule, convolve = map(inspect.unwrap, (home.torch_chunk_gated_delta_rule, home.causal_conv1d_fn))

    def repeating(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, _: None) -> Any:
        q, k = (x.repeat_interleave(v.shape[2] // x.shape[2], 2) for x in (q, k))
        return rule(q, k, v, g, beta, use_qk_l2norm_in_kernel=True)[0]

    return {
        "delta_rule": repeating,
        "causal_conv": lambda x, weight: convolve(x.mT, weight, None, "silu").mT,
        "gated_rms_norm": op_named("gated_rms_norm").reference,
    }


def _cases(inputs: Inputs, stack: str) -> Iterator[tuple[str, str, list[Any]]]:
    tokens, heads, dim = inputs.tokens, inputs.heads, inputs.dim
    shape = f"{tokens} x {heads} x {dim}"
    yield "delta_rule", shape, [*inputs.delta_rule(heads), None]
    grouped = inputs.delta_rule(heads // 2)
    yield "delta_rule", f"{shape}, {heads // 2} key heads", [*grouped, None]
    if stack != "stock":  # It ignores the boundaries.
        yield "delta_rule", f"{shape}, {heads // 2} key heads, packed", [*grouped, inputs.offsets()]
    yield "causal_conv", f"{tokens} x {2 * heads * dim}", inputs.causal_conv()
    yield "gated_rms_norm", f"{tokens * heads} x {dim}", inputs.gated_rms_norm()


def _error(output: Tensor, operands: list[Any]) -> float:
    """Of the first head, against the recurrence in float64."""
    from warpfit._ops.catalog import op_named

    q, k, v, g, beta = (x.detach()[:, :, :1].cpu().double() for x in operands[:5])
    exact, _ = op_named("delta_rule").reference(q, k, v, g, beta, operands[5])
    return round(float((output.detach()[:, :, :1].cpu() - exact).norm() / exact.norm()), 5)


def _by_kernel(work: Callable[[], object]) -> dict[str, int]:
    totals: collections.Counter[str] = collections.Counter()
    for (start, end), name in kernels_of(work):
        totals[name[:40]] += round((end - start) / 1e3)
    return dict(totals)


def _measure(harness: Harness, stack: str) -> Iterator[Row]:
    inputs, functions = Inputs(harness.is_tiny), _implementations(stack)
    has_refused = False
    for op, shape, operands in _cases(inputs, stack):
        if op not in functions or not harness.cases_among([op]):
            continue
        forward = partial(functions[op], *operands)
        output = forward()
        leaves = [x for x in operands if x is not None and x.requires_grad]
        upstream = torch.randn_like(output)

        def both(forward: _Op = forward, leaves: Any = leaves, upstream: Tensor = upstream) -> Any:
            return torch.autograd.grad(forward(), leaves, upstream)

        row: Row = {"part": "hybrid", "op": op, "shape": shape, "stack": stack}
        row["us"] = [cold_microseconds(forward)]
        try:
            row["us"] += [] if has_refused else [cold_microseconds(both)]
        except RuntimeError as error:
            if stack != "fla":  # It refuses some versions of Triton on Hopper.
                raise
            row["refusal"], has_refused = str(error)[:200], True
        if op == "delta_rule":
            row["error"] = _error(output, operands)
        if stack == "warpfit":
            row["kernels"] = _by_kernel(both) if HAS_GPU else {}
            passes = {"causal_conv": (2, 5), "gated_rms_norm": (3, 8)}.get(op, ())
            row["copy"] = [copy_microseconds(count * output.nbytes) for count in passes]
        yield row


def run(harness: Harness) -> None:
    for stack in harness.stacks_among("warpfit", "fla", "stock"):
        job = partial(_measure, harness, stack)
        harness.run(stack, job, **harness.tuned_in_full())
    tokens = 128 if harness.is_tiny else 4096
    for name in harness.cases_among([MODEL]):
        for stack in harness.stacks_among("warpfit", "stock"):
            step = partial(training.measure_steady, harness, stack, name, tokens, "cold")
            job = partial(_without_fla, step)
            harness.run(f"{name}, {stack}", job, WARPFIT_CACHE=harness.new_folder())
        job = partial(_yardstick, harness, tokens)
        harness.run(models.MAIN, job, WARPFIT_CACHE=harness.new_folder())


def _yardstick(harness: Harness, tokens: int) -> Iterator[Row]:
    """The step of a model without linear attention, on the same machine."""
    for row in training.measure_steady(harness, "warpfit", models.MAIN, tokens, "cold"):
        yield row | {"part": "yardstick"}


def _without_fla(job: Callable[[], Iterator[Row]]) -> Iterator[Row]:
    """Transformers would take its kernels, whose backward pass may refuse to run."""
    sys.modules["fla"] = None  # type: ignore[assignment]
    return job()
