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
from collections.abc import Callable, Hashable
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from warpfit._compat import module_hooks, modules
from warpfit._compat.pytree import tree_leaves, tree_map_only
from warpfit._compat.tensors import PLAIN_TYPES
from warpfit._core import switch
from warpfit._core.context import scoped
from warpfit._core.errors import summary, with_type
from warpfit._hf import masks, names, user_code
from warpfit._hf.packing import locality, rollback
from warpfit._hf.packing.locality import TOKENS, Mixes, Unknowable, token_axes
from warpfit._hf.packing.reach import Reach
from warpfit._ops import boundaries as _boundaries
from warpfit._trace.guards import STOCKS

_MOST_VERDICTS = 16


class Kind(enum.Enum):
    """Says how a model treats the samples of one row."""

    RESPECTS = enum.auto()
    UNSURE = enum.auto()
    MIXES = enum.auto()
    NOT_CAUSAL = enum.auto()


class Verdict(NamedTuple):
    """Holds all that a dry run has found out about a model."""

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


_verdicts = weakref.WeakKeyDictionary[nn.Module, dict[Hashable, tuple[Verdict, list[Any]]]]()


def verdict(
    model: Any,
    forward: Callable[..., Any],
    arguments: dict[str, Any],
    own: list[Any],
    *,
    is_padded: bool,
) -> Verdict:
    """Judges the backbone for a call's arguments, whose meta tensors hold one row of `TOKENS`.

    `own` lists the user's functions that the model would run.
    """
    known = _verdicts.setdefault(model, {})
    configs = _switches(model.config), _switches(model.config.get_text_config())
    sketch = tuple(map(_sketch, arguments.items()))
    # The entry keeps `own` alive, so that no other object can come to have one of their ids.
    key = configs, tuple(map(_traits, model.modules())), sketch, is_padded, tuple(map(id, own))
    if (entry := known.get(key)) is None:
        if len(known) >= _MOST_VERDICTS:
            known.clear()
        roots = [*own, *model.modules(), *module_hooks.on_all_modules(), *arguments.values()]
        with switch.suspended(), torch.no_grad(), rollback.afterwards(Reach(roots, own)):
            found = _DryRun(model, forward).judge(arguments, is_padded)
        known[key] = entry = found, own
    return entry[0]


def _traits(module: nn.Module) -> tuple[object, ...]:
    forward = user_code.forward_of(type(module))
    return type(module), STOCKS.get(forward, forward), _obstacle(module), _switches(module)


def _switches(owner: object) -> tuple[tuple[str, bool | None], ...]:
    """Numbers are left out: one that counts calls would make each a dry run."""
    items = vars(owner).items()
    return tuple([(name, x) for name, x in items if x is None or x is True or x is False])


def _sketch(item: tuple[str, Any]) -> tuple[str, object]:
    name, value = item
    if isinstance(value, Tensor):
        return name, value.shape
    if type(value) is int:  # A count of tokens changes with each call, but 0 means all or none.
        return name, (int, value != 0)
    return name, value if isinstance(value, bool | str) else type(value)


class _DryRun:
    def __init__(self, model: nn.Module, forward: Callable[..., Any]) -> None:
        self._doubts: list[str] = []  # about whether samples stay apart
        self._order_matters: list[str] = []  # the reasons not to sort the tokens
        self._model, self._forward = model, forward
        self._configs: dict[int, Any] = {}
        self._cuts_at_jumps = self._stops_at_mixer = False
        self._steps: list[str] = []  # of the running pass
        self._opening: list[str] | None = None  # its steps before the first that mixes tokens

    def judge(self, arguments: dict[str, Any], is_padded: bool) -> Verdict:
        row = _boundaries.Boundaries([TOKENS], torch.device("meta"))
        try:
            self._twin = self._skeleton("", self._model)
            outputs = tree_leaves(self._run(arguments | {_boundaries.KEYWORD: row}, self._doubts))
        except Mixes as found:
            return Verdict(Kind.MIXES, str(found), cuts_at_jumps=self._cuts_at_jumps)
        except _NotCausal:
            return Verdict(Kind.NOT_CAUSAL, "its attention is not causal")
        except (Exception, Unknowable) as error:
            if _has_convolution(self._model):
                return Verdict(Kind.MIXES, "it holds a convolution")
            return Verdict(Kind.UNSURE, _reason(error), cuts_at_jumps=self._cuts_at_jumps)
        steps, opening = self._steps, self._steps if self._opening is None else self._opening
        if [getattr(each, "shape", ())[:2] for each in outputs] != [(1, TOKENS)]:
            self._order_matters.append("it returns more than its last hidden states")
        if any(map(_keeps_tokens, self._twin.modules())):
            self._order_matters.append("it keeps a tensor that has a row for each token")
        if is_padded and not self._order_matters:
            padding = {"attention_mask": torch.arange(TOKENS, device="cpu")[None] < 2}
            if not self._completes(arguments | padding) or self._steps != steps:
                self._order_matters.append("it reads the attention mask itself")
        # Given a mask and no positions, does the model start as it did with a plain range?
        self._stops_at_mixer, full = True, torch.ones(1, TOKENS, dtype=torch.long, device="cpu")
        self._completes(arguments | {"position_ids": None, "attention_mask": full})
        return Verdict(
            Kind.UNSURE if self._doubts else Kind.RESPECTS,
            self._doubts[0] if self._doubts else "",
            counts_from_zero=self._opening == opening,
            cuts_at_jumps=self._cuts_at_jumps,
            has_experts=any(map(names.is_experts, self._model.modules())),
            obstacle_to_sorting=next(iter(self._order_matters), None),
        )

    def _run(self, arguments: dict[str, Any], doubts: list[str]) -> Any:
        check = locality.LocalityCheck(arguments["position_ids"], doubts)
        self._steps, self._opening = check.steps, None
        layout = scoped(masks.layout, masks.Layout(maker=self._mask, on_search=self._on_search))
        mixers = scoped(_boundaries.dry_run_listener, self._on_recurrence)
        try:
            with layout, mixers, check, locality.NoPointers():
                outputs = self._forward(self._twin, **arguments)
        except (Exception, Unknowable):
            check.raise_if_mixed()
            raise
        check.judge_outputs(outputs)
        self._order_matters += [reason for _, reason in check.summaries]
        return outputs

    def _completes(self, arguments: dict[str, Any]) -> bool:
        with contextlib.suppress(Exception, Mixes, Unknowable, _NotCausal, _Stop):
            self._run(arguments, [])
            return True
        return False

    def _on_mixer(self) -> None:
        if self._opening is None:
            self._opening = [*self._steps]
        if self._stops_at_mixer:
            raise _Stop

    def _on_search(self) -> None:
        self._cuts_at_jumps = True

    def _mask(self, is_band: bool, _window: int | None) -> masks.DryRunMask:
        def attend(query: Tensor, value: Tensor, is_causal: bool, obstacle: str | None) -> Tensor:
            self._on_mixer()
            if not is_causal:
                raise _NotCausal
            if not is_band:
                raise Mixes("its mask is not only causal or a window")
            if not token_axes(query) == token_axes(value) == [2] or query.shape[2] != TOKENS:
                raise Mixes("its attention does not run along the row")
            if obstacle is not None:
                self._order_matters.append(f"its attention is left to stock, as {obstacle}")
            return query.new_empty(len(query), TOKENS, query.shape[1], value.shape[-1])

        return masks.DryRunMask(attend)

    def _on_recurrence(self, boundaries: _boundaries.Boundaries | None) -> None:
        self._on_mixer()
        if boundaries is None:
            raise Mixes("the boundaries do not reach one of its layers")
        self._order_matters.append("it has layers that carry a state through the padding")

    def _skeleton(self, name: str, module: nn.Module) -> nn.Module:
        """Returns a copy on meta tensors, without hooks, that shares nothing a call changes."""
        if name and (obstacle := _obstacle(module)) is not None:
            self._order_matters.append(f"{name} {obstacle}")
        if modules.is_fsdp1_wrapper(module):
            raise Unknowable("it is sharded by the first FSDP")
        twin = object.__new__(type(module))
        own = vars(twin)
        own.update({key: self._copied(value) for key, value in vars(module).items()})
        own.update({hooks: OrderedDict() for hooks in module_hooks.REGISTRIES})
        for key in ("forward", modules.COMPILED_CALL, names.HAS_COLLECTORS):
            own.pop(key, None)  # The copy takes its class's, and gets collectors of its own.
        if own.get(names.CHECKPOINTING):
            own[names.CHECKPOINTING] = False
        for key, part in (children := modules.children(twin)).items():
            if part is not None:
                children[key] = self._skeleton(f"{name}.{key}".lstrip("."), part)
        if names.is_experts(module):
            own["forward"] = _like_first  # Experts give each token its own result back.
        elif not children and (forward := _without_autocast(type(module).forward)):
            own["forward"] = functools.partial(forward, twin)
        elif isinstance(module, nn.Linear) and type(module.weight) not in PLAIN_TYPES:
            own["forward"] = functools.partial(_projected, module.out_features)  # As if quantised.
        return twin

    def _copied(self, value: Any) -> Any:
        if hasattr(type(value), names.ATTENTION_IMPLEMENTATION):
            if id(value) not in self._configs:
                self._configs[id(value)] = config = copy.deepcopy(value)
                setattr(config, names.ATTENTION_IMPLEMENTATION, "sdpa")
            return self._configs[id(value)]
        if isinstance(value, dict | list | set):
            value = copy.copy(value)
        return tree_map_only(Tensor, on_meta, value)


def on_meta(tensor: Tensor, shape: tuple[int, ...] | None = None) -> Tensor:
    """Returns a meta tensor like this one. Floats are float32, as autocast does not reach them."""
    dtype = torch.float32 if tensor.is_floating_point() else tensor.dtype
    return torch.empty(tensor.shape if shape is None else shape, dtype=dtype, device="meta")


def _without_autocast(forward: Any) -> FunctionType | None:
    """Transformers 4 turns it off for its tensors' device, which PyTorch refuses for meta."""
    bare = inspect.unwrap(forward)
    if not isinstance(bare, FunctionType) or "autocast" not in bare.__code__.co_names:
        return None
    stand_in = ModuleType("torch")
    vars(stand_in).update(vars(torch), autocast=lambda *_, **__: contextlib.nullcontext())
    scope = bare.__globals__ | {"torch": stand_in}
    return FunctionType(bare.__code__, scope, None, bare.__defaults__, bare.__closure__)


def _reason(error: BaseException) -> str:
    if isinstance(error, Unknowable):
        return summary(error)
    if masks.DryRunMask.__name__ in summary(error):
        return "it reads the attention mask itself"
    return f"its dry run raised {with_type(error)}"


def _like_first(*args: Any, **kwargs: Any) -> Tensor:
    return torch.empty_like(next(x for x in (*args, *kwargs.values()) if isinstance(x, Tensor)))


def _projected(width: int, x: Tensor) -> Tensor:
    return x.new_empty(*x.shape[:-1], width)


def _keeps_tokens(module: nn.Module) -> bool:
    skipped = modules.children(module), modules.parameters(module)
    own = (value for value in vars(module).values() if all(value is not x for x in skipped))
    return any(isinstance(each, Tensor) and token_axes(each) for each in tree_leaves([*own]))


def _obstacle(module: nn.Module) -> str | None:
    if modules.is_compiled(module):
        return "is compiled"
    # FSDP2's hooks treat all tokens alike, whatever the shape of the batch.
    is_hooked = not all(map(module_hooks.is_fsdp2s, module_hooks.of_user(module)))
    return "has hooks" if is_hooked or "forward" in vars(module) else None


def _has_convolution(model: nn.Module) -> bool:
    return any(isinstance(part, nn.Conv1d) and part.groups > 1 for part in model.modules())
