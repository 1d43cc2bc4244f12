"""The manual's snippets, for the tests that run them."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/**/*.md"))]


def snippets(page):
    return re.findall(r"^```\w*\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def snippet(name, words):
    """The one block of that page with these words. test_docs.py reads the calls of this."""
    (page,) = (page for page in PAGES if page.name == name)
    (found,) = (text for text in snippets(page) if words in text)
    return found


def shell(script, folder, options="", **environment):
    """The output of a script in a folder that is laid out as a checkout.

    `options` are added to each of its commands, to make the work small.
    """
    programs = folder / ".venv" / "bin"
    programs.mkdir(parents=True, exist_ok=True)
    commands = {"python": "", "warpfit": "-m warpfit", "torchrun": "-m torch.distributed.run"}
    for name, module in commands.items():
        (programs / name).write_text(f'#!/bin/sh\nexec {shlex.quote(sys.executable)} {module} "$@"')
        (programs / name).chmod(0o755)
    for name in ("benchmarks", "build", "examples", "tools"):
        if not (folder / name).is_symlink():
            (folder / name).symlink_to(ROOT / name)
    if options:
        script = re.sub(r"(?m)^(.+?)( +#.*)?$", rf"\1 {options}", script)
    done = subprocess.run(
        ["bash", "-euc", script],
        cwd=folder,
        env=os.environ | {"PATH": f"{programs}:{os.environ['PATH']}"} | environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=3600,
    )
    assert done.returncode == 0, done.stdout
    return done.stdout
