"""The kernels of linear attention, against a token-by-token recurrence in float64."""

import contextlib
import functools
import itertools

import pytest
import references
import torch
from kernel_spy import run_every_configuration, spying
from op_cases import Make, assert_as_accurate, outputs_and_gradients, widened
from torch.nn import functional

import warpfit
from warpfit import _native
from warpfit._core import runtime
from warpfit._core.errors import ArgumentError
from warpfit._ops.causal_conv import causal_conv
from warpfit._ops.delta_rule import delta_rule
from warpfit._ops.gated_rms_norm import gated_rms_norm
from warpfit._ops.state_steps import Slots, conv_step, delta_step

BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32
SLOW = pytest.mark.slow

CONV = functools.partial(causal_conv, keeps_state=True), references.causal_conv
DELTA = functools.partial(delta_rule, keeps_state=True), references.delta_rule
NORM = gated_rms_norm, references.gated_rms_norm


@pytest.fixture(scope="module")
def gpu_runtime():
    return _native.Runtime(emulate=True, nvrtc_dirs=runtime.nvrtc_folders())


@pytest.fixture(params=["native", "as a GPU"])
def each_runtime(request, gpu_runtime):
    """Without a GPU these are the host's fast mode and its emulation."""
    is_native = request.param == "native"
    with contextlib.nullcontext() if is_native else runtime.replaced_by(gpu_runtime):
        before = warpfit.stats()["launches"]
        yield
        assert warpfit.stats()["launches"] > before


def layout(make, lengths, batch):
    """The leading axes, the offsets and the number of sequences."""
    if isinstance(lengths, int):
        return (batch, lengths), None, batch
    offsets = torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32)
    return (1, sum(lengths)), offsets.to(make.device), len(lengths)


def conv_inputs(make, lengths, channels=40, width=4, batch=2, is_bare=False):
    tokens, offsets, sequences = layout(make, lengths, batch)
    x = make(*tokens, channels + 8, view=lambda x: x[..., :channels])
    if is_bare:
        return x, make(channels, width), None, offsets, None
    return x, make(channels, width), make(channels), offsets, make(sequences, width - 1, channels)


def delta_inputs(make, lengths, heads=(1, 2), dims=(32, 32), batch=2, decay=0.05, is_bare=False):
    """As in a model, q, k and v are slices of one tensor."""
    tokens, offsets, sequences = layout(make, lengths, batch)
    shapes = [(heads[0], dims[0])] * 2 + [(heads[1], dims[1])]
    widths = [count * dim for count, dim in shapes]
    parts = functional.silu(make.fixed(*tokens, sum(widths))).split(widths, -1)
    qkv = [x.unflatten(-1, shape).requires_grad_() for x, shape in zip(parts, shapes, strict=True)]
    g = make(*tokens, heads[1], dtype=F32, view=lambda x: -decay * x.square())
    beta = make(*tokens, heads[1], view=torch.sigmoid)
    initial = None if is_bare else make(sequences, heads[1], *dims, dtype=F32)
    return *qkv, g, beta, offsets, initial


def results(function, inputs, dtype):
    """The outputs and the gradients, where some inputs may be None."""

    def on_present(*present):
        given = iter(present)
        return function(*(None if x is None else next(given) for x in inputs))

    return outputs_and_gradients(on_present, [x for x in inputs if x is not None], dtype)


def checker(op, inputs):
    ours, reference = op
    dtype = inputs[0].dtype
    plain = results(reference, inputs, dtype)
    exact = results(reference, [x if x is None else widened(x) for x in inputs], dtype)

    def check():
        for each in zip(results(ours, inputs, dtype), plain, exact, strict=True):
            assert_as_accurate(*each, dtype)

    return check


@pytest.mark.parametrize(
    ("dtype", "settings"),
    [
        (BF16, {"lengths": [1, 0, 2, 150, 69, 70, 3]}),
        (F32, {"lengths": 65, "channels": 9, "width": 3}),
        (F16, {"lengths": [63, 64], "channels": 520, "is_bare": True}),
        (BF16, {"lengths": 1, "width": 1, "channels": 8}),
    ],
    ids=str,
)
def test_the_convolution_is_accurate(dtype, settings, device, each_runtime):
    checker(CONV, conv_inputs(Make(dtype, device), **settings))()


def test_the_convolution_without_silu_takes_f32_weights(device, launches):
    x, weight, *rest = conv_inputs(Make(BF16, device), 20, is_bare=True)
    op = [functools.partial(each, activated=False) for each in CONV]
    checker(op, (x, weight.detach().float().requires_grad_(), *rest))()
    assert launches()


@pytest.mark.parametrize(
    ("dtype", "settings"),
    [
        (BF16, {"lengths": [65, 0, 1, 63]}),
        (BF16, {"lengths": [64, 3], "decay": 10.0}),
        (F16, {"lengths": 70, "heads": (2, 2), "dims": (32, 16), "batch": 1, "is_bare": True}),
        (F32, {"lengths": [33, 0, 2], "heads": (2, 6), "dims": (40, 16)}),
        (BF16, {"lengths": 5, "dims": (7, 3), "is_bare": True}),
    ],
    ids=str,
)
def test_the_delta_rule_is_accurate(dtype, settings, device, each_runtime):
    checker(DELTA, delta_inputs(Make(dtype, device), **settings))()


def test_the_delta_rule_is_accurate_with_sixteen_columns_to_a_warp(device, gpu_runtime):
    """A T4 takes this path at heads of 256, and any card at values wider than that."""
    before = gpu_runtime.stats()["launches"]
    with runtime.replaced_by(gpu_runtime):
        checker(DELTA, delta_inputs(Make(F16, device), 2, (1, 1), (256, 272), batch=1))()
    assert gpu_runtime.stats()["launches"] == before + 3


@pytest.mark.parametrize(
    "dims", [(128, 128), *(pytest.param(x, marks=SLOW) for x in [(96, 192), (64, 48), (128, 256)])]
)
def test_the_delta_rule_is_accurate_on_a_model_s_heads(dims, device, gpu_runtime):
    with runtime.replaced_by(gpu_runtime):
        checker(DELTA, delta_inputs(Make(BF16, device), [66], (1, 1), dims))()


@pytest.mark.parametrize("dtype", [BF16, F32, pytest.param(F16, marks=SLOW)], ids=str)
def test_the_gated_norm_is_accurate(dtype, device, each_runtime):
    make = Make(dtype, device)
    checker(NORM, (make(67, 128), make(67, 256, view=lambda x: x[:, 128:]), make(128)))()
    if dtype == BF16:
        checker(NORM, (make(5, 33), make(5, 33), make(33, dtype=F32)))()


@pytest.mark.parametrize(
    ("op", "inputs"),
    [
        (CONV, lambda make: conv_inputs(make, [2, 140])),
        pytest.param(NORM, lambda make: (make(67, 128), make(67, 128), make(128)), marks=SLOW),
        pytest.param(
            DELTA,
            lambda make: delta_inputs(make, [200, 5], (1, 1), (32, 128)),
            marks=SLOW,
        ),
    ],
    ids=["conv", "norm", "delta"],
)
def test_every_configuration_is_accurate(op, inputs, device, gpu_runtime):
    assert run_every_configuration(checker(op, inputs(Make(BF16, device))), gpu_runtime) > 1


@pytest.mark.parametrize(("op", "inputs"), [(CONV, conv_inputs), (DELTA, delta_inputs)])
def test_not_even_a_nan_crosses_a_boundary(op, inputs, device, each_runtime):
    *leading, offsets, initial = inputs(Make(BF16, device), [5, 9, 3])
    per_token = [index for index, x in enumerate(leading) if x.dim() > 2]

    def run(chosen):
        output, _ = op[0](*chosen)
        return output, *torch.autograd.grad(output, [chosen[i] for i in per_token], output.detach())

    alone = [x[:, 5:14] if index in per_token else x for index, x in enumerate(leading)]
    expected = run([*alone, offsets[1:3] - 5, initial[1:2]])
    for index in per_token:
        leading[index].data[:, :5] = leading[index].data[:, 14:] = torch.nan
    for packed, apart in zip(run([*leading, offsets, initial]), expected, strict=True):
        assert torch.equal(packed[:, 5:14], apart)


@pytest.mark.parametrize(("op", "inputs"), [(CONV, conv_inputs), (DELTA, delta_inputs)])
def test_a_new_packing_compiles_nothing(op, inputs, device, launches):
    results(op[0], inputs(Make(BF16, device), [3, 4]), BF16)
    before = warpfit.stats()["compiles"]
    for lengths in ([66], [1, 2, 1, 5]):
        results(op[0], inputs(Make(BF16, device), lengths), BF16)
    assert warpfit.stats()["compiles"] == before
    assert launches() >= 6


@pytest.mark.parametrize(("op", "inputs"), [(CONV, conv_inputs), (DELTA, delta_inputs)])
def test_offsets_past_the_row_are_cut_to_it(op, inputs, device, each_runtime):
    *leading, offsets, initial = inputs(Make(BF16, device), [0, 9, 0])
    wild = torch.tensor([7, -100, 1 << 30, 3], dtype=torch.int32, device=device)
    assert torch.equal(*(op[0](*leading, each, initial)[0] for each in (wild, offsets)))


@pytest.mark.parametrize(("op", "inputs"), [(CONV, conv_inputs), (DELTA, delta_inputs)])
def test_bad_boundaries_are_named(op, inputs, device):
    *leading, offsets, initial = inputs(Make(F32, device), [4, 5])
    with pytest.raises(ArgumentError, match=r"'initial' has shape .* bounds - 1\) = 2"):
        op[0](*leading, offsets, initial[:1], keeps_state=False)
    *leading, _, initial = inputs(Make(F32, device), 9)
    with pytest.raises(ArgumentError, match="offsets divide one row"):
        op[0](*leading, offsets, initial)


def stepped(step, tokens, initial, slots):
    """The outputs of one step a token, and the last two states."""
    states = torch.stack([initial.detach().contiguous()] * slots)
    position = torch.zeros(1, dtype=torch.long, device=states.device)
    outputs = []
    for t in range(tokens[0].shape[1]):
        outputs.append(step(*(x[:, t : t + 1] for x in tokens), Slots(states, position)))
        position += 1
    return torch.cat(outputs, 1), states[int(position) % slots], states[int(position - 1) % slots]


@pytest.mark.parametrize(("dtype", "slots"), [(BF16, 2), (F32, 1)])
def test_the_convolution_s_steps_continue_it(dtype, slots, device, each_runtime):
    x, weight, bias, *_ = conv_inputs(Make(dtype, device), 9, channels=136)
    y, last, before = stepped(
        lambda x, states: conv_step(x, weight, bias, states), [x[:, 4:]], x[:, :4].mT, slots
    )
    expected = (references.causal_conv(*xs)[0][:, 4:] for xs in both_widths(x, weight, bias))
    assert_as_accurate(y, *expected, dtype)
    assert torch.equal(last.mT, x[:, -4:])
    assert slots == 1 or torch.equal(before.mT, x[:, -5:-1])


@pytest.mark.parametrize(("dtype", "slots"), [(BF16, 2), (F32, 1)])
def test_the_delta_rule_s_steps_continue_it(dtype, slots, device, each_runtime):
    make = Make(dtype, device)
    q, k, v, g, beta, _, initial = delta_inputs(make, 3, dims=(40, 16))
    step, tokens = delta_step, (q, k, v, g, beta)
    if slots == 2:
        a, b, speed, bias = make(2, 3, 2, scale=12), make(2, 3, 2), make(2), make(2)
        g, beta = -speed.float().exp() * functional.softplus(a.float() + bias), b.sigmoid()
        step, tokens = functools.partial(delta_step, log_speed=speed, bias=bias), (q, k, v, a, b)
    o, last, _ = stepped(step, tokens, initial, slots)
    plain, exact = (
        references.delta_rule(*xs[:5], None, xs[5]) for xs in both_widths(q, k, v, g, beta, initial)
    )
    assert_as_accurate(o, plain[0], exact[0], dtype)
    assert_as_accurate(last, plain[1], exact[1], F32)


def both_widths(*tensors):
    return tensors, [x.double() for x in tensors]


@pytest.mark.parametrize(
    ("arch", "dtype", "width"),
    [
        ("sm_90", BF16, 32),
        pytest.param("sm_75", F16, 128, marks=SLOW),
        pytest.param("sm_86", F16, 128, marks=SLOW),
        pytest.param("sm_100", F32, 128, marks=SLOW),
    ],
    ids=str,
)
def test_nvrtc_compiles_them(arch, dtype, width, device, tmp_path):
    compiler = _native.Runtime(cache_dir=str(tmp_path), nvrtc_dirs=runtime.nvrtc_folders())
    make = Make(dtype, device)
    conv, delta = conv_inputs(make, [1]), delta_inputs(make, [1], dims=(width, width))
    with spying(lambda name, _, values: compiler.builtin(name).compile(values, arch)):
        results(CONV[0], conv, dtype)
        results(DELTA[0], delta, dtype)
        results(NORM[0], (make(3, 128), make(3, 128), make(128)), dtype)
        conv_step(*conv[:3], Slots(make(1, 1, 40, 4)))
        delta_step(*delta[:5], Slots(delta[6][None]), make(2), make(2))
    assert compiler.stats()["compiles"] == 8


@pytest.mark.gpu
def test_long_packed_sequences_are_accurate(device):
    make = Make(BF16, device)
    checker(DELTA, delta_inputs(make, [700, 1, 323], (2, 4), (128, 128), decay=0.005))()
    checker(CONV, conv_inputs(make, [4099, 65], channels=8192))()
