"""Wraps the part of a language model below its head, to cut packed rows and to skip padding."""

import functools
import inspect
import itertools
from typing import Any

import torch
from torch import Tensor, nn

from warpfit._compat import capture, module_hooks, modules
from warpfit._compat.eager import is_on
from warpfit._compat.pytree import tree_map, tree_map_only
from warpfit._core import ledger
from warpfit._core.context import scoped
from warpfit._core.errors import Error
from warpfit._hf import attention, calls, eager_attention, masks, names, patching, user_code
from warpfit._hf.generate import model_state
from warpfit._hf.packing import dry_run, samples
from warpfit._hf.packing.batch import Batch
from warpfit._hf.packing.dry_run import Kind, Verdict
from warpfit._hf.packing.loading import may_be_packed
from warpfit._hf.packing.locality import TOKENS
from warpfit._hf.patching import Function
from warpfit._ops import boundaries as _boundaries
from warpfit._ops import padding as _padding
from warpfit._ops.boundaries import Boundaries
from warpfit._ops.padding import Padding

_PACKING = "packed samples"
_HOLES = "a sample has padding inside it"
_RETURNS_CACHE = "the call returns a cache, as it does without use_cache=False"
_OWN_NUMBERS = "the model numbers its tokens in a way of its own"


def patch_forward(cls: type) -> None:
    """Wraps each `forward` of the class that takes tokens and no targets."""
    for owner, forward, code in patching.unpatched_forwards(cls):
        parameters = code.co_varnames[1 : code.co_argcount]
        if "input_ids" in parameters and names.TARGETS.isdisjoint(parameters):
            takes_keywords = bool(code.co_flags & inspect.CO_VARKEYWORDS)
            described = eager_attention.describing_masks(owner, forward)
            owner.forward = _with_layout(described, parameters, takes_keywords)


def _with_layout(stock: Function, parameters: tuple[str, ...], takes_keywords: bool) -> Function:
    takes_layouts = takes_keywords and {"attention_mask", "position_ids"}.issubset(parameters)

    @patching.wraps(stock)
    def forward(backbone: Any, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() and may_be_packed(kwargs):
            return torch.compiler.disable(forward)(backbone, *args, **kwargs)
        if is_on() and len(args) <= len(parameters) and not kwargs.keys() & parameters[: len(args)]:
            arguments = dict(zip(parameters, args, strict=False), **kwargs)
            outer = calls.first_to_be_called()
            if masks.layout.get() is None:  # Within another backbone the layout is settled.
                if batch := Batch.of(arguments, parameters):
                    batch.adopt_description(outer)
                    return _Run(backbone, stock, arguments, batch, takes_layouts).output()
                if calls.ignores_padding.get() and (batch := _uncached(arguments, parameters)):
                    return _Run(backbone, stock, arguments, batch, takes_layouts).prefilled()
                _refuse_packed_with_cache(backbone, arguments)
        return stock(backbone, *args, **kwargs)

    return forward


def _uncached(arguments: dict[str, Any], parameters: tuple[str, ...]) -> Batch | None:
    """Describes a padded call whose cache is empty, as if it had none."""
    others = {name: x for name, x in arguments.items() if not names.is_cache(name, x)}
    others.pop(names.QUERY_PLACES, None)
    batch = Batch.of(others, parameters) if len(others) < len(arguments) else None
    return batch if batch and batch.mask is not None and batch.positions is not None else None


def _refuse_packed_with_cache(backbone: nn.Module, arguments: dict[str, Any]) -> None:
    if may_be_packed(arguments) and any(itertools.starmap(names.is_cache, arguments.items())):
        positions = arguments["position_ids"]
        if not capture.holds(samples.are_whole_rows, positions, torch.ones_like(positions)):
            raise Error(
                f"{type(backbone).__name__} cannot keep packed samples apart in a cache that it "
                "is given. Pad the samples instead."
            )


class _NoCache:
    """Stands where a model would have returned the cache that it makes by default."""

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(
            f"this cache has no {name}: the model ran once for each packed sample, and their "
            "caches cannot be joined"
        )


class _Run:
    def __init__(
        self, model: Any, stock: Function, arguments: dict[str, Any], batch: Batch, lays_out: bool
    ) -> None:
        self._model, self._stock, self._arguments, self._batch = model, stock, arguments, batch
        self._takes_layouts, self._call = lays_out, calls.current.get()
        self._config = model.config.get_text_config()
        self._trains = model.training and torch.is_grad_enabled()
        wanted = arguments.get("use_cache")
        wanted = getattr(self._config, "use_cache", False) if wanted is None else wanted
        self._caches = wanted and not (self._trains and getattr(model, names.CHECKPOINTING, False))

    def output(self) -> Any:
        batch = self._batch
        if self._trains:
            model_state.free_memory()
        if capture.is_step_graphed() or capture.capturing(batch.device):
            if not self._is_packed_in_graph():
                return self._in_graph()
        elif batch.text_positions is None and batch.offsets is None and not self._may_sort:
            return self._as_stock()
        found = self._read()
        if found.is_packed:
            return self._packed(found)
        is_padded = self._may_sort and not found.is_real.all()
        return self._padded(found) if is_padded else self._as_stock()

    def prefilled(self) -> Any:
        """Fills the call's cache from the real tokens alone, as one packed row."""
        from warpfit._hf.packing import prompts

        batch = self._batch
        found = samples.read(batch.shape, batch.mask)
        if (obstacle := self._obstacle_to_new_order(found)) is not None:
            ledger.decline(prompts.SUBJECT, obstacle)
            return self._as_stock()
        (keyword,) = (name for name, x in self._arguments.items() if names.is_cache(name, x))
        cache = self._arguments[keyword]
        row = prompts.PackedPrompts(cache, found.is_real, batch.device)
        boundaries = Boundaries(found.is_real.sum(1).tolist(), batch.device)
        given = {keyword: row, "use_cache": True, _boundaries.KEYWORD: boundaries}
        output = self._laid_out(masks.Layout(boundaries), batch.arranged(row.packed) | given)
        ledger.replaced(prompts.SUBJECT, "one packed row").calls += 1
        return tree_map(lambda x: cache if x is row else row.padded(x), output)

    @property
    def _may_sort(self) -> bool:
        is_wanted = self._trains or calls.ignores_padding.get()
        return is_wanted and self._takes_layouts and self._batch.mask is not None

    def _as_stock(self) -> Any:
        return self._stock(self._model, **self._arguments)

    def _laid_out(self, layout: masks.Layout, arguments: dict[str, Any]) -> Any:
        with scoped(masks.layout, layout):
            return self._stock(self._model, **arguments)

    def _read(self) -> samples.Samples:
        """Finds the samples, and tells the loss of those that the caller has clearly packed."""
        batch, call, cuts = self._batch, self._call, None
        if batch.offsets is not None:
            cuts = samples.cuts_at_offsets(batch.shape, batch.offsets)
        elif batch.text_positions is not None:
            positions = batch.text_positions.cpu()
            cuts = samples.cuts_at_runs(batch.shape, positions, batch.mask)
            if cuts is not None and batch.mask is not None and cuts.any():
                # With a mask such positions have other uses, as for contexts read side by side.
                unscored = call and call.unscored(batch.shape)
                cuts = cuts if isinstance(unscored, Tensor) and unscored[cuts].all() else None
            elif cuts is None and self._stock_cuts(positions):
                jumps = samples.cuts_at_jumps(batch.shape, positions)
                return samples.read(batch.shape, None, jumps)
        found = samples.read(batch.shape, batch.mask, cuts)
        if found.is_packed and call is not None and call.is_causal_lm and not found.has_holes:
            call.starts = found.starts.to(batch.device)
        return found

    def _stock_cuts(self, positions: Tensor) -> bool:
        return (
            self._batch.mask is None
            and not self._caches
            and not samples.are_consecutive(positions)
            and self._verdict.cuts_at_jumps
        )

    def _is_packed_in_graph(self) -> bool:
        """A graph cannot follow the boundaries, so a step that may have some is not captured."""
        batch, positions = self._batch, self._batch.text_positions
        if batch.offsets is not None:
            is_plain = batch.offsets.numel() == 2 and batch.shape[0] == 1
        elif positions is None:
            return False
        elif batch.mask is None:
            is_plain = capture.holds(samples.are_consecutive, positions)
        else:
            is_plain = capture.holds(samples.are_whole_rows, positions, batch.mask)
        if is_plain or not capture.capturing(batch.device):
            return not is_plain
        if capture.is_step_graphed() or may_be_packed(self._arguments):
            raise Error("its samples may be packed, and a graph would fix their boundaries")
        ledger.decline(_PACKING, "their boundaries cannot be read during a capture")
        return False

    def _in_graph(self) -> Any:
        """A capture can ask only about the caller's own tensors, so the masks are told here."""
        mask, positions = self._batch.mask, self._batch.text_positions
        is_whole = (mask is None or capture.holds(samples.is_full, mask)) and (
            self._batch.positions is None
            or (positions is not None and capture.holds(samples.are_consecutive, positions))
        )
        if not (is_whole and self._takes_layouts and attention.install()):
            return self._as_stock()
        return self._laid_out(masks.Layout(), self._arguments | {"attention_mask": None})

    def _padded(self, found: samples.Samples) -> Any:
        batch = self._batch
        obstacle = _RETURNS_CACHE if self._caches else self._obstacle_to_new_order(found)
        if obstacle is not None:
            ledger.decline(_padding.SUBJECT, obstacle)
            return self._as_stock()
        padding = Padding(found.is_real, batch.device, is_sorted=True)
        padding.skips_recomputation = not self._verdict.has_experts
        if batch.positions is None:
            batch.positions = torch.arange(batch.shape[1], device=batch.device)[None]
        arguments = batch.arranged(lambda x: padding.sort(x.flatten(0, 1))[None])
        output = self._laid_out(masks.Layout(padding), arguments | {_padding.KEYWORD: padding})
        return tree_map_only(Tensor, padding.as_batch, output)

    def _obstacle_to_new_order(self, found: samples.Samples) -> str | None:
        kind = getattr(self._config, names.ATTENTION_IMPLEMENTATION)
        obstacles = {
            f"the model's attention is {kind}, not sdpa": kind != "sdpa",
            _HOLES: found.has_holes,
            "the batch has no real token": not found.is_real.any(),
            "there are hooks on all modules": module_hooks.are_on_all_modules(),
            "the model is a replica of DataParallel": modules.is_replica(self._model),
        }
        # It could use the batch's shape as numbers, or keep a tensor, and no dry run would show it.
        obstacles |= {f"{name} is your own": True for name in self._user_functions}
        return (
            patching.first_reason(obstacles)
            or self._verdict.reason
            or self._verdict.obstacle_to_sorting
            or (None if self._takes_positions else _OWN_NUMBERS)
        )

    @property
    def _takes_positions(self) -> bool:
        """Tells whether the model has positions, or would number a row as we do without them."""
        return self._batch.positions is not None or self._verdict.counts_from_zero

    def _packed(self, found: samples.Samples) -> Any:
        batch, verdict = self._batch, self._verdict
        if found.has_holes or not (verdict.kind is Kind.RESPECTS or self._is_decoder()):
            ledger.decline(_PACKING, _HOLES if found.has_holes else verdict.reason)
            return self._as_stock()
        kind = getattr(self._config, names.ATTENTION_IMPLEMENTATION)
        is_flash = "flash" in kind  # It builds no mask, and reads the positions or offsets.
        if verdict.kind is not Kind.RESPECTS:
            reason = verdict.reason
        elif not is_flash and kind not in masks.CUT_IMPLEMENTATIONS:
            reason = f"its attention is {kind}"
        elif batch.is_described_outside or not self._takes_positions:
            reason = _OWN_NUMBERS
        else:
            ledger.replaced(_PACKING, "boundaries for every layer").calls += 1
            return self._within_boundaries(found, is_flash)
        if batch.not_by_token() is None and not _is_sharded(self._model):
            return self._one_by_one(found, reason)
        if verdict.kind is Kind.MIXES and self._arguments.get(names.SAMPLE_NUMBERS) is None:
            raise Error(
                f"{type(self._model).__name__} cannot keep packed samples apart, as {reason}, and "
                "cannot run once for each, as it is sharded or has images. Pad the samples instead."
            )
        ledger.decline(_PACKING, f"only attention is kept apart: {reason}")
        is_unsure = verdict.kind is Kind.UNSURE
        return self._within_boundaries(found, is_flash) if is_unsure else self._as_stock()

    def _is_decoder(self) -> bool:
        """An encoder's positions restart for other reasons, as in the cells of a table."""
        if self._call is not None and self._call.is_causal_lm:
            return True
        is_causal = any(getattr(part, "is_causal", False) is True for part in self._model.modules())
        is_seq2seq = getattr(self._model.config, "is_encoder_decoder", False)
        return is_causal and not is_seq2seq and self._verdict.kind is not Kind.NOT_CAUSAL

    @functools.cached_property
    def _user_functions(self) -> dict[str, Any]:
        return user_code.within(self._model)

    @functools.cached_property
    def _verdict(self) -> Verdict:
        if not self._takes_layouts:
            return Verdict(Kind.MIXES, "it takes no position_ids, or no further keywords")
        if not attention.install():
            return Verdict(Kind.MIXES, "this Transformers builds its masks in another way")
        if (name := self._batch.not_by_token()) is not None:
            return Verdict(Kind.UNSURE, f"{name} is not laid out by token")
        own = [*self._user_functions.values()]
        with torch.inference_mode(False):  # In that mode the check would see composite ops whole.
            row = self._batch.arranged(lambda x: dry_run.on_meta(x, (1, TOKENS, *x.shape[2:])))
            row.setdefault("position_ids", torch.empty(1, TOKENS, dtype=torch.long, device="meta"))
            return dry_run.verdict(self._model, self._stock, row, own, is_padded=self._may_sort)

    def _within_boundaries(self, found: samples.Samples, is_flash: bool) -> Any:
        batch = self._batch
        if batch.positions is None and self._verdict.counts_from_zero:
            batch.positions = found.positions().to(batch.device)
        arguments = batch.others | {"position_ids": batch.positions, "use_cache": self._caches}
        if is_flash:
            arguments = self._arguments | arguments
            arguments["attention_mask"] = None if found.is_real.all() else batch.mask
        boundaries = Boundaries(found.lengths(), batch.device)
        layout = masks.Layout(boundaries, any(map(modules.is_compiled, self._model.modules())))
        return self._laid_out(layout, arguments | {_boundaries.KEYWORD: boundaries})

    def _one_by_one(self, found: samples.Samples, reason: str) -> Any:
        def joined(*parts: Any) -> Any:
            if not isinstance(parts[0], Tensor):
                return parts[0]
            shapes = [part.shape for part in parts]
            if [shape[:2] for shape in shapes] == [(1, length) for length in lengths]:
                return torch.cat(parts, 1).view(*self._batch.shape, *shapes[0][2:])
            if [shape[:1] for shape in shapes] == [(length,) for length in lengths]:
                return torch.cat(parts)  # A router's logits have one axis for all tokens.
            if all(shape == (1, *shapes[0][-1:]) for shape in shapes):
                firsts = found.starts.flatten().cumsum(0)[:: self._batch.shape[1]] - 1
                return torch.cat(parts)[firsts]  # A pooler reads the first token of each row.
            name = type(self._model).__name__
            raise Error(f"{name} has an output that cannot be joined over samples: pad them")

        lengths = found.lengths()
        outputs = [self._stock(self._model, **each) for each in self._batch.each_sample(lengths)]
        ledger.decline(_PACKING, f"each runs on its own: {reason}")
        output = tree_map(joined, *outputs)
        if self._caches and hasattr(output, "past_key_values"):
            output.past_key_values = _NoCache()
        return output


def _is_sharded(model: nn.Module) -> bool:
    """Ranks that gather weights for each call must all make the same number of calls."""
    return any(map(modules.is_sharded, model.modules())) or any(
        hasattr(p, names.ZERO3_PARAMETER) or hasattr(p, "device_mesh") for p in model.parameters()
    )
