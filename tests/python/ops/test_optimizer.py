import copy

import pytest
import torch
from steps import Rows, assert_near
from torch import nn
from torch.nn.utils import clip_grad_norm_

import warpfit
import warpfit.auto
import warpfit.optim
from warpfit._auto import optimizer as optimizer_patch

SHAPES = [(5,), (), (0, 3), (2, 1, 100), (67, 1001), (32768,)]
CLIPPING = "gradient clipping"


def parameters(device, dtype=torch.float32, shapes=SHAPES):
    torch.manual_seed(0)
    return [nn.Parameter(torch.randn(shape).to(device, dtype)) for shape in shapes]


def give_gradients(params, seed=0, scale=1.0):
    torch.manual_seed(seed)
    for p in params:
        p.grad = (scale * torch.randn(p.shape)).to(p.device, p.dtype)


def train(optimizer, steps=3, first=0):
    params = [p for group in optimizer.param_groups for p in group["params"]]
    for step in range(first, first + steps):
        give_gradients(params, step)
        if step == 1:
            params[0].grad = None  # Its count of steps falls behind.
        optimizer.step()
    return [p.detach() for p in params], optimizer.state_dict()


def assert_trains_like_stock(make_params, tolerance=1e-5, optimizer=torch.optim.AdamW, **options):
    ours = train(optimizer(make_params(), **options))
    with warpfit.disabled():
        assert_near(ours, train(optimizer(make_params(), **options)), tolerance)


@pytest.mark.parametrize("form", [{}, {"foreach": True}, {"fused": True}], ids=str)
@pytest.mark.parametrize(
    "options",
    [{}, {"lr": 0.1, "betas": (0.0, 0.9), "eps": 0.01, "weight_decay": 0.5, "maximize": True}],
    ids=["defaults", "all options"],
)
def test_stock_adamw_runs_on_the_kernel(form, options, device):
    rows = Rows()
    # PyTorch's fused kernel rounds beta2 to fp32 before it subtracts it from one.
    assert_trains_like_stock(lambda: parameters(device), 2e-5, **form, **options)
    assert rows.replaced("AdamW")["adamw"] >= 3
    assert not rows.left("AdamW")


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_each_form_keeps_its_own_rounding(dtype, fused, device):
    def final(fused):
        params = parameters(device, dtype, [(4099,)])
        form = {"fused": True} if fused else {}
        optimizer = torch.optim.AdamW(params, lr=0.01, eps=2**-10, weight_decay=0.1, **form)
        weights, state = train(optimizer, 10, first=2)
        return torch.cat([weights[0], state["state"][0]["exp_avg_sq"]])

    ours = final(fused)
    with warpfit.disabled():
        same_form, other_form = ((ours != final(f)).float().mean() for f in (fused, not fused))
    assert same_form < 0.02
    assert other_form > 0.2


def test_many_tensors_of_mixed_dtypes(device):
    def mixed():
        return parameters(device, shapes=[(3,)] * 700) + parameters(device, torch.float64, [(9,)])

    rows = Rows()
    assert_trains_like_stock(mixed, 2e-5, fused=True)
    assert rows.replaced("AdamW") == {"adamw": 3}
    assert sum(rows.left("AdamW").values()) == 3


def test_misaligned_parameters_and_a_tensor_as_the_rate(device):
    def misaligned():
        return [nn.Parameter(p.data[1:]) for p in parameters(device, shapes=[(9001,), (6,)])]

    rows = Rows()
    assert_trains_like_stock(misaligned, 2e-5, fused=True, lr=torch.tensor(0.1, device=device))
    assert rows.replaced("AdamW") == {"adamw": 3}


def test_a_gradient_that_differs_only_in_a_size_one_stride(device):
    (param,) = parameters(device, shapes=[(2, 1, 100)])
    param.grad = torch.ones(200, device=device).as_strided((2, 1, 100), (100, 7, 1))
    expected, rows = param.detach() - 0.5, Rows()
    torch.optim.AdamW([param], lr=0.5, weight_decay=0, fused=True).step()
    torch.testing.assert_close(param.detach(), expected)
    assert rows.replaced("AdamW") == {"adamw": 1}


@pytest.mark.parametrize(
    ("optimizer", "options", "reason"),
    [
        (torch.optim.AdamW, {"amsgrad": True}, "it has amsgrad=True"),
        (torch.optim.Adam, {"weight_decay": 0.1}, "its weight decay is Adam's, not AdamW's"),
    ],
)
def test_other_algorithms_are_left_to_stock(optimizer, options, reason, device):
    rows = Rows()
    assert_trains_like_stock(lambda: parameters(device), 0, optimizer, **options)
    assert rows.left("AdamW") == {reason: 3}


def test_transposed_parameters_are_left_to_stock(device):
    assert_trains_like_stock(lambda: [nn.Parameter(parameters(device)[4].data.T)], 0)


def test_an_unfused_step_still_invalidates_a_pending_backward(device):
    params = parameters(device)
    loss = params[0].square().sum()
    train(torch.optim.AdamW(params), 1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("fused", [False, True])
def test_a_loss_scaler_unscales_and_skips(fused, device):
    def run():
        params = parameters(device)
        optimizer = torch.optim.AdamW(params, fused=fused, eps=0.1)
        scaler = torch.amp.GradScaler(torch.device(device).type, init_scale=512.0)
        for poison in (1.0, torch.inf, 2.0):
            optimizer.zero_grad()
            scaler.scale(sum(p.square().sum() for p in params) * poison).backward()
            scaler.step(optimizer)
            scaler.update()
        return [(p.detach(), p.grad) for p in params], optimizer.state_dict()

    ours = run()
    assert ours[1]["state"][0]["step"] == 2
    with warpfit.disabled():
        assert_near(ours, run(), 2e-5)


def test_warpfits_adamw_shares_a_state_dict_with_pytorchs(device):
    with warpfit.disabled():
        expected = train(torch.optim.AdamW(parameters(device), fused=True), 6)
        params, state, rows = parameters(device), None, Rows()
        for turn, kind in enumerate([warpfit.optim.AdamW, torch.optim.AdamW, warpfit.optim.AdamW]):
            optimizer = kind(params)
            if state is not None:
                optimizer.load_state_dict(copy.deepcopy(state))
            weights, state = train(optimizer, 2, first=2 * turn)
    assert_near((weights, state), expected, 2e-5)
    assert rows.replaced("AdamW") == {"adamw": 4}


def test_warpfits_adamw_takes_a_closure_and_hooks(device):
    params, calls = parameters(device), []
    optimizer = warpfit.optim.AdamW(params)
    optimizer.register_step_post_hook(lambda *_: calls.append("hook"))

    def closure():
        params[0].sum().backward()
        return 7

    assert optimizer.step(closure) == 7
    assert calls == ["hook"]
    assert list(optimizer.state) == params[:1]


def clipped(params, scale=1.0, **options):
    give_gradients(params, scale=scale)
    return clip_grad_norm_(iter(params), **options), [p.grad for p in params]


@pytest.mark.parametrize("max_norm", [1.0, 1e4, torch.inf])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_gradients_are_clipped_on_return(dtype, max_norm, device):
    rows = Rows()
    ours = clipped(parameters(device, dtype), max_norm=max_norm)
    assert rows.replaced(CLIPPING) == {"norm_of_all": 1, "scale_all": 1}
    with warpfit.disabled():
        stock = clipped(parameters(device, dtype), max_norm=max_norm)
    assert_near(ours, stock, max(1e-5, torch.finfo(dtype).eps))
    if max_norm > 1:
        assert_near(ours[1], stock[1], 0)


@pytest.mark.parametrize("norm_type", [2, 1, "inf"])
def test_clipping_many_tensors_of_mixed_dtypes(norm_type, device):
    def run():
        params = parameters(device, shapes=[(3,)] * 2100) + parameters(device, torch.half, [(2,)])
        return clipped(params, max_norm=1.0, norm_type=norm_type)

    ours = run()
    with warpfit.disabled():
        assert_near(ours, run(), 1e-3)


@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_clipping_gradients_that_are_not_finite(poison, device):
    def run(**options):
        params = parameters(device)
        give_gradients(params)
        params[4].grad[-1, -1] = poison
        return clip_grad_norm_(params, 1.0, **options), [p.grad for p in params]

    ours = run()
    with warpfit.disabled():
        torch.testing.assert_close(ours, run(), equal_nan=True)
    with pytest.raises(RuntimeError, match="non-finite"):
        run(error_if_nonfinite=True)


def test_clipping_nothing_one_tensor_and_a_transposed_one(device):
    params = parameters(device)
    assert clip_grad_norm_(params, 1.0) == 0
    for gradient in (torch.ones(67, 1001), torch.ones(1001, 67).T):
        params[4].grad = gradient.to(device)
        assert clip_grad_norm_(params[4], 2.0).item() == pytest.approx(67067**0.5)
        assert params[4].grad.double().norm().item() == pytest.approx(2.0)


@pytest.mark.gpu
def test_a_parameter_past_two_billion_elements():
    param = nn.Parameter(torch.ones(2**31 + 4099, device="cuda", dtype=torch.bfloat16))
    param.grad = torch.zeros_like(param)
    param.grad[-4:] = 2
    assert clip_grad_norm_(param, 2.0) == 4
    warpfit.optim.AdamW([param], lr=0.5, weight_decay=0).step()
    assert param.grad[-5:].tolist() == [0, 1, 1, 1, 1]
    assert param[-5:].tolist() == [1, 0.5, 0.5, 0.5, 0.5]


def own_beside_stock(job, **options):
    """`job(make_optimizer)` with warpfit's AdamW, and with PyTorch's in its default form."""
    ours = job(lambda params: warpfit.optim.AdamW(params, lr=0.1, **options))
    with warpfit.disabled():
        assert_near(ours, job(lambda params: torch.optim.AdamW(params, lr=0.1, **options)), 2e-5)


@pytest.mark.parametrize("amsgrad", [False, True])
def test_warpfits_adamw_resumes_in_channels_last(amsgrad, device):
    def job(make_optimizer):
        (param,), state = parameters(device, shapes=[(4, 3, 3, 3)]), None
        for layout in (torch.contiguous_format, torch.channels_last):
            param.data = param.data.contiguous(memory_format=layout)
            optimizer = make_optimizer([param])
            if state is not None:
                optimizer.load_state_dict(copy.deepcopy(state))
            weights, state = train(optimizer, 2, first=2)
        return weights, weights[0].stride(), state["state"][0]["exp_avg"]

    own_beside_stock(job, amsgrad=amsgrad)


@pytest.mark.parametrize(
    "cut",
    [
        lambda x: [x[:, :3]],
        lambda x: [x[::2], x[1::2]],
        lambda x: [x.T],
    ],
    ids=["columns", "interleaved rows", "transposed"],
)
def test_warpfits_adamw_updates_a_view_and_nothing_around_it(cut, device):
    def job(make_optimizer):
        whole = parameters(device, shapes=[(6, 8)])[0].data
        train(make_optimizer([nn.Parameter(part) for part in cut(whole)]))
        return whole

    own_beside_stock(job)


def test_warpfits_adamw_takes_complex_parameters(device):
    def job(make_optimizer):
        weights, _ = train(make_optimizer(parameters(device, torch.complex64, [(5,)])))
        return torch.view_as_real(weights[0])

    own_beside_stock(job)


def test_warpfits_adamw_resumes_an_unfused_state_under_a_loss_scaler(device):
    def job(make_optimizer):
        params = parameters(device, torch.float64, [(5,)])
        optimizer = make_optimizer(params)
        optimizer.load_state_dict(train(torch.optim.AdamW(params))[1])
        scaler = torch.amp.GradScaler(device.type, init_scale=512.0)
        scaler.scale(params[0].square().sum()).backward()
        scaler.step(optimizer)
        return params

    own_beside_stock(job)


def test_parameters_that_overlap_are_updated_in_turn(device):
    def overlapping():
        whole = parameters(device, shapes=[(9,)])[0].data
        return [nn.Parameter(whole[:6]), nn.Parameter(whole[3:])]

    rows = Rows()
    assert_trains_like_stock(overlapping, 0, foreach=False)
    assert rows.left("AdamW") == {"two tensors share memory": 2}


def with_swapped_state(kind, params):
    saved = kind(parameters(params[0].device, shapes=[p.shape for p in reversed(params)]))
    optimizer = kind(params)
    optimizer.load_state_dict(train(saved, 1)[1])
    return optimizer


def with_state_of_another_dtype(kind, params):
    optimizer = kind(params)
    train(optimizer, 1)
    params[1].grad, params[1].data = None, params[1].data.bfloat16()
    return optimizer


def with_an_inference_tensor(kind, params):
    with torch.inference_mode():
        params[1] = params[1].clone()
    return kind(params)


@pytest.mark.parametrize(
    "make", [with_swapped_state, with_state_of_another_dtype, with_an_inference_tensor]
)
def test_a_step_that_stock_refuses_is_refused_alike(make, device):
    def refused():
        params = parameters(device, shapes=[(4, 6), (6, 4)])
        with warpfit.disabled():
            optimizer = make(torch.optim.AdamW, params)
        give_gradients(params)
        with pytest.raises(RuntimeError) as refusal:
            optimizer.step()
        return str(refusal.value), params, optimizer.state_dict()

    ours = refused()
    with warpfit.disabled():
        assert_near(ours, refused(), 0)


def test_warpfits_adamw_refuses_state_of_another_shape_with_nothing_changed(device):
    params = parameters(device, shapes=[(4, 6), (6, 4)])
    optimizer = with_swapped_state(warpfit.optim.AdamW, params)
    give_gradients(params)
    before = copy.deepcopy((params, optimizer.state_dict()))
    with pytest.raises(RuntimeError, match="differ in shape"):
        optimizer.step()
    assert_near((params, optimizer.state_dict()), before, 0)


def test_a_capturable_step_on_the_cpu_is_refused():
    with pytest.raises(AssertionError, match="capturable=True"):
        train(torch.optim.AdamW(parameters("cpu"), capturable=True))


def test_clipping_refuses_an_inference_tensor(device):
    params = parameters(device)
    with torch.inference_mode():
        give_gradients(params)
    with pytest.raises(RuntimeError, match="inference tensor"):
        clip_grad_norm_(params, 1.0)


def test_an_option_of_the_norm_that_we_do_not_know_reaches_stock(device):
    def newer(tensors, norm_type, error_if_nonfinite, foreach=None, factor=None):
        return torch.cat(tensors).norm() * factor

    total_norm, rows = optimizer_patch._fast_norm(newer), Rows()
    assert total_norm([torch.ones(4, device=device)], factor=3) == 6
    assert total_norm([torch.ones(4, device=device)], 2, False, True, factor=None) == 2
    assert rows.replaced(CLIPPING) == {"norm_of_all": 1}
