"""An exported causal LM generates stock's tokens."""

import adapted
import pytest
import tiny_models
import torch
import transformers
from exported import Running, plan_of, stock_tokens

import warpfit

PROMPTS = [tiny_models.tokens(1, count, seed=count)[0].tolist() for count in (9, 1, 14)]


@pytest.fixture(autouse=True)
def _stock():
    with warpfit.disabled():
        yield


def lively(family, device, **settings):
    """With weights this large, each token depends on those before it."""
    return tiny_models.model(family, device, initializer_range=0.2, **settings).eval()


def assert_same_tokens(model, folder, prompts=PROMPTS, count=8):
    running = Running(folder, model.device)
    stock = [stock_tokens(model, prompt, count) for prompt in prompts]
    assert len(set(stock[0])) > 3
    assert running.model.generate(prompts, count) == stock
    return running


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("qwen3-4b", {}),
        ("mistral-7b", {"sliding_window": 6}),
        ("llama-3.1-8b", {"attention_bias": True, "mlp_bias": True}),
    ],
)
def test_prompts_of_several_lengths(family, settings, device, tmp_path):
    model = lively(family, device, **settings)
    assert warpfit.export(model, tmp_path / "out").notes == []
    running = assert_same_tokens(model, tmp_path / "out")
    assert {"attend", "_flash_attention", "matvec", "_sample"} <= running.templates()
    assert running.runtime.stats()["graph_replays"] >= 5


def test_a_prompt_that_is_read_in_parts(device, tmp_path):
    model = lively("qwen3-4b", device, num_hidden_layers=1)
    warpfit.export(model, tmp_path / "out")
    assert_same_tokens(model, tmp_path / "out", tiny_models.tokens(1, 2100).tolist())


def test_experts(device, tmp_path):
    model = lively("qwen3-30b-a3b", device)
    assert warpfit.export(model, tmp_path / "out").requirements == []
    assert "_sort_by_expert" in assert_same_tokens(model, tmp_path / "out").templates()


def test_an_adapter_on_4_bit_weights(device, tmp_path, bitsandbytes):
    model = adapted.adapt(adapted.quantize(lively("qwen3-4b", device), torch.float32)).eval()
    for module in model.modules():
        module.support_avx512bf16_for_cpu = False  # That path of stock's rounds to bf16.
    warpfit.export(model, tmp_path / "out")
    weights = [x for x in plan_of(tmp_path / "out")["buffers"] if x["role"] == "weight"]
    assert sum(x["dtype"] == "u8" for x in weights) >= 14
    assert sum("lora_B" in x["name"] for x in weights) == 14
    assert {"_matvec_4bit", "_expand_4bit"} <= assert_same_tokens(
        model, tmp_path / "out"
    ).templates()


def test_a_model_with_attention_of_its_own_has_no_kv_cache(device, tmp_path):
    torch.manual_seed(0)
    config = transformers.BloomConfig(vocab_size=256, hidden_size=32, initializer_range=0.5)
    model = transformers.BloomForCausalLM(config).to(device).eval()
    (note,) = warpfit.export(model, tmp_path / "out").notes
    assert "no KV cache" in note
    assert_same_tokens(model, tmp_path / "out")


def test_tokens_that_meet_outside_attention_get_no_kv_cache(device, tmp_path):
    model = lively("qwen3-4b", device, num_hidden_layers=1)
    model.model.embed_tokens.register_forward_hook(lambda _, __, y: y + (y.cumsum(1) * 9).sin() / 4)
    model.generation_config.use_cache = False
    (note,) = warpfit.export(model, tmp_path / "out").notes
    assert "mixes its tokens outside attention, by aten.cumsum" in note
    assert_same_tokens(model, tmp_path / "out", PROMPTS[:1])


def test_a_step_that_takes_every_token_for_the_first_gets_no_kv_cache(device, tmp_path):
    model = lively("qwen3-4b", device, num_hidden_layers=1)
    table = torch.randn(64, 64, device=device)
    model.model.embed_tokens.register_forward_hook(lambda _, __, y: y + table[: y.shape[1]] / 9)
    with pytest.raises(warpfit.Error, match=r"for generate\(\)'s logits"):
        warpfit.export(model, tmp_path / "out")
    model.generation_config.use_cache = False
    (note,) = warpfit.export(model, tmp_path / "out").notes
    assert "its results differ with one" in note
    assert_same_tokens(model, tmp_path / "out", PROMPTS[:1])


def test_a_decoder_that_would_stop_at_some_length_is_refused(tmp_path):
    model = lively("qwen3-4b", "cpu", num_hidden_layers=1)
    model.model.embed_tokens.register_forward_hook(lambda _, __, y: y if y.shape[1] % 16 else -y)
    with pytest.raises(warpfit.Error, match="do not serve batch=1 tokens=16"):
        warpfit.export(model, tmp_path / "out")


def test_a_branch_on_the_length_bounds_the_whole_sequence(tmp_path):
    model = lively("qwen3-4b", "cpu", num_hidden_layers=1)
    model.model.embed_tokens.register_forward_hook(lambda _, __, y: -y if y.shape[1] > 99 else y)
    warpfit.export(model, tmp_path / "out")
    with pytest.raises(RuntimeError, match="the model's limit of 99"):
        Running(tmp_path / "out").model.generate([[5]], 99)
