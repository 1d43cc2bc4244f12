"""Fine-tunes a Qwen3.5-style model on packed samples, with FSDP2 and gradient checkpointing.

    torchrun --nproc-per-node 8 examples/finetune_packed.py --model FOLDER --data samples.jsonl

Each line of the data has `input_ids`, and may have `labels`. Without the two options, a small model
learns to count. It runs on CPUs if there is no GPU.
"""

import argparse
import itertools
import json
import os
import random
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, distributed
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.utils.data import DataLoader
from transformers import AutoConfig, AutoModelForCausalLM

import warpfit
import warpfit.auto
from warpfit import pack

SMALL_VOCABULARY = 128


def small_model() -> Any:
    torch.manual_seed(0)
    config = AutoConfig.for_model(
        "qwen3_5_text",
        vocab_size=SMALL_VOCABULARY,
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=2,
        layer_types=["linear_attention", "full_attention"],
        num_attention_heads=2,
        num_key_value_heads=1,
        head_dim=32,
        linear_num_key_heads=1,
        linear_num_value_heads=2,
        linear_key_head_dim=32,
        linear_value_head_dim=32,
    )
    return AutoModelForCausalLM.from_config(config)


def counting(count: int = 64) -> list[dict[str, list[int]]]:
    chance = random.Random(0)
    starts = (chance.randrange(SMALL_VOCABULARY - 40) for _ in range(count))
    return [{"input_ids": list(range(at, at + chance.randint(2, 40)))} for at in starts]


def shard(model: Any, device: torch.device) -> None:
    mesh = init_device_mesh(device.type, (distributed.get_world_size(),))
    compute = torch.bfloat16 if device.type == "cuda" else None
    precision = MixedPrecisionPolicy(param_dtype=compute, reduce_dtype=torch.float32)
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh, mp_policy=precision)


def train_on(batch: dict[str, Tensor], model: Any, optimizer: torch.optim.Optimizer) -> float:
    """Returns the mean loss of all ranks' tokens, each of which weighs the same."""
    targets = (batch["labels"] != -100).sum()
    distributed.all_reduce(targets)
    loss = model(**batch, num_items_in_batch=targets.clamp(min=1)).loss
    (loss * distributed.get_world_size()).backward()  # FSDP averages the ranks' gradients.
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    total = loss.detach()
    distributed.all_reduce(total)
    return float(total)


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", help="a Transformers model folder")
    parser.add_argument("--data", type=Path, help="a JSON Lines file of tokenised samples")
    parser.add_argument("--budget", type=int, default=8192, help="tokens for each rank and step")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--rate", type=float, default=1e-5)
    parser.add_argument("--save", help="the folder for the result")
    return parser.parse_args()


def main() -> None:
    options = parse()
    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    distributed.init_process_group("nccl" if device.type == "cuda" else "gloo")
    is_first = distributed.get_rank() == 0

    samples: Any = [*map(json.loads, options.data.open())] if options.data else counting()
    sampler = pack.Sampler([len(sample["input_ids"]) for sample in samples], options.budget)
    loader = DataLoader(samples, batch_sampler=sampler, collate_fn=pack.Collator())
    epochs = itertools.chain.from_iterable(itertools.repeat(loader))

    load = AutoModelForCausalLM.from_pretrained
    model = load(options.model, dtype=torch.float32) if options.model else small_model()
    model.config.use_cache = False
    model.train().gradient_checkpointing_enable()
    shard(model, device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=options.rate)

    for step, batch in enumerate(itertools.islice(epochs, options.steps), 1):
        loss = train_on({name: row.to(device) for name, row in batch.items()}, model, optimizer)
        if is_first:
            print(f"step {step}: loss {loss:.5f}", flush=True)
    if options.save:
        weights = {name: part.full_tensor().cpu() for name, part in model.state_dict().items()}
        if is_first:
            model.save_pretrained(options.save, state_dict=weights)
    if is_first:
        warpfit.report()
    # A rank that exits straight after a gather can abort, while Gloo's thread frees the tensors.
    distributed.barrier()
    distributed.destroy_process_group()


if __name__ == "__main__":
    main()
