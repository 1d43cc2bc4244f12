"""One export serves every card. Each card's steps run on Hopper or in emulation, and compile."""

import copy
import re
import shutil

import pytest
import tiny_models
import torch
import transformers
from exported import FROZEN, Running, choose_steps_as_on, plan_of
from hopper import is_there
from torch import nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

import warpfit
from warpfit import _native
from warpfit._compat.pytree import tree_leaves
from warpfit._hf.export.decoder import Decoder
from warpfit._tools.cli import main


@pytest.fixture(autouse=True)
def _stock():
    with warpfit.disabled(), torch.no_grad():
        yield


@pytest.fixture(scope="module")
def card():
    """Hopper can run the steps of every card. Without it the CPU emulates them."""
    return torch.device("cuda" if is_there() else "cpu")


def running_on(card, folder):
    return Running(folder, card, emulate=card.type == "cpu")


@pytest.fixture(scope="module")
def decoder(card, tmp_path_factory):
    sizes = {"num_hidden_layers": 1, "head_dim": 64, "initializer_range": 0.1}
    model = tiny_models.model("qwen3-4b", card, torch.bfloat16, **sizes).eval()
    warpfit.export(model, folder := tmp_path_factory.mktemp("decoder") / "out")
    return model, folder


def assert_as_accurate(ours, stock, exact):
    assert (ours - exact).norm() <= 1.5 * (stock - exact).norm()


@pytest.mark.parametrize(
    ("sm", "templates"),
    [
        (80, {"_linear_mma"}),
        (90, {"_gemm", "_gemm_glu", "_prologue", "_skinny_gemm", "_attention"}),
    ],
)
def test_a_decoder_s_steps(sm, templates, decoder, card, tmp_path):
    model, folder = decoder[0], shutil.copytree(decoder[1], tmp_path / "out")
    choose_steps_as_on(sm, folder)
    running, wide = running_on(card, folder), copy.deepcopy(model).float()
    ids = tiny_models.tokens(2, 83, card)
    zero, starts = ids.new_tensor([0]), ids.new_tensor([0, 5])
    shape = 2, model.config.num_key_value_heads, 256, 64
    caches = {name: ids.new_empty(shape, dtype=torch.bfloat16) for name in ("keys.0", "values.0")}
    for first, end in (0, 70), (70, 82), (82, 83):
        given = {"input_ids": ids[:, first:end], "position": zero + first, "starts": starts}
        ours = running(given | caches, ["logits"])["logits"]
        stock, exact = (Decoder(x)(ids[:, :end], zero, starts)["logits"] for x in (model, wide))
        assert_as_accurate(ours, stock, exact)

    # Only generation knows that a prompt starts its cache, and has no padding.
    ((token,),) = running.model.generate(ids[:1].tolist(), 1)
    logits = wide(ids[:1]).logits[0, -1]
    assert logits[token] >= logits.max() - 0.02 * logits.abs().max()
    assert templates | {"_flash_attention"} <= running.templates()


@pytest.mark.parametrize(("family", "sm"), [("qwen3_moe", 90), ("gpt_oss", 80)])
def test_a_mixture_decodes_on_kernels_for_a_few_tokens(family, sm, card, tmp_path):
    sizes = {"hidden_size": 64, "intermediate_size": 32, "num_hidden_layers": 1, "vocab_size": 8}
    sizes |= {"num_experts_per_tok": 2, "num_local_experts": 6, "moe_intermediate_size": 32}
    torch.manual_seed(1)  # It gives the router no tie, for which a CPU has another rule.
    config = transformers.AutoConfig.for_model(family, initializer_range=0.2, **sizes)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    (block,) = (each.mlp for each in model.model.layers)
    block.config, x = model.config, torch.randn(1, 12, model.config.hidden_size).bfloat16()
    block, x = block.to(card), x.to(card)
    warpfit.export(block, folder := tmp_path / "out", [x], lengths={"hidden_states": [None, "n"]})
    choose_steps_as_on(sm, folder)
    outputs = [each["name"] for each in plan_of(folder)["buffers"] if each["role"] == "output"]
    for tokens, template in (3, "_experts_up"), (12, "_combine"):
        running = running_on(card, folder)
        ours = running({"hidden_states": x[:, :tokens]}, outputs)[outputs[0]]
        stock = tree_leaves(block(x[:, :tokens]))[0]
        assert (ours - stock).norm() <= 0.02 * stock.norm()
        assert running.templates() & {"_experts_up", "_combine"} == {template}


class Attention(nn.Module):
    def forward(self, q, k, v, mask=None, is_causal=False):
        return functional.scaled_dot_product_attention(
            q, k, v, mask, is_causal=is_causal, enable_gqa=True
        )


@pytest.mark.parametrize(
    ("dtype", "widths", "masking"),
    [
        (torch.float16, (64, 64), "causal"),
        (torch.bfloat16, (72, 40), "bool"),
        (torch.bfloat16, (256, 256), "bias"),
        (torch.float16, (20, 20), "none"),
    ],
)
def test_attention_on_tensor_cores(dtype, widths, masking, card, tmp_path):
    torch.manual_seed(0)
    shapes = {"q": (2, 4, 67, widths[0]), "k": (2, 2, 90, widths[0]), "v": (2, 2, 90, widths[1])}
    tensors = {name: torch.randn(shape).to(card, dtype) for name, shape in shapes.items()}
    if masking in ("bool", "bias"):
        bias = torch.randn(2, 1, 67, 90).to(card, dtype)
        tensors["mask"] = bias if masking == "bias" else bias > 0
    settings = {"is_causal": masking == "causal"}
    warpfit.export(Attention(), tmp_path / "out", tensors | settings)
    running = running_on(card, tmp_path / "out")
    wide = {name: x.double() if x.is_floating_point() else x for name, x in tensors.items()}
    stock, exact = (Attention()(**each, **settings) for each in (tensors, wide))
    assert_as_accurate(running(tensors, ["output"])["output"], stock, exact)
    assert "_flash_attention" in running.templates()


@pytest.mark.parametrize("masking", ["window", "padding", "by head"])
def test_attention_reads_no_tile_of_keys_outside_its_mask(masking, card, tmp_path):
    torch.manual_seed(0)
    q, k, v = (torch.randn(2, 2, tokens, 32).to(card, torch.bfloat16) for tokens in (70, 300, 300))
    keys, queries = torch.arange(300), torch.arange(70)[:, None]
    masks = {
        "window": (keys - queries - 100).abs() < 20,
        "padding": ((keys > 80) & (keys < torch.tensor([[90], [200]])))[:, None, None],
        "by head": ((keys > 80) & (keys < torch.tensor([[90], [200]])))[None, :, None]
        & (queries < 64),
    }
    tensors = {"q": q, "k": k, "v": v, "mask": masks[masking].to(card)}
    with sdpa_kernel(SDPBackend.MATH):  # Unlike cuDNN, it gives zeros if a query sees nothing.
        warpfit.export(Attention(), tmp_path / "out", tensors, lengths={})
        stock = Attention()(**tensors)
        exact = Attention()(q.double(), k.double(), v.double(), tensors["mask"])
    v[:, :, :80] = v[:, :, 200:] = torch.nan
    ours = running_on(card, tmp_path / "out")(tensors, ["output"])["output"]
    assert_as_accurate(ours, stock, exact)


@pytest.mark.parametrize(("rows", "depth", "launches"), [(12, 1048, 2), (270, 264, 1)])
def test_a_deep_product_with_few_tiles_is_split(rows, depth, launches, card, tmp_path):
    torch.manual_seed(0)
    model, x = nn.Linear(depth, 24).bfloat16(), torch.randn(rows, depth).bfloat16()
    model, x = model.to(card), x.to(card)
    warpfit.export(model, folder := tmp_path / "out", [x[:12]])
    choose_steps_as_on(80, folder)
    running = running_on(card, folder)
    ours = running({"input": x}, ["output"])["output"]
    assert_as_accurate(ours, model(x), copy.deepcopy(model).double()(x.double()))
    assert "_linear_mma" in running.templates()
    assert running.runtime.stats()["launches"] == launches + 1  # The last copies the result out.


@pytest.mark.parametrize(("arch", "product"), [("sm_75", "_linear_mma"), ("sm_90", "_gemm")])
def test_it_compiles_for_a_card_that_is_not_here(arch, product, decoder, tmp_path):
    command = "prewarm", decoder[1], "-o", tmp_path / "a.wfb", "--arch", arch
    assert main([*map(str, command), "--lengths", "tokens=1-160"]) == 0
    records = _native.inspect_cache(bytes(tmp_path / "a.wfb"))
    assert {record["target"] for record in records} == {arch}
    assert {product, "_flash_attention", "_sample"} <= {record["template"] for record in records}


def test_a_frozen_process_generates_from_a_bundle(device, tmp_path):
    model = tiny_models.model("llama-3.1-8b", device, num_hidden_layers=1).eval()
    folder, bundle = tmp_path / "out", tmp_path / "kernels.wfb"
    warpfit.export(model, folder)
    assert (
        main(["prewarm", str(folder), "-o", str(bundle), "--lengths", "batch=1-2 tokens=1-12"]) == 0
    )
    frozen = Running(folder, device, bundles=str(bundle), mode=FROZEN)
    for prompts in [[5]], [[5, 6, 7, 8, 9, 10, 11], [4, 3]]:
        assert frozen.model.generate(prompts, 5) == Running(folder, device).model.generate(
            prompts, 5
        )
    assert frozen.runtime.stats()["compiles"] == 0
    with pytest.raises(RuntimeError, match=r"is frozen.* batch=40 .*--lengths"):
        frozen.model.generate([[5]] * 40, 1)


def test_a_recorded_workload_has_no_line_that_needs_the_export(
    decoder, card, tmp_path, monkeypatch
):
    monkeypatch.setenv("WARPFIT_RECORD", str(workload := tmp_path / "work.toml"))
    Running(shutil.copytree(decoder[1], tmp_path / "out"), card).model.generate([[5, 6]], 2)
    assert set(re.findall(r"(?m)^\w+", workload.read_text())) == {"_sample", "_next_step"}
