"""Runs one call of a replaced part as warpfit does, as stock does, and as stock in wider types."""

import contextlib
import functools
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from warpfit._compat import capture, modes, module_hooks
from warpfit._compat.pytree import tree_leaves
from warpfit._compat.tensors import PLAIN_TYPES
from warpfit._compile.layer.program import STOCK
from warpfit._core import ledger, switch, verify
from warpfit._core.context import scoped
from warpfit._core.errors import with_type
from warpfit._hf.generate import patience
from warpfit._tools.verify import findings
from warpfit._tools.verify.copies import Copies
from warpfit._tools.verify.draws import Seeds
from warpfit._tools.verify.findings import Results

Function = Callable[..., Any]

# Of each module, or of each part that belongs to none.
_MOST_CALLS = 3
# An optimizer's tensors are copied three times, so only some are.
_MOST_TENSORS, _MOST_ELEMENTS = 16, 1 << 26

_calls: Counter[Hashable] = Counter()


def may_start() -> bool:
    """Tells whether a call at this moment can be run again on copies."""
    return (
        not torch.compiler.is_compiling()
        and not verify.is_on_copies.get()
        and switch.enabled()
        and not modes.is_in_backward()  # A recomputation repeats what was verified.
        and not (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())
    )


def pure(subject: str, function: Function, /, *args: Any, **kwargs: Any) -> None:
    """Compares a function that returns its results."""
    _compare(subject or args[0].__name__, function, function, args, kwargs)


def program(_: str, run: Function, region: Any, args: Any, kwargs: Any) -> None:
    """Compares a region. One that is left to stock may have effects, and is not run again."""

    def ours(*args: Any, **kwargs: Any) -> Any:
        return run(region, args, kwargs)

    if not region.is_decoding:
        _compare(region.subject(args), ours, region.stock, args, kwargs)


def in_place(subject: str, function: Function, /, *args: Any, **kwargs: Any) -> None:
    """Compares a function that changes lists of tensors which belong together, index by index."""

    def changed(*args: Any, **kwargs: Any) -> Any:
        function(*args, **kwargs)
        return args

    small = [i for i, tensor in enumerate(args[0]) if tensor.numel() <= _MOST_ELEMENTS]
    chosen = small[:: max(1, len(small) // _MOST_TENSORS)]
    some = [[each[i].detach() for i in chosen] if each else [] for each in args]
    if chosen:
        _compare(subject, changed, changed, some, kwargs)


def norm(subject: str, function: Function, tensors: Any, /, *args: Any, **kwargs: Any) -> None:
    """Compares the total norm of gradients. An iterator is left for the job to exhaust."""
    if isinstance(tensors, list | tuple):
        shared = [nn.Parameter(x.detach(), False) for x in tensors if x.numel() <= _MOST_ELEMENTS]
        _compare(subject, function, function, [shared[:256], *args], kwargs)


def clipping(
    subject: str, function: Function, parameters: Any, /, *args: Any, **kwargs: Any
) -> None:
    """Compares the scaling of gradients."""

    def scale(grads: list[Tensor]) -> None:
        holders = [grad.new_empty(()).expand_as(grad) for grad in grads]
        for holder, grad in zip(holders, grads, strict=True):
            holder.grad = grad
        function(holders, *args, **kwargs)

    if isinstance(parameters, list | tuple):
        in_place(subject, scale, [p.grad for p in parameters if p.grad is not None])


def generation(subject: str, _: Function, model: Any, /, *args: Any, **kwargs: Any) -> None:
    """Decodes a few fixed tokens after the call's prompt, with none of the caller's callbacks."""
    prompt, mask = args[0] if args else kwargs.get("input_ids"), kwargs.get("attention_mask")
    if not isinstance(prompt, Tensor) or not prompt.numel() or model.config.is_encoder_decoder:
        return

    def repeat_last(ids: Tensor, scores: Tensor) -> Tensor:
        return torch.full_like(scores, -torch.inf).scatter(1, ids[:, -1:], 0.0)

    def decode() -> Any:
        settings = {"max_new_tokens": 4, "do_sample": False, "eos_token_id": None}
        outputs = {"return_dict_in_generate": True, "output_logits": True}
        with scoped(patience.is_waived, True):
            return model.generate(
                prompt, attention_mask=mask, logits_processor=[repeat_last], **settings, **outputs
            ).logits

    room = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    hooked = any(map(module_hooks.of_user, model.modules()))
    if not hooked and (room is None or prompt.shape[1] + 4 <= room):
        _compare(subject, decode, decode, (), {}, model)


def _compare(
    subject: str, ours: Function, stock: Function, args: Any, kwargs: Any, model: Any = None
) -> None:
    """Notes a call's finding. `model` is one that both use as it is, so there is no wider run."""
    first = args[0] if args else model
    owner = id(first) if isinstance(first, nn.Module) else None
    _calls[subject, owner] += 1
    if _calls[subject, owner] > _MOST_CALLS:
        return
    run, seeds = functools.partial(_run, args=args, kwargs=kwargs), Seeds()
    try:
        with _unseen() as gained, seeds.noting():
            found = run(ours, Copies())
        if found is None or not gained:
            return
        with _unseen(), switch.suspended(), seeds.replaying():
            expected = run(stock, Copies())
            draws = not seeds.are_all_draws()  # Another dtype may draw otherwise.
    except Exception as error:  # The job's own call meets it too, or runs without the copies.
        findings.failures.setdefault(subject, with_type(error))
        return
    wide = None
    if expected is not None and model is None and not draws:
        autocast = modes.without_autocast()
        masks = seeds.replaying()
        with contextlib.suppress(Exception), _unseen(), switch.suspended(), autocast, masks:
            wide = run(stock, Copies(widens=True))
    # With no wider run, float32 gradients are still no finer than the result that they came from.
    like = found.get("result 0") if wide is None and model is None else model
    findings.note(subject, found, expected or {}, wide, getattr(like, "dtype", None))


def _run(function: Function, copies: Copies, args: Any, kwargs: Any) -> Results | None:
    """Returns the function's results, and the gradients of a fixed random sum of them."""
    result = function(*copies.of(tuple(args)), **copies.of(dict(kwargs)))
    if result is STOCK:
        return None
    outputs = [each for each in tree_leaves(result) if type(each) in PLAIN_TYPES]
    named = {f"result {index}": each.detach() for index, each in enumerate(outputs)}
    if flowing := [each for each in outputs if each.requires_grad]:
        upstream = [_upstream(each, copies) for each in flowing]
        gradients = torch.autograd.grad(flowing, copies.leaves, upstream, materialize_grads=True)
        named |= {f"gradient {index}": each for index, each in enumerate(gradients)}
    return named


def _upstream(output: Tensor, copies: Copies) -> Tensor:
    generator = torch.Generator(output.device).manual_seed(0)
    bits = torch.randint(1, 9, output.shape, generator=generator, device=output.device)
    upstream = (bits - 4.5).to(output.dtype)  # Each dtype holds these exactly.
    padding = copies.padding
    if padding is not None and padding.is_sorted and output.shape[:2] == (1, len(padding.order)):
        upstream[:, padding.real_tokens :] = 0
        padding.is_idle = True
    return upstream


@contextlib.contextmanager
def _unseen() -> Iterator[list[ledger.Entry]]:
    """Hides a run from the random generators, a checkpoint, a graphed step and the report.

    The list is filled with the rows of what was replaced in it.
    """
    calls = {row: row.calls for row in ledger.entries()}
    gained: list[ledger.Entry] = []
    gpus = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
    try:
        with (
            scoped(verify.is_on_copies, True),
            torch.random.fork_rng(gpus),
            torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved),
            capture.answering((), {}),
        ):
            yield gained
    finally:
        for row in ledger.entries():
            if row.replaced and row.calls > calls.get(row, 0):
                gained.append(row)
            row.calls = calls.get(row, 0)
