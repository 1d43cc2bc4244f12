"""examples/llama, which has no Python in it, beside Transformers in float32."""

import subprocess
from pathlib import Path

import pytest
import tiny_models
import torch
import transformers

import warpfit

EXAMPLE = Path(__file__).parents[3] / "build" / "bin" / "example_llama"

pytestmark = pytest.mark.skipif(not EXAMPLE.exists(), reason="./run build makes the example")


def decode(*arguments, status=0):
    done = subprocess.run([EXAMPLE, *map(str, arguments)], capture_output=True, text=True)
    assert done.returncode == status, done.stderr
    return done


def assert_same_tokens(folder, model, prompt, count):
    ids = torch.tensor([prompt])
    with warpfit.disabled():
        stock = model.generate(
            ids, attention_mask=torch.ones_like(ids), max_new_tokens=count, do_sample=False
        )[0, len(prompt) :].tolist()
    assert len(set(stock)) > 3
    done = decode("--f32", folder, count, *prompt)
    assert list(map(int, done.stdout.split())) == stock
    assert f" {len(prompt) + len(stock) - 2} graph replays" in done.stderr


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama-3.1-8b", {"attention_bias": True, "mlp_bias": True}),
        ("qwen3-4b", {}),
        ("mistral-7b", {"sliding_window": 6}),
    ],
)
def test_a_sharded_checkpoint_gives_stock_s_tokens(family, settings, tmp_path):
    model = tiny_models.model(family, initializer_range=0.2, **settings).eval()
    for parameter in model.parameters():
        parameter.data = parameter.data.bfloat16()
    model.save_pretrained(tmp_path, max_shard_size="100KB")
    assert_same_tokens(tmp_path, model.float(), tiny_models.tokens(1, 9)[0].tolist(), 16)


def test_bad_input_is_named(tmp_path):
    assert "config.json" in decode(tmp_path, 1, 1, status=1).stderr
    tiny_models.model("qwen3-4b").save_pretrained(tmp_path)
    assert "'256' is not a number from 0 to 255" in decode(tmp_path, 1, 256, status=1).stderr
    weights = tmp_path / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-1])
    assert "is cut short" in decode(tmp_path, 1, 1, status=1).stderr
    weights.unlink()
    assert "has no model.embed_tokens.weight" in decode(tmp_path, 1, 1, status=1).stderr


@pytest.mark.slow
def test_a_real_model_gives_stock_s_tokens():
    from huggingface_hub import snapshot_download

    folder = snapshot_download(
        "HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=["*.json", "model.safetensors"]
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    chat = [{"role": "user", "content": "Why is the sky blue?"}]
    text = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    assert_same_tokens(folder, model, tokenizer(text).input_ids, 48)
