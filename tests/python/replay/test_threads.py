"""What one thread's captures and calls of generate() leave for the others to see: nothing."""

import contextlib
import copy
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import tiny_models
import torch
from kernel_spy import spying
from steps import Rows, assert_like_stock, assert_near
from torch import nn

import warpfit
import warpfit.auto
from warpfit._core.errors import Declined
from warpfit._replay import threads
from warpfit._replay.recorder import Recorder
from warpfit._replay.state import StepState

PATIENCE = 120  # Seconds after which a thread that waits for another has failed.
GPU = torch.device("cuda", 0)


def together(*jobs):
    with ThreadPoolExecutor(len(jobs)) as pool:
        return [each.result(PATIENCE) for each in [pool.submit(job) for job in jobs]]


def elsewhere(job):
    return together(job)[0]


@contextlib.contextmanager
def company():
    """An idle thread, for all that a capture knows a busy one."""
    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()
        yield


def test_a_progress_bar_s_thread_is_no_company_but_a_worker_is(monkeypatch):
    from tqdm import TMonitor

    main, monitor = threading.main_thread(), TMonitor.__new__(TMonitor)
    monkeypatch.setattr(threading, "enumerate", lambda: [main, monitor])
    assert threads.is_alone()
    monkeypatch.setattr(threading, "enumerate", lambda: [main, threading.Thread(target=print)])
    assert not threads.is_alone()


def test_a_recorder_s_stream_runs_between_two_waits_even_if_the_work_raises(monkeypatch):
    waits, current = [], []

    def stream(name):
        return SimpleNamespace(name=name, wait_stream=lambda on: waits.append((name, on.name)))

    @contextlib.contextmanager
    def made_current(entered):
        current.append(entered)
        try:
            yield
        finally:
            current.pop()

    monkeypatch.setattr(torch.cuda, "current_stream", lambda _: current[-1])
    monkeypatch.setattr(torch.cuda, "stream", made_current)
    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
    recorder = Recorder(GPU, stream("own"))
    with made_current(stream("caller")), contextlib.suppress(KeyError), recorder.own_stream():
        waits.append(current[-1].name)
        raise KeyError
    assert waits == [("own", "caller"), "own", ("caller", "own")]


def training_step(model):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    model(torch.ones(2)).sum().backward()
    optimizer.step()
    return optimizer


def test_a_warm_up_learns_nothing_of_another_thread_s_step():
    def theirs():
        torch.optim.lr_scheduler.StepLR(training_step(nn.Linear(2, 2)), 1)  # It takes a step.

    state, model = StepState(), nn.Linear(2, 2)
    with state.watching() as seen:
        elsewhere(theirs)
        model(torch.ones(2))
    assert list(map(id, state.parameters)) == list(map(id, model.parameters()))
    assert (seen.ran_backward, seen.changed_rates) == (False, False)


def test_warm_ups_that_overlap_leave_pytorch_as_it_was():
    first_in, second_in, first_out = (threading.Event() for _ in range(3))
    stock = nn.Module.__call__, torch.autograd.backward

    def watched(may_start, has_started, may_end):
        state, model = StepState(), nn.Linear(2, 2)
        assert may_start is None or may_start.wait(PATIENCE)
        with state.watching() as seen:
            has_started.set()
            assert may_end.wait(PATIENCE)
            training_step(model)
        first_out.set()
        return seen.ran_backward, set(state.parameters) == set(model.parameters())

    outcomes = together(
        lambda: watched(None, first_in, second_in), lambda: watched(first_in, second_in, first_out)
    )
    assert outcomes == [(True, True)] * 2
    assert (nn.Module.__call__, torch.autograd.backward) == stock


def test_a_wait_for_the_device_comes_after_another_thread_s_capture(monkeypatch):
    turns, order, is_held_up = threads.Turns(), [], threading.Event()
    wait, sleep = turns.between_captures(lambda: order.append("wait")), turns._changed.wait
    monkeypatch.setattr(turns._changed, "wait", lambda time: (is_held_up.set(), sleep(time)))
    with ThreadPoolExecutor(1) as pool, turns.capture():
        pool.submit(wait)
        assert is_held_up.wait(PATIENCE)
        with pytest.raises(RuntimeError, match="waits for the whole GPU"):
            wait()
        order.append("capture")
    assert order == ["capture", "wait"]


def decoder(device, seed=0):
    model = tiny_models.model("qwen3-4b", device, seed=seed, initializer_range=0.1).eval()
    model.generation_config.eos_token_id = None
    return model


def generate(model, batch=2, **options):
    ids = tiny_models.tokens(batch, 5, model.device)
    return model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=8, **options)


def test_another_thread_calls_a_model_in_the_middle_of_its_step(device):
    model, rows, found = decoder(device), Rows(), []
    ids = tiny_models.tokens(device=device)
    with warpfit.disabled():
        tokens, logits = generate(model), model(ids).logits

    def interrupt(name, kernel, values):
        if name == "attend" and not found:
            found.append(elsewhere(lambda: model(ids).logits))
        kernel(*values)

    with spying(interrupt):
        assert torch.equal(generate(model), tokens)
    assert rows.replaced("generate()")
    assert_near(found, [logits], 1e-4)


@pytest.mark.gpu
def test_another_thread_draws_and_reads_during_a_capture():
    def theirs():
        return torch.rand(4, device=GPU).tolist(), torch.cuda.get_sync_debug_mode()

    torch.manual_seed(0)
    expected = [theirs() for _ in range(3)]
    torch.manual_seed(0)
    x, recorder = torch.ones(4, device=GPU), Recorder(GPU)
    with ThreadPoolExecutor(1) as pool:
        before = pool.submit(theirs).result()
        replay, (y, during) = recorder.record(lambda: (x * 2, pool.submit(theirs).result()))
        x.fill_(3)
        replay()
    assert [before, during, theirs()] == expected
    assert y.tolist() == [6] * 4


@pytest.mark.gpu
def test_captures_overlap_while_a_third_thread_waits_for_the_device():
    inside = threading.Barrier(3, timeout=PATIENCE)

    def capture(factor):
        x = torch.ones(4, device=GPU)
        replay, (y, _) = Recorder(GPU).record(lambda: (x * factor, inside.wait()))
        replay()
        return y.tolist()

    def wait():
        inside.wait()
        torch.cuda.synchronize()

    assert together(lambda: capture(2), lambda: capture(3), wait) == [[2] * 4, [3] * 4, None]
    assert torch.rand(1, device=GPU).item() < 1


@pytest.mark.gpu
@pytest.mark.parametrize("fault", ["item", "synchronize", "draw", "fork"])
def test_a_capture_that_fails_in_company_leaves_the_recorder_usable(fault):
    x, side = torch.ones(4, device=GPU), torch.cuda.Stream(GPU)

    def fork():
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            y = x * 2
        torch.cuda.current_stream().wait_stream(side)
        return y

    faults = SimpleNamespace(
        item=lambda: x.sum().item(),
        synchronize=torch.cuda.synchronize,
        draw=lambda: torch.rand_like(x),
        fork=fork,
    )
    with company():
        recorder = Recorder(GPU)
        with pytest.raises((RuntimeError, Declined)):
            recorder.record(getattr(faults, fault), may_fork=True)
        replay, y = recorder.record(lambda: x + 1, may_fork=True)
        replay()
        assert y.tolist() == [2] * 4
        assert torch.rand(1, device=GPU).item() < 1


@pytest.mark.gpu
def test_threads_generate_and_sample_at_once():
    """Each new batch size is a new capture. Only one thread draws, so its draws are known."""
    models, batches = [decoder(GPU, seed) for seed in range(3)], (1, 2, 3, 1, 2, 3)

    def greedy(model):
        return [generate(model, batch).tolist() for batch in batches]

    def sampled():
        torch.manual_seed(0)
        found = []
        for batch in batches:
            found.append(generate(models[2], batch, do_sample=True).tolist())
            for _ in range(50):
                found.append(torch.rand((), device=GPU).item())
                torch.cuda.synchronize()
        return found

    jobs = lambda: greedy(models[0]), lambda: greedy(models[1]), sampled
    expected, rows = [job() for job in jobs], Rows()
    with warpfit.disabled():
        assert jobs[0]() == expected[0]
    before = warpfit.stats()["graph_replays"]
    assert together(*jobs) == expected
    assert not rows.left("generate()")
    assert warpfit.stats()["graph_replays"] > before


@pytest.mark.gpu
def test_layers_are_captured_in_company():
    def run(model):
        for seed in range(6):
            ids = tiny_models.tokens(device=GPU, seed=seed)
            model(input_ids=ids, labels=ids, use_cache=False).loss.backward()

    rows = Rows()
    with company():
        assert_like_stock(tiny_models.model("qwen3-4b", GPU), run)
    assert rows.replaced("Qwen3DecoderLayer")["captured as CUDA Graphs"] == 2


@pytest.mark.gpu
def test_a_graphed_step_is_replayed_in_company():
    def job(wrap, model):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

        @wrap
        def step(x):
            model(x).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()

        for size in range(5):
            step(torch.full((3, 4), size / 4, device=GPU))
        return model.state_dict()

    model, before = nn.Linear(4, 4, device=GPU), warpfit.stats()["graph_replays"]
    ours = elsewhere(lambda: job(warpfit.graphed, copy.deepcopy(model)))
    assert warpfit.stats()["graph_replays"] - before == 3
    assert_near(ours, job(lambda step: step, model), 1e-5)
