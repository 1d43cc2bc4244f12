"""Reaches the tables in which a module keeps its own state. They are live, not copies."""

from torch import Tensor, nn

TABLES = ("_parameters", "_buffers", "_modules")


def parameters(module: nn.Module) -> dict[str, nn.Parameter | None]:
    """Returns the table of the module's own parameters."""
    return module._parameters


def buffers(module: nn.Module) -> dict[str, Tensor | None]:
    """Returns the table of the module's own buffers."""
    return module._buffers


def children(module: nn.Module) -> dict[str, nn.Module | None]:
    """Returns the table of the module's direct submodules."""
    return module._modules
