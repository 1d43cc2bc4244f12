"""`import warpfit.auto` on Transformers' models."""

import copy
import gc
import inspect
import pickle
import weakref

import pytest
import tiny_models
import torch
import transformers
from against_stock import TOLERANCES, compare, gradients, training_step, watching

import warpfit
from warpfit._compile.layer import build
from warpfit._compile.passes import compile_ahead

QWEN, LLAMA, GEMMA = "qwen3-4b", "llama-3.1-8b", "gemma-4-e4b"
_PRE_NORM = {"rms_norm_passing", "add_rms_norm", "swiglu", "linear_add"}
OPS = {
    QWEN: _PRE_NORM | {"linears", "rms_norm_rotary"},
    LLAMA: _PRE_NORM | {"linears", "rope"},
    "mistral-7b": _PRE_NORM | {"linears", "rope"},
    "phi-4-mini": _PRE_NORM | {"rope"},
    GEMMA: {"rms_norm_passing", "rms_norm", "rms_norm_add", "rms_norm_rotary", "linears", "geglu"},
}


def layer_of(model):
    return next(
        name for m in model.modules() if (name := type(m).__name__).endswith("DecoderLayer")
    )


def assert_whole_layers(seen, model):
    assert seen.replaced[layer_of(model)]
    assert not any(name.endswith(("Layer", "Attention", "MLP", "Norm")) for name in seen.left)


@pytest.fixture
def traces(monkeypatch):
    """The names of the functions that get traced."""
    names, stock = [], build.trace

    def counted(function, *rest):
        names.append(function.__qualname__)
        return stock(function, *rest)

    monkeypatch.setattr(build, "trace", counted)
    return names


@pytest.mark.parametrize(
    ("family", "dtype"),
    [(family, torch.float32) for family in tiny_models.FAMILIES] + [(QWEN, torch.bfloat16)],
)
def test_a_training_step_runs_whole_layers(family, dtype, device):
    model = tiny_models.model(family, device, dtype)
    seen = compare(training_step(model, tiny_models.tokens(device=device)), TOLERANCES[dtype])
    assert seen.replaced[layer_of(model)] == OPS[family]
    assert_whole_layers(seen, model)


@pytest.mark.parametrize("is_frozen", [False, True])
def test_a_layers_kernels_are_compiled_before_it_runs(is_frozen, device, monkeypatch):
    monkeypatch.setattr("warpfit._ir.running.COMPILED_AHEAD", (device.type,))
    counts, stock = [], compile_ahead.compile_side_by_side

    def counted(*jobs):
        counts.append(warpfit.stats()["compiles"])
        stock(*jobs)
        counts.append(warpfit.stats()["compiles"])

    monkeypatch.setattr(compile_ahead, "compile_side_by_side", counted)
    width = 72 + 8 * is_frozen  # No other test compiles these.
    model = tiny_models.model(QWEN, device, hidden_size=width, intermediate_size=2 * width).model
    layer = model.layers[0].requires_grad_(not is_frozen)
    x = torch.randn(2, 13, width, device=device, requires_grad=True)
    tables = model.rotary_emb(x, torch.arange(13, device=device)[None])
    layer(x, attention_mask=None, position_embeddings=tables).backward(torch.ones_like(x))
    before, after = counts
    assert before < after == warpfit.stats()["compiles"]


def test_one_trace_serves_every_layer_length_and_count(device, traces):
    model = tiny_models.model(QWEN, device, num_hidden_layers=3, rms_norm_eps=2e-6)
    for batch, length in ((2, 16), (3, 5), (2, 64), (7, 7)):  # 16 and 64 are widths too.
        tokens = tiny_models.tokens(batch, length, device)
        seen = compare(training_step(model, tokens, a_keyword_of_the_future=length))
        assert_whole_layers(seen, model)
    assert traces.count("Qwen3DecoderLayer.forward") == 1


@pytest.mark.parametrize(("family", "cache"), [(LLAMA, "dynamic"), (LLAMA, "static")])
def test_tokens_after_a_prefill_equal_one_pass(family, cache, device):
    model = tiny_models.model(family, device).eval()
    tokens = tiny_models.tokens(1, 12, device)
    past = (
        transformers.StaticCache(config=model.config, max_cache_len=16)
        if cache == "static"
        else transformers.DynamicCache(config=model.config)
    )
    with torch.no_grad():
        with warpfit.disabled():
            expected = model(tokens, use_cache=False).logits
        with watching() as seen:
            parts = [
                model(part, past_key_values=past).logits for part in tokens.split([9, 2, 1], 1)
            ]
    torch.testing.assert_close(torch.cat(parts, 1), expected, rtol=1e-4, atol=1e-5)
    assert_whole_layers(seen, model)


def test_the_cache_of_a_training_step_can_be_continued(device):
    model, tokens = tiny_models.model(QWEN, device), tiny_models.tokens(device=device)

    def run():
        model.zero_grad()
        cache = model(tokens[:, :9]).past_key_values
        logits = model(tokens[:, 9:], past_key_values=cache).logits
        logits.square().mean().backward()
        return [logits, cache.layers[1].keys, cache.layers[1].values, *gradients(model)]

    assert_whole_layers(compare(run), model)


def test_generation_with_shared_keys_and_left_padding(device):
    layers = {"num_hidden_layers": 2, "layer_types": ["full_attention"] * 2}
    model = tiny_models.model(GEMMA, device, num_kv_shared_layers=1, **layers).eval()
    tokens = tiny_models.tokens(1, 9, device)
    mask = (torch.arange(9, device=device) >= 3).long()[None]

    def run():
        options = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True}
        with torch.inference_mode():
            return model.generate(tokens, attention_mask=mask, max_new_tokens=4, **options).logits

    assert_whole_layers(compare(run), model)


def test_float32_weights_under_autocast(device):
    model, tokens = tiny_models.model(QWEN, device), tiny_models.tokens(device=device)
    compare(training_step(model, tokens))
    model.forward = torch.autocast(device.type, torch.bfloat16)(model.forward)
    seen = compare(training_step(model, tokens), TOLERANCES[torch.bfloat16])
    assert {"rms_norm_rotary", "swiglu", "linears"} <= seen.replaced[layer_of(model)]


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing_from_the_first_step(reentrant, device, traces):
    model = tiny_models.model(LLAMA, device, rms_norm_eps=(3 + reentrant) * 1e-6)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_whole_layers(compare(training_step(model, tiny_models.tokens(device=device))), model)
    assert "LlamaDecoderLayer.forward" in traces


def test_lora_trains_and_can_be_switched_off(device):
    peft = pytest.importorskip("peft")
    lora = peft.LoraConfig(
        r=4, lora_dropout=0.25, target_modules="all-linear", init_lora_weights=False
    )
    model = peft.get_peft_model(tiny_models.model(LLAMA, device), lora).train()
    tokens = tiny_models.tokens(device=device)
    assert_whole_layers(compare(training_step(model, tokens)), model)
    assert all(p.grad.any() for p in model.parameters() if p.requires_grad)
    with torch.no_grad():
        compare(lambda: [model(tokens).logits])
        with model.disable_adapter():
            assert_whole_layers(compare(lambda: [model(tokens).logits]), model)


def test_hidden_states_come_from_whole_layers_and_so_do_later_steps(device):
    model, tokens = tiny_models.model(LLAMA, device), tiny_models.tokens(device=device)
    seen = compare(lambda: model(tokens, output_hidden_states=True).hidden_states)
    assert_whole_layers(seen, model)
    assert_whole_layers(compare(training_step(model, tokens)), model)


@pytest.mark.parametrize("asked", ["hidden_states", "attentions"])
def test_a_checkpointed_layer_recomputes_as_it_ran_when_outputs_were_collected(asked, device):
    model = tiny_models.model(LLAMA, device, attention="eager").train()
    model.gradient_checkpointing_enable({"use_reentrant": False})
    tokens = tiny_models.tokens(device=device)

    def step():
        twin = copy.deepcopy(model)  # The first request installs the hooks.
        earlier = twin(tokens, labels=tokens).loss if asked == "hidden_states" else 0
        outputs = twin(tokens, labels=tokens, **{f"output_{asked}": True})
        assert len(outputs[asked]) >= len(twin.model.layers)
        (earlier + outputs.loss).backward()
        return [*outputs[asked], *gradients(twin)]

    assert compare(step).launches


def test_a_look_at_the_attentions_changes_no_pass_with_gradients(device):
    model = tiny_models.model(LLAMA, device, attention="eager").train()
    model.gradient_checkpointing_enable({"use_reentrant": False})
    tokens = tiny_models.tokens(device=device)

    def step():
        model.zero_grad()
        loss = model(tokens, labels=tokens).loss
        with torch.no_grad():
            attentions = model(tokens, output_attentions=True).attentions
        loss.backward()
        return [*attentions, *gradients(model)]

    assert compare(step).launches


def test_a_late_hook_fires_and_narrows_only_its_own_layer(device):
    model = tiny_models.model(LLAMA, device)
    step = training_step(model, tiny_models.tokens(device=device))
    compare(step)
    projection = model.model.layers[1].self_attn.v_proj
    with projection.register_forward_hook(lambda _module, _inputs, output: output * 3):
        seen = compare(step)
    assert seen.left["LlamaDecoderLayer"] == "self_attn.v_proj has hooks"
    assert seen.replaced["LlamaDecoderLayer"] == OPS[LLAMA]
    assert seen.replaced["LlamaMLP"] == {"linears", "swiglu"}
    assert seen.replaced["apply_rotary_pos_emb"] == {"rope"}
    assert_whole_layers(compare(step), model)


@pytest.mark.parametrize("use_cache", [False, True])
def test_eager_attention_returns_its_weights(use_cache, device):
    model = tiny_models.model(LLAMA, device)
    tokens = tiny_models.tokens(device=device)
    compare(training_step(model, tokens, use_cache=use_cache))
    model.set_attn_implementation("eager")
    seen = compare(training_step(model, tokens, use_cache=use_cache))
    assert "rope" in set().union(*seen.replaced.values())
    compare(lambda: model(tokens, use_cache=use_cache, output_attentions=True).attentions)


def test_a_checkpoint_for_conditional_generation(device):
    layers = {"num_hidden_layers": 1, "layer_types": ["full_attention"], "num_kv_shared_layers": 0}
    text = tiny_models.config(GEMMA, **layers)
    config = transformers.Gemma4Config(text_config=text, vision_config=None, audio_config=None)
    model = transformers.AutoModelForCausalLM.from_config(config).to(device)
    assert isinstance(model, transformers.Gemma4ForConditionalGeneration)
    assert_whole_layers(compare(training_step(model, tiny_models.tokens(device=device))), model)


@pytest.mark.parametrize("scope", ["model", "layers"])
def test_torch_compile_around_a_patched_model(scope, device):
    model, tokens = tiny_models.model(LLAMA, device), tiny_models.tokens(device=device)
    expected = [each.detach().clone() for each in training_step(model, tokens, use_cache=False)()]
    graphs = []

    def backend(graph, _):
        graphs.append(graph)
        return graph

    torch.compiler.reset()
    for module in [model] if scope == "model" else model.model.layers:
        module.compile(backend=backend, fullgraph=True)
    actual = training_step(model, tokens, use_cache=False)()
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-5)
    assert len(graphs) == 1


def test_a_model_stays_what_it_was(device):
    model, tokens = tiny_models.model(QWEN, device), tiny_models.tokens(device=device)
    layer = model.model.layers[0]

    def outline():
        modules = [(type(module), list(vars(module))) for module in model.model.layers.modules()]
        return modules, list(model.state_dict()), inspect.signature(layer.forward)

    before = outline()
    expected = model(tokens).logits.detach()
    assert outline() == before
    pickled = pickle.dumps(layer)
    assert b"warpfit" not in pickled
    twin = copy.deepcopy(model)
    twin.model.layers[0] = pickle.loads(pickled)
    with torch.no_grad():
        layer.input_layernorm.weight.zero_()
    with watching() as seen:
        assert torch.equal(twin(tokens).logits, expected)
    assert_whole_layers(seen, twin)


def test_a_deleted_model_is_freed(device):
    model = tiny_models.model(QWEN, device, rms_norm_eps=7e-6)
    compare(training_step(model, tiny_models.tokens(device=device)))
    weights = [weakref.ref(parameter) for parameter in model.parameters()]
    del model
    gc.collect()
    assert not any(weight() is not None for weight in weights)


def test_sharded_layers_run_whole(device, mesh):
    from torch.distributed.fsdp import fully_shard

    model = tiny_models.model(LLAMA, device)
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh)
    step = training_step(model, tiny_models.tokens(device=device))
    seen = compare(lambda: [getattr(each, "full_tensor", each.detach)() for each in step()])
    assert seen.replaced["FSDPLlamaDecoderLayer"] == OPS[LLAMA]


def test_distributed_weights_are_left_with_a_reason(device, mesh):
    from torch.distributed.tensor import distribute_module, distribute_tensor

    mlp = distribute_module(tiny_models.model(LLAMA, device).model.layers[0].mlp, mesh)
    x = distribute_tensor(torch.randn(2, 5, 64, device=device), mesh)
    seen = compare(lambda: [mlp(x).full_tensor()])
    assert seen.left["LlamaMLP"] == "x is a DTensor"
    assert not seen.launches
