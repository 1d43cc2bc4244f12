"""Padded positions get stock's results, and a backward pass skips them if it can."""

import pytest
import tiny_models
import torch
import transformers
from batches import PADDING, RIGHT, SKIPPED, other, padded, qwen
from steps import Rows, assert_like_stock, assert_near, beside_stock, loss_and_backward
from torch import nn
from torch.nn import functional

import warpfit
import warpfit.auto
from warpfit._hf.packing import dry_run

pytestmark = pytest.mark.usefixtures("sdpa_masks")


class TestPadded:
    @pytest.mark.parametrize("family", tiny_models.FAMILIES)
    def test_each_family(self, family, device, sdpa_masks):
        rows = Rows()
        run = loss_and_backward(**padded(device, *RIGHT))
        assert_like_stock(tiny_models.model(family, device), run)
        assert rows.replaced(PADDING) == SKIPPED
        assert all(mask.shape[-1] < 8 for mask in sdpa_masks)  # only for padding in a window

    @pytest.mark.parametrize("checkpointed", [False, True])
    def test_the_layers_backward_pass_multiplies_no_padding(self, checkpointed, device):
        model, inputs = qwen(device), padded(device, *RIGHT)
        if checkpointed:
            model.gradient_checkpointing_enable({"use_reentrant": False})
        loss = model(**inputs).loss
        with torch.profiler.profile(record_shapes=True) as profile:
            loss.backward()
        products = [
            x for x in profile.events() if x.name in ("aten::mm", "aten::addmm", "aten::addmm_")
        ]
        sizes = [{size for shape in x.input_shapes for size in shape} for x in products]
        layers = [each for each in sizes if tiny_models.VOCABULARY not in each]
        # Two for each projection, and a recomputation of all but the last.
        assert len(layers) == 2 * (2 * 7 + 6 * checkpointed)
        assert all(9 + 13 + 2 in each and 3 * 13 not in each for each in layers)

    @pytest.mark.parametrize(
        ("family", "reentrant"),
        [("qwen3-4b", None), ("qwen3-4b", False), ("qwen3-4b", True), ("gemma-4-e4b", False)],
    )
    def test_a_loss_that_reads_padding_after_one_that_does_not(self, family, reentrant, device):
        model, rows = tiny_models.model(family, device), Rows()
        inputs = padded(device, slice(3, None), slice(4), slice(None), slice(0))
        if reentrant is not None:
            model.gradient_checkpointing_enable({"use_reentrant": reentrant})

        def run(model):
            outputs = model(**inputs)
            outputs.loss.backward(retain_graph=True)
            outputs.logits.square().mean().backward()
            return outputs.logits

        assert_like_stock(model, run, 1e-3)
        assert (rows.replaced(PADDING), rows.left(PADDING)) == (SKIPPED, {"gradients reach it": 1})

    @pytest.mark.gpu
    @pytest.mark.parametrize("reads_padding", [False, True])
    @pytest.mark.parametrize("family", ["qwen3-4b", "gemma-4-e4b"])
    def test_on_flash_attention(self, family, reads_padding):
        def run(model):
            outputs = model(**padded("cuda", slice(3, None), slice(4), slice(12, None), slice(0)))
            (outputs.logits.float().square().sum() if reads_padding else outputs.loss).backward()
            return outputs.logits

        model, rows = tiny_models.model(family, "cuda", torch.float16), Rows()
        model.gradient_checkpointing_enable({"use_reentrant": False})
        assert_like_stock(model, run, 2e-2)
        assert bool(rows.replaced(PADDING)) != reads_padding
        assert "variable-length flash attention" in rows.replaced("attention")

    def test_a_body_that_is_asked_for_its_last_tokens_only(self, device):
        inputs = padded(device, *RIGHT)
        del inputs["labels"]
        model = tiny_models.model("gemma-4-e4b", device)
        assert_like_stock(
            model, lambda x: [x(**inputs, logits_to_keep=n).logits for n in (0, 2)], 1e-3
        )

    def test_two_batches_in_one_backward_pass(self, device):
        def run(model):
            first, second = (model(**padded(device, *each)) for each in (RIGHT, RIGHT[::-1]))
            (first.loss + second.logits.square().mean()).backward()

        model, rows = qwen(device), Rows()
        model.gradient_checkpointing_enable()
        assert_like_stock(model, run)
        assert (rows.replaced(PADDING), rows.left(PADDING)) == (SKIPPED, {"gradients reach it": 1})

    def test_a_recomputation_that_routes_tokens_computes_them_all(self, device):
        model, rows = other("mixtral", device, num_local_experts=4), Rows()
        model.gradient_checkpointing_enable()
        assert_like_stock(model, loss_and_backward(**padded(device, *RIGHT)))
        assert rows.replaced(PADDING) == SKIPPED or transformers.__version__.startswith("4.")

    def test_on_both_sides_with_checkpointing_and_lora(self, device):
        peft = pytest.importorskip("peft")
        model, rows = qwen(device), Rows()
        model.gradient_checkpointing_enable()
        lora = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
        run = loss_and_backward(**padded(device, slice(4), slice(7, None)))
        assert_like_stock(peft.get_peft_model(model, lora), run)
        assert rows.replaced(PADDING) == SKIPPED

    def test_hidden_states_and_the_cache_are_stocks(self, device, sdpa_masks):
        inputs = padded(device, *RIGHT) | {"use_cache": True}

        def run(model):
            outputs = model(**inputs, output_hidden_states=True)
            outputs.hidden_states[1].retain_grad()
            keys = outputs.past_key_values.layers[1].keys
            (outputs.loss + keys.square().mean()).backward()
            return outputs.logits, outputs.hidden_states, outputs.hidden_states[1].grad, keys

        assert_like_stock(qwen(device), run)
        assert not sdpa_masks

    def test_rotary_tables_that_depend_on_the_padded_length(self, device):
        model, rows = tiny_models.model("phi-4-mini", device), Rows()
        settings = vars(model.config)
        settings.get("rope_parameters", settings)["original_max_position_embeddings"] = 10
        run = loss_and_backward(**padded(device, slice(9, None), slice(5, None)))
        assert_like_stock(model, run)
        assert rows.replaced(PADDING) == SKIPPED

    def test_a_model_has_one_dry_run(self, device, monkeypatch):
        model, runs, judge = qwen(device), [], dry_run._DryRun.judge
        monkeypatch.setattr(dry_run._DryRun, "judge", lambda *args: runs.append(1) or judge(*args))
        for padding in (RIGHT, RIGHT[:2], RIGHT[1:]):
            model.enable_input_require_grads()  # One more hook, as after each of TRL's rollouts.
            model(**padded(device, *padding))
        assert len(runs) == 1

    def test_router_logits_keep_the_padding_at_every_step(self, device):
        model, rows = other("mixtral", device, num_local_experts=4), Rows()
        step = loss_and_backward(**padded(device, *RIGHT), output_router_logits=True)
        assert_like_stock(model, lambda twin: [step(twin), step(twin)])
        ((reason, calls),) = rows.left(PADDING).items()
        expected = "its dry run raised" if tiny_models.IS_VERSION_4 else "it returns more than its"
        assert (reason[: len(expected)], calls) == (expected, 2)

    @pytest.mark.parametrize("owner", ["config", "attention"])
    def test_a_model_that_stops_being_causal(self, owner, device):
        step = loss_and_backward(**padded(device, *RIGHT))

        def run(model):
            first = step(model)
            for each in [model.config] if owner == "config" else model.modules():
                each.is_causal = False
            return first, step(model)

        assert_like_stock(qwen(device), run)

    @pytest.mark.parametrize("family", ["qwen3-4b", "gpt2"])
    @pytest.mark.parametrize("task", ["QuestionAnswering", "TokenClassification"])
    def test_a_loss_that_is_no_language_models_reads_padding(self, task, family, device):
        config = tiny_models.config(family) if family != "gpt2" else other("gpt2", device).config
        model = getattr(transformers, f"AutoModelFor{task}").from_config(config).to(device).train()
        inputs = padded(device, slice(12, None), slice(12, None))
        inputs["labels"] = inputs["input_ids"] % 2
        if task == "QuestionAnswering":
            places = inputs.pop("labels")[:, 0]
            inputs |= {"start_positions": places, "end_positions": places + 2}
            model.config.use_cache = inputs.pop("use_cache")

        def run(model):
            torch.manual_seed(0)
            return loss_and_backward(**inputs)(model), model.get_input_embeddings().weight.grad

        (ours, _), (stock, _) = beside_stock(model, run)
        assert_near(ours, stock, 1e-4)

    @pytest.mark.parametrize("pools_padding", [False, True])
    def test_a_classifier(self, pools_padding, device):
        config = tiny_models.config("qwen3-4b", pad_token_id=0)
        model = transformers.AutoModelForSequenceClassification.from_config(config).to(device)
        inputs, rows = padded(device, *RIGHT), Rows()
        mask = inputs["attention_mask"]
        ids = inputs["input_ids"].masked_fill(mask == 0, int(pools_padding))

        def run(model):
            logits = model.train()(ids, attention_mask=mask, use_cache=False).logits
            logits.square().sum().backward()
            return logits

        assert_like_stock(model, run)
        assert rows.replaced(PADDING) == ({} if pools_padding else SKIPPED)

    @pytest.mark.parametrize("is_training", [True, False])
    def test_a_loss_that_does_not_shift_its_labels(self, is_training, device):
        class Unshifted(transformers.Qwen3ForCausalLM):
            def forward(self, input_ids, attention_mask, labels=None, **options):
                logits = super().forward(input_ids, attention_mask, **options).logits
                loss = functional.cross_entropy(logits.flatten(0, 1), labels.flatten())
                return transformers.modeling_outputs.CausalLMOutput(loss=loss)

        model = Unshifted(tiny_models.config("qwen3-4b")).to(device).train(is_training)
        inputs = padded(device, slice(12, None), slice(12, None))
        assert_like_stock(model, loss_and_backward(**inputs | {"labels": inputs["input_ids"]}))

    def test_a_plain_module_may_share_a_models_forward(self):
        class Scores(nn.Module):
            def forward(self, x, labels=None):
                return functional.mse_loss(x, labels)

        class Model(Scores, transformers.PreTrainedModel):
            pass

        Model(transformers.PretrainedConfig()).part = nn.Identity()
        assert hasattr(Scores.forward, "_warpfit")
        assert Scores()(torch.ones(2), torch.zeros(2)) == 1

    def test_an_output_that_a_call_in_between_leaves_behind(self, device):
        step, rows = loss_and_backward(**padded(device, *RIGHT)), Rows()

        def run(model):
            first = step(model)
            model.model.rope_deltas = torch.zeros(3, 1, dtype=torch.long, device=device)
            return first, step(model)

        assert_like_stock(tiny_models.qwen_with_vision(device), run)
        # The second step is sorted by the language model within, if the whole returns its deltas.
        assert rows.replaced(PADDING)["skipped in the backward pass"] >= 1
        if transformers.__version__.startswith("5.17."):
            assert rows.left(PADDING) == {"it returns more than its last hidden states": 1}
            assert rows.replaced(PADDING) == {"skipped in the backward pass": 2}

    def test_the_states_of_padding_can_be_normalised_before_they_are_masked(self, device):
        inputs, rows = padded(device, *RIGHT), Rows()
        mask = inputs["attention_mask"]

        def run(model):
            states = model.model(inputs["input_ids"], mask, use_cache=False).last_hidden_state
            (states / states.std(-1, keepdim=True) * mask[..., None])[..., 0].sum().backward()

        assert_like_stock(qwen(device), run)
        assert rows.replaced(PADDING) == SKIPPED

    @pytest.mark.parametrize(
        ("change", "reason"),
        [
            ({"use_cache": True}, "the call returns a cache, as it does without use_cache=False"),
            ({"labels": tiny_models.tokens(3, 13)}, "gradients reach it"),
            (padded("cpu", slice(3, 6)), "a sample has padding inside it"),
            ({"extra": torch.ones(5)}, "extra is not laid out by token"),
        ],
    )
    def test_calls_that_keep_their_padding(self, change, reason, device):
        inputs, rows = padded("cpu", *RIGHT) | change, Rows()
        inputs = torch.utils._pytree.tree_map_only(torch.Tensor, lambda x: x.to(device), inputs)
        assert_like_stock(qwen(device), loss_and_backward(**inputs))
        assert rows.left(PADDING) == {reason: 1}

    def test_a_hook_sees_the_batch_as_it_was_given(self, device):
        model, inputs, shapes = qwen(device), padded(device, *RIGHT), []
        model(**inputs)
        model.model.layers[1].register_forward_hook(lambda *call: shapes.append(call[2].shape))
        rows = Rows()
        model(**inputs)
        assert shapes == [(3, 13, 64)]
        assert rows.left(PADDING) == {"layers.1 has hooks": 1}

    def test_positions_that_are_counted_from_the_mask(self, device):
        model, rows = other("opt", device, ffn_dim=64, dropout=0.0), Rows()
        ours = loss_and_backward(**padded(device, slice(4), slice(7, None)))(model)
        with warpfit.disabled():
            assert_near(ours, model(**padded(device, slice(4), slice(7, None))).loss, 1e-5)
        reason = "it reads the attention mask itself"
        assert rows.left(PADDING) == {
            "its steps depend on the data" if tiny_models.IS_VERSION_4 else reason: 1
        }
