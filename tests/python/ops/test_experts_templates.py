"""The experts' kernels against float64: on the CPU, in emulation, or on a GPU."""

import pytest
import torch
from hopper import emulating
from kernel_spy import run_every_configuration, spying

from warpfit._core import runtime
from warpfit._ops import contests, experts_decoding, grouped
from warpfit._ops.experts import Operands, experts, reference
from warpfit._ops.gate import CLAMPED_AFTER, CLAMPED_BEFORE, Gate, fitted
from warpfit._ops.rms_norm import rms_norm

BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32
CLAMPED = Gate(0, CLAMPED_BEFORE, 1.5, 1.702, 1.0, True)
# Each has the gate, whether the weights are transposed, whether they have biases, and a rank.
FORMS = {
    "plain": (Gate(), False, False, 0),
    "adapted": (Gate(2, CLAMPED_AFTER, 1.5), False, False, 5),
    "biased": (CLAMPED, True, True, 0),
    "biased and adapted": (CLAMPED._replace(is_interleaved=False), True, True, 16),
}
FUSED = {"_grouped_gemm_glu", "_grouped_gemm_glu_backward"}


def skewed(tokens, count, each):
    """Every token takes expert 1, none takes expert 2, and some name one that is not there."""
    ranks = torch.rand(tokens, count)
    ranks[:, 1], ranks[:, 2] = 2, -1
    choices = ranks.topk(each).indices
    choices[3::7, -1] = count
    return choices


def operands(form, like, tokens, width, inner, count=5, each=2):
    _, is_transposed, has_bias, rank = form
    torch.manual_seed(0)

    def projection(outputs, inputs):
        rows, cols = (inputs, outputs) if is_transposed else (outputs, inputs)
        weight, bias = torch.randn(count, rows, cols) / inputs**0.5, torch.randn(count, outputs) / 2
        factors = torch.randn(count, rows, rank) / 8, torch.randn(count, rank, cols) / 8
        return weight, bias if has_bias else None, *(factors if rank else (None, None))

    x, residual = torch.randn(2, tokens, width)
    first, last = projection(2 * inner, width), projection(width, inner)
    floats = [
        x if x is None else x.to(like)
        for x in (x, torch.rand(tokens, each), residual, *first, *last)
    ]
    return [floats[0], skewed(tokens, count, each).to(like.device), *floats[1:]]


def ours(form, flat):
    return experts(*flat[:4], flat[4:8], flat[8:], *form[:2])


def by_formula(form, flat):
    return reference(Operands.of(flat), *form[:2])


def with_gradients(function, form, flat, dtype=None, frozen=()):
    leaves = [
        x.to(dtype or x.dtype).detach().requires_grad_(i not in frozen) if is_float(x) else x
        for i, x in enumerate(flat)
    ]
    y = function(form, leaves)
    dy = torch.linspace(-1, 2, y.numel(), device=y.device).view(y.shape).sin().to(flat[0].dtype)
    return [
        y,
        *torch.autograd.grad(y, [x for x in leaves if is_float(x) and x.requires_grad], dy.to(y)),
    ]


def is_float(x):
    return x is not None and x.is_floating_point()


def assert_as_accurate(found, stock, exact):
    for index, (own, theirs, true) in enumerate(zip(found, stock, exact, strict=True)):
        bound = 1.25 * (theirs - true).norm() + torch.finfo(own.dtype).eps * true.norm()
        assert (own - true).norm() <= bound, f"result {index}"


def check(form, like, *sizes, frozen=()):
    flat = operands(form, like, *sizes)
    exact = with_gradients(by_formula, form, flat, torch.float64, frozen)
    stock = with_gradients(by_formula, form, flat, None, frozen)
    found = with_gradients(ours, form, flat, None, frozen)
    assert_as_accurate(found, stock, exact)
    with torch.no_grad():
        assert torch.equal(ours(form, flat), found[0])


def names_in(work, on=None):
    names = set()
    with spying(lambda name, kernel, values: (names.add(name), kernel(*values)), on):
        work()
    return names


@pytest.fixture(autouse=True)
def _poisoned_memory(monkeypatch):
    """The rows that no kernel writes must not reach a result."""
    fresh = torch.Tensor.new_empty

    def poisoned(*args, **kwargs):
        made = fresh(*args, **kwargs)
        return made.fill_(torch.nan if made.is_floating_point() else 1 << 30)

    monkeypatch.setattr(torch.Tensor, "new_empty", poisoned)


@pytest.fixture
def wgmma(hopper, monkeypatch):
    monkeypatch.setattr(contests, "DEVICE_TYPES", (hopper.type,))
    return hopper


@pytest.mark.parametrize(("tokens", "each", "count"), [(1, 1, 3), (700, 3, 37), (40, 8, 1100)])
def test_the_sort_is_stable_and_pads_each_expert(tokens, each, count, hopper):
    choices, scores = skewed(tokens, count, each).to(hopper), torch.rand(tokens, each).to(hopper)
    offsets, places, owners, row_scores = grouped.sort(runtime.builtin, choices, scores, count)
    expected = []
    for expert in range(count):
        assert offsets[expert] * 64 == len(expected)
        pairs = (choices.flatten() == expert).nonzero()[:, 0].tolist()
        expected += pairs + [-1] * (-len(pairs) % 64)
    assert offsets[-1] * 64 == len(expected)
    pairs = torch.tensor(expected, device=hopper)
    assert torch.equal(owners[: len(pairs)], pairs // each)
    assert torch.equal(row_scores[: len(pairs)], scores.flatten()[pairs] * (pairs >= 0))
    assert torch.equal(
        pairs[places[choices < count].long()], (choices < count).flatten().nonzero()[:, 0]
    )
    assert (places[choices == count] == -1).all()


@pytest.mark.parametrize("form", FORMS)
def test_any_widths_on_a_cpu(form):
    assert "_grouped_mma" in names_in(lambda: check(FORMS[form], torch.empty(0), 70, 13, 7))


@pytest.mark.parametrize(("form", "dtype"), [("adapted", F16), ("biased and adapted", BF16)])
def test_on_the_tensor_cores_of_any_card(form, dtype, device, monkeypatch):
    monkeypatch.setattr(contests, "DEVICE_TYPES", ())
    like = torch.empty(0, dtype=dtype, device=device)
    names = names_in(lambda: check(FORMS[form], like, 70, 136, 24, 3), emulating())
    assert names >= {"_grouped_mma", "_grouped_mma_weight_gradient"}


@pytest.mark.parametrize("form", FORMS)
def test_on_hopper(form, wgmma):
    like = torch.empty(0, dtype=F16 if form == "plain" else BF16, device=wgmma)
    names = names_in(lambda: check(FORMS[form], like, 150, 200, 72))
    assert names >= {"_grouped_gemm", "_grouped_gemm_weight_gradient"}
    assert (names >= FUSED) == (not FORMS[form][1])


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("form", "has_wgmma"), [("adapted", True), ("biased", True), ("biased", False)]
)
def test_results_repeat_bit_for_bit(form, has_wgmma, hopper, monkeypatch):
    monkeypatch.setattr(contests, "DEVICE_TYPES", (hopper.type,) * has_wgmma)
    form = FORMS[form]
    flat = operands(form, torch.empty(0, dtype=BF16, device=hopper), 300, 392, 200)
    flat[9] = (
        None  # Its gradient would call cuBLAS, which dies under compute-sanitizer's racecheck.
    )
    first, second = (with_gradients(ours, form, flat) for _ in range(2))
    assert all(map(torch.equal, first, second))


def test_frozen_weights_get_no_products(wgmma):
    like = torch.empty(0, dtype=F16, device=wgmma)
    names = names_in(lambda: check(FORMS["plain"], like, 150, 200, 72, frozen=(4, 8)))
    assert names >= FUSED
    assert "_grouped_gemm_weight_gradient" not in names


def test_only_the_last_backward_pass_writes_over_the_first_projections(wgmma):
    x, *rest = operands(FORMS["plain"], torch.empty(0, dtype=BF16, device=wgmma), 40, 64, 64)
    y, in_place = ours(FORMS["plain"], [x.requires_grad_(), *rest]), []

    def note(name, launch, values):
        if name == "_grouped_gemm_glu_backward":
            in_place.append(values[2].data_ptr() == values[4].data_ptr())
        launch(*values)

    with spying(note, emulating()):
        first, last = (torch.autograd.grad(y, x, y, retain_graph=keeps) for keeps in (True, False))
    assert in_place == [False, True]
    assert torch.equal(*first, *last)


@pytest.mark.slow
@pytest.mark.parametrize("form", ["adapted", "biased"])
def test_every_configuration_on_hopper(form, wgmma):
    like = torch.empty(0, dtype=BF16, device=wgmma)
    sizes = (1500, 1032, 520, 24, 4) if like.is_cuda else (300, 392, 200)
    assert run_every_configuration(lambda: check(FORMS[form], like, *sizes), emulating()) >= 3


def test_a_second_derivative_takes_the_way_back():
    form, flat = (
        FORMS["biased and adapted"],
        operands(FORMS["biased and adapted"], torch.empty(0), 9, 8, 8),
    )

    def penalty(function):
        def of(form, leaves):
            (slope,) = torch.autograd.grad(
                function(form, leaves).square().sum(), leaves[0], create_graph=True
            )
            return slope

        return with_gradients(of, form, flat)

    torch.testing.assert_close(penalty(ours), penalty(by_formula), rtol=1e-4, atol=1e-3)


class TestDecoding:
    def exact(self, form, flat):
        return by_formula(form, [x.double() if is_float(x) else x for x in flat])

    @pytest.mark.parametrize("batch", [1, 8])
    @pytest.mark.parametrize("form", ["plain", "biased"])
    def test_given_choices(self, form, batch, hopper):
        form = FORMS[form]
        flat = operands(form, torch.empty(0, dtype=BF16, device=hopper), batch, 160, 64, 9, 5)
        flat[1][0, 3] = flat[1][0, 2]  # A table of hashes may name an expert twice.

        def run():
            y = experts_decoding.decode_experts(*flat[:4], flat[4:8], flat[8:], *form[:2])
            assert_as_accurate([y], [by_formula(form, flat)], [self.exact(form, flat)])

        if hopper.type == "cuda":
            run_every_configuration(run, emulating())
        assert names_in(run) == {"_experts_up", "_experts_down"}

    @pytest.mark.parametrize(("renormalises", "batch"), [(False, 3), (True, 8), (True, 9)])
    def test_the_router_gives_a_tie_to_the_first(self, renormalises, batch, hopper):
        form, like = FORMS["plain"], torch.empty(0, dtype=BF16, device=hopper)
        x, _, _, residual, *weights = operands(form, like, batch, 64, 32, 40)
        # Each logit is one element of the normed input, and three experts share it.
        router = torch.eye(64)[torch.arange(40) % 14].to(like)
        norm = torch.randn(64).to(like), 1e-6, 0.0, "before_weight"
        if batch > 8:  # Then it is PyTorch's topk, which has no rule on a CPU.
            router = torch.eye(40, 64).to(like)
        y = experts_decoding.decode_mixture(
            x,
            (router, None, 4, renormalises, F32),
            norm,
            residual,
            weights[:4],
            weights[4:],
            *form[:2],
        )
        normed = rms_norm(x, *norm[:2])
        shares, choices = (
            (normed @ router.t()).float().softmax(-1).sort(descending=True, stable=True)
        )
        scores = shares[:, :4] / (shares[:, :4].sum(-1, keepdim=True) if renormalises else 1)
        exact = self.exact(form, [normed, choices[:, :4], scores, residual, *weights])
        assert (y - exact).norm() <= 0.01 * exact.norm()


class TestFittingAGate:
    @pytest.mark.parametrize(
        "gate",
        [
            Gate(),
            Gate(1),
            Gate(2, is_interleaved=True),
            CLAMPED._replace(limit=7.0),
            Gate(0, CLAMPED_AFTER, 5.0),
        ],
    )
    def test_it_finds_each_form(self, gate):
        assert fitted(lambda both: gate(both), 12) == gate

    @pytest.mark.parametrize(
        "function",
        [
            lambda both: both[:, :6].relu() * both[:, 6:],
            lambda both: Gate()(both.flip(1)),
            lambda both: Gate()(both).clamp(max=1e4),
            lambda both: Gate()(torch.cat((both[:, :6].detach(), both[:, 6:]), 1)),
        ],
    )
    def test_it_refuses_any_other(self, function):
        assert fitted(function, 12) is None
