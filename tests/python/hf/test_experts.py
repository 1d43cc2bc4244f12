"""Mixtures of experts in Transformers' models: whole layers, adapters and generate()."""

import contextlib
import copy
import gc

import adapted
import generation
import pytest
import tiny_models
import torch
import transformers
from against_stock import compare, forward_and_backward, training_step, watching
from batches import other
from kernel_spy import spying
from steps import assert_like_stock, assert_near
from torch import nn
from torch.utils.checkpoint import checkpoint

import warpfit
from warpfit._ops import experts_decoding

pytestmark = pytest.mark.skipif(tiny_models.IS_VERSION_4, reason="its experts are not stacked")

BF16, CPU = torch.bfloat16, torch.device("cpu")
_LATENT = {"kv_lora_rank": 16, "q_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8}
_GROUPED = {"n_routed_experts": 8, "n_group": 4, "topk_group": 2, "first_k_dense_replace": 0}
# A softmax router, renormalised or not; a gated shared expert; a sigmoid router with groups and a
# correction bias; and biases with a clamped activation.
FAMILIES = {
    "qwen3_moe": {"num_experts": 6, "norm_topk_prob": True},
    "olmoe": {"num_experts": 6},
    "qwen2_moe": {"num_experts": 6, "shared_expert_intermediate_size": 32},
    "deepseek_v3": _LATENT | _GROUPED | {"v_head_dim": 16},
    "gpt_oss": {
        "num_local_experts": 6,
        "head_dim": 16,
        "intermediate_size": 32,
        "sliding_window": 4,
    },
}
STACKS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]


def mixture(family="qwen3_moe", device=CPU, **settings):
    """In float32 only a CPU has kernels."""
    sizes = {"moe_intermediate_size": 32, "num_experts_per_tok": 2, "initializer_range": 0.2}
    model = other(family, device, **sizes | FAMILIES[family] | settings)
    with torch.no_grad():
        for name, tensor in model.state_dict().items():
            if "bias" in name:
                tensor.normal_(std=0.1)
    return model


def ops_of_layers(seen):
    """The ops in the program of the decoder layers, which must have run whole."""
    assert not any(name.endswith(("Layer", "Block", "MLP", "MoE", "xperts")) for name in seen.left)
    (ops,) = (ops for name, ops in seen.replaced.items() if "DecoderLayer" in name)
    return ops


def step(model):
    return training_step(model, tiny_models.tokens(2, 9, model.device), use_cache=False)


def block_and_input(family="qwen3_moe", **settings):
    return mixture(family, **settings).model.layers[0].mlp, torch.randn(2, 7, 32)


@pytest.mark.parametrize("family", FAMILIES)
def test_layers_run_whole(family):
    assert "experts" in ops_of_layers(compare(step(mixture(family))))


@pytest.mark.parametrize("implementation", ["eager", "batched_mm"])
def test_so_do_those_of_another_back_end(implementation):
    assert "experts" in ops_of_layers(compare(step(mixture(experts_implementation=implementation))))


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
@pytest.mark.parametrize("autocasts", [False, True])
def test_in_16_bits_they_are_as_accurate_as_stock(family, autocasts, device):
    # With every expert chosen, no rounding can change the routing.
    model = mixture(family, device, num_experts_per_tok=6, experts_implementation="eager")
    ids = tiny_models.tokens(2, 9, device)

    def run(twin):
        with torch.autocast(device.type, BF16, enabled=autocasts and twin.dtype is BF16):
            logits = twin(ids, use_cache=False).logits
        logits.double().sin().sum().backward()
        return logits.detach()

    with watching() as seen:
        adapted.assert_as_accurate_as_stock(model.to(BF16), run)
    assert "experts" in ops_of_layers(seen)


def test_ties_an_idle_expert_and_one_that_takes_every_token():
    block, x = block_and_input()
    nn.init.zeros_(block.gate.weight)
    assert "experts" in compare(forward_and_backward(block, x)).replaced[type(block).__name__]
    assert block.experts.down_proj.grad.flatten(1).any(1).sum() == 2


@pytest.mark.parametrize("choice", [-1, 7])
def test_a_choice_of_no_expert_raises_where_stock_does(choice):
    experts = block_and_input(experts_implementation="eager")[0].experts
    x, choices, scores = torch.randn(3, 32), torch.tensor([[0, 1]] * 3), torch.rand(3, 2)
    assert "experts" in compare(lambda: [experts(x, choices, scores)]).replaced["Qwen3MoeExperts"]
    choices[1, 1] = choice
    with pytest.raises(RuntimeError, match="none of the 6 experts"):
        experts(x, choices, scores)


def test_a_loops_result_has_the_strides_of_its_input():
    experts = block_and_input(experts_implementation="eager")[0].experts
    x = torch.randn(32, 3).t()
    assert experts(x, torch.tensor([[0, 1]] * 3), torch.rand(3, 2)).stride() == x.stride()


def test_a_changed_limit_is_followed():
    block, x = block_and_input("gpt_oss")
    for block.experts.limit in (7.0, 0.75):
        seen = compare(lambda: [*block(x)])
        assert "experts" in seen.replaced[type(block).__name__]


def test_router_logits_and_the_balancing_loss_reach_the_caller():
    model, ids = mixture(router_aux_loss_coef=1.0), tiny_models.tokens()

    def run(twin):
        outputs = twin(ids, labels=ids, output_router_logits=True, use_cache=False)
        outputs.loss.backward()
        return outputs.loss, outputs.aux_loss, outputs.router_logits

    with watching() as seen:
        assert_like_stock(model, run)
    assert "experts" in seen.replaced["Qwen3MoeExperts"]


def test_a_recomputation_stops_before_the_last_product():
    (block, x), names = block_and_input(), []
    y = checkpoint(block, x.requires_grad_(), use_reentrant=False)
    with spying(lambda name, kernel, values: (names.append(name), kernel(*values))):
        y.sum().backward()
    assert names.count("_gate") == names.count("_combine") == 1


class TestLeftToStock:
    def reason(self, model):
        return compare(step(model)).left["Qwen3MoeDecoderLayer"]

    def test_another_activation(self):
        assert "no gated SiLU or GELU" in self.reason(mixture(hidden_act="relu"))

    @pytest.mark.parametrize("rate", [0.5, 1e-9])
    def test_the_probe_of_an_activation_draws_nothing(self, rate):
        block, x = block_and_input()
        block.experts.act_fn = nn.Sequential(nn.SiLU(), nn.Dropout(rate))
        assert "no gated SiLU" in compare(forward_and_backward(block, x)).left["Qwen3MoeExperts"]

    def test_no_class_that_peft_makes_for_a_call_is_kept(self):
        model = adapted.adapt(
            mixture(hidden_act="relu"), target_modules=[], target_parameters=STACKS
        )
        cls = type(model.model.model.layers[0].mlp.experts.get_base_layer())
        counts = []
        for _ in range(4):
            model(tiny_models.tokens())
            gc.collect()
            counts.append(len(cls.__subclasses__()))
        assert counts[-1] == counts[1]

    def test_a_function_of_the_users(self, monkeypatch):
        functions, calls = transformers.integrations.moe.ALL_EXPERTS_FUNCTIONS, []
        stock = functions["grouped_mm"]
        model = mixture()
        assert "experts" in ops_of_layers(compare(step(model)))
        monkeypatch.setitem(functions, "grouped_mm", lambda *x: calls.append(1) or stock(*x))
        assert "not Transformers' own" in self.reason(model)
        assert len(calls) == 4

    def test_expert_parallel_layers(self):
        model = mixture()
        for layer in model.model.layers:
            layer.mlp.experts._is_expert_parallel = True
        assert "several GPUs" in self.reason(model)


class TestAdapters:
    def adapted(self, family="qwen3_moe", **settings):
        settings = {"target_modules": ["q_proj"], "target_parameters": STACKS, "r": 3} | settings
        model = adapted.adapt(mixture(family), **settings)
        for name, parameter in model.named_parameters():
            if "lora_B" in name:
                nn.init.normal_(parameter, std=0.1)
        return model

    @pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
    def test_the_sum_of_weight_and_adapter_is_never_made(self, family, monkeypatch):
        model, sums = self.adapted(family), []
        stock = nn.utils.parametrize.register_parametrization
        monkeypatch.setattr(
            nn.utils.parametrize,
            "register_parametrization",
            lambda *args: sums.append(warpfit._core.switch.enabled()) or stock(*args),
        )
        assert ops_of_layers(compare(step(model))) >= {"experts", "lora"}
        assert sums == [False] * 4

    def test_on_one_projection_and_on_the_router(self):
        model = self.adapted(target_parameters=[STACKS[1], "mlp.gate.weight"])
        model.gradient_checkpointing_enable({"use_reentrant": False})
        assert ops_of_layers(compare(step(model))) >= {"experts", "lora"}

    @pytest.mark.parametrize("state", ["disabled", "merged"])
    def test_disabled_or_merged(self, state):
        model, ids = self.adapted(), tiny_models.tokens()
        if state == "merged":
            model.merge_adapter()
        with model.disable_adapter() if state == "disabled" else contextlib.nullcontext():
            assert "experts" in ops_of_layers(compare(lambda: [model(ids).logits]))

    def test_the_saved_adapter_is_pefts(self, tmp_path):
        import peft

        model, ids = self.adapted(), tiny_models.tokens()
        step(model)()
        torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=0.1).step()
        model.save_pretrained(tmp_path)
        with warpfit.disabled():
            loaded = peft.PeftModel.from_pretrained(mixture(), tmp_path)(ids).logits
        assert_near(model(ids).logits, loaded, 1e-4)


class TestGenerate:
    def model(self, family, device=CPU, **settings):
        model = mixture(family, device, **settings).eval()
        model.generation_config.eos_token_id = None
        return model

    @pytest.mark.parametrize(("family", "batch"), [("qwen3_moe", 2), ("qwen2_moe", 9)])
    def test_the_step_is_served(self, family, batch):
        with watching() as seen:
            generation.beside_stock(self.model(family), generation.prompt(CPU, batch))
        assert any("experts" in ops for name, ops in seen.replaced.items() if "decoding" in name)

    @pytest.mark.parametrize("family", ["qwen3_moe", "olmoe", "qwen2_moe", "gpt_oss"])
    def test_the_router_joins_the_experts_kernels(self, family, hopper, monkeypatch):
        monkeypatch.setattr(experts_decoding, "DEVICE_TYPES", (hopper.type,))
        # In float16 a tie or a near one is rare enough for one layer and one step.
        model = self.model(family, hopper, num_hidden_layers=1).half()
        inputs, options = generation.prompt(hopper), {"max_new_tokens": 2}
        with warpfit.disabled():
            stock = generation.generate(model, inputs, **options)
        with watching() as seen:
            ours = generation.generate(model, inputs, **options)
        (ops,) = (ops for name, ops in seen.replaced.items() if "Layer, decoding" in name)
        assert ops >= {"experts", "router"}
        assert_near(ours.logits, stock.logits, 4e-3)

    def test_a_router_that_only_looks_like_one_keeps_its_steps(self, hopper, monkeypatch):
        def across_tokens(router, x):
            logits = nn.functional.linear(x, router.weight)
            return logits, *logits.float().softmax(0).topk(2)

        monkeypatch.setattr(experts_decoding, "DEVICE_TYPES", (hopper.type,))
        model = self.model("olmoe", hopper, num_hidden_layers=1).half()
        monkeypatch.setattr(type(model.model.layers[0].mlp.gate), "forward", across_tokens)
        with watching() as seen:
            generation.generate(model, generation.prompt(hopper), max_new_tokens=2)
        ops = seen.replaced["OlmoeDecoderLayer, decoding"]
        assert ("experts" in ops, "router" in ops) == (True, False)


@pytest.mark.gpu
@pytest.mark.parametrize("is_checkpointed", [False, True])
@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_layers_replay_as_graphs_on_any_routing(family, is_checkpointed, monkeypatch):
    monkeypatch.setattr(torch.cuda.Event, "query", lambda _: True)
    model = mixture(family, "cuda").to(BF16)
    if is_checkpointed:
        model.gradient_checkpointing_enable({"use_reentrant": False})

    def gradients(twin, seed):
        training_step(twin, tiny_models.tokens(2, 9, "cuda", seed), use_cache=False)()
        return [p.grad for p in twin.parameters()]

    for seed in range(4):
        gradients(model, seed)
    before = warpfit.stats()["graph_replays"]
    replayed = gradients(model, 7)
    assert warpfit.stats()["graph_replays"] == before + 4
    assert_near(replayed, gradients(copy.deepcopy(model), 7), 1e-2)
