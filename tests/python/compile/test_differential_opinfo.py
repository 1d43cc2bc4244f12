"""PyTorch's own OpInfo samples through the back end, against eager PyTorch.

By default it takes a seeded slice. With DIFFERENTIAL_MINUTES=N it goes through all ops, in a new
order and with new samples each round, for N minutes.
"""

import math
import random
import re
import time
import warnings

import torch
from against_eager import assert_same, observe
from differential import deadline, is_long, seeds
from fusion_checks import watching
from torch.utils import _pytree as pytree

_OPS_OF_A_SLICE, _SAMPLES_OF_A_GRAPH = 24, 4
_DTYPES = (
    *(torch.float32, torch.float32, torch.float16, torch.bfloat16),
    *(torch.uint8, torch.int8, torch.int32, torch.int64, torch.bool),
)
# Their results are random or unspecified, or they read the storage around a tensor.
_UNSPECIFIED = re.compile(
    r"empty|rand(n|int|_)|normal$|uniform|bernoulli|cauchy|exponential|geometric|multinomial"
    r"|dropout|rrelu|fractional_max|lowrank|attention|as_strided|resize|jiterator"
)
_SPECIAL_VALUES = (math.inf, -math.inf, math.nan, 0.0, -0.0, 1.0, -1.0)


def all_ops():
    # Its import freezes PyTorch's flags and seeds its generator, which other tests would see.
    with torch.backends.__allow_nonbracketed_mutation(), torch.random.fork_rng([]):
        from torch.testing._internal.common_methods_invocations import op_db

    # Those with an underscore are PyTorch's own, and their traces are wrong about some dtypes.
    public = (op for op in op_db if not re.match(r"_[a-z]|sparse", op.name))
    return [op for op in public if not _UNSPECIFIED.search(op.name)]


def _with_special_values(sample, rng):
    for x in pytree.tree_leaves((sample.input, sample.args)):
        if isinstance(x, torch.Tensor) and x.is_floating_point() and x.numel():
            for value in rng.sample(_SPECIAL_VALUES, 3):
                x.data[tuple(map(rng.randrange, x.shape))] = value


def _twin(x, is_wide, learns):
    """Copies a sample's tensor with its strides."""
    if not isinstance(x, torch.Tensor) or x.layout != torch.strided:
        return x
    dtype = torch.float64 if is_wide and x.is_floating_point() else x.dtype
    room = x.detach().as_strided((x.untyped_storage().nbytes() // x.itemsize,), (1,), 0)
    twin = room.to(dtype, copy=True).as_strided(x.shape, x.stride(), x.storage_offset())
    return twin.detach().requires_grad_(learns and x.requires_grad)


def _column_major(x):
    if not isinstance(x, torch.Tensor) or x.layout != torch.strided or x.dim() < 2:
        return x
    order = [0, 2, 3, 1] if x.dim() == 4 else [*reversed(range(x.dim()))]
    room = torch.empty_permuted(x.shape, order, dtype=x.dtype, device=x.device)
    return room.copy_(x.detach()).requires_grad_(x.requires_grad)


def _cast(x, old, new):
    if isinstance(x, torch.Tensor):
        return x.detach().nan_to_num(0, 1, 1).to(new) if x.dtype == old else x
    return new if x is old else x


def _caller(op):
    call = op.op
    return lambda *calls: [call(*args, **kwargs) for args, kwargs in calls]


def assert_op_runs_as_eager(op, rng, device):
    """Runs a few of its samples as one graph. Returns how many kernels were generated."""
    dtypes = [each for each in _DTYPES if each in op.supported_dtypes(device.type)]
    dtype = rng.choice(dtypes or [None])
    learns = op.supports_autograd and dtype in op.supported_backward_dtypes(device.type)
    learns = learns and dtype.is_floating_point and rng.random() < 0.5
    torch.manual_seed(rng.randrange(2**32))
    samples = list(op.sample_inputs(device.type, dtype, learns, set_seed=False)) if dtypes else []
    if op.name == "nn.functional.batch_norm":  # Dynamo crashes on a fake one without channels.
        samples = [each for each in samples if each.input.dim() > 1]
    samples = rng.sample(samples, min(len(samples), _SAMPLES_OF_A_GRAPH))
    samples = [each.noncontiguous() if rng.random() < 0.25 else each for each in samples]
    samples = [each.transform(_column_major) if rng.random() < 0.25 else each for each in samples]
    if type(op).__name__.endswith(("UfuncInfo", "ReductionOpInfo")) and not learns:
        for each in samples:
            _with_special_values(each, rng)
    if dtypes and rng.random() < 0.15:  # Eager refuses some of the other dtypes.
        other, learns = rng.choice([x for x in _DTYPES if x not in dtypes] or [dtype]), False
        samples = [each.transform(lambda x: _cast(x, dtype, other)) for each in samples[:1]]
        dtype = other
    calls, dynamic = [((x.input, *x.args), x.kwargs) for x in samples], rng.random() < 0.2
    function = _caller(op)

    def run(function, is_wide=False):
        return observe(function, pytree.tree_map(lambda x: _twin(x, is_wide, learns), calls))

    eager = run(function)
    with watching() as programs:
        if isinstance(eager.gradients, Exception):  # Then the backward pass cannot be traced.
            warnings.filterwarnings("ignore", "warpfit.*tracing it raised")
        ours = run(torch.compile(function, backend="warpfit", dynamic=dynamic))
    if eager.error is None and type(ours.error).__module__.startswith("torch._dynamo"):
        # Dynamo itself fails on a few calls, such as a `view_copy` that no view can give.
        torch._dynamo.reset()
        unfused = run(torch.compile(function, backend="eager", dynamic=dynamic))
        if type(unfused.error) is type(ours.error):
            return 0
    rounding = torch.finfo(dtype).eps if dtypes and dtype.is_floating_point else 0
    try:
        assert_same(ours, eager, run(function, is_wide=True), rounding)
    except Exception as error:
        error.args = (f"{op.full_name}, {dtype}, {learns=}, {dynamic=}: {error}",)
        raise
    return len(programs.launches)


def assert_op_fails_as_eager(op, rng, device, count=2):
    refused = list(op.error_inputs(device.type)) if op.error_inputs_func else []
    for each in rng.sample(refused, min(len(refused), count)):
        sample = each.sample_input
        calls = [((sample.input, *sample.args), sample.kwargs)]
        # A fault of the sample's may well end the fusing, with a warning.
        torch._dynamo.reset()
        ours = observe(torch.compile(_caller(op), backend="warpfit"), calls)
        assert ours.error is not None or observe(_caller(op), calls).error is None, (
            f"{op.full_name} takes {sample.summary()}, for which eager says: {each.error_regex}"
        )


def test_samples_run_as_eager(device):
    ops, kernels, end = all_ops(), [], deadline()
    for seed in seeds():
        order = random.Random(seed).sample(ops, len(ops) if is_long() else _OPS_OF_A_SLICE)
        for op in order:
            if is_long() and time.monotonic() > end:
                break
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                rng = random.Random(f"{seed} {op.full_name}")
                kernels.append(assert_op_runs_as_eager(op, rng, device))
                if device.type == "cpu":  # On a GPU some are assertions, which end CUDA.
                    assert_op_fails_as_eager(op, rng, device)
    assert sum(map(bool, kernels)) > len(kernels) / 4
