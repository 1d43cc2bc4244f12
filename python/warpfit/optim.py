"""Provides optimizers that run on warpfit's kernels, with or without `warpfit.auto`."""

from collections.abc import Callable as _Callable
from typing import Any as _Any

import torch as _torch

from warpfit._compat import optimizers as _optimizers
from warpfit._ops import adamw as _adamw

__all__ = ["AdamW"]


class AdamW(_torch.optim.AdamW):
    """Stands in for `torch.optim.AdamW`, with the same arguments, results and `state_dict`.

    `fused` defaults to True unless `foreach` or `differentiable` is given, or a parameter is
    complex.
    """

    def __init__(self, params: _Any, *args: _Any, **kwargs: _Any) -> None:
        super().__init__(params, *args, **kwargs)
        chosen = self.defaults
        is_free = "fused" not in kwargs and chosen["foreach"] is None
        if is_free and not chosen["differentiable"] and all(map(_can_fuse, self.param_groups)):
            for settings in (chosen, *self.param_groups):
                settings["fused"] = True
        self._tell_loss_scalers()

    def __setstate__(self, state: dict[str, _Any]) -> None:
        super().__setstate__(state)
        self._tell_loss_scalers()  # A loaded state brings the form that it was saved in.

    def _tell_loss_scalers(self) -> None:
        """Only the fused form unscales gradients and skips a step by itself."""
        _optimizers.set_unscales_gradients(self, all(group["fused"] for group in self.param_groups))

    def step(self, closure: _Callable[[], _Any] | None = None) -> _Any:
        """Updates the parameters, and returns the closure's loss if there is a closure."""
        is_on_host = not all(group["fused"] or group["capturable"] for group in self.param_groups)
        if is_on_host and _is_captured():
            raise RuntimeError("AdamW must be fused or capturable to be captured in a CUDA Graph")
        loss = None
        if closure is not None:
            with _torch.enable_grad():
                loss = closure()
        with _torch.set_grad_enabled(self.defaults["differentiable"]):
            for group in self.param_groups:
                self._step_group(group)
        return loss

    def _step_group(self, group: dict[str, _Any]) -> None:
        tensors = _adamw.Tensors([], [], [], [], [], [])
        options = {name: group[name] for name in _adamw.GROUP_OPTIONS}
        options["has_complex"] = _optimizers.gather(self, group, tensors)
        options["beta1"], options["beta2"] = group["betas"]
        for name in ("grad_scale", "found_inf"):  # GradScaler sets these around a step.
            options[name] = getattr(self, name, None)
        if _torch.compiler.is_compiling():
            _adam(*tensors, **options)
        else:
            _adamw.step(_adam, tensors, options)


def _adam(*tensors: list[_torch.Tensor], **options: _Any) -> None:
    _adamw.in_any_layout(_optimizers.stock_adam, *tensors, **options)


def _can_fuse(group: dict[str, _Any]) -> bool:
    is_free = group["fused"] is None and group["foreach"] is None
    return is_free and all(
        each.is_floating_point() and (each.is_cuda or each.is_cpu) for each in group["params"]
    )


def _is_captured() -> bool:
    return (
        not _torch.compiler.is_compiling()
        and _torch.cuda.is_initialized()
        and _torch.cuda.is_current_stream_capturing()
    )
