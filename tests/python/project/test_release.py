"""What `./run release` has put in dist/ works outside the checkout."""

import os
import platform
import subprocess
import sys
import tarfile
import zipfile

import pytest
from manual import ROOT, shell, snippet

import warpfit
from warpfit._tools.cli import main

pytestmark = pytest.mark.slow

NAME = f"warpfit-{warpfit.__version__}"
SDIST = ROOT / "dist" / f"{NAME}.tar.gz"
ARCHIVE = ROOT / "dist" / f"{NAME}-linux-{platform.machine()}.tar.gz"
SCALE = ROOT / "tests" / "cpp" / "deploy" / "version-1" / "scale.cu"

SCRIPT = """
import sys, numpy, warpfit
assert warpfit.__file__.startswith(sys.prefix), warpfit.__file__
print(warpfit.Template(sys.argv[1])(numpy.full(1000, 21, "float32"))[-1])
"""


@pytest.fixture
def wheel():
    (found,) = ROOT.glob(f"dist/{NAME}-*.whl")
    return found


def test_each_has_the_notices(wheel):
    notices = (ROOT / "NOTICES.txt").read_bytes()
    assert zipfile.ZipFile(wheel).read(f"{NAME}.dist-info/licenses/NOTICES.txt") == notices
    for file in SDIST, ARCHIVE:
        with tarfile.open(file) as packed:
            (name,) = (each for each in packed.getnames() if each.endswith("/NOTICES.txt"))
            assert packed.extractfile(name).read() == notices


def test_the_wheel_has_every_file_of_the_package_and_runs(wheel, tmp_path):
    assert "manylinux" in wheel.name
    listed = subprocess.check_output(["git", "ls-files", "python/warpfit", "templates"], cwd=ROOT)
    files = (each for each in listed.decode().split() if (ROOT / each).is_file())
    wanted = {
        x.removeprefix("python/").replace("templates/", "warpfit/_codegen/headers/") for x in files
    }
    assert wanted - set(zipfile.ZipFile(wheel).namelist()) == set()

    subprocess.run([sys.executable, "-m", "venv", tmp_path], check=True)
    python = tmp_path / "bin" / "python"
    subprocess.run([python, "-m", "pip", "install", "--quiet", wheel, "numpy"], check=True)
    assert subprocess.check_output([python, "-I", "-c", SCRIPT, SCALE], cwd=tmp_path) == b"42.0\n"


def test_the_chat_builds_on_the_archive_and_answers_as_stock_does(tmp_path, nvrtc):
    import transformers
    from huggingface_hub import snapshot_download

    subprocess.run(
        ["tar", "-xf", ARCHIVE, "--one-top-level=warpfit", "--strip-components=1"],
        cwd=tmp_path,
        check=True,
    )
    files = ["*.json", "model.safetensors"]
    source = snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=files)
    assert main(["export", source, "-o", str(tmp_path / "smol"), "--dtype", "float32"]) == 0
    cached = {"CMAKE_CXX_COMPILER_LAUNCHER": "ccache", "CMAKE_C_COMPILER_LAUNCHER": "ccache"}
    cached |= {"CCACHE_BASEDIR": str(tmp_path), "CCACHE_NOHASHDIR": "1"}
    output = shell(snippet("export.md", "examples/chat"), tmp_path, WARPFIT_NVRTC=nvrtc, **cached)

    questions = "What is the capital of France?", "Und größer: 12 oder 345? Answer in a word."
    stock, turns = transformers.pipeline("text-generation", source, dtype="float32"), []
    for question in questions:
        turns += [{"role": "user", "content": question}]
        turns = stock(turns, do_sample=False, max_new_tokens=512)[0]["generated_text"]
    answers = [each["content"] + "\n" for each in turns[1::2]]
    assert "Paris" in answers[0]
    assert output.endswith(answers[0])
    chat = tmp_path / "chat" / "chat", tmp_path / "smol"
    variables = os.environ | {"WARPFIT_NVRTC": nvrtc}
    both = subprocess.check_output(chat, input="\n".join(questions), text=True, env=variables)
    assert both == "".join(answers)
