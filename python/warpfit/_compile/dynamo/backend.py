"""Is the function that `torch.compile(model, backend="warpfit")` gives each graph to."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import fx
from torch.compiler import disable

from warpfit._codegen.lowering import Role
from warpfit._compat.dynamo import RestartAnalysis, aot_module_simplified, boxed, traced_code
from warpfit._compat.fake_tensors import DATA_DEPENDENT
from warpfit._compile.dynamo import aot, mutations, overrides
from warpfit._compile.dynamo.partitioning import partition
from warpfit._compile.dynamo.programs import Program
from warpfit._compile.dynamo.repeats import merge_repeats
from warpfit._core import ledger, registry, switch
from warpfit._core.errors import ArgumentError
from warpfit._ir.running import Run, is_autocast_enabled

# A second trace is worth its time only for a graph that may hold an RMSNorm or a rotation.
_SIGNS = ({"rsqrt"}, {"pow", "mean"}, {"rms_norm"}, {"neg", "cat"})


def backend(
    module: fx.GraphModule,
    inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: dict[str, Any] | None = None,
) -> Callable[..., Any]:
    """Compiles one of Dynamo's graphs. Every `mode` tunes kernels, and replays where that helps."""
    if options:
        raise ArgumentError(f"the warpfit back end has no options, but got {', '.join(options)}")
    subject, is_enabled = _subject(), switch.enabled

    def as_stock(reason: str, *args: Any) -> Any:
        ledger.decline(subject, reason)
        return module.forward(*args)

    try:
        mutations.require_no_casts(module)
        holds = mutations.precondition(module)
        fused = _fused(module, inputs, subject)
    except RestartAnalysis:
        raise
    except DATA_DEPENDENT:
        return partial(as_stock, "a size or a number in it depends on the data")
    except Exception as error:  # If the program is at fault, stock raises its own error.
        return partial(as_stock, ledger.decline(subject, error, calls=0, stage="tracing"))

    def run(*args: Any) -> Any:
        if not is_enabled():
            return module.forward(*args)
        if holds is None or holds(args):
            return fused(*args)
        return as_stock("it writes to an argument that overlaps another, or is a slice", *args)

    return run


def _fused(module: fx.GraphModule, inputs: Sequence[Any], subject: str) -> Callable[..., Any]:
    plain: list[Program] = []

    def compiler(role: Role, traced: fx.GraphModule, _: Sequence[Any]) -> Callable[..., Any]:
        if role == "inference":  # The partitioner has done so for the others.
            merge_repeats(traced.graph)
            traced.recompile()
        program = Program(traced, role, subject + ", backward" * (role == "backward"))
        if role == "inference" and aot.is_plain(module, traced, inputs):
            plain.append(program)
        if role != "backward":
            return program
        # A backward pass may start inside another compiled function.
        return boxed(disable(partial(_without_autocast, program)))

    mutations.correct_layouts(module)
    overrides.put_into(module)
    rewritten = _with_written_kernels(module)
    mutations.keep_layouts(rewritten, module)
    wrapped = aot_module_simplified(
        rewritten,
        inputs,
        fw_compiler=partial(compiler, "forward"),
        bw_compiler=disable(partial(compiler, "backward")),
        inference_compiler=partial(compiler, "inference"),
        partition_fn=partition,
        decompositions=aot.decompositions(),
        keep_inference_input_mutations=True,
    )
    if not plain:
        return wrapped
    run = plain[0].__call__
    return lambda *args: run([*args])


def _without_autocast(run: Run, inputs: list[Any]) -> Sequence[Any]:
    """Runs a backward pass in the dtypes of its trace, wherever the caller starts it."""
    if not is_autocast_enabled():
        return run(inputs)
    with torch.autocast("cpu", enabled=False), torch.autocast("cuda", enabled=False):
        return run(inputs)


def _with_written_kernels(module: fx.GraphModule) -> fx.GraphModule:
    """The matchers are imported late, since that takes as long as fusing a small graph."""
    names = {getattr(each.target, "__name__", each.target) for each in module.graph.nodes}
    if not (registry.entries() or any(sign <= names for sign in _SIGNS)):
        return module
    from warpfit._compile.dynamo.known import with_known_ops

    return with_known_ops(module)


def _subject() -> str:
    """Names the function that is being compiled."""
    names = (getattr(code, "co_qualname", code.co_name) for code in traced_code())
    name = next(names, "a graph").rpartition("<locals>.")[2]
    # Dynamo runs a Sequential's forward itself, so its loop is the first code that it records.
    return f"{name.removesuffix('.__iter__')} (torch.compile)"
