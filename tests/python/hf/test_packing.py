"""Packed samples must not see each other."""

import copy

import pytest
import tiny_models
import torch
import transformers
from batches import PADDING, RIGHT, SKIPPED, gradients, other, padded, qwen, restarting
from steps import Rows, assert_like_stock, assert_near, loss_and_backward
from torch import nn
from torch._subclasses import FakeTensorMode

import warpfit
import warpfit.auto
from warpfit._compat import capture
from warpfit._hf.masks import BandMask
from warpfit._ops import attention
from warpfit._ops import boundaries as _boundaries

LENGTHS = [11, 1, 5, 3]
PACKING = "packed samples"
BOUNDED = {"boundaries for every layer": 1}
CONVOLVES = "it holds a convolution" if tiny_models.IS_VERSION_4 else "it convolves over tokens"

pytestmark = pytest.mark.usefixtures("sdpa_masks")


def offsets(lengths, device):
    return torch.tensor([0, *lengths], device=device).cumsum(0).int()


def assert_like_apart(model, ids, lengths, tolerance=1e-4, **described):
    """The labels are the tokens, so each sample would predict the next if the loss let it."""
    twin, samples = copy.deepcopy(model), ids.flatten()[None].split(lengths, 1)
    count = sum(lengths) - len(lengths)
    with warpfit.disabled():
        outputs = [twin(x, labels=x, num_items_in_batch=count, use_cache=False) for x in samples]
        expected = sum(output.loss for output in outputs)
        expected.backward()
    packed = model(ids, **{"labels": ids} | described)
    packed.loss.backward()
    logits = torch.cat([output.logits for output in outputs], 1).view(packed.logits.shape)
    ours = packed.loss, packed.logits + 0, gradients(model)
    assert_near(ours, (expected, logits, gradients(twin)), tolerance)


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
            described["labels"] = ids.masked_fill(positions == 0, -100)
        elif how == "two rows":
            ids, described = ids.view(2, 10), {"position_ids": positions.view(2, 10)}
        else:
            collate = transformers.DataCollatorWithFlattening(
                return_flash_attn_kwargs=True, return_seq_idx=True
            )
            batch = collate([{"input_ids": x.tolist()} for x in ids[0].split(lengths)])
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
        mask, labels = (torch.arange(12, device=device) < 9)[None], ids.where(positions > 0, -100)
        logits = model(ids, attention_mask=mask, position_ids=positions, labels=labels).logits
        apart = [model(part).logits for part in ids[:, :9].split([4, 5], 1)]
        assert_near(logits[:, :9], torch.cat(apart, 1), 1e-5)

    def test_a_mixture_of_experts(self, device):
        experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
        model, rows = other("qwen3_moe", device, **experts), Rows()
        ids = tiny_models.tokens(1, 20, device)
        assert_like_apart(model, ids, LENGTHS, position_ids=restarting(LENGTHS, device))
        # A dry run cannot follow version 4's loop over experts, so each sample runs on its own.
        assert rows.replaced(PACKING) == ({} if tiny_models.IS_VERSION_4 else BOUNDED)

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
        assert rows.replaced(PADDING) == SKIPPED

    def test_a_model_with_an_unknown_mixer_runs_once_for_each_sample(self, device):
        model, rows = other("lfm2", device, layer_types=["conv", "full_attention"]), Rows()
        ids = tiny_models.tokens(1, 20, device)
        assert_like_apart(model, ids, LENGTHS, position_ids=restarting(LENGTHS, device))
        assert rows.left(PACKING) == {f"each runs on its own: {CONVOLVES}": 1}

    def test_a_function_that_vouches_for_itself(self, device):
        class Sums(nn.Module):
            def forward(self, hidden_states, **keywords):
                if _boundaries.is_dry_run(keywords):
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

    @pytest.mark.parametrize("use_cache", [False, True])
    @pytest.mark.parametrize("has_mask", [False, True])
    @pytest.mark.parametrize(
        "positions", [[0, 1, 7, 8, 9], [3, 4, 3, 4, 5], [4, 5, 2, 3, 0], [0, 1, 2, 2, 3]], ids=str
    )
    def test_positions_that_are_no_packing(self, positions, has_mask, use_cache, device):
        ids = tiny_models.tokens(1, 5, device)
        inputs = {"position_ids": torch.tensor([positions], device=device), "use_cache": use_cache}
        inputs["attention_mask"] = torch.ones_like(ids) if has_mask else None
        assert_like_stock(qwen(device), loss_and_backward(input_ids=ids, labels=ids, **inputs))

    def test_runs_that_come_with_a_mask_and_are_all_scored_are_one_sample(self, device):
        ids, rows = tiny_models.tokens(1, 9, device), Rows()
        inputs = {
            "position_ids": restarting([3, 6], device),
            "attention_mask": torch.ones_like(ids),
        }
        assert_like_stock(qwen(device), loss_and_backward(input_ids=ids, labels=ids, **inputs))
        assert not rows.replaced(PACKING)

    def test_the_default_cache_holds_every_sample(self, device):
        model, ids = qwen(device), tiny_models.tokens(1, 9, device)
        keys = model(ids, position_ids=restarting([3, 6], device)).past_key_values.layers[1].keys
        with warpfit.disabled():
            apart = [model(x).past_key_values.layers[1].keys for x in ids.split([3, 6], 1)]
        assert_near(keys, torch.cat(apart, 2), 1e-5)

    @pytest.mark.parametrize("model_type", ["bloom", "mamba", "mpt"])
    def test_a_model_that_takes_no_positions(self, model_type, device):
        model, ids = other(model_type, device), tiny_models.tokens(1, 20, device)
        batch = warpfit.pack.Collator()([{"input_ids": x} for x in ids[0].cpu().split(LENGTHS)])
        try:
            logits = model(**{name: each.to(device) for name, each in batch.items()}).logits
        except (TypeError, ValueError):
            pytest.skip("this release refuses position_ids, as stock")
        with warpfit.disabled():
            assert_near(
                logits, torch.cat([model(x).logits for x in ids.split(LENGTHS, 1)], 1), 1e-4
            )

    @pytest.mark.parametrize("model_type", ["qwen3", "lfm2", "bloom"])
    def test_a_model_that_is_compiled_as_a_whole(self, model_type, device):
        settings = {"layer_types": ["conv", "full_attention"]} if model_type == "lfm2" else {}
        model, ids = other(model_type, device, **settings), tiny_models.tokens(1, 20, device)
        batch = warpfit.pack.Collator()([{"input_ids": x} for x in ids[0].cpu().split(LENGTHS)])
        batch = {name: each.to(device) for name, each in batch.items()}
        try:
            expected = model(**batch).logits
        except (TypeError, ValueError):
            pytest.skip("this release refuses position_ids, as stock")
        assert_near(torch.compile(model, backend="eager")(**batch).logits, expected, 1e-6)

    def test_a_cache_of_the_callers_refuses_a_row_from_pack(self, device):
        model, ids = qwen(device), tiny_models.tokens(1, 20, device)
        warpfit.pack.Collator()

        def call(lengths):
            cache = transformers.DynamicCache()
            return model(ids, position_ids=restarting(lengths, device), past_key_values=cache)

        assert call([20]).past_key_values.get_seq_length() == 20
        with pytest.raises(warpfit.Error, match="apart in a cache that it is given"):
            call(LENGTHS)

    def test_a_capture_of_the_callers_refuses_a_row_from_pack(self, device, monkeypatch):
        model, ids = qwen(device), tiny_models.tokens(1, 20, device)
        warpfit.pack.Collator()
        monkeypatch.setattr(capture, "capturing", lambda _: True)
        with pytest.raises(warpfit.Error, match="a graph would fix their boundaries"):
            model(ids, position_ids=restarting(LENGTHS, device))

    def test_a_sharded_model_that_would_leak_refuses(self, device):
        model = other("lfm2", device, layer_types=["conv", "full_attention"])
        model.model.layers[0]._is_fsdp_managed_module = True
        with pytest.raises(warpfit.Error, match=f"keep packed samples apart, as {CONVOLVES}"):
            model(tiny_models.tokens(1, 20, device), position_ids=restarting(LENGTHS, device))

    @pytest.mark.parametrize("wrong", [[1, 20], [0, 21], [0, 9, 4, 20], [0]])
    def test_wrong_offsets(self, wrong, device):
        with pytest.raises(ValueError, match="cu_seq_lens_q must rise from 0 to the batch's 20"):
            qwen(device)(tiny_models.tokens(1, 20, device), cu_seq_lens_q=torch.tensor(wrong))

    @pytest.mark.parametrize("is_argument", [True, False])
    def test_a_graph_never_fixes_the_boundaries(self, is_argument, device, monkeypatch):
        model, ids = qwen(device), tiny_models.tokens(1, 20, device)
        positions = restarting(LENGTHS, device)
        with capture.answering([ids, positions] if is_argument else [ids], {}):
            model(ids, position_ids=positions)
            monkeypatch.setattr(capture, "capturing", lambda _: True)
            with pytest.raises(warpfit.Error, match="a graph would fix their boundaries"):
                model(ids, position_ids=positions)

    def test_a_graph_takes_positions_that_are_known_not_to_restart(self, device, monkeypatch):
        model, ids = qwen(device), tiny_models.tokens(1, 20, device)
        positions = restarting([20], device)
        with capture.answering([ids, positions], {}):
            expected = model(ids, position_ids=positions).logits
            monkeypatch.setattr(capture, "capturing", lambda _: True)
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


def test_a_mask_stays_a_description_on_another_device():
    cpu = torch.device("cpu")
    moved = BandMask(1, 4, 2, cpu, _boundaries.Boundaries([3, 1], cpu)).to("meta")
    assert (type(moved), moved.device.type, moved.window) == (BandMask, "meta", 2)
