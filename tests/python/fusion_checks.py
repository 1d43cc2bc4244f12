"""Compares the compiled form of a function or a module with stock's, and both with float64."""

import contextlib
import copy
import warnings
from unittest import mock

import torch
from torch.utils import _pytree as pytree

from warpfit import _native
from warpfit._codegen.calls import Call
from warpfit._codegen.scripts import Launch
from warpfit._compile.dynamo import backend
from warpfit._compile.dynamo.programs import Program, op_name
from warpfit._core import runtime as _runtime


class Programs(list):
    """Those that the back end has made."""

    @property
    def launches(self):
        return [step for each in self for step in each.steps if isinstance(step, Launch)]

    @property
    def calls(self):
        steps = (step for each in self for step in each.steps)
        return [op_name(step.target) for step in steps if isinstance(step, Call)]

    @property
    def left(self):
        steps = (step for each in self for step in each.steps if isinstance(step, Call))
        refusals = [each.refusal for each in self if each.refusal]
        return [op_name(step.target) for step in steps if step.reason] + refusals


@contextlib.contextmanager
def watching():
    """Starts Dynamo afresh. A program that falls back to stock with a warning fails the test."""
    made = Programs()

    def program(*args):
        made.append(Program(*args))
        return made[-1]

    torch._dynamo.reset()
    with mock.patch.object(backend, "Program", program), warnings.catch_warnings():
        warnings.filterwarnings("error", "warpfit")
        yield made


def outcome(function, inputs, backward):
    leaves = [x.detach().clone().requires_grad_(backward and x.is_floating_point()) for x in inputs]
    with torch.set_grad_enabled(backward):
        results = pytree.tree_leaves(function(*leaves))
    state = [*function.buffers()] if isinstance(function, torch.nn.Module) else []
    if not backward:
        return results + state
    leaves += [*function.parameters()] if isinstance(function, torch.nn.Module) else []
    generator = torch.Generator().manual_seed(1)
    roots = [each for each in results if each.requires_grad]
    weights = [torch.randn(y.shape, generator=generator).bfloat16().to(y) for y in roots]
    leaves = [each for each in leaves if each.requires_grad]
    gradients = torch.autograd.grad(roots, leaves, weights, materialize_grads=True) if roots else []
    return [each.detach() for each in (*results, *state, *gradients)]


def assert_accurate(actual, stock, exact):
    """No further from float64 than stock is, give or take a few roundings."""
    assert len(actual) == len(stock)
    for place, (ours, theirs, wide) in enumerate(zip(actual, stock, exact, strict=True)):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype), place
        if not ours.is_floating_point():
            assert torch.equal(ours, theirs), place
            continue
        finite = theirs.isfinite() & wide.isfinite()
        torch.testing.assert_close(
            ours[~theirs.isfinite()], theirs[~theirs.isfinite()], equal_nan=True
        )
        if finite.any():
            own, allowed = ((x.double() - wide)[finite].abs().max() for x in (ours, theirs))
            size = wide[finite].abs().max().clamp(min=1)
            rounding = max(torch.finfo(ours.dtype).eps, 2e-6) * size
            assert own <= 2 * allowed + rounding, (
                f"result {place} is off by {own}, stock by {allowed}"
            )


def compare(function, compiled, inputs, backward=False, twins=None):
    """`twins` are the module's copies for stock and float64, where it has state."""
    stock, exact = twins or (function, function)
    wide = [x.double() if x.is_floating_point() else x for x in inputs]
    expected = outcome(stock, inputs, backward)
    actual = outcome(compiled, inputs, backward)
    assert_accurate(actual, expected, outcome(exact, wide, backward))


def twins_of(function):
    if isinstance(function, torch.nn.Module):
        return copy.deepcopy(function), copy.deepcopy(function).double()
    return None


def check(function, *inputs, backward=False, left=(), **options):
    """Returns the programs. Only the ops in `left` may have been left to PyTorch."""
    twins = twins_of(function)
    with watching() as programs, torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        compiled = torch.compile(function, backend="warpfit", **options)
        compare(function, compiled, inputs, backward, twins)
    assert programs
    assert left is None or sorted(set(programs.left)) == sorted(left), programs.left
    return programs


class _Steered:
    """A runtime whose templates run in the configuration that `choose` picks."""

    def __init__(self, runtime, on_call):
        self._runtime, self._on_call = runtime, on_call

    def generated(self, files):
        kernel = self._runtime.generated(files)
        return lambda *values: self._on_call(kernel, values)

    def __getattr__(self, name):
        return getattr(self._runtime, name)


@contextlib.contextmanager
def on_gpu_configurations(*, every=False, arch=None):
    """In emulation where there is no GPU. With `every`, all must agree with the default."""
    ran = []

    def on_call(kernel, values):
        if arch is not None:
            kernel.compile(values, arch)
        default, *rivals = kernel.configurations(values).splitlines()
        kernel.run(values, default)
        ran.append(default)
        written = [i for i, (_, role, _, _) in enumerate(kernel.parameters()) if role == 1]
        for rival in rivals if every else ():
            own = [torch.full_like(x, 77) if i in written else x for i, x in enumerate(values)]
            kernel.run(tuple(own), rival)
            ran.append(rival)
            for i in written:
                scale = values[i].float().nan_to_num(0, 0, 0).abs().max().item()
                tolerance = 1e-5 if values[i].itemsize > 2 else 1e-2
                torch.testing.assert_close(
                    own[i], values[i], rtol=0, atol=tolerance * scale, equal_nan=True, msg=rival
                )

    runtime = _native.Runtime(emulate=True, nvrtc_dirs=_runtime.nvrtc_folders())
    with _runtime.replaced_by(_Steered(runtime, on_call)):
        yield ran
