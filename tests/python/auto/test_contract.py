"""With the import, a program observes what it would without: modes, layouts and lifetimes."""

import contextlib
import gc
import queue
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import tiny_models
import torch
from against_stock import TOLERANCES, compare, forward_and_backward
from batches import RIGHT, other, padded, qwen, restarting
from steps import Rows, assert_like_stock
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode
from transformers.models.llama.modeling_llama import LlamaRMSNorm

import warpfit
import warpfit.auto
from warpfit._trace import tracer as trace

LAYER = "Qwen3DecoderLayer"


def hook(model):
    return model.model.layers[0].mlp.register_forward_hook(lambda *_: None)


MODES = {
    "disabled": lambda _: warpfit.disabled(),
    "a hook": hook,
    "a hook on all modules": lambda _: nn.modules.module.register_module_forward_hook(
        lambda *_: None
    ),
}


@pytest.mark.parametrize("when", ["forward", "backward"])
@pytest.mark.parametrize("mode", MODES)
def test_a_recomputation_takes_its_forward_passs_path(mode, when, device):
    def run(model):
        contexts = {"forward": contextlib.nullcontext, "backward": contextlib.nullcontext}
        contexts[when] = lambda: MODES[mode](model)
        with contexts["forward"]():
            loss = model(**padded(device, *RIGHT)).loss
        with contexts["backward"]():
            loss.backward()

    model, rows = qwen(device), Rows()
    model.gradient_checkpointing_enable({"use_reentrant": False})
    assert_like_stock(model, run)
    assert when == "forward" or sum(rows.replaced(LAYER).values()) == 4


def test_a_backward_pass_whose_ops_are_watched(device):
    def run(model):
        ids = tiny_models.tokens(device=device)
        loss = model(ids, labels=ids).loss
        with FlopCounterMode(display=False) as counter:
            loss.backward()
        assert counter.get_total_flops()

    model = qwen(device, attention="eager")
    model.gradient_checkpointing_enable({"use_reentrant": False})
    assert_like_stock(model, run)


def test_a_second_checkpointed_pass_asks_for_router_logits(device):
    def run(model):
        ids = tiny_models.tokens(device=device)
        plain = model(ids, labels=ids)
        balanced = model(**padded(device, *RIGHT), output_router_logits=True)
        (plain.loss + balanced.loss).backward()
        return balanced.aux_loss

    model = other("mixtral", device, num_local_experts=4, router_aux_loss_coef=1.0)
    model.gradient_checkpointing_enable({"use_reentrant": False})
    assert_like_stock(model, run)


def test_a_jacobian_and_a_gradient_penalty(device):
    def run(model):
        x = torch.linspace(-1, 2, 20, device=device).view(5, 4).requires_grad_()
        (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
        (slope.norm(dim=1) - 1).square().mean().backward()
        return torch.autograd.functional.jacobian(model, x, vectorize=True)

    critic, rows = (
        nn.Sequential(nn.Linear(4, 8), LlamaRMSNorm(8), nn.GELU(), nn.Linear(8, 1)),
        Rows(),
    )
    assert_like_stock(critic.to(device), run)
    assert rows.replaced("LlamaRMSNorm")


@pytest.mark.parametrize("order", [(0, 2, 1, 3), (3, 1, 2, 0), (0, 2, 3, 1), (0, 1, 2, 3)], ids=str)
def test_a_result_has_stocks_strides(order, device):
    x, rows = torch.randn(8, 8, 8, 8, device=device).permute(order), Rows()
    assert_like_stock(LlamaRMSNorm(8).to(device), lambda norm: (norm(x), norm(x).stride()))
    assert rows.replaced("LlamaRMSNorm")


def test_a_frozen_encoder_and_a_tuple_of_outputs(device):
    inputs = padded(device, *RIGHT)
    del inputs["labels"]
    backbone = qwen(device).model
    assert_like_stock(backbone, lambda x: x(**inputs, output_hidden_states=True, return_dict=False))
    assert_like_stock(backbone.eval().requires_grad_(False), lambda x: x(**inputs)[0])


def test_a_first_call_keeps_nothing_alive(device):
    model, rows = qwen(device, rms_norm_eps=3.21e-5), Rows()  # Nobody has traced this one.
    embedded = model.get_input_embeddings()(tiny_models.tokens(device=device))
    gc.disable()
    try:
        cache = model(inputs_embeds=embedded).past_key_values
        watched = [weakref.ref(each) for each in (embedded, cache, model.model.layers[0].mlp)]
        del embedded, cache, model
        assert [each() for each in watched] == [None] * 3
    finally:
        gc.enable()
    assert rows.replaced(LAYER)


def test_a_dry_run_leaves_other_threads_on(device):
    seen = queue.SimpleQueue()  # What the run adds to a list is taken back.

    def is_undisturbed():
        return warpfit._core.switch.enabled() and torch.autocast is torch.amp.autocast

    class Asks(nn.Module):
        def forward(self, x):
            if x.is_meta:
                with ThreadPoolExecutor(1) as pool:
                    seen.put(pool.submit(is_undisturbed).result())
            return x

    model = qwen(device)
    model.model.norm = Asks()
    model(tiny_models.tokens(1, 9, device), position_ids=restarting([4, 5], device))
    assert {seen.get() for _ in range(seen.qsize())} == {True}


def test_a_trace_leaves_other_threads_compiled_functions_running(device, monkeypatch):
    x, seen = torch.randn(3, 8, device=device), []
    compiled, call = torch.compile(lambda x: x + 1, backend="eager"), nn.Module.__call__
    compiled(x)
    count_turn = trace.Tracer.count_turn

    def meanwhile(tracer):
        with ThreadPoolExecutor(1) as pool:
            seen.append(pool.submit(lambda: torch.equal(compiled(x), x + 1)).result())
        seen.append(nn.Module.__call__ is call)
        count_turn(tracer)

    monkeypatch.setattr(trace.Tracer, "count_turn", meanwhile)
    rows = Rows()
    LlamaRMSNorm(8, eps=4.56e-5).to(device)(x)
    assert rows.replaced("LlamaRMSNorm")
    assert seen
    assert all(seen)


def test_checkpointing_is_really_on(device):
    def saved_bytes(model):
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(lambda x: sizes.append(x.nbytes), id):
            model.model(tiny_models.tokens(device=device))
        return sum(sizes)

    model, rows = qwen(device), Rows()
    model.gradient_checkpointing_enable()
    ours = saved_bytes(model)
    assert sum(rows.replaced(LAYER).values()) == 2
    with warpfit.disabled():
        assert ours <= saved_bytes(model)


def test_a_bad_value_of_the_switch_warns_and_runs_stock(monkeypatch):
    monkeypatch.setenv("WARPFIT_DISABLE", "perhaps")
    with pytest.warns(RuntimeWarning, match="WARPFIT_DISABLE is 'perhaps', but must be 1 or 0"):
        assert warpfit._core.switch.is_off_by_environment.__wrapped__()


class _WideNorm(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.linspace(0.5, 2, 32))

    def forward(self, x):
        wide = x.float()
        return self.weight * (wide * (wide.pow(2).mean(-1, True) + 1e-6).rsqrt()).to(x.dtype)


class _AddAndNorm(_WideNorm):
    def forward(self, x, residual):
        total = x + residual
        return super().forward(total), total


def _augmented(self, x):
    residual = x
    residual += self.norm(x)
    return residual


def _through_a_view(self, x):
    y = self.norm(x)
    x[:, 0] = 1
    return x * y


def _in_a_loop(self, x):
    y = self.norm(x)
    for _ in range(2):
        x = x * 2
        x += self.norm(x)
    return x + y


def _of_a_result(self, x):
    y, total = self.add_and_norm(x, x * 2)
    return total.mul_(2) + y


def _without_a_write(self, x):
    return self.norm(x) + self.norm(x=x) + sum(self.add_and_norm(x, x * 2))


WRITES = {
    "augmented": _augmented,
    "method": lambda self, x: x.add_(self.norm(x)),
    "keyword": lambda self, x: x.add_(self.norm(x=x)),
    "option": lambda self, x: self.norm(x) * nn.functional.relu(x, inplace=True),
    "view": _through_a_view,
    "loop": _in_a_loop,
    "result": _of_a_result,
}


class _Caller(nn.Module):
    def __init__(self, body, checkpointed):
        super().__init__()
        self.body, self.checkpointed = body, checkpointed
        self.norm, self.add_and_norm = _WideNorm(), _AddAndNorm()
        self.table = nn.Embedding(5, 32)  # With a table it is a model, and is not traced whole.

    def forward(self, x):
        def part(x):
            return self.body(self, x + self.table.weight).tanh()

        # A checkpoint looks at no versions, so a saved tensor would change without an error.
        return checkpoint(part, x, use_reentrant=False) if self.checkpointed else part(x)


@pytest.mark.parametrize("way", WRITES)
@pytest.mark.parametrize("checkpointed", [False, True])
def test_a_caller_may_write_to_what_a_program_has_saved(way, checkpointed, device):
    x = torch.randn(3, 5, 32, device=device).bfloat16()
    caller = _Caller(WRITES[way], checkpointed).to(x)
    for _ in range(3):
        seen = compare(forward_and_backward(caller, x), TOLERANCES[torch.bfloat16])
        assert {"_WideNorm", "_AddAndNorm"} & set(seen.replaced)


@pytest.mark.parametrize("way", WRITES)
@pytest.mark.parametrize("checkpointed", [False, True])
def test_a_caller_may_start_to_write_in_a_later_step(way, checkpointed, device):
    x = torch.randn(3, 5, 32, device=device).bfloat16()
    caller = _Caller(_without_a_write, checkpointed).to(x)
    for _ in range(3):
        caller(x).sum().backward()
    caller.zero_grad()
    caller.body = WRITES[way]
    seen = compare(forward_and_backward(caller, x), TOLERANCES[torch.bfloat16])
    assert {"_WideNorm", "_AddAndNorm"} & set(seen.replaced)
