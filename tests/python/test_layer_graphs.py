"""Layers that replay as CUDA Graphs, in the orders of calls that could upset one."""

import pytest
import tiny_models
import torch
from steps import assert_like_stock

import warpfit
import warpfit.auto
from warpfit._graphs import layers

pytestmark = pytest.mark.gpu


def loss_of(model, seed, length=13, **options):
    ids = tiny_models.tokens(length=length, device="cuda", seed=seed)
    return model(input_ids=ids, labels=ids, use_cache=False, **options).loss


def replays_after_warm_up(steps, family="qwen3-4b", tolerance=1e-4):
    """Judges `steps(model)`, and the gradients of all steps together, beside stock."""
    counts = []

    def run(model):
        for seed in range(3):
            loss_of(model, seed).backward()
        before = warpfit.stats()["graph_replays"]
        result = steps(model)
        counts.append(warpfit.stats()["graph_replays"] - before)
        return result

    assert_like_stock(tiny_models.model(family, "cuda"), run, tolerance)
    return counts[0]


@pytest.mark.parametrize("family", ["qwen3-4b", "llama-3.1-8b"])
def test_training_replays_and_follows_the_weights(family):
    def steps(model):
        optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.05), []
        for seed in range(3):
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss_of(model, seed))
            losses[-1].backward()
        return losses

    assert replays_after_warm_up(steps, family) == 3 * 2 * 2


@pytest.mark.parametrize(
    ("trained", "products", "copies"), [("", 7, 5), ("mlp.", 3, 1), ("input_layernorm", 0, 2)]
)
def test_the_projections_gradients_are_not_copied(trained, products, copies):
    captured = []

    def run(model):
        for name, parameter in model.named_parameters():
            parameter.requires_grad_(trained in name)
        for seed in range(5):
            loss_of(model, seed).backward()
        captured.append(layers._layers.get(model.model.layers[1]))

    assert_like_stock(tiny_models.model("qwen3-4b", "cuda"), run)
    graphs = captured[0].graphs
    assert len(graphs.products) == products
    assert sum(each is not None for each in graphs.gradients) == copies


def test_a_second_forward_leaves_the_first_ones_activations():
    def steps(model):
        first, second = loss_of(model, 5), loss_of(model, 6)
        first.backward(retain_graph=True)
        (second + loss_of(model, 7)).backward()
        first.backward()

    assert replays_after_warm_up(steps) == 3 * 2


def test_results_outlive_the_next_replay():
    def steps(model):
        kept = []
        model.model.layers[0].register_forward_hook(lambda *call: kept.append(call[-1]))
        for seed in range(2):
            kept += torch.autograd.grad(loss_of(model, seed), list(model.parameters()))
        return kept

    assert replays_after_warm_up(steps) == 2 * 2 * 2


def test_parameters_that_move_before_the_backward():
    def steps(model):
        for seed in range(2):
            loss = loss_of(model, seed)
            for parameter in model.model.layers.parameters():
                storage, values = parameter.untyped_storage(), parameter.detach().clone()
                parameter.data.fill_(torch.nan)
                storage.resize_(storage.nbytes() + 4096)
                parameter.data.copy_(values)
            loss.backward()

    assert replays_after_warm_up(steps) == 2


def test_changing_lengths_are_not_captured():
    def steps(model):
        for length in (14, 14, 14, 13, 13, 13):
            loss_of(model, 0, length).backward()

    assert replays_after_warm_up(steps) == 0


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointed_layers_keep_no_activations_in_graphs(reentrant):
    def steps(model):
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        for seed in range(4):
            loss_of(model, seed).backward()

    assert replays_after_warm_up(steps) == 0


def test_autocast():
    def steps(model):
        for seed in range(12):
            with torch.autocast("cuda", torch.bfloat16):
                loss = loss_of(model, seed)
            loss.backward()

    assert replays_after_warm_up(steps, tolerance=3e-2) > 0
