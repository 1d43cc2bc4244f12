"""Layers that replay as CUDA Graphs, in the orders of calls that could upset one."""

import functools
import weakref

import adapted
import pytest
import tiny_models
import torch
from steps import assert_like_stock, assert_near
from tape import tape_layers
from torch import nn
from torch.utils.checkpoint import checkpoint

import warpfit
import warpfit.auto
from warpfit._core import ledger
from warpfit._hf.masks import BandMask
from warpfit._ops import contests
from warpfit._ops.gemm import weight_gradient
from warpfit._replay import inference, layer_calls, layer_memory, layers
from warpfit._replay.layer_graphs import CheckpointedGraphs, KeepingGraphs


@pytest.fixture(autouse=True)
def _starved_gpu(monkeypatch):
    """Another process on the same GPU must not decide whether a layer is captured."""
    monkeypatch.setattr(torch.cuda.Event, "query", lambda _: True)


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


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("family", "graphed"), [("qwen3-4b", 2), ("llama-3.1-8b", 2), ("gemma-4-e4b", 4)]
)
def test_training_replays_and_follows_the_weights(family, graphed):
    def steps(model):
        optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.05), []
        for seed in range(3):
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss_of(model, seed))
            losses[-1].backward()
        return losses

    assert replays_after_warm_up(steps, family) == 3 * graphed * 2


@pytest.mark.gpu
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
    graphs = captured[0].slot.graph
    assert len(graphs.products) == products
    assert sum(each is not None for each in graphs.backward.outputs) == copies


@pytest.mark.gpu
def test_a_second_forward_leaves_the_first_ones_activations():
    def steps(model):
        first, second = loss_of(model, 5), loss_of(model, 6)
        first.backward(retain_graph=True)
        (second + loss_of(model, 7)).backward()
        first.backward()

    assert replays_after_warm_up(steps) == 3 * 2


@pytest.mark.gpu
def test_results_outlive_the_next_replay():
    def steps(model):
        kept = []
        model.model.layers[0].register_forward_hook(lambda *call: kept.append(call[-1]))
        for seed in range(2):
            kept += torch.autograd.grad(loss_of(model, seed), list(model.parameters()))
        return kept

    assert replays_after_warm_up(steps) == 2 * 2 * 2


@pytest.mark.gpu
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


@pytest.mark.gpu
def test_changing_lengths_are_not_captured():
    def steps(model):
        for length in (14, 14, 14, 13, 13, 13):
            loss_of(model, 0, length).backward()

    assert replays_after_warm_up(steps) == 0


@pytest.mark.gpu
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointed_layers_keep_no_activations_in_graphs(reentrant):
    def steps(model):
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        for seed in range(8):
            loss_of(model, seed).backward()
        (loss_of(model, 8) + loss_of(model, 9)).backward()
        layer = layers._layers.get(model.model.layers[0])
        assert layer is None or reentrant or type(layer.slot.graph) is CheckpointedGraphs

    # The reentrant kind's first pass has no gradients, and replays as inference does.
    assert replays_after_warm_up(steps) == 2 * (10 - 2 if reentrant else 2 * 2)


@pytest.mark.gpu
def test_autocast():
    def steps(model):
        for seed in range(12):
            with torch.autocast("cuda", torch.bfloat16):
                loss = loss_of(model, seed)
            loss.backward()

    assert replays_after_warm_up(steps, tolerance=3e-2) > 0


def penalty(output, leaves):
    (slope,) = torch.autograd.grad(output.square().sum(), leaves[0], create_graph=True)
    return torch.autograd.grad(slope.square().sum(), leaves)


def three_gradients(output):
    return torch.arange(1.0, 4, device=output.device).view(3, *[1] * output.dim()) + 0 * output.data


def batched(output, leaves):
    return torch.autograd.grad(output, leaves, three_gradients(output), is_grads_batched=True)


def mapped(output, leaves):
    return torch.vmap(lambda row: torch.autograd.grad(output, leaves, row))(three_gradients(output))


def twice(output, leaves):
    first = torch.autograd.grad(output.sum(), leaves, retain_graph=True)
    return first, torch.autograd.grad(output.square().sum(), leaves)


def under_autocast(output, leaves):
    loss = output.sum()
    with torch.autocast(output.device.type, torch.bfloat16):
        return torch.autograd.grad(loss, leaves)


BACKWARDS = [
    (penalty, 1e-4),
    (batched, 1e-4),
    (mapped, 1e-4),
    (twice, 1e-4),
    (under_autocast, 3e-2),
]


@pytest.mark.gpu
@pytest.mark.parametrize(("backward", "tolerance"), BACKWARDS)
def test_a_replayed_model_takes_any_backward_pass(backward, tolerance):
    def run(model):
        embedded = model.model.embed_tokens(tiny_models.tokens(device="cuda"))
        leaves = [embedded, *model.model.layers.parameters()]
        for _ in range(4):
            like = embedded.detach().requires_grad_()
            model.model(inputs_embeds=like, use_cache=False)[0].square().sum().backward()
        before = warpfit.stats()["graph_replays"]
        output = model.model(inputs_embeds=embedded, use_cache=False)[0]
        replays.append(warpfit.stats()["graph_replays"] - before)
        return backward(output.sin(), leaves)

    replays = []
    # PyTorch's other attention kernels have no second derivative.
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        assert_like_stock(tiny_models.model("qwen3-4b", "cuda"), run, tolerance)
    assert replays == [2, 0]


class Projection(torch.autograd.Function):
    """Like a program's projections, it may leave its weight's gradient until after the graph."""

    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x @ weight.T

    @staticmethod
    def backward(ctx, dy):
        x, weight = ctx.saved_tensors
        return dy @ weight, weight_gradient(weight, dy, x)


def body(x, table, weight):
    return Projection.apply(x * table, weight).sin()


@pytest.mark.parametrize("kind", [KeepingGraphs, CheckpointedGraphs])
@pytest.mark.parametrize(("backward", "tolerance"), BACKWARDS)
def test_a_replay_takes_any_backward_pass(backward, tolerance, kind, device, monkeypatch):
    if device.type == "cpu":
        tape_layers(monkeypatch)
    torch.manual_seed(0)
    x, table, weight = torch.randn(3, 4, 4, device=device).unbind()
    values, hooked = (x.requires_grad_(), table, nn.Parameter(weight)), []
    leaves = [x, values[2]]
    leaves[1].register_hook(lambda _: hooked.append(1))
    expected = backward(body(*values), leaves)
    calls = len(hooked)

    graphs = kind(body, values, layer_memory.LayerMemory(x.device))
    before = warpfit.stats()["graph_replays"]
    assert_near(backward(graphs.run(values), leaves), expected, tolerance)
    assert warpfit.stats()["graph_replays"] > before
    assert len(hooked) == 2 * calls


def test_graphs_keep_the_activations_of_a_layer_that_ends_in_a_python_node(device, monkeypatch):
    class Doubles(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            nodes.append(weakref.ref(ctx))
            return 2 * x

        @staticmethod
        def backward(_, dy):
            return 2 * dy

    if device.type == "cpu":
        tape_layers(monkeypatch)
    x, nodes = torch.randn(4, device=device, requires_grad=True), []
    memory = layer_memory.LayerMemory(x.device)
    graphs = KeepingGraphs(lambda x: Doubles.apply(Doubles.apply(x)), [x], memory)
    assert [node() is not None for node in nodes] == [True, True]
    del graphs
    assert [node() for node in nodes] == [None, None]


class TapedLayer:
    """Runs `body` through the policy on the CPU, with a tape and an invented card."""

    is_starved, free_memory = True, 1.0

    def __init__(self):
        self.weight = nn.Parameter(torch.randn(4, 4))

    def __call__(self, rows=4, within=lambda run, x: run(x)):
        """Returns the call's backward pass, which checks the call and counts all its replays."""
        x, table = torch.randn(rows, 4, requires_grad=True), torch.randn(rows, 4)
        before = warpfit.stats()["graph_replays"]
        output = within(lambda x: layers.run(self, x, body, tuple, x, table, self.weight), x)
        replays = warpfit.stats()["graph_replays"] - before

        def backward():
            before = warpfit.stats()["graph_replays"]
            outputs = output, within(lambda x: body(x, table, self.weight), x)
            assert_near(
                *([y, torch.autograd.grad(y.sum(), (x, self.weight))] for y in outputs), 1e-5
            )
            return replays + warpfit.stats()["graph_replays"] - before

        return backward


@pytest.fixture
def layer(monkeypatch):
    made = TapedLayer()
    tape_layers(monkeypatch, made)
    monkeypatch.setattr(ledger, "_entries", {})
    return made


def reasons():
    return [row.detail for row in ledger.entries() if not row.replaced]


def test_a_layer_is_replayed_from_its_third_call_and_backs_off_at_a_new_length(layer):
    assert [layer()() for _ in range(4)] == [0, 0, 2, 2]
    assert [layer(5)() for _ in range(9)] == [0] * 8 + [2]
    assert not reasons()


def test_a_mask_is_replayed_for_as_long_as_it_is_the_same_band_and_unread(layer):
    def replays(window, reads=False):
        mask, before = BandMask(1, 3, window, x.device), warpfit.stats()["graph_replays"]
        y = layers.run(layer, x, read if reads else described, tuple, x, mask, layer.weight)
        torch.testing.assert_close(y, x @ layer.weight.T * (2 + window if reads else window))
        y.sum().backward()
        return warpfit.stats()["graph_replays"] - before

    def described(x, mask, weight):
        return x @ weight.T * mask.window

    def read(x, mask, weight):
        return x @ weight.T * (mask[0, 0, -1].sum() + 2)

    x = torch.randn(3, 4)
    assert [replays(2) for _ in range(4)] == [0, 0, 2, 2]
    assert replays(1) == 0
    assert not any(replays(2, reads=True) for _ in range(12))


def test_a_replayed_layer_takes_a_single_number_that_has_a_gradient(layer):
    def scaled(x, factor, weight):
        return (x * factor) @ weight.T

    x, before = torch.randn(3, 4), warpfit.stats()["graph_replays"]
    for _ in range(3):
        factor = torch.tensor(2.0, requires_grad=True)
        layers.run(layer, x, scaled, tuple, x, factor, layer.weight).sum().backward()
        assert_near(factor.grad, (x @ layer.weight.T).sum(), 1e-5)
    assert warpfit.stats()["graph_replays"] == before + 2


def test_a_layer_whose_gpu_is_busy_is_tried_again_later(layer):
    layer.is_starved = False
    assert [layer()() for _ in range(4)] == [0] * 4
    layer.is_starved = True
    assert [layer()() for _ in range(5)] == [0] * 4 + [2]
    assert not reasons()


def test_a_layer_s_graphs_wait_for_their_backward_pass(layer):
    assert [layer()() for _ in range(2)] == [0, 0]
    assert [backward() for backward in (layer(), layer())] == [2, 0]
    assert layer()() == 2


def test_a_graph_does_not_write_over_the_activations_of_a_later_one(layer):
    later = TapedLayer()
    assert [each()() for each in (layer, later) * 3] == [0] * 4 + [2] * 2
    assert [backward() for backward in (layer(), later())] == [2, 2]
    assert [backward() for backward in (later(), layer())] == [2, 0]


def test_a_new_length_gives_back_the_memory_of_all_layers(layer):
    other = TapedLayer()
    assert [each()() for each in (layer, other) * 3] == [0] * 4 + [2] * 2
    finished = layer()  # It goes on holding the output.
    assert finished() == 2
    memory = weakref.ref(layer_memory.LayerMemory.of(torch.device("cpu"), trains=True))
    assert memory() is not None
    layer(5)()
    assert memory() is None


def test_a_layer_is_captured_again_when_a_template_takes_over(layer, monkeypatch):
    assert [layer()() for _ in range(3)] == [0, 0, 2]
    monkeypatch.setattr(contests, "_pace", contests._Pace(generation=contests.generation() + 1))
    assert [layer()() for _ in range(3)] == [0, 2, 2]


checkpointed = functools.partial(checkpoint, use_reentrant=False)


def test_a_checkpointed_layer_replays_any_number_of_calls_before_their_backward_passes(layer):
    assert [layer(within=checkpointed)() for _ in range(3)] == [0, 0, 2]
    assert [backward() for backward in [layer(within=checkpointed) for _ in range(3)]] == [2] * 3
    assert not reasons()


def test_a_checkpoint_that_goes_on_past_the_layer_is_right_and_ends_its_graphs(layer):
    def longer(run, x):
        return checkpointed(lambda x: run(x).square(), x)

    assert [layer(within=longer)() for _ in range(5)] == [0, 0, 2, 0, 0]
    assert reasons() == ["its checkpoint recomputes more than the layer"]


def test_a_layer_that_finds_no_room_says_so_and_tries_no_more(layer):
    layer.free_memory = 0.1
    assert [layer()() for _ in range(3)] == [0] * 3
    layer.free_memory = 1
    assert [layer()() for _ in range(12)] == [0] * 12
    assert reasons() == ["the GPU's memory is too full"]


@pytest.mark.parametrize(("free_memory", "replays"), [(0.1, 2), (0.05, 0)])
def test_a_checkpointed_layer_needs_less_room(free_memory, replays, layer):
    layer.free_memory, within = free_memory, functools.partial(checkpoint, use_reentrant=False)
    assert [layer(within=within)() for _ in range(3)] == [0, 0, replays]


def test_a_layer_whose_parameters_move_between_its_passes_says_so(layer):
    assert [layer()() for _ in range(2)] == [0, 0]
    backward, home = layer(), layer.weight.data
    layer.weight.data = home.clone()
    assert backward() == 1
    layer.weight.data = home
    assert layer()() == 0
    assert reasons() == ["its parameters move between the forward and the backward pass"]


def test_a_models_layer_hands_its_body_and_all_that_it_reads_to_the_policy(device, monkeypatch):
    suitable = []

    def run(module, hidden, body, protect, *values):
        suitable.append(layer_calls._is_suitable(values, hidden) and hidden is values[0])
        return body(*values)

    monkeypatch.setattr("warpfit._replay.core.DEVICE_TYPES", (device.type,))
    monkeypatch.setattr(layers, "run", run)
    # No other test traces these sizes.
    model = tiny_models.model("qwen3-4b", device, hidden_size=56, intermediate_size=120)
    ids = tiny_models.tokens(device=device)
    assert_like_stock(model, lambda each: each(ids, labels=ids, use_cache=False).loss.backward())
    assert suitable == [True, True]


def test_a_layer_with_dropout_and_4_bit_weights_is_given_new_seeds_at_each_call(
    device, monkeypatch, bitsandbytes
):
    calls = []

    def run(module, hidden, body, protect, *values):
        assert layer_calls._is_suitable(values, hidden)
        seeds = [x.item() for x in values if type(x) is torch.Tensor and x.shape == (1,)]
        calls.append((seeds, layer_calls.Call(body, values, hidden, False, protect).signature()))
        output = body(*values)
        assert torch.equal(body(*values), output)
        return output

    monkeypatch.setattr("warpfit._replay.core.DEVICE_TYPES", (device.type,))
    monkeypatch.setattr(layers, "run", run)
    sizes = {"hidden_size": 64, "intermediate_size": 192, "num_hidden_layers": 1}
    dense = tiny_models.model("qwen3-4b", device, torch.bfloat16, **sizes)
    model = adapted.adapt(adapted.quantize(dense), lora_dropout=0.5)
    for _ in range(2):
        model(tiny_models.tokens(device=device), use_cache=False)
    (first, signature), (second, again) = calls
    assert len({*first, *second}) == 2 * 7
    assert signature == again


@pytest.mark.gpu
@pytest.mark.parametrize("checkpoints", ["none", "plain", "reentrant"])
@pytest.mark.parametrize("is_4bit", [False, True])
def test_replayed_adapters_draw_the_masks_that_plain_ones_do(
    is_4bit, checkpoints, monkeypatch, bitsandbytes
):
    def train():
        dense = tiny_models.model("qwen3-4b", "cuda", torch.bfloat16)
        if checkpoints != "none":
            dense.gradient_checkpointing_enable({"use_reentrant": checkpoints == "reentrant"})
        model = adapted.adapt(adapted.quantize(dense) if is_4bit else dense, lora_dropout=0.5)
        before = warpfit.stats()["graph_replays"]
        for seed in range(6):
            loss_of(model, seed).backward()
        gradients = [p.grad for p in model.parameters() if p.requires_grad]
        return gradients, warpfit.stats()["graph_replays"] - before

    replayed, replays = train()
    monkeypatch.setattr(layers, "_FIRST_STREAK", 100)
    monkeypatch.setattr(inference, "_FIRST_WARM_UPS", 100)
    plain, none = train()
    assert replays > none == 0
    assert_near(replayed, plain, 1e-2)
