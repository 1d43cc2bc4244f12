"""Compiles the graphs of `torch.compile(model, backend="warpfit")`.

Values, gradients, strides, aliases, writes to arguments and errors are eager's, but for rounding
and for other random draws. Integers wrap and f16 overflows at every op, while bf16 keeps f32's
digits until it is stored, cast or compared. Every look-up is checked, whether its row is used or
not. The back end takes no `options`, and treats every `mode` alike.

It fuses pointwise ops, views, copies, padding, interpolation, reductions, softmax, look-ups, norms
and pools. It fuses `cat` of up to 8 tensors, and scans whose rows are at most 2048 long or at least
2048 many. RMSNorm, RoPE and gated activations go to the written kernels. Other ops run in PyTorch
between the kernels: float64, sorting, most scatters and random numbers among them.

A call runs as stock if it writes to an argument that overlaps another, or if a length that varies
is 0. A whole graph does if it has a sparse tensor, a size that depends on the data, or a kernel
that fails. As with any back end, `create_graph=True` raises, an unused op is dropped with its
errors, and a result that gets no gradient counts as getting zeros.
"""
