"""Stands in for the functions by which a gated delta-net layer mixes its tokens.

Transformers' layers look them up in their file's globals at each call. One is replaced if it has
the parameters of one of ours and, on small tensors, its results. All the rest of the layer stays
the model's own code, or a program traced from it.

Stock's function runs for DTensors, float64, heads wider than 256, a decay for each channel, and
releases whose layers keep these functions as attributes. For a packed row it is then called once
for each sample.
"""

import functools
import inspect
from collections.abc import Callable
from types import FunctionType
from typing import Any, ClassVar, TypeVar

import torch
from torch import Tensor, nn

from warpfit._compat.eager import is_on
from warpfit._compat.tensors import KERNEL_DTYPES
from warpfit._core import ledger, verify
from warpfit._core.fallback import attempt
from warpfit._hf import names, patching
from warpfit._ops import boundaries
from warpfit._ops.causal_conv import causal_conv
from warpfit._ops.delta_rule import delta_rule
from warpfit._ops.routing import BARE, REFERENCE, route
from warpfit._ops.spec import spec_of
from warpfit._ops.state_steps import Slots, conv_step, delta_step

_Result = TypeVar("_Result")

_WIDEST_HEAD = 256  # In the backward pass one block holds a whole state.


def patch_functions(module: nn.Module) -> None:
    """Replaces the functions that the module's `forward` names, if a delta rule is among them."""
    if not inspect.isfunction(forward := _forward_of(module)):
        return
    scope = forward.__globals__
    named = _named_by(forward)
    if not any(_kind_of(value) is DeltaRule for value in named.values()):
        return
    for helper in filter(None, map(_plain, list(named.values()))):  # One may call the convolution.
        named |= _named_by(helper) if helper.__globals__ is scope else {}
    for name, value in named.items():
        kind = _kind_of(value)
        if kind and patching.passes(name, functools.partial(kind.probe, _plain(value))):
            scope[name] = kind(value, name)


def _named_by(function: Any) -> dict[str, Any]:
    scope = function.__globals__
    return {name: scope[name] for name in function.__code__.co_names if name in scope}


def _forward_of(module: Any) -> Any:
    return inspect.unwrap(inspect.getattr_static(type(module), "forward"))


def _plain(function: Any) -> Any:
    """Returns its PyTorch code, behind the wrappers that choose another package's kernels."""
    if issubclass(type(function), nn.Module):  # The package `kernels` makes a module of each.
        cells: Any = getattr(_forward_of(function), "__closure__", None) or ()
        held = [x.cell_contents for x in cells if type(x.cell_contents) is FunctionType]
        function = held[0] if len(held) == 1 else None
    return inspect.unwrap(function) if type(function) is FunctionType else None


def _parameters_of(function: Any) -> tuple[str, ...]:
    code = getattr(_plain(function), "__code__", None)
    return () if code is None else tuple(code.co_varnames[: code.co_argcount])


def _kind_of(value: Any) -> "type[Replacement] | None":
    given, kinds = _parameters_of(value), (Convolution, ConvolutionStep, DeltaRule)
    return next((kind for kind in kinds if given[: len(kind.leading)] == kind.leading), None)


class Replacement:
    """Stands in for one of stock's functions, and calls that wherever the kernel cannot run."""

    _warpfit = True
    leading: ClassVar[tuple[str, ...]]  # the names of stock's first parameters
    options: ClassVar[tuple[str, ...]] = ()  # its other parameters that the kernel accounts for
    kernel: ClassVar[str]

    def __init__(self, stock: Callable[..., Any], name: str) -> None:
        functools.update_wrapper(self, stock, updated=())  # type: ignore[arg-type]
        self._stock, self._name, self._parameters = stock, name, _parameters_of(stock)
        parameters = inspect.signature(_plain(stock)).parameters.values()
        self._unknown = {  # with the defaults, at which the probe ran
            each.name: each.default
            for each in parameters
            if each.name not in (*self.leading, *self.options) and each.default is not each.empty
        }

    @staticmethod
    def probe(stock: Callable[..., Any], sample: patching.Sample) -> tuple[Any, Any]:
        """Returns stock's results on some samples, and the reference's."""
        raise NotImplementedError

    def _attempt(
        self,
        kernels: Callable[[], _Result],
        tensors: tuple[Tensor | None, ...],
        keywords: dict[str, Any],
        obstacle: str | None,
    ) -> _Result | None:
        """Returns the result of `kernels`, or None if stock has to run."""
        if not is_on():
            return None
        first, *_ = given = [x for x in tensors if x is not None]
        if route(*given) == REFERENCE or any(x.dtype not in KERNEL_DTYPES for x in given):
            obstacle = "its tensors are not plain float32, float16 or bfloat16"
        elif any(keywords.get(name, usual) != usual for name, usual in self._unknown.items()):
            obstacle = "it has an argument that only stock knows"
        elif any(keywords.get(name) is not None for name in names.FOREIGN_BOUNDARIES):
            obstacle = "its samples are described for another package"
        if obstacle is not None:
            ledger.decline(self._name, obstacle)
            return None
        return attempt(self._name, self.kernel, first.device, kernels)


def _as_one_row(x: Tensor) -> Tensor:
    return x if len(x) == 1 else x.flatten(0, 1)[None]


def _activation_obstacle(activation: Any) -> str | None:
    return None if activation in names.ACTIVATED else f"its activation is {activation}"


class Convolution(Replacement):
    """Stands in for the causal convolution over a sequence."""

    leading, kernel = names.CONVOLUTION, "causal_conv"

    @staticmethod
    def probe(stock: Callable[..., Any], sample: patching.Sample) -> tuple[Any, Any]:
        x, weight, bias = 9 * sample(2, 7, 5), sample(5, 4), sample(5)
        return (
            [stock(x.mT, weight, bias, name).mT for name in names.ACTIVATED],
            [
                spec_of(causal_conv).reference(x, weight, bias, activated=a)[0]
                for a in names.ACTIVATED.values()
            ],
        )

    def __call__(self, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return self.mix(hidden_states.transpose(1, 2), *args, **kwargs).transpose(1, 2)

    @verify.part("pure")
    def mix(
        self,
        x: Tensor,
        /,
        weight: Tensor,
        bias: Tensor | None = None,
        activation: str | None = None,
        **kwargs: Any,
    ) -> Tensor:
        """Convolves [batch, tokens, channels], where stock has the channels first."""
        if boundaries.is_dry_run(kwargs):
            return torch.empty_like(x)
        samples = boundaries.among(kwargs)
        # A cache puts zeros before rows that are shorter than the convolution.
        if samples is not None and (zeros := x.shape[1] - samples.total // len(x)):
            mixed = self.mix(x[:, zeros:], weight, bias, activation, **kwargs)
            return torch.cat((x[:, :zeros], mixed), 1)

        def kernels() -> Tensor:
            offsets = None if samples is None else samples.offsets.to(x.device)
            rows = x if samples is None else _as_one_row(x)
            y, _ = causal_conv(rows, weight, bias, offsets, activated=names.ACTIVATED[activation])
            return y if rows is x else y.view(x.shape)

        def stock(x: Tensor) -> Tensor:
            y: Tensor = self._stock(x.transpose(1, 2), weight, bias, activation, **kwargs)
            return y.transpose(1, 2)

        y = self._attempt(kernels, (x, weight, bias), kwargs, _activation_obstacle(activation))
        if y is not None:
            return y
        return stock(x) if samples is None else samples.apart(stock, x)


class ConvolutionStep(Replacement):
    """Stands in for the convolution of one new token, which updates its state in place."""

    leading, kernel = names.CONVOLUTION_STEP, "conv_step"

    @staticmethod
    def probe(stock: Callable[..., Any], sample: patching.Sample) -> tuple[Any, Any]:
        x, weight, bias = 9 * sample(2, 5, 6), sample(6, 4), sample(6)
        state = x[:, :4].mT.clone()
        y = stock(x[:, 4:].mT, state, weight, bias, "silu")
        return (y.mT, state.mT), (
            spec_of(causal_conv).reference(x, weight, bias)[0][:, 4:],
            x[:, 1:],
        )

    def __call__(self, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return self.advance(hidden_states.transpose(1, 2), *args, **kwargs).transpose(1, 2)

    def advance(
        self,
        x: Tensor,
        /,
        conv_state: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        activation: str | None = None,
    ) -> Tensor:
        """Convolves [batch, tokens, channels], where stock has the channels first."""

        def kernels() -> Tensor:
            slots = Slots(conv_state[None])
            return conv_step(x, weight, bias, slots, activated=names.ACTIVATED[activation])

        tensors, obstacle = (x, conv_state, weight, bias), _activation_obstacle(activation)
        if is_on() and (x.shape[1] != 1 or route(*tensors) != BARE):
            obstacle = "it has several tokens, or needs gradients"
        y = self._attempt(kernels, tensors, {}, obstacle)
        if y is None:
            y = self._stock(x.transpose(1, 2), conv_state, weight, bias, activation).transpose(1, 2)
        return y


class DeltaRule(Replacement):
    """Stands in for the chunked gated delta rule and the recurrent one alike."""

    leading, options, kernel = names.DELTA_RULE, names.DELTA_RULE_OPTIONS, "delta_rule"

    @staticmethod
    def probe(stock: Callable[..., Any], sample: patching.Sample) -> tuple[Any, Any]:
        # Short keys show the norm's epsilon, and rates up to 2 a limit on them.
        q, k, v = sample(2, 70, 3, 8), sample(2, 70, 3, 8) * 1e-3, sample(2, 70, 3, 6)
        g, beta = -0.1 * sample(2, 70, 3).square(), 2 * sample(2, 70, 3).sigmoid()
        initial = sample(2, 3, 8, 6)
        options = {names.INITIAL_STATE: initial, names.KEEPS_STATE: True, names.NORMALISES: True}
        expected = spec_of(delta_rule).reference(q, k, v, g, beta, None, initial, keeps_state=True)
        return stock(q, k, v, g, beta, **options), expected

    def __call__(self, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor | None]:
        return self.mix(**dict(zip(self._parameters, args, strict=False)), **kwargs)

    @verify.part("pure")
    def mix(
        self, /, query: Tensor, key: Tensor, value: Tensor, g: Tensor, beta: Tensor, **kwargs: Any
    ) -> tuple[Tensor, Tensor | None]:
        """Runs the rule. Unlike stock's, it takes query and key with fewer heads than value."""
        if boundaries.is_dry_run(kwargs):
            return torch.empty_like(value), None
        samples, initial = boundaries.among(kwargs), kwargs.get(names.INITIAL_STATE)
        keeps_state = bool(kwargs.get(names.KEEPS_STATE))
        tokens = query, key, value, g, beta

        def kernels() -> tuple[Tensor, Tensor | None]:
            state = None if initial is None else initial.float()
            if state is not None and value.shape[1] == 1 and route(*tokens, state) == BARE:
                state = state.clone(memory_format=torch.contiguous_format)
                return delta_step(*tokens, Slots(state[None])), state if keeps_state else None
            rows = query, key, value, g.float(), beta
            if samples is None:
                return delta_rule(*rows, None, state, keeps_state=keeps_state)
            q, k, v, decay, rate = map(_as_one_row, rows)
            offsets = samples.offsets.to(v.device)
            output, states = delta_rule(q, k, v, decay, rate, offsets, keeps_state=keeps_state)
            finals = None if states is None else states[samples.last_of_rows(len(value))]
            return output.view(value.shape), finals

        def stock(q: Tensor, k: Tensor, *rest: Tensor) -> Any:
            if (repeats := value.shape[2] // q.shape[2]) > 1:
                q, k = q.repeat_interleave(repeats, 2), k.repeat_interleave(repeats, 2)
            return self._stock(q, k, *rest, **kwargs)

        obstacle = None
        if not kwargs.get(names.NORMALISES):
            obstacle = "it does not normalise its queries and keys"
        elif value.shape[-1] % 8 or max(key.shape[-1], value.shape[-1]) > _WIDEST_HEAD:
            obstacle = f"its heads are {key.shape[-1]} x {value.shape[-1]}"
        if (results := self._attempt(kernels, (*tokens, initial), kwargs, obstacle)) is not None:
            return results
        if samples is None:
            return stock(*tokens)  # type: ignore[no-any-return]
        outputs, states = zip(*(stock(*each) for each in samples.split(*tokens)), strict=True)
        finals = torch.cat(states)[samples.last_of_rows(len(value))] if keeps_state else None
        return torch.cat(outputs, 1).view(value.shape), finals
