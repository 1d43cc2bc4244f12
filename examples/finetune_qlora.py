"""Fine-tunes a chat model with QLoRA. It is TRL's usual script, and one more import.

    python examples/finetune_qlora.py --model Qwen/Qwen3-4B --data chats.jsonl

Each line of the data has `messages`: a list of a `role` and its `content`. It needs the packages
trl, peft and bitsandbytes. The saved adapter is PEFT's own, and loads without warpfit.
"""

import argparse

import torch
from datasets import load_dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig
from trl import SFTConfig, SFTTrainer  # type: ignore[attr-defined]

import warpfit.auto  # The added line.


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True, help="a checkpoint's name or folder")
    parser.add_argument("--data", required=True, help="a JSON Lines file")
    parser.add_argument("--out", default="adapter", help="the folder for the adapter")
    parser.add_argument("--steps", type=int, default=-1, help="default: one epoch")
    options = parser.parse_args()

    has_gpu = torch.cuda.is_available()
    has_bf16 = not has_gpu or torch.cuda.is_bf16_supported(including_emulation=False)
    dtype = torch.bfloat16 if has_bf16 else torch.float16
    in_4_bits = BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=dtype,
    )
    trainer = SFTTrainer(
        AutoModelForCausalLM.from_pretrained(
            options.model, dtype=dtype, quantization_config=in_4_bits
        ),
        SFTConfig(
            options.out,
            max_steps=options.steps,
            num_train_epochs=1,
            per_device_train_batch_size=2,
            learning_rate=2e-4,
            bf16=has_bf16,
            fp16=not has_bf16,
            use_cpu=not has_gpu,
        ),
        train_dataset=load_dataset("json", data_files=options.data, split="train"),
        processing_class=AutoTokenizer.from_pretrained(options.model),
        peft_config=LoraConfig(
            r=16, lora_dropout=0.05, target_modules="all-linear", task_type="CAUSAL_LM"
        ),
    )
    trainer.train()
    trainer.save_model()
    warpfit.report()


if __name__ == "__main__":
    main()
