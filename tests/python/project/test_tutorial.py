"""The tutorial, followed step by step."""

import re

import pytest
from manual import ROOT, shell, snippet

CHECKED = """
torch.testing.assert_close(x.grad, (x.abs() > 0.25).float())
print("launches:", warpfit.stats()["launches"])
"""


@pytest.mark.skipif(
    not (ROOT / "build" / "cmake_install.cmake").exists(), reason="needs ./run build"
)
def test_from_a_cuda_file_to_a_tuned_op(tmp_path, nvrtc):
    files = {
        "tuned_shrink.cu": snippet("tutorial.md", "warpfit nvcc"),
        "shrink_backward.cu": snippet("tutorial.md", "void shrink_backward"),
        "shrink_reference.py": snippet("tutorial.md", "softshrink"),
        "main.cpp": snippet("tutorial.md", "int main"),
        "use.py": snippet("tutorial.md", "warpfit.custom_op") + CHECKED,
    }
    for name, text in files.items():
        (tmp_path / name).write_text(text)

    def run(script):
        settings = {"WARPFIT_CACHE": str(tmp_path / "cache"), "WARPFIT_MODE": "tune"}
        return shell(script, tmp_path, WARPFIT_NVRTC=nvrtc, **settings)

    assert "ok    backward bounds" in run(snippet("tutorial.md", "warpfit check"))
    assert re.search(r"THREADS=\d+ ITEMS=16 +\d", run(snippet("tutorial.md", "warpfit inspect")))
    assert (tmp_path / "shrink.svg").exists()
    assert re.search(
        r"^1\.5 with THREADS=\d+ ITEMS=\d+$", run(snippet("tutorial.md", "./shrink")), re.M
    )
    assert re.search(r"tuned_shrink .* n~65536 ", run("warpfit cache list"))
    assert "launches: 2" in run("python use.py")
