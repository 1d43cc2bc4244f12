"""Shows which causal-LM types in Transformers can be exported.

Each is a tiny float32 model on a CPU, and is held to PyTorch and to stock's `generate()`.
"not built" means that no small configuration was found that stock runs.
"""

import tempfile
from collections import defaultdict

import torch
import transformers

import warpfit
from tools.coverage.tiny import tiny_model
from tools.coverage.training import Result

_VERDICTS = "with a KV cache", "without a KV cache", "refused", "not built", "unfinished"


def compare_export(model_type: str) -> Result:
    """An export that differs from stock is refused."""
    torch.manual_seed(0)
    try:
        model = tiny_model(model_type, torch.randint(3, 200, (2, 12)), is_random=False).eval()
    except Exception as failure:
        return {"verdict": "not built", "reason": repr(failure)[:200]}
    try:
        with tempfile.TemporaryDirectory() as folder:
            made = warpfit.export(model, folder)
    except warpfit.Error as refusal:
        return {"verdict": "refused", "reason": str(refusal)[:400]}
    verdict = _VERDICTS[bool(made.notes)]
    return {"verdict": verdict, "reason": " ".join(made.notes), "error": made.error}


def export_table(results: dict[str, Result]) -> str:
    """Returns the results as Markdown."""
    groups = defaultdict(list)
    for model_type, result in sorted(results.items()):
        groups[result["verdict"]].append(f"`{model_type}`")
    worst = max(result.get("error", 0.0) for result in results.values())
    lines = [
        f"# Exported models\n\n{__doc__}",
        f"Transformers {transformers.__version__}, PyTorch {torch.__version__.partition('+')[0]}, "
        f"{len(results)} types. The largest relative error is {worst:.0e}.",
        "",
        "| Result | Count | Types |",
        "|---|---|---|",
        *(f"| {each} | {len(groups[each])} | {', '.join(groups[each])} |" for each in _VERDICTS),
    ]
    return "\n".join(lines) + "\n"
