"""Runs an exported folder through the C API, and says which templates that took."""

import json
import re
import tempfile
from pathlib import Path

import torch

from warpfit import _native
from warpfit._core import runtime
from warpfit._tools.export.verification import Runner

FROZEN = 3


class Running(Runner):
    """Has a cache of its own, which then holds just the kernels that ran."""

    def __init__(self, folder, device="cpu", **options):
        self.cache = Path(tempfile.mkdtemp(dir=folder.parent))
        self.runtime = runtime.create(self.cache, **options)
        super().__init__(folder, torch.device(device), self.runtime)

    def templates(self):
        return {record["template"] for record in _native.inspect_cache(bytes(self.cache))}


def plan_of(folder):
    return json.loads((folder / "plan.json").read_text())


def choose_steps_as_on(sm, folder):
    """Makes the plan take that card's steps wherever it runs."""
    plan = folder / "plan.json"
    plan.write_text(re.sub(r"\bSM\b", str(sm), plan.read_text()))


def stock_tokens(model, prompt, count):
    ids = torch.tensor([prompt], device=model.device)
    settings = {"max_new_tokens": count, "do_sample": False, "eos_token_id": None}
    made = model.generate(input_ids=ids, attention_mask=torch.ones_like(ids), **settings)
    return made[0, len(prompt) :].tolist()
