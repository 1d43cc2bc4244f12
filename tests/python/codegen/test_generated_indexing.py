"""Ops that take positions from a tensor, and scans."""

import threading

import pytest
import torch
from fusion_checks import check, on_gpu_configurations, watching
from torch.nn import functional as F

from warpfit._codegen.sources import Source


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def test_look_ups_join_the_kernel_that_reads_them(device):
    def function(table, keys):
        rows = F.embedding(keys, table) + table[keys - 5] + table.index_select(0, keys[0].int())
        return F.layer_norm(rows + table.gather(0, keys[0, :, None].expand(3, 8)), [8])

    table, keys = torch.randn(5, 8, device=device), torch.randint(5, (2, 3), device=device)
    with on_gpu_configurations(arch="sm_90"):
        programs = check(function, table, keys)
    assert (len(programs.launches), programs.calls) == (1, [])


def test_several_look_ups_in_one_read_give_the_same_text_every_time(device):
    """Another text would miss the cache, which is an error in the `frozen` mode."""
    x, keys = torch.randn(4, 5, 6, 7, device=device), torch.randint(4, (4, 3), device=device)
    runs = [check(lambda x, *keys: x[keys], x, *map(torch.clone, keys)) for _ in range(4)]
    assert len({launch.source.text for each in runs for launch in each.launches}) == 1


def test_a_loss_stores_no_log_probabilities(device):
    logits, labels = torch.randn(9, 40, device=device), torch.randint(40, (9,), device=device)
    programs = check(F.cross_entropy, logits, labels)
    assert max(each.extent for launch in programs.launches for each in launch.writes) == 9


def test_compiling_side_by_side_leaves_the_checks_of_indices_off(device, monkeypatch):
    """A kernel's scratch results must not become another's indices, which would end CUDA."""
    monkeypatch.setattr("warpfit._ir.running.COMPILED_AHEAD", (device.type,))
    monkeypatch.setattr("warpfit._ir.running._MOST_THREADS", 1)
    has_read_zeros, stock = [], Source.open

    def spy(source):
        kernel = stock(source)

        def launch(*values):
            inputs = [x for x, p in zip(values, kernel.parameters(), strict=True) if p[1] == 0]
            has_read_zeros.append(not any(x.any() for x in inputs))
            kernel(*values)

        return kernel if threading.current_thread() is threading.main_thread() else launch

    def function(x, keys):
        return F.cross_entropy(x.exp().sum(0), keys)

    monkeypatch.setattr(Source, "open", spy)
    check(function, torch.randn(7, 9, 40, device=device), torch.randint(40, (9,), device=device))
    assert len(has_read_zeros) > 1
    assert all(has_read_zeros)


def test_the_gradients_of_a_loss_and_of_a_maximum(device):
    def function(logits, labels):
        weights = torch.arange(1.0, 6.0, device=device).to(logits)
        return F.cross_entropy(logits, labels, weights, ignore_index=2), logits.max(1).values

    labels = torch.randint(5, (4, 3), device=device)
    check(function, torch.randn(4, 5, 3, device=device), labels, backward=True)


@pytest.mark.parametrize("stray", [-1, 5])
def test_a_position_out_of_range_is_an_error_at_every_call(stray):
    """On the CPU, since on a GPU it ends CUDA for the process, as it does in stock."""
    table, good, bad = torch.randn(5, 8), torch.tensor([0, 4]), torch.tensor([0, stray])
    with watching() as programs:
        compiled = torch.compile(lambda keys: F.embedding(keys, table) * 2, backend="warpfit")
        with pytest.raises(IndexError):
            compiled(bad)
        assert torch.equal(compiled(good), table[good] * 2)
        with pytest.raises(IndexError):
            compiled(bad)
        assert torch.equal(compiled(good), table[good] * 2)
    assert len(programs.launches) == 1


SCANS = {
    "masked": (lambda x: (x * (x > 0)).cumsum(1) * 2, (5, 300)),
    "backwards": (lambda x: x.flip(1).cumsum(1).flip(1), (70, 7)),
    "across rows": (lambda x: (x * 0.1 + 1).cumprod(1), (3, 9, 44)),
    "twice, of integers": (lambda x: (x > 0).cumsum(1).cumsum(1) - 1, (3, 45)),
    "against the grain": (lambda x: x.t().flatten().cumsum(0), (6, 20)),
}


@pytest.mark.parametrize("name", SCANS)
def test_a_scan_and_the_ops_around_it_are_one_kernel(name, device):
    function, shape = SCANS[name]
    with on_gpu_configurations(arch="sm_90"):
        programs = check(function, torch.randn(shape, device=device))
    assert (len(programs.launches), programs.calls) == (1, [])


def test_a_scan_has_a_gradient_and_a_long_lone_one_is_left_to_pytorch(device):
    x = torch.randn(60, 50, device=device)
    check(lambda x: x.cumsum(0).cumsum(1) / x.abs().sum(1, True), x, backward=True)
    check(lambda x: x.flatten().cumsum(0), x, left=["aten.cumsum"])
