"""Makes stock draw the dropout masks that a program has drawn from seeds, so that both compare."""

import contextlib
from typing import Any

from torch.nn import functional
from torch.overrides import TorchFunctionMode

from warpfit._core.context import scoped
from warpfit._ops import dropout
from warpfit._ops.spec import spec_of
from warpfit._tools import accuracy


class Seeds(TorchFunctionMode):
    """Knows each seed by the generators' state before its draw, which stock's run meets again."""

    def __init__(self) -> None:
        super().__init__()
        self._states: list[list[bytes]] = []
        self._reached = accuracy.generator_states()  # by drawing nothing but seeds

    def are_all_draws(self) -> bool:
        """Tells whether stock's run, which has just ended, has drawn nothing else."""
        return accuracy.generator_states() == self._reached

    def replaying(self) -> contextlib.AbstractContextManager[Any]:
        """Has stock draw from seeds where the program did."""
        return self if self._states else contextlib.nullcontext()

    def noting(self) -> contextlib.AbstractContextManager[None]:
        """Notes the seeds that a program draws."""
        note = self._states.append
        return scoped(dropout.draw_listener, lambda: note(accuracy.generator_states()))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_dropout = func is functional.dropout and kwargs["training"] and kwargs["p"]
        if not is_dropout or accuracy.generator_states() not in self._states:
            return func(*args, **kwargs or {})
        (x,), follows_seeds = args, self.are_all_draws()
        seed, threshold = dropout.draw_seed(x.device), dropout.threshold_for(kwargs["p"])
        if follows_seeds:
            self._reached = accuracy.generator_states()
        return spec_of(dropout.drop).reference(x, seed, threshold) / (1 - kwargs["p"])
