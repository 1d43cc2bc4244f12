"""Makes the proxies that traced code gets in place of live objects.

A proxy answers as its object would, and turns each answer into a guard. So a trace holds for any
layer that answers alike, and nothing that traced code does can reach the model.
"""

import enum
import functools
import logging
from collections import OrderedDict
from collections.abc import Callable
from contextvars import ContextVar
from types import BuiltinFunctionType, CellType, FunctionType, MethodType, ModuleType
from typing import TYPE_CHECKING, Any

from torch import Event, Generator, Stream, Tensor, UntypedStorage, finfo, iinfo
from torch.autograd.function import BackwardCFunction

from warpfit._compat.schemas import OpOverloadPacket
from warpfit._ir.literals import is_literal, literal
from warpfit._trace import no_grad, purity
from warpfit._trace.dictionaries import Dictionary
from warpfit._trace.expert_loop import with_obstacle
from warpfit._trace.guards import STOCKS, Source, function_behind, is_library
from warpfit._trace.objects import CacheReader, ClassReader, LibraryReader, Object, Reader
from warpfit._trace.scopes import Globals

if TYPE_CHECKING:
    from warpfit._trace.tracer import Tracer

_CACHED_FUNCTION = type(functools.cache(len))
_CONSTANTS = (type, BuiltinFunctionType, OpOverloadPacket, logging.Logger)
# PyTorch's C++ believes a proxy's `__class__` for these, and would read its memory as the object's.
_NATIVE = (Generator, Stream, Event, UntypedStorage, BackwardCFunction)


def proxy_of(tracer: "Tracer", value: Any, expression: str, label: str) -> Any:
    """Returns what traced code gets for a value, which guards fetch by that expression."""
    guards = tracer.guards
    if is_literal(value):
        if type(value) in (int, float):  # 2 must not stand for 2.0, nor for a tensor that holds it.
            expression = guards.fetch(expression)
            guards.require(f"type({expression}) is {type(value).__name__}")
        guards.equal(expression, value)
        return value
    source = Source(guards.fetch(expression), label)
    if id(value) in tracer.met:
        _, variable, known = tracer.met[id(value)]
        if variable != source.variable:
            guards.require(f"{source.variable} is {variable}")
        return known
    made = _new_proxy(tracer, value, source)
    tracer.met[id(value)] = value, source.variable, made
    return made


def _new_proxy(tracer: "Tracer", value: Any, source: Source) -> Any:
    guards, (variable, label), cls = tracer.guards, source, type(value)

    def part(name: str) -> Any:
        return proxy_of(tracer, getattr(value, name), f"{variable}.{name}", label)

    if isinstance(value, Tensor):
        return tracer.input(value, source)
    if cls is FunctionType:
        return tracer.adapters.of_function(tracer, value, source, _function(tracer, value, source))
    if _is_constant(value):
        guards.same(variable, value)
        if not (isinstance(value, type) or purity.is_pure(value)):
            tracer.refuse_effect(label)
        return _constant(tracer, value, source)
    proxy_of(tracer, cls, f"type({variable})", label)
    if issubclass(cls, _NATIVE):
        tracer.refuse(f"it uses {label}, a {cls.__name__}")
    if cls in (finfo, iinfo):  # Their `==` takes the other side for one of them, unchecked.
        guards.equal(f"{variable}.dtype", value.dtype)
        return value
    if cls in (tuple, list):
        guards.require(f"len({variable}) == {len(value)}")
        items = [
            proxy_of(tracer, item, f"{variable}[{index}]", f"{label}[{index}]")
            for index, item in enumerate(value)
        ]
        return tuple(items) if cls is tuple else tracer.read_only(items, label)
    if cls in (set, frozenset) and is_literal(tuple(value)):
        guards.require(f"{variable} == set({literal(tuple(value))})")
        members = cls(value)
        tracer.invariant(lambda: members == value, label)
        return members
    if cls in (dict, OrderedDict):
        return tracer.passable(Dictionary(tracer, value, source), variable)
    if cls is MethodType:
        return MethodType(part("__func__"), part("__self__"))
    if cls is functools.partial:
        return functools.partial(part("func"), *part("args"), **part("keywords"))
    if cls in (staticmethod, classmethod):
        return cls(part("__func__"))
    if cls is property:
        return property(part("fget"))
    if cls is _CACHED_FUNCTION:
        if value.__module__ in tracer.adapters.queried_modules:
            return tracer.asked(value, variable)
        return Object(CacheReader(tracer, value, source))
    if cls is ContextVar:
        return _Variable(tracer, value, source)
    adapter = tracer.adapters.find(cls)
    made = adapter(tracer, value, source) if adapter else Object(Reader(tracer, value, source))
    return tracer.passable(made, variable)


def _is_constant(value: Any) -> bool:
    if isinstance(value, enum.Enum):  # It must be real to equal a string or a number.
        members = (x for base in type(value).__mro__ for x in vars(base).items())
        has_methods = any(name != "_missing_" and _is_users_method(x) for name, x in members)
        return isinstance(value, str | int) and not has_methods
    is_library_module = type(value) is ModuleType and is_library(value.__name__)
    return is_library_module or isinstance(value, _CONSTANTS)


def _is_users_method(member: Any) -> bool:
    function = function_behind(member)
    return type(function) is FunctionType and not is_library(function.__module__)


def _constant(tracer: "Tracer", value: Any, source: Source) -> Any:
    """Its identity is guarded. A module's and a class's attributes are, as they are read."""
    if type(value) is ModuleType:
        return Object(LibraryReader(tracer, value, source))
    # `raise` and `except` take nothing but the class itself.
    if not isinstance(value, type) or BaseException in value.__mro__:
        return value
    if is_library(value.__module__) and purity.is_pure(value):
        return value
    return tracer.passable(Object(ClassReader(tracer, value, source)), source.variable)


def _function(tracer: "Tracer", given: FunctionType, source: Source) -> Any:
    """The same code, reading its globals, closure and defaults through proxies."""
    function = STOCKS.get(given, given)
    name = function.__name__
    variable = tracer.guards.fetch(f"stock_of({source.variable}, {source.variable})")
    tracer.guards.same(f"{variable}.__code__", function.__code__)
    if (chooser := no_grad.looked_through(tracer, function, variable)) is not None:
        return chooser
    home = function.__globals__.get("__name__") or ""
    # PyTorch's modules call `torch.nn.functional`, where users do replace functions.
    is_trusted = is_library(home) and not (home.startswith("torch.nn.") and "forward" in name)
    if is_trusted and not purity.is_pure(function):
        return _refusing(tracer.refuse_effect, name)
    if is_trusted and function.__code__.co_freevars in ((), ("__class__",)):
        return function
    if obstacle := purity.obstacle_in(function.__code__, tracer.adapters.vouches_for(home)):
        return _refusing(tracer.refuse, with_obstacle(function, obstacle))
    cells = tuple(CellType() for _ in function.__closure__ or ())
    scope = function.__globals__ if is_trusted else Globals(tracer, function, variable)
    copy = FunctionType(function.__code__, scope, name, None, cells)
    functools.update_wrapper(copy, function)
    tracer.met[id(given)] = given, source.variable, copy  # Its closure may hold it.
    tracer.guards.require(f"len({variable}.__dict__) == {len(vars(function))}")
    for key, setting in vars(function).items():
        if is_literal(setting) or isinstance(setting, dict | list | Tensor):
            vars(copy)[key] = proxy_of(tracer, setting, f"{variable}.__dict__[{key!r}]", name)
    tracer.keeps_attributes(copy, name)
    for index, cell in enumerate(function.__closure__ or ()):
        expression = f"{variable}.__closure__[{index}].cell_contents"
        label = function.__code__.co_freevars[index]
        content = proxy_of(tracer, cell.cell_contents, expression, label)
        cells[index].cell_contents = content
        tracer.invariant(functools.partial(_holds, cells[index], content), label)
    if function.__defaults__:
        copy.__defaults__ = proxy_of(
            tracer, function.__defaults__, f"{variable}.__defaults__", name
        )
    if function.__kwdefaults__:
        defaults = proxy_of(tracer, function.__kwdefaults__, f"{variable}.__kwdefaults__", name)
        copy.__kwdefaults__ = {**defaults}
    return copy


def _refusing(refuse: Callable[[str], Any], reason: str) -> Callable[..., Any]:
    """A function may be fetched and never called."""
    return lambda *_, **__: refuse(reason)


def _holds(cell: CellType, content: Any) -> bool:
    return cell.cell_contents is content


class _Variable:
    """Stands for a context variable. What traced code sets in it lasts only for the trace."""

    def __init__(self, tracer: "Tracer", real: ContextVar[Any], source: Source) -> None:
        self._tracer, self._real, self._source = tracer, real, source
        self._values: list[Any] = []
        tracer.invariant(lambda: not self._values, source.label)

    def get(self, *default: Any) -> Any:
        if self._values:
            return self._values[-1]
        expression = f"{self._source.variable}.get(*{literal(default)})"
        return proxy_of(self._tracer, self._real.get(*default), expression, self._source.label)

    def set(self, value: Any) -> int:
        if (
            self._real.name not in self._tracer.adapters.routing_variables
        ):  # A live call might read it.
            self._tracer.refuse(f"it sets {self._source.label}")
        self._values.append(value)
        return len(self._values) - 1

    def reset(self, token: int) -> None:
        del self._values[token:]
