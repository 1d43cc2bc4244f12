"""What the tests of generate() share: tiny models, prompts, and a call beside stock's."""

import contextlib
from unittest import mock

import tiny_models
import torch
import transformers
from steps import Rows

import warpfit
import warpfit.auto
from warpfit._hf.generate.step import Step

SUBJECT = "generate()"
ALL_OUTPUTS = {"return_dict_in_generate": True, "output_logits": True}


def tiny(device, family="qwen3-4b", dtype=torch.float32, **overrides):
    """Larger weights than usual, so that the tokens depend on their context."""
    model = tiny_models.model(family, device, dtype, initializer_range=0.1, **overrides).eval()
    model.generation_config.eos_token_id = None
    return model


def prompt(device, batch=2, length=5):
    """Each sequence has one more token of padding than the one before."""
    padding = torch.arange(batch, device=device)[:, None] % length
    mask = (torch.arange(length, device=device) >= padding).long()
    return {"input_ids": tiny_models.tokens(batch, length, device) * mask, "attention_mask": mask}


def generate(model, inputs, **options):
    torch.manual_seed(0)
    return model.generate(**inputs, **{"max_new_tokens": 7} | ALL_OUTPUTS | options)


def assert_same(ours, stock):
    assert torch.equal(ours.sequences, stock.sequences)
    torch.testing.assert_close(ours.logits, stock.logits, rtol=1e-4, atol=1e-4)


def assert_same_cache(ours, stock):
    assert int(ours.get_seq_length()) == int(stock.get_seq_length())
    torch.testing.assert_close(tensors_in(ours), tensors_in(stock), rtol=1e-4, atol=1e-4)


def tensors_in(cache):
    held = (getattr(layer, name, None) for layer in cache.layers for name in ("keys", "values"))
    return [each.clone() for each in held if each is not None]


def cache_of(result):
    (cache,) = (each for each in result.values() if isinstance(each, transformers.Cache))
    return cache


class Listener:
    """A streamer of the user's own."""

    def __init__(self, put=lambda _: None, end=lambda: None):
        self.put, self.end = put, end


@contextlib.contextmanager
def steps_taken_back():
    """Gives the cache's length after each step that started early and was not wanted."""
    lengths, take_back = [], Step.take_back

    def noted(step):
        lengths.append(step._rings.length)
        take_back(step)

    with mock.patch.object(Step, "take_back", noted):
        yield lengths


def beside_stock(model, inputs, because=None, **options):
    """Checks that the step runs, or is declined for that reason, and gives stock's results."""
    with warpfit.disabled():
        stock = generate(model, inputs, **options | {"disable_compile": True})
    rows = Rows()
    ours = generate(model, inputs, **options)
    if because is None:
        assert not rows.left(SUBJECT)
        assert sum(rows.replaced(SUBJECT).values()) == 1
    else:
        (reason,) = rows.left(SUBJECT)
        assert because in reason
    assert_same(ours, stock)
    return ours, stock
