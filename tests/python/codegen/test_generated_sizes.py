"""What goes wrong only at large sizes, or at sizes and numbers that vary."""

import pytest
import torch
from fusion_checks import check, compare, on_gpu_configurations, watching
from torch.nn import functional as F


def test_an_index_may_outgrow_32_bits_where_no_tensor_does(device):
    x = torch.randn(1, 1, 100_003, device=device)
    with watching() as programs:
        y = torch.compile(F.adaptive_avg_pool1d, backend="warpfit")(x, 30_011)
    starts = torch.arange(30_011, device=device) * 100_003 // 30_011
    ends = -(-torch.arange(1, 30_012, device=device) * 100_003 // 30_011)
    sums = F.pad(x.flatten().double().cumsum(0), (1, 0))
    torch.testing.assert_close(y.flatten(), ((sums[ends] - sums[starts]) / (ends - starts)).float())
    assert len(programs.launches) == 1


@pytest.mark.slow
def test_a_position_past_2_to_the_31(device):
    rows, columns = torch.zeros(2**16 + 1, 1, device=device), torch.zeros(2**15, device=device)
    rows[-1], columns[5] = 1, 1
    with watching():
        found = torch.compile(lambda a, b: (a + b).argmax(), backend="warpfit")(rows, columns)
    assert found == 2**31 + 5


def test_long_sums_keep_their_digits(device):
    def function(x):
        return x.mean(), x.var(), x.logsumexp(0)

    x = torch.rand(2**22 + 1, device=device)
    with watching() as programs:
        found = torch.compile(function, backend="warpfit")(x)
    exact = [each.float() for each in function(x.double())]
    torch.testing.assert_close(found, exact, rtol=1e-6, atol=0)
    assert programs.launches


def test_an_integer_argument_may_grow_and_change_its_sign(device):
    def function(x, n):
        return x + n, x * n * n, x > n

    x = torch.arange(5, device=device)
    with watching() as programs:
        compiled = torch.compile(function, backend="warpfit", dynamic=True)
        for n in (3, 0, -4, 2**31, -(2**31) - 9):
            torch.testing.assert_close(compiled(x, n), function(x, n))
    assert (len(programs), programs.left) == (1, [])


def test_the_order_of_a_norm_may_vary(device):
    x = torch.randn(3, 4, device=device)
    with watching():
        compiled = torch.compile(torch.linalg.vector_norm, backend="warpfit", dynamic=True)
        for order in (6, 3):
            torch.testing.assert_close(compiled(x, order), torch.linalg.vector_norm(x, order))


def test_a_length_that_varies_but_is_1_broadcasts(device):
    def function(x):
        return x[:, 1::2] + x

    with watching() as programs:
        compiled = torch.compile(function, backend="warpfit", dynamic=True)
        for shape in ((4, 3), (5, 3), (5, 2)):
            compare(function, compiled, [torch.randn(shape, device=device)])
    assert programs.launches


def test_a_tensor_that_is_negated_only_by_a_flag():
    x = torch.randn(4, dtype=torch.complex64).conj().imag
    with watching():
        torch.testing.assert_close(torch.compile(lambda x: x + 1, backend="warpfit")(x), x + 1)


def test_varying_strides_count_among_a_templates_arguments(device):
    def function(*parts):
        return sum(parts)

    parts = [torch.randn(3, 20 + i, 40 + i, device=device)[:, :4, :5] for i in range(11)]
    with watching() as programs:
        found = torch.compile(function, backend="warpfit", dynamic=True)(*parts)
    torch.testing.assert_close(found, function(*parts))
    assert len(programs.launches) > 1


@pytest.mark.parametrize("shape", [(9, 24), (130, 64), (700, 12), (2100, 16)], ids=str)
def test_totals_of_every_size_merge_across_rows_in_one_kernel(shape, device):
    def function(x):
        return *torch.var_mean(x, 0), x.sum(0), x.argmax(0), x.logsumexp(0)

    with on_gpu_configurations(arch="sm_80"):
        programs = check(function, torch.randn(shape, device=device).bfloat16())
    assert programs.launches[0].source.text.count("team.merged(") == 4
