"""Layers and models through the back end, with written kernels where the matcher sees one."""

import pytest
import tiny_models
import torch
import transformers
from fusion_checks import check, compare, twins_of, watching
from kernel_spy import spying
from torch import nn
from torch.nn import functional as F


class Layer(nn.Module):
    def __init__(self, stops_gradient=False):
        super().__init__()
        torch.manual_seed(0)
        self.weight, self.up = nn.Parameter(torch.randn(16)), nn.Linear(16, 32)
        self.stops_gradient = stops_gradient

    def forward(self, x, angles):
        x = x + x.sin()
        with torch.set_grad_enabled(torch.is_grad_enabled() and not self.stops_gradient):
            scale = torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-5)
        gate, up = self.up(self.weight * (x * scale)).chunk(2, -1)
        heads = (F.silu(gate) * up).unflatten(-1, (2, 8)).transpose(1, 2)
        cos, sin = angles.detach().cos().unsqueeze(1), angles.detach().sin().unsqueeze(1)
        return heads * cos + torch.cat([-heads[..., 4:], heads[..., :4]], -1) * sin, x


def _builtins_of(model, device):
    called = set()

    def note(name, kernel, values):
        called.add(name)
        kernel(*values)

    with spying(note):
        inputs = torch.randn(2, 5, 16, device=device), torch.randn(1, 5, 8, device=device)
        check(model.to(device), *inputs, backward=True)
    return called


def test_known_ops_run_as_the_written_kernels(device):
    expected = {"rms_norm", "rms_norm_backward", "glu", "glu_backward", "rope"}
    assert _builtins_of(Layer(), device) == expected


def test_a_norm_whose_scale_takes_no_gradient_is_not_the_known_one(device):
    assert _builtins_of(Layer(stops_gradient=True), device) == {"glu", "glu_backward", "rope"}


class Hidden(nn.Module):
    def __init__(self, body, **options):
        super().__init__()
        self.body, self.options = body, options

    def forward(self, x):
        return self.body(x, **self.options)[0]


@pytest.mark.slow
@pytest.mark.parametrize("family", tiny_models.FAMILIES)
def test_language_models_train_at_any_length(family, device):
    model = Hidden(tiny_models.model(family, device), use_cache=False)
    stock, _ = twins_of(model)
    with watching() as programs:
        compiled = torch.compile(model, backend="warpfit")
        for length in (9, 13, 20):
            tokens = tiny_models.tokens(2, length, device)
            losses = [each(tokens).square().mean() for each in (compiled, stock)]
            pairs = zip(losses, (model, stock), strict=True)
            found = [torch.autograd.grad(y, [*m.parameters()], allow_unused=True) for y, m in pairs]
            torch.testing.assert_close(*found, atol=2e-5, rtol=1e-3)
    gate = "geglu" if family.startswith("gemma") else "swiglu"
    assert f"warpfit.{gate}_backward" in programs.calls


_ENCODER = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
_ENCODER |= {"num_hidden_layers": 2, "hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
_BACKBONES = {
    "resnet": {
        "layer_type": "basic",
        "depths": [1, 1],
        "hidden_sizes": [24, 32],
        "embedding_size": 24,
    },
    "vit": _ENCODER | {"image_size": 32, "patch_size": 8},
    "bert": _ENCODER | {"vocab_size": 50},
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", _BACKBONES)
@pytest.mark.parametrize("is_training", [False, True])
def test_backbones_at_any_batch(kind, is_training, device):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **_BACKBONES[kind])
    model = Hidden(transformers.AutoModel.from_config(config)).to(device).train(is_training)
    twins = twins_of(model)
    with watching() as programs, torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        compiled = torch.compile(model, backend="warpfit")
        for batch in (2, 3, 5):
            x = (
                torch.randint(50, (batch, 4 + batch))
                if kind == "bert"
                else torch.randn(batch, 3, 32, 32)
            )
            compare(model, compiled, [x.to(device)], is_training, twins)
    assert len(programs) == 2 * (1 + is_training)
    assert set(programs.left) <= {"aten.embedding_dense_backward"}
