"""The benchmark of experts must route as it says, and judge by the best peer."""

from functools import partial

import pytest
import torch
import transformers

from benchmarks import models, routing, tables
from benchmarks.machine import DEVICE

pytest.importorskip("transformers.integrations.moe")

QWEN = "qwen3-30b-a3b"


def tiny(name, **overrides):
    model = models.build(name, "eager", is_tiny=True, **overrides)
    routing.fill(model)
    return model


@pytest.mark.parametrize(
    ("name", "overrides"),
    [(QWEN, {"num_experts": 32}), ("olmoe-1b-7b", {}), ("gpt-oss-20b", {})],
)
def test_the_weights_alone_make_routing_even_or_skewed(name, overrides):
    model = tiny(name, hidden_size=256, head_dim=64, **overrides)
    forward = partial(model.model, torch.arange(256, device=DEVICE)[None])
    for kind, low, high in ("even", 1, 2), ("skewed", 7, 9), ("even", 1, 2):
        routing.steer(model, kind)
        assert low <= routing.skew(routing.choices(model, forward)) <= high


def test_a_model_that_was_saved_without_weights_gets_the_same_ones(tmp_path):
    models.save_without_weights(QWEN, tmp_path, is_tiny=True)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path).to(DEVICE)
    routing.fill(loaded)
    torch.testing.assert_close(loaded.state_dict(), tiny(QWEN).state_dict(), rtol=0, atol=0)


def test_an_expert_counts_once_a_step_and_the_prompt_not_at_all():
    rows = torch.tensor([[0, 1, 2], [3, 1, 0]])
    chosen = torch.nn.functional.one_hot(rows.flatten()).bool()
    assert routing.distinct_experts([chosen], batch=2, steps=2) == 1.5


def test_the_fastest_setting_of_any_peer_counts_under_the_worse_routing():
    def step(stack, ms, setting="", gib=10, kinds=routing.KINDS):
        case = {"part": "expert step", "case": "gpt-oss-20b, LoRA", "layers": 8, "origin": {}}
        case |= {"stack": stack, "setting": setting, "ms": ms, "peak_gib": gib}
        return [case | {"routing": kind, "skew": 1, "losses": []} for kind in kinds]

    def figures(saved):
        lines = tables.markdown("targets", saved).splitlines()
        return [line.split(" | ")[2] for line in lines if "gpt-oss-20b, LoRA" in line]

    saved = step("warpfit", 50) + step("warpfit", 100) + step("stock", 400) + step("liger", 300)
    assert figures(saved) == ["-", "-"]
    saved += step("compile", 200, "flex", gib=20) + step("compile", 250)
    assert figures(saved) == ["2", "0.5"]
    assert "| 200 (20.0), flex | - | 100 (10.0) | 2.00x |" in tables.markdown("expert steps", saved)
    assert figures(saved + step("unsloth", 150, gib=8, kinds=["skewed"])) == ["1.5", "1.25"]
