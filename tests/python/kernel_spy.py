"""Stands between the ops and the built-in templates, to see their calls or steer them."""

import contextlib
from pathlib import Path

from torch.nn import functional

from warpfit import _native
from warpfit._core import runtime as _runtime
from warpfit._hf import names


class _SpiedRuntime:
    def __init__(self, runtime, on_call):
        self._runtime, self._on_call = runtime, on_call

    def builtin(self, name):
        kernel = self._runtime.builtin(name)
        return lambda *values: self._on_call(name, kernel, values)

    def __getattr__(self, name):
        return getattr(self._runtime, name)


@contextlib.contextmanager
def spying(on_call, runtime=None):
    """Calls `on_call(name, kernel, values)` in place of each built-in template."""
    original = _runtime.shared()
    _runtime._shared = _SpiedRuntime(runtime or original, on_call)
    _runtime.builtin.cache_clear()
    try:
        yield
    finally:
        _runtime._shared = original
        _runtime.builtin.cache_clear()


def compiled_by_nvrtc(check, arch, folder, runtime=None):
    """The templates that `check` calls, each of which has been compiled for `arch` on the way."""
    compiler = _native.Runtime(cache_dir=str(folder), nvrtc_dirs=_runtime.nvrtc_folders())
    names = set()

    def compile_and_run(name, kernel, values):
        compiler.builtin(name).compile(values, arch)
        names.add(name)
        kernel(*values)

    with spying(compile_and_run, runtime):
        check()
    assert compiler.stats()["compiles"] >= len(names)
    return names


def templates_in(*families):
    folder = Path(__file__).parents[2] / "templates"
    return {path.stem for family in families for path in (folder / family).glob("*.cu")}


def run_every_configuration(check, runtime=None):
    """Repeats `check` until each call that it makes has run in each of its configurations."""
    turn, turns = 0, 1

    def on_call(_, kernel, values):
        nonlocal turns
        configurations = kernel.configurations(values).splitlines()
        turns = max(turns, len(configurations))
        kernel.run(values, configurations[turn if turn < len(configurations) else 0])

    with spying(on_call, runtime):
        while turn < turns:
            check()
            turn += 1
    return turns


def spy_on_sdpa(monkeypatch, spy):
    """Puts a function in the place of PyTorch's attention, without its counting as the user's."""
    monkeypatch.setattr(names, "LIBRARIES", names.LIBRARIES | {spy.__module__})
    monkeypatch.setattr(functional, "scaled_dot_product_attention", spy)
