"""generate() between the training steps of a model that FSDP2 has sharded."""

import functools
import gc

import adapted
import pytest
import torch
from generation import SUBJECT, Listener, assert_same, beside_stock, generate, prompt, tiny
from steps import Rows
from torch import nn
from torch.distributed.algorithms._checkpoint import checkpoint_wrapper as wrappers
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard, register_fsdp_forward_method
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn import functional

import warpfit
from warpfit._hf.generate import model_state
from warpfit._hf.generate.step import Step
from warpfit._replay.fixed_memory import FixedMemory
from warpfit._replay.recorder import Recorder


@pytest.fixture(autouse=True)
def _without_the_collector():
    """Memory must come back when a call ends."""
    gc.disable()
    yield
    gc.enable()


@pytest.fixture
def made(monkeypatch):
    """Counts the steps that are made, and the graphs that are captured."""
    counts = {"steps": 0, "captures": 0}

    def count(name, kind, method):
        stock = getattr(kind, method)

        def counted(*args, **kwargs):
            counts[name] += 1
            return stock(*args, **kwargs)

        monkeypatch.setattr(kind, method, counted)

    count("steps", Step, "__init__")
    count("captures", Recorder, "record")
    return counts


@pytest.fixture
def loans(monkeypatch):
    """Weak references to the memory that is lent."""
    storages, lend = [], FixedMemory.lend

    def noted(*args):
        storages.append(StorageWeakRef((block := lend(*args)).untyped_storage()))
        return block

    monkeypatch.setattr(FixedMemory, "lend", noted)
    return storages


def shard(model, mesh, **options):
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh, **options)
    return model


def train(model, inputs):
    model.train()(**inputs, labels=inputs["input_ids"], use_cache=False).loss.backward()
    torch.optim.SGD(model.parameters(), 0.5).step()
    model.eval().zero_grad()


def with_lora_and_checkpoints(model, mesh):
    model.gradient_checkpointing_enable()
    adapted.adapt(model).eval()
    return shard(model, mesh, reshard_after_forward=True)


def with_a_root_that_gathers_for_generate(model, mesh):
    register_fsdp_forward_method(shard(model, mesh), "generate")
    return model


@pytest.mark.parametrize(
    "prepare", [shard, with_lora_and_checkpoints, with_a_root_that_gathers_for_generate]
)
def test_one_step_reads_the_weights_as_they_are_at_each_call(prepare, device, mesh, made, loans):
    model, inputs, results = prepare(tiny(device), mesh), prompt(device), []
    shards = list(model.model.layers.parameters())
    for call in range(3):
        before, replays = made.copy(), warpfit.stats()["graph_replays"]
        options = {"do_sample": True, "output_scores": True, "synced_gpus": True}
        ours, stock = beside_stock(model, inputs, **options)
        torch.testing.assert_close(ours.scores, stock.scores, rtol=1e-4, atol=1e-4)
        assert made["steps"] == 1
        if call:
            assert made == before
            assert warpfit.stats()["graph_replays"] - replays == 6 * (device.type == "cuda")
            assert not torch.allclose(ours.logits[1], results[-1].logits[1])
        assert len(loans) == call + 1
        assert loans[-1].expired()
        assert list(map(id, model.model.layers.parameters())) == list(map(id, shards))
        results.append(ours)
        train(model, inputs)


def test_layers_in_checkpoint_wrappers_run_on_the_step(device, mesh, made):
    """Accelerate wraps them so for its `activation_checkpointing`."""
    model, inputs = tiny(device), prompt(device)
    first, second = map(wrappers.checkpoint_wrapper, model.model.layers)
    model.model.layers = nn.ModuleList([first, wrappers.offload_wrapper(second)])
    shard(model.eval(), mesh)
    for _ in range(2):
        beside_stock(model, inputs, synced_gpus=True)
        train(model, inputs)
    assert made["steps"] == 1
    first.checkpoint_fn = functools.partial(lambda layer, x, **rest: 2 * layer(x, **rest))
    beside_stock(model, inputs, synced_gpus=True)  # Such a function is traced, not passed over.


def test_mixed_precision_takes_the_memory_of_its_own_dtype(device, mesh):
    policy, sizes = MixedPrecisionPolicy(param_dtype=torch.bfloat16), []
    model, inputs = shard(tiny(device), mesh, mp_policy=policy), prompt(device)
    elements = sum(p.numel() for p in model.parameters())

    def look(ids, scores):
        if ids.shape[1] == 6:
            sizes.append(model.lm_head.weight.untyped_storage().nbytes())
        return functional.one_hot(ids[:, 0], scores.shape[1]).float()  # No tie can part the runs.

    for mode in (torch.inference_mode, torch.no_grad):
        with warpfit.disabled():
            stock = generate(model, inputs, logits_processor=[look])
        with mode():
            ours = generate(model, inputs, logits_processor=[look], synced_gpus=True)
        torch.testing.assert_close(ours.logits, stock.logits, rtol=0.1, atol=0.1)
        assert 2 * elements <= sizes[-1] < 3 * elements
        assert model_state.of(model).step.has_run


def test_weights_that_are_still_held_keep_their_values_and_a_new_step_is_made(device, mesh, made):
    model, inputs, held = shard(tiny(device), mesh), prompt(device), []

    def hold(_):
        held[:] = model.model.norm.weight.detach(), model.model.norm.weight.clone()

    generate(model, inputs, streamer=Listener(hold), synced_gpus=True)
    train(model, inputs)
    beside_stock(model, inputs, synced_gpus=True)
    assert made["steps"] == 2
    assert torch.equal(*held)


def test_without_fixed_memory_the_weights_lie_elsewhere(device, mesh, monkeypatch):
    model, inputs = shard(tiny(device), mesh), prompt(device)
    beside_stock(model, inputs, synced_gpus=True)
    train(model, inputs)
    monkeypatch.setattr(FixedMemory, "lend", lambda *_: None)
    beside_stock(model, inputs, synced_gpus=True)


def test_a_call_that_raises_gives_the_shards_and_the_memory_back(device, mesh, made, loans):
    model, inputs = shard(tiny(device), mesh), prompt(device)

    def stop(ids, scores):
        if ids.shape[1] == 8:
            raise KeyboardInterrupt
        return scores

    with pytest.raises(KeyboardInterrupt):
        generate(model, inputs, logits_processor=[stop], synced_gpus=True)
    assert loans[0].expired()
    train(model, inputs)
    beside_stock(model, inputs, synced_gpus=True)
    assert made["steps"] == 1


def test_a_callback_may_generate_and_read_the_state_dict(device, mesh):
    model, inputs, inner = shard(tiny(device), mesh), prompt(device), []

    def meddle(ids, scores):
        if ids.shape[1] == 8:
            assert "lm_head.weight" in model.state_dict()
            inner.append(generate(model, inputs, synced_gpus=True))
        return scores

    rows = Rows()
    outer = generate(model, inputs, logits_processor=[meddle], synced_gpus=True)
    assert list(rows.left(SUBJECT)) == ["another call is decoding with the same model"]
    with warpfit.disabled():
        stock = generate(model, inputs)
    assert_same(outer, stock)
    assert_same(*inner, stock)


def test_fixed_memory_is_freed_with_its_last_tensor_and_comes_again_in_place(device):
    memory, size, device = FixedMemory(), 1 << 20, torch.empty(0, device=device).device
    view = memory.lend(size, device).fill_(7)[1:]
    start = view.data_ptr() - 1
    assert view.device == device
    assert view.eq(7).all()
    del view
    again = memory.lend(size, device)
    assert again.data_ptr() == start
    assert device.type == "cuda" or not again.any()  # These pages are new.
    assert memory.lend(size, device).data_ptr() != start


@pytest.mark.gpu
def test_the_driver_gets_fixed_memory_back():
    memory, size, device = FixedMemory(), 1 << 30, torch.device("cuda", 0)
    for _ in range(2):
        block = memory.lend(size, device).fill_(1)
        free = torch.cuda.mem_get_info(device)[0]
        del block
        assert torch.cuda.mem_get_info(device)[0] - free >= 0.9 * size
