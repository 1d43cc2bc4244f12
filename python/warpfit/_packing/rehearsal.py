"""Decides whether a model keeps the samples of one row apart, by running a copy without weights.

Attention and the adapters' functions answer for themselves. Every other op is watched.
"""

import contextlib
import copy
import enum
import functools
import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from warpfit import _boundaries, _hooks, _switch
from warpfit._errors import summary
from warpfit._graphs.recorder import replaced
from warpfit._packing.locality import TOKENS, Mixes, NoPointers, Unknowable, Watch, token_axes
from warpfit._patch import masks
from warpfit._pipeline.guards import STOCKS

_MOST_VERDICTS = 16


class Kind(enum.Enum):
    RESPECTS = enum.auto()
    UNSURE = enum.auto()
    MIXES = enum.auto()
    NOT_CAUSAL = enum.auto()


class Verdict(NamedTuple):
    kind: Kind
    reason: str = ""
    counts_from_zero: bool = False  # Given no positions, the model takes a plain range.


class _Stop(BaseException):
    pass


class _NotCausal(BaseException):
    pass


_verdicts: "weakref.WeakKeyDictionary[nn.Module, dict[Hashable, Verdict]]" = (
    weakref.WeakKeyDictionary()
)


def verdict(body: Any, forward: Callable[..., Any], arguments: dict[str, Any]) -> Verdict:
    """`arguments` are a call's, with meta tensors that hold one row of `TOKENS`."""
    known = _verdicts.setdefault(body, {})
    configs = _switches(body.config), _switches(body.config.get_text_config())
    key = configs, tuple(map(_traits, body.modules())), tuple(map(_sketch, arguments.items()))
    if key not in known:
        if len(known) >= _MOST_VERDICTS:
            known.clear()
        with _switch.disabled(), torch.no_grad(), torch.random.fork_rng(devices=[]):
            known[key] = _Rehearsal(body, forward).judge(arguments)
    return known[key]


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
    return name, value if isinstance(value, bool | str) else type(value)


class _Rehearsal:
    def __init__(self, body: nn.Module, forward: Callable[..., Any]) -> None:
        self._doubts: list[str] = []
        self._on_mixer: Callable[[], None] = lambda: None
        self._body, self._forward = body, forward
        self._configs: dict[int, Any] = {}

    def judge(self, arguments: dict[str, Any]) -> Verdict:
        try:
            run = functools.partial(self._forward, self._skeleton("", self._body))
            opening = self._watch_whole(run, arguments)
        except Mixes as found:
            return Verdict(Kind.MIXES, str(found))
        except _NotCausal:
            return Verdict(Kind.NOT_CAUSAL, "its attention is not causal")
        except (Exception, Unknowable) as error:
            if _has_convolution(self._body):
                return Verdict(Kind.MIXES, "it holds a convolution")
            return Verdict(Kind.UNSURE, _reason(error))
        counts_from_zero = opening == self._watch_opening(run, arguments)
        if self._doubts:
            return Verdict(Kind.UNSURE, self._doubts[0], counts_from_zero)
        return Verdict(Kind.RESPECTS, "", counts_from_zero)

    def _watch_whole(self, run: Callable[..., Any], arguments: dict[str, Any]) -> list[str]:
        """Returns the steps before the first layer that mixes tokens."""
        watch = Watch(arguments["position_ids"], self._doubts)
        marks: list[int] = []
        self._on_mixer = lambda: marks.append(len(watch.steps))
        row = _boundaries.Boundaries([TOKENS], torch.device("meta"))
        with self._watched(watch):
            outputs = run(**arguments, **{_boundaries.KEYWORD: row})
        for output in tree_leaves(outputs):
            if not isinstance(output, Tensor) or output.shape[:2] != (1, TOKENS):
                self._doubts.append("it returns more than a state for each token")
        return watch.steps[: marks[0]] if marks else watch.steps

    def _watch_opening(
        self, run: Callable[..., Any], arguments: dict[str, Any]
    ) -> list[str] | None:
        """The same steps, when the model is given a padding mask and numbers the tokens itself."""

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
                self._doubts.append(f"its attention is left to stock, as {obstacle}")
            return query.new_empty(len(query), TOKENS, query.shape[1], value.shape[-1])

        return masks.Interceptor(attend)

    def _vouched_for(self, boundaries: _boundaries.Boundaries | None) -> None:
        self._on_mixer()
        if boundaries is None:
            raise Mixes("the boundaries do not reach one of its layers")

    @contextlib.contextmanager
    def _watched(self, watch: Watch) -> Iterator[None]:
        mixers = _boundaries.rehearsing(self._vouched_for)
        autocast = replaced(torch, "autocast", _autocast)
        with masks.made_by(self._mask), mixers, autocast, watch, NoPointers():
            yield

    def _skeleton(self, name: str, module: nn.Module) -> nn.Module:
        """A copy that has meta tensors and no hooks, and shares nothing that a call changes."""
        if name and (obstacle := _obstacle(module)) is not None:
            self._doubts.append(f"{name} {obstacle}")
        if "_fsdp_wrapped_module" in module._modules:
            raise Unknowable("it is sharded by the first FSDP")
        twin = object.__new__(type(module))
        own = vars(twin)
        own.update({key: self._copied(value) for key, value in vars(module).items()})
        own.update({hooks: OrderedDict() for hooks in _hooks.REGISTRIES}, _compiled_call_impl=None)
        own.pop("forward", None)
        own.pop("_output_capturing_hooks_installed", None)  # So that the copy gets its own.
        if own.get("gradient_checkpointing"):
            own["gradient_checkpointing"] = False
        for key, part in module._modules.items():
            if part is not None:
                twin._modules[key] = self._skeleton(f"{name}.{key}".lstrip("."), part)
        if _is_mixture_of_experts(module):
            own["forward"] = _like_first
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


def _autocast(device_type: str, *args: Any, **kwargs: Any) -> Any:
    """Transformers 4 turns it off for its tensors' device, which PyTorch refuses for meta."""
    if device_type == "meta":
        return contextlib.nullcontext()
    return torch.amp.autocast_mode.autocast(device_type, *args, **kwargs)


def _reason(error: BaseException) -> str:
    if isinstance(error, Unknowable):
        return summary(error)
    if masks.Interceptor.__name__ in summary(error):
        return "it reads the attention mask itself"
    return f"its rehearsal raised {type(error).__name__}: {summary(error)}"


def _like_first(*args: Any, **kwargs: Any) -> Tensor:
    return torch.empty_like(next(x for x in (*args, *kwargs.values()) if isinstance(x, Tensor)))


def _is_mixture_of_experts(module: nn.Module) -> bool:
    """Transformers' interface for experts, which sort tokens and give each its own result back."""
    return hasattr(type(module), "_apply_gate") and "is_transposed" in vars(module)


def is_compiled(module: nn.Module) -> bool:
    return vars(module).get("_compiled_call_impl") is not None or "_orig_mod" in module._modules


def _obstacle(module: nn.Module) -> str | None:
    if is_compiled(module):
        return "is compiled"
    is_hooked = "forward" in vars(module) or not all(map(_is_blind, _hooks.of(module)))
    return "has hooks" if is_hooked else None


def _is_blind(hook: Any) -> bool:
    """Whether it treats all tokens alike, whatever the shape of the batch."""
    return _hooks.is_fsdp2s(hook) or _hooks.is_transformers_own(hook)


def _has_convolution(body: nn.Module) -> bool:
    return any(isinstance(part, nn.Conv1d) and part.groups > 1 for part in body.modules())
