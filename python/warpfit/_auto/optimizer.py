"""Puts kernels under PyTorch's AdamW and `clip_grad_norm_`.

What those two call is rebound. They themselves stay, so it does not matter who imported them first.

Adam without weight decay, `GradScaler` and a tensor as the learning rate are served too. Gradients
are clipped with no wait for the device. Each form keeps its rounding: in 16 bits the fused one
rounds once, and the others after every operation. The total norm is rounded once, where PyTorch
also rounds each tensor's, so in 16 bits the two can differ in the last place.

Stock runs for `amsgrad`, `differentiable`, tensors as betas, 16-bit parameters that are
`capturable` but not `fused`, and norms other than 2. It also runs for tensors that are float64,
complex, not contiguous, in shared memory with another, made in inference mode, or subclasses such
as DTensor.
"""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils import clip_grad

from warpfit._compat import optimizers
from warpfit._compat.eager import is_on
from warpfit._core import ledger
from warpfit._core.errors import Declined
from warpfit._hf import patching
from warpfit._ops import adamw, clip

_Tensors = Tensor | Iterable[Tensor]


def patch_adam() -> None:
    """Wraps the function that takes the step of PyTorch's Adam and AdamW."""
    patching.replace(optimizers.adam_module, "adam", _fast_adam)


def patch_clipping() -> None:
    """Wraps the two halves of `clip_grad_norm_`, also under their public names."""
    halves: dict[str, Any] = {
        optimizers.TOTAL_NORM: _fast_norm,
        optimizers.CLIP_WITH_NORM: _fast_clip,
    }
    if not all(hasattr(clip_grad, name) for name in halves):
        raise Declined("this PyTorch clips gradients in an unknown way")
    for name, wrap in halves.items():
        patching.replace(clip_grad, name, wrap)
        setattr(torch.nn.utils, name.removeprefix("_"), getattr(clip_grad, name))


def _listed(tensors: _Tensors) -> list[Tensor]:
    return [tensors] if isinstance(tensors, Tensor) else list(tensors)


def _are_unset(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Tells whether these, the arguments from `foreach` on, leave the result alone."""
    others = *args[1:], *(given for name, given in kwargs.items() if name != "foreach")
    return all(given is None for given in others)


def _fast_adam(stock: Callable[..., None]) -> Callable[..., None]:
    @patching.wraps(stock, "in_place", adamw.SUBJECT)
    def adam(*args: Any, **options: Any) -> None:
        # Any other form of call is not the optimizer's, or has an option from a newer PyTorch.
        if is_on() and len(args) == len(adamw.Tensors._fields) and options.keys() == adamw.OPTIONS:
            return adamw.step(stock, adamw.Tensors(*args), options)
        if is_on():
            ledger.decline(adamw.SUBJECT, "it is called in an unknown way")
        return stock(*args, **options)

    return adam


def _fast_norm(stock: Callable[..., Tensor]) -> Callable[..., Tensor]:
    @patching.wraps(stock, "norm", "the norm of the gradients")
    def total_norm(
        tensors: _Tensors,
        norm_type: float = 2.0,
        error_if_nonfinite: bool = False,
        *args: Any,
        **kwargs: Any,
    ) -> Tensor:
        if is_on() and float(norm_type) == 2 and _are_unset(args, kwargs):
            tensors = _listed(tensors)
            norm = clip.total_norm(tensors)
            if norm is not None and (not error_if_nonfinite or norm.isfinite()):
                return norm
        return stock(tensors, norm_type, error_if_nonfinite, *args, **kwargs)

    return total_norm


def _fast_clip(stock: Callable[..., None]) -> Callable[..., None]:
    @patching.wraps(stock, "clipping", clip.SUBJECT)
    def clip_with_norm(
        parameters: _Tensors, max_norm: float, total_norm: Tensor, *args: Any, **kwargs: Any
    ) -> None:
        is_scalar = type(total_norm) is Tensor and total_norm.dim() == 0
        if is_on() and is_scalar and _are_unset(args, kwargs):
            parameters = _listed(parameters)
            grads = [grad for p in parameters if (grad := p.grad) is not None]
            with torch.no_grad():
                if clip.clip(grads, float(max_norm), total_norm):
                    return
        stock(parameters, max_norm, total_norm, *args, **kwargs)

    return clip_with_norm
