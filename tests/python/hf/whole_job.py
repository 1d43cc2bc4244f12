"""Trains with each trainer, and prints what was logged. It does not import warpfit itself.

As in most jobs, the trainers are imported before the first model is built and the patches apply.
"""

import json
import sys

import datasets
import tiny_models
from trainers import samples, settings, tokenizer
from transformers import DataCollatorForLanguageModeling, Trainer, TrainingArguments
from trl import SFTConfig, SFTTrainer


def logged(trainer):
    trainer.train()
    return [[log["loss"], log["grad_norm"]] for log in trainer.state.log_history if "loss" in log]


def plain(model, options):
    collator = DataCollatorForLanguageModeling(tokenizer(), mlm=False)
    return Trainer(model, TrainingArguments(**options), collator, rows)


def sft(model, options):
    config = SFTConfig(**options, bf16=False, gradient_checkpointing=False)
    data = datasets.Dataset.from_list(rows)
    return SFTTrainer(model, config, train_dataset=data, processing_class=tokenizer())


rows = [{"input_ids": each["input_ids"]} for each in samples()]
options = settings(sys.argv[1], gradient_accumulation_steps=2)
logs = [logged(make(tiny_models.model("qwen3-4b"), options)) for make in (plain, sft)]
print(json.dumps({"logs": logs, "is_patched": "warpfit._auto" in sys.modules}))
