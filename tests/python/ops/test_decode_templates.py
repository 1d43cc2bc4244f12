"""The decoding templates against float64: in fast mode, and in emulation or on a GPU."""

import functools

import pytest
import references
import torch
from kernel_spy import compiled_by_nvrtc, run_every_configuration, spying
from torch.nn import functional

from warpfit import _native
from warpfit._core import runtime
from warpfit._core.errors import ArgumentError
from warpfit._ops.plain_attention import masked_attention

ACTIVATIONS = [
    functional.silu,
    functional.gelu,
    functools.partial(functional.gelu, approximate="tanh"),
]


def randoms(like):
    generator = torch.Generator().manual_seed(0)
    return lambda *shape, size=1.0: (size * torch.randn(shape, generator=generator)).to(like)


def assert_rounded(ours, exact, roundings):
    """Each rounding may cost half a unit in the last place, of the value or of a typical one."""
    unit = max(torch.finfo(ours.dtype).eps / 2, 1e-6)
    bound = roundings * unit * (exact.abs() + exact.square().mean().sqrt())
    assert ((ours.double() - exact).abs() <= bound).all()


def matvec(like, batch, cols, heights, *, gate=None, norm=None, biased=(), added=False, size=1.0):
    random = randoms(like)
    x = random(batch, cols + 8, size=size)[:, :cols]
    weights = [random(rows, cols, size=cols**-0.5) for rows in heights]
    biases = [random(rows) if i in biased else None for i, rows in enumerate(heights)]
    factor = random(cols) if norm == "weighted" else None
    y = random(batch, sum(heights) // (1 if gate is None else 2))

    exact = x.double()
    if norm:
        exact = references.rms_norm(exact, factor if factor is None else factor.double() + 1, 1e-3)
    exact = exact @ torch.cat(weights).double().T
    exact += torch.cat(
        [like.new_zeros(n) if b is None else b for n, b in zip(heights, biases, strict=True)]
    )
    if gate is not None:
        exact = ACTIVATIONS[gate](exact[:, : y.shape[1]]) * exact[:, y.shape[1] :]
    if added:
        exact += y

    absent = [None] * (3 - len(heights))
    runtime.builtin("matvec")(
        *(x, *weights, *absent, int(gate is not None), gate or 0, y, y if added else None),
        *(int(bool(norm)), factor, 1e-3, 1.0, *biases),
    )
    assert_rounded(y, exact, 1 + bool(norm) + added + 3 * (gate is not None))


def attend(like, heads, groups, dim, capacity, position, **options):
    random = randoms(like)
    starts, window = options.get("starts"), options.get("window", 2**31 - 1)
    rotated, norm = options.get("rotated", 0), options.get("norm", False)
    batch = len(starts or [0])
    q, k, v = random(batch, heads + 2 * groups, dim).split([heads, groups, groups], 1)
    is_halved, tables = options.get("half_tables", False), options.get("tables", batch)
    given = [random(tables, rotated // (1 + is_halved), size=0.7) for _ in range(2)]
    cos, sin = (each.repeat(1, 1 + is_halved) for each in given)
    sinks = options.get("sinks") and torch.tensor(options["sinks"], device=like.device)
    factors = [random(dim, size=0.2) if norm else None for _ in range(2)]

    def entered(x, factor):
        x = references.rms_norm(x.double(), factor.double() + 1, 1e-3) if norm else x.double()
        x = references.rotary(x[:, :, None], cos[:, None].double(), sin[:, None].double())
        return x[:, :, 0]

    # Whatever the token must not see is NaN.
    keys, values = like.new_full((2, batch, groups, capacity, dim), torch.nan)
    seen = [
        torch.arange(max(min(start, position), position + 1 - min(window, capacity)), position + 1)
        % capacity
        for start in starts or [0]
    ]
    writes = options.get("writes", True)
    for sample, slots in enumerate(seen):
        old = slots[:-1] if writes else slots
        keys[sample, :, old], values[sample, :, old] = random(2, groups, len(old), dim)
    before = torch.stack([keys, values])

    y = like.new_empty(batch, heads, dim)
    indices = functools.partial(torch.tensor, device=like.device)
    runtime.builtin("attend")(
        *(q, k if writes else None, v if writes else None, keys, values, indices([position]), y),
        *(dim**-0.5, window, starts and indices(starts), *(given if rotated else [None] * 2)),
        *(int(norm), int(norm), *factors, 1e-3, 1.0, sinks, int(is_halved)),
    )

    if writes:
        slot = position % capacity
        assert_rounded(keys[:, :, slot], entered(k, factors[1]), 1)
        new = references.rms_norm(v.double(), None, 1e-3) if norm else v.double()
        assert_rounded(values[:, :, slot], new, 1)
        before[:, :, :, slot] = torch.stack([keys, values])[:, :, :, slot]
    assert torch.equal(torch.stack([keys, values]).nan_to_num(9), before.nan_to_num(9))
    for sample, slots in enumerate(seen):
        query = entered(q, factors[0])[sample, :, None]
        cached = (each[None, sample, :, slots].double() for each in (keys, values))
        exact = masked_attention(query[None], *cached, dim**-0.5, None, sinks)
        assert_rounded(y[sample], exact[0, 0], 3)


def embed(like, cols):
    table, y = randoms(like)(7, cols), like.new_empty(5, cols)
    runtime.builtin("embed")(table, torch.tensor([6, 0, 3, 7, -1], device=like.device), y)
    assert torch.equal(y[:3], table[[6, 0, 3]])
    assert y[3:].isnan().all()


def argmax(like, cols):
    x = randoms(like)(6, cols)
    x[1, [cols // 3, cols - 1]] = 9
    x[2], x[3], x[4] = -x[2].abs() - 1, -torch.inf, -0.0
    x[4, -1] = 0.0
    x[5, 0], x[5, [cols // 2, cols - 1]] = torch.inf, torch.nan
    places, counter = (torch.full((n,), 4, device=like.device) for n in (6, 1))
    runtime.builtin("argmax")(x, places, counter)
    assert places.tolist() == x.cpu().argmax(1).tolist()
    assert counter.item() == 5


case = functools.partial
SWEPT = {
    "qkv": case(matvec, batch=3, cols=1120, heights=[9, 3, 5], norm="weighted", biased=[0, 2]),
    "grouped": case(
        attend, heads=8, groups=2, dim=32, capacity=70, position=90, rotated=32, norm=True,
        starts=[0, 88],
    ),
}  # fmt: skip
CASES = {
    **SWEPT,
    "swiglu": case(matvec, batch=8, cols=256, heights=[12, 12], gate=0, norm="plain", biased=[1]),
    "geglu of one matrix": case(matvec, batch=1, cols=32, heights=[18], gate=2),
    "residual in place": case(matvec, batch=2, cols=4352, heights=[7], added=True),
    "odd width": case(matvec, batch=2, cols=77, heights=[33, 2], norm="weighted", added=True),
    "window": case(
        attend, heads=3, groups=1, dim=24, capacity=64, position=40, window=9, rotated=12,
        starts=[35, 2], tables=1,
    ),
    "sinks": case(
        attend, heads=4, groups=1, dim=64, capacity=129, position=300, window=128, rotated=64,
        half_tables=True, sinks=[5.0, -200.0, 200.0, 3.0],
    ),
    "seven heads a group": case(
        attend, heads=7, groups=1, dim=128, capacity=150, position=170, starts=[0, 100, 2**62]
    ),
    "wide heads": case(attend, heads=16, groups=1, dim=256, capacity=40, position=33),
    "first token": case(attend, heads=2, groups=2, dim=128, capacity=32, position=0),
    "shared cache": case(
        attend, heads=2, groups=1, dim=512, capacity=24, position=19, writes=False
    ),
    "embed": case(embed, cols=72),
    "argmax": case(argmax, cols=2056),
    "argmax of odd width": case(argmax, cols=3),
}  # fmt: skip


@pytest.fixture(scope="module")
def gpu_runtime():
    return _native.Runtime(emulate=True, nvrtc_dirs=runtime.nvrtc_folders())


def launch(_, kernel, values):
    kernel(*values)


@pytest.mark.parametrize("name", CASES)
def test_fast_mode_is_accurate(name):
    CASES[name](torch.empty(0, dtype=torch.bfloat16 if name in SWEPT else torch.float32))


@pytest.mark.parametrize("name", CASES)
def test_the_default_configuration_is_accurate(name, gpu_runtime, device):
    dtype = torch.float32 if name in SWEPT else torch.bfloat16
    with spying(launch, gpu_runtime):
        CASES[name](torch.empty(0, dtype=dtype, device=device))


@pytest.mark.parametrize("name", SWEPT)
def test_every_configuration_is_accurate(name, gpu_runtime, device):
    like = torch.empty(0, dtype=torch.bfloat16, device=device)
    assert run_every_configuration(lambda: SWEPT[name](like), gpu_runtime) > 1


def test_a_recorded_call_follows_a_cache_that_has_moved_and_grown(device):
    random = randoms(torch.empty(0, device=device))
    (q, k, v), position = random(3, 2, 2, 8), torch.tensor([9], device=device)
    old, new = random(2, 2, 2, 4, 8), random(2, 2, 2, 12, 8)
    copy, (y, expected) = new.clone(), q.new_empty(2, *q.shape)
    moved = [(a.data_ptr() - b.data_ptr()) // 4 for a, b in zip(new, old, strict=True)] + [8]
    unused = 1.0, 99, None, None, None, 0, 0, None, None, 0.0, 0.0, None, 0
    runtime.builtin("attend")(q, k, v, *copy, position, expected)
    runtime.builtin("attend")(q, k, v, *old, position, y, *unused, position.new_tensor(moved))
    torch.testing.assert_close((y, new), (expected, copy))


def test_a_norm_of_large_float16_values_does_not_overflow(gpu_runtime, device):
    with spying(launch, gpu_runtime):
        like = torch.empty(0, dtype=torch.float16, device=device)
        matvec(like, 2, 1120, [16], norm="weighted", size=14_000)


def test_a_large_batch_is_refused(device):
    with pytest.raises(ArgumentError, match="GEMM"):
        matvec(torch.empty(0, device=device), 9, 32, [4])


@pytest.mark.parametrize(
    ("arch", "dtype"),
    [
        ("sm_75", torch.float32),
        ("sm_80", torch.float16),
        ("sm_90", torch.bfloat16),
        ("sm_100", torch.bfloat16),
    ],
    ids=str,
)
def test_nvrtc_compiles_them(arch, dtype, tmp_path):
    def check():
        for name in (*SWEPT, "embed", "argmax"):
            CASES[name](torch.empty(0, dtype=dtype))

    assert compiled_by_nvrtc(check, arch, tmp_path) >= {"argmax", "attend", "embed", "matvec"}


@pytest.mark.gpu
@pytest.mark.parametrize("batch", [1, 8])
def test_a_real_layer_s_shapes(batch):
    like = torch.empty(0, dtype=torch.bfloat16, device="cuda")
    matvec(like, batch, 2560, [4096, 1024, 1024], norm="weighted")
    matvec(like, batch, 9728, [2560], added=True)
    attend(like, 32, 8, 128, 1024, 700, rotated=128, norm=True, starts=list(range(batch)))
    argmax(like, 151_936)
