"""`warpfit bench` runs each stack in a process of its own, and sets it beside stock."""

import json
from unittest import mock

import pytest
import tiny_models
import torch
from manual import shell, snippet

from warpfit._hf.bench import peers
from warpfit._tools import children
from warpfit._tools.bench import comparison
from warpfit._tools.bench.case import Case, attentions_for, stacks_for
from warpfit._tools.cli import main

ON_A_GPU = Case("model", "lora", "cuda", "bfloat16", 2, 100, 8, False)


@pytest.fixture
def folder(tmp_path):
    tiny_models.config("qwen3-4b", num_hidden_layers=1).save_pretrained(tmp_path / "Qwen3-4B")
    return tmp_path / "Qwen3-4B"


def assert_warpfit_ran_and_matches_stock(file, allowed):
    stock, ours = json.loads(file.read_text())["stacks"]
    assert (stock["stack"], stock["launches"], stock["difference"]) == ("stock", 0, 0)
    assert (ours["stack"], ours["failure"]) == ("warpfit", "")
    assert ours["launches"] > 0
    assert ours["difference"] < allowed
    assert ours["over_stock"] == stock["ms"] / ours["ms"]


def test_the_manual_s_command(folder, tmp_path):
    options = "--tokens 16 --stacks stock warpfit"
    output = shell(snippet("fine-tuning.md", "warpfit bench"), tmp_path, options)
    assert "From stock's losses" in output
    assert "warpfit: 1/2 warpfit: timing" in output
    assert_warpfit_ran_and_matches_stock(tmp_path / "lora.json", 2e-3)
    assert "Tokens a second" in (tmp_path / "lora.svg").read_text()


@pytest.mark.parametrize("job", ["full", "generate"])
def test_a_checkpoint(job, tmp_path):
    model = tiny_models.model("llama-3.1-8b", num_hidden_layers=1)
    model.generation_config.do_sample = True
    model.save_pretrained(tmp_path)
    command = f"--job {job} --dtype float32 --tokens 4 --new-tokens 64 --stacks stock warpfit"
    assert (
        main(["bench", str(tmp_path), "--json", str(tmp_path / "out.json"), *command.split()]) == 0
    )
    assert_warpfit_ran_and_matches_stock(tmp_path / "out.json", 1e-4)


def test_each_peer_counts_with_its_fastest_attention():
    def figures(ms, *results):
        return [{"stage": "timing"}, {"figures": {"ms": ms, "results": results}}]

    replies = {
        ("stock", "sdpa"): figures(50, 3, 4),
        ("stock", "flex_attention"): figures(40, 3, 4),
        ("compile", "sdpa"): [{"failure": "out of memory"}],
        ("compile", "flex_attention"): figures(20, 3, 4.5),
        ("liger", "sdpa"): figures(10, 3, float("nan")),
        ("unsloth", "sdpa"): [{"stage": "loading"}, {"failure": "the process crashed"}],
    }
    events = mock.Mock(side_effect=lambda _, job, __: replies[job["stack"], job["attention"]])
    with mock.patch.object(children, "events", events):
        stock, compiled, liger, unsloth = comparison.compare(ON_A_GPU, [*replies], 1, mock.Mock())
    assert (stock.attention, stock.tokens_per_second) == ("flex_attention", 5000)
    assert (compiled.over_stock, compiled.difference, compiled.failure) == (2, 0.1, "")
    assert (liger.ms, liger.failure) == (None, "its results are not finite")
    assert unsloth.failure == "the process crashed"


def test_the_peers_and_their_settings_on_a_gpu():
    with mock.patch("warpfit._tools.bench.case.find_spec"):
        assert {"liger", "reduce-overhead", "unsloth"} <= {*stacks_for(ON_A_GPU)}
        assert "reduce-overhead" not in stacks_for(ON_A_GPU._replace(checkpointing=True))
        assert [*stacks_for(ON_A_GPU._replace(job="generate"))] == ["stock", "compile", "warpfit"]
    assert "flex_attention" in attentions_for(ON_A_GPU, "compile", has_window=True)
    assert attentions_for(ON_A_GPU, "warpfit", has_window=True) == ["sdpa"]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--json absent/out.json", "there is no folder absent"),
        ("--chart out.txt", "must end in .svg"),
        ("--job generate --stacks liger", "These can: stock, compile, warpfit"),
        ("--job generate --checkpointing", "is for training"),
    ],
)
def test_bad_options_are_refused_before_any_work(options, cause, folder, capsys):
    with mock.patch.object(children, "events") as events:
        assert main(["bench", str(folder), *options.split()]) == 1
    assert cause in capsys.readouterr().err
    events.assert_not_called()


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_a_peer_with_flex_attention_keeps_wide_heads_on_sdpa(monkeypatch):
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS as table

    def logits(attention):
        model = tiny_models.model("gemma-4-e4b", attention=attention, global_head_dim=512)
        model = peers.sped_up("stock", "gemma4_text", lambda: model)
        with torch.no_grad(), torch.compiler.set_stance("force_eager"):
            return model(tiny_models.tokens(), use_cache=False).logits

    pytest.importorskip("transformers.models.gemma4")
    sdpa = mock.Mock(wraps=table["sdpa"])
    monkeypatch.setattr(table, "_local_mapping", {"sdpa": sdpa})
    flex = logits("flex_attention")
    assert {call.args[1].shape[-1] for call in sdpa.call_args_list} == {512}
    torch.testing.assert_close(flex, logits("sdpa"), atol=1e-4, rtol=1e-4)
