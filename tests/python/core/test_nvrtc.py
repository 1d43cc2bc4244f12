"""Every built-in and a spread of generated kernels, through the NVRTC that WARPFIT_NVRTC picks."""

import ctypes
import math
import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import tomllib
import torch
from torch.nn import functional as F

import warpfit
from warpfit import _native
from warpfit._compat import cards
from warpfit._core import runtime as _runtime

CALLS = Path(__file__).with_name("builtin_calls.toml")
HOPPER_CALLS = CALLS.with_name("hopper_calls.toml")
FUSED_HEADERS = Path(__file__).parents[3] / "templates" / "lib" / "fused"


@pytest.fixture
def known_sms(nvrtc):
    library, count = ctypes.CDLL(nvrtc), ctypes.c_int()
    library.nvrtcGetNumSupportedArchs(ctypes.byref(count))
    library.nvrtcGetSupportedArchs(sms := (ctypes.c_int * count.value)())
    return list(sms)


@pytest.fixture
def arch(request, known_sms):
    return f"sm_{max(known_sms)}" if request.param == "newest" else request.param


def compiler():
    """A runtime without a cache, so that every kernel really is compiled."""
    return _native.Runtime(cache_dir="", nvrtc_dirs=_runtime.nvrtc_folders())


@pytest.mark.parametrize(
    ("arch", "dtype"),
    [("sm_75", "f16"), ("sm_80", "f32"), ("sm_90", "bf16"), ("newest", "f16")],
    indirect=["arch"],
)
def test_every_builtin_compiles(arch, dtype, tmp_path):
    workload, bundle = tmp_path / "calls.toml", os.fsencode(tmp_path / "kernels.wfb")
    calls = CALLS.read_text() + (HOPPER_CALLS.read_text() if arch == "sm_90" else "")
    workload.write_text(calls.replace('"T"', f'"{dtype}"'))
    compiler().prewarm(
        os.fsencode(workload), bundle, [], (0, 0), arch.encode(), None, lambda *_: None
    )
    compiled = {(record["template"], record["target"]) for record in _native.inspect_cache(bundle)}
    lacking = set() if arch == "sm_90" else tomllib.loads(HOPPER_CALLS.read_text()).keys()
    assert compiled == {(name, arch) for name in _native.builtin_names() if name not in lacking}


def elementwise(x, keys):
    whole = (x * 4).to(torch.int32)
    curved = F.gelu(x) + F.mish(x) + x.expm1().atan2(x.abs() ** x) % 0.75
    return curved, whole // 3 + whole % 3, x[keys].half(), x.sin().mT.contiguous()


def reductions(x):
    rows = F.layer_norm(x.bfloat16(), x.shape[1:]).softmax(1)
    return rows, x.var(0), *x.max(1), (x * 2).cumsum(1), x.flatten().logsumexp(0)


def products(a, b):
    halves = (a[:64].bfloat16() @ b.bfloat16()).relu()
    return (a @ b).relu(), (b.t()[:33, :7] @ a.t()[:7, :5]).tanh(), halves


def convolutions(x, weight):
    plain = F.conv2d(x, weight, padding=1).relu()
    return F.max_pool2d(plain, 2), F.conv_transpose2d(x, weight[:3], stride=2).tanh()


def on_tensor_cores(images, heads):
    attended = torch.ops.aten._scaled_dot_product_efficient_attention(*[heads] * 3, None, False)
    return F.conv2d(images, images.new_ones(8, 3, 3, 3)).relu(), attended[0]


@pytest.fixture(scope="module")
def generated():
    """The files and arguments of generated kernels. None of them is run."""
    calls = []
    listener = mock.Mock(wraps=_runtime.shared())
    listener.generated = lambda files: lambda *values: calls.append((files, values))
    torch._dynamo.reset()
    with _runtime.replaced_by(listener):
        for function, *inputs in [
            (elementwise, torch.empty(300, 260), torch.zeros(7, dtype=torch.long)),
            (lambda x: x.t().contiguous(), torch.empty(2048, 4096, dtype=torch.bfloat16)),
            (reductions, torch.empty(2200, 520)),
            (products, torch.empty(2048, 256), torch.empty(256, 2048)),
            (convolutions, torch.empty(2, 3, 32, 32), torch.empty(8, 3, 3, 3)),
        ]:
            torch.compile(function, backend="warpfit")(*inputs)
        with mock.patch.object(cards, "of", return_value=cards.of_capability((9, 0))):
            wide = torch.empty(2048, 64, dtype=torch.bfloat16)
            with mock.patch("warpfit._codegen.autotune.SMALL_WORK", math.inf):
                torch.compile(lambda x: F.gelu(x @ x.t()), backend="warpfit")(wide)
                images, heads = torch.empty(2, 3, 32, 32).half(), torch.empty(1, 2, 40, 64)
                torch.compile(on_tensor_cores, backend="warpfit")(images, heads)
    return calls


def test_the_generated_kernels_use_every_header(generated):
    texts = "".join(text for files, _ in generated for _, text in files)
    first_lines = {each.name: each.read_text().split("\n")[0] for each in FUSED_HEADERS.iterdir()}
    assert [name for name, line in first_lines.items() if line not in texts] == []


@pytest.mark.parametrize("arch", ["sm_75", "sm_80", "sm_90", "newest"], indirect=True)
def test_generated_kernels_compile(arch, generated):
    runtime = compiler()
    calls = [call for call in generated if arch == "sm_90" or "hopper::" not in call[0][0][1]]
    for files, values in calls:
        runtime.generated(files).compile(values, arch)
    assert runtime.stats()["compiles"] == len(dict(calls)) > 0


def test_a_card_that_nvrtc_does_not_know_gets_a_reason(known_sms):
    values = torch.empty(4, 8), None, torch.empty(4, 8)
    reason = rf"does not know sm_990, but only .*sm_{max(known_sms)}\. Run `pip install"
    with pytest.raises(warpfit.Error, match=reason):
        compiler().builtin("rms_norm").compile(values, "sm_990")


@pytest.fixture
def outdated(tmp_path):
    """A folder with a library that says that it is NVRTC 12.1, and can do no more."""
    others = "GetErrorString GetNumSupportedArchs GetSupportedArchs CreateProgram DestroyProgram"
    others += (
        " CompileProgram GetProgramLogSize GetProgramLog GetCUBINSize GetCUBIN GetPTXSize GetPTX"
    )
    source = "int nvrtcVersion(int* major, int* minor) { *major = 12, *minor = 1; return 0; }"
    source += "".join(f"int nvrtc{name}(void) {{ return 1; }}" for name in others.split())
    command = "cc", "-shared", "-fPIC", "-xc", "-", "-o", tmp_path / "libnvrtc.so.12"
    subprocess.run(command, input=source, text=True, check=True)
    return tmp_path


def test_an_outdated_nvrtc_gets_one_message_everywhere(outdated, monkeypatch):
    assert _runtime.outdated_nvrtc() is None
    monkeypatch.setenv("WARPFIT_NVRTC", str(library := outdated / "libnvrtc.so.12"))
    message = _runtime.outdated_nvrtc()
    assert message.startswith(f"NVRTC 12.1 at {library} is too old: warpfit needs 12.4 or later.")
    assert "pip install --upgrade nvidia-cuda-nvrtc-cu12" in message
    assert compiler().obstacle(True, 0) == message
    assert _runtime.Finding("nvrtc", False, message) in _runtime.diagnose()

    monkeypatch.setenv("WARPFIT_MODE", "frozen")
    assert _runtime.outdated_nvrtc() is None
    assert compiler().obstacle(True, 0) != message


def test_an_outdated_nvrtc_is_passed_over_for_a_newer_one(outdated, nvrtc, monkeypatch):
    monkeypatch.delenv("WARPFIT_NVRTC", raising=False)
    (outdated / "libnvrtc.so.13").symlink_to("libnvrtc.so.12")
    runtime = _native.Runtime(cache_dir="", nvrtc_dirs=f"{outdated}:{Path(nvrtc).parent}")
    runtime.builtin("softmax").compile((torch.empty(4, 8), torch.empty(4, 8)), "sm_80")
    assert runtime.stats()["compiles"] == 1


def test_asking_about_nvrtc_starts_no_thread_and_no_driver():
    code = """
import os
from warpfit._core import runtime as _runtime
threads = os.listdir("/proc/self/task")
assert _runtime.outdated_nvrtc() is None
assert os.listdir("/proc/self/task") == threads
libraries = open("/proc/self/maps").read()
assert "libnvrtc.so" in libraries and "libcuda.so" not in libraries
"""
    subprocess.run([sys.executable, "-c", code], check=True)
