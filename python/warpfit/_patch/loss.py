"""Fuses a language model's head with its loss, and leaves the model's `forward` as it is.

While a model runs with labels its head returns lazy logits. Transformers' loss function, which is
patched, then finds the head's operands behind them and never reads their elements.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.hooks import unserializable_hook

from warpfit import _hooks, _ledger, _runtime
from warpfit._fallback import attempt
from warpfit._ops.cross_entropy import cross_entropy
from warpfit._ops.head import head_loss
from warpfit._ops.linears import as_autocast
from warpfit._ops.routing import REFERENCE, route
from warpfit._patch import logits_memory, model_classes, paddings
from warpfit._patch.eager import is_on
from warpfit._patch.logits import LazyLogits, lazy_linear, settle_all
from warpfit._tensors import KERNEL_DTYPES, PLAIN_TYPES

_HEAD = "language-model head"
_LOSS = "language-model loss"

_Operands = tuple[Tensor, Tensor, Tensor | None]  # hidden states, weight and bias

_running: list["_LazyHead"] = []


def install() -> None:
    model_classes.on_model_class(_patch_model_class)


def _patch_model_class(cls: type[nn.Module]) -> None:
    _patch_loss_function()
    for owner, forward, code in model_classes.unpatched_forwards(cls):
        parameters = code.co_varnames[1 : code.co_argcount]
        # Some bodies of multimodal models take the labels too, and leave the loss to their owner.
        has_loss = any("loss" in name.lower() for name in (*code.co_varnames, *code.co_names))
        if has_loss and not paddings.TARGETS.isdisjoint(parameters):
            owner.forward = _scored(forward, parameters, "loss_function" in code.co_names)


@functools.cache
def _patch_loss_function() -> Callable[..., Tensor]:
    from transformers.loss import loss_utils

    stock = loss_utils.ForCausalLMLoss
    fused = _fused(stock)
    loss_utils.LOSS_MAPPING.update(
        {name: fused for name, function in loss_utils.LOSS_MAPPING.items() if function is stock}
    )
    loss_utils.ForCausalLMLoss = fused  # Pickle finds a function by its name.
    register_optimizer_step_pre_hook(_before_optimizer_step)
    return fused


def _before_optimizer_step(*_: Any) -> None:
    if not torch.compiler.is_compiling():
        settle_all()


@unserializable_hook  # type: ignore[untyped-decorator]
def _after_backward(_: Tensor) -> None:
    """Serves those who update weights by hand, through `.data`, which no version counter sees."""
    torch.autograd.Variable._execution_engine.queue_callback(settle_all)


def _scored(
    stock: Callable[..., Any], parameters: tuple[str, ...], calls_loss_function: bool
) -> Callable[..., Any]:
    @functools.wraps(stock)
    def forward(model: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not is_on():
            return stock(model, *args, **kwargs)
        given = dict(zip(parameters, args, strict=False)) | kwargs
        head = _head_of(model)
        with paddings.as_read_by(model, parameters, given, has_head=head is not None):
            if given.get("labels") is None or head is None or not calls_loss_function:
                return stock(model, *args, **kwargs)
            with _lazy_head(model, head):
                return stock(model, *args, **kwargs)

    forward._warpfit = True  # type: ignore[attr-defined]
    return forward


def _head_of(model: Any) -> Any:
    try:
        return model.get_output_embeddings()
    except (AttributeError, NotImplementedError):  # A base class may serve plain modules too.
        return None


def _lazy_head(model: Any, head: Any) -> contextlib.AbstractContextManager[None]:
    if isinstance(vars(head).get("forward"), _LazyHead):
        return contextlib.nullcontext()
    if (obstacle := _obstacle(model, head)) is not None:
        _ledger.left(_HEAD, obstacle).calls += 1
        return contextlib.nullcontext()
    return _LazyHead(head)


def _obstacle(model: Any, head: nn.Module) -> str | None:
    if model.loss_function is not _patch_loss_function():
        return "the model has another loss function"
    if type(head) is not nn.Linear:
        return f"it is a {type(head).__qualname__}, not a plain Linear"
    if any(_hooks.of(head)) or "forward" in vars(head):
        return "it has hooks"
    if _hooks.are_on_all_modules():
        return "there are hooks on all modules"
    if type(head.weight) not in PLAIN_TYPES:
        return f"its weight is a {type(head.weight).__qualname__}"
    return None


class _LazyHead:
    """A head's `forward` for one run of its model."""

    def __init__(self, head: nn.Linear) -> None:
        self._head = head
        self._calls: list[tuple[LazyLogits, _Operands]] = []

    def __enter__(self) -> None:
        vars(self._head)["forward"] = self
        _running.append(self)

    def __exit__(self, *_: object) -> None:
        vars(self._head).pop("forward", None)
        _running.remove(self)
        # FSDP may free the gathered weight as soon as the model returns.
        if getattr(self._head, "_is_fsdp_managed_module", False):
            for logits, _operands in self._calls:
                logits.settle()

    def __call__(self, hidden: Tensor) -> Tensor:
        weight, bias = self._head.weight, self._head.bias
        if not _is_worth_deferring(hidden, weight):
            return functional.linear(hidden, weight, bias)
        operands: _Operands = as_autocast(hidden, weight, bias)
        if len({(x.dtype, x.device) for x in operands if x is not None}) > 1:
            return functional.linear(hidden, weight, bias)  # PyTorch words the error.
        logits = lazy_linear(*operands)
        self._calls.append((logits, operands))
        return logits

    @property
    def has_deferred(self) -> bool:
        return bool(self._calls)

    def operands(self, logits: LazyLogits) -> _Operands | None:
        for output, operands in self._calls:
            if logits.is_unread_result_of(output) and logits.requires_grad == output.requires_grad:
                return operands
        return None


def _is_worth_deferring(hidden: Tensor, weight: Tensor) -> bool:
    if (
        route(hidden, weight) == REFERENCE
        or hidden.dtype not in KERNEL_DTYPES
        or hidden.dim() < 2
        or hidden.shape[-1] != weight.shape[-1]
        or _runtime.unavailable(hidden.device) is not None
    ):
        return False
    # Without a gradient, stored logits cost nothing more, and evaluation reads them.
    needs_gradient = torch.is_grad_enabled() and (hidden.requires_grad or weight.requires_grad)
    return needs_gradient or logits_memory.chunk_rows(hidden, weight) is not None


def _fused(stock: Callable[..., Tensor]) -> Callable[..., Tensor]:
    @functools.wraps(stock)
    def causal_lm_loss(
        logits: Tensor,
        labels: Tensor,
        vocab_size: int,
        num_items_in_batch: Tensor | int | None = None,
        ignore_index: int = -100,
        shift_labels: Tensor | None = None,
        **kwargs: Any,
    ) -> Tensor:
        if is_on():
            targets = _next_tokens(labels, ignore_index) if shift_labels is None else shift_labels
            shift_labels = targets
            if _has_kernel(logits, targets, vocab_size):
                loss = _loss(logits, targets, num_items_in_batch, ignore_index)
                if loss is not None:
                    return loss
            else:
                _ledger.left(_LOSS, "no kernel takes these logits and labels").calls += 1
        return stock(
            logits, labels, vocab_size, num_items_in_batch, ignore_index, shift_labels, **kwargs
        )

    return causal_lm_loss


def _next_tokens(labels: Tensor, ignore_index: int) -> Tensor:
    """No sample of a packed row predicts the first token of the next."""
    scoring = paddings.scoring()
    if scoring is not None and scoring.starts is not None and labels.shape == scoring.shape:
        labels = labels.masked_fill(scoring.starts.to(labels.device), ignore_index)
    return functional.pad(labels[..., 1:], (0, 1), value=ignore_index)


def _has_kernel(logits: Tensor, targets: Tensor, vocab_size: int) -> bool:
    return (
        type(logits) in (Tensor, LazyLogits)
        and type(targets) is Tensor
        and logits.dtype in KERNEL_DTYPES
        and targets.dtype == torch.int64
        and logits.shape[-1] == vocab_size
        and logits.shape[:-1].numel() == targets.numel()
    )


def _loss(
    logits: Tensor, targets: Tensor, divisor: Tensor | int | None, ignore_index: int
) -> Tensor | None:
    device = logits.device
    targets = targets.to(device).reshape(logits.shape[:-1])
    if isinstance(divisor, Tensor):
        divisor = divisor.to(device)
    if isinstance(logits, LazyLogits):
        operands = next(filter(None, (head.operands(logits) for head in _running)), None)
        transform = logits.scale_and_softcap()
        if operands is not None and transform is not None:
            operands, targets = _without_padding(operands, targets)
            return _head_loss(operands, targets, divisor, ignore_index, *transform)
        logits = logits.plain()
    if any(head.has_deferred for head in _running):
        _ledger.left(_HEAD, "the model computes with its logits before the loss").calls += 1
    options: dict[str, Any] = {
        "ignore_index": ignore_index,
        "reduction": "mean" if divisor is None else "sum",
    }
    loss = attempt(_LOSS, "cross_entropy", device, cross_entropy, logits, targets, **options)
    return loss if loss is None or divisor is None else loss / divisor


def _without_padding(operands: _Operands, targets: Tensor) -> tuple[_Operands, Tensor]:
    """The head too skips the tokens that the layers never saw, none of which has a target."""
    scoring, (hidden, weight, bias) = paddings.scoring(), operands
    if scoring is None or scoring.kept is None or targets.shape != scoring.shape:
        return operands, targets
    kept = scoring.kept.to(hidden.device)
    return (hidden.flatten(0, 1).index_select(0, kept), weight, bias), targets.flatten()[kept]


def _head_loss(
    operands: _Operands,
    targets: Tensor,
    divisor: Tensor | int | None,
    ignore_index: int,
    scale: float,
    softcap: float | None,
) -> Tensor | None:
    chunk_rows = logits_memory.chunk_rows(*operands[:2])
    by = "head and cross_entropy" + ("" if chunk_rows is None else ", in chunks")
    loss = attempt(
        _LOSS,
        by,
        targets.device,
        head_loss,
        *operands,
        targets,
        chunk_rows=chunk_rows,
        divisor=divisor,
        ignore_index=ignore_index,
        label_smoothing=0.0,
        scale=scale,
        softcap=softcap,
    )
    if loss is not None and loss.requires_grad:
        loss.register_hook(_after_backward)
    return loss
