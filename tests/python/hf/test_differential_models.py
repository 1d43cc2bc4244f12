"""Drawn training and evaluation steps, each beside stock's. `differential` has the long mode."""

import contextlib
import functools
import random
from dataclasses import dataclass, replace

import differential
import hypothesis
import peft
import pytest
import torch
import transformers
from hypothesis import strategies as st
from steps import Rows
from torch.utils._pytree import keystr, tree_flatten_with_path

import warpfit
import warpfit.auto
from warpfit._hf import logits_memory

VOCABULARY = 48
QUICK = ("llama", "mistral", "qwen3")
ALL = (
    *QUICK,
    *("qwen2", "phi3", "gemma2", "gemma3_text", "olmo2", "cohere", "granite", "starcoder2"),
    *("gpt2", "opt", "gpt_neox", "bloom", "mixtral", "qwen3_5_text"),
)
SIZES = {
    **{"vocab_size": VOCABULARY, "hidden_size": 32, "num_hidden_layers": 2},
    **{"num_attention_heads": 2, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2},
    "initializer_range": 0.15,
}
LLAMA_LIKE = {"intermediate_size": 48, "num_key_value_heads": 1, "head_dim": 16}
OWN = {
    "gpt2": {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0},
    "opt": {"ffn_dim": 48, "dropout": 0.0, "word_embed_proj_dim": 32},
    "gpt_neox": {"intermediate_size": 48},
    "bloom": {},
    "mistral": LLAMA_LIKE | {"sliding_window": 4},
    "gemma2": LLAMA_LIKE | {"sliding_window": 3, "final_logit_softcapping": 2.0},
    "gemma3_text": LLAMA_LIKE | {"sliding_window": 5},
    "mixtral": LLAMA_LIKE | {"num_local_experts": 4},
    "qwen3_5_text": LLAMA_LIKE
    | {"layer_types": ["linear_attention", "full_attention"], "head_dim": 32}
    | {"linear_key_head_dim": 16, "linear_value_head_dim": 16}
    | {"linear_num_key_heads": 1, "linear_num_value_heads": 2},
}
LOSSES = ("the model's", "the model's", "both", "of all logits", "of real logits", "of states")
OBSERVERS = (
    *(None, None, None, "layer hook", "late hook", "passing hook", "logits hook", "retain_grad"),
    *("cache", "tuple", "edit", "hidden states"),
)
BACKWARDS = (
    *("once", "once", "once", "twice", "another after", "create_graph", "batched", "disabled"),
    *("autocast", "none"),
)


@dataclass
class Step:
    family: str
    attention: str
    length: int
    layout: str
    cuts: list[int]  # For each row: how many tokens are padding, or where its second sample starts.
    trains: bool
    autocast: bool
    checkpointing: dict[str, bool] | None
    adapter: str | None
    chunks: bool
    use_cache: bool | None
    loss: str
    observer: str | None
    backward: str
    weights_seed: int = 0


def steps(families):
    """Fields are drawn one by one, since Hypothesis would mostly vary one of an earlier step's."""
    known = [each for each in families if each in transformers.CONFIG_MAPPING]

    def drawn(seed):
        chance = random.Random(seed)
        return Step(
            family=chance.choice(known),
            attention="eager" if chance.random() < 0.2 else "sdpa",
            length=chance.choice([9, 12]),
            layout=chance.choice(["right", "right", "left", "both", "holes", "packed", "plain"]),
            cuts=chance.choices([0, 1, 3, 6, 99], k=chance.choice([1, 2, 3, 3])),
            trains=chance.random() < 0.85,
            autocast=chance.random() < 0.2,
            checkpointing=chance.choice([None, {"use_reentrant": False}, {"use_reentrant": True}]),
            adapter={0: "lora", 1: "dora"}.get(int(chance.random() * 8)),
            chunks=chance.random() < 0.3,
            use_cache=chance.choice([False, False, None]),
            loss=chance.choice(LOSSES),
            observer=chance.choice(OBSERVERS),
            backward=chance.choice(BACKWARDS),
        )

    return st.integers(0, 2**32).map(drawn)


def model_for(step, device):
    config = transformers.AutoConfig.for_model(
        step.family, **SIZES | OWN.get(step.family, LLAMA_LIKE)
    )
    attention = "eager" if step.family == "bloom" else step.attention
    torch.manual_seed(step.weights_seed)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attention)
    if step.checkpointing is not None:
        model.gradient_checkpointing_enable(step.checkpointing)
        model.enable_input_require_grads()
    if step.adapter:
        lora = peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)
        lora.use_dora = step.adapter == "dora"
        peft.inject_adapter_in_model(lora, model)
    return model.to(device).train(step.trains)


def batch_for(step, device):
    shape, columns = (len(step.cuts), step.length), torch.arange(step.length)
    cuts = torch.tensor(step.cuts)[:, None]
    ids = torch.randint(3, VOCABULARY, shape, generator=torch.Generator().manual_seed(0))
    masks = {
        "right": columns < step.length - cuts,
        "left": columns >= cuts,
        "both": (columns >= cuts // 2) & (columns < step.length - cuts),
        "holes": columns != cuts,
    }
    batch = {"input_ids": ids, "labels": ids}
    if (mask := masks.get(step.layout)) is not None:
        batch |= {"attention_mask": mask.long(), "labels": ids.masked_fill(~mask, -100)}
    elif step.layout == "packed":
        positions = torch.where(columns < cuts, columns, columns - cuts)
        batch |= {"position_ids": positions, "labels": ids.masked_fill(positions == 0, -100)}
    return {name: each.to(device) for name, each in batch.items()}


def apart(model, input_ids, position_ids, labels, **options):
    """What a packed call must give: stock's results for each sample alone."""
    starts = (position_ids.flatten() == 0).nonzero().flatten().tolist()[1:]
    count = (labels != -100).sum()
    outputs = [
        model(ids[None], labels=ids[None], num_items_in_batch=count, **options)
        for ids in input_ids.flatten().tensor_split(starts)
    ]

    def joined(parts):
        return torch.cat(list(parts), 1).view(*input_ids.shape, -1)

    states = outputs[0].hidden_states and zip(*(x.hidden_states for x in outputs), strict=True)
    return transformers.modeling_outputs.CausalLMOutput(
        loss=sum(x.loss for x in outputs),
        logits=joined(x.logits for x in outputs),
        hidden_states=states and tuple(map(joined, states)),
    )


def loss_of(step, output, batch):
    is_real = batch.get("attention_mask", torch.ones_like(batch["input_ids"])) != 0
    if step.loss == "the model's":
        return output.loss
    if step.loss == "of states":
        return (output.hidden_states[-1].float().mean(1)[:, 0] + 3).square().sum()
    sizes = output.logits.float().logsumexp(-1).square()
    if step.loss == "of real logits":
        return (sizes * is_real).mean()
    return sizes.mean() + (output.loss if step.loss == "both" else 0)


def differentiate(step, loss, output, parameters):
    if step.backward == "create_graph":
        slopes = torch.autograd.grad(loss, parameters, create_graph=True, allow_unused=True)
        sum((x.square().sum() for x in slopes if x is not None), 0 * loss).backward()
    elif step.backward == "batched":
        weights = torch.tensor([1.0, -2.0], device=loss.device)
        return torch.autograd.grad(loss, parameters[-3:], weights, is_grads_batched=True)
    elif step.backward == "twice":
        loss.backward(retain_graph=True)
        (3 * loss).backward()
    elif step.backward == "another after":
        loss.backward(retain_graph=True)
        output.logits.float().square().mean().backward()
    elif step.backward == "disabled":
        with warpfit.disabled():
            loss.backward()
    elif step.backward != "none":
        with torch.autocast(loss.device.type, torch.bfloat16, step.backward == "autocast"):
            loss.backward()
    return None


def observe(step, device, *, is_stock):
    """All that the step's program can see."""
    model, batch, seen = model_for(step, device), batch_for(step, device), {}
    options = {"use_cache": step.use_cache}
    if step.loss == "of states" or step.observer in ("retain_grad", "hidden states"):
        options["output_hidden_states"] = True
    layers = next(x for x in model.modules() if isinstance(x, torch.nn.ModuleList))
    inner = list(layers[0].children())[-1]

    def note(_module, _args, result):
        seen.setdefault("hooked", result[0].detach().clone())

    with contextlib.ExitStack() as hooks:
        if step.observer == "layer hook":
            layers[1].register_forward_hook(note)
        if step.observer == "passing hook":
            hooks.enter_context(inner.register_forward_hook(note))
        run = functools.partial(apart, model) if is_stock and step.layout == "packed" else model
        with torch.autocast(device.type, torch.bfloat16, step.autocast):
            output = run(**batch, **options)
            if step.observer == "tuple":
                seen["items"] = len(model(**batch, **options, return_dict=False))
    if step.observer == "late hook":
        inner.register_forward_hook(lambda *_: None)
    if step.observer == "logits hook":
        ramp = torch.linspace(0, 1, step.length, device=device)[:, None]
        output.logits.register_hook(lambda grad: grad * ramp.to(grad.dtype))
    if step.observer == "retain_grad":
        kept = output.logits, output.hidden_states[1]
        for each in kept:
            each.retain_grad()
    if step.observer == "cache" and output.get("past_key_values", output.get("cache")) is not None:
        seen["cache"] = [getattr(layer, "keys", None) for layer in output.past_key_values.layers]

    loss = loss_of(step, output, batch)
    if step.observer == "edit":
        output.logits.detach().mul_(2)
    parameters = [p for p in model.parameters() if p.requires_grad]
    seen["returned"] = differentiate(step, loss, output, parameters)
    if step.observer == "retain_grad":
        seen["kept"] = [each.grad for each in kept]
    with torch.no_grad():
        model.get_output_embeddings().weight.data.mul_(3)
    gradients = {name: p.grad for name, p in model.named_parameters()}
    logits = output.logits
    return seen, loss, logits, logits.stride(), output.hidden_states, gradients


def assert_same(found, expected, tolerance, exact):
    """Beyond the tolerance, it may be three times as far from stock as stock is from `exact`."""
    found, expected = (tree_flatten_with_path(each)[0] for each in (found, expected))
    exact = dict(tree_flatten_with_path(exact)[0])
    assert [path for path, _ in found] == [path for path, _ in expected]
    gradients = [x for path, x in expected if path[0].idx == 5 and x is not None]
    # Some gradients, such as that of a key's bias, are zero but for rounding.
    floor = 0.02 * max((x.nan_to_num().double().norm() for x in gradients), default=0)
    for (path, ours), (_, stock) in zip(found, expected, strict=True):
        if not isinstance(stock, torch.Tensor):
            assert ours == stock, keystr(path)
            continue
        assert (ours.shape, ours.dtype) == (stock.shape, stock.dtype), keystr(path)
        assert torch.equal(ours.isnan(), stock.isnan()), keystr(path)
        ours, stock = (x.detach().nan_to_num().double() for x in (ours, stock))
        allowed = tolerance * (stock.norm() + floor * (path[0].idx == 5))
        allowed += 3 * (stock - exact[path].detach().nan_to_num().double()).norm()
        assert (ours - stock).norm() <= allowed, keystr(path)


def check(step, device):
    """Returns whether any kernel ran."""
    is_packed, is_rounded = step.layout == "packed", step.autocast or step.backward == "autocast"
    # Stock's run of each sample alone has other hooks, caches and graphs than a packed row has.
    hypothesis.assume(not is_packed or step.observer in (None, "late hook", "hidden states"))
    # A batched gradient that is retained outlives its batch, and can no longer be compared.
    hypothesis.assume((step.observer, step.backward) != ("retain_grad", "batched"))
    hypothesis.assume((step.family, step.adapter) != ("mixtral", "dora"))  # PEFT refuses it.
    # One rounding can change a router's choice, and second derivatives magnify it.
    hypothesis.assume(
        not (step.autocast and (step.family == "mixtral" or step.backward == "create_graph"))
    )
    try:
        with warpfit.disabled():
            exact = expected = observe(step, device, is_stock=True)
            if is_rounded:
                backward = "once" if step.backward == "autocast" else step.backward
                exact = observe(
                    replace(step, autocast=False, backward=backward), device, is_stock=True
                )
    except (RuntimeError, NotImplementedError):
        hypothesis.reject()
    hypothesis.assume(expected[1].isfinite())
    with pytest.MonkeyPatch.context() as patch:
        if step.chunks:
            patch.setattr(logits_memory, "chunk_rows", lambda *_: 8)
        launches = warpfit.stats()["launches"]
        found = observe(step, device, is_stock=False)
    try:
        assert_same(found, expected, 0.03 if is_rounded else 5e-4, exact)
    except AssertionError:
        # Stock's rounding error is one draw, and may be a small one. A fault shows at any weights.
        if step.weights_seed or not is_rounded:
            raise
        for seed in (1, 2, 3):
            check(replace(step, weights_seed=seed), device)
    return warpfit.stats()["launches"] > launches


def test_a_step_shows_what_stock_shows(device):
    families, examples = (ALL, 100) if differential.is_long() else (QUICK, 60)
    rows = Rows()
    for seed in differential.seeds():
        ran = differential.explore(steps(families), lambda x: check(x, device), seed, examples)
        assert sum(ran) > len(ran) / 2, "too few of the steps ran a kernel to show anything"
    assert rows.replaced("padding"), "no step skipped its padding"
