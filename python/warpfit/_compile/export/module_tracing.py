"""Traces a module's forward pass without Dynamo, and leaves the module as it was."""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn

from warpfit._compat import pytree
from warpfit._compat.aot import aot_function, as_compiling, is_fake
from warpfit._compat.fake_tensors import DATA_DEPENDENT
from warpfit._compile.dynamo import aot, overrides
from warpfit._compile.export import provenance, recurrent
from warpfit._core.errors import Error, blamed_on


class Trace(NamedTuple):
    """Holds a graph that returns the leaves of `results`, and then a tensor for each `rebound`."""

    graph: fx.GraphModule
    results: pytree.TreeSpec
    rebound: tuple[str, ...]
    names: set[str]  # of the attributes and globals that the model's code may have read


class _Traced(BaseException):
    """Ends AOTAutograd's work once it has made the graph."""


def trace(model: nn.Module, state: list[str], inputs: list[Any], keywords: list[str]) -> Trace:
    """Traces on `inputs`: the tensors that `state` names, the arguments, and the `keywords`."""
    found: dict[str, Any] = {}
    name = type(model).__name__

    def flat(*values: Any) -> list[Any]:
        first_keyword = len(values) - len(keywords)
        named = dict(zip(keywords, values[first_keyword:], strict=True))
        before, args = dict(zip(state, values, strict=False)), values[len(state) : first_keyword]
        after = before.copy()
        # AOTAutograd calls this twice, and a call that is followed takes longer.
        followed = contextlib.nullcontext() if found["names"] else provenance.noting(found["names"])
        with _attributes_kept(model), recurrent.RecurrentMode(), overrides.OverrideMode(), followed:
            result = torch.func.functional_call(model, after, args, named, tie_weights=False)
        leaves, found["results"] = pytree.tree_flatten(result)
        found["rebound"] = tuple(key for key in state if after[key] is not before[key])
        return [*leaves, *(after[key] for key in found["rebound"])]

    def keep(gm: fx.GraphModule, example_inputs: Any) -> Any:
        found["graph"] = gm
        raise _Traced

    # Tensors of their own, since arguments that were one tensor here need not be so later.
    examples = [x.detach() if isinstance(x, Tensor) else x for x in inputs]
    options: Any = {"decompositions": aot.decompositions(), "keep_inference_input_mutations": True}
    # While "compiling", libraries stop looking at the data. The flag may reach other threads, so it
    # is a last resort, for `warpfit optimize`, which has its process to itself.
    for context in contextlib.nullcontext, as_compiling:
        found["names"] = set()
        with blamed_on(f"tracing {name}"), context(), torch.no_grad():
            try:
                with contextlib.suppress(_Traced):
                    aot_function(flat, keep, **options)(*examples)
                break
            except DATA_DEPENDENT as error:
                cause = error
    else:
        raise Error(
            f"what {name} does depends on the values in a tensor "
            f"({getattr(cause, 'func', 'a branch')}), so it cannot be traced whole; "
            'torch.compile(model, backend="warpfit") fuses its parts'
        ) from cause
    traced = Trace(**found)
    recurrent.put_back(traced.graph)
    outputs = traced.results.num_leaves + len(traced.rebound)
    if aot.arity(traced.graph) != (len(inputs), outputs):
        raise Error(f"{name} changes the shape of an argument, or two that overlap")
    return traced


@contextlib.contextmanager
def attributes_restored(model: nn.Module) -> Iterator[dict[str, dict[str, tuple[Any, Any]]]]:
    """Yields each module's attributes, and puts them back, so that no fake tensor stays in one."""
    modules = dict(model.named_modules())
    before = {path: _copied(vars(module)) for path, module in modules.items()}
    # On a GPU it would ask for the addresses of the traced weights.
    for module in modules.values():
        if isinstance(module, nn.RNNBase):
            vars(module)["flatten_parameters"] = lambda: None
    try:
        yield before
    finally:
        for path, module in modules.items():
            _restore(vars(module), before[path])


@contextlib.contextmanager
def _attributes_kept(model: nn.Module) -> Iterator[None]:
    """Also refuses a model that counts calls or fills a cache in them."""
    modules = dict(model.named_modules())
    with attributes_restored(model) as before:
        yield
        for path, module in modules.items():
            for key, value in vars(module).items():
                if not key.startswith("_flat_weight") and _is_new(value, before[path].get(key)):
                    place = f"{path}.{key}".removeprefix(".")
                    raise Error(f"{type(model).__name__} changes its attribute {place} as it runs")


def _copied(attributes: dict[str, Any]) -> dict[str, tuple[Any, Any]]:
    """Keeps each value, and for a list or a dictionary its content."""
    return {k: (v, v.copy() if type(v) in (list, dict) else v) for k, v in attributes.items()}


def _is_new(value: Any, before: tuple[Any, Any] | None) -> bool:
    if before is not None and isinstance(value, int | float) and value is not before[0]:
        return isinstance(before[0], int | float) and value != before[0]
    return any(isinstance(each, Tensor) and is_fake(each) for each in pytree.tree_leaves(value))


def _restore(attributes: dict[str, Any], before: dict[str, tuple[Any, Any]]) -> None:
    attributes.clear()
    for key, (value, content) in before.items():
        attributes[key] = value
        if content is not value:
            value.clear()
            value.extend(content) if isinstance(value, list) else value.update(content)
