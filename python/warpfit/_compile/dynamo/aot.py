"""Says which ops AOTAutograd is to decompose, and when its graph can do without its wrappers."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from warpfit._codegen.scalars import C_TYPES
from warpfit._compat import pytree
from warpfit._compat.aot import get_decompositions
from warpfit._compat.schemas import SET_GRAD_ENABLED, is_mutable
from warpfit._compat.tensors import PLAIN_TYPES
from warpfit._ir.graph import aten, calls
from warpfit._ir.running import is_autocast_enabled

# Ops without a rule, which PyTorch itself can write in terms of ops that have one.
_DECOMPOSED = """
    native_layer_norm_backward native_group_norm_backward native_batch_norm_backward
    _fused_rms_norm_backward native_dropout_backward slice_backward select_backward
    elu_backward hardsigmoid_backward hardswish_backward hardtanh_backward leaky_relu_backward
    mish_backward softplus_backward _prelu_kernel_backward glu glu_backward
    log_sigmoid_forward log_sigmoid_backward hardshrink softshrink logit logit_backward
    mse_loss mse_loss_backward smooth_l1_loss smooth_l1_loss_backward huber_loss
    huber_loss_backward binary_cross_entropy_with_logits soft_margin_loss xlogy logaddexp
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
    for text, needs_floats in ((_DECOMPOSED, True), (_DECOMPOSED_IN_ANY_DTYPE, False)):
        ops = [getattr(aten, name) for name in text.split() if hasattr(aten, name)]
        for op, function in get_decompositions(ops).items():
            table[op] = functools.partial(_where_covered, function, needs_floats)
    for op in get_decompositions([getattr(aten, name) for name in _LOSSES.split()]):
        table[op] = functools.partial(_unless_f16, table[op])
    return table


def _unless_f16(decomposition: Callable[..., Any], x: Tensor, /, *args: Any, **kwargs: Any) -> Any:
    return NotImplemented if x.dtype == torch.float16 else decomposition(x, *args, **kwargs)


def _where_covered(
    decomposition: Callable[..., Any], needs_floats: bool, /, *args: Any, **kwargs: Any
) -> Any:
    """Leaves an op whole in a dtype that kernels do not take, or that PyTorch may refuse."""
    dtypes = [each.dtype for each in pytree.tree_leaves(args) if isinstance(each, Tensor)]
    if not C_TYPES.keys() >= {*dtypes} or (needs_floats and not dtypes[0].is_floating_point):
        return NotImplemented
    return decomposition(*args, **kwargs)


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
    return (
        not (torch.is_grad_enabled() and any(each.requires_grad for each in tensors))
        and not is_autocast_enabled()
        and all(type(each) in PLAIN_TYPES for each in tensors)
        and arity(traced) == (len(inputs), arity(module)[1])
        and not any(is_mutable(node.target) for node in traced.graph.nodes)
        # A wrapper marks the sizes that vary, and makes aliases again with their history.
        and all(isinstance(x, Tensor) and all(type(n) is int for n in x.shape) for x in made)
        and len(_storages(given + made)) == len(_storages(given)) + len(made)
        and not any(calls(node, SET_GRAD_ENABLED) for node in module.graph.nodes)
    )


def _storages(values: Sequence[Any]) -> set[torch.UntypedStorage]:
    tensors = (each for each in values if isinstance(each, Tensor))
    return {each.untyped_storage() for each in tensors if each.layout == torch.strided}
