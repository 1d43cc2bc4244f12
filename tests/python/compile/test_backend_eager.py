"""Where a trace or a fused kernel could differ from eager PyTorch, and must not."""

import pytest
import torch
from against_eager import check, observe
from fusion_checks import watching
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import warpfit
from warpfit._codegen import eager_layouts
from warpfit._codegen.calls import Call


@pytest.fixture
def randn(device):
    return lambda *shape, learns=False: torch.randn(shape, device=device, requires_grad=learns)


@pytest.fixture
def octets(device):
    return lambda: torch.tensor([0, 1, 6, 128, 200, 255], dtype=torch.uint8, device=device)


# ---- Numbers that vary ----


@pytest.mark.parametrize("lengths", [(20, 24, 9, 16), (9, 5, 24)], ids=str)
def test_a_pad_may_turn_from_trimming_to_padding(lengths, randn):
    def function(x):
        return F.pad(x, (16 - x.shape[-1], 0)) + 1, x.tril(12 - x.shape[-1])

    before = warpfit.stats()["fallbacks"]
    programs = check(function, *(lambda n=n: [randn(2, n, learns=True)] for n in lengths))
    assert programs.launches
    assert warpfit.stats()["fallbacks"] == before


def test_an_integer_argument_may_change_its_sign_as_a_pad_or_a_position(randn):
    def function(x, n):
        return F.pad(x, (n, 1)) * 2, x.slice_scatter(x[:, :1] * 3, 1, n, n + 1) + 1

    calls = (lambda n=n: [randn(2, 7), n] for n in (2, 3, -3, 0, -2))
    assert check(function, *calls, dynamic=True).launches


def test_a_position_in_a_tensor_is_read_without_a_warning(randn):
    check(lambda x, at: x.narrow(0, at, 2) + 1, lambda: [randn(5), torch.tensor(1)], dynamic=True)


# ---- Writes and aliases ----


def _centred(x, centre):
    loss = (x - centre).square()
    centre.lerp_(x.detach().mean(0), 0.5)
    return loss


def test_a_buffer_that_is_read_and_then_updated_gives_the_gradient_its_old_value(randn):
    assert check(_centred, lambda: [randn(6, 5, learns=True), randn(5)]).launches


def test_the_caller_may_write_to_what_eager_does_not_save(randn):
    def function(x, shift):
        y = x + shift.t()
        return y, (y * 2).sin(), (x - shift[0]).square()

    def meddle(results, args):
        results[0].mul_(3)
        args[1].zero_()

    assert check(function, lambda: [randn(4, 4, learns=True), randn(4, 4)], meddle=meddle).launches


def test_a_write_to_what_the_backward_pass_reads_is_noticed(randn):
    with watching() as programs:
        compiled = torch.compile(lambda x, w: (x @ w.t()).softmax(1), backend="warpfit")
        for meddle in (lambda ys, _: ys[0].detach().zero_(), lambda _, xs: xs[1].zero_()):
            seen = observe(compiled, [randn(3, 4, learns=True), randn(5, 4)], meddle)
            assert "modified by an inplace operation" in str(seen.gradients)
    assert programs.launches


def test_a_view_may_be_returned_beside_a_detached_tensor(randn):
    def function(x):
        hidden = x.tanh()
        return hidden[:2], hidden.detach(), hidden.view(4)

    assert check(lambda x: function(x)[:2], lambda: [randn(4, learns=True)]).launches
    assert check(function, lambda: [randn(4, learns=True)]).launches


@pytest.mark.parametrize(
    "idle",
    [
        lambda x: F.dropout(x, 0.1, training=False),
        lambda x: torch.dropout(x, 0.0, True),
        torch.nn.Dropout(0.5).eval(),
        torch.nn.Dropout1d(0.5).eval(),
    ],
    ids=["functional", "native", "module", "channels"],
)
def test_a_write_goes_through_a_dropout_that_drops_nothing(idle, randn):
    def function(x):
        alias = idle(x)
        alias += 1
        return alias * 2, idle(x.expand(2, 3, 4)[:, :, 0])

    assert check(function, lambda: [randn(3, 4)]).launches


def test_the_caller_may_write_to_a_product_that_pytorch_has_reshaped(randn):
    def function(x, w):
        return F.linear(x, w).sin(), F.linear(x.double(), w.double())

    args = lambda: [randn(2, 3, 4, learns=True), randn(5, 4)]  # noqa: E731
    assert check(function, args, meddle=lambda results, _: results[1].mul_(2)).launches


def test_a_result_keeps_its_layout_through_writes(randn):
    def function(x, y):
        return (x * 2).zero_() - 1, x[:, :1].sin().expand_as(x).t().clone().t().copy_(y)

    assert check(function, lambda: [randn(4, 3).t(), randn(3, 4)]).launches


def test_a_pointwise_result_lies_as_eagers_whatever_its_operands_do(randn):
    def function(a, b):
        turned = a.permute(2, 1, 0)
        return torch.copysign(b.byte(), turned.byte()) * 2, torch.logical_and(b > 0, turned)

    for shape in ((3,), (5, 1, 1), (4, 3)):
        assert check(function, lambda shape=shape: [randn(3, 4, 5), randn(*shape)]).launches


@pytest.mark.parametrize("dynamic", [False, True])
def test_any_result_lies_as_eagers_and_so_do_its_views_and_copies(dynamic, randn):
    def function(x):
        y = torch.native_batch_norm(x, None, None, None, None, True, 0.1, 1e-5)[0]
        return y, y[1:], y.flatten(), y.t().contiguous(), y.sin()

    assert check(function, lambda: [randn(3, 5, learns=True).t()], dynamic=dynamic).launches


def test_asking_eager_for_a_layout_draws_nothing(randn):
    def function(x):
        return F.dropout2d(x, 0.5), torch.rand_like(x)

    check(function, lambda: [randn(2, 3, 4, 5).transpose(1, 3)])


def test_asking_eager_for_a_layout_invents_no_pivots(monkeypatch):
    stock, given = torch.linalg.ldl_solve, []
    factors, pivots = torch.linalg.ldl_factor(torch.eye(3) * 2)

    def run(self, op, types, args=(), kwargs=None):
        result = dispatch(self, op, types, args, kwargs)
        given.append(str(op))
        return result

    dispatch = eager_layouts._Harmless.__torch_dispatch__
    monkeypatch.setattr(eager_layouts._Harmless, "__torch_dispatch__", run)
    check(lambda *args: stock(*args).sum(0), lambda: [factors, pivots, torch.randn(3, 2)])
    assert not any("ldl_solve" in op for op in given)


@pytest.mark.parametrize("second", [lambda x: x[:, 0], lambda x: x[:, 1]], ids=["same", "between"])
def test_arguments_may_cease_to_overlap(second, randn):
    def function(x, y):
        return y.add_(1) * 2, x + 1

    def sharing():
        whole = randn(3, 2)
        return [whole[:, 0], second(whole)]

    check(function, sharing, lambda: [randn(3, 2)[:, 0], randn(3, 2)[:, 0]], dynamic=True)


def test_written_arguments_may_be_separate_rows_of_one_tensor(randn):
    def function(keys, values):
        return keys.mul_(2) + values.add_(1)

    calls = (lambda: [*randn(2, 3, 4)], lambda: [*randn(4, 3, 4)[1::2]])
    assert check(function, *calls, lambda: [randn(3, 4), randn(3, 4)]).launches


def test_arguments_may_begin_to_overlap(randn):
    def function(x, y):
        x[0] = 7
        return y + 1

    def overlapping():
        whole = randn(5, 4)
        return [whole[1:4], whole[:3]]

    assert check(function, lambda: [randn(3, 4), randn(3, 4)], overlapping).launches


def test_a_view_of_a_written_slice_may_be_returned_at_any_length(randn):
    def function(cache, new, n):
        cache[n] = new * 2
        return cache[1 : n + 1]

    calls = (lambda n=n: [randn(2, 6, 4)[n % 2], randn(4), n] for n in (2, 3, 4))
    assert check(function, *calls, dynamic=True).launches


# ---- Narrow types ----


def test_f16_overflows_and_underflows_at_every_step(device):
    def function(x):
        square = x * x
        return square.nan_to_num(), square.float(), square / x, (x[None] @ x[:, None]) * 0

    values = [300.0, 1, -400, 1e-4]
    programs = check(function, lambda: [torch.tensor(values, device=device).half()], rounding=1e-6)
    assert (bool(programs.launches), programs.left) == (True, [])


@pytest.mark.parametrize("loss", [F.soft_margin_loss, F.mse_loss, F.smooth_l1_loss, F.huber_loss])
def test_the_terms_of_an_f16_loss_overflow(loss, device):
    x, y = torch.tensor([[300.0, 1, 2, 3], [-1, 1, 1, 1]], device=device).half()
    check(loss, lambda: [x.clone().requires_grad_(), y], rounding=1e-3)


def test_bf16_is_rounded_before_a_step(device):
    def function(x):
        return (x * 10).floor(), (x * 10).long()

    x = torch.tensor([0.7, 0.9, 1.3], dtype=torch.bfloat16, device=device)
    assert check(function, lambda: [x]).launches


def test_a_float_that_no_integer_holds_is_cast_as_in_eager(device):
    def function(x):
        return x.int(), x.half().int(), x.long()

    values = [torch.inf, -torch.inf, 3e9, -3e9, -1.5]
    assert check(function, lambda: [torch.tensor(values, device=device)]).launches


def test_narrow_integers_wrap_before_and_after_each_op(octets, device):
    def function(x, bound):
        return (
            *(torch.maximum(x, bound), x.clamp(max=bound), torch.logical_and(x, bound - 44)),
            *(torch.full_like(x, -1).float(), F.pad(x, (1, 0), value=-2).float(), (x * -3).float()),
            *(torch.where(x > 1, x, bound).float(), torch.arange(300, device=x.device).byte() / 2),
        )

    assert check(function, lambda: [octets(), torch.tensor(300, device=device)]).launches


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.masked_fill(x > 1, 300) + 1,
        lambda x: x.half().masked_fill(x > 1, -1e9) + 1,
        lambda x: x.char().clamp(-200, 1) + 1,
    ],
    ids=["uint8", "f16", "int8"],
)
def test_a_number_that_the_dtype_cannot_hold_is_treated_as_in_eager(function, octets):
    check(function, lambda: [octets()])


# ---- Ops that a trace decomposes ----


@pytest.mark.parametrize("mode", ["nearest", "nearest-exact", "bilinear", "bicubic"])
def test_a_resize_by_a_fraction_has_eagers_pixels(mode, randn):
    def function(x):
        return [F.interpolate(x, scale_factor=each, mode=mode) + 1 for each in [(1.2, 2.0), 2.2]]

    assert check(function, lambda: [randn(1, 2, 4, 3, learns=True)], rounding=1e-6).launches


@pytest.mark.parametrize(
    "drop", [F.dropout, lambda x: x * (torch.rand_like(x) < 0.5) * 2], ids=["dropout", "rand_like"]
)
def test_a_checkpointed_draw_is_fused_and_is_the_same_twice(drop, randn):
    def function(x):
        return checkpoint(lambda y: drop(y.sin()).exp(), x, use_reentrant=False)

    x = randn(200, learns=True)
    with watching() as programs:
        y = torch.compile(function, backend="warpfit")(x)
        y.sum().backward()
    assert 50 < (y == 1).sum() < 150
    torch.testing.assert_close(x.grad, (y != 1) * 2 * y * x.cos())
    assert [each.refusal for each in programs] == ["", ""]
    assert programs.launches


DRAWS = {
    "randn_like": torch.randn_like,
    "randint_like": lambda x: torch.randint_like(x, 1000),
    "uniform_": lambda x: torch.empty_like(x).uniform_(),
    "exponential_": lambda x: torch.empty_like(x).exponential_(),
    "normal_": lambda x: torch.empty_like(x).normal_(),
    "gumbel_softmax": F.gumbel_softmax,
    "rrelu": lambda x: F.rrelu(-x.abs(), training=True),
    "a custom op": torch.library.custom_op(
        "warpfit_tests::draw",
        lambda x: torch.rand_like(x),
        mutates_args=(),
        schema="(Tensor x) -> Tensor",
    ),
}
DRAWS["a custom op"].register_fake(torch.empty_like)


@pytest.mark.parametrize("learns", [False, True])
@pytest.mark.parametrize("draw", DRAWS.values(), ids=DRAWS)
def test_two_draws_are_not_taken_for_one(draw, learns, randn):
    def function(x):
        like = x.detach()
        return (x * draw(like)).sin() - (x * draw(like)).sin()

    with watching() as programs:
        y = torch.compile(function, backend="warpfit")(randn(64, learns=learns))
    assert y.count_nonzero() > 48
    assert programs.launches


@torch.library.custom_op("warpfit_tests::fill", mutates_args=["x"])
def fill(x: torch.Tensor) -> None:
    x.uniform_()


def filled(like):
    fill(noise := torch.empty_like(like))
    return noise


@pytest.mark.parametrize("draw", [DRAWS["a custom op"], filled], ids=["returned", "written"])
def test_a_checkpoint_keeps_what_a_custom_op_has_drawn(draw, randn):
    def function(x):
        return checkpoint(lambda y: y * draw(y.detach()), x, use_reentrant=False)

    x = randn(64, learns=True)
    with watching() as programs:
        y = torch.compile(function, backend="warpfit")(x)
        y.sum().backward()
    torch.testing.assert_close(x.grad * x, y)
    assert len(programs) == 2


@pytest.mark.parametrize("learns", [False, True])
def test_only_equal_ops_are_merged_and_results_stay_apart(learns, randn):
    def function(x):
        signs = (1 / (x * 0.0)).sign() - (1 / (x * -0.0)).sign()
        return signs, x.sort()[0].sin() + x.sort()[0].cos(), x.exp(), x.exp()

    x = randn(8, learns=learns)
    with watching() as programs:
        results = torch.compile(function, backend="warpfit")(x)
    torch.testing.assert_close(results, function(x))
    assert results[2].data_ptr() != results[3].data_ptr()
    assert programs.calls.count("aten.sort") == 1


# ---- Errors ----


@pytest.mark.parametrize(
    "function",
    [
        lambda table, keys: F.embedding(keys, table)[0] * 2,
        lambda table, keys: table[:1].expand(5, 8)[keys] * 2,
    ],
    ids=["unread", "all alike"],
)
def test_a_position_out_of_range_is_an_error_though_it_changes_no_result(function):
    """On the CPU, since on a GPU it ends CUDA for the process, as it does in eager."""
    calls = (lambda last=last: [torch.randn(5, 8), torch.tensor([0, last])] for last in (4, 5))
    assert check(function, *calls).launches


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_selected_position_out_of_range_is_an_error(dynamic, randn):
    calls = (lambda n=n: [randn(3, 4), n] for n in (2, 3, 4, -5))
    assert check(lambda x, n: x.sin().select(1, n) * 2, *calls, dynamic=dynamic).launches


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.softmax(0),
        lambda x: x.var(),
        lambda x: (x > 1).argmax(),
        lambda x: x - (x > 1),
        lambda x: F.mse_loss(x, x),
        lambda x: F.hardshrink(x),
        lambda x: torch.aminmax(x, out=(x.new_empty(()), x.new_empty((), dtype=torch.int32))),
    ],
    ids=["softmax", "var", "argmax", "sub", "mse_loss", "hardshrink", "out"],
)
def test_a_dtype_that_eager_refuses_is_refused(function, octets):
    assert observe(function, [octets()]).error is not None
    check(function, lambda: [octets()])


def test_a_dtype_that_only_a_decomposition_takes_is_refused(octets):
    check(lambda x: F.max_pool1d(x, 2), lambda: [octets().view(2, 3)], dynamic=True)


def test_a_layout_that_eager_refuses_is_refused(randn):
    def function(x):
        return F.max_pool3d(x, 2) + 1

    check(function, lambda: [randn(2, 4, 4, 4).contiguous(memory_format=torch.channels_last)])


@pytest.mark.parametrize(("learns", "dynamic"), [(False, False), (True, False), (False, True)])
def test_a_mask_of_whole_queries_leaves_attention_unmasked(
    learns, dynamic, randn, device, monkeypatch
):
    monkeypatch.setattr("warpfit._codegen.attention.attention", lambda *_: None)

    def function(q, k, v, keeps):
        return F.scaled_dot_product_attention(q, k, v, keeps[:, None].expand(2, 1, 5, 7), scale=0.3)

    def inputs():
        keeps = torch.tensor([True, False, True, True, False], device=device)
        return [*(randn(2, 3, n, 8, learns=learns) for n in (5, 7, 7)), keeps]

    forward = check(function, inputs, dynamic=dynamic)[0]
    (call,) = (step for step in forward.steps if isinstance(step, Call))
    assert "scaled_dot_product" in str(call.target)
    assert len(call.reads) == 3


def test_a_backward_pass_may_start_under_autocast(randn, device):
    x, w = randn(3, 2000, learns=True), randn(2000, 2000)
    with watching() as programs:
        y = torch.compile(lambda x: (x.sin() @ w).sum(), backend="warpfit")(x)
        with torch.autocast(device.type, torch.bfloat16):
            y.backward()
    torch.testing.assert_close(x.grad, x.detach().cos() * w.sum(1), atol=1e-3, rtol=1e-4)
    assert "aten.mm" in programs.calls
