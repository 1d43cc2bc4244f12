"""generate() with unmerged adapters, with 4-bit weights, and inside TRL's GRPO."""

import adapted
import peft
import pytest
import torch
import transformers
from generation import SUBJECT, beside_stock, generate, prompt, tiny
from kernel_spy import spying
from steps import Rows, assert_near

import warpfit
from warpfit._hf.generate import model_state

LAYER = "Qwen3DecoderLayer, decoding"


@pytest.fixture
def quantized(bitsandbytes, monkeypatch):
    """Some CPUs would repack the weights at their first use without gradients."""
    stock = bitsandbytes.nn.Linear4bit.__init__

    def without_repacking(module, *args, **kwargs):
        stock(module, *args, **kwargs)
        module.support_avx512bf16_for_cpu = False

    monkeypatch.setattr(bitsandbytes.nn.Linear4bit, "__init__", without_repacking)
    return lambda model, **settings: adapted.quantize(model, model.dtype, **settings)


def ops_in(rows):
    return {op for row in rows.replaced(LAYER) for op in row.split(", ")}


@pytest.mark.parametrize("is_4bit", [False, True])
def test_a_layer_gains_one_launch_for_each_product(is_4bit, quantized, device):
    model, names = tiny(device), []
    model = adapted.adapt(quantized(model, quant_type="nf4") if is_4bit else model).eval()

    def note(name, kernel, values):
        names.append(name)
        kernel(*values)

    beside_stock(model, prompt(device))
    model_state._states.clear()  # A replay would launch nothing.
    with spying(note):
        generate(model, prompt(device), max_new_tokens=2)
    product = ["_prologue", "_matvec_4bit" if is_4bit else "matvec"]
    assert names[-11:] == [*product, "attend", *product * 3, "rms_norm", "matvec"]


@pytest.mark.parametrize(
    "settings",
    [
        {"target_modules": ["k_proj", "up_proj"], "use_rslora": True},
        {"rank_pattern": {"v_proj": 3}, "alpha_pattern": {"q_proj": 30}, "lora_dropout": 0.5},
    ],
    ids=["some", "unlike"],
)
@pytest.mark.parametrize("batch", [2, 9])
def test_any_projections_may_have_adapters(settings, batch, device):
    rows = Rows()
    beside_stock(adapted.adapt(tiny(device), **settings).eval(), prompt(device, batch))
    assert "lora" in ops_in(rows)


@pytest.mark.parametrize("family", ["phi-4-mini", "gemma-4-e4b"])
def test_so_may_joined_projections_and_those_between_norms(family, quantized, device):
    model = adapted.adapt(quantized(tiny(device, family), quant_type="nf4")).eval()
    beside_stock(model, prompt(device))


def test_dropout_draws_what_stock_does():
    model = adapted.adapt(tiny("cpu"), target_modules=["q_proj"], lora_dropout=0.5)
    beside_stock(model, prompt("cpu", length=1, batch=1), do_sample=True)


def test_a_trained_adapter_is_read_by_the_same_step(device):
    model = adapted.adapt(tiny(device)).eval()
    before, _ = beside_stock(model, prompt(device))
    step = model_state.of(model.get_base_model()).step
    with torch.no_grad():
        for parameter in (each for each in model.parameters() if each.requires_grad):
            parameter.mul_(3)
    after, _ = beside_stock(model, prompt(device))
    assert not torch.allclose(after.logits[-1], before.logits[-1])
    assert model_state.of(model.get_base_model()).step is step is not None


@pytest.mark.parametrize("is_4bit", [False, True])
@pytest.mark.parametrize("autocast", [False, True])
def test_float32_adapters_beside_16_bit_weights(is_4bit, autocast, quantized, device):
    model, rows = tiny(device, dtype=torch.bfloat16), Rows()
    model = adapted.adapt(quantized(model, quant_type="nf4") if is_4bit else model).eval()
    with torch.autocast(device.type, torch.bfloat16, enabled=autocast):
        ours = generate(model, prompt(device), max_new_tokens=2)
        with warpfit.disabled():
            ids = ours.sequences[:1, :-1]
            assert_near(ours.logits[1][0], model(ids).logits[0, -1].float(), 0.03)
    assert not rows.left(SUBJECT)
    assert ops_in(rows) == {"project_4bit" if is_4bit else "project", "lora", "attend"}


def test_a_model_that_is_prepared_for_kbit_training(quantized, device):
    model, rows = quantized(tiny(device, dtype=torch.bfloat16), quant_type="nf4"), Rows()
    model = adapted.adapt(peft.prepare_model_for_kbit_training(model, False)).eval()
    ours = generate(model, prompt(device), max_new_tokens=2)
    with warpfit.disabled():
        assert_near(ours.logits[1][0], model(ours.sequences[:1, :-1]).logits[0, -1], 0.03)
    assert not rows.left(SUBJECT)
    assert "project_4bit" in ops_in(rows)


def test_a_checkpoint_that_is_loaded_in_4_bits(quantized, device, tmp_path):
    tiny(device).save_pretrained(tmp_path)
    settings = transformers.BitsAndBytesConfig(load_in_4bit=True)
    model = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path, quantization_config=settings, device_map=device
    )
    rows = Rows()
    beside_stock(model, prompt(device), eos_token_id=None)
    assert ops_in(rows) == {"project_4bit", "attend"}


def test_4_bit_tensors_that_have_moved_give_a_new_step(quantized, device):
    model = quantized(tiny(device), compress_statistics=True)
    weight = model.model.layers[0].mlp.down_proj.weight
    state = weight.quant_state
    beside_stock(model, prompt(device))
    for owner, name in ((weight, "data"), (state, "absmax"), (state.state2, "absmax")):
        step = model_state.of(model).step
        setattr(owner, name, getattr(owner, name).flip(0))
        beside_stock(model, prompt(device))
        assert model_state.of(model).step is not step
