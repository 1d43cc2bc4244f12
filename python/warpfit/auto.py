"""Importing this module makes PyTorch models run on warpfit's kernels."""

import importlib as _importlib

from warpfit import _ledger, _runtime, _supported, _switch

# They are imported late, since they need a PyTorch that warpfit supports.
_PATCHES = (
    *("discovery", "modules", "attention", "bodies", "linear_attention"),
    *("loss", "optimizer", "generation"),
)


def _install() -> None:
    _switch.is_off_by_environment()  # Warns of a bad value before a job has loaded its model.
    if (objection := _supported.TORCH.objection() or _runtime.outdated_nvrtc()) is not None:
        _ledger.warn_once(f"running stock PyTorch instead: {objection}")
        _ledger.left("everything", objection)
        return
    for name in _PATCHES:
        _importlib.import_module(f"warpfit._patch.{name}").install()


_install()
