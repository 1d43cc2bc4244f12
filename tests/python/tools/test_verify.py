"""`warpfit run --verify` finds a planted fault, passes a sound job, and leaves it as it is."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from warpfit._tools import accuracy

JOB = """
import sys
sys.path.insert(0, {tests!r})
import batches, torch, warpfit._core.runtime
from kernel_spy import spying

fault, device = sys.argv[1], torch.device({device!r})
model, calls = batches.qwen(device, dtype=getattr(torch, sys.argv[2])), []
model.gradient_checkpointing_enable()
model.model.layers[0].mlp = torch.nn.Sequential(torch.nn.Dropout(0.2), model.model.layers[0].mlp)
model.lm_head.register_forward_hook(lambda *_: calls.append(1))
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)


def on_call(name, kernel, values):
    kernel(*values)
    if name == fault:
        values[3].mul_(1.2)
    if fault == f"{{name}} on copies" and warpfit._core.verify.is_on_copies.get():
        raise MemoryError("no room for the copies")


with spying(on_call):
    for _ in range(2):
        loss = model(**batches.padded(device, *batches.RIGHT)).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
        optimizer.zero_grad()
model.lm_head._forward_hooks.clear()
model.gradient_checkpointing_disable()
model.model.layers[0].mlp = model.model.layers[0].mlp[1]
tokens = model.eval().generate(torch.tensor([[5, 6, 7]], device=device), max_new_tokens=3)
print(loss.item(), len(calls), torch.rand(()).item(), tokens.tolist())
sys.exit()
"""


@pytest.fixture
def run(tmp_path, device):
    script = tmp_path / "job.py"
    script.write_text(JOB.format(tests=str(Path(__file__).parents[1]), device=device.type))

    def run(*options, fault="none", dtype="float32"):
        command = sys.executable, "-m", "warpfit", "run", *options, script, fault, dtype
        return subprocess.run(command, capture_output=True, text=True)

    return run


def test_a_sound_job_passes_and_gives_what_it_gives_without(run):
    verified, plain = run("--verify", dtype="bfloat16"), run(dtype="bfloat16")
    assert verified.returncode == plain.returncode == 0, verified.stderr
    assert verified.stdout == plain.stdout
    assert "could not be verified" not in verified.stderr
    parts = "Qwen3DecoderLayer", "attention", "language-model loss", "AdamW", "gradient clipping"
    for part in (*parts, "generate()"):
        assert re.search(rf"{re.escape(part)} .* same", verified.stderr), verified.stderr


ADAPTED_JOB = """
import sys
sys.path.insert(0, {tests!r})
import adapted, tiny_models, torch

model = adapted.model(device := torch.device({device!r}), lora_dropout=0.5, lora_alpha=64)
model(tiny_models.tokens(device=device), use_cache=False).logits.sum().backward()
"""


def test_adapters_are_compared_on_the_same_dropout_masks(tmp_path, device):
    script = tmp_path / "job.py"
    script.write_text(ADAPTED_JOB.format(tests=str(Path(__file__).parents[1]), device=device.type))
    command = sys.executable, "-m", "warpfit", "run", "--verify", script
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert re.search(r"Qwen3DecoderLayer .* same", done.stderr), done.stderr


def test_a_fault_in_a_backward_kernel_is_named(run):
    done = run("--verify", fault="glu_backward")
    assert done.returncode == 1
    assert re.search(r"Qwen3DecoderLayer +gradient .* DIFFERS", done.stderr), done.stderr
    assert done.stderr.endswith("warpfit: these parts differ from stock: Qwen3DecoderLayer\n")


def test_a_part_that_cannot_be_run_on_copies_is_named(run):
    done = run("--verify", fault="glu_backward on copies")
    assert done.returncode == 0
    assert "Qwen3DecoderLayer could not be verified: MemoryError: no room" in done.stderr


def test_the_distance_in_norm_skips_what_stock_lost_and_survives_huge_elements():
    exact = torch.tensor([3e30, 4e30, 1, torch.inf])
    stock = exact * torch.tensor([1, 1.01, torch.inf, 1])

    def found(*factors):
        actual = exact * torch.tensor(factors)
        return accuracy.distance_in_norm(actual, exact, stock, floor=1e-3, least_size=0)

    assert found(1.02, 1, torch.nan, 0)[:2] == pytest.approx((0.012, 0.001 + 3 * 0.008), rel=1e-4)
    assert not found(1.05, 1, 1, 1).is_close
    assert not found(torch.nan, 1, 1, 1).is_close
