"""Eager attention that the probe recognises, as gpt-oss has it: in training and in generate()."""

import copy
import inspect

import pytest
import tiny_models
import torch
import transformers
from adapted import assert_as_accurate_as_stock
from batches import RIGHT, gradients, other, padded, restarting
from generation import assert_same_cache, beside_stock, cache_of, generate, prompt, tiny
from kernel_spy import spying
from steps import Rows, assert_like_stock, assert_near, loss_and_backward
from torch import nn
from transformers.models.gpt_oss import modeling_gpt_oss

import warpfit
import warpfit.auto
from warpfit._hf import eager_attention
from warpfit._hf.masks import BandMask

LAYER, BLOCKED = "GptOssDecoderLayer", "blocked attention"


class Dense(nn.Module):
    """Takes the experts' place where a test is about attention alone."""

    def __init__(self, width):
        super().__init__()
        self.projection = nn.Linear(width, width)

    def forward(self, x):
        return self.projection(x), None


def gpt_oss(device, dtype=torch.float32, *, has_experts=False, **overrides):
    sizes = {"vocab_size": tiny_models.VOCABULARY, "hidden_size": 32, "intermediate_size": 32}
    sizes |= {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2}
    sizes |= {"head_dim": 16, "sliding_window": 5, "initializer_range": 0.1, "pad_token_id": 0}
    sizes |= {"num_local_experts": 4, "num_experts_per_tok": 2}
    torch.manual_seed(0)
    config = transformers.GptOssConfig(**sizes | overrides)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    for layer in model.model.layers:
        nn.init.normal_(layer.self_attn.sinks, 1, 1)
        layer.mlp = layer.mlp if has_experts else Dense(config.hidden_size)
    model.generation_config.eos_token_id = None
    return model.to(device, dtype).train()


@pytest.fixture
def dense_masks(monkeypatch):
    """The lazy masks whose elements have been read."""
    read, value = [], BandMask.value
    monkeypatch.setattr(BandMask, "value", lambda mask: read.append(mask) or value(mask))
    return lambda: [mask for mask in read if len(mask) > 1 or mask.shape[-1] != 5]  # Not a probe's.


def whole(device):
    ids = tiny_models.tokens(device=device)
    return {"input_ids": ids, "labels": ids}


def assert_served(rows):
    assert BLOCKED in rows.replaced("attention")
    assert not rows.left("attention")
    assert all("rope" in ops for ops in rows.replaced(LAYER))
    assert rows.replaced(LAYER)


@pytest.mark.parametrize("reentrant", [None, False, True])
def test_a_layer_is_one_program_with_no_dense_mask(reentrant, device, dense_masks):
    model, rows = gpt_oss(device), Rows()
    if reentrant is not None:
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_like_stock(model, loss_and_backward(**whole(device)))
    assert_served(rows)
    assert not rows.left(LAYER)
    assert not dense_masks()


def test_with_its_experts(device, dense_masks):
    rows = Rows()
    assert_like_stock(gpt_oss(device, has_experts=True), loss_and_backward(**whole(device)))
    assert_served(rows)
    assert not dense_masks()


def test_the_sinks_alone_get_float64s_gradient(device):
    model, rows = gpt_oss(device).requires_grad_(False), Rows()
    for layer in model.model.layers:
        layer.self_attn.sinks.requires_grad_()
    exact, run = copy.deepcopy(model).double(), loss_and_backward(**whole(device))
    run(model)
    with warpfit.disabled():
        run(exact)
    assert_near({name: x.double() for name, x in gradients(model).items()}, gradients(exact), 1e-4)
    assert_served(rows)


@pytest.mark.parametrize("autocast", [False, True])
def test_in_16_bits(autocast, device):
    model, rows = gpt_oss(device, torch.float32 if autocast else torch.bfloat16), Rows()

    def run(model):
        with torch.autocast(device.type, torch.bfloat16, enabled=autocast):
            logits = model(tiny_models.tokens(device=device), use_cache=False).logits
        logits.double().sin().sum().backward()
        return logits.detach()

    assert_as_accurate_as_stock(model, run)
    assert sum(rows.replaced("attention").values()) == 2
    assert not rows.left("attention")


@pytest.mark.parametrize("trains", [False, True])
def test_padding_gets_stocks_results_too(trains, device, dense_masks):
    batch, rows = padded(device, *RIGHT, slice(4), slice(None)), Rows()

    def run(model):
        with torch.set_grad_enabled(trains):
            logits = model(**batch).logits
        if trains:
            logits.sin().sum().backward()
        return logits.detach()

    assert_like_stock(gpt_oss(device), run)
    assert_served(rows)
    assert not dense_masks()


def test_packed_samples_stay_apart(device, dense_masks):
    model, ids, rows = gpt_oss(device), tiny_models.tokens(1, 13, device), Rows()
    packed = model(ids, position_ids=restarting([6, 7], device), use_cache=False).logits
    with warpfit.disabled():
        apart = torch.cat([model(part).logits for part in ids.split([6, 7], 1)], 1)
    assert_near(packed, apart, 1e-5)
    assert_served(rows)
    assert not dense_masks()


def test_whoever_asks_gets_stocks_weights(device):
    def run(model):
        outputs = model(**whole(device), output_attentions=True)
        (outputs.loss + sum(each.square().sum() for each in outputs.attentions)).backward()
        return outputs.attentions

    rows = Rows()
    assert_like_stock(gpt_oss(device), run)
    assert rows.left("attention") == {"its weights are returned": 2}


@pytest.mark.parametrize("writes", [False, True])
def test_a_hook_gets_stocks_mask(writes, device):
    def run(model):
        seen = []

        def look(_module, _args, kwargs):
            if writes:
                kwargs["attention_mask"][..., 0] = -1.0
            seen.append(kwargs["attention_mask"].clone())

        for layer in model.model.layers:
            layer.register_forward_pre_hook(look, with_kwargs=True)
        return loss_and_backward(**whole(device))(model), [each.clamp(min=-9) for each in seen]

    rows = Rows()
    assert_like_stock(gpt_oss(device), run)
    assert bool(rows.left("attention")) == writes


def test_dropout_and_a_filled_cache_are_left_to_stock(device):
    def run(model):
        torch.manual_seed(0)
        ids = tiny_models.tokens(device=device)
        first = model(ids[:, :9])
        return first.logits, model.eval()(ids[:, 9:], past_key_values=first.past_key_values).logits

    rows = Rows()
    assert_like_stock(gpt_oss(device, attention_dropout=0.5), run)
    assert rows.left("attention").keys() == {"it has dropout", "it has more keys than queries"}


def test_a_compiled_layer_gets_a_dense_mask(device):
    model, ids = gpt_oss(device, num_hidden_layers=1), tiny_models.tokens(device=device)
    expected = model(ids, use_cache=False).logits
    model.model.layers[0].compile(backend="eager", fullgraph=True)
    assert_near(model(ids, use_cache=False).logits, expected, 1e-5)


def edited(old, new):
    source, scope = inspect.getsource(modeling_gpt_oss.eager_attention_forward), {}
    assert old in source
    exec(source.replace(old, new), vars(modeling_gpt_oss), scope)
    return scope["eager_attention_forward"]


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("* scaling", "* scaling * getattr(module, 'gain', 1)"),
        ("* scaling", ".clamp(max=50) * scaling"),
        ("module.sinks", "module.sinks.flip(0)"),
    ],
)
def test_another_function_is_not_recognised(old, new):
    assert eager_attention.is_recognised(edited(old, old), True)
    assert not eager_attention.is_recognised(edited(old, new), True)


@pytest.mark.parametrize("name", ["eager_attention_forward", "repeat_kv"])
def test_a_function_that_is_replaced_later_is_called(name, device, monkeypatch):
    model, run = gpt_oss(device), loss_and_backward(**whole(device))
    run(model)
    others = {
        "eager_attention_forward": edited("* scaling", "* scaling * 3"),
        "repeat_kv": lambda x, copies: x.repeat(1, copies, 1, 1),
    }
    monkeypatch.setattr(modeling_gpt_oss, name, others[name])
    rows = Rows()
    assert_like_stock(model, run)
    assert not rows.replaced("attention")
    assert not eager_attention.serves(model)


@pytest.mark.parametrize("cache", [None, "static"])
def test_generate_with_sinks_and_both_kinds_of_layer(cache, device):
    model, inputs = gpt_oss(device).eval(), prompt(device, length=7)
    ours, stock = beside_stock(model, inputs, max_new_tokens=12, cache_implementation=cache)
    assert_same_cache(cache_of(ours), cache_of(stock))
    with warpfit.disabled():
        exact = generate(model.double(), inputs, max_new_tokens=12)
    assert_near(ours.logits, exact.logits, 1e-5)


def test_generate_with_its_experts(device):
    because = "no decoding program" if tiny_models.IS_VERSION_4 else None  # of those experts
    beside_stock(gpt_oss(device, has_experts=True).eval(), prompt(device), because)


def test_a_steps_rotation_and_sinks_are_in_one_kernel(device):
    calls = []

    def note(name, kernel, values):
        calls.append((name, values))
        kernel(*values)

    model = gpt_oss(device).eval()
    with spying(note):
        generate(model, prompt(device), max_new_tokens=2)
    *_, sinks, has_half_tables, _ = [values for name, values in calls if name == "attend"][-1]
    assert sinks is model.model.layers[1].self_attn.sinks
    assert has_half_tables


def test_generate_with_plain_eager_attention(device):
    beside_stock(tiny(device, attention="eager"), prompt(device))


def test_a_keyword_that_the_probe_did_not_set_leaves_generate_to_stock(device):
    model = other("gemma2", device, num_hidden_layers=1, head_dim=16, attn_logit_softcapping=0.01)
    model.set_attn_implementation("eager")
    beside_stock(model.eval(), prompt(device), "no decoding program", max_new_tokens=2)
