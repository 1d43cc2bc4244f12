"""Offers the tuned kernels as PyTorch functions, with autograd.

They take f32, f16 and bf16 tensors on a GPU or the CPU. Under `torch.compile`, and for tensor
subclasses such as DTensor, each runs the same arithmetic in plain PyTorch. Given CuPy or NumPy
arrays, they return arrays.

They compute in f32, and return the dtype and layout that PyTorch would. None changes its inputs or
waits for the device, and an input whose rows are not dense is copied first. RoPE rounds once, where
PyTorch rounds each product and the sum. A bad argument raises a `warpfit.Error` that is also a
`ValueError`.
"""

from warpfit._ops.activation import geglu, gelu, silu, swiglu
from warpfit._ops.cross_entropy import cross_entropy
from warpfit._ops.head import linear_cross_entropy
from warpfit._ops.layer_norm import layer_norm
from warpfit._ops.rms_norm import add_rms_norm, rms_norm, rms_norm_add
from warpfit._ops.rope import rms_norm_rotary, rope, rotary
from warpfit._ops.rotate_half import rotate_half
from warpfit._ops.softmax import softmax

__all__ = [
    "add_rms_norm",
    "cross_entropy",
    "geglu",
    "gelu",
    "layer_norm",
    "linear_cross_entropy",
    "rms_norm",
    "rms_norm_add",
    "rms_norm_rotary",
    "rope",
    "rotary",
    "rotate_half",
    "silu",
    "softmax",
    "swiglu",
]
