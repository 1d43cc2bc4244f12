"""Shows what `import warpfit.auto` does with every causal-LM type in Transformers.

Each type is shrunk, and takes two training steps in float32 on a CPU. Its loss and gradients must
be stock's to 1e-4. A sensitive type may differ by twice the change in stock's own results when each
weight moves by one rounding.

- "whole layers" means that every layer ran as one program, and "parts" that some ran in parts.
- "not built" means that no small configuration was found that stock trains on text alone.
  Some types need timm, an image, audio codes or another model's states.

Experts that are served get their kernels even if the layer around them runs in parts. A layer is in
parts if it has a `with` block, computes on its KV cache as latent attention does, keeps other state
there, or takes steps that differ from call to call.

Each type is then given a padded batch, a packed row and a left-padded `generate()`. "served" means
that the padding was skipped, the samples were kept apart, or the decoding step ran. "left" means
that this did not apply and the results are right, and "refused" that an error says to pad instead.
"""

from collections import Counter, defaultdict

import torch
import transformers

from tools.coverage.training import Result
from tools.coverage.uses import USES


def table(results: dict[str, Result]) -> str:
    counts = Counter(result["verdict"] for result in results.values())
    sensitive = {name: result for name, result in results.items() if result.get("sensitivity")}
    worst = max(results[name].get("error", 0.0) for name in results.keys() - sensitive.keys())
    groups = defaultdict(list)
    for model_type, result in sorted(results.items()):
        families = {_family(op) for op in result.get("ops", ())}
        groups[result["verdict"], ", ".join(sorted(families))].append(f"`{model_type}`")
    order = ["whole layers", "parts", "stock", "not built", "unfinished", "wrong"]
    lines = [
        f"# Models\n\n{__doc__}",
        f"Transformers {transformers.__version__}, PyTorch {torch.__version__.partition('+')[0]}, "
        f"{len(results)} types. The largest relative error, but for the sensitive "
        f"types, is {worst:.0e}.",
        "",
        "| Result | Types |",
        "|---|---|",
        *(f"| {verdict} | {counts[verdict]} |" for verdict in order),
        "",
        "| Result | Kernels | Types |",
        "|---|---|---|",
    ]
    for key in sorted(groups, key=lambda key: (order.index(key[0]), -len(groups[key]), key)):
        lines.append(f"| {key[0]} | {key[1]} | {', '.join(groups[key])} |")
    lines += ["", "| Sensitive type | Error | Stock's own change |", "|---|---|---|"]
    for name, result in sorted(sensitive.items()):
        lines.append(f"| `{name}` | {result['error']:.1e} | {result['sensitivity']:.1e} |")
    return "\n".join([*lines, "", *_mixtures(results), "", *_uses(results)]) + "\n"


def _family(op: str) -> str:
    if "rotary" in op or op == "rope":
        return "RoPE"
    names = {"layer_norm": "LayerNorm", "swiglu": "SwiGLU", "geglu": "GeGLU", "silu": "SiLU"}
    return "RMSNorm" if "rms_norm" in op else (names | {"gelu": "GELU"}).get(op, op)


def _mixtures(results: dict[str, Result]) -> list[str]:
    groups = defaultdict(list)
    for name, result in sorted(results.items()):
        if result.get("has_experts"):
            is_served = "experts" in result["ops"]
            own = (reason for reason in result["left"].values() if "experts" in reason)
            reason = result["reason"] if is_served else next(own, result["reason"])
            groups[not is_served, reason].append(f"`{name}`")
    return [
        "| Experts | Why its layers are in parts, if they are | Types |",
        "|---|---|---|",
        *(
            f"| {'stock' if is_stock else 'served'} | {reason} | {', '.join(types)} |"
            for (is_stock, reason), types in sorted(groups.items())
        ),
    ]


def _uses(results: dict[str, Result]) -> list[str]:
    lines = ["| Use | Result | Count | Types |", "|---|---|---|---|"]
    for use in USES:
        verdicts = {name: x["uses"][use]["verdict"] for name, x in results.items() if "uses" in x}
        for verdict in ("served", "left", "refused", "stock fails", "wrong"):
            names = [f"`{name}`" for name in sorted(verdicts) if verdicts[name] == verdict]
            if names or verdict == "wrong":
                listed = "The rest" if verdict == "left" else ", ".join(names)
                lines.append(f"| {use} | {verdict} | {len(names)} | {listed} |")
    return lines
