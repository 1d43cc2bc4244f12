"""`torch.compile(backend="warpfit")` as a user meets it."""

import configparser
import os
import subprocess
import sys
from pathlib import Path
from unittest.mock import Mock

import pytest
import tomllib
import torch
from fusion_checks import check, compare, on_gpu_configurations, twins_of, watching
from torch import nn
from torch.nn import functional as F

import warpfit
from warpfit._compat import fast_paths

ROOT = Path(__file__).parents[3]


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.linear, self.norm = nn.Linear(16, 16), nn.LayerNorm(16)

    def forward(self, x):
        y = self.norm(x + F.gelu(self.linear(x)))
        return (y @ y.transpose(1, 2) / y.shape[1] ** 0.5).softmax(-1) @ y[:, :, 2:], y[:, 1:].mean(
            1
        )


def test_the_checkout_declares_the_entry_points_of_the_package():
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["entry-points"]
    found = configparser.ConfigParser()
    found.read(ROOT / "python/warpfit_checkout.dist-info/entry_points.txt")
    assert {group: dict(found[group]) for group in found.sections()} == declared


def test_it_trains_with_no_import_of_warpfit_and_no_triton(device):
    script = f"""
import sys
sys.modules["triton"] = None
import torch
x = torch.randn(5, 9, device="{device}", requires_grad=True)
torch.compile(lambda x: x.sin().softmax(1)[:, 0].sum(), backend="warpfit")(x).backward()
torch.testing.assert_close(x.grad, torch.autograd.grad(x.sin().softmax(1)[:, 0].sum(), x)[0])
print(sys.modules["warpfit"].stats()["launches"] >= 2, sys.modules["warpfit"].stats()["fallbacks"])
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout.split() == ["True", "0"], done.stderr


@pytest.mark.parametrize("backward", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_new_batches_and_lengths_compile_nothing(backward, device):
    model = Block().to(device)
    twins = twins_of(model)
    with watching() as programs:
        compiled = torch.compile(model, backend="warpfit", dynamic=True)
        for turn, shape in enumerate([(3, 5, 16), (4, 7, 16), (9, 33, 16), (2, 3, 16)]):
            compare(model, compiled, [torch.randn(shape, device=device)], backward, twins)
            if turn == 0:
                compiles = warpfit.stats()["compiles"]
    assert (len(programs), programs.left) == (1 + backward, [])
    assert warpfit.stats()["compiles"] == compiles


def test_few_long_rows_are_shared_among_blocks(device):
    def function(x):
        return (
            F.batch_norm(x, None, None, training=True),
            x.flatten().softmax(0),
            x.flatten(1).max(0),
        )

    with on_gpu_configurations():
        programs = check(function, torch.randn(1040, 2, 33, device=device))
    assert ["PARTS" in each.source.text for each in programs.launches] == [True] * 3


def test_few_long_columns_are_shared_among_blocks(device):
    def function(x):
        return F.batch_norm(x, None, None, training=True), x.argmax(0)

    with on_gpu_configurations():
        programs = check(function, torch.randn(2200, 36, device=device))
    assert ["PARTS" in each.source.text for each in programs.launches] == [True]


@pytest.mark.parametrize("columns", [44, 37, 10])
def test_transposes_into_rows_that_start_within_a_sector(columns, device):
    x = torch.randn(3, columns, 21, device=device)
    with on_gpu_configurations(arch="sm_90"):
        programs = check(lambda x: x.sin().mT.contiguous(), x)
    assert ") % 8;" in programs.launches[0].source.text


def test_arguments_that_are_changed_or_returned_behave_as_in_stock(device):
    def function(x, y):
        x.mul_(2)
        y[0] += x.sum(0)
        return x[1], y.t(), (x + 1).view(-1)

    x, y = torch.randn(2, 3, 4, device=device)
    ours, theirs = (x.clone(), y.clone()), (x.clone(), y.clone())
    with watching():
        results = torch.compile(function, backend="warpfit")(*ours)
    torch.testing.assert_close((results, ours), (function(*theirs), theirs))
    assert results[0].data_ptr() == ours[0][1].data_ptr()


def test_views_at_any_offset_and_step_are_read_in_place(device):
    whole = torch.randn(1000, device=device)
    views = whole[1:97].view(8, 12), whole[:192].view(8, 24)[:, ::2], whole[3:15].expand(8, 12)
    with watching() as programs, on_gpu_configurations():
        y = torch.compile(lambda a, b, c: a * b + c, backend="warpfit")(*views)
    torch.testing.assert_close(y, views[0] * views[1] + views[2])
    assert (len(programs.launches), programs.calls) == (1, [])


def test_uncovered_ops_run_in_pytorch_and_are_counted(device, capsys):
    def partly_covered(x):
        return (x.sin().logcumsumexp(1) * 2).double().exp(), x[:0] + 1

    before = warpfit.stats()["fallbacks"]
    left = ["aten.logcumsumexp", "aten._to_copy", "aten.exp", "aten.slice", "aten.add"]
    check(partly_covered, torch.randn(3, 5, device=device), left=left)
    assert warpfit.stats()["fallbacks"] == before + len(left)
    warpfit.report()
    report = " ".join(capsys.readouterr().out.split())
    assert "partly_covered (torch.compile) warpfit 2 generated kernels 1" in report
    assert "aten.logcumsumexp stock no rule covers it" in report
    assert "aten.exp stock kernels do not take float64" in report


def test_the_report_names_a_sequential_by_its_class(device, capsys):
    model = nn.Sequential(nn.Tanh(), nn.Softmax(1))
    torch.compile(model, backend="warpfit")(torch.randn(3, 5, device=device))
    warpfit.report()
    assert "Sequential (torch.compile)" in capsys.readouterr().out


def test_dropout_draws_what_stock_draws(device):
    def function(x):
        return F.dropout(x.relu(), 0.5) + torch.rand_like(x)

    x, results = torch.randn(4, 8, device=device), []
    for each in (function, torch.compile(function, backend="warpfit")):
        torch.manual_seed(3)
        results.append(each(x))
    torch.testing.assert_close(*results)


def test_autocast_gives_stocks_dtypes(device):
    model, x = Block().to(device), torch.randn(2, 6, 16, device=device)
    with watching() as programs, torch.autocast(device.type, torch.bfloat16), torch.no_grad():
        torch.testing.assert_close(
            torch.compile(model, backend="warpfit")(x), model(x), atol=0.06, rtol=0.03
        )
    assert programs.launches


def test_a_first_call_that_runs_out_of_memory_can_be_repeated(device, monkeypatch, launches):
    compiled, x = torch.compile(lambda x: x * 7, backend="warpfit"), torch.ones(2, device=device)
    with monkeypatch.context() as patch:
        patch.setattr(fast_paths, "allocator", lambda _: Mock(side_effect=torch.OutOfMemoryError))
        with pytest.raises(torch.OutOfMemoryError):
            compiled(x)
    assert (compiled(x).tolist(), launches()) == ([7, 7], 1)


def test_it_launches_nothing_while_disabled(device, launches):
    compiled, x = (
        torch.compile(lambda x: x * 3 + 1, backend="warpfit"),
        torch.ones(2, device=device),
    )
    with warpfit.disabled():
        assert (compiled(x).tolist(), launches()) == ([4, 4], 0)
    assert (compiled(x).tolist(), launches()) == ([4, 4], 1)


def test_an_option_is_refused_by_name():
    with pytest.raises(Exception, match="has no options, but got max_autotune"):
        torch.compile(lambda x: -x, backend="warpfit", options={"max_autotune": 1})(torch.ones(1))


def test_it_needs_no_writable_cache(device, monkeypatch):
    monkeypatch.setenv("WARPFIT_CACHE", os.path.join(os.devnull, "cache"))
    assert check(lambda x: x * 5 - 2, torch.randn(7, device=device)).launches
