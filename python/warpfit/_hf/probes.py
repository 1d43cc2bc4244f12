"""Checks by its behaviour that a library's function is the one that a patch was written for."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from warpfit._compat import modes
from warpfit._core import ledger, switch
from warpfit._core.errors import summary

Sample = Callable[..., Tensor]


def passes(subject: str, probe: Callable[[Sample], tuple[Any, Any]]) -> bool:
    """Whether the two results of `probe` agree. If not, the report says so under `subject`.

    The probe is given a function that makes random float32 tensors on the CPU from a shape.
    """
    generator = torch.Generator().manual_seed(0)

    def sample(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")

    try:
        with (
            switch.suspended(),
            modes.without_dispatch_modes(),
            torch.no_grad(),
            torch.device("cpu"),
            torch.autocast("cpu", enabled=False),
        ):
            # Products are in bfloat16 if the user has lowered float32's precision.
            tolerance = 1e-4 if torch.get_float32_matmul_precision() != "medium" else 1e-1
            torch.testing.assert_close(*probe(sample), rtol=tolerance, atol=tolerance)
    except AssertionError:
        reason = "the library's function computes something other than the kernel"
    except Exception as error:  # Whatever it is, it is not what the patch knows.
        reason = f"the library's function has changed: {type(error).__name__}: {summary(error)}"
    else:
        return True
    ledger.decline(subject, reason)
    return False


def keywords_read_by(function: Callable[..., Any]) -> set[str]:
    """Its parameters, and any name that it may look up among further keywords."""
    code = inspect.unwrap(function).__code__
    names = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    return {*names, *(x for x in code.co_consts if isinstance(x, str) and x.isidentifier())}


def is_set(argument: object) -> bool:
    return argument is not None and argument is not False
