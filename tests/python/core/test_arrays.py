"""NumPy and CuPy arrays, in the ops and in a user's template."""

from pathlib import Path

import numpy as np
import pytest
import torch
from op_cases import CASES, Make

import warpfit
from warpfit import ops

SCALE = Path(__file__).parents[2] / "cpp" / "deploy" / "version-1" / "scale.cu"
ONE_OF_EACH = {case.op: case for case in reversed(CASES) if case.op in ops.__all__}


@pytest.fixture(params=["numpy", pytest.param("cupy", marks=pytest.mark.gpu)])
def library(request):
    module = pytest.importorskip(request.param)
    if obstacle := warpfit._core.runtime.unavailable(device_of(module)):
        pytest.skip(obstacle)
    return module


def device_of(library):
    return torch.device("cpu" if library is np else "cuda")


@pytest.mark.parametrize("name", ops.__all__)
def test_an_op_gives_arrays_what_it_gives_tensors(name, library, launches):
    case = ONE_OF_EACH[name]
    tensors = [
        x.detach() if torch.is_tensor(x) else x
        for x in case.inputs(Make(torch.float32, device_of(library)))
    ]
    results = case.ours(*(library.from_dlpack(x) if torch.is_tensor(x) else x for x in tensors))
    assert launches() > 0
    expected = case.ours(*tensors)
    pairs = (
        zip(results, expected, strict=True) if type(expected) is tuple else [(results, expected)]
    )
    for array, tensor in pairs:
        assert type(array) is library.ndarray
        torch.testing.assert_close(torch.from_dlpack(array), tensor, rtol=0, atol=0)


def test_reversed_and_broadcast_arrays_are_taken(library):
    x = library.arange(24, dtype="float32").reshape(3, 8)
    scale = warpfit.Template(SCALE)
    for view in x[::-1, ::-1], x.T, library.broadcast_to(x[0], (3, 8)):
        swapped = library.concatenate(
            [-view[:, view.shape[1] // 2 :], view[:, : view.shape[1] // 2]], 1
        )
        assert (ops.rotate_half(view) == swapped).all()
        result = scale(view, 3.0)
        assert type(result) is library.ndarray
        assert (result == 3 * view).all()


def test_a_template_writes_into_a_given_array(library):
    x, y = library.ones(5, "float32"), library.zeros(5, "float32")
    assert warpfit.Template(SCALE)(x, y=y) is y
    assert y.tolist() == [2] * 5


def test_a_wrong_array_is_refused_with_the_cause(library):
    x = library.ones((2, 8), "float32")
    with pytest.raises(ValueError, match="argument 'x' is f64"):
        ops.silu(x.astype("float64"))
    with pytest.raises(TypeError, match="tensors or arrays"):
        ops.rms_norm(x, torch.ones(8))


@pytest.mark.gpu
def test_work_follows_cupys_current_stream():
    cupy = pytest.importorskip("cupy")
    scale = warpfit.Template(SCALE)
    with cupy.cuda.Stream(non_blocking=True):
        for _ in range(2):  # The first round waits for its compiles, which would hide a race.
            x = cupy.zeros((4096, 4096), "float32")
            for _ in range(200):
                x += 1
            assert float(ops.rotate_half(x)[-1, -1]) == 200
            for _ in range(200):
                x += 1
            assert float(scale(x)[-1, -1]) == 800
