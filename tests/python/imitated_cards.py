"""Imitates on the CPU what a card's PyTorch can do, and what it refuses."""

import itertools

import references
import torch
from kernel_spy import spy_on_sdpa
from torch.nn import functional

import warpfit
from warpfit._compat import cards

CPU = torch.device("cpu")
SDPA = functional.scaled_dot_product_attention


def imitate(capability, monkeypatch):
    """Makes PyTorch's calls behave as its source says that they do on such a card."""

    def widening(product):
        def imitation(*operands, out_dtype=None, out=None):
            if out_dtype is not None:
                assert capability >= (8, 0), "out_dtype needs sm_80"
                operands = [x.float() for x in operands]
            return product(*operands, out=out)

        return imitation

    def sdpa(query, key, value, attn_mask=None, *, enable_gqa=False, **options):
        mask = attn_mask
        has_flash = capability >= (8, 0) and query.dtype != torch.float32 and mask is None
        assert has_flash or not (enable_gqa and warpfit._core.switch.enabled()), (
            "only the quadratic kernel takes these groups"
        )
        return SDPA(query, key, value, mask, enable_gqa=enable_gqa, **options)

    def flash(q, k, v, q_offsets, k_offsets, most_q, most_k, dropout, is_causal, debugs, **options):
        assert capability >= (8, 0)
        assert q.dtype != torch.float32
        assert q.shape[-1] <= 256
        assert (dropout, debugs) == (0, False)
        if q_offsets is None:
            return *one_call(q, k, v, is_causal, **options), None, None, None
        spans = (itertools.starmap(slice, itertools.pairwise(x)) for x in (q_offsets, k_offsets))
        assert q_offsets.diff().max() <= most_q
        assert k_offsets.diff().max() <= most_k
        # It then views grouped heads as one token for each sample.
        assert most_q > 1 or len(q) == len(q_offsets) - 1
        parts = [
            one_call(q[None, a], k[None, b], v[None, b], is_causal, **options)
            for a, b in zip(*spans, strict=True)
        ]
        unwritten = q.new_full((len(q) - q_offsets[-1], *q.shape[1:]), torch.nan)
        output = torch.cat([*(y[0] for y, _ in parts), unwritten])
        log_sums = torch.cat([*(sums[0] for _, sums in parts), unwritten[..., 0].T], 1)
        return output, log_sums, None, None, None

    def flash_gradients(dy, q, k, v, output, log_sums, offsets, *rest, **options):
        """Like the kernel, it takes the output and the sums as they are given."""
        *settings, _seed, _unused = rest
        assert (output.shape, log_sums.mT.shape) == (dy.shape, dy.shape[:-1])
        leaves = [x.detach().requires_grad_() for x in (q, k, v)]
        with torch.enable_grad():
            own, own_sums, *_ = flash(*leaves, offsets, *settings, False, **options, derives=True)
        share = (own_sums - log_sums).exp().mT
        dsums = share * ((own.float() - output.float()) * dy).sum(-1)
        found = torch.autograd.grad((own, own_sums), leaves, (share[..., None] * dy, dsums.mT))
        if offsets is not None:
            for each, ends in zip(found, (offsets, settings[0], settings[0]), strict=True):
                each[ends[-1] :] = torch.nan
        return found

    def one_call(q, k, v, is_causal, scale, window_size_left, window_size_right, derives=False):
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        window = None if window_size_left is None else window_size_left + 1
        assert window_size_right == (None if window is None else 0)
        mask = None if window is None else references.band([q.shape[2]] * 2, window, CPU)
        options = {"is_causal": is_causal and mask is None, "scale": scale, "enable_gqa": True}
        with torch.set_grad_enabled(derives):  # The kernel saves nothing for its sums.
            scores = q.float() @ k.float().repeat_interleave(q.shape[1] // k.shape[1], 1).mT * scale
            if is_causal:
                scores = scores.where(references.band(scores.shape[2:], window, CPU), -torch.inf)
        return SDPA(q, k, v, mask, **options).transpose(1, 2).contiguous(), scores.logsumexp(-1)

    monkeypatch.setattr(cards, "of", lambda _: cards.of_capability(capability))
    monkeypatch.setattr(torch, "bmm", widening(torch.bmm))
    monkeypatch.setattr(torch, "addmm", widening(torch.addmm))
    spy_on_sdpa(monkeypatch, sdpa)
    monkeypatch.setattr(torch.ops.aten._flash_attention_forward, "default", flash)
    monkeypatch.setattr(torch.ops.aten._flash_attention_backward, "default", flash_gradients)
