"""Importing this module makes PyTorch models run on warpfit's kernels."""

import importlib as _importlib

from warpfit._core import ledger as _ledger
from warpfit._core import runtime as _runtime
from warpfit._core import supported as _supported
from warpfit._core import switch as _switch

# They are imported late, since they need a PyTorch that warpfit supports.
_PATCHES = (
    *("_auto.discovery", "_auto.modules", "_hf.attention", "_hf.backbone", "_hf.linear_attention"),
    *("_hf.hooks", "_hf.loss", "_auto.optimizer", "_hf.generate.patch"),
)


def _install() -> None:
    _switch.is_off_by_environment()  # Warns of a bad value before a job has loaded its model.
    if (objection := _supported.TORCH.objection() or _runtime.outdated_nvrtc()) is not None:
        _ledger.decline("everything", objection, warn=True, calls=0)
        return
    for name in _PATCHES:
        _importlib.import_module(f"warpfit.{name}").install()


_install()
