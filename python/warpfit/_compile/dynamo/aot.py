"""Says which ops AOTAutograd is to decompose, and when its graph can do without its wrappers."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from warpfit._codegen.eager_layouts import storages
from warpfit._codegen.scalars import C_TYPES
from warpfit._compat.aot import get_decompositions
from warpfit._compat.schemas import SET_GRAD_ENABLED, is_mutable
from warpfit._compat.tensors import KERNEL_DTYPES, PLAIN_TYPES
from warpfit._ir.graph import aten, calls
from warpfit._ir.plan import leaves
from warpfit._ir.running import is_autocast_enabled

# Ops without a rule, which PyTorch itself can write in terms of ops that have one.
_DECOMPOSED = """
    native_layer_norm_backward native_group_norm_backward native_batch_norm_backward
    _fused_rms_norm_backward native_dropout_backward slice_backward select_backward
    elu_backward hardsigmoid_backward hardswish_backward hardtanh_backward leaky_relu_backward
    mish_backward softplus_backward _prelu_kernel_backward glu glu_backward
    log_sigmoid_forward log_sigmoid_backward hardshrink softshrink logit logit_backward
    mse_loss_backward smooth_l1_loss_backward huber_loss_backward xlogy logaddexp
    nan_to_num frac isposinf isneginf sinc deg2rad rad2deg nansum
    norm _weight_norm_interface reflection_pad1d reflection_pad2d reflection_pad3d
    replication_pad1d replication_pad2d replication_pad3d
    nll_loss_forward nll_loss_backward nll_loss2d_forward nll_loss2d_backward
    binary_cross_entropy binary_cross_entropy_backward
"""
# The same, for those that PyTorch has for every dtype.
_DECOMPOSED_IN_ANY_DTYPE = """
    stack count_nonzero aminmax pixel_shuffle pixel_unshuffle rot90 eye diag_embed diagonal_copy
"""
# In f16 their terms overflow before they are summed, and their decompositions' do not.
_LOSSES = "soft_margin_loss mse_loss smooth_l1_loss huber_loss binary_cross_entropy_with_logits"


@functools.cache
def decompositions() -> dict[Any, Callable[..., Any]]:
    """Returns the table of decompositions that a trace applies."""
    table: dict[Any, Callable[..., Any]] = {}
    for names, covered in (
        (_DECOMPOSED, {*KERNEL_DTYPES}),  # PyTorch may refuse them integers.
        (_DECOMPOSED_IN_ANY_DTYPE, {*C_TYPES}),
        (_LOSSES, {*KERNEL_DTYPES} - {torch.float16}),
    ):
        ops = [getattr(aten, name) for name in names.split() if hasattr(aten, name)]
        for op, function in get_decompositions(ops).items():
            table[op] = functools.partial(_where_covered, function, covered)
    return table


def _where_covered(
    decomposition: Callable[..., Any], covered: set[torch.dtype], /, *args: Any, **kwargs: Any
) -> Any:
    """Leaves an op whole unless kernels take all its dtypes, and the first one is `covered`."""
    dtypes = [each.dtype for each in leaves(args, Tensor)]
    is_covered = C_TYPES.keys() >= {*dtypes} and covered >= {*dtypes[:1]}
    return decomposition(*args, **kwargs) if is_covered else NotImplemented


def arity(module: fx.GraphModule) -> tuple[int, int]:
    """Counts the graph's inputs and outputs."""
    outputs: Any = module.graph.output_node().args[0]
    return len(module.graph.find_nodes(op="placeholder")), len(outputs)


def is_plain(module: fx.GraphModule, traced: fx.GraphModule, inputs: Sequence[Any]) -> bool:
    """Tells whether an inference graph needs none of AOTAutograd's wrappers."""
    tensors = [each for each in inputs if isinstance(each, Tensor)]
    given = [each.meta.get("val") for each in traced.graph.find_nodes(op="placeholder")]
    outputs: Any = traced.graph.output_node().args[0]
    made = [each.meta.get("val") if isinstance(each, fx.Node) else each for each in outputs]
    writes = [node for node in traced.graph.nodes if is_mutable(node.target)]
    # What is written to an argument stands for that argument, and so do its views.
    given += [each.meta.get("val") for node in writes for each in node.all_input_nodes]
    return (
        not (torch.is_grad_enabled() and any(each.requires_grad for each in tensors))
        and not is_autocast_enabled()
        and all(type(each) in PLAIN_TYPES for each in tensors)
        and arity(traced) == (len(inputs), arity(module)[1])
        and all(calls(node, aten.copy_.default) for node in writes)
        # A wrapper marks the sizes that vary, and makes aliases again with their history.
        and all(isinstance(x, Tensor) and all(type(n) is int for n in x.shape) for x in made)
        and len(storages(given + made)) == len(storages(given)) + len(made)
        and not any(calls(node, SET_GRAD_ENABLED) for node in module.graph.nodes)
    )
