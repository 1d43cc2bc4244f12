"""`warpfit.custom_op`: a user's template as an operator of PyTorch."""

import pytest
import torch
from manual import ROOT
from test_registered import PRODUCT

import warpfit
from warpfit._core.reference_file import load

EXAMPLES = ROOT / "examples"
MISH = load(EXAMPLES / "mish.py")

# Two results, an optional input, an integer scalar and an option.
SPLIT = """
#pragma warpfit in      x[n]: f32
#pragma warpfit in      bias[n]: f32 optional
#pragma warpfit out     grown[n]: f32
#pragma warpfit out     positive[n]: bool
#pragma warpfit scalar  shift: i32 = 0
#pragma warpfit option  NEGATE = 0
#pragma warpfit launch  grid(n) block(1)
__global__ void split(const float* x, const float* bias, float* grown, bool* positive, int shift) {
  const int i = blockIdx.x;
  grown[i] = expf((NEGATE ? -x[i] : x[i]) + (HAS_BIAS ? bias[i] : 0) + shift);
  positive[i] = x[i] > 0;
}
"""
SPLIT_BACKWARD = """
#pragma warpfit in      dgrown[n]: f32
#pragma warpfit in      grown[n]: f32
#pragma warpfit out     dx[n]: f32
#pragma warpfit option  NEGATE = 0
#pragma warpfit launch  grid(n) block(1)
__global__ void split_backward(const float* dgrown, const float* grown, float* dx) {
  dx[blockIdx.x] = (NEGATE ? -1 : 1) * dgrown[blockIdx.x] * grown[blockIdx.x];
}
"""


def split(x, bias=None, shift=1, NEGATE=False):
    return ((-x if NEGATE else x) + (0 if bias is None else bias) + shift).exp(), x > 0


@pytest.fixture
def saved(tmp_path):
    def save(source, name):
        (tmp_path / name).write_text(source)
        return tmp_path / name

    return save


@pytest.fixture(params=[None, EXAMPLES / "mish_backward.cu"], ids=["alone", "with backward"])
def mish(request):
    return warpfit.custom_op(EXAMPLES / "mish.cu", MISH, request.param), 1 + bool(request.param)


def both_passes(function, *inputs, **settings):
    y = function(*inputs, **settings)
    y = y if isinstance(y, torch.Tensor) else y[0]
    leaves = [x for x in inputs if isinstance(x, torch.Tensor) and x.requires_grad]
    return y, *torch.autograd.grad(y.sin().sum(), leaves)


def test_results_and_gradients(mish, device, launches):
    op, kernels = mish
    x = torch.randn(7, 5, device=device).t().requires_grad_()
    torch.testing.assert_close(both_passes(op, x, scale=1.5), both_passes(MISH, x, 1.5))
    assert launches() == kernels


def test_second_derivatives(mish, device):
    def curvature(function):
        (slope,) = torch.autograd.grad(function(x, 2.0).sum(), x, create_graph=True)
        return torch.autograd.grad(slope.sum(), x)

    x = torch.randn(9, device=device, requires_grad=True)
    torch.testing.assert_close(curvature(mish[0]), curvature(MISH))


@pytest.mark.parametrize(
    "backend", ["aot_eager", "warpfit", pytest.param("inductor", marks=pytest.mark.slow)]
)
def test_under_torch_compile(backend, mish, device, monkeypatch):
    op, kernels = mish
    calls, call = [], warpfit.Template.__call__
    monkeypatch.setattr(
        warpfit.Template, "__call__", lambda *a, **k: calls.append(1) or call(*a, **k)
    )
    compiled = torch.compile(
        lambda x: op(x + 1, 1.5) * 2, backend=backend, fullgraph=True, dynamic=True
    )
    for rows in (3, 5):
        x = torch.randn(rows, 8, device=device, requires_grad=True)
        expected = both_passes(lambda x: MISH(x + 1, 1.5) * 2, x)
        torch.testing.assert_close(both_passes(compiled, x), expected, atol=1e-4, rtol=1e-4)
    assert len(calls) == 2 * kernels
    torch.compiler.reset()


def test_pytorchs_own_checks_of_an_operator(mish, device):
    x = torch.randn(3, 4, device=device, requires_grad=True)
    assert set(torch.library.opcheck(mish[0], (x, 1.5)).values()) == {"SUCCESS"}


@pytest.mark.gpu
def test_in_a_cuda_graph(mish):
    x, stream = torch.randn(64, device="cuda", requires_grad=True), torch.cuda.Stream()
    with torch.cuda.stream(stream):
        both_passes(mish[0], x, 1.5)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream):
        results = both_passes(mish[0], x, 1.5)
    x.detach().normal_()
    graph.replay()
    torch.testing.assert_close(results, both_passes(MISH, x.detach().requires_grad_(), 1.5))


@pytest.mark.parametrize(
    ("bias", "settings", "kernels"),
    [(None, {}, 2), (None, {"NEGATE": True, "shift": -2}, 2), ("fixed", {}, 2), ("trained", {}, 1)],
)
def test_the_references_defaults_and_a_saved_result(
    bias, settings, kernels, saved, device, launches
):
    op = warpfit.custom_op(saved(SPLIT, "a split.cu"), split, saved(SPLIT_BACKWARD, "back.cu"))
    x = torch.randn(6, device=device, requires_grad=True)
    inputs = [x, torch.rand_like(x).requires_grad_(bias == "trained")] if bias else [x]
    expected = both_passes(split, *inputs, **settings)
    torch.testing.assert_close(both_passes(op, *inputs, **settings), expected, atol=1e-4, rtol=1e-4)
    assert launches() == kernels
    assert torch.equal(op(x)[1], x > 0)


def test_a_reference_with_another_dtype_is_refused(device):
    op = warpfit.custom_op(EXAMPLES / "mish.cu", lambda x: x.double())
    with pytest.raises(warpfit.Error, match=r"gives .*float32.*, but its reference .*float64"):
        op(torch.ones(3, device=device))


def test_operands_that_pytorch_would_broadcast_are_refused(saved, device):
    op = warpfit.custom_op(saved(PRODUCT, "a.cu"), lambda a, b: a.relu() * b)
    a, b = torch.ones(3, 1, device=device), torch.arange(3.0, device=device)
    assert torch.equal(op(a, b[:, None]), b[:, None])
    with pytest.raises(warpfit.Error, match=r"n is \[3, 1\] in 'a' but \[1, 3\] in 'b'"):
        op(a, b[None])


@pytest.mark.parametrize(
    ("forward", "backward", "message"),
    [
        (SPLIT.replace("out     grown", "inout   grown"), None, "cannot change 'grown'"),
        (SPLIT.replace("shift: i32 = 0", "shift: i32").replace("shift", "by"), None, "named 'by'"),
        (SPLIT, SPLIT_BACKWARD.replace("dgrown", "upstream"), "'upstream' means nothing"),
        (SPLIT, SPLIT_BACKWARD.replace("dx", "gradient"), r"and write \(dx, dbias\)"),
    ],
)
def test_templates_that_do_not_fit(forward, backward, message, saved):
    with pytest.raises(warpfit.Error, match=message):
        warpfit.custom_op(saved(forward, "a.cu"), split, backward and saved(backward, "b.cu"))
