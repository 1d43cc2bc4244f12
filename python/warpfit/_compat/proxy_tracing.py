"""Opens the modes under which PyTorch records ATen ops in a graph, for this thread alone."""

import contextlib
import logging
from collections.abc import Iterator
from typing import Any

import torch
from torch import fx, nn
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx.experimental import proxy_tensor


@contextlib.contextmanager
def recording() -> Iterator[Any]:
    """Yields a tracer whose graph gains each op, as under `make_fx(pre_dispatch=True)`.

    That also patches `nn.Module` and raises a flag, for which any other thread's compiled function
    refuses to run.
    """
    tracer = proxy_tensor.PythonKeyTracer()
    tracer.graph, tracer.root, tracer.tensor_attrs = fx.Graph(), nn.Module(), {}
    with (
        enable_python_dispatcher(),
        proxy_tensor.PreDispatchTorchFunctionMode(tracer),
        proxy_tensor.ProxyTorchDispatchMode(tracer, "real", pre_dispatch=True),
        proxy_tensor.disable_autocast_cache(),
    ):
        yield tracer


@contextlib.contextmanager
def isolated() -> Iterator[None]:
    """Keeps fake tensors from a checkpoint around the call, and their errors from the log."""
    log = logging.getLogger(FakeTensor.__module__)
    was_disabled, log.disabled = log.disabled, True
    with_gradients = torch.is_grad_enabled()
    try:
        with (
            torch.autograd.graph.saved_tensors_hooks(lambda _: None, lambda _: torch.empty(0)),
            torch.inference_mode(False),  # Inference tensors would be traced as decompositions.
            torch.set_grad_enabled(with_gradients),
        ):
            yield
    finally:
        log.disabled = was_disabled
