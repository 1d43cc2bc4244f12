"""Two plain training steps, stock and with warpfit."""

import copy
import math
from collections.abc import Callable
from typing import Any

import torch

import warpfit
from tools.coverage.tiny import Step, step, tiny_model
from warpfit._core import ledger

Result = dict[str, Any]
Use = Callable[[Any, torch.Tensor], Step]

TOLERANCE = 1e-4  # In float32. A lost epsilon or offset is far above it.
_MOST_SENSITIVE = 0.05  # Beyond it, a wrong result could pass as stock's own change.


def difference(expected: Any, actual: Any) -> float:
    """The largest relative error of the loss or of a parameter's gradient."""
    (expected_loss, expected_gradients), (loss, gradients) = expected, actual
    if gradients.keys() != expected_gradients.keys():
        return float("inf")
    # Some gradients, such as that of a key's bias, are zero but for rounding.
    floor = 1e-3 * max(each.norm() for each in expected_gradients.values())
    errors = [(loss - expected_loss).abs() / expected_loss.abs()]
    for name, gradient in expected_gradients.items():
        errors.append((gradients[name] - gradient).norm() / (gradient.norm() + floor))
    return float(torch.stack(errors).nan_to_num(float("inf")).max())


def sensitivity_of(model: Any, batches: list[torch.Tensor], step: Use = step) -> float:
    """How far stock's own results move when each weight moves by one rounding.

    Some random models saturate a softmax, or have an activation on the edge of a kink.
    """
    weights = copy.deepcopy(model.state_dict())
    expected = [copy.deepcopy(step(model, tokens)) for tokens in batches]
    moves: list[float] = []
    for seed in range(1, 4):
        model.load_state_dict(weights)
        torch.manual_seed(seed)
        with torch.no_grad():
            for p in model.parameters():
                p.copy_(p.nextafter(torch.full_like(p, torch.inf).copysign(torch.randn_like(p))))
        moves += map(difference, expected, (step(model, tokens) for tokens in batches))
    return max(filter(math.isfinite, moves), default=0.0)  # Or any result would pass.


def compare(model_type: str) -> Result:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    generator = torch.Generator().manual_seed(0)
    batches = [torch.randint(3, 99, (2, n), generator=generator).to(device) for n in (13, 22)]
    try:
        with warpfit.disabled():
            model = tiny_model(model_type, batches[0])
            twin = tiny_model(model_type, batches[0])  # Some change their buffers at every step.
            expected = [copy.deepcopy(step(twin, tokens)) for tokens in batches]
    except Exception as error:
        return {"verdict": "not built", "reason": summary(error)}
    try:
        errors = [
            difference(stock, step(model, tokens))
            for stock, tokens in zip(expected, batches, strict=True)
        ]
    except Exception as error:
        return {"verdict": "wrong", "reason": summary(error)}
    classes = {type(module).__name__ for module in model.modules()}
    layers = {
        type(layer).__name__
        for stack in model.modules()
        if isinstance(stack, torch.nn.ModuleList)
        for layer in stack
        if layer is not None and layer._modules
    }
    rows = [row for row in ledger.entries() if row.calls]
    regions = [row for row in rows if row.replaced and row.subject.isidentifier()]
    regions = [row for row in regions if row.subject != "attention"]
    ops = {op for row in regions for op in row.detail.split(", ")} - {"linears", "linear_add"}
    left = {row.subject: row.detail for row in rows if not row.replaced and row.subject in classes}
    reason = next((left[name] for name in sorted(layers) if name in left), "")
    with warpfit.disabled():
        sensitivity = sensitivity_of(twin, batches) if max(errors) > TOLERANCE else 0.0
    if max(errors) > max(TOLERANCE, 2 * sensitivity):
        verdict = "wrong"
    elif sensitivity > _MOST_SENSITIVE:
        return {"verdict": "not built", "reason": f"stock's own results move by {sensitivity:.0%}"}
    elif not ops or not warpfit.stats()["launches"]:
        verdict = "stock"
    else:
        is_whole = not reason and any(row.subject in layers for row in regions)
        verdict = "whole layers" if is_whole else "parts"
    return {
        "verdict": verdict,
        "error": max(errors),
        "sensitivity": sensitivity,
        "ops": sorted(ops),
        "reason": reason,
        "left": left,
        "has_experts": any("expert" in name for name, _ in model.named_parameters())
        or any(name.lower().endswith(("experts", "moe")) for name in classes),
    }


def summary(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:160]}"
