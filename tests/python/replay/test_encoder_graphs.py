"""Layers that replay without gradients, and with dropout, as those of encoders do."""

import pytest
import torch
import transformers
from steps import assert_like_stock
from tape import tape_layers
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import warpfit
import warpfit.auto
from warpfit._replay import layers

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


@pytest.mark.gpu
@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize("kind", ENCODERS)
def test_an_encoder_s_layers_are_replayed_with_changing_padding(kind, trains, monkeypatch):
    monkeypatch.setattr(torch.cuda.Event, "query", lambda _: True)
    config = transformers.AutoConfig.for_model(kind, **SIZES, image_size=32, local_attention=8)
    model = ENCODERS[kind].from_config(config).cuda().train(trains)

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
    assert warpfit.stats()["graph_replays"] - before >= 2 * 4 * (1 + trains)
