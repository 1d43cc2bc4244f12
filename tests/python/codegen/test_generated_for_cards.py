"""Each product's template has a configuration that fits each card, and compiles for it."""

import pytest
import torch
from fusion_checks import check
from torch.nn import functional as F

from warpfit import _native
from warpfit._codegen import convolutions, products, sources
from warpfit._core import runtime

T4, A100, RTX_4090, B200, RTX_5090 = "sm_75", "sm_80", "sm_89", "sm_100", "sm_120"


class _Compiling:
    """A runtime that compiles each call's default configuration for a card, and then runs it."""

    def __init__(self, arch):
        self._arch, self._runtime = arch, runtime.shared()
        self._compiler = _native.Runtime(nvrtc_dirs=runtime.nvrtc_folders())

    def generated(self, files):
        def call(*values):
            self._compiler.generated(files).compile(values, self._arch)
            self._runtime.generated(files)(*values)

        return call

    def __getattr__(self, name):
        return getattr(self._runtime, name)


def _products(a, images, filters):
    """They have the largest tile, and the most weights that a block keeps."""
    return (a @ a.t()).relu(), F.conv2d(images, filters).relu()


@pytest.mark.parametrize(
    ("arch", "dtype"),
    [
        *((T4, dtype) for dtype in (torch.float32, torch.bfloat16)),
        (RTX_4090, torch.float32),
        pytest.param(A100, torch.float16, marks=pytest.mark.slow),
        pytest.param(B200, torch.float32, marks=pytest.mark.slow),
        pytest.param(RTX_5090, torch.bfloat16, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_products_too_large_to_tune_fit_each_card(arch, dtype, device, monkeypatch):
    monkeypatch.setattr(products, "_FEWEST_TILES", 1)
    monkeypatch.setattr(convolutions, "_FEWEST_STRIPS", 1)
    monkeypatch.setattr(sources, "_MOST_TUNED_BYTES", 0)
    shapes = (72, 16), (1, 16, 9, 12), (16, 16, 8, 8)
    with runtime.replaced_by(_Compiling(arch)):
        programs = check(_products, *(torch.randn(x, device=device, dtype=dtype) for x in shapes))
    assert (len(programs.launches), programs.calls) == (2, [])
    texts = "".join(each.source.text for each in programs.launches)
    assert "TILE = SM >= 80 ? 128 : 64\n" in texts
    assert "CHANNELS = SM >= 80 ? 16 : 8\n" in texts
