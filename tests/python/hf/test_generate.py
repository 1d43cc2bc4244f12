"""generate() through the decoding step, beside stock's."""

import contextlib
import functools
import gc
import inspect
import itertools
import weakref

import pytest
import tiny_models
import torch
import transformers
from batches import other
from generation import (
    SUBJECT,
    Listener,
    assert_same,
    assert_same_cache,
    beside_stock,
    cache_of,
    generate,
    prompt,
    steps_taken_back,
    tiny,
)
from kernel_spy import spying
from steps import TWO_KINDS_OF_LAYER, Rows, assert_near
from torch.nn import functional

import warpfit
import warpfit.auto
from warpfit._compile.passes import compile_ahead
from warpfit._core.errors import Error
from warpfit._hf.generate import decoder, model_state, patience
from warpfit._ir.running import compile_side_by_side


@pytest.mark.parametrize("family", tiny_models.FAMILIES)
def test_a_left_padded_batch_gets_stock_s_logits_and_cache(family, device):
    inputs = prompt(device)
    ours, stock = beside_stock(tiny(device, family), inputs, max_new_tokens=12)
    assert len(set(ours.sequences[0, 5:].tolist())) > 1
    assert_same_cache(cache_of(ours), cache_of(stock))


def test_a_layer_is_four_products_and_its_attention(device):
    model, names = tiny(device), []

    def note(name, kernel, values):
        names.append(name)
        kernel(*values)

    with spying(note):
        generate(model, prompt(device), max_new_tokens=2)
    layer = ["matvec", "attend", "matvec", "matvec", "matvec"]
    assert names[-12:] == [*layer, *layer, "rms_norm", "matvec"]


def test_a_layer_s_products_are_compiled_before_it_runs(device, monkeypatch):
    monkeypatch.setattr("warpfit._ir.running.COMPILED_AHEAD", (device.type,))
    ahead, later = set(), set()
    lines = later

    def marked(*args):
        nonlocal lines
        lines = ahead
        compile_side_by_side(*args)
        lines = later

    def note(name, kernel, values):
        if name == "matvec":
            lines.add(kernel.workload_line(values))
        kernel(*values)

    monkeypatch.setattr(compile_ahead, "compile_side_by_side", marked)
    model = tiny(device, hidden_size=88, intermediate_size=104)  # No other test traces these.
    with spying(note):
        beside_stock(model, prompt(device))
    (head,) = later - ahead
    assert f"ROWS = {model.config.vocab_size}" in head
    assert len(ahead) == 4
    assert ahead < later


def test_bfloat16_logits_are_as_close_to_float32_as_stock_s(device):
    model, inputs = tiny(device, dtype=torch.bfloat16), prompt(device)
    forced = tiny_models.tokens(2, 64, device, seed=1)
    options = {
        "max_new_tokens": 24,
        "prefix_allowed_tokens_fn": lambda row, ids: [int(forced[row, len(ids)])],
    }
    rows = Rows()
    ours = generate(model, inputs, **options)
    assert rows.replaced(SUBJECT)
    with warpfit.disabled():
        stock = generate(model, inputs, **options)
        exact = torch.stack(generate(model.float(), inputs, **options).logits)
    ours_off, stock_off = ((torch.stack(each.logits) - exact).norm() for each in (ours, stock))
    assert ours_off <= stock_off


def test_sampling_processors_stopping_and_streaming_keep_their_meaning(device):
    class Streamer(list):
        def put(self, tokens):
            self.append(tokens.tolist())

        def end(self):
            self.append("end")

    model, inputs, streamer = tiny(device), prompt(device), Streamer()
    options = {"do_sample": True, "top_k": 20, "temperature": 0.8, "repetition_penalty": 1.3}
    ours, _ = beside_stock(model, inputs, **options)
    ends = [int(ours.sequences[0, 6]), int(ours.sequences[1, 9])]
    ours, _ = beside_stock(model, inputs, **options, eos_token_id=ends, streamer=streamer)
    assert ours.sequences.shape[1] == 10
    assert streamer == 2 * [inputs["input_ids"].tolist(), *ours.sequences.T[5:].tolist(), "end"]


def test_a_tokenizer_for_stop_strings_does_not_hinder_the_step(device):
    beside_stock(tiny(device), prompt(device), tokenizer=object())


@pytest.mark.parametrize("kind", ["dynamic", "without windows", "static"])
def test_a_conversation_goes_on_in_the_caller_s_cache(kind, device):
    model = tiny(device, "mistral-7b", sliding_window=8)

    def converse():
        cache = {
            "dynamic": lambda: transformers.DynamicCache(config=model.config),
            "without windows": transformers.DynamicCache,
            "static": lambda: transformers.StaticCache(config=model.config, max_cache_len=40),
        }[kind]()
        ids = tiny_models.tokens(2, 3, device)
        for count in (3, 12, 4):
            inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
            result = generate(
                model, inputs, past_key_values=cache, max_new_tokens=count, disable_compile=True
            )
            ids = torch.cat([result.sequences, ids[:, :2]], 1)
        return result, cache

    rows = Rows()
    ours, our_cache = converse()
    assert sum(rows.replaced(SUBJECT).values()) == 3
    assert not rows.left(SUBJECT)
    with warpfit.disabled():
        stock, stock_cache = converse()
    assert_same(ours, stock)
    assert_same_cache(our_cache, stock_cache)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_a_step_that_started_early_leaves_no_trace_at_the_end(cache, device):
    model, inputs = tiny(device, "mistral-7b", sliding_window=4), prompt(device, batch=1)
    options = {"eos_token_id": 9, "sequence_bias": [[[9], 99.0]], "min_new_tokens": 5}
    if cache == "dynamic":  # Transformers 4 keeps a static one where this could look into it.
        options["streamer"] = Listener()
    with steps_taken_back() as taken_back:
        ours, stock = beside_stock(model, inputs, cache_implementation=cache, **options)
    assert taken_back == [11]  # The last token did go through the model.
    assert_same_cache(cache_of(ours), cache_of(stock))


def test_the_step_takes_a_static_cache_that_generate_makes(device):
    beside_stock(tiny(device), prompt(device), cache_implementation="static")


def test_a_sequence_outgrows_its_room_and_a_shorter_one_reuses_it(device, monkeypatch):
    monkeypatch.setattr(decoder, "ROOM", 4)
    model = tiny(device)
    beside_stock(model, prompt(device), max_new_tokens=20)
    step = model_state.of(model).step
    beside_stock(model, prompt(device, length=3))
    assert model_state.of(model).step is step


def test_a_rank_that_has_finished_keeps_in_step_with_the_others(device, monkeypatch):
    model, inputs = tiny(device), prompt(device, batch=1)
    asked = itertools.cycle([True] * 9 + [False])
    monkeypatch.setattr(type(model), "_has_unfinished_sequences", lambda *_, **__: next(asked))
    ours, stock = beside_stock(model, inputs, synced_gpus=True, max_new_tokens=4)
    assert_same_cache(cache_of(ours), cache_of(stock))


def test_flash_attention_s_window_and_padding_hold_in_the_step(device, monkeypatch):
    def flash(query, key, value, mask, *, softmax_scale, sliding_window, **_):
        query, key, value = (x.transpose(1, 2) for x in (query, key, value))
        ages = torch.arange(-query.shape[2], 0)[:, None] - torch.arange(-key.shape[2], 0)
        sees = ((ages >= 0) & (ages < (sliding_window or 99))).to(device)
        if mask is not None:
            sees = sees & (mask[:, None, None, -key.shape[2] :].bool() | (ages == 0).to(device))
        options = {"scale": softmax_scale, "enable_gqa": True}
        return functional.scaled_dot_product_attention(
            query, key, value, sees, **options
        ).transpose(1, 2)

    monkeypatch.setattr("transformers.integrations.flash_attention._flash_attention_forward", flash)
    model = tiny(device, "mistral-7b", sliding_window=4)
    vars(model.config)["_attn_implementation_internal"] = "flash_attention_2"
    with torch.no_grad():
        beside_stock(model, prompt(device))
        rows, caches = Rows(), (transformers.DynamicCache() for _ in range(2))
        ours = generate(model, prompt(device), past_key_values=next(caches))
        assert rows.replaced(SUBJECT)
        with warpfit.disabled():
            assert_same(ours, generate(model, prompt(device), past_key_values=next(caches)))


def test_a_first_call_begins_as_stock_and_is_traced_once_that_pays(device, monkeypatch):
    monkeypatch.setenv("WARPFIT_MODE", "tune")
    monkeypatch.setattr(patience, "BEFORE_TRACING", 1e6)
    # No other test has these sizes, so the cache has no program for any part of it.
    model, inputs = tiny(device, hidden_size=72, intermediate_size=56, head_dim=88), prompt(device)
    before = warpfit.stats()["launches"]
    beside_stock(model, inputs, "not yet run long enough")
    assert warpfit.stats()["launches"] == before

    def later(ids, scores):
        patience.BEFORE_TRACING = 1e6 if ids.shape[1] < 8 else 0
        return scores

    beside_stock(model, inputs, logits_processor=[later])
    first = model_state.of(model).step
    monkeypatch.setattr(patience, "BEFORE_TUNING", 0)
    beside_stock(model, inputs)
    assert first.is_provisional
    assert not model_state.of(model).step.is_provisional


def test_a_batch_too_large_for_the_kernels_runs_on_the_step_with_gemms(device):
    beside_stock(tiny(device), prompt(device, batch=9))


def test_biases_and_a_prompt_of_embeddings(device):
    model, inputs = tiny(device, "llama-3.1-8b", attention_bias=True, mlp_bias=True), prompt(device)
    inputs["inputs_embeds"] = model.get_input_embeddings()(inputs.pop("input_ids")).detach()
    beside_stock(model, inputs)


@pytest.mark.parametrize("rope_type", ["longrope", "dynamic"])
def test_rotary_frequencies_change_in_mid_sequence(rope_type, device):
    rope = {"rope_type": rope_type, "factor": 4.0}
    if rope_type == "longrope":
        rope |= {"short_factor": [1.0] * 8, "long_factor": [5.0] * 8}
        rope["original_max_position_embeddings"] = 8
    old = transformers.__version__.startswith("4.")
    settings = {"rope_scaling": rope} if old else {"rope_parameters": rope | {"rope_theta": 100.0}}
    model = tiny(device, "llama-3.1-8b", max_position_embeddings=8, **settings)
    beside_stock(model, prompt(device), max_new_tokens=10)


def test_changes_to_the_model_between_calls_take_effect(device):
    model, inputs = tiny(device), prompt(device)
    layer = model.model.layers[1]
    before, _ = beside_stock(model, inputs)
    for change, keeps_the_step in (
        (lambda: layer.mlp.up_proj.weight.data.neg_(), True),
        (lambda: setattr(layer.mlp.up_proj.weight, "data", layer.mlp.up_proj.weight * 2), False),
        (lambda: setattr(layer.self_attn, "scaling", 1.0), False),
    ):
        step = model_state.of(model).step
        change()
        after, _ = beside_stock(model, inputs)
        assert not torch.allclose(after.logits[-1], before.logits[-1])
        assert (model_state.of(model).step is step) == keeps_the_step
        before = after


def test_lora_runs_on_the_step_on_and_off(device):
    peft = pytest.importorskip("peft")
    settings = peft.LoraConfig(
        r=8, target_modules=["q_proj", "down_proj"], init_lora_weights=False, task_type="CAUSAL_LM"
    )
    model, inputs = peft.get_peft_model(tiny(device), settings).eval(), prompt(device)
    adapted, _ = beside_stock(model, inputs)
    with model.disable_adapter():
        plain, _ = beside_stock(model, inputs)
    assert not torch.allclose(adapted.logits[-1], plain.logits[-1])


@pytest.mark.parametrize("family", ["qwen", "gemma"])
def test_prompts_with_an_image_share_a_step(family, device):
    if family == "qwen":
        model = tiny_models.qwen_with_vision(device)
        for layer in model.model.language_model.layers:  # Transformers 4 looks for them here.
            layer.self_attn.rope_scaling = {"mrope_section": [2, 3, 3]}
        image = {"pixel_values": torch.randn(16, 96), "image_grid_thw": torch.tensor([[1, 4, 4]])}
    else:
        pytest.importorskip("transformers.models.gemma4")
        model, side = tiny_models.gemma_with_vision(device), torch.arange(4)
        places = torch.cartesian_prod(side, side)[None]
        image = {"pixel_values": torch.rand(1, 16, 48), "image_position_ids": places}
    steps = []
    for words in ([9, 8], [6]):
        ids = torch.tensor([[7, 253, *[250] * 4, *words]])
        text = {"input_ids": ids, "attention_mask": ids > 0}
        if "mm_token_type_ids" in inspect.signature(model.forward).parameters:
            text["mm_token_type_ids"] = ids == 250
        inputs = {name: x.long() for name, x in text.items()} | image
        beside_stock(model.eval(), {name: x.to(device) for name, x in inputs.items()})
        steps.append(model_state.of(model).step)
    assert steps[0] is steps[1]


def test_inference_mode_may_come_and_go(device):
    model = tiny(device)
    for mode in (torch.inference_mode, contextlib.nullcontext):
        with mode():
            beside_stock(model, prompt(device))


@pytest.mark.parametrize("family", ["qwen3-4b", "gemma-4-e4b"])
def test_the_hooks_that_transformers_leaves_behind_are_no_obstacle(family, device):
    model = tiny(device, family, **TWO_KINDS_OF_LAYER if "gemma" in family else {})
    model.gradient_checkpointing_enable()
    model.enable_input_require_grads()
    model(**prompt(device), output_hidden_states=True)
    assert model.model.embed_tokens._forward_hooks
    assert model.model.layers[0].self_attn._forward_hooks or transformers.__version__ < "5"
    beside_stock(model, prompt(device))


def under_accelerate(model, monkeypatch):
    """As a Trainer with bf16=True leaves it."""
    accelerate = pytest.importorskip("accelerate")
    monkeypatch.setattr(accelerate.state.AcceleratorState, "_shared_state", {})
    return accelerate.Accelerator(mixed_precision="bf16").prepare(model)


@pytest.mark.parametrize("by_accelerate", [False, True])
def test_autocast_runs_on_the_step(by_accelerate, device, monkeypatch):
    model, inputs = tiny(device, dtype=torch.bfloat16), prompt(device)
    plain, rows = generate(model, inputs), Rows()
    if by_accelerate:
        model = under_accelerate(model, monkeypatch)
        assert "forward" in vars(model)
    with torch.autocast(device.type, torch.bfloat16, enabled=not by_accelerate):
        ours = generate(model, inputs)
        assert rows.replaced(SUBJECT)
        assert not rows.left(SUBJECT)
        assert_near(torch.stack(ours.logits[:2]), torch.stack(plain.logits[:2]), 0.03)


@pytest.mark.parametrize("family", ["qwen3-4b", "llama-3.1-8b"])
@pytest.mark.parametrize("wide", ["", "_norm"])
def test_so_it_does_with_all_or_some_weights_in_float32(family, wide, device):
    model, inputs = tiny(device, family, torch.bfloat16), prompt(device)
    for name, module in model.named_modules():
        module.to(torch.float32 if name.endswith(wide) else None)
    forced = {"prefix_allowed_tokens_fn": lambda row, ids: [row + 3 * len(ids)]}
    with torch.autocast(device.type, torch.bfloat16):
        rows, ours = Rows(), generate(model, inputs, **forced)
        assert rows.replaced(SUBJECT)
        assert not rows.left(SUBJECT)
        with warpfit.disabled():
            stock = generate(model, inputs, **forced)
    with warpfit.disabled():
        exact = torch.stack(generate(model.float(), inputs, **forced).logits)
    ours_off, stock_off = ((torch.stack(each.logits) - exact).norm() for each in (ours, stock))
    assert ours_off <= 1.1 * stock_off
    assert cache_of(ours).layers[0].values.dtype == cache_of(stock).layers[0].values.dtype


def test_the_wrappers_of_trl_and_accelerate_may_come_and_go(device, monkeypatch):
    trainers = pytest.importorskip("trl.trainer.utils")
    from accelerate.utils import extract_model_from_parallel

    model, inputs, rows = tiny(device, dtype=torch.bfloat16), prompt(device), Rows()
    if hasattr(trainers, "add_fused_lm_head"):
        trainers.add_fused_lm_head(model)
    generate(model, inputs)
    generate(under_accelerate(model, monkeypatch), inputs)
    generate(extract_model_from_parallel(model, keep_fp32_wrapper=False), inputs)
    assert sum(rows.replaced(SUBJECT).values()) == 3
    assert not rows.left(SUBJECT)


def test_a_checkpointed_model_in_training_mode_runs_on_the_step_if_it_fills_its_cache(device):
    model = tiny(device).train()
    model.gradient_checkpointing_enable()
    cache = transformers.DynamicCache()
    with torch.no_grad():  # Some releases checkpoint even so, and then leave the cache out.
        model(**prompt(device), past_key_values=cache)
    because = None if cache.get_seq_length() else "before model.eval()"
    beside_stock(model, prompt(device, batch=1), because)


def test_any_other_forward_of_its_own_is_called_for_each_token(device, monkeypatch):
    model, calls = tiny(device), []
    forward = model.forward

    @functools.wraps(forward)
    def counted(*args, **kwargs):
        calls.append(1)
        return forward(*args, **kwargs)

    model.forward = counted
    beside_stock(model, prompt(device), "the model has hooks")
    rows = Rows()
    generate(under_accelerate(model, monkeypatch), prompt(device))
    assert list(rows.left(SUBJECT)) == ["the model has hooks"]
    assert len(calls) == 3 * 7


def test_what_the_step_cannot_take_runs_as_stock_with_its_reason(device):
    model, inputs = tiny(device), prompt(device)
    beside_stock(model, inputs, "beam search", num_beams=2)
    beside_stock(model, inputs, "no KV cache", use_cache=False, max_new_tokens=2)
    holed = inputs | {"attention_mask": inputs["attention_mask"].flip(1)}
    beside_stock(model, holed, "padding after a real token")
    beside_stock(other("bloom", device).eval(), inputs, "not sdpa", max_new_tokens=1)

    beside_stock(model, inputs)
    seen = []
    hook = model.lm_head.register_forward_hook(lambda *_: seen.append(1))
    beside_stock(model, inputs, "lm_head has hooks")
    assert len(seen) == 2 * 7
    hook.remove()
    beside_stock(model, inputs)
    beside_stock(model, inputs, "hidden states", output_hidden_states=True)


@pytest.mark.parametrize("loop", ["beam search", "assisted decoding"])
def test_other_loops_give_stock_s_tokens_on_the_layers_programs(loop, device):
    model, inputs = tiny(device), prompt(device, batch=1)
    drafter = tiny(device, num_hidden_layers=1)
    options = {"num_beams": 3} if loop == "beam search" else {"assistant_model": drafter}
    with warpfit.disabled():
        stock = generate(model, inputs, **options)
    rows, ours = Rows(), generate(model, inputs, **options)
    assert torch.equal(ours.sequences, stock.sequences)
    assert f"it is {loop}" in rows.left(SUBJECT)
    assert rows.replaced("Qwen3DecoderLayer")


def test_a_kernel_that_fails_in_mid_sequence_loses_no_token(device, monkeypatch):
    monkeypatch.setattr(decoder, "ROOM", 4)  # On a GPU only a new step calls the kernels again.
    model = tiny(device, "gemma-4-e4b", **TWO_KINDS_OF_LAYER)

    def fail_later(name, kernel, values):
        if name == "attend" and values[3].shape[2] > 12:
            raise Error("out of luck")
        kernel(*values)

    with spying(fail_later), pytest.warns(RuntimeWarning, match="out of luck"):
        beside_stock(model, prompt(device), "out of luck", max_new_tokens=20)
    assert not any("forward" in vars(module) for module in model.modules())


def test_a_call_within_a_call_runs_as_stock(device):
    model, inputs, inner = tiny(device), prompt(device), []

    def processor(ids, scores):
        if ids.shape[1] == 7:
            inner.append(generate(model, inputs))
        return scores

    rows = Rows()
    assert_same(generate(model, inputs, logits_processor=[processor]), *inner)
    assert list(rows.left(SUBJECT)) == ["another call is decoding with the same model"]


def test_a_model_s_end_frees_its_step(device):
    model = tiny(device, "phi-4-mini")
    beside_stock(model, prompt(device))
    cache = weakref.ref(model_state.of(model).cache)
    del model
    gc.collect()
    assert cache() is None


@pytest.mark.gpu
@pytest.mark.parametrize("family", tiny_models.FAMILIES)
def test_each_token_is_one_replay(family):
    model = tiny("cuda", family)
    beside_stock(model, prompt("cuda", batch=1))
    before = warpfit.stats()["graph_replays"]
    beside_stock(model, prompt("cuda", batch=1, length=4))
    assert warpfit.stats()["graph_replays"] - before == 6
