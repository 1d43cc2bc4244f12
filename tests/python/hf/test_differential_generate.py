"""Drawn calls of generate(), each beside stock's. `differential` has the long mode."""

import functools
from dataclasses import dataclass

import differential
import hypothesis
import torch
import transformers
from generation import SUBJECT, Listener, cache_of, tensors_in
from hypothesis import strategies as st
from steps import Rows

import warpfit
import warpfit.auto

VOCABULARY, POSITIONS = 48, 24
# Closer than this, two scores may change places by rounding alone.
TOLERANCE = 2e-4

QUICK = ("llama", "mistral", "qwen3", "gpt2")
ALL = (*QUICK, "qwen2", "phi3", "gemma2", "gemma3_text", "olmo2", "cohere2", "starcoder2", "opt")
PROCESSORS = (
    {},
    {"repetition_penalty": 1.4},
    {"no_repeat_ngram_size": 2},
    {"min_new_tokens": 2},
    {"guidance_scale": 1.5},
    {"prefill_chunk_size": 3},
)
SAMPLING = ({}, {}, {"do_sample": True}, {"do_sample": True, "num_return_sequences": 2})


@dataclass
class Call:
    family: str
    window: int | None
    paddings: list[int]
    length: int
    has_holes: bool
    turns: list[int]  # The most new tokens in each.
    cache: str
    ends: list[int]
    options: dict[str, object]
    observer: str | None
    stop_at: int | None
    seed: int


def calls(families):
    return st.builds(
        Call,
        family=st.sampled_from(families),
        window=st.sampled_from([None, 2, 5]),
        paddings=st.sampled_from([1, 2, 2, 3, 9]).flatmap(
            lambda rows: st.lists(st.integers(0, 3), min_size=rows, max_size=rows)
        ),
        length=st.integers(1, 8),
        has_holes=st.sampled_from([False] * 7 + [True]),
        turns=st.lists(st.integers(2, 7), min_size=1, max_size=2),
        cache=st.sampled_from(["none", "made static", "dynamic", "without windows", "static"]),
        ends=st.lists(st.integers(1, VOCABULARY - 1), max_size=6),
        options=st.builds(dict.__or__, st.sampled_from(PROCESSORS), st.sampled_from(SAMPLING)),
        observer=st.sampled_from([None, None, "processor", "criterion", "streamer"]),
        stop_at=st.none() | st.integers(3, 12),
        seed=st.integers(0, 2**16),
    )


@functools.cache
def built(family, window, device):
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    if family == "opt":
        sizes |= {"ffn_dim": 64, "word_embed_proj_dim": 32, "init_std": 0.15}
    elif family != "gpt2":
        sizes |= {"intermediate_size": 64, "num_key_value_heads": 1, "head_dim": 16}
    if window is not None:
        sizes |= {"sliding_window": window, "use_sliding_window": True, "max_window_layers": 1}
    config = transformers.AutoConfig.for_model(
        family,
        **sizes,
        **{"vocab_size": VOCABULARY, "max_position_embeddings": POSITIONS},
        **{"initializer_range": 0.15, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None},
        **({"attn_logit_softcapping": None} if family == "gemma2" else {}),
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="sdpa")
    return model.to(device).eval()


def given_cache(call, model):
    return {
        "dynamic": lambda: transformers.DynamicCache(config=model.config),
        "without windows": transformers.DynamicCache,
        "static": lambda: transformers.StaticCache(config=model.config, max_cache_len=POSITIONS),
    }.get(call.cache, lambda: None)()


def callbacks(call, cache, seen):
    def look(*_):
        if cache is not None:
            seen.append((int(cache.get_seq_length()), tensors_in(cache)))
        return False

    criteria = [look] if call.observer == "criterion" else []
    if call.stop_at is not None:
        criteria.append(lambda ids, _: ids.shape[1] >= call.stop_at)
    processors = [lambda _, scores: (look(), scores)[1]] if call.observer == "processor" else []
    streamer = Listener(lambda tokens: (look(), seen.append(tokens)), look)
    return {
        "stopping_criteria": criteria,
        "logits_processor": processors,
        "streamer": streamer if call.observer == "streamer" else None,
    }


def converse(call, device):
    """All that the program sees, the scores among it, and the type of the error that ends it."""
    model = built(call.family, call.window, device)
    for name in [name for name in vars(model) if "cache" in name]:
        delattr(model, name)  # Transformers remembers its last static cache, or that one's length.
    torch.manual_seed(call.seed)
    paddings = torch.tensor(call.paddings).clamp(max=call.length - 1)
    mask = (torch.arange(call.length) >= paddings[:, None]).long()
    mask = (mask.roll(-1, 1) if call.has_holes else mask).to(device)
    ids = torch.randint(1, VOCABULARY, mask.shape).to(device) * mask
    cache, seen, scores = given_cache(call, model), [], []
    options = call.options | callbacks(call, cache, seen) | {"eos_token_id": call.ends or None}
    if cache is not None:
        options["past_key_values"] = cache
    elif call.cache == "made static":
        options["cache_implementation"] = "static"
    for most in call.turns:
        try:
            result = model.generate(
                ids,
                attention_mask=mask,
                max_new_tokens=most,
                **{"return_dict_in_generate": True, "output_logits": True, "output_scores": True},
                **{"disable_compile": True, "top_k": None} | options,
            )
        except (RuntimeError, ValueError, IndexError) as error:
            return seen, scores, type(error)
        scores += result.scores
        seen.append((result.sequences, result.logits, tensors_in(cache_of(result))))
        ids = result.sequences[:: options.get("num_return_sequences", 1)]
        mask = torch.cat([mask, torch.ones_like(ids[:, mask.shape[1] :])], 1)
    return seen, scores, None


def is_decided(scores):
    best = scores.topk(2).values
    return bool((best[:, 0] - best[:, 1] > TOLERANCE).all())


def check(call, device):
    with warpfit.disabled():
        expected, scores, refusal = converse(call, device)
    hypothesis.assume(all(map(is_decided, scores)))
    rows = Rows()
    found, _, error = converse(call, device)
    assert error is refusal
    torch.testing.assert_close(found, expected, rtol=TOLERANCE, atol=TOLERANCE)
    return bool(rows.replaced(SUBJECT)) and not rows.left(SUBJECT)


def test_generate_gives_what_stock_gives(device):
    families, examples = (ALL, 100) if differential.is_long() else (QUICK, 40)
    for seed in differential.seeds():
        stepped = differential.explore(calls(families), lambda x: check(x, device), seed, examples)
        assert sum(stepped) > len(stepped) / 3, (
            "too few of the calls took the step to show anything"
        )
