"""Teaches a chat model to answer questions, with GRPO. It is TRL's usual script, and one import.

    python examples/grpo.py --model Qwen/Qwen3-4B --data questions.jsonl

Each line of the data has a `prompt`, as text or as messages, and an `answer`. A completion is
rewarded if it ends with the answer. The model in training samples its own completions, so there is
no second engine and no second copy of the weights. It needs the packages trl and peft.
"""

import argparse
from typing import Any

import torch
from datasets import load_dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl import GRPOConfig, GRPOTrainer  # type: ignore[attr-defined]

import warpfit.auto  # The added line.


def ends_with_the_answer(completions: list[Any], answer: list[Any], **_: Any) -> list[float | None]:
    texts = (each if isinstance(each, str) else each[-1]["content"] for each in completions)
    pairs = zip(texts, answer, strict=True)
    return [float(text.rstrip(" \n.").endswith(str(right))) for text, right in pairs]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True, help="a checkpoint's name or folder")
    parser.add_argument("--data", required=True, help="a JSON Lines file")
    parser.add_argument("--out", default="adapter", help="the folder for the adapter")
    parser.add_argument("--steps", type=int, default=-1, help="default: one epoch")
    parser.add_argument("--tokens", type=int, default=512, help="the most in a completion")
    options = parser.parse_args()

    trainer = GRPOTrainer(
        AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.bfloat16),
        ends_with_the_answer,
        GRPOConfig(
            options.out,
            max_steps=options.steps,
            num_train_epochs=1,
            max_completion_length=options.tokens,
            learning_rate=1e-5,
            use_cpu=not torch.cuda.is_available(),
        ),
        train_dataset=load_dataset("json", data_files=options.data, split="train"),
        processing_class=AutoTokenizer.from_pretrained(options.model),
        peft_config=LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM"),
    )
    trainer.train()
    trainer.save_model()
    warpfit.report()


if __name__ == "__main__":
    main()
