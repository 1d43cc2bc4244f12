"""What stands in for a recorder of CUDA Graphs where there is no GPU."""

import contextlib
import weakref
from types import SimpleNamespace

import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from warpfit._replay import layer_memory, layers


class Tape(TorchDispatchMode):
    """Like a graph, it replays the same ops on the same memory, and its capture changes nothing."""

    stream = None

    def __init__(self, *_):
        super().__init__()

    own_stream = staticmethod(contextlib.nullcontext)

    def record(self, work, may_fork=False):
        ops, undo = self._ops, self._undo = [], []
        random_state = torch.get_rng_state()
        try:
            with self:
                result = work()
        finally:
            torch.set_rng_state(random_state)
            for tensor, before in reversed(undo):
                tensor.copy_(before)
            for *_, made in ops:
                for tensor in made:
                    if tensor.is_floating_point():
                        tensor.fill_(torch.nan)

        def replay():
            for op, args, kwargs, made in ops:
                for tensor, value in zip(
                    made, pytree.tree_leaves(op(*args, **kwargs)), strict=False
                ):
                    tensor.copy_(value)

        return replay, result

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op is torch.ops.aten._local_scalar_dense.default:
            raise RuntimeError("called a synchronizing CUDA operation")
        result_is_new = not op.is_view and not op._schema.is_mutable
        memory = pytree.tree_map_only(torch.Tensor, lambda x: x.data, (args, kwargs or {}))
        if op._schema.is_mutable or op is torch.ops.aten.native_batch_norm.default:
            tensors = [x for x in pytree.tree_leaves(memory) if isinstance(x, torch.Tensor)]
            self._undo += [(x, x.clone()) for x in tensors]
        result = op(*args, **kwargs or {})
        if op.namespace == "aten" and not op.is_view:
            made = [x.data for x in pytree.tree_leaves(result)] if result_is_new else []
            self._ops.append((op, *memory, made))
        return result


IDLE_CARD = SimpleNamespace(is_starved=True, free_memory=1.0)


def tape_layers(monkeypatch, card=IDLE_CARD):
    """Has layers on the CPU captured on tapes, as if they ran on that card."""
    event = SimpleNamespace(query=lambda: card.is_starved)
    stream = SimpleNamespace(record_event=lambda: event)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda _: stream)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (card.free_memory * 2**36, 2**36))
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda _: 0)
    monkeypatch.setattr(layers.cuda, "current_stream", lambda _: 0)
    monkeypatch.setattr(layer_memory, "Recorder", Tape)
    monkeypatch.setattr(layer_memory, "_stream_owner", Tape)
    monkeypatch.setattr(layer_memory, "_in_use", weakref.WeakValueDictionary())
