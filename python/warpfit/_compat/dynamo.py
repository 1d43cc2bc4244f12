"""Reaches what a back end needs of Dynamo and AOTAutograd. Importing this imports both."""

from collections.abc import Callable
from typing import Any

from torch import _guards, fx
from torch._dynamo.exc import RestartAnalysis as RestartAnalysis
from torch._functorch.aot_autograd import aot_module_simplified as aot_module_simplified


def boxed(function: Any) -> Callable[..., Any]:
    """Tells AOTAutograd that the function takes its inputs as one list, which it may empty."""
    function._boxed_call = True
    return function  # type: ignore[no-any-return]


def outside_tracing() -> Any:
    """Returns a context in which a trace does not count as Dynamo's own."""
    return _guards.tracing(None)


def traced_code() -> list[Any]:
    """Returns the code objects of the user's that Dynamo has traced for this graph."""
    codes: Any = getattr(_guards.TracingContext, "get_traced_code", tuple)() or ()
    return [code for code in codes if "torch/_dynamo" not in code.co_filename]


def copy_sources(theirs: fx.GraphModule, ours: fx.GraphModule) -> None:
    """Copies the marks that tell AOTAutograd which inputs Dynamo can guard against aliasing."""
    inputs: Any = (each.graph.find_nodes(op="placeholder") for each in (theirs, ours))
    for original, copy in zip(*inputs, strict=True):
        copy._dynamo_source = original._dynamo_source
    ours.meta, ours._param_name_to_source = theirs.meta, theirs._param_name_to_source
