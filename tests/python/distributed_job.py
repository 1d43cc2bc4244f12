"""One rank of a job that trains under DDP and FSDP2, with warpfit and without. torchrun runs it."""

import os

import adapted
import tiny_models
import torch
from batches import other
from steps import Rows, assert_near
from torch import distributed
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

import warpfit
import warpfit.auto
from warpfit._hf.generate import model_state


def ddp(model):
    return DistributedDataParallel(model, gradient_as_bucket_view=True)


def ddp_that_looks_for_unused_parameters(model):
    return DistributedDataParallel(model, find_unused_parameters=True)


def fsdp2(model, **options):
    mesh = init_device_mesh(model.device.type, (distributed.get_world_size(),))
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh, **options)
    return model


def fsdp2_that_frees_the_head(model):
    return fsdp2(model, reshard_after_forward=True)


def fsdp2_with_lora(model):
    adapted.adapt(model)
    return fsdp2(model)


def fsdp2_with_experts(model):
    sizes = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
    return fsdp2(other("qwen3_moe", model.device, **sizes))


def whole(tensor):
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach()


def train(parallel, device):
    model = parallel(tiny_models.model("qwen3-4b", device))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, eps=1e-3)
    history = []
    for step in range(3):
        ids = tiny_models.tokens(device=device, seed=10 * step + distributed.get_rank())
        outputs = model(input_ids=ids, labels=ids, use_cache=False)
        outputs.loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        history.append((outputs.loss.detach(), whole(norm), outputs.logits.detach()))
    return history, [whole(p) for p in model.parameters()]


def sample_between_steps(parallel, device):
    """Each rank ends at another length."""
    model, tokens = tiny_models.model("qwen3-4b", device, initializer_range=0.1), []
    wrapped, rank = parallel(model), distributed.get_rank()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    kinds, steps = [type(p) for p in model.model.layers.parameters()], set()
    for step in range(2):
        ids = tiny_models.tokens(device=device, seed=10 * step + rank)
        torch.manual_seed(step)
        options = {"max_new_tokens": 4 + 2 * rank, "do_sample": True, "synced_gpus": True}
        tokens.append(model.generate(ids, eos_token_id=None, **options))
        assert [type(p) for p in model.model.layers.parameters()] == kinds
        steps.add(model_state.of(model).step)
        wrapped(input_ids=tokens[-1], labels=tokens[-1], use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    assert len(steps) == 1
    return tokens


def main():
    has_gpu = torch.cuda.is_available()
    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if has_gpu else "cpu")
    if has_gpu:
        torch.cuda.set_device(device)
    distributed.init_process_group("nccl" if has_gpu else "gloo")
    sharded = fsdp2, fsdp2_that_frees_the_head, fsdp2_with_lora, fsdp2_with_experts
    for parallel in (ddp, ddp_that_looks_for_unused_parameters, *sharded):
        rows = Rows()
        ours = train(parallel, device)
        with warpfit.disabled():
            assert_near(ours, train(parallel, device), 1e-4)
        assert rows.replaced("language-model loss") == {"cross_entropy": 3}
        if parallel.__name__.startswith("ddp"):
            assert rows.replaced("AdamW") == {"adamw": 3}
        else:
            assert rows.left("AdamW") == {"a tensor is a DTensor": 3}
        has_lora = any("lora" in ops for ops in rows.replaced("FSDPQwen3DecoderLayer"))
        assert has_lora == (parallel is fsdp2_with_lora)
        has_experts = any("experts" in ops for ops in rows.replaced("FSDPQwen3MoeDecoderLayer"))
        assert has_experts == (parallel is fsdp2_with_experts and not has_gpu)  # It is in float32.
        print(f"{parallel.__name__} agrees with stock\n", end="", flush=True)
    for parallel in (ddp, fsdp2):
        rows = Rows()
        ours = sample_between_steps(parallel, device)
        assert sum(rows.replaced("generate()").values()) == 2
        assert not rows.left("generate()")
        with warpfit.disabled():
            assert all(map(torch.equal, ours, sample_between_steps(parallel, device)))
        print(f"sampling under {parallel.__name__} agrees with stock\n", end="", flush=True)
    distributed.barrier()  # Gloo's thread must free its last tensors before Python ends.
    distributed.destroy_process_group()


if __name__ == "__main__":
    main()
