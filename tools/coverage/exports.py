"""Exports a tiny model of a type, and holds it to stock's `generate()`."""

import tempfile
from collections import defaultdict
from typing import Any

import torch
import transformers

import warpfit
from tools.coverage.tiny import tiny_model
from tools.coverage.training import Result
from warpfit._hf.export.decoder import Decoder

_ALLOWED, _STEPS = 1e-4, 4
_VERDICTS = "with a KV cache", "without a KV cache", "refused", "not built", "unfinished", "wrong"


def compare_export(model_type: str) -> Result:
    """The export compares its plan with a decoder's step, and this that step with `generate()`."""
    torch.manual_seed(0)
    tokens = torch.randint(3, 200, (2, 12))
    try:
        model = tiny_model(model_type, tokens, is_random=False).eval()
        with warpfit.disabled(), torch.no_grad():
            error = _distance_from_generate(model, tokens[:1])
    except Exception as failure:
        return {"verdict": "not built", "reason": repr(failure)[:200]}
    try:
        with tempfile.TemporaryDirectory() as folder:
            made = warpfit.export(model, folder)
    except warpfit.Error as refusal:
        return {"verdict": "refused", "reason": str(refusal)[:400]}
    if not error <= _ALLOWED:
        return {"verdict": "wrong", "reason": f"its logits are {error:.1e} from generate()'s"}
    verdict = _VERDICTS[bool(made.notes)]
    return {"verdict": verdict, "reason": " ".join(made.notes), "error": max(error, made.error)}


def _distance_from_generate(model: Any, prompt: torch.Tensor) -> float:
    stock = model.generate(
        prompt,
        attention_mask=torch.ones_like(prompt),
        do_sample=False,
        min_new_tokens=_STEPS,
        max_new_tokens=_STEPS,
        output_logits=True,
        return_dict_in_generate=True,
    )
    zero = prompt.new_zeros(1)
    ours = Decoder(model)(stock.sequences[:, :-1], zero, zero)["logits"]
    return float((ours - stock.logits[-1]).norm() / stock.logits[-1].norm())


def export_table(results: dict[str, Result]) -> str:
    """Returns the results as Markdown."""
    groups = defaultdict(list)
    for model_type, result in sorted(results.items()):
        groups[result["verdict"]].append(f"`{model_type}`")
    worst = max(result.get("error", 0.0) for result in results.values())
    lines = [
        f"Transformers {transformers.__version__}, PyTorch {torch.__version__.partition('+')[0]}, "
        f"{len(results)} types. The largest relative error is {worst:.0e}.",
        "",
        "| Result | Count | Types |",
        "|---|---|---|",
        *(f"| {each} | {len(groups[each])} | {', '.join(groups[each])} |" for each in _VERDICTS),
    ]
    return "\n".join(lines) + "\n"
