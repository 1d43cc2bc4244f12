"""`warpfit export` and then examples/generate.c, which has no Python in it, beside Transformers."""

import json
import os
import subprocess

import adapted
import pytest
import tiny_models
import torch
import transformers
from exported import Running, stock_tokens
from manual import ROOT

import warpfit
from warpfit._tools.cli import main

EXAMPLE = ROOT / "build" / "bin" / "example_generate"

pytestmark = pytest.mark.skipif(not EXAMPLE.exists(), reason="./run build makes the example")


@pytest.fixture
def generate(nvrtc):
    def run(*arguments, status=0):
        variables = os.environ | {"WARPFIT_NVRTC": nvrtc}
        command = [EXAMPLE, *map(str, arguments)]
        done = subprocess.run(command, capture_output=True, text=True, env=variables)
        assert done.returncode == status, done.stderr
        return done.stderr if status else [*map(int, done.stdout.split())]

    with warpfit.disabled():
        yield run


def export(*arguments):
    return main(["export", *map(str, arguments)])


def test_smollm2_gives_stock_s_tokens(generate, tmp_path):
    from huggingface_hub import snapshot_download

    files = ["*.json", "model.safetensors"]
    source = snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=files)
    assert export(source, "-o", tmp_path, "--dtype", "float32") == 0
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    turns, question = json.loads((tmp_path / "chat.json").read_text()), "Why is the sky blue?"
    text = turns["opening"] + question + turns["after_question"]
    chat = [{"role": "user", "content": question}]
    assert text == tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
    model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    prompt = tokenizer(text).input_ids
    assert generate(tmp_path, 24, *prompt) == stock_tokens(model, prompt, 24)


def test_a_sharded_checkpoint_with_an_adapter(generate, tmp_path):
    model = tiny_models.model("qwen3-4b", initializer_range=0.2, eos_token_id=None)
    model.save_pretrained(tmp_path / "base", max_shard_size="100KB")
    prompt = tiny_models.tokens(1, 9)[0].tolist()
    plain = stock_tokens(model.eval(), prompt, 12)
    (model := adapted.adapt(model, lora_alpha=64).eval()).save_pretrained(tmp_path / "adapter")
    out = tmp_path / "größe und 'mehr'"
    assert export(tmp_path / "base", "--adapter", tmp_path / "adapter", "-o", out) == 0
    assert generate(out, 12, *prompt) == stock_tokens(model, prompt, 12) != plain
    assert "the token 256, but the vocabulary has 256" in generate(out, 1, 256, status=1)
    assert "has no plan.json" in generate(tmp_path / "base", 1, 1, status=1)


def test_an_encoder_takes_the_types_of_its_tokens(device, tmp_path):
    sizes = {"hidden_size": 32, "num_attention_heads": 2, "intermediate_size": 32}
    config = transformers.BertConfig(vocab_size=50, num_hidden_layers=1, **sizes)
    (model := transformers.BertModel(config).eval()).save_pretrained(tmp_path / "bert")
    assert export(tmp_path / "bert", "-o", tmp_path / "out", "--device", device.type) == 0
    ids = torch.arange(1, 8, device=device)[None]
    pair = {"input_ids": ids, "attention_mask": ids.sign(), "token_type_ids": (ids > 3).long()}
    ours = Running(tmp_path / "out", device)(pair, ["last_hidden_state", "pooler_output"])
    with warpfit.disabled(), torch.no_grad():
        torch.testing.assert_close(ours, dict(model.to(device)(**pair)))


def test_a_file_of_weights_is_refused(tmp_path, capsys):
    (tmp_path / "model.safetensors").write_bytes(bytes(8))
    assert export(tmp_path / "model.safetensors", "-o", tmp_path / "out") == 1
    assert "give the folder that has its config.json" in capsys.readouterr().err


def test_a_config_without_weights_is_refused(tmp_path, capsys):
    tiny_models.config("qwen3-4b").save_pretrained(tmp_path / "base")
    assert export(tmp_path / "base", "-o", tmp_path / "out") != 0
    assert "has no weights" in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


def test_an_adapter_for_a_model_in_a_file_is_refused(tmp_path, capsys):
    (tmp_path / "model.py").touch()
    assert export(tmp_path / "model.py", "--adapter", tmp_path, "-o", tmp_path / "out") != 0
    assert "are for a folder" in capsys.readouterr().err
