"""Each route of attention and of the loss, on the CPU, with the refusals of a card imitated."""

import pytest
import references
import tiny_models
import torch
from batches import RIGHT, padded, qwen
from imitated_cards import CPU, SDPA, imitate
from steps import Rows, assert_like_stock, assert_near
from test_attention import by_formula, operands, with_gradients

from warpfit import ops
from warpfit._ops import attention
from warpfit._ops.boundaries import Boundaries
from warpfit._ops.padded_attention import padded_attention
from warpfit._ops.padding import Padding

CAPABILITIES = {
    "T4": (7, 5),
    "A100": (8, 0),
    "RTX 4090": (8, 9),
    "B200": (10, 0),
    "RTX 5090": (12, 0),
}
DTYPES = [torch.float32, torch.float16, torch.bfloat16]


@pytest.fixture(params=CAPABILITIES.values(), ids=CAPABILITIES)
def card(request, monkeypatch):
    imitate(request.param, monkeypatch)
    return request.param


def tolerance(dtype):
    return 1e-5 if dtype == torch.float32 else 2 * torch.finfo(dtype).eps


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("width", "window"), [(16, None), (16, 5), (264, None)])
def test_causal_attention(width, window, dtype, card):
    (tensors, grad), rows = operands(2, 4, 2, 19, width, CPU, dtype), Rows()
    ours = with_gradients(attention.causal_attention, tensors, grad, 0.1, window)
    exact = with_gradients(by_formula, [x.double() for x in tensors], grad.double(), 0.1, window)
    assert_near(ours, exact, tolerance(dtype))
    is_flash = card >= (8, 0) and dtype != torch.float32 and width == 16
    assert any("flash" in route for route in rows.replaced("attention")) == is_flash


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("window", [None, 20])
@pytest.mark.parametrize("layout", ["padded", "packed"])
def test_attention_in_unequal_samples_keeps_no_more_than_stock(layout, window, dtype, card):
    tensors, grad = operands(2, 4, 2, 64, 16, CPU, dtype)
    mask = references.band((64, 64), window, CPU)
    if layout == "padded":
        is_real = torch.arange(64) < torch.tensor([[64], [30]])
        ours, samples, mask = padded_attention, Padding(is_real, CPU), mask & is_real[:, None, None]
    else:
        ours, samples = attention.packed_attention, Boundaries([64, 30, 34], CPU)
        owners = samples.owners().view(2, 1, 64, 1)
        mask = mask & (owners == owners.mT)

    def stock(query, key, value, *_):
        key, value = (x.repeat_interleave(2, 1) for x in (key, value))
        return SDPA(query, key, value, mask, scale=0.1).transpose(1, 2)

    def results_and_bytes(function, tensors):
        kept = {}

        def note(x):
            kept[x.untyped_storage().data_ptr()] = x.untyped_storage().nbytes()
            return x

        leaves = [x.contiguous().requires_grad_() for x in tensors]
        with torch.autograd.graph.saved_tensors_hooks(note, lambda x: x):
            output = function(*leaves, 0.1, window, samples)
        results = output, *torch.autograd.grad(output, leaves, grad.to(output.dtype))
        return [x.double() for x in results], sum(kept.values())

    found, size = results_and_bytes(ours, tensors)
    assert_near(found, results_and_bytes(stock, [x.double() for x in tensors])[0], tolerance(dtype))
    assert size <= results_and_bytes(stock, tensors)[1]


def test_a_padded_batch_whose_samples_have_one_token_each(card):
    (tensors, grad), is_real = operands(2, 4, 2, 3, 16, CPU, torch.float16), torch.arange(3) < 1
    ours = with_gradients(
        padded_attention, tensors, grad, 0.1, None, Padding(is_real.repeat(2, 1), CPU)
    )

    def stock(*heads):
        return SDPA(*heads, is_real[None], scale=0.1, enable_gqa=True).transpose(1, 2)

    expected = with_gradients(stock, [x.double() for x in tensors], grad.double())
    torch.testing.assert_close(ours, expected, rtol=5e-3, atol=5e-3)


def test_grouped_heads_in_float32_keep_stocks_second_derivative(card):
    def penalty_gradients(attend):
        leaves = [x.requires_grad_() for x in operands(1, 4, 2, 9, 16, CPU, torch.float32)[0]]
        loss = attend(*leaves, 0.3, None).square().sum()
        slopes = torch.autograd.grad(loss, leaves, create_graph=True)
        return torch.autograd.grad(sum(x.square().sum() for x in slopes), leaves)

    assert_near(penalty_gradients(attention.causal_attention), penalty_gradients(by_formula), 1e-4)


@pytest.mark.parametrize("reads_padding", [False, True])
def test_a_padded_step_with_checkpointing(reads_padding, card):
    def run(model):
        outputs = model(**padded(CPU, *RIGHT, slice(4)))
        (outputs.logits.float().square().sum() if reads_padding else outputs.loss).backward()
        return outputs.logits

    model, rows = qwen(CPU, dtype=torch.float16), Rows()
    model.gradient_checkpointing_enable({"use_reentrant": False})
    assert_like_stock(model, run, 1e-2)
    assert bool(rows.replaced("padding")) != reads_padding
    assert ("variable-length flash attention" in rows.replaced("attention")) == (card >= (8, 0))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_the_chunked_loss(dtype, card):
    torch.manual_seed(0)
    tensors, labels = (
        (torch.randn(20, 16).to(dtype), torch.randn(40, 16).to(dtype)),
        torch.arange(20),
    )

    def ours(hidden, weight):
        return ops.linear_cross_entropy(hidden, weight, labels, chunk_rows=8)

    def exact(hidden, weight):
        return references.cross_entropy(hidden @ weight.T, labels)

    expected = with_gradients(exact, [x.double() for x in tensors], None)
    assert_near(with_gradients(ours, tensors, None), expected, 4 * tolerance(dtype))


def test_a_vision_blocks_windows_are_one_flash_call_where_the_card_has_that(card):
    tower, rows = tiny_models.vision_tower("qwen2_5_vl", CPU, torch.bfloat16), Rows()
    patches, grids = torch.randn(72, 96).bfloat16(), torch.tensor([[1, 8, 6], [1, 4, 6]])

    def run(model):
        with torch.no_grad():
            return torch.utils._pytree.tree_leaves(model(patches, grids))[0]

    assert_like_stock(tower, run, 2e-2)
    assert rows.replaced("attention") == {"variable-length flash attention": 2} or card < (8, 0)
