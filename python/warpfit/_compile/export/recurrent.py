"""Keeps LSTM, GRU and RNN layers whole in a trace, which would unroll them step by step."""

from typing import Any

import torch
from torch import Tensor, fx
from torch.overrides import TorchFunctionMode

from warpfit._compat.schemas import schema
from warpfit._ir.graph import aten

_library = torch.library.Library("warpfit", "FRAGMENT")


def _traced(x: Tensor, hidden: Any, _: Any, *settings: Any) -> tuple[Tensor, ...]:
    *_, is_bidirectional, is_batch_first = settings
    states = [hidden] if isinstance(hidden, Tensor) else hidden
    by_step = x.transpose(0, 1) if is_batch_first else x
    y = x.new_empty(*by_step.shape[:2], states[0].shape[-1] * (1 + is_bidirectional))
    return y.transpose(0, 1) if is_batch_first else y, *(x.new_empty(s.shape) for s in states)


def _stand_in(name: str) -> Any:
    """Defines an op with the same arguments, which a trace cannot look into."""
    _library.define(str(schema(getattr(aten, name).input)).removeprefix("aten::"))
    _library.impl(f"{name}.input", _traced, "Meta")
    return getattr(torch.ops.warpfit, name).input


_STAND_INS = {getattr(torch, n): _stand_in(n) for n in ("lstm", "gru", "rnn_tanh", "rnn_relu")}


class RecurrentMode(TorchFunctionMode):
    """Has the code that this thread runs call the opaque ops."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # For a packed sequence, the weights come one place later.
        if func in _STAND_INS and not kwargs and isinstance(args[3], bool):
            return _STAND_INS[func](*args)
        return func(*args, **kwargs or {})


def put_back(module: fx.GraphModule) -> None:
    """Has the graph call PyTorch's own ops."""
    for function, stand_in in _STAND_INS.items():
        for node in module.graph.find_nodes(op="call_function", target=stand_in):
            node.target = getattr(aten, function.__name__).input
    module.recompile()
