"""On a GPU these tests capture real graphs. Without one, a tape of PyTorch's ops stands in."""

import copy

import pytest
import tiny_models
import torch
from steps import Rows, assert_near
from tape import Tape
from torch import nn

import warpfit
import warpfit.auto
import warpfit.optim
from warpfit._replay import step as graphs

REPLAYED = "a CUDA Graph"


@pytest.fixture(autouse=True)
def _recorder(request, monkeypatch):
    if not torch.cuda.is_available() and "cpu_step" not in request.node.name:
        monkeypatch.setattr(graphs, "Recorder", Tape)


def network(device):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 1)).to(device)


def batches(device, sizes):
    torch.manual_seed(1)
    return [torch.randn(size, 4).to(device) for size in sizes]


def assert_same_when_graphed(job, replays, tolerance=1e-4):
    """`job(wrap)` runs with and without graphs."""
    before = warpfit.stats()["graph_replays"]
    ours = job(warpfit.graphed)
    assert warpfit.stats()["graph_replays"] - before == replays
    assert_near(ours, job(lambda step: step), tolerance)


def training(device, sizes, make_optimizer, between=lambda *_: None, zero_first=False):
    def job(wrap):
        model = network(device)
        optimizer = make_optimizer(model.parameters())

        @wrap
        def step(x):
            if zero_first:
                optimizer.zero_grad()
            loss = (model(x) - 1).square().mean()
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            if not zero_first:
                optimizer.zero_grad()
            return loss

        losses = []
        for index, x in enumerate(batches(device, sizes)):
            losses.append(step(x).detach())
            between(index, model, optimizer)
        return losses, model.state_dict(), model[0].weight.grad

    return job


def adamw(params):
    return torch.optim.AdamW(params, lr=0.01, eps=0.01, fused=True)


def sgd(params):
    return torch.optim.SGD(params, lr=0.01, momentum=0.9)


@pytest.mark.parametrize("zero_first", [False, True])
@pytest.mark.parametrize("optimizer", [adamw, sgd])
def test_each_call_is_one_step(optimizer, zero_first, device):
    job = training(device, [5, 5, 5, 9, 5, 9, 9, 5], optimizer, zero_first=zero_first)
    assert_same_when_graphed(job, replays=5)


@pytest.mark.gpu
def test_a_new_learning_rate_reaches_the_graph():
    def decay(_index, _model, optimizer):
        optimizer.param_groups[0]["lr"] *= 0.5

    assert_same_when_graphed(training("cuda", [5] * 6, adamw, decay), replays=4)


def change_momentum(_model, optimizer):
    optimizer.param_groups[0]["momentum"] = 0.5


def reload_state(_model, optimizer):
    optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))


def move_weight(model, _optimizer):
    model[0].weight.data = model[0].weight.data * 2


@pytest.mark.parametrize(
    "change",
    [
        change_momentum,
        reload_state,
        move_weight,
        lambda model, _: model.eval(),
        lambda model, _: model[3].requires_grad_(False),
    ],
)
def test_a_change_that_a_graph_cannot_see_gets_a_new_one(change, device):
    def between(index, model, optimizer):
        if index == 3:
            change(model, optimizer)

    assert_same_when_graphed(training(device, [5] * 7, sgd, between), replays=4)


def test_accumulation_with_the_optimizer_outside(device):
    def job(wrap):
        model = network(device)
        optimizer = sgd(model.parameters())
        step = wrap(lambda x: model(x).square().mean().backward())
        for index, x in enumerate(batches(device, [5, 9, 5] * 4)):
            step(x)
            if index % 3 == 2:
                optimizer.step()
                optimizer.zero_grad()
        return model[3].state_dict()

    assert_same_when_graphed(job, replays=8)


def test_a_choice_of_kernels_gets_a_graph_of_its_own(device):
    step, (x,) = warpfit.graphed(torch.cos), batches(device, [3])

    def replays():
        before = warpfit.stats()["graph_replays"]
        for _ in range(2):
            step(x)
        return warpfit.stats()["graph_replays"] - before

    assert replays() == 1
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        assert replays() == 1
    assert replays() == 2


def test_arguments_and_results(device):
    def job(wrap):
        @wrap
        def step(batch, *, factor):
            batch["total"].add_(batch["x"])
            return {"scaled": batch["x"] * factor, "others": (None, factor)}

        total = torch.zeros(3, 4, device=device)
        xs = batches(device, [3] * 6)
        return [step({"x": x, "total": total}, factor=i // 3) for i, x in enumerate(xs)], total

    assert_same_when_graphed(job, replays=4)


def test_the_number_of_graphs_is_bounded(device):
    step, rows = warpfit.graphed(torch.neg, max_graphs=2), Rows()
    with pytest.warns(RuntimeWarning, match="it has 2 graphs already"):  # noqa: PT031
        for x in batches(device, [1, 1, 2, 2, 3, 3, 1, 2]):
            assert torch.equal(step(x), -x)
    assert rows.replaced(f"graphed {torch.neg.__qualname__}") == {REPLAYED: 4}


@pytest.mark.parametrize("fault", ["item", pytest.param("stream", marks=pytest.mark.gpu)])
def test_a_step_that_waits_says_where_and_still_runs_once(fault, device):
    def job(wrap):
        model = network(device)
        optimizer = sgd(model.parameters())

        @wrap
        def step(x):
            loss = model(x).square().mean()
            loss.backward()
            if fault == "item":
                loss.item()
            else:
                torch.cuda.current_stream().query()  # It ruins the capture, and PyTorch can't know.
            optimizer.step()
            optimizer.zero_grad()

        for x in batches(device, [5] * 5):
            step(x)
        return model[3].state_dict(), torch.rand(3, device=device)

    culprit = "test_graphed.py" if device.type == "cuda" else "tape.py"
    with pytest.warns(RuntimeWarning, match=rf"runs as stock: .*{culprit}:\d+ failed"):
        assert_same_when_graphed(job, replays=0)
    assert_same_when_graphed(training(device, [5] * 3, sgd), replays=1)


def test_a_scheduler_inside_the_step_is_refused(device):
    def job(wrap):
        model = network(device)
        optimizer = sgd(model.parameters())
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 4)

        @wrap
        def step(x):
            model(x).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            scheduler.step()

        for x in batches(device, [5] * 6):
            step(x)
        return model[3].state_dict()

    with pytest.warns(RuntimeWarning, match="step the scheduler outside"):
        assert_same_when_graphed(job, replays=0)


def test_a_result_that_needs_a_backward_is_refused(device):
    model = network(device)
    step = warpfit.graphed(model)
    with pytest.warns(RuntimeWarning, match="its result needs a gradient"):  # noqa: PT031
        for x in batches(device, [5] * 4):
            step(x).sum().backward()
    assert model[3].bias.grad == 20


def test_a_call_within_a_call_says_why_and_runs(device):
    @warpfit.graphed
    def step(x, depth):
        return step(x + 1, depth - 1) if depth else x

    with pytest.warns(RuntimeWarning, match="another call of it is under way"):
        assert step(torch.zeros((), device=device), 2) == 2


def test_calls_that_never_repeat_are_forgotten_but_graphs_are_kept(device, monkeypatch):
    def job(wrap):
        step, x = wrap(torch.add), torch.ones(2, device=device)
        return [step(x, number) for number in (0, 0, 1, 2, 3, 4, 0, 1)]

    monkeypatch.setattr(graphs, "_MOST_REMEMBERED", 2)
    assert_same_when_graphed(job, replays=2)


def test_a_cpu_step_says_why_and_runs():
    with pytest.warns(RuntimeWarning, match="it runs on the cpu, and graphs need CUDA"):
        assert warpfit.graphed(torch.abs)(torch.tensor(-2)) == 2


def test_bad_arguments():
    with pytest.raises(TypeError, match="takes a function, but got a Tensor"):
        warpfit.graphed(torch.zeros(1))
    with pytest.raises(ValueError, match="max_graphs"):
        warpfit.graphed(print, max_graphs=0)


@pytest.mark.gpu
def test_an_optimizer_that_counts_on_the_host_is_refused():
    with pytest.warns(RuntimeWarning, match="AdamW counts on the host"):
        assert_same_when_graphed(training("cuda", [5] * 4, torch.optim.AdamW), replays=0)


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["qwen3-4b", "gemma-4-e4b"])
def test_a_language_models_step(family):
    def job(wrap):
        model = tiny_models.model(family, "cuda", torch.bfloat16)
        optimizer = warpfit.optim.AdamW(model.parameters())

        @wrap
        def step(ids, mask):
            loss = model(ids, attention_mask=mask, labels=ids, use_cache=False).loss
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            return loss.detach()

        ids, rows = tiny_models.tokens(2, 40, "cuda"), Rows()
        mask = torch.ones_like(ids)
        losses = [step(ids, mask) for _ in range(6)]
        assert not rows.left("attention")
        mask[:, :20] = 0  # The graph for a full mask must not serve this one.
        return [*losses, step(ids, mask)]

    assert_same_when_graphed(job, replays=4, tolerance=0.01)
