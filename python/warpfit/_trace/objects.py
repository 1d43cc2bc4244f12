"""Defines the proxies for objects and classes, which guard each part that is read."""

import functools
import inspect
import sys
from collections.abc import Callable, Mapping, Sequence
from types import BuiltinFunctionType, DynamicClassAttribute, FunctionType, ModuleType
from typing import TYPE_CHECKING, Any

from torch import autograd, nn

from warpfit._compat import module_hooks, modules
from warpfit._ir.literals import is_literal, is_name, literal
from warpfit._trace.dictionaries import Dictionary
from warpfit._trace.guards import Source, is_library, spelled_arguments

if TYPE_CHECKING:
    from warpfit._trace.tracer import Tracer

# Marks the globals of traced code.
TRACED = "__traced__"
OWN_BACKWARD = "it has a backward of its own, or turns gradients off"

_ABSENT: Any = object()
_MODULE_CALL = nn.Module.__call__
# PyTorch's functions with these names read its settings.
_GETTERS = ("get_", "are_", "is_autocast_")
_ARITHMETIC = "add sub mul matmul truediv floordiv mod divmod pow lshift rshift and xor or"
_OTHERS = """
    eq ne lt le gt ge hash bool call len iter next reversed contains getitem setitem delitem
    int float complex index round trunc floor ceil neg pos abs invert str format bytes fspath
    enter exit copy deepcopy instancecheck subclasscheck
"""
_OPERATORS = {f"__{side}{name}__" for name in _ARITHMETIC.split() for side in ("", "r", "i")}
_OPERATORS |= {f"__{name}__" for name in _OTHERS.split()}


class Reader:
    """Looks attributes up as Python does, guarding every step."""

    def __init__(self, tracer: "Tracer", real: Any, source: Source) -> None:
        self.tracer, self.real, self.source = tracer, real, source
        self.proxy: Any = None
        self.overrides: dict[str, Any] = {}  # attributes that an adapter has set for a while
        tracer.holding(self)

    def attribute(self, name: str) -> Any:
        real, guards, variable = self.real, self.tracer.guards, self.source.variable
        if name == "__class__":
            return type(real)
        if (tail := self.tracer.tail) is not None:
            return tail.step(getattr, self.proxy, name)
        if name in self.overrides:
            return self.overrides[name]
        own = getattr(real, "__dict__", {})
        member = inspect.getattr_static(type(real), name, _ABSENT)
        if not self._is_trusted("__getattribute__"):
            self.tracer.refuse(f"{self.source.label} has a __getattribute__ of its own")
        if isinstance(member, property):
            return self._property(name)
        if _is_computed(member) and (name not in own or hasattr(member, "__set__")):
            self._guard_own(name, name in own)  # A cached property is an attribute once it has run.
            self.tracer.refuse(f"{self._label(name)} is a {type(member).__name__}")
        if name in own and getattr(real, name) is own[name]:
            return self._value(name, own[name], f"{self._own()}[{name!r}]")
        if member is _ABSENT and isinstance(real, nn.Module):
            for registry in modules.TABLES:
                if name in own[registry]:
                    expression = f"{self._own()}[{registry!r}][{name!r}]"
                    return self._value(name, own[registry][name], expression)
        if isinstance(member, FunctionType | staticmethod | classmethod):
            self._guard_own(name, False)
            return self.member(name)
        if member is _ABSENT and name not in own and not self._is_trusted("__getattr__"):
            guards.require(f"not hasattr(type({variable}), {name!r})")
            self._guard_own(name, False)
            return self.member("__getattr__")(name)
        if not hasattr(real, name):
            guards.require(f"not hasattr({variable}, {name!r})")
            raise AttributeError(f"{type(real).__name__!r} object has no attribute {name!r}")
        value = getattr(real, name)
        if isinstance(value, BuiltinFunctionType) and value.__self__ is real:
            self.tracer.refuse(f"it calls {self._label(name)}")
        return self._value(name, value, _member(variable, name))

    def _guard_own(self, name: str, is_own: bool) -> None:
        if hasattr(self.real, "__dict__"):
            self.tracer.guards.outcome(f"{name!r} in {self._own()}", is_own)

    def _is_trusted(self, lookup: str) -> bool:
        """Tells whether guards may run the class's method for look-ups, as often as they like."""
        method = inspect.getattr_static(type(self.real), lookup, None)
        if not isinstance(method, FunctionType):
            return True
        return self.tracer.adapters.vouches_for(method.__globals__.get("__name__", ""))

    def _property(self, name: str) -> Any:
        try:
            return self.member(name)
        except AttributeError:
            if self._is_trusted("__getattr__"):
                raise
        return self.member("__getattr__")(name)

    def class_proxy(self) -> Any:
        cls = type(self.real)
        return self.tracer.proxy_of(cls, f"type({self.source.variable})", cls.__name__)

    def member(self, name: str) -> Any:
        """A method or a property of the object's class, bound to the proxy."""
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
        if name in _DEFAULTS and member is getattr(object, name, None):
            cls = f"type({self.source.variable})"
            self.tracer.guards.require(
                f"getattr({cls}, {name!r}, 0) is getattr(object, {name!r}, 0)"
            )
            return _DEFAULTS[name](self, *args)
        kind = type(self.real).__qualname__
        return self.tracer.refuse(f"it computes with {self.source.label}, a {kind}")

    def call_module(self, *args: Any, **kwargs: Any) -> Any:
        return self.tracer.call_module(self._trace_module, self.proxy, args, kwargs)

    def _trace_module(self, *args: Any, **kwargs: Any) -> Any:
        own, variable = vars(self.real), self._own()
        is_hooked = "forward" in own or any(
            module_hooks.any_is_busy(own[x]) for x in module_hooks.REGISTRIES
        )
        registries = (f"{variable}[{name!r}]" for name in module_hooks.REGISTRIES)
        hooks = " or ".join(f"({each} and any_is_busy({each}))" for each in registries)
        if self.tracer.guards.outcome(f"{hooks} or 'forward' in {variable}", is_hooked):
            self.tracer.refuse(f"{self.source.label} has hooks")
        return self.member("forward")(*args, **kwargs)

    def _bound(self, member: Any, expression: str, name: str) -> Any:
        if member is _MODULE_CALL:
            self.tracer.guards.same(expression, member)
            return self.call_module
        if isinstance(self.real, dict) and member is dict.__getitem__:
            return Dictionary(self.tracer, self.real, self.source).item
        if not isinstance(member, FunctionType | property | staticmethod | classmethod):
            self.tracer.refuse(f"it calls {self._label(name)}")
        unbound = self.tracer.proxy_of(member, expression, self._label(name))
        return unbound.__get__(self.proxy, type(self.real))

    def _value(self, name: str, value: Any, expression: str) -> Any:
        if name in self.tracer.adapters.passed_attributes:
            return self.tracer.number(value, expression, self._label(name))
        return self.tracer.proxy_of(value, expression, self._label(name))

    def _own(self) -> str:
        variable = self.source.variable
        if isinstance(type(self.real).__getattribute__, FunctionType):  # As in a configuration.
            return self.tracer.guards.fetch(f"object.__getattribute__({variable}, '__dict__')")
        return self.tracer.guards.fetch(f"{variable}.__dict__")

    def _label(self, name: str) -> str:
        return f"{self.source.label}.{name}".removeprefix("self.")


def _truth(reader: Reader) -> bool:
    condition = f"hasattr(type({reader.source.variable}), '__len__')"
    has_length = reader.tracer.guards.outcome(condition, hasattr(type(reader.real), "__len__"))
    return not has_length or len(reader.proxy) > 0


# What Python does for a class without these. Each needs a guard, since the class may yet get one.
_DEFAULTS: dict[str, Callable[..., Any]] = {
    "__bool__": _truth,
    "__eq__": lambda reader, other: reader.proxy is other or NotImplemented,
    "__ne__": lambda reader, other: object.__ne__(reader.proxy, other),
}


def _is_computed(member: Any) -> bool:
    """Tells whether it is a descriptor whose Python code would run unseen, but for an enum's."""
    is_python = isinstance(inspect.getattr_static(type(member), "__get__", None), FunctionType)
    return is_python and not isinstance(member, DynamicClassAttribute)


class CacheReader(Reader):
    """Calls a cached function in a guard, so that a program gets what the cache holds."""

    def special(self, name: str, *args: Any, **kwargs: Any) -> Any:
        if name != "__call__":
            return super().special(name, *args, **kwargs)
        texts = [*map(self._spelled, args)]
        texts += [f"**{{{key!r}: {self._spelled(each)}}}" for key, each in kwargs.items()]
        with self.tracer.outside():
            answer = self.real(*real_of(args), **{k: real_of(each) for k, each in kwargs.items()})
        call = f"{self.source.variable}({', '.join(texts)})"
        return self.tracer.proxy_of(answer, call, self.source.label)

    def _spelled(self, argument: Any) -> str:
        if is_proxy(argument):
            return reader_of(argument).source.variable
        if not is_literal(argument):
            self.tracer.refuse(f"{self.source.label} caches by a tensor or a length")
        return literal(argument)


class ClassReader(Reader):
    """Reads a class whose constants and methods anyone may edit, or whose objects have effects."""

    def attribute(self, name: str) -> Any:
        cls, variable = self.real, self.source.variable
        if name == "__class__":
            return type(cls)
        if not hasattr(cls, name):
            self.tracer.guards.require(f"not hasattr({variable}, {name!r})")
            raise AttributeError(f"type object {cls.__name__!r} has no attribute {name!r}")
        if name == "apply" and issubclass(cls, autograd.Function):
            self.tracer.refuse(OWN_BACKWARD)
        value = getattr(cls, name)
        if isinstance(value, BuiltinFunctionType) and value.__self__ is self.real:
            self.tracer.refuse(f"it calls {cls.__name__}.{name}")
        return self.tracer.proxy_of(value, _member(variable, name), f"{cls.__name__}.{name}")

    def special(self, name: str, *args: Any, **kwargs: Any) -> Any:
        if name in ("__or__", "__ror__"):  # A union, which only `isinstance` has a use for.
            return self.real, real_of(args[0])
        if name == "__repr__":
            return repr(self.real)
        if name == "__call__":
            return self._instance(args, kwargs)
        return super().special(name, *args, **kwargs)

    def _instance(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """A module without state, such as an activation, which a guard then makes for each call."""
        cls, label = self.real, self.real.__name__
        if issubclass(cls, nn.Module) and is_literal((args, tuple(kwargs.values()))):
            made = cls(*args, **kwargs)
            if not made.state_dict():
                expression = f"{self.source.variable}({spelled_arguments(args, kwargs)})"
                return self.tracer.proxy_of(made, expression, label)
        return self.tracer.refuse(f"it makes a {label}")


class LibraryReader(Reader):
    """Reads a module of PyTorch or of the standard library, which anyone may patch."""

    def attribute(self, name: str) -> Any:
        if name == "__class__":
            return ModuleType
        value, expression = getattr(self.real, name), _member(self.source.variable, name)
        if not _is_librarys_own(value):
            return self.tracer.proxy_of(value, expression, self._label(name))
        variable = self.tracer.guards.fetch(expression)
        self.tracer.guards.same(variable, value)
        if not (name.startswith(_GETTERS) and self.real.__name__.startswith("torch")):
            return value
        return self.tracer.asked(value, variable)


def _is_librarys_own(value: Any) -> bool:
    if isinstance(value, FunctionType):  # A closure has a proxy, by whichever name it is met.
        return not value.__closure__ and is_library(value.__globals__.get("__name__"))
    if isinstance(value, type):
        return is_library(value.__module__)
    return isinstance(value, BuiltinFunctionType) or type(value).__name__ == "ufunc"


def _member(variable: str, name: str) -> str:
    return f"{variable}.{name}" if is_name(name) else f"getattr({variable}, {name!r})"


class Object:
    """Is the proxy of a module, a configuration, or any other object written in Python.

    Python looks operators up in a value's own class. So each proxy is of a subclass that has just
    those of its object, and is callable, hashable or a sequence only if that is.
    """

    def __new__(cls, reader: Reader) -> "Object":
        kind = type(reader.real)
        names = {name for base in kind.__mro__[:-1] for name in vars(base)} & _OPERATORS
        names |= {"__getitem__"} if issubclass(kind, type) else set()  # for `__class_getitem__`
        patterns = tuple(each for each in (Sequence, Mapping) if issubclass(kind, each))
        return object.__new__(_with_operators(frozenset(names), patterns))

    def __init__(self, reader: Reader) -> None:
        object.__setattr__(self, "reader", reader)
        reader.proxy = self

    def __getattribute__(self, name: str) -> Any:
        reader = reader_of(self)
        # A library's `isinstance` reads this too, and needs the class itself.
        if name == "__class__" and TRACED in sys._getframe(1).f_globals:
            return reader.class_proxy()
        return reader.attribute(name)

    def __setattr__(self, name: str, _: Any = None) -> None:
        reader = reader_of(self)
        reader.tracer.refuse(f"it sets {reader.source.label}.{name}")

    __delattr__ = __setattr__


@functools.cache
def _with_operators(names: frozenset[str], patterns: tuple[Any, ...]) -> type[Object]:
    def forwarded(name: str) -> Callable[..., Any]:
        return lambda self, /, *args, **kwargs: reader_of(self).special(name, *args, **kwargs)

    # What `object` does for these would show the proxy.
    members = {name: forwarded(name) for name in names | {"__repr__", "__dir__", *_DEFAULTS}}
    made = type("Object", (Object,), {"__hash__": object.__hash__} | members)
    for each in patterns:  # `match` goes by these.
        each.register(made)
    return made


def is_proxy(value: Any) -> bool:
    """Tells whether it is an Object. `isinstance` would ask it for its object's class."""
    return issubclass(type(value), Object)


def reader_of(instance: Object) -> Reader:
    """Returns the reader behind a proxy."""
    reader: Reader = object.__getattribute__(instance, "reader")
    return reader


def real_of(value: Any) -> Any:
    """Returns the object behind a proxy for one, through tuples too."""
    if type(value) is tuple:
        return tuple(map(real_of, value))
    return reader_of(value).real if is_proxy(value) else value
