"""Padded batches, packed rows and generate(), stock and with warpfit."""

import copy
from functools import partial
from typing import Any

import torch
from torch import Tensor

import warpfit
from tools.coverage.tiny import Step, backward, tiny_model
from tools.coverage.training import TOLERANCE, Result, Use, difference, sensitivity_of, summary
from warpfit._core import ledger

_LENGTHS = (22, 9)
_MOST_TOLERANCE = 0.02  # A leak between samples moves the results by more.


def _padded(model: Any, tokens: Tensor) -> Step:
    """The logits count too, those of the padding included, and weigh as much as a gradient."""
    mask = torch.arange(_LENGTHS[0]) < torch.tensor(_LENGTHS)[:, None]
    mask = mask.to(tokens.device)
    labels = tokens.masked_fill(~mask, -100)
    model.zero_grad()
    outputs = model(input_ids=tokens, attention_mask=mask.long(), labels=labels, use_cache=False)
    loss, gradients = backward(model, outputs.loss)
    return loss, gradients | {"logits": outputs.logits.detach() / outputs.logits.norm().item()}


def _packed(model: Any, tokens: Tensor, *, apart: bool = False) -> Step:
    """The loss is not the model's, since some shift their labels and some do not."""
    samples = [row[:length] for row, length in zip(tokens, _LENGTHS, strict=True)]
    logits = []
    model.zero_grad()
    for row in [[sample] for sample in samples] if apart else [samples]:
        positions = torch.cat([torch.arange(len(x), device=x.device) for x in row])
        inputs = {"input_ids": torch.cat(row)[None], "position_ids": positions[None]}
        logits.append(model(**inputs, use_cache=False).logits[0])
    return backward(model, torch.nn.functional.cross_entropy(torch.cat(logits), torch.cat(samples)))


def _generated(model: Any, tokens: Tensor) -> Step:
    mask = torch.ones_like(tokens)
    mask[1, :3] = 0
    settings = {"min_new_tokens": 5, "max_new_tokens": 5, "do_sample": False, "pad_token_id": 0}
    output = model.eval().generate(
        tokens, attention_mask=mask, return_dict_in_generate=True, output_logits=True, **settings
    )
    return output.sequences.float().sum(), {"logits": torch.stack(output.logits)}


# By their rows in the report: how each runs with warpfit, and how as stock.
USES: dict[str, tuple[Use, Use]] = {
    "padding": (_padded, _padded),
    "packed samples": (_packed, partial(_packed, apart=True)),
    "generate()": (_generated, _generated),
}


def _judge(model_type: str, subject: str, tolerance: float) -> Result:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    generator = torch.Generator().manual_seed(1)
    tokens = torch.randint(3, 99, (2, _LENGTHS[0]), generator=generator).to(device)
    ours, stock = USES[subject]
    try:
        with warpfit.disabled():
            model, twin = (tiny_model(model_type, tokens, is_random=False) for _ in range(2))
            expected = copy.deepcopy(stock(twin, tokens))
            if ours is not stock:
                ours(twin, tokens)
    except Exception as error:
        return {"verdict": "stock fails", "reason": summary(error)}
    try:
        distance = difference(expected, ours(model, tokens))
    except Exception as error:
        is_refusal = ours is not stock and isinstance(error, warpfit.Error)
        return {"verdict": "refused" if is_refusal else "wrong", "reason": summary(error)}
    rows = [row for row in ledger.entries() if row.subject == subject and row.calls]
    reason = "; ".join(row.detail for row in rows)
    is_served = any(row.replaced or row.detail.startswith("each runs") for row in rows)
    verdict = "served" if is_served else "left"
    with warpfit.disabled():
        if distance > tolerance:
            tolerance = min(2 * sensitivity_of(twin, [tokens], stock), _MOST_TOLERANCE)
    if distance > tolerance:
        verdict = "wrong"
    return {"verdict": verdict, "error": distance, "reason": reason}


def compare_uses(model_type: str, sensitivity: float) -> dict[str, Result]:
    return {use: _judge(model_type, use, max(TOLERANCE, 2 * sensitivity)) for use in USES}
