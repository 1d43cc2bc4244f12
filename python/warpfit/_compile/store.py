"""Keeps programs in the runtime's cache, so that a later process need not trace.

A topic's name there covers what guards cannot: the versions of Python, PyTorch and this package,
and the registered templates. The topic itself only keeps the list of programs short, as each
program's own guards decide whether it applies.
"""

import dataclasses
import functools
import hashlib
import json
import sys
from pathlib import Path

import torch

from warpfit._compile.layer.program import Program
from warpfit._core import registry, runtime


def load(topic: str) -> list[Program]:
    """Returns the topic's programs from the bundles and the cache folder, the latest first."""
    return [Program(**json.loads(data)) for data in runtime.shared().load_programs(_name(topic))]


def save(topic: str, program: Program) -> None:
    """Adds a program to those of the topic, unless the mode is frozen."""
    runtime.shared().save_program(_name(topic), json.dumps(dataclasses.asdict(program)).encode())


def _name(topic: str) -> str:
    return hashlib.sha256(f"{_versions()}{registry.fingerprint()}{topic}".encode()).hexdigest()[:32]


@functools.cache
def _versions() -> str:
    digest = hashlib.sha256(f"{sys.version}\n{torch.__version__}\n".encode())
    for source in sorted(Path(__file__).parents[1].rglob("*.py")):
        digest.update(source.read_bytes())
    return digest.hexdigest()
