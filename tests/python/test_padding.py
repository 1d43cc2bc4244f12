"""Padding is dropped only where no result can tell."""

import pytest
import tiny_models
import torch
import transformers
from batches import DROPPED, PADDING, RIGHT, other, padded, qwen
from steps import Rows, assert_like_stock, assert_near, beside_stock, loss_and_backward
from torch import nn
from torch.nn import functional

import warpfit
import warpfit.auto

pytestmark = pytest.mark.usefixtures("sdpa_masks")


class TestPadded:
    @pytest.mark.parametrize("family", tiny_models.FAMILIES)
    def test_each_family(self, family, device, sdpa_masks):
        rows = Rows()
        run = loss_and_backward(**padded(device, *RIGHT))
        assert_like_stock(tiny_models.model(family, device), run)
        assert rows.replaced(PADDING) == DROPPED
        assert not sdpa_masks

    def test_neither_the_layers_nor_the_head_multiply_padding(self, device):
        model, inputs = qwen(device), padded(device, *RIGHT)
        model(**inputs)
        with torch.profiler.profile(record_shapes=True) as profile:
            model(**inputs).loss.backward()
        products = [event for event in profile.events() if event.name == "aten::mm"]
        sizes = {size for event in products for shape in event.input_shapes for size in shape}
        assert 9 + 13 + 2 in sizes
        assert 3 * 13 not in sizes

    @pytest.mark.slow
    def test_on_both_sides_with_checkpointing_and_lora(self, device):
        peft = pytest.importorskip("peft")
        model, rows = qwen(device), Rows()
        model.gradient_checkpointing_enable()
        lora = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
        run = loss_and_backward(**padded(device, slice(4), slice(7, None)))
        assert_like_stock(peft.get_peft_model(model, lora), run)
        assert rows.replaced(PADDING) == DROPPED

    def test_outputs_have_the_batchs_shape(self, device):
        model, inputs, rows = qwen(device), padded(device, *RIGHT), Rows()
        is_real = inputs["attention_mask"].bool()

        def run(model):
            embedded = model.get_input_embeddings()(inputs["input_ids"])
            outputs = model(
                inputs_embeds=embedded, attention_mask=is_real, output_hidden_states=True
            )
            return [each[is_real] for each in (outputs.logits, *outputs.hidden_states)]

        assert_like_stock(model, run)
        assert rows.replaced(PADDING) == DROPPED

    def test_rotary_tables_that_depend_on_the_padded_length(self, device):
        model, rows = tiny_models.model("phi-4-mini", device), Rows()
        model.config.rope_parameters["original_max_position_embeddings"] = 10
        run = loss_and_backward(**padded(device, slice(9, None), slice(5, None)))
        assert_like_stock(model, run)
        assert rows.replaced(PADDING) == DROPPED

    def test_a_model_is_rehearsed_once(self, device):
        model, calls = qwen(device), []
        model.model.norm = Applies(lambda x: calls.append(x.is_meta) or x)
        for padding in (RIGHT, RIGHT[:2], RIGHT[1:]):
            model.enable_input_require_grads()  # One more hook, as after each of TRL's rollouts.
            model(**padded(device, *padding))
        assert sum(calls) == 1

    def test_router_logits_keep_the_padding_at_every_step(self, device):
        model, rows = other("mixtral", device, num_local_experts=4), Rows()
        step = loss_and_backward(**padded(device, *RIGHT), output_router_logits=True)
        assert_like_stock(model, lambda twin: [step(twin), step(twin)])
        assert rows.left(PADDING) == {"it returns more than a state for each token": 2}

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

        def run(model):
            torch.manual_seed(0)
            return loss_and_backward(**inputs)(model), model.get_input_embeddings().weight.grad

        (ours, _), (stock, _) = beside_stock(model, run)
        assert_near(ours, stock, 1e-4)

    @pytest.mark.parametrize("given", ["its pad token", "another token", "embeddings"])
    def test_a_classifier_that_would_pool_padding_keeps_it(self, given, device):
        config = tiny_models.config("qwen3-4b", pad_token_id=0)
        model = transformers.AutoModelForSequenceClassification.from_config(config).to(device)
        inputs, rows = padded(device, *RIGHT), Rows()
        mask = inputs["attention_mask"]
        ids = inputs["input_ids"].masked_fill(mask == 0, int(given == "another token"))

        def run(model):
            tokens = {"input_ids": ids}
            if given == "embeddings":
                tokens = {"inputs_embeds": model.get_input_embeddings()(ids)}
            logits = model.train()(**tokens, attention_mask=mask).logits
            logits.square().sum().backward()
            return logits

        assert_like_stock(model, run)
        assert rows.replaced(PADDING) == (DROPPED if given == "its pad token" else {})

    @pytest.mark.parametrize("is_training", [True, False])
    def test_a_loss_that_does_not_shift_its_labels(self, is_training, device):
        class Unshifted(transformers.Qwen3ForCausalLM):
            def forward(self, input_ids, attention_mask, labels=None):
                logits = super().forward(input_ids, attention_mask).logits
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
        assert rows.left(PADDING) == {"it returns more than a state for each token": 1}
        # At the second step, by the language model within.
        assert rows.replaced(PADDING) == {"dropped before the layers": 2}

    def test_the_states_of_padding_can_be_normalised_before_they_are_masked(self, device):
        inputs, rows = padded(device, *RIGHT), Rows()
        mask = inputs["attention_mask"]

        def run(model):
            states = model.model(inputs["input_ids"], mask).last_hidden_state
            (states / states.std(-1, keepdim=True) * mask[..., None])[..., 0].sum().backward()

        assert_like_stock(qwen(device), run)
        assert rows.replaced(PADDING) == DROPPED

    def test_the_default_cache_says_why_it_is_empty(self, device):
        cache = qwen(device)(**padded(device, *RIGHT)).past_key_values
        with pytest.raises(AttributeError, match="use_cache=True"):
            cache.get_seq_length()

    @pytest.mark.parametrize(
        ("change", "reason"),
        [
            ({"use_cache": True}, "the caller asks for a cache"),
            ({"labels": tiny_models.tokens(3, 13)}, "the loss may read padded positions"),
            (padded("cpu", slice(3, 6)), "a sample has padding inside it"),
            ({"extra": torch.ones(5)}, "extra is not laid out by token"),
        ],
    )
    def test_calls_that_keep_their_padding(self, change, reason, device):
        inputs, rows = transformers.BatchEncoding(padded("cpu", *RIGHT) | change), Rows()
        assert_like_stock(qwen(device), loss_and_backward(**inputs.to(device)))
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
        assert "the model numbers its tokens in a way of its own" in rows.left(PADDING)


class Applies(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x: x.cumsum(1), "its cumsum runs along tokens"),
        (lambda x: x - x.mean(), "its mean runs along tokens"),
        (lambda x: x.roll(1, 1), "its roll runs along tokens"),
        (lambda x: x + x[:, :1], "its slice runs along tokens"),
        (lambda x: x @ (x.mT @ x), "its bmm runs along tokens"),
        (lambda x: (x @ x.mT) @ x, "its bmm pairs tokens"),
        (
            lambda x: functional.layer_norm(x, x.shape[1:]),
            "its native_layer_norm runs along tokens",
        ),
        (lambda x: functional.pad(x, (0, 0, 1, -1)), "its constant_pad_nd may mix tokens"),
        (lambda x: x + 0 * x.mT.reshape(x.shape), "its _unsafe_view may mix tokens"),
        (lambda x: x * (x.data_ptr() > 0), "it launches kernels of its own"),
        (lambda x: x if x[..., 0].isnan().any() else -x, "its steps depend on the data"),
        (
            lambda x: x * torch.arange(x.shape[1], device=x.device)[:, None],
            "it numbers tokens by their place in the row",
        ),
        (lambda x: x.softmax(-1).flip(2).unflatten(2, (2, -1)).cumsum(2).flatten(2), None),
    ],
)
def test_the_rehearsal_finds_what_mixes_tokens(function, reason, device):
    model, rows = qwen(device), Rows()
    model.model.norm = Applies(function)
    assert_like_stock(model, loss_and_backward(**padded(device, *RIGHT, slice(0))), 1e-3)
    assert rows.left(PADDING) == ({reason: 1} if reason else {})
