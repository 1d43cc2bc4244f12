"""As release 0.1.0 delivered it, but for shorter templates. It must run unchanged for good."""

# ruff: noqa: F401, RUF059

import math
from pathlib import Path

import torch

from warpfit._fusion.delivered import Staged, allocator, drop_in, laid, open_template, view

HERE = Path(__file__).parent
DEVICE = torch.device("cpu")
MADE_FOR = {
    "state": ("calls", "hidden"),
    "rebound": ("hidden",),
    "keywords": ("gain",),
    "inputs": (
        ((), (), "torch.float32", "cpu"),
        ((3, 2), (2, 1), "torch.float32", "cpu"),
        ((3, 2), (1, 3), "torch.float32", "cpu"),
        "2",
    ),
    "training": (True,),
    "uses_tf32": False,
    "results": '[1, {"type": "builtins.dict", "context": "[\\"y\\"]", "children_spec": [{"type": '
    'null, "context": null, "children_spec": []}]}]',
    "updated": [0],
    "is_replayable": True,
}

empty = allocator(DEVICE)
fused_add = open_template(HERE / "fused_add.cu")
fused_flip_add = open_template(HERE / "fused_flip_add.cu")
fused_mul = open_template(HERE / "fused_mul.cu")


def run(inputs):
    [a0, a1, a2, a3] = inputs
    inputs.clear()
    t3 = empty((), (), torch.float32)
    fused_add(a0, t3)
    t4 = empty((3, 2), (2, 1), torch.float32)
    fused_flip_add(a1, view(a2, (6,), (1,), 0), t4)
    del a1, a2
    [t5, t6] = torch.ops.aten.sort.default(t4, 0)
    t5 = laid(t5, (2, 1))
    del t6
    t7 = empty((3, 2), (2, 1), torch.float32)
    fused_mul(t5, t7)
    del t5
    torch._foreach_copy_([a0], [t3])
    return (view(t7, (2, 3), (1, 2), 0), t4)


def optimized(model):
    return drop_in(model, run, DEVICE, **MADE_FOR)
