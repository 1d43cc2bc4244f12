"""Every row of the table, in every dtype, on this machine's device."""

import pytest
import torch
from op_cases import CASES, DTYPES, Make, checker


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("case", CASES, ids=str)
def test_is_as_accurate_as_stock(case, dtype, device, launches):
    checker(case, dtype, device)()
    assert launches() > 0


@pytest.mark.parametrize("case", [case for case in CASES if case.sweep], ids=str)
def test_gives_the_same_bits_without_autograd(case, device, launches):
    inputs = case.inputs(Make(torch.bfloat16, device))
    with torch.no_grad():
        bare = case.ours(*inputs)
    assert launches() > 0
    torch.testing.assert_close(bare, case.ours(*inputs), rtol=0, atol=0)
