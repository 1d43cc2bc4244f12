"""Offers all that a module from `warpfit optimize` imports of warpfit.

Such modules outlive the release that wrote them. So this file keeps its place, these names keep
their meaning, and a new argument needs a default. tests/python/delivered/ holds one to prove it.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from warpfit._compat.fast_paths import allocator, view
from warpfit._compat.pytree import treespec_loads
from warpfit._compile.export.modules import Signature, Specialised
from warpfit._hf import hooks
from warpfit._ir.running import Run, Staged, laid, open_template
from warpfit._ops import resize  # noqa: F401
from warpfit._replay.programs import Replayed

__all__ = ["Staged", "allocator", "drop_in", "laid", "open_template", "view"]


def drop_in(
    model: nn.Module,
    run: Run,
    device: torch.device,
    *,
    results: str,
    updated: Sequence[int],
    is_replayable: bool,
    **signature: Any,
) -> nn.Module:
    """Wraps the model. `updated` has the places of the inputs that `run` changes."""
    hooks.install()
    run = Replayed.of(run, device, updated) if is_replayable else run
    return Specialised(model, run, Signature(**signature), treespec_loads(results))
