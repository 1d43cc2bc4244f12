"""Attention in f32 on tensor cores, with its epilogue."""

import pytest
import torch
from fusion_checks import assert_accurate, on_gpu_configurations, watching
from torch.nn import functional as F

from warpfit._codegen import autotune
from warpfit._compat import cards

# A GPU's SDPA comes to this op, which a CPU can only trace.
EFFICIENT = torch.ops.aten._scaled_dot_product_efficient_attention


@pytest.fixture(autouse=True)
def _on_ampere(monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr(cards, "of", lambda _: cards.of_capability((8, 0)))
    monkeypatch.setattr(autotune, "SMALL_WORK", 2**40)


def operands(device, tokens, keys, width, value_width=None, batch=1, heads=2):
    """They have tokens before heads, as projections give them."""
    shapes = (tokens, width), (keys, width), (keys, value_width or width)
    return [torch.randn(batch, n, heads, d, device=device).transpose(1, 2) for n, d in shapes]


def bias_for(q, k):
    """Its rows are aligned, as the library needs."""
    keys = k.shape[2]
    return torch.randn(len(q), 1, q.shape[2], keys + -keys % 8, device=q.device)[..., :keys]


def check(*calls, then=lambda y: y, every=False, dynamic=False, **options):
    """Each call has q, k, v and maybe a bias. Returns the programs."""

    def function(q, k, v, bias=None):
        bias = bias if bias is None else bias.expand(*q.shape[:3], -1)
        return then(EFFICIENT(q, k, v, bias, False, **options)[0])

    def stock(*args):
        return then(F.scaled_dot_product_attention(*args, **options))

    with watching() as programs, on_gpu_configurations(every=every, arch="sm_80"):
        compiled = torch.compile(function, backend="warpfit", dynamic=dynamic)
        for args in calls:
            assert_accurate([compiled(*args)], [stock(*args)], [stock(*(x.double() for x in args))])
    assert programs.calls == []
    assert "attention.run" in programs.launches[0].source.text
    return programs


@pytest.mark.parametrize(
    "sizes", [(70, 45, 64), (1, 33, 16), (17, 1, 128), (5, 9, 20, 44), (16, 32, 80, 4)], ids=str
)
def test_any_lengths_and_widths_have_the_accuracy_of_f32(sizes, device):
    check(operands(device, *sizes, batch=2), scale=0.3)


@pytest.mark.parametrize(("tokens", "keys"), [(150, 150), (40, 7), (7, 40)])
def test_a_causal_query_sees_the_keys_up_to_its_own_number(tokens, keys, device):
    check(operands(device, tokens, keys, 16, heads=1), is_causal=True, every=tokens == keys)


def test_a_bias_may_hide_some_keys_or_all(device):
    q, k, v = operands(device, 20, 70, 32, batch=2)
    bias = bias_for(q, k)
    bias[0, :, :, :40] = bias[1, :, 3] = -torch.inf
    check([q, k, v, bias])


def test_a_bias_may_be_a_constant(device):
    def function(q, k, v):
        return EFFICIENT(q, k, v, torch.tensor(0.5).to(q).expand(1, 2, 8, 8), False)[0]

    args = operands(device, 8, 8, 32)
    with watching() as programs, on_gpu_configurations():
        y = torch.compile(function, backend="warpfit")(*args)
    torch.testing.assert_close(y, F.scaled_dot_product_attention(*args))
    assert programs.calls == ["aten.full"]


def test_the_epilogue_joins_the_kernel(device):
    gate = torch.randn(1, 9, 2, 32, device=device)
    programs = check(operands(device, 9, 9, 32), then=lambda y: y.transpose(1, 2) * gate.sigmoid())
    assert len(programs.launches) == 1


def test_the_lengths_may_vary(device):
    calls = [operands(device, n, n + 3, 16, batch=b, heads=4) for b, n in ((2, 5), (3, 67))]
    for each in (x for call in calls for x in call):
        torch._dynamo.mark_static(each, 3)
    assert len(check(*calls, dynamic=True)) == 1


@pytest.mark.gpu
def test_a_row_of_the_lowest_bias_is_hidden_as_in_the_library(device):
    q, k, v = operands(device, 8, 8, 32)
    bias = bias_for(q, k)
    bias[..., 2, :] = torch.finfo(torch.float32).min
    with watching() as programs:
        y = torch.compile(F.scaled_dot_product_attention, backend="warpfit")(q, k, v, bias)
    torch.testing.assert_close(y, F.scaled_dot_product_attention(q, k, v, bias))
    assert programs.calls == []


@pytest.mark.gpu
@pytest.mark.parametrize("way", ["learns", "drops", "is wide", "has 16 bits"])
def test_the_library_keeps_the_rest(way, device):
    args = operands(device, 8, 8, 256 if way == "is wide" else 32)
    args = [x.half() if way == "has 16 bits" else x.requires_grad_(way == "learns") for x in args]
    with watching() as programs:
        attend = torch.compile(F.scaled_dot_product_attention, backend="warpfit")
        attend(*args, dropout_p=0.5 * (way == "drops"))
    assert ["attention" in each for each in programs.calls] == [True]
