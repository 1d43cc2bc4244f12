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
from torch.nn import functional as F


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


class Mode(enum.Enum):
    PLAIN = 1


class Name(str, enum.Enum):
    PLAIN = "plain"


class Delegating:
    @property
    def spare(self):
        return self.missing

    def __getattr__(self, name):
        if name not in ("spare", "answer"):
            raise AttributeError(name)
        return True


class Intercepting:
    def answer(self):
        return False

    def __getattribute__(self, name):
        return (lambda: True) if name == "answer" else object.__getattribute__(self, name)


def marked():
    tensor = nn.Parameter(torch.ones(1), requires_grad=False)
    tensor.mark = 3
    return tensor


TABLE = {Key(): True}
# Each has an object, a question whose answer is yes, and whether a trace can give it.
QUESTIONS = {
    "str of a module": (nn.GELU(), lambda x: "GELU" in str(x), True),
    "str of a class": (Odd(), lambda x: "Odd" in str(type(x)), True),
    "format": (Odd(), lambda x: f"{x}" == "odd", True),
    "not equal": (Odd(), lambda x: (x != 1) is False, True),
    "callable": (Key(), lambda x: not callable(x), True),
    "an abstract class": (Key(), lambda x: not isinstance(x, collections.abc.Sized), True),
    "a closure": (F.max_pool1d, lambda x: x is F.max_pool1d, True),
    "a set": ({1}, lambda x: isinstance(x, set), True),
    "finfo": (torch.finfo(torch.half), lambda x: torch.finfo(torch.half) == x, True),
    "a dict's method": ({}, lambda x: hasattr(x, "copy"), True),
    "an enum's class": (Mode.PLAIN, lambda x: type(x) is Mode, True),
    "an enum of strings": (Name.PLAIN, lambda x: x == "plain" and type(x) is Name, True),
    "__getattr__": (Delegating(), lambda x: x.answer and x.spare and not hasattr(x, "no"), True),
    "a tensor's attribute": (marked(), lambda x: getattr(x, "mark", 0) == 3, True),
    "a tensor's class": (marked(), lambda x: x.__class__.__name__ == "Parameter", False),
    "__getattribute__": (Intercepting(), lambda x: x.answer(), False),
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


@pytest.mark.parametrize(
    ("name", "answer", "question"),
    [
        ("__bool__", False, lambda x: not x),
        ("__len__", 0, lambda x: not x),
        ("__eq__", True, lambda x: x == 1),
        ("__eq__", True, lambda x: (x != 1) is False),
        ("__call__", None, lambda x: callable(x)),
    ],
)
def test_a_class_may_get_an_operator_later(name, answer, question, device):
    block = Block(lambda block, x: x * 9 if question(block.thing) else x)
    block.thing, step = type("Plain", (), {})(), step_of(block, device)
    assert "Block" in compare(step).replaced
    setattr(type(block.thing), name, lambda *_: answer)
    assert question(block.thing)
    compare(step)


def normalised(_, x):
    try:
        return x / x.abs().max().item()
    except RuntimeError:
        return x


def factored(_, x):
    try:
        return x * torch.linalg.cholesky(-torch.eye(1, device=x.device))
    except:  # noqa: E722 (That is the case under test.)
        return x * 9


@pytest.mark.parametrize("then", [normalised, factored])
def test_an_except_clause_sees_a_calls_own_errors(then, device):
    assert "catches" in compare(step_of(Block(then), device)).left["Block"]


@pytest.mark.parametrize(
    "is_five",
    [lambda n: isinstance(n, int) and type(n) is int and n == 5, lambda n: f"{n}" == "5"],
    ids=["type", "digits"],
)
def test_a_length_is_an_integer(is_five, device):
    block = Block(lambda _, x: x * 9 if is_five(x.shape[1]) else x)
    for length in 5, 6:
        assert "Block" in compare(step_of(block, device, length)).replaced


def test_inference_mode_is_seen(device):
    block = Block(lambda _, x: x * 9 if torch.is_inference_mode_enabled() else x).to(device)
    x = torch.randn(3, 5, WIDTH, device=device)
    assert compare(torch.inference_mode()(lambda: [block(x)])).launches


def test_a_cached_property_is_computed_once_and_then_traced(device):
    class Tabled(Block):
        @functools.cached_property
        def table(self):
            return torch.randn(WIDTH, device=device)

    step = step_of(block := Tabled(lambda block, x: x * block.table), device)
    step()
    assert type(block.table) is torch.Tensor
    assert "Tabled" in compare(step).replaced


def counting(_, x):
    counting.calls += 1
    return x * counting.calls


def marking(block, x):
    block.linear.weight.calls = getattr(block.linear.weight, "calls", 0) + 1
    return x


def test_an_attribute_that_is_set_reaches_its_function_or_tensor(device):
    counting.calls, blocks = 0, (Block(counting), Block(marking))
    for block in blocks * 3:
        step_of(block, device)()
    assert (counting.calls, blocks[1].linear.weight.calls) == (3, 3)


@pytest.mark.parametrize("equal", [1.0, True, torch.ones((), requires_grad=True)], ids=repr)
def test_a_number_does_not_stand_for_an_equal_one_of_another_type(equal, device):
    step = step_of(block := Block(lambda block, x: x * 9 if type(block.n) is int else x), device)
    for block.n in 1, equal:
        assert "Block" in compare(step).replaced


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


@pytest.mark.parametrize("key", ["a literal", "an object", "a length"])
def test_a_cached_function_gives_what_its_cache_holds(key, device):
    def projected(block, x):
        owner = {"a literal": 0, "an object": block, "a length": x.shape[1]}[key]
        return x @ projection(WIDTH, x.device, _owner=owner)

    step = step_of(Block(projected).eval(), device)
    seen = compare(step)
    assert ("Block" in seen.replaced) == (key != "a length")
    projection.cache_clear()
    compare(step)
