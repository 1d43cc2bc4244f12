"""The manual's commands, run as they are printed on small stand-ins for the files they name."""

import json
import re
import shutil

import pytest
import tiny_models
import torch
from manual import ROOT, shell, snippet

from warpfit import _native
from warpfit._tools.cli import main

FROZEN = 3

TRAIN = """
import torch, warpfit
device = "cuda" if torch.cuda.is_available() else "cpu"
warpfit.ops.silu(torch.ones(8, device=device))
print("{launches} launch, {compiles} compiles".format(**warpfit.stats()))
"""

FINE_TUNING = """
import torch, transformers
device = "cuda" if torch.cuda.is_available() else "cpu"
model = transformers.AutoModelForCausalLM.from_pretrained("model").to(device).train()
ids = torch.arange(16, device=device)[None]
model(ids, labels=ids, use_cache=False).loss.backward()
"""

MODEL = """
import torch

class Model(torch.nn.Module):
    def forward(self, x):
        return (x.relu() + 1).softmax(-1)

def get_inputs():
    return [torch.randn(4, 8)]

def get_init_inputs():
    return []
"""

# Scripts read these, so a later release may add to them but must keep them.
CHECK_FIELDS = {
    "": "passed stages notes failure speed places",
    "stages": "name passed skipped",
    "speed": "case configuration seconds reference_seconds bytes",
}
REPORT_FIELDS = {
    "": (
        "verdict speedup source device inputs versions regions steps refusal validation "
        "measurements delivered notes mode"
    ),
    "versions": "warpfit PyTorch",
    "regions": "module ops calls seconds share",
    "steps": "name ops is_generated reason",
    "validation": "passed against error allowed cause",
    "measurements": "stack seconds first_call_seconds peak_bytes watts joules failure",
}


def fields_of(data):
    firsts = {key: x[0] if x and isinstance(x, list) else x for key, x in data.items()}
    return {key: " ".join(x) for key, x in {"": data, **firsts}.items() if isinstance(x, dict)}


def templates_in(bundle):
    return {record["template"] for record in _native.inspect_cache(bytes(bundle))}


def test_ci_runs_the_two_commands():
    commands = re.findall(r"^\./run \w+", snippet("README.md", "./run demo"), re.MULTILINE)
    steps = (ROOT / ".ci" / "run").read_text()
    assert [command for command in commands if f"{{ {command};" in steps] == [
        "./run demo",
        "./run test",
    ]


def test_checking_the_machine_and_verifying_a_job(tmp_path):
    (tmp_path / "train.py").write_text(FINE_TUNING)
    tiny_models.model("qwen3-4b", num_hidden_layers=1).save_pretrained(tmp_path / "model")
    output = shell(snippet("fine-tuning.md", "warpfit doctor"), tmp_path)
    assert re.search(r"Qwen3DecoderLayer +warpfit", output)
    assert "language-model loss" in output


def test_record_prewarm_and_freeze(tmp_path):
    (tmp_path / "train.py").write_text(TRAIN)
    script = snippet("deployment.md", "WARPFIT_RECORD=")
    output = shell(script, tmp_path, WARPFIT_CACHE=str(tmp_path / "cache"))
    assert re.findall(r"1 launch, (\d+) compiles", output) == ["1", "0"]


def test_a_workload_and_the_error_for_a_call_outside_it(tmp_path, device):
    workload, bundle = tmp_path / "work.toml", tmp_path / "kernels.wfb"
    workload.write_text(snippet("formats.md", "any_length"))
    assert main(["prewarm", str(workload), "-o", str(bundle)]) == 0
    assert templates_in(bundle) == {"rms_norm", "glu"}

    glu = _native.Runtime(bundles=str(bundle), mode=FROZEN).builtin("glu")
    glu(*torch.ones(3, 5, 9728, device=device, dtype=torch.bfloat16))
    with pytest.raises(RuntimeError) as miss:
        glu(*torch.ones(3, 512, 3072, device=device, dtype=torch.bfloat16))

    def on_any_device(text):
        return re.sub(r"call on .*\. Prewarm", "", " ".join(text.split()))

    assert on_any_device(str(miss.value)) == on_any_device(snippet("deployment.md", "is frozen"))


def test_prewarming_from_a_model(tmp_path):
    tiny_models.config("qwen3-4b").save_pretrained(tmp_path / "Qwen3-4B")
    shell(snippet("deployment.md", "--tokens"), tmp_path)
    templates = templates_in(tmp_path / "kernels.wfb")
    assert {"rms_norm", "cross_entropy", "adamw", "matvec"} <= templates


@pytest.mark.skipif(not (ROOT / "build/bin/example_generate").exists(), reason="needs ./run build")
def test_exporting_a_decoder_and_freezing_it(tmp_path, nvrtc):
    model = tiny_models.model("llama-3.1-8b", vocab_size=10_000, eos_token_id=None)
    model.bfloat16().save_pretrained(tmp_path / "SmolLM2-135M-Instruct")
    scripts = snippet("export.md", "warpfit export"), snippet("export.md", "--lengths")
    plain, frozen = (shell(each, tmp_path, WARPFIT_NVRTC=nvrtc) for each in scripts)
    assert len(tokens := re.findall(r"(?m)^\d+$", plain)) == 24
    assert frozen.split()[-24:] == tokens


def test_optimizing_a_file_and_a_folder(tmp_path):
    (tmp_path / "model.py").write_text(MODEL)
    config = tiny_models.config("qwen3-4b", num_hidden_layers=1)
    config.save_pretrained(tmp_path / "path/to/transformers/folder")
    shell(snippet("tools.md", "warpfit optimize"), tmp_path, "--no-compile --seconds 0.01")
    assert list(tmp_path.glob("fused/*softmax*.cu"))
    assert len(list(tmp_path.glob("**/*.report.html"))) == 2
    assert (
        fields_of(json.loads((tmp_path / "fused/model.report.json").read_text())) == REPORT_FIELDS
    )


def test_checking_a_template(tmp_path):
    output = shell(snippet("tools.md", "warpfit check"), tmp_path, "--json")
    outcome = json.loads(output[output.index("{") :])
    assert outcome["passed"]
    assert fields_of(outcome) == CHECK_FIELDS


def test_inspecting_a_builtin_and_a_file(tmp_path):
    output = shell(snippet("tools.md", "warpfit inspect"), tmp_path)
    assert re.search(r"the winner takes .* GB/s", output)
    assert "MUFU.EX2" in (tmp_path / "mish" / "mish.sass").read_text()


def test_the_request_for_a_template(tmp_path):
    output = shell(snippet("tools.md", "warpfit write"), tmp_path, "--dry-run")
    assert "aten.rsqrt" in output
    assert "at n0=512 D1=1000" in output


@pytest.mark.slow
def test_the_table_of_models(tmp_path):
    shell("python -m tools.coverage --table models.md --results results.json llama", tmp_path)
    page = (tmp_path / "models.md").read_text()
    assert "| whole layers | RMSNorm, RoPE, SwiGLU | `llama` |" in page
    assert (ROOT / "docs" / "models.md").read_text().startswith(page.partition("\nTransformers")[0])


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("clang++-19"), reason="needs clang-19")
def test_fuzzing(tmp_path):
    commands = re.findall(r"(?m)^//     (.*)", (ROOT / "tests/cpp/deploy/fuzz.cpp").read_text())
    script = "\n".join([f"cd {ROOT}", *commands])
    assert re.search(r"Done \d+ runs", shell(script, tmp_path))
