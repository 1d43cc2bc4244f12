"""A run of steps that is one autograd node behaves as the steps did."""

from collections import Counter

import pytest
import tiny_models
import torch
from against_stock import compare, forward_and_backward, gradients, watching
from torch import nn
from torch.nn import functional

import warpfit
from warpfit._ops.gemm import postpone

WIDTH = 32


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.RMSNorm(WIDTH, eps=1e-5)
        self.gate, self.up, self.side = (nn.Linear(WIDTH, WIDTH) for _ in range(3))
        self.register_buffer("scale", torch.tensor([1.5]))

    def forward(self, x):
        normed = self.norm(x)
        main = functional.silu(self.gate(normed)) * self.up(normed)
        return self.side(x) * 0.5, (self.up(main) + x) * self.scale


def nodes_behind(tensor):
    seen, pending = set(), [tensor.grad_fn]
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            pending += [before for before, _ in node.next_functions]
    return Counter(node.name() for node in seen if not node.name().endswith("AccumulateGrad"))


@pytest.fixture
def heads(device):
    return TwoHeads().to(device), torch.randn(3, 5, WIDTH, device=device)


def test_a_layer_has_few_nodes(device):
    def count(depth):
        # In float32 a GPU has no fused attention for grouped heads.
        model = tiny_models.model("qwen3-4b", device, num_hidden_layers=depth).model.bfloat16()
        return nodes_behind(model(tiny_models.tokens(device=device)).last_hidden_state)

    per_layer = count(3) - count(2)
    assert sum(n for name, n in per_layer.items() if name.startswith("Segment")) == 2
    assert per_layer.total() <= 10


@pytest.mark.parametrize("used", [0, 1])
def test_an_unused_result_leaves_its_weights_without_a_gradient(used, heads):
    module, x = heads

    def run():
        module.zero_grad()
        result = module(x)[used]
        result.sum().backward(retain_graph=True)
        result.square().sum().backward()
        return gradients(module)

    compare(run)
    assert (module.side.weight.grad is None) == (used == 1)
    assert [name[:7] for name in nodes_behind(module(x)[used])] == ["Segment"]


@pytest.mark.parametrize("trained", ["norm.weight", "gate.bias", "up.weight", "side.weight"])
def test_only_what_depends_on_a_trained_weight_needs_a_gradient(trained, heads):
    module, x = heads
    module.requires_grad_(False).get_parameter(trained).requires_grad_()

    def run():
        module.zero_grad()
        side, main = module(x)
        assert side.requires_grad == (trained == "side.weight") != main.requires_grad
        (side * main).sum().backward()
        return gradients(module)

    assert compare(run).replaced["TwoHeads"]


def test_several_results_may_need_no_gradient(heads):
    class ThreeHeads(TwoHeads):
        def forward(self, x):
            normed = self.norm(x)
            return self.gate(normed) * 2, self.up(normed) * 2, self.side(normed) * 2

    module, x = ThreeHeads().to(heads[1].device).requires_grad_(False), heads[1]
    module.side.requires_grad_()
    results = module(x)
    assert [each.requires_grad for each in results] == [False, False, True]
    assert "Segment0Backward" in nodes_behind(results[2])


def test_a_sum_that_only_its_norm_reads_is_kept_for_the_backward(heads):
    class Summed(TwoHeads):
        def forward(self, x):
            return self.side(self.norm(self.gate(x) + self.up(x))) * 2

    module, x = Summed().to(heads[1].device), heads[1]
    assert "add_rms_norm" in compare(forward_and_backward(module, x)).replaced["Summed"]
    assert "Segment0Backward" in nodes_behind(module(x))


def test_a_routers_weight_may_change_where_stock_does_not_save_it(heads):
    class Router(TwoHeads):
        def forward(self, x):
            return functional.linear(x, self.gate.weight + self.up.weight).softmax(-1) * 2

    module, x = Router().to(heads[1].device), heads[1].flatten(0, 1)

    def run():
        module.zero_grad()
        result = module(x)
        with torch.no_grad():
            module.gate.weight.mul_(1)  # PEFT's adapters on parameters do the like at each call.
        result.square().sum().backward()
        return gradients(module)

    compare(run)


def test_a_factor_may_come_to_need_a_gradient(heads):
    module, x = heads
    module(x)
    module.scale.requires_grad_()
    assert compare(lambda: torch.autograd.grad(module(x)[1].sum(), module.scale)).launches


def test_a_result_may_be_changed_in_place(heads):
    module, x = heads
    caller = nn.Sequential(module)
    caller.register_forward_hook(lambda _module, _inputs, results: results[0].mul_(results[1]))
    assert compare(forward_and_backward(caller, x)).replaced["TwoHeads"]


def test_a_weight_that_changed_before_the_backward_is_an_error(heads):
    module, x = heads
    result = module(x)[1]
    with torch.no_grad():
        module.up.weight.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.sum().backward()


def test_steps_without_a_kernel_keep_their_second_derivative(heads):
    class Projections(TwoHeads):
        def forward(self, x):
            return self.side(self.gate(x) + self.up(x)).tanh()

    module, x = Projections().to(heads[1].device), heads[1].requires_grad_()

    def penalty_gradient():
        (slope,) = torch.autograd.grad(module(x).sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), module.up.weight)[0]

    with warpfit.disabled():
        expected = penalty_gradient()
    with watching() as seen:
        torch.testing.assert_close(penalty_gradient(), expected)
    assert "linears" in seen.replaced["Projections"]


def test_a_layers_last_gemm_is_left_where_checkpointing_can_skip_it(device):
    model = tiny_models.model("llama-3.1-8b", device, num_hidden_layers=1).model
    last = model(tiny_models.tokens(device=device)).last_hidden_state
    assert nodes_behind(last)["AddmmBackward0"] == 1


def postponed_products(module, run):
    """Runs beside stock with every parameter postponed. Returns how many products each one had."""
    postponed = {name: postpone(each) for name, each in module.named_parameters()}
    counts = Counter()

    def completed():
        module.zero_grad()
        run().square().sum().backward()
        for name, parameter in module.named_parameters():
            while postponed[name]:
                parameter.grad = postponed[name].pop().added_to(parameter.grad)
                counts[name] += 1
        return gradients(module)

    compare(completed)
    return counts


@pytest.mark.parametrize(("family", "projections"), [("qwen3-4b", 7), ("phi-4-mini", 4)])
def test_the_gradient_of_each_projection_of_a_layer_can_be_postponed(family, projections, device):
    model = tiny_models.model(family, device, num_hidden_layers=1).model
    ids = tiny_models.tokens(device=device)
    weights = torch.randn(model.config.hidden_size, device=device)
    counts = postponed_products(model, lambda: model(ids).last_hidden_state * weights)
    assert list(counts.values()) == [1] * projections


def test_a_weight_that_is_used_twice_postpones_two_products(heads):
    module, x = heads
    counts = postponed_products(module, lambda: torch.mul(*module(x)))
    assert counts == {"gate.weight": 1, "up.weight": 2, "side.weight": 1}
