"""The order in which generate() forks, replays and joins, with a stand-in for the recorder."""

import contextlib

import pytest
import tiny_models
import torch

import warpfit
import warpfit.auto
from warpfit._hf.generate import step
from warpfit._replay import core

BATCH, TOKENS = 2, 6


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_each_later_token_is_one_replay_on_a_stream_of_its_own(mode, monkeypatch):
    model, events = tiny_models.model("qwen3-4b", "cpu", initializer_range=0.1).eval(), []
    model.generation_config.eos_token_id = None

    class Rerun:
        """A tape cannot see the decoding kernels, so a replay runs the step's Python again."""

        def __init__(self, device):
            self.own_stream = contextlib.nullcontext

        def record(self, work, may_fork=False):
            events.append("capture")
            logits = torch.full((BATCH, 1, model.config.vocab_size), torch.nan)
            return lambda: (events.append("replay"), logits.copy_(work())), logits

        def fork(self):
            return contextlib.nullcontext(events.append("fork"))

        def join(self):
            events.append("join")

    monkeypatch.setattr(core, "DEVICE_TYPES", ("cpu",))
    monkeypatch.setattr(step, "Recorder", Rerun)
    ids, before = tiny_models.tokens(BATCH, 5, "cpu"), warpfit.stats()["graph_replays"]
    options = {"attention_mask": torch.ones_like(ids), "max_new_tokens": TOKENS}
    with mode():
        tokens = model.generate(ids, **options)
    with warpfit.disabled():
        assert torch.equal(tokens, model.generate(ids, **options))
    # The prompt gives the first token, and the run before the capture the second.
    assert events == ["capture", "join", *["fork", "replay", "join"] * (TOKENS - 2)]
    assert warpfit.stats()["graph_replays"] - before == TOKENS - 2
