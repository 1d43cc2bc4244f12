"""PEFT's LoRA and DoRA on dense weights."""

import contextlib
import copy
from concurrent.futures import ThreadPoolExecutor

import adapted
import peft
import pytest
import tiny_models
import torch
from adapted import assert_as_accurate_as_stock
from against_stock import watching
from batches import PADDING, RIGHT, SKIPPED, gradients, padded
from kernel_spy import spying
from steps import Rows, assert_like_stock, assert_near
from tape import tape_layers
from torch import nn
from torch.nn.functional import linear as project
from torch.utils.checkpoint import checkpoint

import warpfit
import warpfit.auto
from warpfit import _native
from warpfit._compile.passes import compile_ahead
from warpfit._core import runtime
from warpfit._ops import gemm, linear, lora, quantized
from warpfit._ops.quantized import Weight4Bit
from warpfit._replay import core, layers

LAYER = "Qwen3DecoderLayer"
BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32


def step(device, autocast=None, batch=None):
    batch = batch or {"input_ids": tiny_models.tokens(device=device), "use_cache": False}

    def run(model):
        with torch.autocast(device.type, autocast or BF16, enabled=autocast is not None):
            logits = model(**batch).logits
        losses = nn.functional.cross_entropy(
            logits.double().transpose(1, 2), batch["input_ids"], reduction="none"
        )
        (losses * batch.get("attention_mask", 1)).sum().backward()
        return logits.detach()

    return run


def assert_runs_whole(model, run, ops, exact_model=None):
    with watching() as seen:
        assert_as_accurate_as_stock(model, run, exact_model)
    assert seen.replaced[LAYER] >= ops
    assert not {"Linear", "Linear4bit", LAYER, "an adapter's products"} & seen.left.keys()


@pytest.fixture
def kernels(monkeypatch):
    """The adapters' kernels that have been launched. A CPU emulates them."""
    launched, emulator = [], _native.Runtime(emulate=True, nvrtc_dirs=runtime.nvrtc_folders())

    def launch(name, kernel, values):
        if name.startswith("_low_rank"):
            launched.append(name)
            kernel = emulator.builtin(name)
        kernel(*values)

    monkeypatch.setattr(lora, "KERNEL_DEVICES", ("cpu", "cuda"))
    with spying(launch):
        yield launched


@pytest.mark.parametrize(
    ("dtype", "autocast", "settings"),
    [
        (BF16, None, {}),
        (F32, BF16, {"use_rslora": True, "r": 5}),
        (F32, None, {"r": 1}),
        (F16, None, {"lora_dropout": 0.1, "r": 256}),
        (BF16, BF16, {"target_modules": ["v_proj", "up_proj", "lm_head", "embed_tokens"]}),
    ],
)
@pytest.mark.filterwarnings("ignore:Model has `tie_word_embeddings")
def test_lora(dtype, autocast, settings, device):
    assert_runs_whole(adapted.model(device, dtype, **settings), step(device, autocast), {"lora"})


@pytest.mark.parametrize(("autocast", "rate"), [(None, 0.0), (BF16, 0.1)])
def test_a_layers_adapters_take_so_many_kernels(autocast, rate, device, kernels):
    dense = tiny_models.model("qwen3-4b", device, BF16, num_hidden_layers=1, attention_bias=True)
    dense.enable_input_require_grads()
    model = adapted.adapt(dense, lora_dropout=rate)
    assert_runs_whole(model, step(device, autocast), {"lora", "dropout"} if rate else {"lora"})
    # Each dy is read once. Each x is read for S and for dA: by a group, or with dropout by each.
    inputs = 7 if rate else 4
    assert kernels.count("_low_rank_reduce") == 7 + 2 * inputs
    assert kernels.count("_low_rank_expand") == 7 + inputs
    assert kernels.count("_low_rank_operands") == 2 * inputs


def test_f32_adapters_get_gradients_finer_than_their_16_bit_inputs(device, kernels):
    model = adapted.adapt(nn.Sequential(nn.Linear(64, 128)).to(device, BF16), target_modules=["0"])
    x, dy = (torch.randn(26, width, device=device).bfloat16() for width in (64, 128))
    assert_like_stock(model, lambda twin: twin(x).backward(dy), tolerance=2e-5)
    assert kernels


@pytest.mark.parametrize("rate", [0.0, 0.1])
def test_padding_is_skipped(rate, device, kernels):
    model, rows = adapted.model(device, lora_dropout=rate), Rows()
    model.gradient_checkpointing_enable({"use_reentrant": False})
    inputs = padded(device, *RIGHT)
    del inputs["labels"]
    if rate:  # Sorted tokens get other masks than stock's, so the judge is a run that skips none.
        outcomes = []
        for weight in (0, 1e-30):
            torch.manual_seed(0)
            logits = (twin := copy.deepcopy(model))(**inputs).logits.float()
            (logits.sin().sum(-1) * (inputs["attention_mask"] + weight)).sum().backward()
            outcomes.append(gradients(twin))
        assert_near(*outcomes, 2e-2)
    else:
        assert_runs_whole(model, step(device, batch=inputs), {"lora"})
    assert rows.replaced(PADDING) == SKIPPED
    assert kernels


class Watchful(nn.Module):
    """Can be traced only without gradients."""

    def __init__(self):
        super().__init__()
        self.gate, self.inner, self.up = (nn.Linear(32, 32) for _ in range(3))

    def forward(self, x):
        y = self.inner(self.gate(x)) * self.up(x)
        if torch.is_grad_enabled() and y.isnan().any():
            raise FloatingPointError
        return y


class WatchfulBlock(nn.Module):
    def __init__(self):
        super().__init__()
        self.mlp, self.down = Watchful(), nn.Linear(32, 32)

    def forward(self, x):
        return self.down(self.mlp(x))


class TestDropout:
    def run(self, model, device, forward=contextlib.nullcontext, backward=contextlib.nullcontext):
        torch.manual_seed(0)
        tokens = tiny_models.tokens(device=device)
        with forward():
            loss = model(tokens, use_cache=False).logits.float().sin().sum()
        with backward():
            loss.backward()
        return loss.detach(), gradients(model)

    def checkpointed(self, model, reentrant):
        twin = copy.deepcopy(model)
        twin.gradient_checkpointing_enable({"use_reentrant": reentrant})
        twin.enable_input_require_grads()
        return twin

    @pytest.mark.parametrize("reentrant", [False, True])
    @pytest.mark.parametrize("off_in", [None, "forward", "backward"])
    def test_a_recomputation_draws_the_same_masks(self, reentrant, off_in, device):
        model = adapted.model(device, lora_dropout=0.5)
        switches = {off_in: warpfit.disabled} if off_in else {}
        found = self.run(self.checkpointed(model, reentrant), device, **switches)
        assert_near(found, self.run(model, device, **switches), 5e-2)

    def test_a_reentrant_recomputation_that_cannot_says_so(self, device):
        model = self.checkpointed(adapted.model(device, lora_dropout=0.5), reentrant=True)

        def hook():
            return nn.modules.module.register_module_forward_hook(lambda *_: None)

        with pytest.raises(warpfit.Error, match="cannot draw its adapters' dropout masks again"):
            self.run(model, device, backward=hook)

    @pytest.mark.parametrize("kind", [Watchful, WatchfulBlock])
    def test_a_reentrant_recomputation_that_has_no_program_of_its_own(self, kind, device):
        names = ["gate", "up", "down", "inner"]
        model = adapted.adapt(kind().to(device, BF16), target_modules=names, lora_dropout=0.5)
        x, outcomes = torch.randn(9, 32, device=device, dtype=BF16, requires_grad=True), []
        for twin, reentrant in ((copy.deepcopy(model), True), (model, False)):
            torch.manual_seed(0)
            checkpoint(twin, x, use_reentrant=reentrant).sum().backward()
            outcomes.append(gradients(twin))
        assert_near(*outcomes, 5e-2)

    def test_a_reentrant_recomputation_with_a_new_hook_on_an_adapter_says_so(self, device):
        model = one_projection(device, lora_dropout=0.5)
        x = torch.randn(9, 64, device=device, dtype=BF16, requires_grad=True)
        y = checkpoint(model, x, use_reentrant=True)
        model.base_model.model[0].lora_B.default.register_forward_hook(lambda *_: None)
        with pytest.raises(warpfit.Error, match="cannot draw its adapters' dropout masks again"):
            y.sum().backward()

    def test_a_seed_gives_the_same_masks_without_gradients_and_the_next_call_others(self, device):
        model, tokens = adapted.model(device, lora_dropout=0.5), tiny_models.tokens(device=device)
        torch.manual_seed(0)
        first, second = model(tokens).logits, model(tokens).logits
        torch.manual_seed(0)
        with torch.no_grad():
            again = model(tokens).logits
        assert (again - first).norm() < 0.2 * (second - first).norm()


def one_projection(device, trains_a=True, **settings):
    torch.manual_seed(0)
    dense = nn.Sequential(nn.Linear(64, 32)).to(device, BF16)
    model = adapted.adapt(dense, target_modules=["0"], **settings)
    model.base_model.model[0].lora_A.requires_grad_(trains_a)
    return model


@pytest.mark.parametrize("trains_a", [True, False])
@pytest.mark.parametrize("rate", [0.0, 0.1])
def test_a_second_derivative(rate, trains_a, device):
    model = one_projection(device, trains_a, lora_dropout=rate)
    x = torch.randn(26, 64, device=device).bfloat16()

    def run(twin):
        given = x.to(twin.base_model.model[0].weight.dtype, copy=True).requires_grad_()
        learned = [given, *(p for p in twin.parameters() if p.requires_grad)]
        first = torch.autograd.grad(twin(given).sin().sum(), learned, create_graph=True)
        sum(each.double().square().sum() for each in first).backward()
        return given.grad

    with watching() as seen:
        assert_as_accurate_as_stock(model, run)
    assert "lora" in seen.replaced["Linear"]


@pytest.mark.parametrize("state", ["disabled", "merged", "second", "both"])
def test_the_states_of_adapters(state, device):
    model = adapted.model(device, F32)
    other = peft.LoraConfig(r=2, target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    model.add_adapter("second", other)
    tokens = tiny_models.tokens(device=device)

    def run(twin):
        before = twin(tokens).logits
        if state == "merged":
            twin.merge_adapter()
        elif state != "disabled":
            twin.base_model.set_adapter("second" if state == "second" else ["default", "second"])
        with twin.disable_adapter() if state == "disabled" else contextlib.nullcontext():
            after = twin(tokens).logits
        (before + after).sin().sum().backward()
        return before, after

    with watching() as seen:
        assert_like_stock(model, run)
    assert LAYER not in seen.left


def test_modules_to_save(device):
    model = adapted.model(device, modules_to_save=["input_layernorm", "norm"])
    assert_runs_whole(model, step(device), {"lora"})


@pytest.mark.parametrize(("autocast", "bias"), [(None, True), (BF16, False)])
def test_dora(autocast, bias, device):
    dense = tiny_models.model("qwen3-4b", device, BF16, attention_bias=bias)
    model = adapted.adapt(dense, use_dora=True)
    assert_runs_whole(model, step(device, autocast), {"lora", "adapted_norms", "scale_columns"})


def test_dora_with_dropout_which_feeds_a_second_base_product(device):
    def run(twin):
        torch.manual_seed(0)
        return step(device)(twin)

    with watching() as seen:
        assert_like_stock(adapted.model(device, F32, use_dora=True, lora_dropout=0.1), run)
    assert "adapted_norms" in seen.replaced[LAYER]


def test_a_recomputation_stops_before_the_last_base_product(device, monkeypatch):
    model, products = adapted.model(device), []
    stock = gemm.product
    monkeypatch.setattr(gemm, "product", lambda *args: products.append(1) or stock(*args))
    x = torch.randn(2, 13, 64, device=device, dtype=BF16, requires_grad=True)
    y = checkpoint(model.base_model.model.model.layers[0].mlp, x, use_reentrant=False)
    assert len(products) == 3
    y.sum().backward()
    assert len(products) == 3 + 2


def saved_bytes(model, tokens):
    known, sizes = {p.untyped_storage().data_ptr() for p in model.parameters()}, {}

    def note(x):
        sizes[x.untyped_storage().data_ptr()] = x.untyped_storage().nbytes()
        return x

    with torch.autograd.graph.saved_tensors_hooks(note, lambda x: x):
        kept = model(tokens, use_cache=False)
    del kept
    return sum(size for address, size in sizes.items() if address not in known)


def test_far_less_is_saved_than_by_stock(device):
    model, tokens = adapted.model(device, lora_dropout=0.1), tiny_models.tokens(4, 64, device)
    ours = saved_bytes(model, tokens)
    with warpfit.disabled():
        assert ours < 0.5 * saved_bytes(model, tokens)


@pytest.mark.parametrize("family", ["qwen3-4b", "phi-4-mini"])
def test_a_gated_activation_is_made_again_for_its_adapter(family, device):
    mlp = adapted.model(device, family=family).base_model.model.model.layers[0].mlp
    x, widths = torch.randn(26, 64, device=device, dtype=BF16, requires_grad=True), []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda x: widths.append(x.shape) or x, lambda x: x
    ):
        mlp(x)
    assert sum(shape[1] for shape in widths if shape[0] == 26 and shape[1] >= 128) == 2 * 128

    def run(twin):
        (y := twin(x.detach().to(twin.down_proj.weight).requires_grad_())).square().sum().backward()
        return y.detach()

    assert_as_accurate_as_stock(mlp, run)


class Written(nn.Module):
    """Stands for code that a user has written, on frozen weights and trained adapters."""

    def __init__(self, device, dtype):
        super().__init__()
        shapes = {"w": (32, 32), "v": (32, 32), "a": (4, 32), "b": (32, 4), "c": (32,), "m": (32,)}
        for name, shape in shapes.items():
            values = torch.randn(shape).to(device, dtype) / 4
            setattr(self, name, nn.Parameter(values, name not in "wv"))

    def update(self, x):
        return project(project(x, self.a), self.b)


class ShiftedDora(Written):
    def forward(self, x):
        y, factors = project(x, self.w), self.m.view(1, -1)
        return y + ((factors - 1) * (y - self.c) + factors * self.update(x) * 2)


class NarrowedNorms(Written):
    def forward(self, x):
        norms = torch.linalg.norm(self.w + (self.b @ self.a).detach() * 2, dim=1)
        return project(x, self.w) * norms.float().detach()


class NormsWithAVector(Written):
    def forward(self, x):
        norms = torch.linalg.norm(self.w + (self.v @ self.c).detach() * 2, dim=1)
        return project(x, self.w) * norms.detach()


class HalfAdapted(Written):
    def forward(self, x):
        return project(x, self.w) + self.update(x), project(x, self.v)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("kind", "dtype"), [(ShiftedDora, F32), (NarrowedNorms, torch.float64), (NormsWithAVector, F32)]
)
def test_what_only_resembles_dora(kind, dtype, device):
    x = torch.randn(5, 32, device=device, dtype=dtype)
    assert_like_stock(kind(device, dtype), lambda twin: twin(x).detach())


def test_a_frozen_projection_beside_an_adapted_one_needs_no_gradient(device):
    with watching() as seen:
        results = HalfAdapted(device, F32)(torch.randn(5, 32, device=device))
    assert "lora" in seen.replaced["HalfAdapted"]
    assert [y.requires_grad for y in results] == [True, False]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("with_vmap", [False, True])
def test_batched_gradients_with_dropout(with_vmap, device):
    x = torch.randn(5, 64, device=device, dtype=BF16, requires_grad=True)
    y = one_projection(device, lora_dropout=0.25)(x)
    grads = torch.randn(3, *y.shape, device=device, dtype=BF16)

    def back(dy, **options):
        return torch.autograd.grad(y, x, dy, retain_graph=True, **options)[0]

    found = torch.vmap(back)(grads) if with_vmap else back(grads, is_grads_batched=True)
    assert_near(found, torch.stack([*map(back, grads)]), 2e-2)


def test_a_frozen_a_keeps_no_input(device):
    model, shapes = one_projection(device, trains_a=False), []
    x = torch.randn(26, 64, device=device, dtype=BF16, requires_grad=True)
    with torch.autograd.graph.saved_tensors_hooks(lambda y: shapes.append(y.shape), lambda y: y):
        model(x)
    assert (26, 4) in shapes
    assert x.shape not in shapes


@pytest.mark.parametrize(("dtype", "width"), [(BF16, 72), (F32, 72), (BF16, 70)])
def test_only_adapters_with_kernels_run_ahead(dtype, width, device, kernels, monkeypatch):
    functions = []
    monkeypatch.setattr("warpfit._ir.running.COMPILED_AHEAD", (device.type,))
    monkeypatch.setattr(compile_ahead, "_run", lambda function, *_: functions.append(function))
    dense = nn.Sequential(nn.Linear(width, 40)).to(device, dtype)
    adapted.adapt(dense, target_modules=["0"])(torch.randn(5, width, device=device, dtype=dtype))
    assert bool(functions) == ((dtype, width) == (BF16, 72))


class Chain(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(24, 40), nn.Linear(40, 24)

    def forward(self, x):
        for _ in range(4):
            x = self.down(self.up(x).tanh())
        return x


class TestReplay:
    """A tape stands in for CUDA Graphs. It sees only PyTorch's ops."""

    @pytest.fixture(autouse=True)
    def _tape(self, monkeypatch):
        tape_layers(monkeypatch)
        monkeypatch.setattr(core, "DEVICE_TYPES", ("cpu",))

        def expand(y, *fields):
            y.copy_(Weight4Bit(y.shape, *fields).reference())

        monkeypatch.setattr(quantized, "builtin", lambda _: expand)

    def captured(self):
        """Returns 4-bit weights, and a function that replays a layer with them."""
        module, codes = nn.Module(), torch.randint(256, (64,), dtype=torch.uint8)
        weight = Weight4Bit(torch.Size((8, 16)), 64, codes, torch.randn(16), torch.rand(2))

        def body(x, weight):
            return linear.linear(x, [weight], [None])

        def call(x):
            return layers.run(module, x, body, tuple, x, weight)

        for _ in range(3):
            call(torch.randn(4, 16, requires_grad=True))
        return weight, call

    @pytest.mark.parametrize("is_checkpointed", [False, True])
    def test_each_replay_draws_new_masks(self, is_checkpointed):
        model = adapted.adapt(Chain().bfloat16(), target_modules=["up", "down"], lora_dropout=0.5)
        x = torch.randn(5, 24, dtype=BF16)

        def run(seed):
            torch.manual_seed(seed)
            model.zero_grad()
            y = checkpoint(model, x, use_reentrant=False) if is_checkpointed else model(x)
            y.sum().backward()
            return gradients(model)

        plain, before = [run(0), run(1)], warpfit.stats()["graph_replays"]
        assert_near([run(0), run(1)], plain, 1e-2)
        assert warpfit.stats()["graph_replays"] == before + 4

    def test_each_layer_expands_its_own_weights(self):
        x = torch.randn(4, 16, requires_grad=True)
        for weight, call in [self.captured() for _ in range(2)]:
            assert_near(call(x), x @ weight.reference().view(8, 16).T, 1e-5)

    def test_4_bit_weights_that_move_between_the_passes(self):
        weight, call = self.captured()
        y = call(x := torch.randn(4, 16, requires_grad=True))
        home, weight.codes.data = weight.codes.data, weight.codes.clone()
        home.zero_()
        y.sum().backward()
        assert_near(x.grad[0], weight.reference().view(8, 16).sum(0), 1e-5)


def test_a_gradient_penalty_whose_nodes_run_after_the_mlps_own(device):
    """On a GPU they are made on autograd's thread, which numbers its nodes from zero."""
    mlp = adapted.model(device, F32).base_model.model.model.layers[0].mlp
    x = 30 * torch.randn(13, 64, device=device)

    def run(twin):
        leaf = x.clone().requires_grad_()
        for _ in range(200):
            leaf.sum()  # Each takes one of this thread's numbers.
        score = twin(leaf).sum()
        with ThreadPoolExecutor(1) as other:
            (slope,) = other.submit(torch.autograd.grad, score, leaf, create_graph=True).result()
        (score + slope.square().sum()).backward()
        return leaf.grad

    with watching() as seen:
        assert_like_stock(mlp, run)
    assert "swiglu" in seen.replaced["Qwen3MLP"]
