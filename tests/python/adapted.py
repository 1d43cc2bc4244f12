"""Small models with PEFT's adapters, on dense weights or on bitsandbytes' 4-bit ones."""

import contextlib
import copy
from unittest import mock

import peft
import tiny_models
import torch
from steps import beside_stock
from torch import nn
from torch.nn import functional

import warpfit
from warpfit._ops import dropout


def quantize(model, compute_dtype=torch.bfloat16, **settings):
    """Gives the layers' projections 4-bit weights, as loading with a BitsAndBytesConfig does."""
    import bitsandbytes

    for parent in list(model.model.layers.modules()):
        for name, dense in parent.named_children():
            if type(dense) is nn.Linear:
                sizes = dense.in_features, dense.out_features, dense.bias is not None
                module = bitsandbytes.nn.Linear4bit(*sizes, compute_dtype, **settings)
                module.weight.data, module.bias = dense.weight.data.cpu(), dense.bias
                setattr(parent, name, module.to(dense.weight.device))
    model.is_loaded_in_4bit = True
    return model


def adapt(model, **settings):
    """B is random too, so that A has a gradient and the update shows."""
    torch.manual_seed(1)
    settings = {"r": 4, "lora_alpha": 8, "target_modules": "all-linear"} | settings
    adapted = peft.get_peft_model(model, peft.LoraConfig(**settings)).train()
    for name, parameter in adapted.named_parameters():
        if "lora_B" in name or "lora_embedding" in name:
            nn.init.normal_(parameter, std=0.02)
    return adapted


def model(device, dtype=torch.bfloat16, family="qwen3-4b", **settings):
    return adapt(tiny_models.model(family, device, dtype), **settings)


@contextlib.contextmanager
def masks_from_seeds():
    """Makes stock draw the masks that a program does, so that their results can be compared."""

    def from_seed(x, p=0.5, training=True, inplace=False):
        if not (training and p):
            return x
        seed, threshold = dropout.draw_seed(x.device), dropout.threshold_for(p)
        return dropout.drop.spec.reference(x, seed, threshold) / (1 - p)

    with mock.patch.object(functional, "dropout", from_seed):
        yield


def assert_as_accurate_as_stock(model, run, exact_model=None):
    """Judges `run(model)` and the gradients by a run in float64, on the same dropout masks."""

    def seeded(twin):
        torch.manual_seed(2)
        with contextlib.nullcontext() if warpfit._core.switch.enabled() else masks_from_seeds():
            return run(twin)

    ours, stock = beside_stock(model, seeded)
    wide = copy.deepcopy(exact_model or model).double()
    with warpfit.disabled():
        result = seeded(wide)
    grads = {name: p.grad for name, p in wide.named_parameters() if p.grad is not None}
    assert ours[1].keys() == stock[1].keys() == grads.keys()
    assert [x.dtype for x in (ours[0], *ours[1].values())] == [
        x.dtype for x in (stock[0], *stock[1].values())
    ]

    def errors(outcome):
        pairs = [(outcome[0], result), *((outcome[1][name], grads[name]) for name in grads)]
        return torch.stack([(x - exact).norm() / exact.norm().clamp(1e-30) for x, exact in pairs])

    # Where terms cancel, one tensor's error varies severalfold between equally good roundings.
    ratios = (errors(ours) + 1e-6) / (errors(stock) + 1e-6)
    assert ratios.log().mean().exp() <= 1.15
    assert ratios.max() <= 5
