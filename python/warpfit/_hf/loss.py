"""Runs a language model's loss as one kernel, and leaves the model's `forward` as it is.

Logits that fit in memory are the head's own. Those that do not are deferred by `logits`, and
Transformers' loss function, which is patched, then works through them in chunks.
"""

import functools
import importlib
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from warpfit._compat import module_hooks
from warpfit._compat.eager import is_on
from warpfit._compat.tensors import KERNEL_DTYPES, PLAIN_TYPES, assert_on_device, plain_linear
from warpfit._core import ledger
from warpfit._core.context import scoped
from warpfit._core.fallback import attempt
from warpfit._hf import calls, logits_memory, names, patching, user_code
from warpfit._hf.logits import LazyLogits, chunked_loss, lazy_forward
from warpfit._hf.packing.loading import may_be_packed
from warpfit._hf.patching import Function
from warpfit._ops.cross_entropy import model_loss, plain_cross_entropy
from warpfit._ops.routing import REFERENCE, route

_HEAD = "language-model head"
_LOSS = "language-model loss"


def patch_forward(cls: type) -> None:
    """Wraps each `forward` of the class that computes a loss, to note what it is called with."""
    for owner, forward, code in patching.unpatched_forwards(cls):
        parameters = code.co_varnames[1 : code.co_argcount]
        # Some multimodal backbones take the labels too, and leave the loss to their owner.
        has_loss = any("loss" in name.lower() for name in (*code.co_varnames, *code.co_names))
        if (has_loss or hasattr(owner, "generate")) and not names.TARGETS.isdisjoint(parameters):
            owner.forward = _scored(forward, parameters, names.LOSS_FUNCTION in code.co_names)


@functools.cache
def install() -> Function | None:
    """Patches Transformers' loss function, and returns ours unless a probe finds it changed."""
    if not patching.passes(_LOSS, _probe):
        return None
    scope = vars(importlib.import_module(names.LOSSES))
    stock, table = scope[names.CAUSAL_LOSS], scope[names.LOSS_TABLE]
    helpers = (scope[x] for x in stock.__code__.co_names if hasattr(scope.get(x), "__code__"))
    fused = _fused(stock, set().union(*map(patching.keywords_read_by, [stock, *helpers])))
    table.update({name: fused for name, function in table.items() if function is stock})
    # Trainer asks whether the table's function is the one that it imported, to count the labels.
    patching.rebind(stock, fused)
    return fused


def _probe(sample: patching.Sample) -> tuple[Any, Any]:
    stock = getattr(importlib.import_module(names.LOSSES), names.LOSS_TABLE)[names.CAUSAL_LOSS_KEY]
    logits = 5 * sample(2, 4, 7)
    labels = torch.tensor([[1, -100, 3, 6], [0, 2, 2, 5]])
    total = plain_cross_entropy(logits[:, :-1], labels[:, 1:], reduction="sum")
    shifted = plain_cross_entropy(logits, labels.abs() % 7, ignore_index=2)
    return (
        [stock(logits, labels, 7), stock(logits, labels, 7, 3)],
        stock(logits, labels, 7, None, 2, labels.abs() % 7),
    ), ([total / 5, total / 3], shifted)


def _scored(stock: Function, parameters: tuple[str, ...], calls_loss_function: bool) -> Function:
    @patching.wraps(stock)
    def forward(model: Any, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() and may_be_packed(kwargs):
            return torch.compiler.disable(forward)(model, *args, **kwargs)
        if not is_on():
            return stock(model, *args, **kwargs)
        given = dict(zip(parameters, args, strict=False)) | kwargs
        labels = given.get("labels") if calls_loss_function else None
        call = calls.Call(given, _is_causal_lm(model))
        with scoped(calls.current, call), patching.overridden(_lazy_head(model, labels)):
            return stock(model, *args, **kwargs)

    return forward


def _is_causal_lm(model: Any) -> bool:
    config = getattr(model, "config", None)  # A base class may serve plain modules too.
    return hasattr(type(model), "generate") and not getattr(config, "is_encoder_decoder", False)


def _lazy_head(model: Any, labels: object) -> dict[nn.Module, Function]:
    """Returns a `forward` for the head that defers its logits, if they would strain memory."""
    if not isinstance(labels, Tensor) or not hasattr(type(model), "generate"):
        return {}
    head = model.get_output_embeddings()
    weight = getattr(head, "weight", None)
    is_matrix = isinstance(weight, Tensor) and weight.dim() == 2 and not weight.is_meta
    if not is_matrix or logits_memory.chunk_rows(labels.numel(), head.weight, head) is None:
        return {}
    obstacles = {
        "the model has another loss function": getattr(model, names.LOSS_FUNCTION) is not install(),
        f"it is a {type(head).__qualname__}, not a plain Linear": type(head) is not nn.Linear,
        "linear has been replaced": functional.linear is not plain_linear,
        "it has hooks": module_hooks.of(head) or patching.has_own_forward(head),
        "there are hooks on all modules": module_hooks.are_on_all_modules(),
        f"its weight is a {type(weight).__qualname__}": type(weight) not in PLAIN_TYPES,
    }
    if reason := patching.first_reason(obstacles):
        ledger.decline(_HEAD, reason)
        return {}
    return {head: lazy_forward}


def _fused(stock: Function, named: set[str]) -> Function:
    @patching.wraps(stock, "pure", _LOSS)
    def causal_lm_loss(
        logits: Tensor,
        labels: Tensor,
        vocab_size: int,
        num_items_in_batch: Tensor | int | None = None,
        ignore_index: int = -100,
        shift_labels: Tensor | None = None,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        if is_on():
            targets = _next_tokens(labels, ignore_index) if shift_labels is None else shift_labels
            shift_labels = targets
            if args or patching.any_is_set(named, kwargs):
                ledger.decline(_LOSS, "it has an argument that only stock knows")
            elif patches := user_code.callees_of(stock).patches():
                ledger.decline(_LOSS, f"{min(patches)} has been replaced")
            elif not _has_kernel(logits, targets, vocab_size):
                ledger.decline(_LOSS, "no kernel takes these logits and labels")
            elif (loss := _loss(logits, targets, num_items_in_batch, ignore_index)) is not None:
                return loss
        given = vocab_size, num_items_in_batch, ignore_index, shift_labels
        return stock(logits, labels, *given, *args, **kwargs)

    return causal_lm_loss


def _next_tokens(labels: Tensor, ignore_index: int) -> Tensor:
    """No sample of a packed row predicts the first token of the next."""
    call = calls.current.get()
    if call is not None and call.starts is not None and labels.shape == call.starts.shape:
        labels = labels.masked_fill(call.starts.to(labels.device), ignore_index)
    return functional.pad(labels[..., 1:], (0, 1), value=ignore_index)


def _has_kernel(logits: Tensor, targets: Tensor, vocab_size: int) -> bool:
    return (
        (type(logits) is LazyLogits or (type(logits) is Tensor and route(logits) != REFERENCE))
        and type(targets) is Tensor
        and logits.dtype in KERNEL_DTYPES
        and targets.dtype == torch.int64
        and logits.shape[-1] == vocab_size
        and logits.shape[:-1].numel() == targets.numel()
    )


def _loss(logits: Tensor, targets: Tensor, divisor: Any, ignore_index: int) -> Tensor | None:
    device = logits.device
    # Stock's loss takes the shape and the dtype of such a divisor.
    if isinstance(divisor, Tensor) and (divisor.dim() or divisor.dtype is torch.float64):
        total = _loss(logits, targets, 1, ignore_index)
        return None if total is None else total / divisor.to(device)
    targets = targets.to(device).reshape(-1)
    are_classes = ((targets >= 0) & (targets < logits.shape[-1]) | (targets == ignore_index)).all()
    if device.type == "cuda":  # As in stock, the host does not wait and the device asserts.
        assert_on_device(are_classes, "a label lies outside the vocabulary")
    elif not are_classes:
        return None  # PyTorch words the error.
    if isinstance(logits, LazyLogits):
        if (criterion := logits.criterion(ignore_index)) is not None:
            by = "head and cross_entropy, in chunks"
            return attempt(_LOSS, by, device, chunked_loss, logits, targets, divisor, criterion)
        logits = logits.plain()
    if (call := calls.current.get()) is not None and call.has_deferred_logits:
        ledger.decline(_HEAD, "the model computes with its logits before the loss")
    return attempt(
        _LOSS, "cross_entropy", device, model_loss, logits, targets, divisor, ignore_index
    )
