"""Gives the patches one way to wrap a library's function, to mark it, and to probe it.

No patch asks for a version number. It first runs the library's function on small tensors and
compares the result with its own. If they differ, or the function is gone, the feature stays
stock's.
"""

import contextlib
import functools
import inspect
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from types import CodeType, MethodType, ModuleType
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from warpfit._compat import modes
from warpfit._core import ledger, switch, verify
from warpfit._core.context import scoped
from warpfit._core.errors import with_type

Function = Callable[..., Any]
Sample = Callable[..., Tensor]
_Patch = TypeVar("_Patch", bound=Function)

_MARK = "_warpfit"
_overrides: ContextVar[Mapping[nn.Module, Function]] = ContextVar("warpfit_forwards")
_lock = threading.Lock()


def wraps(stock: Function, trial: str = "", subject: str = "") -> Callable[[_Patch], _Patch]:
    """Gives a patch stock's name and our mark. With a trial, `run --verify` compares the two."""

    def decorate(patch: _Patch) -> _Patch:
        setattr(functools.update_wrapper(patch, stock), _MARK, True)
        return verify.part(trial, subject)(patch) if trial else patch

    return decorate


def replace(owner: object, name: str, wrap: Callable[[Function], Function]) -> None:
    """Wraps a function of a class or a Python module, unless it is gone or already wrapped."""
    stock = getattr(owner, name, None)
    if stock is not None and not hasattr(stock, _MARK):
        setattr(owner, name, wrap(stock))


def rebind(stock: Function, patch: Function) -> None:
    """Gives the patch each name that a module has for the function, so that `is` still holds."""
    for module in sys.modules.copy().values():
        if not issubclass(type(module), ModuleType):
            continue
        # A lazy module would load itself if it were asked for its attributes.
        scope = object.__getattribute__(module, "__dict__")
        scope.update({name: patch for name, value in scope.copy().items() if value is stock})


def unpatched_forwards(cls: type) -> Iterator[tuple[Any, Function, CodeType]]:
    """Yields each base that defines one, its `forward`, and the code behind any decorators."""
    for owner in cls.__mro__:
        forward = vars(owner).get("forward")
        if inspect.isfunction(forward) and not hasattr(forward, _MARK):
            yield owner, forward, getattr(inspect.unwrap(forward), "__code__", forward.__code__)


@dataclass(eq=False)
class _Override:
    module: nn.Module
    original: Function | None
    users: int = 0

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        forward = _overrides.get({}).get(self.module, type(self.module).forward)
        return forward(self.module, *args, **kwargs)


@contextlib.contextmanager
def overridden(forwards: Mapping[nn.Module, Function]) -> Iterator[None]:
    """Gives these modules another `forward` on this thread only: others may run the same model."""
    overrides = []
    with _lock:
        for module in forwards:
            if not isinstance(own := vars(module).get("forward"), _Override):
                own = vars(module)["forward"] = _Override(module, own)
            own.users += 1
            overrides.append(own)
    try:
        with scoped(_overrides, {**_overrides.get({}), **forwards}):
            yield
    finally:
        with _lock:
            for each in overrides:
                each.users -= 1
                if not each.users and each.original is None:
                    vars(each.module).pop("forward", None)
                elif not each.users:
                    vars(each.module)["forward"] = each.original


def has_own_forward(module: nn.Module) -> bool:
    """Tells whether someone else has given this instance a `forward` other than its class's."""
    own = vars(module).get("forward")
    own = own.original if isinstance(own, _Override) else own
    # Transformers 4 leaves the class's on a module from which it has collected outputs.
    return own is not None and own != MethodType(type(module).forward, module)


def passes(subject: str, probe: Callable[[Sample], tuple[Any, Any]]) -> bool:
    """Tells whether stock's results in `probe` agree with ours. If not, the report says so.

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
        reason = f"the library's function has changed: {with_type(error)}"
    else:
        return True
    ledger.decline(subject, reason)
    return False


def keywords_read_by(function: Function) -> set[str]:
    """Returns its parameters, and any name that it may look up among further keywords."""
    code = inspect.unwrap(function).__code__
    names = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    return {*names, *(x for x in code.co_consts if isinstance(x, str) and x.isidentifier())}


def any_is_set(names: set[str], keywords: Mapping[str, Any]) -> bool:
    """Tells whether a call gives any of these keywords a value other than None or False."""
    return any(
        keywords[x] is not None and keywords[x] is not False for x in names & keywords.keys()
    )


def first_reason(obstacles: Mapping[str, object]) -> str | None:
    """Returns the first reason to decline whose condition holds."""
    return next((reason for reason, holds in obstacles.items() if holds), None)
