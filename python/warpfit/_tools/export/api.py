"""Implements `warpfit.export`."""

import bisect
import functools
import inspect
import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from warpfit._core import switch
from warpfit._core.errors import ArgumentError
from warpfit._export import assembly, blame, folder, tracing
from warpfit._export.attention import CAPACITY, FRESH
from warpfit._export.plan import Plan
from warpfit._export.tracing import Input, Trace
from warpfit._hf.export import substitutes
from warpfit._ir.literals import is_name
from warpfit._tools.export import verification

Axes = Mapping[str, Sequence[str | None]]


class Exported(NamedTuple):
    """Says what an export has made."""

    tensors: dict[str, str]  # each input and output, as in "f32[batch, 1000]"
    requirements: list[str]  # on the lengths
    error: float  # the largest, against PyTorch, in the norm
    notes: list[str]


def export(
    model: nn.Module,
    path: str | os.PathLike[str],
    inputs: Sequence[Any] | Mapping[str, Any] | None = None,
    *,
    lengths: Axes | None = None,
) -> Exported:
    """Writes a folder that the C library can run, once its results have matched PyTorch's.

    `inputs` are example arguments, by place or by name. Without them the model must be a causal LM
    of Transformers, and becomes a decoder. `lengths` names each input's axes that vary, with None
    for the others. By default the first axis is "batch", and the second of integers is "tokens".

    Only tensors outside any list become inputs. Other arguments keep the values that they have
    here.
    """
    with folder.drafting(Path(path)) as draft:
        return export_into(draft, model, inputs, lengths)


def export_into(draft: Path, model: nn.Module, inputs: Any, lengths: Axes | None) -> Exported:
    """Does the same in a folder that is there already."""
    with switch.disabled(), torch.no_grad():
        if inputs is None:
            return _decoder(model, draft)
        return _forward(model, draft, _by_name(model, inputs), lengths)


def _summary(plan: Plan, error: float) -> Exported:
    ports = (each for each in plan.buffers if each["role"] in ("input", "output"))
    tensors = {x["name"]: f"{x['dtype']}[{', '.join(map(str, x['shape']))}]" for x in ports}
    return Exported(tensors, [*map(str, plan.document()["requires"])], error, [])


def _planned(trace: Trace, run: Callable[[], object]) -> Plan:
    try:
        return assembly.plan_of(trace)
    except blame.Unsupported as error:
        raise blame.refusal(error.op, blame.line_calling(error.op, run), error.reason) from None


def _decoder(model: nn.Module, draft: Path) -> Exported:
    if "transformers" in sys.modules:
        from warpfit._hf.export import decoder
    if "transformers" not in sys.modules or not decoder.is_decoder(model):
        raise ArgumentError(f"a {type(model).__name__} is no causal LM, so it needs example inputs")
    step = decoder.Decoder(model)
    try:
        return _checked_decoder(step, step.trace(has_cache=True), draft)
    except (ArgumentError, verification.Mismatch) as error:
        is_mismatch = isinstance(error, verification.Mismatch)
        reason = "its results differ with one" if is_mismatch else str(error)
    # Only now is the traceback gone, and with it the first try's copy of the weights.
    made = _checked_decoder(step, step.trace(has_cache=False), draft)
    note = f"It has no KV cache, so each token reads the whole sequence again: {reason}"
    return made._replace(notes=[note])


def _checked_decoder(step: Any, trace: Trace, draft: Path) -> Exported:
    ids = torch.zeros(2, 9, dtype=torch.int64, device=step.device)
    plan = _planned(trace, functools.partial(step, ids, ids[0, :1], ids[:, 0]))
    verification.require_every_length(plan)
    for name in CAPACITY, FRESH:  # The library looks for them in every decoder, cached or not.
        plan.length(name)
    # A branch on the length holds for the whole sequence, of which a cached step sees only a part.
    generation = plan.extras["generation"] = step.generation()
    generation["max_tokens"] = bisect.bisect_left(
        range(1, generation["max_tokens"] + 1),
        True,
        key=lambda tokens: not plan.takes({"batch": 1, "tokens": tokens}),
    )
    folder.write(plan, draft)
    return _summary(plan, verification.of_decoder(draft, plan, step))


def _by_name(model: nn.Module, inputs: Any) -> dict[str, Any]:
    """Gives each argument the name of its parameter, and a number if `*args` takes it."""
    if isinstance(inputs, Mapping):
        return dict(inputs)
    inputs = [inputs] if isinstance(inputs, Tensor) else inputs
    parameters = inspect.signature(model.forward).parameters.values()
    names = [each.name for each in parameters if each.kind == each.POSITIONAL_OR_KEYWORD]
    is_named = len(names) >= len(inputs)
    return {names[place] if is_named else f"*{place}": x for place, x in enumerate(inputs)}


def _forward(
    model: nn.Module, draft: Path, given: dict[str, Any], lengths: Axes | None
) -> Exported:
    ports = {name: name.replace("*", "input") for name, x in given.items() if isinstance(x, Tensor)}
    examples = {port: given[name] for name, port in ports.items()}
    if not examples:
        raise ArgumentError("the inputs must have a tensor among them, outside any list")

    def function(**tensors: Tensor) -> dict[str, Tensor]:
        values = given | {name: tensors[port] for name, port in ports.items()}
        args = [values.pop(name) for name in given if name.startswith("*")]
        results = dict(_outputs("", model(*args, **values)))
        return {f"output.{name}" if name in examples else name: x for name, x in results.items()}

    inputs, usual = _described(examples, _usual_axes(examples) if lengths is None else lengths)
    with substitutes.installed(model):
        trace = tracing.trace(model, function, inputs, usual)
    plan = _planned(trace, functools.partial(function, **examples))
    folder.write(plan, draft)
    return _summary(plan, verification.of_function(draft, plan, function, examples, inputs))


def _outputs(name: str, result: Any) -> Iterator[tuple[str, Tensor]]:
    if isinstance(result, Tensor):
        yield name or "output", result
    elif isinstance(result, Mapping | list | tuple):
        is_named = isinstance(result, Mapping)
        for key, each in result.items() if is_named else enumerate(result):  # type: ignore[union-attr]
            yield from _outputs(
                f"{name}.{key}" if name else str(key) if is_named else f"output.{key}", each
            )
    elif result is not None:
        raise ArgumentError(
            f"it returns a {type(result).__name__} as {name or 'its result'}, which is no tensor"
        )


def _usual_axes(examples: Mapping[str, Tensor]) -> Axes:
    """The first input that has such an axis says which size it has."""
    batch = next((len(x) for x in examples.values() if x.dim()), None)
    whole = [x for x in examples.values() if x.dim() == 2 and x.dtype in (torch.int32, torch.int64)]
    sizes = {"batch": batch, "tokens": whole[0].shape[1] if whole else None}
    return {
        name: [
            axis if n == size else None
            for (axis, size), n in zip(sizes.items(), x.shape, strict=False)
        ]
        for name, x in examples.items()
    }


def _described(
    examples: Mapping[str, Tensor], lengths: Axes
) -> tuple[dict[str, Input], dict[str, int]]:
    if unknown := lengths.keys() - examples.keys():
        raise ArgumentError(
            f"`lengths` has {min(unknown)!r}, but the inputs are {', '.join(examples)}"
        )
    inputs, usual = {}, dict[str, int]()
    for name, x in examples.items():
        if len(named := lengths.get(name, ())) > x.dim():
            raise ArgumentError(f"`lengths` has {len(named)} axes for {name}, which has {x.dim()}")
        axes: list[int | str] = list(x.shape)
        for axis, length in enumerate(named):
            if length is None:
                continue
            if not is_name(length) or usual.setdefault(length, x.shape[axis]) != x.shape[axis]:
                raise ArgumentError(
                    f"the length {length!r} must be a name, with one size in all inputs"
                )
            axes[axis] = length
        inputs[name] = Input(x.dtype, x.device, axes)
    return inputs, usual
