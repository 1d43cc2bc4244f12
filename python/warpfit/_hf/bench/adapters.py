"""Gives a model the adapters and the 4-bit weights of a LoRA or QLoRA job."""

import importlib
from typing import Any

import torch
from torch import nn

LORA = {"r": 16, "lora_alpha": 16}
NF4 = {"quant_type": "nf4", "compress_statistics": True}


def quantize(model: Any) -> None:
    """Does to the layers what loading with a BitsAndBytesConfig would."""
    bitsandbytes, head = importlib.import_module("bitsandbytes"), model.get_output_embeddings()
    for parent in list(model.modules()):
        for name, dense in parent.named_children():
            if type(dense) is nn.Linear and dense is not head:
                form = dense.in_features, dense.out_features, False, dense.weight.dtype
                module = bitsandbytes.nn.Linear4bit(*form, device="meta", **NF4)
                weight = bitsandbytes.nn.Params4bit(dense.weight.data, False, **NF4)
                module.weight, module.bias = weight.to(dense.weight.device), dense.bias
                setattr(parent, name, module)
    model.is_loaded_in_4bit = True


def with_lora(model: Any, **settings: Any) -> Any:
    """Returns PEFT's model, with the same adapters on every projection at each call."""
    peft = importlib.import_module("peft")
    config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", **LORA | settings)
    torch.manual_seed(0)
    return peft.get_peft_model(model, config)
