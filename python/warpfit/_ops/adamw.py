"""Updates many tensors by AdamW in one kernel, behind the interface of PyTorch's `adam`."""

from collections.abc import Callable, Iterator, Sequence
from operator import attrgetter, eq
from typing import Any, NamedTuple

import torch
from torch import Tensor

from warpfit._compat.tensors import groups
from warpfit._core import ledger, runtime
from warpfit._core.fallback import attempt
from warpfit._ops import tensor_lists

SUBJECT = "AdamW"
# The keys of a parameter group that `adam` takes under the same name, and all of its options.
GROUP_OPTIONS = (
    *("lr", "eps", "weight_decay", "decoupled_weight_decay", "amsgrad", "maximize"),
    *("foreach", "fused", "capturable", "differentiable"),
)
OPTIONS = frozenset((*GROUP_OPTIONS, "beta1", "beta2", "has_complex", "grad_scale", "found_inf"))

_shape, _dtype = attrgetter("shape"), attrgetter("dtype")


class Tensors(NamedTuple):
    """Holds the lists that `adam` takes by position."""

    params: list[Tensor]
    grads: list[Tensor]
    exp_avgs: list[Tensor]
    exp_avg_sqs: list[Tensor]
    max_exp_avg_sqs: list[Tensor]
    steps: list[Tensor]

    def select(self, indices: Sequence[int]) -> "Tensors":
        """Returns the lists for the parameters at these indices."""
        if len(indices) == len(self.params):
            return self
        return Tensors(*([tensors[i] for i in indices] if tensors else [] for tensors in self))

    def are_alike(self) -> bool:
        """Tells whether each gradient and moment has its parameter's shape and dtype."""
        states = [each for each in self[1:-1] if each]
        if any(len(each) != len(self.params) for each in states):
            return False
        for read in (_shape, _dtype):
            own = list(map(read, self.params))
            if not all(all(map(eq, own, map(read, each))) for each in states):
                return False
        return True


def step(stock: Callable[..., None], tensors: Tensors, options: dict[str, Any]) -> None:
    """Does what `stock(*tensors, **options)` would, and calls that for what no kernel takes."""
    if not tensors.params:
        return
    if (doubt := _doubt(tensors, options)) is not None:
        ledger.decline(SUBJECT, doubt)
        stock(*tensors, **options)
        return
    for indices in groups(tensors.params):
        group = tensors.select(indices)
        if (obstacle := _obstacle(group, options)) is not None:
            ledger.decline(SUBJECT, obstacle)
            stock(*group, **options)
            continue
        for part, steps_taken in _by_count(group, options):
            device = part.params[0].device
            if not attempt(SUBJECT, "adamw", device, _update, part, steps_taken, options):
                stock(*part, **options)


def _doubt(tensors: Tensors, options: dict[str, Any]) -> str | None:
    """Says why stock may refuse this step. It then gets all of it, with nothing changed yet."""
    if not tensors.are_alike():
        return "a parameter's state has another shape or dtype"
    if options["fused"]:
        return None
    if options["grad_scale"] is not None or options["found_inf"] is not None:
        return "a loss scaler takes it for fused, and it is not"
    if options["capturable"]:
        is_on_gpu = all(x.is_cuda for x in (*tensors.params, *tensors.steps))
        return None if is_on_gpu else "it is capturable, but not all on a GPU"
    if options["foreach"] and isinstance(options["lr"], Tensor):
        return "it has foreach=True and a tensor as its rate, but is not capturable"
    return None


def _obstacle(group: Tensors, options: dict[str, Any]) -> str | None:
    for name in ("amsgrad", "differentiable"):
        if options[name]:
            return f"it has {name}=True"
    if options["weight_decay"] and not options["decoupled_weight_decay"]:
        return "its weight decay is Adam's, not AdamW's"
    if any(isinstance(options[name], Tensor) for name in ("beta1", "beta2", "eps", "weight_decay")):
        return "a setting other than the learning rate is a tensor"
    if options["capturable"] and not options["fused"] and group.params[0].element_size() < 4:
        return "it is capturable but not fused, and so rounds in an order of its own"
    return tensor_lists.obstacle(group.params, group.grads, group.exp_avgs, group.exp_avg_sqs)


def _by_count(group: Tensors, options: dict[str, Any]) -> Iterator[tuple[Tensors, float | None]]:
    """Splits a group by the steps taken, unless they are counted on the device."""
    if options["fused"] or options["capturable"]:
        yield group, None
        return
    counts = list(map(Tensor.item, group.steps))
    for count in set(counts):
        yield group.select([i for i, other in enumerate(counts) if other == count]), count


def _update(group: Tensors, steps_taken: float | None, options: dict[str, Any]) -> bool:
    device, lr = group.params[0].device, options["lr"]
    is_lr_on_device = isinstance(lr, Tensor) and lr.device.type == device.type
    runtime.builtin("adamw")(
        group.params,
        group.grads,
        group.exp_avgs,
        group.exp_avg_sqs,
        group.steps if steps_taken is None else None,
        _scalar_on(device, lr if is_lr_on_device else None),
        _scalar_on(device, options["grad_scale"]),
        _scalar_on(device, options["found_inf"]),
        steps_taken or 0.0,
        0.0 if is_lr_on_device else float(lr),
        1.0 - options["beta1"],
        1.0 - options["beta2"],
        float(options["eps"]),
        float(options["weight_decay"]),
        int(options["maximize"]),
        int(not options["fused"]),
    )
    if steps_taken is not None:
        torch._foreach_add_(group.steps, torch.tensor(1.0, device=group.steps[0].device), alpha=1.0)
    if not options["fused"]:  # PyTorch's fused form leaves the versions alone.
        torch.autograd.graph.increment_version(group.params)
    return True


def _scalar_on(device: torch.device, scalar: Tensor | None) -> Tensor | None:
    if scalar is None:
        return None
    return scalar.to(device, torch.float32, non_blocking=device.type == "cuda").reshape(())


def in_any_layout(stock: Callable[..., None], *lists: list[Tensor], **options: Any) -> None:
    """Calls PyTorch's `adam`, with results that do not depend on how the tensors lie in memory.

    Its fused form walks memory as if all of a parameter's tensors were dense and laid out alike.
    On the CPU it does not check that, nor their shapes.
    """
    tensors = Tensors(*lists)
    if not options["fused"]:
        stock(*tensors, **options)
        return
    copies: list[tuple[Tensor, Tensor]] = []
    walked = [list(each) for each in tensors[:-1]]
    present = [each for each in walked if each]
    for index, own in enumerate(zip(*present, strict=True)):
        if len(shapes := {tuple(x.shape) for x in own}) > 1:
            raise RuntimeError(f"a parameter and its state differ in shape: {sorted(shapes)}")
        if not _lie_alike(own):
            for each, x in zip(present, own, strict=True):
                each[index] = x.contiguous()
                is_written = each is not walked[1] or options["grad_scale"] is not None
                if is_written and each[index] is not x:
                    copies.append((x, each[index]))
    stock(*walked, tensors.steps, **options)
    for original, updated in copies:
        original.copy_(updated)


def _lie_alike(tensors: Sequence[Tensor]) -> bool:
    layouts = (torch.contiguous_format, torch.channels_last, torch.channels_last_3d)
    return any(all(x.is_contiguous(memory_format=each) for x in tensors) for each in layouts)
