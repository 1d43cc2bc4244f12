"""Makes a PyTorch operator of a user's template."""

import hashlib
import inspect
import os
import re
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from warpfit._compat.pytree import tree_map_only
from warpfit._core import contract
from warpfit._core.contract import Contract, Declaration, gradient_of
from warpfit._core.errors import ArgumentError
from warpfit._core.template import INOUT, SCALAR, Parameter
from warpfit._ops.routing import vjp
from warpfit._ops.user_template import UserTemplate, read_declaration

_names: Counter[str] = Counter()


def custom_op(
    template: str | os.PathLike[str],
    reference: Callable[..., Any],
    backward: str | os.PathLike[str] | None = None,
) -> Callable[..., Any]:
    """Returns an operator that runs the template, and is called as `reference` is.

    It works under autograd, `torch.compile` and graph capture. `backward` is a template that reads
    `dNAME` for a result and writes `dNAME` for an input. Any other gradient is the reference's.
    """
    declaration = read_declaration(Path(template))
    if changed := [name for name, line in declaration.items() if line.role == INOUT]:
        raise ArgumentError(f"an operator cannot change {changed[0]!r}: use warpfit.Template")
    terms = contract.between(declaration, reference)
    for name in set(terms.numbers) - set(terms.pairs.values()):
        if not declaration[name].optional:
            raise ArgumentError(
                f"the reference has no parameter named {name!r}, as the template has"
            )
    passes = UserTemplate(
        Path(template), reference, terms, None if backward is None else Path(backward)
    )
    return _Operator(passes, declaration).define(Path(template).stem, reference)


class _Operator:
    """Has the functions that `torch.library` asks for. They take the reference's arguments."""

    def __init__(self, passes: UserTemplate, declaration: Declaration) -> None:
        self._passes, self._declaration = passes, declaration
        self._terms: Contract = passes.terms
        self._names = list(self._terms.pairs.values())
        self._kept = [name for name in self._terms.results if name in passes.backward_terms.takes]
        self._checked: set[tuple[Any, ...]] = set()

    def define(self, stem: str, reference: Callable[..., Any]) -> Callable[..., Any]:
        parameters = inspect.signature(reference).parameters
        lines = {key: self._declaration[name] for key, name in self._terms.pairs.items()}
        self._defaults = [parameters[key].default for key in lines]
        arguments = ", ".join(_argument(line, parameters[key]) for key, line in lines.items())
        results = ", ".join(["Tensor"] * len(self._terms.results))
        operands = "".join(f"{_type(line)} a{place}, " for place, line in enumerate(lines.values()))
        name = self._unique_name(stem)

        forward = torch.library.custom_op(
            name, self._run, mutates_args=(), schema=f"({arguments}) -> ({results})"
        )
        forward.register_fake(self._fake)
        # It is opaque even without a template, or a compiler's cache could keep an old reference's.
        self._backward = torch.library.custom_op(
            f"{name}_backward",
            self._run_backward,
            mutates_args=(),
            schema=f"({operands}Tensor[] kept, Tensor?[] grads, bool[] needs) -> Tensor[]",
        )
        self._backward.register_fake(self._fake_backward)
        forward.register_autograd(self._differentiate, setup_context=self._save)
        return forward

    def _unique_name(self, stem: str) -> str:
        """A compiler's cache knows an operator by its name, so that has all that a graph shows."""
        shown = repr((self._declaration, self._terms, self._kept)).encode()
        name = f"user_{re.sub(r'[^0-9A-Za-z]', '_', stem)}_{hashlib.sha256(shown).hexdigest()[:8]}"
        _names[name] += 1
        return f"warpfit::{name}_{_names[name]}"

    def _operands(self, args: Sequence[Any]) -> dict[str, Any]:
        """The dispatcher leaves out the last arguments if they have their defaults."""
        return dict(zip(self._names, (*args, *self._defaults[len(args) :]), strict=True))

    def _run(self, *args: Any) -> Any:
        operands = self._operands(args)
        results = self._passes.forward(operands)
        if (
            kind := tuple((x.dtype, x.dim()) for x in args if isinstance(x, Tensor))
        ) not in self._checked:
            self._compare_layouts(operands, results)
            self._checked.add(kind)
        return _one_or_all(results)

    def _compare_layouts(self, operands: dict[str, Any], results: Sequence[Tensor]) -> None:
        """A compiler takes the reference's word for the layouts, and would misread others."""
        try:
            expected = self._passes.empty_results(
                tree_map_only(Tensor, lambda x: x.to("meta"), operands)
            )
        except Exception:  # It needs the data, so no compiler can ask it either.
            return
        ours, theirs = ([(x.dtype, list(x.shape)) for x in each] for each in (results, expected))
        if ours != theirs:
            raise ArgumentError(f"the template gives {ours}, but its reference {theirs}")

    def _fake(self, *args: Any) -> Any:
        return _one_or_all(self._passes.empty_results(self._operands(args)))

    def _save(self, ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        results = (output,) if isinstance(output, Tensor) else output
        kept = (results[self._terms.results.index(name)] for name in self._kept)
        ctx.save_for_backward(*(x if isinstance(x, Tensor) else None for x in inputs), *kept)
        ctx.numbers = [None if isinstance(x, Tensor) else x for x in inputs]

    def _differentiate(self, ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        count, saved = len(self._names), ctx.saved_tensors
        args = [n if x is None else x for x, n in zip(saved[:count], ctx.numbers, strict=True)]
        needs = [*ctx.needs_input_grad, *[False] * count][:count]
        if torch.is_grad_enabled():  # Under `create_graph=True`.
            return vjp(lambda *x: self._passes.reference(self._operands(x)), args, needs, *grads)
        found = iter(self._backward(*args, list(saved[count:]), list(grads), needs))
        return tuple(next(found) if need else None for need in needs)

    def _run_backward(self, *args: Any) -> list[Tensor]:
        *given, kept, grads, needs = args
        operands = self._operands(given)
        wanted = [name for name, need in zip(self._names, needs, strict=True) if need]
        if not set(wanted) <= set(self._passes.backward_terms.differentiates):
            return self._by_reference(operands, wanted, grads)
        known = operands | dict(zip(self._kept, kept, strict=True))
        known |= zip(map(gradient_of, self._terms.results), grads, strict=True)
        gradients = self._passes.backward(known)
        return [gradients[name] for name in wanted]

    def _by_reference(
        self, operands: dict[str, Any], wanted: list[str], grads: Sequence[Any]
    ) -> list[Tensor]:
        """Autograd is off inside an operator, but `torch.func` is not."""

        def differentiable(*tensors: Tensor) -> list[Tensor]:
            results = self._passes.reference(operands | dict(zip(wanted, tensors, strict=True)))
            return [y for y in results if y.is_floating_point()]

        pull_back = torch.func.vjp(differentiable, *(operands[name] for name in wanted))[1]
        found = pull_back([dy for dy in grads if dy is not None and dy.is_floating_point()])
        # An operator's results are dense, and share no memory with its arguments.
        return [x.clone(memory_format=torch.contiguous_format) for x in found]

    def _fake_backward(self, *args: Any) -> list[Tensor]:
        return [x.new_empty(x.shape) for x, need in zip(args, args[-1], strict=False) if need]


def _one_or_all(results: tuple[Tensor, ...]) -> Any:
    return results if len(results) > 1 else results[0]


def _type(line: Parameter) -> str:
    if line.role < SCALAR:
        return "Tensor?" if line.optional else "Tensor"
    if line.role > SCALAR:
        return "int"
    return "float" if line.dtypes.startswith("f") else "SymInt"


def _argument(line: Parameter, parameter: inspect.Parameter) -> str:
    kind, default = _type(line), parameter.default
    if default is parameter.empty:
        return f"{kind} {parameter.name}"
    if line.role >= SCALAR:
        if not isinstance(default, int | float):
            raise ArgumentError(f"the default of the reference's {parameter.name} is no number")
        default = float(default) if kind == "float" else int(default)
    return f"{kind} {parameter.name}={default}"
