"""Importing this module makes PyTorch models run on warpfit's kernels."""

from warpfit import _switch
from warpfit._patch import attention as _attention
from warpfit._patch import bodies as _bodies
from warpfit._patch import discovery as _discovery
from warpfit._patch import generation as _generation
from warpfit._patch import linear_attention as _linear_attention
from warpfit._patch import loss as _loss
from warpfit._patch import modules as _modules
from warpfit._patch import optimizer as _optimizer

_switch.is_off_by_environment()  # Warns of a bad value before a job has loaded its model.
_discovery.install()
_modules.install()
_attention.install()
_bodies.install()
_linear_attention.install()
_loss.install()
_optimizer.install()
_generation.install()
