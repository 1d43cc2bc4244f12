"""Gathers what an export needs beside a checkpoint's model: an adapter, inputs, a tokenizer."""

import inspect
import json
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

from warpfit._hf.export.decoder import end_tokens, is_decoder

_FIRST, _REPLY, _SECOND = "\ue000", "\ue001", "\ue002"  # from Unicode's private use area


def with_adapter(model: Any, adapter: Path | None) -> Any:
    """Returns the model with the PEFT adapter in that folder, which is not merged."""
    if adapter is None:
        return model
    import peft

    return peft.PeftModel.from_pretrained(model, adapter.resolve(strict=True)).eval()


def examples(model: Any, args: tuple[Tensor, ...], is_plain: bool) -> dict[str, Any] | None:
    """Returns a forward pass's inputs from its first, or None if the model is to be a decoder."""
    if is_decoder(model) and not is_plain:
        return None
    inputs: dict[str, Any] = {model.main_input_name: args[0]}
    if model.main_input_name == "input_ids":
        inputs["attention_mask"] = torch.ones_like(args[0])
        inputs["attention_mask"][1:, -3:] = 0
        if getattr(model.config, "type_vocab_size", 0) > 1 and _takes(model, "token_type_ids"):
            inputs["token_type_ids"] = torch.zeros_like(args[0])
            inputs["token_type_ids"][:, 5:] = 1
    return inputs | ({"use_cache": False} if is_decoder(model) else {})


def _takes(model: Any, name: str) -> bool:
    base = model.get_base_model() if hasattr(model, "peft_config") else model
    return name in inspect.signature(base.forward).parameters


def save_tokenizer(model: Any, source: Path, folder: Path) -> None:
    """Saves any tokenizer, and the text that its chat template puts around the turns."""
    if not (source / "tokenizer.json").exists():
        return
    tokenizer = transformers.AutoTokenizer.from_pretrained(
        source, local_files_only=True, trust_remote_code=False
    )
    tokenizer.save_pretrained(folder)
    if not tokenizer.chat_template or not is_decoder(model):
        return
    roles = ("user", _FIRST), ("assistant", _REPLY), ("user", _SECOND)
    turns = [{"role": role, "content": text} for role, text in roles]
    text = str(tokenizer.apply_chat_template(turns, tokenize=False, add_generation_prompt=True))
    parts = {
        "end_tokens": [*{tokenizer.eos_token_id, *end_tokens(model)} - {None}],
        "opening": text.partition(_FIRST)[0],
        "after_question": text.partition(_SECOND)[2],
        "after_answer": text.partition(_REPLY)[2].partition(_SECOND)[0],
    }
    (folder / "chat.json").write_text(json.dumps(parts, indent=2) + "\n", encoding="ascii")
