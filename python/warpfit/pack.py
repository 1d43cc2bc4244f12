"""Fills each batch with whole samples up to a budget of tokens, as one row without padding.

A model keeps the samples of such a row apart once `warpfit.auto` is imported.

A sample over the budget is an error. To have it cut instead, give `truncate=True` to both the
`Sampler` and the `Collator`. A `Sampler` is already sharded, so keep its loader out of
`accelerator.prepare`.
"""

from warpfit._hf.packing.loading import Collator, Dataset, Sampler

__all__ = ["Collator", "Dataset", "Sampler"]

# A pickle names a class by its module, and only this one's name will last.
Collator.__module__ = Dataset.__module__ = Sampler.__module__ = __name__
