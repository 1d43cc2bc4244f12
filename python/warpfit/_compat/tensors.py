"""Which of PyTorch's tensors the written kernels take."""

import torch

KERNEL_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
# A subclass may have no memory of its own, or may want to see every op.
PLAIN_TYPES = frozenset((torch.Tensor, torch.nn.Parameter))
