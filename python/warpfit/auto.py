"""Makes PyTorch models run on warpfit's kernels, from the moment that it is imported."""

from warpfit._core import ledger as _ledger
from warpfit._core import runtime as _runtime
from warpfit._core import supported as _supported
from warpfit._core import switch as _switch


def _install() -> None:
    if _switch.is_off_by_environment():
        return
    if (objection := _supported.TORCH.objection() or _runtime.outdated_nvrtc()) is not None:
        _ledger.decline("everything", objection, warn=True, calls=0)
        return
    from warpfit._auto import patches  # It needs a PyTorch that warpfit supports.

    patches.apply()


_install()
