"""Elementwise kernels that take their inputs through shared memory."""

import pytest
import torch
from fusion_checks import check, on_gpu_configurations
from torch.nn import functional as F

from warpfit._codegen import kernels, staging


@pytest.fixture(autouse=True)
def _stages_any_size(monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr(staging, "FEWEST_ELEMENTS", 0)
    monkeypatch.setattr(kernels, "_FEWEST_TUNED", 0)


def stages_in(programs):
    return [each.source.text.count("__shared__") for each in programs.launches]


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        ((2, 64, 12, 11), torch.float32),
        ((2, 67, 9, 15), torch.float32),
        ((1, 136, 8, 18), torch.bfloat16),
        ((2, 66, 10, 14), torch.float16),
    ],
    ids=str,
)
def test_images_go_to_channels_last_and_back(shape, dtype, device):
    def function(x, last, bias):
        there = x.relu().contiguous(memory_format=torch.channels_last)
        return there, (last + bias).contiguous()

    x, last = torch.randn(2, *shape, device=device, dtype=dtype)
    last = last.contiguous(memory_format=torch.channels_last)
    with on_gpu_configurations(every=True, arch="sm_90") as ran:
        programs = check(function, x.clone(), last, torch.randn_like(x[0, :, :1, :1]))
    assert stages_in(programs) == [1, 1]
    assert len(ran) > 2


def test_two_inputs_of_other_widths_and_a_misaligned_one_are_staged(device):
    def function(dense, wide, narrow):
        return (dense + wide.t() * narrow.t()).bfloat16()

    wide = torch.randn(1 + 136 * 72, device=device)[1:].view(136, 72)
    inputs = torch.randn(72, 136, device=device), wide, torch.randn_like(wide).bfloat16()
    with on_gpu_configurations(every=True, arch="sm_75"):
        assert stages_in(check(function, *inputs)) == [2]
    assert stages_in(check(function, *inputs)) == [2]


def test_a_staged_kernel_follows_its_sizes(device):
    compiled = torch.compile(lambda x: x.mT.contiguous() * 2, backend="warpfit", dynamic=True)
    first = torch.randn(3, 70, 130, device=device)
    assert stages_in(check(lambda x: x.mT.contiguous() * 2, first, dynamic=True)) == [1]
    for x in (first, torch.randn(2, 5, 3, device=device), torch.randn(2, 129, 33, device=device)):
        assert torch.equal(compiled(x), x.mT * 2)


def test_a_padded_input_is_not_staged(device):
    def function(dense, x):
        return dense + F.pad(x.t(), (2, 2))

    inputs = torch.randn(64, 132, device=device), torch.randn(128, 64, device=device)
    with on_gpu_configurations():
        assert not any(stages_in(check(function, *inputs)))
