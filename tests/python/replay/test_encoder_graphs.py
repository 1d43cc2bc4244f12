"""Layers that replay without gradients, and with dropout, as those of encoders do."""

import gc
import weakref
from dataclasses import fields
from types import SimpleNamespace

import pytest
import torch
import transformers
from steps import assert_like_stock
from tape import tape_layers
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint
from transformers.utils import generic

import warpfit
import warpfit.auto
from warpfit._core import ledger, runtime
from warpfit._hf import whole_calls
from warpfit._replay import core, inference, layers

SIZES = {"num_hidden_layers": 2, "hidden_size": 64, "num_attention_heads": 2}
SIZES |= {"intermediate_size": 128}
ENCODERS = {
    "bert": transformers.AutoModelForSequenceClassification,
    "modernbert": transformers.AutoModelForSequenceClassification,
    "vit": transformers.AutoModelForImageClassification,
}


@pytest.fixture
def layer(device, monkeypatch):
    """Runs a body through the policies, and returns its result and the number of replays."""
    if device.type == "cpu":
        tape_layers(monkeypatch)
    else:
        monkeypatch.setattr(torch.cuda.Event, "query", lambda _: True)
    module = nn.Linear(4, 4, device=device)

    def run(body, x):
        before = warpfit.stats()["graph_replays"]
        y = layers.run(module, x, body, tuple, x, module.weight)
        return y, warpfit.stats()["graph_replays"] - before

    run.weight = module.weight
    return run


def plain(x, weight):
    return (x @ weight.T).tanh()


def dropped(x, weight):
    return functional.dropout(x @ weight.T, 0.5).tanh()


def test_each_shape_that_recurs_gets_a_graph_whose_results_are_the_caller_s(layer, device):
    results, replays = [], []
    for turn in range(20):
        x = torch.randn(3 + turn % 2, 4, device=device)
        with torch.inference_mode() if turn % 3 else torch.no_grad():
            layer.weight.neg_()
            y, count = layer(plain, x)
            results.append((y, plain(x, layer.weight)))
        replays.append(count)
    torch.testing.assert_close(*zip(*results, strict=True))
    assert replays[::2] == [0] * 2 + [1] * 8
    assert replays[1::2] == [0] * 8 + [1] * 2


def test_an_evaluation_leaves_the_graphs_of_training_alone(layer, device):
    def replays():
        y, count = layer(plain, torch.randn(3, 4, device=device, requires_grad=True))
        y.sum().backward()
        with torch.no_grad():
            return count, layer(plain, torch.randn(5, 4, device=device))[1]

    assert [replays() for _ in range(4)] == [(0, 0), (0, 0), (1, 1), (1, 1)]


@pytest.mark.parametrize("how", ["plainly", "twice", "checkpointed"])
def test_dropout_draws_stock_s_masks(how, layer, device):
    def gradients(run, seed):
        torch.manual_seed(seed)
        x = torch.randn(8, 4, device=device, requires_grad=True)
        y = checkpoint(run, x, use_reentrant=False) if how == "checkpointed" else run(x)
        (dx,) = torch.autograd.grad(y.sum(), x, create_graph=how == "twice")
        return y.detach(), dx.detach(), torch.rand(2, device=device)

    before = warpfit.stats()["graph_replays"]
    for seed in range(5):
        ours = gradients(lambda x: layer(dropped, x)[0], seed)
        torch.testing.assert_close(ours, gradients(lambda x: dropped(x, layer.weight), seed))
    replays = warpfit.stats()["graph_replays"] - before
    assert replays == {"plainly": 6, "twice": 3, "checkpointed": 0}[how]


@pytest.fixture
def classify(device, monkeypatch):
    """Calls a classifier beside stock, and tells whether that was one replay."""

    class Rerun:
        """A tape cannot see warpfit's kernels, so a replay runs the call's Python again."""

        def __init__(self, _, work):
            self.outputs = work()
            self.replay = lambda: (runtime.count_graph_replay(), work())[1]

    if device.type == "cpu":
        tape_layers(monkeypatch, SimpleNamespace(is_starved=False, free_memory=1.0))
        monkeypatch.setattr(core, "DEVICE_TYPES", ("cpu",))
        monkeypatch.setattr(inference, "Graph", Rerun)
    monkeypatch.setattr(whole_calls, "_run_timed", lambda call: (call.run(), True))
    config = transformers.AutoConfig.for_model("vit", **SIZES, image_size=32)
    model = ENCODERS["vit"].from_config(config).to(device).eval()

    @torch.no_grad()
    def call(batch=1):
        pixels, before = (
            torch.randn(batch, 3, 32, 32, device=device),
            warpfit.stats()["graph_replays"],
        )
        ours = model(pixels, output_hidden_states=False)
        replays = warpfit.stats()["graph_replays"] - before
        with warpfit.disabled():
            torch.testing.assert_close(ours, model(pixels), rtol=1e-3, atol=1e-3)
        return replays == 1

    call.model = model
    return call


CAT = torch.cat
CHANGES = {
    "a hook": lambda model, _: model.classifier.register_forward_hook(lambda *call: -call[2]),
    "a new head": lambda model, _: setattr(model, "classifier", nn.Identity().eval()),
    "a setting": lambda model, _: setattr(model.vit.layernorm, "eps", 1.0),
    "a method": lambda _, patch: patch.setattr(nn.Linear, "forward", lambda m, x: x @ m.weight.T),
    "a function": lambda _, patch: patch.setattr(functional, "linear", lambda x, w, _: x @ w.T),
    "one of torch": lambda _, patch: patch.setattr(torch, "cat", lambda *x, **o: -CAT(*x, **o)),
    "a helper": lambda _, patch: patch.setattr(generic, "fields", lambda x: (*fields(x),)),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_whole_call_is_one_replay_until_something_changes(change, classify, monkeypatch):
    assert [classify() for _ in range(5)] == [False] * 3 + [True] * 2
    classify.model.classifier.weight.data.neg_()
    assert classify()
    CHANGES[change](classify.model, monkeypatch)
    replays = [classify() for _ in range(11)]
    is_users_code = change not in ("a new head", "a setting")
    assert replays == [False] * 8 + [not is_users_code] * 3
    reasons = [entry.detail for entry in ledger.entries() if "CUDA Graphs" in entry.subject]
    assert f"it runs code from {__name__}" in reasons or not is_users_code


def test_a_garbage_collection_s_callback_is_no_part_of_the_call(classify, request):
    def callback(*_):
        phases.append(_)

    phases, usual = [], gc.get_threshold()
    request.addfinalizer(lambda: (gc.callbacks.remove(callback), gc.set_threshold(*usual)))
    gc.callbacks.append(callback)
    gc.set_threshold(10, 10**6, 10**6)
    assert [classify() for _ in range(5)] == [False] * 3 + [True] * 2
    assert phases
    assert gc.isenabled()


def test_two_shapes_that_take_turns_both_get_a_graph(classify):
    assert [classify(1 + turn % 2) for turn in range(24)][-2:] == [True, True]


def test_its_graphs_do_not_keep_a_model_alive():
    config = transformers.AutoConfig.for_model("bert", **SIZES)
    model = weakref.ref(kept := ENCODERS["bert"].from_config(config))
    has_changed = whole_calls._watch(kept)
    assert not has_changed()
    del kept
    assert model() is None


@pytest.mark.gpu
@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize("kind", ENCODERS)
def test_an_encoder_is_replayed_with_changing_padding(kind, trains, monkeypatch):
    monkeypatch.setattr(torch.cuda.Event, "query", lambda _: True)
    monkeypatch.setattr(whole_calls, "_run_timed", lambda call: (call.run(), True))
    config = transformers.AutoConfig.for_model(kind, **SIZES, image_size=32, local_attention=8)
    model = ENCODERS[kind].from_config(config).cuda().train(trains)
    for name, parameter in model.named_parameters():  # Their true gradient is zero.
        parameter.requires_grad_(not name.endswith(("key.bias", "k_proj.bias")))

    def run(model):
        torch.manual_seed(0)
        results = []
        for length in range(8, 14):
            ids = torch.randint(99, (2, 16), device="cuda")
            mask = torch.arange(16, device="cuda") < ids.new_tensor([[16], [length]])
            inputs = {"input_ids": ids, "attention_mask": mask.long()}
            if kind == "vit":
                inputs = {"pixel_values": torch.randn(2, 3, 32, 32, device="cuda")}
            with torch.set_grad_enabled(trains):
                results.append(model(**inputs).logits)
            if trains:
                results[-1].square().sum().backward()
        return results

    before = warpfit.stats()["graph_replays"]
    assert_like_stock(model, run, 1e-3)
    assert warpfit.stats()["graph_replays"] - before == (2 * 4 * 2 if trains else 3)
