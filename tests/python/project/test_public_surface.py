"""What users may rely on in every later release. A line here may be added, but not changed."""

import argparse
import importlib
import inspect
import pickle
import pkgutil
import re
import subprocess
import sys
from unittest import mock

import pytest
import torch
from manual import PAGES, ROOT

import warpfit
from warpfit._core import switch
from warpfit._tools import cli

MODULES = ("auto", "ops", "optim", "pack")
_NORM = "weight=None, eps=1e-06, *, offset=0.0, rounding='before_weight'"
_LOSS = "ignore_index=-100, reduction='mean', label_smoothing=0.0, scale=1.0, softcap=None"

SIGNATURES = {
    "Template": "(path)",
    "Template.__call__": "(self, /, *args, **kwargs)",
    "Template.configuration": "(self, /, *args, **kwargs)",
    "custom_op": "(template, reference, backward=None)",
    "disabled": "()",
    "export": "(model, path, inputs=None, *, lengths=None)",
    "graphed": "(step, *, max_graphs=16)",
    "report": "()",
    "stats": "()",
    "ops.add_rms_norm": f"(x, residual, {_NORM})",
    "ops.cross_entropy": f"(logits, labels, *, {_LOSS})",
    "ops.geglu": "(gate, up=None, approximate='none')",
    "ops.gelu": "(x, approximate='none')",
    "ops.layer_norm": "(x, weight=None, bias=None, eps=1e-05)",
    "ops.linear_cross_entropy": f"(hidden, weight, labels, *, bias=None, {_LOSS}, chunk_rows=4096)",
    "ops.rms_norm": f"(x, {_NORM})",
    "ops.rms_norm_add": f"(x, residual, {_NORM})",
    "ops.rms_norm_rotary": (
        "(x, weight, cos, sin, eps=1e-06, *, offset=0.0, rounding='before_weight', unsqueeze_dim=1)"
    ),
    "ops.rope": "(q, k, cos, sin, unsqueeze_dim=1)",
    "ops.rotary": "(x, cos, sin, unsqueeze_dim=1)",
    "ops.rotate_half": "(x)",
    "ops.silu": "(x)",
    "ops.softmax": "(x, dim=-1, dtype=None)",
    "ops.swiglu": "(gate, up=None)",
    "optim.AdamW": "(params, *args, **kwargs)",
    "optim.AdamW.step": "(self, closure=None)",
    "pack.Collator": "(budget=None, *, truncate=False)",
    "pack.Collator.__call__": "(self, samples)",
    "pack.Dataset": "(samples, budget, *, lengths=None, truncate=False, seed=0, world_size=None)",
    "pack.Sampler": "(lengths, budget, *, truncate=False, seed=0, rank=None, world_size=None)",
    "pack.Sampler.set_epoch": "(self, epoch)",
}

FLAGS = {
    "warpfit": "--version",
    "warpfit bench": (
        "MODEL --job=full|lora|qlora|generate --batch --tokens --new-tokens --checkpointing "
        "--dtype=bfloat16|float16|float32 --device --stacks=stock|liger|compile|reduce-overhead|"
        "unsloth|unsloth-offloaded|warpfit --timeout --json --chart"
    ),
    "warpfit cache": "",
    "warpfit cache clear": "--json PATH",
    "warpfit cache list": "--json PATH",
    "warpfit cache merge": "--json SOURCES -o --output",
    "warpfit cache prune": "--json PATH --mib",
    "warpfit cache show": "--json PATH --name",
    "warpfit cache verify": "--json PATH",
    "warpfit check": "TEMPLATE --against --backward --set --device --timeout --register --json",
    "warpfit doctor": "",
    "warpfit export": (
        "SOURCE -o --output --dtype=bfloat16|float16|float32 --device --adapter --forward"
    ),
    "warpfit inspect": "TEMPLATE KEY --json --plot --code --configuration --device --arch",
    "warpfit optimize": (
        "SOURCE -o --output --report --device --dtype=bfloat16|float16|float32 --eval "
        "--no-compile --seconds --batch --tokens --write --url --model --rounds --minutes "
        "--total-tokens --reply-tokens --patience --timeout"
    ),
    "warpfit prewarm": (
        "SOURCE -o --output --template --lengths --device --arch --tokens --batch "
        "--use=train|generate --dtype=bfloat16|float16|float32 --autocast=bfloat16|float16 "
        "--save-workload"
    ),
    "warpfit run": "--report --verify -m COMMAND",
    "warpfit write": (
        "SOURCE -o --output --dry-run --device --dtype=bfloat16|float16|float32 --eval --url "
        "--model --rounds --minutes --total-tokens --reply-tokens --patience --timeout"
    ),
}

VARIABLES = {
    *("WARPFIT_BUNDLES", "WARPFIT_CACHE", "WARPFIT_CACHE_MIB", "WARPFIT_DISABLE", "WARPFIT_LOG"),
    *("WARPFIT_MODE", "WARPFIT_NVRTC", "WARPFIT_RECORD", "WARPFIT_TUNE_SECONDS"),
    *("WARPFIT_API_KEY", "WARPFIT_LINEINFO"),
}


def public(names):
    return {name for name in names if not name.startswith("_") or name == "__call__"}


def bare_signature(function):
    parameters = inspect.signature(function).parameters.values()
    return str(inspect.Signature([each.replace(annotation=each.empty) for each in parameters]))


def signatures_in(owner, names, prefix):
    for name in public(names) - {*MODULES, "Error"}:
        member = getattr(owner, name)
        yield prefix + name, bare_signature(member)
        if inspect.isclass(member):
            yield from signatures_in(member, vars(member), f"{prefix}{name}.")


def test_python_names_and_signatures():
    modules = (each.name for each in pkgutil.iter_modules(warpfit.__path__))
    assert public(filter(str.isidentifier, modules)) == set(MODULES)
    found = dict(signatures_in(warpfit, dir(warpfit), ""))
    for name in MODULES:
        module = importlib.import_module(f"warpfit.{name}")
        found |= signatures_in(module, dir(module), f"{name}.")
    assert found == SIGNATURES
    assert issubclass(warpfit.Error, RuntimeError)
    assert re.fullmatch(r"\d+\.\d+\.\d+", warpfit.__version__)


def test_the_counters():
    counts = {"launches", "compiles", "tunes", "disk_hits", "graph_replays", "fallbacks"}
    assert warpfit.stats().keys() == counts | {"compile_seconds", "tune_seconds"}


def test_pickles_hold_only_public_names():
    things = (
        warpfit.Template(ROOT / "examples" / "axpy.cu"),
        warpfit.Error("a cause"),
        warpfit.optim.AdamW([torch.nn.Parameter(torch.ones(2))]),
        warpfit.pack.Sampler([3, 4], 8),
        warpfit.pack.Dataset([{"input_ids": [1, 2]}], 8),
    )
    saved = pickle.dumps(things)
    assert b"warpfit._" not in saved
    assert list(map(type, pickle.loads(saved))) == list(map(type, things))


def flags_of(parser, command="warpfit"):
    words = []
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for name, each in action.choices.items():
                yield from flags_of(each, f"{command} {name}")
        elif not isinstance(action, argparse._HelpAction):
            choices = f"={'|'.join(action.choices)}" if action.choices else ""
            words += [word + choices for word in action.option_strings or [action.dest.upper()]]
    yield command, " ".join(words)


def test_the_commands_flags():
    parse = mock.patch.object(
        argparse.ArgumentParser, "parse_known_args", autospec=True, side_effect=SystemExit
    )
    with parse as parsing, pytest.raises(SystemExit):
        cli.main(["doctor"])
    assert dict(flags_of(parsing.call_args.args[0])) == FLAGS


def test_the_environment_variables_are_these_and_are_described():
    sources = (
        file.read_text()
        for folder, pattern in (("runtime", "*pp"), ("cache", "*pp"), ("python", "*.py"))
        for file in (ROOT / folder).rglob(pattern)
    )
    assert {name for text in sources for name in re.findall(r'"(WARPFIT_\w+)"', text)} == VARIABLES
    manual = "".join(page.read_text() for page in PAGES)
    assert {name for name in VARIABLES if f"`{name}" not in manual} == set()


@pytest.mark.parametrize(
    ("value", "is_off"), [("1", True), ("True", True), ("", False), ("no", False), ("off", False)]
)
def test_the_words_of_warpfit_disable(value, is_off, monkeypatch):
    monkeypatch.setenv("WARPFIT_DISABLE", value)
    assert switch.read_environment() == is_off


def test_warpfit_disable_is_refused_or_reported(monkeypatch):
    def output(value):
        monkeypatch.setenv("WARPFIT_DISABLE", value)
        command = sys.executable, "-c", "import warpfit; warpfit.report()"
        done = subprocess.run(command, capture_output=True, text=True)
        return done.stdout + done.stderr

    assert "WARPFIT_DISABLE is 'maybe', but must be 1 or 0" in output("maybe")
    assert "because WARPFIT_DISABLE is set" in output("1")
