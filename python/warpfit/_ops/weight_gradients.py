"""The product that gives a projection's weight its gradient, made at once or left for later.

A CUDA Graph could only write it into the graph's own memory, from where it would have to be copied.
"""

from torch import Tensor

Factors = tuple[Tensor, Tensor]

_ATTRIBUTE = "_warpfit_factors"


def postpone(weight: Tensor) -> list[Factors]:
    """Backward passes will fill the list. Its products are what this leaf's gradient then lacks."""
    postponed: list[Factors] = []
    setattr(weight, _ATTRIBUTE, postponed)
    return postponed


def is_postponed(weight: Tensor | None) -> bool:
    return hasattr(weight, _ATTRIBUTE)


def weight_gradient(weight: Tensor | None, dy: Tensor | None, rows: Tensor) -> Tensor | None:
    """For `linear(rows, weight)`. The weight may be None if the backward pass has not kept it."""
    if dy is None:
        return None
    if not is_postponed(weight):
        return dy.t().mm(rows)
    getattr(weight, _ATTRIBUTE).append((dy.t(), rows.detach()))
    return None
