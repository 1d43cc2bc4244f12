"""The templates for adapters and 4-bit weights against float64: in emulation, or on a GPU."""

import itertools

import pytest
import torch
from kernel_spy import run_every_configuration, spying

from warpfit import _native
from warpfit._core import runtime
from warpfit._hf.adapters.bitsandbytes import described
from warpfit._ops import dora, dropout

BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32
THRESHOLD = dropout.threshold_for(0.25)


@pytest.fixture(scope="module")
def gpu_runtime():
    return _native.Runtime(emulate=True, nvrtc_dirs=runtime.nvrtc_folders())


@pytest.fixture
def by_default(gpu_runtime):
    with spying(lambda _, kernel, values: kernel(*values), gpu_runtime):
        yield


def random(*shape, like):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(like)


def dropped(x, seed):
    return x if seed is None else dropout.drop.spec.reference(x, seed, THRESHOLD)


def assert_within(ours, exact, bound):
    assert (ours.double() - exact).norm() <= bound * exact.norm()
    assert (ours.double() - exact).abs().max() <= 8 * bound * exact.abs().max()


def in_pieces(x, like, pieces):
    return torch.stack([x.to(like), (x - x.to(like)).to(like)][:pieces])


@pytest.mark.parametrize(("ranks", "pieces"), [((8,), 1), ((16, 8), 1), ((5, 16, 3), 2)])
def test_a_groups_operands_are_rounded_and_laid_out(ranks, pieces, device):
    like, scales = torch.empty(0, dtype=BF16, device=device), (2.0, 0.3, -1.5)[: len(ranks)]
    a = [random(rank, 136, like=like.float()) for rank in ranks]
    b = [
        random(out, rank, like=like.float()) for out, rank in zip((72, 8, 24), ranks, strict=False)
    ]
    sides = [torch.nn.functional.pad(x, (0, max(ranks) - x.shape[1])).T for x in b]
    expected = [in_pieces(x, like, pieces) for x in (torch.cat(a), torch.cat(sides, 1))]
    expected.append(torch.block_diag(*map(torch.mul, b, scales)).to(like))
    found = [like.new_full(x.shape, torch.nan) for x in expected]
    matrices = [*itertools.chain(*zip(a, b, strict=True)), *[None] * 4][:6]
    runtime.builtin("_low_rank_operands")(*matrices, pieces, *found, *scales)
    assert all(map(torch.equal, found, expected))


def reduce(like, rows, cols, rank, *, of, pieces=1, masked=False, small=F32, narrow=F32):
    x = random(rows, cols, like=like)
    seed = torch.tensor([-(3**39)], device=like.device) if masked else None
    matrix = random(rank, cols, like=like.to(small))
    s = random(rows, rank + 3, like=like.to(narrow))[:, 3:]
    t, d = s.new_empty(rows, rank + 1)[:, 1:], torch.empty_like(matrix)
    db, parts = torch.empty_like(d.T.contiguous()), like.new_empty(pieces, rank + 1, cols + 8)
    parts = parts[:, 1:, 8:].copy_(in_pieces(matrix, like, pieces))
    tensors = {
        "a": (parts, t, None, None, None),
        "da": (None, None, s, d, None),
        "b": (parts, t, s, None, db),
    }[of]
    runtime.builtin("_low_rank_reduce")(x, *tensors, 0.5, pieces, seed, THRESHOLD)
    exact, unit = 0.5 * dropped(x.double(), seed), torch.finfo(like.dtype).eps ** pieces / 2
    if of != "da":
        assert_within(
            t, exact @ matrix.double().T, unit + torch.finfo(narrow).eps / 2 * (narrow != F32)
        )
    if of != "a":
        unit += torch.finfo(small).eps / 2
        assert_within(d if of == "da" else db.T, s.double().T @ exact, unit)


def expand(like, rows, cols, rank, *, of, pieces=1, masked=False):
    s, y = random(rows, rank + 3, like=like.float())[:, 3:], random(rows, cols, like=like)
    seed = torch.tensor([3**39], device=like.device) if masked else None
    a, bias = random(rank, cols, like=like.float()), random(cols, like=like)
    exact = dropped(0.5 * s.double() @ a.double(), seed) + (y if of == "a" else bias)
    tensors = (a, None, None) if of == "a" else (None, a.T.contiguous(), bias)
    runtime.builtin("_low_rank_expand")(s, *tensors, y, of == "a", 0.5, pieces, seed, THRESHOLD)
    assert_within(y, exact, torch.finfo(like.dtype).eps / 2 / pieces**0.5 + 1e-4)


@pytest.mark.usefixtures("by_default")
@pytest.mark.parametrize(
    ("check", "dtype", "sizes", "options"),
    [
        (reduce, BF16, (131, 328, 48), {"of": "a", "pieces": 2}),
        (reduce, BF16, (1, 8, 1), {"of": "a", "masked": True}),
        (reduce, BF16, (70, 136, 5), {"of": "da", "pieces": 2, "masked": True}),
        (reduce, F16, (1030, 72, 16), {"of": "b", "small": F16}),
        (reduce, BF16, (70, 72, 16), {"of": "b", "narrow": BF16}),
        (reduce, BF16, (65, 264, 64), {"of": "b", "pieces": 2}),
        (expand, BF16, (37, 264, 5), {"of": "b", "pieces": 2}),
        (expand, F16, (1, 8, 1), {"of": "b"}),
        (expand, BF16, (50, 72, 64), {"of": "a", "pieces": 2, "masked": True}),
    ],
    ids=lambda each: getattr(each, "__name__", str(each)),
)
def test_the_products_of_an_adapter(check, dtype, sizes, options, device):
    check(torch.empty(0, dtype=dtype, device=device), *sizes, **options)


@pytest.mark.slow
@pytest.mark.parametrize(("check", "of"), [(reduce, "b"), (expand, "a")])
def test_every_configuration_of_the_products(check, of, gpu_runtime, device):
    like = torch.empty(0, dtype=BF16, device=device)
    turns = run_every_configuration(
        lambda: check(like, 1030, 392, 20, of=of, pieces=2, masked=True), gpu_runtime
    )
    assert turns > 1


@pytest.mark.parametrize("emulates", [False, True])
@pytest.mark.parametrize(
    ("dtype", "rows", "cols", "rank"), [(BF16, 9, 2056, 16), (F16, 3, 7, 1), (F32, 5, 36, 64)]
)
def test_doras_norms(dtype, rows, cols, rank, emulates, device, gpu_runtime):
    like, names = torch.empty(0, device=device), []
    weight = random(rows, cols, like=like.to(dtype))
    a, b = random(rank, cols, like=like), random(rows, rank, like=like)
    b[0], weight[1, 0] = 0, torch.nan

    def run(name, kernel, values):
        names.append(name)
        kernel(*values)

    with spying(run, gpu_runtime if emulates else runtime.shared()):
        found = dora.adapted_norms(weight, a, b, -0.3)
    exact = (weight.double() - 0.3 * b.double() @ a.double()).norm(dim=1)
    torch.testing.assert_close(found, exact.float(), rtol=2e-5, atol=0, equal_nan=True)
    assert names[-1] == "_adapted_norms"


def test_philox_gives_the_published_answer():
    (words,) = dropout.philox(torch.tensor([0]), torch.tensor([0])).tolist()
    assert words == [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]


def test_a_mask_drops_at_its_rate_and_apart_from_another(device, launches):
    x = torch.ones(512, 512, dtype=BF16, device=device)
    seeds = [dropout.draw_seed(device) for _ in range(2)]
    first, second = (dropout.drop(x, seed, THRESHOLD) == 0 for seed in seeds)
    assert launches() == 2
    assert torch.equal(first, dropped(x, seeds[0]) == 0)
    pairs = first & second, first[1:] & first[:-1], first[:, 1:] & first[:, :-1]
    shares = [each.double().mean().item() for each in (first, second, *pairs)]
    assert shares == pytest.approx([1 / 4] * 2 + [1 / 16] * 3, abs=0.006)


@pytest.mark.parametrize(
    ("kind", "is_nested", "shape", "block", "dtype"),
    [
        *(
            (*each, (70, 264), 64, BF16)
            for each in itertools.product(("nf4", "fp4"), (True, False))
        ),
        ("nf4", True, (37, 51), 128, F16),
        ("nf4", False, (5, 100), 64, F32),
    ],
)
def test_4_bit_weights_expand_to_bitsandbytes_values(
    kind, is_nested, shape, block, dtype, gpu_runtime, device, launches, bitsandbytes
):
    functional = bitsandbytes.functional
    dense = random(*shape, like=torch.empty(0, dtype=dtype, device=device))
    codes, state = functional.quantize_4bit(
        dense, blocksize=block, compress_statistics=is_nested, quant_type=kind
    )
    weight, expected = described(codes, state), functional.dequantize_4bit(codes, state)
    assert torch.equal(weight.reference().view(shape).to(dtype), expected)
    assert torch.equal(weight.expanded(dtype), expected)
    assert launches() == 1
    with spying(lambda _, kernel, values: kernel(*values), gpu_runtime):
        assert torch.equal(weight.expanded(dtype), expected)
