"""Wraps the part of a language model below its head, to cut packed rows and to drop padding."""

import functools
import inspect
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map, tree_map_only

from warpfit import _boundaries, _capture, _hooks, _ledger
from warpfit._boundaries import Boundaries
from warpfit._decode import keeping
from warpfit._errors import Error
from warpfit._packing import rehearsal, samples
from warpfit._packing.batch import Batch
from warpfit._packing.locality import TOKENS
from warpfit._packing.rehearsal import Kind, Verdict
from warpfit._patch import masks, model_classes, paddings
from warpfit._patch.eager import is_on

_PACKING = "packed samples"
_PADDING = "padding"
_NEEDED = {"inputs_embeds", "attention_mask", "position_ids", "past_key_values", "use_cache"}
# Less than this is not worth a batch's steady shape, which lets attention run on cuDNN.
_LEAST_PADDING = 1 / 32


def install() -> None:
    model_classes.on_model_class(_patch_model_class)


def _patch_model_class(cls: type[nn.Module]) -> None:
    for owner, forward, code in model_classes.unpatched_forwards(cls):
        names = code.co_varnames[1 : code.co_argcount]
        takes_keywords = code.co_flags & inspect.CO_VARKEYWORDS
        if takes_keywords and _NEEDED.issubset(names) and paddings.TARGETS.isdisjoint(names):
            owner.forward = _with_boundaries(forward, names)


def _with_boundaries(stock: Callable[..., Any], names: tuple[str, ...]) -> Callable[..., Any]:
    @functools.wraps(stock)
    def forward(body: Any, /, *args: Any, **kwargs: Any) -> Any:
        if is_on() and len(args) <= len(names) and not kwargs.keys() & names[: len(args)]:
            arguments = dict(zip(names, args, strict=False), **kwargs)
            if (batch := Batch.of(arguments)) is not None:
                output = _Call(body, stock, arguments, batch).run()
                if output is not None:
                    return output
        return stock(body, *args, **kwargs)

    forward._warpfit = True  # type: ignore[attr-defined]
    return forward


class _NoCache:
    """Stands where a model would have returned the cache that it makes by default."""

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(
            f"this cache has no {name}: warpfit keeps none for packed samples, nor for a padded "
            "batch in training unless the model is called with use_cache=True"
        )


class _Call:
    def __init__(
        self, body: Any, stock: Callable[..., Any], arguments: dict[str, Any], batch: Batch
    ) -> None:
        self._body, self._stock, self._arguments, self._batch = body, stock, arguments, batch
        self._config = body.config.get_text_config()
        self._trains = body.training and torch.is_grad_enabled()
        wanted = arguments.get("use_cache")
        wanted = getattr(self._config, "use_cache", False) if wanted is None else wanted
        self._caches = wanted and not (body.training and getattr(body, "gradient_checkpointing", 0))

    def run(self) -> Any:
        """The body's output, or None if the call is stock's."""
        batch, positions = self._batch, self._batch.text_positions
        if self._trains:
            keeping.free_memory()
        if (given := _boundaries.among(self._arguments)) is not None:  # One body holds another.
            with self._cut_at(given, batch.shape[0]):
                return self._stock(self._body, **self._arguments)
        may_be_packed = positions is not None or batch.offsets is not None
        if not may_be_packed and (batch.mask is None or not self._trains):
            return None
        is_graphed = _capture.is_step_graphed() or _capture.capturing(batch.device)
        if is_graphed and not self._is_packed_in_graph():
            return None
        jumps = batch.mask is None and not self._caches  # Stock cuts at these, and only then.
        found = samples.read(batch.shape, batch.mask, positions, batch.offsets, cuts_at_jumps=jumps)
        if found.is_packed:
            return self._packed(found)
        return self._padded(found) if self._trains and not found.is_real.all() else None

    def _is_packed_in_graph(self) -> bool:
        """A graph cannot follow the boundaries, so a step that may have some is not captured."""
        batch, positions = self._batch, self._batch.text_positions
        if batch.offsets is not None:
            is_plain = batch.offsets.numel() == 2 and batch.shape[0] == 1
        elif positions is not None:
            described = (positions,) if batch.mask is None else (positions, batch.mask)
            is_plain = _capture.holds(samples.are_whole_rows, *described)
        else:
            return False
        if is_plain or not _capture.capturing(batch.device):
            return not is_plain
        if _capture.is_step_graphed():
            raise Error("its samples may be packed, and a graph would fix their boundaries")
        _ledger.left(_PACKING, "their boundaries cannot be read during a capture").calls += 1
        return False

    def _padded(self, found: samples.Samples) -> Any:
        batch, verdict = self._batch, self._verdict
        is_little = found.is_real.float().mean() > 1 - _LEAST_PADDING
        if is_little and found.is_padded_on_the_right and verdict.kind is not Kind.MIXES:
            return None
        obstacle = verdict.reason or self._obstacle_to_dropping(found)
        if obstacle is None and batch.positions is None and not verdict.counts_from_zero:
            obstacle = "the model numbers its tokens in a way of its own"
        if obstacle is None:
            return self._without_padding(found, torch.arange(batch.shape[1], device="cpu"))
        _ledger.left(_PADDING, obstacle).calls += 1
        if verdict.kind is not Kind.MIXES:
            return None
        with paddings.read_everywhere():  # Its own mixing may carry padding to real tokens.
            return self._stock(self._body, **self._arguments)

    def _packed(self, found: samples.Samples) -> Any:
        batch, verdict = self._batch, self._verdict
        if found.has_holes or verdict.kind is Kind.NOT_CAUSAL:
            reason = "a sample has padding inside it" if found.has_holes else verdict.reason
            _ledger.left(_PACKING, reason).calls += 1
            return None
        if (scoring := paddings.scoring()) is not None:
            scoring.shape, scoring.starts = batch.shape, found.starts.to(batch.device)
        if verdict.kind is Kind.MIXES and not _is_sharded(self._body):
            return self._one_by_one(found)
        if verdict.kind is Kind.RESPECTS:
            _ledger.replaced(_PACKING, "boundaries for every layer").calls += 1
        else:
            _ledger.left(_PACKING, f"only attention is kept apart: {verdict.reason}").calls += 1
        if verdict.kind is Kind.MIXES:
            _ledger.warn_once(
                f"packed samples leak into each other in {type(self._body).__name__}, which is "
                f"sharded and so cannot run once for each: {verdict.reason}. Pad them instead."
            )
        if batch.positions is None and verdict.counts_from_zero:
            batch.positions = found.positions().to(batch.device)
        may_drop = self._trains and verdict.kind is Kind.RESPECTS and batch.positions is not None
        if may_drop and not found.is_real.all() and self._obstacle_to_dropping(found) is None:
            return self._without_padding(found, found.positions())
        arguments = batch.others | {"position_ids": batch.positions}
        if "flash" in self._config._attn_implementation:  # It builds no mask, and reads these.
            arguments = self._arguments | arguments
            arguments["attention_mask"] = None if found.is_real.all() else batch.mask
        return self._finished(self._within(found.lengths(), batch.shape[0], arguments))

    def _obstacle_to_dropping(self, found: samples.Samples) -> str | None:
        attention = self._config._attn_implementation
        if paddings.scoring() is None:
            is_read = not found.is_padded_on_the_right
        else:
            is_read = not paddings.is_unscored(found.is_real)
        obstacles = {
            f"the model's attention is {attention}, not sdpa": attention != "sdpa",
            "the caller asks for a cache": self._caches and self._arguments.get("use_cache"),
            "a sample has padding inside it": found.has_holes,
            "the batch has no real token": not found.is_real.any(),
            "the loss may read padded positions": is_read,
            "there are hooks on all modules": _hooks.are_on_all_modules(),
            "the model is a replica of DataParallel": getattr(self._body, "_is_replica", False),
        }
        return next((reason for reason, holds in obstacles.items() if holds), None)

    @functools.cached_property
    def _verdict(self) -> Verdict:
        if (name := self._batch.stranger()) is not None:
            return Verdict(Kind.UNSURE, f"{name} is not laid out by token")
        arguments = self._batch.arranged(lambda x: rehearsal.on_meta(x, (1, TOKENS, *x.shape[2:])))
        arguments.setdefault(
            "position_ids", torch.empty(1, TOKENS, dtype=torch.long, device="meta")
        )
        return rehearsal.verdict(self._body, self._stock, arguments)

    def _without_padding(self, found: samples.Samples, default_positions: Tensor) -> Any:
        batch = self._batch
        if batch.positions is None:
            batch.positions = default_positions.expand(batch.shape)
        # Dynamic rotary tables depend on the highest position, so that stays even if it is padding.
        highest = batch.positions.cpu().expand(*batch.positions.shape[:-2], *batch.shape)
        highest = highest.reshape(-1, *batch.shape).amax(0)
        is_kept = found.is_real.clone()
        if highest[is_kept].max() < highest.max():
            is_kept.view(-1)[highest.argmax()] = True
        on_host = is_kept.flatten().nonzero()[:, 0]
        kept, batch.positions = on_host.to(batch.device), batch.positions.to(batch.device)
        output = self._within(found.lengths(on_host), 1, batch.only(kept))
        if (scoring := paddings.scoring()) is not None:
            scoring.shape, scoring.kept = batch.shape, kept
        _ledger.replaced(_PADDING, "dropped before the layers").calls += 1
        return self._finished(tree_map_only(Tensor, lambda x: batch.restored(x, kept), output))

    def _one_by_one(self, found: samples.Samples) -> Any:
        def joined(*parts: Any) -> Any:
            if not isinstance(parts[0], Tensor):
                return parts[0]
            if [part.shape[:2] for part in parts] == [(1, length) for length in lengths]:
                return torch.cat(parts, 1).view(*self._batch.shape, *parts[0].shape[2:])
            if [part.shape[:1] for part in parts] == [(length,) for length in lengths]:
                return torch.cat(parts)  # A router's logits have one axis for all tokens.
            raise Error(f"an output of {type(self._body).__name__} cannot be joined over samples")

        lengths = found.lengths()
        calls = self._batch.each_sample(lengths)
        outputs = [self._stock(self._body, **arguments) for arguments in calls]
        _ledger.left(_PACKING, f"each runs on its own: {self._verdict.reason}").calls += 1
        return self._finished(tree_map(joined, *outputs))

    def _within(self, lengths: list[int], rows: int, arguments: dict[str, Any]) -> Any:
        boundaries = Boundaries(lengths, self._batch.device)
        with self._cut_at(boundaries, rows):
            return self._stock(self._body, **arguments, **{_boundaries.KEYWORD: boundaries})

    def _cut_at(self, boundaries: Boundaries, rows: int) -> AbstractContextManager[None]:
        # A lazy mask would break a compiled layer's graph.
        return masks.cut_at(
            boundaries, rows, dense=any(map(rehearsal.is_compiled, self._body.modules()))
        )

    def _finished(self, output: Any) -> Any:
        if self._caches and hasattr(output, "past_key_values"):
            return type(output)(**{**output, "past_key_values": _NoCache()})
        return output


def _is_sharded(body: nn.Module) -> bool:
    """Ranks that gather weights for each call must all make the same number of calls."""
    return any(
        getattr(module, "_is_fsdp_managed_module", False) for module in body.modules()
    ) or any(hasattr(p, "ds_id") or hasattr(p, "device_mesh") for p in body.parameters())
