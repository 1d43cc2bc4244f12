"""Runs the calls of a function, such as the `forward` of a layer, as guarded programs.

A program has kernels in the place of RMSNorm with its residual adds, RoPE by halves or by pairs,
gated activations, projections with their adapters, and experts. On a GPU, LayerNorm, SiLU, GELU and
softmax alone are replaced only where that saves a cast, since stock runs each as one kernel.
Hand-written GELU formulas are not recognised. Steps that match nothing stay PyTorch's calls.

The KV cache's `update`, attention and a delta net's recurrence are not traced. The program calls
the live ones, so it serves any cache, mask and attention back end. A submodule that cannot be
traced becomes such a call too, if a projection comes before it and straight-line code after it.

A program runs only while all that its trace read is unchanged: classes, code, globals, attributes,
hooks, gradient mode, autocast, and each tensor's type, dtype, device, layout and fixed sizes. It
holds no part of a model, so all layers of a kind share it, and the cache keeps it for later
processes. A module that has needed 24 traces runs as stock.

A user's code is not traced if it catches errors, opens a context, draws on the host, or reads a
descriptor or a `__getattribute__` of its own. A `cached_property` is read once stock has run it. No
guard sees an attribute that is read from one of PyTorch's classes itself, as in `nn.Linear.scale`.

A recomputation runs what its forward pass ran. `create_graph=True`, batched gradients and a
backward kernel that fails all take the op's reference. Under `torch.compile`, `torch.export`,
TorchScript, `torch.func` and dispatch modes, a module is its stock code.
"""
