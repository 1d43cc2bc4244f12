import pytest
import references
import tiny_models
import torch
from kernel_spy import spy_on_sdpa
from steps import TWO_KINDS_OF_LAYER, Rows, assert_like_stock, assert_near, loss_and_backward
from torch._subclasses import FakeTensorMode
from torch.nn import functional

import warpfit
import warpfit.auto
from warpfit._compat import capture
from warpfit._hf.masks import BandMask
from warpfit._ops import attention, attention_plans, blocked_attention
from warpfit._ops import padded_attention as padded
from warpfit._ops.padded_attention import padded_attention
from warpfit._ops.padding import Padding

BLOCKED = "blocked attention"
WINDOWED = "flash attention with a window"


def operands(batch, heads, key_heads, length, width, device, dtype):
    """Slices of one buffer, laid out as a fused projection leaves them."""
    torch.manual_seed(0)
    packed = torch.randn(batch, length, heads + 2 * key_heads, width).to(device, dtype)
    parts = packed.transpose(1, 2).split([heads, key_heads, key_heads], 1)
    return parts, torch.randn(batch, length, heads, width).to(device, dtype)


def by_formula(query, key, value, scale, window):
    key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
    positions = torch.arange(query.shape[2], device=query.device)
    distance = positions[:, None] - positions
    hidden = (distance < 0) | (distance >= (window or len(positions)))
    scores = (query @ key.mT * scale).masked_fill(hidden, -torch.inf)
    return (scores.softmax(-1) @ value).transpose(1, 2)


def with_gradients(function, tensors, grad, *settings):
    leaves = [x.detach().requires_grad_() for x in tensors]
    output = function(*leaves, *settings)
    return [x.double() for x in (output, *torch.autograd.grad(output, leaves, grad))]


def check(shape, window, device, dtype):
    tensors, grad = operands(*shape, device, dtype)
    settings = shape[-1] ** -0.5, window
    ours = with_gradients(attention.causal_attention, tensors, grad, *settings)
    exact = with_gradients(by_formula, [x.double() for x in tensors], grad.double(), *settings)
    assert_near(ours, exact, 1e-5 if dtype == torch.float32 else torch.finfo(dtype).eps)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(
    ("shape", "window"),
    [((1, 4, 2, 65, 264), None), ((2, 2, 2, 63, 512), 2), ((2, 3, 1, 150, 12), 70)],
)
def test_blocked_attention_matches_the_formula(shape, window, dtype, device, monkeypatch):
    monkeypatch.setattr(blocked_attention, "MOST_QUERIES", 64)
    rows = Rows()
    check(shape, window, device, dtype)
    assert rows.replaced("attention") == {BLOCKED: 1}


def test_a_row_longer_than_a_block_of_threads(device):
    check((1, 1, 1, 2101, 4), 2100, device, torch.float32)


def test_large_scores_do_not_overflow(device):
    tensors, grad = operands(1, 2, 1, 20, 264, device, torch.float32)
    ours = with_gradients(attention.causal_attention, tensors, grad, 3.0, None)
    exact = with_gradients(by_formula, [x.double() for x in tensors], grad.double(), 3.0, None)
    assert_near(ours, exact, 1e-4)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("shape", "window", "kernel"),
    [
        ((1, 8, 2, 2048, 512), None, BLOCKED),
        ((2, 8, 2, 1099, 512), None, BLOCKED),
        ((2, 8, 2, 1099, 256), 512, WINDOWED),
        ((1, 4, 4, 130, 64), 2, WINDOWED),
        ((2, 6, 2, 301, 128), None, "flash attention"),
    ],
)
def test_each_route_on_a_gpu(shape, window, kernel):
    rows = Rows()
    check(shape, window, "cuda", torch.bfloat16)
    assert rows.replaced("attention") == {kernel: 1}


@pytest.mark.parametrize("window", [None, 8])
def test_the_flash_call_fits_pytorchs_schema(window):
    with FakeTensorMode():
        query = torch.empty(2, 8, 33, 64, device="cuda", dtype=torch.bfloat16)
        key = torch.empty(2, 2, 33, 64, device="cuda", dtype=torch.bfloat16)
        assert attention._flash(query, key, key, 0.1, window).shape == (2, 33, 8, 64)


class TestPlans:
    @pytest.fixture(autouse=True)
    def _fresh(self, monkeypatch):
        for name in ("_planned", "_flops_on_flash", "_this_step", "_last_step"):
            empty = getattr(attention_plans, name).copy()
            empty.clear()
            monkeypatch.setattr(attention_plans, name, empty)

    @staticmethod
    def planned(lengths):
        optimizer = torch.optim.SGD([torch.zeros(1)])
        verdicts = []
        for length in lengths:
            query = torch.empty(1, 32, length, 128, device="meta")
            # The layers of a step, and their recomputation, must agree.
            (verdict,) = {attention_plans.deserves_plan(query) for _ in range(36)}
            verdicts.append(verdict)
            optimizer.step()
        return verdicts

    def test_a_steady_length_has_a_plan_from_the_start(self):
        assert all(self.planned([4096] * 3))

    def test_changing_lengths_build_one_plan(self):
        assert sum(self.planned(range(200, 4096, 20))) == 1

    def test_a_length_that_settles_gets_a_plan(self):
        assert self.planned([2000, 4096, 4096, 4096]) == [True, False, False, True]

    def test_a_frequent_length_earns_a_plan(self):
        verdicts = self.planned(n for other in range(1000, 1040) for n in (other, 4096))
        assert not verdicts[1]
        assert verdicts[-1]
        assert sum(verdicts[::2]) == 1


def windowed(device):
    return tiny_models.model("mistral-7b", device, sliding_window=5)


@pytest.mark.parametrize("use_cache", [False, True])
@pytest.mark.parametrize("length", [4, 5, 6, 13])
def test_a_window_needs_no_mask(length, use_cache, device, sdpa_masks):
    ids, rows = tiny_models.tokens(2, length, device), Rows()
    inputs = {"input_ids": ids, "labels": ids, "attention_mask": torch.ones_like(ids)}
    assert_like_stock(windowed(device), loss_and_backward(**inputs, use_cache=use_cache))
    assert not sdpa_masks
    assert (BLOCKED in rows.replaced("attention")) == (length > 5)


@pytest.mark.parametrize("reentrant", [None, False, True])
def test_windows_and_wide_heads_in_one_model(reentrant, device, sdpa_masks):
    model = tiny_models.model("gemma-4-e4b", device, global_head_dim=264, **TWO_KINDS_OF_LAYER)
    if reentrant is not None:
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    ids, rows = tiny_models.tokens(device=device), Rows()
    assert_like_stock(model, loss_and_backward(input_ids=ids, labels=ids), 1e-3)
    assert not sdpa_masks
    assert rows.replaced("attention")[BLOCKED] >= 2


@pytest.mark.parametrize("columns", [slice(4, None), slice(4)], ids=["right", "left"])
def test_padding_needs_no_dense_mask(columns, device, sdpa_masks):
    ids = tiny_models.tokens(device=device)
    mask = torch.ones_like(ids)
    mask[0, columns] = 0
    run = loss_and_backward(input_ids=ids, labels=ids, attention_mask=mask)
    assert_like_stock(windowed(device), run)
    assert all(each.shape[-1] < 5 for each in sdpa_masks)  # at most a window's worth of keys


@pytest.mark.parametrize("is_sorted", [False, True])
@pytest.mark.parametrize("window", [None, 1, 7, 40])
@pytest.mark.parametrize("spans", [[(0, 33), (0, 5), (0, 0), (4, 30), (0, 32)], [(0, 32), (0, 33)]])
def test_padded_attention_is_sdpa_with_the_dense_mask(spans, window, is_sorted, device):
    dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
    columns = torch.arange(33)
    is_real = torch.stack([(start <= columns) & (columns < end) for start, end in spans])
    padding = Padding(is_real, device, is_sorted=is_sorted)
    tensors, grad = operands(len(spans), 4, 2, 33, 16, device, dtype)
    mask = references.band((33, 33), window, device) & is_real[:, None, None].to(device)

    def ours(*heads):
        if not is_sorted:
            return padded_attention(*heads, 0.25, window, padding)
        row = (padding.sort(x.transpose(1, 2).flatten(0, 1))[None].transpose(1, 2) for x in heads)
        return padding.as_batch(padded_attention(*row, 0.25, window, padding))

    def stock(query, key, value):
        key, value = (x.repeat_interleave(2, 1) for x in (key, value))
        return functional.scaled_dot_product_attention(query, key, value, mask).transpose(1, 2)

    found, expected = (with_gradients(each, tensors, grad) for each in (ours, stock))
    tolerance = 1e-5 if dtype == torch.float32 else 1e-2
    torch.testing.assert_close(found, expected, rtol=4 * tolerance, atol=4 * tolerance)
    if not is_sorted:
        assert torch.equal(padding.dense_mask(window, device), mask)


@pytest.mark.parametrize("window", [None, 3])
def test_blind_queries_where_sdpa_makes_a_mask_finite(window, monkeypatch):
    def as_for_cudnn(query, key, value, mask=None, **options):
        bias = None if mask is None else torch.where(mask, 0.0, -65504.0).to(query.dtype)
        return sdpa(query, key, value, bias, **options)

    sdpa, cpu = functional.scaled_dot_product_attention, torch.device("cpu")
    spy_on_sdpa(monkeypatch, as_for_cudnn)
    monkeypatch.setattr(padded, "_probe", padded._probe.__wrapped__)
    is_real = torch.tensor([[0, 0, 1, 1, 0, 0, 0, 0], [0] * 8, [1] * 8]).bool()
    tensors, grad = operands(3, 2, 2, 8, 16, cpu, torch.float64)
    found = with_gradients(padded_attention, tensors, grad, 0.25, window, Padding(is_real, cpu))
    mask = references.band((8, 8), window, cpu) & is_real[:, None, None]
    expected = with_gradients(lambda *x: as_for_cudnn(*x, mask).transpose(1, 2), tensors, grad)
    assert expected[0][1].all()
    assert_near(found, expected, 1e-6)


def test_autocast_leaves_a_padded_batch_in_float64(device):
    tensors, _ = operands(1, 2, 2, 4, 8, device, torch.float64)
    padding = Padding(torch.arange(4)[None] < 3, device)
    expected = padded_attention(*tensors, 0.25, None, padding)
    with torch.autocast(device.type, torch.bfloat16):
        torch.testing.assert_close(padded_attention(*tensors, 0.25, None, padding), expected)


def test_inference_keeps_stocks_outputs_at_padded_positions(device):
    ids = tiny_models.tokens(device=device)
    mask = torch.ones_like(ids)
    mask[0, 10:] = 0
    with torch.no_grad():
        assert_like_stock(windowed(device), lambda model: model(ids, attention_mask=mask).logits)


def test_a_mask_that_is_read_between_a_layer_and_its_recomputation(device):
    model, ids = windowed(device), tiny_models.tokens(device=device)
    model.gradient_checkpointing_enable({"use_reentrant": False})
    seen = []
    model.model.layers[1].register_forward_pre_hook(
        lambda _module, _args, kwargs: seen.append(int(kwargs["attention_mask"].sum())),
        with_kwargs=True,
    )
    assert_like_stock(model, loss_and_backward(input_ids=ids, labels=ids))
    assert set(seen) == {2 * (1 + 2 + 3 + 4 + 9 * 5)}


def test_packed_samples_stay_apart(device):
    model, ids = windowed(device), tiny_models.tokens(1, 13, device)
    positions = torch.cat([torch.arange(6), torch.arange(7)]).to(device)[None]
    packed = model(ids, position_ids=positions, use_cache=False).logits
    assert_near(packed, torch.cat([model(part).logits for part in ids.split([6, 7], 1)], 1), 1e-5)


def test_more_tokens_on_a_filled_cache(device):
    model, ids = windowed(device).eval(), tiny_models.tokens(device=device)
    with torch.no_grad():
        cache = model(ids[:, :11]).past_key_values
        continued = model(ids[:, 11:], past_key_values=cache).logits
        with warpfit.disabled():
            assert_near(continued, model(ids).logits[:, 11:], 1e-5)


def test_a_capture_gets_no_dense_mask(device, sdpa_masks, monkeypatch):
    from transformers import masking_utils

    model, ids = tiny_models.model("qwen3-4b", device), tiny_models.tokens(device=device)
    expected = model(ids).logits
    monkeypatch.setattr(masking_utils, "is_tracing", lambda *_: True, raising=False)
    monkeypatch.setattr(capture, "capturing", lambda _: True)
    assert_near(model(ids, use_cache=False).logits, expected, 1e-5)
    assert not sdpa_masks
    # Positions from the caller cannot be read, and may describe packed samples.
    model(ids, use_cache=False, position_ids=torch.arange(13, device=device)[None])
    assert sdpa_masks


def test_dropout_is_left_to_stock(device):
    model = tiny_models.model("mistral-7b", device, sliding_window=5, attention_dropout=0.5)
    ids, rows = tiny_models.tokens(device=device), Rows()

    def run(model):
        torch.manual_seed(1)
        return model(ids).logits

    assert_like_stock(model, run)
    assert "it has dropout" in rows.left("attention")


def test_a_band_mask_is_an_ordinary_mask_to_other_code():
    mask = BandMask(1, 3, 2, torch.device("cpu"))
    assert mask.detach().is_intact
    assert mask.int().tolist() == [[[[1, 0, 0], [1, 1, 0], [0, 1, 1]]]]
    assert mask.is_intact
    mask[0][0, 2, 0] = True
    assert not mask.is_intact
    assert mask[0, 0, 2].all()


def test_a_slice_of_all_of_a_band_mask_is_still_a_description_of_it():
    mask = BandMask(1, 3, 2, torch.device("cpu"))
    whole = mask[:, :, 0:, :]
    assert type(whole) is BandMask
    assert type(mask[:, :, 1:]) is torch.Tensor
    whole[0, 0, 2, 0] = True
    assert not mask.is_intact
    assert not whole.is_intact
    assert mask[0, 0, 2].all()
