import os
import shutil
import sys
import tempfile

import pytest
import torch
from hopper import emulating, is_there
from kernel_spy import spy_on_sdpa, spying
from torch.nn import functional

import warpfit
from warpfit._core import ledger, runtime
from warpfit._hf.packing import loading

NO_HOST_BACK_END = "the host back end is missing"

# The benchmarks install this peer. Transformers would take its kernels, and stock is the reference.
sys.modules["fla"] = None


def pytest_configure(config):
    """Tests start from an empty cache, and only those of the tuner pay for searches."""
    if "PYTEST_XDIST_WORKER" in os.environ:
        return
    for name in [name for name in os.environ if name.startswith("WARPFIT_")]:
        if name != "WARPFIT_NVRTC":
            del os.environ[name]
    cache = tempfile.mkdtemp(prefix="warpfit-tests-")
    config.add_cleanup(lambda: shutil.rmtree(cache, ignore_errors=True))
    os.environ.update(WARPFIT_CACHE=cache, WARPFIT_MODE="default")


def pytest_collection_modifyitems(config, items):
    for item in items:
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))
        if item.get_closest_marker("slow") and "slow" not in config.option.markexpr:
            item.add_marker(pytest.mark.skip(reason="run with -m slow"))


def _calls_left_for_want_of_it():
    return sum(entry.calls for entry in ledger.entries() if NO_HOST_BACK_END in entry.detail)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    """A build for GPUs only skips the tests that turn out to need kernels on the CPU."""
    before = _calls_left_for_want_of_it()
    try:
        return (yield)
    except (Exception, pytest.fail.Exception) as error:
        has_asked = NO_HOST_BACK_END in str(error) or _calls_left_for_want_of_it() > before
        if has_asked and torch.cuda.is_available() and runtime.unavailable(torch.device("cpu")):
            pytest.skip("needs the host back end")
        raise


@pytest.fixture(autouse=True)
def _no_collator_yet(monkeypatch):
    """A collator changes what later calls of a model may do, in the whole process."""
    monkeypatch.setattr(loading, "_has_collator", False)


@pytest.fixture
def bitsandbytes():
    """On a CPU it would compile some of its functions, which takes a minute for each shape."""
    with torch.compiler.set_stance("force_eager"):
        yield pytest.importorskip("bitsandbytes")


@pytest.fixture
def device():
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


@pytest.fixture
def mesh(device, tmp_path):
    from torch import distributed

    backend = "nccl" if device.type == "cuda" else "gloo"
    distributed.init_process_group(backend, f"file://{tmp_path}/group", rank=0, world_size=1)
    yield distributed.init_device_mesh(device.type, (1,))
    distributed.destroy_process_group()


@pytest.fixture
def hopper():
    """Such a GPU or else the CPU, on which every template then runs in emulation."""
    with spying(lambda _, kernel, values: kernel(*values), emulating()):
        yield torch.device("cuda" if is_there() else "cpu")


@pytest.fixture
def nvrtc():
    """Its path, for a program without Python, which does not look in PyTorch's wheels."""
    found = {each.subject: each.detail for each in runtime.diagnose()}
    return found["nvrtc"].partition(" at ")[2]


@pytest.fixture
def launches():
    """A function that gives the number of kernels launched since the test began."""
    before = warpfit.stats()["launches"]
    return lambda: warpfit.stats()["launches"] - before


@pytest.fixture
def sdpa_masks(monkeypatch):
    """The masks that reach PyTorch's attention while warpfit is on."""
    masks, stock = [], functional.scaled_dot_product_attention

    def spy(query, key, value, attn_mask=None, *args, **kwargs):
        is_eager_mask = attn_mask is not None and not torch.compiler.is_compiling()
        if is_eager_mask and warpfit._core.switch.enabled() and attn_mask.any():  # Not a probe.
            masks.append(attn_mask)
        return stock(query, key, value, attn_mask, *args, **kwargs)

    spy_on_sdpa(monkeypatch, spy)
    return masks
