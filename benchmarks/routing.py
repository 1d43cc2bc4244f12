"""Random weights under which a mixture of experts routes evenly, or with a chosen skew.

Under Transformers' initialisation, attention makes all tokens alike within a few layers, and they
then choose the same experts. Here the embedding outweighs what the layers add, so every router
sees independent tokens. Channel 0 is constant, which makes a router's first column a bias.
"""

import functools
import statistics
import zlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from benchmarks.machine import DEVICE

KINDS = ("even", "skewed")

_SPREAD, _EMBEDDING_SPREAD, _CONSTANT = 0.02, 16, 2
_SKEW = 8
# Where a token takes an eighth of the experts, the whole skew would need an infinite bias.
_MOST_TOKENS = 0.97


def inputs(*shape: int) -> Tensor:
    """Returns hidden states as a router sees them."""
    generator = torch.Generator(DEVICE).manual_seed(0)
    x = torch.randn(shape, generator=generator, device=DEVICE, dtype=torch.bfloat16)
    x[..., 0] = _CONSTANT
    return x


@torch.no_grad()
def fill(model: nn.Module) -> None:
    """Draws each weight from its name, so that it is the same however the model was made."""
    for name, weight in model.named_parameters():
        generator = torch.Generator(DEVICE).manual_seed(zlib.crc32(name.encode()))
        if "norm" in name or name.endswith("bias"):
            weight.fill_("norm" in name)
        elif "embed_tokens" in name:
            weight.normal_(0, _EMBEDDING_SPREAD, generator=generator)
            weight[:, 0] = _CONSTANT * _EMBEDDING_SPREAD
        else:
            weight.normal_(0, _SPREAD, generator=generator)
    steer(model, "even")


@torch.no_grad()
def steer(module: nn.Module, kind: str) -> None:
    """Sets the routing of a model or a block in place. Each layer has other busy experts."""
    generator = torch.Generator().manual_seed(0)
    for router in _routers(module):
        experts, hidden = router.weight.shape
        biases = _biases(experts, router.top_k) if kind == "skewed" else torch.zeros(experts)
        column = biases * _SPREAD * hidden**0.5 / _CONSTANT
        router.weight[:, 0] = column[torch.randperm(experts, generator=generator)]


@torch.no_grad()
def choices(module: nn.Module, forward: Callable[[], object]) -> list[Tensor]:
    """Returns for each layer, as tokens x experts, whether stock's `forward` pairs them."""
    import warpfit

    def note(_: nn.Module, __: object, outputs: tuple[Tensor, ...]) -> None:
        logits, _scores, indices = outputs
        chosen.append(torch.zeros_like(logits, dtype=torch.bool).scatter_(1, indices, True))

    chosen: list[Tensor] = []
    hooks = [router.register_forward_hook(note) for router in _routers(module)]
    with warpfit.disabled():
        forward()
    for hook in hooks:
        hook.remove()
    return chosen


def skew(chosen: list[Tensor]) -> float:
    """Returns the busiest expert's tokens over the mean, averaged over the layers."""
    loads = (layer.sum(0).float() for layer in chosen)
    return round(statistics.mean(float(load.max() / load.mean()) for load in loads), 2)


def distinct_experts(chosen: list[Tensor], batch: int, steps: int) -> float:
    """Returns how many experts a layer reads in each of a batch's last steps, on average."""
    read = (layer.unflatten(0, (batch, -1))[:, -steps:].any(0).sum(-1) for layer in chosen)
    return statistics.mean(float(counts.float().mean()) for counts in read)


def _routers(module: nn.Module) -> list[Any]:
    names = ("gate", "router")
    return [each for name, each in module.named_modules() if name.rpartition(".")[2] in names]


@functools.cache
def _biases(experts: int, top_k: int) -> Tensor:
    """Bisects on the steepness of a power law, for logits that are standard normal."""
    logits = torch.randn(4096, experts, generator=torch.Generator().manual_seed(0))
    shape = -torch.arange(1, experts + 1).log()
    shape -= shape.mean()
    wanted = min(_SKEW * top_k / experts, _MOST_TOKENS)
    low, high = 0.0, 4.0
    for _ in range(10):
        middle = (low + high) / 2
        share = ((logits + middle * shape).topk(top_k).indices == 0).sum() / len(logits)
        low, high = (middle, high) if share < wanted else (low, middle)
    return high * shape
