"""Shortens the search for Liger's experts, which takes 100 s, without leaving out a candidate."""

import importlib
from collections.abc import Callable
from functools import partial
from typing import Any


def _tuners() -> list[Any]:
    kernels = importlib.import_module("liger_kernel.ops.fused_moe_kernels")
    return [each for each in vars(kernels).values() if hasattr(each, "cache_results")]


def only_compile(share: int, shares: int) -> None:
    """Makes the search put a share of the candidates into Triton's cache, and time none."""

    def launch(kernel: Callable[[], object], **_: object) -> list[float]:
        kernel()
        return [0, 0, 0]

    for tuner in _tuners():
        tuner.configs, tuner.do_bench = tuner.configs[share::shares], launch


def search_briefly(*, is_shared: bool) -> None:
    """Times each candidate for 15 ms. Its keys have no length, so only equal ones should share."""
    do_bench = importlib.import_module("triton.testing").do_bench
    for tuner in _tuners():
        tuner.cache_results, tuner.do_bench = is_shared, partial(do_bench, warmup=2, rep=15)
