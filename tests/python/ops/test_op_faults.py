"""What goes wrong around an op: odd gradients, shared tensors, bad labels, bad arguments."""

import pytest
import references
import torch
from op_cases import CASES, Make
from torch.nn import functional
from torch.testing import assert_close

import warpfit
from warpfit import ops
from warpfit._core import runtime
from warpfit._ops.linear import linear

ONE_OF_EACH = list({case.op: case for case in reversed(CASES)}.values())


@pytest.fixture
def make(device):
    return Make(torch.float32, device)


def leaves_and_outputs(case, make):
    inputs = case.inputs(make)
    outputs = case.ours(*inputs)
    return [x for x in inputs if x.requires_grad], outputs if isinstance(outputs, tuple) else (
        outputs,
    )


def expanded(y, make):
    return make.fixed().expand(y.shape)


def every_second_column(y, make):
    return make.fixed(*y.shape, 2)[..., 0]


@pytest.mark.parametrize("upstream_for", [expanded, every_second_column])
@pytest.mark.parametrize("case", ONE_OF_EACH, ids=str)
def test_a_strided_gradient_acts_as_a_dense_one(case, upstream_for, make, launches):
    leaves, outputs = leaves_and_outputs(case, make)
    strided = [upstream_for(y, make) for y in outputs]
    dense = [dy.contiguous() for dy in strided]
    results = [
        torch.autograd.grad(outputs, leaves, dys, retain_graph=True) for dys in (strided, dense)
    ]
    assert_close(*results)
    assert launches() > 0


@pytest.mark.parametrize("case", ONE_OF_EACH, ids=str)
def test_backward_overwrites_nothing(case, make):
    leaves, outputs = leaves_and_outputs(case, make)
    upstream = [make.fixed(*y.shape) for y in outputs]
    watched = [*leaves, *outputs, *upstream]
    before = [x.detach().clone() for x in watched]
    first, second = (
        torch.autograd.grad(outputs, leaves, upstream, retain_graph=True) for _ in range(2)
    )
    assert all(map(torch.equal, watched, before))
    assert all(map(torch.equal, first, second))


@pytest.mark.parametrize("case", ONE_OF_EACH, ids=str)
def test_torch_compile_traces_the_same_arithmetic(case, make):
    inputs = case.inputs(make)
    compiled = torch.compile(case.ours, backend="eager", fullgraph=True)
    torch._dynamo.reset()
    assert_close(compiled(*inputs), case.ours(*inputs), rtol=1e-4, atol=1e-4)


def test_results_keep_the_layout_that_pytorch_gives(make):
    image = make(2, 8, 5, 5).contiguous(memory_format=torch.channels_last)
    heads, tables = make.heads(2, 3, 5, 16), make.tables(1, 5, 16)
    assert ops.silu(image).stride() == functional.silu(image).stride()
    assert ops.rms_norm(heads).stride() == references.rms_norm(heads).stride()
    assert ops.rotary(heads, *tables).stride() == heads.stride()


def test_tables_that_need_a_gradient_get_one_and_are_counted(make):
    inputs = make(1, 2, 5, 8), make(1, 5, 8), make(1, 5, 8)
    before = warpfit.stats()["fallbacks"]
    ours, stock = (
        torch.autograd.grad(op(*inputs).sum(), inputs) for op in (ops.rotary, references.rotary)
    )
    assert_close(ours, stock)
    assert warpfit.stats()["fallbacks"] == before + 1


def test_logits_may_feed_a_second_loss(make):
    logits, labels = make(7, 11), make.labels(7, classes=11)
    totals = [
        loss(logits, labels) + logits.square().mean()
        for loss in (ops.cross_entropy, functional.cross_entropy)
    ]
    assert_close(*totals)
    assert_close(*(torch.autograd.grad(total, logits) for total in totals))


def test_all_labels_ignored(make):
    logits = make(4, 11)
    labels = torch.full((4,), -100, device=logits.device)
    mean = ops.cross_entropy(logits, labels)
    assert mean.isnan()
    assert not torch.autograd.grad(mean, logits)[0].any()
    assert ops.cross_entropy(logits, labels, reduction="sum") == 0


@pytest.mark.parametrize("label", [11, -1, 2**40])
def test_a_label_outside_the_vocabulary_is_nan(label, make):
    logits = make(3, 11)
    labels = torch.tensor([1, label, 2], device=logits.device)
    assert ops.cross_entropy(logits, labels, reduction="none").isnan().tolist() == [
        False,
        True,
        False,
    ]


@pytest.mark.parametrize(
    ("numbers", "options"),
    [((0.3, 1, 0), (1, 0, 0)), ((0, 2, 0), (0, 1, 0)), ((0, 1, 3), (0, 0, 1))],
)
def test_the_template_does_not_ignore_a_number_whose_option_is_off(numbers, options, make):
    logits, losses = make.fixed(3, 11), make.fixed(3)
    call = logits, torch.arange(3, device=logits.device), losses, None, None, -100, *numbers
    runtime.builtin("cross_entropy")(*call)
    assert losses.isnan().all()
    runtime.builtin("cross_entropy")(*call, *options)
    assert losses.isfinite().all()


def test_masked_and_huge_logits(make):
    logits = make.fixed(4, 4096, scale=1e4)
    logits[:, :3000] = -torch.inf
    labels = torch.full((4,), 4000, device=logits.device)
    assert_close(ops.cross_entropy(logits, labels), functional.cross_entropy(logits, labels))
    all_masked = torch.full_like(logits, torch.finfo(torch.float32).min)
    assert_close(ops.softmax(all_masked), all_masked.softmax(-1))


@pytest.mark.parametrize("chunk_rows", [64, 4096])
def test_a_loss_scale_keeps_f16_gradients_from_underflowing(chunk_rows, make):
    hidden, weight, labels = (
        make(512, 16),
        make(8192, 16, scale=0.01),
        make.labels(512, classes=8192),
    )
    exact = functional.cross_entropy(functional.linear(hidden.double(), weight.double()), labels)
    with torch.autocast(hidden.device.type, torch.float16):
        loss = ops.linear_cross_entropy(hidden, weight, labels, chunk_rows=chunk_rows)
    ours, wanted = (torch.autograd.grad(each * 2**16, weight)[0] for each in (loss, exact))
    unlabelled = ~torch.isin(torch.arange(8192, device=labels.device), labels)
    assert ours.dtype == torch.float32
    assert (ours - wanted)[unlabelled].norm() < 2e-3 * wanted[unlabelled].norm()


@pytest.mark.parametrize("chunk_rows", [4, 4096])
def test_the_heads_bias_and_upstream_factor(chunk_rows, make):
    hidden, weight, bias, labels = make(9, 8), make(20, 8), make(20), make.labels(9, classes=20)
    ours = ops.linear_cross_entropy(hidden, weight, labels, bias=bias, chunk_rows=chunk_rows)
    stock = functional.cross_entropy(functional.linear(hidden, weight, bias), labels)
    assert_close(*(torch.autograd.grad(loss / 3, (hidden, weight, bias)) for loss in (ours, stock)))


@pytest.mark.parametrize("rows", [(2, 3), (6,)])
def test_projections_with_folded_adds(rows, make):
    x, residual, weights, bias = make(*rows, 8), make(*rows, 4), [make(4, 8), make(6, 8)], make(6)
    ours = [*linear(x, weights, [None, bias]), linear(x, weights[:1], [None], residual)]
    stock = [x @ weights[0].T, x @ weights[1].T + bias, residual + x @ weights[0].T]
    upstream = [make.fixed(*y.shape) for y in stock]
    assert_close(ours, stock)
    assert_close(
        *(torch.autograd.grad(ys, (x, residual, *weights, bias), upstream) for ys in (ours, stock))
    )


BAD_CALLS = {
    r"'weight' has shape \[7\], but must be \[COLS = 8\]": lambda m: ops.rms_norm(m(2, 8), m(7)),
    "'x' is f64, but must be one of f32, f16, bf16": lambda m: ops.silu(m(8, dtype=torch.float64)),
    "rounding is 'late'": lambda m: ops.rms_norm(m(2, 8), rounding="late"),
    "must be even": lambda m: ops.swiglu(m(2, 7)),
    "no wider than a head": lambda m: ops.rotary(m(1, 2, 3, 8), *m.tables(1, 3, 16)),
    r"'cos' has shape \[1, 4, 8\]": lambda m: ops.rotary(m(1, 2, 3, 8), *m.tables(1, 4, 8)),
    "needs a label": lambda m: ops.cross_entropy(m(3, 8), m.labels(4, classes=8)),
    "'labels' is f32": lambda m: ops.cross_entropy(m(3, 8), m.fixed(3)),
    "label_smoothing is 2": lambda m: ops.cross_entropy(
        m(3, 8), m.labels(3, classes=8), label_smoothing=2
    ),
}


@pytest.mark.parametrize("message", BAD_CALLS)
def test_a_bad_argument_is_named(message, make):
    with pytest.raises(ValueError, match=message):
        BAD_CALLS[message](make)


@pytest.mark.gpu
def test_past_two_to_the_31_elements():
    gate, up = (
        torch.randn(58_256, 36_864, device="cuda", dtype=torch.bfloat16, requires_grad=True)
        for _ in range(2)
    )
    y = ops.swiglu(gate, up)
    ours = [y, *torch.autograd.grad(y, (gate, up), y)]
    last = [x[-3:].detach().double().requires_grad_() for x in (gate, up)]
    exact = references.swiglu(*last)
    for got, wanted in zip(
        ours, [exact, *torch.autograd.grad(exact, last, y[-3:].double())], strict=True
    ):
        assert_close(got[-3:], wanted.bfloat16())


@pytest.mark.gpu
def test_ops_follow_the_current_stream_and_can_be_captured(make):
    x, weight = make(33, 392), make(392)

    def step(op):
        y = op(x, weight)
        return y.detach(), *torch.autograd.grad(y, (x, weight), y)

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = step(ops.rms_norm)
    x.data.normal_()
    graph.replay()
    assert_close(captured, step(references.rms_norm), rtol=1e-4, atol=1e-4)
