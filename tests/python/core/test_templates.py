"""The templates' GPU configurations: run on a GPU, or in emulation where there is none."""

import pytest
import torch
from kernel_spy import compiled_by_nvrtc, run_every_configuration, spying, templates_in
from op_cases import CASES, DTYPES, checker

from warpfit import _native
from warpfit._core import runtime

SWEPT = [case for case in CASES if case.sweep]


@pytest.fixture(scope="module")
def gpu_runtime():
    return _native.Runtime(emulate=True, nvrtc_dirs=runtime.nvrtc_folders())


@pytest.mark.parametrize("case", SWEPT, ids=str)
def test_every_configuration_is_accurate(case, gpu_runtime, device):
    assert run_every_configuration(checker(case, torch.bfloat16, device), gpu_runtime) > 1


@pytest.mark.parametrize("case", CASES, ids=str)
def test_the_default_configuration_is_accurate(case, gpu_runtime, device):
    dtype = torch.float32 if case.sweep else torch.float16
    before = gpu_runtime.stats()["launches"]
    with spying(lambda _, kernel, values: kernel(*values), gpu_runtime):
        checker(case, dtype, device)()
    assert gpu_runtime.stats()["launches"] > before


@pytest.mark.parametrize(
    ("arch", "dtype"),
    [*zip(["sm_80", "sm_75", "sm_90"], DTYPES, strict=True), ("sm_100", torch.bfloat16)],
    ids=str,
)
def test_nvrtc_compiles_them(arch, dtype, device, tmp_path):
    def check():
        for case in SWEPT:
            checker(case, dtype, device)()

    # The gated norm is compiled with the other kernels of linear attention.
    families = templates_in("activation", "norm", "rope", "softmax")
    families -= {"gated_rms_norm", "gated_rms_norm_backward"}
    assert compiled_by_nvrtc(check, arch, tmp_path) >= families
