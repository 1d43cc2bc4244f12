"""Provides the globals and built-ins of traced code."""

import builtins
import enum
import functools
import sys
from types import FunctionType
from typing import TYPE_CHECKING, Any

from torch import SymBool, SymFloat, SymInt, Tensor

from warpfit._trace.dictionaries import Identity
from warpfit._trace.objects import TRACED, ClassReader, Reader, is_proxy, reader_of, real_of

if TYPE_CHECKING:
    from warpfit._trace.tracer import Tracer

_WITH_EFFECTS = ("print", "open", "input", "breakpoint", "eval", "exec", "globals")
# What a length, and what is computed from it, is outside a trace.
_NUMBERS: dict[type, type] = {SymInt: int, SymFloat: float, SymBool: bool}
_ABSENT = object()


class Globals(dict[str, Any]):
    """Gives proxies for a function's globals as it reads them."""

    def __init__(self, tracer: "Tracer", function: FunctionType, variable: str) -> None:
        self._tracer, self._real, self._variable = tracer, function.__globals__, variable
        names = ("__name__", "__package__", "__spec__")  # Relative imports read these.
        super().__init__({name: self._real.get(name) for name in names})
        self[TRACED] = True
        self["__builtins__"] = vars(builtins) | {"__import__": functools.partial(_import, tracer)}

    def __missing__(self, name: str) -> Any:
        if name in self._real:
            scope = self._tracer.guards.fetch(f"{self._variable}.__globals__")
            return self._tracer.proxy_of(self._real[name], f"{scope}[{name!r}]", name)
        if name in _WITH_EFFECTS:
            self._tracer.refuse(f"it calls {name}")
        if name in _SEEING_THROUGH:
            return functools.partial(_SEEING_THROUGH[name], self._tracer)
        return vars(builtins)[name]


def _import(tracer: "Tracer", name: str, *args: Any) -> Any:
    module = __import__(name, *args)
    whole = name if args[-1] == 0 else module.__name__  # `import a.b` binds a, and loads a.b.
    tracer.guards.fetch(f"import_module({whole!r})")
    return tracer.proxy_of(module, f"import_module({module.__name__!r})", module.__name__)


def _type(tracer: "Tracer", value: Any) -> Any:
    if is_proxy(value):
        return reader_of(value).class_proxy()
    if issubclass(type(value), Tensor):
        return tracer.type_of(value)
    if issubclass(type(value), enum.Enum) and id(value) in tracer.met:  # Its class has a proxy.
        return tracer.proxy_of(type(value), f"type({tracer.met[id(value)][1]})", value.name)
    return _NUMBERS.get(type(value)) or value.__class__


def _getattr(tracer: "Tracer", value: Any, name: str, *default: Any) -> Any:
    if name == "__class__":
        return _type(tracer, value)
    if not issubclass(type(value), Tensor):
        return getattr(value, name, *default)
    try:
        return tracer.attribute_of(value, name)
    except AttributeError:
        if not default:
            raise
    return default[0]


def _hasattr(tracer: "Tracer", value: Any, name: str) -> bool:
    return _getattr(tracer, value, name, _ABSENT) is not _ABSENT


def _callable(tracer: "Tracer", value: Any) -> bool:
    if is_proxy(value) and not callable(value):
        tracer.guards.require(f"not callable({reader_of(value).source.variable})")
    return callable(value)


def _isinstance(tracer: "Tracer", value: Any, classes: Any) -> bool:
    classes = _real_classes(classes)
    if type(value) in _NUMBERS:
        return issubclass(_NUMBERS[type(value)], classes)
    if issubclass(type(value), Tensor):
        return issubclass(Tensor, classes) or (
            _has_tensor_class(classes) and issubclass(tracer.type_of(value), classes)
        )
    return isinstance(real_of(value) if is_proxy(value) else value, classes)


def _real_classes(classes: Any) -> Any:
    if type(classes) is tuple:
        return tuple(map(_real_classes, classes))
    return type if getattr(real_of(classes), "func", None) is _type else real_of(classes)


def _has_tensor_class(classes: Any) -> bool:
    members = classes if type(classes) is tuple else getattr(classes, "__args__", None)
    return issubclass(classes, Tensor) if members is None else any(map(_has_tensor_class, members))


def _issubclass(_: "Tracer", cls: Any, classes: Any) -> bool:
    return issubclass(real_of(cls), _real_classes(classes))


def _id(tracer: "Tracer", value: Any) -> Identity:
    if not is_proxy(value):
        tracer.refuse("it calls id")
    reader = reader_of(value)
    return Identity(id(reader.real), reader.source.variable)


def _super(tracer: "Tracer", *arguments: Any) -> Any:
    if not arguments:
        frame = sys._getframe(1)
        arguments = frame.f_locals["__class__"], frame.f_locals[frame.f_code.co_varnames[0]]
    cls, instance = arguments
    if not is_proxy(instance) or type(reader_of(instance)) is ClassReader:
        tracer.refuse("it calls super in a class method")
    return _Super(real_of(cls), reader_of(instance))


class _Super:
    def __init__(self, cls: type, reader: Reader) -> None:
        object.__setattr__(self, "place", (cls, reader))

    def __getattribute__(self, name: str) -> Any:
        cls, reader = object.__getattribute__(self, "place")
        return reader.inherited(cls, name)


# These would tell a proxy from its object.
_SEEING_THROUGH: dict[str, Any] = {
    "type": _type,
    "isinstance": _isinstance,
    "issubclass": _issubclass,
    "callable": _callable,
    "getattr": _getattr,
    "hasattr": _hasattr,
    "id": _id,
    "super": _super,
}
