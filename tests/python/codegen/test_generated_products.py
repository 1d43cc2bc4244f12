"""The convolution and matmul templates, and how they are set against the libraries."""

import os
import time

import pytest
import torch
from fusion_checks import check, compare, on_gpu_configurations, twins_of, watching
from torch import nn
from torch.nn import functional as F

from warpfit import _native
from warpfit._codegen import autotune, products, sources
from warpfit._codegen.calls import Call
from warpfit._codegen.scripts import Script
from warpfit._compat import cards
from warpfit._core import runtime


class Then(nn.Module):
    def __init__(self, layer, epilogue=torch.tanh):
        super().__init__()
        self.layer, self.epilogue = layer, epilogue

    def forward(self, x):
        return self.epilogue(self.layer(x))


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


CONVOLUTIONS = {
    "plain": (lambda: nn.Conv2d(3, 10, 3), (2, 3, 7, 8)),
    "strided": (lambda: nn.Conv2d(2, 5, (3, 5), (2, 3), (1, 2), (2, 1)), (3, 2, 9, 13)),
    "depthwise": (lambda: nn.Conv2d(4, 4, 3, padding=1, groups=4, bias=False), (2, 4, 5, 8)),
    "1d": (lambda: nn.Conv1d(6, 4, 4, padding=3, groups=2), (2, 6, 19)),
    "3d": (lambda: nn.Conv3d(2, 3, (2, 3, 3), padding=(1, 0, 1)), (2, 2, 3, 5, 1)),
    "transposed": (lambda: nn.ConvTranspose2d(3, 6, 3, 2, 1, 1), (2, 3, 4, 6)),
    "transposed, many taps": (lambda: nn.ConvTranspose3d(9, 3, 5, 2, 2), (1, 9, 2, 2, 3)),
    "transposed 3d": (
        lambda: nn.ConvTranspose3d(4, 6, (2, 3, 4), (1, 2, 3), (0, 2, 1), (0, 1, 2), 2, True, 2),
        (1, 4, 2, 3, 5),
    ),
}


@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_a_convolution_and_its_epilogue_are_one_kernel(name, device):
    layer, shape = CONVOLUTIONS[name]
    with on_gpu_configurations(every=name in ("plain", "transposed")) as ran:
        programs = check(Then(layer()).to(device), torch.randn(shape, device=device))
    assert (len(programs.launches), programs.calls) == (1, [])
    assert "CHANNELS" in ran[0]


ON_TENSOR_CORES = {
    "an odd count of lines": (lambda: nn.Conv2d(3, 10, 3), (2, 3, 7, 8)),
    "strided": (lambda: nn.Conv2d(12, 24, (3, 5), (2, 3), (1, 2), (2, 1)), (2, 12, 9, 13)),
    "several tiles": (lambda: nn.Conv2d(8, 16, 2, padding=1), (2, 8, 21, 37)),
    "several slices": (lambda: nn.Conv2d(17, 72, 1, bias=False), (1, 17, 5, 4)),
    "a long sum": (lambda: nn.Conv2d(3, 8, 7, 2, 3), (1, 3, 10, 12)),
    "1d": (lambda: nn.Conv1d(6, 9, 4, padding=3, dilation=2), (2, 6, 300)),
    "3d": (lambda: nn.Conv3d(9, 8, (2, 3, 3), (2, 1, 1), (1, 0, 1), (2, 1, 1)), (2, 9, 5, 5, 1)),
}


class TestOnTensorCores:
    @pytest.fixture(autouse=True)
    def _on_ampere(self, monkeypatch):
        monkeypatch.setattr(cards, "of", lambda _: cards.of_capability((8, 0)))

    @staticmethod
    def check(model, x, **options):
        programs = check(model.to(x), x, **options)
        assert "ImplicitGemm" in programs.launches[0].source.text
        return programs

    @pytest.mark.parametrize("name", ON_TENSOR_CORES)
    def test_a_convolution_and_its_epilogue_are_one_kernel(self, name, device):
        layer, shape = ON_TENSOR_CORES[name]
        dtype = torch.float16 if name == "strided" else torch.bfloat16
        with on_gpu_configurations(every=name == "several tiles", arch="sm_80"):
            programs = self.check(Then(layer()), torch.randn(shape, device=device, dtype=dtype))
        assert (len(programs.launches), programs.calls) == (1, [])

    def test_an_infinity_reaches_only_its_own_results(self, device):
        layer, x = nn.Conv2d(3, 8, 3), torch.randn(1, 3, 8, 8, device=device).bfloat16()
        x[0, 1, 4, 4] = torch.inf
        with on_gpu_configurations():
            y = torch.compile(layer.to(x).requires_grad_(False), backend="warpfit")(x)
        assert y[..., 2:5, 2:5].isinf().all()
        assert y.isfinite().sum() == 8 * (36 - 9)

    def test_a_block_takes_many_tiles_of_a_view_whose_sizes_vary(self, device, monkeypatch):
        declare = sources.Draft.declare
        monkeypatch.setattr(
            sources.Draft,
            "declare",
            lambda draft, keyword, text: declare(draft, keyword, text.replace("processors", "0")),
        )
        layer = nn.Conv2d(4, 8, 3, padding=1).to(device, torch.bfloat16).requires_grad_(False)
        x = torch.randn(5, 4, 20, 31, device=device).bfloat16()
        with on_gpu_configurations(), watching() as programs:
            compiled = torch.compile(layer, backend="warpfit", dynamic=True)
            for each in x[:3, :, 1:7, 1:11], x[..., 1:].mT:
                compare(layer, compiled, [each], twins=twins_of(layer))
        assert all("ImplicitGemm" in each.source.text for each in programs.launches)
        assert programs.calls == []

    def test_a_backward_pass_is_the_librarys(self, device):
        x = torch.randn(2, 4, 6, 6, device=device).bfloat16()
        with on_gpu_configurations():
            programs = self.check(Then(nn.Conv2d(4, 8, 3)), x, backward=True)
        assert programs.calls == ["aten.convolution_backward"]

    def test_long_sums_and_channels_last_images_go_to_the_library(self, device):
        x = torch.randn(2, 64, 5, 6, device=device).bfloat16()
        last = x[:, :16].contiguous(memory_format=torch.channels_last)
        for each in x, last:
            model = Then(nn.Conv2d(each.shape[1], 64, 3)).to(x)
            assert check(model, each).calls == ["aten.convolution"]


def _products(a, b, c):
    """Each operand by rows, by columns, and at odd steps."""
    return (a @ b).relu(), torch.addmm(c[0, :1], b.t(), a.t()), c[None, ::2, 1:] @ b.t()[None, 1:]


@pytest.mark.parametrize("sizes", [(36, 20, 40), (33, 7, 5)], ids=str)
def test_matrix_products_of_any_layout(sizes, device):
    rows, terms, columns = sizes
    shapes = (rows, terms), (terms, columns), (rows, columns)
    with on_gpu_configurations():
        programs = check(_products, *(torch.randn(shape, device=device) for shape in shapes))
    assert (len(programs.launches), programs.calls) == (3, [])


def _with_large_tiles(monkeypatch):
    monkeypatch.setattr(products, "_FEWEST_TILES", 1)
    monkeypatch.setattr(products, "_MOST_PLAIN_WORK", 0)


@pytest.mark.parametrize(("arch", "on_tensor_cores"), [("sm_90", 3), ("sm_80", 1)])
def test_every_tile_and_method_has_the_accuracy_of_f32(arch, on_tensor_cores, device, monkeypatch):
    _with_large_tiles(monkeypatch)
    # Emulation is of sm_90, which would never take the method of the other architectures.
    declare, is_hopper = sources.Draft.declare, str(int(arch == "sm_90"))
    monkeypatch.setattr(
        sources.Draft,
        "declare",
        lambda draft, keyword, text: declare(draft, keyword, text.replace("SM == 90", is_hopper)),
    )
    x = torch.randn(70, 136, device=device)
    x[3, 5] = torch.inf
    with on_gpu_configurations(every=True, arch=arch) as ran:
        check(Then(nn.Linear(136, 132), lambda y: y * 0.5 + y).to(device), x)
    assert {each.split(" ", 1)[1].rsplit(" ", 1)[0] for each in ran} == {
        f"TILE={tile} METHOD={method}" for tile in (64, 128) for method in (0, on_tensor_cores)
    }


def test_warpgroups_take_operands_of_any_layout(device, monkeypatch):
    _with_large_tiles(monkeypatch)
    shapes = (67, 35), (35, 41), (67, 41)
    with on_gpu_configurations(arch="sm_90") as ran:
        check(_products, *(torch.randn(shape, device=device) for shape in shapes))
    assert {each.split(" ", 1)[1] for each in ran} == {"TILE=64 METHOD=3 THREADS=128"}


@pytest.mark.parametrize("allowed", [False, True])
def test_operands_are_rounded_to_tf32_only_where_pytorch_allows_it(
    allowed, device, monkeypatch, request
):
    _with_large_tiles(monkeypatch)
    torch.backends.cuda.matmul.allow_tf32 = allowed
    request.addfinalizer(lambda: setattr(torch.backends.cuda.matmul, "allow_tf32", False))
    x = torch.full((16, 16), 1 + 2**-15, device=device)
    with on_gpu_configurations():
        torch._dynamo.reset()
        y = torch.compile(lambda a, b: a @ b, backend="warpfit")(x, torch.eye(16, device=device))
    assert y.unique().tolist() == [1 if allowed else 1 + 2**-15]


def test_products_of_halves_with_gradients(device):
    model = nn.Sequential(
        nn.Conv2d(3, 8, 3), nn.GELU(), nn.Flatten(), nn.Linear(128, 24), nn.SiLU()
    )
    x = torch.randn(5, 3, 6, 6, device=device, dtype=torch.bfloat16)
    programs = check(model.to(x), x, backward=True)
    assert programs.calls == ["aten.convolution_backward"]


class TestOnHopper:
    @pytest.fixture
    def card(self, hopper, monkeypatch):
        """Its device, where any product of 16 bits is large, and its template wins."""
        monkeypatch.setattr(cards, "of", lambda _: cards.of_capability((9, 0)))
        monkeypatch.setattr(products, "SMALL_WORK", 0)
        monkeypatch.setattr(products, "_FEWEST_HOPPER_RESULTS", 0)
        return hopper

    @staticmethod
    def on_the_main_loop(programs):
        return sum("hopper::multiply" in each.source.text for each in programs.launches)

    @pytest.mark.parametrize(
        ("transposed", "dtype"),
        [("", torch.bfloat16), ("b", torch.bfloat16), ("a", torch.float16), ("ab", torch.bfloat16)],
    )
    def test_operands_of_any_layout_reach_a_generated_epilogue(self, transposed, dtype, card):
        def function(a, b, bias, gate):
            a, b = a[8:, 16:], b[:, :-8]
            y = torch.addmm(
                bias, *(x.t() if n in transposed else x for n, x in (("a", a), ("b", b)))
            )
            return F.gelu(y) * gate, y.float() + 1

        rows, terms, columns = 136, 72, 168
        a = (terms + 8, rows + 16) if "a" in transposed else (rows + 8, terms + 16)
        b = (columns, terms + 8) if "b" in transposed else (terms, columns + 8)
        inputs = (torch.randn(x).to(card, dtype) for x in (a, b, (columns,), (rows, 1)))
        with on_gpu_configurations(arch="sm_90"):
            programs = check(function, *inputs)
        assert (self.on_the_main_loop(programs), len(programs.launches)) == (1, 1)
        assert programs.calls == []

    @pytest.mark.parametrize(("rows", "columns"), [(264, 168), (256, 128)])
    def test_every_configuration(self, rows, columns, card):
        x = torch.randn(rows, 72).to(card, torch.bfloat16)
        with on_gpu_configurations(every=True, arch="sm_90") as ran:
            check(Then(nn.Linear(72, columns)).to(x), x)
        assert len(ran) > 8

    def test_an_odd_width_and_a_backward_pass(self, card):
        model = nn.Sequential(nn.Linear(24, 40), nn.SiLU(), nn.Linear(40, 8), nn.Tanh())
        model.append(Then(nn.Linear(8, 13)))
        x = torch.randn(2, 9, 24).to(card, torch.bfloat16)
        with on_gpu_configurations():
            assert self.on_the_main_loop(check(model.to(x), x)) == 3
            assert self.on_the_main_loop(check(model, x, backward=True))

    def test_the_library_keeps_a_bare_product_and_rows_that_tma_cannot_read(self, card):
        x, odd = (torch.randn(16, width).to(card, torch.bfloat16) for width in (16, 12))
        with on_gpu_configurations():
            programs = check(lambda x, odd: (x @ x, (odd @ odd.t()).tanh()), x, odd)
        assert programs.calls == ["aten.mm"] * 2

    def test_it_has_a_contest_with_the_library(self, card, tmp_path, monkeypatch):
        monkeypatch.setenv("WARPFIT_MODE", "tune")
        monkeypatch.setattr(autotune, "TIMED_DEVICE_TYPES", (card.type,))
        monkeypatch.setattr(autotune, "SUSTAINED_MS", 1)
        monkeypatch.setattr("warpfit._ir.running.COMPILED_AHEAD", (card.type,))
        x = torch.randn(16, 24).to(card, torch.bfloat16)
        with runtime.replaced_by(runtime.create(tmp_path, mode=1, emulate=True)), runtime.untuned():
            programs = check(Then(nn.Linear(24, 8)).to(x), x)
        records = _native.inspect_cache(os.fsencode(tmp_path))
        verdicts = [each["data"] for each in records if each["kind"] == "verdict"]
        assert verdicts == [b"library" if programs.calls else b"template"]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_narrow_convolution_goes_to_the_library_only_in_16_bits(dtype, device, monkeypatch):
    monkeypatch.setattr("warpfit._codegen.convolutions.allows_tf32", lambda _: True)
    x = torch.randn(2, 8, 5, 6, 7, device=device, dtype=dtype)
    programs = check(nn.Sequential(nn.Conv3d(8, 32, 5, padding=2), nn.ReLU()).to(x), x)
    assert programs.calls == ["aten.convolution"] * (dtype == torch.bfloat16)


def test_wide_convolutions_are_fed_channels_last(device, monkeypatch):
    monkeypatch.setattr("warpfit._codegen.convolutions.allows_tf32", lambda _: True)
    layers = nn.Conv2d(16, 64, 3), nn.ReLU(), nn.Conv2d(64, 40, 3), nn.Tanh()
    x = torch.randn(2, 16, 10, 9, device=device)
    with on_gpu_configurations():
        programs = check(nn.Sequential(*layers).to(device), x)
    tiled = ["for_tiles" in each.source.text for each in programs.launches]
    assert tiled == [True, True, False, True, True]  # Images, weights, ReLU, weights, tanh.
    assert programs.calls == ["aten.convolution"] * 2


@pytest.mark.parametrize(
    ("dtype", "epilogue", "call"),
    [
        (torch.float32, lambda y: y.t().chunk(2)[0].relu(), "aten.mm"),
        (torch.float32, lambda y: y.t(), "aten.addmm"),
        (torch.float32, lambda y: (y.relu(), y), "aten.addmm"),
        (torch.bfloat16, F.relu, "aten.addmm"),
    ],
)
def test_a_bias_leaves_the_library_only_if_that_costs_no_pass_and_no_rounding(
    dtype, epilogue, call, device, monkeypatch
):
    monkeypatch.setattr(products, "matmul", lambda *_: None)
    x = torch.randn(4, 8, device=device, dtype=dtype)
    assert check(Then(nn.Linear(8, 12), epilogue).to(x), x).calls == [call]


@pytest.fixture
def verdicts(device, monkeypatch, tmp_path):
    """Has products timed on this device, in an empty cache. It returns that cache's verdicts."""
    monkeypatch.setenv("WARPFIT_MODE", "tune")
    monkeypatch.setattr(autotune, "TIMED_DEVICE_TYPES", (device.type,))
    folder = os.fsencode(tmp_path)
    with runtime.replaced_by(_native.Runtime(cache_dir=folder, nvrtc_dirs=runtime.nvrtc_folders())):
        yield lambda: [
            each["data"] for each in _native.inspect_cache(folder) if each["kind"] == "verdict"
        ]


@pytest.fixture
def before_each_run(monkeypatch):
    """Has a function called with the name of a side, whenever the contest runs that side."""

    def install(hook):
        class Hooked(Script):
            def __init__(self, steps, *args, **kwargs):
                super().__init__(steps, *args, **kwargs)
                self.side = "library" if isinstance(steps[0], Call) else "template"

            def load(self, device):
                run = super().load(device)
                return lambda inputs: (hook(self.side), run(inputs))[1]

        monkeypatch.setattr(autotune, "Script", Hooked)

    return install


@pytest.mark.parametrize("faster", ["template", "library"])
def test_the_faster_side_is_kept_and_remembered(faster, device, verdicts, before_each_run):
    before_each_run(lambda side: time.sleep(0.02 * (side != faster)))
    model, x = Then(nn.Linear(8, 12), F.relu).to(device), torch.randn(4, 8, device=device)
    for _ in range(2):
        programs = check(model, x)
        assert programs.calls == ([] if faster == "template" else ["aten.mm"])
        assert len(programs.launches) == 1
        before_each_run(lambda side: pytest.fail("it is timed again"))
    assert verdicts() == [faster.encode()]


def test_a_real_contest_leaves_one_side_and_its_verdict(device, verdicts):
    programs = check(Then(nn.Linear(8, 12), F.relu).to(device), torch.randn(4, 8, device=device))
    assert verdicts() == [b"library" if programs.calls else b"template"]


def test_a_contest_without_memory_goes_to_the_library_this_once(device, verdicts, before_each_run):
    def exhausted(side):
        raise torch.OutOfMemoryError

    before_each_run(exhausted)
    programs = check(Then(nn.Linear(8, 12), F.relu).to(device), torch.randn(4, 8, device=device))
    assert (programs.calls, verdicts()) == (["aten.mm"], [])


def test_a_contest_at_dynamic_lengths(device, verdicts):
    convolution = Then(nn.Conv1d(2, 4, 3)).to(device)
    check(convolution, torch.randn(3, 2, 19, device=device), dynamic=True)
    assert len(verdicts()) == 1


def test_a_template_that_disagrees_with_the_library_never_wins(device, monkeypatch, verdicts):
    pointer = products.pointer
    monkeypatch.setattr(products, "pointer", lambda *args: pointer(*args).replace("in1", "in0"))
    a, b = torch.randn(2, 8, 8, device=device).unbind()
    with pytest.warns(RuntimeWarning, match="disagrees with the library"):
        y = torch.compile(lambda a, b: a @ b + 1, backend="warpfit")(a.clone(), b.clone())
    torch.testing.assert_close(y, a @ b + 1)
    assert verdicts() == [b"library"]


def test_invented_positions_may_be_out_of_range(device, verdicts):
    a, keys = torch.randn(4, 4, device=device), torch.arange(5, 9, device=device)
    programs = check(lambda a, keys: a @ a + a.index_select(0, keys - 5), a, keys)
    assert len(verdicts()) == 1
    # The tuner invents its data from the declaration.
    assert ": i32 values(0, 1)\n" in programs.launches[0].source.text
