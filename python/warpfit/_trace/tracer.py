"""Traces a call to ATen ops, on proxies and fake tensors, with symbolic lengths."""

import contextlib
import inspect
import itertools
import operator
import traceback
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from types import BuiltinFunctionType, FunctionType
from typing import Any, NamedTuple, NoReturn, TypeVar

import torch
from torch import Tensor, fx
from torch.autograd.function import BackwardCFunction
from torch.fx.experimental import proxy_tensor

from warpfit._compat import modes
from warpfit._compat.fake_tensors import DATA_DEPENDENT, FakeTensor, RememberingMode
from warpfit._compat.proxy_tracing import isolated, recording
from warpfit._compat.schemas import is_erased
from warpfit._compat.tensors import PLAIN_TYPES
from warpfit._core.errors import with_type
from warpfit._ir.calls import LiveCall
from warpfit._ir.literals import is_literal, literal
from warpfit._ops.layout import stride_order
from warpfit._ops.padding import Padding
from warpfit._trace.adapters import Adapters
from warpfit._trace.expert_loop import ExpertLoop
from warpfit._trace.guards import Guards, Source, is_library, spelled_arguments
from warpfit._trace.objects import OWN_BACKWARD, TRACED
from warpfit._trace.opaque import Opaque
from warpfit._trace.pieces import DATA_DEPENDENT_STEPS, Pieces, steps_of
from warpfit._trace.proxies import proxy_of
from warpfit._trace.sizes import History, Sizes
from warpfit._trace.tail import Tail, can_follow
from warpfit._trace.watch import Watch

T = TypeVar("T")

_UNROLLED = "it loops over its tokens"
# A trace takes milliseconds a step, and one that fixes the length is needed again for each.
_MOST_TURNS = 8


class _Refused(BaseException):
    """Ends a trace. It is no Exception, so that traced code does not catch it."""


class Lessons(NamedTuple):
    """Keeps what earlier traces of a function have shown."""

    shapes: History
    used_numbers: set[str]


class Trace(NamedTuple):
    """Holds a graph or the reason why there is none, and the guards of either."""

    guards: Guards
    graph: fx.Graph | None
    refusal: str = ""
    is_lasting: bool = True  # An unforeseen error may be this process's alone.
    has_turns: bool = False  # whose number comes from the data


def trace(
    function: Callable[..., Any],
    args: Sequence[Any],
    kwargs: dict[str, Any],
    lessons: Lessons,
    adapters: Adapters,
) -> Trace:
    """Traces a call. The guards hold for a refusal too, and say when not to try again."""

    def with_turns(guards: Guards | None) -> Trace:
        while True:
            known_numbers = len(lessons.used_numbers)
            with contextlib.closing(Tracer(lessons, adapters, guards)) as tracer:
                result = tracer.run(function, args, kwargs)
            if len(lessons.used_numbers) == known_numbers:
                return result

    found = with_turns(None)  # Code that counts its turns gives another graph the second time.
    if found.has_turns and steps_of(with_turns(found.guards).graph) != steps_of(found.graph):
        return found._replace(graph=None, refusal=DATA_DEPENDENT_STEPS)
    return found


class Tracer:
    """Runs one trace, and serves its proxies.

    A second trace goes on with the first's `guards`, and gives loops over data other turns.
    """

    def __init__(self, lessons: Lessons, adapters: Adapters, guards: Guards | None) -> None:
        self.guards, self.adapters = guards or Guards(), adapters
        self.tail: Tail | None = None  # once a submodule has become an opaque call
        self._is_lasting = True
        self.met: dict[int, tuple[Any, str, Any]] = {}  # object, variable and proxy, by id
        self._lessons = lessons
        self._sizes = Sizes(lessons.shapes)
        self._fake_mode = RememberingMode(self._sizes.environment, self._sizes.traced)
        self._with_gradients = torch.is_grad_enabled()
        self._fx: Any = None
        self._placeholders: dict[str, fx.Node] = {}
        self._unread: dict[int, tuple[Tensor, Tensor, Source, bool]] = {}
        self._reals: dict[int, tuple[Tensor, Source]] = {}
        self._sealed: dict[int, tuple[Tensor, str]] = {}
        self._passable: dict[int, tuple[Any, str | fx.Node]] = {}
        self._numbers: dict[int, tuple[int, str]] = {}
        self._invariants: list[tuple[Callable[[], bool], str]] = []
        self._turns: Counter[tuple[tuple[int, int], ...]] = Counter()
        self._holders: list[Any] = []
        self._in_arguments = False
        self._refusal = self._blame = ""
        self.pieces, self.loop = Pieces(self, 3 if guards else 1), ExpertLoop(self, not guards)

    def run(
        self, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]
    ) -> Trace:
        # A trace runs through such a method and guards nothing in it, so it is not stored.
        replaced = _replaced_tensor_methods()
        for name, method in replaced.items():
            self.guards.same(f"getattr(Tensor, {name!r})", method)
        self._is_lasting = not replaced
        self.guards.outcome("is_grad_enabled()", self._with_gradients)
        self.guards.equal("get_default_dtype()", torch.get_default_dtype())
        try:
            with isolated(), self._fake_mode, recording() as self._fx, Watch(self):
                positional, keywords = self._arguments(function, args, kwargs)
                result = proxy_of(self, function, "stock", "")(*positional, **keywords)
                self.loop.finish()
                self._fx.graph.output(self._argument(result))
            for holds, label in self._invariants:
                if not holds():
                    self.refuse(f"it changes {label}")
        except (_Refused, Exception) as error:
            self._note_failure(error)
        for _, _, source, _ in self._unread.values():
            self.guards.require(f"isinstance({source.variable}, Tensor)")
        if self._refusal != _UNROLLED:  # That holds for any length.
            self._sizes.guard(self.guards)
        if self._refusal:
            return Trace(self.guards, None, self._refusal, self._is_lasting)
        for real, variable, _ in self.met.values():
            if type(real) is Padding and variable in self._placeholders:
                self._placeholders[variable].meta["is_padding"] = True
        has_turns = self.pieces.are_joined or self.loop.has_asked
        return Trace(self.guards, self._fx.graph, "", self._is_lasting, has_turns)

    def holding(self, holder: object) -> None:
        """Notes a proxy that has a live object among its attributes."""
        self._holders.append(holder)

    def close(self) -> None:
        """Lets go of the call's objects. Cycles would keep them, and their graph, until a GC."""
        for holder in (*self._holders, self.pieces, self.loop, self):
            vars(holder).clear()

    def proxy_of(self, value: Any, expression: str, label: str) -> Any:
        return proxy_of(self, value, expression, label)

    def asked(self, function: Callable[..., Any], variable: str) -> Callable[..., Any]:
        """Stands for a function that reads the process's state. A guard calls it again."""

        def ask(*args: Any, **kwargs: Any) -> Any:
            answer = function(*args, **kwargs)
            if is_literal((args, tuple(kwargs.values()), answer)):
                self.guards.equal(f"{variable}({spelled_arguments(args, kwargs)})", answer)
            return answer

        return ask

    def refuse_effect(self, name: str) -> NoReturn:
        """Names the line of traced code that uses something whose answers no guard can watch."""
        frames = traceback.walk_stack(inspect.currentframe())
        places = (
            f", in {frame.f_code.co_name} ({Path(frame.f_code.co_filename).name}:{line})"
            for frame, line in frames
            if TRACED in frame.f_globals
        )
        place = next(places, "")
        self.refuse(f"it uses {name}{place}, which a program would not call again")

    def refuse(self, reason: str) -> NoReturn:
        self._note_refusal(reason)
        raise _Refused(reason)

    def _note_refusal(self, reason: str) -> None:
        first = self._refusal if self.tail is None else self.tail.reason
        self._refusal = first or self._blame or reason

    @contextlib.contextmanager
    def blaming(self, reason: str) -> Iterator[None]:
        """Gives this reason for a failure in the block, whose cause would be an inner detail."""
        self._blame = reason
        yield
        self._blame = ""

    def _note_failure(self, error: BaseException) -> None:
        if isinstance(error, DATA_DEPENDENT):
            self._note_refusal(DATA_DEPENDENT_STEPS)
        elif isinstance(error, Exception):
            self._is_lasting &= bool(self._refusal or self.tail)
            self._note_refusal(f"tracing raised {with_type(error)}")

    def call_module(self, traced: Callable[..., Any], proxy: Any, args: Any, kwargs: Any) -> Any:
        """Traces a submodule. If that fails, and the steps before it are worth it, it is opaque."""
        if self.tail is not None:
            return self.tail.step(proxy, *args, **kwargs)
        if (made := self.loop.call_module(proxy, args, kwargs)) is not None:
            return made
        frames = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))
        callers = [frame for frame in frames if TRACED in frame.f_globals]
        before = list(self._fx.graph.nodes) if len(callers) == 1 and not self._refusal else []
        if not any(node.target is torch.ops.aten.linear.default for node in before):
            return traced(*args, **kwargs)
        try:
            return traced(*args, **kwargs)
        except (_Refused, Exception) as error:
            self._note_failure(error)
            if self._refusal == _UNROLLED or not can_follow(callers[0]):
                raise
        for node in reversed(list(self._fx.graph.nodes)[len(before) :]):
            if node.op != "placeholder":
                self._fx.graph.erase_node(node)
        self.tail, self._refusal = Tail(self, self._refusal), ""
        self.loop = ExpertLoop(self, True)  # One that has failed is in the opaque call.
        return self.tail.step(proxy, *args, **kwargs)

    def count_turn(self) -> None:
        """A step that comes again by the very same calls is in a loop."""
        if self._sizes.has_fixed_a_length():
            frames = traceback.walk_stack(inspect.currentframe())
            way = tuple((id(frame.f_code), frame.f_lasti) for frame, _ in frames)
            self._turns[way] += 1
            if self._turns[way] > _MOST_TURNS:
                self.refuse(_UNROLLED)

    def invariant(self, holds: Callable[[], bool], label: str) -> None:
        self._invariants.append((holds, label))

    def keeps_attributes(self, stand_in: Any, label: str) -> None:
        """Refuses a trace that sets an attribute, which would not reach the real object."""
        now, before = vars(stand_in), vars(stand_in).copy()
        self.invariant(
            lambda: len(now) == len(before) and all(now.get(k) is v for k, v in before.items()),
            label,
        )

    def attribute_of(self, fake: Tensor, name: str) -> Any:
        """Is `getattr`, which for an input also finds what has been set on the real tensor."""
        if id(fake) not in self._reals or hasattr(Tensor, name):
            return getattr(fake, name)
        real, (variable, label) = self._reals[id(fake)]
        with self.outside():
            is_there = self.guards.outcome(f"hasattr({variable}, {name!r})", hasattr(real, name))
            value = getattr(real, name, None)
        if not is_there:
            raise AttributeError(f"{type(real).__name__!r} object has no attribute {name!r}")
        return proxy_of(self, value, f"getattr({variable}, {name!r})", f"{label}.{name}")

    def read_only(self, items: list[Any], label: str) -> list[Any]:
        identities = [id(item) for item in items]
        self.invariant(lambda: [id(item) for item in items] == identities, label)
        return items

    def passable(self, made: T, origin: str | fx.Node) -> T:
        """Lets a proxy be returned or given to `call`, where the program has the real thing."""
        self._passable[id(made)] = made, origin
        return made

    def opaque(self, reason: str, **attributes: Any) -> Any:
        return Opaque(lambda: self.refuse(reason), **attributes)

    def number(self, value: Any, expression: str, label: str) -> Any:
        """An integer that is only passed on needs no guard. To use it restarts the trace."""
        if type(value) is not int or label in self._lessons.used_numbers:
            return proxy_of(self, value, expression, label)

        def on_use() -> NoReturn:
            self._lessons.used_numbers.add(label)
            self.refuse(f"it uses {label}")

        variable = self.guards.fetch(expression)
        self.guards.require(f"type({variable}) is int")
        made = self.passable(Opaque(on_use), variable)
        self._numbers[id(made)] = value, variable
        return made

    def peek(self, number: Any) -> tuple[Any, str]:
        """Returns a literal or a passed-on integer, and how a guard would write it."""
        return self._numbers.get(id(number)) or (number, literal(number))

    def input(self, real: Tensor, source: Source) -> Tensor:
        """Makes a fake tensor. Its guards wait until traced code looks at it."""
        with self._untraced():
            shape = self._sizes.of(real, source.label, self._in_arguments)
            order: Sequence[int] = range(real.dim())
            if _is_plain(real) and not real.is_contiguous():
                order = stride_order(real)
            fake = self._fake(shape, order, real.dtype, real.device)
        self._track(fake, node := self._placeholder(source.variable))
        with self._untraced():
            self.pieces.offer(fake)
            node.meta["is_frozen"] = not real.requires_grad  # A hint: nothing guards it.
        node.meta["is_argument"] = self._in_arguments
        node.meta["is_first_argument"] = self._in_arguments and not self._reals
        self._reals[id(fake)] = real, source
        self.keeps_attributes(fake, source.label)
        self._unread[id(fake)] = fake, real, source, self._in_arguments
        return fake

    def call(self, kind: LiveCall, receiver: Any, /, *args: Any, **kwargs: Any) -> fx.Node:
        """Adds a step that calls a live object, or a function that a program can import."""
        is_function = type(receiver) in (FunctionType, BuiltinFunctionType)
        if not is_function or id(receiver) in self._passable:
            receiver = self._argument(receiver)
        operands, keywords = (receiver, *self._argument(args)), self._argument(kwargs)
        step: fx.Node = self._fx.graph.create_node("call_function", kind, operands, keywords)
        return step

    def result(
        self,
        step: fx.Node,
        index: int | None,
        shape: Sequence[Any],
        dtype: torch.dtype,
        device: torch.device,
        sealed: str | None = None,
    ) -> Tensor:
        """Makes a step's result, or an item of it. To look at one that is `sealed` is refused."""
        with self._untraced():
            fake = self._fake(shape, range(len(shape)), dtype, device)
        self._track(fake, step if index is None else self._item(step, index))
        if sealed:
            self._sealed[id(fake)] = fake, sealed
        return fake

    def sealed(self, reason: str) -> Tensor:
        """Makes a tensor that no step gives, and that traced code may only hand to an adapter."""
        with self._untraced():
            fake = torch.empty(0, device="cpu")
        self._sealed[id(fake)] = fake, reason
        return fake

    def opaque_result(self, step: fx.Node, index: int) -> Any:
        made = self.opaque("it uses the weights that an attention function returns")
        return self.passable(made, self._item(step, index))

    def describe(self, fake: Tensor) -> tuple[torch.Size, torch.dtype, torch.device]:
        """Describes a tensor for an adapter, which may look at a sealed one."""
        with self._untraced():
            if id(fake) not in self._sealed:
                self.notice(fake)
            return fake.shape, fake.dtype, fake.device

    def type_of(self, fake: Tensor) -> type:
        with self._untraced():
            self.notice(fake)
        return type(self._reals[id(fake)][0]) if id(fake) in self._reals else Tensor

    def notice(self, tensor: Tensor) -> None:
        """Guards a tensor that traced code is about to look at."""
        if id(tensor) in self._sealed:
            self.refuse(self._sealed[id(tensor)][1])
        self._check_history(tensor)
        if id(tensor) not in self._unread:
            return
        fake, real, (variable, label), is_argument = self._unread.pop(id(tensor))
        self.guards.same(f"type({variable})", type(real))
        if type(real) not in PLAIN_TYPES:
            self.refuse(f"{label} is a {type(real).__qualname__}")
        if not _is_plain(real):
            self.guards.require(f"{variable}.is_nested or {variable}.layout != torch.strided")
            self.refuse(f"{label} is not dense")
        self.guards.equal(f"{variable}.dtype", real.dtype)
        self.guards.equal(f"{variable}.device", real.device)
        self._sizes.read(variable, fake.shape)
        is_dense = real.is_contiguous()
        if is_argument and not self.guards.outcome(f"{variable}.is_contiguous()", is_dense):
            self.guards.equal(f"stride_order({variable})", stride_order(real))
        if torch.amp.autocast_mode.is_autocast_available(
            kind := real.device.type
        ) and self.guards.outcome(
            f"is_autocast_enabled({kind!r})", torch.is_autocast_enabled(kind)
        ):
            self.guards.equal(f"get_autocast_dtype({kind!r})", torch.get_autocast_dtype(kind))

    def _check_history(self, tensor: Tensor) -> None:
        if not isinstance(tensor, FakeTensor):
            self.refuse("it uses a tensor that is neither an argument nor an attribute")
        if isinstance(tensor.grad_fn, BackwardCFunction):
            self.refuse(OWN_BACKWARD)

    def _arguments(
        self, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]
    ) -> tuple[list[Any], dict[str, Any]]:
        self.guards.require(f"len(args) == {len(args)} and len(kwargs) == {len(kwargs)}")
        code = getattr(inspect.unwrap(function), "__code__", function.__code__)
        names = dict(enumerate(code.co_varnames[: code.co_argcount]))
        self._in_arguments = True
        positional = [
            self.number(value, f"args[{index}]", names.get(index, f"argument {index}"))
            for index, value in enumerate(args)
        ]
        keywords = {
            name: self.number(value, f"kwargs[{name!r}]", name) for name, value in kwargs.items()
        }
        self._in_arguments = False
        return positional, keywords

    def _argument(self, value: Any) -> Any:
        """Returns the value as part of a graph."""
        cls = type(value)
        if id(value) in self._passable:
            origin = self._passable[id(value)][1]
            return self._placeholder(origin) if isinstance(origin, str) else origin
        if cls in (tuple, list):
            return cls(map(self._argument, value))
        if cls is dict and is_literal(tuple(value)):
            return {key: self._argument(item) for key, item in value.items()}
        if is_literal(value):
            return value
        if cls is torch.SymInt or cls is FakeTensor:
            if cls is FakeTensor:
                with self._untraced():
                    self._check_history(value)
            slot = proxy_tensor.get_proxy_slot(value, self._fx)
            node = slot.force().node if cls is torch.SymInt else slot.proxy.node
            if not is_erased(node):  # An opaque call's failed trace has changed it in place.
                return node
        return self.refuse(f"it hands on a {cls.__qualname__}")

    def _placeholder(self, variable: str) -> fx.Node:
        if variable not in self._placeholders:
            self._placeholders[variable] = self._fx.graph.placeholder(variable)
        return self._placeholders[variable]

    def _item(self, step: fx.Node, index: int) -> fx.Node:
        node: fx.Node = self._fx.create_node("call_function", operator.getitem, (step, index), {})
        return node

    def _fake(
        self, shape: Sequence[Any], order: Sequence[int], dtype: torch.dtype, device: torch.device
    ) -> Tensor:
        strides: list[Any] = [1] * len(shape)
        for outer, inner in reversed(list(itertools.pairwise(order))):
            strides[outer] = strides[inner] * shape[inner]
        fake = torch.empty_strided(shape, strides, dtype=dtype, device=device)
        # Whatever may need a gradient does, so one trace shows every custom backward.
        return fake.requires_grad_(self._with_gradients and dtype.is_floating_point)

    def _track(self, fake: Tensor, node: fx.Node) -> None:
        with modes.without_torch_function():
            proxy = fx.Proxy(node, self._fx)
            proxy_tensor.track_tensor_tree(fake, proxy, constant=None, tracer=self._fx)

    @contextlib.contextmanager
    def outside(self) -> Iterator[None]:
        """Lets an adapter compute with real tensors."""
        with self._untraced(), modes.without_dispatch_modes():
            yield

    @contextlib.contextmanager
    def _untraced(self) -> Iterator[None]:
        with modes.without_torch_function(), proxy_tensor.disable_proxy_modes_tracing():
            yield


def _is_plain(tensor: Tensor) -> bool:
    return type(tensor) in PLAIN_TYPES and tensor.layout == torch.strided and not tensor.is_nested


def _replaced_tensor_methods() -> dict[str, FunctionType]:
    return {
        name: method
        for name, method in vars(Tensor).items()
        if isinstance(method, FunctionType) and not is_library(method.__globals__.get("__name__"))
    }
