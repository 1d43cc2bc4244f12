"""Copies a call's arguments, so that a part can run on them with no effect on the job."""

import copy
from collections import OrderedDict
from typing import Any

import torch
from torch import Tensor, nn

from warpfit._compat import module_hooks
from warpfit._compat.tensors import PLAIN_TYPES
from warpfit._hf import names
from warpfit._ops.padding import Padding

_WIDER = {torch.float16: torch.float32, torch.bfloat16: torch.float32, torch.float32: torch.float64}


class Copies:
    """Makes copies without the job's history and hooks. Only parameters share its memory."""

    def __init__(self, *, widens: bool = False) -> None:
        self.leaves: list[Tensor] = []
        self.padding: Padding | None = None
        self._widens = widens
        self._made: dict[int, tuple[Any, Any]] = {}  # Originals are kept, so no id is used twice.

    def of(self, value: Any) -> Any:
        """Returns the value's copy, which is the same one each time."""
        if id(value) not in self._made:
            self._made[id(value)] = value, self._new(value)
        return self._made[id(value)][1]

    def _new(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            return self._tensor(value)
        if type(value) in (tuple, list):
            return type(value)(map(self.of, value))
        if type(value) in (dict, OrderedDict):
            return type(value)((key, self.of(item)) for key, item in value.items())
        if isinstance(value, Padding):
            self.padding = copy.copy(value)
            return self.padding
        is_cache = type(value).__module__ == names.CACHES or hasattr(value, "layers")
        if isinstance(value, type) or not (isinstance(value, nn.Module) or is_cache):
            return value
        twin = object.__new__(type(value))
        self._made[id(value)] = value, twin  # Its attributes may lead back to it.
        vars(twin).update((key, self.of(item)) for key, item in vars(value).items())
        if isinstance(value, nn.Module):
            vars(twin).update({hooks: OrderedDict() for hooks in module_hooks.REGISTRIES})
        return twin

    def _tensor(self, tensor: Tensor) -> Tensor:
        if type(tensor) not in PLAIN_TYPES:  # A lazy mask, whose samples are copied too.
            made = tensor.detach()
            vars(made).update(self.of(vars(tensor)))
            return made
        # A tensor without axes counts steps or scales a loss, in the dtype that PyTorch requires.
        dtype = _WIDER.get(tensor.dtype) if self._widens and tensor.dim() else None
        is_parameter = isinstance(tensor, nn.Parameter)
        made = tensor.detach().to(dtype or tensor.dtype, copy=not is_parameter)
        made = nn.Parameter(made, False) if is_parameter else made
        if tensor.requires_grad and torch.is_grad_enabled():
            self.leaves.append(made.requires_grad_())
        return made
