"""What traced code gets in place of live objects.

A stand-in answers as its object would, and turns each answer into a guard. So a trace holds for any
layer that answers alike, and nothing that traced code does can reach the model.
"""

import builtins
import enum
import functools
import inspect
import logging
import operator
import sys
from collections import OrderedDict
from collections.abc import Callable, Iterator, MutableMapping
from types import BuiltinFunctionType, CellType, FunctionType, MethodType, ModuleType
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from warpfit import _adapters, _hooks
from warpfit._pipeline import purity
from warpfit._pipeline.guards import STOCKS, Source, is_library, is_literal, is_name, literal

if TYPE_CHECKING:
    from warpfit._pipeline.trace import Tracer

_ABSENT: Any = object()
_REGISTRIES = ("_parameters", "_buffers", "_modules")
_CACHED_FUNCTION = type(functools.cache(len))
_CONSTANTS = (type, enum.Enum, BuiltinFunctionType, torch._ops.OpOverloadPacket, logging.Logger)


def stand_in(tracer: "Tracer", value: Any, expression: str, label: str) -> Any:
    guards = tracer.guards
    if is_literal(value):
        guards.equal(expression, value)
        return value
    source = Source(guards.fetch(expression), label)
    if id(value) in tracer.met:
        _, variable, known = tracer.met[id(value)]
        if variable != source.variable:
            guards.require(f"{source.variable} is {variable}")
        return known
    made = _new_stand_in(tracer, value, source)
    tracer.met[id(value)] = value, source.variable, made
    return made


def _new_stand_in(tracer: "Tracer", value: Any, source: Source) -> Any:
    guards, (variable, label), cls = tracer.guards, source, type(value)

    def part(name: str) -> Any:
        return stand_in(tracer, getattr(value, name), f"{variable}.{name}", label)

    if isinstance(value, Tensor):
        return tracer.input(value, source)
    if cls is FunctionType:
        return _function(tracer, value, source)
    if isinstance(value, _CONSTANTS) or (cls is ModuleType and is_library(value.__name__)):
        guards.same(variable, value)
        if not purity.is_pure(value):
            tracer.refuse(f"it uses {label}")
        return value
    stand_in(tracer, cls, f"type({variable})", label)
    if cls in (tuple, list):
        guards.require(f"len({variable}) == {len(value)}")
        items = [
            stand_in(tracer, item, f"{variable}[{index}]", f"{label}[{index}]")
            for index, item in enumerate(value)
        ]
        return tuple(items) if cls is tuple else tracer.read_only(items, label)
    if cls in (set, frozenset) and is_literal(tuple(value)):
        guards.require(f"{variable} == set({literal(tuple(value))})")
        return frozenset(value)
    if cls in (dict, OrderedDict):
        return tracer.passable(_Dictionary(tracer, value, source), variable)
    if cls is MethodType:
        return MethodType(part("__func__"), part("__self__"))
    if cls is functools.partial:
        return functools.partial(part("func"), *part("args"), **part("keywords"))
    if cls in (staticmethod, classmethod):
        return cls(part("__func__"))
    if cls is property:
        return property(part("fget"))
    if cls is _CACHED_FUNCTION:  # Its cache must not be left holding a fake tensor.
        return part("__wrapped__")
    adapter = _adapters.find(cls)
    made = adapter(tracer, value, source) if adapter else _Object(_Reader(tracer, value, source))
    return tracer.passable(made, variable)


def _function(tracer: "Tracer", given: FunctionType, source: Source) -> Any:
    """The same code, reading its globals, closure and defaults through stand-ins."""
    function = STOCKS.get(given, given)
    name = function.__name__
    variable = tracer.guards.fetch(f"stock_of({source.variable}, {source.variable})")
    tracer.guards.same(f"{variable}.__code__", function.__code__)
    is_trusted = is_library(function.__globals__.get("__name__"))
    if is_trusted and not purity.is_pure(function):
        tracer.refuse(f"it uses {name}")
    if is_trusted and function.__code__.co_freevars in ((), ("__class__",)):
        return function
    if (obstacle := purity.obstacle_in(function.__code__)) is not None:
        return lambda *_, **__: tracer.refuse(f"{name} {obstacle}")  # It may never be called.
    cells = tuple(CellType() for _ in function.__closure__ or ())
    scope = function.__globals__ if is_trusted else _Globals(tracer, function, variable)
    copy = FunctionType(function.__code__, scope, name, None, cells)
    functools.update_wrapper(copy, function)
    tracer.met[id(given)] = given, source.variable, copy  # Its closure may hold it.
    for index, cell in enumerate(function.__closure__ or ()):
        expression = f"{variable}.__closure__[{index}].cell_contents"
        label = function.__code__.co_freevars[index]
        content = stand_in(tracer, cell.cell_contents, expression, label)
        cells[index].cell_contents = content
        tracer.invariant(functools.partial(_holds, cells[index], content), label)
    if function.__defaults__:
        copy.__defaults__ = stand_in(
            tracer, function.__defaults__, f"{variable}.__defaults__", name
        )
    if function.__kwdefaults__:
        defaults = stand_in(tracer, function.__kwdefaults__, f"{variable}.__kwdefaults__", name)
        copy.__kwdefaults__ = {**defaults}
    return copy


def _holds(cell: CellType, content: Any) -> bool:
    return cell.cell_contents is content


class _Globals(dict[str, Any]):
    def __init__(self, tracer: "Tracer", function: FunctionType, variable: str) -> None:
        self._tracer, self._real, self._variable = tracer, function.__globals__, variable
        self._names = function.__code__.co_names
        names = ("__name__", "__package__", "__spec__")  # Relative imports read these.
        super().__init__({name: self._real.get(name) for name in names}, __builtins__=builtins)

    def __missing__(self, name: str) -> Any:
        if name not in self._real:
            if name in purity.UNTRACEABLE_BUILTINS:
                self._tracer.refuse(f"it calls {name}")
            return _super if name == "super" else vars(builtins)[name]
        value, scope = self._real[name], self._tracer.guards.fetch(f"{self._variable}.__globals__")
        made = stand_in(self._tracer, value, f"{scope}[{name!r}]", name)
        if isinstance(value, type):
            self._guard_settings(value, name)
        return made

    def _guard_settings(self, cls: type, label: str) -> None:
        """A class has no stand-in, so each attribute that the code might read is guarded."""
        for name in self._names:
            if is_literal(value := inspect.getattr_static(cls, name, _ABSENT)):
                self._tracer.guards.equal(
                    f"getattr({self._tracer.met[id(cls)][1]}, {name!r})", value
                )


def _super(*arguments: Any) -> Any:
    if not arguments:
        frame = sys._getframe(1)
        arguments = frame.f_locals["__class__"], frame.f_locals[frame.f_code.co_varnames[0]]
    cls, instance = arguments
    return _Super(cls, instance) if type(instance) is _Object else super(cls, instance)


class _Super:
    def __init__(self, cls: type, instance: "_Object") -> None:
        object.__setattr__(self, "place", (cls, _reader(instance)))

    def __getattribute__(self, name: str) -> Any:
        cls, reader = object.__getattribute__(self, "place")
        return reader.inherited(cls, name)


class _Dictionary(MutableMapping[Any, Any]):
    """Stores become steps of the program, which is how one layer hands tensors to a later one."""

    def __init__(self, tracer: "Tracer", real: dict[Any, Any], source: Source) -> None:
        self._tracer, self._real, self._source = tracer, real, source
        self._stored: dict[Any, Any] = {}

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._real)

    def __contains__(self, key: Any) -> bool:
        condition = f"{literal(key)} in {self._source.variable}"
        return key in self._stored or self._tracer.guards.outcome(condition, key in self._real)

    def __getitem__(self, key: Any) -> Any:
        if key in self._stored:
            return self._stored[key]
        if key not in self._real and key not in self:
            raise KeyError(key)
        variable, label = self._source
        label = f"{label.removesuffix('._modules')}.{key}"
        return stand_in(self._tracer, self._real[key], f"{variable}[{literal(key)}]", label)

    def item(self, key: Any) -> Any:
        """`dict.__getitem__`, for a subclass that overrides it."""
        expression = f"dict.__getitem__({self._source.variable}, {literal(key)})"
        return stand_in(self._tracer, dict.__getitem__(self._real, key), expression, str(key))

    def __iter__(self) -> Iterator[Any]:
        self._tracer.guards.equal(f"tuple({self._source.variable})", tuple(self._real))
        return iter({**dict.fromkeys(self._real), **self._stored})

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __setitem__(self, key: Any, value: Any) -> None:
        self._tracer.call(self, "__setitem__", key, value)
        self._stored[key] = value

    def __delitem__(self, key: Any) -> None:
        self._tracer.refuse(f"it removes an item of {self._source.label}")


class _Reader:
    """Looks attributes up as Python does, guarding every step."""

    def __init__(self, tracer: "Tracer", real: Any, source: Source) -> None:
        self.tracer, self.real, self.source = tracer, real, source
        self.stand_in: Any = None

    def attribute(self, name: str) -> Any:
        real, guards, variable = self.real, self.tracer.guards, self.source.variable
        if name == "__class__":
            return type(real)
        own = getattr(real, "__dict__", {})
        member = inspect.getattr_static(type(real), name, _ABSENT)
        if isinstance(member, property):
            return self.member(name)
        if name in own and getattr(real, name) is own[name]:
            return self._value(name, own[name], f"{self._own()}[{name!r}]")
        if member is _ABSENT and isinstance(real, nn.Module):
            for registry in _REGISTRIES:
                if name in own[registry]:
                    expression = f"{self._own()}[{registry!r}][{name!r}]"
                    return self._value(name, own[registry][name], expression)
        if isinstance(member, FunctionType | staticmethod | classmethod):
            if hasattr(real, "__dict__"):
                guards.require(f"{name!r} not in {self._own()}")
            return self.member(name)
        if not hasattr(real, name):
            guards.require(f"not hasattr({variable}, {name!r})")
            raise AttributeError(f"{type(real).__name__!r} object has no attribute {name!r}")
        value = getattr(real, name)
        if isinstance(value, BuiltinFunctionType) and value.__self__ is real:
            self.tracer.refuse(f"it calls {self._label(name)}")
        expression = f"{variable}.{name}" if is_name(name) else f"getattr({variable}, {name!r})"
        return self._value(name, value, expression)

    def member(self, name: str) -> Any:
        """A method or a property of the object's class, bound to the stand-in."""
        cls = type(self.real)
        member = inspect.getattr_static(cls, name)
        owner = self.tracer.met[id(cls)][1]
        if isinstance(member, FunctionType | property) and is_name(name):
            return self._bound(member, f"{owner}.{name}", name)
        return self._bound(member, f"getattr_static({owner}, {name!r})", name)

    def inherited(self, after: type, name: str) -> Any:
        bases = type(self.real).__mro__
        owner = self.tracer.met[id(bases[0])][1]
        for index in range(bases.index(after) + 1, len(bases)):
            if name in vars(bases[index]):
                expression = f"{owner}.__mro__[{index}].__dict__[{name!r}]"
                return self._bound(vars(bases[index])[name], expression, name)
        raise AttributeError(name)

    def special(self, name: str, *args: Any, **kwargs: Any) -> Any:
        member = inspect.getattr_static(type(self.real), name, None)
        if isinstance(member, FunctionType):
            return self.member(name)(*args, **kwargs)
        if name == "__bool__" and member is None:
            return not hasattr(type(self.real), "__len__") or len(self.stand_in) > 0
        if name == "__eq__" and member is vars(object)[name]:
            return self.stand_in is args[0]
        kind = type(self.real).__qualname__
        return self.tracer.refuse(f"it computes with {self.source.label}, a {kind}")

    def call_module(self, *args: Any, **kwargs: Any) -> Any:
        own, variable = vars(self.real), self._own()
        is_hooked = "forward" in own or any(_hooks.any_is_busy(own[x]) for x in _hooks.REGISTRIES)
        registries = (f"{variable}[{name!r}]" for name in _hooks.REGISTRIES)
        hooks = " or ".join(f"({each} and any_is_busy({each}))" for each in registries)
        if self.tracer.guards.outcome(f"{hooks} or 'forward' in {variable}", is_hooked):
            self.tracer.refuse(f"{self.source.label} has hooks")
        return self.member("forward")(*args, **kwargs)

    def _bound(self, member: Any, expression: str, name: str) -> Any:
        if member in (nn.Module._wrapped_call_impl, nn.Module.__call__):  # FX wraps the second.
            return self.call_module
        if isinstance(self.real, dict) and member is dict.__getitem__:
            return _Dictionary(self.tracer, self.real, self.source).item
        if not isinstance(member, FunctionType | property | staticmethod | classmethod):
            self.tracer.refuse(f"it calls {self._label(name)}")
        unbound = stand_in(self.tracer, member, expression, self._label(name))
        return unbound.__get__(self.stand_in, type(self.real))

    def _value(self, name: str, value: Any, expression: str) -> Any:
        if name in _adapters.PASSED_ATTRIBUTES:
            return self.tracer.number(value, expression, self._label(name))
        return stand_in(self.tracer, value, expression, self._label(name))

    def _own(self) -> str:
        variable = self.source.variable
        if isinstance(type(self.real).__getattribute__, FunctionType):  # As in a configuration.
            return self.tracer.guards.fetch(f"object.__getattribute__({variable}, '__dict__')")
        return self.tracer.guards.fetch(f"{variable}.__dict__")

    def _label(self, name: str) -> str:
        return f"{self.source.label}.{name}".removeprefix("self.")


class _Object:
    """Stands in for a module, a configuration, or any other object written in Python."""

    def __init__(self, reader: _Reader) -> None:
        object.__setattr__(self, "reader", reader)
        reader.stand_in = self

    def __getattribute__(self, name: str) -> Any:
        return _reader(self).attribute(name)

    def __setattr__(self, name: str, _: Any = None) -> None:
        reader = _reader(self)
        reader.tracer.refuse(f"it sets {reader.source.label}.{name}")

    __delattr__ = __setattr__
    __hash__ = object.__hash__


def _reader(instance: _Object) -> _Reader:
    reader: _Reader = object.__getattribute__(instance, "reader")
    return reader


def _forwarded(name: str) -> Callable[..., Any]:
    return lambda self, /, *args, **kwargs: _reader(self).special(name, *args, **kwargs)


for _name in ("call", "bool", "eq", "len", "iter", "contains", "getitem", "setitem"):
    setattr(_Object, f"__{_name}__", _forwarded(f"__{_name}__"))


class Opaque:
    """A value that traced code may only pass on. Any other use of it calls `on_use`."""

    def __init__(self, on_use: Callable[[], Any], **attributes: Any) -> None:
        object.__setattr__(self, "parts", (on_use, attributes))

    def __getattribute__(self, name: str) -> Any:
        on_use, attributes = object.__getattribute__(self, "parts")
        return attributes[name] if name in attributes else on_use()


def _operator(name: str) -> Callable[..., Any]:
    return lambda self, /, *args, **kwargs: getattr(self, name)(*args, **kwargs)


_BINARY = [name for name in dir(operator) if f"__r{name}__" in dir(int)] + ["and", "or", "divmod"]
for _name in (
    *_BINARY,
    *(f"r{name}" for name in _BINARY),
    *("eq", "ne", "lt", "le", "gt", "ge", "hash", "bool", "int", "float", "index", "neg", "abs"),
    *("call", "len", "iter", "contains", "getitem", "setitem", "setattr", "str", "format"),
):
    setattr(Opaque, f"__{_name}__", _operator(f"__{_name}__"))
