"""PEFT's LoRA and DoRA, on dense weights and on bitsandbytes' 4-bit ones."""

import contextlib
import copy
import gc

import adapted
import peft
import pytest
import tiny_models
import torch
from adapted import assert_as_accurate_as_stock
from against_stock import compare, watching
from batches import PADDING, RIGHT, SKIPPED, gradients, padded
from kernel_spy import spying
from steps import Rows, assert_like_stock, assert_near
from torch import nn
from torch.utils.checkpoint import checkpoint

import warpfit
import warpfit.auto
from warpfit import _native
from warpfit._core import runtime
from warpfit._ops import linear, lora
from warpfit._ops.quantized import Weight4Bit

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

    def test_a_seed_gives_the_same_masks_without_gradients_and_the_next_call_others(self, device):
        model, tokens = adapted.model(device, lora_dropout=0.5), tiny_models.tokens(device=device)
        torch.manual_seed(0)
        first, second = model(tokens).logits, model(tokens).logits
        torch.manual_seed(0)
        with torch.no_grad():
            again = model(tokens).logits
        assert (again - first).norm() < 0.2 * (second - first).norm()


@pytest.mark.parametrize("rate", [0.0, 0.1])
def test_a_second_derivative(rate, device):
    dense = nn.Sequential(nn.Linear(64, 32)).to(device, BF16)
    model = adapted.adapt(dense, target_modules=["0"], lora_dropout=rate)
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
    stock = linear.product
    monkeypatch.setattr(linear, "product", lambda *args: products.append(1) or stock(*args))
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


@pytest.mark.usefixtures("bitsandbytes")
class Test4Bit:
    def models(self, device, prepared, quantization, **settings):
        """Returns one on 4-bit weights, and its twin on the same weights in full."""
        import bitsandbytes

        dense = tiny_models.model("qwen3-4b", device, BF16, attention_bias=True)
        small = adapted.quantize(copy.deepcopy(dense), **quantization)
        for name, module in small.named_modules():
            if isinstance(module, bitsandbytes.nn.Linear4bit):
                weight = module.weight
                values = bitsandbytes.functional.dequantize_4bit(weight, weight.quant_state)
                dense.get_submodule(name).weight.data = values
        if prepared:
            peft.prepare_model_for_kbit_training(small, True, {"use_reentrant": False})
        small, dense = adapted.adapt(small, **settings), adapted.adapt(dense, **settings)
        with warpfit.disabled():  # The first call casts the biases.
            small(tiny_models.tokens(device=device), use_cache=False)
        return small, dense

    @pytest.mark.parametrize(
        ("prepared", "autocast", "rate", "quantization"),
        [
            (False, None, 0.0, {"quant_type": "nf4"}),
            (False, BF16, 0.0, {"quant_type": "fp4", "compress_statistics": False}),
            (True, BF16, 0.1, {"quant_type": "nf4", "quant_storage": BF16}),
        ],
    )
    def test_qlora(self, prepared, autocast, rate, quantization, device):
        small, dense = self.models(device, prepared, quantization, lora_dropout=rate)
        assert_runs_whole(small, step(device, autocast), {"lora", "expand_4bit"}, dense)

    def test_f32_adapters_keep_their_f32_inputs(self, device):
        small, dense = self.models(device, True, {"quant_type": "nf4"})
        assert_runs_whole(small, step(device), {"expand_4bit"}, dense)

    def test_no_expanded_weight_outlives_its_product(self, device, monkeypatch):
        model, _ = self.models(device, False, {"quant_type": "nf4"})
        storages, stock = [], Weight4Bit.expanded

        def expanded(*args):
            weight = stock(*args)
            storages.append(
                torch.multiprocessing.reductions.StorageWeakRef(weight.untyped_storage())
            )
            return weight

        monkeypatch.setattr(Weight4Bit, "expanded", expanded)
        logits = model(tiny_models.tokens(device=device)).logits
        gc.collect()
        assert logits.requires_grad
        assert len(storages) >= 14
        assert all(each.expired() for each in storages)

    def test_a_release_that_computes_otherwise_is_left_to_itself(
        self, device, bitsandbytes, monkeypatch
    ):
        from warpfit._hf.adapters import bitsandbytes as adapter

        model, _ = self.models(device, False, {"quant_type": "nf4"})
        stock = bitsandbytes.matmul_4bit
        monkeypatch.setattr(bitsandbytes, "matmul_4bit", lambda *a, **k: stock(*a, **k) * 1.25)
        monkeypatch.setattr(adapter, "_is_known", {})
        tokens = tiny_models.tokens(device=device)
        seen = compare(lambda: [model(tokens).logits], 3e-2)
        assert "something other than the kernel" in seen.left["4-bit weights"]

    def test_generate(self, device):
        model, _ = self.models(device, False, {"quant_type": "nf4"})
        prompt = tiny_models.tokens(device=device)
        options = {"output_logits": True, "return_dict_in_generate": True, "do_sample": False}
        ours = model.generate(prompt, max_new_tokens=3, **options)
        with warpfit.disabled():
            stock = model(ours.sequences).logits[:, prompt.shape[1] - 1 : -1]
        assert_near(torch.stack(ours.logits, 1), stock.float(), 3e-2)
