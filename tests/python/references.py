"""Each op's arithmetic in plain PyTorch, by its name. The recurrent ones give their states too."""

from functools import partial

from warpfit._ops.catalog import built_in
from warpfit._ops.cross_entropy import plain_cross_entropy
from warpfit._ops.plain_attention import band, plain_attention

globals().update({name: spec.reference for name, spec in built_in().items()})
globals().update(band=band, causal_attention=plain_attention, cross_entropy=plain_cross_entropy)
for _name in ("causal_conv", "delta_rule"):
    globals()[_name] = partial(globals()[_name], keeps_state=True)
