"""Times greedy `generate()` for each token."""

import statistics
import time
from typing import Any

import torch
import transformers
from torch import Tensor

from warpfit._hf.generate import patience


class Generation:
    """Generates under one stack, from the same prompts for each."""

    def __init__(self, model: Any, stack: str, prompt_tokens: int, new_tokens: int) -> None:
        if stack == "warpfit":  # It then tunes at once, and not in the middle of the timed calls.
            patience.is_waived.set(True)
        elif stack == "compile":  # A sliding cache's length would otherwise cost a second compile.
            torch.compiler.config.dynamic_sources = ".*cumulative_length.*"
        else:  # cuDNN builds a plan for each length, and so for each token.
            torch.backends.cuda.enable_cudnn_sdp(False)
        self.model, self.stack = model.eval(), stack
        self.prompt_tokens, self.new_tokens = prompt_tokens, new_tokens
        self._vocabulary: int = model.config.get_text_config().vocab_size
        # No token ends a sequence, but the loop still looks for one that does.
        model.generation_config = transformers.GenerationConfig(
            eos_token_id=self._vocabulary, pad_token_id=0
        )
        # One for all calls, since a new one would have its graph recorded again.
        self._static_cache = transformers.StaticCache(model.config, prompt_tokens + new_tokens)

    def prompt(self, batch: int) -> Tensor:
        """Returns rows that differ from each other."""
        ids = torch.arange(batch * self.prompt_tokens, device=self.model.device)
        return ids.view(batch, -1) * 7919 % self._vocabulary

    def generate(self, batch: int, tokens: int, **settings: Any) -> Any:
        """Returns what the model's `generate()` does."""
        if self.stack == "compile":  # Transformers then compiles the step, with CUDA Graphs.
            self._static_cache.reset()
            settings["past_key_values"] = self._static_cache
        ids = self.prompt(batch)
        return self.model.generate(
            ids, attention_mask=torch.ones_like(ids), max_new_tokens=tokens, **settings
        )

    def seconds(self, batch: int, tokens: int) -> float:
        """Times one whole call."""
        start = time.perf_counter()
        length = len(self.generate(batch, tokens).tolist()[0])
        assert length == self.prompt_tokens + tokens
        return time.perf_counter() - start

    def token_seconds(self, batch: int) -> float:
        """Returns the time of each token after the first."""
        tokens = self.new_tokens
        # The others take seconds a call.
        repeats = range(3 if self.stack in ("warpfit", "compile") else 1)
        whole = statistics.median(self.seconds(batch, tokens) for _ in repeats)
        return (whole - min(self.seconds(batch, 1) for _ in range(2))) / (tokens - 1)

    def forced_logits(self, batch: int, tokens: int) -> Tensor:
        """Returns the logits of each step after the first, along the same tokens for any stack."""
        made = self.generate(
            batch,
            tokens,
            prefix_allowed_tokens_fn=lambda _, ids: [len(ids) * 7919 % self._vocabulary],
            return_dict_in_generate=True,
            output_logits=True,
        )
        return torch.cat(made.logits[1:])
