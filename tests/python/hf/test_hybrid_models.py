"""Models with gated delta-net layers under `warpfit.auto`."""

import contextlib
import copy
import json
import sys

import pytest
import tiny_models
import torch
import transformers
from against_stock import gradients, watching
from generation import beside_stock, generate, prompt
from kernel_spy import spying
from replicas import COMMAND, MODEL_JOB, replica, run
from steps import Rows, assert_near
from torch import nn

import warpfit
import warpfit.auto
from warpfit._compile.layer import build
from warpfit._compile.passes import compile_ahead
from warpfit._core.errors import Error
from warpfit._ops.boundaries import KEYWORD, Boundaries

_SMALL = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "head_dim": 32,
    "initializer_range": 0.1,
}
SLOW = pytest.mark.slow
_NEXT = {"num_experts": 0, "max_position_embeddings": 512}


def tiny(device, family="qwen3.5", dtype=torch.float32, **overrides):
    if "qwen3_5_text" not in transformers.CONFIG_MAPPING:
        pytest.skip(f"Transformers {transformers.__version__} has no Qwen3.5")
    config = tiny_models.config("qwen3.5-4b", **_SMALL | overrides)
    config.rope_parameters["mrope_section"] = [2, 1, 1]
    if family == "qwen3-next":
        settings = config.to_dict() | _NEXT | {"rope_parameters": None}
        config = transformers.AutoConfig.for_model(**settings | {"model_type": "qwen3_next"})
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="sdpa")
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if parameter.dim() == 1:
                parameter.add_(0.2 * torch.randn_like(parameter))
            if name.endswith("A_log"):  # A fresh model forgets at once, which would hide a leak.
                parameter.uniform_(-4, 0)
    model.generation_config.eos_token_id = None
    return model.to(device, dtype).train()


def recurrence(query, key, value, g, beta, **_):
    """The rule from its definition, with nothing from warpfit or from Transformers."""
    query, key = (x.repeat_interleave(value.shape[2] // x.shape[2], 2) for x in (query, key))
    query, key = (x / (x.square().sum(-1, keepdim=True) + 1e-6).sqrt() for x in (query, key))
    state, outputs = key.new_zeros(*key[:, 0].shape, value.shape[-1]), []
    for q, k, v, decay, rate in zip(
        *(x.unbind(1) for x in (query, key, value, g, beta)), strict=True
    ):
        state = state * decay.exp()[..., None, None]
        error = v - torch.einsum("bhk,bhkv->bhv", k, state)
        state = state + torch.einsum("bh,bhk,bhv->bhkv", rate, k, error)
        outputs.append(torch.einsum("bhk,bhkv->bhv", q, state) / q.shape[-1] ** 0.5)
    return torch.stack(outputs, 1), None


def backward_from(logits):
    ramp = torch.linspace(-1, 2, logits.numel(), device=logits.device).view(logits.shape)
    (logits.float().log_softmax(-1) * ramp).sum().backward()


def exactly(model, samples):
    """The logits as one row, and the gradients, in float64 and with each sample run alone."""
    twin = copy.deepcopy(model).double()
    home = sys.modules[type(getattr(model, "get_base_model", lambda: model)()).__module__]
    with warpfit.disabled(), pytest.MonkeyPatch.context() as patch:
        twin(samples[0][None])  # Its classes are met while they still name their own rule.
        patch.setattr(home, "torch_chunk_gated_delta_rule", recurrence)
        logits = torch.cat([twin(ids[None], use_cache=False).logits[0] for ids in samples])
        backward_from(logits)
    return [each.detach().float() for each in (logits, *gradients(twin))]


def step(model, ids, **arguments):
    model.zero_grad()
    logits = model(ids, **arguments).logits.flatten(0, 1)
    backward_from(logits)
    return [each.detach().float() for each in (logits, *gradients(model))]


@contextlib.contextmanager
def launching():
    """The templates that are called, each with its arguments."""
    calls = []

    def note(name, kernel, values):
        calls.append((name, values))
        kernel(*values)

    with spying(note):
        yield calls


def assert_kernels_ran(calls):
    names = {name for name, _ in calls}
    for op in ("causal_conv", "delta_rule", "gated_rms_norm"):
        assert {op, f"{op}_backward"} <= names


@pytest.mark.parametrize("family", ["qwen3.5", "qwen3-next"])
def test_training_follows_the_recurrence(family, device):
    model, ids = tiny(device, family), tiny_models.tokens(2, 70, device)
    with watching() as seen, launching() as calls:
        ours = step(model, ids)
    assert_near(ours, exactly(model, ids), 1e-4)
    assert_kernels_ran(calls)
    assert not seen.left
    layer = seen.replaced[type(model.model.layers[0]).__name__]
    assert {"gated_rms_norm", "rms_norm_rotary", "swiglu"} <= layer
    (q, _, v, *_), *_ = (values for name, values in calls if name == "delta_rule")
    assert (q.shape[2], v.shape[2]) == (2, 4)


def test_a_second_model_of_other_widths_is_fused_like_the_first(device):
    for hidden_size, head_dim in ((48, 64), (80, 16)):
        kinds = {"layer_types": ["full_attention"], "num_hidden_layers": 1}
        model = tiny(device, hidden_size=hidden_size, head_dim=head_dim, **kinds)
        with torch.no_grad(), watching() as seen:
            model(tiny_models.tokens(device=device), use_cache=False)
        assert "rms_norm_rotary" in seen.replaced[type(model.model.layers[0]).__name__]


@SLOW
def test_all_such_layers_share_one_trace(device, monkeypatch):
    traced, trace = [], build.trace
    monkeypatch.setattr(build, "trace", lambda *args: traced.append(args[1][0]) or trace(*args))
    kinds = ["linear_attention"] * 3 + ["full_attention"]
    model = tiny(device, num_hidden_layers=4, layer_types=kinds, linear_num_key_heads=1)
    with torch.no_grad():
        model(tiny_models.tokens(device=device), use_cache=True)
    assert [traced.count(layer) for layer in model.model.layers[:3]] == [1, 0, 0]


@SLOW
@pytest.mark.parametrize("lengths", [[13], [5, 8]], ids=str)
def test_a_layer_s_kernels_are_compiled_before_it_runs(lengths, device, monkeypatch):
    monkeypatch.setattr("warpfit._ir.running.COMPILED_AHEAD", (device.type,))
    counts, stock = [], compile_ahead.compile_side_by_side

    def counted(*jobs):
        stock(*jobs)
        counts.append(warpfit.stats()["compiles"])

    monkeypatch.setattr(compile_ahead, "compile_side_by_side", counted)
    layer = tiny(device, linear_value_head_dim=16 + 8 * len(lengths)).model.layers[0]
    x, before = torch.randn(1, 13, 64, device=device, requires_grad=True), warpfit.stats()
    samples = {KEYWORD: Boundaries(lengths, device)} if lengths[1:] else {}
    layer(x, position_embeddings=None, **samples).backward(torch.ones_like(x))
    assert before["compiles"] + 6 <= counts[0] == warpfit.stats()["compiles"]


def packed(device, lengths, by):
    samples = [tiny_models.tokens(1, n, device, seed)[0] for seed, n in enumerate(lengths)]
    arguments = {"position_ids": torch.cat([torch.arange(n) for n in lengths])[None].to(device)}
    if by == "offsets":
        offsets = torch.tensor([0, *lengths], device=device).cumsum(0).int()
        arguments |= {"cu_seq_lens_q": offsets, "cu_seq_lens_k": offsets}
    return samples, torch.cat(samples)[None], arguments


@pytest.mark.parametrize(
    ("family", "by", "checkpointing"),
    [
        ("qwen3.5", "positions", None),
        ("qwen3.5", "offsets", {"use_reentrant": False}),
        ("qwen3.5", "positions", {"use_reentrant": True}),
    ],
    ids=str,
)
def test_packed_samples_do_not_leak(family, by, checkpointing, device):
    model = tiny(device, family)
    samples, ids, arguments = packed(device, [5, 66, 1, 9], by)
    exact = exactly(model, samples)
    if checkpointing:
        model.gradient_checkpointing_enable(checkpointing)
    step(model, ids, **arguments)  # A first call also compiles ahead, on scratch tensors.
    with launching() as calls:
        assert_near(step(model, ids, **arguments), exact, 1e-4)
    assert_kernels_ran(calls)
    assert {
        values[5].tolist() == [0, 5, 71, 72, 81] for n, values in calls if n == "delta_rule"
    } == {True}


@pytest.mark.parametrize("side", ["left", "right"])
def test_a_padded_batch_gives_its_samples_losses(side, device):
    model, ids = tiny(device), tiny_models.tokens(2, 13, device)
    mask = torch.arange(13, device=device) < torch.tensor([[13], [6]], device=device)
    mask = mask if side == "right" else mask.flip(1)
    labels = ids.masked_fill(~mask | (mask.cumsum(1) == 1), -100)
    loss = model(ids, mask.long(), labels=labels).loss
    logits = exactly(model, ids[mask].split([13, 6]))[0]
    assert_near(loss, nn.functional.cross_entropy(logits, labels[mask].roll(-1)), 1e-5)


def test_a_layer_that_mixes_tokens_elsewhere_too_runs_once_a_sample(device):
    class Summing(nn.Linear):
        def forward(self, x):
            return super().forward(x).cumsum(1)

    model = tiny(device)
    model.model.layers[0].linear_attn.in_proj_z.__class__ = Summing
    samples, ids, arguments = packed(device, [5, 7], "positions")
    assert_near(step(model, ids, **arguments), exactly(model, samples), 1e-4)


def test_packed_samples_stay_apart_when_the_kernels_fail(device):
    model = tiny(device)
    samples, ids, arguments = packed(device, [5, 7], "positions")

    def fail(name, kernel, values):
        if name in ("causal_conv", "delta_rule"):
            raise Error(f"no {name} today")
        kernel(*values)

    with spying(fail), watching() as seen, pytest.warns(RuntimeWarning, match="today"):
        ours = step(model, ids, **arguments)
    assert_near(ours, exactly(model, samples), 1e-4)
    assert seen.left["torch_chunk_gated_delta_rule"] == "no delta_rule today"


def test_lora_trains_on_packed_samples(device):
    peft = pytest.importorskip("peft")
    settings = peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False)
    model = peft.get_peft_model(tiny(device), settings)
    samples, ids, arguments = packed(device, [6, 9], "positions")
    with launching() as calls:
        ours = step(model, ids, **arguments)
    assert_near(ours, exactly(model, samples), 1e-4)
    assert_kernels_ran(calls)


def test_a_hook_fires_and_the_kernels_still_run(device):
    model, ids, fired = tiny(device), tiny_models.tokens(device=device), []
    exact = exactly(model, ids)
    model.model.layers[0].linear_attn.in_proj_z.register_forward_hook(lambda *_: fired.append(1))
    with launching() as calls:
        assert_near(step(model, ids), exact, 1e-4)
    assert fired == [1]
    assert_kernels_ran(calls)


@pytest.mark.parametrize("autocasts", [pytest.param(False, marks=SLOW), True])
def test_bfloat16_is_as_close_to_the_recurrence_as_stock(autocasts, device):
    model = tiny(device, dtype=torch.float32 if autocasts else torch.bfloat16)
    ids = tiny_models.tokens(2, 70, device)
    exact = exactly(model, ids)

    def error():
        model.zero_grad()
        with torch.autocast(device.type, torch.bfloat16, enabled=autocasts):
            logits = model(ids, use_cache=False).logits.flatten(0, 1)
        assert logits.dtype == torch.bfloat16
        backward_from(logits)
        pairs = zip((logits, *gradients(model)), exact, strict=True)
        return torch.stack([(x - truth).norm() / truth.norm() for x, truth in pairs]).median()

    with launching() as calls:
        ours = error()
    assert_kernels_ran(calls)
    with warpfit.disabled():
        assert ours <= error() + torch.finfo(torch.bfloat16).eps / 2


@pytest.mark.parametrize("pieces", [(9, 2, 1, 1), pytest.param((2, 11), marks=SLOW)], ids=str)
def test_a_cache_continues_a_left_padded_prompt(pieces, device):
    model, ids = tiny(device).eval(), tiny_models.tokens(1, 13, device)
    mask = (torch.arange(13, device=device) >= 1)[None].long()
    cache, logits, end = transformers.DynamicCache(config=model.config), [], 0
    with torch.no_grad(), watching() as seen:
        for piece in ids.split(pieces, 1):
            end += piece.shape[1]
            logits.append(model(piece, mask[:, :end], past_key_values=cache).logits[0])
    assert_near(torch.cat(logits)[1:], exactly(model, ids[:, 1:])[0], 1e-4)
    assert seen.replaced["torch_chunk_gated_delta_rule"] == {"delta_rule"}
    assert not [subject for subject in seen.left if subject.startswith("Qwen")]
    assert ("causal_conv1d_update" in seen.replaced) == (1 in pieces)


def test_a_layer_that_asks_about_its_state_after_updating_it_gets_the_new_answer(device):
    class Layer(nn.Module):
        def forward(self, x, cache):
            cache.update_conv_state(x.mT, 0, conv_kernel_size=4)
            return nn.functional.silu(x) * x if cache.has_previous_state(0) else x.softmax(-1) * 0

    x = torch.randn(1, 5, 8, device=device)
    cache = transformers.DynamicCache(config=tiny(device).config)
    assert_near(Layer()(x, cache), nn.functional.silu(x) * x, 1e-5)


@SLOW
def test_torch_compile_takes_a_patched_layer_whole(device):
    mixer, x = tiny(device).model.layers[0].linear_attn, torch.randn(1, 9, 64, device=device)
    ours = mixer(x)
    transformers.activations.ACT2FN["silu"](x)  # The layer builds one, whose class is now patched.
    assert_near(torch.compile(mixer, backend="eager", fullgraph=True)(x), ours, 1e-4)


def test_a_function_that_computes_something_else_is_left_alone(device, monkeypatch):
    def clipped_rule(query, key, value, g, beta, **options):
        return stock(query, key, value, g, beta.clamp(max=1), **options)

    class Mixer(nn.Module):
        def forward(self, x):
            return rule(x, x, x, -x[..., 0].abs(), x[..., 1], use_qk_l2norm_in_kernel=True)[0]  # noqa: F821

    stock = sys.modules[type(tiny(device)).__module__].torch_chunk_gated_delta_rule
    monkeypatch.setitem(globals(), "rule", clipped_rule)
    rows = Rows()
    with warpfit.disabled():
        Mixer()(torch.randn(1, 5, 2, 8, device=device))
    assert globals()["rule"] is clipped_rule
    assert list(rows.left("rule")) == [
        "the library's function computes something other than the kernel"
    ]


@SLOW
def test_a_prewarmed_model_trains_and_generates_frozen(device, tmp_path):
    tiny(device).config.save_pretrained(tmp_path / "model")
    bundle, ranges = tmp_path / "kernels.wfb", ("--tokens", "1-200", "--batch", "1-3")
    run(*COMMAND, "prewarm", tmp_path / "model", *ranges, "-o", bundle)
    served = run(sys.executable, "-c", MODEL_JOB, tmp_path / "model", **replica(bundle))
    assert json.loads(served.stdout)["compiles"] == 0
    assert "runs as stock" not in served.stderr


def assert_same_states(ours, stock):
    mine, its = (result.past_key_values.layers[0] for result in (ours, stock))
    torch.testing.assert_close(
        *((each.conv_states, each.recurrent_states) for each in (mine, its)), rtol=1e-4, atol=1e-4
    )


@pytest.mark.parametrize("family", ["qwen3.5", pytest.param("qwen3-next", marks=SLOW)])
def test_generate_follows_the_recurrence(family, device):
    model = tiny(device, family).eval()
    ours, stock = beside_stock(model, prompt(device))
    assert_same_states(ours, stock)
    exact = exactly(model, ours.sequences[:1, :-1])[0]
    assert_near(torch.stack(ours.logits)[:, 0], exact[4:], 1e-4)


def test_the_multimodal_class_generates_text_the_same_way(device):
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
    text = tiny(device).config.to_dict()
    config = transformers.Qwen3_5Config(
        text_config=text, vision_config=vision | {"out_hidden_size": 64}
    )
    model = transformers.Qwen3_5ForConditionalGeneration(config).to(device).eval()
    model.generation_config.eos_token_id = None
    assert_same_states(*beside_stock(model, prompt(device)))


def test_a_step_that_was_started_early_leaves_no_trace_in_the_states(device):
    model, inputs = tiny(device).eval(), prompt(device, batch=1)
    stop = int(generate(model, inputs).sequences[0, -3])
    ours, stock = beside_stock(model, inputs, eos_token_id=stop, pad_token_id=0)
    assert 7 <= ours.sequences.shape[1] <= 10
    assert_same_states(ours, stock)


def test_a_decoded_layer_makes_its_gates_in_the_kernel(device):
    model = tiny(device).eval()
    with launching() as calls:
        generate(model, prompt(device), max_new_tokens=2)
    names = [name for name, _ in calls]
    at = names.index("delta_step")
    assert names[at - 3 : at + 3] == [
        *("matvec", "matvec", "conv_step", "delta_step", "gated_rms_norm", "matvec")
    ]
    assert calls[at][1][-2] is model.model.layers[0].linear_attn.A_log
