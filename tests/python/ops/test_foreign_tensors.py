"""Tensors whose own library cannot lend their memory."""

import numpy as np
import pytest
import torch
from manual import ROOT

import warpfit


@pytest.mark.parametrize(
    "x",
    [torch.ones(4, device="meta"), torch.ones(4).to_sparse(), np.ones(4, ">f4")],
    ids=["meta", "sparse", "big-endian"],
)
def test_the_error_is_one_line_that_names_the_argument(x):
    axpy = warpfit.Template(ROOT / "examples" / "axpy.cu")
    with pytest.raises(TypeError, match=r"^argument 'x' has no memory that a kernel can use: .+$"):
        axpy(x, torch.ones(4), 2.0)
