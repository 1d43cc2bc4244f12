"""Runs an exported folder through the C API, and holds its results to PyTorch's."""

import itertools
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from warpfit import _native
from warpfit._compat.tensors import DTYPES
from warpfit._core import arrays, runtime
from warpfit._core.errors import ArgumentError, Error, blamed_on
from warpfit._export.plan import Plan
from warpfit._export.tracing import Input
from warpfit._ir.running import allows_tf32
from warpfit._tools import accuracy

_CAPACITY, _PROMPT, _PADDING, _STEPS = 256, 11, 4, 2
_BATCHES, _MOST_TOKENS = (1, 2, 3, 64), 64


class Mismatch(Error):
    """Says that a plan's results are not PyTorch's."""


class Runner:
    """Holds an exported model, and calls it on PyTorch's tensors."""

    def __init__(
        self, folder: Path, device: torch.device, owner: _native.Runtime | None = None
    ) -> None:
        # A search for these few calls would take longer than the export.
        owner = owner or runtime.create(mode=runtime.DEFAULT)
        if device.type == "cuda":  # The library needs room for a second copy of the weights.
            torch.cuda.empty_cache()
        self.model = owner.model(os.fsencode(folder), runtime.device_named(str(device)))
        self._device = device

    def __call__(self, tensors: Mapping[str, Tensor], outputs: list[str]) -> dict[str, Tensor]:
        """Returns the outputs. A tensor that is dense and aligned is used where it lies."""
        given = {
            n: x
            if x.is_contiguous() and x.data_ptr() % 16 == 0
            else x.clone(memory_format=torch.contiguous_format)
            for n, x in tensors.items()
        }
        like = torch.empty(0, device=self._device)
        results = {
            name: arrays.empty(like, *self.model.output(_capsules(given), name)) for name in outputs
        }
        self._wait()  # The session has a stream of its own.
        self.model.run(_capsules(given | results))
        self._wait()
        return results

    def _wait(self) -> None:
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)


def _capsules(tensors: Mapping[str, Tensor]) -> dict[str, object]:
    return {name: arrays.capsule_of(x) for name, x in tensors.items()}


class _Judge:
    """Keeps the largest error. What is allowed follows from the model's narrowest dtype."""

    def __init__(self, plan: Plan, device: torch.device) -> None:
        dtypes = {DTYPES[each["dtype"]] for each in plan.buffers}
        self.allowed, self.error = max(map(accuracy.allowed_beside_stock, dtypes)), 0.0
        has_filters = any(each.dim() > 3 for each in plan.weights.values())
        if device.type == "cuda" and (
            allows_tf32("matmul") or (has_filters and allows_tf32("conv"))
        ):
            self.allowed = max(self.allowed, accuracy.TF32)

    def compare(self, case: str, ours: Tensor, stock: Tensor) -> None:
        if accuracy.kind_of(ours) != accuracy.kind_of(stock):
            kinds = f"{accuracy.kind_of(ours)}, but PyTorch {accuracy.kind_of(stock)}"
            raise Mismatch(f"nothing is exported: for {case} the plan gives {kinds}")
        if stock.is_floating_point():
            error = accuracy.distance_in_norm(ours, stock, stock, floor=0, least_size=0).error
        else:  # A near tie may fall the other way.
            error = float((ours != stock).double().mean()) if stock.numel() else 0.0
        self.admit(case, error)

    def admit(self, case: str, error: float) -> None:
        self.error = max(self.error, error)
        if not error <= self.allowed:
            raise Mismatch(
                f"nothing is exported: for {case} the plan is {error:.2g} from PyTorch, where "
                f"{self.allowed:.2g} is allowed"
            )


def of_function(
    folder: Path,
    plan: Plan,
    function: Callable[..., dict[str, Tensor]],
    examples: Mapping[str, Tensor],
    inputs: Mapping[str, Input],
) -> float:
    """Compares at the examples' lengths, at longer ones, and with each length at 1."""
    device = next(iter(examples.values())).device
    runner, judge = Runner(folder, device), _Judge(plan, device)
    usual = {
        axis: size
        for name, x in examples.items()
        for axis, size in zip(inputs[name].axes, x.shape, strict=True)
        if isinstance(axis, str)
    }
    others = [{name: size + 1 + 2 * place for place, (name, size) in enumerate(usual.items())}]
    for sizes in [usual, *others, *(usual | {name: 1} for name in usual)]:
        if sizes is not usual and not plan.takes(sizes):
            continue
        tensors = {
            name: _resized(x, [sizes[n] if isinstance(n, str) else n for n in inputs[name].axes])
            for name, x in examples.items()
        }
        try:
            expected = function(**tensors)
        except Exception:
            if sizes is usual:
                raise
            continue  # The model itself does not take these lengths.
        case = " ".join(f"{name}={size}" for name, size in sizes.items()) or "the examples"
        for name, result in runner(tensors, list(expected)).items():
            judge.compare(f"{name} at {case}", result, expected[name])
    return judge.error


def _resized(x: Tensor, shape: list[int]) -> Tensor:
    """Cuts or repeats an example, whose values the model is known to take."""
    for axis, size in enumerate(shape):
        x = x.index_select(axis, torch.arange(size, device=x.device) % x.shape[axis])
    return x


def require_every_length(plan: Plan) -> None:
    """Refuses a decoder that would stop at some length, in the middle of generating."""
    for batch, tokens in itertools.product(_BATCHES, range(1, _MOST_TOKENS + 1)):
        if not plan.takes({"batch": batch, "tokens": tokens}):
            raise ArgumentError(
                "it cannot be exported: its steps vary with its lengths, as a scan in chunks does. "
                f"Those that were traced do not serve batch={batch} tokens={tokens}"
            )


def of_decoder(folder: Path, plan: Plan, step: Any) -> float:
    """Compares a padded batch's prompt and next steps, and then the tokens that are generated."""
    device = step.device
    runner, judge = Runner(folder, device), _Judge(plan, device)
    chance = torch.Generator().manual_seed(0)
    ids = torch.randint(step.vocabulary, (2, _PROMPT + _STEPS), generator=chance).to(device)
    starts, zero = ids.new_tensor([0, _PADDING]), ids.new_zeros(1)
    caches = {
        x["name"]: torch.empty(
            2, x["shape"][1], _CAPACITY, x["shape"][3], dtype=DTYPES[x["dtype"]], device=device
        )
        for x in plan.buffers
        if x["role"] == "cache"
    }
    for end in range(_PROMPT, ids.shape[1] + 1):
        first = end - 1 if caches and end > _PROMPT else 0
        given = {"input_ids": ids[:, first:end], "position": zero + first, "starts": starts}
        ours = runner(given | caches, ["logits"])["logits"]
        judge.compare(
            f"the logits after {end} tokens", ours, step(ids[:, :end], zero, starts)["logits"]
        )

    # A model that is not causal gives other logits from its own cache than from the whole sequence.
    with blamed_on("stock's generate()"):
        tokens, stock = step.by_generate(ids[:1, :_PROMPT], 1 + _STEPS)
    judge.compare("generate()'s logits", step(tokens, zero, zero)["logits"], stock)

    row = ids[0, :_PROMPT].tolist()
    for token in runner.model.generate([row], _STEPS)[0]:
        (logits,) = step(ids.new_tensor([row]), zero, zero)["logits"]
        shortfall = float((logits.max() - logits[token]) / logits[logits.isfinite()].abs().max())
        judge.admit(f"the token after {len(row)} others", shortfall)
        row.append(token)
    return judge.error
