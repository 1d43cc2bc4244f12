"""Lists all that `import warpfit.auto` patches, when, and by which function."""

import functools
from collections.abc import Callable
from typing import Any

from warpfit._auto import discovery, modules, optimizer
from warpfit._auto.discovery import at_import, on_model_class, on_module_class, with_transformers
from warpfit._core import ledger
from warpfit._hf import attention, backbone, hooks, linear_attention, loss, whole_calls
from warpfit._hf.generate import patch as generate
from warpfit._ops import attention_plans, contests

# A function may be called many times, and must wrap nothing twice. If it raises, its
# subject stays stock's and the report says why. Rows with the same moment apply in this order.
PATCHES: tuple[tuple[str, Callable[[Any], None], Callable[..., object]], ...] = (
    ("the call of a module", at_import, discovery.install),
    ("hooks", at_import, hooks.install),
    ("programs", at_import, modules.hide_from_dynamo),
    ("attention", at_import, attention_plans.install),
    ("matrix products", at_import, contests.install),
    ("AdamW", at_import, optimizer.patch_adam),
    ("gradient clipping", at_import, optimizer.patch_clipping),
    ("a layer's forward", on_module_class, modules.patch_forward),
    ("linear attention", on_module_class, linear_attention.patch_functions),
    ("attention", with_transformers, attention.install),
    ("language-model loss", with_transformers, loss.install),
    ("generate()", with_transformers, generate.install),
    ("a backbone's forward", on_model_class, backbone.patch_forward),
    ("a model's forward", on_model_class, loss.patch_forward),
    ("a whole call's graph", on_model_class, whole_calls.patch_forward),
)


@functools.cache
def apply() -> None:
    """Applies each patch now, or schedules it for its moment."""
    for subject, when, patch in PATCHES:
        when(functools.partial(_attempt, subject, patch))


def _attempt(subject: str, patch: Callable[..., object], *found: object) -> None:
    try:
        patch(*found)
    except Exception as error:  # Any class may come here, and the job must go on.
        ledger.decline(subject, error, calls=0, stage="patching")
