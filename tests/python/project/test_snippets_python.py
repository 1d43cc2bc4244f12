"""The manual's Python, run as it is printed."""

import contextlib
import copy
import re

import pytest
import tiny_models
import torch
import transformers
from against_stock import watching
from manual import snippet
from steps import Rows, assert_near

import warpfit
from warpfit._tools.cli import main


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run(code, **names):
    """The names that the code leaves."""
    scope = {"torch": torch, "warpfit": warpfit, **names}
    exec(code, scope)
    return scope


def test_the_one_import(device):
    run(snippet("README.md", "import warpfit.auto"))
    with watching() as seen:
        tiny_models.model("qwen3-4b", device)(tiny_models.tokens(device=device))
    assert "swiglu" in seen.replaced["Qwen3DecoderLayer"]


def test_training_generating_and_the_report(capsys):
    tiny_models.model("qwen3-4b", eos_token_id=None).save_pretrained("Qwen3-4B")
    with watching() as seen:
        names = run(snippet("pytorch.md", "from_pretrained"))
    assert {"Qwen3DecoderLayer", "language-model loss", "generate()"} <= seen.replaced.keys()
    assert re.search(r"Qwen3DecoderLayer +warpfit", capsys.readouterr().out)
    assert_near(names["model"](names["ids"]).logits, names["stock"], 3e-2)


def test_the_back_end(device, launches):
    model = torch.nn.Sequential(torch.nn.Softplus(), torch.nn.LogSoftmax(-1))
    x = torch.randn(4, 32, device=device)
    compiled = run(snippet("pytorch.md", "torch.compile"), model=model)["compiled"]
    torch.testing.assert_close(compiled(x), model(x))
    assert launches() == 1


def test_a_generated_template_can_be_printed(device, capsys):
    x, bias = torch.randn(64, 768, device=device), torch.randn(768, device=device)
    torch.compile(lambda x, bias: (x + bias).softmax(-1), backend="warpfit")(x, bias)
    assert main(["cache", "show", "--name", "fused_"]) == 0
    assert "__global__ void fused_add_softmax(" in capsys.readouterr().out


def test_the_ops(launches):
    names = run(snippet("pytorch.md", "ops.swiglu"))
    assert names["x"].grad.any()
    assert launches() == 5


def test_a_template_of_ones_own(device, tmp_path, launches):
    (tmp_path / "scale.cu").write_text(snippet("templates.md", "void scale"))
    x = torch.randn(5000, device=device)
    assert torch.equal(run(snippet("templates.md", "warpfit.Template"), x=x)["y"], 2 * x)
    assert launches() == 1


@pytest.mark.filterwarnings("ignore:warpfit. graphed step runs as stock. it runs on the")
def test_a_graphed_step(device):
    def trained(switch):
        twin = copy.deepcopy(model)
        with switch:
            names = run(snippet("pytorch.md", "@warpfit.graphed"), model=twin, batches=batches)
        return names["loss"].detach(), twin.lm_head.weight.detach()

    model = tiny_models.model("qwen3-4b", device)
    batches = [(ids, ids) for ids in (tiny_models.tokens(seed=seed) for seed in range(5))]
    rows = Rows()
    assert_near(trained(contextlib.nullcontext()), trained(warpfit.disabled()), 1e-3)
    assert bool(rows.replaced("graphed step")) == (device.type == "cuda")


def test_packing_for_trainer_and_for_a_loader():
    samples = [{"input_ids": list(range(3, 3 + length))} for length in (5, 9, 2)]
    arguments = transformers.TrainingArguments(
        "out", per_device_train_batch_size=1, num_train_epochs=1, save_strategy="no"
    )
    given = {"model": tiny_models.model("qwen3-4b"), "arguments": arguments, "samples": samples}
    names = run(snippet("pytorch.md", "pack.Sampler"), **given)
    assert [batch["input_ids"].shape for batch in names["loader"]] == [(1, 16)]
    rows = Rows()
    names["trainer"].train()
    assert rows.replaced("packed samples") == {"boundaries for every layer": 1}
