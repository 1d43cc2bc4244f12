"""`torch.compile(model, backend="warpfit")`."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from torch import fx
from torch._functorch.aot_autograd import aot_module_simplified
from torch._guards import TracingContext
from torch.compiler import disable

from warpfit import _switch
from warpfit._check import registry
from warpfit._errors import ArgumentError
from warpfit._fusion import tracing
from warpfit._fusion.programs import Program, Role

# A second trace is worth its time only for a graph that may hold an RMSNorm or a rotation.
_SIGNS = ({"rsqrt"}, {"pow", "mean"}, {"rms_norm"}, {"neg", "cat"})


def backend(
    module: fx.GraphModule,
    inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: dict[str, Any] | None = None,
) -> Callable[..., Any]:
    """Every `mode` gets the same: kernels are always tuned, and graphs used where they help."""
    if options:
        raise ArgumentError(f"the warpfit back end has no options, but got {', '.join(options)}")
    subject = _subject()
    plain: list[Program] = []

    def compiler(role: Role, traced: fx.GraphModule, _: Sequence[Any]) -> Callable[..., Any]:
        program = Program(traced, role, subject + ", backward" * (role == "backward"))
        if role == "inference" and tracing.is_plain(module, traced, inputs):
            plain.append(program)
        if role != "backward":
            return program
        # A backward pass may start inside another compiled function.
        hidden: Any = disable(program.__call__)
        hidden._boxed_call = True
        return hidden  # type: ignore[no-any-return]

    wrapped = aot_module_simplified(
        _with_written_kernels(module),
        inputs,
        fw_compiler=partial(compiler, "forward"),
        bw_compiler=disable(partial(compiler, "backward")),
        inference_compiler=partial(compiler, "inference"),
        partition_fn=tracing.partition,
        decompositions=tracing.decompositions(),
        keep_inference_input_mutations=True,
    )
    is_enabled = _switch.enabled
    if not plain:
        return lambda *args: wrapped(*args) if is_enabled() else module(*args)
    run = plain[0].__call__
    return lambda *args: run([*args]) if is_enabled() else module(*args)


def _with_written_kernels(module: fx.GraphModule) -> fx.GraphModule:
    """The matchers are imported late, since that takes as long as fusing a small graph."""
    if registry.entries():
        from warpfit._fusion.substitution import substitute

        substitute(module)
    names = {getattr(each.target, "__name__", each.target) for each in module.graph.nodes}
    if not any(sign <= names for sign in _SIGNS):
        return module
    from warpfit._fusion.known import with_known_ops

    return with_known_ops(module)


def _subject() -> str:
    """The function that is being compiled."""
    codes = TracingContext.get_traced_code() or ()
    names = (
        getattr(code, "co_qualname", code.co_name)
        for code in codes
        if "torch/_dynamo" not in code.co_filename
    )
    name = next(names, "a graph").rpartition("<locals>.")[2]
    # Dynamo runs a Sequential's forward itself, so its loop is the first code that it records.
    return f"{name.removesuffix('.__iter__')} (torch.compile)"
