"""The templates' tests again, under NVIDIA's checks for stray accesses, races and bad barriers."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parents[1]
FILES = {
    "written": ("core/test_templates", "ops/test_step_templates", "ops/test_decode_templates"),
    "decoding weights": ("ops/test_matvec_weights", "ops/test_sampling"),
    "linear attention": ("ops/test_hybrid_templates",),
    "adapters": ("ops/test_adapter_templates",),
    "hopper": ("ops/test_gemm_templates", "ops/test_attention_templates"),
    "experts": ("ops/test_experts_templates",),
    "generated": ("codegen/test_generated_ops", "codegen/test_generated_products"),
}
# Under racecheck PyTorch's own libraries die in these, most of whose templates have other cases.
_ON_CUBLAS = (
    "linear_cross",
    "products_of_halves",
    "on_hopper",
    "any_card",
    "frozen",
    "TestDecoding",
)
LEFT_OUT = {"memcheck": (), "racecheck": _ON_CUBLAS, "synccheck": ()}


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.parametrize("tool", LEFT_OUT)
@pytest.mark.parametrize("kernels", FILES)
def test_compute_sanitizer_finds_nothing(kernels, tool, tmp_path):
    sanitizer = shutil.which("compute-sanitizer") or pytest.skip("needs compute-sanitizer")
    log = tmp_path / "log"
    # The driver refuses some of the questions that libraries ask it, which is no fault.
    options = ["--report-api-errors=no"] if tool == "memcheck" else []
    options += [
        f"--tool={tool}",
        "--kernel-name=kns=wf_",
        "--target-processes=all",
        f"--log-file={log}",
    ]
    tests = [
        *(HERE / f"{name}.py" for name in FILES[kernels]),
        "-k",
        " and ".join(f"not {word}" for word in ["nvrtc", "fast_mode", *LEFT_OUT[tool]]),
        "-q",
        "-n",
        "6",
    ]
    # Inside one of the caching allocator's blocks, a stray access would go unseen.
    environment = os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    environment.pop("PYTEST_XDIST_WORKER", None)
    done = subprocess.run(
        [sanitizer, *options, "--error-exitcode=9", sys.executable, "-m", "pytest", *tests],
        env=environment,
    )
    print(log.read_text()[-4000:])
    assert done.returncode == 0
    assert " 0 errors" in log.read_text().replace("(", " ")
