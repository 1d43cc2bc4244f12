"""generate() under stand-ins for releases of Transformers that do not exist yet."""

import inspect
import re
import textwrap

import pytest
import torch
import transformers
from generation import (
    SUBJECT,
    assert_same,
    assert_same_cache,
    beside_stock,
    cache_of,
    generate,
    prompt,
    steps_taken_back,
    tiny,
)
from steps import Rows

import warpfit
import warpfit.auto
from warpfit._hf.generate import patch

Loops = transformers.GenerationMixin


@pytest.fixture
def model(device):
    return tiny(device)


def edit_the_loop(monkeypatch, old, new):
    """Installs the present loop, with one edit to its source, as warpfit would find it."""
    stock = inspect.unwrap(Loops._sample)
    source, edits = re.subn(old, new, textwrap.dedent(inspect.getsource(stock)))
    assert edits
    scope = dict(stock.__globals__)
    exec(source, scope)
    monkeypatch.setattr(Loops, "_sample", patch._with_session(scope["_sample"]))


@pytest.mark.parametrize(
    ("hook", "because"),
    [
        ("prepare_inputs_for_generation", "in an unknown way"),
        ("_update_model_kwargs_for_generation", "in an unknown way"),
        ("_has_unfinished_sequences", None),
        ("_valid_auto_compile_criteria", None),
    ],
)
def test_a_hook_is_renamed(hook, because, model, monkeypatch):
    monkeypatch.setattr(Loops, "renamed", getattr(Loops, hook), raising=False)
    edit_the_loop(monkeypatch, rf"self\.{hook}\(", "self.renamed(")
    ours, stock = beside_stock(model, prompt(model.device), because)
    assert_same_cache(cache_of(ours), cache_of(stock))


@pytest.mark.parametrize(
    ("old", "new", "because"),
    [
        (r"= model_forward\(", "= self.forward(", "in an unknown way"),
        (r"= model_forward\(", "= model_forward(output_attentions=False, ", "changes the inputs"),
        (
            r"(self.prepare_inputs_for_generation\(\s*)input_ids",
            r"\1input_ids=input_ids",
            "unknown",
        ),
        (r"(self.prepare_inputs_for_generation\(\s*input_ids,)", r"\1 novel=1,", None),
    ],
    ids=["past __call__", "a keyword for the model", "by name", "a keyword to prepare"],
)
def test_the_loop_calls_the_model_another_way(old, new, because, model, monkeypatch):
    edit_the_loop(monkeypatch, old, new)
    beside_stock(model, prompt(model.device), because)


def test_a_new_method_of_the_model_reads_the_cache_for_each_token(model, monkeypatch):
    seen = []

    def look(_, arguments):
        seen.extend(x.get_seq_length() for x in arguments.values() if hasattr(x, "layers"))

    monkeypatch.setattr(Loops, "look", look, raising=False)
    edit_the_loop(monkeypatch, r"( +)del outputs", r"\1self.look(model_kwargs)")
    beside_stock(model, prompt(model.device))
    assert seen == 2 * list(range(5, 12))


def test_the_loop_is_given_its_settings_by_position(model, monkeypatch):
    patched = Loops._sample

    def sample(self, ids, logits_processor, stopping_criteria, generation_config, **kwargs):
        return patched(self, ids, logits_processor, stopping_criteria, generation_config, **kwargs)

    monkeypatch.setattr(Loops, "_sample", sample)
    beside_stock(model, prompt(model.device), "its loop is called in an unknown way")


def test_the_loop_has_moved(monkeypatch):
    class Model(transformers.PreTrainedModel):
        pass

    monkeypatch.delattr(Loops, "_sample")
    Model(transformers.PretrainedConfig()).part = torch.nn.Identity()
    rows = [each.detail for each in warpfit._core.ledger.entries() if each.subject == SUBJECT]
    assert "this Transformers keeps its loop in an unknown place" in rows


def test_a_cache_that_is_made_in_a_new_place_is_taken_for_the_caller_s(model, monkeypatch):
    def steps_ahead_of_a_criterion():
        stop = [lambda ids, _: ids.shape[1] == 9]
        with steps_taken_back() as taken_back:
            beside_stock(model, prompt(model.device), stopping_criteria=stop)
        return len(taken_back)

    assert steps_ahead_of_a_criterion() == 1
    name = "_prepare_cache_for_generation"
    monkeypatch.setattr(Loops, name, getattr(Loops, name).__wrapped__)
    assert steps_ahead_of_a_criterion() == 0


def takes_no_places(update):
    def strict(self, keys, values, layer_idx, *args, **kwargs):
        if args and "sin" not in args[0]:  # Transformers 4's own layers pass their tables.
            raise TypeError("update() takes 4 positional arguments")
        return update(self, keys, values, layer_idx, *args, **kwargs)

    return strict


def stores_them_negated(update):
    def negated(self, keys, values, *args, **kwargs):
        return tuple(map(torch.neg, update(self, -keys, -values, *args, **kwargs)))

    return negated


@pytest.mark.parametrize("change", [takes_no_places, stores_them_negated])
def test_the_cache_takes_tokens_another_way(change, model, monkeypatch):
    monkeypatch.setattr(transformers.Cache, "update", change(transformers.Cache.update))
    beside_stock(model, prompt(model.device), "takes tokens in an unknown way")


def test_a_setting_that_we_read_is_gone(model, monkeypatch):
    def missing(*_):
        raise AttributeError("no get_text_config")

    with warpfit.disabled():
        stock = generate(model, prompt(model.device))
    monkeypatch.setattr(patch, "_obstacle", missing)
    rows = Rows()
    assert_same(generate(model, prompt(model.device)), stock)
    (reason,) = rows.left(SUBJECT)
    assert "no get_text_config" in reason
