import copy

import pytest
import tiny_models
import torch
import transformers
from steps import Rows, assert_like_stock, assert_near, beside_stock, loss_and_backward
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.nn import functional

import warpfit
import warpfit.auto
from warpfit import _boundaries, _capture
from warpfit._ops import attention
from warpfit._patch.masks import BandMask

LENGTHS = [11, 1, 5, 3]
PACKING, PADDING = "packed samples", "padding"
DROPPED = {"dropped before the layers": 1}
BOUNDED = {"boundaries for every layer": 1}


pytestmark = pytest.mark.usefixtures("sdpa_masks")


def qwen(device, **overrides):
    return tiny_models.model("qwen3-4b", device, **overrides)


def other(model_type, device, **settings):
    sizes = {
        **{"vocab_size": tiny_models.VOCABULARY, "hidden_size": 32, "intermediate_size": 64},
        **{"num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 2},
        **{"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2},
    }
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **sizes | settings)
    return transformers.AutoModelForCausalLM.from_config(config).to(device).train()


def restarting(lengths, device):
    return torch.cat([torch.arange(length, device=device) for length in lengths])[None]


def offsets(lengths, device):
    return torch.tensor([0, *lengths], device=device).cumsum(0).int()


def gradients(model):
    return {name: p.grad for name, p in model.named_parameters() if p.grad is not None}


def assert_like_apart(model, ids, lengths, tolerance=1e-4, **described):
    """The labels are the tokens, so each sample would predict the next if the loss let it."""
    twin, samples = copy.deepcopy(model), ids.flatten()[None].split(lengths, 1)
    count = sum(lengths) - len(lengths)
    with warpfit.disabled():
        outputs = [twin(x, labels=x, num_items_in_batch=count, use_cache=False) for x in samples]
        expected = sum(output.loss for output in outputs)
        expected.backward()
    packed = model(ids, labels=ids, **described)
    packed.loss.backward()
    logits = torch.cat([output.logits for output in outputs], 1).view(packed.logits.shape)
    ours = packed.loss, packed.logits + 0, gradients(model)
    assert_near(ours, (expected, logits, gradients(twin)), tolerance)


def padded(device, *padding):
    ids = tiny_models.tokens(len(padding), 13, device)
    mask = torch.ones_like(ids)
    for row, columns in enumerate(padding):
        mask[row, columns] = 0
    is_scored = (mask != 0) & (mask.roll(1, 1) != 0)
    return {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(~is_scored, -100)}


RIGHT = slice(9, None), slice(0), slice(2, None)


class TestPacked:
    @pytest.mark.parametrize("family", tiny_models.FAMILIES)
    def test_each_family(self, family, device, sdpa_masks):
        ids, rows = tiny_models.tokens(1, sum(LENGTHS), device), Rows()
        model = tiny_models.model(family, device)
        assert_like_apart(model, ids, LENGTHS, position_ids=restarting(LENGTHS, device))
        assert rows.replaced(PACKING) == BOUNDED
        assert not sdpa_masks

    @pytest.mark.parametrize("how", ["offsets", "a full mask", "two rows", "collator"])
    def test_each_description(self, how, device, sdpa_masks):
        lengths = [7, 3, 4, 6]
        ids, positions = tiny_models.tokens(1, 20, device), restarting(lengths, device)
        if how == "offsets":
            described = {"cu_seq_lens_q": offsets(lengths, device)}
        elif how == "a full mask":
            described = {"position_ids": positions, "attention_mask": torch.ones_like(ids)}
        elif how == "two rows":
            ids, described = ids.view(2, 10), {"position_ids": positions.view(2, 10)}
        else:
            collate = transformers.DataCollatorWithFlattening(
                return_flash_attn_kwargs=True, return_seq_idx=True
            )
            batch = collate([{"input_ids": x} for x in ids[0].split(lengths)])
            described = transformers.BatchEncoding(batch).to(device)
            del described["input_ids"], described["labels"]
        assert_like_apart(qwen(device), ids, lengths, **described)
        assert not sdpa_masks

    @pytest.mark.parametrize("reentrant", [False, True])
    def test_a_recomputation_has_its_own_batchs_boundaries(self, reentrant, device):
        model, ids = qwen(device), tiny_models.tokens(1, 20, device)
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})

        def run(model):
            both = (restarting(lengths, device) for lengths in ([5, 15], [12, 8]))
            loss = sum(model(ids, position_ids=each).logits.square().mean() for each in both)
            loss.backward()
            return loss

        assert_like_stock(model, run)

    @pytest.mark.slow
    def test_eager_attention_gets_the_boundaries_in_its_mask(self, device):
        model, ids = qwen(device, attention="eager"), tiny_models.tokens(1, 20, device)
        assert_like_apart(model, ids, LENGTHS, cu_seq_lens_q=offsets(LENGTHS, device))

    @pytest.mark.parametrize("training", [False, True])
    def test_with_padding(self, training, device):
        model, ids = qwen(device).train(training), tiny_models.tokens(1, 12, device)
        positions = torch.tensor([[0, 1, 2, 3, 0, 1, 2, 3, 4, 0, 0, 0]], device=device)
        mask, rows = (torch.arange(12, device=device) < 9)[None], Rows()
        logits = model(ids, attention_mask=mask, position_ids=positions).logits
        apart = [model(part).logits for part in ids[:, :9].split([4, 5], 1)]
        assert_near(logits[:, :9], torch.cat(apart, 1), 1e-5)
        assert rows.replaced(PADDING) == (DROPPED if training else {})

    def test_a_mixture_of_experts(self, device):
        experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
        model, rows = other("qwen3_moe", device, **experts), Rows()
        ids = tiny_models.tokens(1, 20, device)
        assert_like_apart(model, ids, LENGTHS, position_ids=restarting(LENGTHS, device))
        assert rows.replaced(PACKING) == BOUNDED

    def test_a_body_that_is_given_the_labels_and_has_no_loss(self, device):
        vision = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
        config = transformers.Ovis2Config(
            text_config=other("qwen2", device).config,
            vision_config=vision | {"vocab_size": 32},
            vocab_size=tiny_models.VOCABULARY,
            hidden_size=32,
        )
        model, rows = transformers.Ovis2ForConditionalGeneration(config).to(device).train(), Rows()
        ids, positions = tiny_models.tokens(1, 20, device), restarting(LENGTHS, device)
        assert_like_apart(model, ids, LENGTHS, position_ids=positions, use_cache=False)
        assert_like_stock(model, loss_and_backward(**padded(device, *RIGHT)))
        assert rows.replaced(PADDING) == DROPPED

    def test_a_model_with_an_unknown_mixer_runs_once_for_each_sample(self, device):
        model, rows = other("lfm2", device, layer_types=["conv", "full_attention"]), Rows()
        ids = tiny_models.tokens(1, 20, device)
        assert_like_apart(model, ids, LENGTHS, position_ids=restarting(LENGTHS, device))
        assert rows.left(PACKING) == {"each runs on its own: it convolves over tokens": 1}

    def test_a_function_that_vouches_for_itself(self, device):
        class Sums(nn.Module):
            def forward(self, hidden_states, **keywords):
                if _boundaries.is_rehearsed(keywords):
                    return torch.empty_like(hidden_states), None
                if (boundaries := _boundaries.among(keywords)) is None:
                    return hidden_states.cumsum(1), None
                return boundaries.apart(lambda x: x.cumsum(1), hidden_states), None

        model, ids, rows = qwen(device), tiny_models.tokens(1, 20, device), Rows()
        model.model.layers[0].self_attn = Sums()
        assert_like_apart(model, ids, LENGTHS, position_ids=restarting(LENGTHS, device))
        assert rows.replaced(PACKING) == BOUNDED

    def test_an_encoders_positions_may_restart(self, device):
        model = other("bert", device, hidden_dropout_prob=0, attention_probs_dropout_prob=0).bert
        ids, positions = tiny_models.tokens(1, 20, device), restarting(LENGTHS, device)
        assert_like_stock(model, lambda model: model(ids, position_ids=positions)[0])

    def test_positions_that_only_jump_are_one_sample(self, device):
        ids, rows = tiny_models.tokens(1, 4, device), Rows()
        inputs = {"position_ids": torch.tensor([[0, 1, 7, 8]], device=device), "labels": ids}
        run = loss_and_backward(input_ids=ids, attention_mask=torch.ones_like(ids), **inputs)
        assert_like_stock(qwen(device), run)
        assert not rows.replaced(PACKING)

    @pytest.mark.parametrize("wrong", [[1, 20], [0, 21], [0, 9, 4, 20], [0]])
    def test_wrong_offsets(self, wrong, device):
        with pytest.raises(ValueError, match="cu_seq_lens_q must rise from 0 to the batch's 20"):
            qwen(device)(tiny_models.tokens(1, 20, device), cu_seq_lens_q=torch.tensor(wrong))

    @pytest.mark.parametrize("is_argument", [True, False])
    def test_a_graph_never_fixes_the_boundaries(self, is_argument, device, monkeypatch):
        model, ids = qwen(device), tiny_models.tokens(1, 20, device)
        positions = restarting(LENGTHS, device)
        with _capture.answering([ids, positions] if is_argument else [ids], {}):
            model(ids, position_ids=positions)
            monkeypatch.setattr(_capture, "capturing", lambda _: True)
            with pytest.raises(warpfit.Error, match="a graph would fix their boundaries"):
                model(ids, position_ids=positions)

    def test_a_graph_takes_positions_that_are_known_not_to_restart(self, device, monkeypatch):
        model, ids = qwen(device), tiny_models.tokens(1, 20, device)
        positions = restarting([20], device)
        with _capture.answering([ids, positions], {}):
            expected = model(ids, position_ids=positions).logits
            monkeypatch.setattr(_capture, "capturing", lambda _: True)
            assert_near(model(ids, position_ids=positions).logits, expected, 1e-6)

    @pytest.mark.slow
    def test_compiled_layers(self, device):
        model, ids = qwen(device), tiny_models.tokens(1, 20, device)
        expected = torch.cat([model(part).logits for part in ids.split(LENGTHS, 1)], 1)
        for layer in model.model.layers:
            layer.compile(backend="eager", fullgraph=True)
        assert_near(model(ids, position_ids=restarting(LENGTHS, device)).logits, expected, 1e-5)

    def test_the_mask_is_an_ordinary_mask_to_other_code(self):
        cpu = torch.device("cpu")
        mask = BandMask(1, 4, 2, cpu, _boundaries.Boundaries([3, 1], cpu)).detach()
        assert mask[0, 0].int().tolist() == [[1, 0, 0, 0], [1, 1, 0, 0], [0, 1, 1, 0], [0, 0, 0, 1]]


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


@pytest.mark.parametrize("window", [None, 8])
def test_the_variable_length_call_fits_pytorchs_schema(window):
    boundaries = _boundaries.Boundaries([33, 30, 3], torch.device("cpu"))
    with FakeTensorMode(allow_non_fake_inputs=True):
        query = torch.empty(2, 8, 33, 64, device="cuda", dtype=torch.bfloat16)
        key = torch.empty(2, 2, 33, 64, device="cuda", dtype=torch.bfloat16)
        boundaries.offsets = torch.empty(4, device="cuda", dtype=torch.int32)
        assert attention._flash(query, key, key, 0.1, window, boundaries).shape == (2, 33, 8, 64)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("width", "window", "kernel"),
    [
        (128, None, "variable-length flash attention"),
        (256, 100, "variable-length flash attention"),
        (512, None, "one call for each sample"),
    ],
)
def test_packed_attention_on_a_gpu(width, window, kernel):
    from test_attention import by_formula, operands, with_gradients

    boundaries = _boundaries.Boundaries([300, 1, 199, 65, 435], torch.device("cuda"))
    tensors, grad = operands(2, 8, 2, 500, width, "cuda", torch.bfloat16)

    def apart(*whole):
        def attend(*sample):
            return by_formula(*(x.transpose(1, 2) for x in sample), width**-0.5, window)

        return boundaries.apart(attend, *(x.transpose(1, 2) for x in whole))

    rows = Rows()
    settings = width**-0.5, window, boundaries
    ours = with_gradients(attention.packed_attention, tensors, grad, *settings)
    exact = with_gradients(apart, [x.double() for x in tensors], grad.double())
    assert_near(ours, exact, torch.finfo(torch.bfloat16).eps)
    assert kernel in rows.replaced("attention")
