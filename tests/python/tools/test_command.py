"""`warpfit doctor`, `warpfit run`, and the demo."""

import os
import re
import signal
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pytest

import warpfit
from warpfit._core import runtime, supported
from warpfit._hf import names
from warpfit._tools.cli import main, run

PACKAGE = Path(warpfit.__file__).parents[1]
DEMO = Path(__file__).parents[3] / "examples" / "demo.py"

SCRIPT = """
import sys, torch, helper
print(__name__, sys.argv[1:], helper.NAME)
layer = helper.Norm()
layer(torch.ones(2, 8, device=layer.weight.device))
sys.exit(7)
"""
FAILING_SCRIPT = """
import multiprocessing, os, sys, warpfit
def tell():
    print("child:", "warpfit.auto" in sys.modules, flush=True)
if __name__ == "__main__":
    print(os.path.isabs(__file__), {"", os.getcwd()} & set(sys.path), flush=True)
    child = multiprocessing.get_context("spawn").Process(target=tell)
    child.start()
    child.join()
    warpfit.Template("absent.cu")
"""
HELPER = """
import torch
NAME = "beside the script"
class Norm(torch.nn.Module):
    def __init__(self):
        super().__init__()
        device = "cuda" if torch.cuda.is_available() else "cpu"
        self.weight = torch.nn.Parameter(torch.ones(8, device=device))
    def forward(self, x):
        return self.weight * (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6))
"""


def python(*arguments, cwd=None, stdout=subprocess.PIPE, **environment):
    return subprocess.run(
        [sys.executable, *arguments],
        env=os.environ | environment,
        cwd=cwd,
        stdout=stdout,
        stderr=subprocess.PIPE,
        text=True,
        timeout=600,
    )


def test_doctor_runs_a_kernel(capsys, device, launches):
    assert main(["doctor"]) == 0
    assert re.search(rf"ok +run on {device.type}", capsys.readouterr().out)
    assert launches() > 0


@pytest.mark.parametrize(
    ("package", "version", "verdict"),
    [
        ("torch", "2.7.1+cu126", r"-- +torch .* needs 2.8 and later. Run `pip install"),
        ("torch", "2.8.0a0+git1234", r"ok +torch .*2.8 and later; tested up to [\d.]+\)\n"),
        ("torch", "3.0.0", r"ok +torch .* What has changed in it runs as stock"),
        ("transformers", "4.56.2", r"-- +transformers .* needs 4.57, and 5.17 and later"),
        ("transformers", "4.57.6", r"ok +transformers +4.57.6"),
        ("transformers", "5.3.0", r"-- +transformers .* is not supported"),
        ("transformers", "5.100.0.dev0", r"ok +transformers .* What has changed"),
    ],
)
def test_doctor_gives_a_verdict_on_a_release(package, version, verdict, capsys, monkeypatch):
    real = metadata.version
    monkeypatch.setattr(metadata, "version", lambda x: version if x == package else real(x))
    assert main(["doctor"]) == verdict.startswith("--")
    assert re.search(verdict, capsys.readouterr().out)


def test_the_supported_range_is_the_one_that_is_tested():
    for support in supported.TORCH, names.TRANSFORMERS:
        oldest = [*support.older_series, support.since][0]
        for name, version in ("oldest", oldest), ("newest", support.newest_tested):
            pins = (Path(__file__).parents[2] / "stacks" / f"{name}.txt").read_text()
            assert f"{support.package}=={version}" in pins


def test_doctor_names_a_bad_setting():
    done = python("-m", "warpfit", "doctor", WARPFIT_MODE="fast")
    assert done.returncode == 1
    assert (
        done.stderr.strip()
        == "warpfit: WARPFIT_MODE is 'fast', but must be one of tune, default, frozen"
    )


def test_a_bad_warpfit_disable_gives_no_traceback():
    done = python("-m", "warpfit", "doctor", WARPFIT_DISABLE="maybe")
    assert done.returncode == 1
    assert done.stderr.strip() == "warpfit: WARPFIT_DISABLE is 'maybe', but must be 1 or 0"


def test_doctor_passes_a_frozen_replica_and_shows_its_settings():
    done = python("-m", "warpfit", "doctor", WARPFIT_MODE="frozen", WARPFIT_BUNDLE="a.wfb")
    assert done.returncode == 0
    assert "with WARPFIT_MODE=frozen" in done.stdout
    assert "No kernel was tried, since the mode is frozen" in done.stdout
    assert "ignoring WARPFIT_BUNDLE." in done.stderr


def test_without_torch_the_commands_say_so():
    def bare(*arguments):
        return python("-S", "-m", "warpfit", *arguments, PYTHONPATH=str(PACKAGE))

    assert "No kernel was tried, since that takes PyTorch" in bare("doctor").stdout
    check = "check", DEMO.with_name("mish.cu"), "--against", DEMO.with_name("mish.py")
    for command in ("run", DEMO), ("prewarm", DEMO.parent, "-o", "a.wfb"), check:
        done = bare(*command)
        assert done.stderr == "warpfit: this command needs the package torch\n"
        assert not done.stdout


@pytest.mark.parametrize("unbuffered", ["", "1"])
def test_output_that_cannot_be_written_gives_no_traceback(unbuffered):
    def verify(stdout):
        command = "-m", "warpfit", "cache", "verify"
        done = python(*command, stdout=stdout, PYTHONUNBUFFERED=unbuffered)
        return done.returncode, done.stderr

    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "w") as closed, open("/dev/full", "w") as full:
        assert verify(closed) == (128 + signal.SIGPIPE, "")
        assert verify(full) == (1, "warpfit: [Errno 28] No space left on device\n")


def test_an_interrupt_gives_no_traceback(monkeypatch):
    def interrupted():
        raise KeyboardInterrupt

    monkeypatch.setattr(runtime, "diagnose", interrupted)
    assert main(["doctor"]) == 128 + signal.SIGINT


@pytest.mark.parametrize("command", ["--vers", "cache list --js", "prewarm a -o b --dev cpu"])
def test_a_flag_cannot_be_abbreviated(command):
    with pytest.raises(SystemExit, match="2"):
        main(command.split())


@pytest.mark.parametrize("value", ["x", "0", "nan"])
def test_seconds_that_are_none(value, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["optimize", "model.py", "--seconds", value])
    assert f"'{value}' is not a positive number" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("command", "kind"),
    [
        ("check a --against b --set COLS", "like COLS=4096"),
        ("check a --against b --set COLS=inf", "like COLS=4096"),
        ("check a --against b --device cuda:", "cpu, cuda or cuda:N"),
        ("optimize a --batch 0", "a positive whole number"),
        ("cache prune --mib nan", "a number of MiB"),
        *(
            (f"prewarm a -o b --tokens {x}", "a size or a range")
            for x in ("9-8", "0", "1-", "1-2-3")
        ),
    ],
)
def test_a_value_of_the_wrong_kind(command, kind, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(command.split())
    assert f"'{command.split()[-1]}' is not {kind}" in capsys.readouterr().err


def test_run_is_python_with_the_import(tmp_path):
    (tmp_path / "job.py").write_text(SCRIPT)
    (tmp_path / "helper.py").write_text(HELPER)
    done = python("-m", "warpfit", "run", "--report", tmp_path / "job.py", "--report", "a b", "-m")
    assert done.returncode == 7, done.stderr
    assert "__main__ ['--report', 'a b', '-m'] beside the script" in done.stdout
    assert re.search(r"Norm +warpfit", done.stdout)


def test_run_reaches_spawned_children_and_leaves_errors_to_the_script(tmp_path):
    (tmp_path / "jobs").mkdir()
    (tmp_path / "jobs" / "job.py").write_text(FAILING_SCRIPT)
    done = python("-m", "warpfit", "run", "jobs/job.py", cwd=tmp_path)
    assert (done.returncode, done.stdout) == (1, "True set()\nchild: True\n")
    assert re.search(r'call last\):\n  File ".*job.py", line 10', done.stderr)


def test_run_names_a_missing_module(capsys, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path.copy())
    monkeypatch.setattr(sys, "argv", [])
    monkeypatch.setattr(sys, "excepthook", sys.__excepthook__)  # A process group wraps it.
    monkeypatch.setattr(run, "_Import", lambda: None)  # The import would outlast this test.
    assert main(["run", "-m", "absent"]) == 1
    assert capsys.readouterr().err == "ImportError: No module named absent\n"


def test_run_names_a_missing_script(capsys):
    assert main(["run", "--", "env", "job.py"]) == 1
    assert "name the .py file, not a program" in capsys.readouterr().err
    assert main(["run", str(DEMO.parent)]) == 1
    assert "is a folder without a __main__.py" in capsys.readouterr().err
    assert main(["run", "absent.py"]) == 1
    assert "there is no script 'absent.py'" in capsys.readouterr().err


def test_the_demo_compiles_and_tunes_only_once(tmp_path):
    runs = [
        python(DEMO, "--steps", "3", WARPFIT_MODE="tune", WARPFIT_CACHE=str(tmp_path))
        for _ in range(2)
    ]
    assert [done.returncode for done in runs] == [0, 0], runs[0].stderr
    counts = [re.search(r"(\d+) compiles, (\d+) tunes", done.stdout).groups() for done in runs]
    assert "0" not in counts[0]
    assert counts[1] == ("0", "0")
    assert re.search(r"Qwen3DecoderLayer +warpfit", runs[1].stdout)
