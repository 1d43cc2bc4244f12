"""Stand-ins for releases that do not exist yet. A feature that one breaks goes back to stock."""

import functools
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from against_stock import compare, forward_and_backward
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers.models.llama.modeling_llama import LlamaRMSNorm

JOB = """
import functools, sys, torch, transformers
from transformers import masking_utils
from transformers.loss import loss_utils

attention, loss = transformers.AttentionInterface()["sdpa"], loss_utils.ForCausalLMLoss
options = {{}}
{change}

import batches, warpfit.auto
from steps import assert_like_stock, loss_and_backward

device = torch.device({device!r})
model = batches.other("mistral", device, sliding_window=4)
assert_like_stock(model, loss_and_backward(**batches.padded(device, *batches.RIGHT), **options))
ids, positions = batches.tiny_models.tokens(1, 9, device), batches.restarting([4, 5], device)
packed = model(ids, position_ids=positions, **options).logits
torch.testing.assert_close(packed[:, 4:], model(ids[:, 4:], **options).logits, rtol=1e-4, atol=1e-4)
assert warpfit.stats()["launches"]
for row in warpfit._core.ledger.entries():
    print(f"{{row.subject}}: {{row.detail}}")
"""
CHANGES = {
    "attention masks: the library's function has changed": """
import inspect
source = inspect.getsource(masking_utils).replace("packed_sequence_mask_function", "same_sample")
exec(source, vars(masking_utils))
del masking_utils.packed_sequence_mask_function
""",
    "attention: the library's function computes something other": """
def doubled(module, query, *args, **kwargs):
    return attention(module, 2 * query, *args, **kwargs)
transformers.AttentionInterface.register("sdpa", doubled)
def smoothed(logits, *args, **kwargs):
    return loss(logits, *args, **kwargs) + 0.1 * logits.square().mean()
loss_utils.ForCausalLMLoss = loss_utils.LOSS_MAPPING["ForCausalLM"] = smoothed
""",
    "language-model loss: it has an argument that only stock knows": """
def gained(module, query, *args, **kwargs):
    return attention(module, kwargs.get("gain", 1) * query, *args, **kwargs)
transformers.AttentionInterface.register("sdpa", gained)
def weighted(*args, weight=1, **kwargs):
    return weight * loss(*args, **kwargs)
loss_utils.ForCausalLMLoss = loss_utils.LOSS_MAPPING["ForCausalLM"] = weighted
options = {"gain": 30, "weight": 2}
""",
}


@pytest.mark.parametrize("reason", CHANGES, ids=["a hook is renamed", "arithmetic", "a keyword"])
def test_a_changed_transformers(reason, device):
    command = sys.executable, "-c", JOB.format(change=CHANGES[reason], device=device.type)
    done = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert reason in done.stdout


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.checkpoints = LlamaRMSNorm(8), []

    def inner(self, x):
        return self.norm(x).sin()

    def checkpointed(self, function, *args):
        self.checkpoints.append(None)
        return checkpoint(function, *args, use_reentrant=False)


def if_outermost(forward):
    @functools.wraps(forward)
    def wrapper(self, x):
        if type(self).forward is wrapper:
            return self.checkpointed(forward, self, x)
        return forward(self, x)

    return wrapper


class InADecorator(Layer):
    @if_outermost
    def forward(self, x):
        return self.inner(x)


class InCall(Layer):
    def __call__(self, x):
        return self.checkpointed(super().__call__, x)

    def forward(self, x):
        return self.inner(x)


def hidden_from_us():
    def forward(self, x):
        return self.checkpointed(self.inner, x) if type(self).forward is forward else self.inner(x)

    return type("Hidden", (Layer,), {"forward": forward})


@pytest.mark.parametrize("cls", [InADecorator, InCall, hidden_from_us()])
def test_checkpointing_stays_on_wherever_a_library_does_it(cls, device):
    layer = cls().to(device)
    seen = compare(forward_and_backward(layer, torch.randn(3, 8, device=device)))
    assert len(layer.checkpoints) == 2
    assert seen.replaced == {
        "LlamaRMSNorm" if cls.__name__ == "Hidden" else cls.__name__: {"rms_norm"}
    }
