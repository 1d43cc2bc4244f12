"""Real training clients reach the same weights with the import as without it."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path
from unittest import mock

import adapted
import pytest
import tiny_models
import torch
import transformers
from manual import ROOT, shell, snippet
from steps import Rows, assert_near, beside_stock
from trainers import STEPS, samples, settings, tokenizer

import warpfit
import warpfit.auto
from warpfit._hf import logits, logits_memory
from warpfit._hf.generate import decoder

HERE = Path(__file__).parents[1]
LOSS = "language-model loss"


@pytest.fixture(autouse=True)
def _own_environment():
    """Transformers 4 passes a job's precision to Accelerate in a variable that it never clears."""
    with mock.patch.dict(os.environ):
        yield


def plain_trainer(model, folder, compute_metrics=None, **overrides):
    return transformers.Trainer(
        model,
        transformers.TrainingArguments(**settings(folder, **overrides)),
        data_collator=transformers.DataCollatorForSeq2Seq(tokenizer()),
        train_dataset=samples(),
        compute_metrics=compute_metrics,
    )


def outcome(trainer, **options):
    """The logged curves, and how far each trained parameter moved."""
    trained = [p for p in trainer.model.parameters() if p.requires_grad]
    before = [p.detach().clone() for p in trained]
    trainer.train(**options)
    logs = [log for log in trainer.state.log_history if "loss" in log]
    curves = {name: torch.tensor([log[name] for log in logs]) for name in ("loss", "grad_norm")}
    moves = torch.cat(
        [(p.detach() - old).flatten() for p, old in zip(trained, before, strict=True)]
    )
    assert len(logs) == STEPS
    assert moves.any()
    return curves, moves


def assert_trains_like_stock(model, make_trainer, tolerance=1e-3):
    rows, launches = Rows(), warpfit.stats()["launches"]
    (ours, _), (stock, _) = beside_stock(model, lambda twin: outcome(make_trainer(twin)))
    assert_near(ours, stock, tolerance)
    assert warpfit.stats()["launches"] > launches
    assert rows.replaced("AdamW")
    assert rows.replaced("gradient clipping")
    return rows


def checkpointing(reentrant):
    options = {"use_reentrant": reentrant}
    return {"gradient_checkpointing": True, "gradient_checkpointing_kwargs": options}


@pytest.mark.parametrize(
    ("family", "overrides"),
    [
        ("qwen3-4b", {}),
        ("gemma-4-e4b", {}),
        ("llama-3.1-8b", {"gradient_accumulation_steps": 2, "optim": "adamw_torch"}),
        ("phi-4-mini", checkpointing(reentrant=True)),
        ("mistral-7b", checkpointing(reentrant=False)),
    ],
)
def test_trainer(family, overrides, device, tmp_path):
    model = tiny_models.model(
        family, device, **{"sliding_window": 5} if "mistral" in family else {}
    )
    rows = assert_trains_like_stock(model, lambda twin: plain_trainer(twin, tmp_path, **overrides))
    assert rows.replaced(LOSS).keys() == {"cross_entropy"}
    assert not rows.left("attention")


def test_trainer_with_autocast(device, tmp_path, monkeypatch):
    # Accelerate casts the logits to fp32 and Trainer drops them. Neither may compute or keep them.
    monkeypatch.setattr(logits_memory, "chunk_rows", lambda *_: 8)
    monkeypatch.setattr(logits.LazyLogits, "value", lambda _: pytest.fail("they were needed"))
    model = tiny_models.model("qwen3-4b", device)
    rows = assert_trains_like_stock(
        model, lambda twin: plain_trainer(twin, tmp_path, bf16=True), 0.05
    )
    assert rows.replaced(LOSS) == {"head and cross_entropy, in chunks": STEPS}


def test_trainer_with_lora(device, tmp_path):
    import peft

    config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear")
    model = peft.get_peft_model(tiny_models.model("qwen3-4b", device), config)
    overrides = checkpointing(reentrant=False)
    rows = assert_trains_like_stock(model, lambda twin: plain_trainer(twin, tmp_path, **overrides))
    assert rows.replaced(LOSS) == {"cross_entropy": STEPS}


def test_trainer_with_label_smoothing_and_metrics(device, tmp_path):
    def run(model):
        def metrics(prediction):
            return {"mean": float(prediction.predictions[:, :7].std())}

        trainer = plain_trainer(model, tmp_path, metrics, label_smoothing_factor=0.1)
        trained, measured = outcome(trainer), trainer.evaluate(samples())
        return trained, torch.tensor([measured["eval_loss"], measured["eval_mean"]])

    (ours, _), (stock, _) = beside_stock(tiny_models.model("qwen3-4b", device), run)
    assert_near(ours, stock, 1e-3)


def test_stock_resumes_from_a_checkpoint_made_with_warpfit(device, tmp_path):
    def trainer():
        model = tiny_models.model("qwen3-4b", device)
        return plain_trainer(model, tmp_path, save_strategy="steps", save_steps=2)

    whole = outcome(trainer())
    with warpfit.disabled():
        resumed = outcome(trainer(), resume_from_checkpoint=str(tmp_path / "checkpoint-2"))
    assert_near(resumed, whole, 1e-3)


@pytest.mark.parametrize("lora", [False, True])
def test_trl_sft(lora, device, tmp_path):
    import datasets
    import peft
    import trl

    def trainer(model):
        torch.manual_seed(0)
        return trl.SFTTrainer(
            model,
            trl.SFTConfig(**settings(tmp_path, bf16=False, gradient_accumulation_steps=2)),
            train_dataset=datasets.Dataset.from_list(samples()),
            processing_class=tokenizer(),
            peft_config=peft.LoraConfig(target_modules="all-linear") if lora else None,
        )

    assert_trains_like_stock(tiny_models.model("qwen3-4b", device), trainer)


def preferences():
    def words(seed, length):
        ids = tiny_models.tokens(1, length, seed=seed)[0].tolist()
        return " ".join(f"w{each}" for each in ids) + " "

    sides = {"prompt": 5, "chosen": 4, "rejected": 6}
    return [{side: words(10 * i + n, n + i % 3) for side, n in sides.items()} for i in range(12)]


@pytest.mark.parametrize(("method", "is_4bit"), [("SFT", True), ("DPO", False), ("DPO", True)])
def test_trl_with_adapters(method, is_4bit, device, tmp_path, bitsandbytes):
    import datasets
    import peft
    import trl

    def trainer(model):
        torch.manual_seed(0)
        return getattr(trl, f"{method}Trainer")(
            model,
            args=getattr(trl, f"{method}Config")(**settings(tmp_path, bf16=False)),
            train_dataset=datasets.Dataset.from_list(
                samples() if method == "SFT" else preferences()
            ),
            processing_class=tokenizer(),
            peft_config=peft.LoraConfig(target_modules="all-linear"),
        )

    model = tiny_models.model("qwen3-4b", device, torch.bfloat16 if is_4bit else torch.float32)
    if is_4bit:  # TRL then keeps the adapters in bfloat16, whose steps are coarse.
        adapted.quantize(model, quant_type="nf4")
    rows = assert_trains_like_stock(model, trainer, 0.1 if is_4bit else 1e-3)
    ops = {op for row in rows.replaced("Qwen3DecoderLayer") for op in row.split(", ")}
    assert ops >= ({"lora", "expand_4bit"} if is_4bit else {"lora"})
    assert not rows.left("Qwen3DecoderLayer")


def test_trl_grpo(device, tmp_path, monkeypatch):
    import datasets
    import peft
    import trl

    def trainer(model):
        torch.manual_seed(0)
        sizes = {"per_device_train_batch_size": 4, "num_generations": 2, "max_completion_length": 6}
        return trl.GRPOTrainer(
            model,
            reward_funcs=lambda completion_ids, **_: [sum(ids) / 100 for ids in completion_ids],
            # The epsilon always clips, or the loss would be zero but for rounding.
            args=trl.GRPOConfig(**settings(tmp_path, bf16=False, epsilon=-0.1, **sizes)),
            train_dataset=datasets.Dataset.from_list(preferences()).select_columns("prompt"),
            processing_class=tokenizer(),
            peft_config=peft.LoraConfig(target_modules="all-linear"),
        )

    def watched(model):
        """Notes the float32 tensors of a whole batch's logits that the trainer keeps."""
        made = trainer(model)
        compute_loss = made.compute_loss

        def note(x):
            is_logits = x.shape[-1:] == (model.config.vocab_size,) and x.dim() == 3
            kept.append(is_logits and x.dtype == torch.float32)
            return x

        def noting(*args, **kwargs):
            with torch.autograd.graph.saved_tensors_hooks(note, lambda x: x):
                return compute_loss(*args, **kwargs)

        made.compute_loss = noting
        return made

    kept, steps = [], mock.Mock(wraps=decoder.Step)
    monkeypatch.setattr(decoder, "Step", steps)
    rows = assert_trains_like_stock(tiny_models.model("qwen3-4b", device), watched)
    assert kept
    assert not any(kept)
    assert steps.call_count == 1
    assert sum(rows.replaced("generate()").values()) == STEPS
    assert rows.replaced("Qwen3DecoderLayer, decoding").keys() == {"project, lora, attend"}


@pytest.mark.parametrize("name", ["AdamW8bit", "PagedAdamW8bit"])
def test_bitsandbytes_optimizers_keep_working(name, device, bitsandbytes):
    def run(model):
        learned = [p for p in model.parameters() if p.requires_grad]
        before = torch.cat([p.detach().flatten() for p in learned])
        optimizer = getattr(bitsandbytes.optim, name)(learned, 1e-2, eps=1e-3, min_8bit_size=256)
        for seed in range(STEPS):
            ids = tiny_models.tokens(device=device, seed=seed)
            model(ids, labels=ids).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        assert optimizer.state[learned[0]]["state1"].dtype is torch.uint8
        return torch.cat([p.detach().flatten() for p in learned]) - before

    dense = adapted.quantize(tiny_models.model("qwen3-4b", device), torch.float32)
    (ours, _), (stock, _) = beside_stock(adapted.adapt(dense), run)
    assert_near(ours, stock, 1e-2)


LOAD_WITHOUT_WARPFIT = """
import sys, peft, transformers
model = transformers.AutoModelForCausalLM.from_pretrained("Qwen3-4B")
parameters = peft.PeftModel.from_pretrained(model, "adapter").named_parameters()
learned = [p for name, p in parameters if "lora_B" in name]
print(len(learned), all(p.any() for p in learned), "warpfit" in sys.modules)
"""


@pytest.mark.usefixtures("bitsandbytes")
def test_the_qlora_example_saves_an_adapter_that_loads_without_warpfit(tmp_path):
    words = tokenizer()
    words.chat_template = "{% for each in messages %}w3 {{ each.content }} w2 {% endfor %}"
    for part in (words, tiny_models.model("qwen3-4b")):
        part.save_pretrained(tmp_path / "Qwen3-4B")
    chats = (
        [
            {"role": "user", "content": each["prompt"]},
            {"role": "assistant", "content": each["chosen"]},
        ]
        for each in preferences()
    )
    lines = (json.dumps({"messages": each}) + "\n" for each in chats)
    (tmp_path / "chats.jsonl").write_text("".join(lines))
    (tmp_path / "load.py").write_text(LOAD_WITHOUT_WARPFIT)
    environment = {"HF_HOME": str(tmp_path), "TORCHDYNAMO_DISABLE": "1", "COLUMNS": "250"}
    environment["HF_HUB_OFFLINE"] = "1"
    report = shell(
        snippet("fine-tuning.md", "finetune_qlora"), tmp_path, "--steps=2", **environment
    )
    assert re.search("Qwen3DecoderLayer +warpfit .*dropout.*lora, expand_4bit", report), report
    assert shell("python load.py", tmp_path, **environment).endswith("14 True False\n")


def test_the_grpo_example_samples_on_the_step(tmp_path):
    for part in (tokenizer(), tiny_models.model("qwen3-4b")):
        part.save_pretrained(tmp_path / "Qwen3-4B")
    lines = (json.dumps({"prompt": each["prompt"], "answer": 1}) + "\n" for each in preferences())
    (tmp_path / "questions.jsonl").write_text("".join(lines))
    environment = {"HF_HOME": str(tmp_path), "HF_HUB_OFFLINE": "1", "COLUMNS": "250"}
    command = snippet("fine-tuning.md", "grpo")
    report = shell(command, tmp_path, "--steps=1 --tokens=3", **environment)
    assert re.search("decoding +warpfit +project, lora, attend", report), report
    assert (tmp_path / "adapter" / "adapter_model.safetensors").exists()


def succeeds(*command, **environment):
    done = subprocess.run(
        [sys.executable, *map(str, command)],
        env=os.environ | environment,
        capture_output=True,
        text=True,
        timeout=900,
    )
    assert done.returncode == 0, done.stdout[-5000:] + done.stderr[-5000:]
    return done.stdout


def test_a_job_logs_what_it_does_in_a_process_without_warpfit(tmp_path):
    """A baseline under `warpfit.disabled()` is blind to what the patches' mere presence does."""
    pytest.importorskip("trl")

    def run(*command, **environment):
        script, path = Path(__file__).with_name("whole_job.py"), ROOT / "tests" / "python"
        output = succeeds(*command, script, tmp_path, PYTHONPATH=str(path), **environment)
        return json.loads(output.splitlines()[-1])

    stock, ours = run(), run("-m", "warpfit", "run")
    assert (stock["is_patched"], ours["is_patched"]) == (False, True)
    assert_near(torch.tensor(ours["logs"]), torch.tensor(stock["logs"]), 1e-3)


def test_warpfit_disable_leaves_every_library_unpatched():
    code = "import sys, warpfit.auto; print([x for x in sys.modules if 'warpfit._auto' in x])"
    assert succeeds("-c", code, WARPFIT_DISABLE="1") == "[]\n"


def test_ddp_and_fsdp2_under_torchrun():
    ranks = min(2, torch.cuda.device_count()) or 2
    launch = "-m", "torch.distributed.run", f"--nproc-per-node={ranks}", "--local-addr=127.0.0.1"
    meeting = "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"
    output = succeeds(
        *launch,
        *meeting,
        HERE / "distributed_job.py",
        GLOO_SOCKET_IFNAME="lo",
        NCCL_SOCKET_IFNAME="lo",
    )
    assert output.count("agrees with stock") == 8 * ranks
