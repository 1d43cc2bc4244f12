"""An exported forward pass gives PyTorch's results, at lengths that the export has not seen."""

import pytest
import tiny_models
import torch
import transformers
from exported import Running
from torch import nn
from user_modules import Applies

import warpfit

_SIZES = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}


@pytest.fixture(autouse=True)
def _exact_stock():
    torch.manual_seed(0)
    with warpfit.disabled(), torch.no_grad(), torch.backends.cudnn.flags(allow_tf32=False):
        yield


def assert_same(model, inputs, name, folder):
    running = Running(folder, next(iter(inputs.values())).device)
    stock = model(**inputs)
    stock = stock if name == "output" else stock[name]
    for _ in range(3):
        torch.testing.assert_close(running(inputs, [name])[name], stock, rtol=1e-4, atol=1e-5)
    assert running.runtime.stats()["graph_replays"] >= 1
    return running


def test_modernbert_with_padding_and_a_window(device, tmp_path):
    config = transformers.ModernBertConfig(
        **_SIZES,
        **{f"{name}_token_id": 0 for name in ("pad", "bos", "eos", "cls", "sep")},
        num_hidden_layers=2,
        vocab_size=99,
        local_attention=8,
        initializer_range=0.2,
    )
    model = transformers.ModernBertModel(config).to(device).eval()

    def inputs(batch, tokens):
        mask = torch.arange(tokens) < tokens - torch.arange(batch)[:, None]
        given = {"input_ids": torch.randint(99, (batch, tokens)), "attention_mask": mask.long()}
        return {name: x.to(device) for name, x in given.items()}

    made = warpfit.export(model, tmp_path / "out", inputs(2, 12))
    assert made.tensors["last_hidden_state"] == "f32[batch, tokens, 32]"
    running = assert_same(model, inputs(4, 71), "last_hidden_state", tmp_path / "out")
    assert "_flash_attention" in running.templates()
    if tiny_models.IS_VERSION_4:  # Given no mask, it looks for padding among the ids.
        return
    ids = {"input_ids": inputs(2, 3)["input_ids"]}  # These fit the window, and have no mask.
    assert warpfit.export(model, tmp_path / "out", ids).requirements == []
    assert_same(
        model, {"input_ids": inputs(1, 30)["input_ids"]}, "last_hidden_state", tmp_path / "out"
    )


@pytest.mark.parametrize(
    "config",
    [
        transformers.ViTConfig(**_SIZES, num_hidden_layers=1, image_size=32, patch_size=8),
        transformers.ResNetConfig(embedding_size=8, hidden_sizes=[16, 32], depths=[1, 1]),
    ],
    ids=lambda config: config.model_type,
)
def test_image_classifiers(config, device, tmp_path):
    model = transformers.AutoModelForImageClassification.from_config(config).to(device)
    model(images := torch.randn(17, 3, 32, 32, device=device))  # Moves the norms' statistics.
    made = warpfit.export(model.eval(), tmp_path / "out", {"pixel_values": images[:2]})
    assert made.requirements == []
    assert_same(model, {"pixel_values": images}, "logits", tmp_path / "out")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_library_s_limits_do_not_become_the_plan_s(dtype, device, tmp_path):
    def attend(x):
        heads = x.unflatten(2, (2, 16)).transpose(1, 2)
        mask = x[:, None, None, :, 0] > -9
        return nn.functional.scaled_dot_product_attention(heads, heads, heads, mask)

    x, lengths = torch.randn(2, 16, 32).to(device, dtype), {"x": ["batch", "tokens"]}
    made = warpfit.export(Applies(attend), tmp_path / "out", [x], lengths=lengths)
    assert made.requirements == []


def test_convolutions_of_every_kind(device, tmp_path):
    layers = nn.Sequential(
        nn.Conv2d(4, 8, 3, padding=2, dilation=2, groups=2),
        nn.Conv2d(8, 8, 3, stride=2, groups=8),
        nn.ConvTranspose2d(8, 4, 3, stride=2),
        nn.Flatten(2),
        nn.Conv1d(4, 6, 5, padding="same"),
    )
    model = Applies(layers).to(device)
    warpfit.export(model, tmp_path / "out", [torch.randn(2, 4, 9, 9, device=device)])
    assert_same(model, {"x": torch.randn(70, 4, 9, 9, device=device)}, "output", tmp_path / "out")


def test_many_tensors_side_by_side(device, tmp_path):
    model = Applies(lambda x: torch.cat([x[:, :1] * n + x[:, n:] for n in range(21)], 1))
    warpfit.export(model, tmp_path / "out", [x := torch.randn(2, 20, device=device)])
    assert_same(model, {"x": x}, "output", tmp_path / "out")


def test_a_weight_that_gives_only_its_dtype(device, tmp_path):
    idle, weight = torch.randn(2, 5, device=device)
    model = Applies(lambda x: x.type_as(idle) * weight)
    warpfit.export(model, tmp_path / "out", [x := torch.randn(2, 5, device=device)])
    assert_same(model, {"x": x}, "output", tmp_path / "out")


def test_named_lengths_and_what_they_must_meet(device, tmp_path):
    model = Applies(lambda x: x.view(3, -1, 4).softmax(1))
    x = torch.randn(3, 8, device=device)
    made = warpfit.export(model, tmp_path / "out", [x], lengths={"x": [None, "width"]})
    assert made.tensors["x"] == "f32[3, width]"
    running = assert_same(model, {"x": x.repeat(1, 5)}, "output", tmp_path / "out")
    with pytest.raises(RuntimeError, match=r"requires .*, but width=10"):
        running({"x": x.new_ones(3, 10)}, ["output"])
    with pytest.raises(RuntimeError, match=r"'x' is f32\[2, 8\], but must be f32\[3, width\]"):
        running({"x": x[:2]}, ["output"])


def _inverse(x):
    return torch.linalg.inv(x + 1)


def _branch(x):
    return x if x.sum() > 0 else -x


def _drop(x):
    return nn.functional.dropout(x, 0.5)


@pytest.mark.parametrize(
    ("function", "line"), [(_inverse, "linalg.inv"), (_branch, "x.sum() > 0"), (_drop, "eval()")]
)
def test_a_refusal_names_the_line_and_keeps_the_last_export(function, line, device, tmp_path):
    x = torch.randn(2, 4, 4, device=device)
    warpfit.export(Applies(torch.relu), tmp_path / "out", [x])
    with pytest.raises(warpfit.Error, match="cannot be exported") as refusal:
        warpfit.export(Applies(function), tmp_path / "out", [x])
    assert f"{__file__}:{function.__code__.co_firstlineno + 1}: " in str(refusal.value)
    assert line in str(refusal.value)
    assert [each.name for each in tmp_path.iterdir()] == ["out"]
    assert_same(Applies(torch.relu), {"x": x}, "output", tmp_path / "out")


def test_a_plan_that_differs_from_pytorch_is_not_written(tmp_path):
    factors = iter(range(1, 9))
    with pytest.raises(warpfit.Error, match=r"nothing is exported: .* from PyTorch"):
        warpfit.export(Applies(lambda x: x * next(factors)), tmp_path / "out", [torch.ones(2, 4)])
    assert list(tmp_path.iterdir()) == []


def test_a_folder_of_other_files_is_left_alone(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(warpfit.Error, match="holds other files"):
        warpfit.export(Applies(torch.relu), tmp_path, [torch.ones(2, 4)])
    assert [each.name for each in tmp_path.iterdir()] == ["notes.txt"]
