"""Times a training step as Transformers' Trainer does it."""

import time
from typing import Any

import torch
from torch import Tensor

from warpfit._ops import contests

_WARM_UP_STEPS = 3


class Training:
    """Steps on random tokens, which are the same for every stack."""

    def __init__(self, model: Any, batch: int = 1, *, autocast: torch.dtype | None = None) -> None:
        self._model, self._batch, self._autocast = model, batch, autocast
        learned = [p for p in model.parameters() if p.requires_grad]
        self._device = learned[0].device
        self._optimizer = torch.optim.AdamW(learned, lr=1e-5, fused=True)
        self._generator = torch.Generator(self._device).manual_seed(0)
        self.losses: list[float] = []

    def inputs(self, ids: Tensor) -> dict[str, Tensor]:
        """Returns the model's arguments for these tokens."""
        return {"input_ids": ids, "labels": ids}

    def step(self, tokens: int) -> float:
        """Returns its seconds."""
        vocabulary, shape = self._model.config.get_text_config().vocab_size, (self._batch, tokens)
        inputs = self.inputs(
            torch.randint(vocabulary, shape, device=self._device, generator=self._generator)
        )
        torch.get_device_module(self._device).synchronize()
        start = time.perf_counter()
        with torch.autocast(self._device.type, self._autocast, enabled=self._autocast is not None):
            loss = self._model(**inputs, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(self._model.parameters(), 1.0)
        self._optimizer.step()
        self._optimizer.zero_grad()
        self.losses.append(round(loss.item(), 4))
        return time.perf_counter() - start

    def warm_up(self, tokens: int, steps: int = _WARM_UP_STEPS) -> dict[str, Any]:
        """Runs so many steps after the last of warpfit's compiles in the background."""
        seconds, left = [self.step(tokens)], steps - 1
        while left:
            left = steps if contests.are_compiling() else left - 1
            seconds.append(self.step(tokens))
        first, total = round(seconds[0], 2), round(sum(seconds), 1)
        return {"first_step_s": first, "warm_up_steps": len(seconds), "warm_up_s": total}
