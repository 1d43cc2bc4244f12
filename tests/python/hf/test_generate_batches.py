"""generate() as it is called for many samples: the sampler, equal prompts, ended rows, memory."""

import weakref

import pytest
import torch
import transformers
from generation import (
    SUBJECT,
    assert_same_cache,
    beside_stock,
    cache_of,
    generate,
    prompt,
    tiny,
)
from kernel_spy import spying
from steps import TWO_KINDS_OF_LAYER, Rows

import warpfit
from warpfit._hf.generate import decoder, model_state, prefill, rings, sampler
from warpfit._hf.packing import prompts

ONLY_TOKENS = {"return_dict_in_generate": False, "output_logits": False}


@pytest.fixture(autouse=True)
def _samples_anywhere(monkeypatch):
    monkeypatch.setattr(sampler, "DEVICE_TYPES", ("cpu", "cuda"))


def tokens_and_next_draw(model, inputs, **options):
    return generate(model, inputs, **ONLY_TOKENS | options), torch.rand(3, device=model.device)


def assert_stock_s_tokens(model, inputs, **options):
    with warpfit.disabled():
        stock = tokens_and_next_draw(model, inputs, **options)
    rows = Rows()
    torch.testing.assert_close(
        tokens_and_next_draw(model, inputs, **options), stock, rtol=0, atol=0
    )
    assert rows.replaced(SUBJECT)
    return stock[0], rows


@pytest.mark.parametrize(
    "options",
    [
        {"do_sample": True, "top_k": None},
        {"do_sample": True, "temperature": 0.7, "top_k": 20, "top_p": 0.8, "min_p": 0.05},
        {"do_sample": True, "repetition_penalty": 9.0, "no_repeat_ngram_size": 2},
        {"do_sample": True, "top_k": 5, "typical_p": 0.5},
        {"repetition_penalty": 0.1},
        {"min_new_tokens": 4, "eos_token_id": list(range(1, 250))},
    ],
    ids=str,
)
def test_the_sampler_gives_stock_s_tokens_and_generator(options, device):
    tokens, rows = assert_stock_s_tokens(tiny(device), prompt(device, 3), **options)
    assert sum(rows.replaced(sampler.SUBJECT).values()) == tokens.shape[1] - 6


def test_scores_that_are_returned_or_used_otherwise_are_stock_s(device, monkeypatch):
    model, inputs, options = tiny(device), prompt(device), {"do_sample": True, "top_k": 4}
    ours, stock = beside_stock(model, inputs, output_scores=True, **options)
    torch.testing.assert_close(ours.scores, stock.scores, rtol=1e-4, atol=1e-4)

    draw = torch.multinomial
    monkeypatch.setattr(torch, "multinomial", lambda odds, **own: draw(odds.pow_(2), **own))
    assert not assert_stock_s_tokens(model, inputs, **options)[1].replaced(sampler.SUBJECT)


def test_a_processor_with_an_unknown_setting_runs_as_it_is():
    usual = transformers.TopKLogitsWarper(3)
    others = [transformers.TopPLogitsWarper(0.5, min_tokens_to_keep=2), usual]
    kept, last = sampler.fused(others, True, bool)
    assert kept is others[0]
    assert last is not usual
    assert sampler.fused([max], True, bool)[0] is max  # It has no `__dict__`.


@pytest.mark.parametrize("family", ["qwen3-4b", "gemma-4-e4b"])
def test_equal_prompts_share_a_prefill(family, device):
    model = tiny(device, family, **TWO_KINDS_OF_LAYER if "gemma" in family else {})
    inputs = {name: x[[0, 1, 0, 0, 1]] for name, x in prompt(device).items()}
    inputs["attention_mask"][3, 0] = 0
    rows = Rows()
    ours, stock = beside_stock(model, inputs, do_sample=True)
    assert rows.replaced(prefill.SUBJECT)
    assert not torch.equal(ours.sequences[0], ours.sequences[2])
    assert_same_cache(cache_of(ours), cache_of(stock))


def test_so_they_do_when_the_prompt_comes_in_chunks(device):
    inputs = {name: x[[1, 1, 0]] for name, x in prompt(device, length=7).items()}
    ours, stock = beside_stock(tiny(device), inputs, prefill_chunk_size=3)
    assert_same_cache(cache_of(ours), cache_of(stock))


@pytest.mark.parametrize("obstacle", ["dropout", "hook"])
def test_they_share_none_if_that_would_show(obstacle, device):
    model, sizes = tiny(device, attention_dropout=0.5), []
    if obstacle == "hook":
        model.lm_head.register_forward_hook(lambda _, __, y: sizes.append(len(y)))
    inputs, rows = {name: x[[0, 0]] for name, x in prompt(device).items()}, Rows()
    (logits,) = generate(model.train(obstacle == "dropout"), inputs, max_new_tokens=1).logits
    assert not rows.replaced(prefill.SUBJECT)
    assert sizes == [2] if obstacle == "hook" else not torch.allclose(*logits)


def logits_and_tokens_seen(model, inputs, **options):
    """The logits come through a processor, so that the call need not return its cache."""
    logits, shapes = [], []

    def note(name, kernel, values):
        shapes.extend([values[0].shape[:-1].numel()] * (name == "glu"))
        kernel(*values)

    def listen(_, scores):
        logits.append(scores.clone())
        return scores

    with spying(note):
        generate(model, inputs, **ONLY_TOKENS | options, logits_processor=[listen])
    return logits, shapes[:1]


@pytest.fixture
def packs_any_padding(monkeypatch):
    monkeypatch.setattr(prefill, "_LEAST_PADDING", 1)


@pytest.mark.parametrize(
    ("family", "overrides"),
    [("qwen3-4b", {}), ("mistral-7b", {"sliding_window": 3}), ("gemma-4-e4b", TWO_KINDS_OF_LAYER)],
)
@pytest.mark.usefixtures("packs_any_padding")
def test_a_prefill_skips_left_padding(family, overrides, device):
    model = tiny(device, family, **overrides)
    inputs = {name: x[[0, 5, 3, 5]] for name, x in prompt(device, 6, 6).items()}
    with warpfit.disabled():
        stock, _ = logits_and_tokens_seen(model, inputs, do_sample=True)
    rows = Rows()
    ours, tokens = logits_and_tokens_seen(model, inputs, do_sample=True)
    torch.testing.assert_close(ours, stock, rtol=1e-4, atol=1e-4)
    assert tokens == [6 + 1 + 3]
    assert rows.replaced(prompts.SUBJECT)
    assert rows.replaced(SUBJECT)


@pytest.mark.parametrize("obstacle", ["returned cache", "right padding", "dropout", "states"])
@pytest.mark.usefixtures("packs_any_padding")
def test_it_computes_the_padding_if_that_would_show(obstacle, device):
    model, inputs, options = tiny(device, attention_dropout=0.5), prompt(device, 4), {}
    if obstacle == "returned cache":
        options = {"return_dict_in_generate": True}
    elif obstacle == "right padding":
        inputs = {name: x.flip(1) for name, x in inputs.items()}
    elif obstacle == "states":
        pytest.importorskip("transformers.models.qwen3_5")
        model = tiny(device, "qwen3.5-4b", layer_types=["linear_attention", "full_attention"])
    model.train(obstacle == "dropout")
    with warpfit.disabled():
        stock, _ = logits_and_tokens_seen(model, inputs, **options)
    rows = Rows()
    ours, tokens = logits_and_tokens_seen(model, inputs, **options)
    torch.testing.assert_close(ours, stock, rtol=1e-4, atol=1e-4)
    assert tokens == [4 * 5]
    assert not rows.replaced(prompts.SUBJECT)


def test_a_row_that_has_ended_reads_no_keys_unless_its_results_are_returned(device):
    model, inputs = tiny(device), prompt(device)
    first, second = generate(model, inputs).sequences[:, 5:].tolist()
    place = next(place for place, token in enumerate(first) if token not in second)
    options = {"eos_token_id": first[place], "pad_token_id": 3}
    tokens, _ = assert_stock_s_tokens(model, inputs, **options)
    assert tokens[0, 6 + place :].tolist() == [3] * (6 - place)
    assert (model_state.of(model).cache.starts > 12).tolist() == [True, False]
    ours, stock = beside_stock(model, inputs, **options)
    assert_same_cache(cache_of(ours), cache_of(stock))


def test_memory_follows_the_tokens_and_goes_back_after_the_call(device, monkeypatch):
    monkeypatch.setattr(decoder, "ROOM", 4)
    model, made, ring_of = tiny(device), [], rings._ring_of

    def noted(tokens, length, slots):
        assert slots <= length + 4
        assert sum(each() is not None for each in made) <= 2 * model.config.num_hidden_layers + 2
        made.append(weakref.ref((ring := ring_of(tokens, length, slots)).untyped_storage()))
        return ring

    monkeypatch.setattr(rings, "_ring_of", noted)
    options = {"max_new_tokens": 10**5, "min_new_tokens": 14, "eos_token_id": list(range(1, 256))}
    assert_stock_s_tokens(model, prompt(device), **options)
    returned = cache_of(beside_stock(model, prompt(device), **options)[0])
    assert len(made) > 16
    assert all(each() is None for each in made)
    assert all(layer.keys.is_contiguous() for layer in returned.layers)


def test_a_call_that_finds_no_room_goes_on_as_stock(device, monkeypatch):
    monkeypatch.setattr(decoder, "ROOM", 4)
    allowed, ring_of = iter(range(7)), rings._ring_of

    def scarce(*args):
        if next(allowed, None) is None:
            raise torch.OutOfMemoryError("no room")
        return ring_of(*args)

    monkeypatch.setattr(rings, "_ring_of", scarce)
    ours, stock = beside_stock(tiny(device), prompt(device), "no room", max_new_tokens=12)
    assert_same_cache(cache_of(ours), cache_of(stock))


def test_a_training_step_between_calls_needs_no_new_step(device):
    model, inputs = tiny(device), prompt(device)
    before, _ = beside_stock(model, inputs)
    step = model_state.of(model).step
    model.train()(**inputs, labels=inputs["input_ids"]).loss.backward()
    torch.optim.SGD(model.parameters(), 0.5).step()
    after, _ = beside_stock(model.eval(), prompt(device, length=7))
    assert model_state.of(model).step is step
    assert not torch.allclose(after.logits[-1], before.logits[-1])


def test_training_gets_the_memory_of_recurrent_states_back(device):
    pytest.importorskip("transformers.models.qwen3_5")
    model = tiny(device, "qwen3.5-4b", layer_types=["linear_attention", "full_attention"])
    inputs = prompt(device)
    beside_stock(model, inputs)
    cache = weakref.ref(model_state.of(model).cache)
    model(**inputs)
    assert cache().states
    model.train()(**inputs)
    assert cache() is None


@pytest.mark.gpu
@pytest.mark.parametrize("batch", [12, 70])
def test_a_large_batch_runs_on_hopper_s_kernel(batch, hopper):
    model, inputs, names = tiny(hopper, dtype=torch.bfloat16), prompt(hopper, batch), set()
    forced = {"prefix_allowed_tokens_fn": lambda row, ids: [(7 * row + len(ids)) % 200]}

    def note(name, kernel, values):
        names.add(name)
        kernel(*values)

    with spying(note):
        ours = torch.stack(generate(model, inputs, **forced).logits)
    with warpfit.disabled():
        stock = torch.stack(generate(model, inputs, **forced).logits)
        exact = torch.stack(generate(model.float(), inputs, **forced).logits)
    assert "_skinny_gemm" in names or hopper.type == "cpu"
    assert (ours - exact).norm() <= 1.05 * (stock - exact).norm()
