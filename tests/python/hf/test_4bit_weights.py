"""Layers on bitsandbytes' 4-bit weights, with and without adapters."""

import copy
import gc

import adapted
import peft
import pytest
import tiny_models
import torch
from against_stock import compare
from batches import gradients
from steps import assert_near
from test_adapters import BF16, assert_runs_whole, step

import warpfit
import warpfit.auto
from warpfit._ops.quantized import Weight4Bit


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

    def test_a_reentrant_recomputation_of_a_first_call(self, device):
        dense = tiny_models.model("llama-3.1-8b", device, BF16, mlp_bias=True, num_hidden_layers=1)
        model, outcomes = adapted.quantize(dense, quant_type="nf4"), []
        peft.prepare_model_for_kbit_training(model, False)
        model = adapted.adapt(model, lora_dropout=0.5)
        for reentrant in (True, False):
            (twin := copy.deepcopy(model)).gradient_checkpointing_enable(
                {"use_reentrant": reentrant}
            )
            twin.enable_input_require_grads()
            torch.manual_seed(0)
            step(device, BF16)(twin)
            outcomes.append(gradients(twin))
        assert_near(*outcomes, 5e-2)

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
