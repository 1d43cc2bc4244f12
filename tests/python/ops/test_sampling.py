"""The sampling kernel against Transformers' processors and PyTorch's own draw."""

import pytest
import torch
import transformers
from hopper import emulating
from kernel_spy import compiled_by_nvrtc, spying
from test_decode_templates import launch

from warpfit._core import runtime
from warpfit._ops.sampling import Rules, best_tokens, sampled_tokens

WARPERS = {
    "temperature": transformers.TemperatureLogitsWarper,
    "top_k": transformers.TopKLogitsWarper,
    "top_p": transformers.TopPLogitsWarper,
    "min_p": transformers.MinPLogitsWarper,
}
SETTINGS = [
    {},
    {"temperature": 0.6, "top_k": 20, "top_p": 0.95},
    {"top_k": 1},
    {"top_k": 300},
    {"top_k": 10**6, "top_p": 0.0},
    {"top_p": 0.31},
    {"temperature": 1.7, "top_p": 0.9, "min_p": 0.02},
    {"min_p": 1.0},
]


@pytest.fixture(autouse=True)
def _stable_sort(monkeypatch):
    """A GPU's is stable without being asked."""
    sort = torch.sort
    monkeypatch.setattr(torch, "sort", lambda x, **own: sort(x, stable=x.is_cpu, **own))


def logits_of(vocabulary, device):
    """A peaked row, a flat one, one full of ties, and one with a single token left."""
    generator = torch.Generator().manual_seed(vocabulary)
    rows = torch.randn(4, vocabulary, generator=generator) * torch.tensor([[4], [0.1], [2], [1]])
    rows[2] = rows[2].round()
    rows[3, :-2] = rows[3, -1] = -torch.inf
    return rows.bfloat16().float().to(device)


def no_history(logits):
    ids = logits.new_zeros(len(logits), 0, dtype=torch.int64)
    return ids, ids[0]


def as_stock(logits, settings):
    for name, setting in settings.items():
        logits = WARPERS[name](setting)(None, logits)
    return logits


def same_draws(logits, rules, scores, seeds):
    for seed in range(seeds):
        torch.manual_seed(seed)
        ours = sampled_tokens(logits, rules), torch.rand(2, device=logits.device)
        torch.manual_seed(seed)
        stock = scores.softmax(-1).multinomial(1)[:, 0], torch.rand(2, device=logits.device)
        torch.testing.assert_close(ours, stock, rtol=0, atol=0)


@pytest.mark.parametrize("settings", SETTINGS, ids=str)
def test_a_seed_gives_stock_s_tokens_and_leaves_the_generator_alike(settings, device):
    logits = logits_of(151_936 if device.type == "cuda" else 9001, device)
    same_draws(logits, Rules(*no_history(logits), **settings), as_stock(logits, settings), 8)


@pytest.mark.parametrize("settings", SETTINGS[1:], ids=str)
@pytest.mark.parametrize("mode", ["fast", "as on a GPU"])
def test_the_filters_keep_exactly_stock_s_tokens(settings, mode, device):
    """So little noise makes a token win if it is kept. Those at the edge are tried."""
    logits = logits_of(777, "cpu" if mode == "fast" else device)
    is_kept = as_stock(logits, settings).isfinite()
    order = logits.sort(stable=True).indices
    edge = (~is_kept).sum(1, keepdim=True)
    with spying(launch) if mode == "fast" else spying(launch, emulating()):
        for step in (-1, 0):
            tried = order.gather(1, (edge + step).clamp(min=0))
            noise, tokens = torch.ones_like(logits).scatter(1, tried, 1e-30), edge[:, 0].clone()
            operands = noise, logits.new_ones(1, dtype=torch.bool)
            rules = Rules(*no_history(logits), **settings)
            runtime.builtin("_sample")(logits, tokens, *operands, *rules)
            assert torch.equal(tokens[:, None] == tried, is_kept.gather(1, tried))


@pytest.mark.parametrize("mode", ["fast", "as on a GPU"])
def test_a_token_is_penalised_once_and_a_banned_one_never_comes(mode, device):
    logits = logits_of(4500, "cpu" if mode == "fast" else device)[:3]
    logits[1] -= 5
    best = logits.topk(6).indices
    seen, banned = torch.cat([best[:, :3]] * 2, 1), torch.cat([best[:, 3], best[0, :1] + 10**6])
    scores = transformers.RepetitionPenaltyLogitsProcessor(1.8)(seen, logits)
    scores[:, best[:, 3]] = -torch.inf
    rules = Rules(seen, banned, 1.8, top_k=3)
    with spying(launch) if mode == "fast" else spying(launch, emulating()):
        assert torch.equal(best_tokens(logits, rules), scores.argmax(1))
        same_draws(logits, rules, as_stock(scores, {"top_k": 3}), 2)


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_a_row_without_a_distribution_raises_as_in_stock(value):
    logits = logits_of(300, "cpu")
    logits[3, -2] = value
    rules = Rules(*no_history(logits))
    assert torch.equal(best_tokens(logits, rules), logits.argmax(1))
    with pytest.raises(RuntimeError, match="probability tensor contains"):
        sampled_tokens(logits, rules)


@pytest.mark.parametrize("arch", ["sm_75", "sm_90"])
def test_nvrtc_compiles_it(arch, tmp_path):
    logits = logits_of(9001, "cpu")
    rules = Rules(*no_history(logits))
    assert compiled_by_nvrtc(lambda: sampled_tokens(logits, rules), arch, tmp_path) == {"_sample"}
