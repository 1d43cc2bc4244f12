"""What is installed works outside the checkout."""

import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import warpfit
from warpfit import _native

ROOT = Path(__file__).resolve().parents[3]
SCALE = ROOT / "tests" / "cpp" / "deploy" / "version-1"

PROJECT = """
cmake_minimum_required(VERSION 3.20)
project(outside CXX)
find_package(warpfit 0.1 REQUIRED)
add_executable(outside main.cpp)
target_compile_features(outside PRIVATE cxx_std_17)
target_link_libraries(outside PRIVATE warpfit::warpfit)
"""

PROGRAM = """
#include <cstdio>
#include <warpfit/warpfit.hpp>

int main(int, char** argv) {
  const warpfit::Runtime runtime;
  const wf_device device = runtime.default_device();
  std::vector<float> values(1000, 21);
  const auto memory = runtime.allocate(device, 4000);
  runtime.copy(device, memory.get(), values.data(), 4000);
  const warpfit::Tensor x(memory.get(), device, warpfit::kF32, {1000});
  runtime.open(argv[1])(x, x);
  runtime.copy(device, values.data(), memory.get(), 4000);
  std::printf("%g with %d compiles", values.back(), int(runtime.stats().compiles));
}
"""

C_PROGRAM = """
#include <stdio.h>
#include <warpfit/warpfit.h>
int main(void) { return fputs(wf_version(), stdout) < 0; }
"""

SCRIPT = """
import sys, numpy, warpfit
assert warpfit.__file__.startswith(sys.prefix), warpfit.__file__
print(warpfit.Template(sys.argv[1])(numpy.full(1000, 21, "float32"))[-1])
"""


@pytest.fixture
def run(tmp_path):
    """Runs in a folder of its own, with nothing of the checkout on Python's path."""

    def command(*words, **environment):
        inherited = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        variables = inherited | {"WARPFIT_CACHE": tmp_path / "cache"} | environment
        done = subprocess.run(words, cwd=tmp_path, env=variables, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    return command


def test_an_outside_project_builds_against_a_moved_installation(tmp_path, run, nvrtc):
    if not (ROOT / "build" / "cmake_install.cmake").exists():
        pytest.skip("needs the CMake build in build/")
    run("cmake", "--install", ROOT / "build", "--prefix", tmp_path / "first")
    prefix = (tmp_path / "first").rename(tmp_path / "moved")
    (library,) = prefix.glob(f"**/libwarpfit.so.{warpfit.__version__}")
    declarations = prefix.glob("share/warpfit/templates/*/*.cu")
    built_in = {file.stem for file in declarations if file.parent.name != "export"}
    assert built_in == set(_native.builtin_names())

    (tmp_path / "CMakeLists.txt").write_text(PROJECT)
    (tmp_path / "main.cpp").write_text(PROGRAM)
    run("cmake", "-S", ".", "-B", "outside", f"-DCMAKE_PREFIX_PATH={prefix}")
    run("cmake", "--build", "outside")
    prewarm = prefix / "bin" / "warpfit-prewarm", SCALE / "work.toml", "-o", "kernels.wfb"
    run(*prewarm, "--template", SCALE / "scale.cu", WARPFIT_NVRTC=nvrtc)
    frozen = {"WARPFIT_BUNDLES": "kernels.wfb", "WARPFIT_MODE": "frozen"}
    assert run("outside/outside", SCALE / "scale.cu", **frozen) == "42 with 0 compiles"

    (tmp_path / "main.c").write_text(C_PROGRAM)
    found = {"PKG_CONFIG_PATH": library.parent / "pkgconfig"}
    flags = shlex.split(run("pkg-config", "--cflags", "--libs", "warpfit", **found))
    run("cc", "-std=c99", "main.c", *flags)
    assert run("./a.out", LD_LIBRARY_PATH=library.parent) == warpfit.__version__


@pytest.mark.slow
def test_pip_installs_it(tmp_path, run):
    run(sys.executable, "-m", "venv", "env")
    python, command = tmp_path / "env/bin/python", tmp_path / "env/bin/warpfit"
    run(python, "-m", "pip", "install", f"git+{ROOT.as_uri()}", "numpy")
    assert run(python, "-c", SCRIPT, SCALE / "scale.cu") == "42.0\n"
    assert list(
        tmp_path.glob("env/lib/*/site-packages/warpfit/_codegen/headers/lib/fused/team.cuh")
    )

    # First NVRTC as a toolkit lays it out, and then from the wheel that PyTorch depends on.
    prewarm = command, "prewarm", SCALE / "work.toml", "--template", SCALE / "scale.cu"
    run(python, "-m", "pip", "install", "--target", "nvrtc", "nvidia-cuda-nvrtc>=13,<14")
    (tmp_path / "toolkit").mkdir()
    (tmp_path / "toolkit/lib64").symlink_to(tmp_path / "nvrtc/nvidia/cu13/lib")
    run(*prewarm, "--arch", "sm_80", "-o", "a.wfb", CUDA_HOME=tmp_path / "toolkit")
    shutil.move(tmp_path / "nvrtc/nvidia", next(tmp_path.glob("env/lib/*/site-packages")))
    run(*prewarm, "--arch", "sm_90", "-o", "b.wfb")
    assert "sm_80; sm_90" in run(command, "cache", "merge", "a.wfb", "b.wfb", "-o", "c.wfb")
