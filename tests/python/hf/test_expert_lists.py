"""Experts that are a list of modules and a loop, as in Transformers 4 and remote code."""

import copy

import adapted
import generation
import pytest
import tiny_models
import torch
from against_stock import compare, training_step, watching
from batches import other
from kernel_spy import spying
from steps import assert_like_stock
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from warpfit._replay import core, layers
from warpfit._trace import expert_list

BF16, CPU, WIDTH, COUNT = torch.bfloat16, torch.device("cpu"), 16, 5


class Expert(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, 24, bias=False), nn.Linear(24, WIDTH, bias=False)
        self.gate, self.act = nn.Linear(WIDTH, 24, bias=False), nn.SiLU()

    def forward(self, x):
        return self.down(self.up(x) * self.act(self.gate(x)))


def every_expert(experts, x, mask, scores, total):
    """As in OLMoE. An idle expert runs on no rows."""
    for e in range(len(experts)):
        slots, tokens = torch.where(mask[e])
        y = experts[e](x[None, tokens].reshape(-1, WIDTH)) * scores[tokens, slots, None]
        total.index_add_(0, tokens, y.to(x.dtype))


def those_hit(experts, x, mask, scores, total):
    """As in Mixtral and Qwen."""
    for e in torch.greater(mask.sum(dim=(-1, -2)), 0).nonzero():
        slots, tokens = torch.where(mask[e].squeeze(0))
        y = experts[e](x[None, tokens].reshape(-1, WIDTH)) * scores[tokens, slots, None]
        total.index_add_(0, tokens, y.to(x.dtype))


def if_any(experts, x, mask, scores, total):
    """As in DeepSeek-V3."""
    mask = mask.permute(0, 2, 1)
    for e, expert in enumerate(experts):
        tokens, slots = torch.where(mask[e])
        if tokens.numel() > 0:
            total.index_add_(0, tokens, expert(x[tokens]) * scores[tokens, slots].unsqueeze(-1))


def by_lists(experts, x, mask, scores, total):
    """As in the first Mixtral, which remote code has copied."""
    for e in range(len(experts)):
        slots, tokens = torch.where(mask[e])
        if tokens.shape[0] == 0:
            continue
        y = experts[e](x[None, tokens.tolist()].reshape(-1, WIDTH))
        total.index_add_(0, tokens, scores[tokens.tolist(), slots.tolist(), None] * y)


class Block(nn.Module):
    """No token chooses its second expert."""

    def __init__(self, loop=those_hit, count=COUNT):
        super().__init__()
        torch.manual_seed(0)
        self.loop, self.router = loop, nn.Linear(WIDTH, count)
        self.experts = nn.ModuleList(Expert() for _ in range(count))
        nn.init.constant_(self.router.bias[1], -30)

    @torch.no_grad()
    def choose(self, shares):
        return shares.topk(2)[1]

    def forward(self, states):
        x = states.view(-1, WIDTH)
        logits = self.router(x)
        shares = logits.softmax(-1, dtype=torch.float32)
        choices, total = self.choose(shares), torch.zeros_like(x)
        mask = functional.one_hot(choices, num_classes=len(self.experts)).permute(2, 1, 0)
        self.loop(self.experts, x, mask, shares.gather(1, choices), total)
        return total.view(states.shape), logits


def both_passes(block, tokens=7, call=lambda block, x: block(x)):
    x = torch.randn(2, tokens, WIDTH, generator=torch.Generator().manual_seed(1))
    y, logits = call(block, x := x.to(block.router.weight).requires_grad_())
    (y.sin().sum() + logits.sin().sum()).backward()
    return y, logits, x.grad


def check(block, run=both_passes):
    """The results are stock's, and the same parameters have gradients. It returns the report."""
    with watching() as seen:
        assert_like_stock(block, run)
    return seen


def assert_served(block, run=both_passes, kernel="_gate_backward"):
    names = []
    with spying(lambda name, launch, values: (names.append(name), launch(*values))):
        seen = check(block, run)
    assert "experts" in seen.replaced["Block"]
    assert kernel in names
    assert not seen.left
    return names


@pytest.mark.parametrize("loop", [every_expert, those_hit, if_any, by_lists])
def test_each_spelling_and_what_it_gives_an_idle_expert(loop):
    assert_served(block := Block(loop))
    both_passes(block)
    idle = block.experts[1].up.weight.grad
    assert not idle.any() if loop is every_expert else idle is None


def test_with_fewer_tokens_than_experts():
    assert_served(Block(), lambda twin: both_passes(twin, 1))


def test_one_token_without_gradients_copies_only_its_experts(monkeypatch):
    block, x, parts, cat = Block(every_expert), torch.randn(1, 1, WIDTH), [], torch.cat
    with torch.no_grad():
        assert_served(block, lambda twin: twin(x), "_gate")
        monkeypatch.setattr(torch, "cat", lambda x, **out: parts.append(len(x)) or cat(x, **out))
        block(x)
    assert parts == [4, 2]


def test_parameters_and_gradients_keep_their_own_memory():
    block, calls = Block(), []
    addresses = [p.data_ptr() for p in block.parameters()]
    block.experts[1].up.weight.register_hook(calls.append)
    with watching() as seen:
        both_passes(block)
    assert "experts" in seen.replaced["Block"]
    assert not calls
    assert addresses == [p.data_ptr() for p in block.parameters()]
    assert all(p.grad.untyped_storage().nbytes() == p.nbytes for p in block.experts[0].parameters())


def test_no_stack_is_saved():
    block, saved = Block(), []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        assert_served(block)
    assert all(x.dim() < 3 or len(x) != COUNT for x in saved)


@pytest.mark.parametrize("frozen", ["experts", "experts.2", "down"])
def test_frozen_parts(frozen):
    block = Block()
    for name, parameter in block.named_parameters():
        parameter.requires_grad_(frozen not in name)
    assert_served(block)


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_checkpointing(is_reentrant):
    def call(block, x):
        return checkpoint(block, x, use_reentrant=is_reentrant)

    names = assert_served(Block(), lambda twin: both_passes(twin, call=call))
    assert names.count("_gate") == 2


def test_second_derivatives():
    def call(block, x):
        y, logits = block(x)
        weight = block.experts[0].gate.weight
        dx, dweight = torch.autograd.grad(y.square().sum(), (x, weight), create_graph=True)
        return dx + dweight.sum(), logits

    assert_served(Block(), lambda twin: both_passes(twin, call=call), "_gate")


@pytest.mark.parametrize("autocasts", [False, True])
def test_in_16_bits_they_are_as_accurate_as_stock(autocasts, device):
    def call(block, x):
        with torch.autocast(device.type, BF16, enabled=autocasts and x.dtype is not torch.float64):
            return block(x)

    # With both experts chosen, no rounding can change the routing.
    block = Block(count=2).to(device, torch.float32 if autocasts else BF16)
    nn.init.zeros_(block.router.bias)
    with watching() as seen:
        adapted.assert_as_accurate_as_stock(block, lambda twin: both_passes(twin, 32, call)[0])
    assert "experts" in seen.replaced["Block"]


def test_a_layer_is_whole_and_is_never_a_graph(monkeypatch):
    class Layer(Block):
        def forward(self, x):
            return x + super().forward(x * x.square().mean(-1, keepdim=True).rsqrt())[0]

    monkeypatch.setattr(core, "DEVICE_TYPES", ("cpu",))
    monkeypatch.setattr(layers, "run", None)
    x = torch.randn(2, 7, WIDTH)
    assert "experts" in check(Layer(count=41), lambda twin: twin(x)).replaced["Layer"]


def with_a_hook(expert):
    expert.down.register_forward_hook(lambda _, __, y: 2 * y)


def with_an_adapter(expert):
    expert.up = nn.Sequential(expert.up, nn.Linear(24, 24, bias=False))


CHANGES = {
    "a hook": with_a_hook,
    "an adapter": with_an_adapter,
    "a bias": lambda expert: setattr(expert.up, "bias", nn.Parameter(torch.ones(24))),
    "an activation": lambda expert: setattr(expert, "act", nn.ReLU()),
    "dropout": lambda expert: setattr(expert, "act", nn.Sequential(nn.SiLU(), nn.Dropout(1e-9))),
}


class TestLeftToStock:
    @pytest.mark.parametrize(
        ("change", "place"), [*((each, 0) for each in CHANGES), ("a hook", 3), ("a bias", 3)]
    )
    def test_an_expert_that_is_changed_later(self, change, place):
        assert_served(block := Block())
        CHANGES[change](block.experts[place])
        assert check(block).left["Block"].startswith("its experts have")

    def test_a_setting_of_one_expert(self):
        block = Block()
        for expert in block.experts:
            expert.act = nn.GELU()
        assert_served(block)
        block.experts[3].act.approximate = "tanh"
        assert "differ from the first" in check(block).left["Block"]

    def test_large_experts(self, monkeypatch):
        class Large(Block):
            pass

        monkeypatch.setattr(expert_list, "MOST_BYTES", 1000)
        assert "too large" in check(Large()).left["Large"]

    @pytest.mark.parametrize(
        "way", ["drops", "stops", "counts", "by turn", "omits", "halves", "reads", "limits"]
    )
    def test_a_loop_that_does_something_else(self, way):
        def loop(experts, x, mask, scores, total):
            if way == "drops":
                mask[:, 1].zero_()
            turn = 0
            for e in range(COUNT):
                slots, tokens = torch.where(mask[e])
                if way == "stops" and tokens.numel() == 0:
                    break
                if tokens.numel() > (4 if way == "limits" else 0) and (way, e) != ("omits", 2):
                    rows = (total if way == "reads" else x)[tokens]
                    y = experts[turn if way == "by turn" else e](rows) * scores[tokens, slots, None]
                    total.index_add_(0, tokens, y / 2 if (way, e) == ("halves", 2) else y)
                    turn += 1
            if way == "counts":
                total /= turn

        assert "Block" in check(Block(loop)).left


_SIZES = {"moe_intermediate_size": 32, "num_experts_per_tok": 2, "initializer_range": 0.2}
FAMILIES = {
    "mixtral": {"num_local_experts": 16},
    "olmoe": {"num_experts": 16},
    "qwen2_moe": {"num_experts": 16, "shared_expert_intermediate_size": 32},
    "qwen3_moe": {"num_experts": 48, "norm_topk_prob": True},
    "glm4_moe": {"n_routed_experts": 16, "n_group": 4, "topk_group": 2, "first_k_dense_replace": 0},
}


@pytest.mark.skipif(not tiny_models.IS_VERSION_4, reason="its experts are stacked")
class TestTransformers4:
    def model(self, family="qwen3_moe", **settings):
        return other(family, CPU, **_SIZES | FAMILIES[family] | settings)

    def step(self, model):
        return compare(training_step(model, tiny_models.tokens(2, 9), use_cache=False))

    @pytest.mark.parametrize("family", ["mixtral", "qwen2_moe", "qwen3_moe", "glm4_moe"])
    def test_layers_run_whole(self, family):
        model = self.model(family)
        seen, layer = self.step(model), type(model.model.layers[0]).__name__
        assert "experts" in seen.replaced[layer]
        assert layer not in seen.left

    @pytest.mark.parametrize("family", ["olmoe", "qwen3_moe"])
    def test_in_16_bits_they_are_as_accurate_as_stock(self, family, device):
        # With every expert chosen, no rounding can change the routing.
        model = self.model(family, num_experts=6, num_experts_per_tok=6).to(device, BF16)

        def run(twin):
            logits = twin(tiny_models.tokens(2, 40, device), use_cache=False).logits
            logits.double().sin().sum().backward()
            return logits.detach()

        with watching() as seen:
            adapted.assert_as_accurate_as_stock(model, run)
        assert any("experts" in ops for ops in seen.replaced.values())

    @pytest.mark.parametrize("family", ["mixtral", "olmoe"])
    def test_router_logits_and_the_balancing_loss_reach_the_caller(self, family):
        model, ids = self.model(family, router_aux_loss_coef=1.0), tiny_models.tokens()
        model.gradient_checkpointing_enable({"use_reentrant": False})

        def run(twin):
            outputs = twin(ids, labels=ids, output_router_logits=True, use_cache=False)
            outputs.loss.backward()
            return outputs.loss, outputs.aux_loss, outputs.router_logits

        assert any("experts" in ops for ops in check(model, run).replaced.values())

    def test_adapters_are_served_beside_the_experts_but_not_in_them(self):
        model = self.model(num_experts=4)
        beside = self.step(adapted.adapt(copy.deepcopy(model), target_modules=["q_proj"]))
        assert beside.replaced["Qwen3MoeDecoderLayer"] >= {"experts", "lora"}
        inside = self.step(adapted.adapt(model, target_modules=["q_proj", "up_proj"]))
        assert "adapters" in inside.left["Qwen3MoeDecoderLayer"]

    def test_generate_has_kernels_but_no_graph(self):
        model = self.model().eval()
        model.generation_config.eos_token_id = None
        with watching() as seen:
            generation.beside_stock(model, generation.prompt(CPU), because="no decoding program")
        assert "separate modules" in seen.left["Qwen3MoeDecoderLayer, decoding"]
        assert "experts" in seen.replaced["Qwen3MoeDecoderLayer"]
