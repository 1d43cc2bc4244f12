"""Hopper's templates in a model's step, and the contests that put them there."""

import functools

import adapted
import pytest
import tiny_models
import torch
from adapted import assert_as_accurate_as_stock
from batches import PADDING, RIGHT, SKIPPED, padded
from hopper import random
from imitated_cards import imitate
from kernel_spy import spying
from steps import Rows, assert_like_stock, assert_near
from test_attention import by_formula, operands, with_gradients
from torch.utils.checkpoint import checkpoint

import warpfit.auto  # noqa: F401
from warpfit._core import runtime
from warpfit._ops import attention, contests, gemm, hopper_attention, lora
from warpfit._ops.boundaries import Boundaries

BF16 = torch.bfloat16
PRODUCTS = "matrix products"
# A program is rewritten for the templates when it is traced, so no other test has these sizes.
SIZES = {"num_hidden_layers": 1, "head_dim": 64, "num_attention_heads": 2, "intermediate_size": 136}
SIZES |= {"num_key_value_heads": 1}


@pytest.fixture
def card(hopper, monkeypatch):
    """The device of a process in which no contest has been held, and any call is worth one."""
    if hopper.type == "cpu":
        imitate((9, 0), monkeypatch)
    monkeypatch.setattr(contests, "DEVICE_TYPES", (hopper.type,))
    monkeypatch.setattr(lora, "KERNEL_DEVICES", (hopper.type,))
    monkeypatch.setattr(contests, "FEWEST_FLOPS", 0)
    monkeypatch.setattr(contests, "_standings", {})
    monkeypatch.setattr(contests, "_pace", contests._Pace())
    return hopper


@pytest.fixture
def winner(card, monkeypatch):
    """The same, where the templates have won every contest."""
    monkeypatch.setattr(contests, "_recalled", lambda _: contests._Standing("", True))
    return card


def step(batch, autocast=False):
    def run(model):
        with torch.autocast(model.device.type, BF16, enabled=autocast):
            logits = model(**batch | {"use_cache": False}).logits
        if logits.requires_grad:
            (logits.double().sin().sum(-1) * batch.get("attention_mask", 1)).sum().backward()
        return logits.detach()

    return run


def tokens(device):
    return {"input_ids": tiny_models.tokens(device=device)}


ALL_GEMMS = {"gemm", "gemm_glu", "gemm_glu_backward", "gemm_input_gradient", "gemm_weight_gradient"}


@pytest.mark.parametrize("family", ["qwen3-4b", "phi-4-mini"])
def test_a_layer_runs_on_the_templates(family, winner):
    rope = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4}}
    model, rows = tiny_models.model(family, winner, BF16, **SIZES, **rope), Rows()
    assert_as_accurate_as_stock(model, step(tokens(winner)))
    assert rows.replaced(PRODUCTS).keys() == ALL_GEMMS
    assert rows.replaced("attention") == {hopper_attention.NAME: 1}
    assert not rows.left(PRODUCTS)


def test_a_prefill_runs_on_the_templates(winner):
    model, rows = tiny_models.model("qwen3-4b", winner, BF16, **SIZES), Rows()
    with torch.no_grad():
        assert_as_accurate_as_stock(model, step(tokens(winner)))
    assert rows.replaced(PRODUCTS) == {"gemm": 5, "gemm_glu": 1}


def test_idle_padding_is_left_out_of_a_checkpointed_step(winner):
    model, rows = tiny_models.model("qwen3-4b", winner, BF16, **SIZES), Rows()
    model.gradient_checkpointing_enable({"use_reentrant": False})
    batch = padded(winner, *RIGHT)
    del batch["labels"]
    assert_as_accurate_as_stock(model, step(batch))
    assert rows.replaced(PADDING) == SKIPPED
    assert rows.replaced(PRODUCTS).keys() == ALL_GEMMS
    assert rows.replaced(PRODUCTS)["gemm"] == 5 + 4  # The recomputation ends before the last.
    assert rows.replaced("attention") == {hopper_attention.NAME: 2}


@pytest.mark.parametrize(("autocast", "rate"), [(True, 0.0), (True, 0.1), (False, 0.0)])
def test_an_adapter_is_a_step_of_its_product_if_it_has_that_precision(
    autocast, rate, winner, monkeypatch
):
    monkeypatch.setattr("warpfit._ir.running.COMPILED_AHEAD", ())  # Its launches would count.
    dense, names = tiny_models.model("qwen3-4b", winner, BF16, **SIZES), []
    dense.enable_input_require_grads()
    with spying(lambda name, kernel, values: (names.append(name), kernel(*values))):
        model = adapted.adapt(dense, r=8, lora_dropout=rate)
        assert_as_accurate_as_stock(model, step(tokens(winner), autocast))
    assert names.count("_low_rank_expand") == (7 + 4 if not autocast else 7 if rate else 0)
    assert ("_gemm_glu" in names) == autocast
    assert ("_gemm_glu_backward" in names) == (autocast and not rate)


@pytest.mark.parametrize("is_4bit", [False, True])
def test_the_residual_joins_an_adapted_product(is_4bit, winner, bitsandbytes):
    dense, sums = tiny_models.model("qwen3-4b", winner, BF16, **SIZES), []
    model = adapted.adapt(adapted.quantize(dense) if is_4bit else dense, r=8)

    def note(name, kernel, values):
        sums.append(name == "_gemm" and sum(x is not None for x in values) == 6)
        kernel(*values)

    with spying(note):
        step(tokens(winner), True)(model)  # A 4-bit module's first call is stock's.
        model.zero_grad()
        sums.clear()
        assert_like_stock(model, step(tokens(winner), True), 0.05)
    assert sum(sums) == 1


def test_a_gated_mlp_has_a_second_derivative(winner):
    mlp = tiny_models.model("qwen3-4b", winner, BF16, **SIZES).model.layers[0].mlp
    x, rows = random(26, 64, like=mlp.down_proj.weight), Rows()

    def run(twin):
        leaf = x.clone().requires_grad_()
        (slope,) = torch.autograd.grad(twin(leaf).square().sum(), leaf, create_graph=True)
        slope.square().sum().backward()
        return leaf.grad

    assert_like_stock(mlp, run, 3e-2)
    assert "gemm_glu" in rows.replaced(PRODUCTS)


@pytest.mark.parametrize("window", [None, 20])
def test_packed_rows_attend_within_their_samples(window, winner):
    (tensors, grad), rows = operands(2, 4, 2, 64, 64, winner, BF16), Rows()
    samples = Boundaries([64, 30, 34], winner)

    def apart(*heads):
        def attend(*sample):
            return by_formula(*(x.transpose(1, 2) for x in sample), 0.1, window)

        return samples.apart(attend, *(x.transpose(1, 2) for x in heads))

    ours = with_gradients(attention.packed_attention, tensors, grad, 0.1, window, samples)
    assert_near(ours, with_gradients(apart, [x.double() for x in tensors], grad.double()), 2**-7)
    assert rows.replaced("attention") == {hopper_attention.NAME: 1}


@pytest.mark.parametrize("starts_on_template", [False, True])
def test_a_recomputation_keeps_the_attention_of_its_forward_pass(starts_on_template, winner):
    (tensors, grad), rows = operands(1, 2, 1, 20, 64, winner, BF16), Rows()

    def attend(*heads):
        return attention.causal_attention(*heads, 0.1, 5).sin()

    def switched_in_between(*heads):
        (standing,) = contests._standings.values()
        standing.is_won = starts_on_template
        output = checkpoint(attend, *heads, use_reentrant=False)
        standing.is_won = not starts_on_template
        return output

    expected = with_gradients(attend, tensors, grad)
    assert_near(with_gradients(switched_in_between, tensors, grad), expected, 2**-6)
    assert rows.replaced("attention")[hopper_attention.NAME] == 1 + 2 * starts_on_template


def test_what_tma_cannot_read_goes_to_the_library(winner):
    like, rows = torch.empty(0, dtype=BF16, device=winner), Rows()
    x, weight = random(20 * 64 + 1, like=like)[1:].view(20, 64), random(24, 64, like=like)
    with torch.no_grad():
        assert torch.equal(gemm.product(x, weight, None), x @ weight.T)
    assert rows.left(PRODUCTS) == {"their rows are not aligned to 16 bytes": 1}


def test_deterministic_algorithms_stay_with_the_libraries(winner):
    assert contests.are_open(like := torch.empty(0, dtype=BF16, device=winner))
    torch.use_deterministic_algorithms(True)
    try:
        assert not contests.are_open(like)
    finally:
        torch.use_deterministic_algorithms(False)


class TestContests:
    @pytest.fixture
    def held(self, card, tmp_path, monkeypatch):
        """The templates and the verdicts of the contests that have been held."""
        own, verdicts = runtime.create(tmp_path, mode=1, emulate=True), []
        hold = contests._hold

        def noting(kind, standing):
            hold(kind, standing)
            verdicts.append((kind.template, own.verdict(standing.name)))

        monkeypatch.setenv("WARPFIT_MODE", "tune")
        monkeypatch.setattr(contests, "_hold", noting)
        monkeypatch.setattr(contests, "SUSTAINED_MS", 1)
        # An emulated search would take minutes.
        monkeypatch.setattr(runtime, "tuned_at_once", runtime.untuned)
        with runtime.replaced_by(own), runtime.untuned():
            yield verdicts

    @pytest.mark.filterwarnings("error")  # A mismatch warns.
    @pytest.mark.parametrize("has_adapters", [False, True])
    def test_each_template_agrees_with_its_library(self, has_adapters, held, card, monkeypatch):
        model = tiny_models.model("qwen3-4b", card, BF16, **SIZES)
        model.enable_input_require_grads()
        model = adapted.adapt(model, r=8) if has_adapters else model
        optimizer = torch.optim.SGD(model.parameters(), 0)
        batch = tokens(card) | {"position_ids": torch.arange(13, device=card)[None] % 7}
        step(batch if has_adapters else tokens(card), has_adapters)(model)
        assert not held
        monkeypatch.setenv("WARPFIT_TUNE_SECONDS", "inf")
        optimizer.step()
        expected = ALL_GEMMS - {"gemm_weight_gradient"} if has_adapters else ALL_GEMMS
        assert {name.lstrip("_") for name, _ in held} == {*expected, "attention"}
        assert {verdict for _, verdict in held} <= {"template", "library"}

    def test_one_is_held_at_a_time_and_a_later_process_has_its_verdict(self, held, card):
        like = torch.empty(0, dtype=BF16, device=card)
        x, narrow, wide = (random(count, 64, like=like) for count in (20, 8, 24))
        multiply = torch.no_grad()(functools.partial(gemm.product, x, bias=None))
        for weight in (narrow, wide, wide):
            multiply(weight)
        assert not held
        contests._pace.last -= contests._SECONDS_APART
        for weight in (narrow, narrow):
            multiply(weight)
        (_, verdict), (waiting, decided) = *held, contests._standings
        assert contests._standings[waiting].is_won is None
        assert contests._recalled(decided).is_won is (verdict == "template")

    @pytest.mark.parametrize("fills_gpu", [False, True])
    def test_templates_that_fill_the_gpu_take_over_once_compiled(
        self, fills_gpu, held, card, monkeypatch
    ):
        if fills_gpu:
            monkeypatch.setattr(gemm, "_ONE_WAVE", 0)
            monkeypatch.setattr(gemm, "_LONG_ENOUGH", 0)
            monkeypatch.setattr(hopper_attention, "_ENOUGH_BLOCKS", 0)
        model = tiny_models.model("qwen3-4b", card, BF16, **SIZES)
        contests._pace.has_steps, rows = True, Rows()
        step(tokens(card))(model)
        for standing in contests._pace.compiling:
            standing.compiler.join()
        assert not rows.replaced(PRODUCTS)
        model.zero_grad()
        torch.optim.SGD(model.parameters(), 0).step()
        assert_as_accurate_as_stock(model, step(tokens(card)))
        assert rows.replaced(PRODUCTS).keys() == (ALL_GEMMS if fills_gpu else set())
        assert (hopper_attention.NAME in rows.replaced("attention")) == fills_gpu
        assert (contests.generation() > 0) == fills_gpu
        assert not held

    @pytest.mark.parametrize("mode", ["tune", "frozen"])
    def test_a_later_process_starts_on_the_templates_in_its_cache(
        self, mode, held, card, tmp_path, monkeypatch
    ):
        def first_steps_templates():
            monkeypatch.setattr(contests, "_standings", {})
            monkeypatch.setattr(contests, "_pace", contests._Pace(has_steps=True))
            rows = Rows()
            step(tokens(card))(model)
            for standing in contests._pace.compiling:
                standing.compiler.join()
            return rows.replaced(PRODUCTS).keys(), rows.replaced("attention").keys()

        monkeypatch.setattr(gemm, "_ONE_WAVE", 0)
        monkeypatch.setattr(gemm, "_LONG_ENOUGH", 0)
        monkeypatch.setattr(hopper_attention, "_ENOUGH_BLOCKS", 0)
        monkeypatch.setattr(contests, "_CACHE_SECONDS", 60)
        model = tiny_models.model("qwen3-4b", card, BF16, **SIZES)
        assert not first_steps_templates()[0]
        torch.optim.SGD(model.parameters(), 0).step()
        step(tokens(card))(model)  # An emulator has kernels of its own to compile.
        monkeypatch.setenv("WARPFIT_MODE", mode)
        with runtime.replaced_by(runtime.create(tmp_path, emulate=True)):
            assert first_steps_templates() == (ALL_GEMMS, {hopper_attention.NAME})
            monkeypatch.setenv("WARPFIT_RECORD", str(tmp_path / "workload.toml"))
            assert bool(first_steps_templates()[0]) == (mode == "frozen")

    def test_a_frozen_process_keeps_the_library_where_it_has_no_template(
        self, card, tmp_path, monkeypatch
    ):
        monkeypatch.setenv("WARPFIT_MODE", "frozen")
        monkeypatch.setattr(contests, "_recalled", lambda _: contests._Standing("", True))
        x = random(24, 64, like=torch.empty(0, dtype=BF16, device=card))
        with runtime.replaced_by(runtime.create(tmp_path, emulate=True)), torch.no_grad():
            assert torch.equal(gemm.product(x, x, None), x @ x.T)

    def test_attention_that_trains_waits_for_an_optimizers_step(self, held, card, monkeypatch):
        monkeypatch.setenv("WARPFIT_TUNE_SECONDS", "inf")
        tensors, grad = operands(1, 2, 1, 20, 64, card, BF16)
        with_gradients(attention.causal_attention, tensors, grad, 0.1, 5)
        assert not held
        with torch.no_grad():
            attention.causal_attention(*tensors, 0.1, 5)
        assert len(held) == 1
        torch.optim.SGD([torch.zeros(1, requires_grad=True)], 0).step()
        assert len(held) == 2
