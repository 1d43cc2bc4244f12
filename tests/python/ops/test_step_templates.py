"""The GPU configurations of the optimizer's and attention's templates, against float64."""

import pytest
import torch
from kernel_spy import compiled_by_nvrtc, run_every_configuration, templates_in
from steps import assert_near

from warpfit import _native
from warpfit._core import runtime

SIZES = [5, 0, 1, 4099, 8]
LONG = 66_003  # More than a whole tile of any configuration.


def random(*shape, like, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(shape, generator=generator).to(like)


def assert_rounded(ours, exact, like):
    assert_near(ours.double(), exact, max(2e-6, torch.finfo(like.dtype).eps / 2))


def adamw(like):
    sizes = [*SIZES, 16_390]
    p, g, m, v = ([random(n, like=like, seed=seed) for n in sizes] for seed in range(4))
    v = [each.square() for each in v]
    steps = [torch.tensor(float(i), device=like.device) for i in range(len(sizes))]
    old_p, old_g, old_m, old_v = (torch.cat(each).double() for each in (p, g, m, v))
    count = torch.cat([step.expand(n) for step, n in zip(steps, sizes, strict=True)]).double() + 1
    lr, scale, found_inf = torch.tensor([0.5, 4.0, 0.0], device=like.device)

    runtime.builtin("adamw")(p, g, m, v, steps, lr, scale, found_inf, 0, 0, 0.1, 0.01, 0.05, 0.2)

    new_g = old_g / 4
    new_m, new_v = 0.9 * old_m + 0.1 * new_g, 0.99 * old_v + 0.01 * new_g**2
    move = new_m / (1 - 0.9**count) / ((new_v / (1 - 0.99**count)).sqrt() + 0.05)
    for ours, exact in ((p, 0.9 * old_p - 0.5 * move), (g, new_g), (m, new_m), (v, new_v)):
        assert_rounded(torch.cat(ours), exact, like)
    assert torch.stack(steps).tolist() == list(range(1, len(sizes) + 1))


def norm_of_all(like):
    for sizes in (SIZES[:3], [*SIZES, LONG]):
        tensors, norm = [random(n, like=like) for n in sizes], like.new_empty(())
        runtime.builtin("norm_of_all")(tensors, norm)
        assert_rounded(norm, torch.cat(tensors).double().norm(), like)


def scale_all(like):
    tensors = [random(n, like=like) for n in (*SIZES, LONG)]
    expected = torch.cat(tensors) * 0.25
    runtime.builtin("scale_all")(tensors, like.new_full((), 0.25))
    assert torch.equal(torch.cat(tensors), expected)


def band_softmax(like):
    scale, offset, tokens, reach, heads = band = 0.7, 1025, 3, 1001, 2
    rows, cols, device = 2 * tokens * heads, 1032, like.device
    scores, dweights = (random(rows, cols, like=like.float(), seed=seed) for seed in range(2))
    weights, again, dscores = like.new_empty((3, rows, cols))
    log_sums = scores.new_empty(rows)

    runtime.builtin("_band_softmax")(scores, weights, log_sums, *band)
    runtime.builtin("_band_softmax_backward")(scores, dweights, log_sums, again, dscores, *band)

    queries = offset + torch.arange(rows, device=device) // heads % tokens
    distance = queries[:, None] - torch.arange(cols, device=device)
    hidden = (distance < 0) | (distance >= reach)
    wide = scores.double().requires_grad_()
    exact = (wide * scale).masked_fill(hidden, -torch.inf).softmax(-1)
    exact.backward(dweights.double())
    for ours, expected in ((weights, exact), (again, exact), (dscores, wide.grad)):
        assert_rounded(ours, expected, like)
        assert not ours[hidden].any()


CHECKS = [adamw, norm_of_all, scale_all, band_softmax]


@pytest.fixture(scope="module")
def gpu_runtime():
    return _native.Runtime(emulate=True, nvrtc_dirs=runtime.nvrtc_folders())


@pytest.mark.parametrize("check", CHECKS)
def test_every_configuration_is_accurate(check, gpu_runtime, device):
    like = torch.empty(0, dtype=torch.bfloat16, device=device)
    assert run_every_configuration(lambda: check(like), gpu_runtime) > 1


@pytest.mark.parametrize(
    ("arch", "dtype"),
    [
        ("sm_75", torch.float16),
        ("sm_80", torch.float32),
        ("sm_90", torch.bfloat16),
        ("sm_100", torch.bfloat16),
    ],
    ids=str,
)
def test_nvrtc_compiles_the_default_and_it_is_accurate(arch, dtype, gpu_runtime, device, tmp_path):
    def check_all():
        for check in CHECKS:
            check(torch.empty(0, dtype=dtype, device=device))

    # test_attention_templates.py has Hopper's two.
    families = templates_in("attention", "optim") - {"_attention", "_attention_backward"}
    assert compiled_by_nvrtc(check_all, arch, tmp_path, gpu_runtime) >= families
