"""Vision blocks, whose attention runs within pieces that only the data knows."""

import functools

import adapted
import pytest
import tiny_models
import torch
from against_stock import compare, forward_and_backward, watching
from steps import assert_like_stock
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.models.llama.modeling_llama import LlamaRMSNorm

IMAGES = [[1, 8, 6], [1, 4, 6]], [[1, 2, 2]], [[2, 4, 4], [1, 6, 2], [1, 10, 4]]


@pytest.mark.parametrize(
    ("model_type", "block"),
    [("qwen2_5_vl", "Qwen2_5_VLVisionBlock"), ("qwen3_vl", "Qwen3VLVisionBlock")],
)
def test_a_block_with_adapters_runs_whole_on_any_images(model_type, block, device):
    tower = tiny_models.vision_tower(model_type, device)
    model = adapted.adapt(tower, target_modules=r"blocks\..*\.(qkv|\w*proj|linear_fc\d)")
    for each in tower.blocks:
        each.gradient_checkpointing = True
        each._gradient_checkpointing_func = functools.partial(checkpoint, use_reentrant=False)

    def run(twin):
        results = []
        for images in IMAGES:
            grids = torch.tensor(images, device=device)
            patches = torch.arange(grids.prod(1).sum() * 96, device=device).view(-1, 96).sin()
            results.append(torch.utils._pytree.tree_leaves(twin(patches, grids))[0])
            results[-1].sin().sum().backward()
        return results

    with watching() as seen:
        assert_like_stock(model, run)
    assert "lora" in seen.replaced[block]
    assert not any(name.endswith(("Block", "Attention")) for name in seen.left)


def _usual(outputs, _):
    return torch.cat(outputs, 1)


JOINS = {
    "usual": _usual,
    "counted": lambda outputs, _: torch.cat(outputs, 1) / len(outputs),
    "reversed": lambda outputs, _: torch.cat(outputs[::-1], 1),
    "scaled by place": _usual,
    "first length": lambda outputs, sizes: torch.cat(outputs, 1) * sizes[0],
}


class Windows(nn.Module):
    def __init__(self, way):
        super().__init__()
        self.norm, self.join, self.step = LlamaRMSNorm(8), JOINS[way], float("place" in way)

    def forward(self, x, lengths):
        sizes, attend = lengths.tolist(), ALL_ATTENTION_FUNCTIONS["sdpa"]
        outputs = [
            attend(self, q, q, q, None, scaling=0.5 + place * self.step, is_causal=False)[0]
            for place, q in enumerate(self.norm(x).split(sizes, 2))
        ]
        return self.join(outputs, sizes)


@pytest.mark.parametrize("way", JOINS)
def test_a_loop_that_does_more_with_its_pieces_is_left_to_stock(way, device):
    module, x = Windows(way).to(device), torch.randn(1, 2, 9, 8, device=device)
    for lengths in ([9], [2, 7], [1, 3, 1, 4]):
        caller = nn.Sequential(module)
        caller.forward = lambda x, lengths=lengths: module(x, torch.tensor(lengths))
        seen = compare(forward_and_backward(caller, x))
        assert seen.left.get("Windows") == (
            None if way == "usual" else "its steps depend on the data"
        )
