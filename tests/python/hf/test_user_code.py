"""A user's own modules and patches, beside the shortcuts that change a batch's shape."""

import copy
import dataclasses
import inspect

import pytest
import tiny_models
import torch
from batches import PADDING, RIGHT, padded, qwen, restarting
from generation import generate, prompt, tiny
from steps import Rows, assert_like_stock, assert_near, loss_and_backward
from test_packing import LENGTHS, PACKING, assert_like_apart
from torch import nn
from torch.nn import functional
from transformers.loss import loss_utils
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.models.qwen3 import modeling_qwen3
from user_modules import Applies

import warpfit
import warpfit.auto
from warpfit._hf.generate import prefill

SHARED = {}


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x: x.cumsum(1), "its cumsum runs along tokens"),
        (lambda x: x - x.mean(), "its mean runs along tokens"),
        (lambda x: x.roll(1, 1), "its roll runs along tokens"),
        (lambda x: x + x[:, :1], "its slice runs along tokens"),
        (lambda x: x @ (x.mT @ x), "its bmm runs along tokens"),
        (lambda x: (x @ x.mT) @ x, "its bmm pairs tokens"),
        (
            lambda x: functional.layer_norm(x, x.shape[1:]),
            "its native_layer_norm runs along tokens",
        ),
        (lambda x: functional.pad(x, (0, 0, 1, -1)), "its constant_pad_nd may mix tokens"),
        (lambda x: x + 0 * x.mT.reshape(x.shape), "its _unsafe_view may mix tokens"),
        (lambda x: x * (x.data_ptr() > 0), "it launches kernels of its own"),
        (lambda x: x if x[..., 0].isnan().any() else -x, "its steps depend on the data"),
        (
            lambda x: x * torch.arange(x.shape[1], device=x.device)[:, None],
            "it numbers tokens by their place in the row",
        ),
        (lambda x: x.softmax(-1).flip(2).unflatten(2, (2, -1)).cumsum(2).flatten(2), None),
    ],
)
def test_the_dry_run_finds_what_mixes_tokens(function, reason, device):
    model, ids, rows = qwen(device), tiny_models.tokens(1, 20, device), Rows()
    model.model.norm = Applies(function)
    assert_like_apart(model, ids, LENGTHS, 1e-3, position_ids=restarting(LENGTHS, device))
    assert rows.left(PACKING) == ({f"each runs on its own: {reason}": 1} if reason else {})


def test_a_module_sees_a_padded_batch_in_its_own_shape(device):
    model, rows = qwen(device), Rows()
    model.model.norm = Applies(lambda x: x * x.shape[1] ** -0.5)
    assert_like_stock(model, loss_and_backward(**padded(device, *RIGHT)))
    assert rows.left(PADDING) == {"Applies.forward is your own": 1}


class Leaves(nn.Module):
    def forward(self, x):
        SHARED["first"] = x
        return x


class Takes(nn.Module):
    def forward(self, x):
        return self.mixed(x)

    def mixed(self, x):
        return x + SHARED.pop("first").roll(1, 1) if SHARED else x


@dataclasses.dataclass
class ShiftsKeys:
    stock: object

    def __call__(self, *args):
        query, key = self.stock(*args)
        key = key.clone()
        key[:, :, 1:, 8:] = key[:, :, :-1, 8:].clone()
        return query, key


@pytest.mark.parametrize("how", ["through a global", "in place"])
def test_mixing_that_is_hard_to_see_leaks_nothing(how, device, monkeypatch):
    model, ids, rows = qwen(device), tiny_models.tokens(1, 20, device), Rows()
    if how == "in place":
        shifts = ShiftsKeys(modeling_qwen3.apply_rotary_pos_emb)
        monkeypatch.setattr(modeling_qwen3, "apply_rotary_pos_emb", shifts)
    else:
        model.model.layers[0].input_layernorm, model.model.norm = Leaves(), Takes()
    assert_like_apart(model, ids, LENGTHS, 1e-3, position_ids=restarting(LENGTHS, device))
    (reason,) = rows.left(PACKING)
    assert reason.endswith("runs along tokens")


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_a_scripted_part_takes_padded_and_packed_batches(device):
    model, ids = qwen(device), tiny_models.tokens(1, 20, device)
    model.model.layers[0].mlp.act_fn = torch.jit.script(nn.SiLU())
    assert_like_stock(model, loss_and_backward(**padded(device, *RIGHT)))
    assert_like_apart(model, ids, LENGTHS, position_ids=restarting(LENGTHS, device))


def test_a_late_patch_of_attention_sees_a_padded_batch_in_its_own_shape(device, monkeypatch):
    def by_length(query, *args, **kwargs):
        return stock(query * query.shape[2] ** 0.5, *args, **kwargs)

    model, stock = qwen(device, initializer_range=0.2), functional.scaled_dot_product_attention
    inputs, rows = padded(device, *RIGHT), Rows()
    model(**inputs).loss.backward()
    assert rows.replaced(PADDING)
    monkeypatch.setattr(functional, "scaled_dot_product_attention", by_length)
    with warpfit.disabled():
        expected = model(**inputs).logits
    assert_near(model(**inputs).logits, expected, 1e-4)


def scaled(stock):
    return lambda x, *args, **kwargs: stock(1.1 * x, *args, **kwargs)


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (loss_utils, "fixed_cross_entropy"),
        (functional, "cross_entropy"),
        (functional, "linear"),
        (functional, "scaled_dot_product_attention"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_a_patch_that_comes_after_the_first_step_holds(owner, name, device, monkeypatch):
    model, ids = qwen(device, initializer_range=0.2), tiny_models.tokens(device=device)
    step = loss_and_backward(input_ids=ids, labels=ids, use_cache=False)
    step(copy.deepcopy(model))
    before, rows = model(ids, labels=ids).loss, Rows()
    monkeypatch.setattr(owner, name, scaled(getattr(owner, name)))
    assert_like_stock(model, step)
    with torch.no_grad():
        assert_like_stock(model, lambda twin: twin(ids, labels=ids).loss)
        assert not torch.allclose(model(ids, labels=ids).loss, before)
    reasons = rows.left("attention") | rows.left("language-model loss")
    assert (f"{name} has been replaced" in reasons) == (name != "linear")


def steering_attention(monkeypatch):
    def steered(*args, **kwargs):
        y, weights = stock(*args, **kwargs)
        return torch.cat((y[:, :-1], y[:, -1:] + 2), 1), weights

    stock = ALL_ATTENTION_FUNCTIONS["sdpa"]
    monkeypatch.setitem(ALL_ATTENTION_FUNCTIONS._local_mapping, "sdpa", steered)


def rope_by_row(monkeypatch):
    def turned(q, k, *args):
        return stock(q * torch.arange(1, len(q) + 1, device=q.device).view(-1, 1, 1, 1), k, *args)

    stock = modeling_qwen3.apply_rotary_pos_emb
    monkeypatch.setattr(modeling_qwen3, "apply_rotary_pos_emb", turned)


def first_logits(model, inputs):
    seen = []
    options = {"return_dict_in_generate": False, "output_logits": False, "max_new_tokens": 1}
    generate(model, inputs, **options, logits_processor=[lambda _, x: seen.append(x.clone()) or x])
    return seen


@pytest.mark.parametrize("patch", [steering_attention, rope_by_row])
def test_a_patch_sees_every_row_of_a_prefill(patch, device, monkeypatch):
    monkeypatch.setattr(prefill, "_LEAST_PADDING", 1)
    model, rows = tiny(device), Rows()
    inputs = {name: x[[0, 3, 3, 2]] for name, x in prompt(device, 4).items()}
    with torch.inference_mode():
        first_logits(model, inputs)
    assert rows.replaced("padded prompts")
    patch(monkeypatch)
    assert_like_stock(model, lambda twin: first_logits(twin, inputs))


@pytest.mark.skipif(tiny_models.IS_VERSION_4, reason="it keeps its RoPE's settings elsewhere")
def test_padding_may_have_the_position_that_dynamic_rope_follows(device, monkeypatch):
    monkeypatch.setattr(prefill, "_LEAST_PADDING", 1)
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0}
    model, inputs = tiny(device, rope_parameters=rope, max_position_embeddings=8), prompt(device, 4)
    mask = inputs["attention_mask"]
    inputs["position_ids"] = (mask.cumsum(1) - 1).masked_fill(mask == 0, 1000)
    assert_like_stock(model, lambda twin: first_logits(twin, inputs))


def test_a_layer_keeps_the_names_of_its_arguments(device):
    (model := qwen(device))(tiny_models.tokens(device=device))
    assert hasattr(modeling_qwen3.Qwen3MLP.forward, "__wrapped__")
    assert inspect.getfullargspec(model.model.layers[0].mlp.forward).args == ["self", "x"]
