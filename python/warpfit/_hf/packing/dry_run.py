"""Decides whether a model keeps the samples of one row apart, by running a copy without weights.

Attention and the adapters' functions answer for themselves. Every other op is watched.
"""

import contextlib
import copy
import enum
import functools
import inspect
import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator
from types import FunctionType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from warpfit._compat import module_hooks
from warpfit._compat.pytree import tree_leaves, tree_map_only
from warpfit._compat.tensors import PLAIN_TYPES
from warpfit._core import switch
from warpfit._core.errors import summary
from warpfit._hf import masks
from warpfit._hf.packing.locality import TOKENS, Mixes, NoPointers, Unknowable, Watch, token_axes
from warpfit._ops import boundaries as _boundaries
from warpfit._trace.guards import STOCKS

_MOST_VERDICTS = 16


class Kind(enum.Enum):
    RESPECTS = enum.auto()
    UNSURE = enum.auto()
    MIXES = enum.auto()
    NOT_CAUSAL = enum.auto()


class Verdict(NamedTuple):
    kind: Kind
    reason: str = ""  # for any kind but RESPECTS
    counts_from_zero: bool = False  # Given no positions, the model takes a plain range.
    cuts_at_jumps: bool = False  # Stock's attention does, if it has neither a mask nor a cache.
    has_experts: bool = False
    obstacle_to_sorting: str | None = None  # What would notice a padded batch's new order.


class _Stop(BaseException):
    pass


class _NotCausal(BaseException):
    pass


_verdicts: "weakref.WeakKeyDictionary[nn.Module, dict[Hashable, Verdict]]" = (
    weakref.WeakKeyDictionary()
)


def verdict(
    body: Any, forward: Callable[..., Any], arguments: dict[str, Any], *, is_padded: bool
) -> Verdict:
    """`arguments` are a call's, with meta tensors that hold one row of `TOKENS`."""
    known = _verdicts.setdefault(body, {})
    configs = _switches(body.config), _switches(body.config.get_text_config())
    sketch = tuple(map(_sketch, arguments.items()))
    key = configs, tuple(map(_traits, body.modules())), sketch, is_padded
    if (found := known.get(key)) is None:
        if len(known) >= _MOST_VERDICTS:
            known.clear()
        with switch.suspended(), torch.no_grad():
            found = known[key] = _Rehearsal(body, forward).judge(arguments, is_padded)
    return found


def _traits(module: nn.Module) -> tuple[object, ...]:
    forward = type(module).forward
    return type(module), STOCKS.get(forward, forward), _obstacle(module), _switches(module)


def _switches(owner: object) -> tuple[tuple[str, bool | None], ...]:
    """Numbers are left out: one that counts calls would make each a rehearsal."""
    items = vars(owner).items()
    return tuple([(name, x) for name, x in items if x is None or x is True or x is False])


def _sketch(item: tuple[str, Any]) -> tuple[str, object]:
    name, value = item
    if isinstance(value, Tensor):
        return name, value.shape
    if type(value) is int:  # A count of tokens changes with each call, but 0 means all or none.
        return name, (int, value != 0)
    return name, value if isinstance(value, bool | str) else type(value)


class _Rehearsal:
    def __init__(self, body: nn.Module, forward: Callable[..., Any]) -> None:
        self._doubts: list[str] = []  # about whether samples stay apart
        self._witnesses: list[str] = []  # of the order of the tokens
        self._on_mixer: Callable[[], None] = lambda: None
        self._body, self._forward = body, forward
        self._configs: dict[int, Any] = {}
        self._cuts_at_jumps = False

    def judge(self, arguments: dict[str, Any], is_padded: bool) -> Verdict:
        try:
            twin = self._skeleton("", self._body)
            run = functools.partial(self._forward, twin)
            steps, opening = self._watch_whole(run, arguments)
        except Mixes as found:
            return Verdict(Kind.MIXES, str(found), cuts_at_jumps=self._cuts_at_jumps)
        except _NotCausal:
            return Verdict(Kind.NOT_CAUSAL, "its attention is not causal")
        except (Exception, Unknowable) as error:
            if _has_convolution(self._body):
                return Verdict(Kind.MIXES, "it holds a convolution")
            return Verdict(Kind.UNSURE, _reason(error), cuts_at_jumps=self._cuts_at_jumps)
        if any(map(_keeps_tokens, twin.modules())):
            self._witnesses.append("it keeps a tensor that has a row for each token")
        if is_padded and not self._witnesses and steps != self._watch_padded(run, arguments):
            self._witnesses.append("it reads the attention mask itself")
        return Verdict(
            Kind.UNSURE if self._doubts else Kind.RESPECTS,
            self._doubts[0] if self._doubts else "",
            counts_from_zero=opening == self._watch_opening(run, arguments),
            cuts_at_jumps=self._cuts_at_jumps,
            has_experts=any(map(_is_mixture_of_experts, self._body.modules())),
            obstacle_to_sorting=next(iter(self._witnesses), None),
        )

    def _watch_whole(
        self, run: Callable[..., Any], arguments: dict[str, Any]
    ) -> tuple[list[str], list[str]]:
        """Returns all the steps, and those before the first layer that mixes tokens."""
        watch = Watch(arguments["position_ids"], self._doubts)
        marks: list[int] = []
        self._on_mixer = lambda: marks.append(len(watch.steps))
        row = _boundaries.Boundaries([TOKENS], torch.device("meta"))
        with self._watched(watch):
            outputs = tree_leaves(run(**arguments, **{_boundaries.KEYWORD: row}))
        if [getattr(each, "shape", ())[:2] for each in outputs] != [(1, TOKENS)]:
            self._witnesses.append("it returns more than its last hidden states")
        return watch.steps, watch.steps[: marks[0]] if marks else watch.steps

    def _watch_opening(
        self, run: Callable[..., Any], arguments: dict[str, Any]
    ) -> list[str] | None:
        """The first steps, when the model is given a mask and numbers the tokens itself."""

        def stop() -> None:
            raise _Stop

        self._on_mixer = stop
        watch, mask = Watch(None, []), torch.ones(1, TOKENS, dtype=torch.long, device="cpu")
        try:
            with self._watched(watch):
                run(**arguments | {"position_ids": None, "attention_mask": mask})
        except _Stop:
            return watch.steps
        except (Exception, Mixes, Unknowable):
            pass
        return None

    def _watch_padded(self, run: Callable[..., Any], arguments: dict[str, Any]) -> list[str] | None:
        """All the steps, when the model is given a mask with padding."""
        watch, mask = Watch(arguments["position_ids"], []), torch.arange(TOKENS, device="cpu") < 2
        self._on_mixer = lambda: None
        try:
            with self._watched(watch):
                run(**arguments, attention_mask=mask[None])
        except (Exception, Mixes, Unknowable, _NotCausal):
            return None
        return watch.steps

    def _on_search(self) -> None:
        self._cuts_at_jumps = True

    def _mask(self, is_band: bool, _window: int | None) -> masks.Interceptor:
        def attend(query: Tensor, value: Tensor, is_causal: bool, obstacle: str | None) -> Tensor:
            self._on_mixer()
            if not is_causal:
                raise _NotCausal
            if not is_band:
                raise Mixes("its mask is not only causal or a window")
            if not token_axes(query) == token_axes(value) == [2] or query.shape[2] != TOKENS:
                raise Mixes("its attention does not run along the row")
            if obstacle is not None:
                self._witnesses.append(f"its attention is left to stock, as {obstacle}")
            return query.new_empty(len(query), TOKENS, query.shape[1], value.shape[-1])

        return masks.Interceptor(attend)

    def _vouched_for(self, boundaries: _boundaries.Boundaries | None) -> None:
        self._on_mixer()
        if boundaries is None:
            raise Mixes("the boundaries do not reach one of its layers")
        self._witnesses.append("it has layers that carry a state through the padding")

    @contextlib.contextmanager
    def _watched(self, watch: Watch) -> Iterator[None]:
        mixers = _boundaries.rehearsing(self._vouched_for)
        layout = masks.laid_out(masks.Layout(maker=self._mask, on_search=self._on_search))
        with layout, mixers, watch, NoPointers():
            yield

    def _skeleton(self, name: str, module: nn.Module) -> nn.Module:
        """A copy that has meta tensors and no hooks, and shares nothing that a call changes."""
        if name and (obstacle := _obstacle(module)) is not None:
            self._witnesses.append(f"{name} {obstacle}")
        if "_fsdp_wrapped_module" in module._modules:
            raise Unknowable("it is sharded by the first FSDP")
        twin = object.__new__(type(module))
        own = vars(twin)
        own.update({key: self._copied(value) for key, value in vars(module).items()})
        own.update(
            {hooks: OrderedDict() for hooks in module_hooks.REGISTRIES}, _compiled_call_impl=None
        )
        own.pop("forward", None)
        own.pop("_output_capturing_hooks_installed", None)  # So that the copy gets its own.
        if own.get("gradient_checkpointing"):
            own["gradient_checkpointing"] = False
        for key, part in module._modules.items():
            if part is not None:
                twin._modules[key] = self._skeleton(f"{name}.{key}".lstrip("."), part)
        if _is_mixture_of_experts(module):
            own["forward"] = _like_first
        elif not module._modules and (forward := _without_autocast(type(module).forward)):
            own["forward"] = functools.partial(forward, twin)
        elif isinstance(module, nn.Linear) and type(module.weight) not in PLAIN_TYPES:
            own["forward"] = functools.partial(_projected, module.out_features)  # As if quantised.
        return twin

    def _copied(self, value: Any) -> Any:
        if hasattr(type(value), "_attn_implementation"):
            if id(value) not in self._configs:
                self._configs[id(value)] = config = copy.deepcopy(value)
                config._attn_implementation = "sdpa"
            return self._configs[id(value)]
        if isinstance(value, dict | list | set):
            value = copy.copy(value)
        return tree_map_only(Tensor, on_meta, value)


def on_meta(tensor: Tensor, shape: tuple[int, ...] | None = None) -> Tensor:
    """All in float32, since autocast does not reach meta tensors."""
    dtype = torch.float32 if tensor.is_floating_point() else tensor.dtype
    return torch.empty(tensor.shape if shape is None else shape, dtype=dtype, device="meta")


class _TorchWithoutAutocast:
    def __getattr__(self, name: str) -> Any:
        return (
            (lambda *_, **__: contextlib.nullcontext())
            if name == "autocast"
            else getattr(torch, name)
        )


def _without_autocast(forward: Any) -> FunctionType | None:
    """Transformers 4 turns it off for its tensors' device, which PyTorch refuses for meta."""
    bare = inspect.unwrap(forward)
    if not isinstance(bare, FunctionType) or "autocast" not in bare.__code__.co_names:
        return None
    scope = bare.__globals__ | {"torch": _TorchWithoutAutocast()}
    return FunctionType(bare.__code__, scope, None, bare.__defaults__, bare.__closure__)


def _reason(error: BaseException) -> str:
    if isinstance(error, Unknowable):
        return summary(error)
    if masks.Interceptor.__name__ in summary(error):
        return "it reads the attention mask itself"
    return f"its rehearsal raised {type(error).__name__}: {summary(error)}"


def _like_first(*args: Any, **kwargs: Any) -> Tensor:
    return torch.empty_like(next(x for x in (*args, *kwargs.values()) if isinstance(x, Tensor)))


def _projected(width: int, x: Tensor) -> Tensor:
    return x.new_empty(*x.shape[:-1], width)


def _keeps_tokens(module: nn.Module) -> bool:
    own = (value for name, value in vars(module).items() if name not in ("_modules", "_parameters"))
    return any(isinstance(each, Tensor) and token_axes(each) for each in tree_leaves([*own]))


def _is_mixture_of_experts(module: nn.Module) -> bool:
    """Transformers' interface for experts, which sort tokens and give each its own result back."""
    return hasattr(type(module), "_apply_gate") and "is_transposed" in vars(module)


def is_compiled(module: nn.Module) -> bool:
    return vars(module).get("_compiled_call_impl") is not None or "_orig_mod" in module._modules


def _obstacle(module: nn.Module) -> str | None:
    if is_compiled(module):
        return "is compiled"
    is_hooked = "forward" in vars(module) or not all(map(_is_blind, module_hooks.of(module)))
    return "has hooks" if is_hooked else None


def _is_blind(hook: Any) -> bool:
    """Whether it treats all tokens alike, whatever the shape of the batch."""
    return module_hooks.is_fsdp2s(hook) or module_hooks.is_bookkeeping(hook)


def _has_convolution(body: nn.Module) -> bool:
    return any(isinstance(part, nn.Conv1d) and part.groups > 1 for part in body.modules())
