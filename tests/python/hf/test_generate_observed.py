"""What the user's own code sees of generate(), and the calls that end at the edge of a table."""

import functools

import pytest
import tiny_models
import torch
import transformers
from generation import (
    SUBJECT,
    Listener,
    assert_same,
    assert_same_cache,
    beside_stock,
    cache_of,
    generate,
    prompt,
    steps_taken_back,
    tensors_in,
    tiny,
)
from steps import Rows
from torch import nn

import warpfit
import warpfit.auto


def both_ways(job):
    """`job()` with warpfit and without, and the rows that the first adds to the report."""
    rows = Rows()
    ours = job()
    with warpfit.disabled():
        return ours, job(), rows


def as_callback(kind, act):
    """The options by which `act()` is called for each token."""
    return {
        "processor": {"logits_processor": [lambda _, scores: (act(), scores)[1]]},
        "criterion": {"stopping_criteria": [lambda *_: (act(), False)[1]]},
        "streamer": {"streamer": Listener(lambda _: act())},
        "prefix": {"prefix_allowed_tokens_fn": lambda *_: (act(), list(range(256)))[1]},
    }[kind]


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("family", ["llama-3.1-8b", "qwen3-4b"])
def test_a_window_that_only_the_cache_has_limits_what_a_token_sees(family, cache, device):
    windowed = tiny_models.config("mistral-7b", sliding_window=4)
    inputs, plain = prompt(device, batch=1, length=3), tiny(device, family)

    def job():
        made = {
            "dynamic": lambda: transformers.DynamicCache(config=windowed),
            "static": lambda: transformers.StaticCache(config=windowed, max_cache_len=20),
        }[cache]()
        return generate(plain, inputs, past_key_values=made, disable_compile=True)

    ours, stock, rows = both_ways(job)
    assert rows.replaced(SUBJECT)
    assert not rows.left(SUBJECT)
    assert_same(ours, stock)
    assert not torch.allclose(ours.logits[-1], generate(plain, inputs).logits[-1])


def gpt2(device):
    torch.manual_seed(0)
    config = transformers.GPT2Config(
        vocab_size=256, n_embd=32, n_layer=2, n_head=2, n_positions=12, initializer_range=0.1
    )
    config.bos_token_id = config.eos_token_id = None
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="sdpa")
    return model.to(device).eval()


def ending_at(*lengths):
    """The options by which each row ends, with token 9, on reaching its length."""

    def force(ids, scores):
        ends = torch.tensor(lengths, device=ids.device) == ids.shape[1] + 1
        scores[:, 9] = torch.where(ends, 99.0, -99.0)
        return scores

    return {"logits_processor": [force], "eos_token_id": 9, "max_new_tokens": 50}


@pytest.mark.parametrize(("length", "early"), [(12, [12]), (13, [])])
def test_no_step_starts_early_past_the_last_learned_position(length, early, device):
    with steps_taken_back() as taken_back:
        ours, _ = beside_stock(gpt2(device), prompt(device, batch=1), **ending_at(length))
    assert (ours.sequences.shape[1], taken_back) == (length, early)


@pytest.mark.parametrize(("padding", "early"), [(0, [9]), (256, [])])
def test_no_step_starts_early_on_padding_that_has_no_embedding(padding, early, device):
    with steps_taken_back() as taken_back:
        beside_stock(tiny(device), prompt(device), **ending_at(8, 9), pad_token_id=padding)
    assert taken_back == early


def test_a_call_that_runs_out_of_positions_raises_and_the_next_runs_on_the_step():
    model = gpt2("cpu")  # On a GPU stock's error ends the process.
    with pytest.raises(IndexError), pytest.warns(RuntimeWarning, match="IndexError"):
        generate(model, prompt("cpu"), max_new_tokens=20)
    beside_stock(model, prompt("cpu"))


def test_a_static_cache_that_overflows_raises_at_stock_s_token():
    model = tiny("cpu")

    def job():
        cache, streamed = transformers.StaticCache(config=model.config, max_cache_len=8), []
        with pytest.raises((IndexError, RuntimeError)):
            generate(
                model, prompt("cpu"), past_key_values=cache, streamer=Listener(streamed.append)
            )
        return streamed

    ours, stock, rows = both_ways(job)
    assert rows.replaced(SUBJECT)
    torch.testing.assert_close(ours, stock)


@pytest.mark.parametrize("kind", ["processor", "criterion", "streamer", "prefix"])
def test_a_callback_reads_and_edits_the_caller_s_cache(kind, device):
    model = tiny(device, "mistral-7b", sliding_window=8)

    def job():
        cache, seen = transformers.DynamicCache(config=model.config), []

        def act():
            seen.append((cache.get_seq_length(), tensors_in(cache)))
            if cache.get_seq_length():
                cache.layers[0].values[:, :, -1] *= 2

        inputs = prompt(device, batch=1)
        return generate(model, inputs, past_key_values=cache, **as_callback(kind, act)), seen

    (ours, our_view), (stock, stock_view), rows = both_ways(job)
    assert rows.replaced(SUBJECT)
    assert not rows.left(SUBJECT)
    assert_same(ours, stock)
    torch.testing.assert_close(our_view, stock_view, rtol=1e-4, atol=1e-4)


def test_a_callback_reads_a_cache_that_a_passing_hook_caught(device):
    model = tiny(device)

    def job():
        caught, seen = [], []

        def catch(_module, _args, outputs):
            caught.append(cache_of(outputs))
            hook.remove()

        hook = model.register_forward_hook(catch)
        look = as_callback("processor", lambda: seen.append(caught[0].get_seq_length()))
        generate(model, prompt(device), **look)
        return seen

    ours, stock, rows = both_ways(job)
    assert rows.replaced(SUBJECT)
    assert ours == stock


def test_the_cache_and_the_model_are_free_when_a_stream_ends(device):
    model, cache, seen = tiny(device), transformers.DynamicCache(), []

    class Queue(transformers.TextStreamer):
        """Passes for Transformers' own, whose reader may be on another thread."""

        __module__ = transformers.TextStreamer.__module__

        def put(self, _):
            pass

        def end(self):
            seen.append(cache.get_seq_length())
            beside_stock(model, prompt(device))

    generate(model, prompt(device), past_key_values=cache, streamer=Queue(None))
    assert seen == [11]


def halve_a_weight(model):
    model.model.layers[1].mlp.up_proj.weight.data.mul_(0.5)


def replace_a_weight(model):
    model.lm_head.weight = nn.Parameter(model.lm_head.weight.flip(0))


def move_a_weight(model):
    model.model.norm.weight.data = model.model.norm.weight * 2


def change_a_setting(model):
    model.model.layers[0].self_attn.scaling = 2.0


def add_a_hook(model):
    model.model.layers[0].mlp.register_forward_hook(lambda _module, _args, y: -y)


@pytest.mark.parametrize(
    ("kind", "change"),
    [
        ("criterion", halve_a_weight),
        ("streamer", halve_a_weight),
        ("processor", replace_a_weight),
        ("processor", move_a_weight),
        ("criterion", change_a_setting),
        ("streamer", add_a_hook),
    ],
)
def test_a_callback_changes_the_model_for_the_very_next_token(kind, change, device):
    def job():
        model, calls = tiny(device), iter(range(99))
        options = as_callback(kind, lambda: next(calls) == 3 and change(model))
        return generate(model, prompt(device), **options)

    ours, stock, rows = both_ways(job)
    assert rows.replaced(SUBJECT)
    assert bool(rows.left(SUBJECT)) == (change is not halve_a_weight)
    assert_same(ours, stock)
    assert_same_cache(cache_of(ours), cache_of(stock))


@pytest.mark.parametrize("method", ["forward", "prepare_inputs_for_generation"])
def test_a_subclass_s_own_method_sees_the_cache_at_each_token(method, device):
    model, seen = tiny(device), []
    inherited = getattr(type(model), method)

    @functools.wraps(inherited)
    def noting(self, *args, **kwargs):
        seen.extend(x.get_seq_length() for x in kwargs.values() if hasattr(x, "layers"))
        return inherited(self, *args, **kwargs)

    model.__class__ = type("Noting", (type(model),), {method: noting})
    beside_stock(model, prompt(device), "its own")
    assert seen == 2 * [0, *range(5, 11)]


def test_a_part_of_the_user_s_own_runs_on_the_step_if_it_has_no_effects(device):
    class Norm(nn.Module):
        def __init__(self, log):
            super().__init__()
            self.weight, self.log = nn.Parameter(torch.ones(64)), log

        def forward(self, x):
            if self.log is not None:
                self.log.append(x.shape[1])
            return self.weight * (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6))

    model, log = tiny(device), []
    model.model.norm = Norm(None).to(device)
    beside_stock(model, prompt(device))
    model.model.norm = Norm(log).to(device)
    beside_stock(model, prompt(device), "Norm has no decoding program")
    assert log == 2 * [5, *[1] * 6]


def test_a_model_that_accelerate_has_spread_out_runs_as_stock(device, tmp_path):
    accelerate = pytest.importorskip("accelerate")
    model, home = tiny(device, tie_word_embeddings=False), 0 if device.type == "cuda" else "cpu"
    places = {name: home for name, _ in model.model.named_children() if name != "layers"}
    places = {f"model.{name}": x for name, x in places.items()} | {"lm_head": home}
    places |= {"model.layers.0": home, "model.layers.1": "disk"}
    spread = accelerate.dispatch_model(model, places, offload_dir=tmp_path)
    beside_stock(spread, prompt(device), "has hooks")
