"""The manual's C++ and CMake, built against an installation and run."""

import pytest
import tiny_models
import torch
from manual import ROOT, shell, snippet

import warpfit

pytestmark = pytest.mark.skipif(
    not (ROOT / "build" / "cmake_install.cmake").exists(), reason="needs the CMake build in build/"
)

PROJECT = """
cmake_minimum_required(VERSION 3.20)
project(outside CXX)
set(CMAKE_CXX_STANDARD 17)
add_executable(server main.cpp)
"""

PROGRAM = """
#include <cstdio>
#include "examples/memory.hpp"

const warpfit::Runtime setup;
Memory memory(setup);

template <typename T>
warpfit::Tensor full(wf_dtype dtype, int64_t rows, T value) {
  const std::vector<T> values(rows * 2560, value);
  return memory.copy_of(values.data(), dtype, {rows, 2560});
}

void readme() {
  const warpfit::Tensor x = full(warpfit::kF32, 2, 7.0f), y = full(warpfit::kF32, 2, 0.0f);
  const warpfit::Tensor weight = view_of(full(warpfit::kF32, 1, 3.0f), 0, {2560});
  README
  std::printf("%.3f ", memory.read<float>(y).back());
}

void guide() {
  constexpr uint16_t kTwo = 0x4000;
  const warpfit::Tensor all = full(warpfit::kBf16, 4096, kTwo);
  void* x_data = wf_tensor(all).data;
  void* y_data = wf_tensor(full(warpfit::kBf16, 4096, uint16_t{0})).data;
  void* stream = nullptr;
  CALL
  std::printf("%x ", memory.read<uint16_t>(y).back());
  {
    const std::vector<warpfit::Tensor> batches(4, full(warpfit::kF32, 1, 2.0f));
    const warpfit::Tensor y = full(warpfit::kF32, 1, 0.0f);
    REGION
    std::printf("%g %d", memory.read<float>(y).back(), runtime.stats().graph_replays >= 2);
  }
}

int main() {
  readme();
  guide();
}
"""


def test_an_outside_project_made_of_the_snippets(tmp_path, nvrtc):
    parts = {
        "README": snippet("README.md", "warpfit::Runtime"),
        "CALL": snippet("c-api.md", "runtime.open"),
        "REGION": snippet("c-api.md", "runtime.region"),
    }
    program = PROGRAM
    for place, code in parts.items():
        program = program.replace(place, code)
    (tmp_path / "main.cpp").write_text(program)
    (tmp_path / "CMakeLists.txt").write_text(PROJECT + snippet("deployment.md", "find_package"))
    (tmp_path / "axpy.cu").symlink_to(ROOT / "examples" / "axpy.cu")
    shell(
        """
        cmake --install build --prefix "$PWD/prefix"
        cmake -B outside -DCMAKE_PREFIX_PATH="$PWD/prefix"
        cmake --build outside
        """,
        tmp_path,
    )
    output = shell("outside/server", tmp_path, WARPFIT_NVRTC=nvrtc)
    assert output == "3.000 3f80 400 1"


EXPORTED = """
#include <cstdio>
#include <warpfit/warpfit.hpp>

void generate() { GENERATE }

int main() {
  generate();
  FORWARD
  std::printf("%.9g", output.back());
}
"""


def test_exported_models(tmp_path, nvrtc, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    exec(code := snippet("export.md", "warpfit.export"), names := {})
    assert capsys.readouterr().out.strip() == code.partition("# ")[2].strip()
    decoder = tiny_models.model("llama-3.1-8b", vocab_size=10_000, eos_token_id=None)
    warpfit.export(decoder.eval(), "smol")
    program = EXPORTED.replace("GENERATE", snippet("export.md", "session.generate"))
    (tmp_path / "main.cpp").write_text(
        program.replace("FORWARD", snippet("export.md", "session.run"))
    )
    script = """
        c++ -std=c++17 main.cpp -I "$INCLUDE" -L build/lib -lwarpfit
        LD_LIBRARY_PATH=build/lib ./a.out
    """
    variables = {"WARPFIT_NVRTC": nvrtc, "INCLUDE": str(ROOT / "runtime" / "include")}
    *tokens, last = shell(script, tmp_path, **variables).splitlines()
    assert [line[0] for line in tokens] == ["0", "1"] * 24
    assert float(last) == pytest.approx(names["model"](torch.ones(16))[-1].item(), abs=1e-5)
