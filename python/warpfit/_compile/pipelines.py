"""Lists the passes that each kind of graph goes through. Importing this imports SymPy."""

from collections.abc import Sequence

import torch
from torch import fx

from warpfit._compile.passes import adapters, attention, decoding, experts, linear, neighbours
from warpfit._compile.passes.compile_ahead import compile_ahead
from warpfit._compile.passes.recognition import fuse, recognise
from warpfit._compile.passes.registered import substitute
from warpfit._compile.passes.rows import flatten, skip_padding
from warpfit._ir.canonical import canonicalise, simplify
from warpfit._ir.rules import Pass, applying


def run(passes: Sequence[Pass], graph: fx.Graph) -> None:
    """Takes the graph through the passes."""
    for each in passes:
        each(graph)


def _in_training(*passes: Pass) -> Pass:
    return lambda graph: run(passes if torch.is_grad_enabled() else (), graph)


_FUSE_OPS = applying(neighbours.rotate_before_transposing), fuse
_SPARE_BACKWARD = _in_training(
    applying(neighbours.pass_residual_through_norm), applying(neighbours.split_for_slices)
)

# For a call of a layer or of a part of one, in training or in inference.
LAYER: Sequence[Pass] = (
    canonicalise,
    substitute,
    applying(attention.rotate_by_half_tables, attention.spare_weights),
    recognise,
    *_FUSE_OPS,
    applying(linear.lift, linear.lift_quantized, neighbours.share_heads),
    applying(adapters.fuse_lora, adapters.factor_dora_norms, adapters.fuse_dora),
    applying(experts.lift),
    applying(linear.fuse_residual, experts.fuse_residual),
    applying(linear.share_input),
    _SPARE_BACKWARD,
    applying(linear.cast_operands),
    compile_ahead,
    flatten,
    simplify,
    _in_training(skip_padding),
    applying(linear.fuse_mlp),
)

# For a layer's call on one token a sequence, in generate().
DECODE: Sequence[Pass] = (
    canonicalise,
    applying(attention.rotate_by_half_tables),
    recognise,
    applying(linear.lift, linear.lift_quantized, neighbours.share_heads, decoding.drop_count),
    applying(decoding.fuse_attention, decoding.fuse_convolution, decoding.fuse_delta_rule),
    decoding.require_known_state,
    applying(adapters.fuse_lora_without_dropout),
    applying(linear.mark_decoding),
    applying(experts.lift),
    applying(experts.fuse_residual),
    applying(experts.require_stacks, experts.decode),
    applying(linear.fuse_gate),
    applying(linear.share_input),
    applying(linear.fuse_residual),
    applying(linear.fuse_norm),
    *_FUSE_OPS,
    applying(linear.cast_operands),
    compile_ahead,
    simplify,
)

# For a whole model that is exported. One plan serves a prompt and each next token.
EXPORT: Sequence[Pass] = (
    canonicalise,
    applying(attention.rotate_by_half_tables),
    recognise,
    applying(linear.lift),
    applying(linear.mark_decoding),
    applying(linear.fuse_gate),
    applying(linear.share_input),
    applying(linear.fuse_residual),
    applying(linear.fuse_norm),
    simplify,
)

# For Dynamo's graph, before AOTAutograd takes it apart and the rest becomes generated kernels.
DYNAMO: Sequence[Pass] = (canonicalise, substitute, recognise, *_FUSE_OPS, _SPARE_BACKWARD)
