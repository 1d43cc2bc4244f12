"""Says what PyTorch can do on a card. Every choice that depends on the card asks here.

The tests take each route as a T4, an A100, an RTX 4090 and Blackwell would, on the CPU.
"""

import functools
from typing import NamedTuple

import torch


class Card(NamedTuple):
    """Lists the abilities in which cards differ."""

    # PyTorch's flash kernel, which takes a window, variable lengths and grouped heads in 16 bits.
    has_flash: bool
    # A GEMM of 16-bit operands can give float32.
    widens_products: bool
    # SDPA takes grouped heads in any dtype. A GPU's falls to its quadratic kernel without flash.
    always_groups_heads: bool
    # Hopper's asynchronous tensor cores. Later cards have another kind.
    has_wgmma: bool = False
    # It has Ampere's `mma`, which also takes bfloat16. A CPU emulates that.
    multiplies_bf16: bool = True


CPU = Card(has_flash=False, widens_products=False, always_groups_heads=True)


def of_capability(capability: tuple[int, int]) -> Card:
    """Returns the abilities of a GPU with this compute capability."""
    is_ampere_or_later = capability >= (8, 0)
    return Card(
        is_ampere_or_later,
        is_ampere_or_later,
        always_groups_heads=False,
        has_wgmma=capability == (9, 0),
        multiplies_bf16=is_ampere_or_later,
    )


@functools.cache
def of(device: torch.device) -> Card:
    """Returns the abilities of this device, in this build of PyTorch."""
    if device.type != "cuda":
        return CPU
    card = of_capability((0, 0) if torch.version.hip else torch.cuda.get_device_capability(device))
    is_built = torch.backends.cuda.is_flash_attention_available()
    return card._replace(has_flash=card.has_flash and is_built)
