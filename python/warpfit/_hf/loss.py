"""Runs a language model's loss as one kernel, and leaves the model's `forward` as it is.

Logits that fit in memory are the head's own. Those that do not are deferred by `logits`, and
Transformers' loss function, which is patched, then works through them in chunks.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from warpfit._compat import module_hooks
from warpfit._compat.eager import is_on
from warpfit._compat.tensors import KERNEL_DTYPES, PLAIN_TYPES
from warpfit._core import ledger, verify
from warpfit._core.fallback import attempt
from warpfit._hf import calls, logits_memory, model_classes, probes
from warpfit._hf.logits import LazyLogits, chunked_loss, deferring, has_other_forward
from warpfit._ops import references
from warpfit._ops.cross_entropy import Criterion, model_loss
from warpfit._ops.routing import REFERENCE, route

_HEAD = "language-model head"
_LOSS = "language-model loss"


def install() -> None:
    model_classes.on_model_class(_patch_model_class)


def _patch_model_class(cls: type[nn.Module]) -> None:
    _patch_loss_function()
    for owner, forward, code in model_classes.unpatched_forwards(cls):
        parameters = code.co_varnames[1 : code.co_argcount]
        # Some bodies of multimodal models take the labels too, and leave the loss to their owner.
        has_loss = any("loss" in name.lower() for name in (*code.co_varnames, *code.co_names))
        if (has_loss or hasattr(owner, "generate")) and not calls.TARGETS.isdisjoint(parameters):
            owner.forward = _scored(forward, parameters, "loss_function" in code.co_names)


@functools.cache
def _patch_loss_function() -> Callable[..., Tensor] | None:
    if not probes.passes(_LOSS, _probe):
        return None
    from transformers.loss import loss_utils

    stock = loss_utils.ForCausalLMLoss
    helpers = (getattr(loss_utils, name, None) for name in stock.__code__.co_names)
    functions: list[Any] = [stock, *(each for each in helpers if hasattr(each, "__code__"))]
    fused = _fused(stock, set().union(*map(probes.keywords_read_by, functions)))
    loss_utils.LOSS_MAPPING.update(
        {name: fused for name, function in loss_utils.LOSS_MAPPING.items() if function is stock}
    )
    loss_utils.ForCausalLMLoss = fused  # Pickle finds a function by its name.
    return fused


def _probe(sample: probes.Sample) -> tuple[Any, Any]:
    from transformers.loss.loss_utils import LOSS_MAPPING

    stock: Any = LOSS_MAPPING["ForCausalLM"]
    logits = 5 * sample(2, 4, 7)
    labels = torch.tensor([[1, -100, 3, 6], [0, 2, 2, 5]])
    total = references.cross_entropy(logits[:, :-1], labels[:, 1:], reduction="sum")
    shifted = references.cross_entropy(logits, labels.abs() % 7, ignore_index=2)
    return (
        [stock(logits, labels, 7), stock(logits, labels, 7, 3)],
        stock(logits, labels, 7, None, 2, labels.abs() % 7),
    ), ([total / 5, total / 3], shifted)


def _scored(
    stock: Callable[..., Any], parameters: tuple[str, ...], calls_loss_function: bool
) -> Callable[..., Any]:
    @functools.wraps(stock)
    def forward(model: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not is_on():
            return stock(model, *args, **kwargs)
        given = dict(zip(parameters, args, strict=False)) | kwargs
        labels = given.get("labels") if calls_loss_function else None
        with calls.running(calls.Call(given, _is_causal_lm(model))), _head_for(model, labels):
            return stock(model, *args, **kwargs)

    forward._warpfit = True  # type: ignore[attr-defined]
    return forward


def _is_causal_lm(model: Any) -> bool:
    config = getattr(model, "config", None)  # A base class may serve plain modules too.
    return hasattr(type(model), "generate") and not getattr(config, "is_encoder_decoder", False)


def _head_for(model: Any, labels: object) -> contextlib.AbstractContextManager[None]:
    """Has the head defer its logits, if those for these labels would strain memory."""
    if not isinstance(labels, Tensor) or not hasattr(type(model), "generate"):
        return contextlib.nullcontext()
    head = model.get_output_embeddings()
    weight = getattr(head, "weight", None)
    if not isinstance(weight, Tensor) or weight.dim() != 2 or weight.is_meta:
        return contextlib.nullcontext()
    if logits_memory.chunk_rows(labels.numel(), weight) is None:
        return contextlib.nullcontext()
    if (obstacle := _obstacle(model, head)) is not None:
        ledger.decline(_HEAD, obstacle)
        return contextlib.nullcontext()
    return deferring(head)


def _obstacle(model: Any, head: nn.Module) -> str | None:
    if model.loss_function is not _patch_loss_function():
        return "the model has another loss function"
    if type(head) is not nn.Linear:
        return f"it is a {type(head).__qualname__}, not a plain Linear"
    if any(module_hooks.of(head)) or has_other_forward(head):
        return "it has hooks"
    if module_hooks.are_on_all_modules():
        return "there are hooks on all modules"
    if type(head.weight) not in PLAIN_TYPES:
        return f"its weight is a {type(head.weight).__qualname__}"
    return None


def _fused(stock: Callable[..., Tensor], named: set[str]) -> Callable[..., Tensor]:
    @verify.part("pure", _LOSS)
    @functools.wraps(stock)
    def causal_lm_loss(
        logits: Tensor,
        labels: Tensor,
        vocab_size: int,
        num_items_in_batch: Tensor | int | None = None,
        ignore_index: int = -100,
        shift_labels: Tensor | None = None,
        *args: Any,
        **kwargs: Any,
    ) -> Tensor:
        if is_on():
            targets = _next_tokens(labels, ignore_index) if shift_labels is None else shift_labels
            shift_labels = targets
            if args or any(probes.is_set(kwargs[name]) for name in named & kwargs.keys()):
                ledger.decline(_LOSS, "it has an argument that only stock knows")
            elif not _has_kernel(logits, targets, vocab_size):
                ledger.decline(_LOSS, "no kernel takes these logits and labels")
            elif (loss := _loss(logits, targets, num_items_in_batch, ignore_index)) is not None:
                return loss
        given = vocab_size, num_items_in_batch, ignore_index, shift_labels
        return stock(logits, labels, *given, *args, **kwargs)

    return causal_lm_loss


def _next_tokens(labels: Tensor, ignore_index: int) -> Tensor:
    """No sample of a packed row predicts the first token of the next."""
    call = calls.current()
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
    device, criterion = logits.device, Criterion(ignore_index)
    # Stock's loss takes the shape and the dtype of such a divisor.
    if isinstance(divisor, Tensor) and (divisor.dim() or divisor.dtype is torch.float64):
        total = _loss(logits, targets, 1, ignore_index)
        return None if total is None else total / divisor.to(device)
    targets = targets.to(device).reshape(-1)
    are_classes = ((targets >= 0) & (targets < logits.shape[-1]) | (targets == ignore_index)).all()
    if device.type == "cuda":  # As in stock, the host does not wait and the device asserts.
        torch._assert_async(are_classes, "a label lies outside the vocabulary")
    elif not are_classes:
        return None  # PyTorch words the error.
    if isinstance(logits, LazyLogits):
        if logits.is_chunkable:
            by, arguments = "head and cross_entropy, in chunks", (targets, divisor, ignore_index)
            return attempt(_LOSS, by, device, chunked_loss, logits, *arguments)
        logits = logits.plain()
    if (call := calls.current()) is not None and call.has_deferred_logits:
        ledger.decline(_HEAD, "the model computes with its logits before the loss")
    return attempt(_LOSS, "cross_entropy", device, model_loss, logits, targets, divisor, criterion)
