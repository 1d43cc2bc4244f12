"""Programs replayed as graphs. Without a GPU, a stand-in replays on the addresses that it saw."""

import contextlib
import itertools

import pytest
import torch
from fusion_checks import compare, twins_of, watching
from torch import nn

import warpfit
from warpfit._core import ledger
from warpfit._replay import core, programs


class _Rerun:
    """As a CUDA Graph does, it runs nothing while it records, and later overwrites its results."""

    def __init__(self, device):
        self.own_stream = contextlib.nullcontext

    def record(self, work, may_fork=False):
        inputs = next(c.cell_contents for c in work.__closure__ if type(c.cell_contents) is list)
        tensors = [each for each in inputs if isinstance(each, torch.Tensor)]
        before, count = [each.clone() for each in tensors], len(inputs)
        results = work()
        for each, old in zip(tensors, before, strict=True):
            if not torch.equal(each, old):
                each.data.copy_(old)

        def again():
            del inputs[count:]
            for kept, new in zip(results, work(), strict=True):
                if isinstance(new, torch.Tensor) and kept.data_ptr() != new.data_ptr():
                    kept.data.copy_(new)

        return again, results


@pytest.fixture
def replays(device, monkeypatch):
    """A function that gives the number of replays. The clock is one by which they always pay."""
    if device.type == "cpu":
        monkeypatch.setattr(core, "DEVICE_TYPES", ("cpu",))
        monkeypatch.setattr(programs, "Recorder", _Rerun)
    _set_clock(monkeypatch, replayed=1)
    before = warpfit.stats()["graph_replays"]
    return lambda: warpfit.stats()["graph_replays"] - before


def _set_clock(monkeypatch, replayed):
    def timed(self, run, inputs, times):
        times.append(replayed if isinstance(getattr(run, "__self__", None), programs._Graph) else 2)
        return run(inputs), 1

    monkeypatch.setattr(programs.Replayed, "_timed", timed)


def _model(device):
    torch.manual_seed(0)
    layers = nn.Linear(8, 16), nn.BatchNorm1d(16), nn.GELU(), nn.Linear(16, 4), nn.Softmax(1)
    return nn.Sequential(*layers).to(device)


def test_results_outlive_later_calls_and_state_changes_once_for_each(device, replays):
    model = _model(device)
    stock, _ = twins_of(model)
    inputs = [torch.randn(6, 8, device=device) for _ in range(9)]
    inputs[:5] = inputs[:1] * 5  # The first graph reads this one in place.
    with watching(), torch.no_grad():
        compiled = torch.compile(model, backend="warpfit")
        results = [compiled(x) for x in inputs]
        torch.testing.assert_close(results, [stock(x) for x in inputs])
        torch.testing.assert_close(model.state_dict(), stock.state_dict())
        assert replays() == 3

        for each in (model, stock):
            each[0].weight.mul_(2)
            each[3].bias = nn.Parameter(torch.arange(4.0, device=device))
        torch.testing.assert_close([*map(compiled, inputs)], [*map(stock, inputs)])


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_last_kernel_writes_the_results_so_that_none_is_copied(
    dynamic, device, replays, monkeypatch
):
    monkeypatch.setattr(programs, "_copies", None)
    model = _model(device).eval()
    inputs = [torch.randn(6, 8, device=device) for _ in range(9)]

    def function(x):
        return (model(x) + x[:, :4]).t()

    with watching(), torch.no_grad():
        results = [*map(torch.compile(function, backend="warpfit", dynamic=dynamic), inputs)]
        torch.testing.assert_close(results, [*map(function, inputs)])
    assert replays() == 4


def test_both_passes_of_training_are_replayed_at_each_length(device, replays):
    model = _model(device)
    twins = twins_of(model)
    with watching():
        compiled = torch.compile(model, backend="warpfit", dynamic=True)
        for rows in itertools.islice(itertools.cycle([5, 12]), 30):
            compare(model, compiled, [torch.randn(rows, 8, device=device)], True, twins)
    assert replays() >= 24


def test_two_forward_passes_may_come_before_their_backward(device, replays):
    model = _model(device).eval()
    with watching():
        compiled = torch.compile(model, backend="warpfit")
        inputs = torch.randn(9, 3, 8, device=device)
        totals = [sum(each(x.clone())[:, 0].sum() for x in inputs) for each in (compiled, model)]
        gradients = [torch.autograd.grad(total, [*model.parameters()]) for total in totals]
    torch.testing.assert_close(*gradients)
    assert replays() >= 5


def test_a_graph_that_is_slower_is_dropped(device, replays, monkeypatch):
    _set_clock(monkeypatch, replayed=3)
    compiled, x = torch.compile(_model(device), backend="warpfit"), torch.ones(6, 8, device=device)
    with watching(), torch.no_grad():
        for _ in range(12):
            compiled(x)
    assert replays() == 3


@pytest.mark.parametrize(
    ("limit", "reason"),
    [
        ("_MOST_COPIED_BYTES", "it would hold a second copy of too much"),
        ("_MOST_GRAPHS", "it has captured 0 graphs already"),
        ("_MOST_SHAPES", "it has been called with 0 shapes"),
    ],
)
def test_a_program_that_is_not_captured_says_why(limit, reason, device, replays, monkeypatch):
    monkeypatch.setattr(programs, limit, 0)
    monkeypatch.setattr(ledger, "_entries", {})
    x = torch.ones(3, device=device)
    run = programs.Replayed.of(lambda xs: [xs.pop() + 1], x.device, [])
    assert [run([x])[0].tolist() for _ in range(6)] == [[2] * 3] * 6
    assert [row.detail for row in ledger.entries()] == [reason]
    assert replays() == warpfit.stats()["fallbacks"] == 0


def test_a_library_call_and_one_kernel_are_replayed(device, replays):
    x = torch.randn(6, 8, device=device)
    with watching() as made:
        compiled = torch.compile(lambda x: x.flip(0).sort()[0], backend="warpfit")
        torch.testing.assert_close([compiled(x) for _ in range(8)], [x.flip(0).sort()[0]] * 8)
    assert (len(made.launches), made.calls, replays()) == (1, ["aten.sort"], 3)


def test_a_number_that_the_host_draws_is_drawn_for_every_call(device, replays):
    model, x = _model(device).eval(), torch.ones(6, 8, device=device)
    with watching(), torch.no_grad():
        compiled = torch.compile(lambda x: model(x) * torch.rand(()), backend="warpfit")
        assert len({compiled(x).sum().item() for _ in range(8)}) == 8
    assert replays() == 0


@pytest.mark.gpu
def test_a_program_can_be_captured_in_the_callers_own_graph(device):
    model, x = _model(device).eval(), torch.randn(6, 8, device=device)
    with watching(), torch.no_grad():
        compiled, graph = torch.compile(model, backend="warpfit"), torch.cuda.CUDAGraph()
        for _ in range(10):
            compiled(x)
        with torch.cuda.graph(graph):
            y = compiled(x)
        x.normal_()
        graph.replay()
        torch.testing.assert_close(y, model(x))
