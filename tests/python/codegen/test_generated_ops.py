"""Each covered op, forward and backward, through `torch.compile`."""

import math

import pytest
import torch
from fusion_checks import check, on_gpu_configurations, outcome, watching
from random_graphs import random_graph
from torch import nn
from torch.nn import functional as F

# One gradient of this graph is 0, from terms that cancel. In a single draw, stock may hit that.
_CANCELLING_SEED = 33


def randn(*shape, device, dtype=torch.float32):
    generator = torch.Generator().manual_seed(sum(shape))
    return torch.randn(shape, generator=generator).to(device, dtype)


def activations(x, y):
    return (
        *(F.relu(x), F.gelu(x), F.gelu(x, approximate="tanh"), F.silu(x), F.mish(x), F.selu(x)),
        *(F.celu(x, 0.7), F.softplus(x * 9, 2, 5), F.leaky_relu(x, 0.1), F.hardtanh(x, -0.3, 0.6)),
        *(F.hardswish(x * 3), F.hardsigmoid(x * 3), F.softsign(x), F.logsigmoid(x), x.tanh()),
        *(F.prelu(x, y[0, :, 0, 0]), F.threshold(x, 0.2, 3.0), F.glu(x, 1), x.sigmoid()),
    )


def arithmetic(x, y):
    size = x.abs() + 0.5
    return (
        *(x.add(y, alpha=2), 1 - x, 2 / size, x / (y.abs() + 1), size**y, 2**x, size**1.5, x**3),
        *(size**-2, size.sqrt(), size.log2(), x.expm1(), x.erf(), x.cos(), x.atan2(y), x.sign()),
        *(x.maximum(y), x.clamp(y, y + 1), x.lerp(y, 0.8), x.addcmul(y, x, value=3), x % 0.75),
        torch.min(x, torch.tensor(0.5)),
    )


def logic(x, y):
    steps = torch.arange(2, 2 + 3 * x.shape[-1], 3, device=x.device)
    whole = (x * 4).to(torch.int32)
    octets = (whole.abs() + 7).to(torch.uint8)
    return (
        *((x > y) & ~(x < 0) | (y == 0), torch.logical_xor(x > 0, y > 0), (x > 0) + (y > 0)),
        *(torch.where(x > 0, x, -math.inf), x.masked_fill(y < 0, 2), whole * 3 - steps, ~whole),
        *((whole * 50).to(torch.uint8) + 200, whole.abs() / 4, x.floor(), x.round(), x.tril(1)),
        *((x > 1).any(1), (x > -1).all(), (x > 0).sum(2), whole.amax(0), torch.ones_like(x)),
        *(whole // 3, whole % 3, octets.any(1), octets.all(), octets > -56, octets == 256 + 7),
    )


def reductions(x, y):
    return (
        *(x.sum(), x.mean((0, 2)), x.amax(1), x.amin((2, 3)), x.prod(1), x.var(-1), x.std(1)),
        *(*x.max(-1), *x.min(1, keepdim=True), x.argmax(), x.logsumexp(1), x.norm(dim=1)),
        *(x.norm(1, dim=-1), x.norm(3), *torch.var_mean(x, (0, 1), correction=0)),
    )


def softmaxes(x, y):
    return x.softmax(-1), (x + y).softmax(1), x.log_softmax(2), F.mse_loss(x, x.flip(0) * y)


def movement(x, y):
    changed = x * 2
    changed[:, 1::2] = y[:, :1]
    changed[1].add_(1)
    return (
        *(torch.cat([x, x.sin()[:, :3], y.expand_as(x)], 1), torch.stack([x, -x], -1), changed),
        *(F.pad(x, (1, 2, -1, 3), value=4), F.pad(x, (2, 1, 1, 0), "reflect"), x.roll(2, -1)),
        *(x.repeat(1, 2, 1, 2), x.transpose(1, 3).reshape(-1, 4) * 2, x.flip(1, 2)),
        *(sum(x.unbind(0)), math.prod(x.split(4, 1)), F.pixel_shuffle(x, 2)),
        *(x.unfold(2, 3, 2) * 2, x.diagonal(-1, 3, 1) * 2, torch.diag_embed(y)),
    )


def pools(x, y):
    return (
        *(*F.max_pool2d(x, 3, 2, 1, return_indices=True), F.max_pool2d(x, 2, 1, 0, 2)),
        *(F.max_pool3d(x, 3, 2, 1, ceil_mode=True), F.max_pool1d(x[0], 3, 2), F.avg_pool3d(x, 2)),
        *(F.avg_pool2d(x, 3, 2, 1, True, False), F.avg_pool2d(x, (2, 3), 2, 1, True, True)),
    )


def resampling(x, y):
    return (
        *(F.adaptive_avg_pool2d(x, (4, 3)), F.adaptive_max_pool2d(x, (3, 5))),
        *(F.adaptive_avg_pool3d(x, (2, 3, 5)), F.interpolate(x, scale_factor=2)),
        *(F.interpolate(x, (9, 7), mode="bilinear"), F.avg_pool3d(x, (8, 6, 5))),
    )


class Norms(nn.Module):
    def __init__(self):
        super().__init__()
        self.norms = nn.ModuleList(
            [
                *(nn.LayerNorm([6, 10]), nn.GroupNorm(2, 8), nn.BatchNorm2d(8)),
                *(
                    nn.BatchNorm2d(8).eval(),
                    nn.InstanceNorm2d(8, affine=True),
                    nn.RMSNorm(10, 1e-5),
                ),
            ]
        )
        for tensor in (*self.parameters(), self.norms[3].running_var, self.norms[3].running_mean):
            tensor.data.uniform_(0.5, 1.5)

    def forward(self, x, y):
        return [norm(x + y) for norm in self.norms]


# What the backward of each leaves to PyTorch.
GROUPS = {
    "activations": (activations, []),
    "arithmetic": (arithmetic, []),
    "reductions": (reductions, None),
    "softmaxes": (softmaxes, []),
    "movement": (movement, None),
    "pools": (pools, []),
    "norms": (Norms, []),
    "logic": (logic, []),
    "resampling": (resampling, None),
}


def _run(name, device, dtype=torch.float32, backward=False, **options):
    torch.manual_seed(0)
    function, left = GROUPS[name]
    function = function().to(device, dtype) if isinstance(function, type) else function
    x, y = (randn(*shape, device=device, dtype=dtype) for shape in [(3, 8, 6, 10), (1, 8, 1, 10)])
    programs = check(function, x, y, backward=backward, left=left if backward else (), **options)
    assert programs.launches


@pytest.mark.parametrize("name", ["reductions", "movement", "logic", "resampling"])
def test_forward(name, device):
    _run(name, device)


@pytest.mark.parametrize("name", ["activations", "arithmetic", "softmaxes", "pools", "norms"])
def test_backward(name, device):
    _run(name, device, backward=True)


@pytest.mark.slow
@pytest.mark.parametrize("name", GROUPS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_backward_in_every_gpu_configuration(name, dtype, device):
    if dtype != torch.float32 and name in ("pools", "resampling", "logic") and device.type == "cpu":
        pytest.skip("stock has no such kernels for the CPU")
    with on_gpu_configurations(every=True, arch="sm_90"):
        _run(name, device, dtype, backward=True)


def test_infinities_and_nans_go_where_they_do_in_stock(device):
    x = randn(6, 9, device=device)
    x[0, 3], x[1, 4], x[2], x[3, :5], x[4] = math.nan, math.inf, -math.inf, -math.inf, 2

    def function(x):
        return (
            *(x.softmax(1), x.log_softmax(1), x.logsumexp(1), x.amax(1), *x.min(1), x.argmax(1)),
            *(x.relu(), x.clamp(-1, 1), x.sigmoid(), F.mish(x), F.max_pool2d(x[None], 3)),
        )

    check(function, x)


def test_a_variance_does_not_cancel_beside_a_large_mean(device):
    x = randn(4, 3000, device=device) + 1000
    compiled = torch.compile(lambda x: x.var(1), backend="warpfit")
    torch.testing.assert_close(compiled(x).double(), x.double().var(1), rtol=1e-4, atol=0)


def test_sums_that_cancel_are_as_close_as_stocks_over_many_draws(device):
    """In any one draw, either order of summation may be five times as close as the other."""

    def function(a, b, c):
        return a.sum() + (0.7 * b).sum() - c.sum()

    draws = randn(300, 3, 8, 16, device=device)
    exact = torch.stack([function(*each) for each in draws.double()])
    with watching() as programs, on_gpu_configurations():
        ours, stock = (
            (torch.stack([run(*each) for each in draws]) - exact).abs().mean()
            for run in (torch.compile(function, backend="warpfit"), function)
        )
    assert programs.launches
    assert ours <= 1.25 * stock


@pytest.mark.parametrize("seed", range(6))
def test_random_graphs(seed, device):
    _check_random_graph(seed, device)


@pytest.mark.slow
def test_a_random_graph_whose_gradient_cancels_is_as_close_as_stocks_over_many_draws(device):
    function, inputs, _ = random_graph(_CANCELLING_SEED)
    generator, errors = torch.Generator().manual_seed(0), []
    with watching(), on_gpu_configurations():
        compiled = torch.compile(function, backend="warpfit")
        for _ in range(100):
            inputs = [torch.randn(x.shape, generator=generator).to(device) for x in inputs]
            *ours, cancelled = outcome(compiled, inputs, backward=True)
            *stock, stocks = outcome(function, inputs, backward=True)
            torch.testing.assert_close(ours, stock)
            errors.append([cancelled.abs().item(), stocks.abs().item()])
    own, allowed = torch.tensor(errors).mean(0)
    assert own <= 2 * allowed


@pytest.mark.slow
@pytest.mark.parametrize("seed", sorted({*range(6, 200)} - {_CANCELLING_SEED}))
def test_many_random_graphs(seed, device):
    _check_random_graph(seed, device)


def _check_random_graph(seed, device):
    """Seeds take turns at gradients, varying sizes, and the GPU's configurations."""
    function, inputs, source = random_graph(seed)
    print(source)
    inputs, options = [x.to(device) for x in inputs], {"backward": seed % 2 == 1, "left": None}
    if seed % 3 == 0:
        with on_gpu_configurations(arch="sm_90"):
            programs = check(function, *inputs, **options)
    else:
        programs = check(function, *inputs, dynamic=seed % 6 == 2 or seed % 12 == 7, **options)
    assert programs.launches
    assert not any(each.refusal for each in programs)


@pytest.mark.parametrize(("edge", "is_packed"), [(16, True), (12, False)])
def test_parts_are_read_in_packs_where_their_edges_allow(edge, is_packed, device):
    def function(x):
        turned = torch.cat([-x[..., edge:], x[..., :edge]], -1)
        return turned + F.pad(x[..., : 32 - edge], (edge - 8, 8), value=3)

    with on_gpu_configurations(arch="sm_90"):
        (launch,) = check(function, randn(3, 5, 32, device=device, dtype=torch.bfloat16)).launches
    assert ("by_lane" not in launch.source.text) == is_packed


def test_a_table_of_sines_that_serves_several_tensors_is_computed_once(device):
    def function(angles, q, k):
        return q * (sines := angles.sin()), k * sines

    tensors = (randn(*heads, 6, 8, device=device) for heads in ((), (4,), (2,)))
    first, *others = check(function, *tensors).launches
    assert first.source.ops == ("sin",)
    assert [each.source.ops for each in others] == [("mul",)] * 2
