"""Runs jobs as an operator does, and as frozen replicas."""

import os
import subprocess
import sys

COMMAND = [sys.executable, "-m", "warpfit"]

MODEL_JOB = """
import json, sys, torch, transformers, warpfit.auto
device = "cuda" if torch.cuda.is_available() else "cpu"
config = transformers.AutoConfig.from_pretrained(sys.argv[1])
model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).to(device)
optimizer = torch.optim.AdamW(model.parameters())
for shape in (1, 2), (3, 7), (2, 200):
    ids = torch.randint(3, config.vocab_size, shape, device=device)
    model.train()(input_ids=ids, labels=ids).loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    model.eval().generate(ids[:, :-1], max_new_tokens=2, do_sample=False)
print(json.dumps(warpfit.stats()))
"""


def run(*command, status=0, **environment):
    done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    assert done.returncode == status, done.stderr
    return done


def replica(bundle):
    """With no NVRTC, and no cache folder that could be made."""
    return {
        "WARPFIT_BUNDLES": str(bundle),
        "WARPFIT_MODE": "frozen",
        "WARPFIT_NVRTC": "/nonexistent",
        "WARPFIT_CACHE": f"{bundle}/cache",
    }
