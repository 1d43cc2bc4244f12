"""Small models and padded batches, for the tests of packing and padding."""

import tiny_models
import torch
import transformers

PADDING = "padding"
SKIPPED = {"skipped in the backward pass": 1}
RIGHT = slice(9, None), slice(0), slice(2, None)


def qwen(device, **overrides):
    return tiny_models.model("qwen3-4b", device, **overrides)


def other(model_type, device, **settings):
    sizes = {
        **{"vocab_size": tiny_models.VOCABULARY, "hidden_size": 32, "intermediate_size": 64},
        **{"num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 2},
        **{"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2},
    }
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **sizes | settings)
    return transformers.AutoModelForCausalLM.from_config(config).to(device).train()


def gradients(model):
    return {name: p.grad for name, p in model.named_parameters() if p.grad is not None}


def padded(device, *padding):
    ids = tiny_models.tokens(len(padding), 13, device)
    mask = torch.ones_like(ids)
    for row, columns in enumerate(padding):
        mask[row, columns] = 0
    is_scored = (mask != 0) & (mask.roll(1, 1) != 0)
    labels = ids.masked_fill(~is_scored, -100)
    return {"input_ids": ids, "attention_mask": mask, "labels": labels, "use_cache": False}


def restarting(lengths, device):
    return torch.cat([torch.arange(length, device=device) for length in lengths])[None]
