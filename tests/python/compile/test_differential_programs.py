"""Drawn programs, with views, writes, narrow types and changing sizes, against eager PyTorch.

With DIFFERENTIAL_MINUTES=N it draws from new seeds for N minutes.
"""

import hypothesis
import torch
from against_eager import assert_same, observe
from differential import seeds
from drawn_programs import programs
from fusion_checks import watching

_EXAMPLES = 30


def assert_runs_as_eager(program, device):
    """Returns how many kernels were generated."""
    with watching() as made, torch.set_grad_enabled(program.trains):
        compiled = torch.compile(program.function(), backend="warpfit", dynamic=program.dynamic)
        for call in program.calls:
            if (
                device.type != "cpu"
                and observe(program.function(), program.arguments(call, "cpu")).error
            ):
                continue  # On a GPU it may be an assertion, which ends CUDA for the process.
            ours, eager, exact = (
                observe(function, program.arguments(call, device, is_wide), program.meddle)
                for function, is_wide in (
                    (compiled, False),
                    (program.function(), False),
                    (program.function(is_wide=True), True),
                )
            )
            assert_same(ours, eager, exact, program.rounding)
    return len(made.launches)


def test_drawn_programs_run_as_eager(device):
    kernels = []
    for seed in seeds():

        @hypothesis.seed(seed)
        @hypothesis.settings(
            max_examples=_EXAMPLES,
            deadline=None,
            database=None,
            suppress_health_check=list(hypothesis.HealthCheck),
        )
        @hypothesis.given(programs())
        def run(program):
            kernels.append(assert_runs_as_eager(program, device))

        run()
    assert sum(map(bool, kernels)) > len(kernels) / 2
