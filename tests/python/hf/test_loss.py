import copy
import inspect
import math
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import tiny_models
import torch
import transformers
from steps import (
    TWO_KINDS_OF_LAYER,
    Rows,
    assert_like_stock,
    assert_near,
    beside_stock,
    loss_and_backward,
)

import warpfit
import warpfit.auto
from warpfit._hf import logits_memory

LOSS, HEAD = "language-model loss", "language-model head"
HIDDEN = 64
CHUNKED = "head and cross_entropy, in chunks"


@pytest.fixture
def model(device):
    return tiny_models.model("llama-3.1-8b", device)


@pytest.fixture
def batch(device):
    ids = tiny_models.tokens(device=device)
    labels = ids.clone()
    labels[:, 1::4] = -100
    return {"input_ids": ids, "labels": labels}


@pytest.fixture
def scarce_memory(monkeypatch):
    monkeypatch.setattr(logits_memory, "SMALL_BYTES", 0)
    monkeypatch.setattr(logits_memory, "_ROWS_MULTIPLE", 8)
    monkeypatch.setattr(logits_memory, "free_bytes", lambda _: 1)


@pytest.fixture(params=["cross_entropy", CHUNKED], ids=["whole", "chunked"])
def route(request):
    if request.param == CHUNKED:
        request.getfixturevalue("scarce_memory")
    return request.param


def ops_of(work):
    """The names of PyTorch's ops, and the dtypes and row counts of the logits that they take."""
    with torch.autograd.profiler.profile(record_shapes=True) as profile:
        work()
    events = profile.kineto_results.events()
    return {event.name() for event in events}, {
        (dtype, math.prod(shape[:-1]))
        for event in events
        if event.name() in ("aten::mm", "aten::_to_copy", "aten::_log_softmax")
        for shape, dtype in zip(event.shapes(), event.dtypes(), strict=True)
        if shape[-1:] == [tiny_models.VOCABULARY] and shape[0] != HIDDEN
    }


def small(model_type, device, **settings):
    sizes = {"hidden_size": 32, "intermediate_size": 48, "vocab_size": tiny_models.VOCABULARY}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "num_hidden_layers": 1}
    config = transformers.AutoConfig.for_model(model_type, **sizes, **heads, **settings)
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(config).to(device)


@pytest.mark.parametrize("family", tiny_models.FAMILIES)
def test_the_loss_is_a_kernel(family, route, device, batch):
    rows = Rows()
    assert_like_stock(tiny_models.model(family, device), loss_and_backward(**batch), 1e-3)
    assert rows.replaced(LOSS) == {route: 1}


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("cohere", {"logit_scale": 7.0, "eos_token_id": 2}),
        ("granite", {"logits_scaling": 0.1}),
        ("gemma2", {"final_logit_softcapping": 0.2, "head_dim": 16}),
        ("phi", {}),  # Its head has a bias.
    ],
)
def test_a_scale_soft_cap_or_bias_is_reproduced(model_type, settings, route, device, batch):
    rows = Rows()
    model = small(model_type, device, **settings)
    model.model.requires_grad_(False).embed_tokens.requires_grad_()
    assert_like_stock(model, loss_and_backward(**batch))
    assert rows.replaced(LOSS) == {route: 1}


class Meddling(transformers.LlamaForCausalLM):
    def forward(self, input_ids, labels):
        logits = self.change(self.lm_head(self.model(input_ids)[0]))
        loss = self.loss_function(logits, labels, self.config.vocab_size)
        return transformers.modeling_outputs.CausalLMOutput(loss, logits)


@pytest.mark.parametrize(
    "change",
    [
        lambda logits: logits.clamp(max=0.1),
        lambda logits: logits.mul_(3),
        lambda logits: logits * 3 * 2,
        lambda logits: torch.tanh(logits / 0.1) * 0.3,
        lambda logits: logits * -2,
        lambda logits: (logits[..., :9].zero_(), logits)[1],
        lambda logits: logits.bfloat16().float(),
    ],
)
def test_other_arithmetic_on_the_logits_is_not_fused(change, scarce_memory, device, batch):
    model, rows = Meddling(tiny_models.config("llama-3.1-8b")).to(device), Rows()
    model.change = change
    assert_like_stock(model, loss_and_backward(**batch), 1e-3)
    assert rows.replaced(LOSS) == {"cross_entropy": 1}
    assert rows.left(HEAD)


def test_a_conditional_generation_class(route, device, batch):
    text = tiny_models.config("gemma-4-e4b", **TWO_KINDS_OF_LAYER)
    config = transformers.Gemma4Config(text_config=text, vision_config=None, audio_config=None)
    model, rows = transformers.AutoModelForCausalLM.from_config(config).to(device), Rows()
    assert type(model).__name__ == "Gemma4ForConditionalGeneration"
    assert_like_stock(model, loss_and_backward(**batch), 1e-3)
    assert rows.replaced(LOSS) == {route: 1}
    assert not rows.left("attention")


def test_there_is_no_fp32_copy_and_no_read_back(model, batch):
    model.bfloat16()
    loss_and_backward(**batch)(model)
    names, logits = ops_of(lambda: loss_and_backward(**batch)(model))
    assert logits == {("c10::BFloat16", 26)}
    assert "aten::_log_softmax" not in names
    assert "aten::item" not in names or model.device.type == "cpu"


def test_logits_that_strain_memory_are_never_stored_whole(model, batch, scarce_memory):
    rows = Rows()
    assert_like_stock(model, loss_and_backward(**batch))
    assert rows.replaced(LOSS) == {CHUNKED: 1}
    _, logits = ops_of(lambda: loss_and_backward(**batch)(model))
    assert max(count for _, count in logits) == 8
    with torch.no_grad():
        assert_like_stock(model, lambda twin: twin(**batch).loss)
    assert rows.replaced(LOSS) == {CHUNKED: 3}


@pytest.mark.parametrize(
    ("family", "dtype"), [("llama-3.1-8b", torch.bfloat16), ("gemma-4-e4b", torch.float32)], ids=str
)
def test_logits_are_there_after_the_loss(family, dtype, route, device, batch):
    model = tiny_models.model(family, device, dtype)
    outputs = model(**batch)
    outputs.loss.backward()
    expected = model(batch["input_ids"]).logits
    assert outputs.logits.dtype == dtype
    assert torch.equal(outputs.logits, expected)
    assert torch.equal(pickle.loads(pickle.dumps(outputs.logits.detach())), expected)
    assert outputs.logits.tolist() == expected.tolist()


@pytest.mark.parametrize("update", ["fused AdamW", "through .data"])
def test_logits_never_come_from_new_weights(update, route, model, device):
    ids = tiny_models.tokens(device=device)
    expected = model(ids).logits
    outputs = model(ids, labels=ids)
    outputs.loss.backward()
    if update == "fused AdamW":
        torch.optim.AdamW(model.parameters(), lr=1.0, fused=True).step()
    else:
        model.lm_head.weight.data.add_(1)
    assert torch.equal(outputs.logits, expected)


@pytest.mark.parametrize(
    "observer",
    [
        "weight",
        "edit",
        "hook",
        "retain_grad",
        "grad",
        "create_graph",
        "edit and create_graph",
        "batched",
    ],
)
def test_what_is_done_with_the_logits_gives_stocks_results(observer, route, device, batch):
    def run(model):
        outputs = model(**batch)
        loss, logits, weight = outputs.loss, outputs.logits, model.lm_head.weight
        if observer == "weight":
            kept = logits.detach().clone()
            with torch.no_grad():
                weight.zero_()
            return kept, logits
        if observer == "grad":
            return torch.autograd.grad(loss, (logits, weight))
        if observer.endswith("create_graph"):
            if observer.startswith("edit"):
                logits.detach().mul_(2)
            (slope,) = torch.autograd.grad(loss, weight, create_graph=True)
            return torch.autograd.grad(slope.square().sum(), weight)
        if observer == "batched":
            return torch.autograd.grad(loss, weight, loss.new_tensor([1, 2]), is_grads_batched=True)
        if observer == "edit":
            logits.detach().mul_(2)
        elif observer == "hook":
            logits.register_hook(lambda grad: grad * torch.arange(13, device=device)[:, None])
        else:
            logits.retain_grad()
        (2 * loss).backward()
        return logits, logits.grad if observer == "retain_grad" else None

    rows = Rows()
    settings = {"final_logit_softcapping": 0.2, "head_dim": 16, "tie_word_embeddings": False}
    model = small("gemma2", device, **settings)
    model.model.requires_grad_("create_graph" not in observer)  # SDPA has no second derivative.
    assert_like_stock(model, run)
    assert rows.replaced(LOSS) == {route: 1}


def test_a_soft_cap_does_not_make_the_gradient_whole(device, batch, scarce_memory):
    model = small("gemma2", device, final_logit_softcapping=0.2, head_dim=16)
    with torch.autograd.profiler.profile(record_shapes=True) as profile:
        loss_and_backward(**batch)(model)
    products = [event.shapes() for event in profile.kineto_results.events() if "mm" in event.name()]
    assert not [
        each for each in products if [26, 32] in each and [32, tiny_models.VOCABULARY] in each
    ]
    assert [each for each in products if [8, 32] in each and [32, tiny_models.VOCABULARY] in each]


@pytest.mark.parametrize("label", [-1, tiny_models.VOCABULARY])
def test_a_label_outside_the_vocabulary_gets_stocks_error(label, route):
    model, ids = tiny_models.model("llama-3.1-8b"), tiny_models.tokens()
    with pytest.raises(IndexError, match=f"Target {label} is out of bounds"):
        model(ids, labels=torch.full_like(ids, label))


@pytest.mark.gpu
def test_a_label_outside_the_vocabulary_stops_a_gpu_as_in_stock():
    job = (
        "import tiny_models, warpfit.auto; ids = tiny_models.tokens(device='cuda');"
        "print(tiny_models.model('qwen3-4b', 'cuda')(ids, labels=-ids).loss.item())"
    )
    here = Path(__file__).parents[1]
    done = subprocess.run([sys.executable, "-c", job], cwd=here, capture_output=True, text=True)
    assert (done.stdout, "device-side assert" in done.stderr) == ("", True), done.stderr


def test_another_thread_gets_ordinary_logits_meanwhile(model, batch, scarce_memory):
    seen, hidden = [], torch.randn(2, 13, HIDDEN, device=model.device)

    def meanwhile(*_):
        with ThreadPoolExecutor(1) as pool:
            seen.append(type(pool.submit(model.lm_head, hidden).result()))

    model.model.register_forward_hook(meanwhile)
    assert type(model(**batch).logits) is not torch.Tensor
    assert seen == [torch.Tensor]


def test_logits_can_feed_a_second_loss_and_a_second_backward(route, device, batch):
    def run(model):
        outputs = model(**batch)
        total = 3 * outputs.loss + outputs.logits.square().mean()
        total.backward(retain_graph=True)
        total.backward()
        return total.detach()

    assert_like_stock(tiny_models.model("gemma-4-e4b", device), run, 1e-3)


@pytest.mark.parametrize("wrap", [int, torch.tensor])
def test_accumulation_with_unequal_token_counts_equals_one_batch(wrap, route, model, batch):
    batch["labels"][0, :8] = -100
    count = wrap(int((batch["labels"][:, 1:] != -100).sum()))
    _, whole = beside_stock(model, loss_and_backward(**batch))
    losses = [
        loss_and_backward(input_ids=ids[None], labels=labels[None], num_items_in_batch=count)(model)
        for ids, labels in zip(*batch.values(), strict=True)
    ]
    assert_near((sum(losses), {n: p.grad for n, p in model.named_parameters()}), whole, 1e-4)


def test_all_labels_ignored(route, model, batch):
    batch["labels"].fill_(-100)
    assert model(**batch).loss.isnan()
    assert model(**batch, num_items_in_batch=5).loss == 0


def test_shifted_labels_another_ignore_index_and_an_unknown_keyword(model, batch):
    shifted = batch["input_ids"].roll(3, 1)
    options = {"shift_labels": shifted, "ignore_index": int(shifted[0, 0]), "from_the_future": 1}
    assert_like_stock(model, loss_and_backward(**batch, **options))


def test_labels_of_the_wrong_length_get_stocks_error(route, model, batch):
    with pytest.raises(ValueError, match="batch_size"):
        model(batch["input_ids"], labels=batch["labels"][:, 1:])
    assert "forward" not in vars(model.lm_head)


def test_a_hook_on_the_head_fires_and_counts(scarce_memory, model, batch):
    model.lm_head.register_forward_hook(lambda _module, _args, logits: logits.square())
    rows = Rows()
    assert_like_stock(model, loss_and_backward(**batch))
    assert rows.left(HEAD) == {"it has hooks": 1}
    assert rows.replaced(LOSS) == {"cross_entropy": 1}


def test_lora_on_the_head_trains(model, batch):
    import peft

    adapted = peft.get_peft_model(model, peft.LoraConfig(target_modules=["lm_head"]))
    assert_like_stock(adapted, loss_and_backward(**batch))
    loss_and_backward(**batch)(adapted)
    assert model.lm_head.lora_B["default"].weight.grad.any()


def test_a_custom_loss_function_gets_real_logits(scarce_memory, model, batch):
    model.loss_function = lambda logits, **_: logits.square().mean()
    rows = Rows()
    assert_like_stock(model, loss_and_backward(**batch))
    assert rows.left(HEAD) == {"the model has another loss function": 1}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_autocast_keeps_stocks_dtypes(dtype, route, model, batch, device):
    def run(model):
        with torch.autocast(torch.device(device).type, dtype):
            outputs = model(**batch)
        (outputs.loss * 1024).backward()
        return outputs.loss.detach(), outputs.logits.detach()

    rows = Rows()
    assert_like_stock(model, run, 4 * torch.finfo(dtype).eps)
    assert rows.replaced(LOSS) == {route: 1}


def test_under_torch_compile(device, batch):
    def run(model):
        compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
        return loss_and_backward(**batch, use_cache=False)(compiled)

    model = tiny_models.model("mistral-7b", device, sliding_window=5, num_hidden_layers=1)
    with warpfit.disabled():
        twin = copy.deepcopy(model)
        expected = loss_and_backward(**batch)(twin)
    assert_near(run(model), expected, 1e-5)
    assert_near(model.lm_head.weight.grad, twin.lm_head.weight.grad, 1e-4)


def test_the_model_still_pickles_and_keeps_its_signature(model, batch):
    loss = model(**batch).loss
    assert {"labels", "kwargs"} <= inspect.signature(model.forward).parameters.keys()
    assert pickle.loads(pickle.dumps(model))(**batch).loss == loss


@pytest.mark.usefixtures("scarce_memory")
def test_autocast_leaves_a_head_in_float64(model, batch, device):
    with torch.autocast(device.type, torch.bfloat16):
        assert model.double()(**batch).logits.dtype == torch.float64


def test_a_frozen_head_is_chunked_until_someone_reads_its_logits(model, device, monkeypatch):
    monkeypatch.setattr(logits_memory, "SMALL_BYTES", 0)
    monkeypatch.setattr(logits_memory, "_ROWS_MULTIPLE", 8)
    model.lm_head.requires_grad_(False)
    ids, rows = tiny_models.tokens(length=HIDDEN, device=device), Rows()

    def run(twin):
        outputs = [twin(ids, labels=ids) for _ in range(2)]
        logits = outputs[1].logits + 0
        (outputs[0].loss + twin(ids, labels=ids).loss).backward()
        return logits

    assert_like_stock(model, run, 1e-3)
    assert rows.replaced(LOSS) == {CHUNKED: 2, "cross_entropy": 1}


class TestAFrozenHeadsCopyOnTheHost:
    @pytest.fixture(autouse=True)
    def _frozen(self, model, scarce_memory, monkeypatch):
        monkeypatch.setattr(logits_memory, "_weighs_much", lambda _: True)
        model.lm_head.requires_grad_(False)

    def test_deferred_logits_hold_no_other(self, model, batch):
        for _ in range(2):
            outputs = model(**batch)
            assert outputs.logits.recipe.source.tensors[1].is_set_to(model.lm_head.weight)
        assert_like_stock(model, loss_and_backward(**batch))

    @pytest.mark.parametrize(
        "change",
        [
            lambda x: x[3, 5].add_(1),
            lambda x: x[:, 1::2].neg_(),
            lambda x: x.copy_(x.roll(1, 0)),
            lambda x: x.copy_(x.roll(4, 1)),
        ],
    )
    def test_logits_that_are_read_after_a_change_have_the_weight_of_their_call(
        self, change, model, batch
    ):
        def run(twin):
            outputs = []
            for _ in range(3):
                outputs.append(twin(**batch))
                change(twin.lm_head.weight.data)
            return [(each.loss.detach(), each.logits.detach() + 0) for each in outputs]

        rows = Rows()
        assert_like_stock(model, run)
        assert rows.replaced("a frozen head's copy") == {"one on the host": 1}

    def test_a_replica_of_data_parallel_makes_none(self, model):
        replica = model.lm_head._replicate_for_data_parallel()
        assert logits_memory.mirror_of(model.lm_head.weight, replica) is None
        assert logits_memory.mirror_of(model.lm_head.weight, model.lm_head) is not None

    def test_logits_outlive_the_weights_storage(self, model, batch):
        with warpfit.disabled():
            expected = model(**batch).logits
        outputs = model(**batch)
        model.lm_head.weight.untyped_storage().resize_(0)
        assert_near(outputs.logits + 0, expected, 1e-5)
