"""Reads a module's private state. The tables that are returned are live, not copies."""

from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

TABLES = ("_parameters", "_buffers", "_modules")
CALL = "_call_impl"  # The method through which every call of a module goes.
COMPILED_CALL = "_compiled_call_impl"  # `compile()` sets it.
_WRAPPERS = "torch.distributed.algorithms._checkpoint.checkpoint_wrapper"


def parameters(module: nn.Module) -> dict[str, nn.Parameter | None]:
    """Returns the table of the module's own parameters."""
    return module._parameters


def buffers(module: nn.Module) -> dict[str, Tensor | None]:
    """Returns the table of the module's own buffers."""
    return module._buffers


def children(module: nn.Module) -> dict[str, nn.Module | None]:
    """Returns the table of the module's direct submodules."""
    return module._modules


def is_compiled(module: nn.Module) -> bool:
    """Tells whether `torch.compile` has been applied to the module."""
    return vars(module).get(COMPILED_CALL) is not None or "_orig_mod" in module._modules


def is_replica(module: nn.Module) -> bool:
    """Tells whether DataParallel has made the module, for one call."""
    return getattr(module, "_is_replica", False)


def is_sharded(module: nn.Module) -> bool:
    """Tells whether either FSDP gathers the module's parameters for each call."""
    return getattr(module, "_is_fsdp_managed_module", False)


def is_fsdp1_wrapper(module: nn.Module) -> bool:
    """Tells whether the module is a `FullyShardedDataParallel`."""
    return "_fsdp_wrapped_module" in module._modules


def checkpointed_by(module: nn.Module) -> nn.Module | None:
    """Returns what a `checkpoint_wrapper` or `offload_wrapper` holds, if it only calls that."""
    if getattr(type(module).forward, "__module__", None) != _WRAPPERS:
        return None
    if (call := vars(module).get("checkpoint_fn")) is not None and (
        getattr(call, "func", None) is not checkpoint or "context_fn" in call.keywords
    ):
        return None
    return module._modules.get("_checkpoint_wrapped_module")
