import itertools
import math
import random
import re
import runpy
import statistics
import sys
from pathlib import Path

import pytest
import test_hybrid_models
import tiny_models
import torch
import transformers
from manual import shell, snippet
from steps import Rows, assert_near
from torch.utils.data import DataLoader
from trainers import tokenizer

import warpfit
import warpfit.auto
from warpfit.pack import Collator, Dataset, Sampler

EXAMPLE = Path(__file__).parents[3] / "examples" / "finetune_packed.py"


def log_normal(count, median=1500, seed=0):
    chance = random.Random(seed)
    return [math.ceil(chance.lognormvariate(math.log(median), 0.9)) for _ in range(count)]


def samples(lengths):
    return [
        {"input_ids": tiny_models.tokens(1, n, seed=i)[0].tolist()} for i, n in enumerate(lengths)
    ]


@pytest.mark.parametrize(("count", "median"), [(300, 1500), (5000, 1500), (5000, 150)])
def test_rows_are_full(count, median):
    lengths = [min(length, 8192) for length in log_normal(count, median)]
    sizes = [sum(lengths[i] for i in row) for row in Sampler(lengths, 8192)]
    assert max(sizes) <= 8192
    assert statistics.mean(sizes) > 0.98 * 8192


@pytest.mark.parametrize("world_size", [1, 2, 7])
def test_each_epoch_uses_each_sample_once_in_equal_steps(world_size):
    lengths = log_normal(200)
    ranks = [
        Sampler(lengths, 8192, truncate=True, rank=rank, world_size=world_size)
        for rank in range(world_size)
    ]
    for _ in range(5):
        epoch = [list(sampler) for sampler in ranks]
        assert {len(rows) for rows in epoch} == {len(ranks[0])}
        rows = list(itertools.chain(*epoch))
        assert all(0 < sum(min(lengths[i], 8192) for i in row) <= 8192 for row in rows)
        assert sorted(itertools.chain(*rows)) == list(range(200))


def test_the_order_is_random_and_repeatable():
    lengths = sorted(log_normal(3000, 100))
    sampler = Sampler(lengths, 4096)
    first, second = list(sampler), list(sampler)
    assert not {frozenset(row) for row in first} & {frozenset(row) for row in second}
    order = list(itertools.chain(*first))
    assert abs(statistics.correlation(order, range(3000))) < 0.15
    sampler.set_epoch(1)
    assert list(sampler) == second
    assert list(Sampler(lengths, 4096)) == first != list(Sampler(lengths, 4096, seed=1))


def test_ranks_come_from_torchrun(monkeypatch):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert list(Sampler([3] * 9, 6)) == list(Sampler([3] * 9, 6, rank=1, world_size=2))
    assert len(Dataset(samples([3] * 9), 6)) == 6


def test_the_collator():
    tokens = torch.tensor([5, 6, 7, 8])
    padded = {"input_ids": [0, 3, 4], "labels": [-100, 3, 9], "attention_mask": [0, 1, 1]}
    batch = Collator(3, truncate=True)([{"input_ids": tokens, "text": "unused"}, padded])
    assert {name: row.tolist() for name, row in batch.items()} == {
        "input_ids": [[5, 6, 7, 3, 4]],
        "labels": [[-100, 6, 7, -100, 9]],
        "position_ids": [[0, 1, 2, 0, 1]],
    }
    assert tokens.tolist() == [5, 6, 7, 8]
    twice = Collator()([{name: row[0] for name, row in batch.items()}] * 2)
    assert twice["position_ids"].tolist() == [[0, 1, 2, 0, 1] * 2]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Sampler([4, 9], 8), "sample 1 has 9 tokens, more than the budget of 8"),
        (lambda: Collator(2)(samples([3])), "sample 0 has 3 tokens, more than the budget of 2"),
        (lambda: Sampler([4, 0], 8), "sample 1 has no tokens"),
        (lambda: Sampler([4], 0, truncate=True), "the budget is 0"),
        (lambda: Sampler([4], 8, rank=2, world_size=2), "rank 2 is not one of 2"),
        (lambda: Sampler([8] * 3, 8, rank=0, world_size=2), "cannot give 2 ranks the same number"),
        (lambda: Collator()([{"input_ids": [1, 2], "labels": [1]}]), "2 tokens but 1 labels"),
        (lambda: Collator(truncate=True), "needs a budget"),
        (lambda: Dataset(samples([2]), 8, lengths=[2, 2]), "2 lengths for 1 samples"),
        (lambda: Dataset([{"text": "a"}], 8), "sample 0 has no input_ids"),
        (lambda: Collator()([[1, 2]]), "sample 0 has no input_ids"),
        (lambda: Sampler(samples([2]), 8), "the length of sample 0 is a dict"),
        (lambda: Collator(tokenizer()), "the budget is a .*, but must be a number"),
    ],
)
def test_bad_input(make, message):
    with pytest.raises(ValueError, match=message):
        make()


@pytest.mark.parametrize("name", ["completion_mask", "assistant_masks"])
def test_only_a_marked_reply_is_scored(name):
    row = Collator()([{"input_ids": [5, 6, 7], name: [0, 0, 1]}, {"input_ids": [8, 9]}])
    assert row["labels"].tolist() == [[-100, -100, 7, -100, 9]]
    assert name not in row


def test_a_collator_warns_where_nothing_keeps_its_samples_apart(monkeypatch):
    monkeypatch.delitem(sys.modules, "warpfit.auto")
    with pytest.warns(RuntimeWarning, match="packed samples may see each other"):
        Collator()


def test_a_data_loader():
    lengths = [5, 9, 2, 7, 3, 6]
    loader = DataLoader(samples(lengths), batch_sampler=Sampler(lengths, 16), collate_fn=Collator())
    assert [batch["input_ids"].shape for batch in loader] == [(1, 16)] * 2


def test_trainer_learns_as_from_padded_batches(tmp_path):
    data = samples([5, 9, 2, 7, 3, 6])

    def train(dataset, collator, **batching):
        arguments = transformers.TrainingArguments(
            tmp_path, max_steps=2, logging_steps=1, save_strategy="no", optim="sgd", **batching
        )
        arguments.learning_rate = 0.1
        model = tiny_models.model("qwen3-4b")
        trainer = transformers.Trainer(model, arguments, collator, dataset)
        trainer.train()
        return [
            row[name] for row in trainer.state.log_history[:2] for name in ("loss", "grad_norm")
        ]

    def pad(batch):
        rows = [torch.tensor(sample["input_ids"]) for sample in batch]
        ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)
        labels = ids.where(ids != 0, -100)
        labels[:, 0] = -100  # Version 4's Trainer would count them, though nothing predicts them.
        return {"input_ids": ids, "attention_mask": ids != 0, "labels": labels}

    with warpfit.disabled():
        expected = train(data, pad, per_device_train_batch_size=6)
    rows = Rows()
    one_row_at_a_time = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 2}
    assert train(Dataset(data, 16), Collator(), **one_row_at_a_time) == pytest.approx(
        expected, 1e-3
    )
    assert rows.replaced("packed samples") == {"boundaries for every layer": 4}


@pytest.mark.skipif(tiny_models.IS_VERSION_4, reason="its model is a Qwen3.5")
def test_the_example_on_two_ranks_trains_as_stock_does_sample_by_sample(tmp_path):
    example = runpy.run_path(str(EXAMPLE))
    output = shell(
        snippet("fine-tuning.md", "torchrun"),
        tmp_path,
        "--budget=64 --steps=3 --rate=0.01 --save=.",
        PET_LOCAL_ADDR="127.0.0.1",
        PET_RDZV_BACKEND="c10d",
        PET_RDZV_ENDPOINT="127.0.0.1:0",
        GLOO_SOCKET_IFNAME="lo",
        CUDA_VISIBLE_DEVICES="",
    )
    assert re.search(r"packed samples +warpfit +boundaries for every layer +3", output)

    model, data, expected = example["small_model"](), example["counting"](), []
    lengths = [len(sample["input_ids"]) for sample in data]
    ranks = (Sampler(lengths, 64, rank=rank, world_size=2) for rank in range(2))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    with warpfit.disabled():
        for rows in itertools.islice(zip(*ranks, strict=True), 3):
            each = [torch.tensor([data[i]["input_ids"]]) for i in itertools.chain(*rows)]
            count = sum(ids.numel() - 1 for ids in each)
            loss = sum(model(ids, labels=ids, num_items_in_batch=count).loss for ids in each)
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            expected.append(loss.item())
        saved = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
        assert_near(saved(each[0]).logits, model(each[0]).logits, 1e-2)
    losses = list(map(float, re.findall(r"loss ([0-9.]+)", output)))
    assert losses[:3] == pytest.approx(expected, abs=2e-4)


@pytest.mark.slow
def test_trl_packs_without_a_leak(tmp_path):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    data = datasets.Dataset.from_list(samples([5, 9, 2, 7]))

    def first_step(**batching):
        settings = {"max_steps": 1, "logging_steps": 1, "save_strategy": "no", "bf16": False}
        arguments = trl.SFTConfig(tmp_path, per_device_train_batch_size=4, **settings, **batching)
        model = test_hybrid_models.tiny("cpu")
        trainer = trl.SFTTrainer(model, arguments, train_dataset=data, processing_class=tokenizer())
        trainer.train()
        return [trainer.state.log_history[0][name] for name in ("loss", "grad_norm")]

    with warpfit.disabled():
        expected = first_step()
    rows = Rows()
    assert first_step(padding_free=True, max_length=None) == pytest.approx(expected, 1e-3)
    assert rows.replaced("packed samples") == {"boundaries for every layer": 1}
    assert first_step() == pytest.approx(expected, 1e-3)
    assert rows.replaced("padding") == {"dropped before the layers": 1}
