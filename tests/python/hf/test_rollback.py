"""A packed row leaves the user's state as stock does, since a dry run's changes are taken back."""

import collections
import dataclasses
import functools
import logging
import random
import sys
import threading
import types
import weakref

import numpy as np
import pytest
import tiny_models
import torch
from batches import qwen, restarting
from steps import Rows, assert_near
from test_packing import LENGTHS, PACKING
from torch import nn
from transformers import OPTConfig, OPTForCausalLM
from user_modules import Applies

import warpfit
import warpfit.auto
from warpfit._hf.packing import rollback
from warpfit._hf.packing.reach import Reach

TAPPED = []


def test_a_packed_row_leaves_a_modules_state_and_auxiliary_loss_as_stock_does(device):
    calls = 0

    class Taps(nn.Module):
        count = 0

        def forward(self, x):
            nonlocal calls
            calls += 1
            Taps.count += 1
            TAPPED.append(x)
            self.auxiliary = x.square().mean()
            return x

    def run(model):
        TAPPED.clear()
        model(ids, position_ids=restarting(LENGTHS, device), use_cache=False)
        return model.model.norm.auxiliary, TAPPED.copy()

    model, ids = qwen(device), tiny_models.tokens(1, 20, device)
    model.model.norm = Taps()
    with warpfit.disabled():
        stock = run(model)
    rows = Rows()
    assert_near(run(model), stock, 1e-4)
    assert (calls, Taps.count, len(TAPPED)) == (2, 2, 1)
    assert rows.replaced(PACKING)


@dataclasses.dataclass
class Meter:
    count: int = 0

    def tick(self):
        self.count += 1


@dataclasses.dataclass(slots=True)
class SlottedMeter:
    count: int = 0


class Log(list):
    def copy(self):
        raise AssertionError


def calls_method(meter):
    meter.tick()


def adds(meter):
    meter.count += 1


def adds_lazily(meter):
    meter.count = getattr(meter, "count", 0) + 1


def adds_to_item(table):
    table[0] += 1


def appends(log):
    log.append(len(log))


def with_default(_, seen=[]):  # noqa: B006 (That is the case under test.)
    seen.append(1)


def count(meter):
    return meter.count


def user_module():
    module = types.ModuleType("meters")
    module.count = 0
    return module


def with_buffer():
    module = nn.Module()
    module.register_buffer("count", torch.zeros(()))
    return module


def rebinds(meter):
    meter.count = meter.count + 1


def with_weak_reference():
    meter = Meter()
    return types.SimpleNamespace(strong=meter, weak=weakref.ref(meter))


def with_callback():
    log = []
    return types.SimpleNamespace(log=log, callback=functools.partial(log.append, 1))


# Each has how the state is made, how a forward pass changes it, and how it is read.
STATES = {
    "an object's method": (Meter, calls_method, count),
    "slots": (SlottedMeter, adds, count),
    "a new attribute": (types.SimpleNamespace, adds_lazily, count),
    "a Python module": (user_module, adds, count),
    "another model's buffer": (with_buffer, rebinds, count),
    "a nested list": (lambda: {"a": ([],)}, lambda x: x["a"][0].append(1), repr),
    "a list of objects": (lambda: [Meter()], lambda x: x[0].tick(), repr),
    "a subclass of list": (Log, appends, list),
    "a deque": (lambda: collections.deque(maxlen=2), appends, list),
    "a Counter": (collections.Counter, adds_to_item, dict),
    "an OrderedDict": (collections.OrderedDict, lambda x: x.update({len(x): 1}), repr),
    "a set": (set, lambda x: x.add(len(x)), sorted),
    "a weak reference": (with_weak_reference, lambda x: x.weak().tick(), lambda x: x.strong),
    "a callback": (with_callback, lambda x: x.callback(), lambda x: x.log),
    "a default argument": (
        with_default.__defaults__[0].clear,
        with_default,
        lambda _: len(with_default.__defaults__[0]),
    ),
    "an array": (lambda: np.zeros(1), adds_to_item, list),
    "a tensor": (lambda: torch.zeros(1), lambda x: x.add_(1), float),
    "Python's generator": (
        lambda: random.seed(0),
        lambda _: random.random(),
        lambda _: random.random(),
    ),
    "a Random": (lambda: random.Random(0), lambda x: x.random(), lambda x: x.random()),
    "NumPy's generator": (
        lambda: np.random.seed(0),
        lambda _: np.random.rand(),
        lambda _: np.random.rand(),
    ),
    "a RandomState": (lambda: np.random.RandomState(0), lambda x: x.rand(), lambda x: x.rand()),
    "a NumPy Generator": (
        lambda: np.random.default_rng(0),
        lambda x: x.random(),
        lambda x: x.random(),
    ),
    "PyTorch's generator": (
        lambda: torch.manual_seed(0),
        lambda _: torch.rand(()),
        lambda _: torch.rand(()),
    ),
    "a PyTorch Generator": (
        lambda: torch.Generator().manual_seed(0),
        lambda x: torch.rand((), generator=x),
        lambda x: torch.rand((), generator=x),
    ),
}


def run_packed(model, device):
    ids = torch.arange(20, device=device)[None]
    model(ids, position_ids=restarting(LENGTHS, device), use_cache=False)


def assert_packed_as_stock(run):
    with warpfit.disabled():
        stock = run()
    rows = Rows()
    assert run() == stock
    assert rows.replaced(PACKING)


@pytest.mark.parametrize(("make", "change", "read"), STATES.values(), ids=STATES)
def test_state_is_changed_once(make, change, read, device):
    def after_a_call():
        model, state = qwen(device), make()
        model.model.norm = Applies(lambda x: (change(state), x)[1])
        run_packed(model, device)
        return read(state)

    assert_packed_as_stock(after_a_call)


def test_a_hook_on_all_modules_keeps_no_meta_tensor(device):
    model, seen, rows = qwen(device), [], Rows()

    def hook(module, _, output):
        if type(module) is type(model.model.norm):
            seen.append(output.device.type)

    with nn.modules.module.register_module_forward_hook(hook):
        run_packed(model, device)
    assert set(seen) == {torch.device(device).type}
    assert rows.replaced(PACKING)


@pytest.mark.skipif(tiny_models.IS_VERSION_4, reason="its OPT runs once for each sample")
def test_layerdrop_draws_as_often_as_in_stock(device):
    def next_number():
        sizes = {"hidden_size": 32, "ffn_dim": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
        torch.manual_seed(0)
        model = OPTForCausalLM(OPTConfig(vocab_size=32, dropout=0.0, **sizes)).to(device).train()
        run_packed(model, device)
        return torch.rand(())

    assert_packed_as_stock(next_number)


def test_a_library_s_own_state_is_left_alone(monkeypatch):
    event, logger = threading.Event(), logging.getLogger(__name__)

    def step():
        event.set()
        monkeypatch.setitem(sys.modules, "imported_meanwhile", sys)
        logger.addHandler(logging.NullHandler())

    with rollback.afterwards(Reach([step], [step])):
        step()
    assert event.is_set()
    assert logger.handlers
    assert "imported_meanwhile" in sys.modules
