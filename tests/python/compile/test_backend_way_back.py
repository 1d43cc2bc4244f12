"""When a kernel, a trace or one of PyTorch's private names fails, the job goes on as stock."""

import dataclasses
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from against_eager import assert_same, observe
from fusion_checks import check, watching
from kernel_spy import spying
from test_backend_models import Layer

import warpfit
from warpfit._codegen import kernels, sources
from warpfit._compat import fast_paths
from warpfit._compile.dynamo import backend
from warpfit._core import ledger


@pytest.fixture(autouse=True)
def _afresh(monkeypatch):
    torch._dynamo.reset()
    monkeypatch.setattr(ledger, "_warned", set())


def _warnings_of_calls(function, calls):
    """Holds each call to eager's, and gives the messages of warpfit's warnings."""
    compiled = torch.compile(function, backend="warpfit")
    with pytest.warns(RuntimeWarning, match="runs as stock") as caught:  # noqa: PT031
        for make in calls:
            seen = []
            for each in (compiled, function):
                torch.manual_seed(0)
                seen.append(observe(each, make()))
            assert_same(*seen)
    return [str(each.message) for each in caught if "warpfit" in str(each.message)]


@pytest.mark.parametrize(("op", "is_backward"), [("sin", False), ("cos", True)])
def test_a_kernel_that_does_not_compile_leaves_its_pass_to_stock(
    op, is_backward, device, monkeypatch, launches
):
    write = kernels.write

    def broken(nest):
        source = write(nest)
        return dataclasses.replace(source, text=source.text + "nonsense" * (op in source.ops))

    def make():
        return [torch.randn(3, device=device, requires_grad=True), torch.zeros(3, device=device)]

    monkeypatch.setattr(kernels, "write", broken)
    (warning,) = _warnings_of_calls(lambda x, count: x.sin() + count.add_(1.25), [make] * 3)
    assert (", backward" in warning) == is_backward
    assert launches() >= 3  # The other pass keeps its kernel.


def test_a_variant_that_fails_at_a_later_call_leaves_both_passes_to_stock(device, monkeypatch):
    open_source = sources.Source.open

    def only_aligned(source):
        def launch(*args):
            if any(x.data_ptr() % 16 for x in args if isinstance(x, torch.Tensor)):
                raise warpfit.Error("the narrow variant does not load")
            return open_source(source)(*args)

        return launch

    def from_element(start):
        return lambda: [torch.randn(9, device=device)[start : start + 8].detach().requires_grad_()]

    monkeypatch.setattr(sources.Source, "open", only_aligned)
    assert len(_warnings_of_calls(lambda x: x.sin(), map(from_element, (0, 0, 1, 1, 0)))) == 1
    rows = [each for each in ledger.entries() if each.detail == "the narrow variant does not load"]
    assert [(row.subject.endswith("backward"), row.calls) for row in rows] == [
        (False, 3),
        (True, 3),
    ]


@pytest.mark.parametrize("broken", ["glu", "glu_backward"])
def test_a_written_kernel_that_fails_leaves_its_pass_to_the_references(broken, device):
    def launch(name, kernel, values):
        if name == broken:
            raise warpfit.Error(f"{name} does not compile")
        kernel(*values)

    def make():
        x = torch.randn(2, 5, 16, device=device, requires_grad=True)
        return [x, torch.randn(1, 5, 8, device=device)]

    with spying(launch):
        (warning,) = _warnings_of_calls(Layer().to(device), [make] * 2)
    assert f"{broken} does not compile" in warning


def test_a_release_whose_tracer_takes_other_arguments_runs_as_stock(device, monkeypatch):
    monkeypatch.setattr(backend, "aot_module_simplified", lambda module, inputs: None)
    calls = [lambda: [torch.randn(3, device=device, requires_grad=True)]] * 2
    (warning,) = _warnings_of_calls(lambda x: x.sin() * 2, calls)
    assert "tracing it raised TypeError" in warning


@pytest.mark.parametrize("stand_in", [None, lambda *args: torch.zeros(2, 2)], ids=["gone", "wrong"])
def test_a_private_shortcut_is_used_only_if_it_behaves(stand_in, monkeypatch):
    name = "_dynamo.guards._reinterpret_tensor"
    assert fast_paths._private(name, fast_paths._views) is fast_paths.view
    monkeypatch.setattr(torch._C._dynamo.guards, "_reinterpret_tensor", stand_in)
    assert fast_paths._private(name, fast_paths._views) is None


def test_programs_need_no_private_shortcut(device, monkeypatch):
    monkeypatch.setattr(fast_paths, "view", fast_paths.alias)
    x = torch.randn(4, 6, device=device)
    assert check(lambda x: (x.sin().t()[1:].sort().values * 2)[:, 1], x, left=None).launches


def test_threads_may_share_a_compiled_function(device):
    xs = [torch.randn(5, 9, device=device, requires_grad=True) for _ in range(4)]
    with watching() as programs:
        compiled = torch.compile(lambda x: x.softmax(1).square().sum(), backend="warpfit")
        compiled(xs.pop()).backward()  # PyTorch's own compiling of this pass allows no threads.
        with ThreadPoolExecutor(len(xs)) as pool:
            list(pool.map(lambda x: compiled(x).backward(), xs))
    for x in xs:
        torch.testing.assert_close(x.grad, torch.autograd.grad(x.softmax(1).square().sum(), x)[0])
    assert len(programs.launches) >= 2
    assert programs.left == []


@pytest.mark.gpu
def test_another_thread_reads_back_and_draws_while_a_model_is_compiled_and_captured(device):
    done, draws = threading.Event(), []

    def bystander():
        while not done.is_set():
            draws.append(torch.rand((), device=device).item())

    model, x = Layer().to(device), torch.randn(2, 5, 16, device=device)
    angles, before = torch.randn(1, 5, 8, device=device), warpfit.stats()["graph_replays"]
    with ThreadPoolExecutor(1) as pool, watching(), torch.no_grad():
        other, compiled = pool.submit(bystander), torch.compile(model, backend="warpfit")
        try:
            for _ in range(10):
                torch.testing.assert_close(compiled(x, angles), model(x, angles))
        finally:
            done.set()
        other.result()
    assert draws
    assert warpfit.stats()["graph_replays"] > before
