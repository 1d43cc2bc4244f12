"""The decoding products with adapters and with 4-bit weights, against float64."""

import pytest
import references
import torch
from hopper import emulating
from kernel_spy import compiled_by_nvrtc, run_every_configuration, spying
from test_decode_templates import assert_rounded, launch, randoms
from torch.nn import functional

from warpfit._ops import contests
from warpfit._ops.linear import linear
from warpfit._ops.quantized import GROUP, Weight4Bit


def in_4_bits(like, rows, cols, block, is_nested):
    """Each weight has its own table for double quantisation."""
    generator, blocks = torch.Generator().manual_seed(rows), -(-rows * cols // block)

    def codes(count):
        return torch.randint(256, (count,), generator=generator).to(like.device, torch.uint8)

    def floats(count):
        return torch.rand(count, generator=generator).to(like.device)

    nested = (floats(256), floats(-(-blocks // GROUP)), floats(1)) if is_nested else ()
    absmax, table = (
        (codes if is_nested else floats)(blocks),
        torch.arange(16.0).sin().to(like.device) * cols**-0.5,
    )
    return Weight4Bit(
        torch.Size((rows, cols)), block, codes(rows * cols // 2), table, absmax, nested
    )


def product(like, batch, cols, heights, ranks=(), *, block=None, is_nested=False, **options):
    random, factor = randoms(like), randoms(like.to(options.get("factors", torch.float32)))
    x, biases = random(batch, cols), [random(heights[0]), *[None] * (len(heights) - 1)]
    if block is None:
        weights = dense = [random(rows, cols, size=cols**-0.5) for rows in heights]
    else:
        weights = [in_4_bits(like, rows, cols, block, is_nested) for rows in heights]
        dense = [each.reference().to(like).view(each.shape) for each in weights]
    adapters = [
        (
            factor(rank, cols, size=cols**-0.5),
            factor(rows, rank),
            None,
            None,
            1 / rank,
            0.0,
            like.dtype,
        )
        if rank
        else None
        for rows, rank in zip(heights, ranks, strict=False)
    ]
    norm = (random(cols), 1e-3, 1.0, "before_weight") if options.get("norm") else None
    residual, gate = (
        random(batch, heights[0]) if options.get("added") else None,
        options.get("gate"),
    )

    rows = references.rms_norm(x.double(), norm[0].double() + 1, 1e-3) if norm else x.double()
    # Among a million results, what the rounding of x does to some would pass any fixed bound.
    read = rows.to(like.dtype).double() if batch * sum(heights) > 1e5 else rows
    exact = [read @ each.double().T for each in dense]
    exact[0] += biases[0] if residual is None else biases[0].double() + residual
    for y, adapter in zip(exact, adapters, strict=False):
        if adapter:
            y += adapter[4] * rows @ adapter[0].double().T @ adapter[1].double().T
    exact = exact if gate is None else [functional.silu(exact[0]) * exact[1]]

    ours = linear(
        x, weights, biases, residual, adapters=adapters, decodes=True, norm=norm, gate=gate
    )
    roundings = 1 + bool(norm) + (residual is not None) + 3 * (gate is not None)
    assert_rounded(torch.cat(ours, 1) if exact[1:] else ours, torch.cat(exact, 1), roundings)


def case(*sizes, **options):
    return lambda like: product(like, *sizes, **options)


DENSE, PACKED = ["_prologue", "matvec"], ["_prologue", "_matvec_4bit"]
CASES = {
    "q and v": (case(3, 1120, [9, 3, 5], [8, 0, 4], norm=True), DENSE),
    "up alone": (case(8, 64, [12, 12], [0, 3], gate=(), factors=torch.bfloat16), DENSE),
    "qlora": (case(3, 2176, [9, 3, 5], [4, 8, 0], block=64, is_nested=True, norm=True), PACKED),
    "4-bit gate": (case(8, 128, [12, 12], block=64, gate=()), PACKED[1:]),
    "other blocks": (case(1, 128, [8], block=128), ["_expand_4bit"]),
    "blocks across rows": (case(2, 78, [7], [1], block=64, is_nested=True, added=True), PACKED),
}


@pytest.mark.parametrize("mode", ["fast", "as on a GPU"])
@pytest.mark.parametrize("name", CASES)
def test_they_are_accurate(name, mode, device):
    (run, expected), names = CASES[name], []

    def note(name, kernel, values):
        names.append(name)
        kernel(*values)

    with spying(note) if mode == "fast" else spying(note, emulating()):
        run(torch.empty(0, dtype=torch.bfloat16, device="cpu" if mode == "fast" else device))
    assert names == expected


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_so_they_are_in_other_dtypes(dtype, device):
    with spying(launch, emulating()):
        CASES["qlora"][0](torch.empty(0, dtype=dtype, device=device))


def test_every_configuration_is_accurate(device):
    like = torch.empty(0, dtype=torch.bfloat16, device=device)
    run = case(3, 2176, [9, 3, 5], block=64, is_nested=True, norm=True)
    assert run_every_configuration(lambda: run(like), emulating()) > 1


@pytest.mark.parametrize("block", [None, 64])
def test_a_large_batch_takes_the_products_of_training(block, device):
    like = torch.empty(0, device=device)
    product(like, 9, 64, [16, 16], [4, 0], block=block, norm=True, gate=())
    product(like, 9, 64, [16], [4], block=block, added=True)


MANY_ROWS = {
    "q, k and v": case(9, 328, [136, 8, 72], [20, 0, 3], norm=True),
    "gate": case(40, 128, [72, 72], [0, 16], gate=(), norm=True, factors=torch.bfloat16),
    "residual": case(100, 200, [16], added=True),
}


@pytest.fixture
def as_hopper(hopper, monkeypatch):
    if hopper.type == "cpu":
        monkeypatch.setattr(contests, "DEVICE_TYPES", ("cpu",))
    return hopper


@pytest.mark.parametrize("name", MANY_ROWS)
def test_hopper_has_a_kernel_for_many_rows(name, as_hopper, tmp_path):
    like = torch.empty(0, dtype=torch.float16 if name == "gate" else torch.bfloat16)
    names = compiled_by_nvrtc(
        lambda: MANY_ROWS[name](like.to(as_hopper)), "sm_90", tmp_path, emulating()
    )
    assert names - {"_prologue"} == {"_skinny_gemm"}


@pytest.mark.parametrize(("rows", "cols"), [(11, 704), (70, 128)])
def test_each_of_its_configurations_is_accurate(rows, cols, as_hopper):
    like = torch.empty(0, dtype=torch.bfloat16, device=as_hopper)
    run = case(rows, cols, [24], [4], added=True)
    assert run_every_configuration(lambda: run(like), emulating()) > 1


def test_it_gates_the_halves_of_one_weight(as_hopper):
    random = randoms(torch.empty(0, dtype=torch.bfloat16, device=as_hopper))
    x, weight, bias = random(12, 1, 64), random(80, 64, size=1 / 8), random(80)
    gate, up = functional.linear(x.double(), weight.double(), bias.double()).chunk(2, -1)
    ours = linear(x, [weight], [bias], decodes=True, gate=())
    assert_rounded(ours, functional.silu(gate) * up, 4)


@pytest.mark.gpu
@pytest.mark.parametrize("batch", [16, 64, 100])
def test_a_real_layer_s_shapes_at_a_large_batch(batch):
    like = torch.empty(0, dtype=torch.bfloat16, device="cuda")
    product(like, batch, 2560, [4096, 1024, 1024], [16] * 3, norm=True)
    product(like, batch, 2560, [9728, 9728], norm=True, gate=())
    product(like, batch, 9728, [2560], [16], added=True)


@pytest.mark.gpu
@pytest.mark.parametrize("block", [None, 64])
def test_a_real_layer_s_shapes(block):
    like = torch.empty(0, dtype=torch.bfloat16, device="cuda")
    product(like, 8, 2560, [4096, 1024, 1024], [16] * 3, block=block, is_nested=True, norm=True)
    product(like, 1, 9728, [2560], [16], block=block, added=True)
