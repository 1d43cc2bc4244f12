"""Traced code gets the answers that it would get from the real objects, or is left to stock."""

import collections
import collections.abc
import dataclasses
import enum
import functools
import random
from random import Random, SystemRandom

import numpy as np
import pytest
import torch
from against_stock import compare
from numpy.random import RandomState
from test_guards import WIDTH, Block, step_of
from torch import nn


@dataclasses.dataclass(frozen=True)
class Key:
    number: int = 1


class Odd:
    def __str__(self):
        return "odd"

    def __ne__(self, other):
        return False


class Noise(enum.Enum):
    UNIFORM = 1

    def draw(self):
        return random.uniform(1, 9)


def is_pair(value):
    match value:
        case (_, _):
            return True
    return False


def is_number(value):
    try:
        return float(value) > 0
    except TypeError:
        return False


TABLE = {Key(): True}
# Each has an object, a question whose answer is yes, and whether a trace can give it.
QUESTIONS = {
    "str of a module": (nn.GELU(), lambda x: "GELU" in str(x), True),
    "str of a class": (Odd(), lambda x: "Odd" in str(type(x)), True),
    "format": (Odd(), lambda x: f"{x}" == "odd", True),
    "not equal": (Odd(), lambda x: (x != 1) is False, True),
    "callable": (Key(), lambda x: not callable(x), True),
    "an abstract class": (Key(), lambda x: not isinstance(x, collections.abc.Sized), True),
    "a set": ({1}, lambda x: isinstance(x, set), True),
    "finfo": (torch.finfo(torch.half), lambda x: torch.finfo(torch.half) == x, True),
    "a dict's method": ({}, lambda x: hasattr(x, "copy"), True),
    "str of a dict": ({"a": 1}, lambda x: "'a'" in str(x), False),
    "hash": (np.int64(2), lambda x: x in {0, 2}, False),
    "a key": (Key(), lambda x: TABLE.get(x, False), False),
    "a dataclass": (Key(), lambda x: dataclasses.is_dataclass(x), False),
    "match": (collections.namedtuple("Pair", "a b")(1, 2), is_pair, False),
    "float": (np.float32(3), is_number, False),
}


@pytest.mark.parametrize(("thing", "question", "is_traced"), QUESTIONS.values(), ids=QUESTIONS)
def test_an_object_answers_as_in_stock(thing, question, is_traced, device):
    block = Block(lambda block, x: x * 9 if question(block.thing) else x)
    block.thing = thing
    assert question(thing)
    seen = compare(step_of(block, device))
    assert ("Block" in seen.replaced, "Block" in seen.left) == (is_traced, not is_traced)


def with_own_noise(block, x):
    return x + torch.rand((), generator=block.native)


def with_native_argument(block, x):
    return x * isinstance(block.native, torch.Generator)


@pytest.mark.parametrize(
    ("make", "then"),
    [
        (torch.Generator, with_own_noise),
        (lambda: torch.Stream("cpu"), with_native_argument),
        (lambda: torch.Event("cpu"), with_native_argument),
        (torch.ones(1).untyped_storage, with_native_argument),
    ],
)
def test_no_proxy_poses_as_one_of_pytorchs_native_objects(make, then, device):
    def run():
        block.native = make()
        return step()

    step = step_of(block := Block(then), device)
    seen = compare(run)
    assert seen.left["Block"] == f"it uses native, a {type(block.native).__name__}"
    assert seen.replaced == {"ScaledNorm": {"rms_norm"}}


@pytest.mark.parametrize(
    "draw",
    [
        lambda: Random().uniform(1, 9),
        lambda: SystemRandom().uniform(1, 9),
        lambda: RandomState().uniform(1, 9),
        lambda: Noise.UNIFORM.draw(),
    ],
    ids=["Random", "SystemRandom", "RandomState", "an enum's method"],
)
def test_the_host_draws_for_every_call(draw, device):
    step = step_of(Block(lambda _, x: x * draw()).eval(), device)
    assert len({step()[0].sum().item() for _ in range(4)}) == 4


@functools.cache
def projection(width, device, _owner=None):
    return torch.randn(width, width, device=device)


@pytest.mark.parametrize("is_literal", [True, False])
def test_a_cached_draw_is_drawn_once(is_literal, device):
    def projected(block, x):
        return x @ projection(WIDTH, x.device, None if is_literal else block)

    step = step_of(Block(projected).eval(), device)
    seen = compare(step)
    assert ("Block" in seen.replaced) == is_literal
    projection.cache_clear()
    compare(step)
